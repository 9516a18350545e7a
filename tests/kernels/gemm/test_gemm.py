"""The GEMMs, through `matmul`, `batched_matmul` and `linear`."""

import itertools

import pytest
import torch

import kernelkit as kk
from kernelkit.core.errors import DoesNotFit, InputError
from kernelkit.core.hardware import load_hardware
from kernelkit.core.targets import target_of
from kernelkit.kernels.activations import UNARY
from kernelkit.kernels.common import copies
from kernelkit.kernels.gemm import float32, heuristics, padding, portable, sm90
from kernelkit.runtime.candidates import candidate

pytestmark = pytest.mark.linalg
H100 = target_of(load_hardware("h100"))


def integers(*shape, device, dtype=torch.float16):
    """Small enough that every sum is exact, in any order."""
    return torch.randint(-2, 3, shape, device=device).to(dtype)


def product(a, b):
    return (a.double() @ b.double()).to(a.dtype)


@pytest.mark.parametrize(("M", "N", "K"), [(1, 1, 1), (131, 72, 8), (3, 257, 131), (19, 40, 4104)])
def test_awkward_sizes(M, N, K, device):
    a, b = integers(M, K, device=device), integers(K, N, device=device)
    assert torch.equal(kk.op("matmul")(a, b), product(a, b))


@pytest.mark.parametrize(("M", "N", "K"), [(0, 5, 3), (5, 0, 3), (5, 3, 0)])
def test_empty_operands(M, N, K, device):
    a, b = integers(M, K, device=device), integers(K, N, device=device)
    assert torch.equal(kk.op("matmul")(a, b), a.new_zeros(M, N))


@pytest.mark.parametrize(
    ("transpose_a", "transpose_b", "dtype"),
    [(True, False, torch.float16), (False, True, torch.float16), (True, True, torch.float32)],
)
def test_transposed_views_are_not_copied(transpose_a, transpose_b, dtype, device, monkeypatch):
    for module, name in ((copies, "packed"), (padding, "compile_once")):
        monkeypatch.setattr(module, name, lambda *_: pytest.fail("an operand was copied"))
    a = (
        integers(200, 136, device=device, dtype=dtype).T
        if transpose_a
        else integers(136, 200, device=device, dtype=dtype)
    )
    b = (
        integers(72, 200, device=device, dtype=dtype).T
        if transpose_b
        else integers(200, 72, device=device, dtype=dtype)
    )
    assert torch.equal(kk.op("matmul")(a, b), product(a, b))


def test_float32_keeps_the_bits_that_tf32_drops(device):
    a = torch.full((128, 128), 1 + 2**-20, device=device)
    assert torch.equal(kk.op("matmul")(a, torch.eye(128, device=device)), a)


def test_tf32_passes_its_check(device):
    verdict = kk.check(kk.op("matmul"), kk.op("matmul").case("float32", M=72, N=136, K=200, tf32=True), device=device)
    assert verdict, verdict


@pytest.mark.parametrize(("dtype", "width", "padded"), [(torch.bfloat16, 197, 200), (torch.float32, 5, 8)])
def test_rows_are_padded_with_zeros(dtype, width, padded, device):
    x = integers(3, 211, width, device=device, dtype=dtype)
    pad = padding.padder(width, str(dtype).removeprefix("torch."))
    assert torch.equal(pad(x), torch.nn.functional.pad(x, (0, padded - width)))


@pytest.mark.gpu
@pytest.mark.parametrize("tile", [(128, 256), (256, 128), (64, 64)], ids=str)
def test_misaligned_rows_of_a_batch_are_right(tile, hopper):
    a, b = integers(5, 197, 197, device=hopper), integers(5, 197, 197, device=hopper)
    assert torch.equal(kk.op("batched_matmul")(a, b, schedule=heuristics.schedule_of(tile, H100)), product(a, b))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("index", "transpose_a", "transpose_b"),
    [
        *((index, False, False) for index in range(len(float32.SPEED))),
        (4, False, True),
        (3, True, False),
        (0, True, True),
    ],
)
def test_float32_on_hopper_is_exact(index, transpose_a, transpose_b, hopper):
    """A's elements need 13 bits, of which TF32 would keep 11."""
    M, N, K = 601, 523, 519
    a, b = (integers(*shape, device=hopper, dtype=torch.float32) for shape in ((M, K), (K, N)))
    a = a * 4096 + 1
    a, b = (x.T.contiguous().T if transposed else x for x, transposed in ((a, transpose_a), (b, transpose_b)))
    schedule = float32.space(K, H100)[index] | {"blocks": 11}
    assert torch.equal(kk.op("matmul")(a, b, schedule=schedule), product(a, b))


@pytest.mark.parametrize(("M", "N"), [(256, 256), (37, 70)])
def test_a_deep_float32_product_splits_its_k(M, N):
    assert sm90.applies("float32", N, 9001) and not sm90.applies("float32", N, 901)
    assert sm90.default(M, N, 9001, H100, dtype="float32")["splits"] == 16


def test_a_batch_of_short_float32_products_gets_short_tiles():
    assert sm90.applies("float32", 768, 768, B=528) and not sm90.applies("float32", 768, 768, tf32=True, B=528)
    assert sm90.default(40, 768, 768, H100, B=528, dtype="float32")["block_m"] == 64


@pytest.mark.gpu
@pytest.mark.parametrize(("transpose_a", "transpose_b"), [(False, False), (False, True), (True, False)])
def test_a_float32_batch_on_hopper_is_exact(transpose_a, transpose_b, hopper):
    a, b = (integers(*shape, device=hopper, dtype=torch.float32) for shape in ((3, 201, 519), (3, 519, 523)))
    a = a * 4096 + 1
    a, b = (x.mT.contiguous().mT if transposed else x for x, transposed in ((a, transpose_a), (b, transpose_b)))
    for schedule in ({}, portable.default(201, 523, "float32", H100)):
        assert torch.equal(kk.op("batched_matmul")(a, b, schedule=schedule), product(a, b))


@pytest.mark.gpu
@pytest.mark.parametrize(("M", "N"), [(256, 256), (37, 70)])
def test_a_deep_float32_product_is_exact(M, N, hopper):
    a, b = (integers(*shape, device=hopper, dtype=torch.float32) for shape in ((M, 9001), (9001, N)))
    assert torch.equal(kk.op("matmul")(a, b), product(a, b))


@pytest.mark.gpu
def test_float32_on_hopper_takes_an_epilogue_and_the_portable_knobs(hopper):
    x, w, bias = (integers(*shape, device=hopper, dtype=torch.float32) for shape in ((37, 512), (520, 512), (520,)))
    for schedule in ({}, portable.default(37, 520, "float32", H100)):
        y = kk.op("linear")(x, w, bias, activation="relu", schedule=schedule)
        assert torch.equal(y, torch.relu(product(x, w.T) + bias))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("tile", "knobs"), [((64, 128), {"splits": 3}), ((256, 128), {"cluster_m": 2}), ((128, 128), {"cluster_n": 2})]
)
def test_tf32_through_registers_is_right(tile, knobs, hopper):
    a, b = (integers(*shape, device=hopper, dtype=torch.float32) for shape in ((601, 519), (519, 523)))
    schedule = heuristics.schedule_of(tile, H100, dtype="float32") | {"blocks": 12} | knobs
    assert torch.equal(kk.op("matmul")(a, b, tf32=True, schedule=schedule), product(a, b))


def test_every_cpu_schedule_is_right():
    case = kk.op("matmul").case("float32", M=67, N=131, K=45)
    a, b = (integers(*operand.shape, device="cpu", dtype=torch.float32) for operand in case.operands)
    schedules = candidate(case, None, target_of(torch.device("cpu"))).space()
    assert len(schedules) == 12
    for schedule in schedules:
        assert torch.equal(kk.op("matmul")(a, b, schedule=schedule), a @ b), schedule


@pytest.mark.gpu
@pytest.mark.parametrize("index", range(0, len(sm90.space(600, 520, H100, K=904)), 4))
def test_hopper_schedules_are_right(index, hopper):
    """Every tile, cluster and kind of split. Each block takes several tiles, and K is long enough to stagger."""
    a, b = integers(600, 904, device=hopper), integers(904, 520, device=hopper)
    schedule = sm90.space(600, 520, H100, K=904)[index]
    assert torch.equal(kk.op("matmul")(a, b, schedule=schedule | {"blocks": 4}), product(a, b))


@pytest.mark.gpu
@pytest.mark.parametrize(("tile", "cluster"), [((128, 256), (1, 1)), ((80, 128), (1, 1)), ((128, 128), (2, 1))])
def test_a_split_of_the_last_wave_is_right_and_repeats(tile, cluster, hopper):
    """Before no full wave, one or several; in two to five parts, which K's 15 steps do not fill evenly."""
    schedule = heuristics.schedule_of(tile, H100, cluster, splits=5) | {"blocks": 10}
    w, bias = integers(256, 904, device=hopper), integers(256, device=hopper)
    for M in range(40, 3000, 120):
        x = integers(M, 904, device=hopper)
        assert torch.equal(kk.op("linear")(x, w, bias, schedule=schedule), product(x, w.T) + bias), M
        x.normal_()
        assert torch.equal(*(kk.op("linear")(x, w, bias, schedule=schedule) for _ in range(2)))


@pytest.mark.gpu
@pytest.mark.parametrize("tile", heuristics.SWAP_AB_TILES, ids=str)
def test_swapped_tiles_are_right(tile, hopper):
    """With a bias, and with an addend in a batch. The last tiles of both axes overlap their neighbours."""
    a, b, c = (integers(2, *shape, device=hopper) for shape in ((601, 904), (904, 520), (601, 520)))
    schedule = heuristics.schedule_of(tile, H100) | {"blocks": 4}
    assert torch.equal(kk.op("gett")(a, b, c, schedule=schedule), product(a, b) + c)
    w, bias = b[0].T.contiguous(), c[0, 0]
    for pair in ({}, {"cluster_m": 2}, {"cluster_n": 2}) if tile[0] > 128 else ({},):  # As the rule may choose them.
        assert torch.equal(kk.op("linear")(a[0], w, bias, schedule=schedule | pair), product(a[0], b[0]) + bias)


@pytest.mark.gpu
@pytest.mark.parametrize("block_m", [128, 144])
@pytest.mark.parametrize(
    ("M", "N", "transpose_a", "knobs"),
    [
        (300, 264, False, {"cluster_m": 2}),
        (300, 264, False, {"cluster_n": 2}),
        (300, 264, False, {"splits": 2}),
        (300, 263, False, {}),
        (100, 72, False, {}),
        (304, 264, True, {}),
        (301, 264, True, {}),
    ],
)
def test_tiles_at_an_edge_are_right(M, N, transpose_a, knobs, block_m, hopper):
    a = integers(520, M, device=hopper).T if transpose_a else integers(M, 520, device=hopper)
    b = integers(520, N, device=hopper)
    schedule = heuristics.schedule_of((block_m, 128), H100) | knobs
    assert torch.equal(kk.op("matmul")(a, b, schedule=schedule), product(a, b))


@pytest.mark.nvcc
@pytest.mark.parametrize(
    ("tile", "wgmma", "store"), [((144, 128), "m64n144", "x4.trans.m8n8"), ((128, 256), "m64n256", "x4.m8n8")]
)
def test_results_leave_through_stmatrix(tile, wgmma, store):
    chosen = candidate(kk.op("matmul").case("bfloat16", M=2048, N=2048, K=2048), None, H100)
    ptx = chosen.trace(heuristics.schedule_of(tile, H100))[1][0].build(H100).ptx.read_text()
    assert wgmma in ptx and f"stmatrix.sync.aligned.{store}" in ptx and "st.shared" not in ptx


@pytest.mark.parametrize(
    ("op", "fixed", "swap_ab"),
    [
        ("matmul", {}, True),
        ("matmul", {"transpose_a": True}, False),
        ("linear", {}, True),
        ("linear", {"transpose_x": True}, False),
        ("tgett", {}, False),
        ("tgett", {"transpose_a": True}, True),
    ],
)
def test_a_tile_is_swapped_only_where_the_rows_of_a_are_contiguous(op, fixed, swap_ab):
    case = kk.op(op).case("bfloat16", M=1536, N=1536, K=1536, **({"B": 1} if op == "tgett" else {}))
    chosen = candidate(case, None, H100, fixed=fixed)
    assert any(schedule["block_m"] % 64 for schedule in [chosen.default(), *chosen.space()]) == swap_ab


@pytest.mark.gpu
@pytest.mark.parametrize(("dtype", "N"), [(torch.float16, 32768), (torch.float16, 32769), (torch.float32, 32768)])
def test_result_of_more_than_2_31_elements(dtype, N):
    if torch.cuda.mem_get_info()[0] < 12 << 30:
        pytest.skip("needs 12 GiB")
    a, b = integers(65600, 16, device="cuda", dtype=dtype), integers(16, N, device="cuda", dtype=dtype)
    c = kk.op("matmul")(a, b)
    assert torch.equal(c[-200:], product(a[-200:], b)) and torch.equal(c[:200], product(a[:200], b))


@pytest.mark.nvcc
def test_a_schedule_too_large_for_the_card_is_refused():
    chosen = candidate(kk.op("matmul").case(category="bench-gpu"), None, H100)
    with pytest.raises(DoesNotFit, match="shared memory"):
        chosen.trace(chosen.default() | {"stages": 5})[1][0].build(H100)


@pytest.mark.nvcc
def test_split_k_with_an_epilogue_compiles_for_hopper():
    chosen = candidate(kk.op("linear").case("bfloat16", M=16, N=1024, K=8192, activation="gelu"), None, H100)
    [ptx] = (program.build(H100).ptx.read_text() for program in chosen.trace(chosen.default())[1])
    assert "wgmma" in ptx and "ld.acquire.gpu" in ptx and "ex2" in ptx


def test_a_sweep_tries_the_default_rules_tile_and_cluster():
    for M, N, K in itertools.product((143, 1536, 3608), (1536, 4504, 11624), (1536, 15738)):
        rule = sm90.default(M, N, K, H100)
        assert rule | {"splits": 1} in [s | {"splits": 1} for s in sm90.space(M, N, H100, K=K)]


def test_default_rule_keeps_most_of_the_card_busy():
    for M, N, K in [(1, 1024, 16384), (16, 11008, 4096), (128, 5120, 5120), (256, 256, 65536), (1536, 1536, 1536)]:
        rule = sm90.default(M, N, K, H100)
        assert -(-M // rule["block_m"]) * -(-N // rule["block_n"]) * rule["splits"] >= H100.sms // 2


def test_a_users_epilogue_takes_a_bias_and_an_addend(device):
    x, w = integers(67, 40, device=device), integers(40, 72, device=device)
    bias, residual = integers(72, device=device), integers(67, 72, device=device)
    case = kk.case(
        lambda x, w, bias, residual: torch.relu(x @ w + bias) - residual, x, w, bias, residual,
        dims={"M": 67, "N": 72, "K": 40},
    )  # fmt: skip
    fixed = {"epilogue": lambda value, bias, addend: UNARY["relu"](value + bias) - addend}
    function = kk.build(case, kernel=portable.MATMUL, fixed=fixed, device=device)
    assert torch.equal(function(x, w, bias, residual), torch.relu(product(x, w) + bias) - residual)


@pytest.mark.linear
class TestLinear:
    def test_leading_axes_and_no_bias(self, device):
        x, w = integers(2, 3, 5, 40, device=device), integers(24, 40, device=device)
        assert torch.equal(kk.op("linear")(x, w, activation=None), product(x, w.T))

    def test_a_long_sum_gets_its_epilogue_once(self, device):
        x, w, bias = integers(3, 4096, device=device), integers(24, 4096, device=device), integers(24, device=device)
        assert torch.equal(kk.op("linear")(x, w, bias, activation="relu"), torch.relu(product(x, w.T) + bias))

    def test_a_sum_over_nothing_is_the_bias(self, device):
        x, w, bias = integers(3, 0, device=device), integers(24, 0, device=device), integers(24, device=device)
        assert torch.equal(kk.op("linear")(x, w, bias, activation="relu"), torch.relu(bias).expand(3, 24))

    def test_an_unknown_activation_is_refused(self):
        with pytest.raises(InputError, match="gelu"):
            kk.op("linear")(torch.ones(2, 2), torch.ones(2, 2), activation="geul")


@pytest.mark.linear
def test_gelu_of_a_16_bit_linear_is_right_to_the_last_place(device):
    """Through an identity matrix the sums are exact, so only the epilogue can err, far into its tail too."""
    x = torch.linspace(-8, 8, 4096, device=device).half().view(64, 64)
    y = kk.op("linear")(x, torch.eye(64, device=device).half(), activation="gelu")
    torch.testing.assert_close(y.double(), torch.nn.functional.gelu(x.double()), rtol=2**-11 + 1e-4, atol=2**-25 + 1e-8)
