"""`kernelkit suite`, on tiny problems."""

import contextlib
import itertools
import os
import signal
import subprocess
import threading
from pathlib import Path
from unittest import mock

import pytest
import torch
from typer.testing import CliRunner

import kernelkit as kk
from kernelkit.app import cli
from kernelkit.app.suite import ahead, driver, turns
from kernelkit.app.suite.judge import Judge
from kernelkit.app.suite.problems import Problem, Sizing, find_problems
from kernelkit.app.suite.shrinking import FOR_A_CPU
from kernelkit.compiler import cache
from kernelkit.reporting.figures.fast_p import fast_p, speedups
from kernelkit.reporting.table import tabulate
from kernelkit.reporting.tablefile import read_table
from kernelkit.tuning.workers import WorkerLost

PROBLEM = """
import torch
class Model(torch.nn.Module):
    def forward(self, x):
        return x.relu()
rows, columns = 4, 8
def get_inputs():
    return [torch.rand(rows, columns)]
"""
SOLUTION = """
import os, time, torch
class ModelNew(torch.nn.Module):
    def forward(self, x):
        return {}
"""
CPU = torch.device("cpu")
SPEC = "inputs: {X: {shape: [N], dtype: float32}}\nci: [{params: [X], dims: {N: 32}}]"
DEPTHWISE = """
import torch
class Model(torch.nn.Conv1d):
    def __init__(self, channels, outputs, kernel_size):
        super().__init__(channels, outputs, kernel_size, groups=channels)
batch_size, channels, outputs, length, kernel_size = 64, 512, 512, 65535, 11
def get_inputs():
    return [torch.rand(batch_size, channels, length)]
def get_init_inputs():
    return [channels, outputs, kernel_size]
"""


@pytest.fixture
def write(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def write(name, text):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)

    return write


def suite(line):
    return CliRunner().invoke(cli.app, f"suite {line} --baselines torch --reps 3 --device cpu --out out".split())


def test_solutions_are_judged_apart_and_only_what_changed_runs_again(write, tmp_path):
    for name in ("1_right", "2_identity", "3_dies", "10_unsolved"):
        write(f"level1/{name}.py", PROBLEM)
    write("mine/level_1_problem_1_sample_0_kernel.py", SOLUTION.format("x.clamp(min=0)"))
    write("mine/2_identity.py", SOLUTION.format("x.clone()"))
    write("mine/3_dies.py", SOLUTION.format("os._exit(7)"))
    done = suite("level1 --solutions mine --jobs 3")
    first = read_table("out/results.csv").query("role == 'candidate'")
    assert done.exit_code == 1 and "1 of 4 pass" in done.stdout
    assert list(first["status"]) == ["ok", "wrong", "crashed", "error"]
    assert "2_identity: allclose would have passed it" in done.stdout and "code 7" in first["reason"].iloc[2]
    assert "allclose would have passed it" in (tmp_path / "out/report.html").read_text()
    assert first["speedup"].iloc[0] > 0 and (tmp_path / "out/fast_p.png").is_file()

    write("mine/2_identity.py", SOLUTION.format("x.relu()"))
    assert "2 of 4 pass" in suite("level1 --solutions mine").stdout
    second = read_table("out/results.csv").query("role == 'candidate'")
    assert list(first["run"].to_numpy() == second["run"].to_numpy()) == [True, False, True, False]


def test_a_solution_that_changes_torch_does_not_change_the_first_truth(write):
    write("level1/1_relu.py", PROBLEM)
    write("mine/1_relu.py", SOLUTION.format("x.relu()") + "torch.Tensor.relu = torch.Tensor.neg")
    assert "solution: wrong: round 'random 1'" in suite("level1 --solutions mine").stdout


def test_each_solution_has_its_own_build_folder_with_no_stale_lock(tmp_path, monkeypatch):
    def folder_of(solution):
        monkeypatch.setenv("TORCH_EXTENSIONS_DIR", str(tmp_path))
        Judge(Problem(tmp_path, tmp_path, tmp_path / solution), None, None, CPU)
        return Path(os.environ["TORCH_EXTENSIONS_DIR"])

    lock = folder_of("mine/1.py") / "extension/lock"
    lock.parent.mkdir(parents=True)
    lock.touch()
    assert folder_of("yours/1.py") != lock.parents[1] and lock.exists()
    assert folder_of("mine/1.py") == lock.parents[1] and not lock.exists()


def case_of(source, write, tmp_path):
    write("level1/1_problem.py", source)
    return find_problems(tmp_path / "level1", None, None, None)[0].case(Sizing("bench", None, None), CPU)


def test_the_programs_that_are_compiled_ahead_are_those_of_the_call(write, tmp_path):
    case = case_of(PROBLEM.replace("x.relu()", "torch.nn.functional.hardsigmoid(x.relu())"), write, tmp_path)
    [x] = case.inputs(CPU)
    with mock.patch.object(cache, "build", wraps=cache.build) as build:
        ahead.compile_ops(case, CPU)
        early = {call.args[0] for call in build.call_args_list}
        with kk.use(strict=True):
            y = case.reference(x)
    assert len(early) == 2 and {call.args[0] for call in build.call_args_list} == early
    torch.testing.assert_close(y, (x + 3) / 6)


def test_torch_compile_gets_the_full_size_with_no_memory(write, tmp_path, monkeypatch):
    from torch._inductor import compile_fx, config

    case = case_of(PROBLEM.replace("4, 8", "1 << 20, 1 << 20"), write, tmp_path)
    monkeypatch.setattr(config, "compile_threads", config.compile_threads)
    with mock.patch.object(compile_fx, "compile_fx") as compiled:
        ahead.compile_baseline(case, CPU)
    assert [x.shape for x in compiled.call_args.args[1]] == [(1 << 20, 1 << 20)]


def test_a_rehearsal_is_tiny_or_is_left_out(write, tmp_path):
    with mock.patch.object(ahead, "Checker", wraps=ahead.Checker) as checker:
        ahead.rehearse(case_of(PROBLEM.replace("4, 8", "4, 1 << 24"), write, tmp_path), CPU, "kernel")
        ahead.rehearse(case_of(PROBLEM.replace("rand(rows, columns)", "rand(1 << 30)"), write, tmp_path), CPU, "kernel")
    assert [call.args[0].mem_bytes <= 1 << 20 for call in checker.call_args_list] == [True]


def test_the_others_stand_still_and_go_on_after_an_error():
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE, process_group=0) as other:
        with contextlib.suppress(KeyError), turns.paused([other.pid]):
            assert os.WSTOPSIG(os.waitpid(other.pid, os.WUNTRACED)[1]) == signal.SIGSTOP
            raise KeyError
        assert os.WIFCONTINUED(os.waitpid(other.pid, os.WCONTINUED | os.WNOHANG)[1])


class FakeWorker:
    """Its judge is a function of a method's name."""

    def host(self, judge, timeout):
        self.judge = judge

    def call(self, method, *args, timeout):
        usual = {"load_candidate": {"spec_verdict": "pass"}, "run": [{"status": "ok", "reason": "", "flags": ""}]}
        return self.judge(method) or usual.get(method, {})

    def close(self):
        self.judge("close")

    def kill(self):
        pass


@pytest.fixture
def outcomes(write, tmp_path, monkeypatch):
    monkeypatch.setattr(turns, "Worker", FakeWorker)
    monkeypatch.setattr(turns, "_most_contexts", lambda _: 3)

    def outcomes(*judges):
        for number in range(len(judges)):
            write(f"level1/{number}.py", PROBLEM)
        problems = dict(zip(find_problems(tmp_path / "level1", None, None, None), judges, strict=True))
        return [(p.name, rows[0]["status"]) for p, rows in driver.as_they_end(problems, [], CPU, 1, len(judges))]

    return outcomes


def test_problems_get_ready_together_and_have_the_device_one_at_a_time(outcomes):
    together, steps = threading.Barrier(3, timeout=300), []

    def judge(method):
        if method == "warm_up":
            together.wait()
        steps.append((threading.get_ident(), method))

    assert sorted(outcomes(judge, judge, judge)) == [("0", "ok"), ("1", "ok"), ("2", "ok")]
    starts = [index for index, (_, method) in enumerate(steps) if method == "prepare"]
    assert len(starts) == 3 and not together.broken
    for earlier, later in itertools.pairwise(starts):
        assert (steps[earlier][0], "close") in steps[earlier:later]


def test_a_fault_ahead_of_the_turn_earns_no_row(outcomes):
    def judge(method):
        if method == "warm_up":
            raise WorkerLost("timeout", "it was paused for long")

    assert outcomes(judge) == [("0", "ok")]


def test_one_that_ran_out_of_memory_beside_others_runs_again_last(outcomes):
    faults = [{"status": "crashed", "reason": "OutOfMemoryError: CUDA out of memory"}]

    def cramped(method):
        return faults.pop() if faults and method == "load_candidate" else None

    assert outcomes(cramped, lambda _: None) == [("1", "ok"), ("0", "ok")]


def test_a_spec_runs_on_the_ops(write):
    write("specs/relu.yaml", SPEC)
    write("models/relu.py", PROBLEM)
    assert suite("specs --models models").exit_code == 0
    row = read_table("out/results.csv").iloc[0]
    assert list(row[["tag", "note", "spec_verdict", "baseline"]]) == ["kernelkit", "relu", "pass", "torch"]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("nowhere", "not a folder"),
        (".", "no problem file"),
        ("specs", "--models"),
        ("level1 --solutions specs", "no solution"),
        ("level1 --shrink --max-mib 9", "only one of"),
        ("level1 --only 1,2", "unknown problem '2'"),
    ],
)
def test_a_wrong_folder_is_refused_before_anything_runs(line, message, write):
    write("level1/1_relu.py", "raise SystemExit")
    write("specs/relu.yaml", SPEC)
    assert message in str(suite(line).exception)


@pytest.mark.parametrize("config", ["jobs: 4", "inputs: data/"])
def test_an_unrelated_yaml_file_hides_no_problem(config, write, tmp_path):
    write("level1/19_ReLU.py", PROBLEM)
    write("level1/config.yaml", config)
    assert [problem.path.name for problem in find_problems(tmp_path / "level1", None, None, None)] == ["19_ReLU.py"]


def test_an_unrelated_yaml_file_is_no_spec(write, tmp_path):
    write("specs/relu.py", PROBLEM)
    write("specs/relu.yaml", "broken: [")
    write("specs/no_model.yaml", SPEC)
    write("specs/config.yaml", "jobs: 4")
    write("specs/workflow.yaml", "# inputs: none\njob: {inputs: data/}")
    write("specs/list.yaml", "- inputs: data/")
    found = find_problems(tmp_path / "specs", None, None, None)
    assert [problem.path.name for problem in found] == ["no_model.yaml", "relu.yaml"]


def test_an_unreadable_spec_counts_if_it_has_a_model(write, tmp_path):
    write("specs/relu.py", "class Model: ...")
    write("specs/relu.yaml", "inputs: [")
    assert [problem.path.name for problem in find_problems(tmp_path / "specs", None, None, None)] == ["relu.yaml"]


def test_a_helper_module_is_no_problem(write, tmp_path):
    write("level1/helpers.py", "def run(problem):\n    return problem.get_inputs()")
    write("level1/relu.py", PROBLEM)
    write("level1/2_broken.py", "def (")
    assert [problem.name for problem in find_problems(tmp_path / "level1", None, None, None)] == ["relu", "2_broken"]


def test_shrinking_keeps_the_window_odd_sizes_and_equal_dims(write, tmp_path):
    write("level1/1_depthwise.py", DEPTHWISE)
    [problem] = find_problems(tmp_path / "level1", None, None, None)
    case = problem.case(Sizing("bench", None, FOR_A_CPU), torch.device("cpu"))
    assert case.mem_bytes < 1 << 20 and case.dims["length"] % 2 and case.dims["kernel_size"] == 11
    assert case.dims["channels"] == case.dims["outputs"]


def test_fast_p_is_a_share_of_all_problems():
    times = {"fast": 1.0, "even": 4.0, "slow": 8.0, "wrong": 0.5}
    rows = [{"tag": "mine", "role": "candidate", "run": run, "time_us": time} for run, time in times.items()]
    rows += [{"tag": "torch", "role": "baseline", "run": run, "time_us": 4.0} for run in times]
    table = tabulate(row | {"status": "wrong" if row["time_us"] == 0.5 else "ok"} for row in rows)
    assert [fast_p(speedups(table, "torch"), p) for p in (0, 0.5, 1, 4)] == [0.75, 0.5, 0.25, 0]
