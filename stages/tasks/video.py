"""A request for a video, whether it waits for it or not: resolved once, run, and accounted for."""

import asyncio
import contextlib
import dataclasses
import json
import secrets
import time
from collections.abc import AsyncGenerator, Iterator, Mapping
from typing import Any, NamedTuple

from starlette.datastructures import State

from graph.api.common.body import ignoring
from graph.api.middleware.auth import API_KEY
from graph.media.pictures import is_picture
from graph.media.soundtrack import Soundtrack, add_soundtrack, read_soundtrack
from graph.media.uploads import Upload, Uploads
from graph.runtime.driver import DEADLINE, Driver
from graph.storage.video_store import new_id
from stages.contract import VideoTask
from stages.errors import BadRequest
from stages.messages import Progress, Report
from stages.outputs import Event
from stages.requests.timings import summarise
from stages.requests.video import Clip, Video, VideoRequest
from stages.sizes import Size, Sizes
from stages.tasks.video_fields import MAX_FPS, SOURCES, VideoFields, parse

MAIN_SHARE = 90  # of the progress, for the steps of the heaviest stage


class Source(NamedTuple):
    data: bytes  # as it came
    job: str | None  # whose video it is


async def resolve_request(state: State, given: Mapping[str, Any], *, admit: bool = False) -> "VideoGeneration":
    """With `admit`, an overloaded server refuses the request before its source is read."""
    driver: Driver = state.catalog.find(given.get("model"), "video")
    task = driver.model.video
    assert task is not None
    fields, reference, ignored = parse(given, task)
    state.catalog.find(fields.model, "video")  # it may have come in extra_body
    uploads = Uploads(state.config, state.decode_budget, DEADLINE.get())
    if reference is None:
        return VideoGeneration(driver, task, fields, _resolve(task, fields, None), ignored, uploads)

    with driver.admitted(VideoRequest) if admit else contextlib.nullcontext(), _blaming(reference[0]):
        upload, file = await _probe(state, uploads, *reference, task, fields)
        request, sound = _resolve(task, fields, upload), None
        if request.source and fields.keep_sound:
            seconds, tempo = task.limits.clips.seconds, request.fps / request.source.fps
            sound = await uploads.decode_sound(lambda: read_soundtrack(file.data, seconds, tempo))
        await uploads.decode()
        return VideoGeneration(driver, task, fields, _resolve(task, fields, upload), ignored, uploads, file, sound)


def _resolve(task: VideoTask, fields: VideoFields, upload: Upload[Any] | None) -> VideoRequest:
    own, source = (upload.size, upload.value) if upload else (None, None)
    options = fields.options(task.defaults)
    sizes = task.limits.sizes.given(options)
    clip = source if isinstance(source, Clip) else None
    pace = {"fps": min(max(round(clip.fps, 3), 0.1), MAX_FPS)} if clip else {}
    values: dict[str, Any] = task.defaults | pace | fields.model_dump(exclude_none=True)
    scales = (fields.guidance_scale, fields.true_cfg_scale, values["guidance_scale"])
    request = VideoRequest(
        prompt=fields.prompt,
        frame=sizes.frame(_size(fields, sizes, own)),
        frames=_frames(fields, values["fps"], task, clip),
        fps=values["fps"],
        steps=values["num_inference_steps"],
        guidance=next(scale for scale in scales if scale is not None),
        seed=values.get("seed", secrets.randbits(32)),
        first_frame=None if isinstance(source, Clip) else source,
        source=clip,
        lossless=fields.quality == "lossless",
        options=options,
    )
    task.check(request)
    return request


@contextlib.contextmanager
def _blaming(field: str) -> Iterator[None]:
    """Names the field that held the source in a refusal of it."""
    try:
        yield
    except BadRequest as error:
        raise BadRequest(field if error.field in ("image", "video") else error.field, error.cause) from None


async def _probe(
    state: State, uploads: Uploads, field: str, item: Any, task: VideoTask, fields: VideoFields
) -> tuple[Upload[Any], Source]:
    options = fields.options(task.defaults)
    sizes = task.limits.sizes.given(options)
    name = str(item["id"]) if isinstance(item, dict) and "id" in item else None
    data = await state.videos.read(API_KEY.get(), name) if name is not None else await uploads.fetch(item, field)
    if data is None:
        raise BadRequest(field, f"no completed video has the id {name!r:.80}")
    if SOURCES[field] == "image" or (SOURCES[field] is None and await uploads.probe(lambda: is_picture(data))):
        return (await uploads.add_pictures([data], sizes))[0], Source(data, name)
    clips = task.limits.clips.given(options, lambda own: _size(fields, sizes, own))
    return await uploads.add_clip(data, clips), Source(data, name)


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


def _frames(fields: VideoFields, fps: float, task: VideoTask, clip: Clip | None) -> int:
    name, most = "num_frames" if fields.num_frames else "seconds", task.limits.frames
    asked = fields.num_frames or (max(1, round(fields.seconds * fps)) if fields.seconds else None)
    if clip:
        kept = len(clip.frames)
        if asked and abs(asked - kept) >= (1 if fields.num_frames else fps):
            raise BadRequest(name, f"an edit is as long as its source: {kept} frames, or {kept / fps:.2f} seconds")
        return kept
    if asked and asked > most:
        limit = f"{most} frames, or {most / fps:.2f} seconds at {fps:g} fps"
        raise BadRequest(name, f"a video may have at most {limit}, got {asked} frames")
    return asked or int(task.defaults["num_frames"])


class VideoGeneration:
    video: Video  # once it has run

    def __init__(
        self,
        driver: Driver,
        task: VideoTask,
        fields: VideoFields,
        request: VideoRequest,
        ignored: list[str],
        uploads: Uploads,
        source: Source | None = None,
        sound: Soundtrack | None = None,
    ) -> None:
        self.driver, self.task, self.fields, self.request = driver, task, fields, request
        self.headers, self.source, self.sound, self.uploads = ignoring(ignored), source, sound, uploads
        self.record: dict[str, Any] = {
            **{"id": new_id(), "object": "video", "status": "queued", "progress": 0, "error": None},
            **{"model": driver.name, "prompt": request.prompt, "seed": request.seed, "media_type": "video/mp4"},
            **{"created_at": int(time.time()), "completed_at": None, "expires_at": None},
            **{"remixed_from_video_id": source and source.job, "file_name": None, "inference_time_s": None},
            **{"stage_durations": {}, "peak_memory_mb": 0.0, "metrics": None},
            **_shape(request.frame.size, request.frames, request.fps, fields.seconds),
        }

    def settled(self) -> dict[str, Any]:
        """Fields that ask for just this video again, even if the model's defaults change."""
        request = self.request
        fields = self.fields.model_dump(exclude_none=True, exclude={"width", "height", "true_cfg_scale"})
        fields |= {"model": self.driver.name, "seed": request.seed, "size": str(request.frame.size)}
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

    async def run(self, *, admit: bool = True) -> AsyncGenerator[None, None]:
        """Makes the video, and yields each time that the record has news of its progress."""
        began, reports = time.monotonic(), list[Event]()
        main = max(self.driver.model.stages, key=lambda spec: spec.weight).name
        async with contextlib.aclosing(self.driver.run(self.task.flow, [self.request], admit=admit)) as events:
            async for event in events:
                if isinstance(event.item, Report):
                    reports.append(event)
                elif isinstance(event.item, Video):
                    self.video = event.item
                elif isinstance(event.item, Progress) and event.item.done:
                    if event.stage == main or not admit:  # of jobs, max_running_jobs bounds how many wait for it
                        self.uploads.release()
                    later = any(report.stage == main for report in reports)
                    start, end = (0, MAIN_SHARE) if event.stage == main else (MAIN_SHARE, 99) if later else (0, 0)
                    percent = start + (end - start) * event.item.done // event.item.total
                    self.record |= {"status": "in_progress", "progress": max(self.record["progress"], percent)}
                    yield
        if self.sound:
            data = await asyncio.to_thread(add_soundtrack, self.video.data, self.sound)
            self.video = dataclasses.replace(self.video, data=data)
        metrics = summarise(reports, self.driver.stages, detailed=self.fields.return_stage_metrics)
        self.record |= {
            **{"status": "completed", "progress": 100, "file_name": f"{self.record['id']}.mp4", "metrics": metrics},
            **{name: metrics[name] for name in ("stage_durations", "peak_memory_mb")},
            **_shape(self.video.size, self.video.frames, self.video.fps, self.fields.seconds),
            "inference_time_s": round(time.monotonic() - began, 3),
        }


def _shape(size: Size, frames: int, fps: float, seconds: float | None) -> dict[str, Any]:
    """Clients take `seconds` for a whole number in a string."""
    whole = str(max(1, round(seconds or frames / fps)))
    return {"size": str(size), "num_frames": frames, "fps": fps, "seconds": whole, "duration_s": round(frames / fps, 3)}
