"""The spoken part of a chat answer, in OpenAI's shape and in vLLM-Omni's."""

import asyncio
import base64
import dataclasses
import time
import uuid
from collections.abc import Mapping
from typing import Any

from starlette.datastructures import State

from graph.api.audio.generation import Speaker, hire, words_of
from graph.api.audio.protocol import VoiceFields
from graph.api.chat.protocol import TextFields
from graph.media import audio_files
from stages.errors import BadRequest
from stages.outputs import Modality, Output
from stages.requests.fields import without_nulls
from stages.speech.flow import SpeechRequest


class ChatVoice:
    def __init__(self, speaker: Speaker[VoiceFields], *, in_content: bool, streamed: bool) -> None:
        self.speaker, self.in_content, self.streamed = speaker, in_content, streamed
        self.format, self.rate = speaker.fields.response_format, speaker.fields.sample_rate
        self.modalities = [Modality.AUDIO, *[Modality.TIMESTAMPS] * speaker.fields.word_timestamps]
        self._name = f"audio-{uuid.uuid4().hex}"
        self._encoders: dict[int, audio_files.Encoder] = {}

    @classmethod
    async def asked_for(cls, state: State, fields: TextFields, ignored: list[str]) -> "ChatVoice | None":
        if not ("audio" in fields.modalities if fields.modalities else fields.audio or fields.voice):
            ignored += [name for name in ("audio", "voice") if getattr(fields, name)]
            return None
        if why := state.catalog.missing.get("speech"):
            raise BadRequest("modalities" if fields.modalities else "audio", why)
        audio = without_nulls(fields.audio or {}, "audio")
        given = without_nulls({"voice": fields.voice, **audio}, "audio")
        if "format" in given:
            given["response_format"] = given.pop("format")
        try:
            speaker = await hire(state, VoiceFields, given)
        except BadRequest as error:
            name = "format" if error.field == "response_format" and "format" in audio else error.field
            raise BadRequest(f"audio.{name}" if name in audio else name, error.cause) from None
        ignored += [f"audio.{name}" for name in speaker.ignored]
        return cls(speaker, in_content=fields.audio is None, streamed=fields.stream)

    def request(self, seed: int) -> SpeechRequest:
        request = dataclasses.replace(self.speaker.request, streamed=self.streamed)
        if self.speaker.fields.seed is not None:
            return request
        return dataclasses.replace(request, params=dataclasses.replace(request.params, seed=seed))

    async def added_to(self, choice: dict[str, Any], final: Mapping[Modality, Output]) -> dict[str, Any]:
        wave = final[Modality.AUDIO].data[Modality.AUDIO]
        file = await asyncio.to_thread(audio_files.encode, wave, self.format, self.rate)
        audio = self._audio(
            choice["index"], data=base64.b64encode(file).decode(), transcript=final[Modality.AUDIO].text
        )
        if Modality.TIMESTAMPS in final:
            audio["words"] = words_of(final[Modality.TIMESTAMPS])
        about = {"format": self.format, "sample_rate_hz": self.rate, "frame_count": len(wave), "channels": 1}
        return {**choice, "message": {**choice["message"], "audio": audio}, "audio_metadata": about}

    async def delta(self, sample: int, output: Output) -> dict[str, Any]:
        """Empty if there is nothing to send. Each WAV chunk is a file, as vLLM-Omni's clients expect."""
        if output.modality == Modality.TIMESTAMPS:
            return {"audio": self._audio(sample, words=words)} if (words := words_of(output)) else {}
        if self.format == "wav":
            piece = audio_files.encode(wave, "wav", self.rate) if len(wave := output.data[Modality.AUDIO]) else b""
        else:
            if sample not in self._encoders:
                self._encoders[sample] = audio_files.Encoder(self.format, self.rate)
            piece = await self._encoders[sample].take(output)
        if not piece and not output.text:
            return {}
        data = base64.b64encode(piece).decode()
        audio = {"audio": self._audio(sample, data=data, transcript=output.text)}
        return {**audio, "content": data} if self.in_content else audio

    def _audio(self, sample: int, **parts: Any) -> dict[str, Any]:
        """The server keeps no audio, so it has expired already."""
        return {"id": f"{self._name}-{sample}", "expires_at": int(time.time()), **parts}
