import ctypes
import runpy
import time
from pathlib import Path

import pytest
import tilelang.language as T
import torch

import kernelkit as kk
from kernelkit.core.errors import InputError, MachineFault
from kernelkit.tuning.fuzzing.sanitizer import Sanitizer, find_sanitizer
from kernelkit.tuning.fuzzing.trials import draw

PLANTED = runpy.run_path(str(Path(__file__).parents[3] / "benchmarks" / "planted_bugs.py"))["planted"]
PATIENT = {"seconds": 600, "timeout": 120}
"""So that a busy machine changes no result. The budgets of trials end these runs."""


@pytest.fixture(scope="module")
def case():
    return kk.case(lambda x: 2 * x, torch.randn(8, 64), axes=["M N"], name="double")


def reproduced(found):
    exec(found.code, scope := {})
    return scope["verdict"]


def failing_where(condition, then=lambda x: 3 * x):
    return lambda M, N, tile=16: then if condition(M, N, tile) else lambda x: 2 * x


@pytest.mark.parametrize(("bug", "dims"), [("store past the end", {"N": 1}), ("unmasked softmax", {"M": 1, "N": 1})])
def test_a_planted_bug_is_found_shrunk_and_reproduced(bug, dims):
    case, factory, space = PLANTED()[bug]
    found = kk.fuzz(case, factory, space, fixed={"bug": bug}, budget=20, device="cpu", **PATIENT)
    assert found.table["status"][0] == "ok"
    assert not found and found.case.dims == dims
    assert reproduced(found).reason == found.reason == found.verdict.reason
    assert kk.fuzz(case, factory, space, budget=3, device="cpu", **PATIENT)


def test_a_failure_shrinks_to_its_least_sizes_and_keeps_its_schedule(case):
    factory = failing_where(lambda M, N, tile: tile == 32 and 2 * tile < N and M > 1)
    found = kk.fuzz(case, factory, {"tile": [16, 32]}, budget=50, device="cpu", **PATIENT)
    assert (found.case.dims, found.schedule, found.layouts) == ({"M": 2, "N": 65}, {"tile": 32}, {})
    assert not reproduced(found)
    assert "M=2,N=65" in repr(found) and "<pre" in found._repr_html_()


def test_a_misread_view_is_found_but_a_refused_one_is_not(case):
    def reading(how):
        return lambda x: 2 * (x.view(-1).view(x.shape) if how == "view" else x.as_strided(x.shape, (x.shape[1], 1)))

    found = kk.fuzz(case, reading, {"how": ["as it lies"]}, budget=30, device="cpu", **PATIENT)
    assert list(found.layouts) == ["x"] and max(found.case.dims.values()) == 2
    assert not reproduced(found)
    refusing = kk.fuzz(case, reading, {"how": ["view"]}, budget=30, device="cpu", **PATIENT)
    assert refusing and set(refusing.table["status"]) == {"ok", "refused"}


def test_a_size_that_is_refused_is_no_failure_and_a_seed_gives_the_same_trials(case):
    def whole_tiles(M, N, tile):
        assert N % tile == 0

        def run(x):
            if M == 1:
                raise ValueError("needs two rows")
            return 2 * x

        return run

    def table(**settings):
        found = kk.fuzz(case, whole_tiles, {"tile": [4]}, budget=40, device="cpu", **PATIENT, **settings)
        assert found and repr(found).startswith("nothing found in 40 trials")
        return found.table

    first = table(workers=1)
    assert set(first["status"]) == {"ok", "refused"}
    assert first.equals(table(workers=3)) and not first.equals(table(seed=1))


@pytest.mark.parametrize(
    ("fault", "status", "cause"),
    [
        (lambda x: ctypes.string_at(0), "crashed", "SIGSEGV"),
        (lambda x: x[100], "crashed", "IndexError"),
        (lambda x: time.sleep(600), "timeout", "no result after"),
    ],
    ids=["segfault", "error", "hang"],
)
def test_a_crash_or_a_hang_is_a_finding(case, fault, status, cause):
    factory, timeout = failing_where(lambda M, N, tile: M == 1, fault), 2 if status == "timeout" else 120
    found = kk.fuzz(case, factory, dims={"M": [1, 8]}, layouts=False, device="cpu", seconds=600, timeout=timeout)
    assert (found.status, found.case.dims) == (status, {"M": 1, "N": 64})
    assert cause in found.reason


def test_sizes_stay_within_those_that_are_allowed_and_time_ends_the_search(case):
    factory = failing_where(lambda M, N, tile: N % 8 or N > 4096 or M != 8)
    found = kk.fuzz(case, factory, dims={"N": range(8, 4097, 8)}, seconds=1, device="cpu")
    assert found and 1 <= len(found.table) < 3000


def test_a_large_case_is_tried_as_given_or_a_warning_says_that_it_is_not(case):
    def first(M):
        return next(draw(case.resize(M=M), {"M": None}, [{}], {}, {}, "cpu", 0)).dims["M"]

    assert first(2**14) == 2**14
    with pytest.warns(UserWarning, match="too large for a trial"):
        assert first(2**20) < 2**14


def test_a_vast_range_is_searched_and_shrunk_at_its_small_end(case):
    factory = failing_where(lambda M, N, tile: N % 16)
    found = kk.fuzz(case, factory, dims={"N": range(32, 10**15, 8)}, budget=20, device="cpu", **PATIENT)
    assert found.case.dims == {"M": 8, "N": 40}


def test_the_code_names_the_callers_variables(case):
    scope = {"kk": kk, "mine": case, "broken": failing_where(lambda M, N, tile: True)}
    exec("found = kk.fuzz(mine, broken, dims=['M'], device='cpu', rtol=0.1)", scope)
    assert scope["found"].code.splitlines() == [
        "import kernelkit as kk",
        "",
        "failing = mine.resize(M=1)",
        "function = kk.build(failing, {}, kernel=broken, device='cpu')",
        "verdict = kk.check(function, failing, device='cpu', rtol=0.1)",
        "verdict",
    ]


def test_the_code_does_not_use_a_variable_that_it_overwrites(case):
    scope = {"kk": kk, "function": case, "failing": failing_where(lambda M, N, tile: True)}
    exec("found = kk.fuzz(function, failing, dims=[], layouts=False, device='cpu')", scope)
    assert "# KEPT holds" in scope["found"].code
    for _ in range(2):
        exec(scope["found"].code, scope)
        assert scope["verdict"].reason == scope["found"].reason


def test_an_op_is_fuzzed_through_its_adapter(project):
    project(
        {
            "specs/mine/twice.yaml": "inputs: {x: {shape: [M], dtype: inherit}}\nci: [{dims: {M: 8}}]\nkernelkit:\n"
            "  outputs: {y: {shape: [M], dtype: inherit}}\n  dtypes: [float32]\n  flop: M\n  mem_bytes: 8*M\n"
            "  kernel_map: {portable: 'twice.py:TWICE'}\n",
            "workloads/mine.py": "def twice(x):\n    return 2 * x\n",
            "twice.py": "import kernelkit as kk\nadapter = lambda run, x: run(x if len(x) < 20 else -x)\n"
            "TWICE = kk.Kernel(lambda tile: lambda x: 2 * x, {'tile': [8, 16]}, {'tile': 8}, adapter=adapter)\n",
        }
    )
    found = kk.fuzz(kk.op("twice").case(), layouts=False, budget=20, device="cpu", **PATIENT)
    assert found.case.dims == {"M": 20} and "kk.op('twice').case('float32', M=20)" in found.code
    assert not reproduced(found)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"case": kk.case(torch.neg, torch.ones(4), dims={"N": 4})}, "name its axes"),
        ({"dims": ["n"]}, "did you mean 'N'"),
        ({"dims": {"N": [0]}}, "sizes from 1 on"),
        ({"seconds": 0}, "seconds must be a positive number"),
        ({"seed": "a"}, "seed must be a whole number"),
        ({"space": {"tiles": [8]}}, "did you mean 'tile'"),
        ({"kernel": None}, "pass one as kernel="),
        ({"kernel": lambda: 1 / 0, "budget": 3}, "none of 3 trials could be checked: .*divides by zero"),
    ],
)
def test_bad_input_is_refused(case, arguments, message):
    with pytest.raises(InputError, match=message):
        kk.fuzz(**{"case": case, "kernel": failing_where(lambda *_: False), "device": "cpu"} | arguments)


def test_a_missing_compiler_is_not_taken_for_a_refusal(monkeypatch, tmp_path):
    monkeypatch.setenv("CXX", str(tmp_path / "nothing"))
    with pytest.raises(MachineFault):
        kk.fuzz(*PLANTED()["dropped tail"], budget=2, device="cpu")


@pytest.mark.parametrize(
    ("name", "device"),
    [("add", "cpu"), ("transpose", "cpu"), ("gather", "cpu"), pytest.param("add", "cuda", marks=pytest.mark.gpu)],
)
def test_a_short_run_over_the_library(name, device):
    found = kk.fuzz(kk.op(name).case(), budget=4, seed=1, device=device, **PATIENT)
    assert found, found
    assert (found.table["status"] == "ok").sum() >= 3


def test_a_fused_function_is_fuzzed_like_an_op():
    fused = kk.fuse(lambda x: 2 * x + 1, torch.randn(100))
    found = kk.fuzz(fused.case(), fused, budget=3, device="cpu", **PATIENT)
    assert found and found.table["status"].tolist() == ["ok"] * 3, found.table["reason"]


def test_an_op_or_a_built_function_can_stand_for_the_kernel():
    case = kk.case(lambda x, alpha: alpha * x, torch.randn(64), axes="N", options={"alpha": 0.25})
    for kernel in (kk.op("scale"), kk.build(case, kernel=lambda: lambda x: x / 4, device="cpu")):
        found = kk.fuzz(case, kernel, budget=2, layouts=False, device="cpu", **PATIENT)
        assert found.table["status"].tolist() == ["ok"] * 2, found.table["reason"]


def test_a_function_of_one_size_is_no_plain_success():
    case, factory, space = PLANTED()["dropped tail"]
    schedule = {knob: values[0] for knob, values in space.items()}
    built = kk.build(case, schedule, factory, fixed={"bug": "dropped tail"}, device="cpu")
    settings = {"budget": 8, "workers": 1, "device": "cpu", **PATIENT}
    with pytest.warns(UserWarning, match="only the case's own size was checked.*pass its factory and schedule"):
        found = kk.fuzz(case, built, **settings)
    assert repr(found).startswith("ONE SIZE ONLY") and found.warning in repr(found)
    assert not kk.fuzz(case, built, dims=[], **settings).warning


def test_without_a_gpu_sanitize_says_that_it_does_nothing(case):
    with pytest.warns(UserWarning, match="compute-sanitizer needs a GPU"):
        assert kk.fuzz(case, failing_where(lambda *_: False), budget=1, sanitize=True, device="cpu")


def test_the_sanitizers_report_is_the_reason(case, tmp_path):
    tool = tmp_path / "compute-sanitizer"  # Takes its four options, runs the rest, and then reports.
    tool.write_text('#!/bin/sh\nlog=$8\nshift 8\n"$@"\necho "========= Invalid read of size 4" > $log\n')
    tool.chmod(0o755)
    sanitizer = Sanitizer(str(tool), torch.device("cpu"))
    assert sanitizer.faults_of(print, case) == ""
    assert sanitizer.faults_of(lambda x: x[100], case) == "under compute-sanitizer: Invalid read of size 4"


@pytest.mark.gpu
@pytest.mark.skipif(not find_sanitizer(), reason="needs compute-sanitizer")
def test_a_stray_read_that_changes_no_result_needs_the_sanitizer():
    def reading_ahead(N):
        @T.prim_func
        def main(x: T.Tensor((N,), "float32"), y: T.Tensor((N,), "float32")):
            T.annotate_pass_configs({"tl.disable_safe_memory_legalize": True})
            with T.Kernel(T.ceildiv(N, 32), threads=32) as block:
                at = block * 32 + T.get_thread_binding()
                value = T.shfl_sync(x[at], at % 32)  # So that the load cannot move under the guard.
                if at < N:
                    y[at] = 2 * value

        return main

    case = kk.case(lambda x: 2 * x, torch.randn(32), axes=["N"])
    settings = {"dims": {"N": [32, 33]}, "layouts": False, "workers": 1, "device": "cuda"} | PATIENT
    found = kk.fuzz(case, reading_ahead, sanitize=True, **settings)
    assert found.case.dims == {"N": 33} and "Invalid __global__ read" in found.reason, found
