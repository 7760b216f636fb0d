"""Tiny causal LMs whose templates show tools in each family's way, and a way to script what they write."""

import contextlib

import openai
from tokenizers import AddedToken
from transformers import AutoTokenizer

from tests.support.models.tiny_lm import save_lm
from tests.support.servers.in_process import serve_in_process

# Every value is bounded, so that even a random model ends its answer.
SCHEMA = {
    "type": "object",
    "properties": {
        "city": {"type": "string", "maxLength": 6},
        "days": {"type": "array", "items": {"$ref": "#/$defs/day"}, "maxItems": 2},
        "unit": {"enum": ["C", "F", None]},
    },
    "required": ["city", "days"],
    "additionalProperties": False,
    "$defs": {"day": {"type": "integer", "minimum": 1, "maximum": 31}},
}
WEATHER = {"type": "function", "function": {"name": "weather", "description": "The forecast.", "parameters": SCHEMA}}
CLOCK = {"type": "function", "function": {"name": "clock"}}

# For each family: its tags, whether they are special tokens, and how its template writes a call.
FAMILIES = {
    "qwen": (["<tool_call>", "</tool_call>"], False, "<tool_call>{{ call.function | tojson }}</tool_call>"),
    "untokenised qwen": ([], False, "<tool_call>{{ call.function | tojson }}</tool_call>"),
    "llama": (["<|python_tag|>"], True, 'ipython "parameters": {{ call.function.arguments | tojson }}'),
    "mistral": (["[TOOL_CALLS]"], True, "[TOOL_CALLS]{{ call.function | tojson }}{{ call.id }}"),
    "new mistral": (["[TOOL_CALLS]", "[ARGS]"], True, "[TOOL_CALLS]{{ call.function.name }}[ARGS]"),
}
TEMPLATE = (
    "{% if tools %}<|turn|>tools\n{{ tools | tojson }}<|end|>{% endif %}"
    "{% for message in messages %}<|turn|>{{ message.role }}{{ message.tool_call_id }}\n{{ message.content }}"
    "{% for call in message.tool_calls %}CALL{% endfor %}<|end|>{% endfor %}"
    "<|turn|>assistant\n{% if enable_thinking is false %}no thought{% endif %}{{ preface }}"
)
# Mistral's rule, which does not count the turns that have calls or results.
ALTERNATION = (
    "{% for message in messages if message.role in ('user', 'assistant') and not message.tool_calls %}"
    "{% if message.role != loop.cycle('user', 'assistant') %}{{ raise_exception('roles must alternate') }}{% endif %}"
    "{% endfor %}"
)


def save_tool_lm(folder, family):
    """Its head has more rows than its tokenizer has tokens, as Qwen's does."""
    tags, special, call = FAMILIES[family]
    tokenizer = AutoTokenizer.from_pretrained(save_lm(folder, vocab_size=352))
    tokenizer.add_tokens([AddedToken(tag, special=special, normalized=False) for tag in tags], special_tokens=special)
    tokenizer.chat_template = ALTERNATION * (family == "mistral") + TEMPLATE.replace("CALL", call)
    tokenizer.save_pretrained(folder)
    return folder


@contextlib.contextmanager
def serving_lm(folder):
    """An HTTP client, with OpenAI's in `sdk` and the model's stage in `stage`."""
    with (
        serve_in_process(model=str(folder), served_model_name="lm") as api,
        openai.OpenAI(base_url=str(api.base_url.join("/v1")), api_key="none", max_retries=0) as api.sdk,
    ):
        api.stage = api.links["lm"].stage
        yield api


class Script:
    """Makes the model prefer these tokens, so only a grammar can keep it from them."""

    def __init__(self, tokens):
        self.left = list(tokens)

    def __call__(self, logits):
        logits[self.left[0] if self.left else 1] += 1000
        return logits

    def accept(self, token):
        del self.left[:1]


@contextlib.contextmanager
def scripted(stage, text):
    """Within the block the model wants to write this text, and then to end. Yields its prompts, as text."""
    prompts = []

    def open_scripted(message):
        job = type(stage).open(stage, message)
        job.processors = [Script(stage.tokenizer.encode(text)), *job.processors]
        prompts.append(stage.tokenizer.decode(job.prompt))
        return job

    stage.open = open_scripted
    try:
        yield prompts
    finally:
        del stage.open
