"""The ops that exist: those of `specs/<family>/*.yaml`, in the user's folder and then in the library."""

import functools
import re
import warnings
from pathlib import Path

from kernelkit import paths
from kernelkit.errors import InputError, SpecError, require_type, unknown
from kernelkit.spec.document import MAX_BYTES
from kernelkit.spec.loader import SHAPES, load_file, load_spec, own_root
from kernelkit.spec.problem import Spec


def files(root: Path) -> list[Path]:
    return sorted(path for path in root.glob("specs/*/[!.]*") if path.suffix in (".yaml", ".yml") and path.is_file())


def specs() -> dict[str, Spec]:
    """Every op by name. A file that cannot be loaded gets a warning."""
    found: dict[str, Spec] = {}
    for path in (path for root in paths.roots() for path in files(root)):
        try:
            found |= {spec.name: spec for spec in _ops(path) if spec.name not in found}
        except SpecError as error:
            warnings.warn(f"ops are left out: {error}", stacklevel=2)
    return found


def find(name: str) -> Spec:
    """Parses only the files that can declare the op. If one of those is broken, that is the error."""
    require_type("an op's name", name, str, "text")
    as_key = re.compile(rf"""\bops["']?\s*:.*[\s{{,]["']?{re.escape(name)}["']?\s*[:,}}]""".encode(), re.DOTALL)
    for root in paths.roots():
        likely = [path for path in files(root) if path.stem == name or as_key.search(_head(path))]
        found = [spec for path in likely for spec in _ops(path) if spec.name == name]
        if len(found) > 1:
            raise SpecError(found[1].path, None, f"op {name!r} is also declared in {found[0].path}")
        if found:
            return found[0]
    if name not in (known := specs()):
        raise InputError(unknown("op", name, known))
    return known[name]


def find_or_load(op: str, model: str | None = None) -> Spec:
    """An op's name, or the path of a spec or problem file."""
    if op.endswith((".yaml", ".yml", ".py")) or "/" in op:
        return load_spec(op, model)
    if model:
        raise InputError(f"a model goes with a spec file, not with the op {op!r}")
    return find(op)


def _head(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            return file.read(MAX_BYTES)
    except OSError:
        return b""


def _ops(path: Path) -> tuple[Spec, ...]:
    sources = (path, own_root(path) / "specs" / SHAPES, paths.LIBRARY / "specs" / SHAPES)
    return _parsed(path, tuple((s.st_mtime_ns, s.st_size) for s in map(Path.stat, filter(Path.exists, sources))))


@functools.lru_cache(maxsize=1024)
def _parsed(path: Path, stamp: object) -> tuple[Spec, ...]:
    return tuple(spec for spec in load_file(path) if spec.op)
