"""The decoder's stage under load, and with its speed-ups."""

import asyncio
import gc
import itertools
import random
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image

from stages.messages import Latents, Progress, Sampling
from stages.models.lance.flow import DecodeVideo
from stages.mot import block_runner
from stages.mot.denoising import Denoising
from stages.mot.messages import Denoise, GenerateText, Visual
from stages.mot.options import Guidance
from stages.sizes import Frame, Size
from tests.support.api_client import CHAT, GENERATIONS, data_url, images_of, wait_until
from tests.support.models.glm_stages import cache_options, run_together
from tests.support.models.mot_stages import BAGEL, LANCE, MotStages, case, max_difference
from tests.support.servers.in_process import serve_in_process
from tests.support.videos import VIDEOS, encode_video, video_url

pytestmark = pytest.mark.slow

SMALL = {"resolution": "video_192p"}


@pytest.fixture(scope="module")
def http():
    with serve_in_process(model=str(LANCE)) as client:
        yield client


def drawing(seed=0, grid=(1, 2, 3), steps=4, interval=(0.4, 1.0), **more):
    guidance = Guidance(cfg_text_scale=4, timestep_shift=3, cfg_interval=interval)
    return Denoise(("one two",), "word " * (1 + seed % 3), "three four", grid, steps, guidance, seed, **more)


def writing(seed=0, tokens=6):
    seen = Visual(np.random.default_rng(seed).integers(0, 256, (1, 56, 28, 3), np.uint8))
    return GenerateText(("one two", seen, "three four"), seed, Sampling(1.0), tokens)


def result(outputs):
    return outputs[-1].values.tolist() if isinstance(outputs[-1], Latents) else [delta.tokens for delta in outputs]


def about_a_video(http, **fields):
    """So it goes to the stage that also makes videos."""
    clip = {"video_url": {"url": video_url(encode_video(case("lance", "x2t_video").input_video))}}
    body = {"messages": [{"role": "user", "content": [clip, {"text": "What?"}]}], "extra_params": SMALL, **fields}
    return http.post(CHAT, json=body).json()["choices"][0]["message"]["content"]


def test_the_seed_alone_gives_lances_picture_over_http(http):
    golden = case("lance", "t2i")
    body = {"prompt": golden.prompt, "size": "80x48", "seed": golden.seed, "extra_params": golden.settings}
    assert max_difference(np.asarray(images_of(http.post(GENERATIONS, json=body))[0]), golden.output_frames) <= 1


@pytest.mark.parametrize("model", [BAGEL, LANCE], ids=["bagel", "lance"])
def test_ignore_eos_writes_on_past_end_tokens_and_does_not_show_them(model):
    with serve_in_process(model=str(model)) as client:
        client.links["mot"].stage.ends = range(10**6)
        body = {"messages": [{"role": "user", "content": "What?"}], "max_tokens": 5}
        replies = [client.post(CHAT, json=body | {"ignore_eos": ignore}).json() for ignore in (False, True)]
    assert [reply["usage"]["completion_tokens"] for reply in replies] == [1, 5]
    assert replies[1]["choices"][0]["message"]["content"] == ""


def test_an_answer_a_picture_and_a_video_together_equal_their_solo_runs(http):
    still = {"image_url": {"url": data_url(Image.fromarray(case("lance", "x2t_image").input_image))}}
    chat = {"messages": [{"role": "user", "content": [still]}], "max_tokens": 20, "extra_params": SMALL}
    make = {"prompt": "a boat", "size": "64x32", "num_inference_steps": 10, "seed": 3}
    asks = [
        lambda: about_a_video(http, max_tokens=20, temperature=1, seed=2),
        lambda: http.post(CHAT, json=chat).json()["choices"],
        lambda: http.post(GENERATIONS, json=make).json()["data"],
        *(
            lambda count=count: http.post(f"{VIDEOS}/sync", json=make | {"num_frames": count}).content
            for count in (9, 13)
        ),
    ]
    alone = [ask() for ask in asks]
    with ThreadPoolExecutor(len(asks)) as pool:
        assert list(pool.map(lambda ask: ask(), asks)) == alone
    assert all(b"ftyp" in video[:8] for video in alone[3:])


def test_any_order_of_pieces_gives_the_solo_results():
    lance = MotStages(LANCE / "Lance_3B_Video", **cache_options(max_warmup_steps=1, residual_diff_threshold=2))
    stage = lance.stages["mot_video"]
    messages = [drawing(1), writing(2), drawing(3, (3, 2, 2), 6), writing(4, 9), drawing(5, lossless=True)]
    alone = [result(stage.run_alone(message)) for message in messages]
    assert [result(job.outputs) for job in run_together(stage, messages, random.Random(0))] == alone


def test_a_long_video_does_not_hold_up_a_short_answer(http):
    job = http.post(VIDEOS, json={"prompt": "a boat", "size": "256x256", "num_frames": 33, "num_inference_steps": 200})
    path = f"{VIDEOS}/{job.json()['id']}"
    wait_until(lambda: http.links["mot_video"].load()[0])
    assert about_a_video(http, max_tokens=8)
    assert http.get(path).json()["progress"] < 10
    assert http.delete(path).status_code == 200
    wait_until(lambda: http.links["mot_video"].load() == (0, 0))


def test_a_pass_pauses_between_blocks_and_takes_turns_with_a_long_answer(http, monkeypatch):
    stage = http.links["mot"].stage
    picture, answer = jobs = [stage.open(drawing()), stage.open(writing(1, 500))]
    for job in jobs:
        stage.start(job)
    turns, real = [], block_runner.BlockRunner._project
    monkeypatch.setattr(block_runner.BlockRunner, "_project", lambda *args: (turns.append(args[1]), real(*args))[1])
    monkeypatch.setattr("stages.mot.stage.time", SimpleNamespace(monotonic=itertools.count().__next__))
    while picture.done < picture.total:
        turns.clear()
        stage.step(jobs)
        assert len(set(turns)) < 3  # the last block of one pass, and the first of the next
    for job in jobs:
        stage.release(job)
    assert 0 < answer.done < 3 * picture.total  # about a token for each block


def test_a_failure_ends_only_its_own_request(http, monkeypatch):
    stage = http.links["mot"].stage
    alone = result(stage.run_alone(writing(1, 30)))
    monkeypatch.setattr(Denoising, "velocity", lambda *_: 1 / 0)
    monkeypatch.setattr(stage, "_lead_s", 60)  # so the picture goes first
    picture, answer = jobs = [stage.open(drawing()), stage.open(writing(1, 30))]
    for job in jobs:
        stage.start(job)
    while answer.done < answer.total:
        stage.step([job for job in jobs if job.done < job.total])
    stage.release(answer)
    assert (type(picture.failure), picture.outputs, answer.failure) == (ZeroDivisionError, [], None)
    assert result(answer.outputs) == alone


def test_full_memory_in_a_batch_is_left_to_the_step_loop(http, monkeypatch):
    stage = http.links["mot"].stage
    monkeypatch.setattr(Denoising, "velocity", lambda *_: bytearray(2**60))
    monkeypatch.setattr(stage, "_lead_s", 60)
    jobs = [stage.open(drawing()), stage.open(writing(1, 30))]
    for job in jobs:
        stage.start(job)
    while jobs[0].done < jobs[0].total:
        stage.step(jobs)
    assert isinstance(jobs[0].failure, MemoryError)
    for job in jobs:
        stage.release(job)


def test_memory_is_back_after_200_requests_with_some_cancelled(http):
    film = DecodeVideo(Latents(np.zeros((3, 1, 1, 48), np.float32)), Frame(Size(16, 16), Size(16, 16)), 12)

    async def ask(index):
        kinds = [("mot_video", drawing(index, steps=3)), ("mot_video", writing(index, 3))] * 4 + [("vae", film)]
        stage, message = kinds[index % len(kinds)]
        items = http.links[stage].submit(message)
        async for item in items:
            if index % 5 < 2 and isinstance(item, Progress) and item.done >= index % 5:
                break
        await items.aclose()

    def held_after(count):
        async def all_asks():
            await asyncio.gather(*map(ask, range(count)))

        asyncio.run(all_asks())
        wait_until(lambda: all(link.load() == (0, 0) for link in http.links.values()))
        gc.collect()
        return sum(each.nbytes for each in gc.get_objects() if type(each) is torch.Tensor)

    before, cache = held_after(9), http.links["mot_video"].stage.engine.cache
    assert held_after(200) == before
    assert cache.find(cache.capacity) is not None


def test_previews_come_before_the_same_picture(http):
    stage = http.links["mot"].stage
    shown = stage.run_alone(drawing(steps=6, previews=2))
    assert [each.preview for each in shown] == [0, 1, None]
    assert result(shown) == result(stage.run_alone(drawing(steps=6)))
    assert max_difference(shown[0].values, shown[1].values) > 0


def test_each_branch_follows_the_mask_while_it_runs():
    from cache_dit import steps_mask

    stage = MotStages(
        BAGEL, **cache_options(scm_steps_mask_policy="fast", scm_steps_policy="static", max_warmup_steps=0)
    ).stages["mot"]
    masked = [step for step, computed in enumerate(steps_mask(mask_policy="fast", total_steps=20)) if not computed]
    lossy, lossless = (drawing(steps=20, interval=(0.4, 0.8), lossless=each) for each in (False, True))
    jobs = run_together(stage, [lossy, lossless], random.Random(0))
    guided = [step for step in range(20) if jobs[0].denoising.guided[step]]
    assert guided[0] in masked  # yet a branch that joins there has nothing to reuse
    assert jobs[0].skipped == [masked, [step for step in guided[1:] if step in masked]]
    assert not any(jobs[1].skipped)
    assert 0 < max_difference(*(job.outputs[-1].values for job in jobs)) < 2


@pytest.mark.parametrize("options", [{"quantization": "int8"}, {"quantization": "fp8"}, {"enable_cpu_offload": True}])
def test_smaller_weights_stay_near_the_authors(options, tmp_path, monkeypatch):
    monkeypatch.setattr("stages.execution.offload.LOCKS", tmp_path)
    lance, golden = MotStages(LANCE / "Lance_3B", **options), case("lance", "t2i")
    lance.generate_case(golden)
    least, most = (1e-3, 0.6) if "quantization" in options else (0, 1e-4)
    assert least <= max_difference(lance.latents, golden.final_latents) < most
    golden = case("lance", "x2t_image")
    assert lance.ask(golden.input_image, golden.prompt, **golden.settings)[0][:3] == golden.output_ids[:3]
