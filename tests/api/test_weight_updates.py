"""Weight updates, LoRAs and sleep, each against a clean pipeline with the same weights."""

import errno
import json
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from safetensors.torch import save, save_file

from graph import app
from stagegraph.client import Client, ServerError
from stages.weights.store import WeightStore
from tests.support.api_client import GENERATIONS, QUICK, generate_image, pixel_distance, stage_status, wait_until
from tests.support.models.qwen_reference import lora, perturbed_weights, run, with_weights
from tests.support.servers.in_process import serve_in_process
from tests.support.speech_client import refused_param
from tests.support.trainer_client import BLOCK, FIELDS, KEY, SOME_WEIGHTS, check_rollout, reference_latents

pytestmark = pytest.mark.slow


@pytest.fixture
def api(qwen, tmp_path, request):
    for name in ("allowed", "store", "peft"):
        (tmp_path / name).mkdir()
    tensors = lora(qwen.transformer, 1)
    save_file(
        {f"base_model.model.{name}": t for name, t in tensors.items()}, tmp_path / "peft/adapter_model.safetensors"
    )
    (tmp_path / "peft/adapter_config.json").write_text('{"r": 3, "lora_alpha": 6}')
    kohya = {}
    for name, values in tensors.items():
        layer, _, half = name.rpartition(".lora_")
        layer = "lora_unet_" + layer.replace(".", "_")
        kohya |= {
            f"{layer}.lora_{'down' if half[0] == 'A' else 'up'}.weight": values,
            f"{layer}.alpha": torch.tensor(9),
        }
    save_file(kohya, tmp_path / "kohya.safetensors")
    settings = {
        "weights_dir": tmp_path / "allowed",
        "weights_store": tmp_path / "store",
        **getattr(request, "param", {}),
    }
    settings["loras"] = {"peft": tmp_path / "peft", "kohya": tmp_path / "kohya.safetensors"}
    with serve_in_process(model=str(qwen.folder), admin_key=KEY, **settings) as client:
        client.headers["authorization"] = f"Bearer {KEY}"
        with Client(str(client.base_url), admin_key=KEY) as client.trainer:
            yield client


def stored(tmp_path):
    return sum(path.is_file() for path in (tmp_path / "store").rglob("*"))


@pytest.mark.parametrize("api", [{}, {"enable_layerwise_offload": True}, {"enable_cpu_offload": True}], indirect=True)
def test_updates_add_up(api, qwen, tmp_path):
    trainer, model = api.trainer, qwen.transformer
    whole, part, adapter = perturbed_weights(model, 1), perturbed_weights(model, 2, SOME_WEIGHTS), lora(model, 3)
    assert (reference_latents(with_weights(qwen, part)) - reference_latents(qwen)).abs().max() > 0.05
    assert trainer.update_weights(whole, bucket_mb=0.1) == 1
    check_rollout(trainer, 1, with_weights(qwen, whole))
    part = {name: values.bfloat16() for name, values in part.items()}
    trainer.update_weights((f"transformer.{name}", values) for name, values in part.items())
    check_rollout(trainer, 2, with_weights(qwen, whole | part))
    trainer.update_weights(lora(model, 4, rank=20))
    trainer.update_weights(adapter, peft_config={"r": 3, "lora_alpha": 4.5})
    check_rollout(trainer, 4, with_weights(qwen, whole | part, (adapter, 1.5)))
    trainer.update_weights(whole)
    check_rollout(trainer, 5, with_weights(qwen, whole, (adapter, 1.5), (lora(model, 1), 2)), lora="peft")
    trainer.load_weights(remove_lora=True)
    check_rollout(trainer, 6, with_weights(qwen, whole))
    assert api.post(GENERATIONS, json=QUICK).json()["weights_version"] == 6
    wait_until(lambda: stored(tmp_path) == len(whole) + 2, 5)  # one copy of each, the manifest, and the current one


@pytest.mark.parametrize("api", [{"quantization": "int8"}], indirect=True)
def test_new_weights_are_quantised_as_at_a_start(api, qwen, tmp_path):
    new = with_weights(qwen, perturbed_weights(qwen.transformer, 1))
    new.save_pretrained(tmp_path / "allowed")
    api.trainer.load_weights("transformer")
    with serve_in_process(model=str(tmp_path / "allowed"), quantization="int8") as fresh:
        assert pixel_distance(generate_image(api), generate_image(fresh)) == 0


def test_files_are_copied_and_only_from_the_allowed_folder(api, qwen, tmp_path):
    part, adapter, allowed = (
        perturbed_weights(qwen.transformer, 2, SOME_WEIGHTS),
        lora(qwen.transformer, 3),
        tmp_path / "allowed",
    )
    save_file(part, allowed / "part.safetensors")
    metadata = {"lora_adapter_metadata": json.dumps({"transformer.lora_alpha": 3, "transformer.use_rslora": True})}
    save_file(adapter, allowed / "lora.safetensors", metadata)
    api.trainer.load_weights("part.safetensors", str(allowed / "lora.safetensors"))
    (allowed / "lora.safetensors").write_bytes(b"overwritten")
    api.trainer.sleep()
    api.trainer.wake()
    check_rollout(api.trainer, 1, with_weights(qwen, part, (adapter, 3**0.5)))
    (allowed / "link").symlink_to(tmp_path / "kohya.safetensors")
    for name in ("../kohya.safetensors", str(tmp_path / "peft"), "link", "absent", "lora.safetensors", "\0", "a" * 999):
        assert refused_param(api.post("/v1/weights", json={"files": [name]})) == "files"


def opened_update(api, *buckets):
    path = "/v1/weights/updates/" + api.post("/v1/weights/updates").json()["id"]
    for index, bucket in enumerate(buckets):
        api.put(f"{path}/buckets/{index}", content=bucket).raise_for_status()
    return f"{path}/commit"


def test_an_uploaded_lora_has_the_scale_in_its_file(api, qwen):
    def bucket(half, alpha=None):
        metadata = alpha and {
            "lora_adapter_metadata": json.dumps({"transformer.r": 4, "transformer.lora_alpha": alpha})
        }
        return save({name: values for name, values in adapter.items() if half in name}, metadata)

    adapter = lora(qwen.transformer, 3, rank=4)
    api.post(opened_update(api, bucket("lora_A"), bucket("lora_B", 32)), json={"buckets": 2}).raise_for_status()
    check_rollout(api.trainer, 1, with_weights(qwen, None, (adapter, 8)))
    commit = opened_update(api, bucket("lora_A", 16), bucket("lora_B", 32))
    assert refused_param(api.post(commit, json={"buckets": 2})) == "lora_alpha"
    api.post(commit, json={"buckets": 2, "lora_alpha": 2}).raise_for_status()
    check_rollout(api.trainer, 2, with_weights(qwen, None, (adapter, 0.5)))


def test_a_commit_that_fails_keeps_its_upload(api, qwen, monkeypatch):
    part = perturbed_weights(qwen.transformer, 2, SOME_WEIGHTS)
    commit = opened_update(api, save(part))
    with monkeypatch.context() as patch:
        patch.setattr(api.links["dit"].stage.updater, "_replace", lambda *_: 1 / 0)
        assert api.post(commit, json={"buckets": 1}, headers={"connection": "close"}).status_code == 500
    check_rollout(api.trainer, 0, qwen)
    assert api.post(commit, json={"buckets": 1}).json()["version"] == 1
    check_rollout(api.trainer, 1, with_weights(qwen, part))


def test_a_request_picks_a_registered_lora(api, qwen):
    adapter = lora(qwen.transformer, 1)
    with ThreadPoolExecutor(3) as pool:
        cases = [("peft", 2), (None, 0), ({"name": "kohya", "scale": 0.5, "path": "/never/opened"}, 1.5)]
        ours = list(pool.map(lambda case: generate_image(api, lora=case[0]), cases))
    for picture, (_, scale) in zip(ours, cases, strict=True):
        assert pixel_distance(picture, run(with_weights(qwen, None, (adapter, scale)), "a cat", steps=2)) <= 1
    assert pixel_distance(ours[0], ours[1]) > 5
    for wrong in ("other", {"path": "/etc/passwd"}, {"name": "peft", "scale": "much"}):
        assert refused_param(api.post(GENERATIONS, json=QUICK | {"lora": wrong})) == "lora"


def test_a_bad_or_half_sent_update_changes_nothing(api, qwen, tmp_path):
    good, name, layer = perturbed_weights(qwen.transformer, 1, SOME_WEIGHTS[1:]), SOME_WEIGHTS[0], f"{BLOCK}.attn.to_q"
    spoilt = torch.zeros(32, 32).index_put((torch.tensor(31), torch.tensor(31)), torch.tensor(-torch.nan))
    for field, wrong in [
        (name, {name: torch.zeros(32, 31)}),
        (name, {name: torch.zeros(32, 32).int()}),
        *((name, {name: spoilt.to(dtype)}) for dtype in (torch.float32, torch.bfloat16, torch.float16)),
        (name, {name: torch.full((32, 32), -torch.inf).bfloat16()}),
        ("vae.decoder.weight", {"vae.decoder.weight": torch.zeros(1)}),
        (f"{layer}.lora_A.weight", {f"{layer}.lora_A.weight": torch.zeros(4, 31)}),
        (layer, {f"{layer}.lora_A.weight": torch.zeros(4, 32)}),
        (layer, {f"{layer}.lora_A.weight": torch.zeros(4, 32), f"{layer}.lora_B.weight": torch.zeros(32, 5)}),
        (SOME_WEIGHTS[2], {f"transformer.{SOME_WEIGHTS[2]}": good[SOME_WEIGHTS[2]]}),
    ]:
        with pytest.raises(ServerError, match=f"^400: {field}: "):
            api.trainer.update_weights(good | wrong, bucket_mb=0.001)
    wait_until(lambda: stored(tmp_path) == 0, 5)

    path = "/v1/weights/updates/" + api.post("/v1/weights/updates").json()["id"]
    api.put(f"{path}/buckets/0", content=save(good)).raise_for_status()
    assert refused_param(api.put(f"{path}/buckets/1", content=save({name: torch.ones(32, 32)})[:-9])) == "body"
    assert refused_param(api.post(f"{path}/commit", json={"buckets": 2})) == "buckets"
    assert refused_param(api.post(f"{path}/commit", json={"buckets": 1, "lora_alfa": 1})) == "lora_alfa"
    check_rollout(api.trainer, 0, qwen)
    largest = torch.full((32, 32), torch.finfo(torch.float16).max).half()
    api.put(f"{path}/buckets/1", content=save({name: largest})).raise_for_status()
    api.put(f"{path}/buckets/1", content=save({name: torch.ones(32, 32)})).raise_for_status()
    assert api.post(f"{path}/commit", json={"buckets": 2}).json()["version"] == 1
    check_rollout(api.trainer, 1, with_weights(qwen, good | {name: torch.ones(32, 32)}))
    assert api.post(f"{path}/commit", json={"buckets": 2}).status_code == 404


def test_a_commit_that_fails_halfway_is_undone(api, qwen, monkeypatch, tmp_path):
    part, updater = perturbed_weights(qwen.transformer, 2, SOME_WEIGHTS), api.links["dit"].stage.updater
    api.trainer.update_weights(part)
    replace = updater._replace
    with monkeypatch.context() as patch:
        patch.setattr(
            updater, "_replace", lambda manifest, name: (replace(manifest, name), 1 / (name != SOME_WEIGHTS[2]))
        )
        with pytest.raises(ServerError, match="500"):
            api.trainer.update_weights(perturbed_weights(qwen.transformer, 5))
    check_rollout(api.trainer, 1, with_weights(qwen, part))

    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    for step in ("_copy", "make_current"):
        with monkeypatch.context() as patch, pytest.raises(ServerError, match="507"):  # noqa: PT012
            patch.setattr(WeightStore, step, full)
            api.trainer.update_weights(perturbed_weights(qwen.transformer, 6))
        check_rollout(api.trainer, 1, with_weights(qwen, part))
    wait_until(lambda: stored(tmp_path) == len(part) + 2, 5)


def test_sleep_lets_requests_end_and_refuses_new_ones(api, qwen):
    part = perturbed_weights(qwen.transformer, 2, SOME_WEIGHTS)
    with ThreadPoolExecutor() as pool:
        long = pool.submit(api.trainer.rollouts, "a cat", **FIELDS | {"num_inference_steps": 60})
        wait_until(lambda: stage_status(api)["dit"]["running"])
        api.trainer.sleep()
        assert (stage_status(api)["dit"]["running"], long.result().weights_version) == (0, 0)
    assert [api.post(GENERATIONS, json=QUICK).status_code, api.get("/health").status_code] == [503, 503]
    api.trainer.update_weights(part)
    api.trainer.wake()
    check_rollout(api.trainer, 1, with_weights(qwen, part))
    assert api.get("/health").status_code == 200


def test_the_routes_need_the_key(api, qwen):
    routes = [("GET", "/v1/weights"), ("PUT", "/v1/weights/updates/a/buckets/0"), ("DELETE", "/v1/weights/updates/a")]
    routes += [
        ("POST", f"/v1/{n}") for n in ("weights", "weights/updates", "weights/updates/a/commit", "sleep", "wake")
    ]
    for given in ("", "Bearer", "Bearer sesam", KEY, b"Bearer \xff"):
        assert {api.request(*route, headers={"authorization": given}).status_code for route in routes} == {401}
    with serve_in_process(model=str(qwen.folder), admin_key=KEY, api_keys="user") as keyed:
        trainer = Client(str(keyed.base_url), admin_key=KEY, api_key="user")
        assert trainer.load_weights(remove_lora=True) == trainer.rollouts("a cat", **FIELDS).weights_version == 1
    with serve_in_process(model=str(qwen.folder)) as closed:
        assert {closed.request(*route, headers=api.headers).status_code for route in routes} == {404}


def test_bad_settings_stop_the_start(qwen, checkpoint, tmp_path):
    for key, args in [
        ("loras.a", {"model": str(qwen.folder), "loras": json.dumps({"a": str(tmp_path)})}),
        ("weights_dir", {"model": str(qwen.folder), "weights_dir": str(tmp_path)}),
        ("loras", {"model": str(checkpoint), "loras": '{"a": "b"}'}),
    ]:
        with pytest.raises(SystemExit, match=f"stagegraph: {key}: "):
            app(args)
