"""Slow imports wait until something needs them. Each test takes a new process, which has imported nothing yet."""

import subprocess
import sys

import pytest


def output_of(code):
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.split()


def test_a_case_and_a_plain_call_import_only_what_they_need():
    code = """
import sys, torch, kernelkit as kk
kk.sweep, kk.op("matmul").case("bfloat16", M=64, N=64, K=64), kk.op("relu")(torch.ones(8))
print(*sys.modules)
"""
    loaded = set(output_of(code))
    assert "tilelang" in loaded
    assert not loaded & {"torch._dynamo", "torch._inductor", "sympy", "triton", "pandas", "matplotlib"}


@pytest.mark.parametrize("first", ["import torch._dynamo", "kk.op('axpy')"])
def test_an_op_compiles_into_one_graph_whichever_is_imported_first(first):
    code = f"""
import torch, kernelkit as kk
{first}
kk.op
axpy = torch.compile(lambda x, alpha: kk.op("axpy")(x, x, alpha=alpha), fullgraph=True, backend="aot_eager")
print(*(axpy(torch.ones(8), alpha)[0].item() for alpha in (2.0, 3.0, 4.0)))
"""
    assert output_of(code)[-3:] == ["3.0", "4.0", "5.0"]


def test_a_new_fork_server_forks_early_workers_before_it_imports_dynamo():
    code = """
from kernelkit.tuning.workers import Worker
from kernelkit.tuning.workers.pickling import dumps

def loaded():
    import sys
    return list(sys.modules)

def has_dynamo(worker):
    worker.host(dumps(loaded))
    return worker.call("count", "torch._dynamo")

first = [Worker(), Worker(early=True), Worker()]
print(*map(has_dynamo, first), has_dynamo(Worker(early=True)), *(worker.close() for worker in first))
"""
    assert output_of(code) == ["1", "0", "1", "1", "-9", "-9", "-9"]


@pytest.mark.gpu
def test_the_first_sweep_of_a_process_runs_on_the_gpu():
    code = """
import kernelkit as kk
print(*kk.sweep(kk.op("relu").case(), budget=1, search="grid", device="cuda:0", progress=False)["status"])
"""
    assert output_of(code)[-2:] == ["ok", "ok"]
