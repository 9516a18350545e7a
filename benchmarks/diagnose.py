"""Holds `kk.diagnose` against planted faults, and prints what it leaves unexplained of the library's kernels.

A fault is found if its cause is the largest, and sized if that is within 25% of the time that removing it gives back.
It exits with 1 on a miss. Without a GPU, it prints the predicted accounts.
"""

import contextlib
import multiprocessing
import os
import sys
import traceback
from typing import Any, NamedTuple

os.environ.setdefault("PYTORCH_NVML_BASED_CUDA_CHECK", "1")  # So that the compilers can be forked.

import tilelang.language as T
import torch

import kernelkit as kk
from kernelkit.analysis.diagnosing import variants
from kernelkit.analysis.diagnosing.account import Account
from kernelkit.analysis.diagnosing.probing import Probe
from kernelkit.core.hardware import load_hardware
from kernelkit.core.targets import target_of
from kernelkit.measure.comparison import MeasureOptions
from kernelkit.measure.timing import Timing
from kernelkit.runtime.candidates import candidate
from kernelkit.tuning.workers import cores

CARD = load_hardware("h100")
MAX_SIZE_ERROR, MAX_UNEXPLAINED, LEAST_FAULTS = 0.25, 0.10, 8


def gemm(M: int, N: int, K: int, dtype: str, block_m: int, block_n: int) -> Any:
    @T.prim_func
    def main(a: T.Tensor((M, K), dtype), b: T.Tensor((K, N), dtype), c: T.Tensor((M, N), dtype)) -> None:
        threads = 256 if block_m >= 128 else 128
        with T.Kernel(T.ceildiv(N, block_n), T.ceildiv(M, block_m), threads=threads) as (bx, by):
            a_smem = T.alloc_shared((block_m, 64), dtype)
            b_smem = T.alloc_shared((64, block_n), dtype)
            acc = T.alloc_fragment((block_m, block_n), "float32")
            T.clear(acc)
            for k in T.Pipelined(K // 64, num_stages=4):
                T.copy(a[by * block_m, k * 64], a_smem)
                T.copy(b[k * 64, bx * block_n], b_smem)
                T.gemm(a_smem, b_smem, acc)
            T.copy(acc, c[by * block_m, bx * block_n])

    return main


def double(N: int, dtype: str, block: int, passes: int, launches: int) -> Any:
    """Each pass after the first copies the whole tensor again, and each launch takes a slice of it."""
    size = N // launches

    def step(factor: int) -> Any:
        @T.prim_func
        def main(x: T.Tensor((size,), dtype), y: T.Tensor((size,), dtype)) -> None:
            with T.Kernel(size // block, threads=256) as bx:
                for part in T.serial(block // 4096):
                    for i in T.Parallel(4096):
                        y[bx * block + part * 4096 + i] = x[bx * block + part * 4096 + i] * factor

        return kk.compile(main)

    steps = [*(step(1) for _ in range(passes - 1)), step(2)]

    def run(x: torch.Tensor) -> torch.Tensor:
        for program in steps:
            y = torch.empty_like(x)
            for start in range(0, N, size):
                program(x[start : start + size], y[start : start + size])
            x = y
        return x

    return run


class Run(NamedTuple):
    case: Any
    kernel: Any
    schedule: dict


def product(M: int, N: int, K: int, block_m: int, block_n: int) -> Run:
    return Run(kk.op("matmul").case("bfloat16", M=M, N=N, K=K), gemm, {"block_m": block_m, "block_n": block_n})


def persistent(blocks: int) -> Run:
    """The library's GEMM, on so many SMs."""
    return Run(kk.op("matmul").case("bfloat16", M=2816, N=3072, K=4096), None, {"blocks": blocks, "splits": 1})


def doubling(N: int, block: int = 4096, passes: int = 1, launches: int = 1) -> Run:
    x = torch.empty(N, device="meta")
    case = kk.case(lambda x: x * 2, x, axes=["N"], flop="N", mem_bytes="8*N", name="double")
    return Run(case, double, {"block": block, "passes": passes, "launches": launches})


def faults() -> list[tuple[str, Run, Run]]:
    """The planted cause, a run with the fault, and a run of the same case without it."""
    large = 1 << 25
    return [
        ("padding", product(128, 256 * 132, 4096, 256, 128), product(128, 256 * 132, 4096, 128, 256)),
        ("padding", product(128 * 132, 384, 4096, 128, 256), product(128 * 132, 384, 4096, 128, 192)),
        ("padding", product(256 * 132, 384, 2048, 128, 256), product(256 * 132, 384, 2048, 256, 128)),
        ("tail", persistent(blocks=66), persistent(blocks=132)),
        ("traffic", product(2816, 3072, 4096, 64, 64), product(2816, 3072, 4096, 128, 256)),
        ("tail", doubling(large, block=large // 16), doubling(large)),
        ("traffic", doubling(large, passes=2), doubling(large)),
        ("traffic", doubling(large, passes=3), doubling(large)),
        ("launch", doubling(large, launches=32), doubling(large)),
    ]


def library() -> list[Run]:
    cases = [
        kk.op("matmul").case("bfloat16", M=4096, N=4096, K=4096),
        *(kk.op("softmax").case("bfloat16", M=rows, N=4096) for rows in (8192, 32768)),
        kk.op("attention").case("bfloat16", B=2, H=16, S=2048, D=128, causal=False),
    ]
    return [Run(case, None, {}) for case in cases]


def compile_ahead(index: int) -> None:
    with contextlib.suppress(Exception):  # The account reports faults.
        case, kernel, schedule = RUNS[index]
        chosen = candidate(case, kernel, target_of(CARD))
        for program in chosen.trace(chosen.schedule(schedule))[1]:
            for edit in (variants.stamped, *variants.omissions(program.build(chosen.target))):
                variants.build(program, edit, chosen.target)


def name_of(run: Run) -> tuple[str, str]:
    return run.case.id, str(run.schedule)


def account(run: Run) -> Account:
    """As `kk.diagnose` does in its worker. One process for all saves starting a worker for each."""
    COMPILING[name_of(run)].wait()
    if not torch.cuda.is_available():
        return kk.diagnose(run.case, run.schedule, run.kernel)
    device = torch.device("cuda", 0)
    chosen = candidate(run.case, run.kernel, target_of(device))
    probe = Probe(chosen, chosen.schedule(run.schedule), device, MeasureOptions(Timing.of("kernel", 2, 7)))
    probe.plain()
    return probe.instrumented()


def line(found: Account) -> str:
    causes = ", ".join(f"{cause} {time_us:.1f}" for cause, time_us in found.table[["cause", "time_us"]].to_numpy())
    return f"{found.case_id} {found.schedule}: {found.time_us:.1f} µs = {causes}\n    {'; '.join(found.notes)}"


def report(cause: str | None, *runs: Run) -> bool:
    """Prints the accounts, and says whether they meet the target."""
    faulty, *mended = map(account, runs)
    causes = faulty.table.set_index("cause")["time_us"].drop("roof")
    if not mended:
        share = causes["unexplained"] / faulty.time_us
        print(f"unexplained {share:.1%}: {line(faulty)}", flush=True)
        return abs(share) < MAX_UNEXPLAINED
    size = causes[cause] / (faulty.time_us - mended[0].time_us)
    verdict = f"planted {cause}: the largest is {causes.idxmax()}; sized at {size:.2f} of the time given back"
    print(f"{verdict}\n  with:    {line(faulty)}\n  without: {line(mended[0])}", flush=True)
    return causes.idxmax() == cause and abs(size - 1) <= MAX_SIZE_ERROR


if __name__ == "__main__":
    items = [*sorted(faults(), key=lambda item: item[1].kernel is gemm), *((None, run) for run in library())]
    RUNS = list({name_of(run): run for _, *runs in items for run in runs}.values())
    with multiprocessing.get_context("fork").Pool(cores()) as pool:
        COMPILING = {name_of(run): pool.apply_async(compile_ahead, (index,)) for index, run in enumerate(RUNS)}
        met = {"faults": 0, "library": 0}
        for item in items:
            try:
                met["faults" if item[0] else "library"] += report(*item)
            except Exception:
                traceback.print_exc()
    print(f"{met['faults']} of {len(faults())} faults are found and sized")
    print(f"{met['library']} of {len(library())} of the library's kernels are explained")
    sys.exit(bool(met["faults"] < LEAST_FAULTS or met["library"] < len(library())))
