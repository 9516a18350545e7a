"""A device with the workers that serve it: many compile, and one at a time is checked and timed."""

import contextlib
import threading
from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from kernelkit.core.errors import InputError
from kernelkit.core.schedules import canonical
from kernelkit.core.targets import Target, target_of
from kernelkit.measure.baselines import COMPILE_MODES
from kernelkit.measure.comparison import Row, failure
from kernelkit.measure.provenance import device_columns
from kernelkit.tuning.workers import Worker, WorkerLost
from kernelkit.tuning.workers.pickling import dumps, loads

COMPILE_S = 600
"""A compiler gets this long, whatever the timeout of a trial."""
KEPT_TRACES = 512


@dataclass(frozen=True)
class DeviceInfo:
    """What a sweep must know of a pool, which may be on another machine."""

    columns: dict[str, str]
    target: Target
    slots: int
    """How many trials it can have under way."""


@dataclass(frozen=True)
class _Pickled:
    """Reaches a worker as the value itself. A knob may hold a cell's function, which plain pickle cannot send."""

    value: Any

    def __reduce__(self) -> tuple[Any, ...]:
        return loads, (dumps(self.value),)


def _trace_key(job: bytes, contender: Any) -> tuple[bytes, str]:
    return job, canonical(getattr(contender, "schedule", contender)) + getattr(contender, "tag", "")


def _host(role: str, job: bytes, device: torch.device) -> Any:
    from kernelkit.tuning.sweeping import tasks

    return tasks.Runner(loads(job), device) if role == "runner" else tasks.Compiler(loads(job))


class DevicePool:
    """`job` is always a `tasks.Job` from `pickling.dumps`. Every method may be called from several threads."""

    def __init__(self, device: torch.device, compilers: int) -> None:
        self.device, self.compilers = device, compilers
        self._cores, self._device_lock, self._books = threading.Semaphore(compilers), threading.Lock(), threading.Lock()
        self._idle: dict[str, list[Worker]] = {"compiler": [], "runner": []}
        self._hosting: dict[Worker, bytes | None] = {}
        self._traces: OrderedDict[tuple[bytes, str], bytes] = OrderedDict()
        self._closed = False

    def info(self) -> DeviceInfo:
        return DeviceInfo(
            device_columns(self.device), target_of(self.device), self.compilers + (self.device.type == "cuda") * 2
        )

    @contextlib.contextmanager
    def _worker(self, role: str, job: bytes) -> Iterator[Worker]:
        """A worker that holds this job. It is used again only if the block ends without an exception."""
        with self._books:
            if self._closed:
                raise WorkerLost("crashed", "the sweep was stopped")
            worker = self._idle[role].pop() if self._idle[role] else Worker(early=role == "compiler")
            held = self._hosting.setdefault(worker, None)
        try:
            if held != job:
                try:
                    worker.host(dumps(partial(_host, role, job, self.device)))
                except WorkerLost as lost:
                    raise InputError(f"the case could not be set up: {lost.columns['reason']}") from None
                self._hosting[worker] = job
            yield worker
        except BaseException:
            self._retire(worker)
            raise
        with self._books:
            self._idle[role] += [worker] * (worker in self._hosting)

    def _retire(self, worker: Worker) -> None:
        with self._books:
            self._hosting.pop(worker, None)
        worker.close()

    @contextlib.contextmanager
    def exclusive(self) -> Iterator[None]:
        """The device to one caller. Where that is the CPU, compilers wait too."""
        with self._device_lock, contextlib.ExitStack() as stack:
            for _ in range(self.compilers if self.device.type == "cpu" else 0):
                stack.enter_context(self._cores)
            yield

    def warm(self, job: bytes) -> None:
        """Computes the case's truths. A case that cannot be set up raises here, and does not cost every trial a row."""
        with self.exclusive(), self._worker("runner", job):
            pass

    def compile(self, job: bytes, contender: Any, timeout: float) -> Row | None:
        """The columns of a failure, or None."""
        try:
            with self._cores, self._worker("compiler", job) as worker:
                failed: Row | None = worker.call("trace", _Pickled(contender), timeout=timeout)
                failed = failed or worker.call("build", timeout=max(timeout, COMPILE_S))
                if not failed and (traced := worker.call("traced", timeout=COMPILE_S)):
                    with self._books:
                        self._traces[_trace_key(job, contender)] = traced
                        if len(self._traces) > KEPT_TRACES:
                            self._traces.popitem(last=False)
                return failed
        except WorkerLost as lost:
            return lost.columns | {"reason": f"while it was built, {lost.columns['reason']}"}

    def precompile(self, job: bytes, baseline: str) -> None:
        """Fills torch.compile's disk cache. It uses the device, so nothing may be timed meanwhile."""
        with contextlib.suppress(WorkerLost), self._cores, self._worker("compiler", job) as worker:
            worker.call("baseline", baseline, self.device, timeout=COMPILE_S)

    def dismiss_compilers(self) -> None:
        with self._books:
            idle, self._idle["compiler"] = self._idle["compiler"], []
        for worker in idle:
            worker.kill()
        for worker in idle:
            self._retire(worker)

    def run(self, job: bytes, contenders: list[Any], timeout: float, method: str = "run") -> list[Row]:
        """Checks and times them, interleaved, or calls another method of the runner. If it is lost, all rows say so."""
        timeout += COMPILE_S * sum(tag in contenders for tag in COMPILE_MODES)
        traces = [None if isinstance(one, str) else self._traces.get(_trace_key(job, one)) for one in contenders]
        try:
            with self.exclusive(), self._worker("runner", job) as worker:
                try:
                    rows: list[Row] = worker.call(method, _Pickled(contenders), traces, timeout=timeout)
                except WorkerLost:
                    raise
                except Exception as error:
                    rows = [failure(error)] * len(contenders)
                # A kernel that faulted, or that wrote where it should not, may have spoiled the context or the truths.
                if any(row["status"] == "crashed" or "out of bounds" in row["reason"] for row in rows):
                    self._retire(worker)
                return rows
        except WorkerLost as lost:
            return [lost.columns] * len(contenders)

    def count(self, job: bytes, contenders: list[Any]) -> list[Row]:
        """Their counters. The runner starts ncu, which therefore ends with it."""
        try:
            with self.exclusive(), self._worker("runner", job) as worker:
                rows: list[Row] = worker.call("count", _Pickled(contenders))
                return rows
        except WorkerLost as lost:
            raise InputError(lost.columns["reason"]) from None

    def trial(self, job: bytes, contender: Any, timeout: float) -> Row:
        failed = None if isinstance(contender, str) else self.compile(job, contender, timeout)
        return failed or self.run(job, [contender], timeout, "screen")[0]

    def close(self) -> None:
        with self._books:
            self._closed = True
            workers, idle = list(self._hosting), [worker for pool in self._idle.values() for worker in pool]
        for worker in workers:
            worker.kill()  # The thread that waits on a busy one closes it.
        for worker in idle:
            worker.close()
