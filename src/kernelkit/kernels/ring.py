"""Hopper's pipeline: a ring of shared-memory tiles that one warp fills by TMA and the others drain.

`count` numbers the tiles that pass through a ring. It gives both the slot and the barriers' phase.
"""

from dataclasses import dataclass
from typing import Any

import tilelang.language as T

from kernelkit.kernels.products import window

BY_HAND = {
    "tl.disable_warp_specialized": True,
    "tl.disable_thread_storage_sync": True,
    "tl.disable_buffer_init_check": True,
}
"""Pass configs for a program that assigns its warps and places its barriers itself."""


@dataclass(frozen=True)
class Ring:
    tiles: Any
    full: Any
    empty: Any
    stages: int
    cluster: int

    def tile(self, count: Any) -> Any:
        return self.tiles[count % self.stages, :, :]


@T.macro
def alloc(stages: int, shape: tuple[int, int], dtype: str, readers: int, cluster: int = 1) -> Ring:
    """A slot is free again once every warp of the `readers` threads, in each block of the cluster, has said so."""
    tiles = T.alloc_shared((stages, *shape), dtype)
    full = T.alloc_barrier([1] * stages)
    empty = (T.alloc_cluster_barrier if cluster > 1 else T.alloc_barrier)([cluster * readers // 32] * stages)
    return Ring(tiles, full, empty, stages, cluster)


@T.macro
def acquire(ring: Ring, count: Any) -> None:
    T.mbarrier_wait_parity(ring.empty[count % ring.stages], (count // ring.stages + 1) % 2)


@T.macro
def publish(ring: Ring, count: Any) -> None:
    if T.shuffle_elect(32):
        T.mbarrier_arrive(ring.full[count % ring.stages])


@T.macro
def load(ring: Ring, count: Any, source: Any, corner: tuple[Any, ...]) -> None:
    """What lies outside `source` arrives as zeros."""
    acquire(ring, count)
    T.tma_copy(window(source, corner, ring.tiles.shape), ring.tile(count), barrier=ring.full[count % ring.stages])
    publish(ring, count)


@T.macro
def wait(ring: Ring, count: Any) -> None:
    T.mbarrier_wait_parity(ring.full[count % ring.stages], count // ring.stages % 2)


@T.macro
def release(ring: Ring, count: Any) -> None:
    lane = T.get_thread_binding() % 32
    if ring.cluster == 1:
        if lane == 0:
            T.mbarrier_arrive(ring.empty[count % ring.stages])
    elif lane < ring.cluster:
        T.mbarrier_arrive(ring.empty[count % ring.stages], lane)


def flipped(turned: bool, i: Any, j: Any) -> tuple[Any, Any]:
    return (j, i) if turned else (i, j)


def accumulator_layout(rows: int, columns: int, groups: int, turned: bool = False, rank: int = 2) -> T.Fragment:
    """Where wgmma leaves its sums: of each 16 x 8 that a warp holds, a lane has two neighbours in two rows.

    With `turned`, the fragment is its transpose. A `rank` above 2 puts axes of the size 1 in front.
    """
    share = rows // groups

    def place(*index: Any) -> tuple[Any, Any]:
        i, j = flipped(turned, *index[-2:])
        thread = i // share * 128 + i % 64 // 16 * 32 + i % 8 * 4 + j % 8 // 2
        return thread, i % share // 64 * (columns // 2) + j // 8 * 4 + i % 16 // 8 * 2 + j % 2

    return T.Fragment((1,) * (rank - 2) + flipped(turned, rows, columns), forward_fn=place)


@T.macro
def store(
    values: Any, staging: Any, count: Any, target: Any, corner: tuple[Any, ...], groups: int, turned: bool = False
) -> None:
    """Sends an accumulator out by TMA through a ring of tiles. Each warp sends its own rows, and waits for no other.

    TileLang uses stmatrix only if `values` has as many axes as `staging`.
    """
    slots, (rows, columns) = int(staging.shape[0]), flipped(turned, *map(int, staging.shape[1:]))
    share, panel, warp = rows // groups, min(64, columns), T.get_thread_binding() // 32
    box = flipped(turned, 16, panel)
    T.tma_store_wait((slots - 1) * (share // 64) * (columns // panel))
    T.sync_warp()
    T.copy(values, staging[count % slots, :, :])
    T.fence_proxy_async()
    T.sync_warp()
    for down in T.unroll(share // 64):
        for across in T.unroll(columns // panel):
            row, column = flipped(turned, warp // 4 * share + down * 64 + warp % 4 * 16, across * panel)
            into = window(target, (*corner[:-2], corner[-2] + row, corner[-1] + column), box)
            T.tma_copy(window(staging, (count % slots, row, column), box), into, leader_scope_threads=32)
