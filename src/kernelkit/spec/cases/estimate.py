"""Counts for a case that states none, from running its reference on tensors that have no storage."""

import math
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from kernelkit.core.errors import summary
from kernelkit.core.torch_settings import pinned
from kernelkit.spec.cases.generators import seeded

REAL_RUN_BYTES = 256 << 20
# Operations per element, where it is not one.
_COSTS = {
    "_softmax": 5, "_safe_softmax": 5, "_log_softmax": 5, "logsumexp": 4, "var": 3, "std": 3, "var_mean": 3,
    "native_layer_norm": 7, "native_group_norm": 7, "_fused_rms_norm": 4, "linalg_vector_norm": 2,
    "native_batch_norm": 2, "_native_batch_norm_legit_no_training": 2,
}  # fmt: skip
_PLAIN = {"add", "sub", "rsub", "mul", "div", "neg", "abs", "relu", "sum", "mean", "amax", "amin", "max", "min"}
_MOVES = {
    "_to_copy", "_unsafe_view", "_local_scalar_dense", "cat", "clone", "constant_pad_nd", "copy", "diag_embed",
    "embedding", "fill", "flip", "gather", "index", "index_select", "lift_fresh", "repeat", "roll", "stack",
    "unsafe_split", "zero",
}  # fmt: skip


@dataclass(frozen=True)
class Estimate:
    flop: float
    mem_bytes: float
    has_product: bool
    outputs: tuple[torch.Tensor, ...] | None
    """Without storage. None where the reference could not be run, and the counts are only lower bounds."""
    failure: str = ""
    flop_range: tuple[float, float] = (0, math.inf)
    """What other conventions would count: a GELU as one operation or as twenty, a masked product in half."""


def to_meta(tensor: torch.Tensor) -> torch.Tensor:
    strides = tensor.stride() if tensor.layout == torch.strided else torch.empty(tensor.shape, device="meta").stride()
    return torch.empty_strided(tensor.shape, strides, dtype=tensor.dtype, device="meta")


def estimate(
    reference: Callable[..., Any], arguments: Sequence[torch.Tensor], real: Callable[[], Sequence[torch.Tensor]]
) -> Estimate:
    """A reference that looks at its data is run on `real()` instead, if the arguments are small."""
    given, failure, outputs = _bytes(arguments), "", None
    counters = [_Counter(symbolic=True)] + [_Counter(symbolic=False)] * (given <= REAL_RUN_BYTES)
    for counter in counters:
        try:
            with torch.inference_mode(False):  # The reference runs outside it, and may overwrite them.
                tensors = [to_meta(tensor) for tensor in arguments] if counter.symbolic else real()
            with pinned(), seeded(torch.device("cpu"), 0), torch.enable_grad(), counter:  # It may call autograd.
                result = reference(*tensors)
            outputs, failure = tuple(map(to_meta, _tensors(result))), ""
            break
        except Exception as error:
            failure = summary(error, 200)
    # A reference that only moves data still gets an operation per element, so that it has a place on a roofline.
    least = max((tensor.numel() for tensor in (arguments if outputs is None else outputs)), default=0)
    flop = counter.products + counter.others
    moved = given + sum(counters[0].captured.values()) + _bytes(outputs or ())
    span = (
        counter.products / 2 if counter.masked else counter.products or counter.largest,
        counter.products + counter.most,
    )
    if failure or not flop:
        return Estimate(max(flop, least), moved, counter.products > 0, outputs, failure)
    return Estimate(flop, moved, counter.products > 0, outputs, flop_range=span)


def warn_if_partial(name: str, guess: Estimate, estimated: Sequence[str]) -> None:
    if guess.failure and estimated:
        cause = f"{name}: only lower bounds of {' and '.join(estimated)} are known, so state them ({guess.failure})"
        warnings.warn(cause, stacklevel=3)


def _tensors(tree: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def _bytes(tensors: Sequence[torch.Tensor]) -> int:
    """A broadcast axis is read once."""
    extents = ([n for n, step in zip(t.shape, t.stride(), strict=True) if step or not n] for t in tensors)
    return sum(math.prod(shape) * tensor.element_size() for shape, tensor in zip(extents, tensors, strict=True))


class _Counter(TorchDispatchMode):
    """torch's counter knows only the larger products, and not attention on the CPU."""

    def __init__(self, symbolic: bool) -> None:
        from torch.utils.flop_counter import flop_registry  # Loads Triton.

        super().__init__()
        self.formulas = flop_registry
        self.symbolic, self.products, self.others = symbolic, 0, 0
        self.largest, self.most, self.masked = 0, 0, False
        self.captured: dict[int, int] = {}

    def _without_storage(self, tensor: torch.Tensor) -> torch.Tensor:
        if tensor.is_meta:
            return tensor
        if tensor.ndim:  # A weight that the reference holds itself.
            self.captured[id(tensor)] = _bytes([tensor])
        return to_meta(tensor)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self.symbolic:
            args, kwargs = tree_map_only(torch.Tensor, self._without_storage, (args, kwargs))
            kwargs |= {"device": torch.device("meta")} if "device" in kwargs else {}
        result = func(*args, **kwargs)
        name, operands = func.overloadpacket.__name__.rstrip("_"), _tensors(args)
        if sparse := [tensor for tensor in operands + _tensors(result) if tensor.layout == torch.sparse_csr]:
            if name in ("mm", "mv") and operands[0] is sparse[0]:
                self.products += 2 * sparse[0].values().numel() * math.prod(operands[1].shape[1:])
        elif func.overloadpacket in self.formulas:
            self.products += self.formulas[func.overloadpacket](*args, **kwargs, out_val=result)
        elif name == "_scaled_dot_product_flash_attention_for_cpu":
            self.products += 4 * args[0].numel() * args[1].shape[-2]
        elif name in ("_int_mm", "mv", "addmv", "dot", "vdot"):
            self.products += 2 * operands[-2].numel() * math.prod(operands[-1].shape[1:])
        elif name == "add" and not operands[0].ndim and operands[0].dtype == torch.int64:
            pass  # A batch norm counts its batches.
        elif operands and not (func.is_view or name in _MOVES or name.startswith("new_") or name.endswith("_like")):
            elements = max(tensor.numel() for tensor in operands + _tensors(result))
            self.others += _COSTS.get(name, 1) * elements
            self.most += elements if name in _PLAIN else 20 * elements
            self.largest, self.masked = max(self.largest, elements), self.masked or name in ("tril", "triu")
        return result
