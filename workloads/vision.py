"""What convolutions, pools and the norms over channels mean. x is [B, C] and its spatial axes."""

from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor
from torch.nn import functional

PerAxis = int | Sequence[int]
Hard = Iterator[tuple[str, tuple[Tensor, ...]]]
_NO_EFFECT = {"kernel_size": 1, "output_size": 1, "padding": 0, "output_padding": 0}


def _in_rank(name: str, x: Tensor, *weights: Any, windows: dict[str, Any], **options: Any) -> Tensor:
    """torch's function for the rank of x. A case of images has a depth of 1, and its baseline is the one for images."""
    rank = x.dim() - 2
    lists = {key: [value] if isinstance(value, int) else value for key, value in windows.items()}
    options |= {key: value for key, value in lists.items() if isinstance(value, str)}
    lists = {key: list(value) * (rank // len(value)) for key, value in lists.items() if value and key not in options}
    idle = all(lists[key][0] == value for key, value in _NO_EFFECT.items() if key in lists)
    if rank == 3 and idle and all(tensor.shape[2] == 1 for tensor in (x, *weights[:1])):
        lower = [tensor.squeeze(2) for tensor in (x, *weights[:1])]
        rest = {key: value[1:] for key, value in lists.items()}
        return _in_rank(name, *lower, *weights[1:], windows=rest, **options).unsqueeze(2)
    return getattr(functional, f"{name}{rank}d")(x, *weights, **lists, **options)


def _activated(y: Tensor, activation: str) -> Tensor:
    return y if activation == "identity" else getattr(functional, "silu" if activation == "swish" else activation)(y)


def conv(
    x: Tensor, w: Tensor, bias: Tensor | None = None, stride: PerAxis = 1, padding: PerAxis | str = 0,
    dilation: PerAxis = 1, groups: int = 1, activation: str = "identity", tf32: bool = False,
) -> Tensor:  # fmt: skip
    windows = {"stride": stride, "padding": padding, "dilation": dilation}
    return _activated(_in_rank("conv", x, w, bias, windows=windows, groups=groups), activation)


def conv_transpose(
    x: Tensor, w: Tensor, bias: Tensor | None = None, stride: PerAxis = 1, padding: PerAxis = 0,
    output_padding: PerAxis = 0, dilation: PerAxis = 1, groups: int = 1, activation: str = "identity",
    tf32: bool = False,
) -> Tensor:  # fmt: skip
    windows = {"stride": stride, "padding": padding, "output_padding": output_padding, "dilation": dilation}
    return _activated(_in_rank("conv_transpose", x, w, bias, windows=windows, groups=groups), activation)


def max_pool(
    x: Tensor, kernel_size: PerAxis, stride: PerAxis = (), padding: PerAxis = 0, dilation: PerAxis = 1,
    ceil_mode: bool = False,
) -> Tensor:  # fmt: skip
    windows = {"kernel_size": kernel_size, "stride": stride, "padding": padding, "dilation": dilation}
    return _in_rank("max_pool", x, windows=windows, ceil_mode=ceil_mode)


def max_pool_hard(x: Tensor) -> Hard:
    yield "all below zero, which the padding must not beat", (-x.abs() - 1,)


def avg_pool(
    x: Tensor, kernel_size: PerAxis = (), stride: PerAxis = (), padding: PerAxis = 0, ceil_mode: bool = False,
    count_include_pad: bool = True, divisor_override: int | None = None, output_size: PerAxis = (),
) -> Tensor:  # fmt: skip
    if x.device.type == "cpu" and x.dtype.itemsize < 4:  # There torch has no 3-D pool in 16 bits.
        wide = avg_pool(
            x.float(), kernel_size, stride, padding, ceil_mode, count_include_pad, divisor_override, output_size
        )
        return wide.to(x.dtype)
    if output_size:
        return _in_rank("adaptive_avg_pool", x, windows={"output_size": output_size})
    windows = {"kernel_size": kernel_size, "stride": stride, "padding": padding}
    divisor = {} if divisor_override is None else {"divisor_override": divisor_override}
    return _in_rank("avg_pool", x, windows=windows, ceil_mode=ceil_mode, count_include_pad=count_include_pad, **divisor)


def conv_advice() -> str:
    return (
        "A case has the axes D, H and W. An option takes a number for each, or one for all, the depth too. "
        "For images, write padding=[0, 1, 1] or kernel_size=[1, 2, 2]"
    )


conv_transpose_advice = max_pool_advice = avg_pool_advice = conv_advice


def batch_norm(
    x: Tensor, running_mean: Tensor | None = None, running_var: Tensor | None = None, weight: Tensor | None = None,
    bias: Tensor | None = None, training: bool = False, momentum: float = 0.1, eps: float = 1e-5,
) -> Tensor:  # fmt: skip
    return functional.batch_norm(x, running_mean, running_var, weight, bias, training, momentum, eps)


def group_norm(
    x: Tensor, weight: Tensor | None = None, bias: Tensor | None = None, *, num_groups: int, eps: float = 1e-5
) -> Tensor:
    return functional.group_norm(x, num_groups, weight, bias, eps)


def batch_norm_hard(x: Tensor, *others: Tensor) -> Hard:
    yield "a mean far from zero", (x + 100, *others)


group_norm_hard = batch_norm_hard
