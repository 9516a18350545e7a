"""The roofline figure: which panels a table gets, and where they go."""

import math
from typing import Any

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from kernelkit.core.errors import InputError
from kernelkit.reporting.figures.canvas import GREY, INK, NORMAL, SMALL, NotebookFigure, notice, plain, width, wrap
from kernelkit.reporting.figures.layout import (
    NARROW,
    Panel,
    Size,
    open_panel,
    panel_at,
    panel_grid,
    parse_size,
    require_options,
)
from kernelkit.reporting.figures.rankings import draw_knobs, draw_ranking, draw_shares, schedules, share_rows
from kernelkit.reporting.figures.roofs import draw_bandwidth, draw_roofline
from kernelkit.reporting.figures.rows import FEW_CASES, heading, prepare, remarks, setting, settings, timed
from kernelkit.reporting.figures.styles import Looks, styles
from kernelkit.reporting.names import case_title
from kernelkit.reporting.series import fields, last_runs

# In inches: the overview's width, and the heights of a panel with its legend, an axis label and a listed op.
WIDTH, PANEL, FOOT, LINE = 11.6, 4.9, 0.6, 0.135
LEAST_PANEL = 2.6
LEGENDS = 1.0
"""In inches, kept below each of a sweep's panels, so that their axes line up. A longer legend takes more."""


def roofline(table: pd.DataFrame, ax: Axes | None = None, *, title: str | None = None, size: Size = None) -> Figure:
    """Draws a results table on the roofline, with a row of panels for each device and mode.

    A sweep of one case also gets its ranking and its knobs; several cases get each one's share of the roofline.
    With `size` or `ax`, only the roofline is drawn. One axes takes one device and mode.
    """
    require_options(ax, title, size)
    rows, note = last_runs(prepare(table))
    if ax is not None or size is not None or rows.empty:
        return _rooflines(rows, ax, size, title, note)
    sections = [_Section(part, title, note) for part in settings(rows)]
    figure = NotebookFigure(max(section.width for section in sections), sum(section.height for section in sections))
    for at, section in enumerate(sections):
        section.draw(figure, sum(above.height for above in sections[:at]))

    def redraw() -> None:
        """The overview is set in inches, so at another size the figure becomes what `size=` gives."""
        figure.clear()
        _fill(figure, _fitting(rows, *figure.get_size_inches()), title, note)
        figure.on_resize[:] = [redraw]

    figure.on_resize[:] = [redraw]
    return figure


def _rooflines(rows: pd.DataFrame, ax: Axes | None, size: Size, title: str | None, note: str) -> Figure:
    parts = _fitting(rows, *parse_size(size)) if ax is None else settings(rows)
    if len(parts) < 2:
        panel = open_panel(ax, size, min(0.5 * parse_size(size)[0] + 0.4, 3.6))
        draw_panel(panel, rows, title, note)
        return panel.figure
    if ax is not None:
        raise InputError(f"one axes takes one device and mode, but the table has: {'; '.join(map(setting, parts))}")
    across, down = parse_size(size)
    figure = NotebookFigure(across, down or 3.6 * math.ceil(len(parts) / (1 if across < NARROW else 2)))
    _fill(figure, parts, title, note)
    return figure


def _parts(rows: pd.DataFrame) -> list[pd.DataFrame]:
    """A panel's rows each: by setting, and the ops with no FLOPs apart."""
    parts = []
    for part in settings(rows):
        computing, moving = _split(timed(part))
        apart = part["case_id"].isin(moving["case_id"])
        parts += [part[~apart], part[apart]] if len(computing) and len(moving) and not apart.all() else [part]
    return parts


def _fitting(rows: pd.DataFrame, across: float, down: float | None) -> list[pd.DataFrame]:
    """Where the height is too small for a panel of their own, the ops with no FLOPs get an inset."""
    parts = _parts(rows)
    lines = math.ceil(len(parts) / (1 if across < NARROW else 2))
    return parts if down is None or lines < 2 or down >= LEAST_PANEL * lines else settings(rows)


def _fill(figure: NotebookFigure, parts: list[pd.DataFrame], title: str | None, note: str) -> None:
    columns = 1 if figure.get_figwidth() < NARROW else min(len(parts), 2)
    for panel, part in zip(panel_grid(figure, len(parts), columns), parts, strict=True):
        draw_panel(panel, part, f"{title}\n{setting(part)}" if title and len(parts) > 1 else title, note)


def draw_panel(panel: Panel, rows: pd.DataFrame, title: str | None = None, note: str = "") -> None:
    """The roofline of one setting, or what stands in for it."""
    ok = timed(rows)
    computing, moving = _split(ok)
    title = (heading(rows, panel.cramped) if len(rows) else "") if title is None else title
    if len(computing):
        draw_roofline(panel, computing, styles(rows), title, note, moving)
    elif len(moving):
        draw_bandwidth(panel, moving, styles(rows), title, note)
    else:
        panel.arrange(title)
        notice(panel.ax, _why_empty(rows, ok))


def _why_empty(rows: pd.DataFrame, ok: pd.DataFrame) -> str:
    if rows.empty:
        return "The table has no rows."
    if ok.empty:
        return f"No trial passed, so nothing was timed.\n{plain(remarks(rows))}"
    if (ok["mode"] == "wrapper").all():
        return "Times in wrapper mode include the host,\nso they have no place on a roofline."
    if lacking := [name for name in ("flop", "mem_bytes") if ok[name].isna().all()]:
        return f"The table has no {' and no '.join(lacking)}, which a roofline needs."
    return "These rows have no rates: no bytes were counted."


def _split(ok: pd.DataFrame) -> tuple[pd.DataFrame, pd.DataFrame]:
    """The rows that have a place on the roofline, and those that only move bytes."""
    moving, computing = ok["gbps"].between(0, math.inf, "neither") & (ok["mem_bytes"] > 0), ok["tflops"] > 0
    return ok[moving & computing & (ok["flop"] > 0)], ok[moving & ~computing]


class _Section:
    """One setting's part of the overview: a heading, a row of panels, and below it any long list of shares."""

    def __init__(self, rows: pd.DataFrame, title: str | None, note: str) -> None:
        self.rows, self.ok = rows, timed(rows)
        cases = self.ok["case_id"].nunique()
        self.tried = schedules(self.ok)
        self.is_sweep = cases == 1 and self.tried["schedule"].nunique() > 1
        self.shares = share_rows(self.ok) if cases > 1 else self.ok.assign(name="", line=0)[:0]
        self.width = WIDTH if cases > 1 or self.is_sweep else 7.2
        self.texts = self._heading(title, note)
        self.head = 0.15 + sum(_depth(text, style["size"]) for text, style in self.texts)

        self.lines = self.shares["line"].nunique()
        widest = max((width(plain(name)) for name in set(self.shares["name"])), default=0)
        self.columns = max(1, min(int(WIDTH * 72 / (widest + 100)), 4 if self.lines > FEW_CASES else 2))
        below = self.lines > FEW_CASES or widest > 200 or (self.lines and all(map(len, _split(self.ok))))
        self.list_height = math.ceil(self.lines / self.columns) * LINE + FOOT + 0.1 if below else 0
        self.height = self.head + PANEL + self.list_height

    def _heading(self, title: str | None, note: str) -> list[tuple[str, dict[str, Any]]]:
        cases, notes = self.rows["case_id"].nunique(), " · ".join(filter(None, [remarks(self.rows), note]))
        subject = case_title(self.rows["case_id"]) + (f" · {cases:,} cases" if cases > 1 else "")
        knobs = ""
        if self.is_sweep:
            winner = self.tried[self.tried["best"]].head(1)
            settings = fields(winner["schedule"]).iloc[0].items()
            whose = f", of {winner['tag'].iloc[0]}" if self.tried["tag"].nunique() > 1 else ""
            knobs = f"best{whose}: " + ", ".join(f"{name}={value}" for name, value in settings)
            notes += _verdict(winner.iloc[0])
        on_cpu = self.rows["device"].iloc[0].startswith("CPU")
        lines: list[tuple[str, dict[str, Any]]] = [
            (subject if title is None else title, {"size": 12, "weight": "bold", "color": INK}),
            (setting(self.rows), {"size": NORMAL} | ({"color": "#B34700", "weight": "bold"} if on_cpu else {})),
            (notes, {"size": SMALL + 0.5, "color": GREY}),
            (knobs, {"size": SMALL + 0.5, "color": GREY}),
        ]
        room = (self.width - 0.9) * 72 / 1.15  # Bold letters are wider.
        return [(wrap(plain(text), room, style["size"]), style) for text, style in lines if text]

    def draw(self, figure: NotebookFigure, top: float) -> None:
        (across, down), depth = figure.get_size_inches(), top + 0.12
        for text, style in self.texts:
            figure.text(0.65 / across, 1 - depth / down, text, va="top", **style)
            depth += _depth(text, style["size"])
        top, looks = top + self.head, styles(self.rows)
        if self.is_sweep:
            draw_panel(panel_at(figure, 0, top, 5.1, PANEL, LEGENDS), self.rows, "")
            draw_ranking(panel_at(figure, 5.15, top, 3.2, PANEL, LEGENDS), self.ok, self.tried, looks)
            draw_knobs(panel_at(figure, 8.45, top, 3.1, PANEL, LEGENDS), self.tried)
        elif self.lines and not self.list_height:
            draw_panel(panel_at(figure, 0, top, 6.6, PANEL), self.rows, "")
            draw_shares(panel_at(figure, 6.7, top, 4.8, PANEL), self.shares, range(self.lines), looks)
        else:
            parts = _parts(self.rows)
            rooms = [(0, 7.8), (7.9, 3.6)] if len(parts) > 1 else [(0, across - 0.1)]
            for part, (left, room) in reversed(list(zip(parts, rooms, strict=True))):
                title = case_title(part["case_id"]) if len(parts) > 1 else ""
                draw_panel(panel_at(figure, left, top, room, PANEL), part, title)
            if self.lines:
                self._draw_list(figure, top + PANEL + 0.1, looks)

    def _draw_list(self, figure: NotebookFigure, top: float, looks: Looks) -> None:
        each, step = math.ceil(self.lines / self.columns), (WIDTH - 0.1) / self.columns
        for at, first in enumerate(range(0, self.lines, each)):
            panel = panel_at(figure, at * step, top, step, self.list_height - 0.1)
            draw_shares(panel, self.shares, range(first, first + each), looks)


def _depth(text: str, size: float) -> float:
    """In inches, with the space below."""
    return (1.25 * size * (text.count("\n") + 1) + 2) / 72


def _verdict(row: pd.Series) -> str:
    if not row["speedup"] > 0:
        return ""
    interval = (
        f" (95% interval {row['speedup_low']:.3f} to {row['speedup_high']:.3f})" if row["speedup_low"] > 0 else ""
    )
    return f" · the best is {row['speedup']:.3f}× {row['baseline']}{interval}"
