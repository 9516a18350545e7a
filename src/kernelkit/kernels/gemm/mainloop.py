"""The Hopper GEMM's main loop over K: the producer's TMA loads, and the consumers' wgmma."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import tilelang.language as T
from tilelang.layout import make_swizzled_layout

from kernelkit.core.dtypes import ITEMSIZE
from kernelkit.core.integers import round_up
from kernelkit.kernels.common import pipeline
from kernelkit.kernels.common.pipeline import SWIZZLE_BYTES, WARPGROUP, Pipeline
from kernelkit.kernels.common.sizes import Size, in_register, is_static
from kernelkit.kernels.common.tiles import swap_if, window
from kernelkit.kernels.gemm.config import Config, Problem
from kernelkit.kernels.gemm.epilogue import BoundHook
from kernelkit.kernels.gemm.scheduler import Work

STAGGER_BARRIER = 1
SWIZZLE_ROWS = 8


@dataclass(frozen=True)
class MainLoop:
    problem: Problem
    config: Config
    pipe: Pipeline
    """Its stages hold the tiles of A, and its barriers guard those of B too."""
    b_smem: Any

    @property
    def a_tile(self) -> tuple[int, int]:
        return swap_if(self.problem.transpose_a, self.config.block_m, self.config.block_k)

    @property
    def a_box(self) -> tuple[int, int]:
        """What one copy moves. Rows past M are left unloaded: they only reach rows of C that are never stored."""
        rows = self.problem.M if is_static(self.problem.M) else self.problem.max_m
        if self.problem.transpose_a or rows is None or self.config.block_m <= rows:
            return self.a_tile
        return round_up(rows, SWIZZLE_ROWS), SWIZZLE_BYTES // ITEMSIZE[self.problem.in_dtype]

    def stagger(self, steps: Size) -> Size:
        """The warpgroup that waits still holds a stage, and the other must find all of its steps in the rest."""
        config = self.config
        most = max(0, min(config.stagger, config.stages - 1)) if config.consumer_groups > 1 else 0
        if is_static(steps):
            return most if steps > 2 * config.stages else 0
        return most and in_register(T.Select(steps > 2 * config.stages, most, 0))


@T.macro
def alloc(problem: Problem, config: Config) -> MainLoop:
    a_tile = swap_if(problem.transpose_a, config.block_m, config.block_k)
    b_tile = swap_if(problem.transpose_b, config.block_k // problem.b_packing, config.block_n)
    pipe = pipeline.alloc(config.stages, a_tile, problem.operand_dtype, config.consumer_threads, config.cluster_size)
    b_smem = T.alloc_shared((config.stages, *b_tile), problem.b_dtype)
    return MainLoop(problem, config, pipe, b_smem)


def multicast_mask(blocks: int) -> int | None:
    return 2**blocks - 1 if blocks > 1 else None


@T.macro
def produce(loop: MainLoop, a: Any, b: Any, work: Work, done: Any) -> None:
    """Loads one tile's operands, after `done` steps of earlier tiles.

    The blocks of a cluster fetch the operand that they share once, by multicast.
    """
    problem, config, pipe = loop.problem, loop.config, loop.pipe
    batch, row, column = work.batch[: len(problem.batch)], work.row, work.column
    for step in T.serial(work.steps):
        count = done + step
        k = (work.first_step + step) * config.block_k
        b_k = (work.first_step + step) * (config.block_k // problem.b_packing)
        b_gmem = window(b, (*work.batch, *swap_if(problem.transpose_b, b_k, column)), loop.b_smem.shape)
        stage = count % config.stages
        pipeline.acquire(pipe, count)
        for offset in T.unroll(0, loop.a_tile[1], loop.a_box[1]):
            a_gmem = window(a, (*batch, k, row) if problem.transpose_a else (*batch, row, k + offset), loop.a_box)
            a_smem = window(pipe.smem, (stage, 0, offset), loop.a_box)
            T.tma_copy(a_gmem, a_smem, barrier=pipe.full[stage], cluster_mask=multicast_mask(config.cluster_n))
        b_smem = loop.b_smem[stage, :, :]
        T.tma_copy(b_gmem, b_smem, barrier=pipe.full[stage], cluster_mask=multicast_mask(config.cluster_m))
        pipeline.commit(pipe, count)


@T.macro
def _issue_wgmma(loop: MainLoop, count: Any, acc: Any, clear: Any) -> None:
    swap_ab = loop.config.swap_ab
    pipeline.wait(loop.pipe, count)
    T.wgmma_gemm(
        *swap_if(swap_ab, loop.pipe.tile(count), loop.b_smem[count % loop.config.stages, :, :]),
        acc,
        *swap_if(swap_ab, loop.problem.transpose_a != swap_ab, loop.problem.transpose_b != swap_ab),
        T.GemmWarpPolicy.FullRow,
        clear_accum=clear,
    )


@T.macro
def finish_wgmma(loop: MainLoop, count: Any, acc: Any) -> None:
    T.wait_wgmma(0)
    T.warpgroup_fence_operand(acc, num_regs=loop.config.block_m * loop.config.block_n // loop.config.consumer_threads)
    pipeline.release(loop.pipe, count)


@T.macro
def consume(loop: MainLoop, acc: Any, work: Work, done: Any) -> None:
    """Sums one tile's products into `acc`.

    The second warpgroup lets the first take the last steps ahead of it. Each then has the tensor cores while the other
    is in its epilogue.
    """
    stagger = loop.stagger(work.steps)
    for step in T.serial(work.steps):
        count = done + step
        if stagger > 0 and step == work.steps - stagger and T.get_thread_binding() >= WARPGROUP:
            T.sync_threads(STAGGER_BARRIER, 2 * WARPGROUP)
        _issue_wgmma(loop, count, acc, step == 0)
        T.wait_wgmma(1)  # This step's products stay in flight; the last step's stage is free.
        if step > 0:
            pipeline.release(loop.pipe, count - 1)
    if stagger > 0 and T.get_thread_binding() < WARPGROUP:
        T.named_barrier_arrive(STAGGER_BARRIER, 2 * WARPGROUP)
    finish_wgmma(loop, done + work.steps - 1, acc)


@T.macro
def consume_through_registers(loop: MainLoop, acc: Any, work: Work, done: Any) -> None:
    """For a swapped tile of TF32, whose B wgmma cannot transpose. From registers it takes any layout."""
    config = loop.config
    b_frag = T.alloc_fragment((config.block_n, config.block_k), loop.problem.operand_dtype)
    T.annotate_layout({loop.b_smem: make_swizzled_layout(loop.b_smem)})
    for step in T.serial(work.steps):
        count = done + step
        pipeline.wait(loop.pipe, count)
        for j, k in T.Parallel(config.block_n, config.block_k):
            b_frag[j, k] = loop.b_smem[count % config.stages, k, j]
        T.wgmma_gemm(b_frag, loop.pipe.tile(count), acc, False, True, T.GemmWarpPolicy.FullRow, step == 0)
        finish_wgmma(loop, count, acc)


@T.macro
def consume_with_hook(loop: MainLoop, acc: Any, work: Work, done: Any, hook: BoundHook) -> None:
    """Each step's product is finished in a second accumulator, and passes through the hook on its way into `acc`."""
    config = loop.config
    product = T.alloc_fragment(config.acc_shape, "float32")
    T.clear(acc)
    for step in T.serial(work.steps):
        count = done + step
        _issue_wgmma(loop, count, product, True)
        finish_wgmma(loop, count, product)
        k = (work.first_step + step) * config.block_k
        for i, j in T.Parallel(*config.acc_shape):
            m, n = swap_if(config.swap_ab, i, j)
            acc[i, j] += hook(product[i, j], work.row + m, work.column + n, k)


@dataclass(frozen=True)
class Loader:
    """The shapes of the program's `a` and `b`, which need be no matrices, and the macros that take in their tiles."""

    a_shape: tuple[Size, ...]
    b_shape: tuple[Size, ...]
    produce: Callable[..., None] = produce
    consume: Callable[..., None] = consume
    inputs: Sequence[Any] = ()
    """Other tensors that they or the scheduler read. They become parameters after `b`."""
    source: str = ""
    """CUDA functions that they call."""
