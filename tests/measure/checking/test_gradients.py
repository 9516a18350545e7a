"""`case.backward()` and `grad=True`: honest gradients pass, and each kind of wrong one fails."""

import math

import pytest
import torch
import torch.nn.functional as F

import kernelkit as kk

LN2 = math.log(2)
DTYPES = pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32], ids=str)


def case_of(reference, dtype, *shapes, **keywords):
    return kk.case(reference, *(torch.randn(shape).to(dtype) for shape in shapes), **keywords)


def with_backward(forward, backward):
    class Function(torch.autograd.Function):
        @staticmethod
        def forward(ctx, *inputs):
            ctx.save_for_backward(*inputs)
            return forward(*inputs)

        @staticmethod
        def backward(ctx, dy):
            return backward(*ctx.saved_tensors, dy)

    return Function.apply


def rmsnorm(x, w):
    return F.rms_norm(x, x.shape[-1:], w, 1e-6)


def rmsnorm_backward(x, w, dy, bug=None):
    dtype = x.dtype
    x, w, dy = x.float(), w.float(), dy.float()
    scale = (x.square().mean(-1, keepdim=True) + 1e-6).rsqrt()
    unit, g = x * scale, dy * w
    dx = scale * (g if bug == "dropped term" else g - unit * (g * unit).mean(-1, keepdim=True))
    dw = (dy * unit)[: {"no sum": 1, "last row": -1}.get(bug)].sum(0)
    return dx.to(dtype), dw.to(dtype)


def attention(q, k, v):
    return F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)


def plain_attention(q, k, v):
    k, v = (x.repeat_interleave(2, 1) for x in (k, v))
    scores = q @ k.mT * q.shape[-1] ** -0.5
    return scores.masked_fill(torch.ones_like(scores, dtype=torch.bool).triu(1), -torch.inf).softmax(-1) @ v


def written_out_attention(q, k, v):
    dtype, q, (k, v) = q.dtype, q.float(), (x.float().repeat_interleave(2, 1) for x in (k, v))
    scores = q @ k.mT * q.shape[-1] ** -0.5
    scores = scores + torch.full_like(scores, -torch.inf).triu(1)
    powers = (scores - scores.max(-1, keepdim=True).values).exp()
    return (powers / powers.sum(-1, keepdim=True) @ v).to(dtype)


def flash_backward(q, k, v, do, bug=None):
    """It rounds what FlashAttention rounds: the saved output and log-sum-exp, and all that enters a product."""
    dtype, scale = q.dtype, q.shape[-1] ** -0.5
    q, do, k, v = q.float(), do.float(), *(x.float().repeat_interleave(2, 1) for x in (k, v))
    scores = (q @ k.mT).double() * scale  # A fused multiply-add subtracts from the unrounded product.
    scores = scores.masked_fill(torch.ones_like(scores, dtype=torch.bool).triu(1), -torch.inf)
    output = (scores.softmax(-1).to(dtype).float() @ v).to(dtype)
    p = (scores / LN2 - (scores.logsumexp(-1, keepdim=True) / LN2).float()).exp2().float()
    delta = 0 if bug == "dropped term" else (output * do).sum(-1, keepdim=True)
    ds = (p * (do @ v.mT - delta) * scale).to(dtype).float()
    grouped = [x.unflatten(1, (-1, 2)) for x in (ds.mT @ q, p.to(dtype).float().mT @ do)]
    dk, dv = (x[:, :, 0] if bug == "no sum" else x.sum(2) for x in grouped)
    return (ds @ k).to(dtype), dk.to(dtype), dv.to(dtype)


QKV = [(1, 4, 48, 32), (1, 2, 48, 32), (1, 2, 48, 32)]


def test_the_backward_is_an_ordinary_case():
    forward = kk.op("matmul").case("float32", M=8, N=16, K=32)
    case = forward.backward()
    a, b, dy = case.inputs("cpu")
    assert dy.shape == (8, 16)
    torch.testing.assert_close(case.reference(a, b, dy), (dy @ b.T, a.T @ dy))
    assert case.flop == 2 * forward.flop
    assert case.mem_bytes == 4 * (2 * a.numel() + 2 * b.numel() + dy.numel())
    assert case.id != forward.id
    assert case.resize(M=5).inputs("cpu")[2].shape == (5, 16)


def test_integer_inputs_and_outputs_have_no_gradient(device):
    case = kk.case(lambda x, index: x[index].max(-1), torch.randn(9, 5), torch.tensor([3, 0, 3, 8]))
    assert [operand.name for operand in case.backward().operands] == ["x", "index", "grad_output"]
    assert kk.check(case.reference, case, device=device, grad=True)
    with pytest.raises(ValueError, match="no output is a float"):
        kk.case(torch.argmax, torch.randn(9)).backward()


@DTYPES
@pytest.mark.parametrize(
    ("reference", "backward", "shapes", "bugs"),
    [
        (rmsnorm, rmsnorm_backward, [(24, 256), (256,)], ["dropped term", "no sum", "last row"]),
        (attention, flash_backward, QKV, ["dropped term", "no sum"]),
        (plain_attention, flash_backward, QKV, ["dropped term", "no sum"]),
        (written_out_attention, flash_backward, QKV, ["dropped term", "no sum"]),
    ],
    ids=["rmsnorm", "fused attention", "plain attention", "written-out attention"],
)
def test_an_honest_backward_passes_and_its_mutants_fail(reference, backward, shapes, bugs, dtype, device):
    case = case_of(reference, dtype, *shapes).backward()
    for seed in range(2):
        assert kk.check(backward, case, device=device, seed=seed)
    for bug in bugs:
        assert "the gradient of" in kk.check(lambda *x, bug=bug: backward(*x, bug), case, device=device).reason


def test_a_float16_backward_may_underflow_before_its_products(device):
    def peaked():
        return [4 * torch.randn(1, heads, 128, 64).half() for heads in (2, 1, 1)]

    case = kk.case(written_out_attention, inputs=peaked).backward()
    assert kk.check(flash_backward, case, device=device)
    assert not kk.check(lambda *x: [1.02 * dx for dx in flash_backward(*x)], case, device=device)


@pytest.mark.parametrize(
    ("spoil", "wrong"),
    [
        (lambda dx, dw: (dx, dw), None),
        (lambda dx, dw: (dx * 1.01, dw), "x"),
        (lambda dx, dw: (dx, dw * 1.01), "w"),
        (lambda dx, dw: (dx * 0, dw), "x"),
        (lambda dx, dw: (dx, None), "w"),
    ],
)
def test_grad_goes_through_autograd(spoil, wrong, device):
    case = case_of(rmsnorm, torch.float32, (6, 40), (40,))
    function = with_backward(rmsnorm, lambda *saved: spoil(*rmsnorm_backward(*saved)))
    verdict = kk.check(function, case, device=device, grad=True)
    assert f"the gradient of {wrong}" in verdict.reason if wrong else verdict


@pytest.mark.parametrize(
    ("reference", "dim", "shape"),
    [
        (lambda x: F.layer_norm(x, [2]), 1, (2000, 2)),
        (lambda x: F.group_norm(x, 1), 1, (2000, 2)),
        (lambda x: F.batch_norm(x, None, None, training=True), 0, (2, 2000)),
        (lambda x: F.rms_norm(x, [1], eps=1e-5), None, (2000, 1)),
    ],
    ids=["layer", "group", "batch", "rms"],
)
def test_the_gradient_of_a_short_norm_may_round_the_terms_that_cancel(reference, dim, shape, device):
    def norm(x, through=lambda scale: scale):
        centred = x if dim is None else x - x.mean(dim, keepdim=True)
        return centred * through(centred.square().mean(1 if dim is None else dim, keepdim=True).add(1e-5).rsqrt())

    case = kk.case(reference, torch.empty(shape))
    assert kk.check(norm, case, device=device, grad=True)
    assert not kk.check(lambda x: norm(x, torch.detach), case, device=device, grad=True)


def test_rounding_may_take_a_gradient_across_a_kink(device):
    def larger(a, b):
        return torch.maximum(a.tanh(), b / 3)

    case = case_of(larger, torch.bfloat16, (4096,), (4096,))
    assert kk.check(larger, case, device=device, grad=True)
    assert kk.check(lambda a, b: larger(a.double(), b.double()).bfloat16(), case, device=device, grad=True)
    assert not kk.check(lambda a, b: larger(a, b.detach()), case, device=device, grad=True)


def test_no_gradient_at_all_fails_only_with_grad(device):
    case = kk.case(torch.tanh, torch.randn(50))
    assert kk.check(lambda x: x.tanh().detach(), case, device=device)
    assert not kk.check(lambda x: x.tanh().detach(), case, device=device, grad=True)


@pytest.mark.parametrize("recording", [False, True])
def test_grad_judges_the_result_with_autograd_on_and_off(recording, device):
    case = kk.case(torch.tanh, torch.randn(50))
    verdict = kk.check(lambda x: x.tanh() + (x.requires_grad == recording), case, device=device, grad=True)
    assert "output 0" in verdict.reason


def test_a_backward_s_allocations_are_poisoned(device):
    function = with_backward(torch.neg, lambda x, dy: torch.empty_like(x))
    assert "never written" in kk.check(function, kk.case(torch.neg, torch.randn(50)), device=device, grad=True).reason


def test_a_module_gives_the_gradients_of_its_inputs(device):
    case = kk.case(torch.nn.Linear(8, 4), torch.randn(3, 8))
    assert kk.check(lambda x, w, b: x @ w.T + b, case, device=device, grad=True)
    assert kk.check(lambda x, dy, w, b: dy @ w, case.backward(), device=device)


def test_a_reference_may_call_autograd(device):
    def reference(x, dy):
        x.requires_grad_()
        return torch.autograd.grad(x.tanh(), x, dy)

    case = case_of(reference, torch.float32, (50,), (50,))
    candidates = {"right": lambda x, dy: dy * (1 - x.tanh() ** 2), "wrong": lambda x, dy: dy * (1 - x.tanh())}
    table = kk.bench(candidates | {"itself": reference}, case, device=device, reps=2, warmup=0, cache="warm")
    assert list(table["status"]) == ["ok", "wrong", "ok", "ok"]


def test_bench_with_grad_times_both_passes_and_gives_peak_memory(device):
    def wasteful(x):
        return x.expand(8, -1).tanh().mean(0)

    case = kk.case(torch.tanh, torch.randn(1024))
    candidates = {"wasteful": wasteful, "detached": lambda x: x.tanh().detach()}
    table = kk.bench(candidates, case, device=device, grad=True, reps=2, warmup=0, cache="warm").set_index("tag")
    assert list(table["status"]) == ["ok", "wrong", "ok"]
    assert table["peak_mem_bytes"]["torch"] == 2 * 4096
    assert table["peak_mem_bytes"]["wasteful"] > 16 * 4096
    assert table["flop"]["torch"] > case.flop
    assert table["case_id"]["torch"] != case.id
