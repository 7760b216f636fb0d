"""Input to a running job, on Ray Serve."""

import subprocess
import sys

from tests.support.paths import ROOT
from tests.support.servers.ray_serve import local_cluster

DRIVER = "import asyncio, tests.e2e.test_job_inputs as test; asyncio.run(test.scenario())"


async def scenario():
    """In a process of its own, since a process can be the driver of only one cluster."""
    import asyncio
    import os
    import signal
    from types import SimpleNamespace

    import pytest
    import ray
    from ray import serve

    from graph.runtime.stage_client import Retries, StageClient
    from graph.serve.handle import ServeStageHandle
    from graph.serve.replica import StageReplica
    from stages.contract import StageOptions
    from tests.support.summing_stage import SPEC, Dialogue

    ray.init()
    serve.start(proxy_location="Disabled")
    options = {"num_replicas": 2, "max_ongoing_requests": 100, "ray_actor_options": {"num_cpus": 0}}
    deployment = serve.deployment(name="sum", graceful_shutdown_timeout_s=100, **options)(StageReplica)
    handle = serve.run(deployment.bind("m/sum", SPEC, StageOptions(None), None), route_prefix=None)
    request = SimpleNamespace(model_name="m", id="r1", key_name="ann", deadline=None, trace=None)

    for grpc in (True, False):
        stage = ServeStageHandle("m/sum", handle, grpc=grpc)
        client = StageClient({"sum": stage}, 0, lambda _: None, Retries(2), request)
        calls = [Dialogue(client, 100 * index) for index in range(16)]
        assert await asyncio.gather(*(call.ask(1) for call in calls)) == [100 * index + 1 for index in range(16)]
        assert (await Dialogue(client).ask("who"))[1].key_name == "ann"
        with pytest.raises(KeyError):
            await Dialogue(client).ask(KeyError())
        with pytest.raises(RuntimeError, match="stage m/sum failed: TypeError"):
            await Dialogue(client).ask("text")
        assert await Dialogue(client).ask("stop") is None
        if grpc:
            await client.aclose()
            while sum(each.running for each in await stage.replicas()):
                await asyncio.sleep(0.1)

    replicas = await stage.replicas()
    assert [each.running > 1 for each in replicas] == [True, True]
    os.kill(replicas[0].pid, signal.SIGKILL)
    assert await asyncio.gather(*(call.ask(2) for call in calls)) == [100 * index + 3 for index in range(16)]

    # Replicas that drain are out of Serve's router, and their jobs must still get their input.
    serve.delete("default", _blocking=False)
    while await stage.replicas():
        await asyncio.sleep(0.1)
    assert await asyncio.gather(*(call.ask(3) for call in calls)) == [100 * index + 6 for index in range(16)]
    assert await asyncio.gather(*(call.ask(None) for call in calls)) == [None] * 16
    await client.aclose()


def test_input_reaches_the_replica_of_its_job_and_is_replayed_after_a_kill():
    with local_cluster() as cluster:
        subprocess.run([sys.executable, "-c", DRIVER], cwd=ROOT, env=cluster.environment, check=True, timeout=240)
