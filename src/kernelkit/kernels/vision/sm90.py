"""`conv` on Hopper, for tensors that lie channels last: the Hopper GEMM, with a loader that gathers the windows.

M counts the outputs' positions and N their channels. The depth is the taps times the input's channels, which TMA pads
with zeros to whole steps.
"""

import functools
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import tilelang.language as T
import torch

from kernelkit.core.dtypes import ITEMSIZE
from kernelkit.core.errors import InputError
from kernelkit.core.integers import round_up
from kernelkit.core.targets import Target
from kernelkit.kernels.common.formats import as_stored
from kernelkit.kernels.common.indices import MAX_LENGTH
from kernelkit.kernels.common.pipeline import SWIZZLE_BYTES
from kernelkit.kernels.common.sizes import Size
from kernelkit.kernels.gemm import heuristics, linear
from kernelkit.kernels.gemm.config import Config, Problem, aligned
from kernelkit.kernels.gemm.cost import GROUP_M, Layer, Tiling
from kernelkit.kernels.gemm.epilogue import as_epilogue
from kernelkit.kernels.gemm.scheduler import PersistentScheduler
from kernelkit.kernels.gemm.sm90 import launcher, persistent_matmul
from kernelkit.kernels.kernel import Kernel, Schedule, replayable
from kernelkit.kernels.vision import im2col
from kernelkit.kernels.vision.convolution import adapter, axes_of
from kernelkit.kernels.vision.windows import Axis, PerAxis


def _is_dense(axes: Sequence[Axis]) -> bool:
    """Whether x is the unfolded input itself."""
    return all(axis.window == 1 and axis.out == axis.size and not axis.padding for axis in axes)


def convolution(
    B: Size, C: int, D: int, H: int, W: int, K: int, KD: int, KH: int, KW: int, dtype: str,
    stride: PerAxis, padding: PerAxis | str, dilation: PerAxis, activation: str, has_bias: bool,
    block_m: int, block_n: int, block_k: int, stages: int, cluster_m: int, splits: int, blocks: int,
    group_m: int = GROUP_M, stagger: int = 3, channels_last_x: bool = True, channels_last_w: bool = True,
    threads: int = 0, rows: int = 0,
) -> Callable[..., torch.Tensor]:  # fmt: skip
    """`threads` and `rows` have no effect. With them, a schedule of the portable program serves this one too."""
    axes = axes_of(False, (D, H, W), (KD, KH, KW), stride, padding, dilation)
    places = [axis.out for axis in axes]
    config = Config(block_m, block_n, block_k, stages, cluster_m, 1, splits, blocks, group_m, stagger)
    if block_k * ITEMSIZE[dtype] not in im2col.SWIZZLE:
        raise InputError(f"block_k must be 32, 64 or 128 bytes of {dtype}, not {block_k} elements")
    if dense := _is_dense(axes):
        M, depth, loader = T.dynamic("M"), C, None
    else:
        M, depth, loader = B * math.prod(places), KD * KH * KW * round_up(C, block_k), im2col.loader(B, C, K, axes)
    scheduler = PersistentScheduler(Problem((), M, K, depth, dtype, dtype, transpose_b=True), config)
    epilogue = as_epilogue(linear.arguments(activation, dtype, has_bias)["epilogue"])
    func = persistent_matmul(scheduler, epilogue, loader=loader)
    multiply = launcher(func.with_attr("global_symbol", "im2col_gemm"), config)

    def run(x: torch.Tensor, w: torch.Tensor, *bias: torch.Tensor) -> torch.Tensor:
        a, b = as_stored(x, True), as_stored(w.flatten(2), True)
        y = multiply(a.view(-1, C), b.view(K, C), *bias) if dense else multiply(a, b, *bias)
        return y.view(len(x), *places, K).movedim(-1, 1)

    return run


def applies(
    B: int, C: int, D: int, H: int, W: int, K: int, KD: int, KH: int, KW: int, dtype: str,
    stride: PerAxis, padding: PerAxis | str, dilation: PerAxis, groups: int, tf32: bool,
    channels_last_x: bool = False, channels_last_w: bool = False,
) -> bool:  # fmt: skip
    in_format = channels_last_x and (channels_last_w or KD * KH * KW == 1)
    if not in_format or groups > 1 or aligned(C, dtype) != C or (dtype == "float32" and not tf32):
        return False
    axes = axes_of(False, (D, H, W), (KD, KH, KW), stride, padding, dilation)
    return im2col.reaches(axes) and B * max(C * D * H * W, K * math.prod(axis.out for axis in axes)) <= MAX_LENGTH


def space(
    B: int, C: int, D: int, H: int, W: int, K: int, KD: int, KH: int, KW: int, dtype: str,
    stride: PerAxis, padding: PerAxis | str, dilation: PerAxis, target: Target,
) -> list[Schedule]:  # fmt: skip
    """The GEMM's, with the fastest by its model of time first. A step is no deeper than the channels need."""
    axes = axes_of(False, (D, H, W), (KD, KH, KW), stride, padding, dilation)
    itemsize = ITEMSIZE[dtype]
    block_k = next((n for n in im2col.SWIZZLE if n >= C * itemsize), SWIZZLE_BYTES) // itemsize
    M, depth = B * math.prod(axis.out for axis in axes), KD * KH * KW * round_up(C, block_k)
    layer = Layer(K, depth, itemsize, target.sms)

    def time_us(s: Schedule) -> float:
        return layer.time_us(Tiling((s["block_m"], s["block_n"]), s["splits"], (s["cluster_m"], 1)), M)

    dense = heuristics.space(M, K, target, K=depth, dtype=dtype, transpose_b=True)
    return sorted((s | {"block_k": block_k} for s in dense if s.pop("cluster_n") == 1), key=time_us)


@functools.wraps(space)
def default(**values: Any) -> Schedule:
    return space(**values)[0]


CONV = replayable(Kernel(convolution, space, default, applies, adapter=partial(adapter, False), dynamic=("B",)))
