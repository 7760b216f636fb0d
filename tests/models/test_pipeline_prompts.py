"""Long and weighted prompts on Stable Diffusion and SDXL, and previews."""

import copy
import random

import diffusers
import numpy as np
import pytest
import torch

from stages.models.generic.loading.clip_prompts import encode_prompt, parse
from stages.models.generic.loading.prompts import guard_tokenizers
from tests.support.api_client import decode_image, sse_events
from tests.support.pipelines.pipeline_parity import (
    MASK,
    QUICK,
    distance,
    load_stock,
    noise_image,
    pixels,
    post,
    refusal,
    served,
    stock_pixels,
)

pytestmark = pytest.mark.slow
ROOM = 76  # the tiny tokenizers have an end token, and no start token
SETTINGS = {name: value for name, value in QUICK.items() if name != "prompt"}


@pytest.fixture(scope="module")
def sdxl(tmp_path_factory):
    with served("StableDiffusionXLPipeline", tmp_path_factory.mktemp("sdxl")) as api:
        yield api


@pytest.mark.parametrize(
    ("text", "phrases"),
    [
        ("a (red:1.3) cat", [("a ", 1), ("red", 1.3), (" cat", 1)]),
        ("((a) b)", [("a", 1.1 * 1.1), (" b", 1.1)]),
        ("(a (b:2) c: .5 )", [("a ", 0.5), ("b", 2), (" c", 0.5)]),
        (r"miku \(vocaloid\)", [("miku (vocaloid)", 1)]),
        ("smile :) at 16:9 (", [("smile :) at 16:9 (", 1)]),
        ("(time: noon)", [("time: noon", 1.1)]),
    ],
)
def test_the_syntax_is_comfyuis(text, phrases):
    assert parse(text) == phrases


def test_no_word_is_lost_however_the_parentheses_fall():
    rng = random.Random(0)
    for text in ("".join(rng.choices("ab():\\ ", k=rng.randrange(30))) for _ in range(2000)):
        assert [c for words, _ in parse(text) for c in words if c in "ab"] == [c for c in text if c in "ab"]


@torch.no_grad()
def embeddings(stock, chunks):
    """Straight from the encoders, for chunks of phrases with their weights. A token is a character."""

    def encode(text):
        ids = stock.tokenizer(text, padding="max_length", return_tensors="pt").input_ids
        if not hasattr(stock, "text_encoder_2"):
            return stock.text_encoder(ids).last_hidden_state, None
        first, second = (each(ids, output_hidden_states=True) for each in (stock.text_encoder, stock.text_encoder_2))
        return torch.cat([first.hidden_states[-2], second.hidden_states[-2]], -1), second.text_embeds

    rows, pooled = [], []
    for phrases in chunks:
        (values, own), empty = encode("".join(words for words, _ in phrases)), encode("")[0]
        for place, weight in enumerate(weight for words, weight in phrases for _ in words):
            values[0, place] = torch.lerp(empty[0, place], values[0, place], weight)
        rows.append(values)
        pooled.append(own)
    return torch.cat(rows, 1), pooled[0]


def test_a_long_weighted_prompt_is_read_whole_on_sdxl(sdxl):
    long, negative = "a cat on a mat, " * 9 + "sunny", "blur, " * 14
    chunks = [[(long[:ROOM], 1)], [(long[ROOM:], 1)], [("small", 3), (" hat", 1)]]  # a short phrase is not split
    (values, pooled), (minus, minus_pooled) = (
        embeddings(sdxl.stock, each) for each in (chunks, [[(negative[:ROOM], 0.2)], [(negative[ROOM:], 0.2)]])
    )
    given = {"prompt_embeds": values.repeat(1, 2, 1), "negative_prompt_embeds": minus.repeat(1, 3, 1)}
    given |= {"pooled_prompt_embeds": pooled, "negative_pooled_prompt_embeds": minus_pooled}
    ours = pixels(post(sdxl, prompt=f"{long}(small:3) hat", negative_prompt=f"({negative}:0.2)", guidance_scale=20))
    assert distance(ours, stock_pixels(sdxl.stock, **SETTINGS, **given, guidance_scale=20)) <= 1
    unweighted = post(sdxl, prompt=f"{long}(small:1) hat", negative_prompt=f"({negative}:0.2)", guidance_scale=20)
    assert distance(ours, pixels(unweighted)) > 1


def test_a_long_prompt_with_no_negative_one_on_sdxl_and_stable_diffusion(sdxl, tmp_path):
    text = "x" * ROOM + "yz"
    with served("StableDiffusionPipeline", tmp_path) as sd:
        for api in (sd, sdxl):
            values, pooled = embeddings(api.stock, [[(text[:ROOM], 1)], [("yz", 1), ("w", 1.1)]])
            given = (
                {"negative_prompt_embeds": embeddings(api.stock, [[], []])[0]}
                if api is sd
                else {"pooled_prompt_embeds": pooled}
            )
            expected = stock_pixels(api.stock, **SETTINGS, prompt_embeds=values, **given)
            assert distance(pixels(post(api, prompt=text + "(w)")), expected) <= 1


def test_the_refiners_only_encoder_reads_weights(sdxl):
    refiner = diffusers.StableDiffusionXLImg2ImgPipeline(
        **sdxl.stock.components | {"text_encoder": None, "tokenizer": None}
    )
    guard_tokenizers({"tokenizer_2": (own := copy.deepcopy(refiner.tokenizer_2))})
    refiner.tokenizer_2 = own
    with torch.no_grad():
        ours = encode_prompt(refiner, "a (cat:2)")[0]
    torch.testing.assert_close(ours, embeddings(sdxl.stock, [[("a ", 1), ("cat", 2)]])[0][..., 16:])


def test_a_lora_tag_and_an_absurd_weight_are_refused(sdxl):
    assert refusal(post(sdxl, prompt="a <lora:oil:0.8> cat")).startswith("prompt: has the tag '<lora:oil:0.8>'")
    assert refusal(post(sdxl, negative_prompt="(a:1000)")).startswith("negative_prompt: has a weight of 1000")


def streamed(api, **fields):
    events = sse_events(post(api, stream=True, partial_images=1, num_inference_steps=4, **fields).text)
    return [np.asarray(decode_image(each["b64_json"]), int) for each in events], events


def test_a_preview_is_the_decoded_estimate_and_changes_nothing(sdxl, monkeypatch):
    (preview, final), events = streamed(sdxl)
    assert [each["type"].rpartition(".")[2] for each in events] == ["partial_image", "completed"]
    stock, results = load_stock(sdxl.folder), []
    step = stock.scheduler.step
    monkeypatch.setattr(
        stock.scheduler, "step", lambda *args, **kwargs: (results.append(step(*args, **kwargs)), results[-1])[1]
    )
    assert distance(final, stock_pixels(stock, **QUICK | {"num_inference_steps": 4})) == 0
    with torch.no_grad():
        [expected] = stock.image_processor.postprocess(
            stock.vae.decode(results[1][1] / stock.vae.config.scaling_factor).sample
        )
    assert distance(preview, np.asarray(expected, int)) == 0


def test_a_flow_models_preview_is_what_one_step_to_the_end_would_give(tmp_path):
    with served("FluxPipeline", tmp_path) as api:
        (preview, _), _ = streamed(api)
        (inpainted, _), _ = streamed(api, image=noise_image(32, 32), mask_image=MASK, strength=1)
    shortened = {"num_inference_steps": 2, "sigmas": [1, 0.75]}
    assert distance(preview, stock_pixels(api.stock, **QUICK | shortened)) <= 1
    stock = diffusers.AutoPipelineForInpainting.from_pipe(api.stock)
    stock.scheduler = stock.scheduler.from_config(stock.scheduler.config)
    expected = stock_pixels(stock, **QUICK | shortened, image=noise_image(32, 32), mask_image=MASK, strength=1)
    assert distance(inpainted, expected) <= 1


def test_a_scheduler_with_no_estimate_gives_no_previews_and_says_so(sdxl):
    images, events = streamed(sdxl, scheduler="PNDMScheduler")
    assert (len(images), events[-1]["ignored_fields"]) == (1, ["partial_images"])
    assert len(streamed(sdxl, scheduler="DPMSolverMultistepScheduler")[0]) == 2
