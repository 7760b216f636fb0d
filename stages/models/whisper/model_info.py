"""What a Whisper checkpoint can do, and the checks that follow from that. Imports no torch."""

from dataclasses import dataclass
from typing import Any, Self

from stages.checkpoint import Checkpoint
from stages.errors import BadRequest, BadSetup
from stages.models.whisper.languages import NAMES
from stages.models.whisper.vocabulary import Vocabulary
from stages.requests.transcription import SAMPLE_RATE, WINDOW_S, WindowRequest

FRAME_S = 0.02  # of the encoder's output, and between two timestamp tokens
FRAMES = round(WINDOW_S / FRAME_S)
MULTILINGUAL_VOCABULARY = 51865  # an English-only model has one token fewer
TURBO_LAYERS = (32, 4)  # large-v3-turbo was fine-tuned with no translations, and answers in the spoken language
LONGEST_TOKEN = 128  # in characters; text that is far too long is not tokenised


@dataclass(frozen=True, eq=False)
class ModelInfo:
    vocabulary: Vocabulary
    config: dict[str, Any]  # config.json, and over it generation_config.json

    @classmethod
    def read(cls, checkpoint: Checkpoint) -> Self:
        generation = checkpoint.read("generation_config.json", required=False)
        config = checkpoint.read("config.json") | {key: value for key, value in generation.items() if value is not None}
        features = checkpoint.read("preprocessor_config.json", required=False)
        if (config.get("max_source_positions"), features.get("sampling_rate", SAMPLE_RATE)) != (FRAMES, SAMPLE_RATE):
            raise BadSetup(f"model: {checkpoint.source} does not read windows of {WINDOW_S} s at {SAMPLE_RATE} Hz")
        if config.get("quantization_config"):
            raise BadSetup(f"model: {checkpoint.source} is quantised; use the unquantised Whisper checkpoint")
        return cls(Vocabulary.read(checkpoint), config)

    @property
    def multilingual(self) -> bool:
        return bool(self.config.get("is_multilingual", self.config["vocab_size"] >= MULTILINGUAL_VOCABULARY))

    @property
    def languages(self) -> dict[str, str]:
        return {code: NAMES[code] for code in (self.vocabulary.languages if self.multilingual else ["en"])}

    @property
    def default_language(self) -> str | None:
        """A fine-tuned model may state one, as a code, a name or a token."""
        stated = str(self.config.get("language")).lower().strip("<|>") if self.multilingual else "en"
        return next((code for code, name in self.languages.items() if stated in (code, name)), None)

    @property
    def translates(self) -> bool:
        return self.multilingual and (self.config["encoder_layers"], self.config["decoder_layers"]) != TURBO_LAYERS

    @property
    def context(self) -> int:
        return int(self.config["max_target_positions"])

    @property
    def alignment_heads(self) -> list[tuple[int, int]]:
        """The layers and heads whose cross-attention follows the speech.

        Some distilled models still list their teacher's. With none to use, all heads of the later layers serve.
        """
        layers, heads = self.config["decoder_layers"], self.config["decoder_attention_heads"]
        listed = sorted((layer, head) for layer, head in self.config.get("alignment_heads", ()))
        if listed and all(layer < layers and head < heads for layer, head in listed):
            return listed
        return [(layer, head) for layer in range(layers // 2, layers) for head in range(heads)]

    def prefix(self, request: WindowRequest) -> tuple[list[int], list[int | None]]:
        """The tokens up to start-of-transcript, and those that follow it. None stands for a language to detect."""
        vocabulary, language = self.vocabulary, request.language or self.default_language
        prompt = self._prompt(request.keywords, request.prompt)
        task: list[int | None] = []
        if self.multilingual:
            task.append(vocabulary.languages[language] if language else None)
            task.append(vocabulary.translate if request.translate else vocabulary.transcribe)
        if not request.segment_times:
            task.append(vocabulary.no_timestamps)
        return [*[vocabulary.previous] * bool(prompt), *prompt, vocabulary.start], task

    def check(self, request: WindowRequest) -> None:
        if request.language is not None and request.language not in self.languages:
            raise BadRequest("language", f"must be one of {', '.join(self.languages)}, got {request.language!r:.40}")
        if request.translate and not self.translates:
            cause = "was not trained to translate" if self.multilingual else "knows only English"
            raise BadRequest("model", f"this model {cause}; use another, such as openai/whisper-large-v3")
        prompt, task = self.prefix(request)
        room = self.context - len(prompt) - len(task)
        if request.max_tokens is not None and not 1 <= request.max_tokens <= room:
            raise BadRequest("max_tokens", f"must be from 1 to {room} with this prompt, got {request.max_tokens}")

    def _prompt(self, keywords: str, text: str) -> list[int]:
        """The model was trained with at most half of its context as a prompt. As in OpenAI's code, the end is kept."""
        limit = self.context // 2 - 1
        if len(keywords) > limit * LONGEST_TOKEN:
            raise BadRequest("keywords", f"may have at most {limit} tokens, got {len(keywords)} characters")
        if (room := limit - len(first := self.vocabulary.encode_prompt(keywords))) < 0:
            raise BadRequest("keywords", f"may have at most {limit} tokens, got {len(first)}")
        return first + (self.vocabulary.encode_prompt(text)[-room:] if room else [])
