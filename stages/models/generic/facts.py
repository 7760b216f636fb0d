"""The few facts that cannot be read from a pipeline. Each is a rule over diffusers' own names."""

import re

# Pipelines whose `image` has a default, though they cannot run without one.
NEEDS_IMAGE = re.compile(r"Edit|2Img|I2I|Image(To|2)Video|(?<!T)I2V|Pix2Pix|Upscale|SuperResolution|Refiner")
# Pipelines that read a list of images as references for one result. The others read a list as a batch.
SEVERAL_IMAGES = re.compile(
    r"Flux[23](?!.*Inpaint)|EditPlus|QwenImage21|GlmImage|ZImageOmni|Ideogram46|H3Image|PImageOSS|BriaFibo2"
)
# What an image pipeline with no `image` may call its list of references.
REFERENCE_LISTS = ("reference_images", "images")
# Pipelines whose edits end with a step in OpenCV.
EDITS_WITH_OPENCV = re.compile(r"Ideogram46")
# Models that load without torchvision, but cannot run without it.
RUNS_WITH_TORCHVISION = ("CosmosTransformer3DModel",)
# The packages behind the names that a pipeline finds undefined, where the two differ.
PACKAGES = {"transforms": "torchvision", "cv2": "opencv-python-headless", "beautifulsoup": "beautifulsoup4"}
# Pipelines whose result is no single image or video, and what it is.
OTHER_RESULTS = {
    re.compile(r"Audio|Music|AceStep"): "only audio, and audio pipelines are not supported",
    re.compile(r"LLaDA|DiffusionGemma"): "text, and only image and video pipelines are served",
    re.compile(r"Layered"): "several layers for each request, and only one image can be returned",
}
# Pipelines that cannot run without an input that no route takes yet, and that input.
NEEDS_OTHER_INPUT = {
    re.compile(r"ControlNet"): "a control image; serve its base model, and name the ControlNet in controlnets",
    re.compile(r"Control|Adapter"): "a control image",
    re.compile(r"Video(To|2)Video|V2V|LucyEdit|WanAnimate"): "an input video",
    re.compile(r"Prior|(Img2Img|Inpainting)SuperResolution"): "a second pipeline",
}
# Text-to-video pipelines whose weights also animate an image: the class that does so, and any setting that it needs.
IMAGE_TO_VIDEO = {
    "LTXPipeline": ("LTXImageToVideoPipeline", None),
    "LTX2Pipeline": ("LTX2ImageToVideoPipeline", None),
    "WanPipeline": ("WanImageToVideoPipeline", "expand_timesteps"),
}
# Defaults that a modular pipeline works out only after its text encoder has run.
DEFAULTS = {
    re.compile(r"(MiniMaxH3|PikaH3Flex)Modular"): {"width": 1344, "height": 768, "num_frames": 124},
    re.compile(r"(PImageOSS|PH3Image)Modular"): {"width": 2912, "height": 2912},
    re.compile(r"Wan\w*Modular"): {"num_frames": 81, "fps": 16},
}
# The types of arguments that some modular pipelines list without one.
ARGUMENT_TYPES = {
    re.compile(r"(negative_)?prompt(_\d)?"): str,
    re.compile(r"sigmas"): list[float],
    re.compile(r"clip_skip|padding_mask_crop"): int,
    re.compile(r"denoising_(start|end)|decode_noise_scale"): float,
    re.compile(r"(negative_)?(original|target)_size"): tuple[int, int],
}
# Lists that must be as long as their defaults.
FIXED_LENGTHS = ("history_sizes", "pyramid_num_inference_steps_list")
# Where a checkpoint may fix its noise levels, and so its number of steps.
FIXED_SCHEDULES = ("sample_sigmas", "distilled_sigmas")
# The block of a modular pipeline that rewrites the prompt. It has its model's name, and the others run without it.
PROMPT_REWRITER = "prompt_upsampler"
# Classes that older checkpoints name, and that transformers has since renamed.
RENAMED_CLASSES = {"CLIPFeatureExtractor": "CLIPImageProcessor"}

DENOISER_NAMES = re.compile(r"(^|_)(transformer|unet)(_|$)|^decoder$")
VAE_STAGE_NAMES = re.compile(r"vae|movq|vqgan|vocoder|safety_checker")
BLOCK_LISTS = re.compile(r"((single|double|joint|visual)_)?(stream_|transformer_)?blocks|layers")
RESIDUAL_BLOCKS = re.compile(r"Res(net|idual)?Block")
# The layers of an attention module that may share their input, and are then worth one matmul.
PROJECTIONS = (("to_q", "to_k", "to_v"), ("add_q_proj", "add_k_proj", "add_v_proj"))
# Models that launch many small kernels outside their blocks, and whose whole forward pass a CUDA graph can capture.
UNETS = ("UNet2DConditionModel", "ControlNetModel")
# VAEs whose decoder has the layers of `stages.flow.vae_fusion`.
FUSED_VAES = ("AutoencoderKL", "AutoencoderKLFlux2", "AutoencoderKLQwenImage", "AutoencoderKLWan")
# VAEs that can run only in tiles.
TILED_VAES = ("AutoencoderKLAllegro",)
# In a block, the layers that turn the timestep into scales and shifts. They stay unquantised.
MODULATIONS = re.compile(r"norm|mod|ada", re.IGNORECASE)
# Denoisers whose plan for sequence parallelism fails in diffusers, as their attention masks are not split by head.
BROKEN_PLANS = re.compile(r"LTX")
PIXEL_DECODER_NAMES = ("vae", "movq", "vqvae")
# Encoders with a short context. Beside a longer one, they see only the start of a prompt, as they did in training.
SHORT_ENCODERS = re.compile(r"CLIP|Bert")

# The attributes in which pipelines keep their VAE's compression. The first one that is present counts.
SPATIAL_FACTORS = (
    "vae_scale_factor_spatial",
    "vae_spatial_compression_ratio",
    "vae_spatial_scale_factor",
    "vae_scale_factor",
    "movq_scale_factor",
)
TEMPORAL_FACTORS = ("vae_scale_factor_temporal", "vae_temporal_compression_ratio", "vae_temporal_scale_factor")
# Where a pipeline states the sample rate of its sound.
SAMPLE_RATES = ("vocoder.config.output_sampling_rate", "audio_sample_rate")
FRAME_COUNT_NAMES = ("num_frames", "video_length", "frames")
FRAME_RATE_NAMES = ("frame_rate", "fps")
# Where a scheduler has its estimate of the clean latents after a step: as the step's second result, or in its history.
RETURNS_ESTIMATE = re.compile(r"(Euler|EulerAncestral|LMS)DiscreteScheduler|(DDIM|DDPM|LCM|EDMEuler)Scheduler")
KEEPS_ESTIMATE = re.compile(r"(DPMSolver(Multi|Single)step|UniPCMultistep)Scheduler")
SAFETY_VERDICTS = ("nsfw_content_detected", "nsfw_detected")
