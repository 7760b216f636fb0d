"""A family from outside: the FLUX example, installed and then served by `stagegraph serve`."""

import subprocess
import sys
from pathlib import Path

import diffusers
import httpx
import numpy as np
import psutil
import pytest
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

from stages.errors import BadSetup
from stages.families import open_model
from tests.support.api_client import generate_image, pixel_distance, wait_until
from tests.support.models.qwen_reference import run
from tests.support.servers.in_process import serve_in_process
from tests.support.servers.ray_serve import Process, free_port, quiet_environment
from tests.support.speech_client import SPEECH, refused_param, speech_samples

EXAMPLE = Path(__file__).parents[2] / "examples/flux"


def tiny_flux():
    torch.manual_seed(0)
    words = Tokenizer(models.WordLevel({"?": 0, "a": 1, "red": 2, "cat": 3}, "?"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="?", model_max_length=77)
    small = {"vocab_size": 4, "hidden_size": 16, "intermediate_size": 16, "bos_token_id": 1, "eos_token_id": 2}
    clip = transformers.CLIPTextModel(transformers.CLIPTextConfig(num_hidden_layers=1, **small))
    t5 = transformers.T5EncoderModel(transformers.T5Config(vocab_size=4, d_model=16, d_kv=4, d_ff=16, num_layers=1))
    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 4, "up_block_types": ["UpDecoderBlock2D"] * 4}
    vae = diffusers.AutoencoderKL(block_out_channels=[8] * 4, norm_num_groups=4, shift_factor=0.1, **blocks)
    heads = {"attention_head_dim": 16, "num_attention_heads": 2, "axes_dims_rope": (4, 6, 6), "guidance_embeds": True}
    widths = {"in_channels": 16, "joint_attention_dim": 16, "pooled_projection_dim": 16}
    dit = diffusers.FluxTransformer2DModel(num_layers=1, num_single_layers=1, **heads, **widths)
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler(use_dynamic_shifting=True)
    return diffusers.FluxPipeline(scheduler, vae, clip.eval(), tokenizer, t5.eval(), tokenizer, dit)


def test_the_example_is_installed_served_and_matches_diffusers(tmp_path):
    (pipeline := tiny_flux()).save_pretrained(folder := tmp_path / "model")
    with pytest.raises(BadSetup, match="supported family"):
        open_model(str(folder))
    flags = ["--quiet", "--no-deps", "--no-index", "--no-build-isolation", "--target", tmp_path / "site"]
    subprocess.run([sys.executable, "-m", "pip", "install", *flags, EXAMPLE], check=True)
    port, environment = free_port(), quiet_environment(tmp_path) | {"PYTHONPATH": str(tmp_path / "site")}
    flags = f"--port {port} --served-model-name flux --api-key k num_gpus=0".split()
    server = Process([sys.executable, "-m", "stagegraph", "serve", str(folder), *flags], environment, tmp_path / "log")
    try:
        server.wait_for("stagegraph is ready", 300)
        with httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=120) as api:
            assert api.get("/v1/models").status_code == 401
            api.headers["authorization"] = "Bearer k"
            ours = generate_image(
                api, model="flux", prompt="a red cat", size="96x64", num_inference_steps=3, guidance_scale=2
            )
        children = psutil.Process(server.popen.pid).children(recursive=True)
        server.popen.terminate()
        assert server.popen.wait(60) == 0
        wait_until(lambda: not any(child.is_running() and child.status() != psutil.STATUS_ZOMBIE for child in children))
    finally:
        server.kill()
    assert pixel_distance(ours, run(pipeline, "a red cat", size=(96, 64), guidance_scale=2)) <= 1
    assert np.asarray(ours).std() > 10
    files = [EXAMPLE / "pyproject.toml", *EXAMPLE.rglob("*.py")]
    assert sum(len(file.read_text().splitlines()) for file in files) < 150


@pytest.mark.parametrize(
    ("code", "cause"),
    [("import absent", "'absent'"), ("NAME = 'x'", "recognises"), ("NAME = describe = recognises = 1", "TypeError")],
)
def test_a_broken_plugin_is_named_and_stops_no_other_model(tmp_path, monkeypatch, code, cause):
    (info := tmp_path / "broken-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: broken\nVersion: 1\n")
    (info / "entry_points.txt").write_text(f"[stagegraph.families]\nbroken = {tmp_path.name}\n")
    (tmp_path / f"{tmp_path.name}.py").write_text(code)
    monkeypatch.syspath_prepend(tmp_path)
    assert open_model("zai-org/GLM-Image", dummy=True).images
    with pytest.raises(BadSetup, match=f"plugin broken .*{cause}"):
        open_model(str(tmp_path))


VOICE_PLUGIN = """
import numpy as np
from stages.contract import Job, Model, SpeechTask, Stage, StageSpec
from stages.speech.flow import talk
from stages.requests.speech import Samples

NAME = "hum"


class Hum(Stage):
    def __init__(self, options):
        pass

    def open(self, message):
        return Job()

    def step(self, jobs):
        for job in jobs:
            job.outputs, job.done = [Samples(np.full(240, 0.5, np.float32), 24_000)], 1


def recognises(checkpoint):
    return "hum" in checkpoint.read("config.json", required=False)


def describe(checkpoint):
    stages = tuple(StageSpec(name, f"{__name__}:Hum", 1) for name in ("talker", "code2wav"))
    return Model(checkpoint, stages, speech=SpeechTask(talk, lambda params, words: None, {"hum": None}))
"""


def test_a_plugins_speech_model_starts_with_no_aligner(tmp_path, monkeypatch):
    (info := tmp_path / "hum-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: hum\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[stagegraph.families]\nhum = hum_family\n")
    (tmp_path / "hum_family.py").write_text(VOICE_PLUGIN)
    (tmp_path / "config.json").write_text('{"hum": true}')
    monkeypatch.syspath_prepend(tmp_path)
    with serve_in_process(model=str(tmp_path)) as api:
        assert speech_samples(api, "Hello.").tolist() == [16384] * 240
        reply = api.post(SPEECH, json={"input": "Hello.", "word_timestamps": True})
        assert (refused_param(reply), "aligner=" in reply.text) == ("word_timestamps", True)
