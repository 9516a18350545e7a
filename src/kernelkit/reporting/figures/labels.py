"""Places labels where they cover no point, line or other label."""

from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection

from kernelkit.reporting.figures.canvas import INK, SMALL, width

# The side of its anchor that a label takes, as signs of x and y.
AROUND = [(1, 0), (1, -1), (0, -1), (-1, 0), (-1, -1), (1, 1), (0, 1), (-1, 1)]
LEADERS = (14, 24, 36, 50, 66)
"""In points: how far a name may stand from its point, at the end of a thin line."""
CLEARANCE = (12, 6)
"""In points, across and up: what such a name keeps between itself and any marker."""
OWN_MARKER = 10
"""In points: how far a point's marker reaches, with those that touch it."""


class Labels:
    """A map of the panel with a cell per typographic point, which says what is taken.

    Make it once the panel has its final size and its data.
    """

    def __init__(self, ax: Axes) -> None:
        self.ax, self.scale = ax, 72 / ax.figure.dpi
        self.taken = np.zeros(np.ceil(np.multiply(ax.bbox.size, self.scale)).astype(int), np.bool_)
        self._written = np.zeros_like(self.taken)
        markers = [line for line in ax.lines if line.get_linestyle() == "None"]
        for line in markers:
            self.avoid(self.locate(*line.get_data()), int(line.get_markersize() / 2 + 1))
        self.marked = self.taken.copy()
        for line in set(ax.lines).difference(markers):
            self._avoid_line(*line.get_data())
        for inset in ax.child_axes:
            box: Any = inset.get_tightbbox()
            (x0, y0), (x1, y1) = ((box.get_points() - ax.bbox.p0) * self.scale).clip(0).astype(int)
            self.taken[x0:x1, y0:y1] = self._written[x0:x1, y0:y1] = True

    def locate(self, x: Any, y: Any) -> np.ndarray:
        return (self.ax.transData.transform(np.column_stack([x, y])) - self.ax.bbox.p0) * self.scale

    def avoid(self, spots: np.ndarray, radius: int, text: bool = False) -> None:
        """No leader crosses `text`."""
        for x, y in set(map(tuple, spots.round().astype(int).tolist())):
            area = np.s_[max(x - radius, 0) : max(x + radius + 1, 0), max(y - radius, 0) : max(y + radius + 1, 0)]
            self.taken[area] = True
            self._written[area] |= text

    def _avoid_line(self, x: Any, y: Any) -> None:
        """With a cell to either side, for its width and for the rounding of a label's place."""
        for start, end in pairwise(self.locate(x, y)):
            self.avoid(np.linspace(start, end, 150), 1)

    def line(self, x: list[float], y: list[float], **style: Any) -> None:
        self._avoid_line(x, y)
        self.ax.plot(x, y, **style)

    def place(
        self,
        text: str,
        anchors: Iterable[tuple[float, float]],
        sides: Sequence[tuple[int, int]] = AROUND,
        gap: float = 5,
        color: str = INK,
    ) -> tuple[float, float] | None:
        """Takes the first free place and returns its anchor. With none, the label is left out."""
        size = np.array([width(text) + 2, SMALL * (1.2 * text.count("\n") + 1.1)])
        for anchor in anchors:
            spot = self.locate(*anchor)[0]
            for side in map(np.array, sides):
                corner = spot + side * gap + (side - 1) * size / 2
                low, high = corner.round().astype(int), np.ceil(corner + size).astype(int)
                area = np.s_[low[0] : high[0], low[1] : high[1]]
                if (low < 0).any() or (high > self.taken.shape).any() or self.taken[area].any():
                    continue
                style: dict[str, Any] = {"textcoords": "offset points", "size": SMALL, "color": color}
                if gap >= LEADERS[0] and (
                    self._is_beside_marker(low, high) or not self._lead(spot, side * (gap - 1.5))
                ):
                    continue
                self.taken[area] = self._written[area] = True
                align = {"ha": ["center", "left", "right"][side[0]], "va": ["center", "bottom", "top"][side[1]]}
                self.ax.annotate(text, anchor, side * gap, **style | align)
                return anchor
        return None

    def name(self, text: str, points: Sequence[tuple[float, float]], crowded: bool, color: str = INK) -> bool:
        """Beside one of the points; or further off, if there is no room or it could be taken for another's."""
        gaps = LEADERS if crowded else (5.5, *LEADERS)
        return any(self.place(text, points, gap=gap, color=color) for gap in gaps)

    def _is_beside_marker(self, low: np.ndarray, high: np.ndarray) -> bool:
        """A name there would be read as that marker's, wherever its leader goes."""
        (x0, y0), (x1, y1) = (low - CLEARANCE).clip(0), high + CLEARANCE
        return bool(self.marked[x0:x1, y0:y1].any())

    def _lead(self, spot: np.ndarray, offset: np.ndarray) -> bool:
        """Draws the line from a point to its name, unless it would cross a label or seem to come from another point."""
        path = np.linspace(spot, spot + offset, 70).clip(0, np.subtract(self.taken.shape, 1)).astype(int)
        away = path[np.hypot(*(path - spot).T) > OWN_MARKER]
        if self._written[path[:, 0], path[:, 1]].any() or self.marked[away[:, 0], away[:, 1]].any():
            return False
        self.taken[path[:, 0], path[:, 1]] = True
        ends = self.ax.transData.inverted().transform(np.array([spot, spot + offset]) / self.scale + self.ax.bbox.p0)
        self.ax.add_collection(LineCollection([ends], colors="#999999", linewidths=0.4, zorder=2), autolim=False)
        return True
