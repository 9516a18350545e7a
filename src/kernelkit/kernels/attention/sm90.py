"""Attention on Hopper, after FlashAttention-3: persistent blocks in which a producer warp feeds the consumers by TMA.

Exponentials run at 1/256 of the tensor cores' rate, so they must hide behind products. A warpgroup starts the
softmax of one tile of keys while the last tile's P·V is in flight, and the warpgroups issue their products in turn
(ping-pong). Neither overlap stops between two tiles of queries.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import tilelang.language as T
import torch
from tvm.tirx import PrimFunc

from kernelkit.compiler.program import compile
from kernelkit.core.errors import InputError
from kernelkit.core.integers import ceil_div
from kernelkit.core.targets import Target
from kernelkit.kernels.attention import scheduler, serving
from kernelkit.kernels.attention import sm90_softmax as softmax
from kernelkit.kernels.attention import warpgroup as wg
from kernelkit.kernels.attention.batches import Dense, Packed, Work
from kernelkit.kernels.attention.masks import Mask, mask_of
from kernelkit.kernels.attention.portable import DYNAMIC, Strides, adapter, heads_tensor
from kernelkit.kernels.attention.ragged import Heads
from kernelkit.kernels.attention.softmax import Scale
from kernelkit.kernels.common import pipeline
from kernelkit.kernels.common.copies import filled
from kernelkit.kernels.common.pipeline import WARP, WARPGROUP, WGMMA_M, Pipeline
from kernelkit.kernels.common.signatures import TakesOptions, parameter, with_inputs
from kernelkit.kernels.common.sizes import Size, div, in_register, mod, smaller
from kernelkit.kernels.kernel import Kernel, Schedule, replayable

SHARED_VALUES = 225 * 1024 // 2
"""The 16-bit values that a block's shared memory holds beside its barriers."""


def _program(
    batch: Dense | Packed, heads: Heads, tensors: tuple[Any, ...], masks: Callable[[Size, Size], Mask], scale: Scale,
    block_m: int, block_n: int, stages: int, q_in_registers: bool, take_turns: bool, blocks: int,
) -> Any:  # fmt: skip
    """`tensors` has the types of q, k, v and o. `masks` takes a sequence's numbers of queries and keys.

    Where blocks claim their tiles as they go, it gives a function that first zeroes their counter.
    """
    if block_m not in (64, 128, 192) or block_n % wg.WGMMA_K or not 0 < block_n <= 256 or stages < 2:
        raise InputError("block_m must be 64, 128 or 192, block_n a multiple of 16 up to 256, and stages at least 2")
    H, dtype = heads.H, heads.dtype
    depth, width = wg.widths(heads.D)
    groups = block_m // WGMMA_M
    consumers = WARPGROUP * groups
    # With narrow heads, two groups do better to wait for P·V first. Conversions then fill the exponentials' gaps.
    beside_pv = groups != 2 or width > wg.PANEL
    q_stages = 2 if width <= 128 and not q_in_registers else 1
    # Wide heads leave room for only some columns of a result on its way out, or for none.
    spare = SHARED_VALUES - (q_stages * block_m + 2 * stages * block_n) * width
    o_width = min(width, max(0, spare) // (block_m * wg.PANEL) * wg.PANEL)
    tma_store = o_width > 0
    q_leads = q_in_registers or q_stages > 1  # Its stage is then free long before the keys' is.
    packed = isinstance(batch, Packed)
    note_length = 5 if packed else 3
    # The scheduler can even out neither a window's tiles nor lengths that only the device knows.
    claims = isinstance(batch, Packed) or masks(batch.S, batch.S_KV).window is not None
    claimed = parameter("claimed", (1,), "int32")
    tile_count = H * (batch.blocks(block_m, 1) if isinstance(batch, Packed) else batch.B * ceil_div(batch.S, block_m))
    q_type, k_type, v_type, o_type = tensors

    def note_of(head: Any, work: Work) -> tuple[Any, ...]:
        return (head, work.row, work.q_start, work.queries, work.keys) if packed else (head, work.row, work.sequence)

    def work_of(note: Any) -> Work:
        if isinstance(batch, Packed):
            return Work(0, note[3], note[4], note[1], q_start=note[2])
        return Work(note[2], batch.S, batch.S_KV, note[1])

    def dense_tile(head: Any, tile: Any) -> tuple[Any, Work]:
        """From a head that is counted over the whole batch."""
        assert isinstance(batch, Dense)
        head = in_register(head)
        return in_register(head % H), Work(in_register(head // H), batch.S, batch.S_KV, in_register(tile * block_m))

    def locate(claim: Any) -> tuple[Any, Work]:
        """A sequence's longest tiles are claimed first."""
        if isinstance(batch, Packed):
            return in_register(claim % H), batch.locate(in_register((tile_count - 1 - claim) // H), block_m, 1)
        per_head = ceil_div(batch.S, block_m)
        return dense_tile(div(claim, per_head), per_head - 1 - mod(claim, per_head))

    def walk(work: Work) -> tuple[Any, Any]:
        """The column of the first step, and the number of steps. They go backwards, so that masks come first.

        A tile's queries are loaded and released in a step, so a tile with no steps would stall the block.
        """
        mask = masks(work.queries, work.keys)
        end = in_register(mask.kv_steps(work.row, block_m, block_n))
        return in_register((end - 1) * block_n), in_register(end - mask.first_step(work.row, end, block_n))

    @T.macro
    def load(pipe: Pipeline, count: Any, x: Any, index: tuple[Any, ...]) -> None:
        wg.fetch(pipe, count, x, index, batch.KEY_AXIS)
        pipeline.commit(pipe, count)

    @T.macro
    def load_values(v_pipe: Pipeline, count: Any, v: Any, last: Any) -> None:
        """The first step has none. Its product is thrown away."""
        pipeline.acquire(v_pipe, count)
        if count > 0:
            wg.fetch(v_pipe, count, v, (last[0], last[1], last[2])[: len(v.shape) - 1], batch.KEY_AXIS)
        pipeline.commit(v_pipe, count)

    @T.macro
    def load_tile(sources: Any, pipes: Any, notes: Any, counts: Any, last: Any, head: Any, work: Work) -> None:
        """Values are needed a step after their keys, and follow them. `last` is where the last keys lay."""
        (q, k, v), (q_pipe, k_pipe, v_pipe) = sources, pipes
        start, steps = walk(work)
        for step in T.serial(steps):
            if q_leads and step == 0:
                scheduler.announce(q_pipe, notes, counts[0], note_of(head, work))
                load(q_pipe, counts[0], q, batch.query_at(work, head, work.row))
            index = batch.key_at(work, head // heads.group, start - step * block_n)
            pipeline.acquire(k_pipe, counts[1])
            load(k_pipe, counts[1], k, index)
            load_values(v_pipe, counts[1], v, last)
            if not q_leads and step == 0:
                scheduler.announce(q_pipe, notes, counts[0], note_of(head, work))
                load(q_pipe, counts[0], q, batch.query_at(work, head, work.row))
            last[0], last[1], last[2] = index[0], index[1], index[-1]
            counts[1] += 1
        counts[0] += 1

    @T.macro
    def produce(block: Any, sources: Any, pipes: Any, notes: Any) -> None:
        counts = T.alloc_local((2,), "int32")  # Tiles of queries, and of keys, so far.
        last = T.alloc_local((3,), "int32")
        counts[0], counts[1] = 0, 0
        if claims:
            claim = T.alloc_var("int32", init=block)
            while claim < tile_count:
                head, work = locate(in_register(claim))
                if work.row < work.queries:
                    load_tile(sources, pipes, notes, counts, last, head, work)
                if T.get_thread_binding() % WARP == 0:
                    claim = T.atomic_add(claimed[0], 1, return_prev=True)
                claim = T.shfl_sync(claim, 0) + blocks
        elif isinstance(batch, Dense):
            causal = masks(batch.S, batch.S_KV).causal
            tiles = scheduler.TileScheduler(batch.B * H, ceil_div(batch.S, block_m), blocks, causal).start(block)
            for wave in T.serial(tiles.waves()):
                load_tile(sources, pipes, notes, counts, last, *dense_tile(*tiles.tile(wave)))
        load_values(pipes[2], counts[1], sources[2], last)
        scheduler.announce_end(pipes[0], notes, counts[0])

    @T.macro
    def issue_pv(group: wg.Group, probs: Any, v_pipe: Pipeline, count: Any, acc: Any, adds: Any, values: Any) -> None:
        pipeline.wait(v_pipe, count)
        if packed:  # Past the sequence's `values` lie another's.
            wg.keep_rows(group, v_pipe.smem, count % stages, 0, values)
        wg.multiply(probs, v_pipe.smem, count % stages, acc, adds)

    @T.macro
    def epilogue(acc: Any, factors: Any, o_smem: Any, o: Any, note: Any) -> None:
        work = work_of(note)
        place = partial(_place, batch, work, note[0])
        if tma_store and (not packed or work.row + block_m <= work.queries):
            wg.await_stores()
            wg.store(acc, factors, o_smem, 0, o, place, batch.QUERY_AXIS)
        else:
            wg.store_directly(acc, factors, o, place, work.queries - work.row)

    @T.macro
    def consume(pipes: Any, notes: Any, o_smem: Any, o: Any) -> None:
        q_pipe, k_pipe, v_pipe = pipes
        group = wg.join(groups, take_turns)
        q_operand, probs = wg.alloc_operand(depth), wg.alloc_operand(block_n)
        scores, acc, state = wg.alloc(block_n), wg.alloc(depth), softmax.alloc()
        note = T.alloc_local((note_length,), "int32")
        ended = T.alloc_local((note_length,), "int32")  # The tile whose last product and store are yet to come.
        factors = wg.alloc_rows()
        wave = T.alloc_var("int32", init=0)
        count = T.alloc_var("int32", init=0)
        adds = T.alloc_var("int32", init=0)  # Whether the last step was not its tile's first.
        values = T.alloc_var("int32", init=block_n)
        scheduler.receive(q_pipe, notes, wave, note)
        while note[0] >= 0:
            work = work_of(note)
            start, steps = walk(work)
            if q_in_registers:
                wg.load(q_pipe.smem, wave % q_stages, q_operand)
            softmax.reset(state)
            for step in T.serial(steps):
                pipeline.wait(k_pipe, count)
                wg.await_turn(group)
                if q_in_registers:
                    wg.multiply(q_operand, k_pipe.smem, count % stages, scores, transpose_b=True)
                else:
                    wg.multiply_shared(group, q_pipe.smem, wave % q_stages, k_pipe.smem, count % stages, scores, depth)
                issue_pv(group, probs, v_pipe, count, acc, adds, values)
                wg.pass_turn(group)
                wg.finish(scores, 1)
                pipeline.release(k_pipe, count)
                if step == (0 if q_in_registers else steps - 1):
                    pipeline.release(q_pipe, wave)
                softmax.apply_mask(masks(work.queries, work.keys), group, scores, work.row, start - step * block_n)
                softmax.follow_max(state, scores, scale.log2)
                if beside_pv:
                    softmax.exponentiate(state, scores, scale.log2)
                    wg.first_compute(state.lane_total, v_pipe, count)
                wg.finish(acc, 0)
                pipeline.release(v_pipe, count)
                if step == 0 and wave > 0:
                    epilogue(acc, factors, o_smem, o, ended)
                if not beside_pv:
                    softmax.exponentiate(state, scores, scale.log2)
                wg.convert(scores, probs, dtype)
                softmax.rescale(state, acc, step)
                adds = T.min(step, 1)
                values = work.keys - start + step * block_n
                count += 1
            softmax.end_rows(state, factors)
            for i in T.unroll(note_length):
                ended[i] = note[i]
            wave += 1
            scheduler.receive(q_pipe, notes, wave, note)
        issue_pv(group, probs, v_pipe, count, acc, adds, values)
        wg.finish(acc, 0)
        if wave > 0:
            epilogue(acc, factors, o_smem, o, ended)
        wg.await_stores()

    @T.prim_func
    def attention(q: q_type, k: k_type, v: v_type, o: o_type) -> None:
        T.annotate_pass_configs(wg.CONFIGS)
        with T.Kernel(smaller(blocks, tile_count), threads=consumers + (WARPGROUP if groups > 1 else WARP)) as block:
            q_pipe = pipeline.alloc(q_stages, (block_m, width), dtype, consumers)
            k_pipe = pipeline.alloc(stages, (block_n, width), dtype, consumers)
            v_pipe = pipeline.alloc(stages, (block_n, width), dtype, consumers)
            o_smem = T.alloc_shared((1, block_m, o_width), dtype) if tma_store else q_pipe.smem
            notes = scheduler.alloc_notes(q_pipe, note_length)
            wg.swizzle(q_pipe.smem, k_pipe.smem, v_pipe.smem, o_smem)
            wg.specialize(
                groups,
                partial(produce, block, (q, k, v), (q_pipe, k_pipe, v_pipe), notes),
                partial(consume, (q_pipe, k_pipe, v_pipe), notes, o_smem, o),
            )

    if not claims:
        return with_inputs(attention, scale.parameters)
    program = compile(with_inputs(attention, [*batch.tensors, *scale.parameters, claimed]))
    return scale.passed_to(lambda q, *rest: program(q, *rest, filled((1,), 0, torch.int32, q.device)))


def _place(batch: Dense | Packed, work: Work, head: Any, row: Any) -> tuple[Any, ...]:
    return batch.query_at(work, head, work.row + row)


def attention(
    B: Size, H: int, H_KV: int, S: Size, S_KV: Size, D: int, dtype: str, causal: bool,
    block_m: int, block_n: int, stages: int, q_in_registers: bool, take_turns: bool, blocks: int,
    strides_q: Strides = None, strides_k: Strides = None, strides_v: Strides = None, strides_o: Strides = None,
    has_scale: bool = False, window: int | None = None, align: str = "start",
) -> PrimFunc | TakesOptions:  # fmt: skip
    """`take_turns` turns the ping-pong on."""
    q_type, o_type = (heads_tensor((B, H, S, D), strides, dtype) for strides in (strides_q, strides_o))
    k_type, v_type = (heads_tensor((B, H_KV, S_KV, D), strides, dtype) for strides in (strides_k, strides_v))
    return _program(
        Dense(B, S, S_KV, B), Heads(H, H_KV, D, dtype), (q_type, k_type, v_type, o_type),
        partial(mask_of, causal=causal, window=window, align=align), Scale.of(D, has_scale),
        block_m, block_n, stages, q_in_registers, take_turns, blocks,
    )  # fmt: skip


def attention_varlen(
    TOKENS: Size, TOKENS_KV: Size, H: int, H_KV: int, D: int, dtype: str, causal: bool, validate: bool,
    block_m: int, block_n: int, stages: int, q_in_registers: bool, take_turns: bool, blocks: int,
    threads: int | None = None, strides_q: Strides = None, strides_k: Strides = None, strides_v: Strides = None,
    has_scale: bool = False, window: int | None = None,
) -> TakesOptions:  # fmt: skip
    """A schedule with `threads` or a single stage is for the portable program."""
    if threads or stages < 2:
        return serving.attention_varlen(
            TOKENS, TOKENS_KV, H, H_KV, D, dtype, causal, validate, block_m, block_n, stages, threads or 2 * block_m,
            has_scale, window, strides_q, strides_k, strides_v,
        )  # fmt: skip
    heads, scale = Heads(H, H_KV, D, dtype), Scale.of(D, has_scale)
    batch, tensors = serving.packed(TOKENS, TOKENS_KV, heads, strides_q, strides_k, strides_v)

    def masks(queries: Size, keys: Size) -> Mask:
        return replace(mask_of(queries, keys, causal, window, "end"), may_be_empty=True)

    knobs = block_m, block_n, stages, q_in_registers, take_turns, blocks
    return scale.passed_to(serving.checking_offsets(_program(batch, heads, tensors, masks, scale, *knobs), validate))


def _schedule(block_m: int, block_n: int, stages: int, q_in_registers: bool, target: Target) -> Schedule:
    knobs = {"block_m": block_m, "block_n": block_n, "stages": stages, "q_in_registers": q_in_registers}
    return knobs | {"take_turns": True, "blocks": target.sms}


def space(D: int, target: Target) -> list[Schedule]:
    heights = (64, 128, 192) if D <= 64 else (64, 128)
    widths = (64, 128) if D <= 128 else (32, 64, 80)
    return [
        _schedule(block_m, block_n, stages, q_in_registers, target)
        for block_m in heights
        for block_n in widths
        for stages in (2, 4)
        for q_in_registers in ((False, True) if D <= 128 else (False,))
    ]


def default(B: int, H: int, S: int, D: int, causal: bool, target: Target) -> Schedule:
    """Narrow heads have the most exponentials for each product, and take a third warpgroup to hide them.

    Wide heads take shorter steps, which leave shared memory for the results' way out.
    """
    block_m = 192 if D <= 64 and S >= 1024 and not causal else 128
    tiles = B * H * ceil_div(S, block_m)
    # In a single wave the longest tile sets the time. Under a causal mask it is twice as long as the mean.
    if S <= 64 or tiles * (1 if causal else 2) <= target.sms:
        block_m = 64
    q_in_registers = block_m == 128 and 64 < D <= 128  # With a third warpgroup, it would spill.
    return _schedule(block_m, 128 if D <= 128 else 80 if D <= 192 else 64, 4 if D <= 64 else 2, q_in_registers, target)


def varlen_default(D: int, causal: bool, target: Target) -> Schedule:
    """Only the device knows the lengths. Take them to be long enough to fill it."""
    return default(target.sms, 1, 512, D, causal, target)


def applies(H: int, H_KV: int, S: int, S_KV: int, D: int, dtype: str) -> bool:
    return wg.serves(D, dtype) and not serving.is_decoding(H, H_KV, S, S_KV)


ATTENTION = replayable(
    Kernel(attention, space, default, applies, adapter=adapter, strided=("q", "k", "v"), dynamic=DYNAMIC)
)
VARLEN = replayable(
    replace(serving.VARLEN, factory=attention_varlen, space=space, default=varlen_default, applies=wg.serves)
)
