"""A resolved request for speech, and its replies: a whole file, the file's bytes as they come, or events."""

import asyncio
import base64
import contextlib
import dataclasses
import functools
import json
from collections.abc import AsyncGenerator, AsyncIterable, Callable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from stages.errors import BadRequest
from stages.outputs import Modality, Output
from stages.requests.context import RequestContext
from stages.requests.speech import Sentence, SpeechParams, Word
from stages.requests.task import Generation
from stages.speech import encoding
from stages.speech.flow import RATE, SpeechRequest, speak
from stages.speech.sayable import sayable
from stages.speech.sentences import SentenceSplitter
from stages.tasks.speech_fields import SpeechFields, VoiceFields

MAX_HEADER = 4096  # bytes of word times; proxies and clients refuse much longer headers
F = TypeVar("F", bound=VoiceFields)


@dataclass
class Synthesizer(Generic[F]):
    """A speech request that lacks only its text. It can speak any number of texts."""

    context: RequestContext
    fields: F
    request: SpeechRequest
    model_check: Callable[[SpeechParams, Sequence[Word]], None]
    ignored: list[str]

    def splitter(self, *, clauses: bool = False) -> SentenceSplitter:
        return SentenceSplitter(english=self.request.language in (None, "english"), clauses=clauses)

    def check(self, sentences: Sequence[Sentence]) -> None:
        """Raises `BadRequest` for what the voice cannot say, or the aligner cannot time if that is wanted."""
        words = [word for sentence in sentences for word in sentence.words]
        self.model_check(self.request.params, words)
        if self.request.word_times:
            self.context.tasks["align"].check(words, self.request.language)

    def sayable(self, sentence: Sentence) -> Sentence | None:
        return sayable(sentence, functools.partial(self.model_check, self.request.params))

    def generation(self, sentences: Sequence[Sentence] | AsyncIterable[Sentence], **changes: Any) -> Generation[F]:
        """`changes` are to other fields of the `SpeechRequest`."""
        request = dataclasses.replace(self.request, sentences=sentences, **changes)
        return Generation(self.context, self.fields, speak, [request], self.ignored)


class SpeechGeneration(Generation[SpeechFields]):
    def __init__(self, synthesizer: Synthesizer[SpeechFields], sentences: Sequence[Sentence]) -> None:
        fields, self.sentences, self.seed = synthesizer.fields, sentences, synthesizer.request.params.seed
        request = dataclasses.replace(synthesizer.request, sentences=sentences)
        super().__init__(synthesizer.context, fields, speak, [request], synthesizer.ignored)
        if fields.return_stage_metrics and not fields.wants_events:
            self.ignored.append("return_stage_metrics")
        self.media_type = encoding.MEDIA_TYPES[fields.response_format]
        if fields.response_format == "pcm" and fields.sample_rate != RATE:
            self.media_type += f";rate={fields.sample_rate};channels=1"
        self._file_headers: dict[str, str] = {}

    @property
    def headers(self) -> dict[str, str]:
        audio = {"x-seed": str(self.seed), "x-audio-sample-rate": str(self.fields.sample_rate), "x-audio-channels": "1"}
        return super().headers | audio | self._file_headers

    async def reply(self) -> bytes:
        """Nothing is sent early, so a passage whose talker does not stop can be sampled again."""
        fields, self.samples = self.fields, [dataclasses.replace(self.samples[0], streamed=False)]
        if fields.word_timestamps:
            _check_header_size(self.sentences)
        [final] = await self.results()
        audio, usage = final[Modality.AUDIO], self._usage()
        self._file_headers = {
            **{f"x-vllm-omni-{kind}-tokens": str(usage[f"{kind}_tokens"]) for kind in ("input", "output", "total")},
            "x-audio-truncated": json.dumps(audio.finish_reason == "length"),
            "x-stage-durations": json.dumps(self.metrics()["stage_durations"]),
        }
        if fields.word_timestamps:
            self._file_headers["x-word-timestamps"] = _compact(word_times(final[Modality.TIMESTAMPS]))
        wave = audio.data[Modality.AUDIO]
        return await asyncio.to_thread(encoding.encode, wave, fields.response_format, fields.sample_rate)

    async def file_chunks(self) -> AsyncGenerator[bytes, None]:
        if self.fields.word_timestamps:
            raise BadRequest("word_timestamps", "a stream of bytes has no place for them; use stream_format sse")
        async with contextlib.aclosing(self._encoded()) as pieces:
            async for piece, output in pieces:
                if piece or output.finish_reason:
                    yield piece

    async def chunks(self) -> AsyncGenerator[dict[str, Any], None]:
        """OpenAI's speech events, with word times between them."""
        fields, reason = self.fields, "stop"
        about = {"response_format": fields.response_format, "sample_rate": fields.sample_rate, "channels": 1}
        async with contextlib.aclosing(self._encoded()) as pieces:
            async for piece, output in pieces:
                reason = output.finish_reason or reason
                if piece:
                    yield {"type": "speech.audio.delta", "audio": base64.b64encode(piece).decode(), **about}
                elif output.modality == Modality.TIMESTAMPS and (words := word_times(output)):
                    yield {"type": "speech.timestamps", "words": words}
        metrics = self.metrics(detailed=fields.return_stage_metrics, reason=reason)
        ending = {"seed": self.seed, "finish_reason": reason, "truncated": reason == "length"}
        yield {"type": "speech.audio.done", "usage": self._usage(), "metrics": metrics, **ending}

    async def _encoded(self) -> AsyncGenerator[tuple[bytes, Output], None]:
        """Each output, with what it adds to the file."""
        encoder = encoding.AudioEncoder(self.fields.response_format, self.fields.sample_rate)
        async with contextlib.aclosing(self.events()) as events:
            async for event in events:
                if isinstance(event.item, Output):
                    yield await encoder.add_output(event.item), event.item

    def _usage(self) -> dict[str, Any]:
        usages = [event.item.usage for event in self.reports if event.stage == "talker"]
        text, output = sum(usage.text for usage in usages), sum(usage.output for usage in usages)
        counts = {"input_tokens": text, "output_tokens": output, "total_tokens": text + output}
        return {**counts, "input_token_details": {"text_tokens": text}}


def word_times(output: Output, since_ms: int = 0) -> list[dict[str, Any]]:
    return [
        {"word": word, "start_ms": start - since_ms, "end_ms": end - since_ms}
        for word, start, end in output.data[Modality.TIMESTAMPS].tolist()
    ]


def _check_header_size(sentences: Sequence[Sentence]) -> None:
    """The times are not known yet, so each is taken to have five digits."""
    words = [{"word": word.written, "start_ms": 10_000, "end_ms": 10_000} for each in sentences for word in each.words]
    if len(_compact(words)) > MAX_HEADER:
        raise BadRequest(
            "word_timestamps",
            f"the times of {len(words)} words do not fit in a whole file's header of {MAX_HEADER} bytes; "
            "use stream_format sse, or send less text",
        )


def _compact(words: list[dict[str, Any]]) -> str:
    return json.dumps(words, separators=(",", ":"))
