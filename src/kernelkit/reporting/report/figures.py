"""A report's figures, as SVG and PDF."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from kernelkit.reporting.compare import Change
from kernelkit.reporting.figures import plot, roofline, save
from kernelkit.reporting.figures.canvas import BASELINE_COLOURS, COLOURS, NotebookFigure, date_axis, dress
from kernelkit.reporting.figures.layout import open_panel
from kernelkit.reporting.figures.rows import rate
from kernelkit.reporting.report.summary import Section, Summary
from kernelkit.reporting.series import fields

_OURS = re.compile(r"\d+-\d+-(roofline|drift|before-and-after|[\w-]*against-size)\.(svg|pdf)")


@dataclass(frozen=True)
class Drawing:
    kind: str
    caption: str
    files: list[Path]
    """The SVG first."""


def write_figures(summary: Summary, folder: Path) -> dict[str, list[Drawing]]:
    """By section title; the comparison's is under "". An earlier report's figures go, and other files stay.

    Files are numbered, since names that differ may be the same once safe for a path.
    """
    groups = {"": _change(summary.change)} | {section.title: _figures(section) for section in summary.sections}
    drawn: dict[str, list[Drawing]] = {title: [] for title in groups}
    for number, (title, figures) in enumerate(groups.items()):
        for at, (kind, caption, figure) in enumerate(figures, 1):
            name = "-".join(re.findall(r"[a-z0-9_]+", caption.lower()))[-60:]
            drawn[title].append(Drawing(kind, caption, save(figure, folder / f"{number}-{at}-{name}", ("svg", "pdf"))))
    written = {file for group in drawn.values() for drawing in group for file in drawing.files}
    for file in set(folder.glob("*")) - written:
        if _OURS.fullmatch(file.name):
            file.unlink()
    return drawn


def _change(change: Change | None) -> Iterator[tuple[str, str, Figure]]:
    if change is not None:
        yield "change", "Before and after", change.figure()


def _figures(section: Section) -> Iterator[tuple[str, str, Figure]]:
    ok = section.rows[(section.rows["status"] == "ok") & section.rows["time_us"].notna()]
    if ok["gbps"].notna().any():
        yield "roofline", "Roofline", roofline(section.rows)
    for op, rows in ok.groupby("op"):
        if rows.groupby("dtype")["dims"].nunique().max() > 1 and (x := _size(rows)):
            yield "size", f"{op} against size", _against_size(rows, x)
    if len(section.history):
        yield "drift", "Drift", _drift(section)


def _size(rows: pd.DataFrame) -> str | None:
    """The dim that all the others follow, or else the work or the bytes, if that tells most cases apart."""
    dims = fields(rows["dims"]).infer_objects()
    varying = dims.loc[:, dims.nunique() > 1].select_dtypes("number")
    if varying.columns.empty:  # Cases of different kinds lie on no curve.
        return None
    if (varying.nunique(axis=1, dropna=False) == 1).all():
        return varying.columns[0]
    x = "flop" if rate(rows)[0] == "tflops" else "mem_bytes"
    sizes = rows.loc[varying.drop_duplicates().index, x].sort_values()
    return x if 1 + (sizes > 1.01 * sizes.shift()).sum() >= 0.75 * len(sizes) else None


def _against_size(rows: pd.DataFrame, x: str) -> Figure:
    figure = NotebookFigure(11.6, 3.6, "constrained")
    columns = list(dict.fromkeys(["time_us", rate(rows)[0]]))
    for at, column in enumerate(columns, 1):
        plot(rows, x, column, figure.add_subplot(1, len(columns), at))
    return figure


def _drift(section: Section) -> Figure:
    """Every entry is a line, and those that moved most are named."""
    panel = open_panel(None, 11.6)
    ax, entries, colours = panel.ax, {}, [*BASELINE_COLOURS, *COLOURS[:2]]
    lines = sorted(section.history.groupby(["case_id", "tag"]), key=lambda line: -line[1]["change"].abs().max())
    for at, ((case, tag), line) in enumerate(lines):
        (drawn,) = ax.plot(line["date"].dt.tz_localize(None), line["change"], color="#BBBBBB", lw=0.6)
        if at < len(colours):
            drawn.set(color=colours[at], linewidth=1.3, marker="oDs^v"[at], markersize=4, zorder=3)
            entries[f"{case}, {tag}"] = drawn
    date_axis(ax)
    ax.yaxis.set_major_formatter(PercentFormatter(1))
    dress(ax, "Date (UTC)", "Change in time since the first run")
    panel.arrange(section.title, entries)
    return panel.figure
