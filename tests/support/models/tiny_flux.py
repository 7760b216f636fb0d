"""A tiny random FLUX.1 pipeline, for the example plugin."""

import diffusers
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers


def tiny_flux():
    torch.manual_seed(0)
    words = Tokenizer(models.WordLevel({"?": 0, "a": 1, "red": 2, "cat": 3}, "?"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="?", model_max_length=77)
    small = {"vocab_size": 4, "hidden_size": 16, "intermediate_size": 16, "bos_token_id": 1, "eos_token_id": 2}
    clip = transformers.CLIPTextModel(transformers.CLIPTextConfig(num_hidden_layers=1, **small))
    t5 = transformers.T5EncoderModel(transformers.T5Config(vocab_size=4, d_model=16, d_kv=4, d_ff=16, num_layers=1))
    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 4, "up_block_types": ["UpDecoderBlock2D"] * 4}
    vae = diffusers.AutoencoderKL(block_out_channels=[8] * 4, norm_num_groups=4, shift_factor=0.1, **blocks)
    heads = {"attention_head_dim": 16, "num_attention_heads": 2, "axes_dims_rope": (4, 6, 6), "guidance_embeds": True}
    widths = {"in_channels": 16, "joint_attention_dim": 16, "pooled_projection_dim": 16}
    dit = diffusers.FluxTransformer2DModel(num_layers=1, num_single_layers=1, **heads, **widths)
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler(use_dynamic_shifting=True)
    return diffusers.FluxPipeline(scheduler, vae, clip.eval(), tokenizer, t5.eval(), tokenizer, dit)
