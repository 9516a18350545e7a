"""Gathers the facts of an account: from the compiled program alone, or by running it and its variants."""

import math
import statistics
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import torch

from kernelkit.analysis.describing.dry_run import Call, call_of
from kernelkit.analysis.describing.explain import card_of, describe
from kernelkit.analysis.describing.findings import findings_of
from kernelkit.analysis.describing.launches import LaunchFacts, grid_of, in_order, launches_of
from kernelkit.analysis.diagnosing import blocks, variants
from kernelkit.analysis.diagnosing.account import Account, account_of
from kernelkit.analysis.diagnosing.causes import Facts
from kernelkit.compiler import cuda
from kernelkit.compiler.launcher import watching
from kernelkit.core.devices import cache_bytes, conditions
from kernelkit.core.errors import CompileError, InputError, summary
from kernelkit.core.hardware import load_hardware
from kernelkit.measure.comparison import Comparison, Implementation, MeasureOptions
from kernelkit.measure.limits import limits
from kernelkit.measure.timing import Sample, measure
from kernelkit.runtime.candidates import Candidate, with_weights
from kernelkit.spec.cases import Case

CACHED_WITHIN = 8
"""Beyond so many times the L2 cache, what stays in it is lost in the noise."""
MOST_STAMPS = 1 << 22
"""Blocks in all the launches of a call."""


def _leads(launches: Any, bound: str) -> list[str]:
    """Findings that no row of the account puts a time to."""
    whole = [replace(launch, waves=None, padding_waste=None) for launch in launches]
    return findings_of(whole, 1, bound, has_products=False)


def predict(case: Case, schedule: Any, kernel: Any, hardware: Any, **options: Any) -> Account:
    described = describe(case, schedule, kernel, hardware, device="cpu", **options)
    if not described.launches:
        causes = "; ".join(described.findings or described.notes[-1:])
        raise InputError(f"no account can be predicted for {case.id}: {causes}")
    card = load_hardware(hardware or "h100")
    roof = limits(case, card)
    leads = _leads(described.launches, roof.bound)
    facts = Facts(roof, card, described.schedule, described.launches, leads, unit=case.unit)
    return account_of(case.id, facts, ["this is a prediction: nothing was run or checked", *described.notes])


def with_source_lines(chosen: Candidate, schedule: dict[str, Any], comparison: Comparison) -> Callable[..., Any]:
    """The kernel, compiled so that a profiler knows its lines. Its programs stay so for the rest of this process."""
    made, programs = chosen.trace(schedule)
    for program in programs:
        program.configs = variants.naming_lines(program)
    return with_weights(made, chosen.case, comparison.device, chosen.values)


def after_failure(account: Account, cause: str) -> Account:
    """The account from before a variant failed, with a note of what it lacks."""
    loss = "there are no stamps"
    if account.stamp_overhead is not None:
        loss = "what leaving out products or special functions would show stays unexplained"
    return replace(account, notes=(*account.notes, f"{loss}, since a variant failed: {cause}"))


class Probe:
    """Runs a kernel and its variants on a GPU. Variants give wrong results and may hang, so it belongs in a worker."""

    def __init__(
        self, chosen: Candidate, schedule: dict[str, Any], device: torch.device, rules: MeasureOptions
    ) -> None:
        torch.cuda.set_device(device)
        self.chosen, self.schedule, self.device, self.rules = chosen, schedule, device, rules
        made, programs = chosen.trace(schedule)
        with ThreadPoolExecutor() as threads:
            list(threads.map(lambda program: program.build(chosen.target), programs))
        self.function = with_weights(made, chosen.case, device, chosen.values)
        self.comparison = Comparison(chosen.case, device, rules)
        self.calls: list[Call] = []
        self.notes: list[str] = []

    def plain(self) -> Account:
        """Checks and times the kernel itself. Its account rests on static facts and the clock."""
        case, roof = self.chosen.case, self.comparison.measured
        card = card_of(self.device).model_copy(update={"l2_bytes": cache_bytes(self.device)})
        (row,) = self.comparison.run([Implementation("kernel", self.function)])
        if row["status"] != "ok":
            raise InputError(
                f"only a kernel that passes its check is diagnosed; this one is {row['status']}: {row['reason']}"
            )
        self.inputs = self.comparison.checker.load(next(self.comparison.checker.trials()))
        with conditions(self.device), watching() as watched:
            self.function(*self.inputs)
        self.calls = [call_of(launcher.program, tuple(args)) for launcher, args in watched.launches]
        launches: list[LaunchFacts] = []
        for call in self.calls:
            launches += launches_of(self.chosen, self.schedule, call, call.program.build(self.chosen.target), card)
        if not launches:
            self.notes.append("it launches no TileLang program of its own, so there are no stamps")
        self.notes += filter(None, row["flags"].split(";"))
        measured = {"time_us": row["time_us"], "clock_mhz": row["sm_clock_mhz"], "throttle": row["throttle"]}
        leads = _leads(launches, roof.bound)
        self.facts = Facts(roof, card, self.schedule, launches, leads, unit=case.unit, **measured)
        return account_of(case.id, self.facts, self.notes)

    def counted(self, counters: dict[str, Any]) -> Account:
        self.facts = replace(self.facts, counters=counters)
        return account_of(self.chosen.case.id, self.facts, self.notes)

    def compile_variants(self) -> None:
        """Side by side, into the disk cache. `instrumented` reports what failed."""
        with ThreadPoolExecutor() as threads:
            for program in {call.program for call in self.calls}:
                for edit in (variants.stamped, *variants.omissions(program.build(self.chosen.target))):
                    threads.submit(variants.build, program, edit, self.chosen.target)

    def instrumented(self, omit: bool = True) -> Account:
        """Times the kernel again, interleaved with its variants. Only with `omit` do any leave a part out."""
        try:
            omitting = self._omitting() if omit else {}
            if omitting or (self.calls and self.facts.stamps is None):
                self._run_variants(omitting)
        except CompileError as error:
            return after_failure(account_of(self.chosen.case.id, self.facts, self.notes), summary(error, 300))
        return account_of(self.chosen.case.id, self.facts, self.notes)

    def _with(self, stand_ins: list[Callable[..., None] | None]) -> Any:
        """The kernel's host code runs as ever, and so clears what its programs expect to be clear."""
        with watching() as watched:
            watched.stand_ins = list(stand_ins)
            return self.function(*self.inputs)

    @cached_property
    def _stamped(self) -> tuple[list[Any], list[torch.Tensor]]:
        """A stand-in for each call, and each launch's stamps."""
        functions: list[Any] = []
        stamps: list[torch.Tensor] = []
        for call in self.calls:
            artifact = variants.build(call.program, variants.stamped, self.chosen.target)
            names, launches = variants.kernel_names(artifact), in_order(artifact)
            sizes = [math.prod(grid_of(launch.grid, call.sizes) or [MOST_STAMPS + 1]) for launch in launches]
            if sum(sizes) + sum(map(len, stamps)) > MOST_STAMPS or sorted(names) != sorted(x.name for x in launches):
                raise CompileError(f"its grid is unknown, or has more than {MOST_STAMPS:,} blocks")
            buffer = torch.zeros(len(names), max(sizes), variants.WORDS, dtype=torch.int64, device=self.device)
            functions.append(variants.load_stamped(artifact, buffer))
            stamps += [buffer[names.index(launch.name), :size] for launch, size in zip(launches, sizes, strict=True)]
        return functions, stamps

    def _omitting(self) -> dict[str, list[Any]]:
        """By the name of each edit that changes any program, a stand-in for each call that it changes."""
        target = self.chosen.target
        found: dict[str, list[Any]] = {}
        for index, call in enumerate(self.calls):
            for edit in variants.omissions(call.program.build(target)):
                functions = found.setdefault(edit.__name__, [None] * len(self.calls))
                functions[index] = cuda.load(variants.build(call.program, edit, target))
        return found

    def _copy(self) -> dict[str, Callable[[], Any]]:
        """Of as many bytes as the roof counts, where those are few enough for the L2 cache to matter."""
        limits = self.facts.limits
        if limits.bound != "memory" or not 2 <= limits.mem_bytes <= CACHED_WITHIN * cache_bytes(self.device):
            return {}
        source = torch.randint(256, (int(limits.mem_bytes) // 2,), dtype=torch.uint8, device=self.device)
        return {"copy": partial(torch.empty_like(source).copy_, source)}

    def _run_variants(self, omitting: dict[str, list[Any]]) -> None:
        stamped, stamps = self._stamped
        stand_ins = {"plain": [], "stamped": stamped, **omitting}
        runs: list[list[torch.Tensor]] = []

        def keep(name: str, _: Any) -> None:
            if name == "stamped":
                runs.append([launch.cpu() for launch in stamps])

        calls = self._copy() | {name: partial(self._with, functions) for name, functions in stand_ins.items()}
        times = {}
        for name, sample in measure(calls, self.device, self.rules.timing, keep).items():
            if not isinstance(sample, Sample):
                raise CompileError(f"{name}: {summary(sample)}")
            times[name] = sample.times_us
        # One run's stamps go with that run's own time.
        stamped_us = statistics.median_low(times["stamped"])
        run = runs[-len(times["stamped"]) :][times["stamped"].index(stamped_us)]
        medians = {name: statistics.median(found) for name, found in times.items()}
        self.facts = replace(
            self.facts,
            time_us=medians["plain"],
            stamps=blocks.from_stamps([launch.numpy() for launch in run]),
            stamped_us=stamped_us,
            copy_us=medians.get("copy"),
            without_products_us=medians.get(variants.without_products.__name__),
            without_special_functions_us=medians.get(variants.without_special_functions.__name__),
        )
