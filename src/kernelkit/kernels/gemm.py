"""The portable GEMM: one block per output tile, its K loop pipelined by TileLang."""

import itertools
import math
from typing import Any

import tilelang.language as T
from tvm.tirx import PrimFunc

from kernelkit.dtypes import ITEMSIZE
from kernelkit.kernels import Kernel, Schedule, replayable
from kernelkit.kernels.epilogues import Epilogue, apply, trimmed
from kernelkit.kernels.products import multiply_float32, padded_layout, register_layout, window
from kernelkit.targets import Target


def matmul(
    M: int, N: int, K: int, dtype: str,
    block_m: int, block_n: int, block_k: int, stages: int, threads: int,
    B: int | None = None, tf32: bool = False, transpose_a: bool = False, transpose_b: bool = False,
    epilogue: Epilogue = None,
) -> PrimFunc:  # fmt: skip
    """With `B`, every matrix has a leading batch axis."""
    a_shape, a_tile = ((K, M), (block_k, block_m)) if transpose_a else ((M, K), (block_m, block_k))
    b_shape, b_tile = ((N, K), (block_n, block_k)) if transpose_b else ((K, N), (block_k, block_n))
    batch, tiles_m, tiles_n, steps = (B,) if B else (), -(-M // block_m), -(-N // block_n), -(-K // block_k)
    tensor_cores = dtype != "float32" or tf32
    # TMA hangs on rows that are no multiple of 16 bytes, and so does a pipeline of one step.
    tma = tensor_cores and steps > 1 and all(n * ITEMSIZE[dtype] % 16 == 0 for n in (a_shape[1], b_shape[1], N))
    depth = min(stages, steps) if steps > 1 else 0

    @T.prim_func
    def matmul(
        a: T.Tensor((*batch, *a_shape), dtype),
        b: T.Tensor((*batch, *b_shape), dtype),
        bias: T.Tensor((N,), dtype),
        addend: T.Tensor((*batch, M, N), dtype),
        c: T.Tensor((*batch, M, N), dtype),
    ) -> None:
        T.annotate_pass_configs({"tl.disable_warp_specialized": not tma})
        with T.Kernel(math.prod(batch) * tiles_m * tiles_n, threads=threads) as block:
            a_shared = T.alloc_shared(a_tile, dtype)
            b_shared = T.alloc_shared(b_tile, dtype)
            total = T.alloc_fragment((block_m, block_n), "float32")
            if not tensor_cores:
                T.annotate_min_blocks_per_sm(2 if block_m * block_n <= 64 * threads else 1)
                T.annotate_layout({total: register_layout(total, threads, transpose_a, transpose_b)})
                T.annotate_layout({a_shared: padded_layout(a_shared), b_shared: padded_layout(b_shared)})
            at = (block // (tiles_m * tiles_n),) if len(batch) else ()
            tile_m, tile_n = grouped_tile(block % (tiles_m * tiles_n), tiles_m, tiles_n)
            row, column = tile_m * block_m, tile_n * block_n
            T.clear(total)
            for step in T.Pipelined(steps, num_stages=depth):
                k = step * block_k
                T.copy(
                    window(a, (*at, k, row) if transpose_a else (*at, row, k), a_tile), a_shared, disable_tma=not tma
                )
                T.copy(
                    window(b, (*at, column, k) if transpose_b else (*at, k, column), b_tile),
                    b_shared,
                    disable_tma=not tma,
                )
                if tensor_cores:
                    T.gemm(a_shared, b_shared, total, transpose_a, transpose_b)
                else:
                    multiply_float32(a_shared, b_shared, total, transpose_a, transpose_b)
            for i, j in T.Parallel(block_m, block_n):
                place = (*at, row + i, column + j)
                c[place] = apply(epilogue, total[i, j], bias[column + j], addend[place])

    return trimmed(matmul, epilogue)


def grouped_tile(index: Any, tiles_m: int, tiles_n: int, group: int = 8) -> tuple[Any, Any]:
    """Walks the tiles in bands of `group` rows, so that blocks that run together share operands in L2."""
    first = index // (group * tiles_n) * group
    within = index % (group * tiles_n)
    height = group if tiles_m % group == 0 else T.min(group, tiles_m - first)
    return first + T.truncmod(within, height), T.truncdiv(within, height)


def space(dtype: str, target: Target, tf32: bool = False) -> list[Schedule]:
    names = ("block_m", "block_n", "block_k", "stages", "threads")
    if not target.cuda:
        choices = itertools.product((16, 64), (16, 64, 128), (16, 64), (2,), (128,))
    elif dtype == "float32" and not tf32:
        choices = itertools.product((64, 128), (64, 128), (8, 16, 32), (3,), (128, 256))
    else:
        choices = itertools.product((64, 128), (64, 128, 256), (32, 64), (2, 3), (128, 256))
    return [dict(zip(names, choice, strict=True)) for choice in choices]


def default(M: int, N: int, dtype: str, target: Target, B: int = 1, tf32: bool = False) -> Schedule:
    if not target.cuda:
        return {"block_m": 16, "block_n": 64, "block_k": 64, "stages": 2, "threads": 128}
    side = 128 if min(M, N) > 64 and target.sms <= B * -(-M // 128) * -(-N // 128) else 64
    stages = 3 if target.capability >= 80 else 2  # Before Ampere, copies are synchronous.
    if dtype == "float32":
        return {"block_m": side, "block_n": side, "block_k": 32 if tf32 else 16, "stages": stages, "threads": 2 * side}
    return {"block_m": side, "block_n": side, "block_k": 32, "stages": stages, "threads": 128}


MATMUL = replayable(Kernel(matmul, space, default))
