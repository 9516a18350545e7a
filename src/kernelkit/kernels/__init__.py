"""TileLang programs, each with its schedule space and its default rule."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from importlib import import_module
from typing import Any

from kernelkit import paths
from kernelkit.errors import InputError, unknown
from kernelkit.targets import Target

Schedule = dict[str, Any]

UNCHECKED = {"tl.disable_safe_memory_legalize": True}
"""Pass configs for a program that guards its own accesses, so that TileLang adds no bounds checks."""


@dataclass(frozen=True)
class Kernel:
    """What a spec's `kernel_map` names.

    Each function receives, by parameter name, those that it asks for of the case's dims and options and
    `dtype`. They may also ask for `target`, which has `arch`, `cuda`, `shared_bytes` and `sms`.
    For an input `x`, `has_x` says whether it was given; and a factory that has a parameter `transpose_x`
    is handed the transpose of an `x` that lies transposed in memory, at no copy. One that has `strides_x`
    is handed any view whose rows are contiguous and aligned, and is told its strides.
    """

    factory: Callable[..., Any]
    space: Callable[..., list[Schedule] | Mapping[str, list[Any]]]
    default: Callable[..., Schedule]
    applies: Callable[..., bool] | None = None
    """Where this says no, the next entry of `kernel_map` is taken."""
    front: Callable[..., Any] | None = None
    """`front(run, *tensors, **options)` views the caller's tensors in the spec's shapes, and calls `run`."""
    identity: float | None = 0
    """What fills the outputs when an input is empty, as a sum over nothing is 0. None makes that an error."""
    stages: Callable[..., Mapping[str, Any]] | None = None
    """For an op made of other ops: the case of each, by the stage's name."""
    _replayable: bool = field(default=False, init=False, repr=False, compare=False)


def replayable(kernel: Kernel) -> Kernel:
    """Promises that the host code, of front and factory, only allocates empty tensors, views tensors and launches.

    It views an input from its start, and reads a result only through `launcher.checking`. All but the first call of a
    kind then skip that code. `dataclasses.replace` voids the promise, so a kernel made from this one lacks it.
    """
    object.__setattr__(kernel := replace(kernel), "_replayable", True)
    return kernel


def call_with(function: Callable[..., Any], values: Mapping[str, Any]) -> Any:
    return function(**{name: values[name] for name in inspect.signature(function).parameters if name in values})


def load_object(entry: str) -> Any:
    """What `module:NAME` or `file.py:NAME` names."""
    place, _, name = entry.rpartition(":")
    if not place:
        raise InputError(f"{entry!r} must have the form FILE.py:NAME or module:NAME")
    try:
        module = paths.load_module(place) if place.endswith(".py") else import_module(place)
    except ModuleNotFoundError as error:
        raise InputError(f"cannot import {place}: {error}") from None
    if not hasattr(module, name):
        raise InputError(f"{place}: " + unknown("name", name, (n for n in vars(module) if not n.startswith("_"))))
    return getattr(module, name)


def load_kernel(entry: str) -> Kernel:
    kernel = load_object(entry)
    if not isinstance(kernel, Kernel):
        raise InputError(f"{entry} must be a kernelkit.Kernel, not a {type(kernel).__name__}")
    return kernel


def entries_for(kernel_map: Mapping[str, str], target: Target) -> list[str]:
    """Those that can run on the target, the most specific first."""
    return [kernel_map[key] for key in (target.arch, "cuda" if target.cuda else "cpu", "portable") if key in kernel_map]


def select_kernel(op: str, kernel_map: Mapping[str, str], target: Target, values: Mapping[str, Any]) -> Kernel:
    """The most specific of an op's kernels that can serve these dims, options and dtype."""
    for kernel in map(load_kernel, entries_for(kernel_map, target)):
        if kernel.applies is None or call_with(kernel.applies, {**values, "target": target}):
            return kernel
    raise InputError(f"{op} has no kernel of its own for {target.arch}; pass one as kernel=")
