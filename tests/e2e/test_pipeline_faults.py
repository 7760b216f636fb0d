"""A diffusers pipeline on Ray Serve."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor

import httpx
import numpy as np
import pytest

from tests.support.api_client import EDITS, abandoned_request, data_url, images_of, in_flight, stage_status, wait_until
from tests.support.models.pipeline_parity import distance, load_stock, noise_image, stock_pixels
from tests.support.models.tiny_pipelines import save_pipeline
from tests.support.servers.ray_serve import serving

FIELDS = {"prompt": "a cat", "seed": 1, "size": "64x64", "num_inference_steps": 40, "max_sequence_length": 32}


@pytest.mark.long
@pytest.mark.parametrize("colocate", [False, True])
def test_killing_each_stage_in_mid_request_gives_the_stock_pipelines_image(tmp_path, colocate):
    folder, source = save_pipeline("Flux2KleinPipeline", tmp_path), noise_image(64, 64)
    expected, body = stock_pixels(load_stock(folder), **FIELDS, image=source), FIELDS | {"image": data_url(source)}
    arguments = [f"model={folder}", "num_gpus=0", *["colocate=auto"] * colocate]
    with (
        serving(*arguments) as server,
        httpx.Client(base_url=server.url, timeout=240) as api,
        ThreadPoolExecutor(1) as pool,
    ):

        def pid_of(stage):
            return wait_until(lambda: stage_status(api)[stage]["replicas"], 180)[0]["pid"]

        assert (len({pid_of(stage) for stage in ("text_encoder", "dit", "vae")}) == 1) == colocate
        with abandoned_request(api, body | {"num_inference_steps": 200, "size": "256x256"}, EDITS):
            wait_until(lambda: stage_status(api)["dit"]["running"])
        wait_until(lambda: not in_flight(api), 10)

        for stage in ("dit",) if colocate else ("text_encoder", "dit", "vae"):
            pid = pid_of(stage)
            if stage != "dit":  # its work is short, so it is held until the request has come to it
                os.kill(pid, signal.SIGSTOP)
            reply = pool.submit(api.post, EDITS, json=body)
            wait_until(lambda: stage_status(api)["dit"]["running"])
            assert not reply.done()
            os.kill(pid, signal.SIGKILL)
            assert distance(np.asarray(images_of(reply.result())[0], int), expected) <= 1
            assert pid_of(stage) != pid
