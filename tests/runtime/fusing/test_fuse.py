import copy
import math

import pytest
import torch
from torch.nn import functional as F

import kernelkit as kk
from kernelkit.app.testing import compiling
from kernelkit.compiler.program import dry_launches
from kernelkit.core.hardware import load_hardware
from kernelkit.core.targets import target_of
from kernelkit.runtime.candidates import candidate


def randn(*shape, dtype=torch.bfloat16):
    return torch.randn(shape, generator=torch.Generator().manual_seed(math.prod(shape))).to(dtype)


def floats(*shapes):
    return [randn(*shape, dtype=torch.float32) for shape in shapes]


def swiglu(gate, up):
    return F.silu(gate) * up


def bias_gelu(x, bias):
    return F.gelu(x + bias, approximate="tanh")


def rope(q, cos, sin):
    first, second = q.chunk(2, -1)
    return q * cos + torch.cat((-second, first), -1) * sin


def rope_of_pairs(q, cos, sin):
    return q * cos + torch.stack((-q[..., 1::2], q[..., ::2]), -1).flatten(-2) * sin


def rms_norm(x, weight):
    wide = x.float()
    return weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


def add_rms_norm(x, residual, weight):
    total = x + residual
    return total, rms_norm(total, weight)


def add_layer_norm(x, residual, weight, bias):
    return F.layer_norm(x + residual, x.shape[-1:], weight, bias)


def masked_softmax(scores, mask):
    return (scores * 0.125).masked_fill(mask, -1e4).softmax(-1)


def cosine(a, b):
    return (a * b).sum(-1) / (a.norm(dim=-1) * b.norm(dim=-1) + 1e-6)


def epilogue(x, w, bias, scale, residual):
    return F.gelu(F.linear(x, w, bias)) * scale + residual


def scores(q, k):
    return torch.tanh(q @ k.mT / 30) * 30


EXAMPLES = {
    swiglu: ("dense_map", randn(5, 27), randn(5, 27)),
    bias_gelu: ("fused_map", randn(2, 5, 24), randn(24)),
    rope: ("fused_map", randn(2, 5, 3, 16).transpose(1, 2), randn(5, 16), randn(5, 16)),
    rms_norm: ("row_op", randn(2, 5, 72), randn(72)),
    add_layer_norm: ("row_op", *floats((7, 77), (7, 77), (77,), (77,))),
    add_rms_norm: ("fused_rows", randn(2, 5, 264), randn(2, 5, 264), randn(264)),
    masked_softmax: ("fused_rows", randn(2, 5, 33), randn(5, 33) > 0),
    cosine: ("fused_rows", *floats((9, 40), (9, 40))),
    epilogue: ("matmul", randn(2, 5, 32), randn(24, 32), randn(24), randn(2, 5, 1), randn(2, 5, 24)),
    scores: ("matmul", randn(3, 7, 16), randn(3, 9, 16)),
}
each_function = pytest.mark.parametrize("f", EXAMPLES, ids=lambda f: f.__name__)


def fuse(f):
    return kk.fuse(f, *EXAMPLES[f][1:])


@each_function
def test_it_is_right_at_its_examples_size_and_at_another(f, device):
    fused = fuse(f)
    for case in (fused.case(), fused.case(M=67)):
        verdict = kk.check(fused, case, device=device)
        assert verdict, verdict.reason
    assert case.dims["M"] == 67


@each_function
def test_it_is_one_launch_of_the_expected_program_on_an_h100(f):
    case = fuse(f).case()
    chosen = candidate(case, None, target_of(load_hardware("h100")))
    with dry_launches() as launches:
        chosen.trace(chosen.default())[0](*case.meta_inputs())
    assert [program.signature.name for program, _ in launches] == [EXAMPLES[f][0]]


@pytest.mark.nvcc
def test_it_is_described():
    described = kk.describe(fuse(add_rms_norm).case(M=4096, N=4096), hardware="h100")
    [launch] = described.launches
    assert (launch.grid, launch.spill_bytes) == ((4096, 1, 1), 0)
    assert [tensor.shape for tensor in described.operation.outputs] == [(1, 4096, 4096)] * 2


def test_a_sweeps_winner_serves_its_calls(project):
    fused = fuse(bias_gelu)
    schedule = {"loads": 1, "threads": 256}
    table = kk.sweep(fused.case(), fused, [schedule], device="cpu", reps=3, warmup=0, progress=False)
    assert set(table["status"]) == {"ok"}
    choice = fuse(bias_gelu).explain(*EXAMPLES[bias_gelu][1:])
    assert (choice.source, choice.schedule) == ("sweep", schedule)
    assert kk.fuse(lambda x, b: x - b, randn(10, 24), randn(24), name="bias_gelu").case().id != fused.case().id


def test_a_result_lies_in_memory_as_torchs_does(device):
    inputs = [x.to(device) for x in EXAMPLES[rope][1:]]
    assert fuse(rope)(*inputs).stride() == rope(*inputs).stride() != rope(*inputs).contiguous().stride()


def test_views_empty_tensors_and_repeated_calls(device):
    fused, memory = fuse(bias_gelu), randn(2000).to(device)
    bias = memory[1000:1024]
    for start in (0, 240, 1, 3, 0):
        x = memory[start : start + 240].view(10, 24)
        torch.testing.assert_close(fused(x, bias), bias_gelu(x.float(), bias.float()).bfloat16())
    assert fused(memory[:0].view(0, 24), bias).shape == (0, 24)
    assert torch.equal(copy.deepcopy(fused)(x, bias), fused(x, bias))


def test_a_reshape_that_merges_the_pieces_of_a_stack(device):
    inputs = [x.to(device) for x in floats((3, 5, 8), (5, 8), (1, 8))]
    torch.testing.assert_close(kk.fuse(rope_of_pairs, *inputs)(*inputs), rope_of_pairs(*inputs))


def test_a_constant_row_has_no_deviation(device):
    x, zeros = torch.full((7, 77), 50000.7, device=device), torch.zeros(7, 77, device=device)
    assert not fuse(add_layer_norm)(x, zeros, zeros[0] + 1, zeros[0]).any()


def test_integers_masks_and_positions(device):
    def f(x, counts):
        causal = torch.where(x > 0, x, counts.float()).tril()
        return causal.clamp(-1, 2), (counts * 3 - 1 > 4) & ~x.isnan()

    x, counts = randn(6, 8, dtype=torch.float32).to(device), torch.arange(8, device=device)
    x[3, 1] = math.nan
    torch.testing.assert_close(kk.fuse(f, x, counts)(x, counts), f(x, counts), rtol=0, atol=0)


def test_a_case_changes_the_axes_that_a_dim_stands_for():
    square = kk.fuse(epilogue, randn(16, 16), randn(16, 16), randn(16), randn(16, 1), randn(16, 16))
    shapes = [operand.shape for operand in square.case("float16", M=3, N=5, K=7).operands]
    assert shapes == [(3, 7), (5, 7), (5,), (3, 1), (3, 5)]
    halves = kk.fuse(lambda x: swiglu(*x.chunk(2, -1)), randn(4, 32))
    assert halves.case(N=24).operands[0].shape == (4, 48)
    with pytest.raises(ValueError, match="unknown dim 'K'"):
        halves.case(K=3)


@pytest.mark.parametrize(
    ("f", "inputs"),
    [
        (add_layer_norm, floats((7, 24), (7, 24), (24,), (24,))),
        (lambda x, w, bias: F.relu(F.linear(x, w, bias)), floats((2, 5, 16), (24, 16), (24,))),
        (lambda x: torch.cat([x[:0], x]) * 2, floats((3, 4))),
    ],
    ids=["rows", "product", "an empty piece"],
)
def test_gradients(f, inputs):
    inputs = [x.clone().requires_grad_() for x in inputs]
    found, wanted = kk.fuse(f, *inputs)(*inputs), f(*inputs)
    gradient = randn(*wanted.shape, dtype=torch.float32)
    pair = (torch.autograd.grad(y, inputs, gradient) for y in (found, wanted))
    torch.testing.assert_close(*pair, rtol=1e-4, atol=1e-4)


def test_under_torch_compile():
    fused = kk.fuse(swiglu, *floats((4, 8), (4, 8)))
    compiled = torch.compile(lambda a, b: fused(a + 1, b) * 2, fullgraph=True, backend="aot_eager")
    for rows in (4, 9):
        a, b = (x.requires_grad_() for x in torch.randn(2, rows, 8))
        found, wanted = compiled(a, b), swiglu(a + 1, b) * 2
        torch.testing.assert_close(found, wanted)
        torch.testing.assert_close(*(torch.autograd.grad(y.sum(), [a, b]) for y in (found, wanted)))


def test_views_of_a_flipped_value_read_backwards():
    def mirrored(x):
        return (x.flip(0, 2) + x).transpose(0, 1)[1:, :, 2::2].flip(1)

    [x] = floats((3, 4, 10))
    assert torch.equal(kk.fuse(mirrored, x)(x), mirrored(x))


OUTSIDE = torch.ones(8)


@pytest.mark.parametrize(
    ("f", "message"),
    [
        (lambda x: x.cumsum(-1), "cumsum"),
        (lambda x: x.sort().values, "sort"),
        (lambda x: x.sum(0), "sum.*not the last"),
        (lambda x: x.softmax(0), "softmax.*not the last"),
        (lambda x: (x @ x) @ x, "matmul.*one matrix product"),
        (lambda x: x.flip(0) @ x, "matmul with flip"),
        (lambda x: x.relu() @ x, "matmul.*factors must be inputs"),
        (lambda x: (x @ x).softmax(-1), "softmax.*must be elementwise"),
        (lambda x: F.dropout(x, 0.5), "dropout.*random"),
        (lambda x: x * x.sum().item(), "item.*host"),
        (lambda x: x if x.sum() > 0 else -x, "bool.*host"),
        (lambda x: x.add_(1), "add.*overwrites an input"),
        (lambda x: x * OUTSIDE, "mul.*no argument"),
        (lambda x: x.double(), "float64"),
        (lambda x: x.max(-1).indices, "indices"),
        (lambda x: x + x[:3], "fails on these tensors"),
        (lambda x: 3, "must return a tensor"),
    ],
)
def test_what_cannot_be_fused_is_named(f, message):
    with pytest.raises(ValueError, match=message):
        kk.fuse(f, torch.randn(8, 8))


def test_bad_arguments():
    x = torch.randn(4, 8)
    with pytest.raises(ValueError, match="example 1 is a float"):
        kk.fuse(swiglu, x, 2.0)
    with pytest.raises(ValueError, match="needs an example"):
        kk.fuse(swiglu)
    fused = kk.fuse(swiglu, x, x)
    with pytest.raises(ValueError, match="takes 2 tensors, not 1"):
        fused(x)
    with pytest.raises(ValueError, match="argument 1 must be a dense tensor"):
        fused(x, 2.0)
    with pytest.raises(ValueError, match="unknown parameter 'tiles'"):
        fused(x, x, schedule={"tiles": 4})
    with pytest.raises(ValueError, match="built for other shapes"):
        kk.build(fused.case(), device="cpu")(x, x[0])


def test_a_rows_extreme_in_either_spelling_with_the_gradient_of_amax():
    x = torch.randn(4, 8).round()  # Ties share the gradient.
    by_max = kk.fuse(lambda x: x - x.max(-1, keepdim=True).values, x)
    assert torch.equal(by_max(x), x - x.amax(-1, keepdim=True))

    def shifted(x):
        return torch.maximum(x - x.amax(-1, keepdim=True), -x.abs())  # Its gradient is masked in place.

    x.requires_grad_()
    torch.testing.assert_close(*(torch.autograd.grad(f(x).square().sum(), x) for f in (kk.fuse(shifted, x), shifted)))


def test_no_gradient_comes_from_an_overwritten_value():
    x = torch.randn(4, 8, requires_grad=True)
    with pytest.raises(ValueError, match="overwrites a value that its gradient needs"):
        kk.fuse(lambda x: x.exp().mul_(3), x)(x).sum().backward()


def test_prepare_compiles_for_every_way_in_which_the_rows_may_lie(device):
    def calls(batch, length):
        return [x.to(device) for x in floats((batch, length, 4), (batch, 1, 4))]

    fused = kk.fuse(lambda x, scale: x * scale - 3, *calls(2, 3))
    assert fused.prepare(M=range(4, 9), device=device, progress=False) > 1
    with compiling() as compiled:
        for x, scale in (calls(1, 7), calls(4, 2), calls(5, 1)):
            torch.testing.assert_close(fused(x, scale), x * scale - 3)
    assert not compiled
    with pytest.raises(ValueError, match="unknown dim 'K'"):
        fused.prepare(K=[1], device=device)
