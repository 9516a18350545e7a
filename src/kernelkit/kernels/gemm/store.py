"""The Hopper GEMM's epilogue phase: from the accumulator, through the epilogue, to global memory."""

import functools
import math
from dataclasses import dataclass
from typing import Any

import tilelang.language as T
from tilelang.layout import make_quarter_bank_swizzled_layout, make_swizzled_layout

from kernelkit.core.dtypes import ITEMSIZE
from kernelkit.core.integers import ceil_div
from kernelkit.kernels.common import pipeline
from kernelkit.kernels.common.pipeline import SWIZZLE_BYTES, WARP, WARP_ROWS, WGMMA_M
from kernelkit.kernels.common.sizes import is_static
from kernelkit.kernels.common.tiles import swap_if
from kernelkit.kernels.gemm.config import Config, Problem, aligned
from kernelkit.kernels.gemm.cost import L2_LINE_BYTES
from kernelkit.kernels.gemm.epilogue import Epilogue
from kernelkit.kernels.gemm.scheduler import Work

SUBTILE_BYTES = 16384
"""The most that leaves at a time. Narrow subtiles leave room for another stage of the main loop."""
STMATRIX_BYTES = 2
"""The size of the elements that stmatrix moves."""
OPERAND_BYTES = 256
"""Of a thread's registers, what the epilogue's operands may take beside the largest accumulator."""
PREFETCH_SOURCE = """
__device__ __forceinline__ void prefetch_l2(const void *line) { asm volatile("prefetch.global.L2 [%0];" :: "l"(line)); }
"""


def c_smem_shape(block_m: int, block_n: int, swap_ab: bool) -> tuple[int, int, int]:
    """The stages of subtiles through which a tile leaves by TMA."""
    elements = SUBTILE_BYTES // STMATRIX_BYTES
    if swap_ab:
        rows = math.gcd(block_m, 16)
        return max(2, elements // (rows * block_n)), rows, block_n
    return 2, block_m, math.gcd(block_n, min(SWIZZLE_BYTES // STMATRIX_BYTES, elements // block_m))


def stores_by_tma(problem: Problem) -> bool:
    fits_stmatrix = ITEMSIZE[problem.out_dtype] == STMATRIX_BYTES
    return fits_stmatrix and aligned(problem.N, problem.out_dtype) == problem.N


def _is_staged(problem: Problem, config: Config) -> bool:
    """Whether results pass through shared memory. Misaligned rows do too, so that a warp writes whole sectors."""
    return stores_by_tma(problem) or (ITEMSIZE[problem.out_dtype] == STMATRIX_BYTES and not config.swap_ab)


@dataclass(frozen=True)
class Store:
    problem: Problem
    config: Config
    epilogue: Epilogue
    operands: list[Any]
    """The epilogue's tensors."""
    row_frags: dict[str, Any]
    """The tile's part of each row operand, in registers."""
    full_frags: dict[str, Any]
    """The next few subtiles of each full operand, in registers. Empty if not even one of each would fit."""
    c_smem: Any
    c_frag: Any

    @property
    def subtile_width(self) -> int:
        """In columns of the accumulator."""
        return int(self.c_smem.shape[1 if self.config.swap_ab else 2])

    @property
    def subtiles_ahead(self) -> int:
        return next((int(frag.shape[1]) // self.subtile_width for frag in self.full_frags.values()), 0)

    def index(self, work: Work, i: Any, j: Any) -> tuple[Any, ...]:
        """Clamped, since a bounds check would put each of the operands' loads behind a branch, to wait in turn."""
        outer = zip((*work.batch, work.row + i), self.problem.c_shape, strict=False)
        return *(T.clamp(index, 0, extent - 1) for index, extent in outer), work.column + j

    def element(self, acc: Any, work: Work, i: Any, j: Any) -> Any:
        """The result at row i and column j of the tile."""
        loaded = {name: frag[j] for name, frag in self.row_frags.items()}
        loaded |= {name: frag[i, j % frag.shape[1]] for name, frag in self.full_frags.items()}
        value = acc[swap_if(self.config.swap_ab, i, j)]
        return self.epilogue.apply(value, self.operands, self.index(work, i, j), loaded)


@T.macro
def alloc(problem: Problem, config: Config, epilogue: Epilogue, operands: list[Any]) -> Store:
    shape = c_smem_shape(config.block_m, config.block_n, config.swap_ab)
    c_smem = T.alloc_shared(shape, problem.out_dtype)
    c_frag = T.alloc_fragment((1, *shape[1:]), problem.out_dtype)
    rows = _of_kind("row", epilogue, operands)
    full = _of_kind("full", epilogue, operands) if _is_staged(problem, config) and not config.swap_ab else {}
    frags = _alloc_rows(rows, config), _alloc_full(full, rows, config, shape[2])
    store = Store(problem, config, epilogue, operands, *frags, c_smem, c_frag)
    if _is_staged(problem, config):
        swizzled = make_quarter_bank_swizzled_layout if config.swap_ab else make_swizzled_layout
        groups = config.consumer_groups
        layout = pipeline.accumulator_layout(config.acc_shape[0], store.subtile_width, groups, config.swap_ab, rank=3)
        T.annotate_layout({c_smem: swizzled(c_smem), c_frag: layout})
    return store


def _of_kind(kind: str, epilogue: Epilogue, operands: list[Any]) -> dict[str, Any]:
    return {operand.name: x for operand, x in zip(epilogue.operands, operands, strict=True) if operand.kind == kind}


def _alloc_rows(rows: dict[str, Any], config: Config) -> dict[str, Any]:
    return {name: T.alloc_fragment((config.block_n,), x.dtype) for name, x in rows.items()}


def _alloc_full(full: dict[str, Any], rows: dict[str, Any], config: Config, width: int) -> dict[str, Any]:
    """For as many subtiles as fit beside the rows. A subtile that loaded its own would wait for L2 each time."""
    row_bytes = sum(max(2, ITEMSIZE[str(x.dtype)]) for x in rows.values()) * config.block_n // 4
    subtile_bytes = sum(max(2, ITEMSIZE[str(x.dtype)]) for x in full.values()) * config.block_m * width
    ahead = (OPERAND_BYTES - row_bytes) * config.consumer_threads // max(1, subtile_bytes)
    if ahead < 1:
        return {}
    shape = config.block_m, min(config.block_n, ahead * width)
    frags = {name: T.alloc_fragment(shape, x.dtype) for name, x in full.items()}
    for frag in frags.values():
        T.annotate_layout({frag: pipeline.accumulator_layout(*shape, config.consumer_groups)})
    return frags


@T.macro
def _load_columns(store: Store, work: Work, x: Any, frag: Any, subtile: Any) -> None:
    for i, j in T.Parallel(store.config.block_m, store.subtile_width):
        column = subtile * store.subtile_width + j
        frag[i, column % frag.shape[1]] = x[store.index(work, i, column)]


def _load_subtile(store: Store, work: Work, subtile: Any) -> None:
    for name, x in _of_kind("full", store.epilogue, store.operands).items():
        _load_columns(store, work, x, store.full_frags[name], subtile)


@T.macro
def _load_row(x: Any, column: Any, frag: Any) -> None:
    T.copy(x[column : column + frag.shape[0]], frag)


@T.macro
def _prefetch_tile(x: Any, work: Work, config: Config) -> None:
    line = L2_LINE_BYTES // ITEMSIZE[str(x.dtype)]
    lines = ceil_div(config.block_n, line)
    for part in T.unroll(ceil_div(config.block_m * lines, config.consumer_threads)):
        index = T.min(part * config.consumer_threads + T.get_thread_binding(), config.block_m * lines - 1)
        row = T.clamp(work.row + index // lines, 0, x.shape[-2] - 1)
        column = T.clamp(work.column + index % lines * line, 0, x.shape[-1] - 1)
        # With `address_of`, TileLang would take `x` to be written.
        T.call_extern("handle", "prefetch_l2", T.access_ptr(x[(*work.batch[: len(x.shape) - 2], row, column)], "r"))


def has_rows(store: Store) -> Any:
    """True wherever there is a tile. Under this condition, TileLang can prove that a clamped index is inside."""
    by_row = any(operand.kind in ("column", "full") for operand in store.epilogue.operands)
    sizes = [extent for extent in store.problem.c_shape if by_row and not is_static(extent)]
    return functools.reduce(T.And, [extent >= 1 for extent in sizes]) if sizes else True


def source_for(epilogue: Epilogue) -> str:
    return PREFETCH_SOURCE if any(operand.kind == "full" for operand in epilogue.operands) else ""


def prefetch(store: Store, work: Work) -> None:
    """The main loop then hides the operands' latency. A row goes into registers, and a whole tile into L2."""
    for operand, x in zip(store.epilogue.operands, store.operands, strict=True):
        if operand.name in store.row_frags:
            _load_row(x, work.column, store.row_frags[operand.name])
        elif operand.kind == "full":
            _prefetch_tile(x, work, store.config)


@T.macro
def _write_misaligned(store: Store, c: Any, corner: tuple[Any, ...], work: Work) -> None:
    """Each warp copies its own rows of a subtile, with neighbouring elements in neighbouring lanes."""
    width, group_rows = store.subtile_width, store.config.block_m // store.config.consumer_groups
    warp, lane = T.get_thread_binding() // WARP, T.get_thread_binding() % WARP
    T.sync_warp()
    T.copy(store.c_frag, store.c_smem[0, :, :])
    T.sync_warp()
    values = T.alloc_local(WARP_ROWS * width // WARP, store.problem.out_dtype)
    for tile in T.unroll(group_rows // WGMMA_M):
        top = warp // 4 * group_rows + tile * WGMMA_M + warp % 4 * WARP_ROWS
        for v in T.unroll(values.shape[0]):
            values[v] = store.c_smem[0, top + (v * WARP + lane) // width, (v * WARP + lane) % width]
        for v in T.unroll(values.shape[0]):
            row, column = corner[-2] + top + (v * WARP + lane) // width, corner[-1] + (v * WARP + lane) % width
            if work.stop is None or row < work.stop:
                c[(*corner[:-2], row, column)] = values[v]


@T.macro
def write(store: Store, acc: Any, c: Any, work: Work, wave: Any) -> None:
    config = store.config
    batch = work.batch[: len(store.problem.batch)]
    if _is_staged(store.problem, config):
        subtiles = config.acc_shape[1] // store.subtile_width
        ahead = store.subtiles_ahead
        if ahead > 0:
            for subtile in T.unroll(ahead, explicit=True):
                _load_subtile(store, work, subtile)
        for subtile in T.unroll(subtiles, explicit=True):
            m, n = swap_if(config.swap_ab, 0, subtile * store.subtile_width)
            for i, j in T.Parallel(*store.c_frag.shape[1:]):
                store.c_frag[0, i, j] = store.element(acc, work, m + i, n + j)
            corner = (*batch, work.row + m, work.column + n)
            count = wave * subtiles + subtile
            if stores_by_tma(store.problem):
                pipeline.store(
                    store.c_frag, store.c_smem, count, c, corner, config.consumer_groups, config.swap_ab, work.stop
                )
            else:
                _write_misaligned(store, c, corner, work)
            if 0 < ahead < subtiles and subtile + ahead < subtiles:
                _load_subtile(store, work, subtile + ahead)
    else:
        for i, j in T.Parallel(config.block_m, config.block_n):
            if work.stop is None or work.row + i < work.stop:
                c[(*batch, work.row + i, work.column + j)] = store.element(acc, work, i, j)
