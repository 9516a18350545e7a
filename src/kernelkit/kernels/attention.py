"""Portable attention: a block takes a tile of queries through the keys, with a running softmax."""

import itertools
import math
from collections.abc import Callable
from typing import Any

import tilelang.language as T
import torch
from tvm.tirx import PrimFunc

from kernelkit.dtypes import ITEMSIZE
from kernelkit.errors import InputError
from kernelkit.kernels import Kernel, Schedule, replayable
from kernelkit.kernels.products import multiply_float32, padded_layout, register_layout
from kernelkit.targets import Target

LOG2_E = math.log2(math.e)
FLOOR = -1e38
"""Where a row's maximum starts: finite, so that a masked row never subtracts -inf from itself."""
MAX_D = 256
Strides = tuple[int, ...] | None


def heads_tensor(shape: tuple[int, ...], strides: Strides, dtype: str) -> Any:
    return T.StridedTensor(shape, tuple(strides), dtype) if strides else T.Tensor(shape, dtype)


def attention(
    B: int, H: int, H_KV: int, S: int, S_KV: int, D: int, dtype: str, causal: bool,
    block_m: int, block_n: int, stages: int, threads: int,
    strides_q: Strides = None, strides_k: Strides = None, strides_v: Strides = None, strides_o: Strides = None,
) -> PrimFunc:  # fmt: skip
    width, scale, tiles = _width(D), LOG2_E / D**0.5, -(-S // block_m)
    tensor_cores, rows = dtype != "float32", T.GemmWarpPolicy.FullRow

    @T.prim_func
    def attention(
        q: heads_tensor((B, H, S, D), strides_q, dtype),
        k: heads_tensor((B, H_KV, S_KV, D), strides_k, dtype),
        v: heads_tensor((B, H_KV, S_KV, D), strides_v, dtype),
        o: heads_tensor((B, H, S, D), strides_o, dtype),
    ) -> None:
        T.annotate_pass_configs({"tl.disable_warp_specialized": True})
        with T.Kernel(B * H * tiles, threads=threads) as block:
            q_shared = T.alloc_shared((block_m, width), dtype)
            k_shared = T.alloc_shared((block_n, width), dtype)
            v_shared = T.alloc_shared((block_n, width), dtype)
            weights = (T.alloc_fragment if tensor_cores else T.alloc_shared)((block_m, block_n), dtype)
            scores = T.alloc_fragment((block_m, block_n), "float32")
            total = T.alloc_fragment((block_m, width), "float32")
            peak = T.alloc_fragment((block_m,), "float32")
            decay = T.alloc_fragment((block_m,), "float32")
            norm = T.alloc_fragment((block_m,), "float32")
            if not tensor_cores:
                T.annotate_layout(
                    {
                        q_shared: padded_layout(q_shared),
                        k_shared: padded_layout(k_shared),
                        weights: padded_layout(weights),
                        scores: register_layout(scores, threads, transpose_b=True),
                        total: register_layout(total, threads),
                    }
                )
            batch, head = block // tiles // H, block // tiles % H
            row = (tiles - 1 - block % tiles) * block_m  # Under a causal mask, the longest rows start first.
            steps = T.ceildiv(T.min(row + block_m, S_KV) if causal else S_KV, block_n)
            T.copy(q[batch, head, row : row + block_m, 0:width], q_shared, disable_tma=True)
            T.fill(peak, FLOOR)
            T.clear(norm)
            T.clear(total)
            for step in T.Pipelined(steps, num_stages=stages if block_n < S_KV and stages > 1 else 0):
                column = step * block_n
                T.copy(k[batch, head // (H // H_KV), column : column + block_n, 0:width], k_shared, disable_tma=True)
                T.copy(v[batch, head // (H // H_KV), column : column + block_n, 0:width], v_shared, disable_tma=True)
                T.clear(scores)
                if tensor_cores:
                    T.gemm(q_shared, k_shared, scores, transpose_B=True, policy=rows)
                else:
                    multiply_float32(q_shared, k_shared, scores, transpose_b=True)
                if column + block_n > (T.min(row + 1, S_KV) if causal else S_KV):
                    for i, j in T.Parallel(block_m, block_n):
                        last = T.min(row + i, S_KV - 1) if causal else S_KV - 1
                        scores[i, j] = T.Select(column + j <= last, scores[i, j], -T.infinity("float32"))
                T.copy(peak, decay)
                T.reduce_max(scores, peak, dim=1, clear=False)
                for i in T.Parallel(block_m):
                    decay[i] = T.exp2((decay[i] - peak[i]) * scale)
                    norm[i] *= decay[i]
                for i, j in T.Parallel(block_m, block_n):
                    scores[i, j] = T.exp2((scores[i, j] - peak[i]) * scale)
                for i, j in T.Parallel(block_m, width):
                    total[i, j] *= decay[i]
                T.reduce_sum(scores, norm, dim=1, clear=False)
                T.copy(scores, weights)
                if tensor_cores:
                    T.gemm(weights, v_shared, total, policy=rows)
                else:
                    multiply_float32(weights, v_shared, total)
            for i, j in T.Parallel(block_m, width):
                total[i, j] /= norm[i]
            T.copy(total, o[batch, head, row : row + block_m, 0:width])

    return attention


def _width(D: int) -> int:
    return -(-D // 32) * 32


def space(dtype: str, target: Target) -> list[Schedule]:
    if not target.cuda:
        choices = itertools.product((16, 32, 64), (16, 64), (1,))
    else:
        choices = itertools.product((32, 64) if dtype == "float32" else (64, 128), (32, 64, 128), (1, 2))
    return [_schedule(*choice, dtype) for choice in choices]


def _schedule(block_m: int, block_n: int, stages: int, dtype: str) -> Schedule:
    """A warp takes 16 rows on tensor cores, and 8 in float32."""
    threads = block_m * (4 if dtype == "float32" else 2)
    return {"block_m": block_m, "block_n": block_n, "stages": stages, "threads": threads}


def default(D: int, dtype: str, target: Target) -> Schedule:
    """The first of these that fits in shared memory. Before Ampere, copies are synchronous: stages gain nothing."""
    if not target.cuda:
        return _schedule(32, 64, 1, dtype)
    tiles = [(128, 64, 2)] * (dtype != "float32" and D <= 128) + [(64, 64, 2), (64, 64, 1), (64, 32, 1), (16, 16, 1)]
    for block_m, block_n, stages in tiles:
        stages = stages if target.capability >= 80 else 1
        values = (block_m + 2 * stages * block_n) * _width(D)
        if dtype == "float32":
            values += block_m * (block_n + 8) + 4 * stages * block_n
        if values * ITEMSIZE[dtype] <= target.shared_bytes:
            break
    return _schedule(block_m, block_n, stages, dtype)


def front(run: Callable[..., torch.Tensor], q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, **options: Any) -> Any:
    if q.dim() == k.dim() == 4:
        if q.shape[1] and (not k.shape[1] or q.shape[1] % k.shape[1]):
            raise InputError(f"attention: q's {q.shape[1]} heads must be a multiple of k's {k.shape[1]}")
        if q.shape[3] > MAX_D:
            raise InputError(f"attention: the head size is {q.shape[3]}; the limit is {MAX_D}")
    return run(q, k, v, **options)


ATTENTION = replayable(Kernel(attention, space, default, front=front))
