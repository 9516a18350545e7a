"""`conv` and `conv_transpose`: the implicit GEMM or the patch program, or the direct one where a channel is a group."""

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from tvm.tirx import PrimExpr

from kernelkit.core.errors import InputError, unknown
from kernelkit.core.integers import round_up
from kernelkit.core.targets import CPU, Target
from kernelkit.kernels.common.formats import as_stored
from kernelkit.kernels.common.indices import require_size
from kernelkit.kernels.common.sizes import Size
from kernelkit.kernels.gemm import linear
from kernelkit.kernels.gemm.epilogue import Epilogue, as_epilogue
from kernelkit.kernels.kernel import Kernel, Schedule, Space, call_with, replayable
from kernelkit.kernels.vision import direct, implicit_gemm, patches
from kernelkit.kernels.vision.implicit_gemm import Convolution
from kernelkit.kernels.vision.windows import (
    Axis,
    PerAxis,
    ShortAxis,
    TransposedAxis,
    in_rank_of,
    lifted,
    per_axis,
    require_addressable,
    sliding,
    with_three_axes,
)

SHORT = 4
"""A transposed axis is summed over its inputs where an output has this many times as many taps."""
PATCH_SPEEDUP = 1.5
"""How many products the patch program computes in the time of one of the implicit GEMM's, in true float32."""


def _same(size: int, window: int, stride: int, _: int, dilation: int) -> Axis:
    """An odd one out of the padding goes to the end."""
    if stride > 1:
        raise InputError(f"padding='same' needs a stride of 1, not {stride}")
    return Axis(size, size, window, 1, dilation * (window - 1) // 2, dilation)


def _transposed(size: int, window: int, stride: int, padding: int, dilation: int, output_padding: int) -> Axis:
    if output_padding >= max(stride, dilation):
        raise InputError(f"output_padding must be less than the stride or the dilation, not {output_padding}")
    spread = (size - 1) * stride + dilation * (window - 1) + 1 + output_padding
    if spread <= 2 * padding:
        raise InputError(f"a padding of {padding} leaves nothing of an output axis of {spread}")
    kind = ShortAxis if window >= SHORT * size * stride else TransposedAxis
    return kind(size, spread - 2 * padding, window, stride, padding, dilation)


def axes_of(
    transposed: bool, sizes: Sequence[int], window: Sequence[int],
    stride: PerAxis = 1, padding: PerAxis | str = 0, dilation: PerAxis = 1, output_padding: PerAxis = 0,
) -> list[Axis]:  # fmt: skip
    named = isinstance(padding, str) and not transposed
    if named and padding not in ("same", "valid"):
        raise InputError(unknown("padding", padding, ("same", "valid")))
    paddings = per_axis("padding", 0 if named else padding)  # type: ignore[arg-type]
    values = sizes, window, per_axis("stride", stride), paddings, per_axis("dilation", dilation)
    if transposed:
        return list(map(_transposed, *values, per_axis("output_padding", output_padding)))
    return list(map(_same if padding == "same" else sliding, *values))


def _is_depthwise(C: int, groups: int) -> bool:
    return C == groups > 1


def _depthwise(conv: Convolution, epilogue: Epilogue) -> direct.Fold:
    w = conv.weights()
    operands = epilogue.tensors((1, conv.K), conv.dtype)
    multiplier = conv.K // conv.C

    def weight(channel: Any, tap: Any) -> PrimExpr:
        return conv.weight(w, channel // multiplier, channel % multiplier, 0, tap)

    def finish(acc: PrimExpr, channel: Any, _: Any) -> PrimExpr:
        return epilogue.apply(acc, operands, (0, channel))

    return direct.Fold(0, operator.add, finish, weight, [w, *operands])


def _in_phases(axis: Axis) -> Axis:
    """A dilated window's taps do not fall into phases of equal steps, so its gaps are multiplied as zeros."""
    if isinstance(axis, ShortAxis):
        return replace(axis, phases=axis.out)
    return replace(axis, phases=axis.stride) if isinstance(axis, TransposedAxis) and axis.dilation == 1 else axis


def convolution(
    transposed: bool, B: Size, C: int, D: int, H: int, W: int, K: int, KD: int, KH: int, KW: int, dtype: str,
    stride: PerAxis, padding: PerAxis | str, dilation: PerAxis, groups: int, activation: str, tf32: bool,
    has_bias: bool, output_padding: PerAxis = 0, channels_last_x: bool = False, channels_last_w: bool = False,
    block_m: int = 64, block_n: int = 64, block_k: int = 32, stages: int = 2, threads: int = 128, rows: int = 4,
    sums: int = 128, resident: int = 2, target: Target = CPU,
) -> Callable[..., torch.Tensor]:  # fmt: skip
    """The direct program's knobs are `threads` and `rows`, and the GEMM's `block_m` to `threads`.

    `block_m=0` takes the patch program in place of the GEMM, with all the other knobs.
    """
    _require_groups(groups, C, K)
    axes = axes_of(transposed, (D, H, W), (KD, KH, KW), stride, padding, dilation, output_padding)
    conv = Convolution(B, C, K, groups, axes, dtype, transposed, channels_last_x, channels_last_w)
    epilogue = as_epilogue(linear.arguments(activation, dtype, has_bias)["epilogue"])
    if _is_depthwise(C, groups):
        func = direct.direct(_depthwise(conv, epilogue), B, C, K, axes, dtype, channels_last_x, threads, rows)
    elif block_m == 0:
        has_cp_async = target.capability >= 80
        func = patches.patches(conv, epilogue, has_cp_async, block_n, block_k, stages, threads, rows, sums, resident)
    else:
        phased = replace(conv, axes=list(map(_in_phases, axes)))
        func = implicit_gemm.implicit_gemm(phased, epilogue, tf32, block_m, block_n, block_k, stages, threads)
    launch = direct.launching(func, K, axes, channels_last_x)
    return lambda x, w, *bias: launch(x, as_stored(w.flatten(2), channels_last_w), *bias)


def _gemm_products(conv: Convolution, schedule: Schedule) -> int:
    axes = list(map(_in_phases, conv.axes))
    M = conv.B * math.prod(round_up(axis.out, axis.phases) for axis in axes)
    depth = round_up(conv.C // conv.groups * math.prod(axis.taps for axis in axes), schedule["block_k"])
    return conv.groups * M * round_up(conv.K // conv.groups, schedule["block_n"]) * depth


def space(
    transposed: bool, B: int, C: int, D: int, H: int, W: int, K: int, KD: int, KH: int, KW: int, dtype: str,
    stride: PerAxis, padding: PerAxis | str, dilation: PerAxis, groups: int, tf32: bool, target: Target,
    output_padding: PerAxis = 0, channels_last_x: bool = False,
) -> Space:  # fmt: skip
    if _is_depthwise(C, groups):
        return direct.SPACE
    axes = axes_of(transposed, (D, H, W), (KD, KH, KW), stride, padding, dilation, output_padding)
    conv = Convolution(B, C, K, groups, axes, dtype, transposed, channels_last_x, False)
    return implicit_gemm.space(dtype, target) + (patches.space(conv) if target.cuda and not tf32 else [])


def default(
    transposed: bool, B: int, C: int, D: int, H: int, W: int, K: int, KD: int, KH: int, KW: int, dtype: str,
    stride: PerAxis, padding: PerAxis | str, dilation: PerAxis, groups: int, tf32: bool, target: Target,
    output_padding: PerAxis = 0, channels_last_x: bool = False,
) -> Schedule:  # fmt: skip
    steps = math.prod(per_axis("stride", stride))
    if _is_depthwise(C, groups):
        # A strip's outputs share the rows that they load, so a window that is taller than the strip gets a longer one.
        is_tall = direct.DEFAULT["rows"] < KH <= direct.MAX_UNROLLED and steps == 1
        return direct.DEFAULT | {"rows": 8} if is_tall else direct.DEFAULT
    positions = B * D * H * W * steps if transposed else B * D * H * W // steps  # But for the edges.
    gemm = implicit_gemm.default(positions, K // groups, groups, dtype, tf32, target)
    if tf32 or not target.cuda:
        return gemm
    axes = axes_of(transposed, (D, H, W), (KD, KH, KW), stride, padding, dilation, output_padding)
    conv = Convolution(B, C, K, groups, axes, dtype, transposed, channels_last_x, False)
    patch = patches.default(conv, target)
    return patch if patch and patches.products(conv, patch) < PATCH_SPEEDUP * _gemm_products(conv, gemm) else gemm


def _require_groups(groups: int, C: int, K: int) -> None:
    if C % groups or K % groups:
        raise InputError(f"groups={groups} must divide the {C} input channels and the {K} output channels")


def adapter(
    transposed: bool, run: Callable[..., Any], x: torch.Tensor, w: torch.Tensor, bias: Any, **options: Any
) -> torch.Tensor:
    options = lifted(x, options)
    groups = options.get("groups", 1)
    require_size("groups", groups, 1)
    if w.dim() != x.dim() or not w.numel():
        raise InputError(f"w must have {x.dim()} axes, as x has, and no empty one, not the shape {[*w.shape]}")
    require_addressable("w", w.shape)
    C, K = (w.shape[0], w.shape[1] * groups) if transposed else (w.shape[1] * groups, w.shape[0])
    if x.shape[1] != C:
        raise InputError(f"x has {x.shape[1]} channels, but w of shape {[*w.shape]} with groups={groups} takes {C}")
    _require_groups(groups, C, K)
    x3, w3 = with_three_axes(x), with_three_axes(w)
    axes = call_with(axes_of, options | {"transposed": transposed, "sizes": x3.shape[2:], "window": w3.shape[2:]})
    return in_rank_of(x, K, axes, partial(run, x3, w3, bias, K=K, **options))


def _kernel(transposed: bool) -> Kernel:
    factory = partial(convolution, transposed)
    choices = partial(space, transposed)
    rule = partial(default, transposed)
    return replayable(Kernel(factory, choices, rule, adapter=partial(adapter, transposed), dynamic=("B",)))


CONV = _kernel(transposed=False)
CONV_TRANSPOSE = _kernel(transposed=True)
