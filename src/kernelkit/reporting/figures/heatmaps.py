"""`kk.heatmap`: a measure over two knobs."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from matplotlib import colormaps
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.colors import Colormap, Normalize
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Ellipse, Patch
from matplotlib.patheffects import withStroke
from matplotlib.ticker import MaxNLocator, PercentFormatter

from kernelkit.core.errors import InputError
from kernelkit.reporting.figures.canvas import (
    GREY,
    INK,
    SMALL,
    NotebookFigure,
    dress,
    name_ticks,
    number,
    plain,
    points_of,
    width,
    wrap,
)
from kernelkit.reporting.figures.layout import (
    NARROW,
    Panel,
    Size,
    open_panel,
    panel_grid,
    parse_size,
    require_options,
    suptitle,
)
from kernelkit.reporting.figures.rows import heading, measure, prepare
from kernelkit.reporting.series import (
    by_merit,
    fields,
    last_runs,
    level_name,
    levels,
    lower_is_better,
    require_measure,
    variables,
    variants,
)
from kernelkit.reporting.table import COMPARABLE

MOST_PANELS = 64
RED = "#B3261E"
MARKS: dict[str, dict[str, Any]] = {
    "failed": {"marker": "x", "color": RED, "markeredgewidth": 1.5},
    "pruned": {"marker": "_", "color": GREY, "markeredgewidth": 1.5},
}


@dataclass(frozen=True)
class Axis:
    """One side of a map: each trial's value, and the values that get a column or a row."""

    values: pd.Series
    levels: Sequence[Any]

    @property
    def places(self) -> pd.Series:
        return self.values.map({level: at for at, level in enumerate(self.levels)})


def heatmap(
    table: pd.DataFrame,
    x: str,
    y: str,
    value: str = "tflops",
    ax: Axes | None = None,
    *,
    title: str | None = None,
    size: Size = None,
    better: str | None = None,
) -> Figure:
    """Colours each pair of `x` and `y` by its best trial. Failed and pruned schedules are marked, and winners ringed.

    `x` and `y` are knobs, dims or options. Cases, kernels and devices that they do not tell apart get a map each.
    `better` is `lower` or `higher`, for a column whose name does not say which.
    """
    require_options(ax, title, size)
    rows = prepare(table)
    xs, ys = variables(rows, x=x, y=y)
    if x == y:
        raise InputError(f"x and y must be different names, but both are {x!r}")
    rows, note = last_runs(rows, xs, ys)
    rows = rows[(xs.notna() & ys.notna())[rows.index]]
    if rows.empty:
        raise InputError(f"no row has values for both {x} and {y}")
    if "tag" not in (x, y) and (rows["role"] != "baseline").any():
        rows = rows[rows["role"] != "baseline"]
    require_measure(rows, "value", value)
    if value == "tflops" and rows[value].max() == 0:
        raise InputError("these cases have no FLOPs; choose value='gbps' or 'time_us'")
    # Brighter is better, in grey too.
    colours = colormaps["viridis_r" if lower_is_better(value, better) else "viridis"]
    names = variants(rows, xs, ys)
    if "tag" not in (x, y) and rows["tag"].nunique() > 1:
        names = (rows["tag"] + ", " + names).str.removesuffix(", ")
    maps = dict(list(rows.groupby(names, sort=False)))
    sides = Axis(xs, levels(xs[rows.index])), Axis(ys, levels(ys[rows.index]))
    if len(maps) == 1:
        panel = open_panel(ax, size, min(0.45 * len(sides[1].levels) + 0.4, 0.5 * parse_size(size)[0] + 0.3))
        title = heading(rows, panel.cramped) if title is None else title
        _draw_map(panel, rows, *sides, value, measure(rows, value), colours, Normalize(), title, note)
        return panel.figure
    if ax is not None or len(maps) > MOST_PANELS:
        limit = "one axes takes one map" if ax else f"a figure takes {MOST_PANELS} maps"
        raise InputError(f"{limit}, but the table has {len(maps)}, such as {' and '.join(list(maps)[:2])}; select rows")
    title = heading(rows) if title is None else title
    unit = measure(rows, value)
    scales = _scales(list(maps.values()), *sides, value, unit[0])
    panels = _panels(len(maps), len(sides[1].levels), "\n".join(filter(None, [title, note])), size)
    for panel, scale, (name, part) in zip(panels, scales, maps.items(), strict=True):
        _draw_map(panel, part, *sides, value, unit, colours, scale, str(name))
    return panels[0].figure


def _trials(rows: pd.DataFrame, x: Axis, y: Axis) -> tuple[pd.DataFrame, pd.DataFrame]:
    """All trials with their `column` and `line`, and the best one of each cell."""
    trials = by_merit(rows.assign(column=x.places, line=y.places).dropna(subset=["column", "line"]))
    trials = trials.astype({"column": int, "line": int})
    return trials, trials.drop_duplicates(["column", "line"])


def _by_knob(rows: pd.DataFrame, x: Axis, y: Axis) -> bool:
    return bool({x.values.name, y.values.name} & set(fields(rows["schedule"])))


def _scales(maps: list[pd.DataFrame], x: Axis, y: Axis, value: str, factor: float) -> list[Normalize]:
    """Maps share a colour scale. Those of a knob on different cases do not, since size would outweigh the knob."""
    keys = [frozenset(rows["case_id"] if _by_knob(rows, x, y) else ()) for rows in maps]
    shown: dict[frozenset[str], list[float]] = {key: [] for key in keys}
    for key, rows in zip(keys, maps, strict=True):
        cells = _trials(rows, x, y)[1]
        shown[key] += list(cells.loc[(cells["status"] == "ok") & np.isfinite(cells[value]), value] * factor)
    return [Normalize(min(shown[key], default=None), max(shown[key], default=None)) for key in keys]


def _panels(count: int, lines: int, title: str, size: Size) -> list[Panel]:
    across, down = parse_size(size)
    columns = min(count, 1 if across < NARROW else int(across / 3.2))
    figure = NotebookFigure(across, 1)
    head = suptitle(figure, title)
    figure.set_figheight(down or head + math.ceil(count / columns) * (1.35 + min(0.3 * lines, 2)))
    return panel_grid(figure, count, columns, head)


def _draw_map(
    panel: Panel,
    rows: pd.DataFrame,
    x: Axis,
    y: Axis,
    value: str,
    unit: tuple[float, str],
    colours: Colormap,
    scale: Normalize,
    title: str,
    note: str = "",
) -> None:
    ax, (factor, label) = panel.ax, unit
    trials, cells = _trials(rows, x, y)
    timed = cells[cells["status"] == "ok"]
    grid = np.full((len(y.levels), len(x.levels)), np.nan)
    grid[timed["line"], timed["column"]] = timed[value] * factor
    edges = [np.arange(len(side.levels) + 1) - 0.5 for side in (x, y)]
    mesh = ax.pcolormesh(
        *edges, np.ma.masked_invalid(grid), cmap=colours, norm=scale, edgecolors="white", linewidth=0.5
    )
    dress(ax, plain(x.values.name), plain(y.values.name))
    ax.grid(False)
    ax.spines[:].set(visible=True, color="#CCCCCC")
    _ticks(panel, x, y)
    if np.isfinite(grid).any():
        bar = ax.figure.colorbar(mesh, cax=ax.inset_axes((1.03, 0, 0.035, 1)), ticks=MaxNLocator(4))
        bar.set_label(wrap(label, max(0.45 * panel.size[1], 60), 8), size=8, color=INK)
        bar.ax.tick_params(labelsize=SMALL, length=2, color=GREY, labelcolor=INK)
        bar.ax.spines[:].set_visible(False)
        bar.formatter = PercentFormatter(1) if value == "sol" else bar.formatter

    kinds = trials["status"].map(lambda status: status if status in ("ok", "pruned") else "failed")
    entries: dict[str, Artist] = {}
    # Over two dims, each cell is a case of its own, and none has beaten another.
    entry = [*COMPARABLE, "tag"]
    winners = timed.drop_duplicates(entry) if cells.duplicated(entry).any() or _by_knob(rows, x, y) else timed[:0]
    if len(winners):
        entries["winner"] = Line2D([], [], ls="none", marker="o", ms=8, mfc="none", mec=INK, mew=1.3)
    marked = {"failed": trials[kinds == "failed"], "pruned": cells[cells["status"] == "pruned"]}
    entries |= {kind: Line2D([], [], ls="none", ms=5, **MARKS[kind]) for kind, part in marked.items() if len(part)}
    if len(cells) < grid.size:
        entries["not tried"] = Patch(facecolor="white", edgecolor="#CCCCCC")
    notes = [note, "each cell's best schedule" if len(trials) > len(cells) else ""]
    panel.arrange(title, entries, "; ".join(filter(None, notes)))

    cell = points_of(ax) / grid.shape[::-1]
    for kind, part in marked.items():
        spots = part[["column", "line"]].drop_duplicates().to_numpy()
        shared = np.isfinite(grid[spots[:, 1], spots[:, 0]])
        ax.plot(*spots[~shared].T, ls="none", ms=min(7, 0.6 * cell.min()), label=kind, **MARKS[kind])
        # Beside a schedule that passed, the mark goes into the cell's corner.
        corners = spots[shared] + 0.5 - np.minimum(4 / cell, 0.25)
        small: dict[str, Any] = {"markeredgewidth": 1, "path_effects": [withStroke(linewidth=2.8, foreground="white")]}
        ax.plot(*corners.T, ls="none", ms=3, zorder=4, **MARKS[kind] | small)
    _write_values(ax, mesh, grid, cell, "{:.0%}".format if value == "sol" else number)
    for spot in winners[["column", "line"]].to_numpy():
        halo = [withStroke(linewidth=2.6, foreground="white")]
        across = min(0.98, 48 / cell[0]), min(0.92, 30 / cell[1])
        ax.add_patch(Ellipse(spot, *across, fill=False, ec=INK, lw=1.3, path_effects=halo, label="winner"))


def _ticks(panel: Panel, x: Axis, y: Axis) -> None:
    """Every value is named, unless there is no room for that even on its side."""
    across, down = ([plain(level_name(level)) for level in side.levels] for side in (x, y))
    room = panel.size[0] - 75 - max(width(text, 8) for text in down)
    upright = max(width(text, 8) + 4 for text in across) * len(across) > room
    name_ticks(panel.ax.xaxis, across, panel.text_size + 1.5, labelrotation=90 if upright else 0)
    name_ticks(panel.ax.yaxis, down, panel.text_size + 1.5)


def _write_values(ax: Axes, mesh: Any, grid: np.ndarray, cell: np.ndarray, written: Any) -> None:
    """All of them or none, as the cells have room."""
    texts = {(column, line): written(grid[line, column]) for line, column in np.argwhere(np.isfinite(grid))}
    widest = max(map(width, texts.values()), default=1)
    size = min(SMALL, SMALL * 0.88 * cell[0] / widest, 0.75 * cell[1])
    for (column, line), text in texts.items() if size >= 6 else ():
        ink = ink_on(mesh.to_rgba(grid[line, column]))
        ax.text(column, line, text, ha="center", va="center_baseline", size=size, color=ink)


def ink_on(colour: Sequence[float]) -> str:
    return "white" if np.dot(colour[:3], [0.3, 0.59, 0.11]) < 0.5 else "black"
