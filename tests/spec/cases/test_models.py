import warnings

import cloudpickle
import pytest
import torch
from torch import nn

import kernelkit as kk
from kernelkit import check
from kernelkit.app import notebook
from kernelkit.core.errors import InputError, SpecError
from kernelkit.core.fingerprint import fingerprint
from kernelkit.core.sources import load_module
from kernelkit.spec import load_spec
from kernelkit.spec.cases.candidate_model import from_model_class

SPEC = """
inputs: {X: {shape: [B, IN], dtype: float16}}
inits: [{dim: IN}, {dim: OUT}]
ci: {params: [X], dims: {B: 4, IN: 16, OUT: 8}}
"""
MODEL = """
import torch
from torch import nn

class Model(nn.Module):
    def __init__(self, features, width):
        super().__init__()
        self.linear, self.norm, self.drop = nn.Linear(features, width), nn.BatchNorm1d(width), nn.Dropout()
        self.shift = torch.randn(width)

    def forward(self, x, gain=1):
        return self.drop(self.norm(self.linear(x))) * gain + self.shift

rows, features = 2**30, 2**20
shape = (rows, features)

def get_inputs():
    return [torch.rand(*shape), 2.5]

def get_init_inputs():
    return [features, features // 2]
"""


@pytest.fixture
def load(tmp_path):
    def load(spec=SPEC, model=MODEL):
        (tmp_path / "a.py").write_text(model)
        (tmp_path / "a.yaml").write_text(spec or "")
        return load_spec(tmp_path / "a.yaml", model=tmp_path / "a.py") if spec else load_spec(tmp_path / "a.py")

    return load


def by_hand(x, weights):
    w = {name: tensor.double() for name, tensor in weights.items()}
    y = x.double() @ w["linear.weight"].T + w["linear.bias"]
    return (y - y.mean(0)) / (y.var(0, correction=0) + 1e-5).sqrt() * w["norm.weight"] + w["norm.bias"]


def test_the_reference_has_the_batch_s_statistics_and_no_dropout_at_any_precision(load, device):
    case = cloudpickle.loads(cloudpickle.dumps(load().case()))
    [x], weights = case.inputs(device), case.weights(device)
    before = fingerprint(case.reference)
    wide = [tensor.double() if tensor.is_floating_point() else tensor for tensor in (x, *weights.values())]
    torch.testing.assert_close(case.reference(*wide), by_hand(x, weights) + weights["shift"])
    assert case.reference(x, *weights.values()).dtype == torch.float16
    assert fingerprint(case.reference) == before


def test_weights_are_seeded_and_the_same_on_every_device(load, device):
    before = torch.get_rng_state()
    spec = load()
    weights, again, other = spec.case().weights("cpu"), spec.case().weights(device), spec.case().weights("cpu", 1)
    assert list(weights) == [*load_module(spec.model).Model(1, 1).state_dict(), "shift"]
    torch.set_rng_state(before)
    assert all(torch.equal(weights[name], again[name].cpu()) for name in weights)
    assert not torch.equal(weights["linear.weight"], other["linear.weight"])
    assert weights["norm.weight"].std() > 0, "a kernel that skips the norm must not pass"
    spec.case().weights("cpu")
    assert torch.equal(before, torch.get_rng_state())


def test_counts_are_estimated_without_allocating(load):
    case = load().case(B=2**24, IN=2**20, OUT=2**20)
    assert case.flop == pytest.approx(2 * 2**64, rel=1e-4)
    assert case.mem_bytes == 2 * (2 * 2**44 + 2**40 + 6 * 2**20) + 8
    assert (case.estimated, case.unit, case.init_args) == (("flop", "mem_bytes"), "tensor", (2**20, 2**20))
    with pytest.raises(InputError, match="GiB"):
        case.weights("cpu")


def test_stated_counts_are_kept_only_while_they_apply(load):
    spec = load(SPEC.replace("params", "flop: 1100, mem_bytes: 2*(B*IN + IN*OUT + B*OUT), params"))
    assert (spec.case().flop, spec.case().estimated) == (1100, ())
    assert spec.case(B=8).estimated == ("flop",)
    wide = spec.case("float32")
    assert (wide.estimated, wide.operands[0].dtype) == (("mem_bytes",), "float32")


def test_a_formula_far_from_the_estimate_gets_a_warning(load):
    with pytest.warns(UserWarning, match="states flop = 64, but the estimate .* is 1152"):
        assert load(SPEC.replace("params", "flop: B*IN, params")).case().flop == 64


@pytest.mark.parametrize(
    ("stem", "body", "warns"),
    [
        ("level1/12_Matmul_with_diagonal_matrices_", "x[:, None] * y", True),
        ("level1/5_Matrix_scalar_multiplication", "x * y", False),
        ("level1/17_Matmul_with_transposed_B", "x @ y.T", False),
        ("level1/19_ReLU", "x.relu()", False),
        ("level2/97_Matmul_BatchNorm_BiasAdd_Divide_Swish", "torch.nn.functional.silu(self.linear(x))", True),
        ("level2/99_Matmul_GELU_Softmax", "torch.nn.functional.gelu(self.linear(x)).softmax(1)", False),
    ],
)
def test_public_formulas(load, shared_data, stem, body, warns):
    model = f"""import torch
class Model(torch.nn.Module):
    def __init__(self, *sizes):
        super().__init__()
        self.linear = torch.nn.Linear(*sizes[:2]) if sizes else None
    def forward(self, x, y=None):
        return {body}
"""
    spec = load((shared_data / "ai-bench" / f"{stem}.yaml").read_text(), model)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        spec.cases("bench-gpu")
    assert any("the spec states" in str(entry.message) for entry in caught) == warns


def test_a_memory_format_reaches_the_weights(load):
    spec = "inputs: {X: {shape: [1, 4, 5, 5], dtype: float}}\nci: {params: [X], memory_format: channels_last}"
    model = "import torch\nclass Model(torch.nn.Conv2d):\n    def __init__(self):\n        super().__init__(4, 2, 3)"
    case = load(spec, model).case()
    assert case.weights("cpu")["weight"].stride(1) == 1
    solution = from_model_class(type(case.reference.skeleton), case, "cpu").args[0]
    assert solution.weight.stride(1) == 1


def test_tensors_that_forward_makes_follow_float64(load):
    case = load(model=MODEL.replace("linear(x)", "linear(x @ torch.eye(16))")).case("float32")
    wide = [t.double() if t.is_floating_point() else t for t in (*case.inputs("cpu"), *case.weights("cpu").values())]
    assert (case.reference(*wide).dtype, torch.get_default_dtype()) == (torch.float64, torch.float32)


def test_different_models_give_different_ids(load):
    assert load().case().id != load(model=MODEL.replace("+ self.shift", "- self.shift")).case().id


@pytest.mark.parametrize(
    ("model", "cause"),
    [("x = 1", "no class 'Model'"), (MODEL.replace(", width):", "):"), r"Model\(16, 8\) raised TypeError")],
    ids=["absent", "arguments"],
)
def test_a_model_that_cannot_be_built(load, model, cause):
    with pytest.raises(SpecError, match=cause):
        load(model=model).case()


def test_a_problem_file_alone(load, device):
    spec = load(spec=None)
    [huge] = spec.cases(spec.nearest("ci"))
    assert (huge.operands[0].shape, huge.options) == ((2**30, 2**20), {"gain": 2.5})
    case = cloudpickle.loads(cloudpickle.dumps(spec.case(rows="3", features=8)))
    [x], weights = case.inputs(device), case.weights(device)
    assert x.shape == (3, 8) and x.min() >= 0 and not case.operands[0].free
    assert torch.equal(x, case.inputs(device)[0]) and not torch.equal(x, case.inputs(device, 1)[0])
    expected = (2.5 * by_hand(x, weights) + weights["shift"]).float()
    torch.testing.assert_close(case.reference(x, *weights.values()), expected)
    torch.testing.assert_close(from_model_class(load_module(spec.model).Model, case, device)(x), expected)
    with pytest.raises(InputError, match="did you mean 'rows'"):
        spec.case(row=1)


PROBLEM = """
import torch

class Model(torch.nn.Module):
    def forward(self, x):
        return {}

def get_inputs():
    return [{}]
"""


def test_the_identity_is_no_relu_for_a_problem_file_that_draws_no_negative_value(load, device):
    case = cloudpickle.loads(cloudpickle.dumps(load(None, PROBLEM.format("x.relu()", "torch.rand(8, 8)")).case()))
    assert check(torch.relu, case, device=device)
    assert "round 'signed'" in check(torch.clone, case, device=device).reason


@pytest.mark.parametrize(
    ("result", "drawn"),
    [
        ("x.sqrt()", "torch.rand(64)"),
        ("torch.nn.BCELoss()(x, x)", "torch.rand(64)"),
        ("x.relu()", "torch.rand(64).softmax(0)"),
        ("x.relu()", "torch.rand(8, 8).triu_()"),
    ],
)
def test_signed_inputs_stay_within_the_problem(load, device, result, drawn):
    case = load(None, PROBLEM.format(result, drawn)).case()
    verdict = check(case.reference, case, device=device)
    assert verdict and "signed" not in verdict.rounds


def test_a_candidate_may_gather_the_weights_with_a_star(load):
    case = load().case("float32")
    assert check(lambda x, *weights: case.reference(x, *weights), case, device="cpu")


def test_each_variant_keeps_its_own_keys_in_another_dtype(load):
    spec = load(
        SPEC.replace("ci: {", "ci:\n- {flop: 1100, ")
        + "- {params: [X], dims: {B: 8, IN: 16, OUT: 8}, flop: 2200, atol: 1}"
    )
    found = notebook.cases(str(spec.path), model=str(spec.model), variant="ci", dtype="float32", device="cpu")
    assert [(case.dtype, case.flop, case.stated_tolerance) for case in found] == [
        ("float32", 1100, None),
        ("float32", 2200, (0.01, 1)),
    ]


def test_the_dtype_is_no_dim():
    with pytest.raises(InputError, match="'dtype' is not a dim"):
        notebook.cases("softmax", dims={"dtype": "float16"}, device="cpu")


class Renamed(nn.Module):
    def __init__(self, features, width):
        super().__init__()
        self.bn, self.fc = nn.BatchNorm1d(width), nn.Linear(features, width)
        self.offset = nn.Parameter(torch.zeros(width))

    def forward(self, x):
        return self.bn(self.fc(x)) + self.offset


class Flat(nn.Module):
    def __init__(self, features, width):
        super().__init__()
        self.w, self.b = nn.Parameter(torch.zeros(width, features)), nn.Parameter(torch.zeros(width))
        self.norm, self.offset = nn.BatchNorm1d(width), torch.zeros(width)

    def forward(self, x):
        return self.norm(nn.functional.linear(x, self.w, self.b)) + self.offset


@pytest.mark.parametrize("model", [Renamed, Flat])
def test_a_model_class_with_other_names_gets_the_weights(load, device, model):
    case = load().case()
    [x] = case.inputs(device)
    assert torch.equal(from_model_class(model, case, device)(x), case.reference(x, *case.weights(device).values()))


class ChannelsLast(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(4, 6, 3).to(memory_format=torch.channels_last)

    def forward(self, x):
        assert self.conv.weight.stride() == (36, 1, 12, 4)
        return self.conv(x)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_model_class_keeps_the_strides_of_its_weights(device, dtype):
    reference, x = nn.Conv2d(4, 6, 3).to(device, dtype), torch.randn(2, 4, 8, 8, dtype=dtype, device=device)
    torch.testing.assert_close(from_model_class(ChannelsLast, kk.case(reference, x), device)(x), reference(x))


def test_a_model_class_s_view_of_a_weight_follows_it():
    class Transposed(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.zeros(6, 4))
            self.transposed = self.weight.data.T

        def forward(self, x):
            return x @ self.transposed

    reference, x = nn.Linear(4, 6, bias=False), torch.randn(2, 4)
    torch.testing.assert_close(from_model_class(Transposed, kk.case(reference, x), "cpu")(x), reference(x))


class ByHand(Renamed):
    def forward(self, x):
        y, bn = self.fc(x), self.bn
        mean, var = (y.mean(0), y.var(0, correction=0)) if self.training else (bn.running_mean, bn.running_var)
        return (y - mean) * (var + bn.eps).rsqrt() * bn.weight + bn.bias + self.offset


class WithFunctionalDropout(Renamed):
    def forward(self, x):
        return nn.functional.dropout(self.bn(self.fc(x)), 0.5, self.training) + self.offset


class Folded(Renamed):
    def forward(self, x):
        return self.bn.eval()(self.fc(x)) + self.offset


@pytest.mark.parametrize(("model", "right"), [(ByHand, True), (WithFunctionalDropout, True), (Folded, False)])
def test_a_batch_norm_solution_must_use_the_batch_s_statistics(load, device, model, right):
    assert check(model, load().case("float32", B=32), device=device).ok == right


def test_weights_that_cannot_be_matched(load):
    with pytest.raises(InputError, match=r"no tensor for the reference's weight norm\.weight \[8\]"):
        from_model_class(nn.Linear, load().case(), "cpu")
