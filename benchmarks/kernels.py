"""Profiles a step by GPU kernel, at the released model size with random weights.

python -m benchmarks.kernels
"""

import time
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

from benchmarks.common import arguments, load_stages, settings_of
from stages.models.glm_image.flow import DenoiseRequest, quotations
from tests.support.measuring import PROMPT, show, usual_request


def kernel_times(trace: profile) -> dict[str, list[float]]:
    """Returns the milliseconds of each kernel's launches. Where kernels overlap, the time goes to the first to end."""
    times, previous_end = defaultdict(list), 0.0
    for event in sorted(trace.events(), key=lambda event: event.time_range.end):
        if event.device_type == DeviceType.CUDA:
            times[event.name].append((event.time_range.end - max(event.time_range.start, previous_end)) / 1000)
            previous_end = event.time_range.end
    return times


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
    kernels = sorted(kernel_times(trace).items(), key=lambda kernel: -sum(kernel[1]))
    busy_ms = sum(sum(times) for _, times in kernels) / units
    show(name, start_ms=start_ms, step_ms=step_ms, in_kernels_ms=busy_ms)
    for kernel, times in kernels[:lines]:
        print(f"  {sum(times) / units:8.3f} ms {len(times) / units:5.0f}x {kernel[:80]}")
    for job in jobs:
        stage.release(job)
    stage.rest()


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--stages", nargs="+", choices=("ar", "dit"), default=["ar", "dit"])
    args = parser.parse_args()
    request = usual_request(args.side)
    stages = dict(zip(args.stages, load_stages(settings_of(args), *args.stages), strict=True))
    if "ar" in stages:
        profile_stage("one AR pass, batch 1", stages["ar"], [request], skip=args.side // 128)
        profile_stage("one AR pass, batch 16", stages["ar"], [request] * 16, skip=args.side // 32, lines=8)
    if "dit" in stages:
        message = DenoiseRequest(request, np.arange(args.side**2 // 256) % 64, (), quotations(PROMPT))
        profile_stage("one denoising step", stages["dit"], [message], skip=5)


if __name__ == "__main__":
    main()
