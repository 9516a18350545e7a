"""What a torch call does, as far as its name and its arguments tell."""

import functools
from collections.abc import Callable, Sequence
from types import FunctionType
from typing import Any

import torch

from kernelkit.kernels.fusion.tracer import shares_memory
from kernelkit.runtime.fusing.recording import found_in, name_of

METADATA = frozenset({
    "device", "dim", "dtype", "element_size", "get_device", "is_complex", "is_contiguous", "is_cpu", "is_cuda",
    "is_floating_point", "is_meta", "is_nested", "is_sparse", "layout", "len", "ndim", "ndimension", "nelement",
    "numel", "_set_grad_enabled", "requires_grad", "shape", "size", "stride",
})  # fmt: skip
"""These read no element of a tensor."""
VIEWS = frozenset({
    "T", "chunk", "contiguous", "expand", "expand_as", "flatten", "getitem", "mT", "narrow", "permute", "reshape",
    "select", "split", "squeeze", "t", "to", "transpose", "unbind", "unflatten", "unsqueeze", "view", "view_as",
})  # fmt: skip
"""These change nothing, and give a view or a copy."""
MAY_COPY = frozenset({"contiguous", "flatten", "getitem", "reshape", "to"})
ONLY_VIEWS = VIEWS - MAY_COPY
MAY_DO_NOTHING = ("to", "contiguous", "dropout")
_IN_PLACE_OPERATORS = {"iadd", "isub", "imul", "idiv", "itruediv", "ifloordiv", "imod", "ipow", "iand", "ior", "ixor"}
_saved_tensors_hooks = torch._C._autograd._top_saved_tensors_default_hooks
_UPDATES = {"batch_norm": "training", "instance_norm": "use_input_stats", "embedding": "max_norm"}
_NO_WORK = {"requires_grad_", "detach_", "squeeze_", "unsqueeze_", "t_", "transpose_", "zero_", "fill_", "grad", "set"}
_MOVES = ("to", "cpu", "cuda")
_FACTORIES = {"arange", "empty", "full", "ones", "zeros"}
LAYERS = (torch.nn.functional.multi_head_attention_forward,)
"""The functions of torch that are a whole layer."""


def writes(name: str, kwargs: dict[str, Any]) -> bool:
    """Into one of its arguments."""
    if kwargs.get("inplace") and "dropout" in name:
        return bool(kwargs.get("training", True) and kwargs.get("p", True))
    named = name.endswith("_") or name == "setitem" or name in _IN_PLACE_OPERATORS
    return named or bool(kwargs and (kwargs.get("inplace") or kwargs.get("out") is not None))


def out_of_place(name: str, function: Any, kwargs: dict[str, Any]) -> tuple[str, Any, dict[str, Any]] | None:
    """For a call that overwrites its first argument: the name, function and keywords that return the result instead."""
    if kwargs.get("inplace"):
        return name, function, kwargs | {"inplace": False}
    plain = {"itruediv": "div"}.get(name, name[1:]) if name in _IN_PLACE_OPERATORS else name.removesuffix("_")
    method = getattr(torch.Tensor, plain, None)
    return (name_of(method), method, kwargs) if plain != name and callable(method) else None


def may_change_a_tensor(name: str, kwargs: dict[str, Any]) -> bool:
    """A norm over channels may update its running statistics, and an embedding its table, unless it is seen not to."""
    return writes(name, kwargs) or (name in _UPDATES and bool(kwargs.get(_UPDATES[name], True)))


@functools.lru_cache(maxsize=4096)
def classify(function: Any) -> tuple[str, str]:
    """Its name, and `metadata`, `view`, `layer`, `writer` or `reader`. A reader may still write for a keyword."""
    name = name_of(function)
    groups = {"metadata": name in METADATA, "view": name in ONLY_VIEWS, "layer": function in LAYERS}
    groups |= {"writer": may_change_a_tensor(name, {}), "reader": True}
    return name, next(group for group, belongs in groups.items() if belongs)


is_transformed = torch._C._are_functorch_transforms_active
"""Within `torch.vmap` or another of `torch.func`'s transforms, whose tensors have no memory of their own."""


def allocates(name: str) -> bool:
    """It makes a tensor, and changes none."""
    return name in _FACTORIES or name.startswith("new_") or name.endswith("_like")


def needs_no_op(name: str, args: Sequence[Any], kwargs: dict[str, Any], result: Any) -> bool:
    """Views, allocations, moves to another device, and calls that give no tensor, such as `item` or `backward`."""
    if name in _NO_WORK or name.startswith("new_") or name.endswith("_like"):
        return True
    if writes(name, kwargs):
        return False
    if name in _MOVES and torch.is_tensor(result) and result.device != args[0].device and result.dtype == args[0].dtype:
        return True
    given = found_in((*args, *kwargs.values()))
    return not given or all(any(y is x or shares_memory(y, x) for x in given) for y in found_in(result))


def is_checkpointed() -> bool:
    """Within `torch.utils.checkpoint`, which demands that a second run saves the same tensors as the first."""
    hooks = _saved_tensors_hooks(False)
    return hooks is not None and getattr(hooks[0], "__module__", "") == "torch.utils.checkpoint"


@functools.cache
def opened(function: FunctionType) -> Callable[..., Any]:
    """One of `LAYERS`, as the calls that it makes."""
    scope = function.__globals__ | {"has_torch_function": lambda _: False}
    return FunctionType(function.__code__, scope, function.__name__, function.__defaults__)
