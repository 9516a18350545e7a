"""One TileLang program, compiled on first use for the device of its arguments."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from typing import Any

import torch
from tilelang.transform.pass_config import normalize_pass_configs
from tvm.tirx import PrimFunc

from kernelkit.compiler import cache, cpu, cuda
from kernelkit.compiler.artifact import Artifact
from kernelkit.compiler.launcher import Launcher
from kernelkit.compiler.signature import Signature, evaluate
from kernelkit.core.errors import InputError
from kernelkit.core.targets import Target, target_of

MAX_SHAPES = 256
"""For which a program remembers how to allocate its outputs."""
_RECORDED: ContextVar[list["Program"] | None] = ContextVar("recorded", default=None)
_DRY_LAUNCHES: ContextVar[list[tuple["Program", tuple[Any, ...]]] | None] = ContextVar("dry_launches", default=None)


class Program:
    """Call it with every parameter, or leave out the outputs to have them allocated and returned."""

    def __init__(self, func: PrimFunc, out_idx: Sequence[int], configs: dict[str, Any], zeroed: bool = False) -> None:
        self.func, self.configs, self.zeroed = func, configs, zeroed
        self.shared = True
        """Other factories may use it too, as they do the library's, and so none may change it."""
        self.signature = Signature(func)
        self.out_idx = [index % len(func.params) for index in out_idx]
        self._launchers: dict[torch.device, Callable[..., None]] = {}
        self._bound = functools.lru_cache(MAX_SHAPES)(lambda _: list[Callable[..., Any]]())

    def __reduce__(self) -> tuple[Any, ...]:
        return Program, (self.func, self.out_idx, self.configs, self.zeroed)

    def build(self, target: Target) -> Artifact:
        """Compiles into the disk cache, unless it is there. Needs no GPU."""
        return cache.build(self.func, self.configs, target)

    def launcher(self, device: torch.device) -> Callable[..., None]:
        if device.type == "meta":
            return self._note
        if device not in self._launchers:
            if device.type not in ("cpu", "cuda"):
                raise InputError(f"{self.signature.name} runs on the CPU or a CUDA device, not on {device}")
            artifact = self.build(target_of(device))
            function = cpu.load(artifact, self.signature) if device.type == "cpu" else cuda.load(artifact)
            self._launchers[device] = Launcher(function, device, self)
        return self._launchers[device]

    def _note(self, *args: Any) -> None:
        if (launches := _DRY_LAUNCHES.get()) is None:
            raise InputError(f"{self.signature.name} runs on the CPU or a CUDA device, not on meta")
        launches.append((self, args))

    def outputs_for(self, inputs: Sequence[Any]) -> dict[int, tuple[list[int], torch.dtype]]:
        """Each output's shape and dtype, by its position among the parameters."""
        params = self.signature.params
        places = self.out_idx or list(range(len(inputs), len(params)))
        if len(inputs) + len(places) != len(params) or not places or any(params[i].shape is None for i in places):
            names = ", ".join(param.name for param in params)
            raise InputError(f"{self.signature.name}({names}) cannot take {len(inputs)} inputs followed by its outputs")
        values = self.signature.match(inputs, [param for i, param in enumerate(params) if i not in places])
        return {i: ([evaluate(n, values) for n in params[i].shape or ()], params[i].torch_dtype) for i in places}

    def bind(self, *inputs: Any) -> Callable[..., Any]:
        """A function from inputs shaped like these to the outputs, with nothing left to decide at a call."""
        kinds = self.outputs_for(inputs)
        places = list(kinds)
        device = _device_of(inputs)
        launch = self.launcher(device)
        outputs = [(i, *kinds[i]) for i in sorted(places)]
        _, only_shape, only_dtype = outputs[0]
        zeroed = self.zeroed

        def one_last_output(*args: Any) -> torch.Tensor:
            output = torch.empty(only_shape, dtype=only_dtype, device=device)
            launch(*args, output)
            return output

        def any_outputs(*args: Any) -> Any:
            full = list(args)
            for index, shape, dtype in outputs:
                full.insert(index, torch.empty(shape, dtype=dtype, device=device))
                if zeroed:  # Not torch.zeros, whose memory the check does not guard.
                    full[index].zero_()
            launch(*full)
            return tuple(full[i] for i in places) if len(places) > 1 else full[places[0]]

        return one_last_output if places == [len(inputs)] and not zeroed else any_outputs

    def __call__(self, *args: Any) -> Any:
        if len(args) == len(self.signature.params):
            return self.launcher(_device_of(args))(*args)
        return self.allocating(*args)

    def allocating(self, *args: Any) -> Any:
        sizes = (a for a in args if not isinstance(a, float))
        slot = self._bound(tuple((a.shape, a.dtype, a.device) if isinstance(a, torch.Tensor) else a for a in sizes))
        if not slot:
            slot.append(self.bind(*args))
        return slot[0](*args)


def _device_of(args: Sequence[Any]) -> torch.device:
    for arg in args:
        if isinstance(arg, torch.Tensor):
            return arg.device
    raise InputError("a program needs at least one tensor, which tells it the device")


def compile(
    prim_func: PrimFunc,
    *,
    out_idx: int | Sequence[int] | None = None,
    pass_configs: Mapping[Any, Any] | None = None,
    compile_flags: str | Sequence[str] | None = None,
    zeroed: bool = False,
) -> Program:
    """As `kk.compile`, for the library's own use: autograd and torch's tracers do not see its calls."""
    if not isinstance(prim_func, PrimFunc):
        raise InputError(f"kk.compile takes a function decorated with @T.prim_func, not {type(prim_func).__name__}")
    attrs = prim_func.attrs
    merged = normalize_pass_configs({**attrs.get("tilelang_pass_configs", {}), **(pass_configs or {})})
    configs = {str(getattr(key, "value", key)): value for key, value in merged.items()}
    sources = (configs.get("tl.device_compile_flags"), attrs.get("tilelang_compile_flags"), compile_flags)
    flags = [str(flag) for source in sources for flag in ([source] if isinstance(source, str) else source or ())]
    if flags:
        configs["tl.device_compile_flags"] = flags
    outputs = [out_idx] if isinstance(out_idx, int) else out_idx or [int(i) for i in attrs.get("tilelang_out_idx", ())]
    for handled in ("tilelang_out_idx", "tilelang_callee_allocated_outputs"):
        prim_func = prim_func.without_attr(handled)
    return record(Program(prim_func, outputs, configs, zeroed))


def record(program: Program) -> Program:
    """Tells `recording` of a program."""
    if (recorded := _RECORDED.get()) is not None:
        recorded.append(program)
    return program


def compile_once(make: Callable[..., PrimFunc], *args: Any) -> Program:
    """`compile(make(*args))`, traced and loaded once for all the factories and sizes that share it."""
    return record(_compiled(make, *args))


@functools.lru_cache(maxsize=512)
def _compiled(make: Callable[..., PrimFunc], *args: Any) -> Program:
    with recording():
        return compile(make(*args))


@contextlib.contextmanager
def recording() -> Iterator[list[Program]]:
    """Collects the programs that `compile` makes meanwhile."""
    programs: list[Program] = []
    token = _RECORDED.set(programs)
    try:
        yield programs
    finally:
        _RECORDED.reset(token)


@contextlib.contextmanager
def dry_launches() -> Iterator[list[tuple[Program, tuple[Any, ...]]]]:
    """Meanwhile programs take tensors on the meta device. Such launches are collected, and nothing is compiled."""
    launches: list[tuple[Program, tuple[Any, ...]]] = []
    token = _DRY_LAUNCHES.set(launches)
    try:
        yield launches
    finally:
        _DRY_LAUNCHES.reset(token)
