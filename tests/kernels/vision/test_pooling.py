import numpy
import pytest
import torch
from torch.nn import functional

import kernelkit as kk


@pytest.mark.parametrize(
    ("name", "shape", "last", "options"),
    [
        ("max_pool", (2, 8, 11, 9), True, {"kernel_size": 3, "stride": 2, "padding": 1}),
        ("max_pool", (2, 3, 5), False, {"kernel_size": 2, "stride": None, "padding": 1, "ceil_mode": True}),
        ("avg_pool", (2, 6, 10, 7), True, {"kernel_size": (3, 4), "stride": 2, "padding": 1, "ceil_mode": True}),
        ("avg_pool", (2, 3, 26, 7), False, {"kernel_size": (13, 2), "divisor_override": 5}),
        ("max_pool", (2, 3, 17, 33), False, {"kernel_size": (3, 6), "stride": (2, 5), "padding": 1}),
        ("avg_pool", (2, 3, 9, 29), False, {"output_size": (2, 2)}),
        ("avg_pool", (2, 4, 3, 11, 6), True, {"output_size": (5, 4, 2)}),
    ],
)
def test_it_equals_torch_in_the_format_of_x(name, shape, last, options, device):
    x = torch.randn(shape, generator=torch.Generator().manual_seed(0)) - 2
    x.view(-1)[[3, 17]] = torch.tensor([torch.nan, -torch.inf])
    expected = getattr(functional, f"{'adaptive_' * ('output_size' in options)}{name}{x.dim() - 2}d")(x, **options)
    x = x.movedim(1, -1).contiguous().movedim(-1, 1) if last else x
    y = kk.op(name)(x.to(device), **options)
    torch.testing.assert_close(y.cpu(), expected, equal_nan=True)
    assert (y.movedim(1, -1) if last else y).is_contiguous()


@pytest.mark.parametrize(
    ("name", "options", "cause"),
    [
        ("max_pool", {}, "needs the option kernel_size="),
        ("max_pool", {"kernel_size": 6}, "spans 6 does not fit in an axis of 5"),
        ("max_pool", {"kernel_size": 3, "padding": 2}, "at most half of the window"),
        ("max_pool", {"kernel_size": 2.5}, "kernel_size must be a whole number"),
        ("avg_pool", {"kernel_size": 2, "padding": "same"}, "padding must be a whole number"),
        ("avg_pool", {"kernel_size": 2, "output_size": 1}, "goes with no kernel_size"),
        ("avg_pool", {"kernel_size": 2, "divisor_override": 0}, "must not be 0"),
    ],
)
def test_impossible_windows_name_their_cause(name, options, cause):
    with pytest.raises(ValueError, match=cause):
        kk.op(name)(torch.ones(1, 2, 5, 5), **options)


def test_options_in_torchs_other_spellings(device):
    x, w = torch.randn(2, 4, 7, 6, device=device), torch.randn(3, 4, 2, 3, device=device)

    def layers(x):
        return kk.op("avg_pool")(kk.op("conv")(x, w, padding="same"), output_size=(None, 3))

    padded = functional.pad(x, (1, 1, 0, 1)).double()
    expected = functional.adaptive_avg_pool2d(functional.conv2d(padded, w.double()), (7, 3)).float()
    torch.testing.assert_close(layers(x), expected)
    torch.testing.assert_close(torch.compile(layers, fullgraph=True, backend="aot_eager")(x), expected)
    assert torch.equal(kk.op("max_pool")(x, kernel_size=numpy.int64(2)), functional.max_pool2d(x, 2))
