"""`kk.sweep`."""

import contextlib
import math
import warnings
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from kernelkit.core.devices import Device, resolve
from kernelkit.core.errors import InputError, unknown
from kernelkit.core.schedules import canonical
from kernelkit.measure.baselines import as_baselines, require_tag
from kernelkit.measure.checking.tolerance import Override
from kernelkit.measure.comparison import MeasureOptions
from kernelkit.measure.energy import has_counter
from kernelkit.measure.timing import Timing
from kernelkit.reporting.faults import recalled_message
from kernelkit.spec.cases import Case, as_cases
from kernelkit.tuning.counting import Counting
from kernelkit.tuning.progress import progress_bar
from kernelkit.tuning.sweeping.pool import DeviceInfo, DevicePool
from kernelkit.tuning.sweeping.search import STRATEGIES, Schedule, Strategy, local
from kernelkit.tuning.sweeping.spaces import KernelArguments, kernels_of, schedules_of
from kernelkit.tuning.sweeping.winner import save_winner
from kernelkit.tuning.workers import cores, start_fork_server

if TYPE_CHECKING:
    import pandas as pd

    from kernelkit.tuning.sweeping.case_sweep import CaseSweep
    from kernelkit.tuning.sweeping.tasks import Job


@contextlib.contextmanager
def _pools(device: Device, ray: str | None) -> Iterator[list[Any]]:
    with contextlib.ExitStack() as stack:
        if ray:
            from kernelkit.tuning.sweeping.cluster import remote_pools

            kind = None if device in (None, "auto") else str(device).partition(":")[0]
            pools: list[Any] = stack.enter_context(remote_pools(ray, kind))
        else:
            where = resolve(device)
            every = where.type == "cuda" and ":" not in str(device)
            devices = [torch.device("cuda", i) for i in range(torch.cuda.device_count())] if every else [where]
            pools = [DevicePool(one, max(1, cores() // len(devices))) for one in devices]
        for pool in pools:
            stack.callback(pool.close)
        yield pools


def positive(name: str, value: Any, kind: type) -> Any:
    try:
        if value is None or (not isinstance(value, bool) and 0 < kind(value) == float(value) < math.inf):
            return value and kind(value)
    except (TypeError, ValueError, OverflowError):
        pass
    raise InputError(f"{name} must be a positive {'whole ' * (kind is int)}number, not {value!r}")


def search_of(search: str | None, budget: Any, seconds: Any, timeout: Any) -> tuple[Strategy, tuple[Any, Any, float]]:
    """The strategy, and the fields of a `Budget`."""
    limits = (
        positive("budget", budget, int),
        positive("seconds", seconds, float),
        positive("timeout", timeout or 0, float),
    )
    search = search or ("optuna" if budget or seconds else "grid")
    if search not in STRATEGIES:
        raise InputError(unknown("search", search, STRATEGIES))
    return STRATEGIES[search], limits


def _plan(
    case: Case, kernels: list[KernelArguments], info: DeviceInfo, **shared: Any
) -> tuple["Job", dict[str, tuple[list[Schedule], list[Schedule]]]]:
    """The job of one case, and by tag what `schedules_of` gives. `shared` has the job's other fields."""
    from kernelkit.runtime.candidates import candidate
    from kernelkit.tuning.sweeping.tasks import Job

    candidates, spaces = {}, {}
    for one in kernels:
        chosen = candidate(case, one.kernel, info.target, one.bind, one.fixed, bool(one.zeroed))
        tag = one.tag or ("kernelkit" if one.kernel is None else chosen.name)
        if tag in shared["baselines"]:
            raise InputError(f"the tag {tag!r} names both the kernel and a baseline; pass another as tag=")
        candidates[tag], spaces[tag] = chosen, schedules_of(chosen, one.space, one.constraints)
    first = next(iter(candidates))
    return Job(candidates.pop(first), first, rivals=candidates, **shared), spaces


def _table(sweeps: list["CaseSweep"], speedup_over: str | None, interrupted: bool) -> "pd.DataFrame":
    from kernelkit.reporting.table import tabulate

    table = tabulate((row for case_sweep in sweeps for row in case_sweep.ordered_rows()), speedup_over)
    if recalled := sum(case_sweep.recalled_failures for case_sweep in sweeps):
        table.attrs["recalled_failures"] = recalled
        warnings.warn(recalled_message(recalled), stacklevel=3)
    if interrupted:
        table.attrs["interrupted"] = True
        warnings.warn(f"the sweep was interrupted; the table has its {len(table)} rows so far", stacklevel=3)
    return table


def sweep(
    cases: Case | Iterable[Case],
    kernel: Any = None,
    space: Any = None,
    *,
    constraints: Any = None,
    bind: Mapping[str, Any] | None = None,
    fixed: Mapping[str, Any] | None = None,
    zeroed: bool | Mapping[str, bool] = False,
    search: str | None = None,
    budget: int | None = None,
    seconds: float | None = None,
    timeout: float = 60,
    early_stop: bool = True,
    store: str | Path | None = None,
    retry: bool = False,
    fresh: bool = False,
    baselines: Any = ("torch",),
    speedup_over: str | None = None,
    tag: str | None = None,
    device: Device = None,
    ray: str | None = None,
    warmup: int | None = None,
    reps: int | None = None,
    cache: str | None = None,
    seed: int = 0,
    rtol: float | None = None,
    atol: float | None = None,
    energy: bool = False,
    counters: bool = False,
    progress: bool = True,
) -> "pd.DataFrame":
    """Compiles, checks and times the schedules of a kernel in worker processes, and returns the results table.

    Without `kernel` it sweeps the op's own, and the op then uses the winner. With a dict of kernels by tag, `space`,
    `constraints`, `bind`, `fixed` and `zeroed` may go by tag too, and the winners are timed again together. An
    interrupt returns the rows so far.

    - `space`, `constraints`: the schedules, as a dict of lists or a list of dicts, and functions that reject some.
    - `bind`, `fixed`, `zeroed`: as for `kk.build`.
    - `search`: `grid`, `random`, `local` or `optuna`. The last is the default under a `budget` of trials or of
      `seconds`, which each case and kernel gets in full.
    - `timeout`: the seconds that a trial may take.
    - `early_stop`: cuts short the timing of a trial that is clearly behind.
    - `store`: a SQLite file to resume from. `retry` runs its failures again, and `fresh` all of its trials.
    - `baselines`, `speedup_over`, `energy`: as for `kk.bench`.
    - `counters`: adds Nsight Compute's counters to the winners and the baselines.
    - `tag`: the kernel's name in the table.
    - `ray`: `"auto"`, or the address of a Ray cluster.
    """
    found, others = as_cases(cases), as_baselines(baselines)
    kernels = kernels_of(kernel, tag, space=space, constraints=constraints, bind=bind, fixed=fixed, zeroed=zeroed)
    rules = MeasureOptions(Timing.of("kernel", warmup, reps, cache), seed, Override.of(rtol, atol))
    strategy, limits = search_of(search, budget, seconds, timeout)
    if not ray:
        start_fork_server()  # Before pandas and TileLang, so that its imports overlap with ours.
    from kernelkit.reporting.store import Store

    sweeps, errors = [], []
    counting = Counting(bool(counters))
    interrupted = False
    with contextlib.ExitStack() as stack:
        opened = stack.enter_context(contextlib.closing(Store(store)))
        threads = stack.enter_context(ThreadPoolExecutor(1024))
        pools = stack.enter_context(_pools(device, ray))
        from kernelkit.runtime.lookup import is_op_of
        from kernelkit.tuning.sweeping.case_sweep import Budget, CaseSweep

        kernels = [replace(k, kernel=None) if all(is_op_of(case, k.kernel) for case in found) else k for k in kernels]
        models: dict[str, dict[Any, DeviceInfo]] = {}  # Each model of device gets a whole sweep of its own.
        for pool in pools:
            info = pool.info()
            models.setdefault(canonical(info.columns), {})[pool] = info
        shared = {"rules": rules, "baselines": others, "early_stop": bool(early_stop)}
        shared["energy"] = bool(energy) and (ray is not None or has_counter(pools[0].device))
        work = [
            (group, *_plan(case, kernels, next(iter(group.values())), **shared))
            for case in found
            for group in models.values()
        ]
        require_tag(speedup_over, {*others, *(tag for *_, spaces in work for tag in spaces)})
        sizes = [len(schedules) for *_, spaces in work for schedules, _ in spaces.values()]
        total = None if strategy is local else sum(min(size, limits[0] or size) for size in sizes)
        bar = stack.enter_context(progress_bar(progress, "sweep", "trial", total=total))
        try:
            for group, job, spaces in work:
                sweeps.append(CaseSweep(job, group, opened, Budget(*limits), threads, bar, retry=retry, fresh=fresh))
                try:
                    for name, (schedules, first) in spaces.items():
                        sweeps[-1].search(name, schedules, strategy, first)
                    sweeps[-1].finish()
                except InputError as error:  # One case that is too large must not cost the others their rows.
                    sweeps[-1].fail(error)
                    errors.append(error)
                    continue
                for name, one in zip(spaces, kernels, strict=True):
                    if one.as_the_op_runs_it and not rules.override:
                        save_winner(sweeps[-1], name)
                counting.attempt(job.candidate.case, sweeps[-1].count_winners)
        except KeyboardInterrupt:
            interrupted = True
    if len(errors) == len(work):
        raise errors[0]
    for cause in errors:
        warnings.warn(f"a case was not swept: {cause}", stacklevel=2)
    return _table(sweeps, speedup_over, interrupted)
