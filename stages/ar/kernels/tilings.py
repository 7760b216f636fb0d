"""How the decode matmul is tiled for each layer shape. The table is fixed, so no result depends on a timing.

Only the split-K factor sets the order of the sums. It is the same in any batch, and the tilings change no bit.
"""

from dataclasses import dataclass

# When a program lets the next kernel start. An early start hides more of that kernel's latency, but its programs may
# then crowd on the few multiprocessors that have room.
AT_END, AFTER_WAIT, AT_START = range(3)

SMALL_BATCH = 8  # the most tokens that use a layer's `small` tiling


@dataclass(frozen=True)
class Tiling:
    rows: int  # weight rows for each program
    block: int  # the block size along K
    warps: int
    stages: int  # software pipelining stages
    launch_next: int
    preload: bool = False  # whether the pipeline fills with weights while the previous kernel still runs


@dataclass(frozen=True)
class LayerTiling:
    splits: int  # the split-K factor, so that a layer with few outputs still fills the GPU
    small: Tiling
    large: Tiling


# In a large batch, 8-bit weights take two warps. With four, Triton would pick WGMMA, which adds in another order.
_SMALL_8_BIT, _LARGE_8_BIT = Tiling(64, 256, 4, 3, AFTER_WAIT, True), Tiling(64, 128, 2, 4, AFTER_WAIT)

# By (outputs, inputs, bytes of a weight), in the order QKV, output, gate/up, down. Tuned together on an H200.
TUNED = {
    # GLM-Image
    (4608, 4096, 2): LayerTiling(3, Tiling(64, 128, 4, 4, AT_END), Tiling(64, 128, 4, 4, AT_START)),
    (4096, 4096, 2): LayerTiling(6, Tiling(64, 256, 4, 3, AT_START, True), Tiling(64, 128, 4, 3, AT_START)),
    (27392, 4096, 2): LayerTiling(1, Tiling(128, 128, 8, 4, AFTER_WAIT, True), Tiling(64, 128, 4, 4, AT_END)),
    (4096, 13696, 2): LayerTiling(6, Tiling(64, 128, 4, 5, AT_END, True), Tiling(64, 128, 4, 3, AT_END)),
    (4608, 4096, 1): LayerTiling(4, _SMALL_8_BIT, _LARGE_8_BIT),
    (4096, 4096, 1): LayerTiling(6, _SMALL_8_BIT, _LARGE_8_BIT),
    (27392, 4096, 1): LayerTiling(1, Tiling(32, 256, 2, 4, AT_START, True), _LARGE_8_BIT),
    (4096, 13696, 1): LayerTiling(8, _SMALL_8_BIT, _LARGE_8_BIT),
    # Qwen2.5-7B, and then its head
    (4608, 3584, 2): LayerTiling(3, Tiling(64, 256, 4, 3, AT_START, True), Tiling(64, 128, 4, 4, AT_END)),
    (3584, 3584, 2): LayerTiling(4, Tiling(32, 256, 2, 4, AT_END, True), Tiling(64, 128, 4, 4, AFTER_WAIT)),
    (37888, 3584, 2): LayerTiling(1, Tiling(64, 128, 4, 3, AT_END, True), Tiling(64, 128, 4, 3, AT_START)),
    (3584, 18944, 2): LayerTiling(7, Tiling(64, 128, 4, 4, AFTER_WAIT), Tiling(64, 128, 4, 3, AT_END)),
    (152064, 3584, 2): LayerTiling(1, Tiling(64, 256, 4, 3, AT_END, True), Tiling(64, 128, 4, 4, AT_END)),
    # Qwen3-TTS's talker, at 1.7B
    (4096, 2048, 2): LayerTiling(4, Tiling(32, 256, 2, 4, AT_START, True), Tiling(64, 128, 4, 4, AFTER_WAIT)),
    (2048, 2048, 2): LayerTiling(3, Tiling(32, 256, 2, 4, AT_START, True), Tiling(64, 128, 4, 4, AT_END)),
    (12288, 2048, 2): LayerTiling(1, Tiling(32, 256, 2, 4, AT_START, True), Tiling(64, 128, 4, 4, AT_START)),
    (2048, 6144, 2): LayerTiling(8, Tiling(64, 256, 4, 3, AFTER_WAIT, True), Tiling(64, 128, 4, 4, AT_END)),
    # Its code predictor
    (4096, 1024, 2): LayerTiling(4, Tiling(64, 128, 4, 5, AFTER_WAIT, True), Tiling(64, 128, 4, 4, AT_END)),
    (1024, 2048, 2): LayerTiling(8, Tiling(64, 256, 4, 4, AT_START, True), Tiling(64, 128, 4, 6, AFTER_WAIT)),
    (6144, 1024, 2): LayerTiling(1, Tiling(64, 256, 4, 7, AFTER_WAIT, True), Tiling(64, 128, 4, 6, AT_START)),
    (1024, 3072, 2): LayerTiling(8, Tiling(64, 128, 4, 3, AFTER_WAIT, True), Tiling(64, 128, 4, 6, AT_END)),
}


def layer_tiling(n: int, k: int, weight_bytes: int) -> LayerTiling:
    if tuned := TUNED.get((n, k, weight_bytes)):
        return tuned
    splits = max(1, min(16384 // n, k // 512))  # about 256 programs
    if weight_bytes == 1:
        return LayerTiling(splits, _SMALL_8_BIT, _LARGE_8_BIT)
    small = Tiling(64, 256, 4, 3, AT_END, True) if splits > 1 else Tiling(64, 128, 4, 4, AT_END, True)
    return LayerTiling(splits, small, Tiling(64, 128, 4, 4, AT_END))
