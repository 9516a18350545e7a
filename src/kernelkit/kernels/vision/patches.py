"""A true float32 convolution, channels first, that multiplies straight from a patch of the input in shared memory.

A block copies the patch under its outputs once for all the taps, so no loader unfolds anything. A warp's lanes take a
run of 32 neighbouring outputs, and so every load and store is coalesced, whatever the width and the dilation. A thread
sums several runs for several output channels. Where the runs are stacked, a value in a register serves each row's tap.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import tilelang.language as T
from tvm.tirx import Buffer, PrimExpr, PrimFunc

from kernelkit.core.dtypes import ITEMSIZE
from kernelkit.core.errors import InputError
from kernelkit.core.integers import ceil_div, round_up
from kernelkit.core.targets import Target
from kernelkit.kernels.common.indices import require_size
from kernelkit.kernels.common.pipeline import WARP
from kernelkit.kernels.common.signatures import flat, with_inputs
from kernelkit.kernels.common.sizes import in_register
from kernelkit.kernels.common.threads import PER_THREAD, require_warps
from kernelkit.kernels.gemm.epilogue import Epilogue
from kernelkit.kernels.kernel import Schedule
from kernelkit.kernels.vision.implicit_gemm import Convolution
from kernelkit.kernels.vision.windows import Axis, ShortAxis, TransposedAxis, all_of, ravel, unravel

VECTOR = 4
UNROLLED_FMAS = 1200
"""Of a thread. More would overflow the instruction cache."""
STAGE_BYTES = 31 * 1024
"""Two stages then fit any GPU, and leave an H100's SM room for three blocks."""
MAX_WINDOW = 16
"""Along an axis. Rows of taps are unrolled, and phases are looked up."""
MAX_COPIES = 16
"""Of a thread, for one channel's patch. Each keeps its offset in a register."""
SM_REGISTERS = 65536
SPARE_REGISTERS = 40
"""What a thread needs beside its sums."""
WIDTHS = (64, 48, 32, 24, 16)
"""The choices of `block_n`."""
DEFAULT: Schedule = {"block_m": 0, "block_k": 72, "stages": 2, "threads": 128, "rows": 8, "sums": 128, "resident": 3}


@dataclass(frozen=True)
class Walk:
    """An axis as the program sees it: tap j of position i reads the patch at `i * step + j * gap`.

    A transposed axis walks its window backwards. Its stride splits the outputs into phases, each with the taps that
    meet an input. Along the width that would scatter the stores, so there the patch has zeros between the inputs.
    """

    axis: Axis
    phases: int = 1
    spread: int = 1
    """How far apart the inputs lie in the patch."""

    @property
    def transposed(self) -> bool:
        return isinstance(self.axis, TransposedAxis)

    @property
    def positions(self) -> int:
        return ceil_div(self.axis.out, self.phases)

    @property
    def step(self) -> int:
        return 1 if self.transposed else self.axis.stride

    @property
    def gap(self) -> int:
        return self.axis.dilation // math.gcd(self.phases, self.axis.dilation)

    @property
    def tap_step(self) -> int:
        """In the window, from one of a phase's taps to the next."""
        return -(self.phases // math.gcd(self.phases, self.axis.dilation)) if self.transposed else 1

    @property
    def taps(self) -> int:
        """The most that a phase has."""
        return ceil_div(self.axis.window, abs(self.tap_step))

    @property
    def least_taps(self) -> int:
        """Of the phases that have any."""
        return max(1, self.axis.window // abs(self.tap_step))

    def extent(self, positions: int) -> int:
        return (positions - 1) * self.step + (self.taps - 1) * self.gap + 1

    def start(self, phase: Any) -> tuple[Any, ...]:
        """The phase's number of taps, its first tap in the window, and where that reads for the first position."""
        axis = self.axis
        if not self.transposed:
            return axis.window, 0, -axis.padding
        by_phase = {}
        for tap in range(axis.window):  # A phase's last tap remains.
            reach = tap * axis.dilation - axis.padding
            by_phase[reach % self.phases] = (tap // -self.tap_step + 1, tap, -(reach // self.phases))
        if self.phases == 1:
            return by_phase[0]
        found: Sequence[Any] = (0, 0, 0)
        for own, values in by_phase.items():
            found = [T.Select(phase == own, value, other) for value, other in zip(values, found, strict=True)]
        return tuple(map(in_register, found))

    def source(self, index: Any) -> tuple[Any, list[Any]]:
        """The input's index, and the conditions under which there is one."""
        index = in_register(index)
        inside = [index >= 0, index < self.axis.size * self.spread, index % self.spread == 0]
        return index // self.spread, inside


def _walks(axes: Sequence[Axis]) -> list[Walk]:
    strides = [axis.stride if isinstance(axis, TransposedAxis) else 1 for axis in axes]
    return [Walk(axes[0], strides[0]), Walk(axes[1], strides[1]), Walk(axes[2], spread=strides[2])]


@dataclass(frozen=True)
class Tile:
    """A block's share of the outputs."""

    stacked: bool
    """Whether its runs lie below each other, or side by side."""
    height: int
    width: int
    warps_n: int
    warp_n: int
    """A warp's output channels."""

    @property
    def block_n(self) -> int:
        return self.warps_n * self.warp_n


def _tile(walks: Sequence[Walk], block_n: int, threads: int, rows: int, sums: int) -> Tile:
    """Warps share their positions only as far as a thread would otherwise have more than `sums`."""
    _, down, across = walks
    warps = threads // WARP
    warps_n = next((n for n in range(1, warps) if warps % n == 0 and block_n * rows <= sums * n), warps)
    warp_n = round_up(ceil_div(block_n, warps_n), VECTOR)
    runs = warps // warps_n * rows
    stacked_outputs = round_up(down.positions, runs) * round_up(across.positions, WARP)
    in_line_outputs = down.positions * round_up(across.positions, runs * WARP)
    advantage = 1.1 if down.taps > 1 else 1  # Stacked runs share their loads.
    if stacked_outputs < advantage * in_line_outputs:
        return Tile(True, runs, WARP, warps_n, warp_n)
    return Tile(False, 1, runs * WARP, warps_n, warp_n)


def _grid(conv: Convolution, walks: Sequence[Walk], tile: Tile) -> tuple[Any, ...]:
    """Blocks that read the same inputs, or write the same lines, are neighbours."""
    deep, down, across = walks
    tiles = ceil_div(down.positions, tile.height), down.phases, ceil_div(across.positions, tile.width)
    return conv.B, conv.groups, deep.positions, deep.phases, *tiles, ceil_div(conv.K // conv.groups, tile.block_n)


def _patch(walks: Sequence[Walk], tile: Tile) -> tuple[int, int]:
    return walks[1].extent(tile.height), walks[2].extent(tile.width)


def _channel_bytes(walks: Sequence[Walk], tile: Tile) -> int:
    """What an input channel takes of a stage."""
    weights = walks[1].taps * walks[2].taps * (tile.block_n + VECTOR)
    return (math.prod(_patch(walks, tile)) + weights) * ITEMSIZE["float32"]


def _channels_per_step(channels: int, most: int) -> int:
    """A step's barrier and set-up cost about as much as half a channel."""
    return min(range(max(1, most), 0, -1), key=lambda n: ceil_div(channels, n) * (n + 0.5))


def serves(conv: Convolution) -> bool:
    plain = all(axis.window <= MAX_WINDOW and not isinstance(axis, ShortAxis) for axis in conv.axes)
    return plain and conv.dtype == "float32" and not conv.channels_last_x


def patches(
    conv: Convolution, epilogue: Epilogue, has_cp_async: bool,
    block_n: int, block_k: int, stages: int, threads: int, rows: int, sums: int, resident: int,
) -> PrimFunc:  # fmt: skip
    """A thread has `rows` runs. A step takes one plane of taps, for whole channels, up to a depth of `block_k`.

    Registers are rationed so that `resident` blocks share an SM, or as many as the sums leave room for.
    """
    if not serves(conv):
        raise InputError(
            f"block_m=0 needs float32, x channels first, and a window of at most {MAX_WINDOW} along each axis that, "
            "if transposed, is not much longer than the axis; give block_m a tile's height, such as 64"
        )
    require_warps(threads)
    for name, value in {"block_n": block_n, "block_k": block_k, "rows": rows, "sums": sums}.items():
        require_size(name, value, 1)
    stages = max(2, stages)
    walks = deep, down, across = _walks(conv.axes)
    tile = _tile(walks, block_n, threads, rows, sums)
    block_n, warp_n = tile.block_n, tile.warp_n
    grid = _grid(conv, walks, tile)
    channels, N = conv.C // conv.groups, conv.K // conv.groups
    patch = _patch(walks, tile)
    area = math.prod(patch)
    copies = ceil_div(area, threads)
    taps = down.taps * across.taps
    block_c = _channels_per_step(channels, min(block_k // taps, STAGE_BYTES // _channel_bytes(walks, tile)))
    chunks = ceil_div(channels, block_c)
    depth = block_c * taps
    together = min(block_n, max(1, threads // depth))  # Output channels whose weights are copied at once.
    columns_at_once = max(1, UNROLLED_FMAS // (down.taps * rows * warp_n))
    unrolled_columns = across.taps if columns_at_once >= across.taps else 1
    unrolled_channels = max(n for n in range(1, max(1, columns_at_once // across.taps) + 1) if block_c % n == 0)
    resident = max(1, min(resident, SM_REGISTERS // (threads * (rows * warp_n + SPARE_REGISTERS))))
    run_down, run_across = (1, 0) if tile.stacked else (0, WARP)

    sizes, window = [axis.size for axis in conv.axes], [axis.window for axis in conv.axes]
    x_shape = (conv.B, conv.C, *sizes)
    y_shape = (conv.B, conv.K, *(axis.out for axis in conv.axes))
    w = conv.weights()
    operands = epilogue.tensors((1, conv.K), conv.dtype)

    def below(index: Any, limit: int, multiple: int) -> list[Any]:
        """The guard of an index that runs to the next multiple."""
        return [index < limit] if limit % multiple else []

    def offset_in_plane(element: Any, top: Any, left: Any) -> PrimExpr:
        """Of an element of the patch, or -1 if it is a zero."""
        row, has_row = down.source(top + element // patch[1])
        column, has_column = across.source(left + element % patch[1])
        return T.Select(all_of([*has_row, *has_column]), row * sizes[2] + column, -1)

    def offset_in_w(group: Any, output: Any, channel: Any, tap: Any) -> PrimExpr:
        return ravel(conv.weight(w, group, output, channel, tap).indices, w.shape)

    @T.macro
    def copy(smem: Buffer, to: tuple[Any, ...], element: PrimExpr, exists: PrimExpr) -> None:
        if has_cp_async:
            T.ptx_cp_async(T.access_ptr(smem[to], "w", 1), T.access_ptr(element, "r", 1), 1, exists)
        else:
            smem[to] = T.if_then_else(exists, element, T.float32(0))

    @T.macro
    def load_patch(x: Buffer, x_smem: Buffer, offsets: Buffer, stage: Any, image: Any, chunk: Any, plane: Any) -> None:
        """`image` counts the channels of x that lie before the group's."""
        thread = T.get_thread_binding()
        start = in_register(ravel((image + chunk * block_c, plane, 0, 0), x_shape[1:]))
        for i in T.unroll(copies):
            if (i + 1) * threads <= area or i * threads + thread < area:
                at = in_register(start + offsets[i])
                inside = in_register(all_of([offsets[i] >= 0, plane >= 0, plane < sizes[0]]))
                for c in T.unroll(block_c):
                    exists = all_of([inside, *below(chunk * block_c + c, channels, block_c)])
                    copy(x_smem, (stage, c, i * threads + thread), flat(x)[at + c * math.prod(sizes)], exists)

    @T.macro
    def load_weights(w_smem: Buffer, stage: Any, group: Any, first_n: Any, chunk: Any, first_taps: Any) -> None:
        """Lanes follow the taps, as memory does."""
        own, own_k = unravel(T.get_thread_binding(), (together, depth))
        for more in T.unroll(ceil_div(depth, threads)):
            k = in_register(more * threads + own_k)
            c, r, s = unravel(k, (block_c, down.taps, across.taps))
            row = in_register(first_taps[1] + r * down.tap_step)
            tap = in_register(ravel((first_taps[0], row, first_taps[2] + s * across.tap_step), window))
            channel = in_register(chunk * block_c + c)
            n = in_register(first_n + own)
            start = in_register(offset_in_w(group, n, channel, tap))
            if own < together and k < depth and row >= 0:
                for i in T.unroll(ceil_div(block_n, together)):
                    if all_of(below(i * together + own, block_n, together)):
                        exists = all_of([*below(n + i * together, N, block_n), *below(channel, channels, block_c)])
                        weight = flat(w)[start + offset_in_w(0, i * together, 0, 0)]
                        copy(w_smem, (stage, k, i * together + own), weight, exists)

    @T.macro
    def multiply(x_smem: Buffer, w_smem: Buffer, acc: Buffer, stage: Any, corner: Any, own_n: Any, height: Any) -> None:
        """`height` is the number of the phase's rows of taps."""
        weights = T.alloc_local((warp_n,), "float32")
        for c in T.unroll(block_c, unroll_factor=unrolled_channels):
            for s in T.unroll(across.taps, unroll_factor=unrolled_columns):
                for r in T.unroll(down.taps):
                    if r < down.least_taps or r < height:
                        k = (c * down.taps + r) * across.taps + s
                        for j in T.unroll(warp_n // VECTOR):
                            for v in T.vectorized(VECTOR):
                                weights[j * VECTOR + v] = w_smem[stage, k, own_n * warp_n + j * VECTOR + v]
                        for i in T.unroll(rows):
                            row = i * run_down * down.step + r * down.gap
                            column = i * run_across * across.step + s * across.gap
                            for j in T.unroll(warp_n):
                                acc[i, j] += x_smem[stage, c, corner + row * patch[1] + column] * weights[j]

    @T.prim_func
    def convolve_patches(x: T.Tensor(x_shape, "float32"), y: T.Tensor(y_shape, "float32")) -> None:
        T.annotate_pass_configs(PER_THREAD)
        with T.Kernel(math.prod(grid), threads=threads) as block:
            T.annotate_min_blocks_per_sm(resident)
            x_smem = T.alloc_shared((stages, block_c, area), "float32")
            w_smem = T.alloc_shared((stages, depth, block_n + VECTOR), "float32")  # Padded against bank conflicts.
            acc = T.alloc_local((rows, warp_n), "float32")
            offsets = T.alloc_local((copies,), "int32")

            # The block's tile, and the thread's first output in it.
            batch, group, z, phase_z, tile_y, phase_y, tile_x, tile_n = map(in_register, unravel(block, grid))
            planes, first_plane, front = deep.start(phase_z)
            height, first_row, top = down.start(phase_y)
            _, first_column, left = across.start(0)
            thread = T.get_thread_binding()
            own_n = in_register(thread // WARP % tile.warps_n)
            run = thread // WARP // tile.warps_n * rows
            own_y = in_register(run * run_down)
            own_x = in_register(run * run_across + thread % WARP)
            corner = in_register(own_y * down.step * patch[1] + own_x * across.step)
            patch_top = top + tile_y * tile.height * down.step
            patch_left = left + tile_x * tile.width * across.step
            for i in T.unroll(copies):
                offsets[i] = offset_in_plane(i * threads + thread, patch_top, patch_left)
            for i in T.unroll(rows):
                for j in T.unroll(warp_n):
                    acc[i, j] = T.float32(0)

            # The loads run `stages - 1` steps ahead of the products. A phase without taps has no steps.
            steps = in_register(planes * chunks * T.min(height, 1))
            for step in T.unroll(steps + stages - 1, unroll_factor=1):
                if has_cp_async:
                    T.ptx_wait_group(stages - 2)
                T.sync_threads()
                if step < steps:
                    stage, t, chunk = map(in_register, (step % stages, step // chunks, step % chunks))
                    plane = in_register(z * deep.step + front + t * deep.gap)
                    load_patch(x, x_smem, offsets, stage, batch * conv.C + group * channels, chunk, plane)
                    first_taps = (first_plane + t * deep.tap_step, first_row, first_column)
                    load_weights(w_smem, stage, group, tile_n * block_n, chunk, first_taps)
                if has_cp_async:
                    T.ptx_commit_group()
                if step >= stages - 1:
                    multiply(x_smem, w_smem, acc, in_register((step + 1) % stages), corner, own_n, height)

            # The stores.
            n = in_register(tile_n * block_n + own_n * warp_n)
            out_z = z * deep.phases + phase_z
            out_y = in_register((tile_y * tile.height + own_y) * down.phases + phase_y)
            out_x = in_register(tile_x * tile.width + own_x)
            start = in_register(ravel((batch, group * N + n, out_z, out_y, out_x), y_shape))
            for i in T.unroll(rows):
                lower, further = i * run_down * down.phases, i * run_across
                if out_z < y_shape[2] and out_y + lower < y_shape[3] and out_x + further < y_shape[4]:
                    for j in T.unroll(warp_n):
                        if all_of(below(n + j, N, block_n)):
                            to = start + ravel((0, j, 0, lower, further), y_shape)
                            flat(y)[to] = epilogue.apply(acc[i, j], operands, (0, group * N + n + j))

    return with_inputs(convolve_patches, [w, *operands])


def _fits(walks: Sequence[Walk], tile: Tile, threads: int) -> bool:
    return math.prod(_patch(walks, tile)) <= MAX_COPIES * threads and _channel_bytes(walks, tile) <= STAGE_BYTES


def _tile_of(walks: Sequence[Walk], schedule: Schedule) -> Tile:
    return _tile(walks, *(schedule[knob] for knob in ("block_n", "threads", "rows", "sums")))


def _widths(conv: Convolution) -> list[int]:
    """The best first. A tile's patch costs about as much as 8 more output channels."""
    return sorted(WIDTHS, key=lambda width: ceil_div(conv.K // conv.groups, width) * (width + 8))


def space(conv: Convolution) -> list[Schedule]:
    """Empty if no patch fits."""
    if not serves(conv):
        return []
    walks = _walks(conv.axes)
    distinct: dict[tuple[Tile, int], Schedule] = {}
    for block_n, rows, sums, resident in itertools.product(_widths(conv)[:2], (8, 4), (128, 64), (3, 2, 4)):
        schedule = DEFAULT | {"block_n": block_n, "rows": rows, "sums": sums, "resident": resident}
        distinct.setdefault((_tile_of(walks, schedule), resident), schedule)
    return [schedule for (tile, _), schedule in distinct.items() if _fits(walks, tile, schedule["threads"])]


def products(conv: Convolution, schedule: Schedule) -> int:
    """How many it computes, with those of the padding and the gaps."""
    walks = _walks(conv.axes)
    tile = _tile_of(walks, schedule)
    tiles = math.prod(_grid(conv, walks, tile)) // math.prod(walk.phases for walk in walks)
    depth = conv.C // conv.groups * math.prod(axis.window for axis in conv.axes)
    return tiles * tile.height * tile.width * tile.block_n * depth


def default(conv: Convolution, target: Target) -> Schedule | None:
    """None if the patch is too large, or the tiles are too few to give every SM two blocks."""
    if not serves(conv):
        return None
    schedule = DEFAULT | {"block_n": _widths(conv)[0]}
    walks = _walks(conv.axes)
    tile = _tile_of(walks, schedule)
    fills = math.prod(_grid(conv, walks, tile)) >= 2 * target.sms
    return schedule if fills and _fits(walks, tile, schedule["threads"]) else None
