"""`batch_norm` and `group_norm` of x [B, C, P].

Three launches find each tile's moments, merge them, and normalize. Given statistics need only the last. So do groups
that fit in the registers and shared memory of a block or a cluster.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from tvm.tirx import Buffer

from kernelkit.compiler.program import compile
from kernelkit.core.dtypes import ITEMSIZE
from kernelkit.core.errors import InputError
from kernelkit.core.integers import ceil_div, round_up
from kernelkit.core.targets import Target
from kernelkit.kernels.common.formats import dense_in_format, in_order
from kernelkit.kernels.common.indices import require_size
from kernelkit.kernels.common.pipeline import WARP
from kernelkit.kernels.common.signatures import TakesOptions, parameter
from kernelkit.kernels.common.sizes import Size
from kernelkit.kernels.common.threads import vector_width
from kernelkit.kernels.common.tiles import swap_if
from kernelkit.kernels.kernel import Kernel, Schedule, replayable
from kernelkit.kernels.rows.heuristics import MAX_CLUSTER
from kernelkit.kernels.vision.moments import merge_moments
from kernelkit.kernels.vision.standardize import Norm, normalize
from kernelkit.kernels.vision.tile_moments import Tile, tile_moments
from kernelkit.kernels.vision.windows import require_addressable

SPACE = {"block_c": [4, 16, 64], "block_p": [64, 256, 1024], "threads": [128, 256]}
LINE_BYTES = 128
HELD_BYTES = 49152
"""A cluster shares out its groups until a block has no more, so that an SM has several blocks at different stages."""
RESERVED_BYTES = 4096
"""Of shared memory, for the moments that a cluster exchanges."""
MIN_THREADS, MAX_THREADS = 128, 384
MAX_STEPS = 32
"""The vectors that a thread takes, where it can. With fewer threads, a block has fewer parts to merge."""


def _is_held(tile: Tile, target: Target) -> bool:
    norm = tile.norm
    blocks = ceil_div(norm.P, tile.block_p)
    whole_groups = bool(norm.groups) and tile.block_c % norm.channels == 0 and tile.across <= tile.threads
    if not whole_groups or tile.block_c // norm.channels > WARP:
        return False
    room = (target.shared_bytes if target.cuda else 2 * HELD_BYTES) - RESERVED_BYTES
    return blocks <= (MAX_CLUSTER if target.capability >= 90 else 1) and tile.held_bytes() <= room


def channel_norm(
    B: Size, C: int, P: int, dtype: str, block_c: int, block_p: int, threads: int, target: Target,
    num_groups: int | None = None, training: bool = True, transpose_x: bool = False,
    has_running_mean: bool = False, has_weight: bool = False, has_bias: bool = False,
    dtype_running_mean: str | None = None, dtype_running_var: str | None = None,
    dtype_weight: str | None = None, dtype_bias: str | None = None,
) -> TakesOptions:  # fmt: skip
    """`group_norm`, or without `num_groups` `batch_norm`."""

    def vectors(**kinds: tuple[bool, str | None]) -> dict[str, Buffer]:
        return {name: parameter(name, (C,), own or dtype) for name, (given, own) in kinds.items() if given}

    if num_groups and C % num_groups:
        raise InputError(f"num_groups={num_groups} must divide the {C} channels")
    channels_last = transpose_x or P == 1
    running = vectors(
        running_mean=(has_running_mean, dtype_running_mean), running_var=(has_running_mean, dtype_running_var)
    )
    affine = vectors(weight=(has_weight, dtype_weight), bias=(has_bias, dtype_bias))
    norm = Norm(B, C, P, dtype, channels_last, num_groups, affine)
    tile = Tile(norm, block_c, block_p, threads)
    held = _is_held(tile, target)
    if training:
        by_tile = compile(tile_moments(tile, held, has_cp_async=target.capability >= 80))
    if training and not held:
        merge = compile(merge_moments(norm.channels, block_p, running))
    if not held:
        dtypes = ("float32", "float32") if training else (dtype_running_mean or dtype, dtype_running_var or dtype)
        apply = compile(normalize(norm, dtypes, threads))

    def statistics(x: torch.Tensor, kept: list[torch.Tensor], momentum: float) -> list[torch.Tensor]:
        samples, length = (len(x), P) if num_groups else (1, len(x) * P)
        count = samples * C // norm.channels
        moments = torch.empty((2, samples, C, ceil_div(length, block_p)), dtype=torch.float32, device=x.device)
        found = [torch.empty(count, dtype=torch.float32, device=x.device) for _ in ("mean", "var")]
        by_tile(x, moments)
        merge(moments.view(2, count, norm.channels, -1), length, momentum, *kept, *found)
        return found

    def run(x: torch.Tensor, *arguments: Any) -> torch.Tensor:
        kept = list(arguments[: len(running)])
        weights = arguments[len(running) :][: len(affine)]
        eps, *momentum = arguments[len(running) + len(affine) :]
        stored = x.view(in_order(channels_last, len(x), C, [P]))
        y = torch.empty(stored.shape, dtype=x.dtype, device=x.device)
        if held:
            by_tile(stored, eps, *weights, y)
        else:
            mean, var = statistics(stored, kept, momentum[0] if momentum else 0.0) if training else kept
            apply(stored, mean, var, eps, *weights, y)
        return y.mT if channels_last else y

    return TakesOptions(run, ["eps"] if num_groups else ["eps", "momentum"])


def _holding(norm: Norm, target: Target) -> Tile:
    """The narrowest tile of whole groups that has whole vectors and lines."""
    itemsize = ITEMSIZE[norm.dtype]
    wide, long = (vector_width(norm.dtype, norm.C), 1) if norm.channels_last else (1, vector_width(norm.dtype, norm.P))
    least = ceil_div(LINE_BYTES, itemsize * (1 if norm.channels_last else norm.P))
    block_c = min(norm.C, round_up(min(least, WARP * norm.channels), math.lcm(norm.channels, wide)))
    pieces = 1
    while target.capability >= 90 and pieces < MAX_CLUSTER and block_c * norm.P * itemsize > pieces * HELD_BYTES:
        pieces *= 2
    block_p = round_up(ceil_div(norm.P, pieces), long)
    across = block_c // wide
    most = max(1, min(MAX_THREADS // across, block_p // (4 * long)))
    enough = max(ceil_div(MIN_THREADS, across), ceil_div(block_p, MAX_STEPS * long))
    down = 1 << min(most.bit_length() - 1, (enough - 1).bit_length())
    return Tile(norm, block_c, block_p, min(MAX_THREADS, round_up(across * down, WARP)))


def default(
    B: int, C: int, P: int, dtype: str, target: Target, num_groups: int | None = None, transpose_x: bool = False
) -> Schedule:
    """A tile that is not held is long where memory is contiguous, and short if the card would otherwise not fill."""
    norm = Norm(B, C, P, dtype, transpose_x or P == 1, num_groups, {})
    if not (num_groups and C % num_groups == 0 and _is_held(tile := _holding(norm, target), target)):
        threads, V = 256, vector_width(dtype, C if norm.channels_last else P)
        steps = MAX_STEPS if target.cuda and 4 * target.sms * threads * MAX_STEPS * V <= B * C * P else 8
        wide, long = swap_if(norm.channels_last, 1, V)
        across = min(C // wide, 16 if norm.channels_last else 8)
        tile = Tile(norm, across * wide, steps * long * (threads // across), threads)
    return {"block_c": tile.block_c, "block_p": tile.block_p, "threads": tile.threads}


def _flattened(run: Callable[..., torch.Tensor], x: torch.Tensor, *others: Any, **options: Any) -> torch.Tensor:
    """Channels last, x then lies transposed."""
    require_addressable("x", x.shape)
    return run(dense_in_format(x).view(*x.shape[:2], x.shape[2:].numel()), *others, **options).view(x.shape)


def _require_channels(x: torch.Tensor) -> None:
    if x.dim() < 2:
        raise InputError(f"x must be [B, C] and any spatial axes, not {[*x.shape]}")


def batch_adapter(
    run: Callable[..., Any], x: torch.Tensor, running_mean: Any, running_var: Any, *affine: Any, **options: Any
) -> torch.Tensor:
    _require_channels(x)
    training = options.get("training", False)
    if (running_mean is None) != (running_var is None) or (running_mean is None and not training):
        raise InputError("batch_norm takes both running_mean and running_var, or with training=True neither")
    if training and x.numel() == x.shape[1] > 0:
        raise InputError(f"training=True needs more than one value for each channel, not the shape {[*x.shape]}")
    return _flattened(run, x, running_mean, running_var, *affine, **options)


def group_adapter(run: Callable[..., Any], x: torch.Tensor, *affine: Any, **options: Any) -> torch.Tensor:
    _require_channels(x)
    require_size("num_groups", options.get("num_groups"), 1)
    return _flattened(run, x, *affine, **options)


BATCH_NORM = replayable(Kernel(channel_norm, SPACE, default, adapter=batch_adapter, dynamic=("B",)))
GROUP_NORM = replayable(Kernel(channel_norm, SPACE, default, adapter=group_adapter, dynamic=("B",)))
