"""A trainer's weights across restarts of the server."""

import contextlib
import os
import shutil
import time
from concurrent.futures import ThreadPoolExecutor, wait

import pytest

from stagegraph.client import Client, ServerError
from stages.core.step_loop import load_stage
from stages.families import open_model
from stages.weights import retention
from stages.weights.store import Manifest, WeightStore, fresh_folder
from tests.support.api_client import GENERATIONS, QUICK, stage_status, wait_until
from tests.support.models.qwen_reference import lora, perturbed_weights, with_weights
from tests.support.servers.in_process import serve_in_process
from tests.support.speech_client import refused_param
from tests.support.trainer_client import FIELDS, KEY, SOME_WEIGHTS, check_rollout

pytestmark = pytest.mark.slow


@pytest.fixture
def trainer():
    with Client(admin_key=KEY) as client:
        yield client


@pytest.fixture
def store(tmp_path):
    (folder := tmp_path / "store").mkdir()
    return folder


@pytest.fixture
def start(qwen, trainer, store):
    """Starts a server, which the trainer's client reaches from then on."""

    @contextlib.contextmanager
    def started(folder=qwen.folder):
        with serve_in_process(model=str(folder), admin_key=KEY, weights_store=store) as api:
            trainer.http.base_url = api.base_url
            yield api

    return started


def conflict(cause="restarted"):
    return pytest.raises(ServerError, match=f"^409: weights_id: .*{cause}")


def test_a_restart_is_a_conflict_until_the_weights_are_resumed(start, trainer, qwen):
    first, second = (
        perturbed_weights(qwen.transformer, 1, SOME_WEIGHTS[:2]),
        perturbed_weights(qwen.transformer, 2, SOME_WEIGHTS[2:]),
    )
    adapter = lora(qwen.transformer, 3)
    with start():
        trainer.update_weights(first | adapter, lora_alpha=6)
    with start() as api, Client(str(api.base_url), admin_key=KEY) as other:
        with conflict():
            trainer.rollouts("a cat", **FIELDS)
        with conflict():
            trainer.update_weights(second)
        assert api.post(GENERATIONS, json=QUICK | {"weights_id": trainer.weights_id}).status_code == 409
        assert refused_param(api.post(GENERATIONS, json=QUICK | {"weights_id": "../current"})) == "weights_id"
        check_rollout(other, 0, qwen)
        assert other.update_weights(second) == 1
        with conflict():  # the same number, and other weights
            trainer.rollouts("a cat", **FIELDS)
        assert trainer.resume_weights() == 1
        check_rollout(trainer, 1, with_weights(qwen, first, (adapter, 2)))
        with conflict():
            other.rollouts("a cat", **FIELDS)
    with start():
        trainer.resume_weights()
        assert trainer.update_weights(second) == 2
        check_rollout(trainer, 2, with_weights(qwen, first | second, (adapter, 2)))


def test_lost_weights_can_be_uploaded_again(start, trainer, qwen, store):
    part, adapter = perturbed_weights(qwen.transformer, 1, SOME_WEIGHTS), lora(qwen.transformer, 3)
    with start():
        trainer.update_weights(perturbed_weights(qwen.transformer, 2, SOME_WEIGHTS) | lora(qwen.transformer, 4))
    shutil.rmtree(next(store.iterdir()))
    with start():
        with conflict("no longer has"):
            trainer.resume_weights()
        for incomplete in (part, adapter):
            with conflict():
                trainer.update_weights(incomplete)
        assert trainer.update_weights(part | adapter) == 2
        check_rollout(trainer, 2, with_weights(qwen, part, (adapter, 1)))


def test_weights_do_not_resume_on_another_checkpoint(start, trainer, qwen, tmp_path):
    adapter = lora(qwen.transformer, 3)
    with start(folder := shutil.copytree(qwen.folder, tmp_path / "model")):
        trainer.update_weights(adapter)
    with_weights(qwen, perturbed_weights(qwen.transformer, 1, SOME_WEIGHTS)).transformer.save_pretrained(
        folder / "transformer"
    )
    with start(folder):
        for attempt in (trainer.resume_weights, lambda: trainer.update_weights(adapter)):
            with conflict("another checkpoint"):
                attempt()


def test_rollouts_that_wait_behind_their_own_clients_commit_succeed(start, trainer, qwen, monkeypatch):
    with start() as api, ThreadPoolExecutor() as pool:
        trainer.update_weights(lora(qwen.transformer, 1))
        updater, adopting = api.links["dit"].stage.updater, []
        adopt = updater.adopt
        monkeypatch.setattr(updater, "adopt", lambda it: (adopting or time.sleep(adopting.append(1) or 0.5), adopt(it)))
        commit = pool.submit(trainer.update_weights, lora(qwen.transformer, 2))
        wait_until(lambda: adopting and stage_status(api))
        assert trainer.rollouts("a cat", **FIELDS).weights_version == commit.result() == 2


def test_a_stage_that_starts_while_the_model_sleeps_loads_once_it_wakes(start, trainer, qwen):
    part = perturbed_weights(qwen.transformer, 1, SOME_WEIGHTS)
    with start() as api, ThreadPoolExecutor() as pool:
        trainer.sleep()
        specs = open_model(str(qwen.folder)).stages
        loads = [pool.submit(load_stage, spec, api.links[spec.name].stage.runtime.options) for spec in specs]
        trainer.update_weights(part)
        loaded_asleep = wait(loads, 3).done
        trainer.wake()
        assert not loaded_asleep
        assert loads[1].result().updater.weights.version == 1


def test_only_stopped_servers_stores_are_swept(store):
    def left(age_s, name):
        other = WeightStore(fresh_folder(store))
        other.make_current(other.write(Manifest(id=name, version=1)))
        other.new_path().write_bytes(b"an upload that was never committed")
        os.utime(other.folder, (time.time() - age_s,) * 2)
        return other.folder

    def files():
        return [len(os.listdir(folder)) if folder.exists() else None for folder in folders]

    folders = [left(0, "live"), left(3600, "stopped"), left(3600, "resumed"), left(4 * 86_400, "expired")]
    own = retention.Retention(WeightStore(fresh_folder(store)))
    own.superseded |= {"resumed", "live"}
    own.sweep()
    own.make_room(0)
    assert files() == [3, 2, None, None]
    own.make_room(shutil.disk_usage(store).total)
    assert files() == [3, None, None, None]
