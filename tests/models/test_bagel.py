"""BAGEL against what its authors' code computes."""

import json
import shutil

import numpy as np
import pytest
from PIL import Image

from stages.errors import BadSetup
from stages.families import open_model
from stages.models.bagel.options import VaeTransform, VitTransform
from stages.mot.block_runner import BlockRunner
from stages.sizes import Size
from tests.support.api_client import CHAT, EDITS, GENERATIONS, data_url, encode_image, images_of
from tests.support.models.mot_stages import BAGEL, MotStages, case, max_difference, velocities
from tests.support.servers.in_process import serve_in_process
from tests.support.speech_client import refused_param


@pytest.fixture(scope="module")
def bagel():
    return MotStages(BAGEL)


@pytest.fixture(scope="module")
def http():
    with serve_in_process(model=str(BAGEL)) as client:
        yield client


@pytest.mark.parametrize("name", ["t2i", "edit", "edit_global"])
def test_pictures_are_the_authors(bagel, name):
    golden = case("bagel", name)
    with velocities() as seen:
        pixels = bagel.generate_case(golden)
    assert max_difference(seen[0], golden.first_velocity) < 1e-4
    assert max_difference(bagel.latents, golden.final_latents) < 1e-4
    assert max_difference(pixels, golden.output_image) <= 1


@pytest.mark.parametrize("name", ["think", "think_edit"])
def test_a_plan_and_its_picture_are_the_authors(bagel, name):
    golden = case("bagel", name)
    assert max_difference(bagel.generate_case(golden), golden.output_image) <= 1
    assert max_difference(bagel.latents, golden.final_latents) < 1e-4
    assert bagel.thought == golden.thought


@pytest.mark.parametrize("name", ["understand", "understand_released_sizes"])
def test_answers_are_the_authors(bagel, name):
    golden = case("bagel", name)
    assert bagel.ask(golden.input_image, golden.prompt, **golden.settings) == (
        golden.output_ids[1:],
        golden.output_text,
    )


def test_the_seed_alone_gives_the_authors_results_over_http(http):
    for name in ("t2i", "think"):
        golden = case("bagel", name)
        size = str(Size(*golden.settings["image_shapes"][::-1]))
        body = {"prompt": golden.prompt, "size": size, "seed": golden.seed, "extra_params": golden.settings}
        reply = http.post(GENERATIONS, json=body)
        assert max_difference(np.asarray(images_of(reply)[0]), golden.output_image) <= 1
        assert reply.json().get("cot_output") == getattr(golden, "thought", None)

    golden = case("bagel", "edit")  # whose guidance is an edit's default
    limits = {name: golden.settings[name] for name in ("vae_transform", "vit_transform")}
    form = {"prompt": golden.prompt, "size": "96x64", "seed": golden.seed, "num_inference_steps": 6}
    source = encode_image(Image.fromarray(golden.input_image))
    reply = http.post(EDITS, data=form | {"extra_params": json.dumps(limits)}, files={"image": source})
    assert max_difference(np.asarray(images_of(reply)[0]), golden.output_image) <= 1

    golden = case("bagel", "understand_released_sizes")
    content = [{"text": golden.prompt}, {"image_url": {"url": data_url(Image.fromarray(golden.input_image))}}]
    reply = http.post(CHAT, json={"messages": [{"role": "user", "content": content}], "max_tokens": 15}).json()
    assert reply["choices"][0]["message"]["content"] == golden.output_text
    assert reply["usage"]["prompt_tokens"] == 1711


def test_only_branches_that_count_are_run(bagel, monkeypatch):
    lanes, real = [], BlockRunner.denoise
    monkeypatch.setattr(
        BlockRunner, "denoise", lambda self, states, *rest: real(self, lanes.append(len(states)) or states, *rest)
    )

    def run(**options):
        lanes.clear()
        bagel.generate(size=(32, 32), steps=8, **options)
        return lanes.copy(), bagel.latents

    (three, scaled), (_, joined) = run(cfg_text_scale=4, cfg_img_scale=1.5), run(cfg_text_scale=5.5, cfg_img_scale=1)
    assert three == [2] * 6 + [1]  # with no picture to leave out, the third branch is the first
    assert max_difference(scaled, joined) < 1e-4
    assert run(think=True, max_think_token_n=3)[0] == [3] * 6 + [1]
    assert run(cfg_text_scale=1)[0] == [1] * 7


@pytest.mark.parametrize(
    ("source", "for_vae", "for_vit"),
    [
        ((4167, 450), (1024, 112), (980, 112)),
        ((317, 291), (560, 512), (322, 294)),
        ((40, 242), (176, 1024), (168, 980)),
    ],
)
def test_sources_are_fitted_as_the_authors_fit_them(source, for_vae, for_vit):
    assert (VaeTransform().fit(Size(*source)), VitTransform().fit(Size(*source))) == (for_vae, for_vit)


@pytest.mark.parametrize(
    ("fields", "name", "limit"),
    [
        ({"size": "1040x512"}, "size", "1024"),
        ({"num_inference_steps": 1}, "num_inference_steps", "at least 2"),
        ({"prompt": "é" * 9000}, "prompt", "16384 bytes"),
        ({"extra_params": {"cfg_interval": [0.9, 0.1]}}, "extra_params.cfg_interval", "low <= high"),
        ({"extra_params": {"cfg_renorm_type": "local"}}, "extra_params.cfg_renorm_type", "text_channel"),
        ({"extra_params": {"cfg_img_scale": 99}}, "extra_params.cfg_img_scale", "20"),
        (
            {"extra_params": {"vit_transform": {"max_image_size": 994}}},
            "extra_params.vit_transform.max_image_size",
            "980",
        ),
    ],
)
def test_a_refusal_names_the_field_and_the_limit(http, fields, name, limit):
    reply = http.post(GENERATIONS, json={"prompt": "a cat", "size": "32x32", **fields})
    assert refused_param(reply) == name
    assert limit in reply.text


def test_a_damaged_folder_is_refused_before_it_is_loaded(tmp_path):
    folder = shutil.copytree(BAGEL, tmp_path / "bagel")
    (folder / "ae.safetensors").write_bytes((BAGEL / "ae.safetensors").read_bytes()[:9000])
    with pytest.raises(BadSetup, match=r"cannot read .*ae\.safetensors"):
        open_model(str(folder))
    (folder / "ema.safetensors").unlink()
    with pytest.raises(BadSetup, match=r"has no ema\.safetensors"):
        open_model(str(folder))
