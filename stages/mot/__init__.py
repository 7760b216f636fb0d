"""The mixture-of-transformers (MoT) decoder of BAGEL and Lance: one stage that both generates text and denoises."""

from stages.checkpoint import Checkpoint
from stages.errors import BadSetup

SETTINGS = (
    *("max_num_seqs", "kv_cache_tokens", "quantization", "deterministic", "enable_cpu_offload"),
    *("cache_backend", "cache_config"),
)
CONFIG_SIZES = (
    *("vocab_size", "hidden_size", "intermediate_size", "rms_norm_eps"),
    *("num_hidden_layers", "num_attention_heads", "num_key_value_heads"),
)
CELL = 16  # the side of one latent token, in pixels
TABLE_SIDE = 64  # the side of the latent position table, in tokens
SIDES = (CELL, CELL * TABLE_SIDE)  # the smallest and largest side of an image


def check_layout(checkpoint: Checkpoint, folder: str) -> int:
    """Checks that the decoder's folder has its config and tokenizer. Returns the number of transformer blocks."""
    config = checkpoint.read(f"{folder}/llm_config.json")
    if missing := [name for name in (*CONFIG_SIZES, "rope_theta") if name not in config]:
        raise BadSetup(f"model: {checkpoint.path(folder) / 'llm_config.json'} lacks {missing[0]}")
    if not any((checkpoint.path(folder) / name).is_file() for name in ("tokenizer.json", "vocab.json")):
        raise BadSetup(f"model: {checkpoint.path(folder)} has neither tokenizer.json nor vocab.json")
    return int(config["num_hidden_layers"])
