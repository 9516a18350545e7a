"""The results table: a row per trial, and enough to redraw every figure."""

import os
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import pandas as pd

from kernelkit.core.errors import InputError, unknown
from kernelkit.reporting.across import losses_across

# Each column's kind. Missing text is "", a missing number NaN. Rows may bring further columns.
COLUMNS: dict[str, type] = {
    "op": str, "family": str, "case_id": str, "dtype": str, "dims": str, "options": str, "device": str,
    "tag": str, "schedule": str, "mode": str, "status": str, "reason": str, "flags": str,
    "time_us": float, "flop": float, "mem_bytes": float, "tflops": float, "gbps": float,
    "item_name": str, "item_count": float, "items_per_s": float,
    "peak_tflops": float, "peak_gbps": float, "ceiling": str, "bound": str, "sol": float,
    "baseline": str, "speedup": float, "speedup_low": float, "speedup_high": float, "outcome": str,
    "role": str, "final": bool, "run": str,
    "time_low_us": float, "time_high_us": float, "time_iqr_us": float,
    "datasheet_tflops": float, "datasheet_gbps": float, "unit": str,
    "error_ratio": float, "tolerance": str, "spec_verdict": str, "note": str,
    "timer": str, "cache": str, "warmup": float, "reps": float, "seed": float, "timeout_s": float,
    "sm_clock_mhz": float, "throttle": str,
    "fingerprint": str, "driver": str, "versions": str, "timestamp": str,
}  # fmt: skip

REQUIRED = ("case_id", "tag", "status", "time_us")
# Times are compared only between rows that agree in all of these.
COMPARABLE = ["case_id", "device", "mode", "cache"]
_TEXT = pd.Series([""]).astype(str).dtype


def conform(table: pd.DataFrame) -> pd.DataFrame:
    """Puts the columns in order, adds the missing ones and gives each its kind."""
    table = table.reindex(columns=list(dict.fromkeys([*COLUMNS, *table.columns])))
    for name, kind in COLUMNS.items():
        column = table[name]
        if _is_kind(column, kind):  # Asking costs a tenth of converting, which a live plot would feel.
            continue
        if kind is str:
            table[name] = (column.astype(object).where(column.notna(), "") if column.hasnans else column).astype(str)
        else:
            table[name] = column.isin([True]) if kind is bool else _numbers(column)
    return table


def _is_kind(column: pd.Series, kind: type) -> bool:
    if kind is not str:
        return bool(column.dtype == kind)
    return column.dtype == _TEXT and pd.api.types.is_string_dtype(column) and not column.hasnans


def _numbers(column: pd.Series) -> pd.Series:
    try:
        return column.astype(float)
    except (TypeError, ValueError) as error:
        raise InputError(f"the column {column.name} must hold numbers: {error}") from None


def dates(timestamps: pd.Series) -> pd.Series:
    """In UTC. What is no ISO time is missing."""
    return pd.to_datetime(timestamps, format="ISO8601", utc=True, errors="coerce")


def ranked(rows: pd.DataFrame) -> pd.DataFrame:
    """In the order by which `best` chooses: finalists, and then the fastest."""
    return rows.sort_values(["final", "time_us"], ascending=[False, True], kind="stable")


def tabulate(rows: Iterable[Mapping[str, Any]], speedup_over: str | None = None) -> pd.DataFrame:
    """Makes the table from measured rows, adding the rates, the roofline share and the speedups."""
    table = conform(pd.DataFrame(list(rows)))
    time = table["time_us"] = table["time_us"].where(table["status"] == "ok")
    on_device = time.where((table["mode"] != "wrapper") & (time > 0))
    table["tflops"] = table["flop"] / on_device / 1e6
    table["gbps"] = table["mem_bytes"] / on_device / 1e3
    table["items_per_s"] = table["item_count"] / on_device * 1e6
    compute_us = table["flop"] / table["peak_tflops"] / 1e6
    memory_us = table["mem_bytes"] / table["peak_gbps"] / 1e3
    table["bound"] = np.select([compute_us > memory_us, memory_us.notna()], ["compute", "memory"], "")
    table["sol"] = np.fmax(compute_us, memory_us) / on_device
    with np.errstate(divide="ignore", invalid="ignore"):  # A call that launches nothing takes no device time.
        _add_speedups(table, speedup_over)
    return table


def _add_speedups(table: pd.DataFrame, over: str | None) -> None:
    """A row meets the fastest baseline, or the winner of the tag `over`, of its own run: a bench or sweep of a case."""
    keys = [*COMPARABLE, "run"]
    rivals = table["role"] == "baseline" if over is None else table["tag"] == over
    timed = table[rivals & table["time_us"].notna()].sort_values("time_us")
    if over is not None:
        timed = timed.sort_values("final", ascending=False, kind="stable")
    fastest = timed.drop_duplicates(keys)
    other = table[keys].merge(fastest[[*keys, "tag", "time_us", "time_low_us", "time_high_us"]], how="left", on=keys)
    table["baseline"] = other["tag"].fillna("").where(table["time_us"].notna(), "")
    speedup = table["speedup"] = other["time_us"] / table["time_us"]
    # The two medians' intervals combine as independent relative errors. A sweep's screening rows were not
    # interleaved with the baseline, so drift could bias their ratio, and they get no interval.
    down = np.hypot(np.log(other["time_us"] / other["time_low_us"]), np.log(table["time_high_us"] / table["time_us"]))
    up = np.hypot(np.log(other["time_high_us"] / other["time_us"]), np.log(table["time_us"] / table["time_low_us"]))
    low = table["speedup_low"] = (speedup * np.exp(-down)).where(table["final"])
    high = table["speedup_high"] = (speedup * np.exp(up)).where(table["final"])
    table["outcome"] = np.select([low > 1, high < 1, table["final"] & speedup.notna()], ["win", "loss", "tie"], "")


def require_results(table: Any, needed: Iterable[str] = REQUIRED) -> None:
    """Refuses what is no results table, and says how to get one from a path or a row."""
    if not isinstance(table, pd.DataFrame):
        hint = "; read a file with kk.results" if isinstance(table, str | os.PathLike) else ""
        hint = "; select one row with .iloc[[n]]" if isinstance(table, pd.Series) else hint
        raise InputError(f"this is not a results table, but a {type(table).__name__}{hint}")
    if missing := [name for name in needed if name not in table]:
        raise InputError(f"this is not a results table: it lacks {', '.join(missing)}")
    if not table.columns.is_unique:
        raise InputError(f"the column {table.columns[table.columns.duplicated()][0]} appears twice")


def best(table: pd.DataFrame, across: bool = False, *, by: str = "time_us") -> pd.DataFrame:
    """The winning row of each case and tag, with devices and modes kept apart. A finalist beats any other row.

    With `across`, the rows of each kernel's one schedule that loses least over all the cases. Their column `loss`
    is 0.05 where it takes 5% longer than that case's winner. `by` is the column whose least value wins, such as
    `energy_j`.
    """
    require_results(table)
    full = conform(table).reset_index(drop=True)
    passed = ranked(full[full["status"] == "ok"])
    if by != "time_us":
        measured = [name for name in passed.select_dtypes("number") if passed[name].notna().any()]
        if by not in measured:
            hint = "; measure it with energy=True, on a GPU" if by in ("energy_j", "power_w") else ""
            raise InputError(f"by: {unknown('measured column', by, measured)}{hint}")
        passed = passed.dropna(subset=by).sort_values(by, kind="stable").assign(time_us=lambda rows: rows[by])
    if across:
        losses = losses_across(passed)
        return table.iloc[losses.index].assign(loss=losses.to_numpy())
    return table.iloc[passed.drop_duplicates([*COMPARABLE, "tag"]).index.sort_values()]


def every_case_passed(table: pd.DataFrame) -> bool:
    """Whether each case has a row that is `ok` and is no baseline's."""
    return bool(((table["status"] == "ok") & (table["role"] != "baseline")).groupby(table["case_id"]).any().all())
