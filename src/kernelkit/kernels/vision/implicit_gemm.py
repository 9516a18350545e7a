"""A convolution as a GEMM whose loader gathers the windows, so that the unfolded input exists only tile by tile.

M counts the outputs' positions, N a group's output channels, and the depth its input channels times the taps.
Channels last, the product is windows @ weightsᵀ. Channels first, it is weights @ windowsᵀ. Either way a tile's rows lie
along memory, in the input and in the result.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import tilelang.language as T
from tvm.tirx import Buffer, PrimExpr, PrimFunc

from kernelkit.core.integers import ceil_div
from kernelkit.core.targets import Target
from kernelkit.kernels.common.formats import in_order
from kernelkit.kernels.common.signatures import flat, parameter, with_inputs
from kernelkit.kernels.common.sizes import Size, in_register
from kernelkit.kernels.common.threads import vector_width
from kernelkit.kernels.common.tiles import multiply_float32, padded_layout, register_layout, swap_if
from kernelkit.kernels.gemm.epilogue import Epilogue
from kernelkit.kernels.kernel import UNCHECKED, Schedule
from kernelkit.kernels.vision.windows import Axis, all_of, locate, ravel, unravel

KNOBS = ("block_m", "block_n", "block_k", "stages", "threads")


@dataclass(frozen=True)
class Convolution:
    """From C channels to K."""

    B: Size
    C: int
    K: int
    groups: int
    axes: Sequence[Axis]
    dtype: str
    transposed: bool
    channels_last_x: bool
    channels_last_w: bool

    def weights(self) -> Buffer:
        """As they lie in memory, with the taps as one axis."""
        outer, inner = swap_if(self.transposed, self.K, self.C)
        taps = math.prod(axis.window for axis in self.axes)
        return parameter("w", in_order(self.channels_last_w, outer, inner // self.groups, [taps]), self.dtype)

    def weight(self, w: Buffer, group: Any, output: Any, channel: Any, tap: Any) -> PrimExpr:
        """`output` and `channel` count within the group."""
        outer, inner = swap_if(self.transposed, output, channel)
        per_group = (self.C if self.transposed else self.K) // self.groups
        return w[in_order(self.channels_last_w, group * per_group + outer, inner, [tap])]


def _visible(index: Any) -> Any:
    return index


def implicit_gemm(
    conv: Convolution,
    epilogue: Epilogue,
    tf32: bool,
    block_m: int,
    block_n: int,
    block_k: int,
    stages: int,
    threads: int,
) -> PrimFunc:
    """The epilogue's operands are rows, with a value for each output channel."""
    axes, dtype, channels_last = conv.axes, conv.dtype, conv.channels_last_x
    phases = [axis.phases for axis in axes]
    positions = [ceil_div(axis.out, axis.phases) for axis in axes]
    taps = [axis.taps for axis in axes]
    channels = conv.C // conv.groups
    M = conv.B * math.prod(positions)
    N = conv.K // conv.groups
    depth = channels * math.prod(taps)
    k_steps = ceil_div(depth, block_k)
    grid = (ceil_div(M, block_m), conv.groups, *phases, ceil_div(N, block_n))
    swap_ab = not channels_last
    x_tile = swap_if(swap_ab, block_m, block_k)
    y_tile = swap_if(swap_ab, block_m, block_n)
    tensor_cores = dtype != "float32" or tf32
    x_shape = in_order(channels_last, conv.B, conv.C, [axis.size for axis in axes])
    y_shape = in_order(channels_last, conv.B, conv.K, [axis.out for axis in axes])
    w = conv.weights()
    operands = epilogue.tensors((1, conv.K), dtype)
    zero = T.cast(0, dtype)

    # TileLang must see the indices to load vectors. Where it cannot, it would try for a minute.
    whole_vectors = channels % vector_width(dtype) == 0
    w_in_rows = conv.channels_last_w == channels_last or math.prod(taps) == 1
    x_in_vectors = channels_last and whole_vectors
    pipeline_stages = min(stages, k_steps) if x_in_vectors and k_steps > 1 else 0
    x_index = _visible if x_in_vectors else in_register
    w_index = _visible if whole_vectors and w_in_rows and not conv.transposed else in_register

    def channel_and_taps(k: Any) -> tuple[Any, ...]:
        if channels_last:
            return k % channels, *unravel(k // channels, taps)
        return k // math.prod(taps), *unravel(k % math.prod(taps), taps)

    def window_element(x: Buffer, group: Any, phase: Sequence[Any], corner: Any, i: Any, j: Any) -> PrimExpr:
        m, k = (start + offset for start, offset in zip(corner, swap_if(swap_ab, i, j), strict=True))
        batch, *place = map(x_index, unravel(m, (conv.B, *positions)))
        channel, *tap = map(x_index, channel_and_taps(k))
        indices, exists = locate(axes, place, tap, phase)
        index = in_order(channels_last, batch, group * channels + channel, indices)
        element = x[index] if x_in_vectors else flat(x)[in_register(ravel(index, x_shape))]
        return T.if_then_else(all_of([m < M, k < depth, exists]), element, zero)

    def weight_element(group: Any, phase: Sequence[Any], n: Any, k: Any) -> PrimExpr:
        channel, *tap = map(w_index, channel_and_taps(k))
        tap = [axis.tap_in_window(*along) for axis, *along in zip(axes, tap, phase, strict=True)]
        inside = [index < axis.window for index, axis in zip(tap, axes, strict=True) if conv.transposed]
        element = conv.weight(w, group, n, channel, ravel(tap, [axis.window for axis in axes]))
        return T.if_then_else(all_of([n < N, k < depth, *inside]), element, zero)

    def start_in_y(phase: Sequence[Any], m: Any) -> PrimExpr:
        """Of the position's channels: its row if they lie last, and else its offset. -1 for a position outside."""
        batch, *place = map(in_register, unravel(m, (conv.B, *positions)))
        place = [index * axis.phases + start for index, start, axis in zip(place, phase, axes, strict=True)]
        inside = [index < axis.out for index, axis in zip(place, axes, strict=True)]
        start = ravel((batch, *place), y_shape[:-1]) if channels_last else ravel((batch, 0, *place), y_shape)
        return T.Select(all_of([m < M, *inside]), start, -1)

    def finish(value: PrimExpr, channel: Any) -> PrimExpr:
        return epilogue.apply(value, operands, (0, channel))

    @T.prim_func
    def implicit_gemm(x: T.Tensor(x_shape, dtype), y: T.Tensor(y_shape, dtype)) -> None:
        T.annotate_pass_configs(UNCHECKED | {"tl.disable_warp_specialized": True})
        with T.Kernel(math.prod(grid), threads=threads) as block:
            x_smem = T.alloc_shared(x_tile, dtype)
            w_smem = T.alloc_shared((block_n, block_k), dtype)
            acc = T.alloc_fragment(y_tile, "float32")
            starts = T.alloc_fragment((block_m,), "int32")
            if not tensor_cores:
                T.annotate_layout({acc: register_layout(acc, threads, False, channels_last)})
                T.annotate_layout({x_smem: padded_layout(x_smem), w_smem: padded_layout(w_smem)})
            tile = unravel(block, grid)
            row = tile[0] * block_m
            group = tile[1]
            phase = tuple(map(in_register, tile[2:-1])) if math.prod(phases) > 1 else (0, 0, 0)
            column = tile[-1] * block_n
            first = group * N + column
            factors = swap_if(swap_ab, x_smem, w_smem)
            T.clear(acc)
            for step in T.Pipelined(k_steps, num_stages=pipeline_stages):
                for i, j in T.Parallel(*x_tile):
                    x_smem[i, j] = window_element(x, group, phase, (row, step * block_k), i, j)
                for i, j in T.Parallel(block_n, block_k):
                    w_smem[i, j] = weight_element(group, phase, column + i, step * block_k + j)
                if tensor_cores:
                    T.gemm(*factors, acc, False, channels_last)
                else:
                    multiply_float32(*factors, acc, False, channels_last)
            for m in T.Parallel(block_m):
                starts[m] = start_in_y(phase, row + m)
            if channels_last:
                for m, n in T.Parallel(block_m, block_n):
                    if starts[m] >= 0 and column + n < N:
                        flat(y)[starts[m] * conv.K + first + n] = finish(acc[m, n], first + n)
            else:
                for n, m in T.Parallel(block_n, block_m):
                    if starts[m] >= 0 and column + n < N:
                        flat(y)[starts[m] + (first + n) * math.prod(y_shape[2:])] = finish(acc[n, m], first + n)

    return with_inputs(implicit_gemm, [w, *operands])


def space(dtype: str, target: Target) -> list[Schedule]:
    if not target.cuda:
        choices = itertools.product((16, 64), (16, 64), (16, 32), (2,), (128,))
    else:
        depths = (16, 32) if dtype == "float32" else (32, 64)
        choices = itertools.product((64, 128), (32, 64, 128), depths, (2, 3), (128, 256))
    return [dict(zip(KNOBS, choice, strict=True)) for choice in choices]


def default(M: int, N: int, groups: int, dtype: str, tf32: bool, target: Target) -> Schedule:
    """The largest tile that still gives every SM two blocks."""
    if not target.cuda:
        return dict(zip(KNOBS, (32, 16, 16, 2, 128), strict=True))
    widest = next((width for width in (32, 64) if width >= N), 128)
    tiles = [(128, widest), (128, min(64, widest)), (64, min(64, widest))]
    filling = (tile for tile in tiles if groups * ceil_div(M, tile[0]) * ceil_div(N, tile[1]) >= 2 * target.sms)
    block_m, block_n = next(filling, tiles[-1])
    return {
        "block_m": block_m,
        "block_n": block_n,
        "block_k": 16 if dtype == "float32" and not tf32 else 32,
        "stages": 3 if target.capability >= 80 else 2,  # Before Ampere, copies are synchronous.
        "threads": 256 if block_m * block_n == 128 * 128 else 128,
    }
