"""How a window slides along an axis: which input each of its taps reads for an output.

Programs see three spatial axes. A tensor with fewer gets leading ones of size 1.
"""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import tilelang.language as T
import torch
from tvm.tirx import PrimExpr

from kernelkit.core.errors import InputError
from kernelkit.core.integers import ceil_div
from kernelkit.kernels.common.formats import dense_in_format
from kernelkit.kernels.common.indices import MAX_LENGTH, require_size

AXES = 3
LEAST = {"kernel_size": 1, "stride": 1, "dilation": 1, "output_size": 1, "padding": 0, "output_padding": 0}
"""The options that have a value for each axis. The least value is also that of an added axis."""
PerAxis = int | Sequence[int]


@dataclass(frozen=True)
class Axis:
    size: int
    out: int
    window: int
    stride: int = 1
    padding: int = 0
    dilation: int = 1
    phases: int = 1
    """Outputs that are this far apart use the same taps. Each phase counts its own positions and taps."""

    @property
    def taps(self) -> int:
        """How many an output sums."""
        return ceil_div(self.window, self.phases)

    def source(self, position: Any, tap: Any, phase: Any = 0) -> tuple[Any, list[Any]]:
        """The input's index, and the conditions under which there is one."""
        index = position * self.stride - self.padding + tap * self.dilation
        return index, [index >= 0, index < self.size]

    def tap_in_window(self, tap: Any, phase: Any) -> Any:
        """It may lie past the window's end."""
        if self.phases == 1:
            return tap
        return (tap - self._strides_before(phase)) * self.stride + phase + self.padding

    def _strides_before(self, phase: Any) -> Any:
        """(phase + padding) // stride, with no division: TileLang can simplify (phase + 1) % 2 to `phase`."""
        whole, rest = divmod(self.padding, self.stride)
        return whole + T.Select(phase + rest >= self.stride, 1, 0)


class TransposedAxis(Axis):
    """Each input spreads over a window of outputs. With a phase for each step of the stride, no tap meets a gap."""

    def source(self, position: Any, tap: Any, phase: Any = 0) -> tuple[Any, list[Any]]:
        if self.phases > 1:
            index = position + self._strides_before(phase) - tap
            exists = self.tap_in_window(tap, phase) < self.window
        else:
            spread = position + self.padding - tap * self.dilation
            index = spread // self.stride
            exists = spread % self.stride == 0
        return index, [exists, index >= 0, index < self.size]


class ShortAxis(Axis):
    """A transposed axis much shorter than its window, where most taps would meet no input.

    A tap here counts the inputs. Its place in the window differs for each output, so `phase` is the output's index.
    """

    @property
    def taps(self) -> int:
        return self.size

    def source(self, position: Any, tap: Any, phase: Any = 0) -> tuple[Any, list[Any]]:
        return tap, [self.tap_in_window(tap, position + phase) < self.window]

    def tap_in_window(self, tap: Any, phase: Any) -> Any:
        spread = phase + self.padding - tap * self.stride
        return T.Select(T.And(spread >= 0, spread % self.dilation == 0), spread // self.dilation, self.window)


def sliding(size: int, window: int, stride: int, padding: int, dilation: int, ceil_mode: bool = False) -> Axis:
    span = dilation * (window - 1) + 1
    room = size + 2 * padding - span
    out = (ceil_div(room, stride) if ceil_mode else room // stride) + 1
    if ceil_mode and (out - 1) * stride >= size + padding:  # The last window may not start in the padding.
        out -= 1
    if out < 1:
        raise InputError(f"a window that spans {span} does not fit in an axis of {size} with a padding of {padding}")
    return Axis(size, out, window, stride, padding, dilation)


def all_of(conditions: Sequence[Any]) -> PrimExpr:
    return functools.reduce(T.And, conditions, T.bool(True))


def locate(
    axes: Sequence[Axis], place: Sequence[Any], taps: Sequence[Any], phases: Sequence[Any] = (0,) * AXES
) -> tuple[list[Any], PrimExpr]:
    """`Axis.source` along every axis."""
    sources = [axis.source(*along) for axis, *along in zip(axes, place, taps, phases, strict=True)]
    return [index for index, _ in sources], all_of([holds for _, conditions in sources for holds in conditions])


def ravel(index: Sequence[Any], extents: Sequence[Any]) -> Any:
    return sum(i * math.prod(extents[axis + 1 :]) for axis, i in enumerate(index))


def unravel(index: Any, extents: Sequence[Any]) -> tuple[Any, ...]:
    """The first extent is not read, so the first result may exceed it."""
    inner = [index // math.prod(extents[axis + 1 :]) % extents[axis] for axis in range(1, len(extents))]
    return index // math.prod(extents[1:]), *(i if n > 1 else 0 for i, n in zip(inner, extents[1:], strict=True))


def per_axis(name: str, value: PerAxis, rank: int = AXES) -> list[int]:
    """An option of a call with `rank` spatial axes, for all three."""
    values: list[Any] = list(value) if isinstance(value, list | tuple) else [value]
    if len(values) not in (1, rank):
        raise InputError(f"{name} must be one number, or one for each of the {rank} spatial axes, not {value!r}")
    values = [int(n) if isinstance(n, Integral) and not isinstance(n, bool) else n for n in values]  # As numpy's are.
    for number in values:
        require_size(name, number, LEAST[name])
    return [LEAST[name]] * (AXES - rank) + values * (rank // len(values))


def with_three_axes(x: torch.Tensor) -> torch.Tensor:
    return dense_in_format(x)[:, :, *[None] * (AXES + 2 - x.dim())]


def require_addressable(name: str, shape: Sequence[int]) -> None:
    if math.prod(shape) > MAX_LENGTH:
        raise InputError(f"{name} of shape {list(shape)} is over the limit of {MAX_LENGTH:,} elements")


def _is_left_out(value: Any) -> bool:
    return value is None or (isinstance(value, list | tuple) and not value)


def lifted(x: torch.Tensor, options: dict[str, Any]) -> dict[str, Any]:
    """The options for three axes, in one spelling, so that equal calls have equal keys."""
    if not 3 <= x.dim() <= AXES + 2 or 0 in x.shape[1:]:
        raise InputError(f"x must be [B, C] and one to three spatial axes, of which only B may be 0, not {[*x.shape]}")
    require_addressable("a sample of x", x.shape[1:])
    result = {name: value for name, value in options.items() if not _is_left_out(value)}
    for name, value in result.items():
        if name in LEAST and not (name == "padding" and isinstance(value, str)):
            values = per_axis(name, value, x.dim() - 2)
            result[name] = values[:1] if len(set(values)) == 1 else values
    return result


def in_rank_of(x: torch.Tensor, channels: int, axes: Sequence[Axis], run: Callable[[], torch.Tensor]) -> torch.Tensor:
    """The result of `run`, without the added axes."""
    shape = (x.shape[0], channels, *(axis.out for axis in axes[AXES + 2 - x.dim() :]))
    require_addressable("a sample of the result", shape[1:])
    return run().view(shape) if x.shape[0] else x.new_empty(shape)
