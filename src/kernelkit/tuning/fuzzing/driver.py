"""`kk.fuzz`."""

import contextlib
import inspect
import itertools
import time
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from numbers import Integral
from typing import TYPE_CHECKING, Any

import pandas as pd
import torch

from kernelkit.core.devices import Device, resolve
from kernelkit.core.errors import InputError, require_type, unknown
from kernelkit.core.schedules import Schedule, canonical
from kernelkit.core.targets import target_of
from kernelkit.measure.checking.tolerance import Override
from kernelkit.spec.cases import Case, as_cases
from kernelkit.tuning.fuzzing.finding import Finding, code_of
from kernelkit.tuning.fuzzing.layouts import layouts_for
from kernelkit.tuning.fuzzing.sanitizer import TOOL, find_sanitizer
from kernelkit.tuning.fuzzing.shrinking import shrink
from kernelkit.tuning.fuzzing.trials import Choices, Trial, draw, resize, tiles_in
from kernelkit.tuning.progress import progress_bar
from kernelkit.tuning.sweeping.driver import positive
from kernelkit.tuning.sweeping.spaces import schedules_of
from kernelkit.tuning.workers import cores, start_fork_server

if TYPE_CHECKING:
    from kernelkit.tuning.fuzzing.pool import TrialPool
    from kernelkit.tuning.fuzzing.tasks import Job

MOST_GPU_WORKERS = 8
"""Each has a CUDA context, of some hundred megabytes."""
MOST_SIZES = 1_000_000


def _sizes(name: str, given: Any) -> Sequence[int] | None:
    if given is None or (isinstance(given, range) and given and min(given[0], given[-1]) > 0):
        return given if given is None or given.step > 0 else given[::-1]
    sizes = list(itertools.islice(given, MOST_SIZES + 1)) if isinstance(given, Iterable) else [given]
    if not 0 < len(sizes) <= MOST_SIZES or not all(isinstance(size, Integral) and int(size) > 0 for size in sizes):
        raise InputError(f"dims: {name} takes a range or a list of up to {MOST_SIZES:,} sizes from 1 on")
    return sorted(set(map(int, sizes)))


def _choices(case: Case, dims: Any) -> Choices:
    """By default, every dim that is a size and that the case lets change."""
    sizes = {name: size for name, size in case.dims.items() if type(size) is int and name not in case.data_dims}
    if dims is None:
        others = {name: {size + 1, 2 * size, 1} - {size} for name, size in sizes.items()}
        dims = [name for name in sizes if any(resize(case, Trial({name: size}, None)) for size in others[name])]
        if not dims:
            raise InputError(
                f'{case.id} has no dim that can change; name its axes with kk.case(..., axes=["M N", "N"]), '
                "or pass dims=[] to vary only schedules and layouts"
            )
    require_type("dims", dims, str | Mapping | list | tuple, "a list of dims, or a dict of their sizes")
    named = dims if isinstance(dims, Mapping) else dict.fromkeys([dims] if isinstance(dims, str) else dims)
    for name in named:
        if name not in sizes:
            raise InputError(f"dims: {unknown('dim', name, sizes)}")
    return {name: _sizes(name, given) for name, given in named.items()}


def _sanitizer(device: torch.device) -> str | None:
    if device.type == "cuda" and (tool := find_sanitizer()):
        return tool
    cause = "is not installed" if device.type == "cuda" else "needs a GPU"
    warnings.warn(f"{TOOL} {cause}, so the trials run without it", stacklevel=3)
    return None


def _constants(job: "Job") -> dict[str, Any]:
    """A factory's tile may be a parameter's default, or fixed."""
    chosen = job.candidate
    defaults = {name: parameter.default for name, parameter in chosen.parameters.items() if name not in chosen.values}
    return defaults | dict(chosen.fixed) | chosen.default()


def _schedules(job: "Job", space: Any) -> list[Schedule | None]:
    """Every second trial of a kernel's own space follows its default rule, since that is what calls get."""
    schedules: list[Any] = schedules_of(job.candidate, space, job.constraints)[0]
    has_rule = space is None and job.candidate.kernel is not None
    return [None] * len(schedules) + schedules if has_rule else schedules


def _shrunk(pool: "TrialPool", trial: Trial, choices: Choices, deadline: float) -> Trial:
    """A step may change how it fails, but not from a wrong result to a hang, or back."""
    outcome = pool.outcomes[trial.key][1]
    smallest = trial

    def first_failure(trials: Iterable[Trial]) -> Trial | None:
        nonlocal smallest
        hangs = outcome.status == "timeout"
        found = pool.first(trials, lambda other: other.failed and (other.status == "timeout") == hangs, deadline)
        smallest = found or smallest
        return found

    tiles = tiles_in((_constants(pool.job) | (outcome.schedule or {})).values())
    with contextlib.suppress(KeyboardInterrupt):  # What was found must not be lost.
        shrink(replace(trial, layouts=outcome.layouts), choices, tiles, first_failure)
    return smallest


def _table(pool: "TrialPool") -> pd.DataFrame:
    rows = (
        (
            canonical(trial.dims),
            canonical(outcome.schedule or {}),
            canonical(outcome.layouts),
            outcome.status,
            outcome.reason,
        )
        for trial, outcome in pool.outcomes.values()
    )
    return pd.DataFrame(rows, columns=["dims", "schedule", "layouts", "status", "reason"])


def _search(pool: "TrialPool", trials: Iterator[Trial], choices: Choices, seconds: float) -> Trial | None:
    pool.start()
    deadline = time.monotonic() + seconds
    # The first is the case as it was given, and runs however short the time.
    found = pool.first(itertools.islice(trials, 1), lambda outcome: outcome.failed, float("inf"))
    found = found or pool.first(trials, lambda outcome: outcome.failed, deadline)
    if found is None:
        return None
    pool.progress.set_description("shrink")
    return _shrunk(pool, found, choices, max(deadline, time.monotonic() + seconds / 2))


def _nothing_found(pool: "TrialPool", case: Case) -> Finding:
    table = _table(pool)
    if not (table["status"] == "ok").any():
        cause = table["reason"].mode()[0] if len(table) else "the case cannot have these sizes"
        raise InputError(f"{case.id}: none of {len(table)} trials could be checked: {cause}")
    resized = table[[not trial.dims.items() <= case.dims.items() for trial, _ in pool.outcomes.values()]]
    if resized.empty or (resized["status"] == "ok").any():
        return Finding(table)
    warning = (
        f"{case.id}: only the case's own size was checked, and none of {len(resized)} trials at other sizes "
        f"({resized['reason'].mode()[0]}). In place of a function that was built for one size, pass its factory and "
        "schedule, as in kk.fuzz(case, factory, [schedule]). Or name the sizes that the kernel takes with dims="
    )
    warnings.warn(warning, stacklevel=3)
    return Finding(table, warning=warning)


def fuzz(
    case: Case,
    kernel: Any = None,
    space: Any = None,
    *,
    seconds: float = 60,
    seed: int = 0,
    budget: int | None = None,
    dims: Iterable[str] | Mapping[str, Any] | None = None,
    layouts: bool = True,
    sanitize: bool = False,
    constraints: Any = None,
    bind: Mapping[str, str] | None = None,
    fixed: Mapping[str, Any] | None = None,
    zeroed: bool = False,
    timeout: float = 10,
    workers: int | None = None,
    device: Device = None,
    rtol: float | None = None,
    atol: float | None = None,
    progress: bool = True,
) -> Finding:
    """Checks a kernel at many sizes, layouts and schedules in worker processes, and shrinks the first failure.

    The result is true if nothing was found. Otherwise it has the `case`, the `schedule`, and `code` that reproduces it.
    `kernel` and `space` are as for `kk.sweep`. The search ends after `seconds`, or after a `budget` of trials. `dims`
    names the dims that vary, or maps them to their sizes. A trial that the kernel refuses with an error is no failure.
    It warns if that leaves only the case's own size checked. `sanitize` repeats each call under compute-sanitizer.
    """
    if not isinstance(case, Case):
        as_cases(case)
        raise InputError("kk.fuzz takes one case")
    require_type("seed", seed, Integral, "a whole number")
    seconds, timeout = positive("seconds", seconds or 0, float), positive("timeout", timeout or 0, float)
    budget, where, choices = positive("budget", budget, int), resolve(device), _choices(case, dims)
    workers = positive("workers", workers, int) or min(cores(), MOST_GPU_WORKERS if where.type == "cuda" else cores())
    start_fork_server()  # Its imports overlap with ours.
    from kernelkit.runtime.candidates import candidate
    from kernelkit.runtime.lookup import is_op_of
    from kernelkit.tuning.fuzzing.pool import TrialPool
    from kernelkit.tuning.fuzzing.tasks import Job

    if is_op_of(case, kernel):
        kernel = None
    job = Job(
        candidate(case, kernel, target_of(where), bind, fixed, zeroed),
        whole_op=kernel is None and not (bind or fixed or zeroed),
        own_space=space is None,
        constraints=constraints,
        device=where,
        seed=int(seed),
        override=Override.of(rtol, atol),
        sanitizer=_sanitizer(where) if sanitize else None,
    )
    relaid = layouts_for(case) if layouts else {}
    trials = draw(case, choices, _schedules(job, space), _constants(job), relaid, where.type, job.seed)
    with (
        progress_bar(progress, "fuzz", "trial", total=budget) as bar,
        contextlib.closing(TrialPool(job, workers, timeout, bar)) as pool,
    ):
        trial = _search(pool, itertools.islice(trials, budget), choices, seconds)
    if trial is None:
        return _nothing_found(pool, case)
    outcome, failing = pool.outcomes[trial.key][1], resize(case, trial)
    found = Finding(
        _table(pool), failing, outcome.schedule, outcome.layouts, outcome.status, outcome.reason, outcome.verdict
    )
    building = {"kernel": kernel, "bind": bind, "fixed": fixed, "zeroed": zeroed or None, "device": str(where)}
    checking = {"device": str(where), "seed": job.seed or None, "rtol": rtol, "atol": atol}
    scope = inspect.stack(0)[1].frame.f_globals
    return replace(found, code=code_of(found, case, trial.dims, None if job.whole_op else building, checking, scope))
