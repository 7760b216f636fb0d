"""Profiles a step by GPU kernel, at the released model size with random weights.

python -m benchmarks.kernels
"""

import time
from collections.abc import Sequence
from typing import Any

import numpy as np
from torch.profiler import ProfilerActivity, profile

from benchmarks.common import arguments, load_stages, settings_of
from stages.models.glm_image.flow import DenoiseRequest, quotations
from tests.support.measuring import PROMPT, show, usual_request


def profile_stage(name: str, stage: Any, messages: Sequence[Any], *, skip: int, lines: int = 14) -> None:
    """Times five steps after the first `skip`, then lists the kernels of one more."""
    stage.wake()
    jobs = [stage.open(message) for message in messages]
    began = time.perf_counter()
    for job in jobs:
        stage.start(job)
    stage.runtime.synchronize()
    start_ms = 1000 * (time.perf_counter() - began)
    for _ in range(skip):
        stage.step(jobs)

    def passes() -> int:
        return int(stage.engine.passes if hasattr(stage, "engine") else jobs[0].done)

    began, done = time.perf_counter(), passes()
    for _ in range(5):
        stage.step(jobs)
    units = (passes() - done) / 5
    step_ms = 1000 * (time.perf_counter() - began) / 5 / units
    with profile(activities=[ProfilerActivity.CUDA if stage.runtime.gpu else ProfilerActivity.CPU]) as trace:
        stage.step(jobs)
    kernels = sorted(trace.key_averages(), key=lambda kernel: -kernel.self_device_time_total)
    busy_ms = sum(kernel.self_device_time_total for kernel in kernels) / 1000 / units
    show(name, start_ms=start_ms, step_ms=step_ms, in_kernels_ms=busy_ms)
    for kernel in kernels[:lines]:
        print(
            f"  {kernel.self_device_time_total / 1000 / units:8.3f} ms {kernel.count / units:5.0f}x {kernel.key[:80]}"
        )
    for job in jobs:
        stage.release(job)
    stage.rest()


def main() -> None:
    args = arguments(__doc__).parse_args()
    request = usual_request(args.side)
    ar, dit = load_stages(settings_of(args), "ar", "dit")
    profile_stage("one AR pass, batch 1", ar, [request], skip=args.side // 128)
    profile_stage("one AR pass, batch 16", ar, [request] * 16, skip=args.side // 32, lines=8)
    prior = np.arange(args.side**2 // 256) % 64
    profile_stage("one denoising step", dit, [DenoiseRequest(request, prior, (), quotations(PROMPT))], skip=5)


if __name__ == "__main__":
    main()
