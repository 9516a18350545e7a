"""`kk.plot`: one measure against one dim, option, knob or column."""

import math
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import PercentFormatter

from kernelkit.core.errors import InputError, require_type, unknown
from kernelkit.reporting.figures.bars import FEW_VARIANTS, GROUPS, draw_bars
from kernelkit.reporting.figures.canvas import (
    GREY,
    INK,
    NORMAL,
    SMALL,
    NotebookFigure,
    date_axis,
    dress,
    name_ticks,
    plain,
    prefixed,
    width,
    wrap,
)
from kernelkit.reporting.figures.layout import (
    LEGEND_LINES,
    Panel,
    Size,
    legend,
    open_panel,
    parse_size,
    require_options,
    suptitle,
)
from kernelkit.reporting.figures.rows import (
    FEW_CASES,
    TITLES,
    heading,
    interval,
    measure,
    prepare,
    remarks,
    roof_name,
    roof_of,
)
from kernelkit.reporting.figures.styles import DASHES, FILLS, Looks, styles
from kernelkit.reporting.series import (
    by_numbers,
    distinctions,
    fields,
    follower_note,
    followers,
    last_runs,
    require_measure,
    variables,
    variants,
)
from kernelkit.reporting.table import dates, ranked

KINDS = ("line", "bar")
UNORDERED = ("op", "family", "case", "case_id", "tag")
"""A line between these would mean nothing."""
FEW_SERIES = 6
MOST_VARIANTS = 12
"""More than these get neither a panel nor a name each."""
PANEL_WIDTH, PANEL_HEIGHT, SURROUND = 1.6, 1.15, 1.1
"""In inches: the room for a variant's panel, and the height of the title, the x axis and the legend together."""
STROKE: dict[str, Any] = {"lw": 1.3, "markersize": 4, "markerfacecoloralt": "white"}


def plot(
    table: pd.DataFrame,
    x: str,
    y: str = "tflops",
    ax: Axes | None = None,
    *,
    kind: str | None = None,
    title: str | None = None,
    size: Size = None,
) -> Figure:
    """Draws each tag's best trial at each `x`, with 95% intervals. Throughput and bandwidth get their roof.

    `x` is a dim, an option, a knob, a column or `case`. `kind` is `line` or `bar`; ops, families, cases and tags get
    bars by default. Devices, modes, dtypes and any dims that do not follow `x` get series of their own.
    """
    require_type("x", x, str, "one name")
    require_type("y", y, str, "one name")
    require_options(ax, title, size)
    if kind not in (None, *KINDS):
        raise InputError(unknown("kind", kind, KINDS))
    rows = prepare(table)
    if not (rows["status"] == "ok").any():
        raise InputError(f"no trial passed, so there is nothing to plot: {remarks(rows)}")
    (values,) = variables(rows, x=x)
    rows, note = last_runs(rows, values)
    if not (rows["status"] == "ok").any():
        raise InputError(f"no trial of {note} passed, so there is nothing to plot: {remarks(rows)}")
    require_measure(rows, "y", y)
    if values[rows.index[(rows["status"] == "ok") & rows[y].notna()]].isna().all():
        raise InputError(f"no timed row has a value for {x}")
    rows, left_out = _with_flops(rows, values) if y == "tflops" else (rows, "")
    placed = rows[values[rows.index].notna()]
    hidden = [] if x in GROUPS else followers(placed, values, *distinctions(rows, values))
    note = "; ".join(filter(None, [note, left_out, follower_note(hidden, values)]))
    if kind == "bar" or (kind is None and x in UNORDERED):
        return draw_bars(rows, values, y, ax, size, title, note)
    points = _points(rows, values.infer_objects(), y)
    if kind is None and _piled(points):
        return draw_bars(rows, values, y, ax, size, title, note)
    chart = _Chart(points, x, y, measure(rows.loc[points.index], y)[1], styles(rows))
    note = "; ".join(filter(None, [note, _gaps(rows, values)]))
    if ax is None and (grid := _grid(points["variant"].nunique(), size)):
        return _draw_panels(chart, grid, size, heading(rows) if title is None else title, note)
    panel = open_panel(ax, size)
    return _draw_together(chart, panel, heading(rows, panel.cramped) if title is None else title, note)


def _with_flops(rows: pd.DataFrame, x: pd.Series) -> tuple[pd.DataFrame, str]:
    """An op that only moves data has no throughput, which is not one of zero."""
    placed = x[rows.index].notna()
    if not (moving := placed & (rows["flop"] == 0)).any():
        return rows, ""
    if not rows.loc[placed & (rows["status"] == "ok"), "tflops"].max() > 0:
        return rows, "no FLOPs; see gbps"
    return rows[~moving], f"cases with no FLOPs left out: {rows.loc[moving, 'case_id'].nunique()}"


@dataclass(frozen=True)
class _Chart:
    points: pd.DataFrame
    x: str
    y: str
    label: str
    """Of the y axis."""
    looks: Looks


def _points(rows: pd.DataFrame, values: pd.Series, y: str) -> pd.DataFrame:
    """The best trial of each tag, variant and case at each x, with its interval and its roof."""
    if values.name == "timestamp":
        values = dates(values).dt.tz_localize(None)
    rows = ranked(rows[(rows["status"] == "ok") & rows[y].notna()])
    # A baseline has no knobs, so against a knob it is a level.
    level = (rows["role"] == "baseline") & (values.name in fields(rows["schedule"]))
    rows = rows[values[rows.index].notna() | level]
    low, high = interval(rows, y)
    points = pd.DataFrame({"y": rows[y], "low": low, "high": high, "roof": roof_of(rows, y)}) * measure(rows, y)[0]
    points = points.assign(x=values, tag=rows["tag"], case=rows["case_id"], ceiling=rows["ceiling"])
    points = points.assign(variant=variants(rows, values))
    return points.drop_duplicates(["tag", "variant", "case", "x"]).sort_values("x")


def _piled(points: pd.DataFrame) -> bool:
    """Whether many series have mostly one point each. They would make no lines, and their markers would pile up."""
    if points["x"].hasnans or pd.api.types.is_datetime64_any_dtype(points["x"]):
        return False
    lengths = points.groupby(["tag", "variant"]).size()
    return len(lengths) > FEW_SERIES and lengths.median() == 1 and points["case"].nunique() <= FEW_CASES


def _gaps(rows: pd.DataFrame, values: pd.Series) -> str:
    tried = rows[values[rows.index].notna()].assign(x=values).groupby(["case_id", "tag", "x"])["status"]
    failed = int((~tried.agg(lambda statuses: "ok" in set(statuses)).astype(bool)).sum())
    return f"no time for {failed} of {tried.ngroups} points" if failed else ""


def _grid(count: int, size: Size) -> tuple[int, int] | None:
    """The rows and columns of panels for so many variants, if they need a panel each and there is room for that."""
    across, down = parse_size(size)
    most_columns = int(across / PANEL_WIDTH)
    if not (FEW_VARIANTS < count <= MOST_VARIANTS and most_columns):
        return None
    rows = math.ceil(count / most_columns)
    return None if down and down < 0.75 * PANEL_HEIGHT * rows + SURROUND else (rows, math.ceil(count / rows))


def _draw_panels(chart: _Chart, grid: tuple[int, int], size: Size, title: str, note: str) -> Figure:
    """A panel for each variant, all on the same scales."""
    (rows, columns), (across, down) = grid, parse_size(size)
    figure = NotebookFigure(across, down or PANEL_HEIGHT * rows + SURROUND, "constrained")
    axes = figure.subplots(rows, columns, sharex=True, sharey=True, squeeze=False).ravel()
    room = (across * 72 - 45) / columns - 8
    points, log = _scale(axes[0], room, chart)
    names = sorted(points["variant"].unique(), key=by_numbers)
    entries: dict[str, Artist] = {}
    for at, (ax, name) in enumerate(zip(axes, names, strict=False)):
        own = points[points["variant"] == name]
        _lines(ax, own, chart.looks, {name: STROKE | {"markersize": 3}})
        entries |= _roofs(ax, own, {name: "-"})
        dress(ax, plain(TITLES.get(chart.x, chart.x)) if at // columns == rows - 1 else "", "", log)
        ax.set_title(wrap(plain(name or "any other"), room, SMALL), size=SMALL, color=INK, pad=3)
        ax.tick_params(labelsize=SMALL - 0.5, labelbottom=at + columns >= len(names))
        ax.tick_params("x", labelrotation=axes[0].xaxis.get_major_ticks()[0].label1.get_rotation())
    for ax in axes[len(names) :]:
        ax.remove()
    figure.supylabel(chart.label, size=NORMAL, color=INK)
    suptitle(figure, title)
    entries = _key(chart, {}) | entries
    legend(partial(figure.legend, loc="outside lower center"), entries, note, across * 72, SMALL, LEGEND_LINES)
    return figure


def _draw_together(chart: _Chart, panel: Panel, title: str, note: str) -> Figure:
    ax = panel.ax
    points, log = _scale(ax, panel.size[0] - 60, chart)
    # A tag has its colour and marker, so its series differ in their dashes and in how the marker is filled.
    names = sorted(points["variant"].unique(), key=by_numbers)
    countless = len(names) > MOST_VARIANTS  # No reader could match so many with a legend.
    order = {name: 0 if countless else at for at, name in enumerate(names)}
    dashes = {name: DASHES[(at + at // len(FILLS)) % len(DASHES)] for name, at in order.items()}
    strokes = {name: STROKE | {"ls": dashes[name], "fillstyle": FILLS[at % len(FILLS)]} for name, at in order.items()}
    entries = _lines(ax, points, chart.looks, strokes)
    if countless:
        entries = _key(chart, {})
        note = "; ".join(filter(None, [note, f"{points['case'].nunique():,} cases, not named"]))
    elif len(entries) > max(FEW_SERIES, points["tag"].nunique() + len(strokes)):
        entries = _key(chart, strokes)
    entries |= _roofs(ax, points, dashes)
    dress(ax, plain(TITLES.get(chart.x, chart.x)), chart.label, log)
    panel.arrange(title, entries, note)
    return panel.figure


def _lines(ax: Axes, points: pd.DataFrame, looks: Looks, strokes: Looks) -> dict[str, Artist]:
    entries: dict[str, Artist] = {}
    for at, (tag, look) in enumerate(looks.items()):
        for variant, line in points[points["tag"] == tag].groupby("variant", sort=False):
            name = ", ".join(filter(None, [tag, str(variant)]))
            style: dict[str, Any] = look | strokes[str(variant)] | {"label": plain(name)}
            # The candidates come first, and lie on top. At a tie, the larger markers of the others show around them.
            style |= {"zorder": 2 + 1 / (2 + at), "markersize": style["markersize"] * (1.3 if at else 1)}
            if line["x"].isna().all():
                entries[name] = ax.axhline(line["y"].iloc[0], markevery=[1], clip_on=False, **style)
            else:
                entries[name] = ax.plot(line["x"], line["y"], **style)[0]
                ax.vlines(line["x"], line["low"], line["high"], color=style["color"], linewidth=1)
    return entries


def _key(chart: _Chart, strokes: Looks) -> dict[str, Artist]:
    """A legend that names each tag and each variant once, in place of every pair of them."""
    drawn = [tag for tag in chart.looks if tag in set(chart.points["tag"])]
    entries: dict[str, Artist] = {tag: Line2D([], [], **STROKE | chart.looks[tag]) for tag in drawn}
    for variant, stroke in strokes.items():
        entries[variant or "any other"] = Line2D([], [], color=GREY, marker="o", **stroke)
    return entries


def _roofs(ax: Axes, points: pd.DataFrame, dashes: dict[str, Any]) -> dict[str, Artist]:
    """The most that the roofline allows at each point. Series with one roof share its line."""
    known = points[points["x"].notna() & np.isfinite(points["roof"]) & (points["roof"] > 0)]
    drawn: list[Artist] = []
    heights: dict[Any, list[float]] = {}
    for variant, own in sorted(known.groupby("variant"), key=lambda item: -item[1]["x"].nunique()):
        roof = own.groupby("x")["roof"].max()
        if all(any(abs(level / other - 1) < 0.01 for other in heights.get(at, ())) for at, level in roof.items()):
            continue
        for at, level in roof.items():
            heights.setdefault(at, []).append(level)
        style = {"color": INK, "lw": 1, "ls": dashes[str(variant)], "marker": "_" if len(roof) == 1 else "", "ms": 14}
        drawn += ax.plot(roof.index, roof.to_numpy(), zorder=1.8, label="roof", **style)
    return {roof_name(points): drawn[0]} if drawn else {}


def _scale(ax: Axes, room: float, chart: _Chart) -> tuple[pd.DataFrame, str]:
    """Chooses the scales, and ticks for an x axis that is `room` points long.

    Returns the points with any names on x as numbers, and the axes that `dress` must give logarithmic ticks.
    """
    points = chart.points.copy()
    log, levels = "", points["x"].dropna().unique()
    least, most = points["y"].min(), points["y"].max()
    if least > 0 and ((chart.y == "time_us" and most > 8 * least) or points["roof"].max() > 8 * most):
        ax.set_yscale("log")
        log = "y"
    else:
        tops = points[["y", "high", "roof"]].to_numpy()
        ax.set_ylim(min(0, least), 1.07 * tops[np.isfinite(tops)].max(initial=0) or 1)
    if chart.y == "sol":
        ax.yaxis.set_major_formatter(PercentFormatter(1))
    if pd.api.types.is_datetime64_any_dtype(points["x"]):
        date_axis(ax)
    elif not pd.api.types.is_numeric_dtype(points["x"]):
        points["x"] = points["x"].map({level: at for at, level in enumerate(levels)})
        names = [plain(level) for level in levels]
        fits = max(width(name, 8) + 4 for name in names) * len(names) < room
        name_ticks(ax.xaxis, names, labelrotation=0 if fits else 90)
    elif len(levels):
        spread = levels.max() >= 8 * levels.min() > 0
        ax.set_xscale("log" if spread else "linear")
        steps = np.diff(np.log(levels) if spread else levels.astype(float))
        names = [f"{level:.12g}" for level in levels]
        short = levels.max() < 1e7 or len(levels) == 1
        if short and (steps * 0.9 * room >= steps.sum() * (width(names[-1], 8) + 4)).all():
            ax.set_xticks(levels, names)
            ax.minorticks_off()
        elif spread:
            log += "x"
        elif levels.max() >= max(1e6, 1.1 * levels.min()):
            ax.xaxis.set_major_formatter(prefixed)
        else:
            ax.ticklabel_format(axis="x", useOffset=False)
    return points, log
