"""Attention for Hopper in bfloat16 or in 8 bits, after FlashAttention-3, in Triton's lower-level dialect Gluon.

A program has three groups of warps. One copies tiles of keys and values to shared memory. The other two take 64
queries each, so that the tensor cores work for one while the other computes its softmax. Plain Triton runs all warps
in step, which leaves the tensor cores idle during the softmax. `attention.imitate_fp8` describes the 8-bit formats.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from stages.flow import attention

TILE = tl.constexpr(attention.TILE)
SAMPLE = tl.constexpr(attention.SAMPLE)
ROWS = tl.constexpr(64)  # the queries of one group of warps
ROUNDER = tl.constexpr(1.5 * 2**23)  # adding this leaves a float's nearest integer in its low bits
LOG2_E = tl.constexpr(1.4426950408889634)
_barrier = getattr(gl, "barrier", None) or gl.thread_barrier  # renamed in Triton 3.7


@triton.jit(do_not_specialize=["length"])
def _quantize_tiles(
    k: tl.tensor, v: tl.tensor, k8: tl.tensor, v8: tl.tensor, scales: tl.tensor,
    length: int, k_stride: int, v_stride: int, D: tl.constexpr,
) -> None:  # fmt: skip
    """One head's tile of keys, (TILE, D), and of values, (D, TILE): fp8 matmuls take no transposed operand."""
    head, first = tl.program_id(0), tl.program_id(1).to(tl.int64) * TILE
    slot = head * tl.num_programs(1) + tl.program_id(1)
    i, d = tl.arange(0, TILE)[:, None], tl.arange(0, D)[None, :]
    sample = (tl.arange(0, SAMPLE)[:, None] * length // SAMPLE).to(tl.int64)
    centre = tl.sum(tl.load(k + sample * k_stride + head * D + d).to(tl.float32), 0)[None, :] / SAMPLE
    keys = tl.load(k + (first + i) * k_stride + head * D + d, first + i < length, 0.0).to(tl.float32)
    keys = tl.where(first + i < length, keys - centre, 0.0)
    step = tl.maximum(tl.max(tl.abs(keys)), 1e-12) / 127
    tl.store(k8 + (slot * TILE + i) * D + d, (keys * (1 / step) + ROUNDER).to(tl.int32, bitcast=True).to(tl.int8))
    tl.store(scales + 2 * slot, step)
    rows = first + (i & ~14) + ((i & 2) << 2) + ((i & 12) >> 1)  # the order of the weights that `_pack` returns
    values = tl.load(v + rows * v_stride + head * D + d, rows < length, 0.0).to(tl.float32)
    step = tl.maximum(tl.max(tl.abs(values)), 1e-12) / 448
    tl.store(v8 + (slot * D + d) * TILE + i, (values * (1 / step)).to(tl.float8e4nv))
    tl.store(scales + 2 * slot + 1, step)


@gluon.jit
def _new_ring(source: tma.tensor_descriptor, STAGES: gl.constexpr) -> gl.tuple:
    """A ring buffer of tiles in shared memory, with barriers that say when each is full and when it is free.

    Allocate no barrier that goes unused. The compiler gives its memory to other data, which then comes out wrong now
    and then when processes share the GPU.
    """
    SHAPE: gl.constexpr = source.block_type.shape
    tiles = gl.allocate_shared_memory(source.dtype, [STAGES, SHAPE[0], SHAPE[1]], source.layout)
    full = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    free = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    for stage in gl.static_range(STAGES):
        mbarrier.init(full.index(stage), count=1)
        mbarrier.init(free.index(stage), count=2)
    return tiles, full, free


@gluon.jit
def _fill(ring: gl.tuple, count: int, source: tma.tensor_descriptor, row: int, column: int) -> None:
    tiles, full, free = ring
    stage = count % tiles.shape[0]
    mbarrier.wait(free.index(stage), (count // tiles.shape[0] & 1) ^ 1)
    mbarrier.expect(full.index(stage), source.block_type.nbytes)
    tma.async_copy_global_to_shared(source, [row, column], full.index(stage), tiles.index(stage))


@gluon.jit
def _await(ring: gl.tuple, count: int) -> None:
    mbarrier.wait(ring[1].index(count % ring[0].shape[0]), count // ring[0].shape[0] & 1)


@gluon.jit
def _release(ring: gl.tuple, count: int) -> None:
    mbarrier.arrive(ring[2].index(count % ring[0].shape[0]))


@gluon.jit
def _copy_tiles(
    k: tma.tensor_descriptor, v: tma.tensor_descriptor, keys: gl.tuple, values: gl.tuple, sizes: gl.tuple,
    FP8: gl.constexpr,
) -> None:  # fmt: skip
    """A head's tiles come last to first, so only the first to arrive needs a mask."""
    queries, length, heads = sizes
    D: gl.constexpr = keys[0].shape[2]
    tiles, blocks, count = gl.cdiv(length, TILE), gl.cdiv(queries, 2 * ROWS), 0
    for work in range(gl.program_id(0), blocks * heads, gl.num_programs(0)):
        for done in range(tiles):
            head, tile = work // blocks, tiles - 1 - done
            if FP8:
                _fill(keys, count, k, (head * tiles + tile) * TILE, 0)
                _fill(values, count, v, (head * tiles + tile) * D, 0)
            else:
                _fill(keys, count, k, tile * TILE, head * D)
                _fill(values, count, v, tile * TILE, head * D)
            count += 1


@gluon.jit
def _begin_scores(q: gl.shared_memory_descriptor, keys: gl.tuple, count: int, unused: gl.tensor) -> gl.tensor:
    tile = keys[0].index(count % keys[0].shape[0])
    return hopper.warpgroup_mma(q, tile.permute((1, 0)), unused, use_acc=False, is_async=True)


@gluon.jit
def _softmax(scores: gl.tensor, scale: gl.tensor, peak: gl.tensor, total: gl.tensor) -> gl.tuple:
    """A step of the online softmax, in base 2. The weights are at most 256, to use the range of fp8."""
    higher = gl.maximum(peak, gl.max(scores, 1) * scale)
    weights, decay = gl.exp2(scores * scale[:, None] + (8.0 - higher)[:, None]), gl.exp2(peak - higher)
    return weights, decay, higher, total * decay + gl.sum(weights, 1)


@gluon.jit
def _pack(weights: gl.tensor, OUT: gl.constexpr, FP8: gl.constexpr) -> gl.tensor:
    """Rounds the weights for `_begin_sum`.

    In fp8, each 16 keys are reordered so that every weight stays in its thread. Each four then go in one int32, as
    the compiler would otherwise split them into bytes at the end of a loop, and join them again at its start.
    """
    if FP8:
        x = weights.to(gl.float8e4nv).reshape(ROWS, TILE // 16, 2, 4, 2).permute(0, 1, 3, 2, 4).reshape(ROWS, TILE)
        x = gl.convert_layout(x, gl.DotOperandLayout(0, OUT, 4), assert_trivial=True).to(gl.int8, bitcast=True)
        x = gl.inline_asm_elementwise("mov.b32 $0, $4;", "=r,=r,=r,=r,r", [x], gl.int32, is_pure=True, pack=4)
    else:
        x = gl.convert_layout(weights.to(gl.bfloat16), gl.DotOperandLayout(0, OUT, 2), assert_trivial=True)
    return x


@gluon.jit
def _begin_sum(packed: gl.tensor, values: gl.tuple, count: int, acc: gl.tensor, FP8: gl.constexpr) -> gl.tensor:
    tile = values[0].index(count % values[0].shape[0])
    if FP8:
        packed = gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r,r,r,r", [packed], gl.int8, is_pure=True, pack=4)
        packed, tile = packed.to(gl.float8e4nv, bitcast=True), tile.permute((1, 0))
    return hopper.warpgroup_mma(packed, tile, acc, is_async=True)


@gluon.jit
def _attend_rows(tensors: gl.tuple, shared: gl.tuple, sizes: gl.tuple, GROUP: gl.constexpr, FP8: gl.constexpr) -> None:
    q, q_stride, scales, first_out, rest_out, split = tensors
    both_queries, keys, values = shared
    queries, length, heads = sizes
    D: gl.constexpr = both_queries.shape[2]
    SCORES: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, TILE, 32 if FP8 else 16])
    OUT: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, D, 32 if FP8 else 16])
    MEMORY: gl.constexpr = gl.BlockedLayout([1, 8], [8, 4] if D == 32 else [4, 8], [4, 1], [1, 0])
    ROW: gl.constexpr = gl.SliceLayout(1, SCORES)
    OUT_ROW: gl.constexpr = gl.SliceLayout(1, OUT)
    own_q, unused = both_queries.index(GROUP), gl.zeros((ROWS, TILE), gl.int32 if FP8 else gl.float32, SCORES)
    tiles, blocks, count = gl.cdiv(length, TILE), gl.cdiv(queries, 2 * ROWS), 0
    for work in range(gl.program_id(0), blocks * heads, gl.num_programs(0)):
        head = work // blocks
        rows = (work % blocks * 2 + GROUP) * ROWS + gl.arange(0, ROWS, gl.SliceLayout(1, MEMORY))[:, None]
        columns = head * D + gl.arange(0, D, gl.SliceLayout(0, MEMORY))[None, :]
        x = gl.load(q + rows.to(gl.int64) * q_stride + columns, rows < queries, 0.0)
        q_scale, k_scale, unit = gl.full((ROWS,), LOG2_E * D**-0.5, gl.float32, ROW), 1.0, 1.0
        if FP8:
            step = gl.maximum(gl.max(gl.abs(x.to(gl.float32)), 1), 1e-12) / 127
            x = (x.to(gl.float32) * (1 / step)[:, None] + ROUNDER).to(gl.int32, bitcast=True).to(gl.int8)
            q_scale *= gl.convert_layout(step, ROW)
            last_scales = scales + 2 * ((head + 1) * tiles - 1)
            k_scale, unit = gl.load(last_scales), gl.load(last_scales + 1)  # `unit` is the scale of `acc`
        own_q.store(x)
        hopper.fence_async_shared()
        _barrier()

        _await(keys, count)
        scores = hopper.warpgroup_mma_wait(0, deps=[_begin_scores(own_q, keys, count, unused)]).to(gl.float32)
        _release(keys, count)
        is_key = gl.arange(0, TILE, gl.SliceLayout(0, SCORES))[None, :] < length - (tiles - 1) * TILE
        scores = gl.where(is_key, scores, float("-inf"))
        peak, total = gl.full((ROWS,), float("-inf"), gl.float32, ROW), gl.zeros((ROWS,), gl.float32, ROW)
        weights, decay, peak, total = _softmax(scores, q_scale * k_scale, peak, total)
        _await(values, count)
        packed, acc = _pack(weights, OUT, FP8), gl.zeros((ROWS, D), gl.float32, OUT)

        # Each turn computes the next tile's softmax while the tensor cores add this tile's values.
        for done in range(1, tiles):
            if FP8:
                k_scale, v_scale = gl.load(last_scales - 2 * done), gl.load(last_scales - 2 * done + 1)
            _await(keys, count + 1)
            scoring = _begin_scores(own_q, keys, count + 1, unused)
            summing = _begin_sum(packed, values, count, acc, FP8)
            scores = hopper.warpgroup_mma_wait(1, deps=[scoring]).to(gl.float32)
            _release(keys, count + 1)
            weights, decay, peak, total = _softmax(scores, q_scale * k_scale, peak, total)
            _await(values, count + 1)  # here, it also keeps ptxas from moving the next wait above the softmax
            acc = hopper.warpgroup_mma_wait(0, deps=[summing])
            _release(values, count)
            if FP8:
                decay, unit = decay * (unit / v_scale), v_scale
            packed = _pack(weights, OUT, FP8)
            acc *= gl.convert_layout(decay, OUT_ROW, assert_trivial=True)[:, None]
            count += 1

        acc = hopper.warpgroup_mma_wait(0, deps=[_begin_sum(packed, values, count, acc, FP8)])
        _release(values, count)
        count += 1
        acc *= gl.convert_layout(unit / total, OUT_ROW, assert_trivial=True)[:, None]
        result, offsets = gl.convert_layout(acc.to(gl.bfloat16), MEMORY), rows * heads * D + columns
        gl.store(first_out + offsets, result, rows < split)
        gl.store(rest_out + (offsets - split * heads * D), result, (rows >= split) & (rows < queries))


@gluon.jit(do_not_specialize=["split", "queries", "length", "heads"])
def _attention(
    q: gl.tensor, q_stride: int, k: tma.tensor_descriptor, v: tma.tensor_descriptor,
    scales: gl.tensor, first_out: gl.tensor, rest_out: gl.tensor,
    split: int, queries: int, length: int, heads: int, D: gl.constexpr, FP8: gl.constexpr,
) -> None:  # fmt: skip
    """Each program takes every nth block of 128 queries of one head."""
    keys, values = _new_ring(k, 4 if FP8 else 2), _new_ring(v, 4 if FP8 else 2)
    shared = gl.allocate_shared_memory(k.dtype, [2, ROWS, D], k.layout), keys, values
    hopper.fence_async_shared()
    tensors, sizes = (q, q_stride, scales, first_out, rest_out, split), (queries, length, heads)
    gl.warp_specialize(
        [
            (_attend_rows, (tensors, shared, sizes, gl.constexpr(0), FP8)),
            (_attend_rows, (tensors, shared, sizes, gl.constexpr(1), FP8)),
            (_copy_tiles, (k, v, keys, values, sizes, FP8)),
        ],
        worker_num_warps=[4, 1],
        worker_num_regs=[232, 40],
    )


def _tiles(matrix: Tensor, rows: int, columns: int) -> TensorDescriptor:
    layout = gl.NVMMASharedLayout(min(128, columns * matrix.itemsize), 8 * matrix.itemsize, 2)
    return TensorDescriptor.from_tensor(matrix, [rows, columns], layout)


def attend(q: Tensor, k: Tensor, v: Tensor, into: Sequence[Tensor], *, fp8: bool) -> None:
    """Each token's heads must be contiguous, and so must all of each tensor of `into`."""
    (length, heads, width), tile = k.shape, attention.TILE
    if fp8:
        tiles = -(-length // tile)
        k8 = k.new_empty(heads * tiles * tile, width, dtype=torch.int8)
        v8 = v.new_empty(heads * tiles * width, tile, dtype=torch.float8_e4m3fn)
        scales = k.new_empty(heads, tiles, 2, dtype=torch.float32)
        _quantize_tiles[heads, tiles](k, v, k8, v8, scales, length, k.stride(0), v.stride(0), width)
        sources = _tiles(k8, tile, width), _tiles(v8, width, tile), scales
    else:
        sources = _tiles(k.flatten(1), tile, width), _tiles(v.flatten(1), tile, width), q  # no scale is read
    programs = torch.cuda.get_device_properties(q.device).multi_processor_count
    sizes = len(into[0]), len(q), length, heads, width
    _attention[(programs,)](q, q.stride(0), *sources, into[0], into[-1], *sizes, fp8, num_warps=4, maxnreg=168)
