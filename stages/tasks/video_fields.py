"""The fields of a video request, under OpenAI's names and vLLM-Omni's."""

from typing import Any, ClassVar

from pydantic import Field

from stages.errors import BadRequest
from stages.requests.fields import Refused, without_nulls
from stages.requests.image_fields import DiffusionFields
from stages.requests.json_limits import from_json

MAX_FPS = 120
# The fields that may hold the source, with the kind that each takes. None is either, told from the file itself.
SOURCES = {
    **dict.fromkeys(("input_reference", "input_references"), None),
    **dict.fromkeys(("image_reference", "image"), "image"),
    **dict.fromkeys(("video_reference", "video"), "video"),
}
NO = (False, "false", "False", "0")
OUTRANKED = {"size": ("width", "height"), "num_frames": ("seconds",), "guidance_scale": ("true_cfg_scale",)}
OUTRANKED |= {"num_inference_steps": ("steps",)}


class VideoFields(DiffusionFields):
    REFUSED: ClassVar[Refused] = {
        **{name: idle for name, idle in DiffusionFields.REFUSED.items() if name not in ("flow_shift", "num_frames")},
        **dict.fromkeys(("audio_reference", "source_audio", "sound_duration", "audio_noise_mask", "characters"), ()),
        **dict.fromkeys(("control_reference", "control_type", "source_video", "video_noise_mask", "last_frame"), ()),
        **dict.fromkeys(("boundary_ratio", "aspect_ratio", "short_edge", "sampling_params_list"), ()),
        **dict.fromkeys(("generate_sound", "enable_frame_interpolation", "start_time_seconds", "stream"), NO),
        **dict.fromkeys(("n", "num_outputs_per_prompt"), (1, "1")),
    }

    seconds: float | None = Field(None, gt=0, le=86_400)
    num_frames: int | None = Field(None, ge=1)
    fps: float | None = Field(None, ge=1, le=MAX_FPS)
    keep_sound: bool = True  # of a video to edit

    @classmethod
    def pop_blocks(cls, general: dict[str, Any]) -> dict[str, dict[str, Any]]:
        return {"video_params.": without_nulls(general.pop("video_params", {}), "video_params")}

    def without_effect(self) -> list[str]:
        """The fields that were given, and that another field makes idle."""
        given = self.model_dump(exclude_none=True)
        idle = [name for winner, names in OUTRANKED.items() for name in names if winner in given and name in given]
        return idle + ["quality"] * (self.quality not in (None, "lossless", "high", "auto"))


def pop_source(general: dict[str, Any]) -> tuple[str, Any] | None:
    """Takes out the first frame or the video to edit, and gives it with the name of its field."""
    sources = [(name, item) for name in SOURCES for item in _listed(general.pop(name, []), name)]
    if len(sources) > 1:
        raise BadRequest(sources[1][0], f"a video is made from one picture or one video, got {len(sources)} sources")
    return sources[0] if sources else None


def _listed(value: Any, field: str) -> list[Any]:
    """In a form, a reference is a file, a URL or JSON text."""
    if isinstance(value, str) and value.lstrip().startswith(("{", "[")):
        value = from_json(value, field)
    return value if isinstance(value, list) else [value]
