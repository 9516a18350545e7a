"""Tells when torch must see a call as one op, because a tracer or a transform would miss the launch inside it."""

from collections.abc import Sequence
from typing import Any

import torch
from torch._C import _is_any_autocast_enabled, _is_tracing, _len_torch_dispatch_stack
from torch.autograd import forward_ad
from torch.compiler import is_compiling
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.utils import _python_dispatch

from kernelkit.core.errors import InputError

_KEYS = torch._C._TorchDispatchModeKey


def may_be_observed() -> bool:
    """The quick test of a warm call. It is also true under autocast, and under any dispatch mode."""
    return (
        is_compiling()
        or _len_torch_dispatch_stack() > 0
        or _python_dispatch._is_in_torch_dispatch_mode  # make_fx(pre_dispatch=True) keeps a stack of its own.
        or _is_tracing()
        or _is_any_autocast_enabled()
        or forward_ad._current_level >= 0
    )


def is_traced() -> bool:
    """By torch.compile, torch.export, torch.jit.trace or make_fx, or with fake tensors."""
    if not may_be_observed():
        return False
    if is_compiling() or _is_tracing() or get_proxy_mode() is not None:
        return True
    return any(torch._C._get_dispatch_mode(key) is not None for key in (_KEYS.FAKE, _KEYS.FUNCTIONAL))


def refuse_tangents(name: str, arguments: Sequence[Any]) -> None:
    """torch would drop them without a word."""
    if forward_ad._current_level < 0:
        return
    for x in arguments:
        if isinstance(x, torch.Tensor) and forward_ad.unpack_dual(x).tangent is not None:
            raise InputError(f"{name} has no forward-mode derivative, and one of its inputs has a tangent")


def constant(value: Any, integers: bool = False) -> Any:
    """A float that torch.compile has made symbolic would be frozen into the graph, with no guard on its value."""
    from torch.fx.experimental.symbolic_shapes import guard_scalar  # Loads SymPy, which only tracers need.

    kinds: Any = (float, bool, torch.SymFloat, torch.SymBool, *((int, torch.SymInt) if integers else ()))
    return guard_scalar(value) if isinstance(value, kinds) else value
