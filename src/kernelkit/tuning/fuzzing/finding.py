"""What `kk.fuzz` returns, and the code that reproduces a failure."""

import ast
import html
import inspect
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import pandas as pd

from kernelkit.core.schedules import Schedule
from kernelkit.measure.checking.verdict import Verdict
from kernelkit.spec.cases import Case
from kernelkit.tuning.fuzzing.layouts import LAYOUTS

KEPT: list[Any] = []
"""What a finding's code needs, and no global variable of the caller's holds."""
_ASSIGNED = {"failing", "function", "verdict", *LAYOUTS}
"""The code gives these names other values."""
_CAVEATS = {
    "crashed": "It may end this process, or spoil its CUDA context.",
    "timeout": "It may never return.",
}


@dataclass(frozen=True, repr=False, eq=False)
class Finding:
    """The smallest failure that fuzzing found. It is true if there was none."""

    table: pd.DataFrame
    """A row for each trial, with its `dims`, `schedule`, `layouts`, `status` and `reason`."""
    case: Case | None = None
    """The smallest case that was seen to fail."""
    schedule: Schedule | None = None
    """Its schedule, or None where an op chose its own."""
    layouts: dict[str, str] = field(default_factory=dict)
    """The inputs that were passed as views, each with its kind of view."""
    status: str = "ok"
    """`ok`, or how it failed."""
    reason: str = ""
    """The cause of the failure."""
    verdict: Verdict | None = None
    """The failed check, with its map of the errors. None if the worker was lost."""
    code: str = ""
    """A cell that reproduces the failure under your variables' names, and leaves a `verdict` with its tensors."""
    warning: str = ""
    """Why finding nothing says little: other sizes were tried, but only the case's own could be checked."""

    def __bool__(self) -> bool:
        return self.case is None

    def __repr__(self) -> str:
        if self.case is None:
            counts = ", ".join(f"{count} {status}" for status, count in self.table["status"].value_counts().items())
            found = f"nothing found in {len(self.table)} trials: {counts}"
            return f"ONE SIZE ONLY, {found}\n{self.warning}" if self.warning else found
        parts = [self.case.id, self.schedule, *(f"{name} {layout}" for name, layout in self.layouts.items())]
        return f"FOUND at {', '.join(str(part) for part in parts if part)}: {self.reason}\n\n{self.code}"

    def _repr_html_(self) -> str:
        return f'<pre style="white-space: pre-wrap">{html.escape(repr(self))}</pre>'


class _Names:
    """Writes values as code: as literals, as the caller's global variables, or as items of `KEPT`."""

    def __init__(self, scope: Mapping[str, Any]) -> None:
        self.scope, self.imports = scope, {"import kernelkit as kk"}

    def __call__(self, value: Any) -> str:
        if isinstance(value, dict):
            return "{" + ", ".join(f"{self(key)}: {self(item)}" for key, item in value.items()) + "}"
        if _is_literal(value):
            return repr(value)
        names = (name for name, held in self.scope.items() if held is value)
        if name := next((name for name in names if name[0] != "_" and name not in _ASSIGNED), None):
            module = self.scope.get("__name__", "__main__")
            if module != "__main__" and module in sys.modules and module.replace(".", "_").isidentifier():
                self.imports.add(f"from {module} import {name}")
            return name
        if not any(held is value for held in KEPT):
            KEPT.append(value)
        self.imports.add(f"from {__name__} import KEPT")
        return f"KEPT[{[id(held) for held in KEPT].index(id(value))}]"

    def keywords(self, **values: Any) -> str:
        return "".join(f", {name}={self(value)}" for name, value in values.items() if value is not None)


def _is_literal(value: Any) -> bool:
    try:
        return isinstance(value, str | int | float | tuple | list | None) and ast.literal_eval(repr(value)) == value
    except (ValueError, SyntaxError):
        return False


def _case_code(given: Case, failing: Case, dims: Mapping[str, int], text: _Names) -> str:
    if not given.kernel_map or given.forward or given.fused:
        return text(given) + (f".resize({text.keywords(**dims).removeprefix(', ')})" if dims else "")
    params = [operand.name for operand in failing.operands] if failing.suffix else None
    values = text.keywords(params=params, **failing.dims, **failing.options)
    return f"kk.op({failing.op!r}).case({failing.dtype!r}{values})"


def code_of(
    found: Finding,
    given: Case,
    dims: Mapping[str, int],
    building: Mapping[str, Any] | None,
    checking: Mapping[str, Any],
    scope: Mapping[str, Any],
) -> str:
    """`building` has the keywords of `kk.build`, or is None for an op; `checking` has those of `kk.check`."""
    assert found.case
    text = _Names(scope)
    lines = [f"failing = {_case_code(given, found.case, dims, text)}"]
    schedule = text.keywords(schedule=found.schedule)
    if building is None and given.fused:
        lines.append(f"function = lambda *xs: failing.fused(*xs{schedule})")
    elif building is None:
        lines.append(f"function = kk.op({given.op!r}).for_case(failing{schedule})")
    else:
        lines.append(f"function = kk.build(failing, {text(found.schedule)}{text.keywords(**building)})")
    called, definitions = "function", []
    if found.layouts:
        text.imports.add("import torch")
        definitions = [inspect.getsource(LAYOUTS[layout]) for layout in sorted(set(found.layouts.values()))]
        names = [operand.name for operand in given.operands]
        inputs = [f"{found.layouts[n]}(xs[{i}])" if n in found.layouts else f"xs[{i}]" for i, n in enumerate(names)]
        called = f"lambda *xs: function({', '.join(inputs)})"
    if found.verdict is None and "compute-sanitizer" in found.reason:
        lines.append("# Run this under compute-sanitizer, with PYTORCH_NO_CUDA_MEMORY_CACHING=1.")
        lines.append(f"({called})(*failing.inputs({checking['device']!r}))")
    else:
        if found.status in _CAVEATS:
            lines.append(f"# {_CAVEATS[found.status]}")
        lines += [f"verdict = kk.check({called}, failing{text.keywords(**checking)})", "verdict"]
    if any("KEPT[" in line for line in lines):
        lines.insert(0, "# KEPT holds what was fuzzed. After a fix, put the new version in its place.")
    imports = sorted(text.imports, key=lambda line: (line.startswith("from"), line))
    return "\n".join([*imports, "", *definitions, *lines]) + "\n"
