"""Judges any number of callables on one case, with the truth computed once."""

import contextlib
import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from kernelkit.core.devices import conditions, free_bytes, require_memory, synchronize
from kernelkit.core.errors import InputError, summary
from kernelkit.core.torch_settings import pinned
from kernelkit.measure.checking import advice, patterns, screening, slices
from kernelkit.measure.checking.autotuned import under_every_config
from kernelkit.measure.checking.boundaries import unrounded_truths
from kernelkit.measure.checking.guards import Guarded, GuardedAllocations, guarded_like, guarding, same_bits
from kernelkit.measure.checking.rounds import Round, first_inputs, rounds
from kernelkit.measure.checking.scales import as_real
from kernelkit.measure.checking.several import Compared
from kernelkit.measure.checking.tolerance import Expectation, Override, expect
from kernelkit.measure.checking.truth import Reference, as_outputs, study, with_writes, written_inputs
from kernelkit.measure.checking.verdict import Element, Evidence, Verdict, error_map
from kernelkit.spec.cases import Case, Tensors
from kernelkit.spec.cases.gradients import Differentiated

MAX_WORK_BYTES = 8 << 30
"""Above this much float64 work, or a third of the free memory, the truth is computed in chunks."""
SMALL_BYTES = 1 << 24
"""The trials of a smaller case are kept however full the device is."""


@dataclass
class Trial:
    name: str
    inputs: Tensors
    expected: list[Expectation]
    natives: Tensors
    """PyTorch's results, kept only for a foreign spec's own tolerance."""
    screened: bool = False
    """Whether `expected` is still that of the stricter, cheaper rule."""


def _admitted(expected: list[Expectation], natives: Tensors) -> bool:
    return all(expectation.admits(y) for expectation, y in zip(expected, natives, strict=True))


def _truths(reference: Reference, operands: Tensors, device: torch.device) -> Tensors:
    with pinned(device):
        return unrounded_truths(reference, operands)


class Checker:
    def __init__(
        self, case: Case, device: torch.device, seed: int = 0, override: Override | None = None, keep: bool = True
    ) -> None:
        if not hasattr(seed, "__index__"):
            raise InputError(f"seed must be a whole number, not {seed!r}")
        self.case, self.device, self.override, self.keep = case, device, override, keep
        copies = 4 if screening.is_large(case) else 6
        require_memory(copies * sum(operand.nbytes for operand in case.operands), device, f"the checks of {case.id}")
        self._forward: Checker | None = None
        if case.through_autograd and case.forward:
            self._forward = Checker(case.forward, device, seed, override, keep)
        self.weights = tuple(case.weights(device).values())
        self._compared = Compared(case, case.compare) if case.compare else None
        self._kept: dict[int, Trial | None] = {}
        self._buffers: list[Guarded] = []
        room = min(MAX_WORK_BYTES, free_bytes(device) / 3)
        with pinned(self.device):
            operands = (*first_inputs(case, device, seed), *self.weights)
            self.written = written_inputs(case.reference, operands, case.mutates)
            reference = with_writes(self._compared or case.reference, self.written)
            self.reference = study(reference, operands, room, case.exact)
            del operands
            self._rounds = list(rounds(case, device, seed, self.reference.native))

    @property
    def _passed(self) -> Verdict:
        truth_dtype = str(self.reference.precision).removeprefix("torch.")
        tolerance = str(self.override or "default")
        return Verdict(True, self.reference.note, 0.0, truth_dtype=truth_dtype, tolerance=tolerance)

    def _prepare(self, round: Round) -> Trial | None:
        with pinned(self.device):
            inputs = round.draw()
            operands = (*inputs, *self.weights)
            screened = not round.derived and not self.override and screening.can_screen(self.case, self.reference)
            try:
                natives = self._natives(operands) if self.case.stated_tolerance or not screened else ()
                if screened:
                    expected = screening.screens(self.case, self.reference, operands)
                else:
                    expected = self._expect(operands, natives, round)
            except Exception as error:
                if round.derived and not isinstance(error, torch.cuda.OutOfMemoryError):
                    return None
                raise InputError(f"the reference fails on the round {round.name!r}: {summary(error)}") from error
            if round.derived and (any(e.overflows for e in expected) or not _admitted(expected, natives)):
                return None
        name = f"{round.name}, with gradients" if self._forward else round.name
        return Trial(name, inputs, expected, natives if self.case.stated_tolerance else (), screened)

    def _natives(self, operands: Tensors) -> Tensors:
        return self.reference([x.clone() for x in operands])

    def _in_full(self, trial: Trial, miss: Element) -> None:
        """Puts the full rule in place of the screen. Where memory is short, the kept trials make way for it."""
        if not self._has_room(8):
            self._kept.clear()
        operands = (*trial.inputs, *self.weights)
        try:
            with pinned(self.device):
                natives = trial.natives or self._natives(operands)
                trial.expected = expect(self.case, self.reference, operands, natives, None)
        except torch.cuda.OutOfMemoryError as error:
            cause = f"{miss}, by the screen for large results, and the full rule ran out of memory"
            raise InputError(f"round {trial.name!r} has no verdict: {cause}") from error
        trial.screened = False

    def _has_room(self, copies: int) -> bool:
        nbytes = self.case.mem_bytes
        return nbytes < SMALL_BYTES or free_bytes(self.device) > MAX_WORK_BYTES + copies * nbytes

    def _expect(self, operands: Tensors, natives: Tensors, round: Round) -> list[Expectation]:
        expected = expect(self.case, self.reference, operands, natives, self.override)
        written = self.reference.as_written
        if written is None or round.derived or self.override or _admitted(expected, natives):
            return expected
        # The casts may be the point, as in x - x.half().float(). Then the reference itself passes only with them.
        literal = expect(self.case, written, operands, natives, self.override)
        if not _admitted(literal, natives):
            return expected
        self.reference = written
        return literal

    def trials(self) -> Iterator[Trial]:
        for index, alternatives in enumerate(self._rounds):
            trial = (
                self._kept[index] if index in self._kept else next(filter(None, map(self._prepare, alternatives)), None)
            )
            # The first is used most: a timing needs it, and so does the check after it.
            first = index == 0 and not screening.is_large(self.case)
            if trial is None or (self.keep and (first or self._has_room(8 if index else 2))):
                self._kept[index] = trial
            if trial:
                yield trial
            del trial  # Before the next one takes its memory.

    def load(self, trial: Trial) -> Tensors:
        """Puts the inputs at the addresses that the last ones had, which defeats a remembered result."""
        kinds = [(x.shape, x.dtype) for x in trial.inputs]
        if kinds != [(b.tensor.shape, b.tensor.dtype) for b in self._buffers] or not all(
            b.intact for b in self._buffers
        ):
            with torch.inference_mode(False):
                self._buffers = [guarded_like(self._layout(index, x)) for index, x in enumerate(trial.inputs)]
        for buffer, x in zip(self._buffers, trial.inputs, strict=True):
            buffer.tensor.requires_grad_(False).grad = None
            buffer.tensor.data.copy_(x)  # Through .data, so that not even the version counter tells.
        synchronize(self.device)
        return tuple(buffer.tensor for buffer in self._buffers)

    def _layout(self, index: int, x: torch.Tensor) -> torch.Tensor:
        """An input that is overwritten keeps the gaps between its elements, so that a write to a copy of it shows."""
        return x if index in self.case.mutates and all(x.stride()) else torch.empty_like(x)

    def check(self, fn: Callable[..., Any], limit: int | None = None) -> Verdict:
        """Stops at the first round that fails, or after `limit` rounds."""
        return under_every_config(lambda: self._rounds_of(fn, None)) if limit is None else self._rounds_of(fn, limit)

    def _rounds_of(self, fn: Callable[..., Any], limit: int | None) -> Verdict:
        verdict = self._passed
        # The forward alone has harder rounds, and without autograd it may be another kernel.
        if self._forward and isinstance(fn, Differentiated) and not (verdict := self._forward.check(fn.forward, limit)):
            return verdict
        with pinned(self.device):
            for trial in itertools.islice(self.trials(), limit):
                found = self._try(fn, trial)
                if not found.ok and self._may_need_zeros(found) and self._try(fn, trial, zeroed=True).ok:
                    found = replace(found, reason=f"{found.reason}; {advice.ZEROED}")
                spec_verdict = verdict.spec_verdict if verdict.rounds else found.spec_verdict
                shown = found if not found.ok or found.error_ratio >= verdict.error_ratio else verdict
                verdict = replace(shown, rounds=(*verdict.rounds, trial.name), spec_verdict=spec_verdict)
                if not found.ok:
                    return verdict
                del trial
        return replace(verdict, reason=self.reference.note, truth_dtype=self._passed.truth_dtype)

    @staticmethod
    def _may_need_zeros(failed: Verdict) -> bool:
        """What is added to the poison is NaN, or any integer."""
        if failed.worst is None:
            return False
        return isinstance(failed.worst.value, int) or math.isnan(failed.worst.value)

    def _fail(self, trial: Trial, *causes: str, outputs: Tensors = (), **details: Any) -> Verdict:
        reason = f"round {trial.name!r}: " + "; ".join(filter(None, [*causes, self.reference.note]))
        details.setdefault("error_ratio", float("nan"))
        truths = partial(_truths, self.reference, (*trial.inputs, *self.weights), self.device)
        evidence = Evidence(trial.inputs, tuple(y.clone() for y in outputs), truths)
        return replace(self._passed, ok=False, reason=reason, evidence=evidence, **details)

    def _try(self, fn: Callable[..., Any], trial: Trial, zeroed: bool = False) -> Verdict:
        inputs = self.load(trial)
        # Memory that is allocated out of our sight is likely to be these blocks, and not PyTorch's last result.
        for expectation in trial.expected:
            nbytes = math.prod(expectation.shape) * expectation.dtype.itemsize
            torch.full((nbytes,), 0xFF, dtype=torch.uint8, device=self.device)
        # Under any mode, torch.compile would compile a second graph, and not the one that is timed.
        allocations = GuardedAllocations(zeroed)
        inner = fn.forward if isinstance(fn, Differentiated) else fn
        compiled = hasattr(inner, "_torchdynamo_orig_callable") or hasattr(inner, "_orig_mod")
        try:
            with (
                conditions(self.device),
                torch.set_grad_enabled(self.reference.native.uses_autograd),
                contextlib.nullcontext() if compiled else guarding(allocations),
            ):
                result = fn(*inputs)
            synchronize(self.device)
        except Exception as error:
            return self._fail(trial, f"it raised {summary(error)}", advice.on_exception(error), exception=error)
        if zeroed and not allocations.made:
            return self._fail(trial, "it has no memory that we could zero")
        outputs = tuple(y.detach() for y in tree_leaves(result) if isinstance(y, torch.Tensor))
        if not all(guarded.intact for guarded in (*allocations.made, *self._buffers)):
            return self._fail(trial, "it wrote out of bounds, into the guard zone beside a tensor", outputs=outputs)
        for index, (x, before, operand) in enumerate(zip(inputs, trial.inputs, self.case.operands, strict=True)):
            if index not in self.case.mutates and not same_bits(x, before):
                self._buffers = []
                cause = f"it modified its input {operand.name}, which the case's mutates= lacks"
                return self._fail(trial, cause, outputs=outputs)
        return self.judge(result, trial)

    def judge(self, result: Any, trial: Trial) -> Verdict:
        outputs: Tensors = ()
        try:
            outputs = as_outputs(result)
            if self._compared:
                outputs = self._compared.of(outputs, [buffer.tensor for buffer in self._buffers])
        except InputError as error:
            return self._fail(trial, str(error), outputs=outputs)
        if len(outputs) != (returned := len(trial.expected) - len(self.written)):
            return self._fail(trial, f"it returned {len(outputs)} outputs, not {returned}", outputs=outputs)
        outputs += tuple(self._buffers[index].tensor.detach() for index in self.written)
        for index, (y, expected) in enumerate(zip(outputs, trial.expected, strict=True)):
            pairs = {"shape": (list(y.shape), list(expected.shape)), "dtype": (y.dtype, expected.dtype)}
            for what, (found, wanted) in (pairs | {"device": (y.device, expected.truth.device)}).items():
                if found != wanted:
                    cause = f"{self._name(index)} has the {what} {found}, not {wanted}"
                    return self._fail(trial, cause, outputs=outputs)
        verdict = self._compare(outputs, trial)
        if self.case.stated_tolerance is None:
            return verdict
        close = (
            torch.allclose(y.double(), n.double(), *self.case.stated_tolerance)
            for pair in zip(outputs, trial.natives, strict=True)
            for y, n in slices.in_slices(*pair)
        )
        return replace(verdict, spec_verdict=all(close))

    def _name(self, index: int) -> str:
        names = self.case.output_names
        if index < len(names):
            return names[index]
        return f"compare='s tensor {index}" if self._compared else f"output {index}"

    def _worst(self, index: int, output: torch.Tensor, expected: Expectation) -> tuple[float, Element]:
        largest, place = expected.worst(output)
        allowance = expected.at(place).allowance()
        allowed = 0 if allowance is None else allowance.item()
        value, truth = as_real(output)[place].item(), expected.truth[place].item()
        return largest, Element(index, place, value, truth, allowed, self._name(index))

    def _torch_errs_as_much(self, trial: Trial, worst: Element, ratio: float) -> bool:
        """Only a hint, so it may not cost the verdict. A misplaced NaN of PyTorch's explains no error elsewhere."""
        expected = trial.expected[worst.output]
        with contextlib.suppress(torch.cuda.OutOfMemoryError), pinned(self.device):
            native = (trial.natives or self._natives((*trial.inputs, *self.weights)))[worst.output]
            own, _ = expected.worst(native)
            if math.isinf(own):
                own = float(expected.at(worst.index).ratios(as_real(native)[worst.index]))
            return own > 1 and ratio <= 2 * own
        return False

    def _compare(self, outputs: Tensors, trial: Trial) -> Verdict:
        found = [self._worst(index, y, trial.expected[index]) for index, y in enumerate(outputs) if y.numel()]
        if not found:
            return self._passed
        ratio, worst = max(found, key=lambda pair: pair[0])
        if ratio <= 1:
            return replace(self._passed, error_ratio=ratio, worst=worst)
        if trial.screened:
            self._in_full(trial, worst)
            return self._compare(outputs, trial)
        output, expected = outputs[worst.output], trial.expected[worst.output]
        ratios = expected.ratios(output)
        wrong, (pooled, shape) = ratios > 1, error_map(ratios)
        del ratios
        cause = f"{slices.count(wrong):,} of {wrong.numel():,} elements are wrong; {worst}"
        if math.isnan(worst.value):
            cause += " (NaN is also what an output that was never written holds)"
        if (written := worst.output - len(trial.expected) + len(self.written)) >= 0:
            name = self.case.operands[self.written[written]].name
            cause += f" (that is the input {name}, which the reference overwrites)"
        words = patterns.describe(wrong, as_real(output), expected.truth)
        failures = [(as_real(outputs[e.output]), trial.expected[e.output].truth, r) for r, e in found if r > 1]
        if self._torch_errs_as_much(trial, worst, ratio):
            words.append(advice.TORCH_TOO)
        else:
            some_passed = len(found) > len(failures)
            words.append(advice.on_errors(self.case, self.reference.native, trial.name, failures, some_passed))
        details = {"error_ratio": ratio, "worst": worst, "error_map": pooled, "map_shape": shape}
        return self._fail(trial, cause, *words, outputs=outputs, **details)
