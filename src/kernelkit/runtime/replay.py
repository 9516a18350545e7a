"""An op caches its launches, so that a repeated call costs little more than a PyTorch call.

The cache goes by the call id: the tensors' shapes, strides and dtypes, with the options and the schedule. Reading those
and making the views is done in C++, because Python would take longer than the launch itself.
"""

import math
import pickle
import weakref
from collections.abc import Callable
from functools import partial
from operator import call
from typing import Any

import torch
from torch.overrides import has_torch_function

from kernelkit.compiler.launcher import Check, Launches, Watched, on, sequence, view
from kernelkit.compiler.native import native
from kernelkit.core.integers import ceil_div
from kernelkit.kernels.common.copies import ALIGNMENT
from kernelkit.kernels.common.formats import is_channels_last
from kernelkit.runtime import winners
from kernelkit.runtime.arguments import Inputs

SCRATCH_ALIGNMENT = 512
"""As torch aligns an allocation on a GPU."""


def call_id(tensors: Inputs, schedule: Any, options: dict[str, Any]) -> tuple[Any, ...]:
    """Equal only for calls that one replay can serve. It raises for a tensor with no plain memory."""
    for x in tensors:
        if x is not None and x.is_neg():
            raise BufferError("the memory of a lazily negated view does not hold its values")
    layouts = native("layouts")(ALIGNMENT, id(tensors), *tensors)
    try:
        values: bytes | str = pickle.dumps(options) if options else ""  # In half of repr's time.
    except Exception:
        values = repr(options)
    return layouts, winners.revision, values, schedule is None or repr(schedule)


class StillHeld(Exception):
    """Memory outlived the call. It may hold constants, or an observer such as the check may have kept it this once."""


class _CannotRepeat(Exception):
    pass


def _storage(x: torch.Tensor) -> int:
    return x.untyped_storage().data_ptr()


def _direct_allocator(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Callable[[], torch.Tensor]:
    """The one that torch.compile's code uses, where torch has it. It takes half of `torch.empty`'s time."""
    try:
        empty = getattr(torch._C._dynamo.guards, f"_empty_strided_{device.type}")
    except AttributeError:
        return partial(torch.empty, shape, dtype=dtype, device=device)
    return partial(empty, shape, tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape))), dtype)


class _Memory:
    """Says where a launch's tensor lies: in an input, in a tensor that the host gets back, or in scratch memory.

    All of the scratch memory becomes one tensor, which comes after the others.
    """

    def __init__(self, inputs: Inputs, made: list[torch.Tensor]) -> None:
        self.starts = {x.data_ptr(): index for index, x in enumerate(inputs) if x is not None}
        self.given = {_storage(x) for x in inputs if x is not None}
        self.places = {_storage(y): (len(inputs) + index, 0) for index, y in enumerate(made)}
        self.scratch_index, self.scratch_bytes = len(inputs) + len(made), 0
        self.scratch: list[weakref.ref[torch.UntypedStorage]] = []
        whole = all(y.is_contiguous() and 0 < y.nbytes == y.untyped_storage().nbytes() for y in made)
        if not whole or len(self.places.keys() - self.given) < len(made) or 0 in self.starts:
            raise _CannotRepeat

    def locate(self, x: Any) -> Any:
        if isinstance(x, int | float):
            return x
        if not isinstance(x, torch.Tensor) or not x.numel():
            raise _CannotRepeat
        storage = x.untyped_storage()
        start = storage.data_ptr()
        if start in self.given:
            if x.data_ptr() not in self.starts:
                raise _CannotRepeat
            return view(x, self.starts[x.data_ptr()], 0)
        if start not in self.places:
            self.places[start] = self.scratch_index, self.scratch_bytes
            self.scratch_bytes += ceil_div(storage.nbytes(), SCRATCH_ALIGNMENT) * SCRATCH_ALIGNMENT
            self.scratch.append(weakref.ref(storage))
        source, offset = self.places[start]
        return view(x, source, offset + x.data_ptr() - start)


def replay(tensors: Inputs, watched: Watched, result: Any) -> Callable[[Inputs], Any] | None:
    """From such `tensors` to such a `result`, if the watched launches can make it again. It drops their arguments."""
    if isinstance(result, torch.Tensor) and is_channels_last(result) and result.movedim(1, -1).is_contiguous():
        stored = replay(tensors, watched, result.movedim(1, -1))
        return stored and (lambda given: stored(given).movedim(-1, 1))
    several = isinstance(result, tuple)
    results = [*result] if several else [result]
    made, checks = [*results, *(x for _, x in watched.checks)], [check for check, _ in watched.checks]
    if not watched.complete or not watched.launches or not all(isinstance(y, torch.Tensor) for y in made):
        return None
    try:
        memory = _Memory(tensors, made)
        launches: Launches = [(launcher, [*map(memory.locate, args)]) for launcher, args in watched.launches]
    except _CannotRepeat:
        return None
    watched.launches.clear()
    if any(storage() is not None for storage in memory.scratch):
        raise StillHeld
    return on(made[0].device, _repeater(sequence(launches), made, memory.scratch_bytes, checks, several))


def _repeater(
    launch: Callable[..., bool], made: list[torch.Tensor], scratch_bytes: int, checks: list[Check], several: bool
) -> Callable[[Inputs], Any]:
    """`made` has the results, and then a tensor for each check."""
    count, device = len(made) - len(checks), made[0].device
    wanted = [(tuple(y.shape), y.dtype) for y in made]
    if scratch_bytes:  # As floats, which the check fills with NaN.
        wanted.append(((scratch_bytes // 4,), torch.float32))
    visible = [partial(torch.empty, shape, dtype=dtype, device=device) for shape, dtype in wanted]
    direct = [_direct_allocator(shape, dtype, device) for shape, dtype in wanted]
    first, last = direct[0], direct[-1]
    checked = list(enumerate(checks, count))

    def repeat(given: Inputs) -> Any:
        if has_torch_function(given):  # A mode may stand in for torch.empty, as the check's does to guard memory.
            fresh = tuple(map(call, visible))
            launch(*given, *fresh)
        elif not launch(id(given), *(fresh := tuple(map(call, direct)))):  # `call_id` noted the addresses.
            launch(*given, *fresh)
        for index, check in checked:
            check(fresh[index])
        return fresh[:count] if several else fresh[0]

    def repeat_one(given: Inputs) -> Any:
        if has_torch_function(given):
            return repeat(given)
        if not launch(id(given), output := first()):
            launch(*given, output)
        return output

    def repeat_two(given: Inputs) -> Any:
        if has_torch_function(given):
            return repeat(given)
        if not launch(id(given), output := first(), other := last()):
            launch(*given, output, other)
        return (output, other) if count == 2 else output

    # Most calls allocate one tensor or two, and save the loops' time.
    if checks or len(wanted) > 2 or (several and count == 1):
        return repeat
    return repeat_one if len(wanted) == 1 else repeat_two
