"""The Hopper GEMM: persistent blocks in which one warp feeds the others by TMA.

The producer runs ahead into the next tile while the consumers store the last one. A cluster of
blocks fetches the operand that they share once, by multicast. Where tiles are too few to fill the card,
K is split among blocks, and a second launch adds up their float32 sums in a fixed order.
"""

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any

import tilelang.language as T
import torch
from tilelang.layout import make_quarter_bank_swizzled_layout, make_swizzled_layout
from tvm.tirx import PrimFunc

from kernelkit.compiler.program import compile
from kernelkit.kernels import Kernel, Schedule, replayable, ring
from kernelkit.kernels.epilogues import Epilogue, apply, reads, trimmed
from kernelkit.kernels.gemm import grouped_tile
from kernelkit.kernels.pack import packed
from kernelkit.kernels.products import window
from kernelkit.targets import Target

STAGING = 8192
"""The most elements that leave for global memory at a time."""


def persistent_matmul(
    batch: tuple[int, ...], M: int, N: int, K: int, dtype: str,
    block_m: int, block_n: int, block_k: int, stages: int, cluster_m: int, cluster_n: int, splits: int,
    blocks: int, band: int,
    transpose_a: bool, transpose_b: bool, epilogue: Epilogue, lead: int = 0,
) -> PrimFunc:  # fmt: skip
    """The rows of `a` and `b` come padded to a multiple of 16 bytes.

    The second warpgroup lets the first take a tile's last `lead` steps before it. Each then has the tensor cores
    while the other is in its epilogue.

    wgmma's tiles are 64 high, and any multiple of 8 wide. So where `block_m` is no multiple of 64, the tile is
    turned: computed as b's transpose times a's, and transposed back on its way out.
    """
    a_shape, a_tile = ((K, padded(M)), (block_k, block_m)) if transpose_a else ((M, padded(K)), (block_m, block_k))
    b_shape, b_tile = ((N, padded(K)), (block_n, block_k)) if transpose_b else ((K, padded(N)), (block_k, block_n))
    c_shape, c_dtype = ((splits, *batch, M, N), "float32") if splits > 1 else ((*batch, M, N), dtype)
    tiles_m, tiles_n = -(-M // (block_m * cluster_m)), -(-N // (block_n * cluster_n))
    steps, work = -(-K // (block_k * splits)), math.prod(batch) * splits * tiles_m * tiles_n
    turned = block_m % 64 > 0
    flip = functools.partial(ring.flipped, turned)
    height, width = flip(block_m, block_n)  # Of wgmma's accumulator.
    cluster, groups = cluster_m * cluster_n, min(2, height // 64)
    clusters, consumers = min(blocks // cluster, work), 128 * groups
    staged, panel = splits == 1 and padded(N) == N, math.gcd(width, 16 if turned else min(64, STAGING // height))
    part_shape, slots = (1, *flip(height, panel)), max(2, STAGING // (height * panel)) if turned else 2
    swizzled = make_quarter_bank_swizzled_layout if turned else make_swizzled_layout
    # TMA is slow to make zeros. Rows of `a` that are left unloaded only reach rows of `c` that are never stored.
    a_box = a_tile if transpose_a or block_m <= M else (padded(M), 64)
    # The group that waits still holds a stage, and the other must find all of its steps in the rest.
    lead = max(0, min(lead, stages - 1)) if groups > 1 and steps > 2 * stages else 0
    a_mask, b_mask = (2**size - 1 if size > 1 else None for size in (cluster_n, cluster_m))

    def start(tile: Any, size: int, extent: int, contiguous: bool) -> Any:
        """Where it can, a tile at the edge moves back inside, and stores some of its neighbour's results again."""
        movable = size <= extent and extent % (size * cluster) and not (contiguous and extent % 8)
        return T.min(tile * size, extent - size) if movable else tile * size

    def locate(block: Any, turn: Any) -> tuple[Any, ...]:
        """A tile's share of K, its place in the batch, and its corner."""
        index = turn * clusters + block // cluster
        outer = index // (tiles_m * tiles_n)
        tile_m, tile_n = grouped_tile(index % (tiles_m * tiles_n), tiles_m, tiles_n, max(1, band // cluster_m))
        row, column = tile_m * cluster_m + block % cluster_m, tile_n * cluster_n + block % cluster_n
        corner = start(row, block_m, M, transpose_a), start(column, block_n, N, True)
        return outer % splits, (outer // splits,) if batch else (), *corner

    @T.prim_func
    def matmul(
        a: T.Tensor((*batch, *a_shape), dtype),
        b: T.Tensor((*batch, *b_shape), dtype),
        bias: T.Tensor((N,), dtype),
        addend: T.Tensor((*batch, M, N), dtype),
        c: T.Tensor(c_shape, c_dtype),
    ) -> None:
        T.annotate_pass_configs(ring.BY_HAND)
        T.annotate_compile_flags([] if epilogue is None else ["--ftz=true"])  # Or each exp2 takes four instructions.
        with T.Kernel(
            clusters * cluster, threads=consumers + 128, cluster_dims=cluster if cluster > 1 else None
        ) as block:
            left = ring.alloc(stages, a_tile, dtype, consumers, cluster)
            right = T.alloc_shared((stages, *b_tile), dtype)  # It shares the barriers of `left`.
            staging = T.alloc_shared((slots, *part_shape[1:]), dtype)
            total = T.alloc_fragment((height, width), "float32")
            part = T.alloc_fragment(part_shape, dtype)
            biases = T.alloc_fragment((block_n,), dtype)
            if staged:
                T.annotate_layout({staging: swizzled(staging)})
                T.annotate_layout({part: ring.accumulator_layout(height, panel, groups, turned, rank=3)})
            turns = T.ceildiv(work - block // cluster, clusters)
            thread = T.get_thread_binding()
            if cluster > 1:
                T.pdl_sync()  # TileLang lets a launch in clusters start before the stream's last kernel has ended.

            if thread >= consumers:
                if groups > 1:
                    T.dec_max_nreg(40)
                if thread < consumers + 32:
                    for turn in T.serial(turns):
                        split, at, row, column = locate(block, turn)
                        for step in T.serial(steps):
                            count, k = turn * steps + step, (split * steps + step) * block_k
                            from_b = window(b, (*at, column, k) if transpose_b else (*at, k, column), b_tile)
                            slot = count % stages
                            ring.acquire(left, count)
                            for shift in T.unroll(0, a_tile[1], a_box[1]):
                                from_a = window(a, (*at, k, row) if transpose_a else (*at, row, k + shift), a_box)
                                into = window(left.tiles, (slot, 0, shift), a_box)
                                T.tma_copy(from_a, into, barrier=left.full[slot], cluster_mask=a_mask)
                            T.tma_copy(from_b, right[slot, :, :], barrier=left.full[slot], cluster_mask=b_mask)
                            ring.publish(left, count)
            else:
                if groups > 1:
                    T.inc_max_nreg(232)
                for turn in T.serial(turns):
                    split, at, row, column = locate(block, turn)
                    if reads(epilogue, "bias"):
                        T.copy(bias[column : column + block_n], biases)
                    for step in T.serial(steps):
                        count = turn * steps + step
                        if lead and step == steps - lead and thread >= 128:
                            T.sync_threads(1, 256)
                        ring.wait(left, count)
                        T.wgmma_gemm(
                            *flip(left.tile(count), right[count % stages, :, :]), total,
                            *flip(transpose_a != turned, transpose_b != turned),
                            T.GemmWarpPolicy.FullRow, clear_accum=step == 0,
                        )  # fmt: skip
                        T.wait_wgmma(1)  # This step's products stay in flight; the last step's stage is free.
                        if step > 0:
                            ring.release(left, count - 1)
                    if lead and thread < 128:
                        T.named_barrier_arrive(1, 256)
                    T.wait_wgmma(0)
                    T.warpgroup_fence_operand(total, num_regs=block_m * block_n // consumers)
                    ring.release(left, turn * steps + steps - 1)
                    if staged:  # In narrow parts, which leaves room for another stage.
                        for p in T.unroll(width // panel, explicit=True):
                            down, across = flip(0, p * panel)
                            for i, j in T.Parallel(*part_shape[1:]):
                                place = (*at, row + down + i, column + across + j)
                                part[0, i, j] = apply(
                                    epilogue, total[flip(down + i, across + j)], biases[across + j], addend[place]
                                )
                            corner = (*at, row + down, column + across)
                            ring.store(part, staging, turn * (width // panel) + p, c, corner, groups, turned)
                    else:
                        for i, j in T.Parallel(block_m, block_n):
                            place = (*at, row + i, column + j)
                            c[(split, *place) if splits > 1 else place] = apply(
                                epilogue, total[flip(i, j)], biases[j], addend[place]
                            )
                T.tma_store_wait(0)
            if cluster > 1:
                T.cluster_sync()  # A block must outlive its partners' last arrivals at its barriers.

    return trimmed(matmul, epilogue)


def add_splits(shape: tuple[int, ...], splits: int, dtype: str, epilogue: Epilogue, tile: int = 512) -> PrimFunc:
    size = math.prod(shape)

    def place(index: Any) -> tuple[Any, ...]:
        return tuple(index // math.prod(shape[axis + 1 :]) % extent for axis, extent in enumerate(shape))

    def total(sums: Any, index: Any) -> Any:
        return sum((sums[(split, *place(index))] for split in range(1, splits)), sums[(0, *place(index))])

    @T.prim_func
    def add_splits(
        sums: T.Tensor((splits, *shape), "float32"),
        bias: T.Tensor(shape[-1:], dtype),
        addend: T.Tensor(shape, dtype),
        c: T.Tensor(shape, dtype),
    ) -> None:
        with T.Kernel(T.ceildiv(size, tile), threads=128) as block:
            for i in T.Parallel(tile):
                index = block * tile + i
                if index < size:
                    c[place(index)] = apply(epilogue, total(sums, index), bias[index % shape[-1]], addend[place(index)])

    return trimmed(add_splits, epilogue)


def padded(extent: int) -> int:
    return -(-extent // 8) * 8


def matmul(
    M: int, N: int, K: int, dtype: str,
    block_m: int, block_n: int, block_k: int, stages: int, cluster_m: int, cluster_n: int, splits: int,
    blocks: int, band: int = 16,
    B: int | None = None, transpose_a: bool = False, transpose_b: bool = False, epilogue: Epilogue = None,
    lead: int = 3,
) -> PrimFunc | Callable[..., torch.Tensor]:  # fmt: skip
    if min(cluster_m, cluster_n) > 1 or stages < 2:
        raise ValueError("a cluster is one row or one column of blocks, and the pipeline has at least two stages")
    if block_m % 16 or (block_m % 64 and block_n not in (64, 128, 256)):
        raise ValueError("block_m must be a multiple of 64, or one of 16 with a block_n of 64, 128 or 256")
    batch = (B,) if B else ()
    func = persistent_matmul(
        batch, M, N, K, dtype, block_m, block_n, block_k, stages, cluster_m, cluster_n, splits, blocks, band,
        transpose_a, transpose_b, epilogue if splits == 1 else None, lead,
    )  # fmt: skip
    if splits == 1 and (M if transpose_a else K) % 8 == (K if transpose_b else N) % 8 == 0:
        return func
    multiply = compile(func)
    add = compile(add_splits((*batch, M, N), splits, dtype, epilogue)) if splits > 1 else None

    def run(a: torch.Tensor, b: torch.Tensor, *operands: torch.Tensor) -> torch.Tensor:
        a, b = (packed(x, padded(x.shape[-1])) if x.shape[-1] % 8 else x for x in (a, b))
        return add(multiply(a, b), *operands) if add else multiply(a, b, *operands)

    return run


TILES = {
    (128, 256): 1.0, (256, 128): 0.97, (128, 192): 0.97, (128, 128): 0.88,
    (64, 128): 0.68, (128, 64): 0.62, (64, 64): 0.5,
}  # fmt: skip
"""Each tile's speed, as a share of the best. A small tile moves more bytes for each product."""
TURNED = {
    (144, 128): 0.86, (160, 128): 0.9, (176, 128): 0.9, (208, 128): 0.9, (224, 128): 0.9, (240, 128): 0.92,
    (80, 256): 0.87,
}  # fmt: skip
"""The same for the tiles in between, which can fill a wave that the others leave half empty."""


def _schedule(block_m: int, block_n: int, cluster_m: int, cluster_n: int, splits: int, target: Target) -> Schedule:
    """A step of the smallest tile takes less time than its barriers do, and so goes twice as deep."""
    block_k = 128 if block_m * block_n <= 64 * 64 else 64
    staging = 2 * STAGING if block_m % 64 else 4 * min(block_m * min(block_n, 64), STAGING)
    room = target.shared_bytes - 1024 - (staging if splits == 1 else 0)
    stages = min(8, room // (2 * block_k * (block_m + block_n)))
    knobs = {"block_m": block_m, "block_n": block_n, "block_k": block_k, "stages": stages}
    return knobs | {"cluster_m": cluster_m, "cluster_n": cluster_n, "splits": splits, "blocks": target.sms}


def space(M: int, N: int, target: Target, B: int = 1, K: int = 0) -> list[Schedule]:
    """Splits of K where tiles are few, and otherwise a pipeline of one stage less."""
    pairs = ((1, 1), (2, 1), (1, 2))
    plain = [_schedule(*tile, *pair, 1, target) for tile in TILES for pair in pairs]
    turned = [_schedule(*tile, *pair, 1, target) for tile in TURNED for pair in pairs[: 3 if K % 64 or N % 64 else 1]]
    if target.sms < 2 * B * -(-M // 128) * -(-N // 256):
        return plain + [schedule | {"stages": schedule["stages"] - 1} for schedule in plain[:15]] + turned
    tiles = ((128, 256), (128, 128), (128, 64), (64, 128), (64, 64))
    return plain + [_schedule(*tile, 1, 1, splits, target) for tile in tiles for splits in (2, 4, 8)] + turned


STRADDLING_ROW = 135
"""Where a tile's rows straddle L2's lines, fetching one takes as long as this many of a tile's products."""
WORTH_A_CLUSTER = 5e7
"""A block's products in about 15 µs. A cluster costs 1 to 3 µs, and gains only where rows straddle lines."""


def default(M: int, N: int, K: int, target: Target, B: int = 1, transpose_a: bool = False) -> Schedule:
    """The tile whose waves end soonest. K is split if that leaves half of the card idle."""

    def count(tile: tuple[int, int], pair: tuple[int, int] = (1, 1)) -> int:
        return B * -(-M // (tile[0] * pair[0])) * -(-N // (tile[1] * pair[1])) * max(pair)

    def compute(tile: tuple[int, int], pair: tuple[int, int] = (1, 1)) -> float:
        return -(-count(tile, pair) // target.sms) * tile[0] * tile[1] / (TILES | TURNED)[tile]

    def straddling(tile: tuple[int, int], pair: tuple[int, int]) -> float:
        rows = tile[0] / pair[1] + tile[1] / pair[0]
        return max(compute(tile, pair), count(tile, pair) / target.sms * rows * STRADDLING_ROW)

    tiles = [tile for tile in TILES if tile[0] < max(2 * M, 65) and tile[1] < max(2 * N, 65)]
    if not transpose_a and N % 8 == 0:  # Or a turned tile loads, or stores, in small pieces.
        tiles += [tile for tile in TURNED if tile[0] <= M and tile[1] <= N and target.sms < 2 * count(tile)]
    tile = min(tiles, key=compute)
    splits = max(1, min(target.sms // count(tile), K // 1024))
    pair = (1, 1)
    if splits == 1 and M > 64 and K >= 1024 and (K % 64 or N % 64) and compute(tile) * K > WORTH_A_CLUSTER:
        tile, pair = min(itertools.product(tiles, [(2, 1), (1, 2), pair]), key=lambda choice: straddling(*choice))
    return _schedule(*tile, *pair, splits, target)


def applies(dtype: str) -> bool:
    return dtype != "float32"


MATMUL = replayable(Kernel(matmul, space, default, applies))
