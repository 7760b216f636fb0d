"""What vLLM-Omni's config files call each family's stages, and which of ours do their work. Imports no torch."""

from dataclasses import dataclass, field
from types import ModuleType
from typing import Any

from stages.contract import Model
from stages.models import bagel, glm_image, lance, qwen3_tts, qwen_image

PROCESSORS = "vllm_omni.model_executor.stage_input_processors."


@dataclass(frozen=True)
class Role:
    """One vLLM-Omni stage, and the stages here that do its work."""

    stages: tuple[str, ...]  # our stages that get its replica count and settings
    helpers: tuple[str, ...] = ()  # our stages that get only its settings
    tasks: tuple[str, ...] = ()  # the tasks that take its sampling parameters as defaults
    derived: tuple[str, ...] = ()  # parameters that follow from each request here
    one_request: int = 1  # the max_num_seqs at which it runs one request at a time
    checkpoint_key: str | None = None  # our key for its model, if it has one of its own


@dataclass(frozen=True)
class Counterpart:
    family: ModuleType
    architecture: str  # a substring of vLLM-Omni's class names for this family
    pipelines: dict[str, tuple[Role, ...]]  # by stage id; the first is the usual one
    functions: tuple[str, ...] = ()  # under PROCESSORS; the family's flow does what they do
    implied: dict[str, dict[str, Any]] = field(default_factory=dict)  # picture options, by pipeline or function


def _whole(*helpers: str) -> tuple[Role]:
    return (Role(("dit",), helpers, ("images",), ("max_tokens",)),)


_IMAGE_ROLE, _THINK = Role(("mot",), ("vae",), ("images",)), {"think": True}
_TEXT_ROLE = Role(("mot",), (), ("text", "images"), one_request=3)  # a request and its two CFG prompts
COUNTERPARTS = (
    Counterpart(
        glm_image,
        "GlmImage",
        {"glm_image": (Role(("ar",), (), ("images",), ("max_tokens",)), *_whole("vae")), "": _whole("ar", "vae")},
        ("glm_image.ar2diffusion",),
    ),
    Counterpart(qwen_image, "QwenImage", {"qwen_image": _whole("text_encoder", "vae")}),
    Counterpart(
        bagel,
        "Bagel",
        {
            **dict.fromkeys(("bagel", "bagel_think"), (_TEXT_ROLE, _IMAGE_ROLE)),
            "bagel_single_stage": (Role(("mot",), ("vae",), ("images", "text")),),
        },
        ("bagel.expand_cfg_prompts", "bagel.expand_cfg_prompts_think", "bagel.collect_cfg_kv_caches"),
        {"bagel_think": _THINK, f"{PROCESSORS}bagel.expand_cfg_prompts_think": _THINK},
    ),
    Counterpart(lance, "Lance", {"lance": (Role(("mot", "mot_video"), ("vae",), ("images", "video", "text")),)}),
    Counterpart(
        qwen3_tts,
        "Qwen3",
        {
            "qwen3_tts": (
                Role(("talker",), (), ("speech",), ("max_tokens",)),
                Role(("code2wav",)),
                Role(("aligner",), checkpoint_key="aligner"),
            )
        },
        (
            *(f"qwen3_tts.talker2code2wav{end}" for end in ("", "_async_chunk", "_async_chunk_batch")),
            *("qwen3_tts.talker2code2wav_token_only", "qwen3_tts.talker2code2wav_full_payload"),
            *("forced_aligner.code2wav2aligner", "forced_aligner.decode_pooling_output"),
        ),
    ),
)
# vLLM-Omni's blocks of sampling parameters, each with the prefix that those parameters have here.
SAMPLING_BLOCKS = {"default_sampling_params": "", "subtalker_sampling_params": "subtalker_"}
OPTION_NAMES = {"subtalker_do_sample": "subtalker_dosample"}


def counterpart(model: Model) -> Counterpart | None:
    return next((each for each in COUNTERPARTS if each.family.recognises(model.checkpoint)), None)
