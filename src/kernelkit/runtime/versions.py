"""Keeps each op in step with the user's files."""

import functools
import os
from pathlib import Path
from typing import Any

from kernelkit.core import paths, sources
from kernelkit.core.targets import CPU
from kernelkit.runtime import lookup, spans
from kernelkit.runtime.arguments import Inputs
from kernelkit.runtime.backward import backward_digest, backward_of
from kernelkit.runtime.dispatch import Dispatcher
from kernelkit.runtime.registration import register
from kernelkit.spec import Spec, registry
from kernelkit.spec.cases import Case
from kernelkit.spec.loader import SHAPES, own_root


def _stamps(files: list[str]) -> list[tuple[int, int] | None]:
    found: list[tuple[int, int] | None] = []
    for file in files:
        try:
            status = os.stat(file)
            found.append((status.st_mtime_ns, status.st_size))
        except OSError:
            found.append(None)
    return found


class LiveOp:
    """The op of one name as one project sees it. An edit gives it a new `Dispatcher`, and so new plans."""

    def __init__(self, name: str, root: Path) -> None:
        self.name = name
        self.root = root
        self.own_files: list[str] = []
        """The spec and kernel files, where they are the user's."""
        self._state: Any = None
        self._spec: Spec | None = None
        self._digest: str | None = None
        self.refresh()

    def _project_state(self) -> Any:
        if self.root == paths.LIBRARY:
            return ()
        files = [str(file) for file in (*registry.files(self.root), self.root / "specs" / SHAPES)]
        return files, _stamps(files), sources.notice_edits()

    def refresh(self) -> None:
        """Any edit in the project counts, since an op may be made of others."""
        checks = lookup.rechecks
        if (state := self._project_state()) != self._state:
            self.use(Dispatcher(registry.find(self.name, self.root)))
            self._state = state
        self._checks = checks
        self._own_stamps = _stamps(self.own_files)

    def use(self, dispatcher: Dispatcher) -> None:
        spec = dispatcher.spec
        assert spec.op
        self.dispatcher = dispatcher
        self.backward = functools.cache(lambda: backward_of(spec))
        digest = backward_digest(spec)
        if spec is not self._spec or digest != self._digest:
            self._spec, self._digest = spec, digest
            # As plain data, since torch.compile cannot trace into the spec.
            self.tensors = tuple(spec.inputs)
            self.defaults = dict(spec.op.options)
            self.options = set(self.defaults)
            self.takes_dtype = spec.takes_dtype
            self.mutated = [i for i, name in enumerate(spec.inputs) if name in spec.op.mutates]
            self.tracked = bool(self.mutated) and "untracked_writes" not in spec.op.capabilities
            self.registered = register(spec, self.call, lambda: self.backward(), digest)
        places = [entry.rpartition(":")[0] for entry in dispatcher.entries.values()]
        own = own_root(spec.path) != paths.LIBRARY
        self.own_files = [str(spec.path), *{place for place in places if place.endswith(".py")}] if own else []

    def refresh_if_saved(self) -> None:
        if _stamps(self.own_files) != self._own_stamps:
            self.refresh()

    def call(self, tensors: Inputs, knobs: Any, options: dict[str, Any]) -> Any:
        if self._checks != lookup.rechecks:
            self.refresh()
        if spans.is_wanted():
            return self._spanned(tensors, knobs, options)
        return self.dispatcher.call(tensors, knobs, options)

    def _spanned(self, tensors: Inputs, knobs: Any, options: dict[str, Any]) -> Any:
        """Apart from `call`, where a closure would cost every call the cells for its variables."""
        make_case = functools.partial(self.case_of, **options)
        return spans.spanned(self.name, lambda *given: self.dispatcher.call(given, knobs, options), tensors, make_case)

    def case_of(self, *tensors: Any, **options: Any) -> Case | None:
        """With the dims of a call on these meta tensors. None if the adapter serves it with another program."""
        if (key := self.dispatcher.key(tensors, options, CPU)) is None:
            return None
        given = [operand.name for operand in key.operands]
        return self.dispatcher.spec.case(key.dtype, params=given, **key.dims, **key.options)


live_op = functools.cache(LiveOp)
