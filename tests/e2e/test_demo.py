"""The server as it starts with no arguments. `python -m training.judge` scores it on more prompts."""

import itertools
import random

import httpx
import pytest
import torch
from PIL import Image

from stages.models.glm_image import DEMO
from tests.support.api_client import CHAT, GENERATIONS, decode_image, images_of
from tests.support.servers.ray_serve import serving
from training import judge
from training.pictures import arrange, encode, render
from training.scenes import Group, Scene

ABOVE = Scene((Group("circle", "red"), Group("square", "blue")), "above")


@pytest.fixture(scope="module")
def demo():
    with serving() as server, httpx.Client(base_url=server.url, timeout=300) as client:
        assert "demo model, not GLM-Image" in server.log.read_text()
        yield client


def test_it_speaks_too(demo):
    reply = demo.post("/v1/audio/speech", json={"input": "Hello there.", "word_timestamps": True})
    assert (reply.content[:4], reply.headers["x-word-timestamps"].count("start_ms")) == (b"RIFF", 2)
    assert [(row["model"], row["name"]) for row in demo.get("/v1/stages").json()["data"]][2:] == [
        ("stagegraph-demo", "vae"),
        *(("piper", name) for name in ("talker", "code2wav", "aligner")),
    ]


def test_it_is_small():
    assert sum(file.stat().st_size for file in DEMO.rglob("*")) < 10 * 2**20


def test_the_judge_accepts_the_scene_and_no_other():
    codes = torch.tensor(encode(arrange(ABOVE, random.Random(0)), (8, 8)))
    picture = Image.fromarray(((render(codes[None])[0] + 1) * 127.5).byte().permute(1, 2, 0).numpy())
    assert judge.shows(picture, ABOVE)
    for other in (
        Scene(ABOVE.groups, "below"),
        Scene(ABOVE.groups, "above", "black"),
        Scene(ABOVE.groups[:1]),
        Scene((Group("circle", "blue"), Group("square", "red"))),
        Scene((Group("diamond", "red"), Group("square", "blue"))),
    ):
        assert not judge.shows(picture, other)


@pytest.mark.parametrize(("size", "count"), [("auto", 4), ("512x512", 1)])
def test_it_follows_prompts_that_it_never_saw(demo, size, count):
    right = 0
    for seed, (scene, prompt) in enumerate(itertools.islice(judge.unseen(), count)):
        right += judge.shows(
            images_of(demo.post(GENERATIONS, json={"prompt": prompt, "size": size, "seed": seed}))[0], scene
        )
    assert right == count


def test_vllm_omnis_example_call_works_unchanged(demo):
    extra = {"height": 1024, "width": 1920, "num_inference_steps": 20, "true_cfg_scale": 1.5, "seed": 42}
    body = {"messages": [{"role": "user", "content": "A red circle above a blue square"}], "extra_body": extra}
    reply = demo.post(CHAT, json=body).json()
    picture = decode_image(reply["choices"][0]["message"]["content"][0]["image_url"]["url"])
    assert (picture.size, reply["rendered_size"]) == ((1920, 1024), "480x256")
    assert judge.shows(picture, ABOVE)
