"""Where kernelkit finds its specs, workloads and notebooks, and where it keeps its own files."""

import hashlib
import os
import sys
import tempfile
from pathlib import Path
from types import ModuleType

import cloudpickle
import platformdirs

from kernelkit.errors import InputError, SpecError, summary

PACKAGE = Path(__file__).resolve().parent
# A wheel carries the three folders inside the package; a checkout has them at its top.
LIBRARY = PACKAGE / "library" if (PACKAGE / "library").is_dir() else PACKAGE.parent.parent


def home() -> Path:
    """Holds sweep winners and measured ceilings."""
    return Path(os.environ.get("KERNELKIT_HOME") or platformdirs.user_data_dir("kernelkit")).expanduser()


def cache() -> Path:
    """Holds compiled programs, and may be deleted at any time."""
    return Path(os.environ.get("KERNELKIT_CACHE") or platformdirs.user_cache_dir("kernelkit")).expanduser()


def roots() -> list[Path]:
    """The user's own folder, if the working directory is in one, and then the shipped library."""
    here = Path.cwd().resolve()
    own = next((p for p in (here, *here.parents) if (p / "specs").is_dir() and (p / "workloads").is_dir()), LIBRARY)
    return list(dict.fromkeys([own, LIBRARY]))


def find(relative: str) -> Path | None:
    return next((root / relative for root in roots() if (root / relative).exists()), None)


def make_folder(folder: Path) -> Path:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"cannot use {folder} as a folder: {error.strerror}") from None
    return folder


def write_atomically(path: Path, text: str | bytes) -> None:
    """Readers see the old file or the new one, never a part."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        draft = Path(folder, path.name)
        draft.write_bytes(text.encode() if isinstance(text, str) else text)
        draft.replace(path)


def load_module(path: str | Path) -> ModuleType:
    """Executes a Python file, once for each content that it has had."""
    path = Path(path).resolve()
    try:
        source = path.read_bytes()
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    name = "kernelkit_file_" + hashlib.sha256(bytes(path) + source).hexdigest()[:16]
    if name in sys.modules:
        return sys.modules[name]
    module = sys.modules[name] = ModuleType(name)
    module.__file__ = str(path)
    sys.path.insert(0, str(path.parent))  # As for a script, its neighbours can be imported.
    try:
        exec(compile(source, str(path), "exec", dont_inherit=True), vars(module))
    except Exception as error:
        del sys.modules[name]
        raise SpecError(path, getattr(error, "lineno", None), f"running it raised {summary(error)}") from error
    finally:
        sys.path.remove(str(path.parent))
    cloudpickle.register_pickle_by_value(module)  # A worker cannot import it by name.
    return module
