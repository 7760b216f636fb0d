"""Qwen3-TTS's request options: their defaults and validation. Imports no torch."""

from collections.abc import Sequence
from typing import Any

from stages.checkpoint import overlaid
from stages.errors import BadRequest
from stages.messages import Sampling
from stages.models.qwen3_tts.model_info import ModelInfo
from stages.requests.speech import Passage, Reference, SpeechParams, Word

SAMPLER = {"temperature": 0.9, "top_p": 1.0, "top_k": 50}
SAMPLING = {  # the authors' values, unless the checkpoint has its own
    "do_sample": True,
    **SAMPLER,
    "repetition_penalty": 1.05,
    "subtalker_dosample": True,
    **{f"subtalker_{name}": value for name, value in SAMPLER.items()},
}
SWITCHES = ("do_sample", "subtalker_dosample", "non_streaming_mode", "x_vector_only_mode")
MAX_FRAMES = 4096  # of one passage, 12.5 a second
RANGES = {  # (minimum, maximum); the minimum's type is the option's
    "temperature": (0.0, 2),
    "top_p": (0.0, 1),
    "top_k": (-1, 2**31),
    "repetition_penalty": (0.1, 10),
    "initial_codec_chunk_frames": (0, MAX_FRAMES),
}
MAX_CHARACTERS = 2000  # of instructions, and of a recording's text


def defaults(info: ModelInfo, generation: dict[str, Any]) -> dict[str, Any]:
    sampling = overlaid(SAMPLING, generation)
    modes = {"non_streaming_mode": not info.clones, "x_vector_only_mode": False}
    return sampling | modes | {"initial_codec_chunk_frames": 1}


def samplers(options: dict[str, Any]) -> tuple[Sampling, Sampling]:
    """Returns the sampling parameters for a frame's first code, and for its other codes."""

    def sampler(prefix: str, do_sample: bool) -> Sampling:
        temperature, top_p, top_k = (options[prefix + name] for name in SAMPLER)
        return Sampling(temperature if do_sample and options["temperature"] else 0, top_p, max(top_k, 0))

    return sampler("", options["do_sample"]), sampler("subtalker_", options["subtalker_dosample"])


def frame_limit(passage: Passage) -> int:
    """Returns a passage's frame limit: about three times the usual one frame per UTF-8 byte, in English or Chinese."""
    size = max(len(text.encode()) for text in (passage.text, " ".join(word.spoken for word in passage.words)))
    return passage.params.max_tokens or min(40 + 3 * size, MAX_FRAMES)


def check(info: ModelInfo, params: SpeechParams, words: Sequence[Word]) -> None:
    for name, value in params.options.items():
        _check_option(name, value)
    if params.max_tokens is not None and not 1 <= params.max_tokens <= MAX_FRAMES:
        raise BadRequest("max_new_tokens", f"must be from 1 to {MAX_FRAMES}, got {params.max_tokens}")
    languages = sorted(name for name in info.languages if "dialect" not in name)
    if params.language not in (None, "auto", *languages):
        raise BadRequest("language", f"this model speaks {', '.join(languages)}; got {params.language!r}")
    if params.voice is not None and params.voice not in info.speakers:
        raise BadRequest("voice", f"this model has no voice named {params.voice!r}")
    if params.instructions and not info.takes_instructions:
        raise BadRequest("instructions", "this model takes none; the 1.7B CustomVoice and VoiceDesign models do")
    _check_length("instructions", params.instructions)
    if info.clones:
        _check_reference(info, params.reference or Reference())
    elif params.reference:
        field = "ref_audio" if params.reference.embedding is None else "speaker_embedding"
        raise BadRequest(field, f"a {info.variant} model cannot clone a voice; a Base model can")


def _check_option(name: str, value: Any) -> None:
    if name in SWITCHES and not isinstance(value, bool):
        raise BadRequest(name, f"must be true or false, got {value!r:.40}")
    if bounds := RANGES.get(name.removeprefix("subtalker_")):
        least, most = bounds
        if type(value) not in (int, type(least)) or not least <= value <= most:
            kind = "a whole number" if isinstance(least, int) else "a number"
            raise BadRequest(name, f"must be {kind} from {least:g} to {most}, got {value!r:.40}")


def _check_length(field: str, text: str) -> None:
    if len(text) > MAX_CHARACTERS:
        raise BadRequest(field, f"may have at most {MAX_CHARACTERS} characters, got {len(text)}")


def _check_reference(info: ModelInfo, reference: Reference) -> None:
    embedding = reference.embedding
    _check_length("ref_text", reference.text or "")
    if embedding is not None and embedding.shape != (info.width,):
        raise BadRequest("speaker_embedding", f"must be a list of {info.width} numbers, got {embedding.size}")
    if reference.wave is None:
        if embedding is None:
            raise BadRequest("ref_audio", "a Base model has no voices of its own; give this, or speaker_embedding")
        if reference.text:
            raise BadRequest("ref_text", "needs the ref_audio that says it")
