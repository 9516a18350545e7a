"""The Hopper GEMM: persistent, warp-specialized blocks in which one producer warp feeds the consumers by TMA.

The producer runs ahead into the next tile while the consumers store the last one. Where the last wave's tiles are too
few to fill the card, their K is split among blocks, whose float32 sums are added up in a fixed order.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import tilelang.language as T
import torch
from tvm.tirx import PrimFunc

from kernelkit.compiler.program import compile
from kernelkit.core.dtypes import ITEMSIZE
from kernelkit.core.targets import Target
from kernelkit.kernels.common.pipeline import MANUAL_SYNC, WARP, WARPGROUP
from kernelkit.kernels.common.signatures import TakesOptions, only, with_inputs
from kernelkit.kernels.common.sizes import Size, is_static
from kernelkit.kernels.common.tiles import swap_if
from kernelkit.kernels.elementwise import transpose
from kernelkit.kernels.gemm import cost, float32, heuristics, mainloop, portable, split_k, store
from kernelkit.kernels.gemm.config import Config, Problem
from kernelkit.kernels.gemm.epilogue import AnyEpilogue, Epilogue, StepHook, as_epilogue, bind_hook
from kernelkit.kernels.gemm.padding import padder
from kernelkit.kernels.gemm.scheduler import PersistentScheduler
from kernelkit.kernels.kernel import Dynamic, Kernel, Schedule, replayable

REGISTERS = {2: (40, 232), 4: (32, 112)}
"""By the number of consumer warpgroups: those of a thread of the producer, and of a consumer."""


def persistent_matmul(
    scheduler: PersistentScheduler,
    epilogue: Epilogue | None = None,
    step_hook: StepHook | None = None,
    loader: mainloop.Loader | None = None,
) -> PrimFunc:
    """The rows of `a` and `b` come padded for TMA. A program that may split K has a second output, `scratch`."""
    problem, config = scheduler.problem, scheduler.config
    flags = ["--ftz=true"] if epilogue else []  # Or each exp2 takes four instructions.
    epilogue = as_epilogue(epilogue)
    operands = epilogue.tensors(problem.c_shape, problem.out_dtype)
    hook, hook_tensors = bind_hook(step_hook)
    clustered = config.cluster_size > 1
    loader = loader or mainloop.Loader(problem.a_shape, problem.b_shape)
    inputs = [*loader.inputs, *hook_tensors, *operands]
    source = loader.source + store.source_for(epilogue) + (split_k.SOURCE if config.may_split else "")

    @T.prim_func
    def matmul(
        a: T.Tensor(loader.a_shape, problem.operand_dtype),
        b: T.Tensor(loader.b_shape, problem.b_dtype),
        c: T.Tensor(problem.c_shape, problem.out_dtype),
        scratch: T.Tensor(split_k.scratch_shape(config), "float32"),
    ) -> None:
        T.annotate_pass_configs(MANUAL_SYNC)
        T.annotate_compile_flags(flags)
        if problem.max_m:
            assert problem.max_m >= problem.M, "this program was built for fewer rows"
        threads = config.consumer_threads + WARPGROUP
        with T.Kernel(
            scheduler.grid, threads=threads, cluster_dims=config.cluster_size if clustered else None
        ) as block:
            loop = mainloop.alloc(problem, config)
            acc = T.alloc_fragment(config.acc_shape, "float32")
            output = store.alloc(problem, config, epilogue, operands)
            schedule = scheduler.start(block)
            waves = schedule.waves()
            thread = T.get_thread_binding()
            if source != "":
                T.import_source(source)
            if clustered:
                T.pdl_sync()  # TileLang lets a launch in clusters start before the stream's last kernel has ended.

            if thread >= config.consumer_threads:  # Producer
                if config.consumer_groups > 1:
                    T.dec_max_nreg(REGISTERS[config.consumer_groups][0])
                if thread < config.consumer_threads + WARP:
                    for wave in T.serial(waves):
                        loader.produce(loop, a, b, schedule.work(wave), wave * scheduler.k_steps)
            elif store.has_rows(output):  # Consumers
                if config.consumer_groups > 1:
                    T.inc_max_nreg(REGISTERS[config.consumer_groups][1])
                for wave in T.serial(waves):
                    work = schedule.work(wave)
                    store.prefetch(output, work)
                    if hook is None:
                        loader.consume(loop, acc, work, wave * scheduler.k_steps)
                    else:
                        mainloop.consume_with_hook(loop, acc, work, wave * scheduler.k_steps, hook)
                    if config.may_split:
                        split_k.combine(schedule, work, acc, scratch)
                    if work.part == work.parts - 1:
                        store.write(output, acc, c, work, wave)
                scheduler.clear_rest(c, block)
                T.tma_store_wait(0)
            if clustered:
                T.cluster_arrive_relaxed()  # A block must outlive its partners' last arrivals at its barriers.
                T.cluster_wait()

    if config.may_split:
        return with_inputs(matmul, inputs, outputs=2)
    return with_inputs(only(matmul, {"a", "b", "c"}), inputs)


def launcher(func: PrimFunc, config: Config) -> Callable[..., torch.Tensor]:
    """A function from the inputs of a `persistent_matmul` to its product."""
    program = compile(func)
    return (lambda *inputs: program.allocating(*inputs)[0]) if config.may_split else program.allocating


def matmul(
    M: Size, N: int, K: Size, dtype: str,
    block_m: int, block_n: int, block_k: int, stages: int, cluster_m: int, cluster_n: int, splits: int,
    blocks: int, group_m: int | None = None,
    B: Size = None, transpose_a: bool = False, transpose_b: bool = False, epilogue: AnyEpilogue = None,
    stagger: int = 3, out_dtype: str | None = None, step_hook: StepHook | None = None,
    band: int | None = None, lead: int | None = None, max_M: int | None = None,
    head_start: int | None = None, tf32: bool = False, threads: int | None = None,
) -> PrimFunc | Callable[..., torch.Tensor]:  # fmt: skip
    """`band` and `lead` are other names for `group_m` and `stagger`, which stored schedules may have.

    A schedule with `threads` is one of the portable program, and gets that. By default `head_start` follows the
    tile, and `group_m` the size of B.
    """
    if threads is not None:
        options = (B, tf32, transpose_a, transpose_b, epilogue, out_dtype, step_hook)
        return portable.matmul(M, N, K, dtype, block_m, block_n, block_k, stages, threads, *options)
    group_m = group_m if band is None else band
    if group_m is None:
        group_m = cost.group_m(N, K, ITEMSIZE[dtype]) if is_static(K) else cost.GROUP_M
    stagger = stagger if lead is None else lead
    tile, exact = (block_m, block_n), float32.is_exact(dtype, tf32)
    if head_start is None:
        head_start = 0 if exact else cost.head_start(tile, block_k * ITEMSIZE[dtype])
    config = Config(*tile, block_k, stages, cluster_m, cluster_n, splits, blocks, group_m, stagger, head_start)
    # wgmma transposes only 16-bit operands. Any other must have K contiguous, and gets a launch that makes it so.
    flip_a = transpose_a and ITEMSIZE[dtype] != 2
    flip_b = not transpose_b and ITEMSIZE[dtype] != 2
    consume = mainloop.consume
    if exact:
        float32.require_supported(config, step_hook)
        consume, flip_a, flip_b = float32.consume, False, False
    elif heuristics.prefers_registers(dtype, transpose_b, step_hook) and tile in heuristics.REGISTER_TILES:
        consume, flip_b, config = mainloop.consume_through_registers, False, replace(config, always_swap=True)
    batch, transposes = () if B is None else (B,), (transpose_a != flip_a, transpose_b != flip_b)
    problem = Problem(batch, M, N, K, dtype, out_dtype or dtype, *transposes, max_M, tf32=tf32)
    loader = mainloop.Loader(problem.a_shape, problem.b_shape, consume=consume)
    scheduler = PersistentScheduler(problem, config)
    func = persistent_matmul(scheduler, epilogue and as_epilogue(epilogue), step_hook, loader)
    if not (config.may_split or problem.needs_padding or flip_a or flip_b):
        return func
    multiply = launcher(func, config)
    arrange_a = _arranger(dtype, swap_if(transpose_a, M, K), flip_a)
    arrange_b = _arranger(dtype, swap_if(transpose_b, K, N), flip_b)

    def run(a: torch.Tensor, b: torch.Tensor, *rest: Any) -> torch.Tensor:
        return multiply(arrange_a(a), arrange_b(b), *rest)

    return TakesOptions(run, [operand.name for operand in as_epilogue(epilogue).operands if operand.kind == "scalar"])


def _arranger(dtype: str, shape: tuple[Size, Size], flip: bool) -> Callable[[torch.Tensor], torch.Tensor]:
    """A function that transposes an operand of this shape if asked to, and pads its rows for TMA."""
    if not flip:
        return padder(shape[1], dtype)
    flipped, pad = transpose.transpose(*shape, dtype, **transpose.default(dtype)), padder(shape[0], dtype)
    return lambda x: pad(flipped(x))


def applies(dtype: str, N: int, K: int, tf32: bool = False, B: int | None = None) -> bool:
    return dtype != "float32" or (B is None if tf32 else float32.is_large(N, K))


def space(
    M: int, N: int, target: Target, B: int = 1, K: int = 0, dtype: str = "bfloat16",
    transpose_a: bool = False, transpose_b: bool = False, tf32: bool = False,
) -> list[Schedule]:  # fmt: skip
    if float32.is_exact(dtype, tf32):
        return float32.space(K or N, target)
    return heuristics.space(M, N, target, B, K, dtype, transpose_a, transpose_b)


def default(
    M: int, N: int, K: int, target: Target, B: int = 1, transpose_a: bool = False, dtype: str = "bfloat16",
    transpose_b: bool = False, step_hook: object = None, tf32: bool = False,
) -> Schedule:  # fmt: skip
    if float32.is_exact(dtype, tf32):
        return float32.default(M, N, K, target, B)
    return heuristics.default(M, N, K, target, B, transpose_a, dtype, transpose_b, step_hook)


def dynamic(
    M: int, B: int | None = None, transpose_a: bool = False, transpose_b: bool = False, step_hook: object = None,
    dtype: str = "bfloat16", tf32: bool = False,
) -> Dynamic:  # fmt: skip
    if float32.is_exact(dtype, tf32):
        return portable.dynamic(B, transpose_a, transpose_b)
    return heuristics.dynamic(M, B, transpose_a, transpose_b, step_hook, dtype)


MATMUL = replayable(Kernel(matmul, space, default, applies, transposable=("a", "b"), dynamic=dynamic))
