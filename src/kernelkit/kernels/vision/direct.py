"""Folds a window of one channel into each output, as depthwise convolutions and pools do.

A thread computes a strip of one column, for a vector of channels if they lie last. It loads from clamped indices and
masks afterwards, so the compiler keeps a value that several of the strip's outputs need in a register.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import tilelang.language as T
import torch
from tvm.tirx import Buffer, PrimExpr, PrimFunc

from kernelkit.compiler.program import compile
from kernelkit.core.dtypes import ITEMSIZE
from kernelkit.core.integers import ceil_div
from kernelkit.kernels.common.formats import as_stored, empty_in_format, in_order
from kernelkit.kernels.common.indices import MAX_LENGTH, require_size
from kernelkit.kernels.common.signatures import flat, with_inputs
from kernelkit.kernels.common.sizes import Size, in_register
from kernelkit.kernels.common.threads import PER_THREAD, as_words, vector_width, widened
from kernelkit.kernels.common.tiles import swap_if
from kernelkit.kernels.kernel import Schedule
from kernelkit.kernels.vision.windows import Axis, locate, ravel, unravel

MAX_UNROLLED = 11
"""The most inner taps that are unrolled."""
FAR_APART = 4
MAX_LANES = 16
"""The most vectors of channels whose weights a block holds."""
MAX_HELD_BYTES = 32768
SPACE = {"threads": [64, 128, 256], "rows": [1, 2, 4, 8]}
DEFAULT: Schedule = {"threads": 128, "rows": 4}


@dataclass(frozen=True)
class Fold:
    """Values are float32. `channel` is the output's."""

    identity: float
    step: Callable[[PrimExpr, PrimExpr], PrimExpr]
    """`step(acc, value)`. The padding's value is the identity."""
    finish: Callable[..., PrimExpr]
    """`finish(acc, channel, place)`."""
    weight: Callable[[Any, Any], PrimExpr] | None = None
    """`weight(channel, tap)` multiplies each value first. It has the dtype of x."""
    tensors: Sequence[Buffer] = ()
    """What the last two read. They become the program's parameters after `x`."""


def _twice(value: float, dtype: str) -> int:
    """The word that holds two of a 16-bit value."""
    return int(torch.full((2,), value, dtype=getattr(torch, dtype), device="cpu").view(torch.uint32).item())


def direct(
    fold: Fold, B: Size, C: int, K: int, axes: Sequence[Axis], dtype: str, channels_last: bool, threads: int, rows: int
) -> PrimFunc:
    """Each of the C channels gives K / C of the result's."""
    require_size("rows", rows, 1)
    deep, down, across = axes
    window = [axis.window for axis in axes]
    V = vector_width(dtype, C) if channels_last and K == C else 1
    rows = min(rows, down.out)
    x_shape = in_order(channels_last, B, C, [axis.size for axis in axes])
    y_shape = in_order(channels_last, B, K, [axis.out for axis in axes])
    # The inner taps go down a column, whose values the strip shares. But where a warp's windows lie far apart in a row,
    # each load uses little of its sectors, and the rest would leave the cache before the next column needs it.
    by_rows = not channels_last and across.size >= FAR_APART * across.out
    outer_taps, inner_taps = swap_if(by_rows, across.taps, down.taps)
    each_inner = T.unroll if inner_taps <= MAX_UNROLLED else T.serial

    # In w a tap's channels lie a window apart. So a block takes a slab of them, and holds its weights side by side.
    vectors, weighted = K // V, fold.weight is not None
    tap_bytes = (MAX_LANES + 1) * V * ITEMSIZE[dtype]
    held = weighted and channels_last and math.prod(window) * tap_bytes <= MAX_HELD_BYTES
    slabs = ceil_div(vectors, MAX_LANES) if held else 1
    lanes = ceil_div(vectors, slabs)
    work = in_order(channels_last, B, lanes, [deep.out, ceil_div(down.out, rows), across.out])

    def share_of(thread: Any) -> tuple[Any, ...]:
        batch, *rest = map(in_register, unravel(thread, work))
        return (batch, rest[-1], *rest[:-1]) if channels_last else (batch, *rest)

    def offset(shape: Sequence[Size], batch: Any, channel: Any, place: Sequence[Any]) -> Any:
        """In vectors."""
        return ravel(in_order(channels_last, batch, channel, place), [*shape[:-1], shape[-1] // V])

    def source(batch: Any, vector: Any, place: Sequence[Any], taps: Sequence[Any]) -> tuple[Any, Any]:
        indices, exists = locate(axes, place, taps)
        clamped = [T.clamp(index, 0, axis.size - 1) for index, axis in zip(indices, axes, strict=True)]
        return in_register(offset(x_shape, batch, vector // (K // C), clamped)), exists

    def tap_of(place: Sequence[Any], taps: Sequence[Any]) -> Any:
        along = zip(axes, taps, place, strict=True)
        return ravel([T.min(axis.tap_in_window(tap, at), axis.window - 1) for axis, tap, at in along], window)

    weight = fold.weight or (lambda *_: T.cast(1, dtype))

    @T.macro
    def hold_weights(w_smem: Buffer, first: Any) -> None:
        taps = math.prod(window)
        together = max(1, threads // taps)  # Channels.
        own, own_tap = unravel(T.get_thread_binding(), (together, taps))
        for step in T.unroll(ceil_div(lanes * V, together)):
            for more in T.unroll(ceil_div(taps, threads)):
                channel = step * together + own
                if own < together and channel < lanes * V and first + channel < K and more * threads + own_tap < taps:
                    w_smem[more * threads + own_tap, channel] = weight(first + channel, more * threads + own_tap)
        T.sync_threads()

    @T.macro
    def pad(items: Buffer, exists: PrimExpr) -> None:
        if ITEMSIZE[dtype] == 2 and V > 1:
            for v in T.unroll(V // 2):
                as_words(items)[v] = T.Select(exists, as_words(items)[v], T.uint32(_twice(fold.identity, dtype)))
        else:
            for v in T.unroll(V):
                items[v] = T.Select(exists, items[v], T.cast(fold.identity, dtype))

    @T.prim_func
    def fold_windows(x: T.Tensor(x_shape, dtype), y: T.Tensor(y_shape, dtype)) -> None:
        T.annotate_pass_configs(PER_THREAD)
        with T.Kernel(ceil_div(math.prod(work), threads) * slabs, threads=threads) as block:
            items = T.alloc_local((V,), dtype)
            weights = T.alloc_local((V,), dtype)
            acc = T.alloc_local((rows, V), "float32")
            if held:
                w_smem = T.alloc_shared((math.prod(window), (lanes | 1) * V), dtype)  # Odd, against bank conflicts.
                hold_weights(w_smem, block % slabs * lanes * V)
            thread = block // slabs * threads + T.get_thread_binding()
            batch, lane, plane, strip, column = share_of(thread)
            vector = in_register(block % slabs * lanes + lane)
            if thread < math.prod(work) and vector < vectors:
                for i in T.unroll(rows):
                    for v in T.unroll(V):
                        acc[i, v] = T.float32(fold.identity)
                for t in T.serial(deep.taps):
                    for outer in T.serial(outer_taps):
                        for inner in each_inner(inner_taps):
                            s, r = swap_if(by_rows, outer, inner)
                            for i in T.unroll(rows):
                                place = (plane, strip * rows + i, column)
                                at, exists = source(batch, vector, place, (t, r, s))
                                tap = in_register(tap_of(place, (t, r, s)))
                                for v in T.vectorized(V):
                                    items[v] = flat(x)[at * V + v]
                                if held:
                                    for v in T.vectorized(V):
                                        weights[v] = w_smem[tap, lane * V + v]
                                else:
                                    for v in T.unroll(V):
                                        weights[v] = weight(vector * V + v, tap)
                                pad(items, exists)
                                for v in T.unroll(V):
                                    term = widened(items, v) * widened(weights, v) if weighted else widened(items, v)
                                    acc[i, v] = fold.step(acc[i, v], term)
                for i in T.unroll(rows):
                    place = (plane, strip * rows + i, column)
                    if strip * rows + i < down.out:
                        for v in T.unroll(V):
                            items[v] = fold.finish(acc[i, v], vector * V + v, place)
                        to = in_register(offset(y_shape, batch, vector, place))
                        for v in T.vectorized(V):
                            flat(y)[to * V + v] = items[v]

    return with_inputs(fold_windows, fold.tensors)


def launching(func: PrimFunc, K: int, axes: Sequence[Axis], channels_last: bool) -> Callable[..., torch.Tensor]:
    """A program over windows as a function of x and its other inputs. The result has the format of x.

    Offsets have 32 bits, so a larger batch takes several launches.
    """
    program = compile(func)

    def run(x: torch.Tensor, *others: torch.Tensor) -> torch.Tensor:
        y = empty_in_format(x, (len(x), K, *(axis.out for axis in axes)), channels_last)
        samples = MAX_LENGTH // max(x.shape[1:].numel(), y.shape[1:].numel())
        for x_part, y_part in zip(x.split(samples), y.split(samples), strict=True):
            program(as_stored(x_part, channels_last), *others, as_stored(y_part, channels_last))
        return y

    return run
