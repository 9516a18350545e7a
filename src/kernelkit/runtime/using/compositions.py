"""What `kk.use(strict=True)` makes of a call that no single op serves: fused kernels and ops, one after another.

A composition takes `run`, the call and its result with no memory. It gives the result's values in any layout.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from kernelkit.kernels.common.copies import is_dense
from kernelkit.kernels.kernel import Schedule
from kernelkit.kernels.primitives.scan import int64_scan
from kernelkit.kernels.rows.extremes import extremes
from kernelkit.runtime.autocast import FLOATS
from kernelkit.runtime.autograd import is_recorded
from kernelkit.runtime.fusing.recording import found_in
from kernelkit.runtime.using import indexing
from kernelkit.runtime.using.fused_calls import MAX_ROW, TorchCall, converted, fused, laid_out_like, made_dense
from kernelkit.runtime.using.refusal import Run, require
from kernelkit.runtime.using.translate import translate

MAX_SERIAL_ROW = 8192
"""The most that one thread reduces alone."""
_DIM_PLACES = {
    **dict.fromkeys(("amax", "amin", "argmax", "argmin", "logsumexp", "max", "mean", "min", "sum"), 1),
    **dict.fromkeys(("all", "any", "prod", "std", "std_mean", "var", "var_mean"), 1),
    **dict.fromkeys(("norm", "linalg_vector_norm", "normalize"), 2),
}
"""The reductions, and where each has its `dim`."""
_LOSSES = (
    "binary_cross_entropy_with_logits", "cosine_embedding_loss", "hinge_embedding_loss", "huber_loss", "kl_div",
    "l1_loss", "margin_ranking_loss", "mse_loss", "smooth_l1_loss", "soft_margin_loss", "triplet_margin_loss",
)  # fmt: skip
"""Those whose mean divides by the count of their terms."""


def _axes(call: TorchCall) -> list[int]:
    x, dim = call.argument(0, "input"), call.argument(_DIM_PLACES[call.name], "dim")
    require("axis" not in call.kwargs, "its axis must be given as dim")
    dims = [dim] if type(dim) is int else dim if isinstance(dim, list | tuple) and dim else range(x.dim())
    return sorted(axis % x.dim() for axis in dims) if x.dim() else []


def _as_rows(x: Tensor, axes: list[int]) -> tuple[Tensor, Schedule | None]:
    """With these axes as its last one.

    Many short rows that lie across memory also get a schedule: a thread each, so that a warp's loads merge.
    """
    kept = [axis for axis in range(x.dim()) if axis not in axes]
    rows = x.permute([*kept, *axes])
    if len(axes) != 1:
        rows = made_dense(rows).view(*rows.shape[: len(kept)], -1)
    thread_each = rows.stride(-1) > 1 and 1 < rows.shape[-1] <= min(MAX_SERIAL_ROW, rows.shape[:-1].numel())
    return rows, {"rows": 128, "lanes": 1, "hold": False} if thread_each else None


def _reduction(run: Run, call: TorchCall, result: Any) -> Any:
    x, place, axes = call.argument(0, "input"), _DIM_PLACES[call.name], _axes(call)
    if call.name == "sum" and not result.is_floating_point():
        return _last_of_scan(run, call, result)
    if call.name in ("sum", "mean") and not x.is_floating_point():
        call = call.with_argument(0, "input", x := converted(x, result.dtype))
    require(x.is_floating_point(), "a reduction takes floats")
    if len(axes) == x.dim():
        return _of_everything(run, call, result)
    rows, schedule = _as_rows(x, axes)
    y = call.with_argument(0, "input", rows).with_argument(place, "dim", -1).fused(schedule)
    if call.name != "normalize":
        return y
    last = list(range(-len(axes), 0))
    return y.unflatten(-1, [x.shape[axis] for axis in axes]).movedim(last, axes)


def _of_everything(run: Run, call: TorchCall, result: Any) -> Any:
    """The library's `sum` and `amax` spread one long row over the whole device, which a fused kernel cannot."""
    x = call.argument(0, "input")
    if call.name in ("mean", "sum") and result.dtype in (x.dtype, torch.float32):
        return _scaled(run, _total(run, torch.clone, x), 1 / x.numel() if call.name == "mean" else 1, result)
    if call.name in ("max", "amax"):
        return run("amax", x)
    if call.name in ("min", "amin"):
        return run("neg", run("amax", run("neg", x)))
    order = call.argument(1, "p" if call.name == "norm" else "ord")
    if call.name in ("norm", "linalg_vector_norm") and order in (None, 2, "fro"):
        return fused(_root, _total(run, torch.square, x), dtype=result.dtype)
    return call.fused()


def _root(total: Tensor, dtype: torch.dtype) -> Tensor:
    return total.sqrt().to(dtype)


def _scaled(run: Run, total: Tensor, factor: float, result: Tensor) -> Tensor:
    total = total if factor == 1 else run("scale", total, alpha=factor)
    return converted(total, result.dtype)


def _row_sums(*tensors: Tensor, terms: Callable[..., Tensor]) -> Tensor:
    y = terms(*(x.float() if x.is_floating_point() else x for x in tensors))
    elementwise = y.dim() >= max(x.dim() for x in tensors)
    return y.sum(-1) if elementwise and y.dim() > 1 and y.shape[-1] <= MAX_ROW else y


def _total(run: Run, terms: Callable[..., Tensor], *tensors: Tensor) -> Tensor:
    """The sum of `terms(*tensors)`, in float32 throughout, since 16 bits would overflow."""
    return run("sum", fused(_row_sums, *tensors, terms=terms))


def _loss(run: Run, call: TorchCall, result: Tensor) -> Tensor:
    reduction = call.kwargs.get("reduction")
    if reduction not in ("mean", "batchmean", "sum"):
        return call.fused()
    legacy = call.kwargs.get("size_average") is not None or call.kwargs.get("reduce") is not None
    require(not legacy and call.kwargs.get("weight") is None, "a loss takes no weight, size_average or reduce")
    terms = call.with_argument(len(call.args), "reduction", "none")
    rows = call.tensors[0].shape[:1].numel()
    count = {"mean": terms.foreseen().numel(), "batchmean": rows, "sum": 1}[reduction]
    return _scaled(run, _total(run, terms.on_tensors(), *terms.tensors), 1 / count, result)


def _first_extreme(x: Tensor, sign: int, with_values: bool) -> Any:
    """As in torch, a NaN is the extreme. Positions below 2²⁴ are exact in float32."""
    extreme = sign * (sign * x).amax(-1, keepdim=True)
    positions = torch.arange(x.shape[-1], dtype=torch.float32, device=x.device)
    first = torch.where((x == extreme) | x.isnan(), positions, math.inf).amin(-1, keepdim=True).long()
    return (extreme, first) if with_values else first


def _extreme(run: Run, call: TorchCall, result: Any) -> Any:
    if len(call.tensors) > 1:  # torch.max(a, b)
        return call.fused()
    with_values = call.name in ("max", "min")
    if with_values and isinstance(result, Tensor):
        return _reduction(run, call, result)
    x = call.argument(0, "input")
    require(x.is_floating_point(), "a reduction takes floats")
    require(not (with_values and is_recorded([x])), f"it needs a gradient, which {call.name} along an axis lacks")
    x, axes, greatest = x.detach(), _axes(call), "max" in call.name
    rows, schedule = _as_rows(x, axes)
    if schedule and is_dense(x) and x.dtype in FLOATS:  # One pass, where the fused kernel takes two.
        found = extremes(x.view(x.shape[: axes[0]].numel(), rows.shape[-1], -1), greatest)
        return found if with_values else found[1]
    return fused(_first_extreme, rows, schedule=schedule, sign=1 if greatest else -1, with_values=with_values)


def _scanned(run: Run, rows: Tensor, product: bool, dtype: torch.dtype) -> Tensor:
    """Along the last axis, in the result's dtype as torch does it. A narrower integer wraps as an int64's low bits."""
    rows = converted(rows, dtype)
    if dtype.is_floating_point:
        return run("running_product" if product else "prefix_sum", rows)
    return converted(int64_scan(converted(rows, torch.int64), product), dtype)


def _scan(run: Run, call: TorchCall, result: Tensor) -> Tensor:
    x, dim = torch.atleast_1d(call.argument(0, "input")), call.argument(1, "dim")
    require(type(dim) is int, "its axis must be given as dim")
    return _scanned(run, x.movedim(dim, -1), call.name == "cumprod", result.dtype).movedim(-1, dim)


def _last_of_scan(run: Run, call: TorchCall, result: Tensor) -> Tensor:
    """A product, or a sum of integers."""
    rows, _ = _as_rows(call.argument(0, "input"), _axes(call))
    return made_dense(_scanned(run, rows, call.name == "prod", result.dtype)[..., -1])


def _any_or_all(rows: Tensor, every: bool, dtype: torch.dtype) -> Tensor:
    return ((rows == 0).float().sum(-1) == 0 if every else (rows != 0).float().sum(-1) > 0).to(dtype)


def _logical(run: Run, call: TorchCall, result: Tensor) -> Tensor:
    require(call.argument(1, "dim") not in ((), []), "it reduces no axis")
    rows, schedule = _as_rows(call.argument(0, "input").detach(), _axes(call))
    return fused(_any_or_all, rows, schedule=schedule, every=call.name == "all", dtype=result.dtype)


def _padded_axis(x: Tensor, axis: int, before: int, after: int, mode: str) -> Tensor:
    size = x.shape[axis]
    if mode == "reflect":
        first, last = x.narrow(axis, 1, before).flip(axis), x.narrow(axis, size - 1 - after, after).flip(axis)
    else:
        first, last = x.narrow(axis, size - before, before), x.narrow(axis, 0, after)
    return torch.cat([first, x, last], axis)


def _pad(run: Run, call: TorchCall, result: Tensor) -> Tensor:
    x, widths, mode = (call.argument(*place) for place in enumerate(("input", "pad", "mode")))
    if mode not in ("reflect", "circular"):
        return call.fused()
    require(min(widths) >= 0, f"{mode} padding takes no negative width")
    sides = {axis: pair for axis, pair in enumerate(zip(widths[::2], widths[1::2], strict=True), 1) if any(pair)}
    for axis, (before, after) in (sides or {1: (0, 0)}).items():  # Padding by nothing still copies.
        x = fused(_padded_axis, x, axis=-axis, before=before, after=after, mode=mode)
    return x


def _weights(scores: Tensor, *masks: Tensor, scale: float, causal: bool) -> Tensor:
    """A query with no key gets zeros."""
    scores = scores * scale
    if causal:
        queries, keys = (torch.arange(size, device=scores.device) for size in scores.shape[-2:])
        scores = scores.masked_fill(keys > queries[:, None], -math.inf)
    for mask in masks:
        scores = scores.masked_fill(~mask, -math.inf) if mask.dtype == torch.bool else scores + mask
    return scores.softmax(-1).masked_fill(scores == -math.inf, 0)


def _attention(
    run: Run, query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None = None,
    dropout_p: float = 0.0, is_causal: bool = False, scale: float | None = None, enable_gqa: bool = False,
) -> Tensor:  # fmt: skip
    """For wide heads and masks. Unlike the op, it stores the scores, and multiplies in float32."""
    require(not dropout_p, "attention has no dropout")
    q, k, v = (converted(x, torch.float32) for x in (query, key, value))
    scale = query.shape[-1] ** -0.5 if scale is None else scale
    weights = fused(_weights, run("matmul", q, k.mT), *found_in(attn_mask), scale=scale, causal=bool(is_causal))
    return _scaled(run, run("matmul", weights, v), 1, query)


_COMPOSITIONS: dict[str, Callable[[Run, TorchCall, Any], Any]] = {
    **dict.fromkeys(_DIM_PLACES, _reduction),
    **dict.fromkeys(("argmax", "argmin", "max", "min"), _extreme),
    **dict.fromkeys(("all", "any"), _logical),
    **dict.fromkeys(("cumprod", "cumsum"), _scan),
    "prod": _last_of_scan,
    "pad": _pad,
    "embedding": indexing.embedding,
    "gather": indexing.gather,
    "getitem": indexing.getitem,
    **dict.fromkeys(_LOSSES, _loss),
    "scaled_dot_product_attention": lambda run, call, _: translate(_attention, run, call.args, call.kwargs),
}


def compose(run: Run, call: TorchCall) -> Any:
    """The call's result, which lies in memory as torch's would. It raises `NoOp` where there is no way."""
    require(call.tensors and call.foreseen() is not None, "no op computes it")
    call = call.autocast()
    with torch._C._DisableAutocast():
        return _compose(run, call, call.foreseen())


def _compose(run: Run, call: TorchCall, result: Any) -> Any:
    if call.name == "cat":  # A key-value cache starts as an empty tensor.
        call = call.with_argument(0, "tensors", [x for x in call.tensors if x.numel() or x.dtype != result.dtype])
    require(all(x.numel() for x in (*call.tensors, *found_in(result))), "a composed call takes no empty tensor")
    found = _COMPOSITIONS[call.name](run, call, result) if call.name in _COMPOSITIONS else call.fused()
    outputs = [
        laid_out_like(y if y.shape == model.shape else made_dense(y).view(model.shape), model)
        for y, model in zip(found_in(found), found_in(result), strict=True)
    ]
    container: Any = type(result)  # Such as the named tuple of `max`.
    return outputs[0] if isinstance(result, Tensor) else container(outputs)
