"""Repeats what a front did for one call, so that later calls of its kind skip the front's Python."""

from collections.abc import Callable
from dataclasses import dataclass
from operator import methodcaller
from typing import Any

import torch

from kernelkit import winners
from kernelkit.kernels.pack import ALIGNMENT

Tensors = tuple[Any, ...]
"""As in a spec's inputs, with None for those left out."""


def kind_of_call(tensors: Tensors, schedule: Any, options: dict[str, Any]) -> tuple[Any, ...]:
    """All that a front or a plan may go by. Of addresses, that is their alignment and which of them are the same."""
    kind: list[Any] = [winners.revision, repr(options) if options else "", schedule is not None and repr(schedule)]
    addresses = []
    for x in tensors:
        if x is None:
            kind.append(None)
        else:
            addresses.append(address := x.data_ptr())
            kind += x.shape, x.stride(), x.dtype, x.device, x.is_neg(), address % ALIGNMENT, addresses.index(address)
    return tuple(kind)


@dataclass(frozen=True)
class Served:
    """One call that a front made."""

    function: Callable[..., Any]
    arguments: list[torch.Tensor]
    result: Any


def _is_view(view: Any, x: Any) -> bool:
    tensors = isinstance(view, torch.Tensor) and isinstance(x, torch.Tensor)
    return tensors and view.numel() > 0 and (view.data_ptr(), view.dtype) == (x.data_ptr(), x.dtype)


def _viewer(view: torch.Tensor, x: torch.Tensor) -> Callable[[torch.Tensor], torch.Tensor] | None:
    """The cheapest call that makes `view` of a tensor that lies as `x` does. None if `x` will do."""
    if (view.shape, view.stride()) == (x.shape, x.stride()):
        return None
    if view.dim() and view.numel() == x.numel() and view.is_contiguous() and x.is_contiguous():
        return methodcaller("view", *view.shape)
    return methodcaller("as_strided", tuple(view.shape), view.stride())


def replay(tensors: Tensors, served: Served, result: Any) -> Callable[..., Any] | None:
    """A function from such `tensors` to such a `result`, unless the front copied or made a tensor on the way."""
    steps = []
    for view in served.arguments:
        sources = [index for index, x in enumerate(tensors) if _is_view(view, x)]
        if not sources:
            return None
        source = next((index for index in sources if tensors[index] is view), sources[0])
        steps.append((source, _viewer(view, tensors[source])))
    if result is not served.result and not _is_view(result, served.result):
        return None
    function, last = served.function, None if result is served.result else _viewer(result, served.result)

    def repeat(*given: Any) -> Any:
        made = function(*[viewer(given[index]) if viewer else given[index] for index, viewer in steps])
        return last(made) if last else made

    return repeat if last or steps != [(index, None) for index in range(len(tensors))] else function
