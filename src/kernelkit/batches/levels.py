"""`kernelkit bench`: the library's ops beside their baselines, in worker processes, with a store to resume from."""

import contextlib
import datetime
import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pandas as pd
import torch
from tqdm import tqdm

from kernelkit import paths
from kernelkit.candidates import candidate
from kernelkit.cases import Case, canonical
from kernelkit.contest import Row, Rules
from kernelkit.errors import InputError, summary, unknown
from kernelkit.fingerprint import fingerprint
from kernelkit.operators import op
from kernelkit.provenance import case_columns, case_identity, now
from kernelkit.spec import Spec, registry
from kernelkit.store import Store, cut_short
from kernelkit.sweeping.station import COMPILE_S, Station
from kernelkit.sweeping.tasks import Job
from kernelkit.table import tabulate
from kernelkit.tablefile import read_table, write_csv
from kernelkit.workers import cores, start_zygote
from kernelkit.workers.shipping import dumps

LEVELS = ("smoke", "acceptance", "weekly")
FUSING = ("normalization", "loss", "reduction", "layout", "fused")
"""The families in which torch.compile can beat eager PyTorch, and so is a baseline too."""
TAG = "kernelkit"


def select(names: Sequence[str], level: str) -> list[Spec]:
    if level not in LEVELS:
        raise InputError(unknown("level", level, LEVELS))
    specs = registry.specs().values()
    known = {name for spec in specs for name in (spec.name, spec.family)}
    for name in (name for name in names if name not in known):
        raise InputError(unknown("op or family", name, known))
    chosen = [spec for spec in specs if not names or {spec.name, spec.family} & set(names)]
    chosen = [s for s in chosen if level == "weekly" or s.name in names or (s.op and s.op.status == "implemented")]
    if not any(spec.categories for spec in chosen):
        raise InputError(f"{', '.join(names)}: there is no implemented op with a case to run")
    return [spec for spec in chosen if spec.categories]


def cases_of(spec: Spec, level: str, device: torch.device) -> list[Case]:
    category = spec.nearest("ci" if level == "smoke" else "bench", str(device))
    cases = spec.cases(category)
    if level == "smoke":
        return [case for case in cases if case.dtype == cases[0].dtype]
    found = []
    for case, setting in zip(cases, spec.settings[category], strict=True):
        usual = [d for d in ("float16", "float32") if spec.op and d in spec.op.dtypes and not setting.variant.dtype]
        params, values = [operand.name for operand in case.operands], case.dims | case.options
        found += [spec.case(dtype, category=category, params=params, **values) for dtype in usual] or [case]
    return found


def _error(error: Exception) -> Row:
    return {"status": "error", "reason": str(error) if isinstance(error, InputError) else summary(error)}


class _Bout:
    """One case of one op."""

    def __init__(self, case: Case, station: Station, rules: Rules, baselines: Sequence[str], period: str) -> None:
        self.station, self.contenders, site = station, [TAG, *baselines], station.site()
        self.columns = case_columns(case) | site.columns | rules.columns()
        self.job, self.failure, self.schedule, code = b"", None, {}, ""
        try:
            choice = op(case.op).explain(case, device=station.device)
            self.schedule, code = choice.schedule, choice.fingerprint
            implementations = {TAG: op(case.op)} | dict.fromkeys(baselines)
            self.job = dumps(Job(candidate(case, None, site.target), TAG, rules, implementations))
        except Exception as error:
            self.failure = _error(error)
        self.own = {"role": "candidate", "schedule": canonical(self.schedule), "fingerprint": code}
        self.key = fingerprint(case_identity(case), self.columns, self.own, self.contenders, period)

    def prepare(self) -> None:
        try:
            self.failure = self.failure or self.station.compile(self.job, self.schedule, COMPILE_S)
            if not self.failure and "torch.compile" in self.contenders:
                self.station.precompile(self.job, "torch.compile")
        except Exception as error:
            self.failure = _error(error)

    def _outcomes(self, timeout: float) -> dict[str, Row]:
        if self.failure:
            return {TAG: self.failure}
        outcomes = self.station.run(self.job, self.contenders, timeout)
        # A lost worker or a spoiled CUDA context fails every contender, so each runs alone to show whose fault it was.
        if len(outcomes) > 1 and any("tag" not in row or row["status"] == "crashed" for row in outcomes):
            outcomes = [self.station.run(self.job, [tag], timeout)[0] for tag in self.contenders]
        else:
            outcomes = [outcome | {"final": outcome["status"] == "ok"} for outcome in outcomes]
        return dict(zip(self.contenders, outcomes, strict=True))

    def rows(self, timeout: float) -> list[Row]:
        try:
            outcomes = self._outcomes(timeout)
        except Exception as error:
            outcomes = {TAG: _error(error)}
        base = self.columns | {"timestamp": now(), "schedule": "{}", "role": "baseline", "run": self.key}
        base |= {"timeout_s": timeout}
        return [base | outcome | {"tag": tag} | (self.own if tag == TAG else {}) for tag, outcome in outcomes.items()]


def _settled(rows: Sequence[Row], timeout: float) -> bool:
    """A case runs again if it could not be set up, as on a full device, or was cut short."""
    return bool(rows) and not any(row["status"] == "error" or cut_short(row, timeout) for row in rows)


def _append_history(table: pd.DataFrame, folder: Path) -> None:
    path = folder / (re.sub(r"\W+", "-", table["device"].iloc[0]).strip("-") + ".csv")
    whole = pd.concat([read_table(path), table], ignore_index=True) if path.exists() else table
    write_csv(whole.drop_duplicates(["run", "tag"], keep="last"), path)


def run_level(
    names: Sequence[str],
    level: str,
    rules: Rules,
    baselines: Sequence[str] | None,
    device: torch.device,
    out: Path,
    timeout: float,
) -> pd.DataFrame:
    chosen = select(names, level)
    start_zygote()  # Its imports overlap with building the cases.
    cases = [case for spec in chosen for case in cases_of(spec, level, device)]
    week = datetime.date.today().strftime("%G-W%V") if level == "weekly" else ""  # Next week's run starts afresh.
    with contextlib.ExitStack() as stack:
        store = stack.enter_context(contextlib.closing(Store(paths.make_folder(out) / "runs.db")))
        threads = ThreadPoolExecutor(cores())
        stack.callback(threads.shutdown, cancel_futures=True)
        station = stack.enter_context(contextlib.closing(Station(device, cores())))
        bouts = []
        for case in {case.id: case for case in cases}.values():
            usual = ["torch", *["torch.compile"] * (level != "smoke" and case.family in FUSING)]
            bouts.append(_Bout(case, station, rules, usual if baselines is None else baselines, week))
        open_bouts = [bout for bout in bouts if not _settled(store.rows(bout.key), timeout)]
        # Everything compiles first: operator and wrapper times would suffer from a busy host.
        for _ in tqdm(threads.map(_Bout.prepare, open_bouts), "compile", len(open_bouts), unit="case"):
            pass
        station.dismiss_compilers()

        def save() -> pd.DataFrame:
            write_csv(table := tabulate(row for bout in bouts for row in store.rows(bout.key)), out / "results.csv")
            return table

        for bout in tqdm(open_bouts, "bench", unit="case"):
            store.put(bout.rows(timeout))
            save()  # A run that is killed leaves the cases that it finished.
        table = save()
    if level == "weekly":
        _append_history(table, out / "history")
    return table
