import math

import pytest
import tilelang.language as T
import torch

import kernelkit as kk
from kernelkit.core.errors import CompileError

FP8 = ["float8_e4m3fn", "float8_e5m2"]


def convert(N, source, result):
    @T.prim_func
    def main(x: T.Tensor((N,), source), y: T.Tensor((N,), result)):
        with T.Kernel(T.ceildiv(N, 256), threads=64) as block:
            tile = T.alloc_fragment((256,), result)
            T.copy(x[block * 256], tile)
            T.copy(tile, y[block * 256])

    return kk.compile(main)


@pytest.mark.parametrize("name", FP8)
def test_fp8_rounds_to_nearest_even_and_saturates(name, device):
    dtype = getattr(torch, name)
    halves = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(torch.float16).float()  # Has every code and tie.
    x = torch.cat([halves, halves.nextafter(2 * halves), halves.nextafter(0 * halves), torch.tensor([1e30, -1e-30])])
    largest = torch.finfo(dtype).max
    wanted = x.clamp(-largest, largest).to(dtype)
    found = convert(len(x), "float32", name)(x.to(device)).cpu()
    assert torch.equal(found.float().isnan(), x.isnan())
    assert torch.equal(found.view(torch.uint8)[~x.isnan()], wanted.view(torch.uint8)[~x.isnan()])


@pytest.mark.parametrize("name", FP8)
def test_every_fp8_code_is_read(name):
    codes = torch.arange(256, dtype=torch.uint8).view(getattr(torch, name))
    torch.testing.assert_close(convert(256, name, "bfloat16")(codes), codes.bfloat16(), rtol=0, atol=0, equal_nan=True)


def test_an_fp8_product_with_ragged_tiles_and_fp8_arithmetic():
    @T.prim_func
    def main(
        a: T.Tensor((20, 40), "float8_e4m3"),
        b: T.Tensor((16, 40), "float8_e4m3"),
        c: T.Tensor((20, 16), "float16"),
        d: T.Tensor((20, 40), "float8_e5m2"),
        bits: T.Tensor((20, 40), "uint8"),
    ):
        with T.Kernel(1, threads=128):
            a_smem, b_smem = T.alloc_shared((32, 32), "float8_e4m3"), T.alloc_shared((16, 32), "float8_e4m3")
            acc = T.alloc_fragment((32, 16), "float32")
            T.clear(acc)
            for k in T.Pipelined(2, num_stages=2):
                T.copy(a[0, k * 32], a_smem)
                T.copy(b[0, k * 32], b_smem)
                T.gemm(a_smem, b_smem, acc, transpose_B=True)
            T.copy(acc, c[0, 0])
            for i, j in T.Parallel(20, 40):
                d[i, j] = T.if_then_else(a[i, j] < b[0, j], a[i, j] * b[0, j], T.cast(1.5, "float8_e4m3"))
                bits[i, j] = T.reinterpret(a[i, j], "uint8")

    rng = torch.Generator().manual_seed(0)
    a, b = (torch.randint(-7, 8, (rows, 40), generator=rng).float() for rows in (20, 16))
    c, d, bits = kk.compile(main)(a.to(torch.float8_e4m3fn), b.to(torch.float8_e4m3fn))
    assert torch.equal(c, (a @ b.T).half())
    product = (a * b[0]).to(torch.float8_e4m3fn).float()
    assert torch.equal(d.float(), torch.where(a < b[0], product, 1.5).to(torch.float8_e5m2).float())
    assert torch.equal(bits, a.to(torch.float8_e4m3fn).view(torch.uint8))


def test_an_fp8_kernel_passes_the_check():
    codes = torch.arange(120, dtype=torch.uint8).view(torch.float8_e4m3fn)
    case = kk.case(lambda x: x.bfloat16(), codes.repeat(3)[:256])
    assert kk.check(
        kk.build(case, kernel=lambda: convert(256, "float8_e4m3fn", "bfloat16"), device="cpu"), case, device="cpu"
    )


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_functions_that_the_c_target_has_no_rule_for(dtype):
    @T.prim_func
    def functions(x: T.Tensor((2,), dtype), y: T.Tensor((3, 2), dtype)):
        with T.Kernel(1, threads=32):
            for i in T.Parallel(2):
                y[0, i], y[1, i], y[2, i] = T.abs(x[i]), T.exp10(x[i]), T.fmod(x[i], x[1])

    x = torch.tensor([-1.7, 0.75], dtype=getattr(torch, dtype))
    torch.testing.assert_close(kk.compile(functions)(x), torch.stack([x.abs(), 10**x, x.fmod(x[1])]))


def test_print_in_a_tile_program(capfd):
    @T.prim_func
    def main(x: T.Tensor((4,), "bfloat16"), y: T.Tensor((4,), "float8_e4m3fn")):
        with T.Kernel(1, 2, threads=256) as (_, block):
            tile = T.alloc_fragment((2,), "bfloat16")
            T.copy(x[block * 2], tile)
            T.print(tile, msg='100% "half" µ', warp_group_id=1)
            T.copy(tile, y[block * 2])
            if T.get_thread_binding() == 0 and block == 1:
                T.print(y[3], msg="shared")
                T.print(block - 5, msg="integer")
                T.print(x[0] < x[1], msg="test")
                T.print(msg="done")

    kk.compile(main)(torch.tensor([1, 2.5, -3, 500], dtype=torch.bfloat16))
    first, second = (f"BlockIdx=(0, {block}, 0), ThreadIdx=(0, 0, 0)" for block in (0, 1))
    assert capfd.readouterr().out.splitlines() == [
        f"msg='100% \"half\" µ' {first}: buffer=tile, index=0, dtype=bfloat16_t value=1.000000",
        f"msg='100% \"half\" µ' {first}: buffer=tile, index=1, dtype=bfloat16_t value=2.500000",
        f"msg='100% \"half\" µ' {second}: buffer=tile, index=0, dtype=bfloat16_t value=-3.000000",
        f"msg='100% \"half\" µ' {second}: buffer=tile, index=1, dtype=bfloat16_t value=500.000000",
        f"msg='shared' {second}: dtype=fp8_e4_t value=448.000000",
        f"msg='integer' {second}: dtype=int value=-4",
        f"msg='test' {second}: dtype=bool value=true",
        f"msg='done' {second}",
    ]


def test_print_in_a_program_written_per_thread(capfd):
    @T.prim_func
    def main(x: T.Tensor((32,), "int32"), y: T.Tensor((32,), "int32")):
        with T.Kernel(1, threads=32):
            thread = T.get_thread_binding()
            y[thread] = T.shfl_xor(x[thread], 1)
            if thread == 6:
                T.print(y[thread], msg="y")

    kk.compile(main)(torch.arange(32, dtype=torch.int32))
    assert capfd.readouterr().out == "msg='y' BlockIdx=(0, 0, 0), ThreadIdx=(6, 0, 0): dtype=int value=7\n"


@pytest.mark.parametrize("name", ["float4_e2m1fn", "float8_e8m0fnu"])
def test_a_dtype_that_the_cpu_lacks_is_named(name):
    with pytest.raises(CompileError, match=f"dtype {name}, which the CPU does not have"):
        convert(256, "float32", name).launcher(torch.device("cpu"))


@pytest.mark.parametrize("name", ["float4_e2m1fn_x2", "uint4", "bits8"])
def test_an_example_of_an_unsupported_dtype_is_refused(name):
    x = torch.zeros(4, 4, dtype=torch.uint8).view(getattr(torch, name))
    for arguments in ({}, {"inputs": lambda device: x}):
        with pytest.raises(ValueError, match=f"does not support the dtype {name}"):
            kk.case(lambda x: x.view(torch.uint8), *([] if arguments else [x]), **arguments)


@pytest.mark.parametrize("kind", ["sum", "abssum"])
@pytest.mark.parametrize("dim", [0, 1])
def test_a_tile_is_summed_before_it_joins_a_running_sum(kind, dim, device):
    @T.prim_func
    def main(x: T.Tensor((32, 32), "float32"), y: T.Tensor((32,), "float32")):
        with T.Kernel(1, threads=32):
            tile, total = T.alloc_fragment((32, 32), "float32"), T.alloc_fragment((32,), "float32")
            T.copy(x, tile)
            T.fill(total, 1e7)
            T.reduce(tile, total, kind, dim, False)
            T.copy(total, y)

    x = (torch.ones(32, 32, device=device).tril() * 0.25).index_fill(1, torch.tensor([0], device=device), -1)
    wanted = 1e7 + (x.abs() if kind == "abssum" else x).sum(dim)
    assert torch.equal(kk.compile(main)(x), wanted)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_constant_keeps_all_its_digits(dtype):
    values = [math.pi, 2.0**24, -1e-20 / 3, torch.finfo(torch.float32).max]

    @T.prim_func
    def main(x: T.Tensor((4,), dtype), y: T.Tensor((4,), dtype)):
        with T.Kernel(1, threads=32):
            y[0] = x[0] * T.cast(T.float64(values[0]), dtype)
            y[1] = x[1] * T.cast(T.float64(values[1]), dtype)
            y[2] = x[2] * T.cast(T.float64(values[2]), dtype)
            y[3] = x[3] * T.cast(T.float64(values[3]), dtype)

    wanted = torch.tensor(values, dtype=getattr(torch, dtype))
    assert torch.equal(kk.compile(main)(torch.ones_like(wanted)), wanted)
