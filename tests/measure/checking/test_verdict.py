"""What a verdict hands over, says and suggests; `compare=` and `zeroed=`."""

import pickle
from functools import partial

import pytest
import tilelang.language as T
import torch
from IPython.core.interactiveshell import InteractiveShell
from IPython.utils.capture import capture_output
from matplotlib.figure import Figure

import kernelkit as kk


def spoiling(place, by=lambda y: y + 1):
    def negate(x):
        y = -x
        y[place] = by(y[place])
        return y

    return negate


def test_a_verdict_hands_over_the_round_that_failed(device):
    case = kk.case(lambda x: (x.abs(), x.argmax(-1)), torch.randn(5, 40).half())
    verdict = kk.check(lambda x: (x.abs().clamp(max=50), x.argmax(-1)), case, device=device)
    [x] = verdict.inputs
    assert verdict.rounds[-1] == "large (×300)"
    assert torch.equal(verdict.outputs[0], x.abs().clamp(max=50))
    torch.testing.assert_close(verdict.truths, (x.double().abs(), x.argmax(-1)), rtol=0, atol=0)
    assert verdict.figure(size=3.3).get_figwidth() == 3.3
    ax = Figure().subplots()
    assert verdict.figure(ax, title="Mine") is ax.figure and ax.images and ax.get_title() == "Mine"
    travelled = pickle.loads(pickle.dumps(verdict))
    assert (travelled.reason, travelled.inputs) == (verdict.reason, ())


def test_a_verdict_with_no_wrong_element_still_has_what_there_is():
    case = kk.case(torch.neg, torch.randn(5))
    passed, raised = (kk.check(fn, case, device="cpu") for fn in (torch.neg, lambda x: int("$^$")))
    assert (passed.inputs, passed.outputs, passed.truths) == ((), (), ())
    assert raised.outputs == ()
    assert torch.equal(raised.truths[0], -raised.inputs[0].double())
    for verdict in (passed, raised):
        figure = verdict.figure()
        assert isinstance(figure, Figure)
        figure.canvas.draw()
        assert repr(verdict)[:20] in figure.axes[0].texts[0].get_text()


@pytest.mark.parametrize(
    ("shape", "wrong", "words"),
    [
        ((200, 133), spoiling((..., slice(128, None))), "only the last 5 columns (from 128 on)"),
        ((200, 133), spoiling(slice(128, None)), "only rows from 128 on (the last 72)"),
        ((200, 133), spoiling((slice(64, 128), slice(32))), "only rows 64 to 127 and the first 32 columns"),
        ((200, 133), spoiling(-1), "only the last row (199)"),
        ((3, 20, 33), spoiling(1), "only axis-0 slice 1"),
        ((1000,), spoiling(slice(63, None, 64)), "only elements at 63 of every 64"),
        ((1000,), spoiling(slice(992, None), torch.zeros_like), "the last 8 elements (from 992 on); they are zeros"),
        ((20, 33), spoiling(..., lambda y: y * 0.9), "they are about 0.9 times the truth"),
    ],
)
def test_a_verdict_says_where_the_errors_lie(shape, wrong, words, device):
    assert kk.check(wrong, kk.case(torch.neg, torch.randn(shape)), device=device).reason.endswith(words)


def test_the_map_is_to_scale_at_any_size():
    verdict = kk.check(spoiling(slice(100, None)), kk.case(torch.neg, torch.randn(200, 3)), device="cpu")
    assert (verdict.error_map[:, 0] > 1).tolist() == [False] * 64 + [True] * 64


def test_scattered_errors_are_given_no_place():
    verdict = kk.check(spoiling(([3, 50, 90], [70, 8, 31])), kk.case(torch.neg, torch.randn(99, 99)), device="cpu")
    assert "only" not in verdict.reason


def test_an_assert_in_a_notebook_shows_the_map():
    shell = InteractiveShell.instance()
    try:
        shell.user_ns["verdict"] = kk.check(torch.abs, kk.case(torch.neg, torch.randn(9, 9)), device="cpu")
        for cell, maps in [("assert verdict", 1), ("assert not verdict", 0), ("assert not verdict\nassert 0", 0)]:
            with capture_output() as captured:
                shell.display_formatter.active_types = shell.display_formatter.format_types
                shell.run_cell(cell)
            assert sum("image/png" in output.data["text/html"] for output in captured.outputs) == maps
    finally:
        shell.restore_sys_module_state()
        InteractiveShell.clear_instance()


def top_k(x):
    return x.topk(4)


def last_wins_top_k(x):
    values, indices = x.flip(-1).sort(descending=True, stable=True)
    return values[:, :4], x.shape[1] - 1 - indices[:, :4]


def chosen(result, x):
    repeats = result.indices.sort().values.diff().eq(0).sum(-1)
    return result.values, x.gather(-1, result.indices), repeats


def test_compare_lets_ties_fall_either_way(device):
    x = torch.randn(16, 64)
    assert "compare=" in kk.check(last_wins_top_k, kk.case(top_k, x), device=device).reason
    case = kk.case(top_k, x, compare=chosen)
    assert kk.check(last_wins_top_k, case, device=device)
    assert kk.check(last_wins_top_k, kk.case(top_k, inputs=lambda: torch.randn(4, 9), compare=chosen), grad=True)
    assert "tensor 1 at" in kk.check(lambda x: (top_k(x)[0], top_k(-x)[1]), case, device=device).reason
    assert "compare= fails" in kk.check(lambda x: (top_k(x)[0], top_k(x)[1] + 64), case, device=device).reason
    table = kk.bench(last_wins_top_k, case, device=device, reps=2, warmup=0, cache="warm")
    assert list(table["status"]) == ["ok", "ok"]


def test_compare_may_rebuild_the_input_from_its_factors(device):
    def negated(a):
        return [-factor for factor in torch.linalg.qr(a)]

    case = kk.case(torch.linalg.qr, torch.randn(12, 12), compare=lambda qr, a: (qr[0] @ qr[1], qr[1].abs()))
    assert kk.check(negated, case, device=device)
    assert not kk.check(lambda a: (negated(a)[0], -negated(a)[1]), case, device=device)


def test_a_faulty_compare_is_named():
    with pytest.raises(ValueError, match=r"compare= fails on its result.*bool"):
        kk.check(torch.neg, kk.case(torch.neg, torch.randn(4), compare=lambda y, x: True), device="cpu")


def column_sums(M, N):
    @T.prim_func
    def add_rows(x: T.Tensor((M, N), "float32"), y: T.Tensor((N,), "float32")):
        with T.Kernel(M, threads=32) as row:
            for j in T.Parallel(N):
                T.atomic_add(y[j], x[row, j])

    return add_rows


def test_zeroed_serves_a_kernel_that_adds_into_its_output(device):
    case = kk.case(lambda x: x.sum(0), torch.randn(6, 32), axes="M N")
    assert "zeroed=True" in kk.check(kk.build(case, kernel=column_sums, device=device), case, device=device).reason
    functions = {
        "build": kk.build(case, kernel=column_sums, device=device, zeroed=True),
        "Kernel": kk.build(case, kernel=kk.Kernel(column_sums, [{}], {}, zeroed=True), device=device),
        "compile": kk.compile(column_sums(6, 32), zeroed=True),
        "wrapped": kk.build(case, kernel=lambda: partial(kk.compile(column_sums(6, 32))), device=device, zeroed=True),
    }
    assert set(kk.bench(functions, case, device=device, reps=2, warmup=0, cache="warm")["status"]) == {"ok"}
    table = kk.sweep(case, column_sums, [{}], device=device, zeroed=True, reps=2, baselines=())
    assert set(table["status"]) == {"ok"}


def test_what_would_settle_a_failure_is_suggested():
    x = torch.randn(32, 32)
    case, product = kk.case(torch.neg, x), kk.case(torch.matmul, x, x)

    def reason(function, case=case):
        return kk.check(function, case, device="cpu").reason

    def tf32(x):
        return (x.view(torch.int32) + 0x1000 & -0x2000).view(torch.float32)

    assert "options=" in reason(lambda x, eps: x)
    assert "mutates=" in reason(torch.neg_)
    assert "another order" in reason(lambda x: -x.flip(-1))
    assert "tfloat32" in reason(lambda a, b: tf32(a) @ tf32(b), product)
    assert "=" not in reason(torch.empty_like) + reason(lambda a, b: 1.1 * a @ b, product)
    with pytest.raises(ValueError, match="axes="):
        kk.build(case, kernel=column_sums, device="cpu")
    with pytest.warns(UserWarning, match="lower bounds"), pytest.raises(ValueError, match="options="):
        reason(torch.neg, kk.case(lambda x, eps: x + eps, x))


def test_a_verdict_says_when_pytorch_is_as_far_off():
    def cancelling(x):
        return (x + 1e4) - 1e4

    case = kk.case(cancelling, torch.randn(4, 64))
    assert kk.check(torch.clone, case, device="cpu")
    assert "PyTorch's own result is about as far" in kk.check(cancelling, case, device="cpu").reason
    assert "PyTorch" not in kk.check(torch.neg, case, device="cpu").reason


def test_a_cases_options_reach_an_op_and_a_function_that_needs_them(device):
    def scaled(values, alpha):
        return alpha * values

    for name in ("scale", "mine"):
        case = kk.case(scaled, torch.randn(64), options={"alpha": 0.25, "unused": 1}, name=name)
        functions = {"op": kk.op("scale"), "function": scaled, "own default": lambda x, alpha=1: alpha * x}
        table = kk.bench(functions, case, device=device, reps=2, warmup=0, cache="warm", baselines=())
        assert list(table["status"]) == ["ok", "ok", "wrong"]
