"""Videos from a prompt, a first frame or another video. A request is resolved in the same way for a job."""

import contextlib
import dataclasses
import functools
import json
import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Self
from urllib.parse import quote

from stages.contract import Stages
from stages.errors import BadRequest
from stages.messages import Progress
from stages.outputs import Event, Modality, Output, OutputKind
from stages.requests.context import Flow, RequestContext, Upload
from stages.requests.fields import seed_of
from stages.requests.image_fields import SIZE_FIELDS, describe_sizes, merge_defaults, unless_source_needed
from stages.requests.task import Generation, Task
from stages.requests.video import Clip, Video, VideoLimits, VideoRequest
from stages.requests.weights import check_weights, pinned_weights
from stages.sizes import Size, Sizes
from stages.streams import closing
from stages.tasks.video_fields import MAX_FPS, SOURCES, VideoFields, pop_source

MAIN_SHARE = 90  # of the progress, for the steps of the heaviest stage


class Source(NamedTuple):
    data: bytes  # as it came
    job: str | None  # whose video it is


@dataclass(frozen=True)
class VideoTask(Task):
    """How a model makes videos."""

    fields = VideoFields

    flow: Callable[[VideoRequest, Stages], AsyncIterator[Any]]  # makes one, and yields it as a `Video`
    check: Callable[[VideoRequest], None]  # raises BadRequest for what this model cannot do
    limits: VideoLimits
    defaults: dict[str, Any]  # by request field
    options: frozenset[str] = frozenset()  # the names it takes in `extra_params`
    takes: frozenset[str] = frozenset()  # lora, if it does

    async def resolve(self, given: Mapping[str, Any], context: RequestContext) -> "VideoGeneration":
        general = VideoFields.flatten(given)
        reference = pop_source(general)
        fields, ignored = VideoFields.parse(general, self.options, self.takes)
        check_weights(fields, context)
        fields, ignored = fields.with_steps_renamed(), ignored + fields.without_effect()
        if reference is None:
            return VideoGeneration(context, fields, self.flow, self._request(fields, None), ignored)

        with context.admit(), _naming_source(reference[0]):
            upload, source = await self._add_source(context, *reference, fields)
            draft, sound = self._request(fields, upload), None
            if draft.source and fields.keep_sound:
                tempo = draft.fps / draft.source.fps
                sound = await context.uploads.read_soundtrack(source.data, self.limits.clips.seconds, tempo)
            await context.uploads.decode()
            return VideoGeneration(context, fields, self.flow, self._request(fields, upload), ignored, source, sound)

    def abilities(self) -> dict[str, Any]:
        limits = VideoFields.limits("fps", "num_inference_steps", "guidance_scale")
        limits["num_frames"] = [1, self.limits.frames]
        return {**describe_sizes(self.limits.sizes), "defaults": self.defaults, "limits": limits}

    def default_names(self) -> set[str]:
        general = {"seed", "flow_shift", "guidance_scale", "true_cfg_scale", *SIZE_FIELDS}
        return {*general, *self.defaults, *self.options} - {"extra_params"}

    def with_defaults(self, values: dict[str, Any]) -> Self:
        defaults, sizes = merge_defaults(self.defaults, values, self.options, self.limits.sizes)
        task = dataclasses.replace(self, defaults=defaults, limits=dataclasses.replace(self.limits, sizes=sizes))
        with unless_source_needed():
            task._request(VideoFields.checked({"prompt": "-", "num_frames": defaults["num_frames"]}), None)
        return task

    def _request(self, fields: VideoFields, upload: Upload[Any] | None) -> VideoRequest:
        source_size, source = (upload.size, upload.value) if upload else (None, None)
        options = fields.options(self.defaults)
        sizes = self.limits.sizes.given(options)
        clip = source if isinstance(source, Clip) else None
        clip_rate = {"fps": min(max(round(clip.fps, 3), 0.1), MAX_FPS)} if clip else {}
        values: dict[str, Any] = self.defaults | clip_rate | fields.model_dump(exclude_none=True)
        scales = (fields.guidance_scale, fields.true_cfg_scale, values["guidance_scale"])
        request = VideoRequest(
            prompt=fields.prompt,
            frame=sizes.frame(_size(fields, sizes, source_size)),
            frames=self._frames(fields, values["fps"], clip),
            fps=values["fps"],
            steps=values["num_inference_steps"],
            guidance=next(scale for scale in scales if scale is not None),
            seed=seed_of(values),
            first_frame=None if isinstance(source, Clip) else source,
            source=clip,
            lossless=fields.quality == "lossless",
            options=options,
        )
        self.check(request)
        return request

    def _frames(self, fields: VideoFields, fps: float, clip: Clip | None) -> int:
        name, most = "num_frames" if fields.num_frames else "seconds", self.limits.frames
        asked = fields.num_frames or (max(1, round(fields.seconds * fps)) if fields.seconds else None)
        if clip:
            kept = len(clip.frames)
            if asked and abs(asked - kept) >= (1 if fields.num_frames else fps):
                raise BadRequest(name, f"an edit is as long as its source: {kept} frames, or {kept / fps:.2f} seconds")
            return kept
        if asked and asked > most:
            limit = f"{most} frames, or {most / fps:.2f} seconds at {fps:g} fps"
            raise BadRequest(name, f"a video may have at most {limit}, got {asked} frames")
        return asked or int(self.defaults["num_frames"])

    async def _add_source(
        self, context: RequestContext, field: str, item: Any, fields: VideoFields
    ) -> tuple[Upload[Any], Source]:
        options, uploads = fields.options(self.defaults), context.uploads
        sizes = self.limits.sizes.given(options)
        job = str(item["id"]) if isinstance(item, dict) and "id" in item else None
        data = await context.find_video(job) if job is not None else await uploads.fetch(item, field)
        if data is None:
            raise BadRequest(field, f"no completed video has the id {job!r:.80}")
        if SOURCES[field] == "image" or (SOURCES[field] is None and await uploads.is_picture(data)):
            return (await uploads.add_pictures([data], sizes))[0], Source(data, job)
        clips = self.limits.clips.given(options, lambda source: _size(fields, sizes, source))
        return await uploads.add_clip(data, clips), Source(data, job)


class VideoGeneration(Generation[VideoFields]):
    """Its one output has the MP4 in `file`. `record` is the video as the job routes describe it."""

    media_type = "video/mp4"
    is_job = False  # `max_running_jobs` bounds how many jobs wait with their uploads

    def __init__(
        self,
        context: RequestContext,
        fields: VideoFields,
        flow: Flow,
        request: VideoRequest,
        ignored: list[str],
        source: Source | None = None,
        sound: Any = None,
    ) -> None:
        super().__init__(context, fields, functools.partial(_as_outputs, flow, sound), [request], ignored)
        self.request, self.source = request, source
        self.record: dict[str, Any] = {
            **{"object": "video", "status": "queued", "progress": 0, "error": None},
            **{"model": context.model_name, "prompt": request.prompt, "seed": request.seed, "media_type": "video/mp4"},
            **{"created_at": self.created, "completed_at": None, "expires_at": None},
            **{"remixed_from_video_id": source and source.job, "file_name": None, "inference_time_s": None},
            **{"stage_durations": {}, "peak_memory_mb": 0.0, "metrics": None},
            **self._shape(request.frame.size, request.frames, request.fps),
        }

    @property
    def headers(self) -> dict[str, str]:
        if (record := self.record)["status"] != "completed":
            return super().headers
        numbers = ("seed", "inference_time_s", "peak_memory_mb")
        return super().headers | {
            "x-model": quote(record["model"], safe="/:@+ ").strip(),
            "x-stage-durations": json.dumps(record["stage_durations"]),
            **{f"x-{name}".replace("_", "-"): str(record[name]) for name in numbers},
        }

    async def events(self, view: OutputKind = OutputKind.DELTA, name: str | None = None) -> AsyncGenerator[Event, None]:
        """Keeps `record` up to date."""
        began, shape = time.monotonic(), dict[str, Any]()
        async with pinned_weights(self.fields, self.context) as weights:
            self.samples = [dataclasses.replace(self.request, weights=weights)]
            async with contextlib.aclosing(super().events(view, name)) as events:
                async for event in events:
                    if isinstance(event.item, Output):
                        shape = self._shape(**event.item.meta)
                    elif event.item.done:
                        percent = max(self.record["progress"], self._percent(event))
                        self.record |= {"status": "in_progress", "progress": percent}
                    yield event
        metrics = self.metrics(detailed=self.fields.return_stage_metrics)
        self.record |= {"status": "completed", "progress": 100, "metrics": metrics, **shape}
        self.record |= {name: metrics[name] for name in ("stage_durations", "peak_memory_mb")}
        self.record["inference_time_s"] = round(time.monotonic() - began, 3)

    async def reply(self) -> bytes:
        [final] = await self.results()
        return final[Modality.VIDEO].file

    def frees_uploads(self, event: Event) -> bool:
        """An encoder takes the source at once, and then the request waits for the denoiser with its pixels."""
        stepped = isinstance(event.item, Progress) and event.item.done > 0
        return stepped and (self.is_job or event.stage == self.context.main_stage)

    def resolved_fields(self) -> dict[str, Any]:
        """Fields that ask for just this video again, even if the model's defaults change."""
        request = self.request
        fields = self.fields.model_dump(exclude_none=True, exclude={"width", "height", "true_cfg_scale"})
        fields |= {"model": self.context.model_name, "seed": request.seed, "size": str(request.frame.size)}
        fields |= {"num_inference_steps": request.steps, "guidance_scale": request.guidance}
        fields |= {"extra_params": dict(request.options)}
        if request.source:  # which sets the count of frames, and their rate
            fields |= {"source": "video"}
        else:
            fields |= {"num_frames": request.frames, "fps": request.fps} | ({"source": "image"} if self.source else {})
        try:
            json.dumps(fields, allow_nan=False)
        except (TypeError, ValueError, RecursionError):
            raise BadRequest("extra_params", "may hold only text, finite numbers and booleans") from None
        return fields

    def _percent(self, event: Event) -> int:
        """The stages before the heaviest one count for nothing, and those after it for the rest."""
        main = self.context.main_stage
        after_main = any(report.stage == main for report in self.reports)
        start, end = (0, MAIN_SHARE) if event.stage == main else (MAIN_SHARE, 99) if after_main else (0, 0)
        return int(start + (end - start) * event.item.done // event.item.total)

    def _shape(self, size: Size, frames: int, fps: float) -> dict[str, Any]:
        """Clients take `seconds` for a whole number in a string."""
        whole, exact = str(max(1, round(self.fields.seconds or frames / fps))), round(frames / fps, 3)
        return {"size": str(size), "num_frames": frames, "fps": fps, "seconds": whole, "duration_s": exact}


async def _as_outputs(flow: Flow, sound: Any, request: VideoRequest, stages: Stages) -> AsyncIterator[Output]:
    async with closing(stages.delegate(flow, request)) as items:
        async for item in items:
            if isinstance(item, Video):
                file = await stages.context.uploads.add_soundtrack(item.data, sound) if sound else item.data
                meta = {"size": item.size, "frames": item.frames, "fps": item.fps}
                yield Output(Modality.VIDEO, file=file, meta=meta, finish_reason="stop")


@contextlib.contextmanager
def _naming_source(field: str) -> Iterator[None]:
    """Names the field that held the source in a refusal of it."""
    try:
        yield
    except BadRequest as error:
        raise BadRequest(field if error.field in ("image", "video") else error.field, error.cause) from None


def _size(fields: VideoFields, sizes: Sizes, source: Size | None) -> Size:
    """Browsers play H.264 only in 4:2:0, which has no odd sides."""
    if fields.size:
        size, names = Size(*map(int, fields.size.split("x"))), ("size", "size")
    else:
        usual = Size(*(side + side % 2 for side in (sizes.like(source) if source else sizes.default)))
        size = usual._replace(**fields.model_dump(include={"width", "height"}, exclude_none=True))
        names = ("width", "height")
    least, most = sizes.sides
    for name, side in zip(names, size, strict=True):
        if side % 2 or not least <= side <= most:
            raise BadRequest(name, f"each side must be even, and from {least} to {most} pixels, got {size}")
    return size
