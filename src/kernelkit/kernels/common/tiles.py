"""Tiles of a matrix, and their product in true float32."""

from typing import Any

import tilelang.language as T

from kernelkit.core.errors import InputError

UNROLLED_DEPTH = 8


def swap_if(swap: bool, i: Any, j: Any) -> tuple[Any, Any]:
    return (j, i) if swap else (i, j)


def window(tensor: Any, corner: tuple[Any, ...], shape: Any) -> Any:
    """The tile of the last two axes that starts at `corner`."""
    *outer, row, column = corner
    return tensor[(*outer, slice(row, row + shape[-2]), slice(column, column + shape[-1]))]


def _runs_of(depth: int) -> int:
    if depth % UNROLLED_DEPTH:
        raise InputError(f"a float32 tile's depth (block_k) must be a multiple of {UNROLLED_DEPTH}, not {depth}")
    return depth // UNROLLED_DEPTH


@T.macro
def multiply_float32(a: Any, b: Any, acc: Any, transpose_a: bool = False, transpose_b: bool = False) -> None:
    """acc += a @ b for tiles in shared memory. `T.gemm` would round them to TF32."""
    depth = int(a.shape[0 if transpose_a else 1])
    for outer in T.serial(_runs_of(depth)):
        for inner in T.unroll(UNROLLED_DEPTH):  # Unrolled, so that neighbouring loads merge into 16-byte ones.
            for i, j in T.Parallel(acc.shape[0], acc.shape[1], coalesced_width=1):
                k = outer * UNROLLED_DEPTH + inner
                acc[i, j] += (a[k, i] if transpose_a else a[i, k]) * (b[j, k] if transpose_b else b[k, j])


def register_layout(acc: Any, threads: int, transpose_a: bool = False, transpose_b: bool = False) -> T.Fragment:
    """Gives each thread a grid of sums, so that a value read from shared memory serves a row or column of them.

    Along an axis that is contiguous in shared memory, a thread takes runs of four: one 16-byte load.
    """
    rows, columns = map(int, acc.shape)
    across = 16
    down = threads // across
    if rows % down or columns % across:
        raise ValueError(f"{threads} threads need a tile that is a multiple of {down} x {across}")

    def share(index: Any, extent: int, lanes: int, contiguous: bool) -> tuple[Any, Any]:
        run = 4 if contiguous and extent % (4 * lanes) == 0 else 1
        return index // run % lanes, index // (run * lanes) * run + index % run

    def place(i: Any, j: Any) -> tuple[Any, Any]:
        (y, row), (x, column) = share(i, rows, down, transpose_a), share(j, columns, across, not transpose_b)
        return y * across + x, row * (columns // across) + column

    return T.Fragment((rows, columns), forward_fn=place)


def padded_layout(tile: Any) -> T.Layout:
    """Four more floats a row, so that the same column of eight rows lies in different banks."""
    rows, columns = map(int, tile.shape)
    return T.Layout((rows, columns), lambda i, j: i * (columns + 4) + j)
