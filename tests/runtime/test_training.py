"""What a training loop asks of the ops: autocast, checkpointing, torch.compile and torch's own checks."""

from functools import partial

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

import kernelkit as kk
from kernelkit.spec import registry


def drawn(name, device, dtype=None):
    case = kk.op(name).spec.cases("ci", dtype)[-1]
    return case, [x.requires_grad_(x.is_floating_point()) for x in case.inputs(device)]


def model(x, w, labels):
    """At the sizes of the ops' own cases, whose programs are in the cache."""
    normed, total = kk.op("add_rmsnorm")(x, kk.op("gelu")(x), w)
    return kk.op("cross_entropy")(kk.op("swiglu")(normed, total), labels).sum()


def gradients(function, device):
    x, labels = kk.op("cross_entropy").case().inputs(device)
    leaves = [x.requires_grad_(), x[0].detach().clone().requires_grad_()]
    return torch.autograd.grad(function(*leaves, labels), leaves)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda f: lambda *inputs: checkpoint(f, *inputs, use_reentrant=False),
        lambda f: torch.compile(f, fullgraph=True, backend="aot_eager"),
    ],
    ids=["checkpointed", "compiled"],
)
def test_the_gradients_are_the_same(wrap, device):
    torch.testing.assert_close(gradients(wrap(model), device), gradients(model, device), rtol=0, atol=0)


@pytest.mark.parametrize("name", ["linear", "attention", "layernorm", "gather", "linear_cross_entropy"])
def test_a_backward_pass_reaches_no_pytorch_compute(name, device):
    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if not func.is_view and "empty" not in func.__name__:
                seen.append(func.__name__)
            return func(*args, **(kwargs or {}))

    case, inputs = drawn(name, device)
    for _ in ("first", "warm"):
        y, seen = -kk.op(name)(*inputs, **case.options), []  # Its negation shows that the recorder is listening.
        dy = torch.ones_like(y)
        with Recorder():
            torch.autograd.grad(y, [x for x in inputs if x.requires_grad], dy)
        assert seen == ["neg.default"]


def test_a_result_may_be_changed_in_place():
    x = torch.ones(3, 5, 7, requires_grad=True)
    kk.op("add")(x, x).mul_(3).sum().backward()
    assert torch.equal(x.grad, torch.full_like(x, 6))


def test_a_second_derivative_of_an_op_raises():
    x = torch.randn(9, requires_grad=True)
    (first,) = torch.autograd.grad(kk.op("gelu")(x).sum(), x, create_graph=True)
    with pytest.raises(RuntimeError, match="gelu has no second derivative"):
        first.sum().backward()


def test_a_second_backward_pass_through_the_fused_loss(device):
    _, (x, w, labels) = drawn("linear_cross_entropy", device)
    loss = 3 * kk.op("linear_cross_entropy")(x, w, labels)
    first, second = (torch.autograd.grad(loss, [x, w], retain_graph=True) for _ in range(2))
    torch.testing.assert_close(first, second)


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize(
    ("name", "dtypes"),
    [("matmul", ["float32", "float32"]), ("add", ["bfloat16", "float32"]), ("cross_entropy", ["bfloat16"]),
     ("softmax", ["bfloat16"])],
)  # fmt: skip
def test_autocast_gives_the_dtype_that_torch_gives(name, dtypes, compiled, device, request):
    # Or cuBLAS may add up the parts of a split K in bfloat16.
    cublas, setting = torch.backends.cuda.matmul, "allow_bf16_reduced_precision_reduction"
    request.addfinalizer(partial(setattr, cublas, setting, getattr(cublas, setting)))
    setattr(cublas, setting, False)
    op = kk.op(name)
    case = op.cases("ci")[-1]
    inputs = list(case.inputs(device))
    inputs[: len(dtypes)] = [x.to(getattr(torch, dtype)) for x, dtype in zip(inputs, dtypes, strict=False)]
    torch.compiler.reset()
    function = torch.compile(lambda *x: op(*x), fullgraph=True, backend="aot_eager") if compiled else op
    with torch.autocast(device, torch.bfloat16):
        ours, theirs = function(*inputs), case.reference(*inputs)
    torch.testing.assert_close(ours, theirs, rtol=2e-2, atol=2e-2)


@pytest.mark.parametrize("name", ["attention_varlen", "attention_paged", "grouped_matmul"])
def test_autocast_lowers_the_products_over_ragged_batches(name):
    inputs = kk.op(name).case("float32").inputs("cpu")
    with FakeTensorMode() as mode, torch.autocast("cpu", torch.bfloat16):
        assert kk.op(name)(*map(mode.from_tensor, inputs)).dtype == torch.bfloat16


@pytest.mark.parametrize(
    "spec", [spec for spec in registry.specs().values() if spec.op.status == "implemented"], ids=lambda spec: spec.name
)
def test_opcheck(spec):
    """Only three ops are differentiated here, since that traces and runs each pass several times."""
    op = kk.op(spec.name)
    case, inputs = drawn(spec.name, "cpu")
    tensors = {operand.name: x for operand, x in zip(case.operands, inputs, strict=True)}
    options = case.options | ({"dtype": case.dtype} if spec.takes_dtype else {})
    with Calls() as calls:
        op.live.registered(tuple(tensors.get(name) for name in spec.inputs), None, options)
    checks = ["test_schema", "test_autograd_registration", "test_faketensor"]
    if any(x.element_size() == 1 and x.is_floating_point() for x in inputs):
        checks.remove("test_schema")  # torch cannot compare FP8 tensors there.
    if spec.name in ("attention", "add_rmsnorm", "linear_cross_entropy"):
        checks.append("test_aot_dispatch_dynamic")
    assert set(torch.library.opcheck(*calls.first, test_utils=checks).values()) == {"SUCCESS"}


@pytest.mark.parametrize("name", ["batched_cholesky_solve", "grid_neighbor_count", "quantize_fp8", "top_k_smallest"])
def test_a_reference_that_needs_values_or_sizes_still_gives_shapes(name):
    case = kk.op(name).cases("ci")[-1]
    inputs, function = case.inputs("cpu"), kk.op(name).for_case(case)
    graph = make_fx(lambda *x: function(*x), tracing_mode="symbolic")(*inputs).graph
    fakes = tree_leaves(next(node.meta["val"] for node in graph.nodes if "kernelkit" in str(node.target)))
    assert [(y.shape, y.dtype) for y in fakes] == [(y.shape, y.dtype) for y in tree_leaves(case.reference(*inputs))]


class Calls(torch.overrides.TorchFunctionMode):
    first = None

    def __torch_function__(self, func, types, args=(), kwargs=None):
        self.first = self.first or (func, args)
        return func(*args, **(kwargs or {}))
