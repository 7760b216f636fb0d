"""The chat request behind one response: its fields, and its prompt when the history has outgrown the context."""

import contextlib
import dataclasses
from collections.abc import AsyncGenerator, Sequence

from stages.errors import BadRequest, ContextLengthError
from stages.outputs import Output
from stages.requests.context import Flow, RequestContext
from stages.streams import closing
from stages.tasks.realtime.events import Json
from stages.tasks.realtime.history import chat_messages, oldest_turns, prompt_items
from stages.tasks.realtime.items import Item
from stages.tasks.realtime.settings import AudioOutput, Retention, Settings
from stages.tasks.speech_fields import VoiceFields
from stages.tasks.spoken_chat import SpokenChat
from stages.tasks.synthesizer import Synthesizer
from stages.text.generation import TextGeneration, renamed_fields
from stages.text.reasoning import Reasoning
from stages.text_messages import TextRequest

ANSWER_SHARE = 0.25  # of the model's context, which the history leaves free
# Of a history that is too long. Many turns are dropped at once, so that the next ones find their prefix in the cache.
KEPT_SHARE = 0.7


class Answer:
    """`context` is that of one request, so the answer is admitted once however often its prompt is shortened."""

    def __init__(self, context: RequestContext, settings: Settings, items: Sequence[Item]) -> None:
        self.context, self.settings, self.items = context, settings, items
        self.generation: TextGeneration | None = None
        self.voice: Synthesizer[VoiceFields] | None = None
        self.output_tokens = 0

    async def outputs(self) -> AsyncGenerator[Output, None]:
        """Text deltas and tool calls; if the answer is spoken, also audio and word times."""
        # The turn may have been admitted by the recogniser, which knows nothing of the chat model's load.
        with self.context.renewed().bind("text", model=self.settings.model).admit():
            if self.settings.speaks:
                self.voice = await resolve_voice(self.context, self.settings.audio.output)
        truncation, has_begun = self.settings.truncation, False
        kept_share = min(truncation.retention_ratio, 0.9) if isinstance(truncation, Retention) else KEPT_SHARE
        items = prompt_items(self.items, with_dropped=truncation == "disabled")
        while True:
            oldest = set() if truncation == "disabled" else set(oldest_turns(items, kept_share))
            try:
                self.generation = await self._resolve(items, ANSWER_SHARE if oldest else 0)
                async with contextlib.aclosing(self.generation.events()) as events:
                    async for output in (each.item async for each in events if isinstance(each.item, Output)):
                        for item in () if has_begun else set(self.items) - set(items):
                            item.is_dropped = True  # only now, or one huge message would cost the whole history
                        has_begun, self.output_tokens = True, self.output_tokens + len(output.tokens)
                        yield output
                return
            except ContextLengthError:
                if has_begun or not oldest:
                    raise
                items = [item for item in items if item not in oldest]

    def usage(self) -> Json:
        """The model reads and writes only text. A cancelled call has not reported the size of its prompt."""
        text = self.generation
        own = [each.item.usage for each in text.reports if each.model == text.context.model_name] if text else []
        prompt, cached = max((each.text for each in own), default=0), max((each.cached for each in own), default=0)
        return {
            "total_tokens": prompt + self.output_tokens,
            "input_tokens": prompt,
            "output_tokens": self.output_tokens,
            "input_token_details": {"text_tokens": prompt, "audio_tokens": 0, "cached_tokens": cached},
            "output_token_details": {"text_tokens": self.output_tokens, "audio_tokens": 0},
        }

    async def _resolve(self, items: Sequence[Item], reserved_share: float) -> TextGeneration:
        fields = self.settings.chat_fields() | {"messages": chat_messages(self.settings.instructions, items)}
        if "chat_template_kwargs" in self.context.bind("text", model=self.settings.model).tasks["text"].takes:
            fields["chat_template_kwargs"] = {"enable_thinking": False}  # which would leave the listener in silence
        with renamed_fields({"max_tokens": "max_output_tokens"}):
            text: TextGeneration = await self.context.resolve("text", fields | {"stream": True})
        text.request = dataclasses.replace(text.request, reserved_share=reserved_share)
        text.samples, text.flow = [text.request], _without_reasoning(text.flow)
        return SpokenChat(text, self.voice) if self.voice else text


async def resolve_voice(context: RequestContext, output: AudioOutput) -> Synthesizer[VoiceFields]:
    """With word times, if the server has an aligner for the voice's language."""
    if why := context.missing.get("speech"):
        raise BadRequest("output_modalities", why)
    with renamed_fields({name: f"audio.output.{name}" for name in AudioOutput.model_fields}):
        speech, fields = context.bind("speech", model=output.model), output.task_fields()
        task = speech.tasks["speech"]
        try:
            voice = await task.resolve_voice(fields | {"word_timestamps": "align" in speech.tasks}, speech, VoiceFields)
        except BadRequest:
            voice = await task.resolve_voice(fields, speech, VoiceFields)
    assert isinstance(voice, Synthesizer)
    return dataclasses.replace(voice, first_clause=True)


def _without_reasoning(flow: Flow) -> Flow:
    """For a model that reasons whatever it is told."""

    async def answer(request: TextRequest, stages: object) -> AsyncGenerator[object, None]:
        reasoning = Reasoning()
        async with closing(flow(request, stages)) as outputs:
            async for output in outputs:
                if isinstance(output, Output) and (count := reasoning.feed(output.text)):
                    output = dataclasses.replace(output, text=output.text[count:])
                yield output

    return answer
