"""What a `PrimFunc` takes and allocates, read from the program before it is lowered."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch
from tilelang import tvm
from tvm import tirx

from kernelkit.core.dtypes import dtype_name
from kernelkit.core.errors import InputError

Extent: TypeAlias = int | tirx.PrimExpr
_ACCESS_MASKS = {"tl.region": 1, "tl.access_ptr": 2}
"""Which argument of these calls says whether they read or write."""
_WRITE = 2


@dataclass(frozen=True)
class Tile:
    scope: str
    nbytes: int
    threads: int


def tiles(func: tirx.PrimFunc) -> list[Tile]:
    found = []

    def visit(node: Any) -> None:
        if isinstance(node, tirx.SBlock):
            threads = math.prod(int(n) for n in node.annotations.get("tl.launch_threads", [128]))
            for buffer in node.alloc_buffers:
                if buffer.scope() != "global" and all(isinstance(n, tirx.IntImm) for n in buffer.shape):
                    found.append(
                        Tile(buffer.scope(), math.prod(map(int, buffer.shape)) * buffer.dtype.bits // 8, threads)
                    )

    tirx.stmt_functor.post_order_visit(func.body, visit)
    return found


def written_parameters(func: tirx.PrimFunc) -> tuple[int, ...]:
    """The positions of the tensors that a program may write. One whose address it takes counts among them."""
    written = []

    def visit(node: Any) -> None:
        if isinstance(node, tirx.BufferStore):
            written.append(node.buffer.data)
        elif isinstance(node, tirx.Call):
            name = getattr(node.op, "name", "")
            if name == "tirx.address_of" or (name in _ACCESS_MASKS and int(node.args[_ACCESS_MASKS[name]]) & _WRITE):
                written.append(node.args[0].buffer.data if isinstance(node.args[0], tirx.BufferLoad) else node.args[0])
            written.extend(arg for arg in node.args if isinstance(arg, tirx.Var))

    tirx.stmt_functor.post_order_visit(func.body, visit)
    tensors = {index: func.buffer_map[var].data for index, var in enumerate(func.params) if var in func.buffer_map}
    return tuple(index for index, data in tensors.items() if any(map(data.same_as, written)))


def evaluate(extent: Extent, values: dict[str, Any]) -> int:
    if isinstance(extent, int):
        return extent
    if isinstance(extent, tirx.IntImm):
        return extent.value
    if isinstance(extent, tirx.Mul):  # As dense strides are. TVM's simplifier takes ten times as long.
        return evaluate(extent.a, values) * evaluate(extent.b, values)
    symbols = [extent] if isinstance(extent, tirx.Var) else tirx.analysis.undefined_vars(extent)
    missing = [symbol.name for symbol in symbols if symbol.name not in values]
    if missing:
        raise InputError(f"no input of the program gives a value to {', '.join(missing)}")
    if isinstance(extent, tirx.Var):
        return values[extent.name]  # Under torch.compile it may be symbolic.
    known = {symbol: tirx.const(int(values[symbol.name]), symbol.dtype) for symbol in symbols}
    return int(tvm.arith.Analyzer().simplify(tirx.stmt_functor.substitute(extent, known)))


@dataclass(frozen=True)
class Param:
    name: str
    dtype: Any
    shape: tuple[Extent, ...] | None
    """None for a scalar."""
    strides: tuple[Extent, ...] = ()

    @functools.cached_property
    def torch_dtype(self) -> torch.dtype:
        return self.dtype.as_torch()


def _extents(values: Sequence[tirx.PrimExpr]) -> tuple[Extent, ...]:
    return tuple(int(value) if isinstance(value, tirx.IntImm) else value for value in values)


class Signature:
    def __init__(self, func: tirx.PrimFunc) -> None:
        self.name = str(func.attrs["global_symbol"])
        self.params: list[Param] = []
        self.scalars: dict[str, str] = {}
        """The dtype of each scalar parameter and dynamic dim."""
        for var in func.params:
            buffer = func.buffer_map.get(var)
            if buffer is None:
                self.params.append(Param(var.name, var.dtype, None))
            else:
                self.params.append(
                    Param(buffer.data.name, buffer.dtype, *map(_extents, (buffer.shape, buffer.strides)))
                )
            symbols = (
                [var] if buffer is None else [n for n in (*buffer.shape, *buffer.strides) if isinstance(n, tirx.Var)]
            )
            self.scalars |= {symbol.name: str(symbol.dtype) for symbol in symbols}

    def match(self, args: Sequence[Any], params: Sequence[Param] | None = None) -> dict[str, Any]:
        """Holds arguments against their parameters, and returns the values of the scalars and dynamic dims."""
        values: dict[str, Any] = {}
        tensors = []
        for param, arg in zip(params or self.params, args, strict=True):
            if param.shape is None:
                values[param.name] = arg
            elif not isinstance(arg, torch.Tensor):
                raise InputError(f"{self.name}: {param.name} must be a tensor, not {type(arg).__name__}")
            elif param.dtype.bits >= 8:  # TileLang itself checks how narrower types are packed.
                tensors.append((param, param.shape, arg))
                for extent, size in (
                    *zip(param.shape, arg.shape, strict=False),
                    *zip(param.strides, arg.stride(), strict=False),
                ):
                    if isinstance(extent, tirx.Var):
                        values.setdefault(extent.name, size)
        for param, extents, arg in tensors:
            shape = tuple(evaluate(extent, values) for extent in extents)
            if arg.dtype != param.torch_dtype or arg.shape != shape or arg.device != tensors[0][2].device:
                raise InputError(
                    f"{self.name}: {param.name} must be {param.dtype}{list(shape)} on {tensors[0][2].device}, "
                    f"not {dtype_name(arg.dtype)}{list(arg.shape)} on {arg.device}"
                )
            strides = [evaluate(s, values) for s in param.strides] or [
                math.prod(shape[i + 1 :]) for i in range(len(shape))
            ]
            if arg.numel() and any(n > 1 and a != b for n, a, b in zip(shape, strides, arg.stride(), strict=True)):
                raise InputError(f"{self.name}: {param.name} must have strides {strides}, not {list(arg.stride())}")
        return values
