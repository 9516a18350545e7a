"""Runs torchvision's ResNet-50 and ConvNeXt, unmodified, wholly on the ops: `python benchmarks/networks.py [WORD ...]`.

It needs torchvision. The networks have random weights and lie channels last, and run under `kk.use(strict=True)`. Times
are of the kernels. It exits with 1 if the logits are not PyTorch's.

With KERNELKIT_DEVICE=cpu it runs on two small images.
"""

import sys
from collections.abc import Callable
from functools import partial

import torch
from harness import DEVICE, Calls, Row, conclude, missed_groups, race
from torchvision import models

import kernelkit as kk
from kernelkit.core.devices import conditions

BATCH, SIDE = (64, 224) if DEVICE.type != "cpu" else (2, 64)
MAX_ERRORS = {"float32": 1e-4, "bfloat16": 0.05}
"""Of the logits' norm. In bfloat16, both sides round after each of over a hundred layers."""
NETWORKS = {
    "ResNet-50": models.resnet50,
    "ConvNeXt-T": partial(models.convnext_tiny, layer_scale=0.5),  # At its default of 1e-6, no block would count.
}


def calls(make: Callable[[], torch.nn.Module], dtype: torch.dtype) -> Calls:
    torch.manual_seed(0)
    network = make().eval().to(DEVICE, dtype, memory_format=torch.channels_last)
    x = torch.randn(BATCH, 3, SIDE, SIDE, dtype=dtype, device=DEVICE).contiguous(memory_format=torch.channels_last)

    def on_ops() -> torch.Tensor:
        with kk.use(strict=True):
            return network(x)

    return {"kernelkit": on_ops, "torch": partial(network, x)}


ROWS = [
    Row(name, dtype, partial(calls, make, getattr(torch, dtype)))
    for name, make in NETWORKS.items()
    for dtype in MAX_ERRORS
]


@torch.no_grad()
def compile_ahead(index: int) -> None:
    ROWS[index].calls()["kernelkit"]()


@torch.no_grad()
def run(row: Row) -> float:
    with conditions(DEVICE):
        return race(row, row.calls(), MAX_ERRORS[row.size])


if __name__ == "__main__":
    conclude(missed_groups(ROWS, sys.argv[1:], dict.fromkeys(NETWORKS, (0, 0)), compile_ahead, run))
