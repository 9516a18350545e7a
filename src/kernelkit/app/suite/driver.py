"""Runs a suite's problems, each in a new process, with a store to resume from."""

import contextlib
import hashlib
import os
import re
import uuid
from collections.abc import Generator, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from functools import partial
from pathlib import Path

import pandas as pd
import torch

from kernelkit.app.batches.levels import announce_recalled, error_row, last_runs, settled
from kernelkit.app.suite.judge import Judge
from kernelkit.app.suite.problems import OWN, Problem, Sizing
from kernelkit.app.suite.turns import Turns, default_jobs
from kernelkit.core import paths
from kernelkit.measure.baselines import COMPILE_MODES
from kernelkit.measure.comparison import MeasureOptions, Row
from kernelkit.measure.provenance import device_columns, now
from kernelkit.reporting.figures import save
from kernelkit.reporting.figures.fast_p import fast_p, fast_p_figure, speedups
from kernelkit.reporting.report import write_report
from kernelkit.reporting.store import Store
from kernelkit.reporting.table import tabulate
from kernelkit.reporting.tablefile import write_csv
from kernelkit.tuning.progress import progress_bar
from kernelkit.tuning.workers import Worker, WorkerLost, start_fork_server
from kernelkit.tuning.workers.pickling import dumps

DISSENT = {("wrong", "pass"): "allclose would have passed it", ("ok", "fail"): "allclose would have failed it"}
"""The flag of a row, by its `status` and its `spec_verdict`."""
_NO_MEMORY = re.compile("out of memory|GiB of memory|ALLOC_FAILED")


def _digest(files: Iterable[Path], *settings: object) -> str:
    contents = [(file.name, file.read_bytes() if file.is_file() else None) for file in files]
    return hashlib.sha256(repr((contents, settings)).encode()).hexdigest()[:16]


def _lost(error: Exception) -> Row:
    return error.columns if isinstance(error, WorkerLost) else error_row(error)


def _not_set_up(error: Exception) -> Row:
    return {"status": "error", "reason": f"the problem could not be set up: {_lost(error)['reason']}"}


def _judged(turns: Turns, worker: Worker, baselines: Sequence[str], timeout: float) -> list[Row]:
    """The candidate's row, and those of the baselines if it got as far as the check."""
    columns: Row = {}
    with turns.device, contextlib.closing(worker):  # Its memory is free before the next one has the device.
        try:
            columns = worker.call("columns", timeout=timeout)
            turns.call_alone(worker, "prepare", timeout=timeout)
        except Exception as error:
            return [columns | _not_set_up(error)]
        try:
            columns |= worker.call("load_candidate", timeout=timeout)
            if "status" in columns:
                return [columns]
            ours, *others = turns.call_alone(worker, "run", baselines, timeout=timeout)
        except Exception as error:
            return [columns | _lost(error)]
    flags = [ours["flags"], DISSENT.get((ours["status"], columns["spec_verdict"]))]
    return [ours | columns | {"flags": ";".join(filter(None, flags))}, *others]


def _attempt(turns: Turns, problem: Problem, judge: bytes, baselines: Sequence[str], timeout: float) -> list[Row]:
    """The work ahead of its turn earns no row. If that fails, a new worker starts with the turn."""
    with contextlib.suppress(Exception), contextlib.ExitStack() as stack:
        worker = stack.enter_context(turns.worker(judge))
        worker.call("compile", timeout=timeout)
        if problem.solution:  # Its code must not have run in the process that computes the first truth.
            stack.close()
            worker = stack.enter_context(turns.worker(judge))
        worker.call("columns", timeout=timeout)
        stack.enter_context(turns.contexts)
        worker.call("warm_up", baselines, timeout=timeout)
        return _judged(turns, worker, baselines, timeout)
    return _cold_attempt(turns, judge, baselines, timeout)


def _cold_attempt(turns: Turns, judge: bytes, baselines: Sequence[str], timeout: float) -> list[Row]:
    try:
        with turns.worker(judge) as worker:
            return _judged(turns, worker, baselines, timeout)
    except Exception as error:
        return [_not_set_up(error)]


def _outcomes(turns: Turns, problem: Problem, judge: bytes, baselines: Sequence[str], timeout: float) -> list[Row]:
    if missing := [file for file in problem.files if not file.is_file()]:
        return [{"status": "error", "reason": f"there is no file {missing[0]}"}]
    rows = _attempt(turns, problem, judge, baselines, timeout)
    compiled = [tag for tag in baselines if tag in COMPILE_MODES]
    if len(rows) > 1 or not compiled or "spec_verdict" not in rows[0]:
        return rows
    # The candidate ran alone, and failed beside torch.compile. If it passes without that, the fault was not its own.
    again = _cold_attempt(turns, judge, [tag for tag in baselines if tag not in compiled], timeout)
    blamed = compiled if again[0]["status"] in ("ok", "wrong") else []
    return [*again, *(rows[0] | {"tag": tag, "role": "baseline", "spec_verdict": ""} for tag in blamed)]


def as_they_end(
    judges: Mapping[Problem, bytes], baselines: Sequence[str], device: torch.device, timeout: float, jobs: int
) -> Generator[tuple[Problem, list[Row]], None, None]:
    """One that runs out of memory beside others runs again at the end, alone."""
    turns, threads, cramped = Turns(device), ThreadPoolExecutor(jobs), []
    try:
        started = {threads.submit(_outcomes, turns, p, judge, baselines, timeout): p for p, judge in judges.items()}
        for future in as_completed(started):
            if min(jobs, len(judges)) > 1 and any(_NO_MEMORY.search(row["reason"]) for row in future.result()):
                cramped.append(started[future])
            else:
                yield started[future], future.result()
        for problem in cramped:
            yield problem, _outcomes(turns, problem, judges[problem], baselines, timeout)
    finally:
        threads.shutdown(wait=False, cancel_futures=True)
        turns.close()
        threads.shutdown()


def run_suite(
    problems: Sequence[Problem],
    sizing: Sizing,
    rules: MeasureOptions,
    baselines: Sequence[str],
    device: torch.device,
    out: Path,
    timeout: float,
    fresh: bool = False,
    jobs: int | None = None,
) -> pd.DataFrame:
    """Returns the results table, whose `speedup` is over the first baseline."""
    if device.type == "cuda" and "PYTORCH_ALLOC_CONF" not in os.environ:
        # Or a small tensor that is cut from a freed block of gigabytes keeps all of it from the next large one.
        os.environ.setdefault("PYTORCH_CUDA_ALLOC_CONF", "max_split_size_mb:512")
    start_fork_server()
    shared = device_columns(device) | rules.columns() | {"timeout_s": timeout, "schedule": "{}"}
    library = _digest(sorted(paths.PACKAGE.rglob("*.py"))) if problems[0].tag == OWN else ""
    keys = {p: _digest(p.files, sizing, rules, baselines, device_columns(device), library) for p in problems}
    with contextlib.closing(Store(paths.make_folder(out) / "runs.db")) as store:
        stored = {} if fresh else last_runs(store)
        done = {problem: stored[key] for problem, key in keys.items() if settled(stored.get(key, []), timeout)}
        if done:
            announce_recalled(list(done.values()), len(problems), out)

        def save_table() -> pd.DataFrame:
            table = tabulate((row for p in problems for row in done.get(p, ())), next(iter(baselines), None))
            write_csv(table, out / "results.csv")
            return table

        judges = {p: dumps(partial(Judge, p, sizing, rules, device)) for p in problems if p not in done}
        with (
            progress_bar(True, "suite", "problem", total=len(problems), initial=len(done)) as bar,
            contextlib.closing(as_they_end(judges, baselines, device, timeout, jobs or default_jobs())) as outcomes,
        ):
            for problem, rows in outcomes:
                base = shared | {"op": problem.name, "family": problem.path.parent.name, "case_id": problem.name}
                base |= {"tag": problem.tag, "role": "candidate", "timestamp": now()}
                run = f"{keys[problem]}-{uuid.uuid4().hex[:8]}"
                done[problem] = [base | row | {"run": run, "final": row["status"] == "ok"} for row in rows]
                store.put(done[problem])
                save_table()  # A run that is killed leaves the problems that it finished.
                passed = sum(rows[0]["status"] == "ok" for rows in done.values())
                bar.set_postfix_str(f"{passed} pass; last {problem.name}", refresh=False)
                bar.update()
        table = save_table()
    write_report([out / "results.csv"], out)
    save(fast_p_figure(table, baselines), out / "fast_p")
    return table


def summary_of(table: pd.DataFrame, baselines: Sequence[str]) -> str:
    """A line for each problem, then each failure and dissent, then the scores."""
    ours = table[table["role"] == "candidate"]
    ratios = {tag: speedups(table, tag) for tag in baselines}
    shown = ours[["op", "status", "time_us"]].assign(**{f"× {tag}": ratio for tag, ratio in ratios.items()})
    lines = [shown.rename(columns={"op": "problem"}).to_string(index=False, float_format="{:,.2f}".format, na_rep="")]
    lines += [f"{row.op}, {row.tag}: {row.status}: {row.reason}" for row in table.query("status != 'ok'").itertuples()]
    for (status, verdict), text in DISSENT.items():
        lines += [
            f"{name}: {text}" for name in ours["op"][(ours["status"] == status) & (ours["spec_verdict"] == verdict)]
        ]
    mode, device = table.iloc[0][["mode", "device"]]
    lines.append(f"{(ours['status'] == 'ok').sum()} of {len(ours)} pass, in {mode} mode on {device}")
    for tag, ratio in ratios.items():
        timed = ratio[(ratio > 0) & (ratio < float("inf"))]
        scores = ", ".join(f"fast_{p} {fast_p(ratio, p):.0%}" for p in (1, 2))
        mean = f"; geometric mean {(timed ** (1 / len(timed))).prod():.2f}× over {len(timed)}" if len(timed) else ""
        lines.append(f"against {tag}: {scores}{mean}")
    return "\n".join(lines)
