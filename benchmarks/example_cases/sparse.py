"""Attention over chosen tokens or blocks."""

from collections.abc import Iterator
from functools import partial
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from example_cases.example import FP8, Example, bf16, empty, f16, f32, fp8, ints, uniform, with_backward
from example_cases.softmax import NO_RUNNING_MAX, bhsd, bshd, causal, selected

S = 160
LATENT = 512


def chosen(allowed: Tensor, count: int, padding: int) -> Tensor:
    """For each row, `count` of the allowed columns, in no order."""
    top = (uniform(*allowed.shape) + 1).mul(allowed).topk(count)
    return top.indices.masked_fill(top.values == 0, padding)


def mla(q: Tensor, kv: Tensor, *, mask: Tensor) -> Tensor:
    return bshd(q, kv, kv[..., :LATENT], mask=mask)


def fp8_mla(q: Tensor, kv: Tensor, *, mask: Tensor) -> Tensor:
    """The probabilities enter the second product in FP8, as shares of the row's largest."""
    q, kv = q.float().transpose(1, 2), kv.float().transpose(1, 2)
    scores = (q @ kv.mT * q.shape[-1] ** -0.5).masked_fill(~mask.to(q.device), -torch.inf)
    p = (scores - scores.amax(-1, keepdim=True)).exp()
    return (p.to(FP8).float() @ kv[..., :LATENT] / p.sum(-1, keepdim=True)).transpose(1, 2).bfloat16()


def latent() -> Iterator[Example]:
    indices, one_block = chosen(causal(S), 128, S)[:, None], chosen(causal(S), 64, S)[:, None]
    mask = selected(indices[:, 0], S)
    reference = partial(mla, mask=mask)
    q, kv = bf16(1, S, 64, 576), bf16(1, S, 1, 576)

    def forward(m: Any, *x: Tensor, rest: tuple[Any, ...] = ()) -> tuple[Tensor, Tensor]:
        return m.sparse_mla_fwd_interface(*x, ints(indices[None]), *rest)

    def both(m: Any, *x: Tensor) -> Tensor:
        return with_backward(
            partial(forward, import_module("sparse_mla_fwd")),
            lambda q, kv, o, lse, do: m.sparse_mla_bwd(q, kv, o, do, ints(indices[None]), lse),
            *x,
        )

    def packed_forward(m: Any, *x: Tensor) -> tuple[Tensor, Tensor]:
        return m.sparse_mla_fwd_interface(*x, ints(indices), ints([0, S]))

    def packed_both(m: Any, *x: Tensor) -> Tensor:
        return with_backward(
            partial(packed_forward, import_module("sparse_mla_fwd")),
            lambda q, kv, o, lse, do: m.sparse_mla_bwd(q, kv, o, do, ints(indices), lse, ints([0, S])),
            *x,
        )

    def shares(q: Tensor, kv: Tensor, lse: Tensor) -> Tensor:
        """Of each chosen key in the sum of all heads' probabilities."""
        scores = q.float() @ kv[:, 0].float().T * q.shape[-1] ** -0.5 - lse[..., None]
        p = scores.masked_fill(~mask[:, None].to(q.device), -torch.inf).exp().sum(1)
        return torch.nn.functional.pad(p / p.sum(-1, keepdim=True), (0, 1)).gather(1, indices[:, 0].to(q.device))

    yield Example("deepseek_v32/sparse_mla_bwd.py", both, reference, [q, kv], grad=True)
    yield Example(
        "dsa_sparse_finetune/sparse_mla_bwd.py",
        packed_both,
        reference,
        [q[0], kv[0]],
        grad=True,
        fault="it adds the keys' gradient into memory that it never clears",
    )
    unpadded = chosen(torch.ones(S, S, dtype=torch.bool), 128, S)[:, None]
    late_queries = {  # They come after all keys, so no row needs padding.
        "call": lambda m, *x: m.sparse_mla_fwd_interface(*x, ints(unpadded[None]), S, 1)[0],
        "reference": partial(mla, mask=selected(unpadded[:, 0], S)),
    }
    for name in ("pipelined", "seesaw"):  # The first query is at 2, since seesaw does not trace with it at 0.
        yield Example(
            f"deepseek_v32/sparse_mla_fwd_{name}.py",
            lambda m, *x: forward(m, *x, rest=(2, 1))[0],
            reference,
            [q, kv],
            fault="for a padding index it multiplies zero by whatever shared memory holds, which may be NaN"
            + (", and it masks a score with -5e4, which large scores fall below" if name == "seesaw" else ""),
            control=late_queries,
        )
    yield Example(
        "deepseek_v32/sparse_mla_fwd_fp8.py",
        lambda m, *x: m.sparse_mla_fwd_fp8_interface(*x, ints(one_block[None]))[0],
        partial(fp8_mla, mask=selected(one_block[:, 0], S)),
        [fp8(*q.shape), fp8(*kv.shape)],
    )
    yield Example("deepseek_v32/sparse_mla_fwd.py", lambda m, *x: forward(m, *x)[0], reference, [q, kv])
    yield Example(
        "dsa_sparse_finetune/sparse_mla_fwd.py", lambda m, *x: packed_forward(m, *x)[0], reference, [q[0], kv[0]]
    )
    yield Example(
        "dsa_sparse_finetune/sparse_mla_topk_reducesum.py",
        lambda m, *x: m.sparse_mla_topk_reducesum_interface(*x[:2], ints(indices), x[2], ints([0, S]), LATENT)[:, 0],
        shares,
        [bf16(S, 16, 576), kv[0], f32(S, 16)],
    )
    unordered = chosen(causal(S), 128, -1)
    yield Example(
        "deepseek_v4/sparse_attn_fwd_sm90.py",
        lambda m, q, kv, sinks: m.sparse_attn_fwd(1, 64, S, S, 128, 128)(q, kv, ints(unordered[None]), sinks),
        lambda q, kv, sinks: bshd(q, kv[:, :, None], kv[:, :, None], sinks, mask=selected(unordered, S)),
        [bf16(1, S, 64, 128), bf16(1, S, 128), bf16(64)],
    )


def native() -> Iterator[Example]:
    """Each token has two blocks of keys, or the only one that it may see."""
    length, block = 128, 32
    indices = chosen(causal(length)[:, ::block], 2, length).sort().values
    counts = (indices < length).sum(-1)
    mask = selected(indices, length // block).repeat_interleave(block, -1) & causal(length)
    options = {"dim": 32, "block_size": block, "groups": 16, "selected_blocks": 2}
    tensors = f16(2, length, 16, 32), f16(2, length, 1, 32), f16(2, length, 1, 32)

    def batched(x: Tensor) -> Tensor:
        return ints(torch.stack([x, x]).unsqueeze(2))

    def packed(m: Any, *x: Tensor) -> Tensor:
        tokens = torch.cartesian_prod(torch.arange(2), torch.arange(length))
        out = empty(*x[0].shape)
        flat = [y.flatten(0, 1) for y in (*x, out, batched(indices), batched(counts))]
        m.native_sparse_attention_varlen(
            *flat, ints([0, length, 2 * length]), ints(tokens), batch=2, is_causal=True, **options
        )
        return out

    def both(m: Any, *x: Tensor) -> Tensor:
        m.B, m.H, m.block_counts = 2, 1, batched(counts)  # Its kernels read these, which it sets under __main__.
        return with_backward(
            lambda *x: m.tilelang_kernel_fwd(*x, batched(indices), is_causal=True, **options),
            lambda *x: m.parallel_nsa_bwd(*x, None, None, None, batched(indices), m.block_counts, block),
            *x,
        )

    reference = partial(bshd, mask=mask)
    yield Example(
        "deepseek_nsa/example_tilelang_nsa_bwd.py",
        both,
        reference,
        tensors,
        grad=True,
        fault=f"{NO_RUNNING_MAX}, and its backward's mask marks a block's place in the list and not the block",
    )
    yield Example("deepseek_nsa/example_tilelang_nsa_fwd_varlen.py", packed, reference, tensors, fault=NO_RUNNING_MAX)
    yield Example(
        "deepseek_nsa/example_tilelang_nsa_fwd.py",
        lambda m, *x: m.native_sparse_attention(*x, batched(indices), is_causal=True, **options),
        reference,
        tensors,
        fault=NO_RUNNING_MAX,
    )
    yield Example(
        "deepseek_nsa/example_tilelang_nsa_decode.py",
        lambda m, *x: m.native_sparse_attention(*x, batched(indices[-1:]), **options),
        partial(bshd, mask=mask[-1:]),
        [f16(2, 1, 16, 32), *tensors[1:]],
        fault="it never rescales its output when the maximum changes",
    )


def by_blocks() -> Iterator[Example]:
    blocks = ((uniform(1, 2, 4, 4) < 0.5) | torch.eye(4, dtype=torch.bool)).tril()
    reference = partial(bhsd, mask=blocks.repeat_interleave(64, -1).repeat_interleave(64, -2) & causal(256))
    tensors = [f16(1, 2, 256, 64)] * 3
    yield Example(
        "blocksparse_attention/example_tilelang_block_sparse_attn.py",
        lambda m, *x: m.blocksparse_flashattn(1, 2, 256, 64, 4, True)(*x, blocks.cuda()),
        reference,
        tensors,
        fault=NO_RUNNING_MAX,
    )
    yield Example(
        "seer_attention/block_sparse_attn_tilelang.py",
        lambda m, *x: m.blocksparse_flashattn(1, 2, 256, 256, 64, 4, True)(*x, blocks.to("cuda", torch.int8)),
        reference,
        tensors,
    )

    # A block of queries sees its own keys, and every second key before them.
    first, key = torch.arange(0, 256, 64), torch.arange(256)
    columns = (key % 2 == 0) & (key < first[:, None])
    lists = torch.ones(4), first[:, None].expand(4, 8), first // 2, key[::2].expand(4, 128)
    yield Example(
        "minference/example_vertical_slash_sparse_attn.py",
        lambda m, *x: vars(m)["_tl_vs_sparse_flashattn"](1, 2, 256, 64, 128, 8)(
            *x, *(ints(torch.stack([y, y])[None]) for y in lists)
        ),
        partial(bhsd, mask=columns.repeat_interleave(64, 0) | causal(64, 64, 64, 64)),
        tensors,
    )


def examples() -> list[Example]:
    return [*latent(), *native(), *by_blocks()]
