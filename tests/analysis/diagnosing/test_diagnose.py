import struct
from dataclasses import replace
from unittest.mock import Mock

import numpy as np
import pytest
import tilelang.language as T
import torch

import kernelkit as kk
from kernelkit.analysis.diagnosing import blocks, variants
from kernelkit.analysis.diagnosing.account import account_of
from kernelkit.analysis.diagnosing.causes import Facts
from kernelkit.compiler.program import compile
from kernelkit.core.errors import InputError
from kernelkit.core.hardware import load_hardware
from kernelkit.core.targets import target_of
from kernelkit.measure.limits import Limits
from kernelkit.tuning.diagnose import with_variants
from kernelkit.tuning.workers import WorkerLost

H100 = load_hardware("h100")
TILES = {"block_m": 128, "block_n": 64}
RAGGED = {"M": 192, "N": 64 * 67, "K": 4096}
"""A quarter of the tiles' volume is empty, and two SMs get a second block."""


def gemm(M, N, K, dtype, block_m, block_n):
    @T.prim_func
    def main(a: T.Tensor((M, K), dtype), b: T.Tensor((K, N), dtype), c: T.Tensor((M, N), dtype)):
        with T.Kernel(T.ceildiv(N, block_n), T.ceildiv(M, block_m), threads=128) as (bx, by):
            a_smem = T.alloc_shared((block_m, 64), dtype)
            b_smem = T.alloc_shared((64, block_n), dtype)
            acc = T.alloc_fragment((block_m, block_n), "float32")
            T.clear(acc)
            for k in T.Pipelined(K // 64, num_stages=2):
                T.copy(a[by * block_m, k * 64], a_smem)
                T.copy(b[k * 64, bx * block_n], b_smem)
                T.gemm(a_smem, b_smem, acc)
            T.copy(acc, c[by * block_m, bx * block_n])

    return main


def two_passes(N):
    @T.prim_func
    def main(x: T.Tensor((N,), "float32"), y: T.Tensor((N,), "float32")):
        with T.Kernel(N // 4096, threads=256) as bx:
            for i in T.Parallel(4096):
                y[bx * 4096 + i] = x[bx * 4096 + i] * 2

    step = kk.compile(main)
    return lambda x: step(step(x))


@pytest.fixture(scope="module")
def ragged():
    return kk.case(torch.mm, *meta(192, 4096, 64 * 67), axes=["M K", "K N"], flop="2*M*N*K", mem_bytes=1e6, name="mm")


def meta(M, K, N):
    return [torch.empty(shape, dtype=torch.float16, device="meta") for shape in ((M, K), (K, N))]


def quadruple(N):
    return kk.case(lambda x: x * 4, torch.empty(N, device="meta"), axes=["N"], flop="N", mem_bytes="8*N", name="times4")


def times(account):
    return dict(zip(account.table["cause"], account.table["time_us"], strict=True))


@pytest.mark.nvcc
def test_a_prediction_says_so_and_prices_padding_and_the_tail(ragged):
    account = kk.diagnose(ragged, TILES, gemm, "h100")
    roof = kk.limits(ragged, "h100").time_us
    expected = {"roof": roof, "padding": roof / 3, "tail": roof * 4 / 3 * (264 / 134 - 1), "launch": 1}
    assert times(account) == pytest.approx({"clock": 0, "traffic": 0, "unexplained": 0} | expected)
    assert list(account.table) == ["cause", "time_us", "evidence", "advice"]
    assert "choose block_m so" in account.table.set_index("cause")["advice"]["padding"]
    assert account.predicted and "predicted" in repr(account) and account._repr_html_().count("<img") == 2
    assert account.blocks["sm"].value_counts().value_counts().to_dict() == {1: 130, 2: 2}
    bars = account.figure(size=3.3).axes[0].patches
    assert [bar.get_x() + bar.get_width() for bar in bars[-2:]] == pytest.approx([account.time_us] * 2)
    held = account.timeline().axes[0].images[0].get_array()
    assert (held[:, 0].count(), held[:, -1].count()) == (132, 2)


@pytest.mark.nvcc
def test_a_large_tensor_between_two_launches_is_traffic():
    found = times(kk.diagnose(quadruple(1 << 24), {}, two_passes, "h100"))
    assert (found["traffic"], found["launch"]) == (pytest.approx(found["roof"]), 2)


@pytest.mark.nvcc
def test_variants_compile_and_leave_the_program_as_it_was():
    program, target = compile(gemm(**RAGGED, dtype="float16", **TILES)), target_of(H100)
    stamped, bare = (variants.build(program, edit, target) for edit in (variants.stamped, variants.without_products))
    found = [
        [word in x.ptx.read_text() for word in ("globaltimer", "mma_async")]
        for x in (stamped, bare, program.build(target))
    ]
    assert found == [[True, True], [False, False], [False, True]]
    program.configs = variants.naming_lines(program)
    assert f'.file\t1 "{__file__}"' in program.build(target).ptx.read_text()
    assert variants.kernel_names(stamped) == ["main_kernel"]
    assert struct.pack("<2Q", 0xABCDEF00, 134) in variants.pointed_at(stamped, 0xABCDEF00, 134)


def test_special_functions_are_left_out_by_their_whole_names():
    source = "y = exp2f(x) * __logf(rsqrtf(x)) + my_expf(x) + tl::tanhf(x) + fmaxf(x, 0);"
    left = "y = fabsf(x) * fabsf(fabsf(x)) + my_expf(x) + tl::tanhf(x) + fmaxf(x, 0);"
    assert variants.without_special_functions(source) == left


@pytest.mark.nvcc
def test_a_measured_account_adds_up_and_spreads_nothing(ragged):
    launches = kk.describe(ragged, TILES, gemm, "h100").launches
    # One SM works for 100 µs, and the other for 60.
    stamps = blocks.from_stamps([np.array([[1000, 51_000, 0], [51_000, 101_000, 0], [1000, 61_000, 1]])])
    roof = Limits("Test GPU", "measured", 4e10, 1e6, 1000, 3000)
    card = H100.model_copy(update={"sms": 2, "vector_tflops": {"float32": 1.024}})  # Rated for 2,000 MHz.
    facts = Facts(roof, card, TILES, launches, time_us=102, clock_mhz=1600, stamps=stamps, stamped_us=103)
    account = account_of("mm", facts, [])
    expected = {"roof": 40, "clock": 10, "padding": 79 / 4, "tail": 20, "launch": 3, "traffic": 0, "unexplained": 9.25}
    assert times(account) == pytest.approx(expected)
    assert (account.time_us, account.stamp_overhead, account.predicted) == (102, pytest.approx(1 / 102), False)

    slow_loads = times(account_of("mm", replace(facts, without_products_us=96), []))
    assert slow_loads["traffic"] == pytest.approx(96 * 49.25 / 102 - 40)
    for without_us, lost in ((98, 4), (50, 9.25), (103, 0)):
        special = times(account_of("mm", replace(facts, without_special_functions_us=without_us), []))
        assert special == pytest.approx(expected | {"special_functions": lost, "unexplained": 9.25 - lost})
    memory_bound = replace(facts, limits=replace(roof, mem_bytes=1.5e8))
    assert times(account_of("mm", memory_bound, []))["padding"] == pytest.approx(40 / 3)
    without_copy = times(account_of("mm", memory_bound, []))
    assert times(account_of("mm", replace(memory_bound, copy_us=51), [])) == without_copy
    assert times(account_of("mm", replace(memory_bound, copy_us=46), [])) == pytest.approx(
        without_copy | {"cache": -4, "unexplained": without_copy["unexplained"] + 4}
    )
    counters = {"dram_bytes": 1.35e8, "l2_bytes": 4e8, "tensor_pipe": 0.4, "stalls": "barrier 60%, wait 10%"}
    counters["lines"] = [("gemm.py:12", "T.gemm(a, b, c)", 0.5)]
    counted = account_of("mm", replace(facts, counters=counters), [])
    assert times(counted) == pytest.approx(expected | {"traffic": 5, "unexplained": 4.25})
    assert all(text in repr(counted) for text in ("40% of the cycles", "wait for each other", "at gemm.py:12"))
    scalar = replace(facts, launches=[replace(launches[0], tensor_core_instructions={})], unit="tensor")
    assert times(account_of("mm", scalar, [])) == pytest.approx(expected | {"cuda_cores": 9.25, "unexplained": 0})
    not_tilelang = Facts(roof, card, {}, [], time_us=45, clock_mhz=1600)
    assert times(account_of("mm", not_tilelang, [])) == {"roof": 40, "clock": 5, "unexplained": 0}
    too_fast = times(account_of("mm", replace(facts, time_us=39), []))
    assert too_fast == dict.fromkeys(expected, 0) | {"roof": 40, "unexplained": -1}


@pytest.mark.parametrize("error", [WorkerLost("timeout", "no result after 60 s"), ValueError("no result after all")])
def test_a_variant_that_fails_costs_only_what_it_would_have_shown(error):
    plain = account_of("mm", Facts(Limits("GPU", "measured", 4e10, 1e6, 1000, 3000), H100, {}, [], time_us=45), [])
    stamped = replace(plain, stamp_overhead=0.01)
    for steps, overhead, loss in (([stamped, error], 0.01, "stays unexplained"), ([error], None, "no stamps")):
        account = with_variants(plain, Mock(**{"call.side_effect": [None, *steps]}), 60)
        assert (account.stamp_overhead, times(account)["unexplained"]) == (overhead, 5)
        assert loss in account.notes[-1] and "no result after" in account.notes[-1]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"case": "softmax"}, "one case"),
        ({"hardware": "h1000"}, "unknown hardware class.*h100"),
        ({"timeout": 0}, "timeout"),
        ({"kernel": lambda: torch.neg, "hardware": "h100"}, "no account can be predicted.*no TileLang program"),
    ],
)
def test_bad_input_is_named(arguments, cause):
    with pytest.raises(InputError, match=cause):
        kk.diagnose(**{"case": quadruple(4096)} | arguments)


@pytest.mark.gpu
def test_every_block_of_a_gemm_is_stamped(ragged):
    account = kk.diagnose(ragged, TILES, gemm, reps=3)
    assert not account.predicted and account.stamp_overhead is not None, account
    assert len(account.blocks) == 134 and account.blocks["sm"].nunique() > 1
    assert (account.blocks["end_us"] > account.blocks["start_us"]).all()
    assert "with its products left out" in repr(account)
    assert times(account)["roof"] == pytest.approx(kk.limits(ragged).time_us)


@pytest.mark.gpu
def test_counters_name_a_line_of_the_python_source(ncu):
    evidence = repr(kk.diagnose(quadruple(1 << 24), {}, two_passes, reps=3, counters=True))
    assert all(text in evidence for text in ("ncu counts", "long_scoreboard", "test_diagnose.py:")), evidence


@pytest.mark.gpu
def test_each_launch_of_one_program_has_its_own_stamps():
    ran = kk.diagnose(quadruple(1 << 20), {}, two_passes, reps=3).blocks.groupby("launch")
    assert ran.size().tolist() == [256, 256]
    assert ran["end_us"].max()[0] <= ran["start_us"].min()[1]
    with pytest.raises(InputError, match="is wrong"):
        kk.diagnose(replace(quadruple(1 << 20), reference=torch.neg), {}, two_passes)


@pytest.mark.gpu
def test_a_program_that_the_factory_did_not_make_is_stamped_too():
    case = kk.op("grid_count").case()
    assert kk.diagnose(case, reps=3).blocks["launch"].nunique() == 2  # The counts are cleared first.
