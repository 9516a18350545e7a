"""Follows a function's ATen calls on tensors with no memory, and gives each result its expression."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch._decomp import decomposition_table
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from kernelkit.core.errors import InputError, summary
from kernelkit.kernels.fusion import graph, values
from kernelkit.kernels.fusion.rewrites import REWRITES, axes_of
from kernelkit.kernels.fusion.values import POSITION, PRODUCT, Node, Read, Unfusable, Value

FLOATS = ("float16", "bfloat16", "float32")
DTYPES = (*FLOATS, "bool", "uint8", "int8", "int16", "int32", "int64")
MAX_CALLS = 2000
_RESHAPES = {"view", "_unsafe_view", "_reshape_alias", "squeeze", "unsqueeze", "alias", "detach", "clone"}
_VIEWS = {"expand", "permute", "transpose", "t", "slice", "select", "diagonal", "unfold"}
_SPLITS = {"split", "split_with_sizes", "unbind", "unsafe_split"}
_FILLS = {"zeros": 0, "zeros_like": 0, "new_zeros": 0, "ones": 1, "ones_like": 1, "new_ones": 1}
_FILL_PLACES = {"scalar_tensor": 0, "full": 1, "full_like": 1, "fill": 1, "new_full": 2}
_EMPTY = {"empty", "empty_like", "new_empty", "empty_strided"}


def dtype_of(x: torch.Tensor) -> str:
    return str(x.dtype).removeprefix("torch.")


def shares_memory(a: torch.Tensor, b: torch.Tensor) -> bool:
    return bool(torch._C._is_alias_of(a, b))  # type: ignore[attr-defined]


@dataclass(frozen=True)
class Factor:
    """Of a product: a view of an input."""

    read: Read
    shape: tuple[int, ...]


class _Names(TorchFunctionMode):
    """Knows the call as the user wrote it, for a message."""

    name = ""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.name = getattr(func, "__name__", "").partition(".")[0].strip("_")
        if self.name in ("cpu", "numpy", "tolist"):
            raise InputError(f"cannot fuse {self.name}: the host would have to read a value")
        return func(*args, **(kwargs or {}))


class Tracer(TorchDispatchMode):
    def __init__(self, inputs: Sequence[torch.Tensor]) -> None:
        super().__init__()
        self.inputs = inputs
        self.factors: tuple[Factor, Factor] | None = None
        self.product_name = ""
        self.grain = 0
        """A vector must not straddle two pieces of a concatenation, so its length divides this."""
        self._names = _Names()
        self._calls = 0
        self._values: dict[int, tuple[torch.Tensor, Value | str]] = {}
        """By the tensor's id: the tensor, and its value or why it has none."""
        for index, x in enumerate(inputs):
            read = Node("read", graph.computed_in(dtype_of(x)), detail=Read(index, values.strides_of(x)))
            self._define(x, read)

    def run(self, function: Callable[..., Any]) -> Any:
        with self._names, self:
            return function(*self.inputs)

    @property
    def last_call(self) -> str:
        return self._names.name or "none"

    def value(self, x: torch.Tensor) -> Value:
        outside = "it reads a tensor that is no argument of the function; pass that tensor in"
        found = self._values.get(id(x), (x, outside))[1]
        if isinstance(found, str):
            raise Unfusable(found)
        return found

    def _define(self, x: torch.Tensor, value: Node | Value | str) -> None:
        if dtype_of(x) not in DTYPES:
            raise Unfusable(f"the dtype {dtype_of(x)} is not among {', '.join(DTYPES)}")
        self._values[id(x)] = x, Value(value, tuple(x.shape)) if isinstance(value, Node) else value

    def _operand(self, x: Any, dtype: str) -> Node:
        if isinstance(x, torch.Tensor):
            return values.cast(self.value(x).expression(), dtype)
        return values.constant(x, dtype)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        try:
            return self._call(func, args, dict(kwargs or {}))
        except Unfusable as cause:
            inner, outer = func.overloadpacket.__name__, self._names.name
            label = inner if outer in ("", "get", inner.strip("_")) else f"{outer} ({inner})"
            raise InputError(f"cannot fuse {label}: {cause}") from None

    def _call(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        name, schema = func.overloadpacket.__name__, func._schema
        self._calls += 1
        if self._calls > MAX_CALLS:
            raise Unfusable(f"the function makes more than {MAX_CALLS:,} calls")
        if name == "lift_fresh":
            return self._literal(args[0])
        if name == "detach" and isinstance(cause := self._values.get(id(args[0]), (None, None))[1], str):
            self._define(result := func(*args), cause)  # torch detaches a new tensor that we hold too.
            return result
        shape_only = name in (*_FILLS, *_FILL_PLACES, *_EMPTY)
        for x in tree_leaves((args[shape_only:], kwargs)):
            if isinstance(x, torch.Tensor) and (id(x) not in self._values or not schema.is_mutable):
                self.value(x)
        if torch.Tag.nondeterministic_seeded in func.tags:
            raise Unfusable("it draws random numbers")
        if name == "_local_scalar_dense":
            raise Unfusable("the host would have to read a value")
        if schema.is_mutable:
            return self._in_place(func, args, kwargs)
        if any(argument.name == "device" for argument in schema.arguments):
            kwargs["device"] = torch.device("meta")
        full = [*args, *(kwargs.get(a.name, a.default_value) for a in schema.arguments[len(args) :])]
        if func.namespace == "aten" and name in REWRITES:
            with self:
                if (result := REWRITES[name](*full)) is not NotImplemented:
                    return result
        if handler := self._handler(func.namespace, name):
            result = func(*args, **kwargs)
            if handler in (self._elementwise, self._convert) and (shape := self._unmerged_shape(args, result)):
                self._in_shape(shape, handler, func, result, full)
            else:
                handler(func, result, *full)
            return result
        with self:
            result = func.decompose(*args, **kwargs)
            if result is NotImplemented and func.namespace == "aten" and func in decomposition_table:
                result = decomposition_table[func](*args, **kwargs)
        if result is NotImplemented:
            raise Unfusable("it is not elementwise, a reduction along rows, a matrix product or a view")
        return result

    def _unmerged_shape(self, args: Sequence[Any], result: torch.Tensor) -> tuple[int, ...] | None:
        """Of an operand before a reshape that its reads cannot follow, as when a `stack` of pairs is flattened."""
        operands = [self.value(x) for x in args if isinstance(x, torch.Tensor) and x.shape == result.shape]
        return next((value.reshape_of.shape for value in operands if value.node is None and value.reshape_of), None)

    def _in_shape(self, shape: tuple[int, ...], handler: Any, func: Any, result: torch.Tensor, args: list[Any]) -> None:
        """An elementwise call on its operands in another shape."""

        def viewed(x: torch.Tensor) -> torch.Tensor:
            value = self.value(x)
            whole = value if x.shape == result.shape else Value(value.expression(), tuple(result.shape))
            self._define(y := x.new_empty(shape), values.reshaped(whole, shape))
            return y

        handler(
            func, inner := result.new_empty(shape), *[viewed(x) if isinstance(x, torch.Tensor) else x for x in args]
        )
        self._define(result, values.reshaped(self.value(inner), result.shape))

    def _handler(self, namespace: str, name: str) -> Callable[..., None] | None:
        if namespace == "prims":
            return {"amax": self._reduce, "convert_element_type": self._convert}.get(name)
        groups = [
            (graph.FUNCTIONS, self._elementwise),
            (_RESHAPES, self._reshape),
            (_VIEWS | _SPLITS, self._view),
            ({*_FILLS, *_FILL_PLACES, *_EMPTY}, self._fill),
            ({"_to_copy"}, self._convert),
            ({"sum"}, self._reduce),
            ({"cat"}, self._concatenate),
            ({"flip"}, self._flip),
            ({"arange"}, self._arange),
            ({"mm", "bmm"}, self._multiply),
        ]
        return next((handler for names, handler in groups if name in names and namespace == "aten"), None)

    def _literal(self, x: torch.Tensor) -> torch.Tensor:
        """What `torch.tensor` made."""
        if x.is_meta or x.numel() != 1:
            raise Unfusable("a literal tensor must be one number, with no device; pass any other in")
        self._define(result := x.to("meta"), values.constant(x.item(), graph.computed_in(dtype_of(x))))
        return result

    def _in_place(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> torch.Tensor:
        name, target = func.overloadpacket.__name__, args[0]
        functional = getattr(torch.ops.aten, name.removesuffix("_"), None)
        if not name.endswith("_") or functional is None or torch.Tag.inplace_view in func.tags:
            raise Unfusable("it writes into one of its arguments")
        if any(shares_memory(target, x) for x in self.inputs):
            raise Unfusable("it overwrites an input")
        with self:
            source = args[1] if name == "copy_" else functional(*args, **kwargs)
            value = self.value(source.to(target.dtype).expand(target.shape))
        for alias, _ in list(self._values.values()):
            if shares_memory(alias, target):
                self._define(alias, f"its input was changed through another view, by {name}")
        self._define(target, value)
        return target

    def _elementwise(self, func: Any, result: torch.Tensor, *args: Any) -> None:
        name, dtype = func.overloadpacket.__name__, graph.computed_in(dtype_of(result))
        operands = args[:1] if name == "gelu" else args[:2]
        if name == "round" and args[1:]:
            raise Unfusable("it rounds to decimals")
        if name == "where":
            nodes = [self._operand(args[0], "bool"), *(self._operand(x, dtype) for x in args[1:])]
        elif name in graph.COMPARISONS:
            common = "float32" if torch.result_type(*operands).is_floating_point else "int64"
            nodes = [self._operand(x, common) for x in operands]
        elif name in graph.FLOAT_FUNCTIONS:
            if name in ("pow", "fmod", "ceil", "floor", "round", "trunc") and dtype != "float32":
                raise Unfusable("it fuses only on floats")
            nodes = [self._operand(x, "float32") for x in operands]
        else:
            if dtype == "bool" and name in graph.ARITHMETIC:
                name = "logical_and" if name in ("mul", "minimum") else "logical_or"
                operands = (operands[0], operands[-1])
            nodes = [self._operand(x, dtype) for x in operands]
        self._define(result, Node(name, dtype, tuple(nodes)))

    def _convert(self, func: Any, result: torch.Tensor, x: torch.Tensor, *_: Any) -> None:
        value = self.value(x)
        exact = result.dtype == x.dtype or (x.is_floating_point() and result.dtype == torch.float32)
        self._define(result, value if exact else values.cast(value.expression(), dtype_of(result)))

    def _reshape(self, func: Any, result: torch.Tensor, x: torch.Tensor, *_: Any) -> None:
        if result.dtype != x.dtype:
            raise Unfusable("it reads a tensor's bits as another dtype")
        self._define(result, values.reshaped(self.value(x), result.shape))

    def _view(self, func: Any, result: Any, x: torch.Tensor, *args: Any) -> None:
        keywords = sum(argument.kwarg_only for argument in func._schema.arguments)
        args = args[: len(args) - keywords]
        for index, y in enumerate(tree_leaves(result)):
            node = values.viewed(self.value(x), lambda z: tree_leaves(func(z, *args))[index])  # noqa: B023
            self._define(y, node)

    def _flip(self, func: Any, result: torch.Tensor, x: torch.Tensor, dims: list[int]) -> None:
        self._define(result, values.flipped(self.value(x), axes_of(x, dims) if dims else []))

    def _fill(self, func: Any, result: torch.Tensor, *args: Any) -> None:
        name = func.overloadpacket.__name__
        if name in _EMPTY:
            self._define(result, "it reads memory that was never written, or the indices of a max or min")
        else:
            number = _FILLS[name] if name in _FILLS else args[_FILL_PLACES[name]]
            self._define(result, self._operand(number, graph.computed_in(dtype_of(result))))

    def _arange(self, func: Any, result: torch.Tensor, *args: Any) -> None:
        given = dict(zip((argument.name for argument in func._schema.arguments), args, strict=True))
        dtype = graph.computed_in(dtype_of(result))
        start, step = (values.constant(given.get(*item), dtype) for item in (("start", 0), ("step", 1)))
        index = values.cast(Node("read", "int64", detail=Read(POSITION, values.strides_of(result))), dtype)
        self._define(result, Node("add", dtype, (Node("mul", dtype, (index, step)), start)))

    def _reduce(self, func: Any, result: torch.Tensor, x: torch.Tensor, *args: Any) -> None:
        axes = axes_of(x, args[0] if len(args) > 1 else None)
        first = next((axis for axis in axes if x.shape[axis] > 1), min(axes, default=0))
        if any(x.shape[axis] > 1 and axis not in axes for axis in range(first, x.dim())):
            raise Unfusable("it reduces over an axis that is not the last")
        if not result.is_floating_point():
            raise Unfusable("a reduction takes floats")
        op = "sum" if func.overloadpacket.__name__ == "sum" else "max"
        self._define(result, values.reshaped(values.reduced(op, self.value(x), x.dim() - first), result.shape))

    def _concatenate(self, func: Any, result: torch.Tensor, tensors: list[torch.Tensor], dim: int) -> None:
        if not result.numel():
            return self._define(result, self._operand(0, graph.computed_in(dtype_of(result))))
        pieces = [self.value(x) for x in tensors if x.numel()]
        self.grain = math.gcd(self.grain, *(math.prod(piece.shape[dim:]) for piece in pieces))
        self._define(result, values.concatenated(pieces, dim % result.dim(), graph.computed_in(dtype_of(result))))

    def _multiply(self, func: Any, result: torch.Tensor, a: torch.Tensor, b: torch.Tensor) -> None:
        if self.factors:
            raise Unfusable("one kernel takes one matrix product")
        nodes = [self.value(x).expression() for x in (a, b)]
        if any(node.op != "read" or node.detail.source < 0 or node.detail.clamped for node in nodes):
            raise Unfusable("a product's factors must be inputs or their views, and not computed values")
        dtypes = {dtype_of(self.inputs[node.detail.source]) for node in nodes}
        if len(dtypes) > 1 or not dtypes <= set(FLOATS):
            raise Unfusable("a product's factors must be inputs of one float dtype")
        self.factors = Factor(nodes[0].detail, tuple(a.shape)), Factor(nodes[1].detail, tuple(b.shape))
        self.product_name = self._names.name or func.overloadpacket.__name__
        self._define(result, Node("read", "float32", detail=Read(PRODUCT, values.dense_strides(result.shape))))


@contextlib.contextmanager
def _undisturbed() -> Iterator[None]:
    """Whatever modes the caller is in are not meant for a trace."""
    with contextlib.ExitStack() as stack:
        while torch.overrides._get_current_function_mode() is not None:
            stack.enter_context(torch.overrides._pop_mode_temporarily())
        for context in (torch._C._EnableTorchFunction, _disable_current_modes, torch._C._DisableAutocast):
            stack.enter_context(context())
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.no_grad())
        yield


def undisturbed(function: Callable[..., Any]) -> Callable[..., Any]:
    """It also turns torch's complaint about the tensors into an `InputError`."""

    @functools.wraps(function)
    def call(*args: Any) -> Any:
        try:
            with _undisturbed():
                return function(*args)
        except (RuntimeError, IndexError, TypeError) as error:
            raise InputError(f"the function fails on these tensors: {summary(error, 300)}") from error

    return call
