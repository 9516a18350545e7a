"""Copies any view into dense, aligned memory, which is what the other programs read."""

import functools
from collections.abc import Callable, Sequence

import tilelang.language as T
import torch
from tvm.tirx import PrimExpr, PrimFunc

from kernelkit.compiler.program import compile, compile_once
from kernelkit.kernels.kernel import UNCHECKED

ALIGNMENT = 16
"""Vector loads and TMA need addresses that are multiples of this."""
_WORDS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def strided_copy(rank: int, dtype: str, tile: int = 1024, back: bool = False) -> PrimFunc:
    """Sizes and strides are arguments, so one program serves every view of a rank. Padding becomes zero.

    With `back`, it copies from `dense` into the view.
    """
    span, count = T.dynamic("span", "int64"), T.dynamic("count", "int64")
    sizes, strides = (tuple(T.dynamic(f"{name}{axis}", "int64") for axis in range(rank)) for name in ("size", "stride"))

    def offset(row: PrimExpr, column: PrimExpr) -> PrimExpr:
        total = column * strides[-1]
        for size, stride in zip(sizes[-2::-1], strides[-2::-1], strict=True):
            total, row = total + T.truncmod(row, size) * stride, T.truncdiv(row, size)
        return total

    @T.prim_func
    def pack(
        view: T.StridedTensor(sizes, strides, dtype),
        source: T.Tensor((span,), dtype),
        width: T.int64,
        dense: T.Tensor((count,), dtype),
    ) -> None:
        with T.Kernel(T.cast(T.ceildiv(count, tile), "int32"), threads=256) as block:
            for i in T.Parallel(tile):
                index = T.cast(block, "int64") * tile + i
                if index < count:
                    row, column = T.truncdiv(index, width), T.truncmod(index, width)
                    if back:
                        source[offset(row, column)] = dense[index]
                    else:
                        dense[index] = T.if_then_else(column < sizes[-1], source[offset(row, column)], 0)

    return pack


@functools.cache
def _program(rank: int, word: torch.dtype, back: bool) -> Callable[..., None]:
    return compile(strided_copy(rank, str(word).removeprefix("torch."), back=back), pass_configs=UNCHECKED)


def _copy(x: torch.Tensor, dense: torch.Tensor, back: bool) -> None:
    if x.numel():
        word = _WORDS[x.element_size()]
        view = (x if x.dim() else x[None]).view(word)
        span = 1 + sum((size - 1) * stride for size, stride in zip(view.shape, view.stride(), strict=True))
        width = dense.shape[-1] if x.dim() else 1
        _program(view.dim(), word, back)(view, view.as_strided((span,), (1,)), width, dense.view(-1).view(word))


def packed(x: torch.Tensor, width: int | None = None) -> torch.Tensor:
    """A dense copy of `x`, its last axis padded with zeros to `width`."""
    dense = torch.empty(x.shape if width is None else (*x.shape[:-1], width), dtype=x.dtype, device=x.device)
    _copy(x, dense, back=False)
    return dense


def _byte_copy() -> PrimFunc:
    threads = 128
    tile = 2 * threads * ALIGNMENT
    count = T.dynamic("count", "int64")

    @T.prim_func
    def copy(source: T.Tensor((count,), "int8"), y: T.Tensor((count,), "int8")) -> None:
        T.annotate_pass_configs(UNCHECKED)
        with T.Kernel(T.cast(T.ceildiv(count, tile), "int32"), threads=threads) as block:
            start = T.cast(block, "int64") * tile
            if start + tile <= count:  # With no bounds to check, it moves whole vectors.
                for i in T.Parallel(tile):
                    y[start + i] = source[start + i]
            else:
                for i in T.Parallel(tile):
                    if start + i < count:
                        y[start + i] = source[start + i]

    return copy


def unpack(dense: torch.Tensor, x: torch.Tensor) -> None:
    """Writes a dense tensor into the view `x`, which has its shape."""
    if x.numel() and is_dense(x) and is_dense(dense):
        source, y = (tensor.view(-1).view(torch.int8) for tensor in (dense, x))
        compile_once(_byte_copy)(source, y)
    else:
        _copy(x, dense, back=True)


def is_dense(x: torch.Tensor) -> bool:
    """Whether a program can read `x` as it lies."""
    return x.is_contiguous() and not x.data_ptr() % ALIGNMENT


def dense(x: torch.Tensor) -> torch.Tensor:
    return x if is_dense(x) else packed(x)


@functools.cache
def _filler(dtype: str, value: float, tile: int = 1024) -> Callable[..., None]:
    count = T.dynamic("count", "int64")

    @T.prim_func
    def fill(y: T.Tensor((count,), dtype)) -> None:
        with T.Kernel(T.cast(T.ceildiv(count, tile), "int32"), threads=256) as block:
            for i in T.Parallel(tile):
                y[T.cast(block, "int64") * tile + i] = value

    return compile(fill)


def filled(shape: Sequence[int], value: float, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    result = torch.empty(shape, dtype=dtype, device=device)
    if result.numel():
        _filler(str(dtype).removeprefix("torch."), value)(result.view(-1))
    return result
