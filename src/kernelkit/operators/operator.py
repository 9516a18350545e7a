"""An op as users call it."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch._C import _any_requires_grad
from torch.compiler import is_compiling

from kernelkit.candidates import candidate, case_values
from kernelkit.cases import Case
from kernelkit.cases.from_spec import kernel_map
from kernelkit.compiler.launcher import WATCHED, unrepeatable, watching
from kernelkit.devices import Device, resolve
from kernelkit.dtypes import dtype_name
from kernelkit.errors import InputError, unknown
from kernelkit.kernels import Kernel, Schedule, call_with, entries_for, load_kernel
from kernelkit.operators import library
from kernelkit.operators.plan import Choice, case_of, choose, plan, require_tensors
from kernelkit.operators.replay import Inputs, StillHeld, kind_of_call, replay
from kernelkit.schedules import as_schedule
from kernelkit.spec import Spec
from kernelkit.targets import target_of

MAX_PLANS = 4096


def _remember(known: dict[Any, Any], kind: tuple[Any, ...], value: Any) -> None:
    if len(known) >= MAX_PLANS:
        known.clear()
    known[kind] = value


class _Reached(Exception):
    """Carries the case out of a front that was called only to find it."""


class Operator:
    """`op(*tensors, schedule=None, **options)` computes in TileLang, on the tensors' device and current stream."""

    def __init__(self, spec: Spec) -> None:
        assert spec.op
        self.spec, self.name, self.__doc__ = spec, spec.name, spec.description
        self._names, self._defaults = tuple(spec.inputs), dict(spec.op.options)
        self._options = set(self._defaults)
        self._takes_dtype = spec.takes_dtype  # torch.compile cannot trace into the spec.
        self._takes_complex = any("complex" in dtype for dtype in spec.op.dtypes)
        self._entries = kernel_map(spec, spec.op) if spec.op.status == "implemented" else {}
        self._plans: dict[tuple[Any, ...], Callable[..., Any]] = {}
        self._replays: dict[tuple[Any, ...], Callable[..., Any] | None] = {}
        self._registered = library.register(spec, self._eager)

    def __repr__(self) -> str:
        return f"<op {self.name}({', '.join([*self._names, *(f'{k}={v!r}' for k, v in self._defaults.items())])})>"

    def __reduce__(self) -> tuple[Any, ...]:
        return Operator, (self.spec,)

    def case(self, dtype: object = None, **dims_and_options: Any) -> Case:
        """Dims left out are those of the spec's first `ci` case, or of the first in `category=`."""
        return self.spec.case(dtype, **dims_and_options)

    def cases(self, category: str) -> list[Case]:
        return self.spec.cases(category)

    def stages(self, case: Case) -> dict[str, Case]:
        """The cases of the ops that this one is made of, by name. Each can be timed or swept alone."""
        stages = self._kernel.stages if self._entries else None
        return call_with(stages, case_values(case)) if stages else {self.name: case}

    def explain(self, *case_or_tensors: Any, device: Device = None, **options: Any) -> Choice:
        """The schedule that this case, or a call with these tensors, gets, and where it came from."""
        if len(case_or_tensors) == 1 and isinstance(case_or_tensors[0], Case):
            case, where = case_or_tensors[0], resolve(device)
        else:
            tensors = self._positional(case_or_tensors, options)
            _, where = require_tensors(self.spec, self._given(tensors))
            try:
                self._front(self._stop_at_case, *tensors, **options)
                raise InputError(f"{self.name} runs no kernel of its own for these tensors")
            except _Reached as reached:
                case = reached.args[0]
        return choose(candidate(case, None, target_of(where)), where)

    def __call__(self, *tensors: Any, schedule: Any = None, **options: Any) -> Any:
        if len(tensors) != len(self._names) or (options and not self._options.issuperset(options)):
            tensors = self._positional(tensors, options)
        if is_compiling():
            return self._registered(tensors, schedule, options)
        if _any_requires_grad(*tensors) and torch.is_grad_enabled():
            require_tensors(self.spec, self._given(tensors))
            return self._registered(tensors, None if schedule is None else as_schedule(schedule), options)
        return self._eager(tensors, schedule, options)

    def _positional(self, tensors: Inputs, options: dict[str, Any]) -> Inputs:
        """Moves tensors given by keyword out of `options`. Those left out become None."""
        if len(tensors) > len(self._names):
            raise InputError(f"{self.name} takes the tensors ({', '.join(self._names)}); options go by keyword")
        for name in self._names[len(tensors) :]:
            tensors += (options.pop(name, None),)
        for name in options:
            if name == "dtype" and self._takes_dtype:
                options[name] = dtype_name(options[name])
            elif name not in self._defaults:
                raise InputError(f"{self.name}: {unknown('option', name, self._defaults)}")
        return tensors

    def _given(self, tensors: Inputs) -> dict[str, Any]:
        return {name: x for name, x in zip(self._names, tensors, strict=True) if x is not None}

    @functools.cached_property
    def _kernel(self) -> Kernel:
        """The most general one, whose front and stages serve them all."""
        if not self._entries:
            raise InputError(f"{self.name} is planned, and has no kernel yet")
        return load_kernel([*self._entries.values()][-1])

    @functools.cached_property
    def _front(self) -> Callable[..., Any]:
        return self._kernel.front or (lambda run, *tensors, **options: run(*tensors, **options))

    def _may_replay(self, device: torch.device) -> bool:
        """A kernel for other devices is not loaded: it may import what only they have."""
        entries = entries_for(self._entries, target_of(device))
        return self._kernel._replayable and all(load_kernel(entry)._replayable for entry in entries)

    def _eager(self, tensors: Inputs, schedule: Any, options: dict[str, Any]) -> Any:
        """A warm call that can be replayed costs one look-up, its allocations and its launches."""
        if schedule is not None:
            schedule = as_schedule(schedule)
        try:
            kind = kind_of_call(tensors, schedule, options)
        except Exception:  # Most likely one of them is no dense tensor, which this names.
            require_tensors(self.spec, self._given(tensors))
            raise
        if self._takes_complex:
            kind += tuple(x is not None and x.is_conj() for x in tensors)
        inner = WATCHED.get() is not None  # Called by another op, whose replay needs these launches too.
        if (repeat := self._replays.get(kind)) and not inner:
            return repeat(tensors)
        if kind not in self._replays:
            _, device = require_tensors(self.spec, self._given(tensors))  # The front may then trust its tensors.
            if not self._may_replay(device):
                _remember(self._replays, kind, None)
        if never := self._replays.get(kind, True) is None:
            unrepeatable()
        if inner or never:
            return self._through_front(tensors, schedule, options)
        with watching() as watched:
            result = self._through_front(tensors, schedule, options)
        with contextlib.suppress(StillHeld):
            _remember(self._replays, kind, replay(tensors, watched, result))
        return result

    def _through_front(self, tensors: Inputs, schedule: Schedule | None, options: dict[str, Any]) -> Any:
        """A front may serve a call with another program, to which the schedule does not apply."""
        if schedule is None:
            return self._front(self._run, *tensors, **options)
        applied = False

        def run(*viewed: Any, **values: Any) -> Any:
            nonlocal applied
            applied = True
            return self._run(*viewed, schedule=schedule, **values)

        result = self._front(run, *tensors, **options)
        if schedule and not applied and all(x is None or x.numel() for x in tensors):
            raise InputError(
                f"{self.name}: schedule= does not apply to this call, which another program serves, as one does "
                "for tensors that broadcast. Leave it out, or pass contiguous tensors in the spec's shapes"
            )
        return result

    def _case(self, tensors: Inputs, options: dict[str, Any]) -> tuple[Case, torch.device]:
        given = self._given(tensors)
        dtype, device = require_tensors(self.spec, given)
        defaults = {name: value for name, value in self._defaults.items() if value is not None}
        values = defaults | options
        for name in (name for name in self._defaults if name not in values):
            raise InputError(f"{self.name} needs the option {name}=")
        return case_of(self.spec, given, values.pop("dtype", dtype), values), device

    def _stop_at_case(self, *tensors: Any, **options: Any) -> None:
        raise _Reached(self._case(tensors, options)[0])

    def _run(self, *tensors: Any, schedule: Any = None, **options: Any) -> Any:
        """Takes tensors in the spec's shapes."""
        kind, present = kind_of_call(tensors, schedule, options), [x for x in tensors if x is not None]
        if (run := self._plans.get(kind)) is None:
            case, device = self._case(tensors, options)
            _remember(self._plans, kind, run := plan(self.spec, case, present, device, schedule))
        return run(*present)
