"""Where a call came down to one launch, later calls of its kind repeat that launch and skip the Python around it."""

from collections.abc import Callable
from typing import Any

import torch

from kernelkit import winners
from kernelkit.compiler.launcher import Launcher, View
from kernelkit.kernels.pack import ALIGNMENT

Tensors = tuple[Any, ...]
"""As in a spec's inputs, with None for those left out."""


def kind_of_call(tensors: Tensors, schedule: Any, options: dict[str, Any]) -> tuple[Any, ...]:
    """All that a plan or a replay may go by. Of addresses, that is their alignment and which of them are the same."""
    kind: tuple[Any, ...] = (winners.revision, repr(options) if options else "", schedule is None or repr(schedule))
    addresses = []
    for x in tensors:
        if x is None:
            kind += (None,)
        else:
            addresses.append(at := x.data_ptr())
            kind += x.shape, x.is_contiguous() or x.stride(), x.dtype, x.device, x.is_neg(), at % ALIGNMENT
    return kind if len({*addresses}) == len(addresses) else (*kind, *map(addresses.index, addresses))


def replay(tensors: Tensors, launcher: Launcher, args: tuple[Any, ...], result: Any) -> Callable[..., Any] | None:
    """From such `tensors` to such a `result`, if the launch took nothing but scalars and views of these."""
    if not isinstance(result, torch.Tensor) or not result.is_contiguous():
        return None
    starts = [None if x is None else (x.data_ptr(), x.dtype) for x in (*tensors, result)]
    if starts[-1] in starts[:-1] or not all(x is None or x.numel() for x in (*tensors, result)):
        return None
    arguments = []
    for arg in args:
        if isinstance(arg, torch.Tensor):
            start = (arg.data_ptr(), arg.dtype)
            if start not in starts or (start == starts[-1] and arg.numel() != result.numel()):
                return None
            arg = View(starts.index(start), tuple(arg.shape), arg.stride())
        arguments.append(arg)
    launch, shape, strides = launcher.bind(arguments), tuple(result.shape), result.stride()
    dtype, device = result.dtype, result.device

    def repeat(given: Tensors) -> torch.Tensor:
        output = torch.empty_strided(shape, strides, dtype=dtype, device=device)  # A microsecond faster than `empty`.
        launch(*given, output)
        return output

    return repeat
