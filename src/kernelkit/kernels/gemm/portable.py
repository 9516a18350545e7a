"""The portable GEMM: one block per output tile, its K loop pipelined by TileLang."""

import itertools
import math

import tilelang.language as T
from tvm.tirx import PrimFunc

from kernelkit.core.integers import ceil_div
from kernelkit.core.targets import Target
from kernelkit.kernels.common.signatures import with_inputs
from kernelkit.kernels.common.sizes import Size, div, is_static, mod
from kernelkit.kernels.common.tiles import multiply_float32, padded_layout, register_layout, swap_if, window
from kernelkit.kernels.gemm.config import aligned
from kernelkit.kernels.gemm.epilogue import AnyEpilogue, StepHook, as_epilogue, bind_hook
from kernelkit.kernels.gemm.scheduler import grouped_tile
from kernelkit.kernels.kernel import Kernel, Schedule, replayable


def matmul(
    M: Size, N: int, K: Size, dtype: str,
    block_m: int, block_n: int, block_k: int, stages: int, threads: int,
    B: Size = None, tf32: bool = False, transpose_a: bool = False, transpose_b: bool = False,
    epilogue: AnyEpilogue = None, out_dtype: str | None = None, step_hook: StepHook | None = None,
) -> PrimFunc:  # fmt: skip
    """With `B`, every matrix has a leading batch axis."""
    batch_shape = () if B is None else (B,)
    a_shape = swap_if(transpose_a, M, K)
    b_shape = swap_if(transpose_b, K, N)
    a_tile = swap_if(transpose_a, block_m, block_k)
    b_tile = swap_if(transpose_b, block_k, block_n)
    tiles_m = ceil_div(M, block_m)
    tiles_n = ceil_div(N, block_n)
    k_steps = ceil_div(K, block_k)
    tensor_cores = dtype != "float32" or tf32
    # TMA hangs on rows that are no multiple of 16 bytes, and so does a pipeline of one step.
    several_steps = is_static(K) and k_steps > 1
    pipeline_stages = (min(stages, k_steps) if several_steps else 0) if is_static(K) else stages
    tma = tensor_cores and several_steps and all(aligned(n, dtype) == n for n in (a_shape[1], b_shape[1], N))
    out_dtype = out_dtype or dtype
    fused = as_epilogue(epilogue)
    operands = fused.tensors((*batch_shape, M, N), out_dtype)
    hook, hook_tensors = bind_hook(step_hook)

    @T.prim_func
    def matmul(
        a: T.Tensor((*batch_shape, *a_shape), dtype),
        b: T.Tensor((*batch_shape, *b_shape), dtype),
        c: T.Tensor((*batch_shape, M, N), out_dtype),
    ) -> None:
        T.annotate_pass_configs({"tl.disable_warp_specialized": not tma})
        with T.Kernel(math.prod(batch_shape) * tiles_m * tiles_n, threads=threads) as block:
            a_smem = T.alloc_shared(a_tile, dtype)
            b_smem = T.alloc_shared(b_tile, dtype)
            acc = T.alloc_fragment((block_m, block_n), "float32")
            product = acc if hook is None else T.alloc_fragment((block_m, block_n), "float32")
            if not tensor_cores:
                T.annotate_min_blocks_per_sm(2 if block_m * block_n <= 64 * threads else 1)
                T.annotate_layout({product: register_layout(product, threads, transpose_a, transpose_b)})
                T.annotate_layout({a_smem: padded_layout(a_smem), b_smem: padded_layout(b_smem)})
            batch = (div(block, tiles_m * tiles_n),) if len(batch_shape) else ()
            tile_m, tile_n = grouped_tile(mod(block, tiles_m * tiles_n), tiles_m, tiles_n)
            row = tile_m * block_m
            column = tile_n * block_n
            T.clear(acc)
            for step in T.Pipelined(k_steps, num_stages=pipeline_stages):
                k = step * block_k
                T.copy(window(a, (*batch, *swap_if(transpose_a, row, k)), a_tile), a_smem, disable_tma=not tma)
                T.copy(window(b, (*batch, *swap_if(transpose_b, k, column)), b_tile), b_smem, disable_tma=not tma)
                if hook is not None:
                    T.clear(product)
                if tensor_cores:
                    T.gemm(a_smem, b_smem, product, transpose_a, transpose_b)
                else:
                    multiply_float32(a_smem, b_smem, product, transpose_a, transpose_b)
                if hook is not None:
                    for i, j in T.Parallel(block_m, block_n):
                        acc[i, j] += hook(product[i, j], row + i, column + j, k)
            for i, j in T.Parallel(block_m, block_n):
                index = (*batch, row + i, column + j)
                c[index] = fused.apply(acc[i, j], operands, index)

    return with_inputs(matmul, [*hook_tensors, *operands])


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
    side = 128 if min(M, N) > 64 and target.sms <= B * ceil_div(M, 128) * ceil_div(N, 128) else 64
    stages = 3 if target.capability >= 80 else 2  # Before Ampere, copies are synchronous.
    if dtype == "float32":
        return {"block_m": side, "block_n": side, "block_k": 32 if tf32 else 16, "stages": stages, "threads": 2 * side}
    return {"block_m": side, "block_n": side, "block_k": 32, "stages": stages, "threads": 128}


def dynamic(
    B: int | None = None, transpose_a: bool = False, transpose_b: bool = False, step_hook: object = None
) -> list[str]:
    """The dims that count rows, so that no row's alignment depends on them: M, or K as in a weight's gradient.

    A hook's tensors have fixed shapes.
    """
    if step_hook:
        return []
    names = ["M"] if not transpose_a else [] if transpose_b else ["K"]
    return names if B is None else [*names, "B"]


MATMUL = replayable(Kernel(matmul, space, default, transposable=("a", "b"), dynamic=dynamic))
