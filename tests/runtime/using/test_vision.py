import gc

import pytest
import torch
from torch import nn
from torch.nn import functional

import kernelkit as kk


class ResNet(nn.Module):
    """A stem, one block and a head, with the calls in place that such models are written with."""

    def __init__(self):
        super().__init__()
        self.stem, self.conv = nn.Conv2d(3, 8, 7, 2, 3, bias=False), nn.Conv2d(8, 8, 3, padding=1, bias=False)
        self.norm, self.relu, self.pool = nn.BatchNorm2d(8), nn.ReLU(inplace=True), nn.MaxPool2d(3, 1, 1)
        self.mean, self.head = nn.AdaptiveAvgPool2d((1, None)), nn.Linear(64, 8)
        self.norm.running_mean.normal_()

    def forward(self, x):
        x = self.pool(self.relu(self.norm(self.stem(x))))
        out = self.norm(self.conv(x))
        out += x
        self.relu(out)
        return self.head(torch.flatten(self.mean(out), 1))


class ConvNeXt(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.spatial = nn.Conv2d(3, 8, 4, 4), nn.Conv2d(8, 8, 7, padding=3, groups=8)
        self.mix = nn.Sequential(nn.LayerNorm(8), nn.Linear(8, 8), nn.GELU(), nn.Linear(8, 8))
        self.scale = nn.Parameter(torch.rand(8, 1, 1))

    def forward(self, x):
        x = self.stem(x)
        out = self.scale * self.mix(self.spatial(x).permute(0, 2, 3, 1)).permute(0, 3, 1, 2)
        out += x
        return out


@pytest.mark.parametrize(
    ("kind", "memory_format", "ops"),
    [
        (ResNet, torch.channels_last, {"conv", "batch_norm", "relu", "max_pool", "add", "avg_pool", "linear"}),
        (ConvNeXt, torch.contiguous_format, {"conv", "layernorm", "linear", "gelu", "mul", "add"}),
    ],
)
def test_a_model_runs_wholly_on_ops(kind, memory_format, ops, device):
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        model, x = kind().eval(), torch.randn(2, 3, 16, 16)
    gc.collect()  # Or a function that another test fused may still be in use.
    with torch.no_grad():
        expected = model(x)
        model, x = (item.to(device, memory_format=memory_format) for item in (model, x))
        with kk.use(strict=True) as used:
            y = model(x)
    torch.testing.assert_close(y.cpu(), expected)
    assert set(used.table["op"]) - {"identity"} == ops


@pytest.mark.parametrize(
    ("call", "op"),
    [
        (lambda x: functional.instance_norm(x), "group_norm"),
        (lambda x: functional.avg_pool1d(x[0], 3, 2, 1, False, False), "avg_pool"),
        (lambda x: functional.conv_transpose1d(x, x[0, :, None, :2], None, 2, 0, 1, 4, 3), "conv_transpose"),
    ],
)
def test_results_lie_as_torchs_do(call, op):
    x = torch.randn(2, 9, 4, generator=torch.Generator().manual_seed(0)).mT
    with kk.use(strict=True) as used:
        y = call(x)
    torch.testing.assert_close(y, call(x))
    assert y.is_contiguous() and list(used.table["op"]) == [op]


@pytest.mark.parametrize("pool", ["max_pool2d", "max_pool3d", "avg_pool3d", "adaptive_avg_pool3d"])
def test_a_pool_has_torchs_dtype_under_autocast(pool):
    x = torch.randn(2, 4, 4, 6, dtype=torch.bfloat16)
    with torch.autocast("cpu", torch.bfloat16):
        with kk.use(strict=True):
            found = getattr(functional, pool)(x, 2)
        torch.testing.assert_close(found, getattr(functional, pool)(x, 2))


def test_what_needs_a_gradient_stays_with_torch():
    layer, x = nn.Conv1d(2, 2, 1), torch.ones(1, 2, 3)
    with kk.use() as used:
        layer(x).sum().backward()
    assert "it needs a gradient, and conv has none" in list(used.table["reason"])
    with pytest.raises(ValueError, match="it writes in place"), kk.use(strict=True):
        x.add_(layer.weight.view(2, 2)[:, :1])


LAYOUTS = {
    "first": lambda x: x,
    "last": lambda x: x.contiguous(memory_format=torch.channels_last),
    "last, transposed": lambda x: LAYOUTS["last"](x.mT).mT,
    "last, every other row": lambda x: LAYOUTS["last"](x.repeat_interleave(2, 2))[:, :, ::2],
}


@pytest.mark.parametrize("x_layout", LAYOUTS)
@pytest.mark.parametrize("w_layout", ["first", "last"])
def test_the_format_follows_the_strides_of_the_input_and_the_weight(x_layout, w_layout, device):
    x, w = LAYOUTS[x_layout](torch.randn(2, 4, 7, 9, device=device)), torch.randn(6, 4, 3, 2, device=device)
    w = LAYOUTS[w_layout](w)
    with kk.use(strict=True):
        found = functional.conv2d(x, w), functional.max_pool2d(x, 2)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        expected = functional.conv2d(x, w), functional.max_pool2d(x, 2)
    torch.testing.assert_close(found, expected, check_stride=True)


@pytest.mark.parametrize("layer", [nn.Dropout(0.2, True).eval(), nn.Dropout2d(0.2, True).eval(), nn.Dropout(0, True)])
def test_a_dropout_in_place_that_drops_nothing_needs_no_op(layer):
    x = torch.ones(2, 3, 4, 5)
    with kk.use(strict=True) as used:
        assert layer(x) is x
    assert used.table.empty and x.sum() == x.numel()
    with pytest.raises(ValueError, match="dropout would stay with torch"), kk.use(strict=True):
        functional.dropout(x, 0.2, inplace=True)


@pytest.mark.parametrize("strict", [False, True])
def test_a_tensor_gives_python_its_value_and_its_type(strict):
    x = torch.tensor(2.5)
    with kk.use(strict=strict) as used:
        found = float(x), int(x), bool(x), complex(x), f"{x:.1f}", x.type(), x.tolist()
    assert found == (2.5, 2, True, 2.5 + 0j, "2.5", "torch.FloatTensor", 2.5) and used.table.empty
