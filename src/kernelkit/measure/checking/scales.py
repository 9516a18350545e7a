"""The size against which an element's error is measured: its own, its row's, and how far the inputs can move it."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch._decomp import decomposition_table
from torch.utils._python_dispatch import TorchDispatchMode

from kernelkit.measure.checking.casts import is_real
from kernelkit.measure.checking.factors import ROUNDINGS, TF32, Factor
from kernelkit.measure.checking.slices import in_slices
from kernelkit.measure.checking.trace import PRODUCTS, SOFTMAXES, computed
from kernelkit.measure.checking.truth import Reference

FLOAT16_UNDERFLOW = 2.0**-25
"""What rounding to float16 can cost a value, however small it is."""
WORST_CASE = 4
"""For an error that one rounding dominates: the worst of many elements, over what a few probes make of it."""
PROBES = 6
SHORT_ROW = 16
SHORT_ROW_PROBES = 48
"""From six probes, one sensitivity in 400 comes out under 30% of its value. A short row's level may not back it up."""
NORM_BACKWARDS = {
    "native_layer_norm_backward": 4, "native_group_norm_backward": 3, "_fused_rms_norm_backward": 3,
    "native_batch_norm_backward": 6, "cudnn_batch_norm_backward": 6,
}  # fmt: skip
"""Each with the position of an argument that has one value for each group."""


def as_real(x: torch.Tensor) -> torch.Tensor:
    return torch.view_as_real(x.resolve_conj()) if x.is_complex() else x


def size_of(x: torch.Tensor) -> torch.Tensor:
    return x.abs().nan_to_num_(0, 0, 0)


def peak(x: torch.Tensor) -> float:
    """The largest finite size."""
    wide = torch.complex128 if x.is_complex() else torch.float64
    return max(float(size_of(part.to(wide)).max()) for (part,) in in_slices(x)) if x.numel() else 0.0


def ulp(size: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    limits = torch.finfo(dtype)
    return size.clamp(limits.tiny, limits.max).log2_().floor_().exp2_() * limits.eps


def _medians(rows: torch.Tensor) -> torch.Tensor:
    size = size_of(rows)
    return size.masked_fill_(size <= size.amax(-1, keepdim=True) * 2**-20, math.nan).nanmedian(-1, keepdim=True).values


def row_level(x: torch.Tensor) -> torch.Tensor:
    """The median of each row's sizes that are not negligible, so that a ReLU's zeros do not hide its scale."""
    if not x.numel():
        return x
    rows = torch.atleast_2d(x)
    level = torch.cat([_medians(part) for (part,) in in_slices(rows[..., :: max(1, rows.shape[-1] // 1021)])])
    level = torch.where(level.isnan(), level.nanmedian(), level).nan_to_num_(0)
    return level if x.dim() > 1 else level.view([1] * x.dim())


def _is_short_norm(name: str, args: Any) -> bool:
    statistic = args[NORM_BACKWARDS[name]] if name in NORM_BACKWARDS else None
    return statistic is not None and args[0].numel() < SHORT_ROW * statistic.numel()


class _Noise(TorchDispatchMode):
    """Small random relative changes. As a mode, it makes them in the result of every operation.

    A change of `step` stands for an error of `floor`.
    """

    def __init__(self, step: float, floor: float, device: torch.device, reference: Reference) -> None:
        super().__init__()
        self.writes_out_softmax = reference.native.writes_out_softmax
        self.in_float16 = torch.float16 in reference.dtypes
        self.step, self.floor, self.generator = step, floor, torch.Generator(device).manual_seed(0)
        self.row_max: torch.Tensor | None = None

    def like(self, x: torch.Tensor) -> torch.Tensor:
        return torch.randn(x.shape, dtype=x.dtype, device=x.device, generator=self.generator).mul_(self.step)

    def add_to(self, x: torch.Tensor) -> None:
        if is_real(x) and x.element_size() > 1 and x.device.type == self.generator.device.type:
            as_real(x).mul_(self.like(as_real(x)).add_(1))

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.overloadpacket.__name__
        if _is_short_norm(name, args) and func in decomposition_table:
            with self:  # Its terms cancel to almost nothing, and as one operation it would hide their rounding.
                return decomposition_table[func](*args, **(kwargs or {}))
        if self.in_float16 and name in PRODUCTS:
            args = [self._with_underflow(x) if torch.is_tensor(x) and x.is_floating_point() else x for x in args]
        result = func(*args, **(kwargs or {}))
        selects = name in ("amax", "amin", "max", "min")  # Its backward looks for that very value.
        if not selects and (value := computed(func, args, result)) is not None:
            self.add_to(value)
        self._add_to_normaliser(name, args, result)
        if name == "_softmax_backward_data":
            self._add_to_scores(result, *args[:3])
        node = torch._C._current_autograd_node() if self.writes_out_softmax else None
        step = node.name() if node else ""
        if step in ("ExpBackward0", "Exp2Backward0") and name == "mul" and torch.is_tensor(args[1]):
            self._add_to_scores(result, args[0], args[1], -1)
        if step in ("MaxBackward0", "AmaxBackward0") and name in ("scatter", "scatter_", "mul"):
            result.zero_()  # The row's maximum gets no true gradient, but its share would cancel the noise.
        return result

    def _with_underflow(self, factor: torch.Tensor) -> torch.Tensor:
        """Tensor cores take their factors in float16, where small probabilities and gradients are subnormal."""
        error = size_of(factor).clamp_(max=FLOAT16_UNDERFLOW)
        return factor + self.like(factor) * error * WORST_CASE / self.floor

    def _add_to_normaliser(self, name: str, args: Any, result: Any) -> None:
        """FlashAttention recomputes P from a log-sum-exp in float32, whose rounding grows with the scores."""

        def error(row_max: torch.Tensor) -> torch.Tensor:
            epsilons = max(ROUNDINGS, self.floor / torch.finfo(torch.float32).eps)
            return self.like(row_max) * size_of(row_max) * WORST_CASE / epsilons

        if name in SOFTMAXES and result.numel():
            result *= 1 + error(args[0].amax(args[1], keepdim=True))
        elif name == "_scaled_dot_product_flash_attention_for_cpu":
            result[1].add_(error(result[1]))
        elif self.writes_out_softmax and name in ("amax", "max"):
            self.row_max = result if torch.is_tensor(result) else result[0]
        elif name == "sum" and self.row_max is not None and self.row_max.shape == result.shape:
            result *= 1 + error(self.row_max)
            self.row_max = None

    def _add_to_scores(self, ds: torch.Tensor, dp: torch.Tensor, p: torch.Tensor, dim: int) -> None:
        """FlashAttention takes the row's sum of P * dP from the rounded output, so it errs by a typical dP."""
        typical = dp.square().mean(dim, keepdim=True).sqrt_()
        ds += p * typical * self.like(typical)


def probes_for(value: torch.Tensor, factor: Factor) -> int:
    """Float32's floor is hundreds of epsilons, and so has room for a poor estimate."""
    is_short = value.shape[-1:].numel() < SHORT_ROW
    return SHORT_ROW_PROBES if is_short and factor.floor >= TF32 else PROBES


def sensitivities(
    reference: Reference,
    operands: Sequence[torch.Tensor],
    values: Mapping[int, torch.Tensor],
    probes: int,
    floor: float,
) -> dict[int, torch.Tensor]:
    """The RMS change of each element per unit of random relative change in the inputs.

    `values` are the true ones that are asked for, by their place among the outputs and then the roundings' arguments.
    """
    coarsest = max(torch.finfo(reference.precision).eps, torch.finfo(reference.run_dtype or reference.precision).eps)
    step = min(2.0**-7, coarsest**0.7)
    noise = _Noise(step, floor, next(iter(values.values())).device, reference)
    is_gradient = reference.native.uses_autograd
    reach = max([peak(x) for x in operands if is_real(x)], default=0)
    # A smooth change is of the order of the step. Anything near its square root is a jump, as in floor.
    jumps = {index: step**0.5 * (reach + peak(value)) for index, value in values.items()}
    totals = {index: torch.zeros_like(value, dtype=torch.float64) for index, value in values.items()}

    def probe() -> None:
        moved = reference.widened(operands)
        for x in moved:
            noise.add_to(x)
        outputs, roundings = reference.precisely(moved, watch=noise if is_gradient else None)
        results = (*outputs, *(rounding.value for rounding in roundings))
        for index, result in enumerate(map(as_real, results)):
            if index in values and result.shape == values[index].shape:
                for part, value, total in in_slices(result, values[index], totals[index]):
                    change = size_of(part.double() - value)
                    total += change.masked_fill_(change > jumps[index], 0).div_(step).square_()

    for _ in range(probes):
        probe()
    found = {index: total.div_(probes).sqrt_() for index, total in totals.items()}
    if is_gradient:  # One rounded sum can move a whole row of it.
        return {index: x + x.mean(-1, keepdim=True) for index, x in found.items()}
    return found
