"""Builds small, untrained pipelines in the released GLM-Image layout."""

from typing import Any

import torch
from diffusers import AutoencoderKL, FlowMatchEulerDiscreteScheduler, GlmImagePipeline, GlmImageTransformer2DModel
from tokenizers import Tokenizer
from transformers import (
    ByT5Tokenizer,
    GlmImageConfig,
    GlmImageForConditionalGeneration,
    GlmImageImageProcessorPil,
    GlmImageProcessor,
    PreTrainedTokenizerFast,
    T5Config,
    T5EncoderModel,
)

START, END, PLACEHOLDER, PAD = "<|start_of_image|>", "<|end_of_image|>", "<|image|>", "<|pad|>"
MARKERS = (START, END, PLACEHOLDER, PAD, "<sop>", "<eop>")
TEMPLATE = (
    "{% for message in messages %}{% for part in message.content %}"
    "{{ part.text if part.type == 'text' else '" + START + PLACEHOLDER + END + "' }}"
    "{% endfor %}{% endfor %}"
)
SMALL_VISION = {"depth": 1, "hidden_size": 16, "num_heads": 2, "intermediate_size": 32, "image_size": 128}
SMALL_GLYPHS = {"d_model": 16, "d_kv": 8, "d_ff": 32, "num_layers": 1, "num_heads": 2}


def build_pipeline(
    words: Tokenizer,
    *,
    codes: int,
    text: dict[str, Any],
    transformer: dict[str, Any],
    vae: dict[str, Any],
    source_sides: tuple[int, int],
    vision: dict[str, Any] = SMALL_VISION,
    glyphs: dict[str, Any] = SMALL_GLYPHS,
    code_width: int = 4,
) -> GlmImagePipeline:
    """The tokenizer `words` must hold MARKERS, at ids from `codes` up. The dicts are the components' configs."""
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=words,
        bos_token=START,
        eos_token=END,
        pad_token=PAD,
        extra_special_tokens={"image_token": PLACEHOLDER, "grid_bos_token": "<sop>", "grid_eos_token": "<eop>"},
    )
    image_processor = GlmImageImageProcessorPil(
        size={"shortest_edge": source_sides[0] ** 2, "longest_edge": source_sides[1] ** 2},
        patch_size=16,
        merge_size=1,
        temporal_patch_size=1,
        image_mean=[0.5] * 3,
        image_std=[0.5] * 3,
    )
    ids = words.get_vocab()
    sizes = {"vocab_size": max(ids.values()) + 1, "vision_vocab_size": codes + 2}
    config = GlmImageConfig(
        text_config={**sizes, "pad_token_id": ids[PAD], "eos_token_id": ids[END], **text},
        vision_config=vision,
        vq_config={"embed_dim": code_width, "num_embeddings": codes, "latent_channels": vision["hidden_size"]},
        image_token_id=ids[PLACEHOLDER],
        image_start_token_id=ids[START],
        image_end_token_id=ids[END],
    )
    channels = vae["latent_channels"]
    return GlmImagePipeline(
        tokenizer=ByT5Tokenizer(),
        processor=GlmImageProcessor(image_processor=image_processor, tokenizer=tokenizer, chat_template=TEMPLATE),
        text_encoder=T5EncoderModel(T5Config(vocab_size=384, feed_forward_proj="gated-gelu", **glyphs)).eval(),
        vision_language_encoder=GlmImageForConditionalGeneration(config).eval(),
        vae=AutoencoderKL(
            down_block_types=("DownEncoderBlock2D",) * 4,
            up_block_types=("UpDecoderBlock2D",) * 4,
            mid_block_add_attention=False,
            use_quant_conv=False,
            use_post_quant_conv=False,
            **vae,
        ).eval(),
        transformer=GlmImageTransformer2DModel(
            in_channels=channels,
            out_channels=channels,
            text_embed_dim=glyphs["d_model"],
            prior_vq_quantizer_codebook_size=codes,
            **transformer,
        ).eval(),
        scheduler=FlowMatchEulerDiscreteScheduler(
            use_dynamic_shifting=True, time_shift_type="linear", base_shift=0.25, max_shift=0.75
        ),
    )


@torch.no_grad()
def randomize_weights(model: torch.nn.Module) -> None:
    """Replaces the default initialisation, whose zero biases, unit norms and tiny weights would hide most bugs."""
    for module in model.modules():
        for weight in module.parameters(recurse=False):
            if weight.ndim == 1:
                weight.add_(0.2 * torch.randn_like(weight))
            else:
                weight.normal_(std=1 if isinstance(module, torch.nn.Embedding) else weight[0].numel() ** -0.5)
