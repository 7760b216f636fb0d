"""`/v1/chat/completions`, for a model that answers in words, which a voice may also speak."""

import contextlib
import dataclasses
import secrets
import time
import uuid
from collections.abc import AsyncGenerator, Iterator, Mapping
from typing import Any

from fastapi import Request, Response
from fastapi.responses import JSONResponse

from graph.api.chat.audio import ChatVoice
from graph.api.chat.messages import Conversation
from graph.api.chat.protocol import TextFields, parse
from graph.api.common import sse
from graph.media.uploads import Uploads
from graph.runtime.driver import DEADLINE, Driver
from stages.contract import TextTask
from stages.errors import BadRequest
from stages.messages import Progress, Report, Sampling
from stages.outputs import Event, Modality, Output, OutputKind
from stages.requests.context import Flow
from stages.requests.task import ignored_header
from stages.requests.timings import summarise
from stages.speech.flow import answer_aloud
from stages.text_messages import ChatMessage, TextRequest


async def answer(http: Request, driver: Driver, task: TextTask, given: Mapping[str, Any]) -> Response:
    fields, ignored = parse(given, task)
    http.app.state.catalog.find(fields.model, "text")  # a nested field may have named another
    voice = await ChatVoice.asked_for(http.app.state, fields, ignored)
    uploads = Uploads(http.app.state.config, http.app.state.decode_budget, DEADLINE.get())
    conversation = Conversation(fields.messages, task.sight, uploads)
    if conversation.has_media:
        with driver.admitted(tuple if voice else TextRequest):  # the type of the completion's samples
            await conversation.probe(task.defaults.get("extra_params", {}) | fields.extra_params)
            Completion(driver, task, fields, conversation.messages(), voice, uploads)  # for its checks
            await conversation.load()
    completion = Completion(driver, task, fields, conversation.messages(), voice, uploads)
    if fields.stream:
        return await sse.EventStream.open(completion.chunks(), ignored_header(ignored))
    return JSONResponse(await completion.whole(), headers=ignored_header(ignored))


class Completion:
    """A request for `n` answers: resolved once, then run for a whole reply or for a stream."""

    def __init__(
        self,
        driver: Driver,
        task: TextTask,
        fields: TextFields,
        messages: tuple[ChatMessage, ...],
        voice: ChatVoice | None,
        uploads: Uploads,
    ) -> None:
        self.driver, self.fields, self.voice, self.uploads = driver, fields, voice, uploads
        values = task.defaults | fields.model_dump(exclude={"messages", "extra_params"}, exclude_none=True)
        request = TextRequest(
            messages=messages,
            seed=values.get("seed", secrets.randbits(32)),
            sampling=Sampling(values["temperature"], values["top_p"], max(values["top_k"], 0)),
            max_tokens=fields.max_completion_tokens or values.get("max_tokens"),
            stop=tuple(filter(None, fields.stop)),
            options=values.get("extra_params", {}) | fields.extra_params,
            ignore_eos=fields.ignore_eos,
        )
        if task.check:
            with self._in_clients_names():
                task.check(request)
        self.samples: list[Any] = [dataclasses.replace(request, seed=request.seed + index) for index in range(fields.n)]
        self.flow: Flow = task.flow
        if voice:
            self.driver = dataclasses.replace(driver, links={**driver.links, **voice.speaker.driver.links})
            self.flow, self.samples = answer_aloud, [(task, each, voice.request(each.seed)) for each in self.samples]
        self.name = f"chatcmpl-{uuid.uuid4().hex}"
        self.head = {"id": self.name, "created": int(time.time()), "model": driver.name, "seed": request.seed}
        self._reports: list[Event] = []
        self._written = [0] * fields.n

    async def whole(self) -> dict[str, Any]:
        finals: list[dict[Modality, Output]] = [{} for _ in self.samples]
        async for event in self._events(OutputKind.FINAL_ONLY):
            if isinstance(event.item, Output):
                finals[event.sample][event.item.modality] = event.item
        choices = []
        for index, final in enumerate(finals):
            message = {"role": "assistant", "content": final[Modality.TEXT].text}
            choice = {"index": index, "message": message, "logprobs": None, "finish_reason": _reason(final)}
            choices.append(await self.voice.added_to(choice, final) if self.voice else choice)
        reply = {**self.head, "object": "chat.completion", "choices": choices}
        return {**reply, "usage": self._usage(), "metrics": self._metrics()}

    async def chunks(self) -> AsyncGenerator[str, None]:
        """A choice finishes once, when the last of its modalities does."""
        head = {**self.head, "object": "chat.completion.chunk", "modality": "text"}

        def chunk(index: int, delta: dict[str, Any], finish_reason: str | None = None, **more: Any) -> str:
            choice = {"index": index, "delta": delta, "finish_reason": finish_reason}
            if self.fields.stream_options.continuous_usage_stats:  # the prompt's count comes only at the end
                more["usage"] = {"completion_tokens": self._written[index]}
            return sse.data({**head, "choices": [choice], **more})

        ended: dict[int, dict[Modality, Output]] = {}
        awaited = {Modality.TEXT, *(self.voice.modalities if self.voice else ())}
        async with contextlib.aclosing(self._events(OutputKind.DELTA)) as events:
            async for event in events:
                if event.sample not in ended:  # its first event says that the stage has accepted it
                    ended[event.sample] = {}
                    yield chunk(event.sample, {"role": "assistant", "content": ""})
                if not isinstance(output := event.item, Output) or ended[event.sample].keys() == awaited:
                    continue
                if output.finish_reason == "abort":  # it repeats what has been sent
                    ended[event.sample] = dict.fromkeys(awaited, output)
                    yield chunk(event.sample, {}, "abort")
                    continue
                if output.finish_reason:
                    ended[event.sample][output.modality] = output
                reason = _reason(ended[event.sample]) if ended[event.sample].keys() == awaited else None
                if output.modality == Modality.TEXT:
                    if output.text or reason:
                        yield chunk(event.sample, {"content": output.text}, reason)
                elif self.voice and ((delta := await self.voice.delta(event.sample, output)) or reason):
                    yield chunk(event.sample, delta, reason, modality=output.modality if delta else "text")
        if self.fields.stream_options.include_usage or self.fields.return_stage_metrics:
            yield sse.data({**head, "choices": [], "usage": self._usage(), "metrics": self._metrics()})
        yield sse.DONE

    async def _events(self, view: OutputKind) -> AsyncGenerator[Event, None]:
        with self._in_clients_names():
            async with contextlib.aclosing(self.driver.run(self.flow, self.samples, view, self.name)) as events:
                async for event in events:
                    if not isinstance(event.item, Progress) or event.item.done:
                        self.uploads.release()
                    if isinstance(event.item, Report):
                        self._reports.append(event)
                    elif isinstance(event.item, Output) and event.item.modality == Modality.TEXT:
                        self._written[event.sample] = max(self._written[event.sample], len(event.item.all_tokens))
                    yield event

    @contextlib.contextmanager
    def _in_clients_names(self) -> Iterator[None]:
        try:
            yield
        except BadRequest as error:
            if error.field == "max_tokens" and self.fields.max_completion_tokens:
                raise BadRequest("max_completion_tokens", error.cause) from None
            raise

    def _usage(self) -> dict[str, int]:
        """The prompt counts once, however many answers it got."""
        own = (event.item.usage for event in self._reports if event.stage in self.driver.stages)
        prompt, written = max((usage.text + usage.image for usage in own), default=0), sum(self._written)
        return {"prompt_tokens": prompt, "completion_tokens": written, "total_tokens": prompt + written}

    def _metrics(self) -> dict[str, Any]:
        stages = self.driver.stages + (self.voice.speaker.driver.stages if self.voice else [])
        metrics = summarise(self._reports, stages, self.fields.n, detailed=self.fields.return_stage_metrics)
        return {**metrics, "num_tokens_out": sum(self._written)}  # or vLLM-Omni's benchmark counts the talker's


def _reason(final: Mapping[Modality, Output]) -> str:
    return "length" if any(output.finish_reason == "length" for output in final.values()) else "stop"
