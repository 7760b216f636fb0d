"""Tiny LoRAs, ControlNets and single files for the pipelines of `tiny_pipelines`, as their own tools save them."""

import re

import diffusers as d
import torch
from safetensors.torch import save_file
from torch import nn

from tests.support.pipelines import tiny_pipelines as tiny

KOHYA_OWNERS = {"unet": "lora_unet", "text_encoder": "lora_te1", "text_encoder_2": "lora_te2"}


def random_lora(pipeline, patterns, seed, rank=2):
    """By component and layer: the two matrices and an alpha, which differs between a denoiser's layers."""
    generator, lora = torch.Generator().manual_seed(seed), {}
    for owner, pattern in patterns.items():
        for name, layer in getattr(pipeline, owner).named_modules():
            if isinstance(layer, nn.Linear | nn.Conv2d) and re.search(pattern, name):
                outputs, *inputs = layer.weight.shape
                down = torch.randn(rank, *inputs, generator=generator) * 0.3
                up = torch.randn(outputs, rank, *[1] * (len(inputs) - 1), generator=generator) * 0.3
                lora[owner, name] = down, up, float(1 + len(lora) % 3 * ("encoder" not in owner))
    return lora


def denoiser_lora(pipeline):
    """A LoRA whose layers every tiny denoiser has some of."""
    denoiser = "unet" if hasattr(pipeline, "unet") else "transformer"
    return random_lora(pipeline, {denoiser: r"\.to_v$|qkv|^(proj|conv)_out$"}, 0)


def merge(pipeline, lora, scale, owners=None):
    for (owner, name), (down, up, alpha) in lora.items():
        weight = getattr(pipeline, (owners or {}).get(owner, owner)).get_submodule(name).weight
        weight.data += (up.flatten(1) @ down.flatten(1)).view_as(weight) * scale * alpha / len(down)


def save_kohya(lora, file):
    tensors = {}
    for (owner, name), (down, up, alpha) in lora.items():
        name = name if owner == "unet" else "text_model." + name.removeprefix("text_model.")
        key = f"{KOHYA_OWNERS[owner]}_{name.replace('.', '_')}"
        tensors |= {f"{key}.lora_down.weight": down, f"{key}.lora_up.weight": up, f"{key}.alpha": torch.tensor(alpha)}
    save_file(tensors, file)
    return str(file)


def save_peft(lora, file):
    """This naming has no alphas, so they are folded into the second matrix."""
    tensors = {}
    for (owner, name), (down, up, alpha) in lora.items():
        tensors |= {f"{owner}.{name}.lora_A.weight": down, f"{owner}.{name}.lora_B.weight": up * alpha / len(down)}
    save_file(tensors, file)
    return str(file)


def save_controlnet(pipeline, folder, seed):
    """A new ControlNet's output layers are zero, and would change nothing."""
    torch.manual_seed(seed)
    if hasattr(pipeline, "unet"):
        controlnet = d.ControlNetModel.from_unet(pipeline.unet, conditioning_embedding_out_channels=(4, 4))
    else:
        controlnet = d.FluxControlNetModel(**tiny.FLUX, pooled_projection_dim=tiny.WIDTH, guidance_embeds=True)
    for weight in controlnet.parameters():
        weight.data = weight.data if weight.any() else torch.randn_like(weight) * 0.3
    controlnet.save_pretrained(folder)
    return controlnet


# From diffusers' names to the original ones, for two levels with one layer in each.
UNET_NAMES = [
    (r"^conv_in", "input_blocks.0.0"),
    (r"^conv_norm_out", "out.0"),
    (r"^conv_out", "out.2"),
    (r"^time_embedding.linear_(\d)", lambda m: f"time_embed.{2 * int(m[1]) - 2}"),
    (r"^down_blocks.0.downsamplers.0.conv", "input_blocks.2.0.op"),
    (r"^up_blocks.0.upsamplers.0", "output_blocks.1.2"),
    (r"^down_blocks.(\d).(res|att)\w+.0", lambda m: f"input_blocks.{2 * int(m[1]) + 1}.{int(m[2] == 'att')}"),
    (r"^up_blocks.(\d).(res|att)\w+.(\d)", lambda m: f"output_blocks.{2 * int(m[1]) + int(m[3])}.{int(m[2] == 'att')}"),
    (r"^mid_block.(res|att)\w+.(\d)", lambda m: f"middle_block.{1 if m[1] == 'att' else 2 * int(m[2])}"),
]
RESNET_NAMES = {"norm1": "in_layers.0", "conv1": "in_layers.2", "norm2": "out_layers.0", "conv2": "out_layers.3"}
RESNET_NAMES |= {"time_emb_proj": "emb_layers.1", "conv_shortcut": "skip_connection"}
UNET_NAMES += [(rf"^(?!.*transformer)(.*)\.{ours}\.", rf"\1.{theirs}.") for ours, theirs in RESNET_NAMES.items()]
VAE_NAMES = [
    (r"down_blocks.(\d).resnets", r"down.\1.block"),
    (r"up_blocks.(\d).resnets", lambda m: f"up.{1 - int(m[1])}.block"),
    (r"down_blocks.0.downsamplers.0", "down.0.downsample"),
    (r"up_blocks.0.upsamplers.0", "up.1.upsample"),
    (r"mid_block.resnets.(\d)", lambda m: f"mid.block_{int(m[1]) + 1}"),
    (r"mid_block.attentions.0.(group_|to_)", "mid.attn_1."),
    (r"attn_1.out.0", "attn_1.proj_out"),
    (r"conv_norm_out", "norm_out"),
]


def save_single_file(pipeline, file, **marks):
    """A Stable Diffusion pipeline in the layout of the original release."""
    parts = {
        "model.diffusion_model.": (pipeline.unet, UNET_NAMES),
        "first_stage_model.": (pipeline.vae, VAE_NAMES),
        "cond_stage_model.transformer.": (pipeline.text_encoder, [(r"^(text_model\.)?", "text_model.")]),
    }
    tensors = dict(marks)
    for prefix, (model, renames) in parts.items():
        for name, values in model.state_dict().items():
            for pattern, replacement in renames:
                name = re.sub(pattern, replacement, name)
            tensors[prefix + name] = values[..., None, None] if "attn_1" in name and values.ndim == 2 else values
    save_file(tensors, file)
    return str(file)


def save_gguf(denoiser, file):
    """Saves it with the blocks' matrices in 8 bits, and rounds the denoiser's own weights in the same way."""
    import gguf

    writer, kind = gguf.GGUFWriter(file, "flux"), gguf.GGMLQuantizationType.Q8_0
    for name, values in denoiser.state_dict().items():
        if "blocks" in name and values.ndim == 2:
            writer.add_tensor(name, packed := gguf.quantize(values.numpy(), kind), raw_dtype=kind)
            values.copy_(torch.from_numpy(gguf.dequantize(packed, kind)))
        else:
            writer.add_tensor(name, values.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return str(file)
