"""`check --against-reference`: generates one image with the stages and with diffusers' pipeline, and compares them."""

import gc
import math
from argparse import Namespace

import diffusers
import numpy as np
import torch

from stagegraph.cli.prompts import Row, read_fields
from stagegraph.pipeline import Pipeline, RequestError
from stages.checkpoint import ROOT
from stages.contract import Model
from stages.errors import BadSetup
from stages.sizes import Size

DEFAULT_FIELDS: Row = {"prompt": 'a red circle above a sign that reads "OPEN"', "seed": 0, "num_inference_steps": 8}
MIN_PSNR_DB = 25  # the tolerance on a GPU, where the two implementations round differently


def compare(model: Model, args: Namespace) -> int:
    checkpoint, task = model.checkpoint, model.tasks.get("images")
    class_name = checkpoint.read("model_index.json", required=False).get("_class_name", "?")
    pipeline_class = getattr(diffusers, class_name, None)
    if pipeline_class is None or task is None:
        raise BadSetup("--against-reference: diffusers has no pipeline for this family, so nothing was compared")
    if checkpoint.dummy:
        raise BadSetup("--against-reference: needs stored weights, and load_format is dummy")
    if checkpoint.parts:
        raise BadSetup("--against-reference: compares only a whole folder, without components or controlnets")
    fields: Row = DEFAULT_FIELDS | {"size": str(task.sizes.default)} | read_fields(args.set)
    if unknown := fields.keys() - {*DEFAULT_FIELDS, "size", "negative_prompt"}:
        raise BadSetup(
            f"--set: takes only {', '.join(DEFAULT_FIELDS)}, size and negative_prompt here; got {min(unknown)}"
        )
    greedy: Row = {"temperature": 0} if "temperature" in task.defaults else {}
    with Pipeline(**args.settings | {"speech_model": "none"}) as pipeline:
        gpu = any(each.options.gpu for each in pipeline.plans) and torch.cuda.is_available()
        try:
            [ours] = pipeline.images(**fields, **greedy)
        except RequestError as error:
            raise BadSetup(f"--against-reference: {error.message}") from None
    if (canvas := task.sizes.frame(Size(*ours.size)).canvas) != ours.size:
        raise BadSetup(f"size: diffusers would not generate {fields['size']}; try {canvas}")
    gc.collect()
    torch.cuda.empty_cache()

    dtype = torch.bfloat16 if gpu else torch.float32
    reference = pipeline_class.from_pretrained(checkpoint.path(ROOT), dtype=dtype, variant=checkpoint.variant)
    if gpu:
        reference.enable_model_cpu_offload()
    # diffusers always samples, over the whole vocabulary, so make it greedy over the valid image tokens.
    if prior := getattr(reference, "vision_language_encoder", None):
        unknown_ids = range(reference.transformer.config.prior_vq_quantizer_codebook_size, prior.lm_head.out_features)
        prior.generation_config.update(do_sample=True, top_k=1, suppress_tokens=list(unknown_ids))
    del fields["size"]
    fields |= {task.guidance_fields[0]: task.defaults["guidance_scale"], "width": ours.width, "height": ours.height}
    generator = torch.Generator("cpu").manual_seed(fields.pop("seed"))
    theirs = reference(**fields, generator=generator).images[0]

    errors = np.abs(np.asarray(ours, float) - np.asarray(theirs, float))
    psnr = 10 * math.log10(255**2 / (errors**2).mean()) if errors.any() else math.inf
    agree = psnr >= MIN_PSNR_DB if gpu else errors.max() <= 1
    verdict = "agrees with" if agree else "differs from"
    difference = f"at most {errors.max():g} grey level(s) apart, {psnr:.1f} dB"
    print(f"The picture {verdict} {pipeline_class.__name__}'s: {difference}")
    return int(not agree)
