"""Qwen-Image on the image routes against diffusers, and with each of the shared speed-ups."""

import dataclasses
import io
import random

import numpy as np
import pytest
import torch
from PIL import Image

from stagegraph.client import Client
from stages.families import open_model
from stages.requests.rollouts import Sde
from stages.sizes import Size
from tests.support.api_client import (
    CHAT,
    GENERATIONS,
    QUICK,
    data_url,
    decode_image,
    edit,
    encode_image,
    generate_image,
    images_of,
    pixel_distance,
    sse_events,
)
from tests.support.models.glm_stages import cache_options, run_together
from tests.support.models.qwen_reference import picture, run
from tests.support.models.qwen_stages import denoiser, message
from tests.support.models.tiny_glm import photo
from tests.support.servers.in_process import serve_in_process
from tests.support.speech_client import refused_param
from training.tiny_qwen import build_pipeline


@pytest.fixture(scope="module")
def api(qwen):
    with serve_in_process(model=str(qwen.folder)) as client:
        yield client


@pytest.mark.parametrize(
    ("size", "fields"),
    [
        ((64, 64), {}),
        ((112, 48), {"negative_prompt": "blurry, dull"}),
        ((48, 80), {"negative_prompt": "", "true_cfg_scale": 2.5}),
        ((16, 32), {"negative_prompt": "ugly", "true_cfg_scale": 0, "max_sequence_length": 4}),
    ],
)
def test_pictures_match_diffusers(api, qwen, size, fields):
    ours = generate_image(
        api, prompt="a {red} cat 猫", size="{}x{}".format(*size), num_inference_steps=4, seed=0, **fields
    )
    assert pixel_distance(ours, run(qwen, "a {red} cat 猫", size=size, steps=4, seed=0, **fields)) <= 1
    assert 20 < np.asarray(ours).std() < 100  # neither flat nor saturated, which would hide errors


def test_no_negative_prompt_is_one_pass(api):
    def passes(**fields):
        return len(api.post(GENERATIONS, json=QUICK | fields).json()["metrics"]["skipped_by_branch"])

    assert [passes(), passes(negative_prompt=None, true_cfg_scale=1), passes(negative_prompt="")] == [1, 1, 2]
    form = api.post(GENERATIONS, data=QUICK | {"negative_prompt": ""})
    assert len(form.json()["metrics"]["skipped_by_branch"]) == 2


@pytest.mark.parametrize(
    "fields",
    [
        {"true_cfg_scale": 9},
        {"guidance_scale": 9},
        {"extra_params": {"cfg_scale": 9}},
        {"true_cfg_scale": 9, "guidance_scale": 1},
    ],
    ids=str,
)
def test_a_stated_scale_turns_guidance_on(api, qwen, fields):
    exact = run(qwen, "a cat", steps=2, negative_prompt=" ", true_cfg_scale=9)
    assert pixel_distance(generate_image(api, **fields), exact) <= 1 < pixel_distance(generate_image(api), exact)


def test_rollouts_have_guidance_only_with_a_negative_prompt(api, qwen):
    with Client(str(api.base_url)) as trainer:
        plain = trainer.rollouts(**QUICK, true_cfg_scale=9)
        guided = trainer.rollouts(**QUICK, negative_prompt="dull", guidance_scale=9)
    assert pixel_distance(picture(plain.image[0]), run(qwen, "a cat", steps=2)) <= 1
    assert pixel_distance(picture(guided.image[0]), run(qwen, "a cat", steps=2, negative_prompt="dull")) <= 1
    assert [each.metadata["ignored_fields"] for each in (plain, guided)] == ['["true_cfg_scale"]', '["guidance_scale"]']


def test_steps_is_understood(api, qwen):
    assert pixel_distance(generate_image(api, num_inference_steps=None, steps=3), run(qwen, "a cat", steps=3)) <= 1
    assert refused_param(api.post(GENERATIONS, json={"prompt": "a cat", "steps": 0})) == "steps"


@pytest.mark.parametrize(
    ("name", "fields"),
    [
        ("steps", {"steps": 3}),
        ("temperature", {"temperature": 0.5}),
        ("size", {"width": 32, "height": 32}),
        ("mm_token_type_ids", {"mm_token_type_ids": False}),
        ("negative_prompt", {"negative_prompt": "dull", "true_cfg_scale": 1}),
    ],
)
def test_a_field_with_no_effect_is_named_in_the_reply(api, name, fields):
    reply = api.post(GENERATIONS, json=QUICK | fields)
    assert (reply.headers["x-ignored-fields"], reply.json()["ignored_fields"]) == (name, [name])


def test_a_long_prompt_is_read_whole_or_refused(api, qwen):
    prompts = ["z" * 600 + ending for ending in (" a red cat", " a blue dog")]
    cat, dog = (generate_image(api, prompt=prompt) for prompt in prompts)
    assert pixel_distance(cat, run(qwen, prompts[0], steps=2, max_sequence_length=1024)) <= 1
    assert pixel_distance(cat, dog) > 0
    longest = api.post(GENERATIONS, json=QUICK | {"prompt": "z" * 1019}).json()
    assert (longest["usage"]["input_tokens"], longest.get("notice")) == (1024, None)
    for field in ("prompt", "negative_prompt"):
        assert refused_param(api.post(GENERATIONS, json=QUICK | {field: "z" * 1020})) == field


def test_a_prompt_is_cut_on_request_and_in_rollouts(api, qwen):
    fields, exact = QUICK | {"prompt": "z" * 1100}, run(qwen, "z" * 1100, steps=2)
    reply = api.post(GENERATIONS, json=fields | {"max_sequence_length": 512, "response_format": "file"})
    assert pixel_distance(Image.open(io.BytesIO(reply.content)), exact) <= 1
    assert "1105 tokens was cut to 512" in reply.headers["x-notice"]
    with Client(str(api.base_url)) as trainer:
        rollouts = trainer.rollouts(**fields)
    assert (rollouts.prompt_embeds.shape[1], pixel_distance(picture(rollouts.image[0]), exact) <= 1) == (512, True)


def test_chat_previews_and_odd_sizes(api, qwen):
    body = {"size": "50x37", "num_inference_steps": 3, "seed": 5, "negative_prompt": "x", "num_outputs_per_prompt": 2}
    reply = api.post(CHAT, json={"messages": [{"role": "user", "content": "a cat"}], "extra_body": body}).json()
    exact = run(qwen, "a cat", size=(64, 48), seed=6, negative_prompt="x").crop((7, 5, 57, 42))
    assert pixel_distance(decode_image(reply["choices"][0]["message"]["content"][1]["image_url"]["url"]), exact) <= 1
    found = sse_events(api.post(GENERATIONS, json=QUICK | {"stream": True, "partial_images": 1}).text)
    assert [decode_image(event["b64_json"]).size for event in found] == [(64, 64)] * 2


def test_one_step_works_and_a_cut_prompt_is_owned_up_to(api):
    fields = {"prompt": "z" * 600, "num_inference_steps": 1, "max_sequence_length": 512}
    reply = api.post(GENERATIONS, json=QUICK | fields).json()
    assert (reply["usage"]["input_tokens"], "605 tokens was cut to 512" in reply["notice"]) == (512, True)
    assert refused_param(edit(api, encode_image(photo(64, 64)))) == "image"
    assert refused_param(api.post(GENERATIONS, json=QUICK | {"max_sequence_length": 1025})) == "max_sequence_length"


@pytest.mark.slow
def test_an_edit_matches_diffusers(tmp_path):
    pipeline, source = build_pipeline("QwenImageEditPipeline", num_layers=1), photo(150, 97)
    pipeline.save_pretrained(tmp_path)
    with serve_in_process(model=str(tmp_path)) as api:
        [ours] = images_of(edit(api, encode_image(source), negative_prompt="grey", mm_token_type_ids=False))
        assert pixel_distance(ours, run(pipeline, "a cat", image=source, steps=2, negative_prompt="grey")) <= 1
        assert refused_param(api.post(GENERATIONS, json=QUICK)) == "image"
        assert refused_param(edit(api, encode_image(source), encode_image(source))) == "image"


def test_edit_plus_matches_diffusers(tmp_path, monkeypatch):
    """At a smaller area for the sources on both sides; the test above has the true one."""
    for name in (
        "diffusers.pipelines.qwenimage.pipeline_qwenimage_edit_plus.VAE_IMAGE_SIZE",
        "stages.models.qwen_image.flow.SOURCE_AREA",
    ):
        monkeypatch.setattr(name, 128 * 128)
    pipeline, sources = build_pipeline("QwenImageEditPlusPipeline", zero_cond_t=True), [photo(90, 200), photo(333, 250)]
    pipeline.save_pretrained(tmp_path)
    sizes = open_model(str(tmp_path)).tasks["images"].sizes
    assert sizes.for_edit([Size(*each.size) for each in sources]) == (
        1184,
        896,
    )
    exact = run(pipeline, "a cat", image=sources, steps=2, negative_prompt="grey")
    with serve_in_process(model=str(tmp_path)) as api, Client(str(api.base_url)) as trainer:
        asked = {"negative_prompt": "grey", "mm_token_type_ids": False}  # diffusers' positions on transformers 5
        assert pixel_distance(images_of(edit(api, *map(encode_image, sources), **asked))[0], exact) <= 1
        fields = QUICK | {"image": list(map(data_url, sources)), **asked}
        rollouts = trainer.rollouts(**fields)
        assert pixel_distance(picture(rollouts.image[0]), exact) <= 1
        assert rollouts.condition_image_latents.shape == (1, 6 * 12 + 10 * 6, 64)
        marks = "".join(f"Picture {i}: <|vision_start|><|image_pad|><|vision_end|>" for i in (1, 2))
        ids = pipeline.tokenizer(pipeline.prompt_template_encode.format(marks + "a cat")).input_ids
        assert trainer.rollouts(**fields | {"prompt": None}, prompt_token_ids=ids).image.equal(rollouts.image)

        # With the types that its processor gives, which diffusers does not pass on. transformers 4, with which the
        # model was released, made the same 2-D positions from the ids alone.
        def add_types(_, args, kwargs):
            return args, kwargs | {
                "mm_token_type_ids": (kwargs["input_ids"] == pipeline.processor.image_token_id).int()
            }

        pipeline.text_encoder.register_forward_pre_hook(add_types, with_kwargs=True)
        in_a_grid = run(pipeline, "a cat", image=sources, steps=2, negative_prompt="grey")
        ours = picture(trainer.rollouts(**fields | {"mm_token_type_ids": None}).image[0])
        assert pixel_distance(ours, in_a_grid) <= 1 < pixel_distance(exact, in_a_grid)
        for form in ({}, {"mm_token_type_ids": "true"}):
            assert (
                pixel_distance(
                    images_of(edit(api, *map(encode_image, sources), negative_prompt="grey", **form))[0], ours
                )
                == 0
            )


@pytest.mark.parametrize(("options", "error"), [({}, 0), ({"deterministic": False}, 1e-4)], ids=str)
def test_rows_of_a_batch_equal_their_solo_runs(qwen, options, error):
    stage, rng = denoiser(qwen.folder, **options), random.Random(0)
    messages = [
        message(
            seed,
            16 * rng.randint(1, 6),
            16 * rng.randint(1, 6),
            steps=rng.randint(3, 7),
            lengths=[rng.randint(1, 60) for _ in range(rng.randint(1, 2))],
            sde=Sde("sde", 0.8, 2, (0, 3), True) if seed % 2 else None,
        )
        for seed in range(8)
    ]
    messages += [message(seed) for seed in range(3)]  # alike, so that they share attention's call
    for job, each in zip(run_together(stage, messages, rng), messages, strict=True):
        for ours, solo in zip(job.outputs, stage.run_alone(each), strict=True):
            torch.testing.assert_close(vars(ours), vars(solo), atol=error, rtol=0)


def test_only_small_jobs_on_the_same_weights_share_a_step(qwen):
    stage, small = denoiser(qwen.folder), message(0, 512, 512)
    other = dataclasses.replace(small.request, weights=dataclasses.replace(small.request.weights, loras=(("a", 1.0),)))
    jobs = [stage.open(each) for each in (small, message(0, 1024, 1024), dataclasses.replace(small, request=other))]
    assert [stage.joins(jobs[:1], job) for job in jobs] == [True, False, False]


@pytest.mark.parametrize(
    ("options", "least", "most"),
    [
        ({"enable_layerwise_offload": True}, 0, 0),
        ({"enable_cpu_offload": True}, 0, 0),
        ({"quantization": "int8"}, 1e-4, 0.02),
        ({"quantization": "fp8"}, 1e-4, 0.08),
        ({"attention_quantization": "fp8"}, 1e-5, 0.02),
        (cache_options(scm_steps_mask_policy="fast", scm_steps_policy="static"), 1e-4, 0.2),
    ],
    ids=lambda each: str(each)[:36],
)
def test_speed_ups_stay_near_the_exact_latents(qwen, options, least, most):
    stage, asked = denoiser(qwen.folder, **options), message(0, steps=20)
    assert stage.wake()
    [job], exact = run_together(stage, [asked], random.Random(0)), denoiser(qwen.folder).run_alone(asked)[0].values
    stage.rest()
    assert least <= np.linalg.norm(job.outputs[0].values - exact) / np.linalg.norm(exact) <= most
    assert [bool(steps) for steps in job.skipped] == ["cache_config" in options] * 2


def test_tiles_match_diffusers(qwen):
    with serve_in_process(model=str(qwen.folder), vae_use_tiling=True) as api:
        ours = generate_image(api, size="640x32")
    qwen.vae.enable_tiling(512, 512, 384, 384)
    exact = run(qwen, "a cat", size=(640, 32), steps=2)
    qwen.vae.disable_tiling()
    assert pixel_distance(ours, exact) <= 1 < pixel_distance(ours, run(qwen, "a cat", size=(640, 32), steps=2))
