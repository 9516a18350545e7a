"""What all figures share: colours, text, axes and files."""

import io
import math
import textwrap
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, cast

import numpy as np
from matplotlib import rc_context, rcParams
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.backend_bases import RendererBase
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.dates import AutoDateLocator, ConciseDateFormatter
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties
from matplotlib.textpath import text_to_path
from matplotlib.ticker import Locator, LogLocator, NullLocator

from kernelkit.core.errors import InputError, unknown

# Okabe and Ito's colour-blind-safe palette. Shapes repeat every distinction that colour makes.
COLOURS = ["#0072B2", "#009E73", "#CC79A7", "#56B4E9"]
BASELINE_COLOURS = ["#D55E00", "#E69F00", "#000000"]
INK, GREY = "#222222", "#666666"
TINY, SMALL, NORMAL = 6.5, 7.5, 9


class NotebookFigure(Figure):
    """Unknown to pyplot, so it is freed like any object and a notebook shows it only as a value."""

    def __init__(self, width: float, height: float, layout: Any = "none") -> None:
        self.on_resize: list[Callable[[], None]] = []
        super().__init__(figsize=(width, height), facecolor="white", layout=layout)
        FigureCanvasAgg(self)
        avoid_type3(self)

    def set_size_inches(self, w: Any, h: float | None = None, forward: bool = True) -> None:
        before = self.get_size_inches()
        super().set_size_inches(w, h, forward)
        if not np.allclose(before, self.get_size_inches()):  # A change of dpi, as in `savefig`, comes here too.
            for arrange in list(self.on_resize):
                arrange()

    def __getstate__(self) -> dict[str, Any]:
        """A copy or a pickle keeps the layout as it is."""
        return cast(dict[str, Any], super().__getstate__()) | {"on_resize": []}

    def _repr_png_(self) -> bytes:
        image = io.BytesIO()
        self.savefig(image, format="png", dpi=110)
        return image.getvalue()


def avoid_type3(figure: Figure) -> None:
    """Publishers refuse Type 3 fonts, matplotlib's default. This figure never has them; the user's settings stay."""
    vars(figure).update(savefig=partial(_savefig, figure), draw=partial(_draw, figure))


def _savefig(figure: Figure, fname: Any, **options: Any) -> None:
    # A PdfPages embeds its fonts when it is closed, as the settings are then.
    with rc_context({} if hasattr(fname, "get_pagecount") else {"pdf.fonttype": 42, "ps.fonttype": 42}):
        type(figure).savefig(figure, fname, **options)


def _draw(figure: Figure, renderer: Any) -> None:
    """Where the type of the fonts is not ours to choose, text is drawn as outlines."""
    kind = figure.canvas.get_default_filetype()
    if (kind == "pdf" and rcParams["pdf.fonttype"] == 3) or (kind == "ps" and rcParams["ps.fonttype"] == 3):
        renderer.draw_text = partial(RendererBase.draw_text, renderer)
    type(figure).draw(figure, renderer)


def save(figure: Figure, stem: str | Path, formats: Iterable[str] = ("png", "svg")) -> list[Path]:
    """Writes `stem` with each format's suffix, and returns the files."""
    files, known = [], figure.canvas.get_supported_filetypes()
    for kind in [formats] if isinstance(formats, str) else formats:
        if kind not in known:
            raise InputError(unknown("figure format", kind, known))
        files.append(Path(f"{stem}.{kind}"))
        undated: dict[str, Any] = {"svg": {"Date": None}, "pdf": {"CreationDate": None}}
        try:
            files[-1].parent.mkdir(parents=True, exist_ok=True)
            # With a fixed salt and no date, a figure saved again is the same file.
            with rc_context({"pdf.fonttype": 42, "svg.hashsalt": "kernelkit"}):
                figure.savefig(files[-1], dpi=170, metadata=undated.get(kind))
        except OSError as error:
            raise InputError(f"cannot write {files[-1]}: {error.strerror}") from None
    return files


def plain(text: object, limit: int = 400) -> str:
    """A user's text on one line, shortened in the middle, and never read as mathematics."""
    line = " ".join("".join(letter if letter.isprintable() else " " for letter in str(text)).split())
    if len(line) > limit:
        line = f"{line[: limit // 2]}…{line[-((limit - 1) // 2) :]}"
    return line.replace("$", r"\$")


@lru_cache(4096)
def width(text: str, size: float = SMALL) -> float:
    """In points. Hinting makes small text on a screen a little wider than its outlines."""
    if "\n" in text:
        return max(width(line, size) for line in text.split("\n"))
    return 1.06 * text_to_path.get_text_width_height_descent(text, FontProperties(size=size), False)[0]


def wrap(text: str, room: float, size: float = SMALL) -> str:
    """With line breaks where a line would be wider than `room`, in points. No letter is lost."""
    lines = []
    for paragraph in text.split("\n"):
        letters = len(paragraph) or 1
        while letters > 1 and max(width(line, size) for line in textwrap.wrap(paragraph, letters) or [""]) > room:
            letters = min(letters - 1, int(1.15 * len(paragraph) * room / width(paragraph, size))) or 1
        lines += [line.removesuffix(" ·").removeprefix("· ") for line in textwrap.wrap(paragraph, letters)]
    return "\n".join(lines)


def number(value: float) -> str:
    """Three significant digits, and no exponent."""
    if not math.isfinite(value) or value == 0:
        return f"{value:g}"
    text = f"{value:,.{max(0, 2 - math.floor(math.log10(abs(value))))}f}"
    return text.rstrip("0").rstrip(".") if "." in text else text


def prefixed(value: float, _: object = None) -> str:
    for size, prefix in ((1e12, "T"), (1e9, "G"), (1e6, "M")):
        if value >= size:
            return number(value / size) + prefix
    return number(value)


class _LogTicks(LogLocator):
    """As many ticks as the axis has room for when it is drawn."""

    def __call__(self) -> Any:
        axis: Any = self.axis
        low, high = axis.get_view_interval()
        across = axis.axis_name == "x"
        length = axis.axes.bbox.size[0 if across else 1] / axis.figure.dpi
        room = length / (0.5 if across else 0.25)  # In ticks.
        steps: tuple[float, ...] = (1, 1.5, 2, 3, 4, 5, 6, 8)
        if high > 6 * low or 8 * math.log10(high / low) > room:
            steps = (1,) if high > 15 * low and 3 * math.log10(high / low) > 0.9 * room else (1, 2, 5)
        self.set_params(subs=steps, numticks=max(3, int(room)) if len(steps) == 1 else 12)
        ticks = np.asarray(self.tick_values(low, high))
        if len(steps) == 1 and np.count_nonzero((low <= ticks) & (ticks <= high)) < 2:  # One tick gives no scale.
            ticks = np.outer(10.0 ** np.arange(math.floor(math.log10(low)), math.log10(high)), (1, 2, 5)).ravel()
            ticks = ticks[(low <= ticks) & (ticks <= high)][[0, -1]]
        return ticks


class _NameTicks(Locator):
    """Ticks at 0, 1 and so on, or at every few of those if they would be less than `pitch` points apart."""

    def __init__(self, names: Sequence[str], pitch: float) -> None:
        self.names, self.pitch = names, pitch

    def __call__(self) -> Any:
        axis: Any = self.axis
        length = points_of(axis.axes)[0 if axis.axis_name == "x" else 1]
        needed = self.pitch * np.ptp(axis.get_view_interval())
        return np.arange(0, len(self.names), max(1, math.ceil(0.99 * needed / length)))

    def name(self, place: float, _: object = None) -> str:
        return self.names[round(place)] if 0 <= round(place) < len(self.names) else ""


def name_ticks(axis: Axis, names: Sequence[str], pitch: float = 10, **style: Any) -> None:
    """Names as many as the axis has room for when it is drawn."""
    axis.set_major_locator(ticks := _NameTicks(names, pitch))
    axis.set_major_formatter(ticks.name)
    axis.set_tick_params(**style)


def points_of(ax: Axes) -> np.ndarray:
    """Its width and height, in points."""
    return np.multiply(ax.bbox.size, 72 / ax.figure.dpi)


def dress(ax: Axes, xlabel: str, ylabel: str, log: str = "") -> None:
    """Labels and grid. `log` names the axes that are logarithmic."""
    for name, axis, label in (("x", ax.xaxis, xlabel), ("y", ax.yaxis, ylabel)):
        axis.set_label_text(label, fontsize=NORMAL, color=INK)
        if name in log:
            axis.set_major_locator(_LogTicks())
            axis.set_minor_locator(NullLocator())
            axis.set_major_formatter(prefixed)
    ax.tick_params(labelsize=8, length=2.5, color=GREY, labelcolor=INK)
    ax.grid(True, color="#E8E8E8", linewidth=0.6)
    ax.set_axisbelow(True)
    ax.spines[["top", "right"]].set_visible(False)
    ax.spines[["left", "bottom"]].set_color(GREY)


def date_axis(ax: Axes) -> None:
    ax.xaxis.set_major_locator(dates := AutoDateLocator(minticks=3))
    ax.xaxis.set_major_formatter(ConciseDateFormatter(dates))
    ax.xaxis.get_offset_text().set_fontsize(SMALL)


def dots(ax: Axes, x: Any, y: Any, **style: Any) -> Artist:
    """Markers on axes whose limits are set. Of a crowd, one is drawn for each spot that they cover."""
    points = np.column_stack([x, y]).astype(float)
    if len(points) > 2000:
        spots = np.nan_to_num(ax.transData.transform(points) * 72 / ax.figure.dpi).round()
        points = points[np.unique(spots @ [1e6, 1], return_index=True)[1]]
    return ax.plot(*points.T, linestyle="none", rasterized=len(points) > 2000, **style)[0]


def notice(ax: Axes, text: str) -> None:
    """Says why a panel is empty."""
    ax.set(xticks=[], yticks=[])
    ax.spines[:].set_color("#CCCCCC")
    text = wrap(text, 0.95 * points_of(ax)[0], NORMAL)
    ax.text(0.5, 0.5, text, transform=ax.transAxes, ha="center", va="center", fontsize=NORMAL, color=GREY)
