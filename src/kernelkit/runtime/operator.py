"""An op as users call it."""

import contextlib
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch._C import _any_requires_grad
from torch.compiler import is_compiling

from kernelkit.compiler.program import dry_launches
from kernelkit.core import paths, sources
from kernelkit.core.devices import Device, resolve
from kernelkit.core.dtypes import dtype_name
from kernelkit.core.errors import InputError, require_type, unknown
from kernelkit.core.fingerprint import fingerprint
from kernelkit.core.schedules import as_schedule
from kernelkit.core.targets import Target, target_of
from kernelkit.kernels.kernel import call_with, first_that_applies, load_place
from kernelkit.runtime import autograd, lookup
from kernelkit.runtime.arguments import Inputs, require_tensors
from kernelkit.runtime.autocast import under_autocast
from kernelkit.runtime.bound import BoundKernel, as_case
from kernelkit.runtime.dispatch import Dispatcher
from kernelkit.runtime.observers import constant, is_traced, may_be_observed, refuse_tangents
from kernelkit.runtime.plan import Choice, choose, select
from kernelkit.runtime.prepare import prepare
from kernelkit.runtime.versions import LiveOp, live_op
from kernelkit.spec import Spec
from kernelkit.spec.cases import Case
from kernelkit.spec.loader import own_root


class Operator:
    """`op(*tensors, schedule=None, **options)` computes in TileLang, on the tensors' device and current stream."""

    def __init__(self, spec: Spec, folder: Path | None = None, live: LiveOp | None = None) -> None:
        """It is the op of the spec's name, as found from `folder`."""
        self.name, self.__doc__ = spec.name, spec.description
        self.folder = folder or own_root(spec.path)
        self.live = live or live_op(self.name, paths.roots(self.folder)[0])

    def __repr__(self) -> str:
        options = (f"{name}={default!r}" for name, default in self.live.defaults.items())
        return f"<op {self.name}({', '.join([*self.live.tensors, *options])})>"

    def __reduce__(self) -> tuple[Any, ...]:
        return lookup.op_in, (self.name, str(self.folder))

    def _current(self) -> Dispatcher:
        """With the user's files as they are now."""
        if (root := paths.roots(self.folder)[0]) != self.live.root:
            self.live = live_op(self.name, root)
        self.live.refresh()
        return self.live.dispatcher

    @property
    def spec(self) -> Spec:
        """The spec that declares the op."""
        return self._current().spec

    def sources(self) -> list[Any]:
        """What a fingerprint covers: the files of a user's op, and the library's kernels."""
        dispatcher, found = self._current(), list[Any]()
        for entry in dispatcher.entries.values():
            with contextlib.suppress(InputError):  # A kernel for another device may import what only that has.
                module = load_place(entry)
                found.append(sources.contents_of(module) or getattr(module, entry.rpartition(":")[2], None))
        return [repr(dispatcher.spec.op), found]

    def case(self, dtype: object = None, **dims_and_options: Any) -> Case:
        """The op at one size and dtype. Dims left out are those of the first case of `ci`, or of `category=`."""
        return self.spec.case(dtype, **dims_and_options)

    def cases(self, category: str) -> list[Case]:
        """Every case of a category of its spec, such as `ci` or `bench-gpu`."""
        return self.spec.cases(category)

    def stages(self, case: Case, device: Device = None) -> dict[str, Case]:
        """The cases of the ops that this one is made of, by name. Each can be timed or swept alone."""
        dispatcher = self._current()
        route = dispatcher.route(target_of(resolve(device))) if dispatcher.entries else None
        kernel = route and first_that_applies(self.name, route.kernels, route.target, case.key.values)
        if not kernel or not kernel.stages:
            return {self.name: case}
        return {name: as_case(stage) for name, stage in call_with(kernel.stages, case.key.values).items()}

    def prepare(self, case: Case | Choice, *, device: Device = None, progress: bool = True, **sizes: Any) -> int:
        """Compiles, side by side, all that calls like the case's need at these sizes, such as `M=range(1, 4097)`.

        For inputs that are not dense, such as the filled part of a cache, give `op.explain(*tensors)` as the case.
        Returns the number of programs.
        """
        require_type(f"{self.name}.prepare's case", case, Case | Choice, f"a case, such as kk.op({self.name!r}).case()")
        if not case.key:
            raise InputError(f"{self.name} runs no kernel of its own for this case, so there is nothing to prepare")
        if case.key.op != self.name:
            raise InputError(f"{self.name}.prepare was given a case of {case.key.op}")
        return prepare(self._current(), case.key, sizes, resolve(device), progress)

    def explain(self, *case_or_tensors: Any, device: Device = None, **options: Any) -> Choice:
        """Which schedule a call with these tensors, or with a case's inputs, would get, and why."""
        if len(case_or_tensors) == 1 and isinstance(case_or_tensors[0], Case):
            where = resolve(device)
            if bound := self.bound_for(case_or_tensors[0], target_of(where)):
                return choose(bound, where)
            return Choice({}, "adapter", fingerprint(self))
        dispatcher = self._current()
        tensors = self._positional(case_or_tensors, options)
        _, where = require_tensors(dispatcher.spec, tensors)
        if bound := self._bound(tensors, options, target_of(where)):
            return choose(bound, where)
        raise InputError(f"{self.name} runs no kernel of its own for these tensors")

    def bound_for(self, case: Case, target: Target) -> BoundKernel | None:
        """The kernel, with the key, that a call with the case's inputs reaches."""
        dispatcher = self._current()
        ours = own_root(dispatcher.spec.path) == paths.LIBRARY  # Its adapters read no values.
        inputs = (
            case.meta_inputs() if ours else case.inputs("cuda" if target.cuda and torch.cuda.is_available() else "cpu")
        )
        options = self._options_of(case) | {o.name: x for o, x in zip(case.operands, inputs, strict=True)}
        with dry_launches():
            return self._bound(self._positional((), options), options, target)

    def _bound(self, tensors: Inputs, options: dict[str, Any], target: Target) -> BoundKernel | None:
        route = self.live.dispatcher.route(target)
        key = self.live.dispatcher.key(tensors, options, target)
        return select(key, route.kernels, route.target) if key else None

    def _options_of(self, case: Case) -> dict[str, Any]:
        return case.options | ({"dtype": case.dtype} if self.live.takes_dtype else {})

    def for_case(self, case: Case, schedule: Any = None) -> Callable[..., Any]:
        """The op as a function of the case's inputs. Of a case that is not its own, it takes the options it knows."""
        names, inputs = [operand.name for operand in case.operands], list(self.spec.inputs)
        own = case.op == self.name and set(names) <= set(inputs)
        known = {name: value for name, value in case.options.items() if name in self.live.defaults}
        options = (self._options_of(case) if own else known) | ({} if schedule is None else {"schedule": schedule})
        if not own or names == inputs[: len(names)]:
            return partial(self, **options)
        return lambda *inputs: self(**dict(zip(names, inputs, strict=True)), **options)

    def __call__(self, *tensors: Any, schedule: Any = None, **options: Any) -> Any:
        live = self.live
        if len(tensors) != len(live.tensors) or (options and not live.options.issuperset(options)):
            tensors = self._positional(tensors, options)
        if may_be_observed():
            return self._observed(tensors, schedule, options)
        if live.tracked or _any_requires_grad(*tensors):
            return self._eager(tensors, schedule, options)
        return live.call(tensors, schedule, options)

    def _observed(self, tensors: Inputs, schedule: Any, options: dict[str, Any]) -> Any:
        refuse_tangents(self.name, tensors)
        if is_traced():
            return self._as_one_op(tensors, schedule, options)
        if torch._C._is_any_autocast_enabled() and all(isinstance(x, torch.Tensor | None) for x in tensors):
            return under_autocast(self.live.dispatcher.spec, lambda cast: self._eager(cast, schedule, options), tensors)
        return self._eager(tensors, schedule, options)

    def _eager(self, tensors: Inputs, schedule: Any, options: dict[str, Any]) -> Any:
        live = self.live
        if _any_requires_grad(*tensors) and torch.is_grad_enabled():
            result = autograd.recorded(live.call, live.backward(), tensors, schedule, options)
        else:
            result = live.call(tensors, schedule, options)
        if live.tracked:
            autograd.overwritten(self.name, [tensors[i] for i in live.mutated], tensors)
        return result

    def _as_one_op(self, tensors: Inputs, schedule: Any, options: dict[str, Any]) -> Any:
        live = self.live
        if live.mutated:
            autograd.overwritten(self.name, [tensors[i] for i in live.mutated], tensors)
        if schedule is not None and not is_compiling():
            schedule = as_schedule(schedule)
        elif isinstance(schedule, dict):
            schedule = {knob: constant(value, integers=True) for knob, value in schedule.items()}
        return live.registered(tensors, schedule, options)

    def _positional(self, tensors: Inputs, options: dict[str, Any]) -> Inputs:
        """Moves tensors given by keyword out of `options`. Those left out become None."""
        live = self.live
        if len(tensors) > len(live.tensors):
            raise InputError(f"{self.name} takes the tensors ({', '.join(live.tensors)}); options go by keyword")
        for name in live.tensors[len(tensors) :]:
            tensors += (options.pop(name, None),)
        for name in options:
            if name == "dtype" and live.takes_dtype:
                options[name] = dtype_name(options[name])
            elif name not in live.defaults:
                raise InputError(f"{self.name}: {unknown('option', name, live.defaults)}")
        return tensors
