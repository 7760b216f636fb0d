"""The fields of a chat request to a model that answers in words."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, field_validator

from stages.contract import TextTask
from stages.errors import BadRequest
from stages.requests.fields import Fields, Seed, by_name, without_nulls

# These would change the answer, and no engine here honours them. Each may still carry a value that asks for nothing.
REFUSED: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(("tools", "functions", "web_search_options", "prompt", "lora", "logit_bias"), ()),
    **dict.fromkeys(("stop_token_ids", "allowed_token_ids", "bad_words", "truncate_prompt_tokens", "documents"), ()),
    **dict.fromkeys(("structured_outputs", "guided_json", "guided_regex", "guided_choice", "guided_grammar"), ()),
    **dict.fromkeys(("chat_template", "chat_template_kwargs"), ()),
    **dict.fromkeys(("presence_penalty", "frequency_penalty", "min_p", "min_tokens", "top_logprobs"), (0,)),
    **dict.fromkeys(("repetition_penalty", "length_penalty", "best_of"), (1,)),
    **dict.fromkeys(("logprobs", "echo", "use_beam_search", "continue_final_message"), (False,)),
    **dict.fromkeys(("include_stop_str_in_output", "add_special_tokens"), (False,)),
    **dict.fromkeys(("add_generation_prompt", "skip_special_tokens"), (True,)),
    **dict.fromkeys(("tool_choice", "function_call"), ("none", "auto")),
    "response_format": ({"type": "text"},),
    "reasoning_effort": ("none",),
    "verbosity": ("medium",),
}
REFUSED_WITH_SIGHT = REFUSED | dict.fromkeys(("mm_processor_kwargs", "media_io_kwargs"), ())


class StreamOptions(BaseModel):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class TextFields(Fields):
    messages: list[dict[str, Any]] = Field(min_length=1, max_length=4096)
    model: str | None = None
    n: int = Field(1, ge=1, le=16)
    seed: Seed | None = None
    temperature: float | None = Field(None, ge=0, le=2)
    top_p: float | None = Field(None, gt=0, le=1)
    top_k: int | None = Field(None, ge=-1)
    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)  # the newer name, which wins
    stop: list[Annotated[str, Field(max_length=256)]] = Field([], max_length=16)
    ignore_eos: bool = False
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    return_stage_metrics: bool = False
    modalities: list[Literal["text", "audio"]] | None = Field(None, min_length=1)
    audio: dict[str, Any] | None = None  # OpenAI's `format` and `voice`, and any other field of a speech request
    voice: Any = None  # vLLM-Omni's place for it
    extra_params: dict[str, Any] = Field({})  # once parsed, only the model's options

    @field_validator("stop", mode="before")
    @classmethod
    def _one_or_several(cls, stop: Any) -> Any:
        return [stop] if isinstance(stop, str) else stop


def parse(given: Mapping[str, Any], task: TextTask) -> tuple[TextFields, list[str]]:
    """The checked fields, and the names of those that were ignored.

    `extra_params` wins over the general fields, and they win over `sampling_params_list`.
    """
    general = by_name([*given.items(), *without_nulls(given.get("extra_body", {}), "extra_body").items()], {})
    general.pop("extra_body", None)
    by_stage = general.pop("sampling_params_list", [])
    if not isinstance(by_stage, list):
        raise BadRequest("sampling_params_list", "must be a list with one object for each stage")
    layers = {
        "sampling_params_list.": without_nulls(by_stage[0] if by_stage else {}, "sampling_params_list"),
        "": general,
        **{f"{name}.": without_nulls(general.pop(name, {}), name) for name in ("extra_args", "extra_params")},
    }
    values, options, ignored = {}, {}, []
    refused = REFUSED_WITH_SIGHT if task.sight else REFUSED
    for prefix, layer in layers.items():
        for name, value in layer.items():
            if name == "speaker":
                values["voice"] = value
            elif name in TextFields.model_fields:
                values[name] = value
            elif name in task.options:
                options[name] = value
            elif name not in refused:
                ignored.append(prefix + name)
            elif value not in ("", [], {}, *refused[name]):
                raise BadRequest(prefix + name, "would change the result, and this text model cannot honour it")
    return TextFields.checked({**values, "extra_params": options}), ignored
