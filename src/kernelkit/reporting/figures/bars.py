"""A measure as bars: a group for each op, case or other value, and a bar for each tag."""

from collections.abc import Sequence
from statistics import geometric_mean
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import PercentFormatter

from kernelkit.reporting.figures.canvas import GREY, INK, TINY, dress, name_ticks, number, plain, points_of, width, wrap
from kernelkit.reporting.figures.layout import Panel, Size, open_panel, parse_size
from kernelkit.reporting.figures.rows import TITLES, heading, interval, measure, roof_name, roof_of
from kernelkit.reporting.figures.styles import hatch, styles
from kernelkit.reporting.names import shortened
from kernelkit.reporting.series import SETTING, by_merit, by_numbers, level_name, levels, sizes_of, spelled, variants

GROUPS = ("op", "family", "dtype", "tag", *SETTING)
"""By these, a bar may stand for several cases."""
DOT: dict[str, Any] = {"ls": "none", "marker": "o", "ms": 2.6, "mfc": "white", "mew": 0.6}
FEW_VARIANTS = 4
"""More than these cannot be told apart by shades or dashes."""
FAR_ROOF = 8
"""A roof this many times above every bar would flatten them all, and is left out."""
SURROUND = 100
"""In points: the height of the title, the x axis and the legend together."""
LOG_SPREAD = 30
"""Times or speedups that differ by more than this factor get a logarithmic axis."""


def draw_bars(
    rows: pd.DataFrame, x: pd.Series, y: str, ax: Axes | None, size: Size, title: str | None, note: str
) -> Figure:
    looks, (factor, label) = styles(rows), measure(rows, y)
    baselines = rows["role"] == "baseline"
    lone = rows[baselines].groupby("case_id")["tag"].nunique() == 1
    if y == "speedup" and not baselines.all() and lone.mean() > 0.5 and x.name != "tag":
        rows = rows[~baselines]  # A case's only baseline is the line at 1.
    cases = _cases(rows, x, y, factor)
    if cases["variant"].nunique() > FEW_VARIANTS:  # They are named on the axis.
        x = (spelled(x[cases.index]) + (", " + cases["variant"]).str.removesuffix(", ")).rename("case")
        x, cases = x.loc[sorted(x.index, key=lambda at: by_numbers(x[at]))], cases.assign(variant="")
    elif cases["case"].nunique() == cases["x"].nunique() == 1 and cases["tag"].nunique() > FEW_VARIANTS:
        x = cases["tag"]  # So are the tags of a lone group.
    groups = levels(x[x.index.isin(cases.index)])
    cases["group"] = x.map({level: at for at, level in enumerate(groups)})
    names = [plain(level_name(level)) for level in groups]
    series = sorted(cases.groupby(["tag", "variant"], sort=False), key=lambda item: list(looks).index(item[0][0]))
    # Bars of one tag need no room for the others.
    slots = 1 if cases.drop_duplicates(["tag", "variant", "group"])["group"].is_unique else len(series)

    across = parse_size(size)[0] * 72 if ax is None else Panel(ax).size[0]
    each = (across - 50) / len(groups)
    upright = each / slots > 8 and all(width(word, 8) < each - 4 for name in names for word in name.split())
    height = None if upright else max(len(groups) * (0.105 * slots + 0.045), 0.6)
    panel = open_panel(ax, size, height)
    ax = panel.ax
    # Where a given height cannot list the names, they may fit on their sides below upright bars.
    listed_height = len(names) * listed(panel, names)[1] + SURROUND
    turned = not (upright or panel.wanted_height) and listed_height > panel.size[1] and each > max(3 * slots, 10)
    turned = turned and max(width(name, panel.text_size) for name in names) < 0.42 * panel.size[1]
    upright = upright or turned

    entries: dict[str, Artist] = {}
    ends: list[tuple[float, float, str]] = []
    roofs: dict[float, float] = {}
    variant_names = list(cases["variant"].unique())
    for at, ((tag, variant), own) in enumerate(series):
        shade = 1 - 0.7 * variant_names.index(variant) / len(variant_names)
        style: dict[str, Any] = {"edgecolor": "white", "lw": 0}
        style |= {"facecolor": (looks[tag]["color"], shade), "hatch": hatch(looks[tag])}
        name = ", ".join(filter(None, [tag, variant]))
        if variant or x.name != "tag":
            entries[name] = Patch(**style)
        offset = 0.8 * ((at % slots + 0.5) / slots - 0.5)
        ends += _bars(ax, own.assign(place=own["group"] + offset), upright, 0.8 / slots, style | {"label": name}, y)
        roofs |= dict(zip(own["group"] + offset, own["roof"], strict=True))
    if roofs := {place: roof for place, roof in roofs.items() if roof > 0}:
        sides = np.add.outer([-0.4 / slots, 0.4 / slots], list(roofs))
        entries[roof_name(rows)] = (ax.hlines if upright else ax.vlines)(list(roofs.values()), *sides, color=INK, lw=1)
    if y in ("speedup", "sol"):
        line = (ax.axhline if upright else ax.axvline)(1, color=GREY, linewidth=0.9, linestyle="--", zorder=0.9)
        entries["the roofline" if y == "sol" else "the baseline"] = line
    averaged = cases.duplicated(["tag", "variant", "group"]).any()
    notes = [note, "bars: geometric means; dots: cases" if averaged else ""]

    side = "" if x.name in (*GROUPS, "case", "case_id") else plain(TITLES.get(str(x.name), x.name))
    least, most = cases["value"].min(), cases["value"].max()
    log = ("y" if upright else "x") if y in ("speedup", "time_us") and most > LOG_SPREAD * least > 0 else ""
    if log:
        ax.set(**{f"{log}scale": "log"})
    dress(ax, *((side, label) if upright else (label, side)), log)
    name_groups(panel, names, upright, slots)
    if turned:
        name_ticks(ax.xaxis, names, 8, labelsize=panel.text_size, labelrotation=90)
    along = ax.yaxis if upright else ax.xaxis
    if y == "sol":
        along.set_major_formatter(PercentFormatter(1, decimals=0))
    reach = max([*(end for _, end, _ in ends), *roofs.values(), 1 if y in ("speedup", "sol") else 0]) or 1
    limit = ax.set_ylim if upright else ax.set_xlim
    limit(min(least, 1 if y == "speedup" else least) / 2 if log else min(0, least), 1.2 * reach)
    title = heading(rows, panel.cramped) if title is None else title
    panel.arrange(title, entries, "; ".join(filter(None, notes)))
    if len(ax.get_xticks() if upright else ax.get_yticks()) < len(names):
        panel.arrange(title, entries, "; ".join(filter(None, [*notes, f"no room to name all {len(names)}"])))
    _write_ends(ax, ends, roofs, upright, 0.8 / slots, reach)
    panel.refit()
    return panel.figure


def _cases(rows: pd.DataFrame, x: pd.Series, y: str, factor: float) -> pd.DataFrame:
    """The best trial of each case in each bar, or its failure. Against a size, a rate has its roof."""
    rows = rows[x[rows.index].notna()]
    variant = variants(rows, x, rows["case_id"]) if x.name in GROUPS else variants(rows, x)
    low, high = interval(rows, y)
    cases = pd.DataFrame({"value": rows[y], "low": low, "high": high, "roof": roof_of(rows, y)})
    cases = cases.where(rows["status"] == "ok") * factor
    if x.name not in sizes_of(rows) or x.nunique() < 2 or not cases["roof"].max() < FAR_ROOF * cases["value"].max():
        cases["roof"] = np.nan
    cases = cases.assign(tag=rows["tag"], variant=variant, case=rows["case_id"], status=rows["status"], x=x)
    return cases.loc[by_merit(rows).index].drop_duplicates(["tag", "variant", "case", "x"]).sort_index()


def _bars(
    ax: Axes, cases: pd.DataFrame, upright: bool, thickness: float, style: dict[str, Any], y: str
) -> list[tuple[float, float, str]]:
    """Draws one series. Returns where each bar ends, and what is to be written there."""
    ends: list[tuple[Any, float, str]] = []
    lengths: dict[Any, float] = {}
    for place, own in cases.groupby("place"):
        passed = own[np.isfinite(own["value"])]
        if passed.empty:
            failed = own["status"].iloc[0]
            ends.append((place, 0, "no value" if failed == "ok" else failed.replace("_", " ")))
            continue
        values = passed["value"].to_numpy()
        lengths[place] = mean = geometric_mean(values) if values.min() > 0 and len(values) > 1 else values.min()
        spread = values if len(own) > 1 else passed[["low", "high"]].to_numpy()[0]
        mark = DOT if len(own) > 1 else {}
        ax.plot(*[[place] * len(spread), spread][:: 1 if upright else -1], color=INK, linewidth=0.8, **mark)
        text = f"{mean:.0%}" if y == "sol" else _times(mean) if y == "speedup" else number(mean)
        part = f" ({len(passed)} of {len(own)})" if len(passed) < len(own) else ""
        end = np.nanmax([mean, *spread[np.isfinite(spread)]])
        ends.append((place, end, f"mean {text}{part}" if len(passed) > 1 else text + part))
    (ax.bar if upright else ax.barh)(list(lengths), list(lengths.values()), 0.94 * thickness, **style)
    return ends


def _times(speedup: float) -> str:
    return f"{speedup:.2f}×" if 0.1 <= speedup < 10 else f"{number(speedup)}×"


def name_groups(panel: Panel, names: Sequence[str], upright: bool, slots: int = 1) -> None:
    """Ticks for groups of `slots` bars at 0, 1 and so on. Where a given height is too small, every few are named."""
    ax, across = panel.ax, panel.size[0]
    if upright:
        ax.set_xticks(range(len(names)), [wrap(name, (across - 50) / len(names) - 4, 8) for name in names])
        spare = 0.6 + max(3 / slots - len(names), 0) / 2  # Or a lone bar would fill the panel.
        ax.set_xlim(-spare, len(names) - 1 + spare)
    else:
        texts, pitch = listed(panel, names)
        if panel.wanted_height:
            panel.wanted_height = max(panel.wanted_height, (len(names) + 0.2) * pitch / 72)
        name_ticks(ax.yaxis, texts, pitch, labelsize=panel.text_size)
        ax.set_ylim(len(names) - 0.4, -0.6)
    ax.grid(False, axis="x" if upright else "y")


def listed(panel: Panel, names: Sequence[str]) -> tuple[list[str], float]:
    """The names as they stand beside the y axis, and the height that each needs, in points."""
    texts = [wrap(name, 0.54 * panel.size[0], panel.text_size) for name in shortened(names)]
    return texts, panel.text_size * (1.2 * max(text.count("\n") for text in texts) + 1.15)


def _write_ends(
    ax: Axes, ends: list[tuple[float, float, str]], roofs: dict[float, float], upright: bool, share: float, reach: float
) -> None:
    """Makes room for the texts. `share` is a bar's thickness, where groups are 1 apart."""
    order = slice(None, None, 1 if upright else -1)
    breadth, length = points_of(ax)[order]
    groups, axis = (ax.xaxis, ax.yaxis) if upright else (ax.yaxis, ax.xaxis)
    thickness = breadth * share / np.ptp(groups.get_view_interval())
    start, scale = axis.get_view_interval()[0], axis.get_transform()
    ends = [(place, max(end, start), text) for place, end, text in ends]
    if thickness < 0.85 * TINY:  # No text fits, but a failure must still show.
        for place, end, text in ends:
            if not any(map(str.isdigit, text)):
                ax.plot(*[place, end][order], "x", color=INK, ms=3, clip_on=False)
        return
    turned = upright and max(width(text, TINY) for _, _, text in ends) > thickness
    foot, top = scale.transform(np.array([start, reach]))
    for place, end, text in ends:
        needs = TINY if upright and not turned else width(text, TINY)
        if 0 < roofs.get(place, end) - end < 1.25 * reach * (needs + 3) / length:  # It would be written over the roof.
            end = roofs[place]
        (tip,) = scale.transform(np.array([end]))
        top = max(top, foot + (tip - foot) / max(1 - (needs + 5) / length, 0.3))
        spot, offset = ((place, end), (0.0, 2.5)) if upright else ((end, place), (2.5, 0.0))
        align: Any = {"ha": "center", "va": "bottom"} if upright else {"ha": "left", "va": "center_baseline"}
        ax.annotate(
            text, spot, offset, textcoords="offset points", size=TINY, color=INK,
            rotation=90 if turned else 0, bbox={"fc": "white", "ec": "none", "pad": 0.3}, **align,
        )  # fmt: skip
    (limit,) = scale.inverted().transform(np.array([foot + 1.02 * (top - foot)]))
    (ax.set_ylim if upright else ax.set_xlim)(start, limit)
