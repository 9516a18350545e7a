"""Calls that have no op of their own, under `kk.use(strict=True)`."""

import gc
import weakref

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import kernelkit as kk

X = torch.randn(3, 5, 12, generator=torch.Generator().manual_seed(0))
TIED = (2 * X).round()
TIED[0, 3:, :2], TIED[1, :, 0] = torch.nan, -torch.inf
WIDE = torch.randn(3, 1, 2, 5, 264, generator=torch.Generator().manual_seed(1))
NO_KEY_FOR_THE_LAST = torch.arange(5)[:, None] < torch.arange(5)
ROWS, PICKS = torch.tensor([[0], [-1]]), X[:2, :, :7].argsort(1)

CALLS = {
    "an activation": (lambda x: F.elu(x.mT, 0.5), X),
    "more activations": (lambda x: (F.selu(x), F.softsign(x), F.hardtanh(x)), X),
    "losses": (lambda x: (F.smooth_l1_loss(x[0], x[1]), F.triplet_margin_loss(*x)), X),
    "a divergence": (lambda x: F.kl_div(x[0], x[1].abs(), reduction="batchmean"), X),
    "a triangular product": (lambda x: (x[0] @ x[1].T).triu(), X),
    "a masked scan": (lambda x: (x * (x > 0)).cumsum(1), X),
    "in place": (lambda x: (x * 1).clamp_(min=0.25), X),
    "flip and scans": (lambda x: (x.flip(1).cumsum(1), x.cumprod(-1)), X),
    "a middle axis": (lambda x: x.logsumexp(1, keepdim=True), X),
    "axes apart": (lambda x: F.normalize(x, dim=(0, 2)), X),
    "everything": (lambda x: x.norm(), X),
    "the first of ties and NaN": (lambda x: x.min(1), TIED),
    "the same along the last axis": (lambda x: x.mT.contiguous().min(2), TIED),
    "the same, over many blocks": (lambda x: (x.max(0, keepdim=True), x.argmin(0)), TIED.repeat(7, 1, 9).bfloat16()),
    "a mean whose sum overflows": (lambda x: F.mse_loss(x, x.mT.mT[:, :1].expand_as(x)), (40 * X).half()),
    "integer scans": (lambda x: (x.cumsum(1), x.prod(-1)), (X * 2**60).long()),
    "a gather of int64": (lambda x: x.gather(1, PICKS.to(x.device)), (X * 2**60).long()),
    "indices apart": (lambda x: x[ROWS.to(x.device), 1:, ROWS.to(x.device).mT], X),
    "wide heads": (lambda x: F.scaled_dot_product_attention(*x, NO_KEY_FOR_THE_LAST.to(x.device)), WIDE),
}


@pytest.mark.parametrize("name", CALLS)
def test_a_call_keeps_its_meaning(name, device):
    call, x = CALLS[name]
    with kk.use(strict=True) as used:
        found = call(x.to(device))
    wanted = call(x.to(device))
    assert "composed" in set(used.table["op"]) and type(found) is type(wanted)
    torch.testing.assert_close(found, wanted, equal_nan=True, check_stride=name != "wide heads")


@pytest.mark.parametrize("call", [lambda x: x / x.sum(1, keepdim=True), lambda x: 1 + x, lambda x: x.norm(dim=1)])
def test_a_composed_call_frees_its_tensors_with_no_garbage_collection(call):
    gc.disable()
    try:
        with kk.use(strict=True):
            x = X.clone()
            alive = weakref.ref(x), weakref.ref(call(x))
        del x
        assert [ref() for ref in alive] == [None, None]
    finally:
        gc.enable()


def test_a_move_to_another_device_needs_no_op():
    with kk.use(kk.fuse(lambda x: x.to(torch.float16) * 2, X), strict=True) as used:
        assert X.to("meta").is_meta
    assert used.table.empty


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_a_mean_has_a_gradient(dtype, device):
    x, dy = X.to(device, dtype, copy=True).requires_grad_(), X[0, :, 0].to(device, dtype)
    with kk.use(strict=True) as used:
        y = x.mean((0, 2))
    assert list(used.table["op"]) == ["mean"] and "Mean" not in y.grad_fn.name()
    torch.testing.assert_close(y, x.mean((0, 2)))
    torch.testing.assert_close(*(torch.autograd.grad(z, x, dy) for z in (y, x.mean((0, 2)))))


@pytest.mark.parametrize(
    ("mode", "widths"),
    [("reflect", (3, 1, 0, 4)), ("circular", (3, 1, 0, 4)), ("reflect", (0, 0, 0, 4)), ("circular", (0, 0, 0, 0))],
)
def test_padding_takes_values_from_the_tensor(mode, widths, device):
    x = X[None].to(device, copy=True).requires_grad_()
    with kk.use(strict=True):
        found = F.pad(x, widths, mode)
    wanted = F.pad(x, widths, mode)
    assert found.data_ptr() != x.data_ptr()
    torch.testing.assert_close(found, wanted)
    torch.testing.assert_close(*(torch.autograd.grad(y, x, wanted.detach()) for y in (found, wanted)))
    with pytest.raises(ValueError, match="no negative width"), kk.use(strict=True):
        F.pad(x, (-1, 1, 0, 0), mode)


def test_a_composed_call_follows_autocast(device):
    x = X.to(device, torch.bfloat16)
    with torch.autocast(device, torch.bfloat16):
        with kk.use(strict=True):
            found = x.prod(-1)
        torch.testing.assert_close(found, x.prod(-1))
    assert found.dtype == torch.float32


def test_the_padding_of_an_embedding_gets_no_gradient():
    weight, tokens = X[0].clone().requires_grad_(), torch.tensor([4, 1, 1])
    with kk.use(strict=True):
        y = F.embedding(tokens, weight, padding_idx=-1)
    assert torch.autograd.grad(y, weight, torch.ones_like(y))[0][:, 0].tolist() == [0, 2, 0, 0, 0]


def test_only_strict_composes_and_torchs_errors_stay():
    with kk.use() as used:
        F.elu(X)
    assert list(used.table["reason"]) == ["no op computes it"]
    with pytest.raises(ValueError, match="it needs a gradient"), kk.use(strict=True):
        X.clone().requires_grad_().max(1)
    with pytest.raises(IndexError, match="out of bounds"), kk.use(strict=True):
        X[ROWS, 1:, torch.tensor([[0, -13]])]
    with pytest.raises(IndexError, match="out of range"), kk.use(strict=True):
        X.mean(3)


def test_strict_still_holds_after_a_layer_that_is_opened():
    layer, x = nn.MultiheadAttention(4, 1), torch.ones(2, 4, device="cpu")
    with pytest.raises(ValueError, match="sort would stay"), kk.use("relu", strict=True):
        with pytest.raises(ValueError, match="linear would stay"):
            layer(x, x, x)
        x.sort()


@pytest.mark.parametrize("part", [slice(4, 7), slice(4, 2500), slice(1, 2500), slice(4, 2500, 2)], ids=str)
def test_a_call_in_place_writes_its_own_elements_and_no_others(part, device):
    x = torch.randn(2600, device=device)
    expected = x.clone()
    expected[part].relu_()
    with kk.use(strict=True):
        x[part].relu_()
    assert torch.equal(x, expected)
