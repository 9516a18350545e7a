"""`kk.latex`: a results table as one booktabs `tabular`."""

import math
import re
import unicodedata
from collections.abc import Sequence
from typing import Any

import pandas as pd

from kernelkit.core.errors import InputError
from kernelkit.reporting.figures.rows import flop_unit, prepare, remarks
from kernelkit.reporting.series import (
    by_merit,
    distinctions,
    follower_note,
    followers,
    last_runs,
    level_name,
    levels,
    lower_is_better,
    require_measure,
    variables,
)

UNITS = {"time_us": "Time (µs)", "gbps": "GB/s", "sol": "Share of the roofline (%)", "speedup": "Speedup"}
COUNTS = ("registers", "spill_bytes", "flop", "mem_bytes")
"""These are written whole."""
FEW_STUBS = 6
"""With so many leading columns, a dim that only follows the others is left to the caption."""

_SYMBOLS = {letter: "\\" + letter for letter in "&%$#_{}"} | {
    "\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "<": r"\textless{}",
    ">": r"\textgreater{}", "|": r"\textbar{}", "[": "{[}", "]": "{]}", "*": "{*}",
    '"': r"\texttt{\char34}", "`": r"\`{}", "–": r"\textendash{}", "—": r"\textemdash{}",
    "…": r"\dots{}", "ß": r"\ss{}", "ø": r"\o{}", "Ø": r"\O{}", "æ": r"\ae{}", "ł": r"\l{}",
    "‘": "`", "’": "'", "“": "``", "”": "''", "®": "(R)", "™": r"\textsuperscript{TM}",
}  # fmt: skip
# LaTeX's text symbols, such as \textmu, come as Type 3 bitmaps unless cm-super is installed. Its math symbols never do.
_MATH = {
    "µ": r"\mu", "·": r"\cdot", "°": r"{}^\circ",
    "×": r"\times", "±": r"\pm", "−": "-", "≤": r"\leq", "≥": r"\geq", "≈": r"\approx", "≠": r"\neq", "→": r"\to",
    "←": r"\leftarrow", "∞": r"\infty", "√": r"\surd", "²": "{}^2", "³": "{}^3", "ς": r"\varsigma", "ο": "o",
}  # fmt: skip
_GREEK = (
    "alpha beta gamma delta epsilon zeta eta theta iota kappa lambda mu nu xi "
    "pi rho sigma tau upsilon phi chi psi omega"
)
_MATH |= {letter: f"\\{name}" for letter, name in zip("αβγδεζηθικλμνξπρστυφχψω", _GREEK.split(), strict=True)}
_MATH |= {letter: _MATH[letter.lower()].title() for letter in "ΓΔΘΛΞΠΣΥΦΨΩ"}
_MATH |= {greek: rf"\mathrm{{{latin}}}" for greek, latin in zip("ΑΒΕΖΗΙΚΜΝΟΡΤΧ", "ABEZHIKMNOPTX", strict=True)}
_COMBINING = "\u0300\u0301\u0302\u0303\u0304\u0306\u0307\u0308\u030a\u030b\u030c\u0327"
_ACCENTS = dict(zip(_COMBINING, "`'^~=u.\"rHvc", strict=True))


def escape(text: str) -> str:
    """ASCII that LaTeX prints as this text, with no package. A letter that its fonts lack is given by its code."""
    escaped = "".join(map(_letter, unicodedata.normalize("NFC", " ".join(text.split()))))
    return re.sub("-(?=-)", "-{}", escaped)  # Two hyphens would join into a dash.


def _letter(letter: str) -> str:
    if letter in _SYMBOLS:
        return _SYMBOLS[letter]
    if letter in _MATH:
        return rf"\ensuremath{{{_MATH[letter]}}}"
    if letter.isascii():
        return letter if letter.isprintable() else "{}"
    base, *marks = list(unicodedata.normalize("NFD", letter))
    if base.isascii() and len(marks) == 1 and marks[0] in _ACCENTS:
        return rf"\{_ACCENTS[marks[0]]}{{{base}}}"
    return f"(U+{ord(letter):04X})"


def latex(
    table: pd.DataFrame,
    rows: str | Sequence[str] = "case",
    columns: str = "tag",
    value: str = "time_us",
    *,
    digits: int = 3,
    better: str | None = None,
) -> str:
    """The text of one `tabular` of `value`, with the best of each row in bold. It needs `\\usepackage{booktabs}`.

    `rows` and `columns` name dims, options, knobs or columns. A cell holds its best trial, to `digits` significant
    digits, or how its trials failed. Cases or devices that would share a cell get rows of their own.
    `better` is `lower` or `higher`, for a column whose name does not say which.
    """
    if isinstance(digits, bool) or not isinstance(digits, int) or not 1 <= digits <= 15:
        raise InputError(f"digits must be a whole number from 1 to 15, not {digits!r}")
    names: list[Any] = list(rows) if isinstance(rows, list | tuple) else [rows]
    if not names or columns in names or len(set(map(str, names))) < len(names):
        raise InputError(f"rows and columns must be different names, not {rows!r} and {columns!r}")
    trials = prepare(table)
    *stubs, across = variables(trials, **{f"rows{at}": name for at, name in enumerate(names)}, columns=columns)
    require_measure(trials, "value", value)
    trials, note = last_runs(trials, *stubs, across)
    if not (trials["status"] == "ok").any():
        raise InputError(f"no trial passed, so there is nothing to tabulate: {remarks(trials)}")
    trials = trials[pd.concat([*stubs, across], axis=1).loc[trials.index].notna().all(axis=1)]
    if trials.empty:
        raise InputError(f"no row has values for all of {', '.join([*names, columns])}")
    across = across[trials.index]
    stubs, hidden = _stubs(trials, [stub[trials.index] for stub in stubs], across)
    note = "; ".join(filter(None, [note, follower_note(hidden, across)]))

    factor, unit = flop_unit(trials) if value == "tflops" else (100 if value == "sol" else 1, UNITS.get(value, value))
    # Rows and columns go by their rank, so that a frame's own order is the table's.
    ranks = [axis.map({level: at for at, level in enumerate(levels(axis))}) for axis in (*stubs, across)]
    cells = pd.concat(ranks, axis=1, ignore_index=True).loc[by_merit(trials).index].drop_duplicates()
    shown = trials.loc[cells.index]
    numbers = (shown[value] * factor).where((shown["status"] == "ok") & ((shown["flop"] != 0) | (value != "tflops")))
    digits = 1 if value in COUNTS else digits
    # Tags compete with each other, wherever they stand. Otherwise the cells of a row do.
    stub_names = [stub.name for stub in stubs]
    rivals = stub_names.index("tag") if "tag" in names else len(stubs)
    contests = numbers.groupby([cells[at] for at in cells if at != rivals])
    best = contests.transform("min" if lower_is_better(value, better) else "max")

    heads = levels(across)
    body: dict[tuple[int, ...], list[str]] = {}
    for at, (*line, column) in zip(cells.index, cells.to_numpy().tolist(), strict=True):
        text = _digits(numbers[at], digits)
        if shown["status"][at] != "ok":
            text = rf"\textit{{{escape(shown['status'][at].replace('_', ' '))}}}"
        elif pd.notna(numbers[at]) and text == _digits(best[at], digits):  # What prints alike is marked alike.
            text = rf"\textbf{{{text}}}"
        labels = [escape(level_name(stub[at])) for stub in stubs]
        body.setdefault(tuple(line), labels + ["--"] * len(heads))[len(stubs) + column] = text
    caption = unit if columns in ("tag", "case", "case_id") else f"{unit} by {columns}"
    return _tabular(stubs, heads, f"{caption}, {note}" if note else caption, [body[line] for line in sorted(body)])


def _stubs(trials: pd.DataFrame, asked: list[pd.Series], across: pd.Series) -> tuple[list[pd.Series], list[pd.Series]]:
    """The leading columns, and the dims that differ but get none."""
    names = [axis.name for axis in (*asked, across)]
    tags = [trials["tag"]] if "tag" not in names and trials["tag"].nunique() > 1 else []
    added = distinctions(trials, *asked, across)
    if across.name == "op" and trials.groupby("op")["dtype"].nunique().max() == 1:
        added = [stub for stub in added if stub.name != "dtype"]  # Or an FP8 op would not stand beside its rival.
    if "op" in names[:-1]:  # The op leads, and a case's name need not repeat it.
        stubs = [*asked, *(_without_op(stub, trials) if stub.name == "case" else stub for stub in added)]
    else:
        stubs = [*added, *asked]
    hidden: list[pd.Series] = []
    for dim in followers(trials, *stubs, across):
        fits = len(stubs) < FEW_STUBS and dim.groupby(stubs, dropna=False).nunique().max() == 1
        (stubs if fits else hidden).append(dim)
    return [_headed(stub, trials) for stub in (*stubs, *tags)], hidden


def _without_op(cases: pd.Series, trials: pd.DataFrame) -> pd.Series:
    return cases.combine(trials["op"], lambda case, op: case.removeprefix(op).strip() or "–").rename("case")


def _headed(stub: pd.Series, trials: pd.DataFrame) -> pd.Series:
    """A leading column under its heading, with no gaps. Cases that are named by their dtype or op are headed so."""
    if stub.name in ("case", "case_id"):
        return stub.rename(next((name for name in ("dtype", "op") if (stub == trials[name]).all()), "case"))
    return stub.astype(object).where(stub.notna(), "–")


def _digits(value: float, digits: int) -> str:
    if math.isnan(value):
        return "--"
    if math.isinf(value):
        return r"$\infty$" if value > 0 else r"$-\infty$"
    magnitude = int(f"{value:.{digits - 1}e}".partition("e")[2])
    return f"{value:.{max(0, digits - 1 - magnitude)}f}".replace("-", "$-$")


def _tabular(stubs: list[pd.Series], heads: Sequence[object], caption: str, body: list[list[str]]) -> str:
    def line(cells: Sequence[str]) -> str:
        return " & ".join(cells) + r" \\"

    numeric = [all(isinstance(level, int | float) for level in stub.tolist()) for stub in stubs]
    titles = [escape(str(stub.name)) for stub in stubs]
    lines = [
        rf"\begin{{tabular}}{{{''.join('r' if right else 'l' for right in numeric)}{'r' * len(heads)}}}",
        r"\toprule",
        line([*[""] * len(stubs), rf"\multicolumn{{{len(heads)}}}{{c}}{{{escape(caption)}}}"]),
        rf"\cmidrule(l){{{len(stubs) + 1}-{len(stubs) + len(heads)}}}",
        line([*titles, *(escape(level_name(head)) for head in heads)]),
        r"\midrule",
        *map(line, body),
        r"\bottomrule",
        r"\end{tabular}",
    ]
    return "\n".join(lines) + "\n"
