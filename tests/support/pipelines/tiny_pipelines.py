"""Tiny random checkpoints of diffusers' pipelines. Their text encoders are 16 wide, and a token is a byte."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, field

import diffusers as d
import torch
import transformers as t
from diffusers.pipelines.ltx2.vocoder import LTX2Vocoder
from diffusers.pipelines.stable_diffusion import StableDiffusionSafetyChecker
from tokenizers import Tokenizer, models, pre_tokenizers, processors

WIDTH = 16
LAYERS = {"hidden_size": WIDTH, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
TOKENS = {"vocab_size": 272, "bos_token_id": 0, "pad_token_id": 1, "eos_token_id": 2}
DECODER = LAYERS | TOKENS | {"num_key_value_heads": 2, "head_dim": 8}
HEADS = {"num_attention_heads": 2, "attention_head_dim": 16, "num_layers": 1}
CHANNELS = {"in_channels": 4, "out_channels": 4}
CHAT = "{% for m in messages %}{{ m.content if m.content is string else m.content[0].text }}{% endfor %}"

VISION_MARKS = ["<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"]
VISION_CHAT = (
    "{% for m in messages %}{% for part in ([{'text': m.content}] if m.content is string else m.content) %}"
    "{{ part.text or '<|vision_start|><|image_pad|><|vision_end|>' }}{% endfor %}{% endfor %}"
)


def tokenizer(longest=512, **more):
    alphabet = ["<s>", "<pad>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    core = Tokenizer(models.BPE({token: index for index, token in enumerate(alphabet)}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.post_processor = processors.TemplateProcessing(single="$A </s>", special_tokens=[("</s>", 2)])
    special = {"bos_token": "<s>", "pad_token": "<pad>", "eos_token": "</s>"}
    return t.PreTrainedTokenizerFast(
        tokenizer_object=core, model_max_length=longest, chat_template=CHAT, **special, **more
    )


def text(encoder, suffix="", longest=512):
    return {f"text_encoder{suffix}": encoder, f"tokenizer{suffix}": tokenizer(longest)}


def clip(suffix="", kind=t.CLIPTextModel):
    return text(kind(t.CLIPTextConfig(**LAYERS, **TOKENS, projection_dim=WIDTH)), suffix, 77)


def t5(suffix="", kind=t.T5EncoderModel):
    return text(
        kind(kind.config_class(vocab_size=272, d_model=WIDTH, d_kv=4, d_ff=16, num_layers=1, num_heads=2)), suffix
    )


def llm(kind):
    return text(kind(kind.config_class(**DECODER)))


def qwen_vl(kind, layers=2):
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": WIDTH}
    language = DECODER | {"num_hidden_layers": layers, "rope_parameters": rope}
    return text(kind(kind.config_class(text_config=language, vision_config=vision)))


def qwen_with_processor(kind=t.Qwen3VLForConditionalGeneration, layers=2):
    """The processor needs torchvision."""
    parts = qwen_vl(kind, layers)
    words, config = parts["tokenizer"], parts["text_encoder"].config
    words.add_tokens(VISION_MARKS, True)
    ids = words.convert_tokens_to_ids(VISION_MARKS)
    config.vision_start_token_id, config.vision_end_token_id, config.image_token_id, config.video_token_id = ids
    images = t.Qwen2VLImageProcessor(patch_size=config.vision_config.patch_size, min_pixels=32**2, max_pixels=2048**2)
    if kind is t.Qwen3VLForConditionalGeneration:
        return parts | {"processor": t.Qwen3VLProcessor(images, words, t.Qwen3VLVideoProcessor(), VISION_CHAT)}
    return parts | {"processor": t.Qwen2VLProcessor(images, words, t.Qwen2VLVideoProcessor(), VISION_CHAT)}


def mistral(kind, layers=2):
    language = DECODER | {"model_type": "mistral", "num_hidden_layers": layers}
    return text(kind(t.Mistral3Config(text_config=language, vision_config=LAYERS | {"model_type": "pixtral"})))


def with_final_norm(parts):
    """Some pipelines take the last hidden states before this norm. With weights of one, that would hardly show."""
    parts["text_encoder"].get_decoder().norm.weight.data.normal_()
    return parts


def without(parts, *names):
    return {name: part for name, part in parts.items() if name not in names}


def image_vae(kind=d.AutoencoderKL, levels=2, latent_channels=4, **more):
    """Each level after the first halves the sides."""
    blocks = {"down_block_types": ["DownEncoderBlock2D"] * levels, "up_block_types": ["UpDecoderBlock2D"] * levels}
    return kind(
        block_out_channels=[8] * levels,
        layers_per_block=1,
        latent_channels=latent_channels,
        norm_num_groups=4,
        **blocks,
        **more,
    )


def wan_vae(kind=d.AutoencoderKLWan):
    statistics = {"latents_mean": [0.1, -0.2, 0.3, 0.0], "latents_std": [1.5, 0.7, 1.0, 2.0]}
    return kind(base_dim=4, z_dim=4, dim_mult=[1, 1, 1, 1], num_res_blocks=1, **statistics)


def flow_matching(transformer, vae=None, **scheduler):
    vae = vae or image_vae(shift_factor=0.1)
    return {"transformer": transformer, "vae": vae, "scheduler": d.FlowMatchEulerDiscreteScheduler(**scheduler)}


def unet(width=WIDTH, **more):
    blocks = {
        "down_block_types": ["DownBlock2D", "CrossAttnDownBlock2D"],
        "up_block_types": ["CrossAttnUpBlock2D", "UpBlock2D"],
    }
    sizes = {"sample_size": 16, "block_out_channels": [8, 8], "layers_per_block": 1, "norm_num_groups": 4}
    return d.UNet2DConditionModel(cross_attention_dim=width, attention_head_dim=2, **blocks, **sizes, **more)


def stable_diffusion(scheduler=d.EulerAncestralDiscreteScheduler, **more):
    """The usual scheduler here samples noise at each step, so it must be given the request's generator."""
    return clip() | {"unet": unet(**more), "vae": image_vae(), "scheduler": scheduler(steps_offset=1)}


def safety_checker(threshold):
    """An image is flagged if its cosine with a concept is over the threshold."""
    vision = LAYERS | {"image_size": 16, "patch_size": 8}
    checker = StableDiffusionSafetyChecker(t.CLIPConfig(text_config=LAYERS, vision_config=vision, projection_dim=8))
    checker.concept_embeds.data.normal_()
    checker.concept_embeds_weights.data.fill_(threshold)
    return {"safety_checker": checker, "feature_extractor": t.CLIPImageProcessor(size=16, crop_size=16)}


def sdxl():
    added = {"addition_embed_type": "text_time", "addition_time_embed_dim": 4}
    denoiser = unet(2 * WIDTH, projection_class_embeddings_input_dim=6 * 4 + WIDTH, **added)
    scheduler = d.EulerDiscreteScheduler(steps_offset=1, timestep_spacing="leading")
    return (
        clip()
        | clip("_2", t.CLIPTextModelWithProjection)
        | {"unet": denoiser, "vae": image_vae(), "scheduler": scheduler}
    )


def sd3():
    widths = {"joint_attention_dim": 2 * WIDTH, "caption_projection_dim": 32, "pooled_projection_dim": 2 * WIDTH}
    encoders = clip("", t.CLIPTextModelWithProjection) | clip("_2", t.CLIPTextModelWithProjection)
    encoders |= text(
        t.T5EncoderModel(t.T5Config(vocab_size=272, d_model=2 * WIDTH, d_kv=4, d_ff=16, num_layers=1)), "_3"
    )
    denoiser = d.SD3Transformer2DModel(sample_size=16, **HEADS, **widths)
    return encoders | flow_matching(denoiser, image_vae(latent_channels=16, shift_factor=0.1), shift=3.0)


FLUX = HEADS | {"in_channels": 16, "num_single_layers": 1, "joint_attention_dim": WIDTH, "axes_dims_rope": (4, 6, 6)}


def flux(**more):
    denoiser = d.FluxTransformer2DModel(**FLUX | more, pooled_projection_dim=WIDTH, guidance_embeds=True)
    return clip() | t5("_2") | flow_matching(denoiser, use_dynamic_shifting=True)


def chroma():
    sizes = {"approximator_hidden_dim": 16, "approximator_layers": 1, "approximator_num_channels": 16}
    return t5() | flow_matching(d.ChromaTransformer2DModel(**FLUX, **sizes))


def flux2_vae(levels=2):
    """Pipelines read the statistics of its batch norm."""
    vae = image_vae(d.AutoencoderKLFlux2, levels)
    vae.bn.running_mean.normal_()
    vae.bn.running_var.uniform_(0.5, 2)
    return vae


FLUX2 = FLUX | {"joint_attention_dim": 3 * WIDTH, "axes_dims_rope": (4, 4, 4, 4)}


def klein():
    """Its pipeline reads the encoder's layers 9, 18 and 27."""
    vae, encoder = flux2_vae(), t.Qwen3ForCausalLM(t.Qwen3Config(**DECODER | {"num_hidden_layers": 28}))
    denoiser = d.Flux2Transformer2DModel(**FLUX2, guidance_embeds=False)
    return text(encoder) | flow_matching(denoiser, vae, use_dynamic_shifting=True)


def flux2():
    parts = mistral(t.Mistral3ForConditionalGeneration, layers=31)
    parts["tokenizer"] = t.PixtralProcessor(t.PixtralImageProcessor(), parts["tokenizer"], chat_template=CHAT)
    return parts | flow_matching(d.Flux2Transformer2DModel(**FLUX2), flux2_vae(), use_dynamic_shifting=True)


def flux3():
    """Its pipeline reads eight of the encoder's layers, and has a second model rewrite the prompt."""
    encoder, rewriter = qwen_with_processor(layers=33), qwen_with_processor()
    parts = {"text_encoder": encoder["text_encoder"], "tokenizer": encoder["processor"]}
    parts |= {"prompt_upsampler": rewriter["text_encoder"], "prompt_upsampler_processor": rewriter["processor"]}
    denoiser = d.Flux3Transformer2DModel(**FLUX2 | {"joint_attention_dim": 8 * WIDTH}, cond_in_channels=16)
    return parts | flow_matching(denoiser, flux2_vae(levels=4), use_dynamic_shifting=True)


IDEOGRAM = HEADS | {"in_channels": 16, "intermediate_size": 16, "adaln_dim": 8, "llm_features_dim": 13 * WIDTH}
IDEOGRAM |= {"mrope_section": (4, 2, 2)}


def ideogram4():
    """Its pipeline reads 13 of the encoder's 36 layers."""
    first, second = (d.Ideogram4Transformer2DModel(**IDEOGRAM) for _ in range(2))
    return qwen_vl(t.Qwen3VLModel, 36) | flow_matching(first, flux2_vae()) | {"unconditional_transformer": second}


def ideogram46():
    parts = flow_matching(d.Ideogram46Transformer2DModel(**IDEOGRAM, ref_in_channels=64), flux2_vae())
    return with_final_norm(qwen_vl(t.Qwen3VLModel, 36)) | parts | {"min_image_side": 32}


def ernie_image():
    """`pe` rewrites the prompt, and samples its tokens without the pipeline's generator."""
    sizes = {"hidden_size": 32, "num_attention_heads": 2, "num_layers": 1, "ffn_hidden_size": 16, "text_in_dim": WIDTH}
    denoiser = d.ErnieImageTransformer2DModel(in_channels=16, out_channels=16, rope_axes_dim=(4, 6, 6), **sizes)
    for weights in denoiser.parameters():  # some begin as zeros
        weights.data.normal_(std=0.2)
    rewriter = {"pe": t.Ministral3ForCausalLM(t.Ministral3Config(**DECODER)), "pe_tokenizer": tokenizer(16)}
    return mistral(t.Mistral3Model) | flow_matching(denoiser, flux2_vae()) | rewriter


def longcat():
    parts = qwen_with_processor(t.Qwen2_5_VLForConditionalGeneration)
    parts["text_processor"] = parts.pop("processor")
    denoiser = d.LongCatImageTransformer2DModel(**FLUX | {"in_channels": 64}, pooled_projection_dim=WIDTH)
    return parts | flow_matching(denoiser, image_vae(levels=4, latent_channels=16, shift_factor=0.1))


def anima():
    denoiser = d.CosmosTransformer3DModel(
        **CHANNELS, **HEADS, text_embed_dim=WIDTH, adaln_lora_dim=4, max_size=(4, 32, 32), extra_pos_embed_type=None
    )
    conditioner = d.AnimaTextConditioner(WIDTH, WIDTH, WIDTH, 1, 2, target_vocab_size=272, min_sequence_length=16)
    parts = llm(t.Qwen3Model) | {"t5_tokenizer": tokenizer(), "text_conditioner": conditioner}
    return parts | flow_matching(denoiser, wan_vae(d.AutoencoderKLQwenImage))


def z_image():
    sizes = {"dim": 32, "n_layers": 1, "n_refiner_layers": 1, "n_heads": 2, "n_kv_heads": 2, "cap_feat_dim": WIDTH}
    denoiser = d.ZImageTransformer2DModel(in_channels=4, axes_dims=[8, 4, 4], axes_lens=[256, 32, 32], **sizes)
    denoiser.x_pad_token.data.normal_()
    denoiser.cap_pad_token.data.normal_()
    return llm(t.Qwen3Model) | flow_matching(denoiser)


def qwen_image():
    denoiser = d.QwenImageTransformer2DModel(
        in_channels=16, out_channels=4, joint_attention_dim=WIDTH, axes_dims_rope=(4, 6, 6), **HEADS
    )
    return qwen_vl(t.Qwen2_5_VLForConditionalGeneration) | flow_matching(denoiser, wan_vae(d.AutoencoderKLQwenImage))


def qwen_image_edit():
    return qwen_image() | qwen_with_processor(t.Qwen2_5_VLForConditionalGeneration)


def qwen_image_21():
    """Its images have an alpha channel."""
    statistics = {"latents_mean": [0.1] * 4, "latents_std": [1.5] * 4}
    vae = d.AutoencoderKLQwenImage21(4, 4, z_dim=4, dim_mult=[1] * 5, num_res_blocks=1, **statistics)
    denoiser = d.QwenImage21Transformer2DModel(**CHANNELS, **HEADS, context_in_dim=WIDTH, axes_dims_rope=(4, 6, 6))
    encoder = without(with_final_norm(qwen_with_processor()), "tokenizer")
    return encoder | flow_matching(denoiser, vae, use_dynamic_shifting=True)


def krea2():
    sizes = {"in_channels": 16, "num_key_value_heads": 2, "intermediate_size": 32, "timestep_embed_dim": 8}
    texts = {"text_hidden_dim": WIDTH, "num_text_layers": 3, "text_intermediate_size": 16}
    texts |= {"text_num_attention_heads": 2, "text_num_key_value_heads": 1}
    blocks = {"num_layerwise_text_blocks": 1, "num_refiner_text_blocks": 1, "axes_dims_rope": (4, 6, 6)}
    parts = flow_matching(
        d.Krea2Transformer2DModel(**HEADS, **sizes, **texts, **blocks),
        wan_vae(d.AutoencoderKLQwenImage),
        use_dynamic_shifting=True,
    )
    return qwen_vl(t.Qwen3VLModel) | parts | {"text_encoder_select_layers": (0, 1, 2)}


PIXART = HEADS | {"sample_size": 8, "patch_size": 2, "in_channels": 4, "out_channels": 8, "cross_attention_dim": 32}
PIXART |= {"caption_channels": WIDTH, "norm_type": "ada_norm_single", "num_embeds_ada_norm": 1000}


def pixart(kind=d.PixArtTransformer2DModel):
    return t5() | {"transformer": kind(**PIXART), "vae": image_vae(), "scheduler": d.DPMSolverMultistepScheduler()}


def sana():
    stages = {
        "block_types": ("ResBlock",) * 2,
        "block_out_channels": (8, 8),
        "layers_per_block": (1, 1),
        "qkv_multiscales": ((), ()),
    }
    vae = d.AutoencoderDC(
        latent_channels=4,
        **{f"{side}_{key}": value for side in ("encoder", "decoder") for key, value in stages.items()},
    )
    cross = {"num_cross_attention_heads": 2, "cross_attention_head_dim": 16, "cross_attention_dim": 32}
    return llm(t.Gemma2Model) | flow_matching(
        d.SanaTransformer2DModel(caption_channels=WIDTH, **CHANNELS, **HEADS, **cross), vae
    )


def aura_flow():
    sizes = {"num_mmdit_layers": 1, "num_single_dit_layers": 1, "attention_head_dim": 16, "num_attention_heads": 2}
    widths = {"caption_projection_dim": 32, "joint_attention_dim": WIDTH, "pos_embed_max_size": 256}
    return t5(kind=t.UMT5EncoderModel) | flow_matching(
        d.AuraFlowTransformer2DModel(sample_size=16, **CHANNELS, **sizes, **widths)
    )


def lumina2():
    sizes = {"hidden_size": 16, "num_layers": 1, "num_refiner_layers": 1, "num_attention_heads": 1, "num_kv_heads": 1}
    denoiser = d.Lumina2Transformer2DModel(
        sample_size=16, in_channels=4, axes_dim_rope=(4, 6, 6), cap_feat_dim=WIDTH, multiple_of=16, **sizes
    )
    return llm(t.Gemma2Model) | flow_matching(denoiser, image_vae(levels=4, shift_factor=0.1))


COGVIEW = CHANNELS | HEADS | {"text_embed_dim": WIDTH, "time_embed_dim": 8, "condition_dim": 4, "sample_size": 16}


def cogview3():
    return t5() | {
        "transformer": d.CogView3PlusTransformer2DModel(**COGVIEW),
        "vae": image_vae(),
        "scheduler": d.CogVideoXDDIMScheduler(),
    }


def cogview4():
    return llm(t.GlmModel) | flow_matching(d.CogView4Transformer2DModel(**COGVIEW), use_dynamic_shifting=True)


def ovis():
    return llm(t.Qwen3Model) | flow_matching(d.OvisImageTransformer2DModel(**FLUX, out_channels=16))


WAN = CHANNELS | {"num_attention_heads": 2, "attention_head_dim": 12, "num_layers": 1, "text_dim": WIDTH, "ffn_dim": 16}


def wan(kind=d.WanTransformer3DModel, **more):
    scheduler = d.UniPCMultistepScheduler(prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=3.0)
    return t5(kind=t.UMT5EncoderModel) | {"transformer": kind(**WAN | more), "vae": wan_vae(), "scheduler": scheduler}


def wan_2_2(**more):
    return wan(**more) | {"transformer_2": d.WanTransformer3DModel(**WAN | more), "boundary_ratio": 0.8}


LTX_VAE = {"latent_channels": 4, "block_out_channels": (8,), "decoder_block_out_channels": (8,), "patch_size": 2}
LTX_VAE |= {"decoder_layers_per_block": (1, 1), "decoder_inject_noise": (False, False), "upsample_factor": (1,)}
LTX_VAE |= {
    "spatio_temporal_scaling": (True,),
    "decoder_spatio_temporal_scaling": (True,),
    "upsample_residual": (False,),
}


def with_statistics(vae):
    """The pipeline reads these buffers itself."""
    vae.latents_mean.normal_(std=0.2)
    vae.latents_std.uniform_(0.5, 2)
    return vae


def ltx():
    vae = d.AutoencoderKLLTXVideo(
        **LTX_VAE, layers_per_block=(1, 1), down_block_types=("LTXVideoDownBlock3D",), downsample_type=("conv",)
    )
    denoiser = d.LTXVideoTransformer3DModel(cross_attention_dim=32, caption_channels=WIDTH, **CHANNELS, **HEADS)
    return t5() | flow_matching(denoiser, with_statistics(vae))


def ltx_2():
    vision = LAYERS | {"image_size": 16, "patch_size": 8}
    encoder = t.Gemma3ForConditionalGeneration(
        t.Gemma3Config(text_config=DECODER, vision_config=vision, mm_tokens_per_image=4)
    )
    audio = {
        "in_channels": 4,
        "out_channels": 4,
        "num_attention_heads": 2,
        "attention_head_dim": 4,
        "cross_attention_dim": 8,
    }
    audio = {f"audio_{key}": value for key, value in audio.items()}
    denoiser = d.LTX2VideoTransformer3DModel(
        cross_attention_dim=32, caption_channels=WIDTH, **CHANNELS, **HEADS, **audio
    )
    each = {"num_attention_heads": 2, "attention_head_dim": 8, "num_layers": 1, "num_learnable_registers": None}
    each = {f"{kind}_connector_{key}": value for kind in ("video", "audio") for key, value in each.items()}
    vae = d.AutoencoderKLLTX2Video(**LTX_VAE, layers_per_block=(1,), downsample_type=("spatiotemporal",))
    sound = {"base_channels": 4, "ch_mult": (1,), "num_res_blocks": 1, "latent_channels": 2, "mel_bins": 8}
    upsampling = {
        "upsample_kernel_sizes": [8, 8],
        "upsample_factors": [8, 8],
        "resnet_kernel_sizes": [3],
        "resnet_dilations": [[1]],
    }
    return (
        text(encoder)
        | flow_matching(denoiser, with_statistics(vae))
        | {
            "connectors": d.LTX2TextConnectors(caption_channels=WIDTH, text_proj_in_factor=3, **each),
            "audio_vae": with_statistics(d.AutoencoderKLLTX2Audio(**sound)),
            "vocoder": LTX2Vocoder(in_channels=16, hidden_channels=16, output_sampling_rate=16000, **upsampling),
        }
    )


def cogvideox(**more):
    vae = d.AutoencoderKLCogVideoX(
        block_out_channels=(8,) * 4, latent_channels=4, layers_per_block=1, norm_num_groups=2
    )
    sizes = {"sample_width": 4, "sample_height": 4, "sample_frames": 9, "use_rotary_positional_embeddings": True}
    denoiser = d.CogVideoXTransformer3DModel(
        text_embed_dim=WIDTH, time_embed_dim=8, **CHANNELS | more, **HEADS, **sizes
    )
    return t5() | {"transformer": denoiser, "vae": vae, "scheduler": d.CogVideoXDPMScheduler()}


def hunyuan_video():
    vae = d.AutoencoderKLHunyuanVideo(
        latent_channels=4, block_out_channels=(8,) * 4, layers_per_block=1, norm_num_groups=4
    )
    sizes = {"num_single_layers": 1, "num_refiner_layers": 1, "text_embed_dim": WIDTH, "pooled_projection_dim": WIDTH}
    denoiser = d.HunyuanVideoTransformer3DModel(rope_axes_dim=(4, 6, 6), **CHANNELS, **HEADS, **sizes)
    return llm(t.LlamaModel) | clip("_2") | flow_matching(denoiser, vae)


def hunyuan_video_15():
    ratios = {"spatial_compression_ratio": 4, "temporal_compression_ratio": 2}
    channels = {"downsample_match_channel": False, "upsample_match_channel": False}
    vae = d.AutoencoderKLHunyuanVideo15(
        latent_channels=4, block_out_channels=(16, 16), layers_per_block=1, **ratios, **channels
    )
    sizes = {"num_refiner_layers": 1, "text_embed_dim": WIDTH, "text_embed_2_dim": WIDTH, "image_embed_dim": 8}
    denoiser = d.HunyuanVideo15Transformer3DModel(9, 4, rope_axes_dim=(4, 6, 6), target_size=32, **HEADS, **sizes)
    encoder = qwen_vl(t.Qwen2_5_VLForConditionalGeneration, 3)["text_encoder"].get_decoder()
    return text(encoder) | t5("_2") | flow_matching(denoiser, vae) | {"guider": d.ClassifierFreeGuidance()}


def animatediff():
    adapter = d.MotionAdapter(
        block_out_channels=(8, 8), motion_layers_per_block=1, motion_norm_num_groups=2, motion_num_attention_heads=2
    )
    return stable_diffusion(d.DDIMScheduler) | {"motion_adapter": adapter}


def minimax_h3():
    """Its pipeline reads the encoder's layer 50."""
    parts = qwen_with_processor(layers=51)
    sizes = {"hidden_size": 24, "num_refiner_layers": 1, "ffn_dim": 32, "in_channels": 4, "audio_in_channels": 8}
    sizes |= {"text_dim": WIDTH, "freq_dim": 8, "time_embed_hidden_dim": 24, "time_embed_dim": 16, "rope_freq_dim": 2}
    video = {"block_out_channels": (8, 8), "layers_per_block": 1, "norm_num_groups": 4, "decoder_num_layers": 1}
    video |= {"spatial_downsample_factors": (2, 2), "temporal_downsample_factors": (2, 2)}
    video |= {"decoder_num_attention_heads": 2, "decoder_attention_head_dim": 8}
    audio = {"encoder_dim": 4, "encoder_rates": (2, 2), "latent_dim": 32, "num_attention_heads": 2, "decoder_dim": 16}
    audio |= {"decoder_rates": (2, 2), "decoder_kernel_sizes": (4, 4)}

    def latents(channels):
        return {"latent_channels": channels, "latents_mean": [0.1] * channels, "latents_std": [1.5] * channels}

    return parts | {
        "transformer": d.MiniMaxH3Transformer3DModel(**HEADS, **sizes),
        "vae": d.AutoencoderKLMiniMaxH3(**video, **latents(4)),
        "audio_vae": d.AutoencoderKLMiniMaxH3Audio(**audio, **latents(8)),
        "scheduler": d.MiniMaxH3Scheduler(),
        "audio_scheduler": d.MiniMaxH3Scheduler(),
    }


def p_image():
    """Without the prompt upsampler, since the pipeline checks the form of its answer."""
    parts = without(minimax_h3(), "audio_vae") | qwen_with_processor()
    parts |= {name: d.MiniMaxH3Scheduler(shift_provided_sigmas=False) for name in ("scheduler", "audio_scheduler")}
    parts["vae"] = d.AutoencoderKLPImageOSS.from_config(parts["vae"].config)
    connector = d.PImageOSSTextConnector((1, 2), WIDTH, WIDTH)
    return parts | {"text_connector": connector, "reference_min_pixels": 64**2, "vision_pixels": 64**2}


@dataclass(frozen=True)
class Case:
    family: str
    parts: Callable[[], dict]
    fields: dict = field(default_factory=dict)  # that each request needs at these sizes
    needs: tuple[str, ...] = ()  # optional packages


NO_BINS, FRAMES = {"use_resolution_binning": False}, {"num_frames": 9}
VISION, SMALL_REFERENCES = ("torchvision",), {"output_resolution": 64, "negative_prompt": "blur"}
CASES = {
    "StableDiffusionPipeline": Case("Stable Diffusion", lambda: stable_diffusion() | safety_checker(2)),
    "StableDiffusionInpaintPipeline": Case("Stable Diffusion", lambda: stable_diffusion(in_channels=9)),
    "StableDiffusionInstructPix2PixPipeline": Case("Stable Diffusion", lambda: stable_diffusion(in_channels=8)),
    "StableDiffusionPAGPipeline": Case("Stable Diffusion", stable_diffusion, {"pag_scale": 2.0}),
    "LatentConsistencyModelPipeline": Case(
        "LCM", lambda: stable_diffusion(d.LCMScheduler, time_cond_proj_dim=8), {"original_inference_steps": 200}
    ),
    "StableDiffusionXLPipeline": Case("SDXL", sdxl),
    "StableDiffusionXLModularPipeline": Case("SDXL", sdxl),
    "StableDiffusion3Pipeline": Case("Stable Diffusion 3", sd3),
    "FluxPipeline": Case("FLUX.1", flux),
    "FluxKontextPipeline": Case("FLUX.1", flux),
    "FluxFillPipeline": Case("FLUX.1", lambda: flux(in_channels=48, out_channels=16)),
    "FluxModularPipeline": Case("FLUX.1", flux),
    "Flux2KleinPipeline": Case("FLUX.2 klein", klein, {"max_sequence_length": 32}),
    "Flux2KleinKVPipeline": Case("FLUX.2 klein", klein, {"max_sequence_length": 32}),
    "Flux2Pipeline": Case("FLUX.2", flux2, {"max_sequence_length": 256}, VISION),
    "Flux3ModularPipeline": Case("FLUX.3", flux3, {"max_new_tokens": 8}, VISION),
    "ChromaPipeline": Case("Chroma", chroma),
    "ZImagePipeline": Case("Z-Image", z_image),
    "ZImageModularPipeline": Case("Z-Image", z_image, {"negative_prompt": "blur"}),
    "QwenImagePipeline": Case("Qwen-Image", qwen_image, {"negative_prompt": "blur"}),
    "QwenImageModularPipeline": Case("Qwen-Image", qwen_image),
    "QwenImageEditPlusPipeline": Case("Qwen-Image", qwen_image_edit, {"negative_prompt": "blur"}, VISION),
    "QwenImage21Pipeline": Case("Qwen-Image 2.1", qwen_image_21, SMALL_REFERENCES, VISION),
    "QwenImage21ModularPipeline": Case("Qwen-Image 2.1", qwen_image_21, SMALL_REFERENCES, VISION),
    "Krea2Pipeline": Case("Krea 2", krea2),
    "Ideogram4Pipeline": Case("Ideogram 4", ideogram4, {"max_sequence_length": 64}),
    "Ideogram46Pipeline": Case("Ideogram 4.6", ideogram46, needs=("cv2",)),
    "Ideogram46ModularPipeline": Case("Ideogram 4.6", ideogram46, needs=("cv2",)),
    "PImageOSSModularPipeline": Case("P-Image", p_image, needs=VISION),
    "ErnieImagePipeline": Case("ERNIE-Image", ernie_image),
    "LongCatImagePipeline": Case("LongCat-Image", longcat, {"enable_prompt_rewrite": False}, VISION),
    "AnimaModularPipeline": Case("Anima", anima, needs=VISION),
    "PixArtAlphaPipeline": Case("PixArt", pixart, NO_BINS | {"clean_caption": False}),
    "PixArtSigmaPipeline": Case("PixArt", pixart, NO_BINS | {"clean_caption": False}),
    "SanaPipeline": Case("Sana", sana, NO_BINS | {"complex_human_instruction": ["Draw:"]}),
    "AuraFlowPipeline": Case("AuraFlow", aura_flow),
    "Lumina2Pipeline": Case("Lumina 2", lumina2),
    "CogView3PlusPipeline": Case("CogView3", cogview3),
    "CogView4Pipeline": Case("CogView4", cogview4),
    "OvisImagePipeline": Case("Ovis-Image", ovis),
    "WanPipeline": Case("Wan 2.2", wan_2_2, FRAMES | {"guidance_scale_2": 2.0}),
    "WanImageToVideoPipeline": Case("Wan 2.2", lambda: wan_2_2(in_channels=12), FRAMES, ("ftfy",)),
    "Wan22ModularPipeline": Case("Wan 2.2", wan_2_2, FRAMES | {"negative_prompt": "blur"}, ("ftfy",)),
    "SkyReelsV2DiffusionForcingPipeline": Case(
        "SkyReels-V2", lambda: wan(d.SkyReelsV2Transformer3DModel), FRAMES, ("ftfy",)
    ),
    "LTXPipeline": Case("LTX-Video", ltx, FRAMES),
    "LTX2Pipeline": Case("LTX-2", ltx_2, FRAMES | {"max_sequence_length": 32}),
    "CogVideoXPipeline": Case("CogVideoX", cogvideox, FRAMES),
    "CogVideoXImageToVideoPipeline": Case("CogVideoX", lambda: cogvideox(in_channels=8), FRAMES),
    "HunyuanVideoPipeline": Case("HunyuanVideo", hunyuan_video, FRAMES | {"max_sequence_length": 512}),
    "HunyuanVideo15Pipeline": Case("HunyuanVideo 1.5", hunyuan_video_15, FRAMES),
    "AnimateDiffPipeline": Case("AnimateDiff", animatediff, {"num_frames": 4}),
    "MiniMaxH3ModularPipeline": Case("MiniMax-H3", minimax_h3, {"num_frames": 124}, VISION),
}


def save_pipeline(name, folder, **changes):
    torch.manual_seed(0)
    kind, parts = getattr(d, name), CASES[name].parts() | changes
    if issubclass(kind, d.ModularPipeline):
        pipeline = kind()
        pipeline.update_components(**parts)
        pipeline.save_pretrained(str(folder), overwrite_modular_index=True)
    else:
        required = (key for key, each in inspect.signature(kind).parameters.items() if each.default is each.empty)
        kind(**dict.fromkeys(required) | parts).save_pretrained(folder)
    return folder
