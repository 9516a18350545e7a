"""Where a call came down to one launch, later calls of its kind repeat that launch and skip the Python around it."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from kernelkit import winners
from kernelkit.compiler.launcher import Launches, View, native
from kernelkit.kernels.pack import ALIGNMENT

Tensors = tuple[Any, ...]
"""As in a spec's inputs, with None for those left out."""


def kind_of_call(tensors: Tensors, schedule: Any, options: dict[str, Any]) -> tuple[Any, ...]:
    """All that a plan or a replay may go by. It raises unless each of `tensors` is None or has plain memory."""
    for x in tensors:
        if x is not None and x.is_neg():
            raise BufferError("the memory of a lazily negated view does not hold its values")
    layouts = native("layouts")(ALIGNMENT, *tensors)
    return layouts, winners.revision, repr(options) if options else "", schedule is None or repr(schedule)


def replay(tensors: Tensors, launches: Launches, result: Any) -> Callable[..., Any] | None:
    """From such `tensors` to such a `result`, if one launch took nothing but scalars and views of these."""
    if len(launches) != 1 or not isinstance(result, torch.Tensor) or not result.is_contiguous():
        return None
    starts = [None if x is None else (x.data_ptr(), x.dtype) for x in (*tensors, result)]
    if starts[-1] in starts[:-1] or not all(x is None or x.numel() for x in (*tensors, result)):
        return None
    (launcher, args), arguments = launches[0], []
    for arg in args:
        if isinstance(arg, torch.Tensor):
            start = (arg.data_ptr(), arg.dtype)
            if start not in starts or (start == starts[-1] and arg.numel() != result.numel()):
                return None
            arg = View(starts.index(start), tuple(arg.shape), arg.stride())
        arguments.append(arg)
    # torch parses separate sizes faster than a tuple of them, and a model tensor faster than a dtype and a device.
    launch, allocate = launcher.bind(arguments), partial(result.new_empty(0).new_empty, *result.shape or [()])

    def repeat(given: Tensors) -> torch.Tensor:
        launch(*given, output := allocate())
        return output

    return repeat
