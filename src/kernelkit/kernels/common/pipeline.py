"""Hopper's pipeline: stages of shared memory that a producer warp fills by TMA and the consumers drain.

`count` numbers the tiles that pass through a pipeline. It gives both the stage and the barriers' phase.
"""

from dataclasses import dataclass
from typing import Any

import tilelang.language as T

from kernelkit.core.dtypes import ITEMSIZE
from kernelkit.kernels.common.tiles import swap_if, window

WARP = 32
WARPGROUP = 128
WGMMA_M = 64
WARP_ROWS = 16
"""Of wgmma's 64, those that one warp holds."""
QUAD = 4
"""The lanes that share two rows of wgmma's sums."""
TMA_ALIGNMENT = 16
"""In bytes, of a tensor's address and of its rows."""
SWIZZLE_BYTES = 128
"""The widest row of a swizzled tile that one TMA copy moves."""

MANUAL_SYNC = {
    "tl.disable_warp_specialized": True,
    "tl.disable_thread_storage_sync": True,
    "tl.disable_buffer_init_check": True,
    "arith.z3_rlimit": 2000,  # At its default, Z3 spends seconds on conditions that depend on run-time sizes.
}
"""Pass configs for a program that assigns its warps and places its barriers itself."""


@dataclass(frozen=True)
class Pipeline:
    smem: Any
    full: Any
    empty: Any
    stages: int
    cluster_size: int

    def tile(self, count: Any) -> Any:
        return self.smem[count % self.stages, :, :]


@T.macro
def alloc(stages: int, shape: tuple[int, int], dtype: str, consumer_threads: int, cluster_size: int = 1) -> Pipeline:
    """A stage is free again once every consumer warp, in each block of the cluster, has released it."""
    smem = T.alloc_shared((stages, *shape), dtype)
    full = T.alloc_barrier([1] * stages)
    alloc_empty = T.alloc_cluster_barrier if cluster_size > 1 else T.alloc_barrier
    empty = alloc_empty([cluster_size * consumer_threads // WARP] * stages)
    return Pipeline(smem, full, empty, stages, cluster_size)


@T.macro
def acquire(pipe: Pipeline, count: Any) -> None:
    """The producer waits for an empty stage."""
    T.mbarrier_wait_parity(pipe.empty[count % pipe.stages], (count // pipe.stages + 1) % 2)


@T.macro
def commit(pipe: Pipeline, count: Any) -> None:
    """The producer has issued all of the stage's copies."""
    if T.shuffle_elect(WARP):
        T.mbarrier_arrive(pipe.full[count % pipe.stages])


@T.macro
def load(pipe: Pipeline, count: Any, source: Any, corner: tuple[Any, ...]) -> None:
    """What lies outside `source` arrives as zeros."""
    acquire(pipe, count)
    T.tma_copy(window(source, corner, pipe.smem.shape), pipe.tile(count), barrier=pipe.full[count % pipe.stages])
    commit(pipe, count)


@T.macro
def wait(pipe: Pipeline, count: Any) -> None:
    """A consumer waits for a full stage."""
    T.mbarrier_wait_parity(pipe.full[count % pipe.stages], count // pipe.stages % 2)


@T.macro
def release(pipe: Pipeline, count: Any) -> None:
    lane = T.get_thread_binding() % WARP
    if pipe.cluster_size == 1:
        if lane == 0:
            T.mbarrier_arrive(pipe.empty[count % pipe.stages])
    elif lane < pipe.cluster_size:
        T.mbarrier_arrive(pipe.empty[count % pipe.stages], lane)


def warp_row() -> Any:
    """The warp's first row in the block's tile, where each warpgroup has 64."""
    return T.get_thread_binding() // WARP * WARP_ROWS


def own_row(half: Any) -> Any:
    """The first or second of the two rows that a thread has of wgmma's sums, where each warpgroup has 64."""
    return warp_row() + T.get_thread_binding() % WARP // QUAD + half * 8


def accumulator_layout(rows: int, columns: int, groups: int, transposed: bool = False, rank: int = 2) -> T.Fragment:
    """Where wgmma leaves its sums: of each 16 x 8 that a warp holds, a lane has two neighbours in two rows.

    `groups` warpgroups share the rows. A `rank` above 2 puts axes of the size 1 in front.
    """
    group_rows = rows // groups

    def place(*index: Any) -> tuple[Any, Any]:
        i, j = swap_if(transposed, *index[-2:])
        thread = i // group_rows * WARPGROUP + i % WGMMA_M // 16 * WARP + i % 8 * 4 + j % 8 // 2
        register = i % group_rows // WGMMA_M * (columns // 2) + j // 8 * 4 + i % 16 // 8 * 2 + j % 2
        return thread, register

    return T.Fragment((1,) * (rank - 2) + swap_if(transposed, rows, columns), forward_fn=place)


@T.macro
def _store_rows(
    smem: Any, at: tuple[Any, ...], target: Any, corner: tuple[Any, ...], box: tuple[int, int], stop: Any
) -> None:
    """A warp copies a box's rows before `stop`, since TMA can leave out only what lies outside the tensor."""
    vector = TMA_ALIGNMENT // ITEMSIZE[str(smem.dtype)]
    lanes = box[1] // vector
    for part in T.unroll(box[0] * lanes // WARP):
        index = part * WARP + T.get_thread_binding() % WARP
        i, j = index // lanes, index % lanes * vector
        if corner[0] + i < stop:
            for v in T.vectorized(vector):
                target[corner[0] + i, corner[1] // vector * vector + j + v] = smem[at[0], at[1] + i, at[2] + j + v]
    T.tma_store_arrive()  # An empty group, so that waits count alike.


@T.macro
def store(
    values: Any, smem: Any, count: Any, target: Any, corner: tuple[Any, ...], groups: int, transposed: bool = False,
    stop: Any = None,
) -> None:  # fmt: skip
    """Sends an accumulator out by TMA through the stages of `smem`. Rows from `stop` on are left as they are.

    Each warp sends its own rows, and waits for no other. TileLang uses stmatrix only if `values` has as many
    axes as `smem`.
    """
    stages = int(smem.shape[0])
    rows, columns = swap_if(transposed, *map(int, smem.shape[1:]))
    group_rows = rows // groups
    box_columns = min(SWIZZLE_BYTES // ITEMSIZE[str(smem.dtype)], columns)
    box = swap_if(transposed, 16, box_columns)
    warp = T.get_thread_binding() // WARP
    T.tma_store_wait((stages - 1) * (group_rows // WGMMA_M) * (columns // box_columns))
    T.sync_warp()
    T.copy(values, smem[count % stages, :, :])
    T.fence_proxy_async()
    T.sync_warp()
    for i in T.unroll(group_rows // WGMMA_M):
        for j in T.unroll(columns // box_columns):
            row, column = swap_if(transposed, warp // 4 * group_rows + i * WGMMA_M + warp % 4 * 16, j * box_columns)
            at, into = (count % stages, row, column), (*corner[:-2], corner[-2] + row, corner[-1] + column)
            if stop is None or into[-2] + box[0] <= stop:
                T.tma_copy(window(smem, at, box), window(target, into, box), leader_scope_threads=WARP)
            else:
                _store_rows(smem, at, target, into, box, stop)
