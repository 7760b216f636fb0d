"""The transcription task: a recording of any length becomes text, in its own language or in English."""

import asyncio
import contextlib
import math
import re
from collections.abc import AsyncGenerator, AsyncIterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np

from stages.errors import BadRequest
from stages.messages import ProgressLevel
from stages.outputs import Output, TokenLogprob, logprob_entry
from stages.requests.context import MAX_RECORDING_S, Recording, RequestContext
from stages.requests.fields import seed_of
from stages.requests.speech import Samples, Wave
from stages.requests.task import Generation, Task
from stages.requests.transcription import SAMPLE_RATE, Recognizer, WindowRequest
from stages.speech.audio import StreamingResampler
from stages.speech.subtitles import MEDIA_TYPES
from stages.speech.transcribing import formats
from stages.speech.transcribing.flow import SEGMENT, TranscriptionRequest, transcribe
from stages.speech.transcribing.formats import Json
from stages.speech.transcribing.segments import TranscriptSegment
from stages.tasks.transcription.fields import TranscriptionFields

SHORT_S = 120  # the reply for a recording up to this long is built on the event loop
PROMPT_CHARACTERS = 4096  # of a prompt's end go with each window, which is more than a recogniser reads


@dataclass(frozen=True)
class TranscriptionTask(Task):
    """Its `file` is an audio or video file, or from a flow, `Samples`."""

    fields = TranscriptionFields

    recognizer: Recognizer
    defaults: dict[str, Any] = field(default_factory=dict)  # by request field

    async def resolve(self, given: Mapping[str, Any], context: RequestContext) -> "TranscriptionGeneration":
        """A file is read to its end here, so a damaged one is refused before any model work."""
        general = TranscriptionFields.flatten(given)
        file = general.pop("file", None)
        fields, ignored = TranscriptionFields.parse(general)
        _check_format(fields)
        window = self._window(fields)
        if "to_language" in general and not fields.translate and window.language != "en":
            raise BadRequest("to_language", "a transcript is in the speaker's language; use /v1/audio/translations")
        if "task" in general and fields.translate != (general["task"] == "translate"):
            raise BadRequest("task", "is set by the route, which is /v1/audio/transcriptions or /v1/audio/translations")
        if file is None:
            raise BadRequest("file", "is required; send the recording as a multipart upload, or as a data URL in JSON")
        recording: Recording
        if isinstance(file, Samples):
            recording = SampleRecording(file)
        else:
            with context.admit():
                recording = await context.uploads.open_recording(file, SAMPLE_RATE, "file")
        with_scores = fields.response_format == "verbose_json"
        request = TranscriptionRequest(recording, self.recognizer, window, fields.cutting, with_scores)
        return TranscriptionGeneration(context, fields, request, ignored)

    def abilities(self) -> dict[str, Any]:
        return {
            "defaults": {"temperature": 0, **self.defaults},
            "limits": TranscriptionFields.limits("temperature"),
            "languages": dict(self.recognizer.languages),
            "translates": self.recognizer.translates,
            "word_times": self.recognizer.has_word_times,
            "max_seconds": MAX_RECORDING_S,
        }

    def default_names(self) -> set[str]:
        return {"language", "prompt", "temperature", "seed"}

    def with_defaults(self, values: dict[str, Any]) -> Self:
        task = replace(self, defaults=self.defaults | values)
        task._window(TranscriptionFields.checked({}))
        return task

    def _window(self, fields: TranscriptionFields) -> WindowRequest:
        """The checked settings for every window."""
        if len(fields.languages) + bool(fields.language) > 1:
            raise BadRequest("languages", "this model takes one language, or detects it if none is given")
        values = self.defaults | fields.model_dump(include=self.default_names(), exclude_none=True)
        language = next(iter(fields.languages), values.get("language"))
        texts = {
            "keywords": ", ".join(fields.keywords),
            "prompt": values.get("prompt", "").strip()[-PROMPT_CHARACTERS:],
        }
        for name, text in texts.items():
            if re.search("[\ud800-\udfff]", text):  # JSON can spell half of a surrogate pair, which no tokenizer takes
                raise BadRequest(name, "must be valid Unicode")
        timed_subtitles = fields.response_format in MEDIA_TYPES and self.recognizer.has_word_times
        window = WindowRequest(
            wave=np.empty(0, np.float32),
            language=self._language_code(language) if language else None,
            translate=fields.translate,
            prompt=texts["prompt"],
            keywords=texts["keywords"],
            temperature=values.get("temperature", 0),
            seed=seed_of(values),
            segment_times=True,
            word_times="word" in fields.timestamp_granularities or (timed_subtitles and not fields.translate),
            logprobs=bool(fields.include),
            stream=fields.stream,
            max_tokens=fields.max_tokens,
            ignore_eos=fields.ignore_eos,
        )
        self.recognizer.check(window)
        return window

    def _language_code(self, language: str) -> str | None:
        """Clients send `en`, `en-US`, `English` or `auto`. The recogniser refuses what it does not know."""
        name = language.strip().lower()
        codes = {name: code for code, name in self.recognizer.languages.items()}
        return None if name == "auto" else codes.get(name) or re.split("[-_]", name)[0] or language


def _check_format(fields: TranscriptionFields) -> None:
    kind = fields.response_format
    if fields.timestamp_granularities and kind not in ("verbose_json", *MEDIA_TYPES):
        raise BadRequest("timestamp_granularities", f"needs response_format verbose_json, got {kind}")
    if fields.include and kind not in ("json", "verbose_json") and not fields.stream:
        raise BadRequest("include", f"needs response_format json or verbose_json, got {kind}")
    if fields.stream and kind not in ("json", "text"):
        raise BadRequest("stream", f"a stream has only text, so it needs response_format json or text, got {kind}")


class SampleRecording:
    """Samples that a flow has in memory, as a `Recording`."""

    def __init__(self, samples: Samples) -> None:
        self.samples, self.duration_s = samples, len(samples.wave) / samples.rate
        if self.duration_s > MAX_RECORDING_S:
            raise BadRequest("file", f"may last at most {MAX_RECORDING_S // 3600} hours")

    async def waves(self) -> AsyncIterator[Wave]:
        resampler, rate = StreamingResampler(SAMPLE_RATE), self.samples.rate
        for start in range(0, len(self.samples.wave), 10 * rate):  # 10 s take about 2 ms
            wave = np.nan_to_num(np.asarray(self.samples.wave[start : start + 10 * rate], np.float32), True, 0, 1, -1)
            yield resampler.add(Samples(wave, rate))
        yield resampler.finish()


class TranscriptionGeneration(Generation[TranscriptionFields]):
    """Its outputs are text deltas, a segment each. Their `meta` has the segment, with its times."""

    stream_progress = ProgressLevel.NONE

    def __init__(
        self, context: RequestContext, fields: TranscriptionFields, request: TranscriptionRequest, ignored: list[str]
    ) -> None:
        super().__init__(context, fields, transcribe, [request], ignored)
        self.request, self.duration_s = request, request.recording.duration_s
        self.has_small_reply = self.duration_s <= SHORT_S
        if not fields.response_format.endswith("json"):
            self.media_type = MEDIA_TYPES.get(fields.response_format, "text/plain") + "; charset=utf-8"

    def resolved_fields(self) -> Json:
        window = self.request.window
        used = {"language": window.language, "temperature": window.temperature, "seed": window.seed}
        return super().resolved_fields() | {name: value for name, value in used.items() if value is not None}

    async def segments(self) -> AsyncGenerator[tuple[str, TranscriptSegment], None]:
        """Runs the request, and gives each segment with what it adds to the text."""
        async with contextlib.aclosing(self.events()) as events:
            async for event in events:
                if isinstance(event.item, Output) and SEGMENT in event.item.meta:
                    yield event.item.text, event.item.meta[SEGMENT]

    async def reply(self) -> Json | bytes:
        """A JSON object, or for `text`, `srt` and `vtt` the file in UTF-8."""
        segments = [segment async for _, segment in self.segments()]
        return self._body(segments) if self.has_small_reply else await asyncio.to_thread(self._body, segments)

    async def chunks(self) -> AsyncGenerator[Json, None]:
        """OpenAI's events. Its clients expect the last one's usage in tokens, so the seconds stand beside those."""
        done: list[TranscriptSegment] = []
        async with contextlib.aclosing(self.segments()) as segments:
            async for text, segment in segments:
                done.append(segment)
                yield {"type": "transcript.text.delta", "delta": text, **self._logprobs(segment.logprobs)}
        read, written = (sum(getattr(each.item.usage, kind) for each in self.reports) for kind in ("text", "output"))
        tokens = {"type": "tokens", "input_tokens": read, "output_tokens": written, "total_tokens": read + written}
        summary = self._summary(done)
        yield {"type": "transcript.text.done", **summary, "usage": summary["usage"] | tokens}

    def _body(self, segments: Sequence[TranscriptSegment]) -> Json | bytes:
        kind, window = self.fields.response_format, self.request.window
        if kind in MEDIA_TYPES:
            return formats.subtitles(segments, kind, self.duration_s).encode()
        body = self._summary(segments)
        if kind != "verbose_json":
            return body if kind == "json" else f"{body['text']}\n".encode()
        code = "en" if window.translate else segments[0].language if segments else window.language
        return {
            "task": "translate" if window.translate else "transcribe",
            "language": self.request.recognizer.languages.get(code or "", "unknown"),
            "duration": round(self.duration_s, 3),
            **body,
            "segments": formats.segment_list(segments, window.temperature),
            **({"words": formats.word_list(segments)} if window.word_times else {}),
        }

    def _summary(self, segments: Sequence[TranscriptSegment]) -> Json:
        body: Json = {"text": "".join(segment.text for segment in segments).lstrip()}
        body["languages"] = [{"code": segment.language} for segment in segments[:1]]
        body |= self._logprobs([logprob for segment in segments for logprob in segment.logprobs])
        body["usage"] = {"type": "duration", "seconds": math.ceil(round(self.duration_s, 3))}
        body |= {"seed": self.request.window.seed} if self.request.window.temperature else {}
        return body | ({"metrics": self.metrics(detailed=True)} if self.fields.return_stage_metrics else {})

    def _logprobs(self, logprobs: Sequence[TokenLogprob]) -> Json:
        rows = [logprob_entry(each.token, each.logprob) for each in logprobs]
        return {"logprobs": rows} if self.fields.include else {}
