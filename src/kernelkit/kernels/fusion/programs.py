"""The map and the row program for any graph: any number of strided inputs, of reductions and of outputs.

Sizes, strides and offsets are arguments of the launch. Only a reduced row's length is compiled in.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import tilelang.language as T
from tvm.tirx import Buffer, PrimExpr, PrimFunc, Var

from kernelkit.core.dtypes import ITEMSIZE
from kernelkit.core.errors import InputError
from kernelkit.core.integers import ceil_div
from kernelkit.core.targets import Target
from kernelkit.kernels.common.signatures import parameter
from kernelkit.kernels.common.sizes import in_register
from kernelkit.kernels.fusion.graph import Graph
from kernelkit.kernels.fusion.values import POSITION
from kernelkit.kernels.kernel import UNCHECKED, Schedule

FLAGS = ["-ftz=true", "-prec-div=false", "-prec-sqrt=false"]
"""exp2, division and sqrt then take one or two instructions, and are within two ulps of float32."""
MAX_HELD_BYTES = 256
"""Of a row, in one thread's registers."""


@dataclass(frozen=True)
class Access:
    """What a program knows of a read at compile time."""

    source: int
    dtype: str
    step: int | None
    """Along the last axis: 0, 1, or None for any other."""
    varies: tuple[bool, ...]
    """Along each of the other axes."""
    dense: bool
    clamped: bool


@dataclass(frozen=True)
class Problem:
    graph: Graph
    accesses: tuple[Access, ...]
    outer_axes: int
    vector: int
    """The elements of one load, which divides the last axis."""
    index: str
    """The dtype of offsets."""
    length: int | None = None
    """Of a row, where the graph has reductions."""

    @property
    def sources(self) -> dict[int, str]:
        """The dtype of each input that is read."""
        return {access.source: access.dtype for access in self.accesses if access.source != POSITION}

    @property
    def streamed(self) -> list[int]:
        """The reads that bring new memory for every element, unlike a weight or a row's scale."""
        wide = [n for n, access in enumerate(self.accesses) if access.source != POSITION and access.step != 0]
        return [n for n in wide if self.accesses[n].dense or any(self.accesses[n].varies[-1:])]

    @property
    def streamed_bytes(self) -> int:
        """For one element."""
        return max(1, sum(ITEMSIZE[self.accesses[n].dtype] for n in self.streamed))


def stored_as(dtype: str) -> str:
    return "uint8" if dtype == "bool" else dtype


@T.macro
def _load(into: Buffer, place: tuple[Any, ...], x: Buffer, offset: Callable[..., Any], vectorized: bool) -> None:
    for v in T.vectorized(into.shape[-1]) if vectorized else T.unroll(into.shape[-1]):
        into[(*place, v)] = x[offset(v)]


@T.macro
def _assign(into: Buffer, place: tuple[Any, ...], value: PrimExpr) -> None:
    into[place] = value


@T.macro
def _fill(into: Buffer, value: Any) -> None:
    T.fill(into, value)


@T.macro
def _store(y: Buffer, vector: PrimExpr, values: Buffer) -> None:
    for v in T.vectorized(values.shape[0]):
        y[vector * values.shape[0] + v] = values[v]


@T.macro
def _unrolled(count: int, action: Callable[..., None]) -> None:
    for index in T.unroll(count):
        action(index)


@T.macro
def _through_scalar(into: Buffer, v: PrimExpr, value: PrimExpr) -> None:
    """Or TileLang vectorizes the whole nest at float32's width, and halves the stores."""
    scalar = T.alloc_local(1, value.dtype)
    scalar[0] = value
    into[v] = scalar[0]


class _Operands:
    """A program's parameters, and the way from an index to their elements."""

    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        self.inputs = {n: self._flat(f"x{n}", dtype) for n, dtype in problem.sources.items()}
        self.outputs = [self._flat(f"y{n}", output.dtype) for n, output in enumerate(problem.graph.outputs)]
        self.scalars: list[Var] = []
        """In the order of `arguments`."""
        self.count = self._scalar("count")
        self.sizes = [self._scalar(f"size{axis}") for axis in range(1, problem.outer_axes + (not problem.length))]
        self.offsets, self.strides, self.steps = {}, {}, {}
        for n, access in enumerate(problem.accesses):
            if not access.dense:
                self.offsets[n] = self._scalar(f"offset{n}")
                self.strides[n] = [self._scalar(f"stride{n}_{a}") if on else 0 for a, on in enumerate(access.varies)]
                self.steps[n] = self._scalar(f"step{n}") if access.step is None else access.step

    def _scalar(self, name: str) -> Var:
        self.scalars.append(Var(name, self.problem.index))
        return self.scalars[-1]

    def _flat(self, name: str, dtype: str) -> Buffer:
        return parameter(name, (Var(f"{name}_span", self.problem.index),), stored_as(dtype))

    def as_parameters_of(self, func: PrimFunc) -> PrimFunc:
        handles = {Var(f"{x.name}_handle", "handle"): x for x in (*self.inputs.values(), *self.outputs)}
        return PrimFunc([*handles, *self.scalars], func.body, func.ret_type, handles, func.attrs)

    def unravel(self, index: PrimExpr) -> list[PrimExpr]:
        """Within a subscript TileLang works in 64 bits, so indices go through registers first."""
        place, unsigned = [], f"u{self.problem.index}"  # A signed division takes twice the instructions.
        for size in reversed(self.sizes):
            outer = in_register(T.cast(T.truncdiv(T.cast(index, unsigned), T.cast(size, unsigned)), size.dtype))
            place.append(index - outer * size)
            index = outer
        return [index, *reversed(place)]

    def _index(self, n: int, at: "_Place", v: Any = 0) -> PrimExpr:
        """With a step of 1 it counts vectors, as the launch's offset and strides do. Otherwise it is element `v`'s."""
        access, V = self.problem.accesses[n], self.problem.vector
        if access.dense:
            return at.vector
        start = sum((i * stride for i, stride in zip(at.outer, self.strides[n], strict=False)), self.offsets[n])
        unit = V if access.step == 1 else 1
        index = start + (at.column if access.step == 1 else (at.column * V + v) * self.steps[n])
        if access.clamped:
            index = T.max(0, T.min(index, self.inputs[access.source].shape[0] // unit - 1))
        return index

    def offset(self, n: int, at: "_Place", v: Any) -> PrimExpr:
        """Of element `v` of a vector."""
        index = self._index(n, at, v)
        return index * self.problem.vector + v if self.problem.accesses[n].step == 1 else index

    def load(self, n: int, at: "_Place", into: Buffer, place: tuple[Any, ...] = ()) -> None:
        access = self.problem.accesses[n]
        if access.step == 1 and not access.dense:
            vector = in_register(self._index(n, at))
            _load(into, place, self.inputs[access.source], lambda v: vector * self.problem.vector + v, True)
        else:
            _load(into, place, self.inputs[access.source], lambda v: self.offset(n, at, v), access.step == 1)

    def in_memory(self, reads: Sequence[int]) -> list[int]:
        return [n for n in reads if self.problem.accesses[n].source != POSITION]

    def dtype(self, n: int) -> str:
        return stored_as(self.problem.accesses[n].dtype)

    def evaluate(self, roots: list[int], at: "_Place", v: Any, loaded: Any, known: Any = None) -> list[PrimExpr]:
        """`loaded` has each read's buffer, with the vector's place in it."""

        def read(n: int) -> PrimExpr:
            return loaded[n][0][(*loaded[n][1], v)] if n in loaded else self.offset(n, at, v)

        return self.problem.graph.evaluate(roots, read, known)

    def store(self, at: "_Place", loaded: Any, known: Any = None) -> None:
        """One vector of each output that has the index space's shape."""
        outputs = [(y, o) for y, o in zip(self.outputs, self.problem.graph.outputs, strict=True) if not o.per_row]
        staged = [T.alloc_local(self.problem.vector, y.dtype) for y, _ in outputs]

        def compute(v: PrimExpr) -> None:
            results = self.evaluate([output.step for _, output in outputs], at, v, loaded, known)
            for values, result in zip(staged, results, strict=True):
                _through_scalar(values, v, T.cast(result, "uint8") if result.dtype == "bool" else result)

        _unrolled(self.problem.vector, compute)
        for (y, _), values in zip(outputs, staged, strict=True):
            _store(y, at.vector, values)


@dataclass(frozen=True)
class _Place:
    """Of a vector in the index space."""

    vector: PrimExpr
    """Its number in the whole space."""
    outer: Sequence[PrimExpr]
    column: PrimExpr


def arguments(problem: Problem, shape: Sequence[int], reads: Sequence[tuple[int, Sequence[int]]]) -> list[int]:
    """The launch's scalars, from the index space and each read's offset and strides."""
    sizes = [*shape[:-1]] if problem.length else [*shape[:-1], shape[-1] // problem.vector]
    scalars = [math.prod(sizes), *sizes[1:]]
    for access, (offset, (*strides, step)) in zip(problem.accesses, reads, strict=True):
        if not access.dense:
            unit = problem.vector if access.step == 1 else 1
            scalars += [offset // unit, *(stride // unit for stride in strides if stride)]
            scalars += [step] if access.step is None else []
    return scalars


def fused_map(problem: Problem, loads: int, threads: int) -> PrimFunc:
    """Each thread loads `loads` vectors of every input, and only then computes."""
    if loads < 1 or threads < 1:
        raise InputError(f"loads and threads must be positive, not {loads} and {threads}")
    operands = _Operands(problem)
    reads = operands.in_memory(range(len(problem.accesses)))
    count = operands.count
    by_thread = T.Fragment((threads,), forward_fn=lambda t: (t, 0))

    def locate(vector: PrimExpr) -> _Place:
        """Past the last vector, threads repeat it. Behind a branch, the compiler would put off their loads."""
        vector = in_register(T.min(vector, count - 1))
        *outer, column = operands.unravel(vector)
        return _Place(vector, outer, column)

    def fetch(raw: dict[int, Buffer], k: PrimExpr, vector: PrimExpr) -> None:
        at = locate(vector)
        for n, into in raw.items():
            operands.load(n, at, into, (k,))

    @T.prim_func
    def fused_map() -> None:
        T.annotate_pass_configs(UNCHECKED)
        T.annotate_compile_flags(FLAGS)
        with T.Kernel(T.cast(T.ceildiv(count, loads * threads), "int32"), threads=threads) as block:
            raw = {n: T.alloc_local((loads, problem.vector), operands.dtype(n)) for n in reads}
            for t in T.Parallel(threads, loop_layout=by_thread):
                first = T.cast(block, problem.index) * (loads * threads) + t
                for k in T.unroll(loads):
                    fetch(raw, k, first + k * threads)
                for k in T.unroll(loads):
                    operands.store(locate(first + k * threads), {n: (raw[n], (k,)) for n in reads})

    return operands.as_parameters_of(fused_map)


def fused_rows(problem: Problem, rows: int, lanes: int, hold: bool) -> PrimFunc:
    """`lanes` threads share a row. With `hold` it stays in their registers, and otherwise each pass reads it again."""
    if rows < 1 or lanes < 1 or (rows * lanes) & (rows * lanes - 1):
        raise InputError(f"rows and lanes must be powers of two, not {rows} and {lanes}")
    assert problem.length
    graph, V, operands = problem.graph, problem.vector, _Operands(problem)
    vectors = problem.length // V
    slots = ceil_div(vectors, lanes)
    held = problem.streamed if hold else []
    by_lane = T.Fragment((rows, lanes), forward_fn=lambda i, lane: (i * lanes + lane, 0))
    in_registers = T.Fragment((rows, lanes, slots, V), forward_fn=lambda i, lane, k, v: (i * lanes + lane, k * V + v))

    def locate(block: PrimExpr, i: PrimExpr, column: Any) -> _Place:
        """Past the last row, lanes repeat it: they must reach every barrier, and they store the same values."""
        row = T.min(T.cast(block, problem.index) * rows + i, operands.count - 1)
        return _Place(row * vectors + column, operands.unravel(row), T.cast(column, problem.index))

    @T.macro
    def visit(block: PrimExpr, action: Callable[..., None]) -> None:
        for i, lane in T.Parallel(rows, lanes, loop_layout=by_lane):
            for k in T.unroll(slots) if hold else T.unroll(slots, unroll_factor=4):
                if T.Or(vectors % lanes == 0, k * lanes + lane < vectors):
                    action(locate(block, i, k * lanes + lane), (i, lane, k))

    @T.macro
    def visit_rows(block: PrimExpr, action: Callable[..., None]) -> None:
        for i, lane in T.Parallel(rows, lanes, loop_layout=by_lane):
            if lane == 0:
                action(locate(block, i, 0), (i, lane, 0))

    def body(block: PrimExpr) -> None:
        tiles = {n: T.alloc_fragment((rows, lanes, slots, V), operands.dtype(n)) for n in held}
        parts = {step: T.alloc_fragment((rows, lanes), "float32") for step in graph.reductions}
        totals = {step: T.alloc_fragment(rows, "float32") for step in graph.reductions}
        T.annotate_layout(dict.fromkeys(tiles.values(), in_registers) | dict.fromkeys(parts.values(), by_lane))

        def fetch(at: _Place, slot: tuple[Any, ...]) -> None:
            for n, tile in tiles.items():
                operands.load(n, at, tile, slot)

        def gather(roots: list[int], at: _Place, slot: tuple[Any, ...]) -> tuple[Any, Any]:
            """What the roots need: the reads' vectors, and the row's totals."""
            loaded = {}
            for n in operands.in_memory(graph.reads(roots, totals)):
                loaded[n] = (tiles[n], slot) if n in tiles else (T.alloc_local(V, operands.dtype(n)), ())
                if n not in tiles:
                    operands.load(n, at, loaded[n][0])
            return loaded, {step: total[slot[0]] for step, total in totals.items()}

        def accumulate(steps: list[int], at: _Place, slot: tuple[Any, ...]) -> None:
            terms = [graph.steps[step].args[0] for step in steps]
            needed = gather(terms, at, slot)

            def add(v: PrimExpr) -> None:
                for step, term in zip(steps, operands.evaluate(terms, at, v, *needed), strict=True):
                    part = parts[step][slot[:2]]
                    _assign(parts[step], slot[:2], part + term if graph.steps[step].op == "sum" else T.max(part, term))

            _unrolled(V, add)

        def store_row(at: _Place, slot: tuple[Any, ...]) -> None:
            for y, output in zip(operands.outputs, graph.outputs, strict=True):
                if output.per_row:
                    [result] = operands.evaluate([output.step], at, 0, *gather([output.step], at, slot))
                    _assign(y, (at.vector // vectors,), result)

        whole = [output.step for output in graph.outputs if not output.per_row]
        if tiles:
            visit(block, fetch)
        for steps in graph.passes():
            for step in steps:
                _fill(parts[step], 0 if graph.steps[step].op == "sum" else -T.infinity("float32"))
            visit(block, lambda at, slot, steps=steps: accumulate(steps, at, slot))
            for step in steps:
                (T.reduce_sum if graph.steps[step].op == "sum" else T.reduce_max)(parts[step], totals[step], dim=1)
        if whole:
            visit(block, lambda at, slot: operands.store(at, *gather(whole, at, slot)))
        if len(whole) < len(graph.outputs):
            visit_rows(block, store_row)

    @T.prim_func
    def fused_rows() -> None:
        T.annotate_pass_configs(UNCHECKED)
        T.annotate_compile_flags(FLAGS)
        with T.Kernel(T.cast(T.ceildiv(operands.count, rows), "int32"), threads=rows * lanes) as block:
            body(block)

    return operands.as_parameters_of(fused_rows)


def map_space(target: Target) -> list[Schedule]:
    sizes = (64, 128, 256, 512) if target.cuda else (128, 256)
    return [{"loads": loads, "threads": threads} for threads in sizes for loads in (1, 2, 4)]


def map_default(problem: Problem) -> Schedule:
    """At least 32 bytes in flight for each thread cover the latency of HBM."""
    streams = [n for n in problem.streamed if problem.accesses[n].dense] or problem.streamed[:1]
    dense_bytes = sum(ITEMSIZE[problem.accesses[n].dtype] for n in streams) or 1
    return {"loads": min(8, ceil_div(32, dense_bytes * problem.vector)), "threads": 128}


def _row_schedule(problem: Problem, lanes: int, threads: int) -> Schedule:
    assert problem.length
    fits = problem.streamed_bytes * ceil_div(problem.length, lanes) <= MAX_HELD_BYTES * min(1, 512 / lanes)
    return {"rows": max(1, threads // lanes), "lanes": lanes, "hold": fits}


def rows_space(problem: Problem, target: Target) -> list[Schedule]:
    assert problem.length
    useful = [n for n in (4, 8, 16, 32, 64, 128, 256, 512, 1024) if n == 4 or n * problem.vector <= problem.length]
    held = [_row_schedule(problem, lanes, threads) for lanes in useful[-5:] for threads in (128, 256)]
    return [*held, held[-1] | {"hold": False}]


def rows_default(problem: Problem) -> Schedule:
    """Up to 96 bytes of the row for each lane, and a whole warp for all but the shortest rows."""
    assert problem.length
    size = problem.length * problem.streamed_bytes
    lanes = next((n for n in (4, 8, 16, 32, 64, 128, 256, 512) if size <= n * (96 if n >= 32 else 32)), 512)
    schedule = _row_schedule(problem, lanes, 128)
    return schedule if schedule["hold"] else _row_schedule(problem, 1024, 1024)
