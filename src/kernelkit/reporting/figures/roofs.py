"""The roofline panel, and its counterpart for ops that only move data."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from kernelkit.reporting.figures.canvas import GREY, INK, SMALL, dots, dress, number, plain, width
from kernelkit.reporting.figures.labels import Labels
from kernelkit.reporting.figures.layout import Panel
from kernelkit.reporting.figures.rows import flop_unit, natural_rate, rate, short_names
from kernelkit.reporting.figures.styles import Looks, winner_style

MOST_NAMED = 30
LARGEST_AREA = 3000
"""In square points, of a call that takes all of a model's time."""
LINES: dict[str, dict[str, Any]] = {
    "measured": {"color": INK, "linewidth": 1.3},
    "datasheet": {"color": GREY, "linewidth": 0.9, "linestyle": (0, (4, 2.5))},
    "L2": {"color": GREY, "linewidth": 0.9, "linestyle": (0, (1, 1.5))},
}
COUNTED = {"dram_bytes": ("by counted DRAM bytes", "|"), "l2_to_sm_bytes": ("by counted L2 bytes", "x")}


@dataclass(frozen=True)
class Ceiling:
    name: str
    levels: dict[str, float]
    """By kind, `measured` or `datasheet`. The first is the one that `sol` uses."""

    @property
    def level(self) -> float:
        return next(iter(self.levels.values()))

    def captions(self, unit: str) -> list[str]:
        return [f"{kind} {number(level)} {unit}" for kind, level in self.levels.items()]


def ceilings(rows: pd.DataFrame, column: str, factor: float = 1) -> list[Ceiling]:
    """The distinct ceilings, highest first. Those within 3% would print as one line, so the highest stands for them."""
    peak, sheet = f"peak_{column}", f"datasheet_{column}"
    rest = rows.loc[rows[peak] > 0, [peak, sheet, "ceiling", "unit", "dtype"]].drop_duplicates()
    rest = rest.sort_values(peak, ascending=False)
    found = []
    while len(rest):
        top = rest.iloc[0]
        near = (rest[peak] >= 0.97 * top[peak]) & (rest["ceiling"] == top["ceiling"])
        levels = {"datasheet" if top["ceiling"] == "datasheet" else "measured": top[peak] * factor}
        # The vector units are measured in float32 for every dtype, and its datasheet peak is the lowest of them.
        if (stated := rest.loc[near, sheet].min()) > 0:
            levels.setdefault("datasheet", stated * factor)
        dtypes, units = ("/".join(sorted(set(rest.loc[near, name]))) for name in ("dtype", "unit"))
        dtypes = dtypes.replace("bfloat", "bf").replace("float", "fp") if dtypes.count("/") < 3 else ""
        found.append(Ceiling(f"{dtypes} {units}".strip(), levels))
        rest = rest[~near]
    return found


def draw_roofline(panel: Panel, rows: pd.DataFrame, looks: Looks, title: str, note: str, moving: pd.DataFrame) -> None:
    """Any rows in `moving` have no FLOPs, and get an inset."""
    ax, (factor, unit) = panel.ax, flop_unit(rows)
    x, y = rows["flop"] / rows["mem_bytes"], rows["tflops"] * factor
    roofs, slopes = ceilings(rows, "tflops", factor), ceilings(rows, "gbps")
    per_gbps = factor / 1e3
    ridges = [roof.level / slopes[0].level / per_gbps for roof in roofs if slopes]
    counted = {name: (rows["flop"] / rows[name])[rows[name] > 0] for name in COUNTED if name in rows}
    every = pd.concat([x, *counted.values()])
    left, right = min([every.min() / 3, *(ridge / 40 for ridge in ridges)]), max([every.max(), *ridges]) * 15
    bottom = min([y.min() / 2.5, *(slope.level * per_gbps * left for slope in slopes)])
    top = max([y.max(), *(level for roof in roofs for level in roof.levels.values())])
    if len(moving):  # The inset and its labels take the lower half on the right.
        lowest = min([*y[x > np.sqrt(left * right)], *(roof.level for roof in roofs), top])
        bottom = min(bottom, lowest * (lowest / top / 3) ** 1.5)
    ax.set(xscale="log", yscale="log", xlim=(left, right), ylim=(bottom, top * max(top / bottom, 30) ** 0.13))
    intensity = "Intensity" if panel.cramped else "Arithmetic intensity"
    dress(ax, f"{intensity} (FLOP/byte)", f"Throughput ({unit})", log="xy")

    entries = _points(ax, rows, x, y, looks, alone=moving.empty)
    for roof in roofs:
        for kind, level in roof.levels.items():
            ridge = level / slopes[0].levels.get(kind, slopes[0].level) / per_gbps if slopes else left
            (entries[f"{kind} ceiling"],) = ax.plot([ridge, right], [level, level], **LINES[kind])
    for slope in slopes:
        for kind, level in slope.levels.items():
            end = roofs[0].levels.get(kind, roofs[0].level) if roofs else top
            ends = [left, end / level / per_gbps], [level * per_gbps * left, end]
            (entries[f"{kind} ceiling"],) = ax.plot(*ends, **LINES[kind])
    entries |= _counted(ax, rows, counted, x, y, looks)
    if "l2_peak_gbps" in rows and (l2_gbps := rows["l2_peak_gbps"].max()) > 0:
        end, l2_slope = roofs[0].level if roofs else top, l2_gbps * per_gbps
        ends = [left, end / l2_slope, *ridges[:1]], [l2_slope * left, end, *(end for _ in ridges[:1])]
        (entries[f"L2 roof, {number(l2_gbps)} GB/s"],) = ax.plot(*ends, **LINES["L2"])
    if len(moving):
        inset = ax.inset_axes((0.66, 0.12, 0.32, 0.24))
        entries |= _bandwidth(inset, moving, looks, alone=False)
        inset.set(xlabel="", ylabel="")
        inset.set_title("No FLOPs: GB/s by bytes", size=SMALL - 1, loc="right", pad=2)
        inset.tick_params(labelsize=SMALL - 1, pad=1)
    panel.arrange(title, entries, note)

    labels = Labels(ax)
    if slopes:
        steepest = max(slopes[0].levels.values()) * per_gbps
        _label_slope(labels, slopes[0], steepest, left, roofs[-1].level if roofs else top)
    if len(roofs) == 1:
        _label_roof(labels, roofs[0], unit, right, left)
    else:
        _label_roofs(labels, roofs, ridges, left)
    _name_points(labels, rows, x, y)
    if ridges and not len(moving):
        _label_ridge(labels, ridges[0], bottom, roofs[0].level)


def draw_bandwidth(panel: Panel, rows: pd.DataFrame, looks: Looks, title: str, note: str) -> None:
    panel.arrange(title, _bandwidth(panel.ax, rows, looks), note)
    labels, (left, right) = Labels(panel.ax), panel.ax.get_xlim()
    for roof in ceilings(rows, "gbps"):
        _label_roof(labels, roof, "GB/s", right, left)
    _name_points(labels, rows, rows["mem_bytes"], rows["gbps"])


def _bandwidth(ax: Axes, rows: pd.DataFrame, looks: Looks, alone: bool = True) -> dict[str, Artist]:
    x, y, roofs = rows["mem_bytes"], rows["gbps"], ceilings(rows, "gbps")
    top = max([y.max(), *(level for roof in roofs for level in roof.levels.values())])
    left, right = x.min() / 4, x.max() * 8
    ax.set(xscale="log", xlim=(left, right), ylim=(0, 1.16 * top))
    dress(ax, "Bytes moved, by ops with no FLOPs", "Bandwidth (GB/s)", log="x")
    entries = _points(ax, rows, x, y, looks, alone)
    for roof in roofs:
        for kind, level in roof.levels.items():
            (entries[f"{kind} ceiling"],) = ax.plot([left, right], [level, level], **LINES[kind])
    return entries


def _speed(row: pd.DataFrame) -> str:
    column, factor, unit = rate(row)
    return ", ".join(filter(None, [f"{number(row[column].iloc[0] * factor)} {unit}", natural_rate(row.iloc[0])]))


def _label_ridge(labels: Labels, ridge: float, bottom: float, top: float) -> None:
    """The line runs from the axis up to the first thing in its way. With no room for its name, it is left out."""
    heights = np.geomspace(bottom, top, 60)
    cells = labels.locate([ridge] * len(heights), heights).clip(0, np.subtract(labels.taken.shape, 1)).astype(int)
    blocked = np.flatnonzero(labels.taken[cells[:, 0], cells[:, 1]])
    heights = heights[: max(blocked[0] - 1, 0)] if len(blocked) else heights
    spots = [(ridge, height) for height in heights[::3]]
    if labels.place(f"ridge\n{number(ridge)} FLOP/byte", spots, [(-1, 1), (1, 1)], 3, GREY):
        labels.line([ridge] * 2, [bottom, heights[-1]], color=GREY, linewidth=0.7, linestyle=":")


def _label_slope(labels: Labels, ceiling: Ceiling, slope: float, left: float, top: float) -> None:
    """Above the line, where no kernel can be. With little room, it gets only the figure that `sol` uses."""
    start, end = labels.locate([left, top / slope], [left * slope, top])
    length = float(np.hypot(*(end - start)))
    captions = ceiling.captions("GB/s")
    texts = [", ".join(captions), "\n".join(reversed(captions)), captions[0]]
    along = (end - start) / length
    normal, middle = np.array([-along[1], along[0]]), np.sqrt(left * top / slope)

    def fits(text: str) -> bool:
        top_middle, reach = (start + end) / 2 + normal * (13 + 9 * text.count("\n")), along * width(text) / 2
        inside = (top_middle - reach)[0] > 0 and (top_middle + reach)[1] < labels.taken.shape[1]
        return bool(inside and width(text) < 0.8 * length)

    text = next(filter(fits, texts), f"{number(ceiling.level)} GB/s")
    reach = along * width(text) / 2
    # It stands clear of the markers that reach above the slope, unless they are far enough up to leave room below.
    ahead, above = np.array([along, normal]) @ (np.argwhere(labels.marked) - (start + end) / 2).T
    near = (abs(ahead) < width(text) / 2) & (above < 14 + 9 * text.count("\n"))
    lift = above[near].max(initial=5)
    for line in range(text.count("\n") + 1):
        labels.avoid(np.linspace(-reach, reach, 40) + (start + end) / 2 + normal * (lift + 4 + 9 * line), 4, text=True)
    style: dict[str, Any] = {"ha": "center", "va": "bottom", "size": SMALL, "color": INK, "rotation_mode": "anchor"}
    angle = np.degrees(np.arctan2(along[1], along[0]))
    labels.ax.annotate(
        text, (middle, middle * slope), normal * lift, textcoords="offset points", rotation=angle, **style
    )


def _label_roof(labels: Labels, roof: Ceiling, unit: str, right: float, left: float) -> None:
    """The lower line is named below itself. Where points lie there, both are named above the higher."""
    (*lower, (kind, top)), across = sorted(roof.levels.items(), key=lambda item: item[1]), np.geomspace(right, left, 24)
    texts = [f"{kind} {number(top)} {unit}"]
    for other, level in lower:
        spots = [(x, level) for x in across[:6]]
        if not labels.place(f"{other} {number(level)} {unit}", spots, [(-1, -1)], 2.5, LINES[other]["color"]):
            texts = [f"{texts[0]}, {other} {number(level)}", *texts]
    for text in texts:
        if labels.place(text, [(x, top) for x in across], [(-1, 1)], 2.5):
            break


def _label_roofs(labels: Labels, roofs: list[Ceiling], ridges: list[float], left: float) -> None:
    """Several roofs leave no room between them, so each is named to the left of its ridge, where that is free."""
    for roof, ridge in zip(roofs, ridges, strict=False):
        others = "".join(f" ({kind} {number(level)})" for kind, level in list(roof.levels.items())[1:])
        spots = [(x, roof.level) for x in np.geomspace(ridge / 1.8, left, 30)]
        along = [(x, roof.level) for x in np.geomspace(labels.ax.get_xlim()[1], ridge, 12)]
        short = f"{plain(roof.name)}: {number(roof.level)}"
        for text in (short + others, short):
            if end := labels.place(text, spots, [(-1, 0)], 2):
                labels.line([end[0], ridge], [roof.level] * 2, color=GREY, linewidth=0.5)
            if end or labels.place(text, along, [(-1, -1), (-1, 1)], 2.5):
                break


def _points(ax: Axes, rows: pd.DataFrame, x: pd.Series, y: pd.Series, looks: Looks, alone: bool) -> dict[str, Artist]:
    """`alone` says that the legend serves no other axes."""
    entries: dict[str, Artist] = {}
    single = alone and rows["case_id"].nunique() == 1
    kinds = rows.loc[rows["best"] | (rows["role"] != "baseline"), ["tag", "role", "best", "estimated"]]
    rivals = kinds.loc[kinds["role"] != "baseline", "tag"].nunique() > 1
    for (tag, role, best), group in sorted(
        kinds.groupby(["tag", "role", "best"]), key=lambda item: item[0][1], reverse=True
    ):
        style: dict[str, Any] = looks[tag] | {"markersize": 4.5, "markeredgewidth": 0.8, "zorder": 5}
        label = tag
        if role == "baseline":
            style |= {"zorder": 4, "markersize": 8.5 if single else 4.5}
            label = f"{tag}: {_speed(rows.loc[group.index])}" if single else f"{tag} (baseline)"
        elif not best:
            style, label = style | {"markersize": 3.5, "alpha": 0.45, "zorder": 3}, f"{tag}, a schedule"
        elif not kinds.loc[kinds["tag"] == tag, "best"].all():
            style = winner_style(style, rivals, 11 if single else 8)
            label = f"{tag}, best"
        if best or not rivals:
            entries[label] = Line2D([], [], linestyle="none", **style)
        for estimated, part in group.groupby("estimated"):
            hollow = {"markerfacecolor": "white", "mec": style["color"]} if estimated else {}
            dots(ax, x[part.index], y[part.index], clip_on=False, **style | hollow)
        if "share" in rows:
            areas = LARGEST_AREA * rows.loc[group.index, "share"]
            ax.scatter(x[group.index], y[group.index], areas, style["color"], alpha=0.3, linewidths=0, zorder=3)
            entries["area: share of the time"] = Line2D([], [], ls="none", marker="o", ms=9, color=GREY, alpha=0.4)
    if rivals and not kinds["best"].all():
        entries["faint: other schedules"] = Line2D([], [], ls="none", marker="o", ms=3.5, color=GREY, alpha=0.45)
    if rows["estimated"].any():
        entries["hollow: estimated counts"] = Line2D([], [], ls="none", marker="o", ms=4.5, color=GREY, mfc="white")
    return entries


def _counted(
    ax: Axes, rows: pd.DataFrame, counted: dict[str, pd.Series], x: pd.Series, y: pd.Series, looks: Looks
) -> dict[str, Artist]:
    """A line leads from a point at its ideal intensity to where the bytes that were counted put it."""
    entries: dict[str, Artist] = {}
    for name, intensities in counted.items():
        label, marker = COUNTED[name]
        for at, intensity in intensities.items():
            style: dict[str, Any] = {"color": looks[rows["tag"][at]]["color"], "marker": marker, "markersize": 6}
            ax.plot([x[at], intensity], [y[at]] * 2, linewidth=0.6, markevery=[1], zorder=4, **style)
            entries[label] = Line2D([], [], ls="none", marker=marker, ms=6, color=GREY)
    return entries


def _name_points(labels: Labels, rows: pd.DataFrame, x: pd.Series, y: pd.Series) -> None:
    """The best of a single case gets its figures. Of several cases, those furthest from their roof are named first."""
    ours = rows[rows["best"] & (rows["role"] != "baseline")]
    if rows["case_id"].nunique() == 1:
        ours = ours.sort_values("time_us")
        for at, row in ours.head(1).iterrows():
            speed = f"{plain(row['tag']) if len(ours) > 1 or rows['best'].all() else 'best'}: {_speed(ours.head(1))}"
            share = f"\n{row['sol']:.1%} of {plain(row['ceiling'])} roof" if row["sol"] > 0 else ""
            # With a leader if there is room, since the other trials stand right above and below.
            point = [(x[at], y[at])]
            if not any(labels.name(text, point, crowded=True) for text in (speed + share, speed)):
                labels.place(speed.replace(": ", ":\n"), point, gap=8)
        return
    ours = ours.sort_values("sol")
    names = short_names(ours).to_numpy()
    places = labels.locate(x[ours.index], y[ours.index])
    for name in pd.unique(names)[:MOST_NAMED]:
        own = np.flatnonzero(names == name)[:4]
        alone = [at for at in own if np.hypot(*(places[names != name] - places[at]).T).min(initial=99) > 9]
        points = [(x[at], y[at]) for at in ours.index[alone or own]]
        labels.name(plain(name), points, crowded=not alone, color=GREY)
