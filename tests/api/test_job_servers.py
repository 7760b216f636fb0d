"""Jobs stay found when a server's models, port or keys change, and servers that share a store keep apart."""

import contextlib
import json
import sqlite3
import time

import pytest

from stagegraph.__main__ import main
from tests.support.api_client import wait_until
from tests.support.jobs_client import (
    JOB_FIELDS,
    create_job,
    job_content,
    job_ids,
    job_status,
    run_counts,
    wait_for_job,
    with_key,
)
from tests.support.servers.killable import ingress
from tests.support.servers.ray_serve import free_port
from tests.support.videos import VIDEOS
from tests.support.voice_store import put_voice, voice_names, voices_of

pytestmark = pytest.mark.slow


def change_rows(folder, statement):
    (path,) = folder.rglob("jobs.sqlite")
    with contextlib.closing(sqlite3.connect(path, timeout=30)) as db:
        db.executescript(statement)


@pytest.mark.parametrize(
    "change",
    [{"name": "stand-in/"}, {"checkpoints": {"added": "other", "stand-in": "stand-in"}}, {"results_store": "moved"}],
    ids=["name", "model added", "results_store"],
)
def test_jobs_are_found_listed_and_run_after_a_change(tmp_path, change):
    with ingress(tmp_path) as api:
        done, waiting = (
            create_job(api, "done"),
            wait_for_job(api, create_job(api, "wait", seed=1, **JOB_FIELDS[3]), "in_progress"),
        )
        video = job_content(api, done)
    (tmp_path / "go").touch()
    with ingress(tmp_path, **{k: str(tmp_path / v) if k == "results_store" else v for k, v in change.items()}) as api:
        assert (job_ids(api), job_content(api, done)) == ([done["id"], waiting["id"]], video)
        assert (
            job_content(api, waiting)
            == api.post(f"{VIDEOS}/sync", json={"prompt": "wait", "seed": 1, **JOB_FIELDS[3]}).content
        )
        api.delete(f"{VIDEOS}/{done['id']}").raise_for_status()
        assert not list(tmp_path.rglob(f"{done['id']}*"))


def test_two_servers_of_one_model_keep_their_lists_in_any_order(tmp_path):
    ports = [free_port(), free_port()]
    with ingress(tmp_path, ports[0]) as first, ingress(tmp_path, ports[1]) as second:
        jobs = [wait_for_job(api, create_job(api, "a")) for api in (first, second)]
        assert (job_ids(first), job_ids(second)) == ([jobs[0]["id"]], [jobs[1]["id"]])
    with ingress(tmp_path, ports[1]) as second:
        assert job_ids(second) == [jobs[1]["id"]]
        assert job_status(second, jobs[0]) == "completed"
        with ingress(tmp_path) as first_on_a_new_port:
            assert job_ids(first_on_a_new_port) == [jobs[0]["id"]]


def test_a_server_gets_its_list_back_from_one_that_first_started_while_it_was_down(tmp_path):
    with ingress(tmp_path, port := free_port()) as first:
        early = wait_for_job(first, create_job(first, "a"))
    with ingress(tmp_path) as second:
        late = wait_for_job(second, create_job(second, "b"))
        with ingress(tmp_path, port) as first:
            assert (job_ids(first), job_ids(second)) == ([early["id"]], [late["id"]])


@pytest.mark.parametrize("named", [False, True])
def test_a_job_runs_only_on_its_checkpoint_whatever_the_name(tmp_path, named):
    store = {"database": str(tmp_path / "jobs.sqlite")} if named else {}
    with ingress(tmp_path, **store) as api:
        job = wait_for_job(api, create_job(api, "wait"), "in_progress")
    (tmp_path / "go").touch()
    with ingress(tmp_path, **store, checkpoints={"stand-in": "other"}) as api:
        time.sleep(0.6)  # longer than a lease
        wait_for_job(api, create_job(api, "later"))
        assert (job_status(api, job), run_counts(tmp_path)["wait"]) == ("in_progress", 1)
    with ingress(tmp_path, **store, checkpoints={"third": "third"}) as api:
        assert job_ids(api) == []
    with ingress(tmp_path, **store, name="renamed") as api:
        wait_for_job(api, job)


def test_any_server_sweeps_the_whole_store_and_ends_jobs_that_none_can_run(tmp_path):
    def stored():
        return [path.read_bytes() for path in (*tmp_path.glob("data/**/*.*"), *tmp_path.glob("results/*"))]

    with ingress(tmp_path, results_store=str(tmp_path / "results")) as api:
        wait_for_job(api, create_job(api, "a private prompt"))
        abandoned = wait_for_job(api, create_job(api, "wait", **JOB_FIELDS[3]), "in_progress")
    change_rows(tmp_path, "UPDATE stagegraph_jobs SET expires_at = expires_at - 90000, runnable_at = 0")
    change_rows(tmp_path, "UPDATE stagegraph_files SET expires_at = expires_at - 90000")
    assert any(b"a private prompt" in data for data in stored())
    with ingress(tmp_path, checkpoints={"other": "other"}) as api:
        assert "checkpoint for 30 days" in wait_for_job(api, abandoned, "failed")["error"]["message"]
        wait_for_job(api, create_job(api, "its end starts a sweep"))
        wait_until(lambda: not list(tmp_path.glob("results/*")), 10)
    assert not any(b"a private prompt" in data for data in stored())


def test_the_first_key_keeps_the_jobs_made_with_no_keys(tmp_path, shared):
    with ingress(tmp_path, **shared) as api:
        job = wait_for_job(api, create_job(api, "a"))
    for keys in (["ann", "bob"], ["bob", "ann"]):
        with ingress(tmp_path, **shared, api_keys=keys) as api:
            assert (job_ids(with_key(api, "bob")), job_status(api, job)) == ([], 404)
            assert (job_ids(with_key(api, "ann")), job_status(api, job)) == ([job["id"]], "completed")


def test_a_first_key_takes_nothing_from_a_running_server_with_no_keys(tmp_path):
    with ingress(tmp_path) as without:
        job = wait_for_job(without, create_job(without, "a"))
        with ingress(tmp_path, api_keys="ann") as keyed:
            assert (job_ids(with_key(keyed, "ann")), job_status(keyed, job), job_ids(without)) == ([], 404, [job["id"]])
    with ingress(tmp_path, api_keys="ann", checkpoints={"other": "other"}) as keyed:
        assert job_status(with_key(keyed, "ann"), job) == "completed"


def test_a_name_carries_jobs_to_a_new_secret(tmp_path, shared):
    with ingress(tmp_path, **shared, api_keys=["old"]) as api:
        job = wait_for_job(with_key(api, "old"), create_job(api, "a"))
    with ingress(tmp_path, **shared, api_keys=[{"name": "ann", "key": "old"}]) as api:
        assert job_ids(with_key(api, "old")) == [job["id"]]
    with ingress(tmp_path, **shared, api_keys=["old", {"name": "ann", "key": "new"}]) as api:
        assert (job_ids(with_key(api, "old")), job_status(api, job)) == ([], 404)
        assert (job_ids(with_key(api, "new")), job_status(api, job)) == ([job["id"]], "completed")
    assert "no key for the owner" not in (tmp_path / "log").read_text()


def test_a_name_carries_voices_and_a_secret_keeps_them_through_a_change_of_name(tmp_path):
    put_voice(tmp_path, ["one"], "one", "first")
    assert voice_names(tmp_path, [{"name": "ann", "key": "one"}], "one") == ["first"]
    put_voice(tmp_path, [{"name": "ann", "key": "one"}, "two"], "two", "second")
    assert voice_names(tmp_path, [{"name": "ann", "key": "two"}, "one"], "one") == []
    for keys in ([{"name": "ann", "key": "two"}], [{"name": "anna", "key": "two"}], ["two"]):
        assert voice_names(tmp_path, keys, "two") == ["first", "second"]
    assert voice_names(tmp_path, [{"name": "bob", "key": "three"}], "three") == []
    swapped = [{"name": "bob", "key": "two"}, {"name": "anna", "key": "three"}]
    assert [voice_names(tmp_path, swapped, secret) for secret in ("two", "three")] == [[], ["first", "second"]]


def test_data_whose_key_is_gone_is_reported_and_one_command_assigns_it(tmp_path, shared, monkeypatch, capsys):
    def assign(*words):
        code = main(["assign", *words, *(f"{key}={value}" for key, value in shared.items())])
        return code, "".join(capsys.readouterr())

    voices, keys = tmp_path / "data/stagegraph/voices", ["bob-sesame", {"name": "ann", "key": "new-sesame"}]
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "data"))
    monkeypatch.setenv("STAGEGRAPH_API_KEYS", json.dumps(keys))
    with ingress(tmp_path, **shared, api_keys=["old-sesame", "bob-sesame"]) as api:
        lost, bobs = (wait_for_job(with_key(api, key), create_job(api, "a")) for key in ("old-sesame", "bob-sesame"))
    put_voice(voices, ["old-sesame"], "old-sesame", "lost")
    with ingress(tmp_path, **shared, api_keys=keys) as api:
        assert job_ids(with_key(api, "new-sesame")) == []
        owner, counts = assign()[1].splitlines()[0].split(": ")
        assert counts == "1 job and 1 voice"
        log = wait_until(
            lambda: (text := (tmp_path / "log").read_text()).count(f"assign --from {owner}") == 2 and text, 10
        )
        assert "sesame" not in log
        assert assign("--to", "nobody")[0] == assign("--to", "ann", "--from", "nobody")[0] == 1
        assert assign("--to", "ann") == (0, "Assigned 1 job and 1 voice.\n")
        assert (job_ids(api), job_ids(with_key(api, "bob-sesame"))) == ([lost["id"]], [bobs["id"]])
    assert [voice_names(voices, keys, secret) for secret in ("new-sesame", "bob-sesame")] == [["lost"], []]
    assert assign() == (0, "All jobs and voices have their keys.\n")


def test_assigning_overwrites_no_voice(tmp_path, capsys):
    for secret, name, value in (("old", "same", 1), ("old", "other", 1), ("new", "same", 2)):
        put_voice(tmp_path, [secret], secret, name, value)
    command = ["assign", "--to", "1", f"voices_dir={tmp_path}", "api_keys=new"]
    assert (main(command), "names of 1 more" in capsys.readouterr().err) == (1, True)
    store, key = voices_of(tmp_path, ["new"], "new")
    assert [store.get(key, name, 24_000).embedding[0] for name in ("same", "other")] == [2, 1]
    store.delete(key, "same")
    assert (main(command), store.get(key, "same", 24_000).embedding[0]) == (0, 1)
