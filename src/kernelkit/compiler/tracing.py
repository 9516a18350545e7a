"""Makes a second trace of one of our programs five times as fast.

TileLang rewrites a function's syntax tree each time that `@T.prim_func` meets it, although for our programs the
result is always the same. Users' functions are left alone: an edit to one need not change its bytecode.
"""

from collections.abc import Callable
from dataclasses import replace
from types import CellType, FunctionType
from typing import Any

from tilelang.language.eager import ast, utils

_REWRITTEN: dict[tuple[Any, ...], ast.IRGenerator] = {}


def rewrite(function: Callable[..., Any]) -> ast.IRGenerator:
    if not (function.__module__ or "").startswith("kernelkit.kernels."):
        return ast.mutate(function)
    values = utils.get_func_nonlocals(function)
    if (key := (function.__code__, *values)) not in _REWRITTEN:
        _REWRITTEN[key] = ast.mutate(function)
    code = _REWRITTEN[key].gen.__code__
    closure = tuple(CellType(values[name]) for name in code.co_freevars)
    return replace(_REWRITTEN[key], gen=FunctionType(code, function.__globals__, closure=closure))
