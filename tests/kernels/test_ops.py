"""Every op, from its spec: `pytest -m softmax` or `-m normalization` selects one op or one family."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import kernelkit as kk
from kernelkit.app.testing import Probe
from kernelkit.core.hardware import load_hardware
from kernelkit.core.targets import target_of
from kernelkit.kernels.kernel import load_kernel
from kernelkit.measure.checking import as_function
from kernelkit.measure.checking.truth import as_outputs
from kernelkit.runtime.candidates import candidate
from kernelkit.spec import registry

SPECS = [spec for spec in registry.specs().values() if spec.op.status == "implemented"]

SPILL_BYTES = {"prefix_sum": 16, "radix_sort": 64, "cross_entropy_backward": 4}
"""These defaults give up a few registers so that one more block fits an SM."""


def each(values=lambda spec: [()]):
    return [
        pytest.param(
            spec,
            *value,
            id="-".join([spec.name, *value]),
            marks=[getattr(pytest.mark, n) for n in (spec.name, spec.family)],
        )
        for spec in SPECS
        for value in values(spec)
    ]


def having(capability):
    return each(lambda spec: [()] * (capability in spec.op.capabilities))


def first_case(spec, device):
    case = spec.cases("ci")[0]
    return case, as_function(kk.op(spec.name), case, torch.device(device))


@pytest.mark.parametrize(("spec", "dtype"), each(lambda spec: [(dtype,) for dtype in spec.op.dtypes]))
def test_op_passes_the_check(spec, dtype, device):
    """Every `ci` case in the dtype that it names, and the last, most awkward one in every dtype.

    On a GPU, 16 bits take other programs, so there every case runs in bfloat16 too.
    """
    cases = spec.cases("ci")
    recast = [
        spec.case(dtype, params=[operand.name for operand in case.operands], **case.dims, **case.options)
        for case in (cases if (device, dtype) == ("cuda", "bfloat16") else cases[-1:])
    ]
    for case in {case.id: case for case in [*cases, *recast] if case.dtype == dtype}.values():
        verdict = kk.check(kk.op(spec.name), case, device=device)
        assert verdict, f"{case.id}: {verdict}"


@pytest.mark.parametrize("spec", each())
def test_a_cases_inputs_lead_back_to_its_key(spec, device):
    op = kk.op(spec.name)
    for case in (case for category in spec.categories for case in spec.cases(category)):
        assert op.explain(case, device=device).key == case.key
    for case in spec.cases("ci"):
        tensors = {operand.name: x for operand, x in zip(case.operands, case.inputs(device), strict=True)}
        dtype = {"dtype": case.dtype} if spec.takes_dtype else {}
        assert op.explain(**tensors, **case.options, **dtype).key == case.key


@pytest.mark.parametrize("spec", each())
def test_a_call_builds_no_case(spec, monkeypatch):
    case = spec.cases("ci")[0]
    function, inputs = as_function(Probe(spec.name).op, case, torch.device("cpu")), case.inputs("cpu")
    monkeypatch.setattr(type(case), "__init__", lambda *_, **__: pytest.fail("a case was built"))
    assert as_outputs(function(*inputs))


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.computing = set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        name = func.overloadpacket.__name__
        if not func.is_view and "empty" not in name and name != "_local_scalar_dense":
            self.computing.add(name)
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize("spec", each())
def test_op_reaches_no_pytorch_compute(spec, device):
    case, function = first_case(spec, device)
    inputs = case.inputs(device)
    strided = [torch.stack([x, x], -1)[..., 0] for x in inputs]
    one = torch.ones(1, device=device)
    with Recorder() as ours:
        results = function(*inputs), function(*strided)
    with Recorder() as theirs:
        one + one
    assert (ours.computing, theirs.computing) == (set(), {"add"})
    torch.testing.assert_close(*results, equal_nan=True)


@pytest.mark.parametrize("spec", each(lambda spec: [()] * (spec.family != "compaction")))
def test_warm_calls_skip_the_host_code_and_give_the_same(spec, device, monkeypatch):
    """A compaction's host code cuts its result to length."""
    case = spec.cases("ci")[-1]
    probe, inputs, fresh = Probe(spec.name), case.inputs(device), case.inputs(device, seed=1)
    function = as_function(probe.op, case, torch.device(device))
    expected = function(*fresh)
    function(*inputs)
    for x, values in zip(inputs, fresh, strict=True):
        x.copy_(values)
    exact = {"rtol": 0, "atol": 0} if spec.op.deterministic else {}
    torch.testing.assert_close(function(*inputs), expected, equal_nan=True, **exact)
    assert probe.host_runs == 1


@pytest.mark.parametrize("spec", having("torch_compile_fullgraph"))
def test_op_compiles_into_one_graph(spec, device):
    case, function = first_case(spec, device)
    inputs = case.inputs(device)
    torch.compiler.reset()
    compiled = torch.compile(lambda *args: function(*args), fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(*inputs), function(*inputs), equal_nan=True)


@pytest.mark.gpu
@pytest.mark.parametrize("spec", having("cuda_graph"))
def test_op_is_captured_and_replayed(spec):
    case, function = first_case(spec, "cuda")
    inputs, fresh = case.inputs("cuda"), case.inputs("cuda", seed=1)
    expected = function(*fresh)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        outputs = function(*inputs)
    for x, values in zip(inputs, fresh, strict=True):
        x.copy_(values)
    graph.replay()
    torch.testing.assert_close(as_outputs(outputs), as_outputs(expected), equal_nan=True)


def compile_default(case, hardware):
    target = target_of(load_hardware(hardware))
    chosen = candidate(case, None, target)
    return [program.build(target) for program in chosen.trace(chosen.default())[1]]


def first_of_its_program(spec):
    """Ops that differ only in what they plug into one factory count once, and those made of other ops not at all."""
    if any(load_kernel(entry).stages for entry in spec.op.kernel_map.values()):
        return False

    def factories(other):
        kernels = map(load_kernel, other.op.kernel_map.values())
        return [getattr(kernel.factory, "func", kernel.factory) for kernel in kernels]

    return next(other for other in SPECS if factories(other) == factories(spec)) is spec


@pytest.mark.nvcc
@pytest.mark.parametrize("spec", each(lambda spec: [()] * first_of_its_program(spec)))
def test_program_compiles_for_hopper(spec):
    artifacts = compile_default(spec.cases("bench-gpu")[0], "h100")
    assert artifacts
    assert all(".target sm_90a" in artifact.ptx.read_text() for artifact in artifacts)
    spilled = max(launch.spill_bytes for artifact in artifacts for launch in artifact.launches)
    assert spilled <= SPILL_BYTES.get(spec.name, 0)


@pytest.mark.nvcc
def test_a_gather_of_bfloat16_compiles():
    case = kk.op("linear_int4").case("bfloat16", M=19, K=216, N=67, group=24)
    assert "__pack_bfloat162" in compile_default(case, "h100")[0].source.read_text()


@pytest.mark.nvcc
@pytest.mark.parametrize("hardware", ["t4", "a100", "rtx4090"])
@pytest.mark.parametrize("spec", each(lambda spec: [()] * (spec.op.unit == "tensor" and first_of_its_program(spec))))
def test_tensor_core_default_fits_older_cards(spec, hardware):
    if "float16" not in spec.op.dtypes:
        pytest.skip("its dtype needs a later card")
    artifacts = compile_default(spec.case("float16", category="bench-gpu"), hardware)
    assert any("mma.sync" in artifact.ptx.read_text() for artifact in artifacts)
    limit = load_hardware(hardware).shared_bytes_per_block
    assert all(launch.shared_bytes <= limit for artifact in artifacts for launch in artifact.launches)


@pytest.mark.parametrize("spec", each(lambda spec: [()] * (spec.op.flop == 0)))
def test_an_op_with_no_flops_has_a_natural_rate(spec):
    assert all(case.rate[1] > 0 for case in spec.cases("bench-gpu"))


def test_a_sort_is_timed_in_keys_a_second():
    row = kk.bench(None, kk.op("radix_sort").case(N=4096), baselines=[], reps=3, device="cpu").iloc[0]
    assert (row["item_name"], row["items_per_s"]) == ("keys", pytest.approx(4096e6 / row["time_us"]))
