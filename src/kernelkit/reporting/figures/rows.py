"""The table as figures need it: split where times cannot be compared, and described in words."""

import re

import pandas as pd

from kernelkit.reporting.figures.canvas import plain, prefixed
from kernelkit.reporting.names import case_names, case_title, shortened
from kernelkit.reporting.series import SETTING
from kernelkit.reporting.table import COMPARABLE, conform, ranked, require_results, tabulate

FEW_CASES = 24
TITLES = {
    "time_us": "Time (µs)", "gbps": "Bandwidth (GB/s)", "sol": "Share of the roofline", "flop": "Work (FLOP)",
    "speedup": "Speedup over the baseline", "mem_bytes": "Bytes moved", "timestamp": "Date (UTC)",
    "energy_j": "Energy a call (J)", "power_w": "Power (W)", "dram_bytes": "DRAM bytes, counted",
    "l2_bytes": "L2 bytes, counted", "tensor_pipe": "Share of cycles with the tensor pipe active",
}  # fmt: skip
_USUAL = re.compile(r" · kernel mode| · cold cache| · CPU \(.*\)")


def _from_profile(table: pd.DataFrame) -> pd.DataFrame:
    """A model's calls and fusions as rows of results. `share` stays, and sizes the points."""
    rows = table[table["case"].notna()].drop(columns="op")
    rows = rows.assign(
        case_id=[case.id for case in rows["case"]],
        op=[case.op for case in rows["case"]],
        tag=rows["kind"].map({"call": "calls", "fusion": "runs that could be fused, as they are"}),
        device=rows["device"].where(rows["timer"] != "estimate", rows["device"] + ", estimated and not timed"),
        status="ok",
    )
    shared = rows.groupby(["case_id", "tag"])  # Calls that differ only in their tensors' strides have one case.
    totals = {name: shared[name].transform("sum") for name in ("time_us", "share", "flop", "mem_bytes")}
    return tabulate(rows.assign(**totals).drop(columns="case").drop_duplicates(["case_id", "tag"]).to_dict("records"))


def prepare(table: pd.DataFrame) -> pd.DataFrame:
    """Every column, and a fresh index. A row that was never timed joins the cache setting of its neighbours."""
    if {"gain_us", "case", "kind"} <= set(getattr(table, "columns", ())):
        table = _from_profile(table)
    require_results(table)
    rows = conform(table.reset_index(drop=True))
    if (rows["cache"] == "").any():
        usual = rows.groupby(["device", "mode"])["cache"].transform("max")
        rows["cache"] = rows["cache"].mask((rows["cache"] == "") & (rows["status"] != "ok"), usual)
    return rows


def settings(rows: pd.DataFrame) -> list[pd.DataFrame]:
    return [part for _, part in rows.groupby(SETTING)]


def setting(rows: pd.DataFrame) -> str:
    device, mode, cache = rows.iloc[0][SETTING]
    device = f"CPU timings, not GPU · {device}" if device.startswith("CPU") else device
    return " · ".join(filter(None, [device, mode and f"{mode} mode", cache and f"{cache} cache"]))


def timed(rows: pd.DataFrame) -> pd.DataFrame:
    """The ok rows, with `best` true for each case's and tag's winner, and `estimated` where a count is a guess."""
    ok = rows[rows["status"] == "ok"]
    keys = [*COMPARABLE, "tag"]
    return ok.assign(
        best=~ranked(ok[[*keys, "final", "time_us"]]).duplicated(keys), estimated=ok["flags"].str.contains("estimated")
    )


def remarks(rows: pd.DataFrame) -> str:
    """Counts what a figure does not show: rows without a time, and flags."""
    counts = rows["status"].value_counts()
    parts = [f"{counts.get('ok', 0):,} of {len(rows):,} trials timed"]
    if len(rows) and (rows["timer"] == "estimate").all():
        parts = ["times are the roofline's estimates"]
    parts += [f"{count:,} {status.replace('_', ' ')}" for status, count in counts.items() if status != "ok"]
    flags: dict[str, int] = {}
    for text, count in rows["flags"].value_counts().items():
        for flag in filter(None, (part.split(":")[0].strip() for part in text.split(";"))):
            flags[flag] = flags.get(flag, 0) + count
    return " · ".join(parts + [f"{count:,} flagged {flag}" for flag, count in flags.items()])


def heading(rows: pd.DataFrame, brief: bool = False) -> str:
    """A figure's title unless it is given one: what the cases share, and where they were timed.

    A `brief` one leaves out the usual: kernel mode, a cold cache and the CPU's model.
    """
    places = [setting(part) for part in settings(rows)]
    if len(places) > 1:  # The legend names them.
        places = ["Some are CPU timings, not GPU"] if rows["device"].str.startswith("CPU").any() else []
    title = "\n".join([case_title(rows["case_id"]), *places])
    return _USUAL.sub("", title) if brief else title


def short_names(rows: pd.DataFrame) -> pd.Series:
    """Each row's case by what sets it apart; among many cases of several ops, its op."""
    by_op = rows["case_id"].nunique() > FEW_CASES and rows["op"].nunique() > 1
    names = rows["op"] if by_op else rows["case_id"].map(case_names(rows["case_id"]))
    return pd.Series(shortened(list(names)), rows.index, dtype=object)


def measure(rows: pd.DataFrame, column: str) -> tuple[float, str]:
    """A factor for a column, and its axis label after that."""
    if column == "tflops":
        factor, unit = flop_unit(rows)
        return factor, f"Throughput ({unit})"
    baselines = set(rows["baseline"]) - {""}
    if column == "speedup" and baselines:
        return 1, f"Speedup over {plain(baselines.pop()) if len(baselines) == 1 else 'the best baseline'}"
    return 1, plain(TITLES.get(column, column))


def rate(rows: pd.DataFrame) -> tuple[str, float, str]:
    """The column that suits these rows' speed, a factor for it, and its unit after that."""
    if (rows["bound"] == "compute").any() and rows["tflops"].notna().any():
        return ("tflops", *flop_unit(rows))
    return ("gbps", 1, "GB/s") if (rows["gbps"] > 0).any() else ("time_us", 1, "µs")


def natural_rate(row: pd.Series) -> str:
    """As in `41.5G keys/s`, or empty."""
    return f"{prefixed(row['items_per_s'])} {plain(row['item_name'], 12)}/s" if row["items_per_s"] > 0 else ""


def flop_unit(rows: pd.DataFrame) -> tuple[float, str]:
    return (1e3, "GFLOP/s") if rows[["tflops", "peak_tflops"]].max().max() < 1 else (1, "TFLOP/s")


def interval(rows: pd.DataFrame, y: str) -> tuple[pd.Series, pd.Series]:
    """The 95% interval of a column, where it has one."""
    if y in ("tflops", "gbps", "sol"):
        return rows[y] * rows["time_us"] / rows["time_high_us"], rows[y] * rows["time_us"] / rows["time_low_us"]
    low, high = {"time_us": ("time_low_us", "time_high_us"), "speedup": ("speedup_low", "speedup_high")}.get(y, (y, y))
    return rows[low], rows[high]


def roof_of(rows: pd.DataFrame, y: str) -> pd.Series:
    """The most that the roofline allows each row, where the column is a rate."""
    return rows[y] / rows["sol"] if y in ("tflops", "gbps") else pd.Series(float("nan"), rows.index)


def roof_name(rows: pd.DataFrame) -> str:
    return f"{'/'.join(sorted(set(rows['ceiling']) - {''}))} roof".strip()
