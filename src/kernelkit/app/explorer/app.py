"""The explorer: what each control, button and click does."""

import itertools
import threading
import time
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import pandas as pd
from IPython import get_ipython
from IPython.display import display

from kernelkit.app.explorer import controls, texts
from kernelkit.app.explorer.chart import Chart
from kernelkit.app.explorer.engine import Dropped, Engine
from kernelkit.app.explorer.knob_map import KnobMap
from kernelkit.app.explorer.view import ACCOUNT, COMPARISON, KERNEL, SOURCE, View
from kernelkit.app.explorer.winner import winner_code
from kernelkit.core.errors import InputError, summary
from kernelkit.core.schedules import as_schedule, canonical
from kernelkit.reporting.figures import roofline, save
from kernelkit.reporting.figures.canvas import number
from kernelkit.reporting.names import case_title
from kernelkit.reporting.table import best, ranked, tabulate
from kernelkit.reporting.tablefile import write_csv
from kernelkit.spec.cases import Case
from kernelkit.tuning.sweeping.search import Schedule
from kernelkit.tuning.sweeping.spaces import schedules_of
from kernelkit.tuning.sweeping.tasks import Job


class Explorer:
    """The widget. `controls` has its controls by name, and a change of case replaces them."""

    case: Case
    """The case that the controls show."""
    schedule: Schedule
    """The schedule that they show."""

    def __init__(self, cases: list[Case], options: SimpleNamespace, namespace: Mapping[str, Any]) -> None:
        """`namespace` has the caller's global names, in which the winner's code is written."""
        self._namespace = namespace
        self._options, self._cases, self._engine = options, cases, Engine(options, self._ended)
        self._lock, self._busy, self._closed = threading.RLock(), False, False
        self._chart = Chart(self._lock, self._guarded(self._clicked), lambda: self._view.root.add_class("kk-live"))
        self._view = view = View(self._chart.widget, KnobMap(self._load, self._guarded))
        self._given = cases[0]  # The user's case, of which the current one may be another size.
        self._put_back: Callable[[Exception], None] | None = None
        # Verdicts, descriptions and comparisons, by kind, case and schedule.
        self._notes: dict[tuple[str, str, str], Any] = {}
        self._pinned: dict[str, Schedule] = {}
        self._errors: list[Exception] = []
        self._stills: list[Any] = []
        self.controls: dict[str, Any] = {}
        self._knobs: dict[str, Any] = {}
        actions = (self.sweep, self._cancel, self._pin, self._compare, self._save)
        for button, action in zip(view.buttons.values(), actions, strict=True):
            button.on_click(self._guarded(lambda _, action=action: action()))
        view.trials.observe(self._guarded(lambda change: self.load(change.new)), "value")
        view.tabs.observe(self._guarded(lambda _: self._submit(self._describe)), "selected_index")
        with self._lock:
            self._open(cases[0])
        self._shell = get_ipython()
        if self._shell:  # A cell may give a name in the winner's code to another object.
            self._shell.events.register("post_run_cell", self._write_winner)

    @property
    def history(self) -> pd.DataFrame:
        """A results table of all that was tried, baselines included."""
        return self._engine.table()

    def load(self, schedule: Any) -> None:
        """Moves the controls to a schedule of the space: some knobs as a dict, JSON text, or a table's row."""
        wanted = as_schedule(schedule)
        with self._lock:
            for option in (canonical(wanted), canonical(self.schedule | wanted)):
                if option in self._by_text:
                    return self._load(self._by_text[option])
        raise InputError(f"{canonical(self.schedule | wanted)} is not in the space of {self.case.id}")

    def sweep(self) -> None:
        """Starts a search of the space, as the button does."""
        with self._lock:
            self._reopen_if_edited(self.schedule)
            self._submit(partial(self._sweep, self._space, self._first), supersede=True)

    def wait(self, timeout: float | None = None) -> pd.DataFrame:
        """The history, once all work is done. Raises the first error that the panel showed since the last wait."""
        self._engine.wait(timeout)
        self._update_stills()
        errors, self._errors = self._errors, []
        if errors:
            raise errors[0]
        return self.history

    def close(self) -> None:
        """Ends the workers. The figure and the history stay."""
        with self._lock:
            if not self._closed:
                self._closed = True
                self._engine.close()
                if self._shell:
                    self._shell.events.unregister("post_run_cell", self._write_winner)
            for widget in (*self.controls.values(), *self._view.buttons.values(), self._view.trials):
                widget.disabled = True
        self._engine.wait(None)
        self._say("Closed.")

    def _ipython_display_(self) -> None:
        """The still is for a notebook that is read with no kernel. A live figure hides it."""
        bundle = self._view.root._repr_mimebundle_() | {"text/plain": "<kernelkit explorer>"}
        display(bundle, raw=True)
        self._stills.append(display(self._still(), raw=True, display_id=True))

    def _still(self) -> dict[str, Any]:
        with self._lock:
            return {"image/png": self._chart.png(), "text/plain": "<the explorer's figure>"}

    def _update_stills(self) -> None:
        for handle in filter(None, self._stills):
            handle.update(self._still(), raw=True)

    def _guarded(self, callback: Callable[..., None]) -> Callable[[Any], None]:
        """ipywidgets would only log an exception. Changes that we make ourselves call nothing."""

        def call(event: Any) -> None:
            with self._lock:
                if not self._busy and not self._closed:
                    try:
                        callback(event)
                    except Exception as error:
                        self._fail(error)

        return call

    def _set(self, widget: Any, **traits: Any) -> None:
        with self._lock, widget.hold_sync():
            self._busy = True
            try:
                for name, value in traits.items():
                    setattr(widget, name, value)
            finally:
                self._busy = False

    def _fail(self, error: Exception) -> None:
        self._errors.append(error)
        self._view.error.value = texts.error(error)

    def _say(self, text: str) -> None:
        self._view.status.value = texts.quiet(text)

    def _ended(self, error: Exception | None) -> None:
        if error:
            self._fail(error)
        self._view.buttons["Cancel"].disabled, self._view.progress.layout.display = True, "none"
        if self._view.status.value.endswith("…</span>"):
            self._say("")

    def _submit(self, task: Callable[[Job, Schedule], None], supersede: bool = False) -> None:
        def run(job: Job, schedule: Schedule) -> None:
            self._view.buttons["Cancel"].disabled = False
            try:
                task(job, schedule)
            finally:
                self._show()

        if self._closed:
            raise InputError("the explorer is closed")
        self._engine.submit(partial(run, self._job, self.schedule), supersede)

    def _open(self, case: Case, schedule: Schedule | None = None) -> None:
        """Changes nothing if the case is refused."""
        controls.require_work(case)
        o, job = self._options, self._engine.job(case)
        self._space, self._first = schedules_of(job.candidate, o.space, o.constraints)
        self._by_text = {canonical(one): one for one in self._space}
        if self._engine.adopt(job):
            self._notes.clear()
        before, self.case, self._job = getattr(self, "case", None), case, job
        kept = [schedule, getattr(self, "schedule", None) if before and before.op == case.op else None, *self._first]
        schedule = next(self._space[self._space.index(one)] for one in (*kept, self._space[0]) if one in self._space)
        any_op = all(value is None for value in (o.kernel, o.space, o.constraints, o.bind, o.fixed))
        fields = controls.case_controls(case, self._cases, any_op)
        self._knobs = controls.knob_controls(self._space, schedule)
        for box, group, changed in (
            (self._view.case, fields, self._resize),
            (self._view.knobs, self._knobs, self._turn),
        ):
            for name, control in group.items():
                control.observe(self._guarded(partial(changed, name)), "value")
            self._view.fill(box, group)
        self.controls = fields | self._knobs
        self._view.case_heading.value = texts.heading("Case", case_title([case.id]))
        self._view.knob_map.open(self._by_text, self._set)
        self._shown: tuple[pd.DataFrame | None, str] = None, ""
        self._winner: dict[str, Any] | None = None
        self._write_winner()
        self._say("")
        self._load(schedule)
        self._update_stills()

    def _resize(self, name: str, change: Any) -> None:
        before, schedule, given = self.case, self.schedule, self._given

        def put_back(error: Exception) -> None:
            """The controls must not show a case that the figure does not."""
            self._given, self._put_back = given, None
            if self.case is before:
                self._set(change.owner, value=change.old)
            else:
                self._open(before, schedule)
            raise texts.refusal(name, change.new, error) from error

        try:
            case = controls.changed_case(before, self._cases, name, change.new)
            self._given = case if name == "case" else given
            self._open(case)
        except Exception as error:
            put_back(error)
        self._put_back = put_back  # A worker may yet find that the case cannot be set up.

    def _turn(self, knob: str, change: Any) -> None:
        self._load(controls.nearest(self._space, self.schedule, knob, change.new))

    def _clicked(self, click: Any) -> None:
        if (row := self._chart.row_at(click)) is not None:
            self.load(row)

    def _reopen_if_edited(self, schedule: Schedule) -> bool:
        """What was measured of a kernel's file before it was saved again says nothing about it now."""
        if self._engine.job(self.case).candidate.factory is self._job.candidate.factory:
            return False
        self._open(self.case, schedule)
        return True

    def _load(self, schedule: Schedule) -> None:
        if self._reopen_if_edited(schedule):
            return
        self.schedule = schedule
        for knob, control in self._knobs.items():
            self._set(control, value=controls.setting(schedule, knob))
        view = self._view
        view.error.value = view.error_map.value = view.kernel.value = view.source.value = view.account.value = ""
        self._submit(self._measure, supersede=True)
        self._submit(self._describe)
        self._show(trial_follows=True)

    def _measure(self, job: Job, schedule: Schedule) -> None:
        self._engine.require_fresh()
        try:
            self._engine.measure(job, schedule, self._say)
        except InputError as error:
            with self._lock:
                self._engine.require_fresh()
                if self._put_back and self._rows().empty:
                    self._put_back(error)
            raise
        self._show()
        row, key = self._engine.case_sweep(job).known(schedule), ("verdict", job.candidate.case.id, canonical(schedule))
        if row and row["status"] == "wrong":
            self._engine.require_fresh()
            if key not in self._notes:
                self._say("Mapping the errors…")
                self._notes[key] = self._engine.run(job, [schedule], "check")[0].get("verdict")
            with self._lock:
                self._engine.require_fresh()
                self._view.error_map.value = texts.error_map(self._notes[key])
        self._update_stills()

    def _rows(self) -> pd.DataFrame:
        """The current case's trials, with its baselines."""
        return self.history.loc[lambda table: table["case_id"] == self.case.id]

    def _show(self, trial_follows: bool = False) -> None:
        """Brings all that shows results into line with the current case and schedule. A move calls it four times."""
        with self._lock:
            view, table, schedule = self._view, self._rows(), canonical(self.schedule)
            rows = table[table["role"] == "candidate"]
            current = rows[rows["schedule"] == schedule]
            shown_table, shown_schedule = self._shown
            if has_news := not table.equals(shown_table):
                self._list_trials(table)
            if has_news or schedule != shown_schedule:
                unmeasured = texts.quiet(f"{texts.knobs(schedule)}: not measured yet")
                view.verdict.value = texts.verdict(current) if len(current) else unmeasured
                view.knob_map.show(rows, self.schedule)
            self._shown = table, schedule
            self._set(view.trials, value=schedule if len(current) else None)
            view.comparison.value = self._notes.get(("comparison", self.case.id, ""), texts.NO_COMPARISON)
            view.buttons["Compare"].disabled = self._closed or self._pinned.get(self.case.id) not in self._space
            # A redraw only to take the ring away would delay the trial's own.
            if not (trial_follows and current.empty and self._chart.shows(table, self.case.id)):
                self._chart.draw(table, self.case.id, schedule)

    def _list_trials(self, table: pd.DataFrame) -> None:
        rows = table[table["role"] == "candidate"]
        won = ranked(rows[rows["status"] == "ok"])[:1]
        listed = pd.concat([won, rows.drop(won.index).sort_values("time_us", kind="stable")]).to_dict("records")
        self._set(self._view.trials, options=[(texts.line(row), row["schedule"]) for row in listed])
        self._view.baselines.value = texts.failed_baselines(table[table["role"] == "baseline"])
        winner = {name: listed[0][name] for name in ("schedule", "time_us", "device")} if len(won) else None
        if winner != self._winner:
            self._winner = winner
            self._write_winner()

    def _write_winner(self, _: Any = None) -> None:
        with self._lock:
            o, code = self._options, ""
            if row := self._winner:
                comment = f"{self.case.id}: {number(row['time_us'])} µs on {row['device']}"
                keywords = {name: value for name in ("bind", "fixed", "zeroed") if (value := getattr(o, name))}
                keywords = ({} if o.kernel is None else {"kernel": o.kernel}) | keywords
                keywords |= {} if o.device is None else {"device": str(self._engine.pool.device)}
                schedule = self._by_text[row["schedule"]]
                code = winner_code(comment, self.case, self._given, schedule, keywords, self._namespace)
            self._view.winner.value, self._view.copy.value = texts.code(code), texts.copy_button(code)

    def _describe(self, job: Job, schedule: Schedule) -> None:
        """Fills the open tab, if it is one of those that take a compiler or the device."""
        self._engine.require_fresh()
        view, tab = self._view, self._view.tabs.selected_index
        if tab not in (KERNEL, SOURCE, ACCOUNT):
            return
        kind, panes = ("account", [view.account]) if tab == ACCOUNT else ("description", [view.kernel, view.source])
        if (key := (kind, job.candidate.case.id, canonical(schedule))) not in self._notes:
            self._say(f"Making the kernel's {kind}…")
            try:
                if tab == ACCOUNT:
                    self._notes[key] = [self._engine.diagnose(job, schedule)]
                else:
                    found = self._engine.describe(job, schedule)
                    self._notes[key] = [found._repr_html_(), texts.code(found.source)]
            except Dropped:
                raise
            except Exception as error:  # Most often a schedule that does not compile, or no nvcc.
                self._notes[key] = [texts.quiet(f"There is no {kind}: {summary(error)}")] * len(panes)
        with self._lock:
            self._engine.require_fresh()
            for pane, text in zip(panes, self._notes[key], strict=True):
                pane.value = text

    def _sweep(self, space: list[Schedule], first: list[Schedule], job: Job, _: Schedule) -> None:
        bar, case, shown = self._view.progress, job.candidate.case, time.monotonic()
        bar.value, bar.max, bar.layout.display = 0, min(len(space), self._engine.budget.trials or len(space)), None

        def step(trials: int) -> None:
            nonlocal shown
            bar.value += trials
            done = f"{bar.value} of {bar.max}" if bar.value < bar.max else "timing the finalists again"
            self._say(f"Sweeping: {done}…" if case is self.case else f"Still sweeping {case.id}: {done}…")
            if time.monotonic() > shown + 1:
                self._show()
                shown = time.monotonic()

        step(0)
        self._engine.sweep(job, space, first, step)
        won = best(self.history)
        won = won[(won["case_id"] == case.id) & (won["role"] == "candidate")]
        with self._lock:
            self._engine.require_fresh()
            self.load(won if len(won) else self.schedule)

    def _cancel(self) -> None:
        self._engine.cancel()
        self._say("Cancelled.")
        self._show()

    def _pin(self) -> None:
        self._pinned[self.case.id], self._view.buttons["Compare"].disabled = self.schedule, False
        self._say(f"Pinned {texts.knobs(canonical(self.schedule))}")

    def _compare(self) -> None:
        self._submit(partial(self._comparison, self._pinned[self.case.id], self._by_text))

    def _comparison(self, pinned: Schedule, by_text: dict[str, Schedule], job: Job, schedule: Schedule) -> None:
        def publish(text: str) -> None:
            self._notes["comparison", job.candidate.case.id, ""] = text
            self._show()

        for one in (pinned, schedule):
            self._engine.measure(job, one, self._say)
        self._say("Timing both…")
        pair = [self._engine.case_sweep(job).known(one) or {} for one in (pinned, schedule)]
        if passed := all(row["status"] == "ok" for row in pair):
            pair = self._engine.settle(job, [pinned, schedule], by_text)
        shown = texts.comparison(tabulate([pair[0] | {"role": "baseline", "tag": "pinned"}, pair[1]]), passed)
        publish(shown)
        self._set(self._view.tabs, selected_index=COMPARISON)
        self._say("Describing both…")
        try:
            a, b = (self._engine.describe(job, one) for one in (pinned, schedule))
        except Dropped:
            raise
        except Exception as error:
            publish(shown + texts.quiet(f"There is no description: {summary(error)}"))
        else:
            publish(shown + a.compare(b)._repr_html_())

    def _save(self) -> None:
        table = self._rows()
        if not (table["role"] == "candidate").any():
            return self._say("Nothing was saved: no trial of this case has ended.")
        stem = next(f"roofline-{n}" for n in itertools.count(1) if not any(Path().glob(f"roofline-{n}.*")))
        save(roofline(table), stem)
        write_csv(table, f"{stem}.csv")
        return self._say(f"Saved {stem}.png, .svg and .csv")
