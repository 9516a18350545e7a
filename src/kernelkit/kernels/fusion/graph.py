"""What a fused function computes for one element, with no shapes, and the same as TileLang expressions."""

import operator
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any

import tilelang.language as T
from tvm.tirx import Cast, IntImm, PrimExpr

from kernelkit.kernels.activations import BINARY, LOG2_E, SHORT_LOG2_TAIL, UNARY, gelu

REDUCTIONS = ("sum", "max")
"""Along a row. This max skips NaN."""
COMMUTATIVE = ("add", "mul", "maximum", "minimum")
MAX_INLINED_STEPS = 12
"""A value that is used twice stands twice in an expression, so a longer graph names its values."""


def _libm(name: str) -> Callable[..., PrimExpr]:
    return lambda *args: T.call_pure_extern("float32", f"{name}f", *args)


def _extreme(of_floats: Callable[..., PrimExpr], of_integers: Callable[..., PrimExpr]) -> Callable[..., PrimExpr]:
    return lambda a, b: (of_floats if a.dtype == "float32" else of_integers)(a, b)


FLOAT_FUNCTIONS: dict[str, Callable[..., PrimExpr]] = {
    **{name: function for name, function in UNARY.items() if name not in ("abs", "neg", "relu")},
    **{name: _libm(name) for name in ("atan2", "erf", "erfc", "expm1", "fmod", "log10", "log2", "pow", "trunc")},
    "div": operator.truediv,
    "exp": lambda x: T.exp2(x * LOG2_E),
    "exp2": T.exp2,
    "isnan": T.isnan,
    "log1p": T.log1p,
    "reciprocal": UNARY["rcp"],
    "round": _libm("nearbyint"),
    "rsqrt": T.rsqrt,
    "short_gelu": lambda x: gelu(x, SHORT_LOG2_TAIL),
}
COMPARISONS: dict[str, Callable[..., PrimExpr]] = {
    "eq": lambda a, b: a.equal(b),
    "ne": lambda a, b: T.Not(a.equal(b)),
    **{name: getattr(operator, name) for name in ("lt", "le", "gt", "ge")},
}
LOGIC: dict[str, Callable[..., PrimExpr]] = {"logical_and": T.And, "logical_or": T.Or, "logical_not": T.Not}
ARITHMETIC: dict[str, Callable[..., PrimExpr]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg")},
    "abs": lambda x: T.abs(x) if x.dtype == "float32" else T.max(x, -x),
    "maximum": _extreme(BINARY["maximum"], T.max),
    "minimum": _extreme(BINARY["minimum"], T.min),
    "relu": lambda x: T.Select(x < 0, T.cast(0, x.dtype), x),
}
FUNCTIONS = FLOAT_FUNCTIONS | COMPARISONS | LOGIC | ARITHMETIC | {"where": T.Select}


def computed_in(dtype: str) -> str:
    return "float32" if "float" in dtype else dtype


@dataclass(frozen=True)
class Step:
    op: str
    """One of `FUNCTIONS` or `REDUCTIONS`, or `read`, `constant` or `cast`."""
    dtype: str
    """Of its value: float32, bool or an integer type."""
    args: tuple[int, ...] = ()
    """Earlier steps."""
    detail: Any = None
    """A read's number, a constant as text (NaN must equal itself), or the dtype through which a cast goes."""


@dataclass(frozen=True)
class Output:
    step: int
    dtype: str
    per_row: bool = False


@dataclass(frozen=True)
class Graph:
    steps: tuple[Step, ...]
    outputs: tuple[Output, ...]

    @property
    def reductions(self) -> list[int]:
        return [index for index, step in enumerate(self.steps) if step.op in REDUCTIONS]

    def needed(self, roots: Iterable[int], known: Iterable[int | None] = ()) -> list[int]:
        """The steps on the way from the known ones to the roots, in order."""
        wanted, given = set(roots), {step for step in known if step is not None}
        for index in reversed(range(len(self.steps))):
            if index in wanted and index not in given:
                wanted.update(self.steps[index].args)
        return sorted(wanted - given)

    def reads(self, roots: Iterable[int], known: Iterable[int | None] = ()) -> list[int]:
        return [self.steps[index].detail for index in self.needed(roots, known) if self.steps[index].op == "read"]

    def passes(self) -> list[list[int]]:
        """The reductions, grouped so that each needs only those of earlier groups."""
        depths: list[int] = []
        for step in self.steps:
            depths.append(max((depths[arg] for arg in step.args), default=0) + (step.op in REDUCTIONS))
        return [[i for i in self.reductions if depths[i] == depth] for depth in range(1, max(depths) + 1)]

    def for_epilogue(self) -> "Graph":
        """The tensor cores wait while an epilogue runs, so a last gelu is only as exact as a 16-bit result needs."""
        *steps, last = self.steps
        if last.op != "gelu" or self.outputs[0].dtype == "float32":
            return self
        return replace(self, steps=(*steps, replace(last, op="short_gelu")))

    def evaluate(
        self, roots: list[int], read: Callable[[int], PrimExpr], known: dict[int, PrimExpr] | None = None
    ) -> list[PrimExpr]:
        """`read` gives a read's element by its number, and `known` the values of some steps."""
        values = dict(known or {})
        needed = self.needed(roots, values)
        for index in needed:
            step = self.steps[index]
            values[index] = _value(step, [values[arg] for arg in step.args], read)
            if step.args and len(needed) > MAX_INLINED_STEPS:
                values[index] = _named(values[index])
        return [values[root] for root in roots]


@T.macro
def _named(expression: PrimExpr) -> PrimExpr:
    value = T.alloc_var(expression.dtype)
    value = expression
    return value


def _cast(value: PrimExpr, dtype: str) -> PrimExpr:
    if value.dtype == dtype:
        return value
    if dtype == "bool":
        return COMPARISONS["ne"](value, T.cast(0, value.dtype))
    if "16" in dtype and "float" in dtype:
        value = T.cast(value, "float32")
    return T.cast(value, dtype)


def _narrowed(a: PrimExpr, b: PrimExpr) -> tuple[PrimExpr, PrimExpr]:
    """A position is an int64 to torch. In its own 32 bits, one comparison with a number can serve a whole vector."""
    if isinstance(a, Cast) and a.value.dtype == "int32" and isinstance(b, IntImm) and abs(b.value) < 2**31:
        return a.value, T.int32(b.value)
    return a, b


def _value(step: Step, args: list[PrimExpr], read: Callable[[int], PrimExpr]) -> PrimExpr:
    if step.op == "read":
        return _cast(read(step.detail), step.dtype)
    if step.op == "cast":
        return _cast(_cast(args[0], step.detail), step.dtype)
    if step.op in COMPARISONS and args[0].dtype == "int64":
        return COMPARISONS[step.op](*_narrowed(*args))
    if step.op != "constant":
        return FUNCTIONS[step.op](*args)
    if step.dtype != "float32":
        return _cast(T.int64(int(step.detail)), step.dtype)
    if "inf" in step.detail:
        return -T.infinity("float32") if step.detail.startswith("-") else T.infinity("float32")
    return T.float32(float(step.detail))
