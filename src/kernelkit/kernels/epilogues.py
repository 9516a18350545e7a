"""What a GEMM does to each sum before it stores it.

An epilogue is a function of float32 values, such as `lambda value, bias: gelu(value + bias)`. If it names
`bias`, the program takes a tensor of shape [N] after `a` and `b`; if it names `addend`, one shaped like the result.
"""

import functools
import inspect
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import tilelang.language as T
from tvm.tirx import PrimExpr, PrimFunc

from kernelkit.kernels import Kernel, call_with

Epilogue = Callable[..., PrimExpr] | None


def reads(epilogue: Epilogue, operand: str) -> bool:
    return epilogue is not None and operand in inspect.signature(epilogue).parameters


def apply(epilogue: Epilogue, value: PrimExpr, bias: PrimExpr, addend: PrimExpr) -> PrimExpr:
    operands = {"bias": bias, "addend": addend}
    given = {name: T.cast(x, "float32") for name, x in operands.items() if reads(epilogue, name)}
    return value if epilogue is None else epilogue(value, **given)


def trimmed(func: PrimFunc, epilogue: Epilogue) -> PrimFunc:
    """The program without the parameters that its epilogue does not read."""
    unused = [name for name in ("bias", "addend") if not reads(epilogue, name)]
    buffers = {param: func.buffer_map[param] for param in func.params if func.buffer_map[param].name not in unused}
    return PrimFunc(list(buffers), func.body, func.ret_type, buffers, func.attrs)


def fused_gemm(gemm: Callable[..., Any], arguments: Callable[..., dict[str, Any]], /, **values: Any) -> Any:
    return call_with(gemm, values | call_with(arguments, values))


def _fused(function: Callable[..., Any], arguments: Callable[..., dict[str, Any]]) -> Callable[..., Any]:
    inherited = inspect.signature(function).parameters
    parameters = {name: p for name, p in inherited.items() if name not in ("epilogue", "transpose_a", "transpose_b")}
    parameters |= inspect.signature(arguments).parameters
    fused: Any = functools.partial(fused_gemm, function, arguments)
    fused.__signature__ = inspect.Signature([p.replace(kind=p.KEYWORD_ONLY) for p in parameters.values()])
    return fused


def specialize(gemm: Kernel, arguments: Callable[..., dict[str, Any]], front: Callable[..., Any] | None) -> Kernel:
    """An op made of a GEMM. `arguments` turns the op's own values into `epilogue`, `transpose_a` and `transpose_b`."""
    return replace(gemm, factory=_fused(gemm.factory, arguments), default=_fused(gemm.default, arguments), front=front)
