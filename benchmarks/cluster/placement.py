"""Deploys stages that only sleep on real Ray with logical GPUs, and checks the GPU ids that Ray gives their replicas.

Each case starts, scales its denoisers up if the plan lets them, and has two replicas killed. After each step every
replica must run, and may share its GPU only with the stages that the log names. No GPU may be idle while two heavy
stages share one.
The deployments are those that a server builds. The ingress is left out, which saves a process for each case.
"""

import argparse
import asyncio
import collections
import contextlib
import dataclasses
import itertools
import json
import logging
import os
import signal
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import ray
from ray import serve

from graph.config.load import load_config
from graph.deploy.builder import stage_deployment
from graph.deploy.gpus import find_gpus
from graph.deploy.plan import Plan, plan_stages
from graph.runtime.served_models import ServedModels
from graph.serve import forking
from graph.serve.environment import replica_environment
from graph.serve.handle import ServeStageHandle
from stages.messages import ImageRequest, ReplicaState, Sampling
from stages.sizes import Frame, Size
from tests.support.servers import sleeping_stages
from tests.support.servers.ray_serve import Process, local_cluster

# the placement weights of each family's three stages
WEIGHTS = {"glm": (23, 16, 6), "qwen": (16, 41, 4), "tts": (10, 2, 3)}
SCALING = {"look_back_period_s": 1, "upscale_delay_s": 0, "downscale_delay_s": 3600, "target_backlog_s": 0.01}
STEP_TIMEOUT_S = 400  # a dozen replicas start at once, which takes minutes on one slow core
DIT = "0/dit"  # the models are served under their indices
RESULT = "RESULT "


def served(names: Sequence[str]) -> ServedModels:
    [model] = sleeping_stages.served(dit_step_s=0.1).models.values()
    models = {}
    for index, name in enumerate(names):
        pairs = zip(model.stages, WEIGHTS[name], strict=True)
        stages = tuple(dataclasses.replace(spec, weight=weight, feeds=None) for spec, weight in pairs)
        models[str(index)] = dataclasses.replace(model, stages=stages)
    return ServedModels(models, sections={name: index for index, name in enumerate(models)})


def planned(names: Sequence[str], denoisers: int) -> dict[str, Plan]:
    """Plans a case. Autoscaling adds the last denoiser replica, unless the plan would not let the stage grow."""
    scaling = {"initial_replicas": max(1, denoisers - 1), "max_replicas": denoisers, **SCALING}
    for dit in ({"autoscaling_config": scaling}, {"num_replicas": denoisers}):
        sections = [{"model": name, "stages": {} if index else {"dit": dit}} for index, name in enumerate(names)]
        plans = plan_stages(load_config({"models": sections}), served(names), find_gpus(None))
        if plans[1].config.max_replicas == denoisers:
            break
    return {each.address: each for each in plans}


def violations(plans: Mapping[str, Plan], replicas: Mapping[str, Sequence[ReplicaState]], gpus: int) -> Iterator[str]:
    heaviest = max(each.spec.weight for each in plans.values())
    complete = all(len(replicas[name]) == each.config.max_replicas for name, each in plans.items())
    used = by_gpu(replicas)
    for names in used:
        heavy = [name for name in names if complete or 2 * plans[name].spec.weight > heaviest]
        if len(heavy) > 1 and len(used) < gpus:
            yield f"{names} share a GPU while {gpus - len(used)} are idle"
        for name, other in itertools.permutations(names, 2):
            if other not in plans[name].placement.neighbours:
                yield f"{name} is beside {other}, and the log says: {plans[name].placement.where}"


def by_gpu(replicas: Mapping[str, Sequence[ReplicaState]]) -> list[list[str]]:
    gpus = collections.defaultdict(list)
    for name, states in replicas.items():
        for state in states:
            [gpu] = state.gpus
            gpus[state.node, gpu].append(name)
    return [names for _, names in sorted(gpus.items())]


async def run_case(names: Sequence[str], denoisers: int, gpus: int) -> dict[str, Any]:
    plans, result = planned(names, denoisers), dict[str, Any](faults=[], steps={})
    counts = {name: each.config.initial_replicas for name, each in plans.items()}
    targets = []
    for each in plans.values():
        deployment = stage_deployment(each).options(graceful_shutdown_timeout_s=0, health_check_period_s=0.5)
        targets.append(serve.RunTarget(deployment.bind([each.hosted], {}), each.deployment, route_prefix=None))

    async def check(step: str, dead: Sequence[int] = ()) -> dict[str, list[ReplicaState]]:
        deadline, replicas = time.monotonic() + STEP_TIMEOUT_S, dict[str, list[ReplicaState]]()
        while (found := {name: len(states) for name, states in replicas.items()}) != counts:
            if time.monotonic() > deadline:
                raise TimeoutError(f"after the {step}, {found} run of {counts}")
            await asyncio.sleep(0.5)
            for name in (name for name in plans if found.get(name) != counts[name]):
                replicas[name] = [each for each in await stage_handles[name].replicas() if each.pid not in dead]
        result["steps"][step] = " | ".join(map(" ".join, by_gpu(replicas)))
        result["faults"] += [f"after the {step}, {fault}" for fault in violations(plans, replicas, gpus)]
        return replicas

    try:
        handles = serve.run_many(targets, wait_for_applications_running=False)
        stage_handles = {name: ServeStageHandle(name, handle) for name, handle in zip(plans, handles, strict=True)}
        replicas = await check("start")
        if counts[DIT] < denoisers:
            counts[DIT] = denoisers
            with backlog(stage_handles[DIT], denoisers):
                replicas = await check("scale-up")
        others = [name for name in plans if name != DIT]
        killed_pids = [replicas[DIT][gpus % denoisers].pid, replicas[others[denoisers % len(others)]][0].pid]
        for pid in killed_pids:
            os.kill(pid, signal.SIGKILL)
        await check("kill", killed_pids)
    except TimeoutError as error:
        result["faults"].append(str(error))
    finally:
        await asyncio.gather(*(asyncio.to_thread(serve.delete, each.deployment) for each in plans.values()))
    return result


@contextlib.contextmanager
def backlog(handle: ServeStageHandle, calls: int) -> Iterator[None]:
    frame = Frame(Size(1024, 1024), Size(1024, 1024))
    request = ImageRequest(prompt="a", frame=frame, seed=0, steps=10_000, guidance=1.0, sampling=Sampling(1.0))

    async def call() -> None:
        async for _ in handle.submit((request, b"")):
            pass

    tasks = [asyncio.create_task(call()) for _ in range(calls)]
    try:
        yield
    finally:
        for task in tasks:
            task.cancel()


async def run_cases(cases: Sequence[tuple[Sequence[str], int]], gpus: int) -> None:
    """Runs one cluster's cases. Each cluster needs its own process, since a process can be only one Ray's driver."""
    forks = forking.start(["graph.serve.replica", sleeping_stages.__name__], os.environ)  # imports are most of a case
    ray.init(namespace="serve", log_to_driver=False, runtime_env=forks and forks.runtime_env(stages=False))
    serve.start(proxy_location="Disabled")
    logging.getLogger("ray.serve").setLevel(logging.ERROR)
    for names, denoisers in cases:
        began, result = time.monotonic(), await run_case(names, denoisers, gpus)
        result |= {"case": f"{'+'.join(names)}, {denoisers} denoiser(s)", "s": round(time.monotonic() - began)}
        print(RESULT + json.dumps(result), flush=True)


def run_cluster(nodes: Sequence[int], cases: Sequence[tuple[Sequence[str], int]]) -> int:
    """Prints each case as it ends, and returns the number that passed."""
    passed = shown = 0
    with local_cluster(*nodes, **replica_environment()) as cluster:
        command = [sys.executable, "-m", "benchmarks.cluster.placement", "--driver", json.dumps([cases, sum(nodes)])]
        cluster.nodes.append(driver := Process(command, cluster.environment, cluster.home / "driver.log"))
        while shown < len(cases):
            time.sleep(1)
            ended, lines = driver.popen.poll() is not None, driver.log.read_text().split("\n")[:-1]
            results = [json.loads(line.removeprefix(RESULT)) for line in lines if line.startswith(RESULT)]
            for result in results[shown:]:
                verdict = "; ".join(result["faults"]) or "ok"
                steps = f"{', '.join(result['steps'])}: {[*result['steps'].values(), ''][len(result['steps']) - 1]}"
                print(f"GPUs {list(nodes)}, {result['case']}, {result['s']} s: {verdict} ({steps})", flush=True)
                passed, shown = passed + (not result["faults"]), shown + 1
            if ended and shown < len(cases):
                print(f"GPUs {list(nodes)}: the driver stopped", *lines[-40:], sep="\n", flush=True)
                break
    return passed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gpus", type=int, nargs="+", default=range(1, 9))
    parser.add_argument("--denoisers", type=int, nargs="+", default=range(1, 9))
    parser.add_argument("--models", nargs="+", default=["qwen", "glm+tts"], help=f"of {', '.join(WEIGHTS)}; + joins")
    parser.add_argument("--nodes", type=int, default=1, help="over which the GPUs are spread, beside a head with none")
    parser.add_argument("--parallel", type=int, default=1, help="clusters to run side by side")
    parser.add_argument("--driver", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.driver:
        return asyncio.run(run_cases(*json.loads(args.driver)))
    os.environ.pop("CUDA_VISIBLE_DEVICES", None)  # Ray would allow no more GPUs than it names; none is ever opened
    cases = [(names.split("+"), count) for count in args.denoisers for names in args.models]
    if len(args.models) == 2:  # so that two clusters for one number of GPUs have equal work
        cases = [cases[index ^ (index // 2 % 2)] for index in range(len(cases))]
    parts = min(len(cases), max(1, args.parallel // len(args.gpus)))
    clusters = [
        ([count for node in range(args.nodes) if (count := (gpus + node) // args.nodes)], cases[part::parts])
        for gpus in args.gpus
        for part in range(parts)
    ]
    began, total = time.monotonic(), len(cases) * len(args.gpus)
    with ThreadPoolExecutor(args.parallel) as pool:
        passed = sum(pool.map(run_cluster, *zip(*clusters, strict=True)))
    print(f"{passed} of {total} cases passed in {time.monotonic() - began:.0f} s")
    sys.exit(passed < total)


if __name__ == "__main__":
    main()
