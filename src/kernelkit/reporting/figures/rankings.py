"""The panels beside a roofline: a sweep's schedules and knobs, and a library's shares of the roofline."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.ticker import MaxNLocator, PercentFormatter

from kernelkit.reporting.figures.canvas import (
    COLOURS,
    GREY,
    INK,
    SMALL,
    dots,
    dress,
    notice,
    number,
    plain,
    prefixed,
    width,
)
from kernelkit.reporting.figures.layout import Panel
from kernelkit.reporting.figures.roofs import LINES, ceilings
from kernelkit.reporting.figures.rows import interval, natural_rate, rate, short_names
from kernelkit.reporting.figures.styles import Looks, winner_style
from kernelkit.reporting.series import fields
from kernelkit.reporting.table import ranked

MOST_KNOBS, MOST_VALUES = 6, 6
MOST_SHARE = 2
"""A larger share of the roofline is drawn at the edge."""
TICK_ROOM = 30
"""In points, for a share's tick label."""


def schedules(rows: pd.DataFrame) -> pd.DataFrame:
    """A row for each schedule, fastest first. One that was timed again as a finalist has that time."""
    tried = ranked(rows[rows["role"] != "baseline"])
    return tried.drop_duplicates(["tag", "schedule"]).sort_values("time_us", kind="stable")


def draw_ranking(panel: Panel, rows: pd.DataFrame, tried: pd.DataFrame, looks: Looks) -> None:
    ax, (column, factor, unit) = panel.ax, rate(rows)
    speed, rank = tried[column].to_numpy() * factor, np.arange(1, len(tried) + 1)
    roofs = [] if column == "time_us" else ceilings(rows, column, factor)[:1]
    baselines = rows[rows["best"] & (rows["role"] == "baseline")]
    fastest = np.nanmax([*baselines[column] * factor, np.nanmax(speed)])
    roofs = [roof for roof in roofs if roof.level < 3 * fastest]  # A distant ceiling would flatten the ranking.
    top = max([fastest, *(roof.level for roof in roofs)])
    ax.set(xlim=(0.5 - len(tried) / 40, 0.5 + len(tried) * 1.025), ylim=(0, 1.07 * top or 1))
    dress(ax, "Schedules, fastest first", f"{'Time' if column == 'time_us' else 'Throughput'} ({unit})")
    ax.xaxis.set_major_locator(MaxNLocator(4, steps=[1, 2, 5, 10], integer=True, min_n_ticks=1))
    entries = {}
    for tag, style in looks.items():
        own = (tried["tag"] == tag).to_numpy()
        dots(ax, rank[own], speed[own], markersize=3.5, markeredgewidth=0, zorder=3, **style)
    if len(tried) <= 200:
        low, high = interval(tried, column)
        ax.vlines(rank, low * factor, high * factor, GREY, lw=0.7)
    for at in np.flatnonzero(tried["best"]).tolist():
        tag = tried["tag"].iloc[at]
        star = winner_style(looks[tag], tried["tag"].nunique() > 1, 11)
        entries[f"{tag}, best: {number(speed[at])}"] = dots(ax, [rank[at]], [speed[at]], zorder=4, **star)
    for at, (tag, level) in enumerate(zip(baselines["tag"], baselines[column] * factor, strict=True)):
        dashes = ["-.", ":", "--"][at % 3]
        entries[f"{tag}: {number(level)}"] = ax.axhline(level, color=looks[tag]["color"], lw=1.1, ls=dashes)
    for roof in roofs:
        kind = next(iter(roof.levels))
        entries[f"{kind} ceiling: {number(roof.level)}"] = ax.axhline(roof.level, **LINES[kind])
    panel.arrange("", entries)


def draw_knobs(panel: Panel, tried: pd.DataFrame) -> None:
    """A knob matters as much as its worst value costs when all the other knobs are at their best."""
    ax, fastest = panel.ax, tried["tag"].iloc[0]
    title = f"The knobs of {fastest}" if tried["tag"].nunique() > 1 else ""
    tried = tried[tried["tag"] == fastest]
    share = (tried["time_us"].min() / tried["time_us"]).fillna(1).to_numpy()
    knobs = []
    for name, values in fields(tried["schedule"]).items():
        codes, levels = pd.factorize(values, sort=True)
        if len(levels) > 1:
            knobs.append((str(name), codes, levels, pd.Series(share).groupby(codes).max().loc[0:].to_numpy()))
    if not knobs:
        panel.arrange(title)
        return notice(ax, "No knob varies.")
    knobs.sort(key=lambda knob: knob[3].min())
    knobs, hidden = knobs[:MOST_KNOBS], len(knobs) - MOST_KNOBS
    lines = sum(min(len(knob[2]), MOST_VALUES) + 1.4 for knob in knobs)
    ax.set(xlim=(max(0, np.nanmin(share) - 0.04), 1.03), ylim=(max(lines, 9) - 0.6, -0.7))
    dress(
        ax,
        "Speed, relative to the fastest" + (f" ({MOST_KNOBS} of {MOST_KNOBS + hidden} knobs)" if hidden > 0 else ""),
        "",
    )
    ax.xaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    ax.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
    size = min(SMALL, 0.95 * (panel.size[1] - 60) / lines)
    text: dict[str, Any] = {"transform": ax.get_yaxis_transform(), "va": "center", "size": size, "color": INK}
    y = 0.0
    ticks: dict[float, str] = {}
    for name, codes, levels, peaks in knobs:
        order = np.argsort(-peaks)
        shown = np.sort(order if len(order) <= MOST_VALUES else [*order[: MOST_VALUES - 1], order[-1]])
        some = f" ({len(shown)} of {len(levels)})" if len(shown) < len(levels) else ""
        heading = f"{plain(name)}: costs up to {1 - peaks.min():.0%}{some}"
        ax.text(1, y, heading, weight="bold", ha="right", gid="margin", **text)
        heights = np.full(len(levels) + 1, np.nan)  # The last is for schedules without this knob.
        heights[shown] = y + 1 + np.arange(len(shown))
        ticks |= {heights[level]: plain(levels[level]) for level in shown}
        others = dots(ax, share, heights[codes], marker="o", markersize=3, mew=0, alpha=0.35, color=COLOURS[0])
        marks = dots(ax, peaks, heights[:-1], marker="|", markersize=size, markeredgewidth=1.8, color=INK)
        y += len(shown) + 1.4
    ax.set_yticks(list(ticks), list(ticks.values()), size=size)
    ax.grid(False, axis="y")
    panel.arrange(title, {"a schedule": others, "best with this value": marks})
    return None


def share_rows(rows: pd.DataFrame) -> pd.DataFrame:
    """The winners, with the `line` on which each is listed: its case if there are few, or else its op."""
    winners = rows[rows["best"] & rows["sol"].notna()]
    names = short_names(winners)
    ours = winners["sol"].where(winners["role"] != "baseline").groupby(names).median()
    order = ours.sort_values(ascending=False, kind="stable").index
    return winners.assign(name=names, line=names.map({name: at for at, name in enumerate(order)}))


def draw_shares(panel: Panel, rows: pd.DataFrame, lines: range, looks: Looks) -> None:
    ax = panel.ax
    ax.set(xlim=(0, max(1.05, min(rows["sol"].max() * 1.03, MOST_SHARE))), ylim=(lines.stop - 0.4, lines.start - 0.6))
    dress(ax, "Share of the roofline", "")
    # By the longest of all names, so that the columns of a list get the same ticks.
    room = panel.size[0] - max(width(plain(name)) for name in set(rows["name"])) - 2 * TICK_ROOM
    ax.xaxis.set_major_locator(MaxNLocator(max(2, int(room / TICK_ROOM) + 1), steps=[1, 2.5, 5, 10]))
    ax.xaxis.set_major_formatter(lambda share, _: f"{'≥' if share >= MOST_SHARE else ''}{share:.0%}")
    ax.axvline(1, **LINES["measured"])
    rows = rows[rows["line"].between(lines.start, lines.stop - 1)]
    named = rows.drop_duplicates("line")
    ax.set_yticks(named["line"], [plain(name) for name in named["name"]], size=SMALL)
    panel.arrange("")
    rated = rows[(rows["role"] != "baseline") & (rows["items_per_s"] > 0)]
    for _, row in rated.sort_values("items_per_s").drop_duplicates("line", keep="last").iterrows():
        marks = np.sort([0, 1, *rows.loc[rows["line"] == row["line"], "sol"].clip(upper=1)])
        widest = np.diff(marks).argmax()
        middle = marks[widest : widest + 2].mean()
        text, gap = natural_rate(row), np.diff(marks).max() / ax.get_xlim()[1] * ax.bbox.width * 72 / ax.figure.dpi
        if width(text, SMALL - 2) > gap - 6:  # A marker would hide the first digit.
            text = f"{prefixed(row['items_per_s'])}/s"
        ax.text(middle, row["line"], text, ha="center", va="center", size=SMALL - 2, color=GREY)
    for (tag, role, estimated), part in rows.groupby(["tag", "role", "estimated"]):
        style = looks[tag] | {
            "markersize": 4.2,
            "mew": 0.8,
            "zorder": 3 if role == "baseline" else 4,
            "clip_on": False,
        }
        dots(
            ax, part["sol"].clip(upper=MOST_SHARE), part["line"], mfc="white" if estimated else style["color"], **style
        )
