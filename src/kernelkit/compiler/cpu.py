"""Runs a GPU tile program on the CPU, through TileLang's C target.

That target knows no shared memory, fragments, bfloat16, FP8 or scans, so the program is rewritten first.
Every workaround here is specific to TileLang 0.1.16.
"""

import ctypes
import json
import math
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tilelang import tvm
from tilelang.contrib.cc import get_cplus_compiler
from tilelang.engine.lower import create_backend_context, device_codegen_without_compile, lower_to_host_device_ir
from tvm import tirx

from kernelkit.compiler import cpu_fp8, cpu_print, cpu_threads
from kernelkit.compiler.artifact import Artifact, Launch, run_compiler
from kernelkit.compiler.signature import Signature, tiles
from kernelkit.core.errors import CompileError, DoesNotFit
from kernelkit.core.targets import Target

HEADER = Path(__file__).with_name("cpu.h")
_C_NAMES = {"float16": "half", "float64": "double"}
_SCALARS: dict[str, Any] = {"float32": ctypes.c_float, "float64": ctypes.c_double, "bool": ctypes.c_bool}
_LIBM = ("fabs", "fmod", "acos", "acosh", "asin", "asinh", "atan", "atanh", "cosh", "sinh", "tan", "log1p", "exp10")
"""The C target has no rule for these."""
_GPU_ONLY = re.compile(r"float[468]_\w+|u?int[24]|custom.*")
_BLOCK_ONLY = ("tirx.tvm_storage_sync", "tl.no_set_max_nreg", "tl.annotate_producer_reg", "tl.annotate_consumer_reg")
_VECTOR_PASSES = ("tl.DecoupleTypeCast", "tl.LegalizeVectorizedLoop")
"""They would warn about each loop that they cannot help."""
_TIDYING_PASSES = ("tirx.Simplify", "tirx.RemoveNoOp", "s_tir.HoistIfThenElse", "s_tir.RenormalizeSplitPattern")
"""They take a quarter of the lowering's time, for work that the C++ compiler does again."""


def toolchain() -> str:
    compiler = get_cplus_compiler()
    if compiler is None:
        raise CompileError("no C++ compiler was found; install g++ or clang++, or set CXX")
    return str(compiler)


def _serialize(func: tirx.PrimFunc) -> tuple[tirx.PrimFunc, set[str], str | None]:
    """Makes tiles local and loops serial. Also returns the dtypes in use, and the one that stands in for bfloat16."""
    graph = json.loads(tvm.ir.save_json(func))
    nodes = [node for node in graph["nodes"] if isinstance(node.get("data"), dict)]
    used = {str(node["data"].get("dtype")) for node in nodes}
    if lacking := sorted(filter(_GPU_ONLY.fullmatch, used - cpu_fp8.FORMATS.keys())):
        raise CompileError(
            f"{func.attrs['global_symbol']} uses the dtype {lacking[0]}, which the CPU does not have: its narrow types "
            "are float8_e4m3fn, float8_e5m2, int8 and uint8. Run it on a GPU, or pass the packed bytes as uint8"
        )
    alias = next((name for name in _C_NAMES if name not in used), None) if "bfloat16" in used else None
    if "bfloat16" in used and alias is None:
        raise CompileError("on the CPU, one program cannot mix bfloat16, float16 and float64")
    for node in nodes:
        if node["data"].get("dtype") == "bfloat16":
            node["data"]["dtype"] = alias
        if node["type"] == "tirx.For" and node["data"]["kind"] in (tirx.ForKind.PARALLEL, tirx.ForKind.VECTORIZED):
            node["data"]["kind"] = int(tirx.ForKind.SERIAL)
    for node in graph["nodes"]:
        if node["type"] == "ffi.String" and node["data"] in ("shared", "shared.dyn", "local.fragment"):
            node["data"] = "local"
        elif node["type"] == "ffi.String" and node["data"] in ("layout_map", "parallel_loop_layout"):
            node["data"] = "unused_layout"  # Layouts place elements on threads and banks, and there are none.
    return tvm.ir.load_json(json.dumps(graph)), used, alias


def _nested(loops: list[tirx.Var], extents: Any, body: tirx.Stmt) -> tirx.Stmt:
    for loop, extent in reversed(list(zip(loops, extents, strict=True))):
        body = tirx.For(loop, 0, extent, tirx.ForKind.SERIAL, body)
    return body


def _scan_loops(call: tirx.Call) -> tirx.Stmt:
    source, result = (region.args[0] for region in call.args[:2])
    extents, axis, reverse = call.args[0].args[2:], int(call.args[2]), bool(call.args[3])
    loops = [tirx.Var(f"scan{i}", "int32") for i in range(len(extents))]

    def at(origin: tirx.BufferLoad, back: int = 0) -> list[tirx.PrimExpr]:
        step = extents[axis] - 1 - loops[axis] + back if reverse else loops[axis] - back
        return [start + (step if i == axis else loops[i]) for i, start in enumerate(origin.indices)]

    value, before = source.buffer[tuple(at(source))], result.buffer[tuple(at(result, 1))]
    merged = before + value if call.op.name.endswith("cumsum") else tirx.max(before, value)
    first, later = (tirx.BufferStore(result.buffer, new, at(result)) for new in (value, merged))
    return _nested(loops, extents, tirx.IfThenElse(loops[axis] == 0, first, later))


def _added_sum(call: tirx.Call) -> tirx.Stmt:
    """A GPU sums a tile by itself and then adds that. Term by term, a long running sum would lose digits."""
    source, result, kind, axis = call.args[:4]
    origin, extents = result.args[0], result.args[2:]
    part = tirx.decl_buffer(extents, origin.dtype, "tile_sum", scope="local")
    into = tirx.Call(result.dtype, result.op, [part[(0,) * len(extents)], *result.args[1:]])
    summed = tirx.Call(call.dtype, call.op, [source, into, kind, axis, tirx.const(True)])
    loops = [tirx.Var(f"sum{i}", "int32") for i in range(len(extents))]
    at = [start + loop for start, loop in zip(origin.indices, loops, strict=True)]
    added = tirx.BufferStore(origin.buffer, origin.buffer[tuple(at)] + part[tuple(loops)], at)
    return tirx.SeqStmt([tirx.AllocBuffer(part), tirx.Evaluate(summed), _nested(loops, extents, added)])


def _replace(node: Any) -> Any:
    if isinstance(node, tirx.AttrStmt):
        return node.body if node.attr_key == "threadblock_swizzle_pattern" else None
    call = node.value if isinstance(node, tirx.Evaluate) else node
    name = getattr(getattr(call, "op", None), "name", "")
    if isinstance(node, tirx.Evaluate):
        if name in ("tl.tileop.cumsum", "tl.tileop.cummax"):
            return _scan_loops(call)
        if name == "tl.tileop.reduce" and call.args[2].value in ("sum", "abssum") and not call.args[4].value:
            return _added_sum(call)
        return tirx.Evaluate(0) if name.startswith(_BLOCK_ONLY) else None
    if name == "tl.fast_rcp":
        return 1 / call.args[0]
    exact = name.replace("tl.__", "tirx.")  # The GPU's approximations, such as T.__exp.
    if (function := exact.removeprefix("tirx.")) in _LIBM and call.dtype in ("float16", "float32", "float64"):
        wide, suffix = ("float64", "") if call.dtype == "float64" else ("float32", "f")
        arguments = (arg.astype(wide) for arg in call.args)
        return tirx.call_pure_extern(wide, function + suffix, *arguments).astype(call.dtype)
    halves = bool(call.args) and all(str(getattr(arg, "dtype", "")) == "float16" for arg in call.args)
    if exact.startswith("tirx.") and (exact != name or (halves and call.dtype == "float16")):
        return tirx.call_intrin("float32", exact, *(arg.astype("float32") for arg in call.args)).astype(call.dtype)
    return None


def _with_all_digits(constant: tirx.FloatImm) -> tirx.PrimExpr | None:
    """The C target prints seven. The C++ compiler folds this call."""
    dtype, value = str(constant.dtype), constant.value
    if dtype not in ("float32", "float64") or not math.isfinite(value) or float(f"{value:e}") == value:
        return None
    fraction, exponent = math.frexp(value)
    whole = tirx.const(int(fraction * 2**53), "int64")
    return tirx.call_pure_extern("float64", "scaled_whole", whole, exponent - 53).astype(dtype)


@tvm.ir.instrument.pass_instrument
class _NeededPasses:
    def should_run(self, module: Any, info: Any) -> bool:
        return info.name not in _VECTOR_PASSES + _TIDYING_PASSES


def _lower(func: tirx.PrimFunc, configs: dict[str, Any], has_fp8: bool) -> tuple[tvm.IRModule, str]:
    """The launched functions, and their C source."""
    c = tvm.target.Target("c")
    scalar = configs | {"tirx.disable_vectorize": True}
    with tvm.transform.PassContext(opt_level=3, config=scalar, instruments=[_NeededPasses()]), c:
        context = create_backend_context(c, c, "auto")
        module = lower_to_host_device_ir(func, context)[1]
        module = cpu_fp8.as_bytes(module) if has_fp8 else module
        for name, launched in module.functions_items():
            body = tirx.stmt_functor.ir_transform(launched.body, None, _with_all_digits, ["ir.FloatImm"])
            module[name] = launched.with_body(body)
        return module, device_codegen_without_compile(module, context).inspect_source()


def build(func: tirx.PrimFunc, configs: dict[str, Any], target: Target, into: Artifact) -> None:
    stack = sum(tile.nbytes for tile in tiles(func))
    if stack > target.shared_bytes:
        raise DoesNotFit(f"its tiles need {stack:,} bytes of stack; the limit on the CPU is {target.shared_bytes:,}")
    func, threads = cpu_threads.prepare(cpu_print.prepare(func), configs)
    func, dtypes, alias = _serialize(func)
    kinds = ["tirx.AttrStmt", "tirx.Evaluate", "tirx.Call"]
    func = func.with_body(tirx.stmt_functor.ir_transform(func.body, None, _replace, kinds))
    module, source = _lower(func, configs, has_fp8=bool(dtypes & cpu_fp8.FORMATS.keys()))
    source = cpu_print.undeclared(source)
    if alias:  # Not in the text that T.print shows.
        source = re.sub(rf'("(?:\\.|[^"\\])*")|\b{_C_NAMES[alias]}\b', lambda found: found[1] or "bfloat16", source)
    source = re.sub(r"(?m)^( *)(half|bfloat16) (\w+) = (.*);", r"\1\2 \3 = \2(\4);", source)
    header = HEADER.read_text()
    if threads:
        source, header = cpu_threads.as_coroutines(source, threads), header + cpu_threads.HEADER.read_text()
    into.source.write_text(source.replace("#include <tl_templates/cpp/common.h>", header))
    # Never -ffast-math: it breaks isnan, and makes the whole process flush denormals.
    flags = ["-O2", "-ftree-vectorize", "-fno-math-errno", "-fwrapv", "-fno-strict-aliasing", "-w"]
    flags += ["-std=c++20", "-ffp-contract=off"] if threads else ["-std=c++17"]
    run_compiler(toolchain(), *flags, "-fPIC", "-shared", into.source, "-o", into.library)
    functions = [(name.name_hint, function.params) for name, function in module.functions.items()]
    functions.sort(key=lambda pair: (len(pair[0]), pair[0]))  # Launch order: kernel, kernel_1, ..., kernel_10.
    into.record([Launch(name, [param.name for param in params], [], []) for name, params in functions])


def load(artifact: Artifact, signature: Signature) -> Callable[..., None]:
    library = ctypes.CDLL(str(artifact.library))
    calls = [(getattr(library, launch.name), launch.params) for launch in artifact.launches]
    kinds = {name: _SCALARS.get(dtype) or getattr(ctypes, f"c_{dtype}") for name, dtype in signature.scalars.items()}

    def launch(*args: Any) -> None:
        values = {name: kinds[name](value) for name, value in signature.match(args).items()}
        for param, arg in zip(signature.params, args, strict=True):
            if param.shape is not None:
                values[param.name] = ctypes.c_void_p(arg.data_ptr())
        for function, names in calls:
            function(*(values[name] for name in names))

    return launch
