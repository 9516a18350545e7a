"""The program that reads x for a norm over channels, a tile of channels and positions for each block."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import tilelang.language as T
from tvm.tirx import Buffer, PrimExpr, PrimFunc

from kernelkit.core.dtypes import ITEMSIZE
from kernelkit.core.errors import InputError
from kernelkit.core.integers import ceil_div
from kernelkit.kernels.common import cluster
from kernelkit.kernels.common.pipeline import WARP
from kernelkit.kernels.common.signatures import flat, only, with_inputs
from kernelkit.kernels.common.sizes import in_register
from kernelkit.kernels.common.threads import PER_THREAD, require_warps, vector_width, widened
from kernelkit.kernels.common.tiles import swap_if
from kernelkit.kernels.vision.moments import add_distances, merged, moments_of
from kernelkit.kernels.vision.standardize import Norm, gather_affine, set_terms, store_normalized
from kernelkit.kernels.vision.windows import unravel

IN_FLIGHT = 8
"""The vectors that a thread loads before it sums any."""
MAX_IN_REGISTERS, BLOCK_IN_REGISTERS = 16, 4096
"""The most vectors of a held tile that stay in the registers of a thread, and of a block."""
SM_THREADS = 512
"""An SM must have registers for so many threads of held tiles."""


@dataclass(frozen=True)
class Tile:
    """A block's channels and positions. Its threads stand `across` the first and `down` the second, a vector each."""

    norm: Norm
    block_c: int
    block_p: int
    threads: int

    @property
    def vector(self) -> tuple[int, int]:
        """In channels and in positions."""
        norm = self.norm
        row = math.gcd(norm.C, self.block_c) if norm.channels_last else math.gcd(norm.P, self.block_p)
        return swap_if(norm.channels_last, 1, vector_width(norm.dtype, row))

    @property
    def across(self) -> int:
        return self.block_c // self.vector[0]

    @property
    def down(self) -> int:
        return self.threads // self.across

    @property
    def steps(self) -> int:
        return ceil_div(self.block_p, self.down * self.vector[1])

    @property
    def in_registers(self) -> int:
        """The steps of a held tile that need no shared memory. An SM then has room for more blocks."""
        return min(ceil_div(self.steps, 2), MAX_IN_REGISTERS, BLOCK_IN_REGISTERS // self.threads)

    def held_bytes(self) -> int:
        """Of shared memory, with each thread's parts."""
        vector_bytes = math.prod(self.vector) * ITEMSIZE[self.norm.dtype]
        return self.threads * ((self.steps - self.in_registers) * vector_bytes + 8 * self.vector[0])


def tile_moments(tile: Tile, held: bool, has_cp_async: bool) -> PrimFunc:
    """Finds the moments of each channel of each tile.

    With `held`, a tile has whole groups and stays on the SM, and the tiles of a sample are one cluster. The
    program then merges their moments and normalizes, so that x is read once.
    """
    norm, block_c, block_p, threads = tile.norm, tile.block_c, tile.block_p, tile.threads
    C, P, dtype = norm.C, norm.P, norm.dtype
    require_warps(threads)
    if tile.across > threads:
        raise InputError(f"a block_c of {block_c} needs at least {tile.across} threads, not {threads}")
    (wide, long), across, down = tile.vector, tile.across, tile.down
    V = wide * long
    samples, length = (norm.B, P) if norm.groups else (1, norm.B * P)
    tiles, slabs = ceil_div(length, block_p), ceil_div(C, block_c)
    clustered = held and tiles > 1
    unrolled = tile.in_registers if held else min(IN_FLIGHT, tile.steps)
    in_smem = tile.steps - unrolled if held else 0
    together = norm.channels if held else 1
    statistics = block_c // together
    lanes = min(WARP, 1 << (threads // statistics).bit_length() - 1) if statistics < threads else 1

    def vector_in_tile(sample: Any, channel: Any, piece: Any, size: Any, row: Any, step: Any) -> Any:
        """Past the tile's end, its last."""
        position = in_register(piece * block_p + T.min((step * down + row) * long, size - long))
        if norm.channels_last:
            return in_register((sample * P + position) * (C // V) + channel // V)
        batch, within = (sample, position) if norm.groups else (position // P, position % P)
        return in_register((batch * C + channel) * (P // V) + within // V)

    def size_of(piece: Any) -> Any:
        return T.min(block_p, length - piece * block_p)

    def steps_of(row: Any, size: Any) -> Any:
        return ceil_div(size // long - row, down)

    def thread_part(parts: Buffer, statistic: Any, size: Any, index: Any) -> tuple[Any, ...]:
        at = statistic * together * down + index
        return T.float32(steps_of(index % down, size) * long), parts[0, at], parts[1, at]

    def piece_part(inbox: Buffer, statistic: Any, piece: Any) -> tuple[Any, ...]:
        return T.float32(size_of(piece) * together), inbox[statistic, piece, 0], inbox[statistic, piece, 1]

    @T.macro
    def fetch(x: Buffer, vector: Any, x_smem: Buffer, step: Any) -> None:
        thread = T.get_thread_binding()
        if has_cp_async and V * ITEMSIZE[dtype] >= 4:
            T.ptx_cp_async(T.access_ptr(x_smem[step, thread, 0], "w", V), T.access_ptr(flat(x)[vector * V], "r", V), V)
        else:
            for v in T.vectorized(V):
                x_smem[step, thread, v] = flat(x)[vector * V + v]

    @T.macro
    def read_held(x_smem: Buffer, step: Any) -> Buffer:
        item = T.alloc_local((1, V), dtype)
        for v in T.vectorized(V):
            item[0, v] = x_smem[step, T.get_thread_binding(), v]
        return item

    @T.macro
    def sum_up(x: Buffer, vector_of: Callable[[Any], Any], items: Buffer, x_smem: Buffer, steps: Any) -> Buffer:
        """The sums are of the distances from the first vector, which is as near to the rest as any of them."""
        sums = T.alloc_local((3, V), "float32")
        for outer in T.serial(ceil_div(tile.steps - in_smem, unrolled)):
            for i in T.unroll(unrolled):
                vector = vector_of(outer * unrolled + i)
                for v in T.vectorized(V):
                    items[i, v] = flat(x)[vector * V + v]
            if in_smem > 0:
                for step in T.serial(steps - unrolled):
                    fetch(x, vector_of(unrolled + step), x_smem, step)
            if outer == 0:
                for v in T.unroll(V):
                    sums[0, v] = widened(items, 0, v)
                    sums[1, v] = 0.0
                    sums[2, v] = 0.0
            for i in T.unroll(unrolled):
                add_distances(sums, items, i, outer * unrolled + i < steps)
        if in_smem > 0:
            if has_cp_async:
                T.ptx_commit_group()
                T.ptx_wait_group(0)
            for step in T.serial(steps - unrolled):
                add_distances(sums, read_held(x_smem, step), 0)
        return sums

    @T.macro
    def set_part(parts: Buffer, at: Any, mean: PrimExpr, squares: PrimExpr) -> None:
        parts[0, at] = mean
        parts[1, at] = squares

    def set_parts(parts: Buffer, sums: Buffer, column: Any, row: Any, steps: Any) -> None:
        """A thread has one for each of its channels."""
        for c in range(wide):
            set_part(parts, (column * wide + c) * down + row, *moments_of(sums, range(c, c + long), T.float32(steps)))

    @T.macro
    def exchange(inbox: Buffer, arrived: Any, piece: Any) -> None:
        """Every block of the cluster gets the moments of all, and leaves the merged ones in place of its own."""
        thread = T.get_thread_binding()
        T.cluster_wait()  # All have set up their barriers.
        if thread == 0:
            T.mbarrier_arrive_expect_tx(arrived[0], statistics * (tiles - 1) * 8)
        if thread < statistics:
            for other in T.serial(tiles):
                if other != piece:
                    own = (inbox[thread, piece, 0], inbox[thread, piece, 1])
                    cluster.send_pair(inbox[thread, piece, 0], arrived[0], other, *own)
        T.mbarrier_wait_parity(arrived[0], 0)
        if thread < statistics:
            center, squares = merged(partial(piece_part, inbox, thread), tiles, T.float32(P * together), 1)
            inbox[thread, piece, 0] = center
            inbox[thread, piece, 1] = squares
        T.sync_threads()

    @T.prim_func
    def tile_moments(
        x: T.Tensor(norm.shape, dtype),
        moments: T.Tensor((2, samples, C, tiles), "float32"),
        eps: T.float32,
        y: T.Tensor(norm.shape, dtype),
    ) -> None:
        T.annotate_pass_configs(PER_THREAD)
        with T.Kernel(samples * slabs * tiles, threads=threads, cluster_dims=tiles if clustered else None) as block:
            if held:
                T.annotate_min_blocks_per_sm(max(1, SM_THREADS // threads))
            items = T.alloc_local((unrolled, V), dtype)
            terms = T.alloc_local((3, V), "float32")
            parts = T.alloc_shared((2, block_c * down), "float32")
            x_smem = T.alloc_shared((in_smem, threads, V), dtype) if in_smem else None
            inbox = T.alloc_shared((statistics, tiles, 2) if held else (1,), "float32")
            if clustered:
                T.import_source(cluster.SOURCE)
                arrived = T.alloc_barrier([1])
                T.cluster_arrive_relaxed()
                T.pdl_sync()  # TileLang lets a launch in clusters start before the stream's last kernel has ended.
            thread = T.get_thread_binding()
            if norm.groups:
                sample, slab, piece = map(in_register, unravel(block, (samples, slabs, tiles)))
            else:
                sample, slab, piece = map(in_register, (0, block % slabs, block // slabs))
            row, column = swap_if(
                not norm.channels_last, *unravel(thread, swap_if(not norm.channels_last, down, across))
            )
            active = thread < across * down
            channel = in_register(T.min(slab * across + column, C // wide - 1)) * wide
            size = in_register(size_of(piece))
            steps = in_register(steps_of(row, size))
            vector_of = partial(vector_in_tile, sample, channel, piece, size, row)

            if active:
                set_parts(parts, sum_up(x, vector_of, items, x_smem, steps), column, row, steps)
            affine = gather_affine(norm, channel, V) if held else None
            T.sync_threads()

            for turn in T.serial(ceil_div(statistics * lanes, threads)):
                own = (turn * threads + thread) // lanes
                part = partial(thread_part, parts, T.min(own, statistics - 1), size)
                center, squares = merged(part, together * down, T.float32(size * together), lanes)
                if own < statistics and thread % lanes == 0:
                    if held:
                        inbox[own, piece, 0] = center
                        inbox[own, piece, 1] = squares
                    elif slab * block_c + own < C:
                        moments[0, sample, slab * block_c + own, piece] = center
                        moments[1, sample, slab * block_c + own, piece] = squares

            if held:
                T.sync_threads()
                if clustered:
                    exchange(inbox, arrived, piece)
                if active and slab * block_c + column * wide < C:
                    for v in T.unroll(V):
                        group = (column * wide + v % wide) // together
                        var = inbox[group, piece, 1] / (P * together) + eps
                        set_terms(terms, v, inbox[group, piece, 0], var, affine, v)
                    for i in T.unroll(unrolled):
                        if i < steps:
                            store_normalized(items, i, terms, y, vector_of(i))
                    if in_smem > 0:
                        for step in T.serial(steps - unrolled):
                            store_normalized(read_held(x_smem, step), 0, terms, y, vector_of(unrolled + step))

    if held:
        return with_inputs(only(tile_moments, {"x", "eps", "y"}), list(norm.affine.values()))
    return only(tile_moments, {"x", "moments"})
