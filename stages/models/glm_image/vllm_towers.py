"""The vision encoder and VQ-VAE alone, which the AR stage loads when vLLM runs the language model."""

from typing import Any

from transformers import GlmImagePreTrainedModel, GlmImageVisionModel, GlmImageVQVAE


class Towers(GlmImagePreTrainedModel):
    _keys_to_ignore_on_load_unexpected = ("language_model", "lm_head")

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self.visual = GlmImageVisionModel(config.vision_config)
        self.vqmodel = GlmImageVQVAE(config.vq_config)
        self.post_init()
