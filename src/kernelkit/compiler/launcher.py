"""A loaded program, and how to repeat one of its launches on other memory."""

import contextlib
import functools
import hashlib
import platform
import shutil
import tempfile
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import tvm_ffi
from tvm_ffi import libinfo

from kernelkit import paths
from kernelkit.compiler import cpu
from kernelkit.compiler.artifact import run_compiler

Launches = list[tuple["Launcher", tuple[Any, ...]]]
_WATCHED: ContextVar[Launches | None] = ContextVar("watched", default=None)


@dataclass(frozen=True)
class View:
    """An argument that starts where the tensor at `source` does."""

    source: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


@functools.cache
def native(name: str) -> tvm_ffi.Function:
    """A function of calls.cc, which is compiled on first use."""
    source = Path(__file__).with_name("calls.cc")
    key = hashlib.sha256(repr((source.read_text(), tvm_ffi.__version__, platform.machine())).encode()).hexdigest()[:32]
    if (library := paths.cache() / "programs" / f"calls-{key}.so").exists():
        return tvm_ffi.load_module(str(library))[name]
    includes = [f"-I{folder}" for folder in (libinfo.find_include_path(), libinfo.find_dlpack_include_path())]
    with tempfile.TemporaryDirectory() as folder:
        built = Path(folder, library.name)
        run_compiler(cpu.toolchain(), "-O2", "-std=c++17", "-fPIC", "-shared", *includes, source, "-o", built)
        with contextlib.suppress(OSError):  # A cache that holds the programs need not be writable.
            library.parent.mkdir(parents=True, exist_ok=True)
            built = Path(shutil.copy(built, library.with_name(f"draft-{uuid.uuid4().hex}"))).replace(library)
        return tvm_ffi.load_module(str(built))[name]


def _with_views(function: tvm_ffi.Function, arguments: Sequence[Any]) -> Callable[..., None]:
    scalars = [argument for argument in arguments if not isinstance(argument, View)]
    words, places = list[int](), iter(range(len(scalars)))
    for a in arguments:
        words += (
            [len(scalars) + a.source, len(a.shape), *a.shape, *a.strides] if isinstance(a, View) else [next(places), -1]
        )
    return functools.partial(native("call_with_views"), function, tvm_ffi.Shape(tuple(words)), *scalars)


def _on(device: torch.device, function: Callable[..., None]) -> Callable[..., None]:
    """A CUDA program would leave its tensors' device as the current one."""
    if device.type == "cpu" or torch.cuda.device_count() == 1:
        return function
    index = device.index

    def there(*args: Any) -> None:
        if torch.cuda.current_device() == index:
            return function(*args)
        with torch.cuda.device(device):
            return function(*args)

    return there


class Launcher:
    """Call it with all of the program's parameters."""

    def __init__(self, function: Callable[..., None], device: torch.device) -> None:
        self._function, self._device, self._launch = function, device, _on(device, function)

    def __call__(self, *args: Any) -> None:
        if (launches := _WATCHED.get()) is not None:
            launches.append((self, args))
        self._launch(*args)

    def bind(self, arguments: Sequence[Any]) -> Callable[..., None]:
        """`arguments` are scalars and `View`s. The result takes the tensors that those view, and trusts them."""
        if isinstance(self._function, tvm_ffi.Function):
            return _on(self._device, _with_views(self._function, arguments))
        return lambda *tensors: self._launch(
            *[tensors[a.source].as_strided(a.shape, a.strides) if isinstance(a, View) else a for a in arguments]
        )


@contextlib.contextmanager
def watching() -> Iterator[Launches]:
    """Collects the launches that this thread makes meanwhile, with their arguments."""
    launches: Launches = []
    token = _WATCHED.set(launches)
    try:
        yield launches
    finally:
        _WATCHED.reset(token)
