"""The functions of calls.cc, which is compiled on first use."""

import contextlib
import functools
import hashlib
import platform
import tempfile
from pathlib import Path

import tilelang
import tvm_ffi
from tvm_ffi import libinfo

from kernelkit import paths
from kernelkit.compiler import cpu
from kernelkit.compiler.artifact import run_compiler

SOURCE, HEADER = (Path(__file__).with_name(name) for name in ("calls.cc", "graphs.h"))


@functools.cache
def _module() -> tvm_ffi.Module:
    identity = (SOURCE.read_text(), HEADER.read_text(), tvm_ffi.__version__, tilelang.__version__, platform.machine())
    library = paths.cache() / "programs" / f"calls-{hashlib.sha256(repr(identity).encode()).hexdigest()[:32]}.so"
    if library.exists():
        return tvm_ffi.load_module(str(library))
    folders = (libinfo.find_include_path(), libinfo.find_dlpack_include_path(), tilelang.env.TILELANG_TEMPLATE_PATH)
    includes = [f"-I{folder}" for folder in folders]
    with tempfile.TemporaryDirectory() as folder:
        built = Path(folder, library.name)
        run_compiler(cpu.toolchain(), "-O2", "-std=c++17", "-fPIC", "-shared", *includes, SOURCE, "-ldl", "-o", built)
        with contextlib.suppress(OSError):  # A cache that holds the programs need not be writable.
            paths.write_atomically(library, built.read_bytes())
            built = library
        return tvm_ffi.load_module(str(built))


@functools.cache
def native(name: str) -> tvm_ffi.Function:
    return _module()[name]
