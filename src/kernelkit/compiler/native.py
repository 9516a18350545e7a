"""The functions of calls.cc, which is compiled on first use."""

import contextlib
import functools
import hashlib
import platform
import shutil
import tempfile
from pathlib import Path

import tvm_ffi
from tvm_ffi import libinfo

from kernelkit.compiler import cpu
from kernelkit.compiler.artifact import run_compiler
from kernelkit.core import cache_folder
from kernelkit.core.errors import CompileError, MachineFault

SOURCE = Path(__file__).with_name("calls.cc")


@functools.cache
def load() -> tvm_ffi.Module:
    identity = (SOURCE.read_text(), tvm_ffi.__version__, platform.machine())
    library = cache_folder.folder() / f"calls-{hashlib.sha256(repr(identity).encode()).hexdigest()[:32]}.so"
    if cache_folder.use(library):
        return tvm_ffi.load_module(str(library))
    folders = (libinfo.find_include_path(), libinfo.find_dlpack_include_path())
    includes = [f"-I{folder}" for folder in folders]
    try:
        with tempfile.TemporaryDirectory() as folder:
            built = Path(folder, library.name)
            run_compiler(cpu.toolchain(), "-O2", "-std=c++17", "-fPIC", "-shared", *includes, SOURCE, "-o", built)
            with contextlib.suppress(OSError):  # A cache that holds the programs need not be writable.
                _keep(built, library)
                built = library
            return tvm_ffi.load_module(str(built))
    except (CompileError, OSError) as error:  # The source is ours, so no program or schedule is to blame.
        raise MachineFault(f"kernelkit's launcher does not compile: {error}") from error


def _keep(built: Path, library: Path) -> None:
    with cache_folder.draft() as draft:
        Path(shutil.copy(built, draft)).replace(library)
    cache_folder.seal(library)


@functools.cache
def native(name: str) -> tvm_ffi.Function:
    function = load()[name]
    function.release_gil = False  # None of them waits, and releasing it is a good part of a call's time.
    return function
