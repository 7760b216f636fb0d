"""The talker's weights, under their released names: a Qwen3 for a frame's first code, and a small one for the rest."""

from typing import Any

from torch import Tensor, nn
from transformers import Qwen3Config, Qwen3Model
from transformers.activations import ACT2FN

from stages.ar.engine import Project

QWEN3_KEYS = (
    *("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads"),
    *("head_dim", "hidden_act", "rms_norm_eps", "attention_bias"),
)


def _qwen3(config: dict[str, Any]) -> Any:
    """Builds a Qwen3 that takes embeddings. The talker's three M-RoPE axes are always equal, so plain RoPE is used."""
    rotary = {"rope_type": "default", "rope_theta": float(config["rope_theta"])}
    body = Qwen3Model(Qwen3Config(**{key: config[key] for key in QWEN3_KEYS}, vocab_size=1, rope_parameters=rotary))
    body.embed_tokens = nn.Identity()
    return body


class CodePredictor(nn.Module):
    def __init__(self, config: dict[str, Any], talker_width: int, groups: int) -> None:
        super().__init__()
        self.model = _qwen3(config)
        self.config, width, size = self.model.config, config["hidden_size"], config["vocab_size"]
        self.model.codec_embedding = nn.ModuleList(nn.Embedding(size, talker_width) for _ in range(groups - 1))
        self.lm_head = nn.ModuleList(nn.Linear(width, size, bias=False) for _ in range(groups - 1))
        self.small_to_mtp_projection = nn.Linear(talker_width, width) if width != talker_width else None


class Talker(nn.Module):
    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__()
        self.model = _qwen3(config)
        self.config, width, text_width = self.model.config, config["hidden_size"], config["text_hidden_size"]
        self.model.codec_embedding = nn.Embedding(config["vocab_size"], width)
        self.model.text_embedding = nn.Embedding(config["text_vocab_size"], text_width)
        self.text_projection = nn.ModuleDict(
            {"linear_fc1": nn.Linear(text_width, text_width), "linear_fc2": nn.Linear(text_width, width)}
        )
        self.codec_head = nn.Linear(width, config["vocab_size"], bias=False)
        self.code_predictor = CodePredictor(config["code_predictor_config"], width, config["num_code_groups"])

    @property
    def lm_head(self) -> nn.Linear:
        return self.codec_head

    @property
    def code_tables(self) -> list[nn.Embedding]:
        """The embedding table of each code in a frame. The first also holds control codes, speakers and languages."""
        return [self.model.codec_embedding, *self.code_predictor.model.codec_embedding]

    def embed_text(self, ids: Tensor, project: Project) -> Tensor:
        inner = project(self.model.text_embedding(ids), self.text_projection["linear_fc1"])
        return project(ACT2FN[self.config.hidden_act](inner), self.text_projection["linear_fc2"])
