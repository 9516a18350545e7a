"""Compiles a program into the disk cache, unless an intact copy is there."""

import functools
import hashlib
import platform
from pathlib import Path
from typing import Any

import tilelang
from tvm.tirx import PrimFunc

from kernelkit.compiler import cpu, cuda, nvrtc, toolchain
from kernelkit.compiler.artifact import Artifact
from kernelkit.core import cache_folder
from kernelkit.core.errors import CompileError, DoesNotFit, MachineFault, summary
from kernelkit.core.targets import Target


@functools.cache
def compiler_stamp(for_cuda: bool, with_nvrtc: bool = False) -> str:
    own = [
        file.read_text()
        for file in sorted(Path(__file__).parent.glob("cuda*.*" if for_cuda else "cpu*.*"))
        if file.is_file()
    ]
    native = nvrtc.stamp() if with_nvrtc else toolchain.banner(for_cuda)
    return repr((own, native, tilelang.__version__, platform.machine()))


def build(func: PrimFunc, configs: dict[str, Any], target: Target) -> Artifact:
    identity = (func.script(show_meta=True), sorted(configs.items()), target.arch, target.shared_bytes)
    stamp = compiler_stamp(target.cuda, target.cuda and cuda.uses_nvrtc())
    key = hashlib.sha256((repr(identity) + stamp).encode()).hexdigest()[:32]
    artifact = Artifact(cache_folder.folder() / key)
    if not cache_folder.use(artifact.folder):
        try:
            _add(func, configs, target, artifact.folder)
        except OSError as error:
            raise toolchain.disk_fault(error) from error
        cache_folder.tidy_after(artifact.folder)
    return artifact


def _add(func: PrimFunc, configs: dict[str, Any], target: Target, entry: Path) -> None:
    with cache_folder.draft() as draft:
        _compile(func, configs, target, Artifact(draft))
        cache_folder.seal(draft)
        try:
            draft.rename(entry)
        except OSError:
            if not cache_folder.intact(entry):  # Or another process finished the same program first.
                raise


@functools.cache
def _keep_freed_memory() -> None:
    """Lowering takes and frees the same memory again and again, and page faults can be a third of its time.

    Once a block of up to 32 MiB has been freed, glibc keeps twice that much for reuse: see mallopt(3).
    """
    bytes(31 << 20)


def _compile(func: PrimFunc, configs: dict[str, Any], target: Target, into: Artifact) -> None:
    _keep_freed_memory()
    try:
        (cuda if target.cuda else cpu).build(func, configs, target, into)
    except (DoesNotFit, MachineFault, OSError):
        raise
    except Exception as error:
        if not into.folder.exists():
            raise MachineFault("the cache was cleared while a program was being compiled into it") from error
        toolchain.require_sound_machine(error, target, compiler_ran=into.source.exists())
        if isinstance(error, CompileError):
            raise
        raise CompileError(
            f"{func.attrs['global_symbol']} does not compile for {target.arch}: {summary(error)}"
        ) from error
