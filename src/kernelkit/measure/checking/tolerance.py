"""How far each element may be from the truth: one ulp of its dtype, plus factor × scale.

docs/checks.md gives the rule and its reasons.
"""

import math
from dataclasses import dataclass, replace
from typing import Any, Self

import torch

from kernelkit.core.errors import InputError
from kernelkit.measure.checking.boundaries import Margins, extremes
from kernelkit.measure.checking.casts import Rounding, is_fp8, is_real
from kernelkit.measure.checking.factors import Factor, factor_of
from kernelkit.measure.checking.scales import (
    PROBES,
    SHORT_ROW,
    as_real,
    peak,
    probes_for,
    row_level,
    sensitivities,
    size_of,
    ulp,
)
from kernelkit.measure.checking.slices import in_slices, places
from kernelkit.measure.checking.truth import Reference
from kernelkit.spec.cases import Case, Tensors

FLUSHED = 4 * torch.finfo(torch.float32).tiny
"""GPUs' fast paths flush float32 subnormals to zero."""
ELIMINATION_LEVEL = 1 / 32
"""After an elimination, the least level of a row, over its largest size. At float32's floor that is 8 epsilons."""
SHORT_ROW_ERROR = 32 * torch.finfo(torch.float32).eps
"""What an element of a short row may lose, over the whole result's median. All of so few can cancel, as in 1 + erf."""


@dataclass(frozen=True)
class Override:
    rtol: float
    atol: float

    @staticmethod
    def of(rtol: float | None, atol: float | None) -> "Override | None":
        if rtol is None and atol is None:
            return None
        if not all(isinstance(value, int | float) and 0 <= value < math.inf for value in (rtol or 0, atol or 0)):
            raise InputError(f"rtol and atol must be finite and not negative, not {rtol!r} and {atol!r}")
        return Override(float(rtol or 0), float(atol or 0))

    def __str__(self) -> str:
        return f"rtol={self.rtol:g}, atol={self.atol:g}"


@dataclass(frozen=True)
class Expectation:
    """One output. Complex values are pairs of real ones."""

    dtype: torch.dtype
    shape: torch.Size
    truth: torch.Tensor
    """For a quantised output, the middle of the codes that are right."""
    allowed: torch.Tensor | None
    """None for indices and counts."""
    native: torch.Tensor | None = None
    """PyTorch's own results, where they are right too, since a jump may lie between them and the truth."""

    def allowance(self) -> torch.Tensor | None:
        return self.allowed

    def at(self, place: Any) -> Self:
        """That of a part of the output."""
        allowed, native = (None if x is None else as_real(x)[place] for x in (self.allowed, self.native))
        return replace(self, truth=self.truth[place], allowed=allowed, native=native)

    def worst(self, output: torch.Tensor) -> tuple[float, tuple[int, ...]]:
        """The largest of `ratios`, and its place."""
        real = as_real(output)
        found = [self.at(place).ratios(real[place]).reshape(-1).max(0) for place in places(real)]
        largest, part = torch.stack([ratio for ratio, _ in found]).nan_to_num_(math.inf, math.inf).max(0)
        position = int(part) * real[places(real)[0]].numel() + found[part].indices.cpu()
        return float(largest), tuple(map(int, torch.unravel_index(position, real.shape)))

    def ratios(self, output: torch.Tensor) -> torch.Tensor:
        """Each element's error over its allowance; infinite for a misplaced NaN or infinity."""
        ratios = self._against_truth(output)
        if self.native is None or not (ratios > 1).any():
            return ratios
        if is_real(output) and not is_fp8(self.dtype):
            theirs = replace(self, truth=as_real(self.native).to(self.truth.dtype), native=None).ratios(output)
            return torch.where((ratios > 1) & (theirs <= 1) & as_real(output).isfinite(), theirs, ratios)
        bits = getattr(torch, f"int{8 * self.dtype.itemsize}")
        return ratios.masked_fill_((ratios > 1) & (output.view(bits) == self.native.view(bits)), 0)

    def _against_truth(self, output: torch.Tensor) -> torch.Tensor:
        if self.allowed is None:
            return torch.where(output == self.truth, 0.0, math.inf)
        ratios = torch.empty(self.truth.shape, dtype=torch.float32, device=output.device)
        flat = (x.reshape(-1) for x in (as_real(output), self.truth, self.allowed, ratios))
        for narrow, truth, allowed, into in in_slices(*flat):
            value = narrow.to(truth.dtype)
            # At the edge of overflow, honest results fall on either side.
            overflow = value.isinf() & (truth.abs() + allowed >= self._largest) & (value * truth > 0)
            same = (value == truth) | (value.isnan() & truth.isnan()) | overflow
            into.copy_(((value - truth).abs_() / allowed).nan_to_num_(math.inf, math.inf).masked_fill_(same, 0))
        return ratios

    @property
    def _largest(self) -> float:
        return torch.finfo(self.dtype).max if self.dtype.is_floating_point or self.dtype.is_complex else math.inf

    def admits(self, output: torch.Tensor) -> bool:
        return not output.numel() or bool(self._against_truth(output).max() <= 1)

    @property
    def overflows(self) -> bool:
        if self.allowed is None:
            return False
        return any((x.abs() > self._largest).logical_and_(x.isfinite()).any() for (x,) in in_slices(self.truth))


class _Draft:
    """An output's expectation, while it is filled in chunk by chunk."""

    def __init__(self, native: torch.Tensor, quantised: bool) -> None:
        self.native, self.quantised = native, quantised
        self.is_float = is_real(native) and not quantised
        real = as_real(native)
        wide = torch.float64 if real.element_size() >= 4 else torch.float32
        dtype = wide if self.is_float or quantised else real.dtype
        self.truth = torch.empty(real.shape, dtype=dtype, device=real.device)
        self.scale = None
        if self.is_float or quantised:
            self.scale = torch.zeros_like(self.truth, dtype=wide if real.element_size() == 8 else torch.float32)
        self.flips: torch.Tensor | None = None
        """How far an element moves if roundings near a boundary go the other way."""
        self.own_error = 0.0
        """PyTorch's, in units of the scale."""

    def add_scale(self, place: slice, exact: torch.Tensor, level: torch.Tensor, sensitivity: torch.Tensor) -> None:
        assert self.scale is not None
        level, native = level.expand_as(exact), as_real(self.native)[place]
        for part in places(exact):
            size = size_of(exact[part])
            scale = (size + level[part] + sensitivity[part]).clamp_(max=torch.finfo(self.scale.dtype).max)
            self.scale[place][part] = scale
            error = size_of(native[part].double() - exact[part]) - ulp(size, self.native.dtype) / 2 - FLUSHED
            if self.flips is not None:
                error -= self.flips[place][part]
            self.own_error = max(self.own_error, peak(error.clamp_(min=0) / scale))

    def add_flips(self, place: slice, exact: torch.Tensor, low: torch.Tensor, high: torch.Tensor) -> None:
        if self.scale is None or not exact.numel():
            return
        if self.flips is None:
            self.flips = torch.zeros_like(self.scale)
        if self.quantised:
            self.truth[place], self.flips[place] = (low + high) / 2, size_of(high - low) / 2
        else:  # Where most of a row moves, flips add up in a sum, and our few tries have not seen the worst.
            moved = size_of(torch.maximum(high - exact, exact - low))
            self.flips[place] = 2 * moved + 3 * moved.median(-1, keepdim=True).values

    def finish(self, factor: Factor, exact: bool, override: Override | None, is_gradient: bool) -> Expectation:
        dtype = self.native.dtype
        if self.scale is None:
            return Expectation(dtype, self.native.shape, self.truth, None, None if exact else self.native)
        for truth, allowed in in_slices(self.truth.view(-1), self.scale.view(-1)):
            if override:
                allowed.copy_(override.atol + override.rtol * size_of(truth))
            elif exact:
                truth.copy_(truth.to(dtype.to_real()))
            elif self.is_float:
                allowed.mul_(factor.given(self.own_error)).add_(ulp(size_of(truth), dtype) + FLUSHED)
        if self.flips is not None:
            self.scale += self.flips
        if self.quantised and not override:  # Less than the way to the next code.
            self.scale += ulp(size_of(self.truth) - self.scale, dtype) / 4 if is_fp8(dtype) else 0.5
        native = self.native if self.quantised or (is_gradient and not override) else None
        return Expectation(dtype, self.native.shape, self.truth, self.scale, native)


def _level(exact: torch.Tensor, factor: Factor, eliminates: bool) -> torch.Tensor:
    level = row_level(exact)
    if eliminates and exact.numel():
        level = level.maximum(ELIMINATION_LEVEL * size_of(exact).amax(-1, keepdim=True))
    if exact.dim() > 1 and exact.shape[-1] < SHORT_ROW and exact.numel():
        level = level.maximum(min(1 / 8, SHORT_ROW_ERROR / factor.floor) * row_level(exact.flatten()))
    return level


def _margins(
    case: Case,
    reference: Reference,
    part: list[torch.Tensor],
    roundings: list[Rounding],
    moves: dict[int, torch.Tensor],
) -> Margins:
    """What enters a rounding is held to the rule for a result. `moves` has the sensitivity of each inexact one."""
    margins, natives = {}, reference.native_roundings(part)
    for index, sensitivity in moves.items():
        rounding = roundings[index]
        size = size_of(rounding.value)
        scale, own_error = size + row_level(size) + sensitivity, 0.0
        if index < len(natives) and natives[index].value.shape == size.shape:
            own_error = peak(size_of(natives[index].value - rounding.value) / scale)
        after_product = reference.native.roundings[index : index + 1] != [False]
        factor = factor_of(case, reference.native, torch.float32, with_floors=after_product)
        is_constant = (sensitivity == 0) & (rounding.value == rounding.value.round())  # A clamp's limit, or a zero.
        margins[index] = scale.mul_(factor.given(own_error)).masked_fill_(is_constant, 0)
    return margins


def expect(
    case: Case, reference: Reference, operands: Tensors, natives: Tensors, override: Override | None
) -> list[Expectation]:
    """`natives` are PyTorch's own results in the case's dtypes."""
    drafts = [_Draft(native, reference.is_quantised(index)) for index, native in enumerate(natives)]
    trace = reference.native
    factors = [factor_of(case, trace, native.dtype) for native in natives]
    for place, part in reference.chunks(operands):
        outputs, roundings = reference.precisely(reference.widened(part))
        truths = [y if d.scale is None else as_real(y).double() for y, d in zip(outputs, drafts, strict=True)]
        for draft, truth in zip(drafts, truths, strict=True):
            if draft.truth[place].shape != truth.shape:
                raise InputError("the reference's output has another shape in float64 than in the case's dtype")
            draft.truth[place] = truth
        floats = {index: truths[index] for index, draft in enumerate(drafts) if draft.is_float}
        inexact = [index for index in range(len(roundings)) if index not in reference.exact_roundings]
        if case.exact or override or not (floats or (inexact and any(draft.quantised for draft in drafts))):
            continue
        probes = max((probes_for(natives[index], factors[index]) for index in floats), default=PROBES)
        asked = floats | {len(truths) + i: roundings[i].value for i in inexact}
        moves = sensitivities(reference, part, asked, probes, max(factor.floor for factor in factors))
        if inexact:
            margins = _margins(case, reference, part, roundings, {i: moves[len(truths) + i] for i in inexact})
            ranges = extremes(reference, part, truths, roundings, margins)
            for draft, truth, (low, high) in zip(drafts, truths, ranges, strict=True):
                draft.add_flips(place, truth, low, high)
        for index, truth in floats.items():
            drafts[index].add_scale(place, truth, _level(truth, factors[index], trace.eliminates), moves[index])
    found = [d.finish(f, case.exact, override, trace.uses_autograd) for d, f in zip(drafts, factors, strict=True)]
    if trace.jumps and not (case.exact or override):  # Where rounding takes PyTorch across one, both sides are right.
        return [e if e.admits(y) else replace(e, native=y) for e, y in zip(found, natives, strict=True)]
    return found
