"""Which trials a figure or a table for a paper shows, and what sets its series apart."""

import re
from collections.abc import Sequence

import pandas as pd

from kernelkit.core.errors import InputError, require_type, unknown
from kernelkit.reporting.names import case_names, value_names
from kernelkit.reporting.table import COLUMNS, COMPARABLE, dates
from kernelkit.reporting.tidy import unpack

SETTING = ["device", "mode", "cache"]
SELF_EVIDENT = (*SETTING, "op", "family", "dtype", "tag", "case", "case_id")
"""The values of these say what they are."""
_COST = re.compile(
    r"((^|_)(time|latency|seconds|[mun]s|j|w|bytes)|loss|error(_ratio)?|registers|spills)$", re.IGNORECASE
)
"""Finds the ending of a column's name by which less is better."""


def fields(column: pd.Series) -> pd.DataFrame:
    """A column of JSON objects as a column per key, of numbers or else of text."""
    frame = unpack(column)
    for name in frame:
        if not set(map(type, frame[name].tolist())) <= {int, float}:
            texts = frame[name].map(lambda value: str(value) if value == value else value)  # NaN: no such key.
            frame[name] = texts.map(value_names(texts.dropna().unique())).astype(object)
    return frame


def sizes_of(rows: pd.DataFrame) -> pd.DataFrame:
    """The dims and the options."""
    return fields(rows["dims"]).combine_first(fields(rows["options"]))


def variables(rows: pd.DataFrame, **wanted: str) -> list[pd.Series]:
    """The values of each name in `wanted`: a dim, an option, a knob, a column, or `case` for the cases' short names."""
    if rows.empty:
        raise InputError("the table has no rows")
    known = dict(rows.items())
    if {"case", "case_id"} & set(map(str, wanted.values())):
        known["case"] = known["case_id"] = rows["case_id"].map(case_names(rows["case_id"]))
    known |= dict(fields(rows["schedule"]).items()) | dict(sizes_of(rows).items())
    for argument, name in wanted.items():
        require_type(argument, name, str, "one name")
        if name not in known:
            raise InputError(unknown(argument.rstrip("0123456789"), name, {"case", *map(str, known)}))
    return [known[name].rename(name) for name in wanted.values()]


def require_measure(rows: pd.DataFrame, argument: str, name: str) -> None:
    """Refuses a name that is no numeric column, or for which no timed row has a value."""
    require_type(argument, name, str, "one name")
    if name not in (numeric := rows.select_dtypes("number").columns):
        raise InputError(unknown(argument, name, numeric))
    timed = rows[rows["status"] == "ok"]
    if len(timed) and timed[name].isna().all():
        hint = "; wrapper mode has only time_us and speedup" if (timed["mode"] == "wrapper").all() else ""
        raise InputError(f"no timed row has a value for {name}{hint}")


def lower_is_better(column: str, better: str | None) -> bool:
    """As `better` says, or else by the column's name."""
    if better not in (None, "lower", "higher"):
        raise InputError(unknown("better", better, ("lower", "higher")))
    is_cost = _COST.search(column) and not re.search(r"_per_[a-z]+$", column)  # A rate, such as tflops_per_w, is none.
    return better == "lower" if better else bool(is_cost)


def last_runs(rows: pd.DataFrame, *axes: pd.Series) -> tuple[pd.DataFrame, str]:
    """Of each case and tag, the rows of its last run, and a note if others were left out.

    Runs that `axes` tell apart, as a date or a user's own column does, all stay.
    """
    knobs = fields(rows["schedule"]).columns
    ordered = rows.loc[dates(rows["timestamp"]).sort_values(kind="stable", na_position="first").index]
    entry = [ordered[name] for name in (*COMPARABLE, "tag")]
    entry += [axis[ordered.index] for axis in axes if axis.name not in (*knobs, "schedule", "status")]
    runs = ordered["run"].groupby(entry, dropna=False)
    # Two runs may share an id. Then a trial stands twice.
    repeats = ordered.groupby([*entry, "run", "schedule", "final"], dropna=False).cumcount(ascending=False)
    last = (ordered["run"] == runs.transform("last")) & (repeats == 0)
    if last.all():
        return rows, ""
    return rows[last[rows.index]], f"the last of {max(runs.nunique().max(), repeats.max() + 1)} runs"


def distinctions(rows: pd.DataFrame, *axes: pd.Series) -> list[pd.Series]:
    """What, beside the tag and `axes`, sets a row apart, so that no two cases or devices meet in one place."""
    taken = {axis.name for axis in axes}
    settings = [rows[name] for name in SETTING if name not in taken and rows[name].nunique() > 1]
    if taken & {"case", "case_id"}:
        return settings
    parts = settings + [rows[name] for name in ("op", "dtype") if name not in taken and rows[name].nunique() > 1]
    spare = dict(sizes_of(rows).drop(columns=list(taken), errors="ignore").items())
    parts += [spare.pop(name) for name in fields(rows["options"]) if name in spare and spare[name].nunique() > 1]

    def places(*more: pd.Series) -> int:
        columns = [rows["tag"], *(axis[rows.index] for axis in axes), *parts, *more]
        return len(pd.concat(columns, axis=1, ignore_index=True).drop_duplicates())

    # The work and the bytes sum up all the dims.
    while not taken & {"flop", "mem_bytes"} and places() < places(rows["case_id"]):
        # Of equal choices, the one with the fewest values makes the fewest series.
        name = max(spare, key=lambda name: (places(spare[name]), -spare[name].nunique(dropna=False)), default=None)
        if name is None or places(spare[name]) == places():
            return [*settings, rows["case_id"].map(case_names(rows["case_id"])).rename("case")]
        parts.append(spare.pop(name))
    return parts


def followers(rows: pd.DataFrame, *shown: pd.Series) -> list[pd.Series]:
    """The dims that differ within an op and are not among `shown`, since they change only with what is."""
    taken = {axis.name for axis in shown}
    if taken & {"case", "case_id", "dims", "flop", "mem_bytes"}:  # These stand for all the dims.
        return []
    dims = fields(rows["dims"]).drop(columns=list(taken), errors="ignore")
    return [values for _, values in dims.items() if values.groupby(rows["op"]).nunique().max() > 1]


def follower_note(hidden: Sequence[pd.Series], axis: pd.Series) -> str:
    """As in `K=N; M goes from 8192 to 1024`, where `axis` is N."""
    equal = [dim.name for dim in hidden if (dim == axis[dim.index]).all()]
    notes = ["=".join(map(str, [*equal, axis.name]))] if equal else []
    if others := [dim for dim in hidden if dim.name not in equal]:
        dim = others[0]
        along = dim.groupby(axis).unique().reindex(levels(axis[dim.index])).explode()
        steady = along.index.is_unique and (along.is_monotonic_increasing or along.is_monotonic_decreasing)
        if steady and len(others) == 1:
            notes.append(f"{dim.name} goes from {level_name(along.iloc[0])} to {level_name(along.iloc[-1])}")
        else:
            notes.append(f"the cases also differ in {', '.join(str(other.name) for other in others)}")
    return "; ".join(notes)


def variants(rows: pd.DataFrame, *axes: pd.Series) -> pd.Series:
    """Each row's `distinctions` as one name, such as `float16, B=8`."""
    parts = map(spelled, distinctions(rows, *axes))
    labels = [", ".join(filter(None, row)) for row in zip(*parts, strict=True)]
    return pd.Series(labels or "", rows.index, dtype=object)


def spelled(values: pd.Series) -> list[str]:
    """As in `B=8`, or `float16` where a value needs no name. A missing one is empty."""
    prefix = "" if values.name in SELF_EVIDENT else f"{values.name}="
    return ["" if pd.isna(value) else prefix + level_name(value) for value in values]


def levels(values: pd.Series) -> Sequence[object]:
    """The distinct values: numbers by size and text by name, or else as the table has them."""
    found = list(values.dropna().unique())
    if values.name in ("case", *COLUMNS) and not pd.api.types.is_numeric_dtype(values):
        return found
    return sorted(found, key=_natural)


def _natural(value: object) -> tuple[int, float, str]:
    try:
        return (0, float(str(value)), "")
    except ValueError:
        return (1, 0, str(value))


def by_numbers(name: str) -> list[int | str]:
    """A key that sorts `B=2` before `B=16`."""
    return [int(part) if at % 2 else part for at, part in enumerate(re.split(r"([0-9]+)", name))]


def level_name(value: object) -> str:
    return str(int(value)) if isinstance(value, float) and value.is_integer() else str(value)


def by_merit(rows: pd.DataFrame) -> pd.DataFrame:
    """The winner first, as `best` chooses it; then failures, and last the schedules that were never run."""
    rank = (rows["status"] != "ok").astype(int) + (rows["status"] == "pruned")
    keys = pd.DataFrame({"rank": rank, "screened": ~rows["final"], "time": rows["time_us"]})
    return rows.loc[keys.sort_values(list(keys), kind="stable").index]
