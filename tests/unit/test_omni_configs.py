"""vLLM-Omni's config files, in files of our own with the same shapes, and the `defaults` key."""

import sys

import pytest

from graph.config import files, vllm_omni
from graph.config.load import load_config
from graph.deploy.plan import plan_stages
from graph.runtime.served_models import open_served_models
from stages.errors import BadSetup
from tests.support.api_client import GENERATIONS, images_of, pixel_distance
from tests.support.models.mot_stages import BAGEL, LANCE
from tests.support.servers.in_process import serve_in_process

LEGACY = """\
# Größe: 64 x 96
x-engine: &engine {max_num_seqs: 1, enforce_eager: true, worker_cls: acme.npu.Worker}
stage_args:
  - stage_id: 0
    runtime: {devices: "0"}
    engine_args: {<<: *engine, model_arch: GlmImageForConditionalGeneration}
    default_sampling_params: {temperature: 0, top_k: 16512, max_tokens: 1281, seed: 7}

  - stage_id: 1
    stage_type: diffusion
    runtime: {devices: "1"}
    engine_args: *engine
    engine_input_source: [0]
    custom_process_input_func: vllm_omni.model_executor.stage_input_processors.glm_image.ar2diffusion
    default_sampling_params: {seed: 7, num_inference_steps: 3, guidance_scale: 2.5, width: 96, height: 64}
runtime: {defaults: {max_inflight: 1}, edges: [{from: 0, to: 1}]}
"""
TTS = {"model": "Qwen/Qwen3-TTS-12Hz-1.7B-CustomVoice", "load_format": "dummy", "aligner": "none"}


@pytest.fixture
def saved(tmp_path):
    def save(text, name="theirs.yaml", encoding="utf-8"):
        (tmp_path / name).write_bytes(text.encode(encoding))
        return str(tmp_path / name)

    return save


def planned(**args):
    config = load_config({"num_gpus": 0, "speech_model": "none", **args})
    return {each.deployment: each for each in plan_stages(config, open_served_models(config))}


@pytest.mark.slow
def test_a_legacy_file_gives_its_defaults_and_none_of_its_limits(saved, checkpoint, reference):
    args = {"config": saved(LEGACY), "model": str(checkpoint)}
    assert planned(**args) == planned(model=str(checkpoint))
    with serve_in_process(**args) as client:
        [usual] = images_of(client.post(GENERATIONS, json={"prompt": "a cat"}))
        fields = {"prompt": "a cat", "size": "1920x1024", "num_inference_steps": 1, "guidance_scale": 1, "seed": 0}
        large = client.post(GENERATIONS, json=fields)
    assert pixel_distance(usual, reference.generate("a cat", 96, 64, seed=7, steps=3, guidance=2.5)) <= 1
    assert images_of(large)[0].size == (1920, 1024)
    assert (large.json()["seed"], large.json()["usage"]["output_tokens"]) == (0, 60 * 32 + 21 * 11)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_files_as_people_save_them(saved, encoding):
    typed = LEGACY.replace("\n", " \r\n").replace("seed: 7", 'seed: "7"').replace("id: 1", "id: '1'")
    typed = typed.replace("seqs: 1", 'seqs: "1"').replace("2.5", '"2.5"').replace('devices: "0"', "devices: 0")
    clean = load_config({"config": saved(LEGACY)})
    assert clean.defaults["images"]["seed"] == 7
    assert load_config({"config": saved(typed, encoding=encoding)}) == clean


def test_the_log_says_what_was_mapped_ignored_and_folded(saved):
    path = files.find(saved("stages: [{stage_id: 0, max_num_seqs: 8}, {stage_id: 1, enforce_eager: true}]"))
    mapped, ignored, folded = vllm_omni.translate(path, files.read(path), {"model": str(BAGEL)})[1]
    assert "stages[0].max_num_seqs -> stages.mot.max_num_seqs=8" in mapped
    assert "enforce_eager=true" in ignored
    assert "stages[1].enforce_eager" in ignored
    assert "folded into one, mot" in folded


def test_a_deploy_file_over_its_base_and_under_arguments(saved, monkeypatch):
    saved("stages: [{stage_id: 0, devices: '3', max_num_seqs: 4}, {stage_id: 1, devices: '3'}]", "base.yaml")
    file = saved("""
base_config: base.yaml
stages: [{stage_id: 1, num_replicas: 2, cache_backend: cache_dit, cache_config: {max_warmup_steps: 2, other: 1}}]
platforms:
  npu: {stages: [{stage_id: 0, tensor_parallel_size: 4}]}
  cuda: {stages: [{stage_id: 0, max_num_seqs: 6, env: {PORT: 23}}]}
""")
    ar, dit, vae = planned(config=file).values()
    assert (ar.options.max_num_seqs, dit.replicas, vae.replicas, dit.options.cache.max_warmup_steps) == (4, 2, 1, 2)
    assert planned(config=file, cache_backend="none")["dit"].options.cache is None
    monkeypatch.setattr(vllm_omni, "count_gpus", lambda: 8)
    config = load_config({"config": file})
    assert (config.devices, config.stages["ar"].max_num_seqs, config.stages["ar"].env) == ((3,), 6, {"PORT": "23"})


def test_only_the_talkers_sampling_is_the_voices(saved):
    file = saved("""
connectors: {memory: {extra: {initial_codec_chunk_frames: 4}}}
stages:
  - {stage_id: 0, default_sampling_params: {temperature: 0.7, seed: 5}, subtalker_sampling_params: {top_k: "9"}}
  - {stage_id: 1, default_sampling_params: {temperature: 0.0}}
""")
    [model] = open_served_models(load_config({"config": file, **TTS})).models.values()
    wanted = {"temperature": 0.7, "seed": 5, "subtalker_top_k": 9, "initial_codec_chunk_frames": 4}
    assert model.tasks["speech"].defaults.items() >= wanted.items()


def test_qwen_image_is_one_stage_of_theirs(saved):
    file = saved("stage_args: [{stage_id: 0, stage_type: diffusion, engine_args: {enable_cpu_offload: true}}]")
    plans = planned(config=file, model="Qwen/Qwen-Image", load_format="dummy")
    assert [name for name, each in plans.items() if each.options.enable_cpu_offload] == ["text_encoder", "dit", "vae"]


@pytest.mark.parametrize(
    ("text", "key"),
    [
        ("stages: [{stage_id: 0, tensor_parallel_size: 2}]", "stages[0].tensor_parallel_size"),
        ("stages: [{stage_id: 0, parallel_config: {ulysses_degree: 2}}]", "stages[0].parallel_config.ulysses_degree"),
        ("stages: [{stage_id: 1, cache_backend: tea_cache}]", "stages[1].cache_backend"),
        ("stages: [{stage_id: 1, custom_process_input_func: this.main}]", "stages[1].custom_process_input_func"),
        ("stages: [{stage_id: 0, default_sampling_params: {top_p: 3}}]", "stages[0].default_sampling_params.top_p"),
        ("stage_args: [{stage_id: 0, engine_input_source: [1]}]", "stages[0].engine_input_source"),
        ("stages: [{stage_id: 5}]", "stages[5].stage_id"),
        ("stage_args: 3", "stage_args"),
        ("pipeline: bagel", "pipeline"),
        ("base_config: theirs.yaml", "base_config"),
        ("base_config: absent.yaml", "base_config"),
        ("defaults: {size: 9000x64}", "defaults.size"),
        ("defaults: {voice: ryan}", "defaults.voice"),
        ("defaults: {sede: 1}", "defaults.sede"),
        ("defaults: {extra_params: {crops_coords_top_left: 3}}", "defaults.crops_coords_top_left"),
    ],
)
def test_a_refusal_names_its_key(saved, text, key):
    with pytest.raises(BadSetup) as refusal:
        planned(config=saved(text))
    assert str(refusal.value).startswith(f"{key}: ")
    assert "this" not in sys.modules


def test_a_tasks_own_defaults_win():
    defaults = {"size": "64x32", "seed": 3, "video": {"size": "48x48", "num_frames": 5}}
    [model] = open_served_models(load_config({"model": str(LANCE), "defaults": defaults})).models.values()
    assert (model.tasks["images"].sizes.default, model.tasks["video"].limits.sizes.default) == ((64, 32), (48, 48))
    assert (model.tasks["text"].defaults["seed"], model.tasks["video"].defaults["num_frames"]) == (3, 5)
