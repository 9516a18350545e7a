import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.nn import functional

import kernelkit as kk
from kernelkit.app.testing import Probe
from kernelkit.compiler.launcher import watching
from kernelkit.core.hardware import load_hardware
from kernelkit.core.targets import target_of
from kernelkit.kernels.vision import convolution, direct, sm90
from kernelkit.runtime.candidates import candidate

HALF, BFLOAT, SINGLE = torch.float16, torch.bfloat16, torch.float32
H100 = target_of(load_hardware("h100"))


def integers(shape, dtype, device, channels_last=False):
    """Small enough that every sum is exact, in TF32 too."""
    x = torch.randint(-3, 4, shape, generator=torch.Generator().manual_seed(sum(shape))).to(device, dtype)
    return x.movedim(1, -1).contiguous().movedim(-1, 1) if channels_last else x


def torchs(name, x, w, bias=None, tf32=False, activation=None, **options):
    wide = [None if tensor is None else tensor.cpu().double() for tensor in (x, w, bias)]
    y = getattr(functional, f"{name}{x.dim() - 2}d")(*wide, **options)
    return (y.relu() if activation else y).to(x.device, x.dtype)


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize(
    ("name", "x_shape", "w_shape", "dtype", "last", "options"),
    [
        ("conv", (3, 16, 9, 7), (72, 16, 3, 3), BFLOAT, "xw", {"padding": 1, "activation": "relu"}),
        ("conv", (2, 3, 17, 19), (20, 3, 7, 5), HALF, "x", {"stride": 2, "padding": (3, 2)}),
        ("conv", (2, 6, 21), (4, 3, 4), SINGLE, "w", {"padding": "same", "dilation": 3, "groups": 2, "tf32": True}),
        ("conv", (2, 8, 4, 5, 6), (6, 4, 2, 1, 3), SINGLE, "xw", {"stride": (2, 1, 2), "groups": 2}),
        ("conv", (5, 40, 4, 6), (70, 40, 1, 1), HALF, "", {}),
        ("conv", (2, 136, 9, 8), (136, 1, 7, 7), BFLOAT, "xw", {"padding": 3, "groups": 136}),
        ("conv", (2, 3, 4, 13, 8), (6, 1, 2, 3, 2), SINGLE, "", {"stride": 2, "dilation": (1, 2, 1), "groups": 3}),
        ("conv_transpose", (2, 16, 5, 4), (16, 6, 3, 4), HALF, "xw", {"stride": 2, "padding": 1, "output_padding": 1}),
        ("conv_transpose", (2, 4, 9), (4, 3, 2), SINGLE, "", {"stride": 3, "groups": 2}),
        ("conv_transpose", (2, 4, 5, 6), (4, 2, 3, 3), SINGLE, "xw", {"stride": (2, 3), "padding": 2, "groups": 4}),
        ("conv_transpose", (2, 3, 2, 1), (3, 2, 65656, 5), SINGLE, "", {"stride": 2, "padding": 1, "dilation": (1, 3)}),
    ],
)
def test_it_equals_torch_at_any_batch_in_the_format_of_x(name, x_shape, w_shape, dtype, last, options, device):
    w = integers(w_shape, dtype, device, "w" in last)
    channels = w_shape[0] if name == "conv" else w_shape[1] * options.get("groups", 1)
    bias = integers((channels,), dtype, device) if options else None
    for batch in (x_shape[0], 1, 0):
        x = integers((batch, *x_shape[1:]), dtype, device, "x" in last)
        y = kk.op(name)(x, w, bias, **options)
        assert torch.equal(y, torchs(name, x, w, bias, **options))
        assert (y.movedim(1, -1) if "x" in last else y).is_contiguous()


PATCHES = {"block_m": 0, "block_n": 64, "block_k": 72, "stages": 2, "threads": 128, "rows": 8, "sums": 128}


@pytest.mark.parametrize(
    ("dtype", "last", "groups", "schedule"), [(HALF, True, 1, {}), (HALF, False, 3, {}), (SINGLE, False, 1, PATCHES)]
)
def test_a_batch_too_long_for_one_launch_takes_several(dtype, last, groups, schedule, device, monkeypatch):
    """Its parts start at addresses that are not aligned."""
    x, w = integers((7, 3, 5, 7), dtype, device, last), integers((9, 3 // groups, 3, 3), dtype, device)
    monkeypatch.setattr(direct, "MAX_LENGTH", 3 * 9 * 3 * 5)
    for values in (x, -x, x + 1):
        with watching() as watched:
            y = kk.op("conv")(values, w, groups=groups, schedule=schedule)
        assert torch.equal(y, torchs("conv", values, w, groups=groups))
        assert len(watched.launches) == 3


def test_the_hopper_program_leaves_such_a_batch_to_the_portable_one():
    dims = {"C": 64, "H": 1024, "W": 1024, "K": 128, "KH": 1, "KW": 1}
    small, large = (kk.op("conv").case("bfloat16", category="channels-last", B=B, **dims) for B in (15, 16))
    assert candidate(small, None, H100).kernel is sm90.CONV
    assert candidate(large, None, H100).kernel is convolution.CONV


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize(
    ("name", "x_shape", "w_shape", "last", "options", "knobs"),
    [
        ("conv", (2, 19, 11, 37), (70, 19, 3, 3), "", {"padding": 1, "activation": "relu"}, {}),
        ("conv", (2, 10, 800), (24, 5, 3), "", {"stride": 3, "dilation": 4, "groups": 2}, {"block_n": 16, "stages": 3}),
        ("conv", (2, 3, 5, 19, 9), (20, 3, 2, 3, 4), "w", {"stride": (2, 2, 1), "padding": (1, 0, 2)}, {"sums": 64}),
        ("conv", (2, 6, 9, 35), (33, 6, 5, 10), "", {"padding": "same", "dilation": (2, 3)}, {"block_k": 160}),
        ("conv", (2, 40, 2, 250), (48, 40, 1, 1), "", {}, {"block_n": 48, "threads": 256, "rows": 4}),
        ("conv_transpose", (2, 5, 18, 30), (5, 32, 3, 7), "", {"padding": (1, 3)}, {"block_n": 32}),
        ("conv_transpose", (2, 4, 9, 8), (4, 9, 3, 3), "", {"stride": 5, "padding": 1, "dilation": 2}, {}),
        ("conv_transpose", (2, 3, 3, 4, 5), (3, 6, 3, 3, 3), "", {"stride": 2, "padding": 1, "dilation": 2}, {}),
        (
            "conv_transpose", (2, 6, 4, 9, 20), (6, 5, 5, 7, 2), "w",
            {"stride": (2, 4, 3), "dilation": (1, 6, 1), "padding": (3, 5, 2), "output_padding": 1, "groups": 2},
            {"block_n": 24, "stages": 3},
        ),
    ],
)  # fmt: skip
def test_the_patch_program_equals_torch(name, x_shape, w_shape, last, options, knobs, device):
    w = integers(w_shape, SINGLE, device, "w" in last)
    channels = w_shape[0] if name == "conv" else w_shape[1] * options.get("groups", 1)
    bias = integers((channels,), SINGLE, device) if options else None
    for batch in (x_shape[0], 1):
        x = integers((batch, *x_shape[1:]), SINGLE, device)
        y = kk.op(name)(x, w, bias, **options, schedule=PATCHES | knobs)
        assert torch.equal(y, torchs(name, x, w, bias, **options))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "options"), [("conv", {"padding": 1}), ("conv_transpose", {"stride": 2, "dilation": 2})]
)
def test_the_patch_program_by_default_on_a_full_gpu(name, options):
    x, w = integers((8, 44, 93, 125), SINGLE, "cuda"), integers((44, 44, 3, 3), SINGLE, "cuda")
    assert kk.op(name).explain(x, w, **options).schedule["block_m"] == 0
    for schedule in (None, {"block_m": 64}):  # The GEMM then takes its other knobs from the patches' default.
        assert torch.equal(kk.op(name)(x, w, **options, schedule=schedule), torchs(name, x, w, **options))


def test_an_infinity_reaches_only_the_outputs_of_its_window(device):
    x, w = torch.ones(1, 3, 6, 6, device=device), torch.ones(3, 4, 3, 3, device=device)
    x[0, 1, 2, 3] = torch.inf
    y = kk.op("conv_transpose")(x, w, stride=2, schedule=PATCHES)
    assert torch.equal(y, torchs("conv_transpose", x, w, stride=2))


def test_the_patch_program_names_what_it_needs():
    with pytest.raises(ValueError, match="block_m=0 needs float32"):
        kk.op("conv")(torch.ones(1, 2, 5, dtype=HALF), torch.ones(2, 2, 3, dtype=HALF), schedule=PATCHES)


def test_the_gemm_refuses_a_depth_that_only_the_patch_program_can_take():
    with pytest.raises(ValueError, match=r"block_k\) must be a multiple of 8, not 36"):
        kk.op("conv")(torch.ones(2, 8, 9, 9), torch.ones(16, 8, 3, 3), schedule={"block_k": 36})


@pytest.mark.parametrize(
    ("name", "values", "served"),
    [
        ("conv", {}, True),
        ("conv_transpose", {}, True),
        ("conv_transpose", {"stride": [1, 3, 3], "dilation": [1, 2, 2]}, True),
        ("conv_transpose", {"stride": [1, 3, 3]}, False),
        ("conv", {"B": 512, "H": 7, "W": 7}, False),
        ("conv", {"B": 1, "H": 32, "W": 32}, False),
        ("conv", {"stride": [1, 4, 4]}, False),
        ("conv", {"KW": 17}, False),
        ("conv", {"tf32": True}, False),
        ("conv", {"dtype": "bfloat16"}, False),
        ("conv", {"category": "channels-last"}, False),
    ],
)
def test_patches_are_the_default_where_they_fill_their_tiles_and_the_gpu(name, values, served):
    sizes = {"dtype": "float32", "B": 32, "C": 32, "K": 64, "H": 120, "W": 250, "KH": 3, "KW": 3, "stride": [1]}
    chosen = candidate(kk.op(name).case(**sizes | values), None, H100)
    assert (chosen.default()["block_m"] == 0) == served
    assert chosen.default() in chosen.space()


@pytest.mark.nvcc
def test_patches_arrive_asynchronously_and_a_schedule_of_the_gemm_still_takes_the_gemm():
    chosen = candidate(kk.op("conv").case("float32", B=32, C=32, K=64, H=120, W=250, KH=3, KW=3), None, H100)
    [patches] = chosen.trace(chosen.default())[1]
    assert "cp.async.ca" in patches.build(H100).ptx.read_text()
    stored = {"block_m": 128, "block_n": 64, "block_k": 16, "stages": 3, "threads": 128}
    [gemm] = chosen.trace(chosen.schedule(stored))[1]
    assert gemm.signature.name == "implicit_gemm"
    [gemm] = chosen.trace(chosen.schedule({"block_m": 64}))[1]
    assert "cp.async" not in gemm.build(H100).ptx.read_text()


@pytest.mark.gpu
@pytest.mark.parametrize(("dtype", "tf32"), [(BFLOAT, False), (SINGLE, False), (SINGLE, True)])
@pytest.mark.parametrize("last", [False, True])
def test_the_largest_portable_tile(dtype, tf32, last):
    x, w = integers((16, 64, 251, 9), dtype, "cuda", last), integers((272, 32, 3, 3), dtype, "cuda", last)
    options = {"padding": 1, "groups": 2, "tf32": tf32}
    assert kk.op("conv").explain(x, w, **options).schedule["block_n"] == 128
    assert torch.equal(kk.op("conv")(x, w, **options), torchs("conv", x, w, **options))


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize(
    ("x_shape", "w_shape", "dtype", "options"),
    [
        ((37, 72, 29, 23), (136, 72, 3, 3), BFLOAT, {"padding": 1, "activation": "relu"}),
        ((5, 24, 17, 22), (40, 24, 5, 3), HALF, {"stride": (2, 3), "dilation": (1, 2), "padding": (1, 5)}),
        ((2, 16, 5, 9, 7), (13, 16, 2, 3, 4), BFLOAT, {"padding": (1, 0, 2), "stride": (1, 2, 1)}),
        ((3, 12, 77), (20, 12, 4), SINGLE, {"padding": "same", "tf32": True}),
        ((3, 520, 6, 5), (64, 520, 3, 3), HALF, {}),
        ((9, 40, 15, 13), (72, 40, 1, 1), BFLOAT, {"stride": 2}),
        ((9, 40, 15, 13), (72, 40, 1, 1), BFLOAT, {}),
    ],
)
def test_the_hopper_gemm_gathers_the_windows(x_shape, w_shape, dtype, options, hopper):
    w, bias = integers(w_shape, dtype, hopper, True), integers(w_shape[:1], dtype, hopper)
    for batch in (x_shape[0], 1):
        x = integers((batch, *x_shape[1:]), dtype, hopper, True)
        assert "splits" in kk.op("conv").explain(x, w, bias, **options).schedule
        y = kk.op("conv")(x, w, bias, **options)
        assert torch.equal(y, torchs("conv", x, w, bias, **options)) and y.movedim(1, -1).is_contiguous()


def on_hopper(dtype="bfloat16", category="channels-last", **values):
    return candidate(kk.op("conv").case(dtype, category=category, **values), None, H100)


@pytest.mark.parametrize(
    ("values", "served"),
    [
        ({}, True),
        ({"KH": 1, "KW": 1}, True),
        ({"dtype": "float32", "tf32": True}, True),
        ({"dilation": [1, 1, 16], "padding": [0, 1, 16]}, True),
        ({"dilation": [1, 1, 16], "padding": [0, 1, 16], "D": 2}, False),
        ({"padding": [0, 1, 129]}, False),
        ({"stride": [9]}, False),
        ({"C": 12}, False),
        ({"groups": 2}, False),
        ({"dtype": "float32"}, False),
        ({"category": "bench-gpu"}, False),
    ],
)
def test_hopper_leaves_what_tma_cannot_describe_to_the_portable_program(values, served):
    chosen = on_hopper(**values)
    assert ("splits" in chosen.default()) == served
    assert not served or chosen.default() in chosen.space()


@pytest.mark.nvcc
def test_the_loader_of_volumes_compiles():
    chosen = on_hopper(B=2, D=5, KD=2)
    [ptx] = (program.build(H100).ptx.read_text() for program in chosen.trace(chosen.default())[1])
    assert "tensor.5d.shared::cluster.global.im2col" in ptx and "wgmma" in ptx


def test_a_channels_last_case_has_the_key_of_a_call_with_its_inputs(device):
    sizes = {"B": 3, "C": 16, "H": 9, "W": 7, "K": 72, "activation": "relu"}
    case = kk.op("conv").case(category="channels-last", **sizes)
    called = kk.op("conv").explain(*case.inputs(device), **case.options)
    assert called.key == case.key == kk.op("conv").explain(case, device=device).key and case.key.layouts
    assert kk.check(kk.op("conv"), case, device=device)


def test_channels_last_is_read_in_place_replayed_and_known_to_torch_compile(device):
    x, w = integers((3, 16, 9, 7), BFLOAT, device, True), integers((72, 16, 3, 3), BFLOAT, device, True)
    bias, options = integers((72,), BFLOAT, device), {"padding": 1, "activation": "relu"}
    probe = Probe("conv")
    assert kk.op("conv").explain(x, w, bias, **options).key.layouts == {"x": "channels_last", "w": "channels_last"}
    first, again = probe.op(x, w, bias, **options), probe.op(x, w, bias, **options)
    assert torch.equal(first, again) and first.stride() == again.stride() and probe.host_runs == 1
    crop = integers((3, 16, 11, 8), BFLOAT, device, True)[:, :, 2:, 1:]
    y = kk.op("conv")(crop, w, bias, **options)
    assert torch.equal(y, torchs("conv", crop, w, bias, **options)) and y.stride() == first.stride()
    with FakeTensorMode() as mode:
        assert kk.op("conv")(*map(mode.from_tensor, (x, w, bias)), **options).stride() == first.stride()


@pytest.mark.parametrize(
    ("name", "x_shape", "w_shape", "options", "cause"),
    [
        ("conv", (1, 4, 5, 5), (2, 3, 3, 3), {}, r"x has 4 channels, but w of shape \[2, 3, 3, 3\] .* takes 3"),
        ("conv", (1, 4, 5, 5), (3, 2, 3, 3), {"groups": 2}, "groups=2 must divide .* 3 output channels"),
        ("conv", (1, 4, 5, 5), (2, 4, 3, 3), {"dilation": 3}, "spans 7 does not fit in an axis of 5"),
        ("conv", (1, 4, 5, 5), (2, 4, 3), {}, "w must have 4 axes"),
        ("conv", (4, 5), (2, 4), {}, "one to three spatial axes"),
        ("conv", (1, 4, 5, 5), (2, 4, 3, 3), {"stride": 0}, "stride must be a whole number from 1"),
        ("conv", (1, 4, 5, 5), (2, 4, 3, 3), {"stride": (1, 1, 1)}, "each of the 2 spatial axes"),
        ("conv", (1, 4, 5, 5), (2, 4, 3, 3), {"padding": -1}, "padding must be a whole number from 0"),
        ("conv", (1, 4, 5, 5), (2, 4, 3, 3), {"padding": "sam"}, "did you mean 'same'"),
        ("conv", (1, 4, 5, 5), (2, 4, 3, 3), {"padding": "same", "stride": 2}, "needs a stride of 1"),
        ("conv", (1, 4, 5, 5), (2, 4, 3, 3), {"padding": 2**15}, "the result .* is over the limit"),
        ("conv", (1, 4, 5, 5), (2, 4, 3, 3), {"bias": torch.ones(3)}, r"bias must have the shape \[K=2\]"),
        ("conv_transpose", (1, 4, 5), (2, 4, 3), {}, "x has 4 channels, .* takes 2"),
        ("conv_transpose", (1, 4, 5), (4, 2, 3), {"output_padding": 1}, "less than the stride or the dilation"),
        ("conv_transpose", (1, 4, 5), (4, 2, 3), {"padding": 4}, "leaves nothing of an output axis of 7"),
    ],
)
def test_impossible_calls_name_their_cause(name, x_shape, w_shape, options, cause):
    with pytest.raises(ValueError, match=cause):
        kk.op(name)(torch.ones(x_shape), torch.ones(w_shape), **options)


def test_a_backward_pass_says_that_there_is_none():
    case = kk.op("conv").case()
    x, w, bias = case.inputs("cpu")
    with pytest.raises(RuntimeError, match="conv is forward-only"):
        kk.op("conv")(x, w.requires_grad_(), bias).sum().backward()
