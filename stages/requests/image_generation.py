"""A request for pictures, whichever route it came by: resolved once, run, and accounted for."""

import contextlib
import dataclasses
import secrets
import sys
import time
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Mapping, Sequence
from typing import Any

from fastapi import Request

from graph.api.common.body import ignoring
from graph.media.uploads import Upload, Uploads
from graph.runtime.driver import DEADLINE, Driver, Flow
from graph.runtime.weight_versions import WeightVersionManager
from stages.contract import ImageTask
from stages.errors import BadRequest, Conflict
from stages.messages import Encoding, ImageRequest, Picture, Pixels, Progress, Report, Sampling, Weights
from stages.outputs import Event
from stages.requests.image_fields import ImageFields, parse
from stages.requests.timings import summarise
from stages.sizes import Size
from stages.streams import merge


async def resolve_request(
    http: Request,
    given: Mapping[str, Any],
    pictures: Sequence[Any] = (),
    task: ImageTask | None = None,
    check: Callable[["ImageGeneration"], Awaitable[Any]] | None = None,
    kind: type = ImageRequest,
) -> "ImageGeneration":
    """A route with a request type of its own gives that `kind`, a `task` in place of the model's, and its own `check`.

    The pictures are decoded only once the request has passed admission and all checks.
    """
    driver: Driver = http.app.state.catalog.find(given.get("model"), "images")
    task = task or driver.model.images
    assert task is not None
    fields, ignored = parse(given, task)
    http.app.state.catalog.find(fields.model, "images")  # it may have come in extra_body
    versions, uploads = (
        http.app.state.version_managers.get(driver.name),
        Uploads(http.app.state.config, http.app.state.decode_budget, DEADLINE.get()),
    )
    sources: list[Upload[Pixels]] = []
    if pictures:
        with driver.admitted(kind):
            sources = await uploads.add_pictures(pictures, task.sizes)
            request = _resolve(task, fields, sources, versions)
            if check:
                await check(ImageGeneration(driver, task, fields, request, ignored, uploads, versions))
            await uploads.decode()
    request = _resolve(task, fields, sources, versions)
    stated = fields.model_dump(exclude_none=True) | fields.extra_params
    ignored += [name for name in (task.unused(request) if task.unused else ()) if name in stated]
    return ImageGeneration(driver, task, fields, request, ignored, uploads, versions)


def _resolve(
    task: ImageTask, fields: ImageFields, sources: Sequence[Upload[Pixels]], versions: WeightVersionManager | None
) -> ImageRequest:
    options = fields.options(task.defaults)
    if fields.size:
        size = Size(*map(int, fields.size.split("x")))
    else:
        size = task.sizes.given(options).for_edit([each.size for each in sources]) if sources else task.sizes.default
    values = {**task.defaults, **(task.edit_defaults if sources else {}), **size._asdict()}
    values |= fields.model_dump(exclude_none=True)
    least, most = task.sizes.sides
    for name, side in (("width", fields.width), ("height", fields.height)):
        if side is not None and not least <= side <= most:
            raise BadRequest(name, f"must be from {least} to {most} pixels, got {side}")
    request = ImageRequest(
        prompt=fields.prompt,
        frame=task.sizes.frame(Size(values["width"], values["height"])),
        steps=values["num_inference_steps"],
        guidance=values["guidance_scale"],
        seed=values.get("seed", secrets.randbits(32)),
        sampling=Sampling(values.get("temperature", 0), values.get("top_p", 1), max(values.get("top_k", 0), 0)),
        sources=tuple(each.value for each in sources),
        encoding=Encoding(fields.output_format, fields.output_compression),
        previews=fields.partial_images if fields.stream else 0,
        lossless=fields.quality == "lossless",
        options=options,
        negative_prompt=values.get("negative_prompt"),
    )
    task.check(request)
    if fields.weights_id and not versions:
        raise Conflict("weights_id: this model takes no weight updates, so it does not have those weights")
    if versions and fields.lora and fields.lora.name not in versions.options.loras:
        known = ", ".join(versions.options.loras) or "none"
        raise BadRequest("lora", f"{fields.lora.name!r} is not registered; this server has {known}")
    return request


class ImageGeneration:
    def __init__(
        self,
        driver: Driver,
        task: ImageTask,
        fields: ImageFields,
        request: ImageRequest,
        ignored: list[str],
        uploads: Uploads,
        versions: WeightVersionManager | None = None,
    ) -> None:
        self.driver, self.task, self.fields, self.request = driver, task, fields, request
        self.uploads, self.versions, self.notices = uploads, versions, list[str]()
        self.created = int(time.time())
        self.media_type = f"image/{request.encoding.format}"
        self.ignored, self.headers = ignored, ignoring(ignored)
        self._reports: list[Event] = []
        self.thoughts: dict[int, str] = {}  # by sample

    def events(self) -> AsyncGenerator[Event, None]:
        """Progress, previews, and each finished picture.

        The work does not wait for a slow reader, who would hold up weight commits and count as load meanwhile.
        """
        return merge(self._events(), ahead=sys.maxsize)

    async def _events(self) -> AsyncGenerator[Event, None]:
        async with self.pinned():
            samples = [dataclasses.replace(self.request, seed=self.seed(index)) for index in range(self.fields.n)]
            async with contextlib.aclosing(self.run(self.task.flow, samples)) as events:
                async for event in events:
                    yield event

    @contextlib.asynccontextmanager
    async def pinned(self) -> AsyncIterator[None]:
        """Names the current weights in `request`, and keeps them current to the end of the block."""
        versions = self.versions
        async with versions.using(self.fields.weights_id) if versions else contextlib.nullcontext(Weights()) as weights:
            if lora := self.fields.lora:
                weights = dataclasses.replace(weights, lora=lora.name, lora_scale=lora.scale)
            if versions:
                self.headers |= {"x-weights-version": str(weights.version), "x-weights-id": versions.weights_id}
            self.request = dataclasses.replace(self.request, weights=weights)
            yield

    async def run(self, flow: Flow, samples: Sequence[Any]) -> AsyncGenerator[Event, None]:
        async with contextlib.aclosing(self.driver.run(flow, samples)) as events:
            async for event in events:
                if not isinstance(event.item, Progress) or event.item.done:
                    self.uploads.release()
                if isinstance(event.item, Report):
                    self._reports.append(event)
                    continue
                if isinstance(event.item, Picture) and event.item.thought is not None:
                    self.thoughts[event.sample] = event.item.thought
                if (notice := getattr(event.item, "notice", None)) and notice not in self.notices:
                    self.notices.append(notice)
                yield event

    async def pictures(self) -> list[bytes]:
        done = {event.sample: event.item.data async for event in self.events() if isinstance(event.item, Picture)}
        return [done[index] for index in range(self.fields.n)]

    def seed(self, sample: int) -> int:
        return self.request.seed + sample

    def progress(self, event: Event) -> dict[str, Any]:
        progress: Progress = event.item
        return {"index": event.sample, "stage": event.stage, "step": progress.done, "steps": progress.total}

    def summary(self, sample: int | None = None) -> dict[str, Any]:
        """What every reply says of how its pictures, or one of them, were made."""
        frame, notices = self.request.frame, list(self.notices)
        summary = {"model": self.driver.name, "seed": self.seed(sample or 0), "size": str(frame.size)}
        if self.versions:
            summary |= {"weights_version": self.request.weights.version, "weights_id": self.headers["x-weights-id"]}
        if self.ignored:  # OpenAI's clients do not show the header
            summary["ignored_fields"] = [name[:64].encode(errors="replace").decode() for name in self.ignored[:64]]
        if frame.scaled:
            summary["rendered_size"] = str(frame.canvas)
            notices.append(f"Drawn at {frame.canvas}, the nearest size this model knows, and scaled to {frame.size}.")
        if self.request.sources and (notice := self.task.edit_notice):
            notices.append(notice)
        if notices:
            summary["notice"] = " ".join(notices)
        if (thought := self.thoughts.get(sample or 0)) is not None:
            summary["cot_output"] = thought
        return {**summary, "metrics": self.metrics(sample), "usage": self._usage(sample)}

    def metrics(self, sample: int | None = None) -> dict[str, Any]:
        """Times are for one picture: the one named, or the mean."""
        count = self.fields.n if sample is None else 1
        events = [event for event in self._reports if sample in (None, event.sample)]
        metrics = summarise(events, self.driver.stages, count, detailed=self.fields.return_stage_metrics)
        skipped = [report.skipped for report in self._reported(sample) if report.skipped]
        metrics["skipped_steps"] = round(sum(len(set().union(*branches)) for branches in skipped) / count)
        if count == 1 and skipped:
            metrics["skipped_by_branch"] = skipped[0]
        return metrics

    def _usage(self, sample: int | None) -> dict[str, Any]:
        usages = [report.usage for report in self._reported(sample)]
        text, image, output = (sum(getattr(usage, kind) for usage in usages) for kind in ("text", "image", "output"))
        return {
            "input_tokens": text + image,
            "output_tokens": output,
            "total_tokens": text + image + output,
            "input_tokens_details": {"text_tokens": text, "image_tokens": image},
            "peak_memory_mb": self.metrics(sample)["peak_memory_mb"],
        }

    def _reported(self, sample: int | None) -> list[Report]:
        return [event.item for event in self._reports if sample in (None, event.sample)]
