"""`check --against-reference`: one picture from the stages, then the same from diffusers' pipeline."""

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

USUAL: Row = {"prompt": 'a red circle above a sign that reads "OPEN"', "seed": 0, "num_inference_steps": 8}
LEAST_DB = 25  # on a GPU, where the two sides round differently


def compare(model: Model, args: Namespace) -> int:
    checkpoint, task = model.checkpoint, model.images
    kind = getattr(diffusers, checkpoint.read("model_index.json", required=False).get("_class_name", "?"), None)
    if kind is None or task is None:
        raise BadSetup("--against-reference: diffusers has no pipeline for this family, so nothing was compared")
    if checkpoint.dummy:
        raise BadSetup("--against-reference: needs stored weights, and load_format is dummy")
    fields: Row = USUAL | {"size": str(task.sizes.default)} | read_fields(args.set)
    if unknown := fields.keys() - {*USUAL, "size", "negative_prompt"}:
        raise BadSetup(f"--set: takes only {', '.join(USUAL)}, size and negative_prompt here; got {min(unknown)}")
    greedy: Row = {"temperature": 0} if "temperature" in task.defaults else {}
    with Pipeline(**args.settings | {"speech_model": "none"}) as pipeline:
        gpu = any(each.options.gpu for each in pipeline.plans) and torch.cuda.is_available()
        try:
            [ours] = pipeline.images(**fields, **greedy)
        except RequestError as error:
            raise BadSetup(f"--against-reference: {error.message}") from None
    if (canvas := task.sizes.frame(Size(*ours.size)).canvas) != ours.size:
        raise BadSetup(f"size: diffusers would not draw {fields['size']}; try {canvas}")
    gc.collect()
    torch.cuda.empty_cache()

    reference = kind.from_pretrained(checkpoint.path(ROOT), dtype=torch.bfloat16 if gpu else torch.float32)
    if gpu:
        reference.enable_model_cpu_offload()
    if prior := getattr(reference, "vision_language_encoder", None):  # diffusers always samples, from all ids
        unknown_ids = range(reference.transformer.config.prior_vq_quantizer_codebook_size, prior.lm_head.out_features)
        prior.generation_config.update(do_sample=True, top_k=1, suppress_tokens=list(unknown_ids))
    del fields["size"]
    fields |= {task.guidance_fields[0]: task.defaults["guidance_scale"], "width": ours.width, "height": ours.height}
    generator = torch.Generator("cpu").manual_seed(fields.pop("seed"))
    theirs = reference(**fields, generator=generator).images[0]

    gaps = np.abs(np.asarray(ours, float) - np.asarray(theirs, float))
    decibels = 10 * math.log10(255**2 / (gaps**2).mean()) if gaps.any() else math.inf
    agree = decibels >= LEAST_DB if gpu else gaps.max() <= 1
    verdict = "agrees with" if agree else "differs from"
    print(f"The picture {verdict} {kind.__name__}'s: at most {gaps.max():g} grey level(s) apart, {decibels:.1f} dB")
    return int(not agree)
