"""The fields of a video request, under OpenAI's names and vLLM-Omni's."""

from collections.abc import Mapping
from typing import Any

from pydantic import Field

from stages.contract import VideoTask
from stages.errors import BadRequest
from stages.requests import image_fields
from stages.requests.fields import by_name, option_value, without_nulls
from stages.requests.json_limits import from_json

MAX_FPS = 120
# The fields that may hold the source, with the kind that each takes. None is either, told from the file itself.
SOURCES = {
    **dict.fromkeys(("input_reference", "input_references"), None),
    **dict.fromkeys(("image_reference", "image"), "image"),
    **dict.fromkeys(("video_reference", "video"), "video"),
}
NO = (False, "false", "False", "0")
# These would change the video, and no stage can honour them. Each may still carry a value that asks for nothing.
REFUSED: dict[str, tuple[Any, ...]] = {
    **image_fields.REFUSED,
    **dict.fromkeys(("audio_reference", "source_audio", "sound_duration", "audio_noise_mask", "characters"), ()),
    **dict.fromkeys(("control_reference", "control_type", "source_video", "video_noise_mask", "last_frame"), ()),
    **dict.fromkeys(("boundary_ratio", "aspect_ratio", "short_edge", "sampling_params_list"), ()),
    **dict.fromkeys(("generate_sound", "enable_frame_interpolation", "start_time_seconds", "stream"), NO),
    **dict.fromkeys(("n", "num_outputs_per_prompt"), (1, "1")),
}
ALIASES = {"cfg_scale": "true_cfg_scale", "extra_args": "extra_params"}
OUTRANKED = {"size": ("width", "height"), "num_frames": ("seconds",), "guidance_scale": ("true_cfg_scale",)}
OUTRANKED |= {"num_inference_steps": ("steps",)}


class VideoFields(image_fields.DrawFields):
    seconds: float | None = Field(None, gt=0, le=86_400)
    num_frames: int | None = Field(None, ge=1)
    fps: float | None = Field(None, ge=1, le=MAX_FPS)
    keep_sound: bool = True  # of a video to edit


def parse(given: Mapping[str, Any], task: VideoTask) -> tuple[VideoFields, tuple[str, Any] | None, list[str]]:
    """The checked fields, the source with the name of its field, and the names of the fields that were ignored.

    `extra_params` wins over the general fields, and they win over `video_params`.
    """
    general = by_name([*given.items(), *without_nulls(given.get("extra_body", {}), "extra_body").items()], ALIASES)
    general.pop("extra_body", None)
    extra = without_nulls(general.pop("extra_params", {}), "extra_params")
    block = without_nulls(general.pop("video_params", {}), "video_params")
    sources = [(name, item) for name in SOURCES for item in _listed(general.pop(name, []), name)]
    if len(sources) > 1:
        raise BadRequest(sources[1][0], f"a video is made from one picture or one video, got {len(sources)} sources")

    values, options, ignored = {}, {}, []
    for prefix, layer in (("video_params.", block), ("", general), ("extra_params.", extra)):
        for name, value in layer.items():
            if name in VideoFields.model_fields:
                values[name] = value
            elif name in task.options:
                options[name] = option_value(value, name)
            elif name not in REFUSED:
                ignored.append(prefix + name)
            elif value not in ("", [], {}, *REFUSED[name]):
                raise BadRequest(prefix + name, "would change the result, and this model and route cannot honour it")
    fields = VideoFields.checked({**values, "extra_params": options})
    used = fields.model_dump(exclude_none=True)
    ignored += [name for winner, names in OUTRANKED.items() for name in names if winner in used and name in used]
    if fields.quality not in (None, "lossless", "high", "auto"):
        ignored.append("quality")
    return fields.with_steps_renamed(), sources[0] if sources else None, ignored


def _listed(value: Any, field: str) -> list[Any]:
    """In a form, a reference is a file, a URL or JSON text."""
    if isinstance(value, str) and value.lstrip().startswith(("{", "[")):
        value = from_json(value, field)
    return value if isinstance(value, list) else [value]
