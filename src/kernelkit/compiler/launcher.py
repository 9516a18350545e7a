"""A loaded program, and how to repeat launches on other memory."""

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
import tvm_ffi

from kernelkit.compiler.native import native

if TYPE_CHECKING:
    from kernelkit.compiler.program import Program

Launches = list[tuple["Launcher", Sequence[Any]]]
Check = Callable[[torch.Tensor], None]


@dataclass
class Watched:
    launches: Launches = field(default_factory=list)
    checks: list[tuple[Check, torch.Tensor]] = field(default_factory=list)
    complete: bool = True
    """Whether these are all that the host code did."""
    stand_ins: list[Callable[..., None] | None] = field(default_factory=list)
    """What runs in place of the next launches, such as instrumented variants. None leaves one as it is."""


WATCHED: ContextVar[Watched | None] = ContextVar("watched", default=None)


@contextlib.contextmanager
def watching() -> Iterator[Watched]:
    """Collects the launches and checks that this thread makes meanwhile, with their arguments."""
    token = WATCHED.set(watched := Watched())
    try:
        yield watched
    finally:
        WATCHED.reset(token)


def unrepeatable() -> None:
    """Host code that may do more than launch is about to run."""
    if (watched := WATCHED.get()) is not None:
        watched.complete = False


def checking(check: Check, result: torch.Tensor) -> None:
    """How host code reads a result, to raise if it is bad. A repeated call does so after its last launch."""
    if (watched := WATCHED.get()) is not None:
        watched.checks.append((check, result))
    if not result.is_meta:
        check(result)


def on(device: torch.device, function: Callable[..., Any]) -> Callable[..., Any]:
    """Makes `device` the current one during each call. A CUDA program would leave it so afterwards."""
    if device.type == "cpu" or torch.cuda.device_count() == 1:
        return function
    index = device.index

    def there(*args: Any) -> Any:
        if torch.cuda.current_device() == index:
            return function(*args)
        with torch.cuda.device(device):
            return function(*args)

    return there


class Launcher:
    """Call it with all of the program's parameters."""

    def __init__(self, function: Callable[..., None], device: torch.device, program: "Program") -> None:
        self.function = function
        self.program = program
        self.device = device
        self._launch = on(device, function)

    def __call__(self, *args: Any) -> None:
        if torch.overrides.has_torch_function(args):  # Under `kk.use`, a tensor may be computed only when it is read.
            [x.data_ptr() for x in args if isinstance(x, torch.Tensor)]
        if (watched := WATCHED.get()) is not None:
            watched.launches.append((self, args))
            if watched.stand_ins and (stand_in := watched.stand_ins.pop(0)):
                return stand_in(*args)
        return self._launch(*args)


def view(x: torch.Tensor, source: int, offset: int) -> tvm_ffi.Shape:
    """For `sequence`: a tensor laid out like `x`, which starts `offset` bytes into the one at `source`."""
    dtype = tvm_ffi.convert(x.dtype)
    return tvm_ffi.Shape((source, offset, dtype.type_code, dtype.bits, *x.shape, *x.stride()))


def _native_sequence(launches: Launches, convert: Callable[..., Any]) -> Callable[..., bool]:
    parts = [part for launcher, args in launches for part in (convert(launcher.function), *args)]
    return native("sequence")(*parts)


def _cpu_sequence(launches: Launches) -> Callable[..., bool]:
    """Its programs are Python functions. What one raises, such as KeyboardInterrupt, would lose its type in C++."""
    raised = threading.local()

    def call(function: Callable[..., None], *args: Any) -> None:
        try:
            function(*[torch.from_dlpack(a) if isinstance(a, tvm_ffi.Tensor) else a for a in args])
        except BaseException as error:
            raised.error = error
            raise

    launch = _native_sequence(launches, lambda function: tvm_ffi.convert(partial(call, function)))

    def run(*args: Any) -> bool:
        try:
            return launch(*args)
        except Exception as error:
            raise vars(raised).pop("error", error) from None

    return run


def sequence(launches: Launches) -> Callable[..., bool]:
    """Their arguments are numbers and `view`s. The result takes the tensors that those view, and trusts them.

    Their device must be the current one.
    """
    if launches[0][0].device.type == "cpu":
        return _cpu_sequence(launches)
    return _native_sequence(launches, tvm_ffi.convert)
