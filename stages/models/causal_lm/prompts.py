"""Turns a request's messages and tools into the prompt's tokens, through the model's chat template."""

import hashlib
import json
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from jinja2 import TemplateError

from stages.ar.chat import check_characters
from stages.ar.prompt_tokens import PromptTokenizer
from stages.errors import BadRequest
from stages.text.call_formats import PLAIN, CallFormat
from stages.text.reasoning import split_reasoning
from stages.text_messages import ChatMessage, TextRequest, ToolCall

Json = dict[str, Any]
Mark = Callable[[str], str]  # is applied to each string that came from the client
PLAIN_TOOLS = 'Answer with a call of one of these functions, as {"name": ..., "arguments": {...}}.'
PLAIN_RESULT = "Given that result, what is the answer?"  # without this, a small model often ignores the result


class Prompts:
    def __init__(self, tokenizer: Any, call_format: CallFormat, *, context: int, vocabulary: int) -> None:
        self._tokenizer, self._format, self._context, self._vocabulary = tokenizer, call_format, context, vocabulary
        self._guard = PromptTokenizer(tokenizer, str(tokenizer.chat_template))
        self._must_alternate = "must alternate" in str(tokenizer.chat_template)
        self._reads_reasoning = "reasoning_content" in str(tokenizer.chat_template)

    def tokens(self, request: TextRequest) -> list[int]:
        prompt = self._chat(request) if request.prompt is None else self._raw(request.prompt)
        if not prompt:
            raise BadRequest("messages", "come out of the model's template and tokenizer empty")
        return prompt

    def _raw(self, prompt: str | tuple[int, ...]) -> list[int]:
        """The client has applied any template itself, so here its text may spell control tokens."""
        if isinstance(prompt, str):
            check_characters(len(prompt), self._context)
            return list(self._tokenizer.encode(prompt, verbose=False))
        if max(prompt) >= self._vocabulary:
            raise BadRequest("prompt", f"token ids must be under {self._vocabulary}, got {max(prompt)}")
        return list(prompt)

    def _chat(self, request: TextRequest) -> list[int]:
        texts: list[str] = []

        def collect(text: str) -> str:
            texts.append(text)
            return text

        def render(marked: Sequence[str]) -> str:
            remaining = iter(marked)
            arguments = self._arguments(request, lambda _: next(remaining))
            try:
                return str(self._tokenizer.apply_chat_template(**arguments, add_generation_prompt=True, tokenize=False))
            except (TemplateError, TypeError, ValueError) as error:
                raise BadRequest("messages", f"the model's chat template refused them: {error}") from None

        self._arguments(request, collect)
        check_characters(sum(map(len, texts)) + sum(len(each.role) for each in request.messages), self._context)
        return self._guard.encode_rendered(render, texts)

    def _arguments(self, request: TextRequest, mark: Mark) -> Json:
        """The arguments of `apply_chat_template`."""
        variables = {name: _marked(value, mark) for name, value in request.template_kwargs.items()}
        functions = [tool.definition for tool in request.tools.offered] if request.tools else []
        if self._format is PLAIN:
            turns = _plain_turns(request.messages, functions)
            return variables | {"conversation": [{"role": role, "content": mark(text)} for role, text in turns]}
        tools = [{"type": "function", "function": _marked(function, mark)} for function in functions]
        messages = _with_calls_answered(request.messages) if self._must_alternate else request.messages
        return variables | {"conversation": [self._turn(each, mark) for each in messages], "tools": tools or None}

    def _turn(self, message: ChatMessage, mark: Mark) -> Json:
        # The template could not find the reasoning in a text that is marked as the client's.
        has_reasoning = self._reads_reasoning and message.role == "assistant"
        reasoning, content = split_reasoning(message.content) if has_reasoning else (None, message.content)
        turn: Json = {"role": message.role, "content": mark(content)}
        if reasoning is not None:
            turn["reasoning_content"] = mark(reasoning)
        if message.answers:
            turn |= {"tool_call_id": self._id(message.answers, mark), "name": message.answers.name}
        for call in message.tool_calls:
            function = {"name": call.name, "arguments": _marked(call.arguments, mark)}
            turn.setdefault("tool_calls", []).append(
                {"id": self._id(call, mark), "type": "function", "function": function}
            )
        return turn

    def _id(self, call: ToolCall, mark: Mark) -> str:
        return hashlib.sha256(call.id.encode()).hexdigest()[:9] if self._format.short_ids else mark(call.id)


def _with_calls_answered(messages: Sequence[ChatMessage]) -> Iterator[ChatMessage]:
    """Mistral's templates need words between a call and the user's next turn, but a user who speaks does not wait."""
    follows_call = False
    for message in messages:
        if follows_call and message.role == "user":
            yield ChatMessage("assistant", "...")
        follows_call = bool(message.tool_calls or message.answers)
        yield message


def _plain_turns(messages: Sequence[ChatMessage], functions: Sequence[Json]) -> list[tuple[str, str]]:
    """Writes tools, calls and results as ordinary turns, for a template that would leave them out.

    A model that is to answer in words sees only the results, since it would copy the JSON of its own earlier calls.
    """
    turns: list[tuple[str, str]] = []
    follows_call = False
    for message in messages:
        calls = [_json({"name": call.name, "arguments": call.arguments}) for call in message.tool_calls if functions]
        role, text = message.role, "\n".join(filter(None, [message.content, *calls]))
        if answered := message.answers:
            arguments = f" for {_json(answered.arguments)}" if answered.arguments and not functions else ""
            role, text = "user", f"Result of {answered.name}{arguments}: {text}"
        if follows_call and turns and turns[-1][0] == role:  # some templates need the roles to alternate
            text = f"{turns.pop()[1]}\n{text}"
        if text or not message.tool_calls:
            turns.append((role, text))
        follows_call = bool(message.tool_calls or answered)
    if functions:  # they join the first turn, since some templates refuse a system turn
        role, text = turns[0]
        turns[0] = role, "\n".join([PLAIN_TOOLS, *map(_json, functions), "", text])
    elif messages[-1].answers:
        turns[-1] = "user", f"{turns[-1][1]}\n{PLAIN_RESULT}"
    return turns


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _marked(value: Any, mark: Mark) -> Any:
    if isinstance(value, dict):
        return {mark(key): _marked(item, mark) for key, item in value.items()}
    if isinstance(value, list):
        return [_marked(item, mark) for item in value]
    return mark(value) if isinstance(value, str) else value
