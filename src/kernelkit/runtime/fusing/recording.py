"""Torch calls as data: a recording of them, and a part of it as a function of its own."""

import contextlib
import functools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.nn import functional as F
from torch.overrides import resolve_name
from torch.utils.weak import WeakIdKeyDictionary

from kernelkit.spec.cases.estimate import to_meta

_CONTAINERS = (tuple, list, dict)
_REGISTERED = (torch._ops.OpOverload, torch._ops.OpOverloadPacket)
_DEVICE_NAMES = (str, int, torch.device)
_OTHER_NAMES = {
    **dict.fromkeys(("float", "half", "bfloat16", "type", "type_as"), "to"),
    **{"truediv": "div", "true_divide": "div", "divide": "div", "multiply": "mul", "subtract": "sub"},
    **{"negative": "neg", "concat": "cat", "concatenate": "cat", "clip": "clamp", "radd": "add", "rmul": "mul"},
}


@functools.lru_cache(maxsize=4096)
def name_of(function: Any) -> str:
    """The same for a function, a method and an operator: `mul` for `torch.mul`, `x.mul` and `*`."""
    name = getattr(getattr(function, "overloadpacket", function), "__name__", type(function).__name__)
    if name == "__get__":
        name = getattr(function.__self__, "__name__", None) or function.__self__.fget.__name__
    if name == "__float__":  # It is no cast, as `float` is.
        return "item"
    name = name.strip("_") if name.startswith("__") else name
    if name == "embedding" and function is not F.embedding:  # ATen's takes the table first.
        return "aten_embedding"
    path = str(function) if isinstance(function, _REGISTERED) else getattr(function, "__module__", None) or "torch"
    name = distinct_name(path.partition(".")[0], name)
    return _OTHER_NAMES.get(name, name)


def distinct_name(owner: str, name: str) -> str:
    """Calls are told by their names. So another library's gets a prefix, if torch has a call of that name."""
    is_taken = owner not in ("torch", "aten") and any(hasattr(place, name) for place in (torch, torch.Tensor, F))
    return f"{owner}_{name}" if is_taken else name


@dataclass(frozen=True)
class Ref:
    """Stands for a tensor in a call's arguments."""

    value: int


def mapped(item: Any, kind: type, change: Callable[[Any], Any]) -> Any:
    """Arguments with every `kind` in them changed. It takes a tenth of the time of torch's `tree_map`."""
    if isinstance(item, kind):
        return change(item)
    if type(item) in (tuple, list):
        return type(item)([mapped(part, kind, change) for part in item])
    if type(item) is dict:
        return {name: mapped(part, kind, change) for name, part in item.items()}
    return item


def found_in(item: Any, kind: type = torch.Tensor) -> list[Any]:
    found = []
    for part in item.values() if isinstance(item, dict) else item if isinstance(item, _CONTAINERS) else [item]:
        if isinstance(part, kind):
            found.append(part)
        elif isinstance(part, _CONTAINERS) and part:
            found += found_in(part, kind)
    return found


def with_tensors(arguments: Any, tensors: Sequence[Any]) -> Any:
    return mapped(arguments, Ref, lambda ref: tensors[ref.value])


def _as_device(item: Any) -> Any:
    if type(item) in _DEVICE_NAMES:
        with contextlib.suppress(RuntimeError):  # It names a tensor type, or is a mistake for torch to report.
            item = torch.device(item)
            if item.type == "cuda" and item.index is None and torch.cuda.is_initialized():
                return torch.device("cuda", torch.cuda.current_device())
    return item


def with_devices(name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """A call's arguments with a device as a tensor's `device` would give it, even if text or a number names it."""
    if name == "to" and len(args) > 1 and type(args[1]) in _DEVICE_NAMES:
        args = (args[0], _as_device(args[1]), *args[2:])
    return tuple(args), kwargs | {"device": _as_device(kwargs["device"])} if "device" in kwargs else kwargs


def on_meta(arguments: Any) -> Any:
    return mapped(arguments, torch.device, lambda _: torch.device("meta"))


@dataclass(frozen=True)
class _Registered:
    """One of `torch.ops` by its name, since it cannot be pickled."""

    path: str

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return operator.attrgetter(self.path)(torch.ops)(*args, **kwargs)


@dataclass(frozen=True, eq=False)
class Call:
    name: str
    function: Callable[..., Any]
    arguments: tuple[tuple[Any, ...], dict[str, Any]]
    """By position and by keyword, with a `Ref` for each tensor."""
    results: tuple[int, ...]
    several: bool
    """Whether they come as a sequence."""

    @property
    def inputs(self) -> list[int]:
        return [ref.value for ref in found_in(self.arguments, Ref)]

    def run(self, values: dict[int, torch.Tensor]) -> None:
        """Adds its results to `values`. A device among its arguments becomes that of the tensors."""
        arguments = mapped(self.arguments, torch.device, lambda _: next(iter(values.values())).device)
        args, kwargs = mapped(arguments, Ref, lambda ref: values[ref.value])
        values.update(zip(self.results, found_in(self.function(*args, **kwargs)), strict=True))


@dataclass(frozen=True, eq=False)
class Script:
    """A function of tensors that makes these calls. Its inputs are the first values."""

    calls: tuple[Call, ...]
    outputs: tuple[int, ...]

    def __call__(self, *tensors: torch.Tensor) -> Any:
        values = dict(enumerate(tensors))
        for call in self.calls:
            call.run(values)
        results = tuple(values[value] for value in self.outputs)
        return results if len(results) > 1 else results[0]

    def source(self, name: str = "fused") -> str:
        """The same function as Python text, which needs only `import torch`."""
        count = len(
            {value for call in self.calls for value in call.inputs} - {v for call in self.calls for v in call.results}
        )
        lines = [f"def {name}({', '.join(f'x{value}' for value in range(count))}):"]
        for call in self.calls:
            args, kwargs = call.arguments
            texts = [*map(_text, args), *(f"{key}={_text(value)}" for key, value in kwargs.items())]
            function = call.function
            path = f"torch.ops.{function.path}" if isinstance(function, _Registered) else resolve_name(function)
            results = ", ".join(f"x{value}" for value in call.results) + ("," if call.several else "")
            lines.append(f"    {results} = {path}({', '.join(texts)})")
        return "\n".join([*lines, f"    return {', '.join(f'x{value}' for value in self.outputs)}"])

    def __str__(self) -> str:
        return self.source()


def _text(item: Any) -> str:
    if isinstance(item, Ref):
        return f"x{item.value}"
    if type(item) in (tuple, list):
        parts = ", ".join(map(_text, item))
        return f"[{parts}]" if type(item) is list else f"({parts}{',' if len(item) == 1 else ''})"
    if isinstance(item, float) and not math.isfinite(item):
        return f"float('{item}')"
    return "x0.device" if isinstance(item, torch.device) else repr(item)


class Recording:
    """It numbers each tensor that it meets, and keeps none alive."""

    def __init__(self) -> None:
        self.calls: list[Call] = []
        self.metas: list[torch.Tensor] = []
        """Each value, with no memory."""
        self.producers: dict[int, int] = {}
        """The position of the call that made a value."""
        self._numbers = WeakIdKeyDictionary()

    def _new(self, x: torch.Tensor) -> int:
        self._numbers[x] = len(self.metas)
        self.metas.append(to_meta(x))
        return len(self.metas) - 1

    def value(self, x: torch.Tensor) -> int:
        return self._numbers[x] if x in self._numbers else self._new(x)

    def add(
        self, function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any], result: Any, name: str = ""
    ) -> Call:
        given = with_devices(name_of(function), args, kwargs)
        arguments = mapped(given, torch.Tensor, lambda x: Ref(self.value(x)))
        results = tuple(map(self._new, found_in(result)))
        self.producers |= dict.fromkeys(results, len(self.calls))
        self.calls.append(
            Call(
                name or name_of(function),
                _Registered(str(function)) if isinstance(function, _REGISTERED) else function,
                arguments,
                results,
                not isinstance(result, torch.Tensor),
            )
        )
        return self.calls[-1]

    def script(self, members: Sequence[int], outputs: Sequence[int]) -> tuple[Script, list[int]]:
        """The calls at these positions as a function, and the values that it takes."""
        calls = [self.calls[position] for position in sorted(members)]
        made = [value for call in calls for value in call.results]
        inputs = list(dict.fromkeys(value for call in calls for value in call.inputs if value not in made))
        numbers = {value: number for number, value in enumerate([*inputs, *made])}

        def renumbered(call: Call) -> Call:
            arguments = mapped(call.arguments, Ref, lambda ref: Ref(numbers[ref.value]))
            return replace(call, arguments=arguments, results=tuple(numbers[value] for value in call.results))

        return Script(tuple(map(renumbered, calls)), tuple(numbers[value] for value in outputs)), inputs

    def signature(self, members: Sequence[int], outputs: Sequence[int]) -> str:
        """Equal for parts that make the same calls on tensors of the same kinds."""
        script, inputs = self.script(members, outputs)
        kinds = [(x.shape, x.stride(), x.dtype) for x in map(self.metas.__getitem__, inputs)]
        return repr(([(call.name, call.arguments) for call in script.calls], script.outputs, kinds))
