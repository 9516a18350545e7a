"""torch's convolutions, pools and norms over channels, in terms of the library's ops."""

import functools
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._prims_common import suggest_memory_format

from kernelkit.kernels.common.copies import dense
from kernelkit.kernels.common.formats import as_stored
from kernelkit.runtime.autocast import FLOATS
from kernelkit.runtime.using.fused_calls import converted
from kernelkit.runtime.using.refusal import Run, require


@functools.lru_cache(maxsize=4096)
def _suggests_channels_last(shape: torch.Size, strides: tuple[int, ...]) -> bool:
    return suggest_memory_format(torch.empty_strided(shape, strides, device="meta")) != torch.contiguous_format


def _in_torchs_format(y: Tensor, *given: Tensor) -> Tensor:
    """torch's result lies channels last if the strides of its input or of a convolution's weight suggest that."""
    last = any(_suggests_channels_last(x.shape, x.stride()) for x in given)
    stored = as_stored(y, last)
    if stored.is_contiguous():
        return y
    return dense(stored).movedim(-1, 1) if last else dense(y)


def _of_rank(rank: int, run: Run, name: str, x: Tensor, *others: Any, **options: Any) -> Tensor:
    """torch also takes a sample with no batch axis."""
    require(x.dim() in (rank + 1, rank + 2), f"it takes {rank} spatial axes")
    if rank == 3 and "pool" in name and x.is_cpu and x.dtype in FLOATS and torch.is_autocast_enabled("cpu"):
        x = converted(x, torch.float32)  # Autocast widens these, but not the 2-D pools whose rule the op follows.
    if x.dim() == rank + 1:
        return dense(run(name, x[None], *others, **options))[0]
    return _in_torchs_format(run(name, x, *others, **options), x, *others[:1])


def conv(
    rank: int, run: Run, input: Tensor, weight: Tensor, bias: Any = None,
    stride: Any = 1, padding: Any = 0, dilation: Any = 1, groups: int = 1,
) -> Tensor:  # fmt: skip
    windows = {"stride": stride, "padding": padding, "dilation": dilation}
    return _of_rank(rank, run, "conv", input, weight, bias, groups=groups, **windows)


def conv_transpose(
    rank: int, run: Run, input: Tensor, weight: Tensor, bias: Any = None,
    stride: Any = 1, padding: Any = 0, output_padding: Any = 0, groups: int = 1, dilation: Any = 1,
) -> Tensor:  # fmt: skip
    windows = {"stride": stride, "padding": padding, "output_padding": output_padding, "dilation": dilation}
    return _of_rank(rank, run, "conv_transpose", input, weight, bias, groups=groups, **windows)


def max_pool(
    rank: int, run: Run, input: Tensor, kernel_size: Any, stride: Any = None, padding: Any = 0,
    dilation: Any = 1, ceil_mode: bool = False, return_indices: bool = False,
) -> Tensor:  # fmt: skip
    require(not return_indices, "max_pool gives no indices")
    windows = {"kernel_size": kernel_size, "stride": stride, "padding": padding, "dilation": dilation}
    return _of_rank(rank, run, "max_pool", input, ceil_mode=ceil_mode, **windows)


def avg_pool(
    rank: int, run: Run, input: Tensor, kernel_size: Any, stride: Any = None, padding: Any = 0,
    ceil_mode: bool = False, count_include_pad: bool = True, divisor_override: int | None = None,
) -> Tensor:  # fmt: skip
    windows = {"kernel_size": kernel_size, "stride": stride, "padding": padding, "ceil_mode": ceil_mode}
    divisor = {"count_include_pad": count_include_pad, "divisor_override": divisor_override}
    return _of_rank(rank, run, "avg_pool", input, **windows, **divisor)


def adaptive_avg_pool(rank: int, run: Run, input: Tensor, output_size: Any) -> Tensor:
    if isinstance(output_size, list | tuple):
        require(len(output_size) == rank <= input.dim(), f"it takes {rank} spatial axes")
    return _of_rank(rank, run, "avg_pool", input, output_size=output_size)


def batch_norm(
    run: Run, input: Tensor, running_mean: Any, running_var: Any, weight: Any = None, bias: Any = None,
    training: bool = False, momentum: float = 0.1, eps: float = 1e-5,
) -> Tensor:  # fmt: skip
    y = run("batch_norm", input, running_mean, running_var, weight, bias, training=training, momentum=momentum, eps=eps)
    return _in_torchs_format(y, input)


def group_norm(
    run: Run, input: Tensor, num_groups: int, weight: Any = None, bias: Any = None, eps: float = 1e-5
) -> Tensor:
    """On a GPU, torch's result is contiguous whatever its input is."""
    y = run("group_norm", input, weight, bias, num_groups=num_groups, eps=eps)
    return _in_torchs_format(y, input) if y.is_cpu else dense(y)


def instance_norm(
    run: Run, input: Tensor, running_mean: Any = None, running_var: Any = None, weight: Any = None, bias: Any = None,
    use_input_stats: bool = True, momentum: float = 0.1, eps: float = 1e-5,
) -> Tensor:  # fmt: skip
    if not use_input_stats:
        return dense(batch_norm(run, input, running_mean, running_var, weight, bias, eps=eps))
    require(running_mean is None and running_var is None, "group_norm keeps no running statistics")
    require(input.shape[2:].numel() > 1, "it takes more than one value for each channel")
    return dense(run("group_norm", input, weight, bias, num_groups=input.shape[1], eps=eps))


TRANSLATIONS: dict[str, Callable[..., Tensor]] = {
    **{f.__name__: f for f in (batch_norm, group_norm, instance_norm)},
    **{
        f"{f.__name__}{rank}d": partial(f, rank)
        for f in (conv, conv_transpose, max_pool, avg_pool, adaptive_avg_pool)
        for rank in (1, 2, 3)
    },
}
