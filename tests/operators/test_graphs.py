"""A call that keeps meeting the same addresses goes to the GPU as one CUDA graph."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import kernelkit as kk
from kernelkit.operators.operator import Operator

pytestmark = pytest.mark.gpu
ENOUGH = 40
"""Calls, after which an address has its graph."""


@pytest.fixture
def column_sums():
    """Two kernels, with scratch memory between them."""
    op = Operator(kk.op("sum").spec)
    return lambda x: op(x, dim=0)


def integers(*shape):
    return torch.randint(-9, 10, shape, device="cuda").float()


def warm(function, x):
    for _ in range(ENOUGH):
        function(x)


def went_as_a_graph(function, x):
    """Then the profiler ties both kernels to one call of the driver."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA], acc_events=True) as profile:
        function(x)
        torch.cuda.synchronize()
    first, second = (e for e in profile.profiler.kineto_results.events() if "fold_columns" in e.name())
    return first.correlation_id() == second.correlation_id()


@pytest.mark.parametrize("off", [None, "KERNELKIT_GRAPHS", "NSYS_PROFILING_SESSION_ID"])
def test_a_graph_serves_only_its_own_addresses(off, column_sums, monkeypatch):
    if off:
        monkeypatch.setenv(off, "0")
    x, other = integers(2, 512, 64)
    warm(column_sums, x)
    assert went_as_a_graph(column_sums, x) == (off is None)
    assert not went_as_a_graph(column_sums, other)
    x += 1
    assert torch.equal(column_sums(x), x.sum(0)) and torch.equal(column_sums(other), other.sum(0))


def test_a_graph_keeps_a_kernels_clusters():
    """Without them, its blocks could not reach each other's shared memory."""
    op, x = Operator(kk.op("softmax").spec), torch.randn(2, 131072, device="cuda").bfloat16()
    expected = op(x)
    warm(op, x)
    x.copy_(x.flip(0))
    assert torch.equal(op(x), expected.flip(0))


def test_results_that_are_kept_are_not_overwritten(column_sums):
    """They also outnumber the addresses that are remembered, so the graph is dropped while it may be in flight."""
    x = integers(512, 64)
    warm(column_sums, x)
    start, results = x.sum(0), [column_sums(x.add_(1)) for _ in range(600)]
    assert torch.equal(torch.stack(results), start + 512 * torch.arange(1, 601, device="cuda")[:, None])


def test_a_graph_goes_to_the_current_stream(column_sums):
    with torch.cuda.stream(torch.cuda.Stream()):
        warm(column_sums, x := integers(512, 64))
        torch.cuda._sleep(10**8)
        assert torch.equal(column_sums(x.add_(1)), x.sum(0))


def test_a_users_capture_takes_the_kernels_and_survives_dropped_graphs():
    op, x = Operator(kk.op("sum").spec), integers(512, 64)
    warm(lambda x: op(x, dim=0), x)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        for _ in range(ENOUGH):
            result = op(x, dim=0)
        op._replays.clear()
    x += 1
    graph.replay()
    assert torch.equal(result, x.sum(0))


def test_threads_share_an_op(column_sums):
    def wrong(x):
        return sum(not torch.equal(column_sums(x.add_(1)), x.sum(0)) for _ in range(200))

    inputs = integers(4, 512, 64)
    column_sums(inputs[0])
    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(wrong, [x.clone() for x in inputs])) == [0] * 4


def test_another_thread_may_synchronize_while_graphs_are_made():
    op, x, done = Operator(kk.op("sum").spec), integers(512, 64), threading.Event()

    def synchronize():
        while not done.is_set():
            torch.cuda.synchronize()

    op(x, dim=0)
    with ThreadPoolExecutor(1) as thread:
        other = thread.submit(synchronize)
        try:
            for _ in range(50):
                op._replays.clear()
                warm(lambda x: op(x, dim=0), x)
        finally:
            done.set()
    assert other.exception() is None
    assert went_as_a_graph(lambda x: op(x, dim=0), x)


def test_kernel_mode_times_the_kernels_of_a_graph():
    table = kk.bench(None, kk.op("sum").case(M=4096, N=4096, dim=0), mode="kernel", reps=ENOUGH, baselines=[])
    (row,) = table.itertuples()
    assert (row.status, row.timer) == ("ok", "cupti") and row.time_us > 0


def test_a_warm_call_on_one_of_several_gpus(column_sums, monkeypatch):
    last = torch.device("cuda", torch.cuda.device_count() - 1)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: last.index + 2)
    warm(column_sums, x := integers(512, 64).to(last))
    assert torch.equal(column_sums(x), x.sum(0)) and torch.cuda.current_device() == 0
