"""Single files, GGUF denoisers, replaced components and variants."""

import shutil

import diffusers
import pytest
import torch
from safetensors.torch import save_file

from graph.storage.db.server_store import checkpoint_id
from stagegraph.__main__ import main
from stagegraph.client import Client, ServerError
from stages.errors import BadSetup
from stages.families import open_model
from tests.support.mock_hub import mock_hub
from tests.support.pipelines import pipeline_files as files
from tests.support.pipelines import tiny_pipelines as tiny
from tests.support.pipelines.pipeline_parity import QUICK, distance, load_stock, pixels, post, stock_pixels
from tests.support.servers.in_process import serve_in_process

pytestmark = pytest.mark.slow
SD_1_5 = "stable-diffusion-v1-5/stable-diffusion-v1-5"


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return tiny.save_pipeline("StableDiffusionPipeline", tmp_path_factory.mktemp("base"))


@pytest.fixture
def tuned(base):
    """Every weight differs from the base model's."""
    pipeline, generator = load_stock(base), torch.Generator().manual_seed(0)
    for model in (pipeline.unet, pipeline.vae, pipeline.text_encoder):
        for weight in model.parameters():
            weight.data += 0.05 * torch.randn(weight.shape, generator=generator)
    return pipeline


def generated(**settings):
    with serve_in_process(**settings) as api:
        return pixels(post(api))


def test_a_single_file_on_the_hub_takes_only_configs_from_the_base_that_diffusers_infers(base, tuned, tmp_path):
    (repository := tmp_path / "repository").mkdir()
    files.save_single_file(tuned, repository / "tuned.safetensors")
    with mock_hub(tmp_path) as hub:
        hub.publish(SD_1_5, base)
        hub.publish("acme/tuned", repository, **{"other.safetensors": b"-"})
        ours = generated(model="acme/tuned/tuned.safetensors")
    assert distance(ours, stock_pixels(tuned, **QUICK)) == 0
    assert {name for name in hub.downloads if name.endswith(".safetensors")} == {"tuned.safetensors"}


def test_a_file_that_is_marked_as_v_prediction_gets_that_scheduler(tuned, tmp_path, capsys):
    file = files.save_single_file(tuned, tmp_path / "v.safetensors", v_pred=torch.empty(0), ztsnr=torch.empty(0))
    base = tiny.save_pipeline(
        "StableDiffusionPipeline", tmp_path / "base", scheduler=diffusers.PNDMScheduler(steps_offset=1)
    )
    marked = {"prediction_type": "v_prediction", "rescale_betas_zero_snr": True}
    tuned.scheduler = diffusers.EulerDiscreteScheduler.from_config(load_stock(base).scheduler.config, **marked)
    assert distance(generated(model=file, base_model=str(base)), stock_pixels(tuned, **QUICK)) == 0
    assert main(["check", file, f"base_model={base}"]) == 0
    assert "unet: not checked" in capsys.readouterr().out


def test_the_jobs_of_two_files_on_one_base_are_kept_apart(base, tuned, tmp_path):
    paths = [files.save_single_file(tuned, tmp_path / f"{name}.safetensors") for name in "ab"]
    assert len({checkpoint_id(open_model(path, base_model=str(base)).checkpoint) for path in paths}) == 2


def test_a_gguf_denoiser_with_a_lora_and_a_vae_from_another_folder(tmp_path):
    stock = load_stock(folder := tiny.save_pipeline("FluxPipeline", tmp_path / "model"))
    torch.manual_seed(1)
    other = tiny.flux()
    stock.transformer, stock.vae = other["transformer"].eval(), other["vae"].eval()
    stock.vae.save_pretrained(tmp_path / "vae")
    components = {"transformer": files.save_gguf(stock.transformer, tmp_path / "q8.gguf"), "vae": str(tmp_path / "vae")}
    stock.text_encoder_2 = other["text_encoder_2"].eval()
    stock.text_encoder_2.save_pretrained(tmp_path / "t5")
    components["text_encoder_2"] = str(tmp_path / "t5/model.safetensors")
    shutil.rmtree(folder / "vae")
    next((folder / "transformer").glob("*.safetensors")).unlink()
    lora = files.random_lora(stock, {"transformer": "to_q|proj_mlp", "text_encoder": "fc1"}, 0)
    loras = {"style": files.save_peft(lora, tmp_path / "style.safetensors")}
    with serve_in_process(model=str(folder), components=components, loras=loras) as api:
        plain, styled = pixels(post(api)), pixels(post(api, lora="style"))
    assert distance(plain, stock_pixels(stock, **QUICK)) <= 1
    files.merge(stock, lora, 1)
    assert distance(styled, stock_pixels(stock, **QUICK)) <= 1 < distance(styled, plain)


def test_a_single_file_takes_a_live_lora_and_sleeps_but_refuses_weight_updates(base, tuned, tmp_path):
    file = files.save_single_file(tuned, tmp_path / "tuned.safetensors")
    lora = files.random_lora(tuned, {"unet": "to_v"}, 0)
    added = {"name": "style", "source": files.save_peft(lora, tmp_path / "style.safetensors")}
    settings = {"base_model": str(base), "admin_key": "secret", "allowed_model_dirs": [str(tmp_path)]}
    with serve_in_process(model=file, **settings) as api:
        client = Client(str(api.base_url), admin_key="secret")
        api.post("/v1/admin/loras", json=added, headers={"authorization": "Bearer secret"}).raise_for_status()
        client.sleep()
        with pytest.raises(ServerError, match="model: takes no weight updates"):
            client.update_weights(tuned.unet.state_dict())
        client.wake()
        files.merge(tuned, lora, 1)
        assert distance(pixels(post(api, lora="style")), stock_pixels(tuned, **QUICK)) <= 1


@pytest.mark.long
def test_a_checkpoint_that_was_saved_in_4_bits(tmp_path, monkeypatch):
    """bitsandbytes runs on a CPU, but diffusers asks for a GPU, so its two checks of that are replaced."""
    pytest.importorskip("bitsandbytes")
    monkeypatch.setattr("bitsandbytes.nn.modules.has_avx512bf16", lambda: False)  # that kernel needs wider layers
    quantizer = "diffusers.quantizers.bitsandbytes.bnb_quantizer.BnB4BitDiffusersQuantizer"
    monkeypatch.setattr(f"{quantizer}.validate_environment", lambda *args, **kwargs: None)
    monkeypatch.setattr(f"{quantizer}.update_device_map", lambda *args: {"": "cpu"})
    folder = tiny.save_pipeline("FluxPipeline", tmp_path / "model")
    exact = stock_pixels(load_stock(folder), **QUICK)
    settings = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_compute_dtype": torch.float32}
    config = diffusers.PipelineQuantizationConfig("bitsandbytes_4bit", settings, ["transformer", "text_encoder_2"])
    diffusers.DiffusionPipeline.from_pretrained(folder, quantization_config=config).save_pretrained(tmp_path / "4")
    ours = generated(model=str(tmp_path / "4"))
    assert distance(ours, stock_pixels(load_stock(tmp_path / "4"), **QUICK)) == 0 < distance(ours, exact)


def test_only_the_variant_in_use_is_downloaded(base, tuned, tmp_path):
    folder = shutil.copytree(base, tmp_path / "model")
    tuned.unet.save_pretrained(folder / "unet", variant="fp16", max_shard_size="20KB")
    stock = load_stock(base)
    stock.unet = tuned.unet
    with mock_hub(tmp_path) as hub:
        hub.publish("acme/both", folder)
        assert distance(generated(model="acme/both", variant="fp16"), stock_pixels(stock, **QUICK)) == 0
    assert "unet/diffusion_pytorch_model.safetensors" not in hub.downloads
    (folder / "unet/diffusion_pytorch_model.safetensors").unlink()
    assert distance(generated(model=str(folder)), stock_pixels(stock, **QUICK)) == 0


def test_a_component_can_be_left_out(tmp_path):
    folder = tiny.save_pipeline("StableDiffusionPipeline", tmp_path, **tiny.safety_checker(-2))
    stock = load_stock(folder)
    stock.safety_checker = None
    assert (
        distance(generated(model=str(folder), components={"safety_checker": "none"}), stock_pixels(stock, **QUICK)) == 0
    )


@pytest.mark.parametrize(
    ("name", "keys", "words"),
    [
        ("a.ckpt", ["a"], "a pickle is never read"),
        ("lora.safetensors", ["lora_unet_a.lora_up.weight"], "does not recognise the model in lora.safetensors"),
        ("fp8.safetensors", ["model.diffusion_model.a.scale_weight"], "quantised in a format that is not supported"),
        ("int8.safetensors", ["a.weight", "a.comfy_quant"], "quantised in a format that is not supported"),
        ("packed.safetensors", ["a.entropack_quant_state"], "quantised in a format that is not supported"),
    ],
)
def test_a_file_that_would_not_load_right_is_refused(tmp_path, name, keys, words):
    save_file({key: torch.ones(1) for key in keys}, tmp_path / name)
    with pytest.raises(BadSetup, match=words):
        open_model(str(tmp_path / name))


def test_a_file_that_lacks_weights_or_has_an_unread_encoder_is_refused(base, tuned, tmp_path):
    file = files.save_single_file(tuned, tmp_path / "a.safetensors")
    with pytest.raises(BadSetup, match=r"^components.unett: StableDiffusionPipeline has only"):
        open_model(str(base), components={"unett": file})
    with pytest.raises(BadSetup, match="can be only one of this model's denoisers"):
        open_model(files.save_single_file(tuned, tmp_path / "wan_low_noise.safetensors"), base_model=str(base))
    save_file({"text_encoders.new.weight": torch.ones(1)}, tmp_path / "b.safetensors")
    with pytest.raises(BadSetup, match="cannot read the text encoder"):
        open_model(str(tmp_path / "b.safetensors"), base_model=str(base))
    with pytest.raises(BadSetup, match="unet"):
        generated(model=str(base), components={"unet": str(tmp_path / "b.safetensors")})
