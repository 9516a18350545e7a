"""Fits axes, their title and their legend into a given room, so that nothing covers data or is clipped."""

import math
from collections.abc import Callable, Mapping
from functools import partial
from numbers import Real
from typing import Any, cast

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.layout_engine import ConstrainedLayoutEngine
from matplotlib.legend import Legend
from matplotlib.transforms import Bbox, offset_copy

from kernelkit.core.errors import InputError, require_type
from kernelkit.reporting.figures.canvas import (
    INK,
    NORMAL,
    SMALL,
    TINY,
    NotebookFigure,
    avoid_type3,
    plain,
    points_of,
    width,
    wrap,
)

Size = float | tuple[float, float] | None
"""A width in inches, or a width and a height."""

PAGE_WIDTH = 7.0
NARROW = 4.5
"""In inches. Below it, a figure is taken to stand in one column of a paper."""
CRAMPED = (2.8, 2.9)
"""In inches. A room that is narrower or lower, as for three panels across a page, gets smaller text."""
HINTING = 1.08
"""How much wider text may come out at another resolution."""
LEGEND_GROWTH = 1.12
"""How much higher a legend may come out there, as each of its lines is rounded up to whole pixels."""
LEGEND_LINES = 12
SMALLEST, LARGEST = 1.5, 100
EDGE = 3
"""In points: the free border of a room."""
KEY, LINE = 3.75, 1.45
"""In multiples of the text's size: what a legend's entry needs beside its text, and the height of its line."""


def parse_size(size: Size) -> tuple[float, float | None]:
    sides: Any = [PAGE_WIDTH] if size is None else list(size) if isinstance(size, tuple | list | np.ndarray) else [size]
    if len(sides) not in (1, 2) or not all(isinstance(s, Real) and SMALLEST <= float(s) <= LARGEST for s in sides):
        raise InputError(f"size must be a width or (width, height), from {SMALLEST} to {LARGEST} inches, not {size!r}")
    return float(sides[0]), float(sides[1]) if sides[1:] else None


def require_options(ax: Axes | None, title: str | None, size: Size) -> None:
    """Of the three that every figure takes."""
    require_type("ax", ax, Axes | None, "matplotlib axes")
    require_type("title", title, str | None, "text")
    parse_size(size)
    if ax is not None and size is not None:
        raise InputError("size= is for a new figure, and ax= has one already; give one of them")


class Panel:
    """Axes within a room, which is given in fractions of the figure. They never grow past the place that they had."""

    def __init__(self, ax: Axes, room: Bbox | None = None) -> None:
        self.ax, self.home = ax, ax.get_position(original=True).frozen()
        self.room = room or _room_of(ax)
        self.wanted_height: float | None = None
        """Of the axes, in inches, where the figure may grow to give it."""
        self._title, self._shown, self._note = "", "", ""
        self._entries: Mapping[str, Artist] = {}
        self._box: Legend | None = None
        self._legend_size: np.ndarray | None = None
        """Of the room for which the legend was made."""
        self._shrunk = False

    @property
    def figure(self) -> Figure:
        return cast(Figure, self.ax.figure.figure)

    @property
    def size(self) -> np.ndarray:
        """Of the room, in points."""
        return np.multiply(self.room.size, self.ax.figure.bbox.size) * 72 / self.figure.dpi

    @property
    def narrow(self) -> bool:
        return bool(self.size[0] < NARROW * 72)

    @property
    def cramped(self) -> bool:
        across, down = self.size / 72
        return bool(across < CRAMPED[0] or (down < CRAMPED[1] and not self.wanted_height))

    @property
    def text_size(self) -> float:
        """Of the legend, and of names along an axis."""
        if self.size[0] < CRAMPED[0] * 72:
            return TINY
        return SMALL - 0.5 if self.cramped else SMALL

    def arrange(self, title: str, entries: Mapping[str, Artist] | None = None, note: str = "") -> None:
        """Puts the title above and the legend below, with `note` at its head. Call it before labels are placed."""
        self._title, self._entries, self._note = title, entries or {}, note
        self._shown = self.ax.get_title()
        self._legend_size, self._shrunk = None, False
        self.refit()
        if engine := self.figure.get_layout_engine():
            engine.execute(self.figure)

    def refit(self) -> None:
        ax, scale = self.ax, self.figure.dpi / 72
        if self.cramped and not self._shrunk:
            self._shrink_text()
        if ax.get_title() == self._shown:  # Or else the user has set another.
            size = self.text_size + 0.5 if self.cramped else NORMAL - 1 if self.narrow else NORMAL
            lines = "\n".join(plain(line) for line in self._title.split("\n"))
            self._shown = wrap(lines, self.size[0] - 2 * EDGE, size)
            ax.set_title(self._shown, size=size, color=INK, pad=0)
        above = ax.title.get_window_extent().height + 5 * scale if ax.get_title() else 0
        fitted = self._legend_size
        resized = fitted is not None and ax.get_legend() is self._box and not np.allclose(fitted, self.size, atol=0.5)
        if (self._entries or self._note) and (fitted is None or resized):
            self._legend(above / scale)
        box = self._box if ax.get_legend() is self._box else None  # Or else the user has set another.
        growth = LEGEND_GROWTH if self.wanted_height else 1  # A fixed height has short legends, and no room to spare.
        below = growth * box.get_window_extent().height + 4 * scale if box else 0
        shortest = np.full(2, np.inf)  # A label that was wrapped stays so, or it and the size might take turns.
        for _ in range(4):  # The ticks and the labels' lines, and so the margins, follow the size.
            before = ax.bbox.frozen()
            self._place(below, above)
            shortest = np.minimum(shortest, points_of(ax))
            if not self._wrap_labels(shortest) and np.allclose(before.extents, ax.bbox.extents, atol=0.5):
                break
        # Both are centred on the room, which is wider than the axes.
        shift = (self.room.transformed(ax.figure.transSubfigure).intervalx.mean() - ax.bbox.intervalx.mean()) / scale
        ax.title.set_transform(offset_copy(ax.transAxes, self.figure, shift, 6, "points"))
        if box:
            drop = (self._extent().y0 - ax.bbox.y0) / scale - 4
            box.set_bbox_to_anchor((0.5, 0), offset_copy(ax.transAxes, self.figure, shift, drop, "points"))

    def _shrink_text(self) -> None:
        for ax in (self.ax, *self.ax.child_axes):
            ax.tick_params(labelsize=self.text_size, pad=2)
            for axis in (ax.xaxis, ax.yaxis):
                axis.label.set_fontsize(self.text_size + 1)
                axis.labelpad = 2
        self._shrunk = True

    def _extent(self) -> Bbox:
        """Of the axes with their ticks, labels and colour bar."""
        parts = [part.get_tightbbox() for part in (self.ax.xaxis, self.ax.yaxis, *self.ax.child_axes)]
        parts += [text.get_window_extent() for text in self.ax.texts if text.get_gid() == "margin"]
        return Bbox.union([self.ax.bbox, *filter(None, parts)])

    def _names_growth(self) -> float:
        """How much wider the y axis's names may come out, in pixels. Hinting may have narrowed them at this dpi."""
        names = self.ax.get_yticklabels()
        widest = max((width(name.get_text(), float(name.get_fontsize())) for name in names), default=0)
        return widest * self.figure.dpi / 72 - max((name.get_window_extent().width for name in names), default=0)

    def _place(self, below: float, above: float) -> None:
        ax, dpi = self.ax, self.figure.dpi
        drawn = np.abs(np.subtract(self._extent().extents, ax.bbox.extents))
        labels = drawn * [HINTING, 1, HINTING, 1]
        labels[0] = max(labels[0], drawn[0] + self._names_growth())
        margins = labels + EDGE * dpi / 72 + [0, below, 0, above]
        if self.wanted_height:
            height = self.wanted_height + (margins[1] + margins[3]) / dpi
            Figure.set_size_inches(self.figure, self.figure.get_figwidth(), height)
        room, home = (box.transformed(ax.figure.transSubfigure) for box in (self.room, self.home))
        low, high = np.maximum(room.p0 + margins[:2], home.p0), np.minimum(room.p1 - margins[2:], home.p1)
        high = np.maximum(high, low + np.multiply(0.2, room.size))
        managed = ax.get_in_layout()
        ax.set_position(Bbox([low, high]).transformed(ax.figure.transSubfigure.inverted()))
        ax.set_in_layout(managed)

    def _wrap_labels(self, lengths: np.ndarray) -> bool:
        """To axes of these lengths, in points. Returns whether either label changed."""
        labels = self.ax.xaxis.label, self.ax.yaxis.label
        before = [label.get_text() for label in labels]
        for label, text, length in zip(labels, before, lengths, strict=True):
            size = label.get_fontproperties().get_size_in_points()
            label.set_text(wrap(" ".join(text.split()), max(length + 20, 60), size))
        return before != [label.get_text() for label in labels]

    def _legend(self, title_height: float) -> None:
        """With the title, it takes half of a fixed height at most, and it says what it leaves out."""
        free = min(self.size[1] / 2 - title_height, self.size[1] / 3)
        most_lines = LEGEND_LINES if self.wanted_height else max(2, int(free / (LINE * self.text_size)))
        make = partial(self.ax.legend, loc="upper center", borderaxespad=0)
        self._box = legend(make, self._entries, self._note, self.size[0], self.text_size, most_lines)
        self._legend_size = self.size


def legend(
    make: Callable[..., Legend], entries: Mapping[str, Artist], note: str, across: float, size: float, most_lines: int
) -> Legend:
    """In as many columns as fit `across`, in points. `make` is the `legend` of the axes or the figure."""
    room = across - 2 * EDGE - 4
    texts = [wrap(plain(label), room - KEY * size - 4, size) for label in entries]
    count, columns = _columns(texts, room, most_lines, size)
    notes = [note, f"{count} of {len(texts)} named" if count < len(texts) else ""]
    note = wrap(plain("; ".join(filter(None, notes))), room - 4, size)
    box = make(
        list(entries.values())[:count], ["-"] * count, ncols=columns, columnspacing=1, handletextpad=0.5,
        handlelength=2.2, labelspacing=0.3, fancybox=False, framealpha=1, edgecolor="#CCCCCC" if count else "none",
        title=note or None, fontsize=size, title_fontsize=size,
    )  # fmt: skip
    box.get_frame().set_linewidth(0.6)
    for shown, text in zip(box.get_texts(), texts, strict=False):
        shown.set_text(text)  # Given to legend(), a label that starts with _ would be dropped.
    return box


def suptitle(figure: Figure, title: str) -> float:
    """A title over several panels. Returns the height that it needs, in inches."""
    size = NORMAL - 1 if figure.get_figwidth() < NARROW else NORMAL
    text = wrap("\n".join(map(plain, title.split("\n"))), figure.get_figwidth() * 72 - 2 * EDGE, size)
    # A layout engine places the title itself. Otherwise it hangs from the top, whatever the height becomes.
    top: dict[str, Any] = {"y": 1, "transform": offset_copy(figure.transFigure, figure, 0, -EDGE, "points")}
    if text:
        figure.suptitle(text, size=size, color=INK, **{} if figure.get_layout_engine() else top)
    return 0.17 * len(text.splitlines()) + 0.05


def _columns(texts: list[str], room: float, most_lines: int, size: float) -> tuple[int, int]:
    """How many of a legend's entries fit, and in how many columns."""
    for count in range(min(len(texts), 8 * most_lines), 1, -1):
        for columns in range(min(count, 8), 0, -1):
            parts = ["\n".join(part) for part in np.array_split(texts[:count], columns)]
            across = sum(width(part, size) + KEY * size for part in parts)
            if across <= room and max(part.count("\n") for part in parts) < most_lines:
                return count, columns
    return min(len(texts), 1), 1


def _room_of(ax: Axes) -> Bbox:
    """What a user's axes may use: their place, and their share of the space around it."""
    place = ax.get_position(original=True)
    if (spec := ax.get_subplotspec()) is None:
        margins = np.array([[-0.65, -0.5], [0.2, 0.45]]) * ax.figure.dpi / ax.figure.bbox.size
        return Bbox((place.get_points() + margins).clip(0, 1))
    # An engine moves axes about, so there the grid's own cell says more than their present place.
    cell, grid, top = spec.get_position(cast(Figure, ax.figure)), spec.get_gridspec(), spec.get_topmost_subplotspec()
    bottoms, tops, lefts, rights = grid.get_grid_positions(cast(Figure, ax.figure))
    across = lefts[1] - rights[0] if grid.ncols > 1 else 0
    down = bottoms[0] - tops[1] if grid.nrows > 1 else 0
    return Bbox.from_extents(
        0 if spec.is_first_col() and top.is_first_col() else cell.x0 - 0.85 * across,
        0 if spec.is_last_row() and top.is_last_row() else cell.y0 - down / 2,
        1 if spec.is_last_col() and top.is_last_col() else cell.x1 + 0.15 * across,
        1 if spec.is_first_row() and top.is_first_row() else cell.y1 + down / 2,
    )


def _adjust(panel: Panel, adjust: Callable[..., None], *args: Any, **options: Any) -> None:
    """`subplots_adjust`, and so `tight_layout`, would put the axes back over their title and legend."""
    adjust(*args, **options)
    if panel.ax in panel.figure.axes:
        panel.home, panel.room = panel.ax.get_position(original=True).frozen(), _room_of(panel.ax)
        panel.refit()


class _Cell:
    """Keeps a panel to its cell of a constrained layout.

    That engine gives all axes of a grid one size, so one panel's legend would shrink them all, after their labels were
    placed. It is therefore shown the margins that the axes had before, and the panel fits itself within those.
    """

    def __init__(self, panel: Panel, engine: ConstrainedLayoutEngine) -> None:
        ax, self.panel = panel.ax, panel
        engine.execute(panel.figure)
        if isinstance(earlier := getattr(ax.get_tightbbox, "__self__", None), _Cell):
            earlier.panel = panel
            engine.execute(panel.figure)
            return
        decorated = ax.get_tightbbox(for_layout_only=True) or ax.bbox
        self._margins = (decorated.get_points() - ax.bbox.get_points()) / panel.figure.dpi
        self._execute = vars(engine).get("execute") or partial(type(engine).execute, engine)  # As can be pickled.
        vars(ax)["get_tightbbox"], vars(engine)["execute"] = self.get_tightbbox, self.execute
        engine.execute(panel.figure)

    def _claimed(self) -> Bbox:
        ax = self.panel.ax
        place = ax.get_position(original=True).transformed(ax.figure.transSubfigure)
        return Bbox(place.get_points() + self._margins * self.panel.figure.dpi)

    def get_tightbbox(self, *args: Any, for_layout_only: bool = False, **options: Any) -> Bbox | None:
        return self._claimed() if for_layout_only else Axes.get_tightbbox(self.panel.ax, *args, **options)

    def execute(self, figure: Figure) -> Any:
        result, panel = self._execute(figure), self.panel
        if panel.ax in figure.axes and panel.ax.get_in_layout():
            panel.home = panel.ax.get_position(original=True).frozen()
            room = self._claimed().padded(EDGE * figure.dpi / 72)  # The engine leaves a border too.
            panel.room = room.transformed(panel.ax.figure.transSubfigure.inverted())
            panel.refit()
        return result


def open_panel(ax: Axes | None, size: Size, height: float | None = None) -> Panel:
    """The user's axes, or those of a new figure. Unless `size` has a height, the new axes get `height`, in inches."""
    if ax is not None:
        panel = Panel(ax)
        avoid_type3(panel.figure)
        vars(panel.figure)["subplots_adjust"] = partial(_adjust, panel, panel.figure.subplots_adjust)
        if isinstance(engine := panel.figure.get_layout_engine(), ConstrainedLayoutEngine) and ax.get_subplotspec():
            _Cell(panel, engine)
        return panel
    across, down = parse_size(size)
    height = height or min(0.5 * across + 0.1, 3.3)
    (panel,) = panel_grid(NotebookFigure(across, down or height + 1.5), 1, 1)
    panel.wanted_height = None if down else height

    def keep_size() -> None:
        panel.wanted_height = None

    cast(NotebookFigure, panel.figure).on_resize.insert(0, keep_size)
    return panel


def panel_at(figure: NotebookFigure, left: float, top: float, across: float, down: float, foot: float = 0) -> Panel:
    """A room given in inches, from the figure's upper left corner. At least `foot` of it lies below the axes."""
    width, height = figure.get_size_inches()
    room = Bbox.from_bounds(left / width, 1 - (top + down) / height, across / width, down / height)
    place = Bbox.from_extents(room.x0, room.y0 + foot / height, room.x1, room.y1)
    panel = Panel(figure.add_axes(place.bounds, fc="white"), room)
    figure.on_resize.append(panel.refit)
    return panel


def panel_grid(figure: NotebookFigure, count: int, columns: int, top: float = 0) -> list[Panel]:
    """Equal rooms that fill the figure below `top`, in inches, row by row."""
    across, down = figure.get_figwidth() / columns, (figure.get_figheight() - top) / math.ceil(count / columns)
    return [panel_at(figure, at % columns * across, top + at // columns * down, across, down) for at in range(count)]
