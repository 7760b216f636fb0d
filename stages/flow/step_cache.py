"""Step caching with cache-dit's DBCache, which skips the middle blocks. Each request's CFG branch has its own state."""

from collections.abc import Generator, Sequence
from typing import Any

import torch
from cache_dit import DBCacheConfig, TaylorSeerCalibratorConfig, steps_mask
from cache_dit.caching import CachedContextManager
from torch import Tensor

from stages.cache_config import CacheConfig
from stages.flow.blocks import Lane, RunBlocks
from stages.flow.mesh import Mesh


def mask_for(config: CacheConfig, steps: int) -> list[int] | None:
    """Returns 1 for each step that must be computed. cache-dit has no mask under 8 steps, but for 4 and 6."""
    if config.scm_steps_mask_policy is None or (steps < 8 and steps not in (4, 6)):
        return None
    mask: list[int] = steps_mask(mask_policy=config.scm_steps_mask_policy, total_steps=steps)
    if config.scm_steps_policy == "static":  # cache-dit lets a static mask override the operator's limits
        stated = "max_continuous_cached_steps" in config.model_fields_set
        in_a_row = config.max_continuous_cached_steps if stated else -1
        streak = skipped = 0
        for step in range(steps):
            mask[step] |= streak == in_a_row or skipped == config.max_cached_steps
            streak, skipped = (0, skipped) if mask[step] else (streak + 1, skipped + 1)
    return mask


class BranchCache(CachedContextManager):
    def __init__(self, config: CacheConfig, steps: int, mesh: Mesh, first: int = 0) -> None:
        """`first` is the step at which the branch starts to run, so that all branches follow the same mask."""
        super().__init__()
        self.mesh, mask = mesh, mask_for(config, steps)
        own = {name for name in CacheConfig.model_fields if "taylorseer" in name or name.startswith(("scm_", "num_"))}
        settings = DBCacheConfig(
            **config.model_dump(exclude=own),
            steps_computation_mask=mask and [1, *mask[first + 1 :]],
            steps_computation_policy=config.scm_steps_policy,
            enable_separate_cfg=False,
        )
        calibrator = TaylorSeerCalibratorConfig(taylorseer_order=config.taylorseer_order)
        self.new_context(
            name="branch", cache_config=settings, calibrator_config=calibrator if config.enable_taylorseer else None
        )

    def can_skip(self, residual: Tensor) -> bool:
        """Begins a step, and decides from the first blocks' residual on the image tokens whether to skip the rest."""
        self.set_context("branch")
        self.mark_step_begin()
        if self.can_cache(residual):
            self.add_cached_step()
            return True
        self.set_Fn_buffer(residual)
        return False

    def similarity(self, before: Tensor, now: Tensor, *, threshold: float, **_: Any) -> bool:
        """Computes cache-dit's relative L1 test, reduced over only the ranks that share this branch."""
        sums = torch.stack([each.abs().sum(dtype=torch.float32) for each in (now - before, before)])
        change, size = self.mesh.sum_over_team(sums).tolist()
        return bool(threshold >= 1 or change < threshold * size)


def cached_step(
    config: CacheConfig, caches: Sequence[BranchCache], lanes: Sequence[Lane], states: list[Tensor], count: int
) -> Generator[tuple[list[Tensor], Sequence[Any], range], list[Tensor], tuple[list[Tensor], list[bool]]]:
    """One step through `count` blocks. Yields the arguments of each `RunBlocks` call, and is sent its result.

    Returns the new states, and which branches skipped the middle blocks.
    """
    first, last = config.Fn_compute_blocks, count - config.Bn_compute_blocks
    entered, states = states, (yield states, lanes, range(first))
    skips = [
        cache.can_skip(after[lane.text :] - before[lane.text :])
        for cache, lane, before, after in zip(caches, lanes, entered, states, strict=True)
    ]
    computing = [index for index, skip in enumerate(skips) if not skip]
    computed = iter((yield [states[i] for i in computing], [lanes[i] for i in computing], range(first, last)))
    for index, (cache, state) in enumerate(zip(caches, states, strict=True)):
        if skips[index]:
            states[index] = state + cache.get_Bn_buffer()
        else:
            states[index] = next(computed)
            cache.set_Bn_buffer(states[index] - state)
    return (yield states, lanes, range(last, count)), skips


class StepCache:
    def __init__(self, config: CacheConfig, steps: int, lanes: Sequence[Lane], mesh: Mesh) -> None:
        self.config, self.lanes = config, lanes
        self.caches = [BranchCache(config, steps, mesh) for _ in lanes]

    def run(self, run: RunBlocks, states: list[Tensor], count: int) -> tuple[list[Tensor], list[bool]]:
        """Drives `cached_step` to its end with `run`."""
        step = cached_step(self.config, self.caches, self.lanes, states, count)
        call = next(step)
        while True:
            result = run(*call)
            try:
                call = step.send(result)
            except StopIteration as end:
                return end.value[0], end.value[1]
