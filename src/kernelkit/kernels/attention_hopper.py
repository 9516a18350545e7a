"""Attention on Hopper, after FlashAttention-3: persistent blocks in which one warp feeds the others by TMA.

Exponentials run at 1/256 of the tensor cores' rate, so they must hide behind products. A warpgroup takes
the softmax of one key block while the last block's P·V is in flight, and the warpgroups take turns to
issue their products. Neither overlap stops between two query tiles.
"""

from typing import Any

import tilelang.language as T
from tilelang.layout import make_swizzled_layout
from tvm.tirx import PrimFunc

from kernelkit.kernels import Kernel, Schedule, replayable, ring
from kernelkit.kernels.attention import FLOOR, LOG2_E, Strides, heads_tensor
from kernelkit.kernels.ring import Ring
from kernelkit.targets import Target

FULL_ROW = T.GemmWarpPolicy.FullRow


def attention(
    B: int, H: int, H_KV: int, S: int, S_KV: int, D: int, dtype: str, causal: bool,
    block_m: int, block_n: int, stages: int, q_in_registers: bool, take_turns: bool, blocks: int,
    strides_q: Strides = None, strides_k: Strides = None, strides_v: Strides = None, strides_o: Strides = None,
) -> PrimFunc:  # fmt: skip
    if block_m not in (64, 128, 192) or stages < 2:
        raise ValueError("block_m must be 64, 128 or 192, and the pipeline needs at least two stages")
    width, scale = -(-D // 64) * 64, LOG2_E / D**0.5  # TMA fills the columns past D with zeros.
    groups, consumers, tiles = block_m // 64, 2 * block_m, -(-S // block_m)
    work, blocks = B * H * tiles, min(blocks, B * H * tiles)
    take_turns, staged = take_turns and groups > 1, width <= 128
    q_stages = 2 if staged and not q_in_registers else 1
    # Under a causal mask tiles differ in length. A block takes a long and a short one of the same head in turn,
    # which evens out the work and keeps the keys in L2. The last heads' tiles are dealt out longest first.
    lead = max(0, work // (2 * blocks) - 1) * 2 * blocks // tiles * tiles if causal else 0
    rest = work - lead

    def paired(block: Any) -> Any:
        """How many of the `lead` tiles a block takes."""
        return lead // (2 * blocks) * 2 + T.clamp(lead % (2 * blocks) - 2 * block, 0, 2) if lead else 0

    def dealt(block: Any, turn: Any) -> Any:
        """A tile's place among the `rest`. Dealing back and forth evens out work that comes in falling order."""
        return turn * blocks + (T.Select(turn % 2 == 0, blocks - 1 - block, block) if causal else block)

    def locate(block: Any, turn: Any) -> tuple[Any, Any, Any, Any]:
        """A tile's batch, head, first query and count of key blocks."""
        index, heads = dealt(block, turn - paired(block)), rest // tiles
        head = lead // tiles + index % heads if causal else index // tiles
        tile = tiles - 1 - (index // heads if causal else index % tiles)
        if lead:
            early, index = turn < paired(block), (turn // 2 * blocks + block) * 2 + turn % 2
            pair = index % tiles // 2
            head = T.Select(early, index // tiles, head)
            tile = T.Select(early, T.Select(index % tiles % 2 == 0, tiles - 1 - pair, pair), tile)
        row = tile * block_m
        return head // H, head % H, row, T.ceildiv(T.min(row + block_m, S_KV) if causal else S_KV, block_n)

    @T.macro
    def start_scores(queries: Any, keys: Ring, count: Any, scores: Any) -> None:
        ring.wait(keys, count)
        if take_turns:
            T.sync_threads(1 + T.get_thread_binding() // 128, 256)
        T.wgmma_gemm(queries, keys.tile(count), scores, False, True, FULL_ROW, clear_accum=True)

    @T.macro
    def start_values(weights: Any, values: Ring, count: Any, total: Any) -> None:
        ring.wait(values, count)
        T.wgmma_gemm(weights, values.tile(count), total, policy=FULL_ROW)

    @T.macro
    def finish(source: Ring, count: Any, result: Any, in_flight: int) -> None:
        T.wait_wgmma(in_flight)
        T.warpgroup_fence_operand(result, num_regs=int(result.shape[1]) // 2)
        ring.release(source, count)

    @T.macro
    def pass_turn() -> None:
        if take_turns:
            T.named_barrier_arrive(1 + (T.get_thread_binding() // 128 + 1) % groups, 256)

    @T.macro
    def softmax(scores: Any, peak: Any, decay: Any, sums: Any, row: Any, column: Any, first: bool) -> None:
        top = T.alloc_fragment((block_m,), "float32")
        may_cross = (causal or S_KV % block_n != 0) if first else (causal and block_n % block_m != 0)
        if may_cross and column + block_n > (T.min(row + 1, S_KV) if causal else S_KV):
            for i, j in T.Parallel(block_m, block_n):
                last = T.min(row + i, S_KV - 1) if causal else S_KV - 1
                scores[i, j] = T.Select(j <= last - column, scores[i, j], -T.infinity("float32"))
        T.reduce_max(scores, top, dim=1)
        for i in T.Parallel(block_m):
            top[i] = T.max(top[i] * scale, FLOOR if first else peak[i])
            if not first:
                decay[i] = T.exp2(peak[i] - top[i])
            peak[i] = top[i]
        for i, j in T.Parallel(block_m, block_n):
            scores[i, j] = T.exp2(scores[i, j] * scale - peak[i])
        for i, j in T.Parallel(block_m, 8):
            sums[i, j] = scores[i, j] if first else sums[i, j] * decay[i] + scores[i, j]
        for part in T.unroll(1, block_n // 8, explicit=True):
            for i, j in T.Parallel(block_m, 8):
                sums[i, j] += scores[i, part * 8 + j]

    @T.macro
    def store(total: Any, norm: Any, o_shared: Any, o: Any, block: Any, turn: Any) -> None:
        batch, head, row, _ = locate(block, turn)
        for i, j in T.Parallel(block_m, width):
            total[i, j] *= 1 / norm[i]
        if staged:
            ring.store(total, o_shared, 0, o, (batch, head, row, 0), groups)
        else:
            T.copy(total, o[batch, head, row : row + block_m, 0:width])

    @T.prim_func
    def attention(
        q: heads_tensor((B, H, S, D), strides_q, dtype),
        k: heads_tensor((B, H_KV, S_KV, D), strides_k, dtype),
        v: heads_tensor((B, H_KV, S_KV, D), strides_v, dtype),
        o: heads_tensor((B, H, S, D), strides_o, dtype),
    ) -> None:
        T.annotate_pass_configs(ring.BY_HAND | {"tl.enable_fast_math": True})
        with T.Kernel(blocks, threads=consumers + 128) as block:
            queries = ring.alloc(q_stages, (block_m, width), dtype, consumers)
            keys = ring.alloc(stages, (block_n, width), dtype, consumers)
            values = ring.alloc(stages, (block_n, width), dtype, consumers)
            o_shared = T.alloc_shared((1, block_m, width), dtype)
            held = T.alloc_fragment((block_m, width), dtype)
            scores = T.alloc_fragment((block_m, block_n), "float32")
            weights = T.alloc_fragment((block_m, block_n), dtype)
            total = T.alloc_fragment((block_m, width), "float32")
            sums = T.alloc_fragment((block_m, 8), "float32")  # Each lane's own: they meet only once a tile.
            peak = T.alloc_fragment((block_m,), "float32")
            decay = T.alloc_fragment((block_m,), "float32")
            norm = T.alloc_fragment((block_m,), "float32")
            T.annotate_layout(
                {queries.tiles: make_swizzled_layout(queries.tiles), sums: ring.accumulator_layout(block_m, 8, groups)}
            )
            if staged:
                T.annotate_layout({o_shared: make_swizzled_layout(o_shared)})
            count = T.alloc_var("int32", init=0)  # Key blocks so far, over all tiles.
            turns = paired(block) + rest // blocks + T.Select(dealt(block, rest // blocks) < rest, 1, 0)
            thread = T.get_thread_binding()

            if thread >= consumers:
                if groups > 1:
                    T.dec_max_nreg(24 if groups == 2 else 32)
                if thread < consumers + 32:
                    last = T.alloc_local((3,), "int32")  # Values are needed a step after their keys, and follow them.
                    for turn in T.serial(turns):
                        batch, head, row, steps = locate(block, turn)
                        for step in T.serial(steps):  # Backwards, so that the blocks that need a mask come first.
                            kv_head, column = head // (H // H_KV), (steps - 1 - step) * block_n
                            ring.load(keys, count, k, (batch, kv_head, column, 0))
                            if step == 0:
                                ring.load(queries, turn, q, (batch, head, row, 0))
                            if count > 0:
                                ring.load(values, count - 1, v, (last[0], last[1], last[2], 0))
                            last[0], last[1], last[2] = batch, kv_head, column
                            count += 1
                    ring.load(values, count - 1, v, (last[0], last[1], last[2], 0))
            else:
                if groups > 1:
                    T.inc_max_nreg(240 if groups == 2 else 160)
                if thread >= consumers - 128:
                    pass_turn()
                for turn in T.serial(turns):
                    _, _, row, steps = locate(block, turn)
                    ring.wait(queries, turn)
                    if q_in_registers:
                        T.copy(queries.tile(turn), held)
                    if turn == 0:
                        start_scores(held if q_in_registers else queries.tile(turn), keys, count, scores)
                        pass_turn()
                        finish(keys, count, scores, 0)
                        softmax(scores, peak, decay, sums, row, (steps - 1) * block_n, True)
                    else:  # The last tile's final product runs beside this tile's first softmax.
                        start_scores(held if q_in_registers else queries.tile(turn), keys, count, scores)
                        start_values(weights, values, count - 1, total)
                        pass_turn()
                        finish(keys, count, scores, 1)
                        softmax(scores, peak, decay, sums, row, (steps - 1) * block_n, True)
                        finish(values, count - 1, total, 0)
                        store(total, norm, o_shared, o, block, turn - 1)
                    if q_in_registers:
                        ring.release(queries, turn)
                    T.clear(total)
                    T.copy(scores, weights)
                    count += 1
                    for step in T.serial(1, steps):
                        start_scores(held if q_in_registers else queries.tile(turn), keys, count, scores)
                        start_values(weights, values, count - 1, total)
                        pass_turn()
                        finish(keys, count, scores, 1)
                        softmax(scores, peak, decay, sums, row, (steps - 1 - step) * block_n, False)
                        finish(values, count - 1, total, 0)
                        T.copy(scores, weights)
                        for i, j in T.Parallel(block_m, width):
                            total[i, j] *= decay[i]
                        count += 1
                    if not q_in_registers:
                        ring.release(queries, turn)
                    T.reduce_sum(sums, norm, dim=1)
                start_values(weights, values, count - 1, total)
                finish(values, count - 1, total, 0)
                store(total, norm, o_shared, o, block, turns - 1)
                T.tma_store_wait(0)

    return attention


def _schedule(block_m: int, block_n: int, stages: int, q_in_registers: bool, target: Target) -> Schedule:
    knobs = {"block_m": block_m, "block_n": block_n, "stages": stages, "q_in_registers": q_in_registers}
    return knobs | {"take_turns": True, "blocks": target.sms}


def space(D: int, target: Target) -> list[Schedule]:
    heights, widths = (64, 128, 192) if D <= 64 else (64, 128), (64, 128) if D <= 128 else (32, 64)
    return [
        _schedule(block_m, block_n, stages, q_in_registers, target)
        for block_m in heights
        for block_n in widths
        for stages in (2, 4)
        for q_in_registers in ((False, True) if D <= 128 else (False,))
    ]


def default(B: int, H: int, S: int, D: int, causal: bool, target: Target) -> Schedule:
    """Narrow heads have the most exponentials for each product, and take a third warpgroup to hide them."""
    block_m = 192 if D <= 64 and S >= 1024 and not causal else 128
    if S <= 64 or 2 * B * H * -(-S // block_m) <= target.sms:
        block_m = 64
    q_in_registers = block_m == 128 and 64 < D <= 128  # With a third warpgroup, it would spill.
    return _schedule(block_m, 128 if D <= 128 else 64, 4 if D <= 64 else 2, q_in_registers, target)


def applies(D: int, dtype: str) -> bool:
    """TMA needs rows of whole 16-byte words."""
    return dtype != "float32" and D % 8 == 0


ATTENTION = replayable(Kernel(attention, space, default, applies))
