"""Builds small, untrained pipelines in the released Qwen-Image layouts."""

from pathlib import Path
from typing import Any

import diffusers
import torch
from transformers import (
    AutoTokenizer,
    Qwen2_5_VLConfig,
    Qwen2_5_VLForConditionalGeneration,
    Qwen2VLImageProcessorPil,
    Qwen2VLProcessor,
)

from training.checkpoint import randomize_weights

OUTLINE = Path(__file__).parents[1] / "stages/models/qwen_image/outline"


class ImageOnlyProcessor(Qwen2VLProcessor):
    """Leaves out the video processor, which needs torchvision."""

    def __init__(self, image_processor: Any = None, tokenizer: Any = None, chat_template: Any = None) -> None:
        self.image_token, self.video_token = "<|image_pad|>", "<|video_pad|>"
        self.image_token_id, self.video_token_id = tokenizer.convert_tokens_to_ids([self.image_token, self.video_token])
        super(Qwen2VLProcessor, self).__init__(image_processor, tokenizer, chat_template=chat_template)


def build_pipeline(kind: str = "QwenImagePipeline", *, seed: int = 0, **transformer: Any) -> Any:
    torch.manual_seed(seed)
    tokenizer = AutoTokenizer.from_pretrained(OUTLINE / "tokenizer")
    marks = {"image": "image_pad", "video": "video_pad", "vision_start": "vision_start", "vision_end": "vision_end"}
    rope = {"rope_type": "default", "rope_theta": 50.0, "mrope_section": [2, 2, 2]}
    text = {"hidden_size": 24, "intermediate_size": 40, "num_hidden_layers": 2, "rope_parameters": rope}
    text |= {"num_attention_heads": 2, "num_key_value_heads": 1, "vocab_size": len(tokenizer)}
    vision = {"depth": 2, "hidden_size": 16, "intermediate_size": 24, "num_heads": 2, "out_hidden_size": 24}
    config = Qwen2_5_VLConfig(
        text_config=text | {"bos_token_id": None, "eos_token_id": None},
        vision_config=vision | {"fullatt_block_indexes": [1]},
        **{f"{name}_token_id": tokenizer.convert_tokens_to_ids(f"<|{mark}|>") for name, mark in marks.items()},
    )
    sizes = {"num_layers": 3, "num_attention_heads": 2, "attention_head_dim": 16, "axes_dims_rope": (4, 6, 6)}
    models = {
        "text_encoder": Qwen2_5_VLForConditionalGeneration(config),
        "transformer": diffusers.QwenImageTransformer2DModel(joint_attention_dim=24, **sizes | transformer),
        "vae": diffusers.AutoencoderKLQwenImage(base_dim=4, dim_mult=[1, 1, 2, 2], num_res_blocks=1),
    }
    for model in models.values():
        randomize_weights(model.eval())
    with torch.no_grad():
        for name, weight in models["vae"].named_parameters():
            if name.endswith("gamma"):
                weight.mul_(0.2).add_(1)
        models["vae"].decoder.conv_out.weight.mul_(1.5)
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler.from_pretrained(OUTLINE / "scheduler")
    image_processor = Qwen2VLImageProcessorPil(size={"shortest_edge": 56**2, "longest_edge": 224**2})
    more = {} if kind == "QwenImagePipeline" else {"processor": ImageOnlyProcessor(image_processor, tokenizer)}
    pipeline = getattr(diffusers, kind)(scheduler=scheduler, tokenizer=tokenizer, **models, **more)
    pipeline.set_progress_bar_config(disable=True)
    return pipeline
