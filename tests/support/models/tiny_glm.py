"""A tiny random checkpoint, and what diffusers computes from it. Uses nothing from `stages` or `graph`."""

import numpy as np
import torch
from diffusers import GlmImagePipeline
from PIL import Image
from tokenizers import Tokenizer, models, pre_tokenizers

from training.checkpoint import MARKERS, build_pipeline, randomize_weights

CODES = 96


def save_checkpoint(folder):
    torch.manual_seed(0)
    names = [*(f"<code {i}>" for i in range(CODES)), *MARKERS, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    words = Tokenizer(models.BPE({name: i for i, name in enumerate(names)}, []))
    words.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    words.add_special_tokens(list(MARKERS))
    rope = {"rope_type": "default", "rope_theta": 20.0, "partial_rotary_factor": 0.5, "mrope_section": [2, 2, 2]}
    text = {"hidden_size": 96, "intermediate_size": 80, "num_hidden_layers": 2, "rope_parameters": rope}
    vae = {"block_out_channels": (8, 8, 16, 16), "layers_per_block": 1, "norm_num_groups": 4, "latent_channels": 4}
    dit = {"num_layers": 3, "num_attention_heads": 2, "attention_head_dim": 16, "time_embed_dim": 16}
    pipeline = build_pipeline(
        words,
        codes=CODES,
        text=text | {"num_attention_heads": 4, "num_key_value_heads": 2},
        transformer=dit | {"condition_dim": 8},
        vae=vae | {"latents_mean": [0.3, -0.2, 0.1, 0.5], "latents_std": [1.3, 0.7, 0.9, 1.6]},
        source_sides=(64, 256),
    )
    for part in (pipeline.vision_language_encoder, pipeline.text_encoder, pipeline.transformer, pipeline.vae):
        randomize_weights(part)
    pipeline.save_pretrained(folder)


class Reference:
    def __init__(self, folder):
        self.pipeline = GlmImagePipeline.from_pretrained(folder, dtype=torch.float32)
        self.pipeline.set_progress_bar_config(disable=True)
        self.encoder = self.pipeline.vision_language_encoder
        codes = self.pipeline.transformer.config.prior_vq_quantizer_codebook_size
        # diffusers always samples, so top-k 1 is its greedy; and it crashes on ids past the codebook.
        self.encoder.generation_config.update(
            do_sample=True, top_k=1, suppress_tokens=list(range(codes, self.encoder.lm_head.out_features))
        )

    def generate(self, prompt, width, height, *, seed, steps, guidance, **more):
        generator = torch.Generator("cpu").manual_seed(seed)
        settings = {"num_inference_steps": steps, "guidance_scale": guidance, "generator": generator}
        return self.pipeline(prompt, width=width, height=height, **settings, **more).images[0]

    @torch.no_grad()
    def edit(self, prompt, sources, width, height, **settings):
        """The pipeline's own AR half fails on edits, so the prior comes straight from transformers."""
        content = [*({"type": "image", "image": source} for source in sources), {"type": "text", "text": prompt}]
        inputs = self.pipeline.processor.apply_chat_template(
            [[{"role": "user", "content": content}]],
            tokenize=True,
            target_h=height,
            target_w=width,
            return_dict=True,
            return_tensors="pt",
        )
        codes = []
        hook = self.encoder.model.vqmodel.quantize.register_forward_hook(lambda _, __, out: codes.append(out[2]))
        count = (height // 32) * (width // 32)
        generated = self.encoder.generate(**inputs, max_new_tokens=count)[0, -count:]
        hook.remove()
        grids, upsample = inputs["image_grid_thw"][:-1], self.pipeline._upsample_token_ids
        source_ids = [upsample(ids, *grid[1:].tolist())[0] for ids, grid in zip(codes, grids, strict=True)]
        return self.generate(
            prompt,
            width,
            height,
            image=list(sources),
            prior_token_ids=upsample(generated, height // 32, width // 32),
            prior_token_image_ids=[torch.cat(source_ids)],
            source_image_grid_thw=[grids * torch.tensor([1, 2, 2])],
            **settings,
        )


def photo(width, height, seed=0):
    coarse = np.random.default_rng(seed).integers(0, 256, (6, 7, 3), dtype=np.uint8)
    return Image.fromarray(coarse).resize((width, height), Image.Resampling.BICUBIC)
