"""True float32 in the Hopper GEMM: the consumers multiply on the CUDA cores, and leave global loads to TMA."""

import math
from typing import Any

import tilelang.language as T
from tilelang.layout import make_linear_layout, make_swizzled_layout

from kernelkit.core.errors import InputError
from kernelkit.core.integers import ceil_div
from kernelkit.core.targets import Target
from kernelkit.kernels.common import pipeline
from kernelkit.kernels.common.tiles import register_layout, swap_if, window
from kernelkit.kernels.gemm.config import Config
from kernelkit.kernels.gemm.cost import Pair, waves
from kernelkit.kernels.gemm.mainloop import MainLoop
from kernelkit.kernels.gemm.scheduler import Work
from kernelkit.kernels.kernel import Schedule

LEAST_SIDE = 512
"""Of N and K. Smaller products take the portable program, several of whose blocks share an SM."""
DEEP_K, DEEP_LEAST_N = 4096, 64
"""A deep product may be narrower, since only this program can split its K among idle SMs."""
VECTOR = 4
UNROLLED_FMAS = 1024
"""Of a thread. More would overflow the instruction cache."""
BLOCK_K, STAGES = 32, 4
SPEED = {(64, 64): 0.7, (64, 128): 0.85, (128, 64): 0.93, (128, 128): 0.97, (256, 128): 1.0}
"""By tile, of a step. A thread with more sums loads less for each product."""


def is_exact(dtype: str, tf32: bool) -> bool:
    return dtype == "float32" and not tf32


def is_large(N: int, K: int) -> bool:
    return min(N, K) >= LEAST_SIDE or (K >= DEEP_K and N >= DEEP_LEAST_N)


def require_supported(config: Config, step_hook: object) -> None:
    if config.swap_ab or step_hook or config.block_k % (2 * VECTOR):
        raise InputError("in true float32, block_m must be a multiple of 64 and block_k one of 8, with no step hook")


@T.macro
def _multiply(loop: MainLoop, stage: Any, k: Any, a_frag: Any, b_frag: Any, acc: Any) -> None:
    """`VECTOR` products for each sum, so that an operand with K contiguous is read in vectors too."""
    transpose_a, transpose_b = loop.problem.transpose_a, loop.problem.transpose_b
    T.copy(window(loop.pipe.smem, (stage, *swap_if(transpose_a, 0, k)), a_frag.shape), a_frag)
    T.copy(window(loop.b_smem, (stage, *swap_if(transpose_b, k, 0)), b_frag.shape), b_frag)
    for v in T.unroll(VECTOR):
        for i, j in T.Parallel(*acc.shape):
            acc[i, j] += a_frag[swap_if(transpose_a, i, v)] * b_frag[swap_if(transpose_b, v, j)]


def _layouts(loop: MainLoop, acc: Any) -> dict[Any, Any]:
    """Lanes read different rows only of a tile with K contiguous, and so only that needs a swizzle."""
    transpose_a, transpose_b = loop.problem.transpose_a, loop.problem.transpose_b
    return {
        acc: register_layout(acc, loop.config.consumer_threads, transpose_a, transpose_b),
        loop.pipe.smem: (make_linear_layout if transpose_a else make_swizzled_layout)(loop.pipe.smem),
        loop.b_smem: (make_swizzled_layout if transpose_b else make_linear_layout)(loop.b_smem),
    }


def _unrolled_depth(config: Config) -> int:
    sums = config.block_m * config.block_n // config.consumer_threads
    return math.gcd(config.block_k, max(VECTOR, 1 << (UNROLLED_FMAS // sums).bit_length() - 1))


@T.macro
def consume(loop: MainLoop, acc: Any, work: Work, done: Any) -> None:
    config, depth = loop.config, _unrolled_depth(loop.config)
    a_frag = T.alloc_fragment(swap_if(loop.problem.transpose_a, config.block_m, VECTOR), "float32")
    b_frag = T.alloc_fragment(swap_if(loop.problem.transpose_b, VECTOR, config.block_n), "float32")
    T.annotate_layout(_layouts(loop, acc))
    T.clear(acc)
    for step in T.serial(work.steps):
        count = done + step
        pipeline.wait(loop.pipe, count)
        for outer in T.unroll(config.block_k // depth, unroll_factor=1):
            for inner in T.unroll(depth // VECTOR):
                _multiply(loop, count % config.stages, outer * depth + inner * VECTOR, a_frag, b_frag, acc)
        T.sync_warp()
        pipeline.release(loop.pipe, count)
    # Vector stores would tie each sum to the register bank of its B. A sum that ptxas cannot see through frees it.
    for i, j in T.Parallel(*acc.shape):
        acc[i, j] = T.call_pure_extern("float32", "__fadd_rn", acc[i, j], 0.0)


def _schedule(tile: Pair, splits: int, target: Target) -> Schedule:
    knobs = {"block_k": BLOCK_K, "stages": STAGES, "cluster_m": 1, "cluster_n": 1}
    return {"block_m": tile[0], "block_n": tile[1], **knobs, "splits": splits, "blocks": target.sms}


def space(K: int, target: Target) -> list[Schedule]:
    """Adding up a part takes about a step, so the best count of parts is near the root of the steps.

    It is a power of two, so that few programs serve all K. The largest tile has no registers left to add up parts.
    """
    splits = 2 ** int(math.log2(max(1, K // BLOCK_K)) / 2)
    return [_schedule(tile, 1 if tile[0] > 128 else splits, target) for tile in SPEED]


def default(M: int, N: int, K: int, target: Target, B: int = 1) -> Schedule:
    steps = ceil_div(K, BLOCK_K)

    def time(schedule: Schedule) -> float:
        block_m, block_n = schedule["block_m"], schedule["block_n"]
        tiles = B * ceil_div(M, block_m) * ceil_div(N, block_n)
        full_waves, tail, parts = waves(tiles, target.sms, schedule["splits"])
        tail_steps = steps / parts + parts - 1 if tail else 0
        return (full_waves * steps + tail_steps) * block_m * block_n / SPEED[block_m, block_n]

    return min(space(K, target), key=time)
