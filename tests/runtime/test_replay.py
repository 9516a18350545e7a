"""A warm call skips the op's host code, and must still give what the first call with its call id gave."""

import copy
import dataclasses
from fractions import Fraction
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import kernelkit as kk
from kernelkit.app.testing import Probe
from kernelkit.compiler import native
from kernelkit.compiler.launcher import Launcher, sequence, view
from kernelkit.compiler.program import Program
from kernelkit.core.errors import InputError
from kernelkit.kernels.kernel import replayable
from kernelkit.measure.checking.guards import GuardedAllocations
from kernelkit.runtime.replay import call_id


def mlp(x, w1, b1, w2, b2):
    return F.linear(F.linear(x, w1, b1).relu(), w2, b2)


CALLS = {
    "flattened": ("add", [(3, 4, 8), (3, 4, 8)], {}, torch.add),
    "no axes": ("add", [(), ()], {}, torch.add),
    "broadcast": ("axpy", [(4, 8), (8,)], {"alpha": 0.5}, lambda x, y: 0.5 * x + y),
    "rows": ("rmsnorm", [(2, 3, 64), (64,)], {"eps": 0.25}, lambda x, w: F.rms_norm(x, (64,), w, 0.25)),
    "leading axes": ("sum", [(4, 3, 8)], {"dim": 0}, lambda x: x.sum(0)),
    "middle axis, which is copied": ("sum", [(4, 3, 8)], {"dim": 1}, lambda x: x.sum(1)),
    "two launches": ("mlp", [(2, 4, 8), (8, 8), (8,), (8, 8), (8,)], {"activation": "relu"}, mlp),
    "two outputs": ("radix_sort", [(64,), (64,)], {}, lambda keys, values: (keys.sort()[0], values[keys.argsort()])),
    "no bias": ("linear", [(2, 4, 8), (8, 8)], {}, F.linear),
    "swapped": ("gett", [(8, 8), (8, 8)], {"equation": "kn,mk->mn"}, lambda a, b: b @ a),
}


def draw(shape, device, offset=0):
    return torch.randn(torch.Size(shape).numel() + offset, device=device)[offset:].view(shape)


@pytest.mark.parametrize("call", CALLS)
def test_every_call_reads_its_own_tensors(call, device):
    name, shapes, options, reference = CALLS[call]
    op, results = Probe(name).op, []
    same = [draw(shapes[0], device)] * len(shapes) if len(set(shapes)) == 1 else None
    apart = [[draw(shape, device, offset) for shape in shapes] for offset in (0, 0, 4, 1, 1)]
    for tensors in filter(None, [same, *apart, same]):
        results.append((op(*tensors, **options), reference(*tensors)))
    for result, expected in results:
        torch.testing.assert_close(result, expected)


def test_another_option_or_stride_is_another_call_id(device):
    axpy, x, y = kk.op("axpy"), draw((8, 8), device), draw((8, 8), device)
    for _ in range(2):
        for alpha in (2.0, 4.0):
            for other in (y, y.T, y[0], x[0], x[:, :1]):
                assert torch.equal(axpy(x, other, alpha=alpha), alpha * x + other)


@pytest.mark.parametrize(("marked", "expected"), [(True, 1), (False, 3)])
def test_host_code_is_skipped_only_where_the_kernel_allows_it(marked, expected, device):
    def derive(kernel):
        derived = dataclasses.replace(kernel, front=lambda run, x: run(x.view(-1)).view(x.shape))
        return replayable(derived) if marked else derived

    relu = Probe("relu", derive)
    for x in draw((3, 4, 8), device):
        assert torch.equal(relu.op(x), x.relu())
    assert relu.host_runs == expected


def test_a_cache_that_cannot_be_written_still_gives_the_native_calls(tmp_path, monkeypatch):
    (tmp_path / "programs").touch()
    monkeypatch.setenv("KERNELKIT_CACHE", str(tmp_path))
    layouts = native.load.__wrapped__()["layouts"]
    assert layouts(16, 0, torch.ones(4)) == layouts(16, 0, torch.ones(4)) != layouts(16, 0, torch.ones(5))


def test_a_tensor_with_no_memory_is_refused():
    with pytest.raises(ValueError, match="no memory"):
        torch.func.functionalize(kk.op("relu"))(torch.ones(8))


def test_a_warm_call_still_validates(device):
    logits, labels = draw((4, 8), device), torch.zeros(4, dtype=torch.int64, device=device)
    for _ in range(2):
        kk.op("cross_entropy")(logits, labels)
    with pytest.raises(InputError, match="4 of the labels are out of the range"):
        kk.op("cross_entropy")(logits, labels + 8)
    for _ in range(40):
        kk.op("gather")(logits, labels)
    labels[2] = 4
    with pytest.raises(InputError, match=r"index\[2\] is out of the range"):
        kk.op("gather")(logits, labels)


def launcher_of(function):
    return Launcher(function, torch.device("cpu"), mock.Mock(Program))


def test_a_sequence_passes_the_views_and_scalars_that_were_bound():
    seen, words = [], torch.arange(8, dtype=torch.int32)
    note = launcher_of(lambda *args: seen.append([getattr(a, "tolist", lambda a=a: a)() for a in args]))
    transposed, wide = torch.empty(2, 4, dtype=torch.int32)[:, :2].T, torch.empty((), dtype=torch.int64)
    run = sequence(
        [(note, [view(transposed, 2, 4), 2**40, 0.5]), (note, [view(wide, 2, 8), view(torch.empty(2), 0, 0)])]
    )
    run(torch.ones(2, 3), None, words)
    assert seen == [[[[1, 5], [2, 6]], 2**40, 0.5], [2 + (3 << 32), [1.0, 1.0]]]


def test_a_call_that_interrupts_another_leaves_it_its_own_tensors(device):
    """As a finalizer, a signal handler or a debugger may, between the look-up and the launch."""
    probe, (x, other) = Probe("relu"), draw((2, 8), device)
    relu = probe.op
    relu(x)
    seen = probe.dispatcher.seen(call_id((x,), None, {}))
    repeat = seen.replay
    seen.replay = lambda tensors: (kk.op("neg")(other), repeat(tensors))[1]
    for _ in range(2):
        assert torch.equal(relu(x), x.relu())


def test_memory_that_outlives_a_call_is_not_taken_for_scratch(device):
    table = draw((8,), device)
    relu = Probe(
        "relu", lambda k: replayable(dataclasses.replace(k, front=lambda run, x: kk.op("add")(run(x), table)))
    ).op
    for x in draw((3, 8), device):
        assert torch.equal(relu(x), x.relu() + table)


def test_an_op_that_calls_warm_ops_repeats_their_launches_too(device):
    for _ in range(2):  # The second time, gett has replays of its own.
        chain = Probe("contraction_trinary")
        for a, b, c in draw((3, 3, 8, 8), device):
            torch.testing.assert_close(chain.op(a, b, c, equation="km,kl,ln->mn"), a.T @ b @ c)
            kk.op("gett")(kk.op("gett")(a, b, equation="km,kl->ml"), c, equation="ml,ln->mn")
        assert chain.host_runs == 1


THEIR_GETT = """
import kernelkit as kk

def adapter(run, a, b, c, equation):
    return kk.op("identity")(a @ b)

GETT = kk.Kernel(lambda: lambda a, b: (a @ b).add_(0), [{}], {}, adapter=adapter)
"""


@pytest.mark.parametrize("equation", ["", "mk,kl,ln->mn"])
def test_an_op_is_not_replayed_around_a_users_host_code(equation, project):
    """The user's gett computes on the host. With no equation it is a stage, and with one it is called as an op."""
    spec = kk.op("gett").spec.path.read_text().replace("kernelkit.kernels.gemm.contraction:", "kernels/mine.py:")
    project({"specs/contraction/gett.yaml": spec, "kernels/mine.py": THEIR_GETT})
    for a, b, c in torch.randn(3, 3, 12, 12):
        torch.testing.assert_close(kk.op("contraction_trinary")(a, b, c, equation=equation), a @ b @ c)
    assert kk.op("gett").spec.path.is_relative_to(Path.cwd())


@pytest.mark.parametrize("error", [KeyboardInterrupt, TimeoutError, InputError])
def test_what_interrupts_a_cpu_program_keeps_its_type(error):
    def interrupted(x):
        raise error("stop")

    with pytest.raises(error, match="stop"):
        sequence([(launcher_of(interrupted), [view(torch.empty(2), 0, 0)])])(torch.ones(2))


@pytest.mark.parametrize("name", ["prefix_sum", "radix_sort", "batched_inverse"])
def test_a_subclass_gives_a_plain_tensor_every_time(name):
    op, (x,) = Probe(name).op, kk.op(name).case().inputs("cpu")
    x = x.as_subclass(type("Mine", (torch.Tensor,), {}))
    assert [type(op(x)) for _ in range(2)] == [torch.Tensor] * 2


def test_a_lazily_conjugated_view_is_another_call_id(device):
    for z in torch.randn(2, 8, dtype=torch.complex64, device=device):
        assert torch.equal(kk.op("conj")(z), z.conj_physical())
        assert torch.equal(kk.op("conj")(z.conj()), z)


def test_the_check_neither_prevents_a_replay_nor_loses_sight_of_its_memory(device):
    probe, x = Probe("sum"), draw((64, 8), device)
    op = probe.op
    with GuardedAllocations():
        op(x, dim=0)
    expected, host_runs = op(x, dim=0), probe.host_runs
    with GuardedAllocations() as allocations:
        result = op(x, dim=0)
    output, scratch = allocations.made
    assert result is output.tensor and torch.equal(result, expected) and scratch.intact
    assert probe.host_runs == host_runs


def test_a_torch_without_the_direct_allocator_is_served(device, monkeypatch):
    monkeypatch.delattr(torch._C._dynamo.guards, f"_empty_strided_{device}")
    relu = Probe("relu").op
    for x in draw((2, 8), device):
        assert torch.equal(relu(x), x.relu())


def test_options_share_a_call_id_only_if_they_agree_in_type_and_value():
    values = [0, 0.0, -0.0, False, None, "0", [0], (0,), [0, 1], np.int8(-1), np.uint8(255), Fraction(1), lambda: 0]
    assert len({call_id((), None, {"alpha": value}) for value in [*values, *copy.deepcopy(values)]}) == len(values)


def test_calls_share_a_call_id_only_if_their_tensors_lie_alike():
    x, y = torch.ones(2, 64), torch.ones(2, 64)
    shifted, wide = torch.ones(129)[1:].view(2, 64), torch.ones(2, 128)[:, :64]
    calls = [(x, y), (x, x), (x, None), (None, x), (x,), (x, y.int()), (x, y.view(64, 2)), (x, shifted), (x, wide)]
    assert len({call_id(tensors, None, {}) for tensors in calls}) == len(calls)
    assert call_id((x, y), None, {}) == call_id((y, x), None, {})
    with pytest.raises(TypeError, match="expected a tensor"):
        call_id((SimpleNamespace(is_neg=bool),), None, {})
