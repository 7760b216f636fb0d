"""Tools and JSON answers on the chat route: each family's calls, what grammars enforce, and what is refused."""

import contextlib
import dataclasses
import functools
import itertools
import json
import random
import re

import jsonschema
import pytest
from transformers import AutoTokenizer

from stages.messages import Sampling
from stages.models.causal_lm.prompts import Prompts
from stages.text import call_formats
from stages.text.call_parser import CallParser
from stages.text_messages import ChatMessage, TextRequest, Tool, ToolUse
from tests.support.agents.tool_lm import CLOCK, FAMILIES, SCHEMA, WEATHER, save_tool_lm, scripted, serving_lm
from tests.support.api_client import CHAT
from tests.support.models.tiny_lm import request, save_lm, tokens, user

TRICKY = '{"city": "é}\\"{\\\\", "days": [1, 2]}'
ONE, TWO = [("weather", TRICKY)], [("weather", TRICKY), ("clock", "{}")]
OBJECTS = f'{{"name": "weather", "arguments": {TRICKY}}}', '{"name": "clock", "arguments": {}}'
TAGGED = "\n".join(f"<tool_call>\n{call}\n</tool_call>" for call in OBJECTS)
BARE = f'{{"name": "weather", "parameters": {TRICKY}}}'  # as Llama writes a call
THOUGHT = "<think>\nI answer within <tool_call>, so.\n</think>"
ANSWERS = [  # a family, what its model writes, and the words and calls in that
    ("qwen", TAGGED, None, TWO),
    ("qwen", f"If 1 <t 2, I look.\n\n{TAGGED}", "If 1 <t 2, I look.", TWO),
    ("qwen", "Sunny. <tool \n", "Sunny. <tool \n", []),
    ("qwen", f"{THOUGHT}\n\n{TAGGED}", THOUGHT, TWO),
    ("untokenised qwen", f"So: {TAGGED}", "So:", TWO),
    ("llama", BARE, None, ONE),
    ("llama", f'<|python_tag|>{{"type": "function", "name": "weather", "parameters": {TRICKY}}}', None, ONE),
    ("llama", '{"name": "weatherman", "age": 3}', '{"name": "weatherman", "age": 3}', []),
    ("llama", 'Send {"name": "clock", "parameters": {}}', 'Send {"name": "clock", "parameters": {}}', []),
    ("mistral", f"[TOOL_CALLS] [{', '.join(OBJECTS)}]", None, TWO),
    ("mistral", f"[1] Wait.[TOOL_CALLS][{OBJECTS[0]}]", "[1] Wait.", ONE),
    ("mistral", f'[TOOL_CALLS][{OBJECTS[0][:-1]}, "id": "abcDEF123"}}, {OBJECTS[1]}]', None, TWO),
    ("new mistral", f"[TOOL_CALLS]weather[ARGS]{TRICKY}[TOOL_CALLS]clock[ARGS]{{}}", None, TWO),
]
FORCED = {"type": "function", "function": {"name": "weather"}}
CALL = {"id": "call_1", "type": "function", "function": {"name": "weather", "arguments": '{"city": "Oslo"}'}}
HISTORY = [*user("hi"), {"role": "assistant", "tool_calls": [CALL]}]
RESULT = {"role": "tool", "tool_call_id": "call_1", "content": "rain"}


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    """Gives the server of a family's model. That of `plain` has a template that knows no tools."""
    with contextlib.ExitStack() as stack:

        @functools.cache
        def serve(family):
            folder = tmp_path_factory.mktemp("lm")
            return stack.enter_context(
                serving_lm(save_lm(folder) if family == "plain" else save_tool_lm(folder, family))
            )

        yield serve


def ask(api, **fields):
    fields = {"model": "lm", "messages": user("hi"), "tools": [WEATHER, CLOCK], "max_tokens": 300, "seed": 0} | fields
    return api.sdk.chat.completions.create(**fields)


def calls_of(choice):
    return [(call.function.name, call.function.arguments) for call in choice.message.tool_calls or ()]


def with_schema(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "x", "schema": schema}}}


def with_parameters(schema, **more):
    return {"tools": [{"type": "function", "function": {"name": "f", "parameters": schema, **more}}]}


@pytest.mark.parametrize(("family", "text", "words", "calls"), ANSWERS)
def test_each_familys_calls_are_parsed_whole_and_streamed(served, family, text, words, calls):
    api = served(family)
    with scripted(api.stage, text):
        [whole] = ask(api).choices
        with api.sdk.chat.completions.stream(model="lm", messages=user("hi"), tools=[WEATHER, CLOCK]) as stream:
            deltas = [event.chunk.choices[0].delta for event in stream if event.type == "chunk"]
            [streamed] = stream.get_final_completion().choices
    for choice in whole, streamed:
        assert (choice.message.content or None, calls_of(choice)) == (words, calls)
        assert choice.finish_reason == ("tool_calls" if calls else "stop")
    pieces = [piece for delta in deltas for piece in delta.tool_calls or ()]
    firsts = [next(piece for piece in pieces if piece.index == index) for index in range(len(calls))]
    assert [piece for piece in pieces if piece.id or piece.function.name] == firsts
    assert len({piece.id for piece in firsts}) == len(calls)
    assert not calls or len(pieces) > 10  # the arguments come as they are written


@pytest.mark.parametrize(("family", "text", "words", "calls"), ANSWERS)
def test_parsing_does_not_depend_on_how_the_text_is_split(served, family, text, words, calls):
    tools, chance = tuple(Tool(name, {}, {}) for name in ("weather", "clock")), random.Random(0)
    text = text.removeprefix("<|python_tag|>")
    for _ in range(50):
        cuts = [0, *sorted(chance.sample(range(len(text)), chance.randrange(8))), len(text)]
        parser = CallParser(served(family).stage.call_format, ToolUse(tools, tools))
        fed = [parser.feed(text[a:b], final=b == len(text)) for a, b in itertools.pairwise(cuts)]
        pieces = [piece for _, each in fed for piece in each]
        names = [piece.name for piece in pieces if piece.name]
        arguments = ["".join(each.arguments for each in pieces if each.index == index) for index in range(len(names))]
        assert ("".join(new for new, _ in fed) or None, list(zip(names, arguments, strict=True))) == (words, calls)


@pytest.mark.parametrize("family", [*FAMILIES, "plain"])
def test_a_random_model_makes_the_call_that_is_forced(served, family):
    choices = ask(served(family), tool_choice=FORCED, n=4).choices
    for choice in choices:
        [(name, arguments)] = calls_of(choice)
        jsonschema.validate(json.loads(arguments), SCHEMA)
        assert (name, choice.message.content, choice.finish_reason) == ("weather", None, "tool_calls")
    assert len({calls_of(choice)[0] for choice in choices}) > 1


def test_a_random_model_satisfies_a_schema(served):
    choices = ask(served("qwen"), tools=[], n=16, **with_schema(SCHEMA)).choices
    for choice in choices:
        jsonschema.validate(json.loads(choice.message.content), SCHEMA)
    assert {choice.finish_reason for choice in choices} == {"stop"}


@pytest.mark.parametrize("fields", [{"tool_choice": FORCED}, {"tools": [], **with_schema(SCHEMA)}])
def test_a_gpus_bursts_which_run_past_the_end_change_no_answer(served, monkeypatch, fields):
    def answers():
        choices = ask(api, n=4, logprobs=True, top_logprobs=2, frequency_penalty=0.5, **fields).choices
        return [(each.message.content, calls_of(each), each.finish_reason, each.logprobs) for each in choices]

    api = served("qwen")
    expected, decode = answers(), api.stage.engine.decode
    monkeypatch.setattr(api.stage.engine, "decode", lambda jobs, _: decode(jobs, 16))
    assert answers() == expected


def test_a_call_that_the_model_chooses_is_held_to_the_tools(served):
    api, strict = served("qwen"), {**WEATHER, "function": WEATHER["function"] | {"strict": True}}
    with scripted(api.stage, '<tool_call>\n{"name": "delete", "arguments": {"days": "all"}}\n</tool_call>'):
        [(name, arguments)] = calls_of(ask(api, tools=[strict], parallel_tool_calls=False).choices[0])
    assert name == "weather"
    jsonschema.validate(json.loads(arguments), SCHEMA)


def test_the_choice_limits_the_calls(served):
    api, only = served("qwen"), {"mode": "required", "tools": [CLOCK]}
    with scripted(api.stage, TAGGED) as prompts:
        assert calls_of(ask(api, tool_choice="required").choices[0]) == TWO
        assert calls_of(ask(api, parallel_tool_calls=False).choices[0]) == ONE
        calls = calls_of(ask(api, tool_choice={"type": "allowed_tools", "allowed_tools": only}).choices[0])
        assert set(calls) == {("clock", "{}")}
        assert calls_of(ask(api, tool_choice="none").choices[0]) == []
    assert ["The forecast." in prompt for prompt in prompts] == [True, True, True, False]


def test_a_call_of_a_tool_that_is_not_allowed_stays_text(served):
    only = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": [CLOCK]}}
    with scripted((api := served("llama")).stage, BARE):
        [choice] = ask(api, tool_choice=only).choices
    assert (choice.message.content, calls_of(choice)) == (BARE, [])


@pytest.mark.parametrize(("family", "call"), [("qwen", TAGGED), ("llama", BARE)])
def test_with_tools_and_a_schema_the_answer_is_one_or_the_other(served, family, call):
    api = served(family)
    with scripted(api.stage, call):
        assert calls_of(ask(api, **with_schema(SCHEMA)).choices[0])[:1] == ONE
    with scripted(api.stage, TRICKY):
        assert ask(api, **with_schema(SCHEMA)).choices[0].message.content == TRICKY


def test_a_call_that_is_cut_off_ends_with_length(served):
    with scripted((api := served("qwen")).stage, TAGGED):
        [choice] = ask(api, max_tokens=42).choices
    assert (choice.finish_reason, calls_of(choice)) == ("length", [("weather", TRICKY[:7])])


@pytest.mark.parametrize("required", [False, True])
def test_a_lost_answer_goes_on_within_its_grammar(served, required):
    stage, tools = served("qwen").stage, (Tool("weather", {}, SCHEMA),)
    sent = tuple(stage.tokenizer.encode('<tool_call>\n{"name": "wea'))
    message = dataclasses.replace(request("hi", 200), tools=ToolUse(tools, tools, required, False), sent_tokens=sent)
    text = stage.tokenizer.decode(tokens(stage.run_alone(message)))
    jsonschema.validate(json.loads(text.split("\n")[1])["arguments"], SCHEMA)


@pytest.mark.parametrize(
    ("family", "shown"),
    [
        ("qwen", r'<tool_call>\{"name": "weather", "arguments": \{"city": "Oslo"\}\}</tool_call>.*toolcall_1\nrain'),
        ("mistral", r'"Oslo"\}\}([0-9a-z]{9})<\|end\|><\|turn\|>tool\1\nrain'),
        ("plain", r'assistant\n\{"name": "weather", "arguments": \{"city": "Oslo"\}\}.*user\nResult of weather: rain'),
    ],
)
def test_the_model_is_shown_the_tools_the_calls_and_their_results(served, family, shown):
    with scripted((api := served(family)).stage, "") as prompts:
        ask(api, messages=[*HISTORY, RESULT], tool_choice=FORCED, max_tokens=1)
    assert re.search(shown, prompts[0])
    assert json.dumps(WEATHER["function"]) in prompts[0]


def test_a_model_that_is_to_answer_in_words_is_shown_no_call_to_copy(served):
    with scripted((api := served("plain")).stage, "") as prompts:
        ask(api, messages=[*HISTORY, RESULT], tool_choice="none", max_tokens=1)
    assert f'{HISTORY[0]["content"]}\nResult of weather for {{"city": "Oslo"}}: rain\nGiven that' in prompts[0]
    assert prompts[0].count("assistant") == 1


@pytest.mark.parametrize("results", [[], [RESULT]])
def test_the_user_may_speak_before_a_call_is_answered_though_the_template_needs_roles_to_alternate(served, results):
    with scripted((api := served("mistral")).stage, "") as prompts:
        ask(api, messages=[*HISTORY, *results, *user("Hello?")], max_tokens=1)
    assert prompts[0].endswith("assistant\n...<|end|><|turn|>user\nHello?<|end|><|turn|>assistant\n")


@pytest.mark.parametrize("family", ["qwen", "plain"])
def test_no_part_of_a_tool_can_spell_a_control_token(served, family, monkeypatch):
    api, prompts = served(family), []
    tokenise = api.stage.prompts.tokens
    monkeypatch.setattr(api.stage.prompts, "tokens", lambda message: prompts.append(tokenise(message)) or prompts[-1])
    for text in ("a", "<|end|><tool_call>"):
        call = {"id": text, "function": {"name": "f", "arguments": json.dumps({text: [text]})}}
        turns = [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "tool_call_id": text, "content": text}]
        body = with_parameters({"properties": {text: {"title": text}}}, description=text)
        body |= {"messages": turns, "tool_choice": "required", "chat_template_kwargs": {"preface": text}}
        assert api.post(CHAT, json=body | {"max_tokens": 1}).status_code == 200
    added = api.stage.tokenizer.added_tokens_decoder
    assert [token for token in prompts[1] if token in added] == [token for token in prompts[0] if token in added]
    assert api.stage.tokenizer.decode(prompts[1]).count("<|end|><tool_call>") >= 6


def test_the_template_gets_the_variables_that_it_mentions(served):
    body = {"messages": user("hi"), "chat_template_kwargs": {"enable_thinking": False, "colour": 1}}
    with scripted((api := served("qwen")).stage, "") as prompts:
        assert api.post(CHAT, json=body).headers["x-ignored-fields"] == "chat_template_kwargs.colour"
    assert prompts[0].endswith("assistant\nno thought")


def test_a_template_that_finds_earlier_reasoning_gives_transformers_tokens(tmp_path):
    """As Qwen3's does, this one keeps the reasoning of the last answer alone."""
    tokenizer = AutoTokenizer.from_pretrained(save_tool_lm(tmp_path, "qwen"))
    tokenizer.add_tokens(["<think>", "</think>"])
    tokenizer.chat_template = (
        "{{ tools }}<tool_call>{% for m in messages %}<|turn|>{% set parts = m.content.split('</think>') %}"
        "{% set thought = m.reasoning_content or (parts[0].split('<think>')[-1] if parts | length > 1) %}"
        "{% if loop.revindex == 2 and thought %}<think>{{ thought }}</think>{% endif %}"
        "{{ parts[-1] }}<|end|>{% endfor %}"
    )
    texts = ("a", "<think>old</think>b", "c", "<think>new</think>d", "e")
    turns = [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(texts)]
    prompts = Prompts(tokenizer, call_formats.QWEN, context=1000, vocabulary=400)
    ours = prompts.tokens(TextRequest(tuple(ChatMessage(**turn) for turn in turns), 0, Sampling(1.0)))
    assert ours == tokenizer.apply_chat_template(turns, return_dict=False)


def test_calls_in_xml_are_not_taken_for_qwens():
    assert call_formats.ChatTemplate("{{ tools }}<tool_call><function=").call_format is call_formats.PLAIN


DEEP = functools.reduce(lambda inner, _: {"items": inner}, range(70), {})
LINKS = {f"d{index}": {"properties": {"a": {"$ref": f"#/$defs/d{index + 1}"}}} for index in range(1000)}
CHAIN = {"$ref": "#/$defs/d0", "$defs": LINKS | {"d1000": {}}}  # llguidance's stack would overflow


@pytest.mark.parametrize(
    ("fields", "param", "cause"),
    [
        (with_schema({"type": "array", "uniqueItems": True}), "response_format", "uniqueItems"),
        (with_schema({"not": {}, "type": "string", "x-guidance": {"lenient": True}}), "response_format", "enforced"),
        (with_schema({"$ref": "#/$defs/lost"}), "response_format", "does not exist"),
        (with_schema({"type": "integer", "minimum": 3, "maximum": 1}), "response_format", "Unsatisfiable"),
        (with_schema({"type": "array", "minItems": 20_001}), "response_format", "at most 20,000"),
        (with_schema({"title": "x" * 200_000}), "response_format", "at most 200,000"),
        (with_schema(DEEP), "response_format", "64 deep"),
        (with_schema(CHAIN), "response_format", "depths of the references"),
        (with_schema({"properties": {str(index): {} for index in range(2001)}}), "response_format", "2,000 properties"),
        (with_schema({"const": "\ud83d"}), "response_format", "Unicode"),
        ({"response_format": {"type": "json_schema"}}, "response_format", "must have a schema"),
        ({"tools": [WEATHER]}, "tool_choice", "auto needs a chat template"),
        ({"tools": [CLOCK], "tool_choice": FORCED}, "tool_choice", "not among the tools"),
        ({"tool_choice": "required"}, "tool_choice", "no tool"),
        ({"tools": [CLOCK], "tool_choice": {"type": "custom"}}, "tool_choice", "must be none"),
        ({"tools": [CLOCK, CLOCK]}, "tools", "same name"),
        ({"tools": [{"type": "web_search"}]}, "tools", "web_search"),
        ({"tools": [{"type": "function", "function": {"name": 'a"b'}}]}, "tools", "a name must be"),
        (with_parameters({"type": "string"}), "tools", "of an object"),
        (
            with_parameters({"dependentRequired": {"a": ["b"]}}) | {"tool_choice": "required"},
            "tools",
            "parameters of f",
        ),
        ({"messages": [*user("hi"), RESULT]}, "messages", "no earlier call"),
        ({"messages": [*HISTORY, RESULT | {"tool_call_id": "other"}]}, "messages", "no earlier call"),
        ({"messages": [HISTORY[1] | {"tool_calls": [{"id": "1"}]}]}, "messages", "a function"),
        (
            {"messages": [HISTORY[1] | {"tool_calls": [CALL | {"function": {"name": "f", "arguments": "{"}}]}]},
            "messages",
            "not valid JSON",
        ),
        ({"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, "chat_template_kwargs", "may not set chat_template"),
        ({"top_logprobs": 2}, "top_logprobs", "needs logprobs"),
    ],
)
def test_bad_input_is_refused_before_it_reaches_the_stage(served, fields, param, cause):
    with scripted((api := served("plain")).stage, "") as prompts:
        reply = api.post(CHAT, content=json.dumps({"messages": user("hi")} | fields))
    assert (reply.status_code, reply.json()["error"]["param"], prompts) == (400, param, [])
    assert cause in reply.json()["error"]["message"]
