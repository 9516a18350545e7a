"""What the check learns by watching a reference."""

import pytest
import torch
import torch.nn.functional as F

from kernelkit.measure.checking.trace import Trace


@pytest.mark.parametrize("groups", [1, 2])
@pytest.mark.parametrize("transposed", [False, True])
def test_a_convolutions_depth_is_the_terms_of_one_sum(transposed, groups):
    """With ones for inputs, the largest result counts them."""
    x = torch.ones(1, 40, 5, 5)
    convolve, channels = (F.conv_transpose2d, (40, 6 // groups)) if transposed else (F.conv2d, (6, 40 // groups))
    weight = torch.ones(*channels, 3, 2)
    with Trace() as trace:
        y = convolve(x, weight, groups=groups)
    assert trace.depth == y.max() == 240 // groups
