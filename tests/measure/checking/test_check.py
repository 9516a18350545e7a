import contextlib

import numpy as np
import pytest
import tilelang
import tilelang.language as T
import torch

import kernelkit as kk
from kernelkit.core.devices import resolve
from kernelkit.core.errors import InputError
from kernelkit.measure.checking import checker
from kernelkit.measure.checking.checker import Checker


def tf32(x):
    return (x.view(torch.int32) + 0x1000 & -0x2000).view(torch.float32)


@pytest.fixture
def product():
    return kk.case(torch.matmul, torch.randn(96, 256), torch.randn(256, 80))


@pytest.mark.parametrize("flags", ["old", "new"])
def test_global_tf32_flags_change_no_verdict_and_are_left_as_they_were(product, flags, device):
    matmul = torch.backends.cuda.matmul
    try:
        if flags == "old":
            torch.set_float32_matmul_precision("medium")
        else:
            matmul.fp32_precision = "tf32"
        assert kk.check(torch.matmul, product, device=device)
        assert not kk.check(lambda a, b: tf32(a) @ tf32(b), product, device=device)
        assert matmul.fp32_precision == "tf32"
        assert flags == "new" or torch.get_float32_matmul_precision() == "medium"
    finally:
        torch.set_float32_matmul_precision("highest")


@contextlib.contextmanager
def setting(write, value, default):
    write(value)
    try:
        yield
    finally:
        write(default)


@pytest.mark.parametrize(
    "settings",
    [
        lambda device: torch.autocast(device, torch.bfloat16),
        lambda device: torch.inference_mode(),
        lambda device: torch.device("meta"),
        lambda device: setting(torch.set_default_dtype, torch.bfloat16, torch.float32),
        lambda device: setting(torch.set_default_dtype, torch.float64, torch.float32),
        lambda device: setting(torch.use_deterministic_algorithms, True, False),
    ],
    ids=["autocast", "inference", "device", "bfloat16", "float64", "deterministic"],
)
@pytest.mark.parametrize("grad", [False, True])
def test_no_global_setting_moves_a_verdict(product, settings, grad, device):
    def verdicts():
        functions = (torch.matmul, lambda a, b: (a.bfloat16() @ b.bfloat16()).float())
        found = [kk.check(function, product, device=device, grad=grad) for function in functions]
        return found, found[1].truths[0].sum().item()

    expected = verdicts()
    assert [verdict.ok for verdict in expected[0]] == [True, False]
    with settings(device):
        assert verdicts() == expected


@pytest.mark.parametrize("default", ["meta", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("name", ["csr_spmv", "csr_spmm"])
def test_cpu_inputs_are_built_under_any_default_device(name, default):
    case = kk.op(name).case()
    expected = case.inputs("cpu")
    with torch.device(default):
        assert all(map(torch.equal, case.inputs("cpu"), expected))


def test_an_override_replaces_the_rule_and_is_recorded(product):
    rough = {"rough": lambda a, b: tf32(a) @ tf32(b)}
    assert kk.check(rough["rough"], product, device="cpu", rtol=1e-2, atol=1e4).tolerance == "rtol=0.01, atol=10000"
    row = kk.bench(rough, product, device="cpu", rtol=1e-2, atol=1e4, reps=3).iloc[0]
    assert (row["status"], row["tolerance"]) == ("ok", "rtol=0.01, atol=10000")
    with pytest.raises(InputError, match="not negative"):
        kk.check(torch.matmul, product, rtol=-1)


def only_float32(x):
    if x.dtype == torch.float64:
        raise TypeError("no doubles")
    return x.exp()


def test_a_reference_that_cannot_run_in_float64_is_noticed(device):
    case = kk.case(only_float32, torch.randn(500).half())
    verdict = kk.check(torch.exp, case, device=device)
    assert verdict
    assert verdict.truth_dtype == "float32"
    assert "cannot run in float64" in repr(verdict)
    assert not kk.check(lambda x: x.exp() * 1.01, case, device=device)


def test_integers_are_never_upcast_and_must_be_exact(device):
    def reference(x):
        assert x.dtype == torch.int8
        return x.long() * 2**55 + 1

    case = kk.case(reference, torch.randint(-100, 100, (300,), dtype=torch.int8))
    assert kk.check(reference, case, device=device)
    assert not kk.check(lambda x: x.long() * 2**55, case, device=device)


def test_fp8_inputs(device):
    def reference(a, b):
        return (a.float() @ b.float()).bfloat16()

    case = kk.case(reference, *(torch.randn(32, 32).to(torch.float8_e4m3fn) for _ in "ab"))
    assert kk.check(lambda a, b: (a.double() @ b.double()).bfloat16(), case, device=device)
    assert not kk.check(lambda a, b: reference(a, b) * 1.1, case, device=device)


def test_nan_and_infinity_must_be_in_their_places(device):
    case = kk.case(torch.log, torch.randn(500))
    assert kk.check(torch.log, case, device=device)
    assert not kk.check(lambda x: x.log().nan_to_num(0, torch.inf, -torch.inf), case, device=device)
    assert "ties and zeros" in kk.check(lambda x: x.log().clamp(min=-3e38), case, device=device).reason


@pytest.mark.gpu
def test_outputs_that_a_tilelang_kernel_allocates_itself_are_poisoned_and_guarded():
    @tilelang.jit(out_idx=[-1], pass_configs={"tl.disable_safe_memory_legalize": True})
    def adder():
        @T.prim_func
        def add_into(x: T.Tensor((64,), "float32"), offset: T.int32, y: T.Tensor((64,), "float32")):
            with T.Kernel(1, threads=32):
                for i in T.Parallel(64, coalesced_width=1):
                    y[i + offset] = T.if_then_else(offset == 0, y[i], 0) + x[i]

        return add_into

    kernel, case = adder(), kk.case(torch.clone, torch.randn(64))
    assert "passes if its outputs start as zeros" in kk.check(lambda x: kernel(x, 0), case, device="cuda").reason
    assert "out of bounds" in kk.check(lambda x: kernel(x, 1), case, device="cuda").reason


def test_an_element_that_cancels_in_a_short_row_gets_its_room():
    def attention(q, k, v):
        return ((q.float() @ k.float().mT).softmax(-1) @ v.float()).to(q.dtype)

    def flash(q, k, v):
        scores = q.float() @ k.float().mT
        p = (scores - scores.amax(-1, keepdim=True)).exp()
        return (p.to(q.dtype).float() @ v.float() / p.sum(-1, keepdim=True)).to(q.dtype)

    def draw():
        return [torch.randn(1024, rows, 1).bfloat16() for rows in (8, 12, 12)]

    case = kk.case(attention, inputs=draw)
    assert kk.check(flash, case, device="cpu")
    assert not kk.check(lambda *qkv: flash(*qkv) * 1.03, case, device="cpu")


def test_a_short_row_may_cancel_as_a_whole(device):
    x = torch.cat([torch.linspace(-3, 3, 128), torch.linspace(-5.5, -4, 32)]).view(-1, 2)
    case = kk.case(torch.nn.functional.gelu, inputs=lambda: [x.clone()])

    def gelu(x):
        return 0.5 * x * (1 + torch.erf(x * 0.5**0.5))

    assert kk.check(gelu, case, device=device)
    assert not kk.check(lambda x: gelu(x) * (x > -4), case, device=device)
    assert not kk.check(lambda x: gelu(x) * 1.002, case, device=device)


def test_a_tiny_element_of_an_inverse_may_err_by_the_rounding_of_its_row(device):
    a = torch.tensor([[[0.7, 0.3], [0.4, 1e-5]]]).repeat(8, 1, 1) * torch.linspace(1, 2, 8)[:, None, None]
    case, tiny = kk.case(torch.linalg.inv, inputs=lambda: [a.clone()]), torch.tensor([[1.0, 0], [0, 0]], device=device)

    def off_by(share):
        return lambda a: (y := torch.linalg.inv(a.double())).add(share * tiny * y[:, :1, 1:]).float()

    assert kk.check(off_by(2**-22), case, device=device)
    assert not kk.check(off_by(2**-17), case, device=device)


def test_a_write_beside_the_output_is_caught(device):
    @T.prim_func
    def careless(x: T.Tensor((100,), "float32"), y: T.Tensor((100,), "float32")):
        T.annotate_pass_configs({"tl.disable_safe_memory_legalize": True})
        with T.Kernel(2, threads=64) as block:
            for i in T.Parallel(64):
                y[block * 64 + i] = -x[T.min(block * 64 + i, 99)]

    assert "out of bounds" in kk.check(careless, kk.case(torch.neg, torch.randn(100)), device=device).reason


@pytest.mark.parametrize(
    ("reference", "shapes", "split"),
    [
        (torch.matmul, [(64, 64), (64, 64)], (0,)),
        (torch.add, [(640,), (640,)], (0, 1)),
        (lambda x: x - x.mean(0), [(640, 8)], ()),
        (lambda x: x.cumsum(0), [(640,)], ()),
    ],
)
def test_truth_is_computed_in_chunks_only_where_rows_are_independent(reference, shapes, split, monkeypatch, device):
    monkeypatch.setattr(checker, "MAX_WORK_BYTES", 20_000)
    judge = Checker(kk.case(reference, *map(torch.randn, shapes)), resolve(device))
    assert judge.reference.split == split
    assert judge.check(reference)

    def tail_wrong(*inputs):
        y = reference(*inputs)
        y.view(-1)[-1] += 0.5
        return y

    assert "1 of" in judge.check(tail_wrong).reason


def test_the_error_map_shows_a_bad_edge_tile():
    def bad_corner(x):
        y = -x
        y[192:, 256:] = 0
        return y

    verdict = kk.check(bad_corner, kk.case(torch.neg, torch.randn(256, 384)), device="cpu")
    expected = np.zeros((128, 128), bool)
    expected[96:, 85:] = True
    assert ((verdict.error_map > 1) == expected).all()
    assert "data:image/png" in verdict._repr_html_()


def test_a_reason_stays_text_in_the_notebook_view(product):
    def raises(a, b):
        raise ValueError("<script>")

    assert "&lt;script&gt;" in kk.check(raises, product, device="cpu")._repr_html_()


def test_a_foreign_spec_s_tolerance_is_a_second_verdict(tmp_path):
    (tmp_path / "p.yaml").write_text(
        "inputs: {X: {shape: [N], dtype: float32}}\nci: [{params: [X], dims: {N: 64}, rtol: 0.1, atol: 1}]"
    )
    (tmp_path / "p.py").write_text("import torch\nclass Model(torch.nn.Module):\n def forward(self, x): return x * 2")
    case = kk.load_spec(tmp_path / "p.yaml", model=tmp_path / "p.py").cases("ci")[0]
    found = [kk.check(lambda x, by=by: x * by, case, device="cpu") for by in (2, 2.1, 9)]
    assert [(verdict.ok, verdict.spec_verdict) for verdict in found] == [(True, True), (False, True), (False, False)]
    assert "the spec's own rtol and atol: pass" in repr(found[1])


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda case: kk.check(torch.neg, case, seed="1"), "seed must be a whole number"),
        (lambda case: kk.build(case, kernel=lambda: torch.neg, bind=["a"]), "bind= takes a dict"),
        (lambda case: kk.case(torch.neg, torch.ones(3), dims=[1]), "dims= takes a dict"),
    ],
)
def test_an_argument_of_the_wrong_kind_is_named(call, cause):
    with pytest.raises(ValueError, match=cause):
        call(kk.case(torch.neg, torch.ones(3)))


def summed_as_tensor_cores_do(a, b):
    """The float32 sum is cut towards zero after every 16 terms."""
    total = torch.zeros(len(a), b.shape[1], dtype=torch.float64)
    for part in a.double().unflatten(1, (-1, 16)).transpose(0, 1) @ b.double().unflatten(0, (-1, 16)):
        total.add_(part).view(torch.int64).bitwise_and_(-(1 << 29))
    return total.to(a.dtype)


def test_a_deep_product_may_be_truncated_but_not_lose_a_term():
    case = kk.case(torch.matmul, *(torch.empty(shape, dtype=torch.float16) for shape in ((24, 65536), (65536, 24))))
    assert kk.check(summed_as_tensor_cores_do, case, device="cpu")
    assert not kk.check(lambda a, b: (a[:, 1:].float() @ b[1:].float()).half(), case, device="cpu")


def test_the_worst_of_millions_of_tf32_results_passes_and_bfloat16_does_not():
    case = kk.op("matmul").case("float32", M=2048, N=2048, K=32, tf32=True)
    assert kk.check(lambda a, b: tf32(a) @ tf32(b), case, device="cpu")
    assert not kk.check(lambda a, b: a.bfloat16().float() @ b.bfloat16().float(), case, device="cpu")
