"""The `defaults` key: what a model's requests get for the fields that they leave out."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from pydantic import BaseModel, ConfigDict, Field

from stages.contract import ImageTask, Model, TextTask
from stages.errors import BadRequest, BadSetup
from stages.messages import ImageRequest, Sampling
from stages.requests.video import VideoRequest
from stages.sizes import Size, Sizes
from stages.tasks.speech import SpeechTask
from stages.tasks.video import VideoTask

TASKS = ("images", "video", "text", "speech")
SIZE = {"size", "width", "height"}
FROM_THE_CLIENT = ("image", "ref_audio")  # which some models need, and no default gives
Task = ImageTask | VideoTask | TextTask | SpeechTask


class RequestDefaults(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    size: str | None = Field(default=None, pattern=r"^[0-9]{1,9}[xX][0-9]{1,9}$")
    width: int | None = None
    height: int | None = None
    num_inference_steps: int | None = Field(default=None, ge=1, le=200)
    guidance_scale: float | None = Field(default=None, ge=0, le=20)
    true_cfg_scale: float | None = Field(default=None, ge=0, le=20)
    negative_prompt: str | None = None
    flow_shift: float | None = Field(default=None, ge=0.01, le=100)
    num_frames: int | None = Field(default=None, ge=1)
    fps: float | None = Field(default=None, ge=1, le=120)
    seed: int | None = Field(default=None, ge=-(2**63), lt=2**63)
    temperature: float | None = Field(default=None, ge=0, le=100)
    top_p: float | None = Field(default=None, gt=0, le=1)
    top_k: int | None = Field(default=None, ge=-1)
    max_tokens: int | None = Field(default=None, ge=1)
    voice: str | None = None
    language: str | None = None
    instructions: str | None = None
    speed: float | None = Field(default=None, ge=0.25, le=4)
    max_new_tokens: int | None = Field(default=None, ge=1)
    extra_params: dict[str, Any] = {}

    def given(self) -> dict[str, Any]:
        return self.model_dump(exclude={*TASKS, "extra_params"}, exclude_none=True) | self.extra_params


class Defaults(RequestDefaults):
    """A key goes to each of the model's tasks that takes it. One under a task's name goes there alone, and wins."""

    images: RequestDefaults | None = None
    video: RequestDefaults | None = None
    text: RequestDefaults | None = None
    speech: RequestDefaults | None = None


def taken_by(task: Task) -> set[str]:
    """The fields and the model options that may have a default."""
    if isinstance(task, SpeechTask | TextTask):
        return task.default_names()
    own = {"seed", *task.defaults, *task.options} - {"guidance_scale", "extra_params"}
    if isinstance(task, VideoTask):
        return own | SIZE | {"flow_shift", "guidance_scale", "true_cfg_scale"}
    return own | SIZE | {*task.guidance_fields, *task.takes} - {"lora"}


def with_defaults(models: Mapping[str, Model], defaults: Defaults) -> dict[str, Model]:
    """A voice beside the first model takes only what stands under `speech`."""
    result, general = dict(models), defaults.given()
    unused, absent = set(general), {kind for kind in TASKS if getattr(defaults, kind)}
    for index, (name, model) in enumerate(models.items()):
        for kind, task in ((kind, task) for kind in TASKS if (task := getattr(model, kind))):
            own, taken = (getattr(defaults, kind) or RequestDefaults()).given(), taken_by(task)
            for key in sorted(own.keys() - taken):
                raise BadSetup(f"defaults.{kind}.{key}: this model takes only {', '.join(sorted(taken))}")
            shared = {key: general[key] for key in taken & general.keys() if index == 0}
            unused, absent = unused - shared.keys(), absent - {kind}
            if given := _sides(shared) | _sides(own):
                try:
                    result[name] = replace(result[name], **{kind: _applied(task, given)})
                except BadRequest as error:
                    key = str(error.field).removeprefix("extra_params.")
                    raise BadSetup(f"defaults.{f'{kind}.' * bool(own)}{key}: {error.cause}") from None
    for key in sorted(unused | absent):
        raise BadSetup(f"defaults.{key}: no request to this model takes it")
    return result


def _sides(given: dict[str, Any]) -> dict[str, Any]:
    sides = Size(*map(int, given["size"].lower().split("x")))._asdict() if "size" in given else {}
    return sides | {key: value for key, value in given.items() if key != "size"}


def _applied(task: Task, given: dict[str, Any]) -> Any:
    """Each task is checked as it would check a request that gives nothing."""
    if isinstance(task, SpeechTask | TextTask):
        return task.with_defaults(task.fields.checked_part(given))
    options = {key: given.pop(key) for key in given.keys() & {*task.options, "flow_shift"}}
    if "true_cfg_scale" in given:
        given.setdefault("guidance_scale", given.pop("true_cfg_scale"))
    values: dict[str, Any] = task.defaults | given | {"extra_params": options}
    sampling = Sampling(values.get("temperature", 0), values.get("top_p", 1), max(values.get("top_k", 0), 0))
    sizes = _resized(task.sizes if isinstance(task, ImageTask) else task.limits.sizes, values)
    usual: dict[str, Any] = {"prompt": "-", "frame": sizes.frame(sizes.default), "seed": 0, "options": options}
    usual |= {"steps": values["num_inference_steps"], "guidance": values["guidance_scale"]}
    if isinstance(task, ImageTask):
        _check(task, ImageRequest(**usual, sampling=sampling))
        edits = {key: value for key, value in task.edit_defaults.items() if key not in given}
        return replace(task, defaults=values, sizes=sizes, edit_defaults=edits)
    if values["num_frames"] > task.limits.frames:
        raise BadRequest("num_frames", f"may be at most {task.limits.frames}, got {values['num_frames']}")
    _check(task, VideoRequest(**usual, frames=values["num_frames"], fps=values["fps"]))
    return replace(task, defaults=values, limits=replace(task.limits, sizes=sizes))


def _resized(sizes: Sizes, values: dict[str, Any]) -> Sizes:
    """Takes the sides out of `values`, since an edit keeps its source's."""
    return replace(sizes, default=Size(*(values.pop(side, usual) for side, usual in sizes.default._asdict().items())))


def _check(task: Any, *request: Any) -> None:
    try:
        task.check(*request)
    except BadRequest as error:
        if error.field not in FROM_THE_CLIENT:
            raise
