"""A warm call skips the op's front, and must still give what the first call of its kind gave."""

import dataclasses

import pytest
import torch
import torch.nn.functional as F

import kernelkit as kk
from kernelkit.operators.operator import Operator

CALLS = {
    "flattened": ("add", [(3, 4, 8), (3, 4, 8)], {}, torch.add),
    "no axes": ("add", [(), ()], {}, torch.add),
    "broadcast": ("axpy", [(4, 8), (8,)], {"alpha": 0.5}, lambda x, y: 0.5 * x + y),
    "rows": ("rmsnorm", [(2, 3, 64), (64,)], {"eps": 0.25}, lambda x, w: F.rms_norm(x, (64,), w, 0.25)),
    "leading axes": ("sum", [(4, 3, 8)], {"dim": 0}, lambda x: x.sum(0)),
    "middle axis, which is copied": ("sum", [(4, 3, 8)], {"dim": 1}, lambda x: x.sum(1)),
    "no bias": ("linear", [(2, 4, 8), (8, 8)], {}, F.linear),
    "swapped": ("gett", [(8, 8), (8, 8)], {"equation": "kn,mk->mn"}, lambda a, b: b @ a),
}


def draw(shape, device, offset=0):
    return torch.randn(torch.Size(shape).numel() + offset, device=device)[offset:].view(shape)


@pytest.mark.parametrize("call", CALLS)
def test_every_call_reads_its_own_tensors(call, device):
    name, shapes, options, reference = CALLS[call]
    op, results = Operator(kk.op(name).spec), []
    same = [draw(shapes[0], device)] * len(shapes) if len(set(shapes)) == 1 else None
    apart = [[draw(shape, device, offset) for shape in shapes] for offset in (0, 0, 4, 1, 1)]
    for tensors in filter(None, [same, *apart, same]):
        results.append((op(*tensors, **options), reference(*tensors)))
    for result, expected in results:
        torch.testing.assert_close(result, expected)


def test_another_option_or_stride_is_another_kind_of_call(device):
    axpy, x, y = kk.op("axpy"), draw((8, 8), device), draw((8, 8), device)
    for _ in range(2):
        for alpha in (2.0, 4.0):
            for other in (y, y.T, y[0], x[0], x[:, :1]):
                assert torch.equal(axpy(x, other, alpha=alpha), alpha * x + other)


@pytest.mark.parametrize(("pure", "expected"), [(True, 1), (False, 3)])
def test_only_a_pure_front_is_skipped(pure, expected):
    relu, seen = Operator(kk.op("relu").spec), []

    def front(run, x):
        seen.append(x)
        return run(x.view(-1)).view(x.shape)

    relu._kernel = dataclasses.replace(relu._kernel, front=front, pure_front=pure)
    for x in torch.randn(3, 4, 8):
        assert torch.equal(relu(x), x.relu())
    assert len(seen) == expected
