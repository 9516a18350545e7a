"""Decides, once for each kind of call, which program serves it and how its tensors reach that program."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from kernelkit import winners
from kernelkit.candidates import Candidate, candidate
from kernelkit.cases import Case, canonical
from kernelkit.compiler.program import Program
from kernelkit.devices import device_name
from kernelkit.dtypes import ITEMSIZE
from kernelkit.errors import InputError
from kernelkit.fingerprint import fingerprint
from kernelkit.kernels import Schedule
from kernelkit.kernels.pack import ALIGNMENT, dense, filled, is_dense
from kernelkit.schedules import as_schedule
from kernelkit.spec import Spec, formula
from kernelkit.spec.settings import output_shape
from kernelkit.targets import target_of


@dataclass(frozen=True)
class Choice:
    """The schedule that a call gets, and where it came from."""

    schedule: Schedule
    source: str
    """`default`, `sweep` or `argument`."""
    fingerprint: str
    """Of the kernel's code."""
    detail: str = ""


def require_tensors(spec: Spec, given: Mapping[str, Any]) -> tuple[str, torch.device]:
    """The call's dtype and device."""
    assert spec.op
    for name in (name for name in spec.inputs if name not in (*given, *spec.op.optional)):
        raise InputError(f"{spec.name} takes ({', '.join(spec.inputs)}), and {name} is missing")
    for name, x in given.items():
        if not isinstance(x, torch.Tensor) or x.layout != torch.strided:
            raise InputError(
                f"{spec.name}: {name} must be a dense tensor, not {getattr(x, 'layout', type(x).__name__)}"
            )
        if x.is_neg():
            raise InputError(f"{spec.name}: {name} is a lazily negated view; pass {name}.resolve_neg()")
    found = {name: str(x.dtype).removeprefix("torch.") for name, x in given.items()}
    dtype = next((found[name] for name in given if spec.inputs[name].dtype == "inherit"), spec.op.dtypes[0])
    if dtype not in spec.op.dtypes:
        raise InputError(f"{spec.name} does not take the dtype {dtype}; it takes {', '.join(spec.op.dtypes)}")
    first, device = next((name, x.device) for name, x in given.items())
    if device.type not in ("cpu", "cuda"):
        raise InputError(f"{spec.name} runs on the CPU or a CUDA device, but {first} is on the device {device}")
    for name, x in given.items():
        wanted = dtype if spec.inputs[name].dtype == "inherit" else spec.inputs[name].dtype
        if found[name] != wanted and found[name] not in spec.inputs[name].also:
            wanted = " or ".join([wanted, *spec.inputs[name].also])
            raise InputError(f"{spec.name}: {name} must have the dtype {wanted}, not {found[name]}")
        if x.device != device:
            raise InputError(f"{spec.name}: {name} is on the device {x.device}, but {first} is on {device}")
    return dtype, device


def case_of(spec: Spec, given: Mapping[str, torch.Tensor], dtype: str, options: Mapping[str, Any]) -> Case:
    """Reads the dims off the tensors. Those that no shape gives directly must be among `options`."""
    dims: dict[str, int] = {}
    for name, x in given.items():
        for extent, size in zip(spec.inputs[name].shape, x.shape, strict=False):
            if isinstance(extent, str) and extent.isidentifier() and extent not in options:
                dims.setdefault(extent, size)
    values = {**dims, **options}
    for name, x in given.items():
        extents = spec.inputs[name].shape
        if len(extents) != x.dim() or any(
            formula.evaluate(e, values) != n for e, n in zip(extents, x.shape, strict=True)
        ):
            wanted = ", ".join(
                f"{e}={values[e]}" if e in values and len(extents) == x.dim() else str(e) for e in extents
            )
            raise InputError(f"{spec.name}: {name} must have the shape [{wanted}], not {list(x.shape)}")
    return spec.case(dtype, params=list(given), **values)


_fingerprint = functools.lru_cache(maxsize=512)(fingerprint)


def choose(chosen: Candidate, device: torch.device, schedule: Any = None) -> Choice:
    code = _fingerprint(*chosen.code)
    if schedule is not None:
        return Choice(chosen.default() | as_schedule(schedule), "argument", code)
    winner = winners.lookup(device_name(device), chosen.case.id)
    if winner is None:
        return Choice(chosen.default(), "default", code)
    if winner["kernel"] != code:
        return Choice(chosen.default(), "default", code, "the kernel has changed since its last sweep")
    return Choice(winner["schedule"], "sweep", code, f"{winner['time_us']:.4g} µs on {winner['timestamp']}")


def _without_work(spec: Spec, chosen: Candidate, device: torch.device) -> Callable[..., Any] | None:
    """The whole op, where an input or every output is empty."""
    assert spec.op and chosen.kernel
    case, identity = chosen.case, chosen.kernel.identity
    values = chosen.values | {"ITEMSIZE": ITEMSIZE[case.dtype]}
    returned = spec.outputs(operand.name for operand in case.operands).values()
    declared = [(output_shape(output, values), output.dtype) for output in returned]
    if any(shape is None for shape, _ in declared):
        return None
    outputs = [
        (torch.Size(n or 0 for n in shape or ()), getattr(torch, case.dtype if dtype == "inherit" else dtype))
        for shape, dtype in declared
    ]
    if all(operand.nbytes for operand in case.operands) and all(
        shape is None or 0 not in shape for shape, _ in declared
    ):
        return None
    if identity is None and any(shape.numel() for shape, _ in outputs):
        raise InputError(f"{spec.name} has no result for an empty input")

    def run(*_: torch.Tensor) -> Any:
        results = tuple(filled(shape, identity or 0, dtype, device) for shape, dtype in outputs)
        return results if len(results) > 1 else results[0]

    return run


@functools.lru_cache(maxsize=512)
def _traced(factory: Callable[..., Any], arguments: str) -> list[Callable[..., Any]]:
    """A slot for what a factory makes of these arguments. One that does not ask for M is traced once for all M."""
    return []


def _rows_aligned(x: torch.Tensor) -> bool:
    *outer, last = x.stride()
    return last == 1 and all(n and not n % ALIGNMENT for n in (x.data_ptr(), *(s * x.element_size() for s in outer)))


def plan(
    spec: Spec, case: Case, tensors: list[torch.Tensor], device: torch.device, schedule: Any
) -> Callable[..., Any]:
    chosen = candidate(case, None, target_of(device))
    if idle := _without_work(spec, chosen, device):
        return idle
    flags = [f"transpose_{operand.name}" for operand in case.operands]
    turned = [
        f in chosen.parameters and not is_dense(x) and is_dense(x.mT) for f, x in zip(flags, tensors, strict=True)
    ]
    fixed: dict[str, Any] = {flag: True for flag, on in zip(flags, turned, strict=True) if on}
    views = [f"strides_{operand.name}" for operand in case.operands]
    kept = [
        v in chosen.parameters and not is_dense(x) and _rows_aligned(x) for v, x in zip(views, tensors, strict=True)
    ]
    fixed |= {view: x.stride() for view, x, keep in zip(views, tensors, kept, strict=True) if keep}
    if fixed:
        # A sweep checks dense inputs only, so its winner says nothing about this program.
        chosen, schedule = candidate(case, chosen.kernel, chosen.target, fixed=fixed), schedule or {}
    knobs = choose(chosen, device, schedule).schedule
    slot = _traced(chosen.factory, canonical(chosen.arguments(knobs)))
    if not slot:
        slot.append(chosen.trace(knobs)[0])

    def arrange(*given: torch.Tensor) -> list[torch.Tensor]:
        return [x.mT if turn else x if keep else dense(x) for x, turn, keep in zip(given, turned, kept, strict=True)]

    run = slot[0].bind(*arrange(*tensors)) if isinstance(slot[0], Program) else slot[0]
    return run if all(map(is_dense, tensors)) else lambda *given: run(*arrange(*given))
