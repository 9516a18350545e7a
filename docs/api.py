"""Writes the API reference from the docstrings of the public names. `make docs` runs it."""

import ast
import inspect
import itertools
import sys
from collections.abc import Iterator
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

import kernelkit as kk

OPENING = """\
# API reference

<!-- Generated from the docstrings: make docs -->

Every public name, after `import kernelkit as kk`, and then the objects that they return. Other modules and members may
change between versions. The [README](../README.md#the-manual) lists the pages that show them at work."""

# Each heading's class, where a user gets one, and its public members.
OBJECTS = {
    "Account": (
        "analysis.diagnosing.account:Account", "`kk.diagnose`", "table predicted blocks stamp_overhead figure timeline",
    ),
    "Audit": (
        "analysis.policy.verdicts:Audit", "`kk.policy.audit`, `enforce` and `lint_rules`",
        "status verdicts violations gaps notes",
    ),
    "Case": (
        "spec.cases:Case", "`kk.case`, and the `case` method of an op or a spec",
        "id op dtype dims options operands flop mem_bytes estimated reference inputs weights resize backward",
    ),
    "Change": ("reporting.compare:Change", "`kk.compare`", "table blocking counts figure"),
    "Choice": ("runtime.plan:Choice", "`op.explain`", "schedule source key fingerprint"),
    "Description": (
        "analysis.describing.record:Description", "`kk.describe`",
        "findings notes launches operation kernel schedule hardware bound source ptx compare to_json",
    ),
    "Explorer": ("app.explorer.app:Explorer", "`kk.explore`", "case schedule history load sweep wait close"),
    "Finding": (
        "tuning.fuzzing.finding:Finding", "`kk.fuzz`",
        "case schedule layouts status reason verdict code table warning",
    ),
    "Fused op": ("runtime.fusing.fused:Fused", "`kk.fuse`", "case explain prepare"),
    "Limits": (
        "measure.limits:Limits", "`kk.limits`", "time_us bound intensity ridge peak_tflops peak_gbps hardware ceiling",
    ),
    "Op": ("runtime.operator:Operator", "`kk.op`", "case cases explain prepare stages spec"),
    "Spec": ("spec.problem:Spec", "`kk.load_spec` and `op.spec`", "name categories nearest case cases"),
    "Use": ("runtime.using.mode:Use", "`kk.use`", "table"),
    "Verdict": (
        "measure.checking.verdict:Verdict", "`kk.check`",
        "reason error_ratio worst rounds inputs outputs truths figure error_map exception tolerance truth_dtype "
        "spec_verdict",
    ),
}  # fmt: skip


def docstring(item: Any) -> str:
    """That of its source. A dataclass's `__doc__` would hide that it has none."""
    if not (text := ast.get_docstring(definition(item))):
        raise ValueError(f"{item} is public, and needs a docstring")
    return text


def definition(item: Any) -> Any:
    source = inspect.getsource(item)
    if inspect.ismodule(item):
        return ast.parse(source)
    return ast.parse(f"if 1:\n{source}").body[0].body[0] if source[0] == " " else ast.parse(source).body[0]


def field_docstrings(owner: type) -> dict[str, str]:
    return {
        field.target.id: inspect.cleandoc(text.value.value)
        for field, text in itertools.pairwise(definition(owner).body)
        if isinstance(field, ast.AnnAssign) and isinstance(text, ast.Expr)
    }


def call(name: str, function: Any) -> str:
    """Its parameters with their defaults. The types would double the length."""
    parameters = [
        parameter.replace(annotation=parameter.empty)
        for parameter in inspect.signature(function).parameters.values()
        if parameter.name != "self" and not parameter.name.startswith("_")
    ]
    return f"{name}{inspect.Signature(parameters)}".replace("'", '"')


def table(rows: dict[str, str]) -> str:
    lines = (f"| `{name}` | {' '.join(text.split())} |" for name, text in rows.items())
    return "\n".join(["| Member | Meaning |", "|---|---|", *lines])


def members(owner: Any, names: list[str]) -> str:
    rows = {}
    for name in names:
        member = getattr(owner, name, None)
        if isinstance(member, property):
            rows[name] = docstring(member.fget)
        elif inspect.isclass(member):
            rows[name] = docstring(member)
        elif callable(member):
            rows[call(name, member)] = docstring(member)
        else:
            rows[name] = field_docstrings(owner)[name]
    return table(rows)


def entry(name: str) -> Iterator[str]:
    item = getattr(kk, name)
    yield f"### `kk.{name}`"
    if inspect.isfunction(item) or name == "Kernel":
        yield f"`{call(f'kk.{name}', item)}`"
    text = docstring(item).removeprefix(f"`kk.{name}`: ")
    yield text[0].upper() + text[1:]
    if inspect.ismodule(item):
        yield members(item, sorted(item.__all__, key=str.lower))
    elif name == "Kernel":
        yield members(item, [field for field in field_docstrings(item) if not field.startswith("_")])


def page() -> str:
    names = sorted(kk.__all__, key=str.lower)
    parts = [OPENING, "## Functions and modules", " · ".join(f"[{name}](#kk{name.lower()})" for name in names)]
    for name in names:
        parts += entry(name)
    parts += ["## Objects", " · ".join(f"[{name}](#{name.lower().replace(' ', '-')})" for name in OBJECTS)]
    for heading, (home, source, public) in OBJECTS.items():
        owner = resolve_name(f"kernelkit.{home}")
        parts += [f"### {heading}", f"{docstring(owner)} Returned by {source}.", members(owner, public.split())]
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    Path(sys.argv[1]).write_text(page(), encoding="utf-8")
