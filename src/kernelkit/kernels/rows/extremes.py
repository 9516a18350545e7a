"""The greatest or least value along the middle axis of x [outer, length, inner], and where it first stands."""

import tilelang.language as T
import torch
from tvm.tirx import PrimFunc

from kernelkit.compiler.program import compile_once
from kernelkit.core.dtypes import dtype_name
from kernelkit.kernels.common.sizes import in_register
from kernelkit.kernels.kernel import UNCHECKED

THREADS, LOADS = 256, 16


def first_extreme(greatest: bool, dtype: str) -> PrimFunc:
    """A thread walks each axis, so that a warp's loads merge. As in torch, a NaN is the extreme."""
    count, results = T.dynamic("count", "int64"), T.dynamic("results", "int64")
    by_thread = T.Fragment((THREADS,), forward_fn=lambda t: (t, 0))

    @T.prim_func
    def first_extreme(
        x: T.Tensor((count,), dtype), length: T.int32, inner: T.int64,
        values: T.Tensor((results,), dtype), positions: T.Tensor((results,), "int64"),
    ) -> None:  # fmt: skip
        T.annotate_pass_configs(UNCHECKED)
        with T.Kernel(T.cast(T.ceildiv(results, THREADS), "int32"), threads=THREADS) as block:
            raw = T.alloc_local(LOADS, dtype)
            best, place = T.alloc_local(1, "float32"), T.alloc_local(1, "int32")
            for t in T.Parallel(THREADS, loop_layout=by_thread):
                result = T.cast(block, "int64") * THREADS + t
                if result < results:
                    first = in_register(T.truncdiv(result, inner) * (length - 1) * inner + result)
                    best[0], place[0] = T.float32(x[first]), 0
                    for step in T.serial(T.ceildiv(length, LOADS)):
                        for k in T.unroll(LOADS):  # Past the end, the last value comes again, and so cannot win.
                            raw[k] = x[first + T.cast(T.min(step * LOADS + k, length - 1), "int64") * inner]
                        for k in T.unroll(LOADS):
                            value = T.float32(raw[k])
                            beats = value > best[0] if greatest else value < best[0]
                            wins = in_register(T.Or(beats, T.And(T.isnan(value), T.Not(T.isnan(best[0])))))
                            place[0] = T.Select(wins, step * LOADS + k, place[0])
                            best[0] = T.Select(wins, value, best[0])
                    values[result], positions[result] = best[0], place[0]

    return first_extreme


def extremes(x: torch.Tensor, greatest: bool) -> tuple[torch.Tensor, torch.Tensor]:
    """`x` is dense. The values and the positions are flat."""
    outer, length, inner = x.shape
    values, positions = (torch.empty(outer * inner, dtype=dtype, device=x.device) for dtype in (x.dtype, torch.int64))
    compile_once(first_extreme, greatest, dtype_name(x.dtype))(x.view(-1), length, inner, values, positions)
    return values, positions
