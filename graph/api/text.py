"""`/v1/chat/completions`, for a model that answers in words."""

import contextlib
import dataclasses
import secrets
import time
import uuid
from collections.abc import AsyncGenerator, Mapping
from typing import Any

from fastapi import Response
from fastapi.responses import JSONResponse

from graph.api import sse
from graph.api.body import ignoring
from graph.api.order import is_served
from graph.api.text_fields import TextFields, parse, read_turn
from graph.driver import Driver, Event
from stages.contract import TextTask
from stages.errors import BadRequest
from stages.messages import Report, Sampling, Usage
from stages.text_messages import TextDelta, TextRequest


async def answer(driver: Driver, task: TextTask, given: Mapping[str, Any]) -> Response:
    fields, ignored = parse(given)
    if not is_served(fields.model, driver):
        raise BadRequest("model", f"this server has only {driver.name!r}, got {fields.model!r}")
    headers = ignoring(ignored)
    completion = Completion(driver, task, fields)
    if fields.stream:
        return await sse.EventStream.open(completion.chunks(), headers)
    return JSONResponse(await completion.whole(), headers=headers)


class Completion:
    """A request for `n` answers: resolved once, then run for a whole reply or for a stream."""

    def __init__(self, driver: Driver, task: TextTask, fields: TextFields) -> None:
        self.driver, self.task, self.fields = driver, task, fields
        values = task.defaults | fields.model_dump(include=set(task.defaults), exclude_none=True)
        request = TextRequest(
            turns=tuple(map(read_turn, fields.messages)),
            seed=secrets.randbits(32) if fields.seed is None else fields.seed,
            sampling=Sampling(values["temperature"], values["top_p"], max(values["top_k"], 0)),
            max_tokens=fields.max_completion_tokens or fields.max_tokens,
            stop=tuple(filter(None, fields.stop)),
        )
        self.samples = [dataclasses.replace(request, seed=request.seed + index) for index in range(fields.n)]
        name, now = f"chatcmpl-{uuid.uuid4().hex}", int(time.time())
        self.head = {"id": name, "created": now, "model": driver.name, "seed": request.seed}
        self._usages: list[Usage] = []

    async def whole(self) -> dict[str, Any]:
        answers: list[list[TextDelta]] = [[] for _ in self.samples]
        async for event in self._events():
            if isinstance(event.item, TextDelta):
                answers[event.sample].append(event.item)
        choices = [
            {
                "index": index,
                "message": {"role": "assistant", "content": "".join(delta.text for delta in deltas)},
                "logprobs": None,
                "finish_reason": deltas[-1].finish_reason,
            }
            for index, deltas in enumerate(answers)
        ]
        return {**self.head, "object": "chat.completion", "choices": choices, "usage": self._usage()}

    async def chunks(self) -> AsyncGenerator[str, None]:
        head = {**self.head, "object": "chat.completion.chunk", "modality": "text"}

        def chunk(index: int, delta: dict[str, str], finish_reason: str | None = None) -> str:
            return sse.data({**head, "choices": [{"index": index, "delta": delta, "finish_reason": finish_reason}]})

        begun: set[int] = set()
        async with contextlib.aclosing(self._events()) as events:
            async for event in events:
                if event.sample not in begun:  # its first event says that the stage has accepted it
                    begun.add(event.sample)
                    yield chunk(event.sample, {"role": "assistant", "content": ""})
                if isinstance(delta := event.item, TextDelta) and (delta.text or delta.finish_reason):
                    yield chunk(event.sample, {"content": delta.text}, delta.finish_reason)
        if self.fields.stream_options.include_usage:
            yield sse.data({**head, "choices": [], "usage": self._usage()})
        yield sse.DONE

    async def _events(self) -> AsyncGenerator[Event, None]:
        try:
            async with contextlib.aclosing(self.driver.run(self.task.flow, self.samples)) as events:
                async for event in events:
                    if isinstance(event.item, Report):
                        self._usages.append(event.item.usage)
                    yield event
        except BadRequest as error:
            if error.field == "max_tokens" and self.fields.max_completion_tokens:
                raise BadRequest("max_completion_tokens", error.cause) from None
            raise

    def _usage(self) -> dict[str, int]:
        """The prompt counts once, however many answers it got."""
        prompt, written = max(usage.text for usage in self._usages), sum(usage.output for usage in self._usages)
        return {"prompt_tokens": prompt, "completion_tokens": written, "total_tokens": prompt + written}
