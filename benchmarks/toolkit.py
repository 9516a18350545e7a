"""The speed of the toolkit itself: `python benchmarks/toolkit.py sweep|search|host|stored`.

All but `stored` need a GPU.
"""

import itertools
import json
import math
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

STARTED = time.monotonic()

import tilelang  # noqa: E402
import tilelang.language as T  # noqa: E402
import torch  # noqa: E402

import kernelkit as kk  # noqa: E402

SIZE = {"M": 4096, "N": 4096, "K": 4096}
SWEEP_TARGET = 0.5
KNOBS = ("block_m", "block_n", "block_k", "stages", "threads")


@tilelang.jit(out_idx=[-1])
def gemm(
    M: int, N: int, K: int, block_m: int = 64, block_n: int = 64, block_k: int = 32, stages: int = 2, threads: int = 128
) -> Any:
    @T.prim_func
    def main(a: T.Tensor((M, K), "bfloat16"), b: T.Tensor((K, N), "bfloat16"), c: T.Tensor((M, N), "bfloat16")) -> None:
        with T.Kernel(T.ceildiv(N, block_n), T.ceildiv(M, block_m), threads=threads) as (bx, by):
            a_shared = T.alloc_shared((block_m, block_k), "bfloat16")
            b_shared = T.alloc_shared((block_k, block_n), "bfloat16")
            total = T.alloc_fragment((block_m, block_n), "float32")
            T.clear(total)
            for k in T.Pipelined(T.ceildiv(K, block_k), num_stages=stages):
                T.copy(a[by * block_m, k * block_k], a_shared)
                T.copy(b[k * block_k, bx * block_n], b_shared)
                T.gemm(a_shared, b_shared, total)
            T.copy(total, c[by * block_m, bx * block_n])

    return main


def space(*choices: tuple[int, ...]) -> list[dict[str, int]]:
    return [dict(zip(KNOBS, values, strict=True)) for values in itertools.product(*choices)]


SMALL = [s for s in space((64, 128), (64, 128, 256), (32, 64), (2, 3, 4), (256,)) if s["block_m"] * s["block_n"] > 4096]
SMALL += space((64,), (64,), (32, 64), (2, 3), (128,))


def timed(call: Callable[[], Any]) -> tuple[float, Any]:
    start = time.monotonic()
    result = call()
    return time.monotonic() - start, result


def cold_ours() -> None:
    def run() -> Any:
        store = Path(os.environ["KERNELKIT_HOME"], "runs.db")
        return kk.sweep(kk.op("matmul").case("bfloat16", **SIZE), gemm, SMALL, store=store, progress=False)

    seconds, table = timed(run)
    whole, passed = time.monotonic() - STARTED, (table["status"] == "ok").sum() - 1
    print(f"kk.sweep: {seconds:.1f} s ({whole:.1f} s with imports); {passed} of {len(SMALL)} passed")
    print(f"kk.sweep again, from the store: {timed(run)[0]:.2f} s")


def cold_theirs() -> None:
    tuned = tilelang.autotune(
        configs=SMALL, ref_prog=torch.matmul, supply_type=tilelang.TensorSupplyType.Normal, atol=1
    )
    seconds, kernel = timed(lambda: tuned(gemm)(**SIZE))
    print(f"TileLang's autotuner: {seconds:.1f} s ({time.monotonic() - STARTED:.1f} s with imports); {kernel.config}")


def sweep() -> None:
    """Each in a new process with empty caches, on the same kernel and schedules."""
    seconds = []
    for part in ("cold_theirs", "cold_ours"):
        with tempfile.TemporaryDirectory() as empty:
            env = os.environ | dict.fromkeys(("KERNELKIT_HOME", "KERNELKIT_CACHE", "TILELANG_CACHE_DIR"), empty)
            done = subprocess.run(
                [sys.executable, Path(__file__).resolve(), part], env=env, cwd=empty, capture_output=True, text=True
            )
        lines = [line for line in done.stdout.splitlines() if line.startswith(("kk.sweep", "TileLang's"))]
        print(*lines, done.stderr[-2000:] if done.returncode else "", sep="\n", flush=True)
        seconds.append(float(lines[0].partition(": ")[2].split()[0]) if lines else math.nan)
    print(f"kk.sweep takes {seconds[1] / seconds[0]:.2f} of the autotuner's time; the target is {SWEEP_TARGET}")


def search(store: str = "runs/search.db") -> None:
    """The searches share the grid's store, so that a schedule has one time and only the choice of trials differs."""
    case = kk.op("matmul").case("bfloat16", M=2048, N=2048, K=2048)
    schedules = space((64, 128, 256), (32, 64, 128, 256), (32, 64, 128), (2, 3, 4), (128, 256))
    settings: dict[str, Any] = {"store": store, "baselines": [], "reps": 10, "progress": False}
    grid = kk.sweep(case, gemm, schedules, **settings)
    times = {text: time_us for text, time_us in zip(grid["schedule"], grid["time_us"], strict=True) if time_us > 0}
    print(
        f"{len(grid)} schedules: {grid['status'].value_counts().to_dict()}; the best takes {min(times.values()):.2f} µs"
    )
    from kernelkit.tuning.sweeping.search import STRATEGIES

    def time_of(schedule: dict[str, int]) -> float | None:
        return times.get(json.dumps(schedule, sort_keys=True, separators=(",", ":")))

    for name in ("optuna", "random"):
        tried = (itertools.chain.from_iterable(STRATEGIES[name](schedules, seed, time_of)) for seed in range(5))
        found = [min(time_of(s) or math.inf for s in itertools.islice(order, len(grid) // 4)) for order in tried]
        gaps = [f"{time_us / min(times.values()) - 1:.1%}" for time_us in sorted(found)]
        print(f"{name}, {len(grid) // 4} trials, 5 seeds: behind the grid's best by {gaps[2]} in the median, of {gaps}")


def host() -> None:
    """The float16 calls below, and then every op's first `ci` case, with its torch baseline.

    As a profile, some are also timed as bare launches: their programs on tensors that exist, with no kernelkit between.
    """
    from kernelkit.compiler.launcher import watching
    from kernelkit.measure.checking import as_function

    vector, matrix, batch, heads = (64,), (64, 64), (4, 16, 64), (1, 2, 64, 64)

    def call(function: Callable[..., Any], *shapes: tuple[int, ...], **options: Any) -> Callable[[], Any]:
        return partial(function, *[torch.randn(shape, device="cuda").half() for shape in shapes], **options)

    def of(case: Any) -> Callable[[], Any]:
        return partial(as_function(kk.op(case.op), case, torch.device("cuda")), *case.inputs("cuda"))

    block = [(1, 64, 64), vector, (192, 64), matrix, vector, matrix, matrix, matrix]
    calls = {
        "torch.add": call(torch.add, vector, vector),
        "add, vectors": call(kk.op("add"), vector, vector),
        "add, matrices": call(kk.op("add"), matrix, matrix),
        "add, broadcast": call(kk.op("add"), matrix, vector),
        "relu, 3-D": call(kk.op("relu"), batch),
        "softmax": call(kk.op("softmax"), matrix),
        "softmax, 3-D": call(kk.op("softmax"), batch),
        "rmsnorm, 3-D": call(kk.op("rmsnorm"), batch, vector, eps=1e-5),
        "sum, 3-D": call(kk.op("sum"), batch, dim=-1),
        "matmul": call(kk.op("matmul"), matrix, matrix),
        "linear, 3-D": call(kk.op("linear"), batch, matrix, vector, activation="gelu"),
        "gett": call(kk.op("gett"), batch, matrix, equation="abk,kc->abc"),
        "attention": call(kk.op("attention"), heads, heads, heads, causal=True),
        "prefix_sum, with scratch memory": call(kk.op("prefix_sum"), matrix),
        "mlp, two launches": call(kk.op("mlp"), matrix, matrix, vector, matrix, vector),
        "transformer_block, nine launches": call(kk.op("transformer_block"), *block, heads=1),
        "sum of columns, two launches": call(kk.op("sum"), matrix, dim=0),
        "sum of a middle axis": call(kk.op("sum"), batch, dim=1),
        "softmax, long rows": call(kk.op("softmax"), (2, 1_000_000)),
        "matmul, split K": call(kk.op("matmul"), (64, 4096), (4096, 64)),
        "matmul, padded rows": call(kk.op("matmul"), (64, 63), (63, 63)),
        "cross_entropy, validating": of(kk.op("cross_entropy").case(validate=True)),
        "torch.add and .item()": partial(lambda x: torch.add(x, x).item(), torch.ones(1, device="cuda")),
    }
    calls["torch.empty"] = partial(torch.empty, matrix, device=torch.device("cuda", 0))
    for name in ("relu", "add_rmsnorm", "scaled_matmul", "batch_norm", "histogram"):
        function = of(kk.op(name).cases("ci")[0])
        with watching() as watched:
            function()
        for index, (launcher, arguments) in enumerate(watched.launches):
            calls[f"{name}, bare launch {index + 1}"] = partial(launcher.function, *arguments)
    calls["kk.op and add"] = call(lambda a, b: kk.op("add")(a, b), vector, vector)
    for case in (kk.op(name).cases("ci")[0] for name in kk.ops()["op"]):
        calls[case.id] = of(case)
        calls[f"torch: {case.id}"] = partial(case.reference, *case.inputs("cuda"))
    samples: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(11):  # A batch must fit the GPU's queue, or the host would wait for room in it.
        for name, function in calls.items():
            torch.cuda.synchronize()
            start = time.perf_counter()
            count = 10 if name.startswith("torch: ") else 100  # Some references launch hundreds of kernels.
            for _ in range(count):
                function()
            samples[name].append((time.perf_counter() - start) / count * 1e6)
    medians = {name: statistics.median(values) for name, values in samples.items()}
    for name, us in medians.items():
        if not name.startswith("torch: "):
            baseline = f", {us / medians[f'torch: {name}']:.2f}× its baseline" if f"torch: {name}" in medians else ""
            print(f"{name}: {us:.1f} µs, {us / medians['torch.add']:.2f}× torch.add{baseline}")


def stored() -> None:
    """One real row, repeated under other schedules and times, fills the stores."""
    from kernelkit.reporting.store import Store

    row = kk.bench(None, kk.op("add").case(), mode="kernel", device="cpu").iloc[0].to_dict()
    with tempfile.TemporaryDirectory() as folder:
        for count in (10_000, 100_000):
            knobs = ({"a": i % 10, "b": i // 10 % 100, "c": i // 1000} for i in range(count))
            rows = (row | {"schedule": json.dumps(k), "time_us": row["time_us"] * (1 + sum(k.values()))} for k in knobs)
            Store(path := f"{folder}/{count}.db").put(rows)
            subprocess.run([sys.executable, __file__, "load", path], check=True)


def peak_mib() -> float:
    return int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) / 1024


def load(path: str) -> None:
    results, roofline = kk.results, kk.roofline
    before = peak_mib()
    loading, table = timed(lambda: results(path))
    plotting, _ = timed(lambda: roofline(table).savefig(path + ".png"))
    memory = peak_mib() - before
    print(
        f"{len(table):,} trials: {loading:.2f} s to load, {plotting:.2f} s to plot, {memory:,.0f} MiB more at the peak"
    )


if __name__ == "__main__":
    parts = {part.__name__: part for part in (sweep, search, host, stored, cold_ours, cold_theirs, load)}
    if sys.argv[1:2] not in [[name] for name in parts]:
        sys.exit(__doc__)
    parts[sys.argv[1]](*sys.argv[2:])
