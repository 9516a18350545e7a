"""The torch function mode behind `kk.use`."""

import collections
import contextlib
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch.compiler import is_compiling
from torch.overrides import TorchFunctionMode

from kernelkit.core.errors import InputError
from kernelkit.kernels.common.copies import dense, unpack
from kernelkit.kernels.fusion.trace import memory_order
from kernelkit.runtime import spans
from kernelkit.runtime.autograd import is_recorded, no_views
from kernelkit.runtime.fusing.fused import MADE, Fused
from kernelkit.runtime.fusing.recording import found_in
from kernelkit.runtime.lookup import op
from kernelkit.runtime.observers import is_traced, may_be_observed
from kernelkit.runtime.operator import Operator
from kernelkit.runtime.using import kinds
from kernelkit.runtime.using.compositions import compose
from kernelkit.runtime.using.deferred import PLAIN, Deferred, computed
from kernelkit.runtime.using.fused_calls import TorchCall, laid_out_like
from kernelkit.runtime.using.fuser import Fuser
from kernelkit.runtime.using.kinds import classify, is_checkpointed, is_transformed
from kernelkit.runtime.using.patterns import Pattern, patterns_of
from kernelkit.runtime.using.refusal import NoOp, require
from kernelkit.runtime.using.translate import own_translation, translate, translations

if TYPE_CHECKING:
    import pandas as pd


class Use(TorchFunctionMode):
    """A context manager that sends torch's calls to ops, and counts what ran where."""

    def __init__(self, names: set[str] | None, patterns: list[tuple[Pattern, Fused]], strict: bool) -> None:
        super().__init__()
        self._names, self._strict = names, strict
        self._composes = strict and names is None
        self._translations = translations()
        for name in names or ():
            self._translations = self._translations | own_translation(name)
        self._patterns = patterns
        self._ops: dict[str, Operator] = {}
        """Those that this block has used, since a look-up asks the system for the working directory."""
        self._fuser: Fuser | None = None
        """Only within the block, since it refers back here, and the cycle would keep dropped functions in use."""
        self._counts: dict[tuple[str, str, str], int] = collections.defaultdict(int)
        self._outer: list[tuple[Use | None, Any]] = []
        """For each entry: the enclosing use, and `kk.profile`'s observer at that time."""
        self._inner = 0
        self._failing = False

    @property
    def table(self) -> "pd.DataFrame":
        """A row for each `call`, `op` and `reason`, with its count in `calls`. `op` is empty where torch made it."""
        import pandas as pd

        rows = [(call, name, count, reason) for (call, name, reason), count in self._counts.items()]
        return pd.DataFrame(rows, columns=["call", "op", "calls", "reason"])

    def __enter__(self) -> "Use":
        enclosing = [mode for mode in torch.overrides._get_current_function_mode_stack() if isinstance(mode, Use)]
        outer = enclosing[-1] if enclosing else None
        if outer:
            if outer._fuser and outer is not self:  # It would not see what this block's ops overwrite.
                with torch._C.DisableTorchFunction():  # Or it would defer its own calls again.
                    outer._fuser.flush()
            outer._inner += 1
        if not self._outer:
            self._ops.clear()
            self._fuser = Fuser(self._patterns, self._alone, self._note) if self._patterns else None
        self._outer.append((outer, spans.observer))
        self._failing = False
        return super().__enter__()

    def __exit__(self, kind: Any, *details: Any) -> None:
        super().__exit__(kind, *details)
        try:
            self._failing = kind is not None
            if self._fuser:
                self._fuser.flush()
        finally:
            if outer := self._outer.pop()[0]:
                outer._inner -= 1
            self._failing = not self._outer  # An opened layer enters the block again, and leaves it still running.
            if not self._outer:
                self._fuser = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if is_compiling():
            return func(*args, **kwargs)
        name, group = classify(func)
        if group == "metadata":
            if types == (Deferred,):  # Which saves the way through its own `__torch_function__`.
                with torch._C.DisableTorchFunctionSubclass():
                    return func(*args, **kwargs)
            return func(*args, **kwargs)
        fuser = self._fuser
        if group == "view" and not (fuser and name in fuser.names):
            return func(*computed(args), **kwargs)
        observed = may_be_observed()
        if observed and is_traced():
            return func(*computed(args), **kwargs)
        if group == "layer":
            with self:
                return kinds.opened(func)(*args, **kwargs)
        if fuser:
            harmless = not kinds.may_change_a_tensor(name, kwargs) if kwargs else group != "writer"
            if not self._inner and self._outer and spans.observer is self._outer[-1][1]:
                if not harmless:
                    result = fuser.defer_write(name, func, args, kwargs, observed)
                else:
                    result = fuser.defer(name, func, args, kwargs, observed) if name in fuser.candidates else None
                if result is not None:
                    return result
            # Any call that is not known to change nothing might change what a pending call reads.
            known = name in self._translations or name in kinds.VIEWS or name in fuser.names or kinds.allocates(name)
            if not (harmless and known) or is_transformed():
                fuser.flush()
        return self._alone(name, func, computed(args), kwargs and computed(kwargs))

    def _note(self, call: str, name: str, reason: str = "") -> None:
        self._counts[call, name, reason] += 1

    def _alone(self, name: str, func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        if name in kinds.ONLY_VIEWS:
            return func(*args, **kwargs)
        in_place = kinds.writes(name, kwargs)
        reason = "it writes in place" if in_place else "no op computes it"
        if self._strict or (name in self._translations and not in_place):
            ran: list[str] = []
            try:
                with torch._C.DisableTorchFunction():
                    result = self._with_ops(name, func, args, kwargs, ran)
                    if not ran:
                        return result
                    self._note(name, ran[0])
                    # A view could not be detached in place, nor overwritten once autograd is on.
                    is_new = not in_place and type(result) is torch.Tensor and not result.requires_grad
                    return no_views(result) if is_new else result
            except (NoOp, InputError) as cause:
                reason = str(cause)
        result = None if in_place else func(*args, **kwargs)
        if getattr(func, "namespace", "") != "kernelkit" and not kinds.needs_no_op(name, args, kwargs, result):
            self._note(name, "", reason)
            if self._strict and not self._failing:
                raise InputError(f"kk.use(strict=True): {name} would stay with torch, since {reason}")
        return func(*args, **kwargs) if in_place else result

    def _in_place(self, call: TorchCall, ran: list[str]) -> torch.Tensor:
        """An op's result, copied back. That takes a pass more than torch does, and so only `strict` asks for it."""
        x, plain = call.args[0], kinds.out_of_place(call.name, call.function, call.kwargs)
        if not (isinstance(x, torch.Tensor) and plain) or is_recorded(call.tensors) or 0 in x.stride():
            raise NoOp("it writes in place")
        name, function, kwargs = plain
        y = self._with_ops(name, function, call.args, kwargs, ran)
        if (y.shape, y.dtype) != (x.shape, x.dtype):
            raise NoOp("its result does not fit the tensor that it overwrites")
        order = memory_order(x)
        unpack(dense(y.permute(order)), x.detach().permute(order))
        torch.autograd.graph.increment_version(x)
        return x

    def _with_ops(self, name: str, func: Callable[..., Any], args: Any, kwargs: dict[str, Any], ran: list[str]) -> Any:
        if self._strict:
            plain = name.removesuffix("_")
            known = self._composes or plain in self._translations
            if kinds.writes(name, kwargs):
                require(args and known and (plain != name or kwargs.get("inplace")), "it writes in place")
                return self._in_place(TorchCall(name, func, args, kwargs), ran)
            require(known, "no op computes it")
        if is_checkpointed():
            raise NoOp("it is in a checkpoint, which the backward pass repeats with torch")
        if is_transformed():
            raise NoOp("it is under vmap or another transform of torch.func")
        for x in found_in((*args, *kwargs.values()) if kwargs else args):
            if type(x) not in PLAIN or x.is_nested or x.layout != torch.strided:
                raise NoOp("ops take plain, dense tensors")

        def run(op_name: str, *tensors: Any, **options: Any) -> Any:
            if self._names is not None and (ran or [op_name])[0] not in self._names:
                raise NoOp(f"{op_name} is not among the ops to use")
            if not (found := self._ops.get(op_name)) or found.live.own_files:
                found = self._ops[op_name] = op(op_name)
            recorded = torch.is_grad_enabled() and torch._C._any_requires_grad(*tensors)
            if recorded and found.live.backward().function is None:
                raise NoOp(f"it needs a gradient, and {op_name} has none")
            ran.append(op_name)
            result = found(*tensors, **options)
            return laid_out_like(result, tensors[0]) if op_name == "attention" else result

        refusal = ""  # Not the exception: its traceback would keep the tensors until the next garbage collection.
        if name in self._translations:
            try:
                return translate(self._translations[name], run, args, kwargs)
            except (NoOp, InputError) as cause:
                if not self._composes:
                    raise
                refusal = str(cause)
        ran[:] = ["composed"]
        try:
            return compose(run, TorchCall(name, func, args, kwargs))
        except (NoOp, InputError) as cause:
            raise NoOp(refusal or str(cause)) from None


def use(*ops: str | Operator | Fused, strict: bool = False) -> Use:
    """Within `with kk.use() as used:`, torch's calls run on kernelkit's ops and fused functions where there are any.

    `ops` are the only ones to use; by default, all of the library's and every function that has been fused.
    `used.table` has `call`, `op`, `calls` and `reason`. With `strict`, a call that would stay with torch is an error,
    and if no `ops` are named, one that has no op is first tried as a composition of fused kernels and ops.
    """
    chosen = [item for given in ops for item in (given if isinstance(given, list | tuple) else [given])]
    names, patterns = set[str](), list[tuple[Pattern, Fused]]()
    for item in chosen:
        if isinstance(item, Fused):
            try:
                patterns += [(pattern, item) for pattern in patterns_of(item)]
            except InputError as error:
                raise InputError(f"kk.use cannot find {item.name} in a model: {error}") from None
        elif isinstance(item, str | Operator):
            names.add((op(item) if isinstance(item, str) else item).name)
        else:
            raise InputError(f"kk.use takes ops, their names and fused functions, not {type(item).__name__}")
    if ops:
        return Use(names, patterns, strict)
    for fused in reversed(list(MADE.values())):
        with contextlib.suppress(InputError):  # It was fused to be called, and not to be found.
            patterns += [(pattern, fused) for pattern in patterns_of(fused) if len(pattern.names) > 1]
    return Use(None, patterns, strict)
