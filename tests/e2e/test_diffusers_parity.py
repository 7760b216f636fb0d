"""The HTTP reply against diffusers, and against itself in other company."""

import random
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.api_client import (
    CHAT,
    EDITS,
    GENERATIONS,
    QUICK,
    data_url,
    decode_image,
    edit,
    encode_image,
    generate_image,
    images_of,
    pixel_distance,
)
from tests.support.models.tiny_glm import photo

PROMPTS = ["a quiet harbour", 'a sign that reads "OPEN"', "a poster with “Grand sale” above '五折'"]


@pytest.mark.parametrize("guidance", [2.5, 1.0])
@pytest.mark.parametrize("prompt", PROMPTS, ids=["no quotation", "one", "two"])
@pytest.mark.parametrize(("width", "height"), [(96, 96), (160, 64), (64, 128)])
def test_same_picture_as_diffusers(client, reference, width, height, prompt, guidance):
    ours = generate_image(
        client, prompt=prompt, size=f"{width}x{height}", num_inference_steps=5, guidance_scale=guidance, temperature=0
    )
    assert pixel_distance(ours, reference.generate(prompt, width, height, seed=1, steps=5, guidance=guidance)) <= 1


def test_defaults_options_and_all_quotation_marks(client, reference):
    prompt = '「甲」 "bb" “cc” \'dddd\' and ""'
    body = {
        "prompt": prompt,
        "size": "64x96",
        "seed": -5,
        "top_k": 1,
        "extra_params": {"crops_coords_top_left": [3, 40]},
    }
    theirs = reference.generate(prompt, 64, 96, seed=-5, steps=50, guidance=1.5, crops_coords_top_left=(3, 40))
    assert pixel_distance(images_of(client.post(GENERATIONS, json=body))[0], theirs) <= 1


def test_a_size_off_the_grid_is_the_centre_of_the_next_one(client, reference):
    theirs = reference.generate("a cat", 96, 64, seed=1, steps=2, guidance=1.5).crop((10, 7, 85, 57))
    assert pixel_distance(generate_image(client, size="75x50", temperature=0), theirs) <= 1


@pytest.mark.parametrize("guidance", [2.5, 1.0])
@pytest.mark.parametrize("sizes", [[(96, 64)], [(64, 128), (96, 96), (160, 64)]], ids=["one source", "three"])
def test_edit_matches_diffusers_modules(client, reference, sizes, guidance):
    sources, prompt = [photo(*size, seed) for seed, size in enumerate(sizes)], 'add "SALE" to it'
    reply = edit(
        client, *map(encode_image, sources), prompt=prompt, size="128x96", guidance_scale=guidance, temperature=0
    )
    theirs = reference.edit(prompt, sources, 128, 96, seed=1, steps=2, guidance=guidance)
    assert pixel_distance(images_of(reply)[0], theirs) <= 1


def test_batching_changes_nothing(client):
    rng = random.Random(0)
    requests = [
        {
            "prompt": rng.choice(PROMPTS) + " x" * rng.randrange(20),
            "size": f"{32 * rng.randint(1, 6)}x{32 * rng.randint(1, 6)}",
            "num_inference_steps": rng.randint(1, 6),
            "temperature": rng.choice([0, 0.9, 1.3]),
            "top_k": rng.choice([0, 5]),
            "seed": seed,
        }
        for seed in range(16)
    ]
    with ThreadPoolExecutor(16) as pool:
        together = list(pool.map(lambda fields: generate_image(client, **fields), requests))
    for fields, picture in zip(requests, together, strict=True):
        assert pixel_distance(picture, generate_image(client, **fields)) <= 1


def test_routes_agree(client):
    def chat(content):
        body = {"messages": [{"role": "user", "content": content}], "extra_body": {**QUICK, "prompt": None}}
        return decode_image(
            client.post(CHAT, json=body).json()["choices"][0]["message"]["content"][0]["image_url"]["url"]
        )

    assert pixel_distance(chat("a cat"), generate_image(client)) == 0
    source = photo(96, 64)
    uploaded = images_of(edit(client, encode_image(source)))[0]
    parts = [{"type": "image_url", "image_url": {"url": data_url(source)}}, {"type": "text", "text": "a cat"}]
    assert pixel_distance(chat(parts), uploaded) == 0
    for reply in (
        client.post(EDITS, json=QUICK | {"images": [{"image_url": data_url(source)}]}),
        client.post(EDITS, data=QUICK | {"url": data_url(source)}),
    ):
        assert pixel_distance(images_of(reply)[0], uploaded) == 0


def test_each_of_n_has_its_own_seed_and_prior(client):
    reply = client.post(GENERATIONS, json=QUICK | {"n": 3, "seed": 7})
    three = images_of(reply)
    assert [item["seed"] for item in reply.json()["data"]] == [7, 8, 9]
    assert min(pixel_distance(three[i - 1], three[i]) for i in range(3)) > 20
    for index, picture in enumerate(three):
        assert pixel_distance(picture, generate_image(client, seed=7 + index)) <= 1
        assert (
            pixel_distance(picture, generate_image(client, seed=7 + index, temperature=0)) > 5
        )  # same noise, another prior


def test_zero_is_a_value(client):
    assert pixel_distance(generate_image(client, seed=0), generate_image(client, seed=0)) == 0
    assert pixel_distance(generate_image(client, guidance_scale=0), generate_image(client, guidance_scale=1)) == 0
    assert pixel_distance(generate_image(client, guidance_scale=0), generate_image(client)) > 5


def test_the_reply_names_the_seed_that_it_chose(client):
    first, second = (client.post(GENERATIONS, json=QUICK | {"seed": None}) for _ in range(2))
    assert first.json()["seed"] != second.json()["seed"]
    assert pixel_distance(images_of(first)[0], generate_image(client, seed=first.json()["seed"])) == 0
