"""Masks with a window or aligned at the end, decoding, packed sequences and paged caches, against plain softmax."""

from functools import partial

import pytest
import torch

import kernelkit as kk
from kernelkit.app.testing import compiling
from kernelkit.core.errors import InputError
from kernelkit.core.hardware import load_hardware
from kernelkit.core.targets import target_of
from kernelkit.kernels.attention import serving
from kernelkit.runtime.candidates import candidate

pytestmark = pytest.mark.attention
attention, varlen, paged = map(kk.op, ("attention", "attention_varlen", "attention_paged"))
MASKED = {"scale": 0.3, "window": 37, "align": "end"}


def seen(S, S_KV, window=None, align="end"):
    distance = torch.arange(S)[:, None] + (S_KV - S) * (align == "end") - torch.arange(S_KV)
    return (distance >= 0) & (distance < (window or 10**9))


def truth(q, k, v, scale=None, **mask):
    """Causal, for [..., H, S, D]."""
    k, v = (x.double().cpu().repeat_interleave(q.shape[-3] // x.shape[-3], -3) for x in (k, v))
    scores = q.double().cpu() @ k.mT * (scale or q.shape[-1] ** -0.5)
    return scores.masked_fill(~seen(*scores.shape[-2:], **mask), -torch.inf).softmax(-1).nan_to_num() @ v


def assert_close(result, expected):
    tolerance = 1e-5 if result.dtype == torch.float32 else 4e-3
    torch.testing.assert_close(result.double().cpu(), expected, rtol=tolerance, atol=tolerance)


def ints(values, device):
    return torch.tensor(values, dtype=torch.int32, device=device)


@pytest.mark.parametrize(("S", "S_KV"), [(331, 331), (70, 459), (331, 99), (1, 50)])
def test_a_window_aligned_at_the_end(S, S_KV, device):
    inputs = attention.case("float16", H=2, S=S, S_KV=S_KV, D=64).inputs(device)
    assert_close(attention(*inputs, **MASKED), truth(*inputs, **MASKED))


@pytest.mark.gpu
@pytest.mark.parametrize("mask", [{"align": "end"}, {"window": 200, "align": "start"}], ids=str)
def test_hopper_blocks_pass_between_masked_tiles(mask, hopper):
    inputs = attention.case("float16", B=2, H=3, S=779, S_KV=395, D=128).inputs(hopper)
    assert_close(attention(*inputs, causal=True, **mask, schedule={"blocks": 5}), truth(*inputs, **mask))


def test_the_gradient_follows_the_mask(device):
    case = attention.case("bfloat16", H=2, S=150, S_KV=99, D=64, **MASKED)
    verdict = kk.check(attention, case, grad=True, device=device)
    assert verdict, verdict


def test_a_new_scale_compiles_nothing(device):
    q, k, v = attention.case("bfloat16", H=2, S=150, S_KV=99, D=64).inputs(device)
    attention(q.requires_grad_(), k, v, **MASKED).sum().backward()
    options, weights = MASKED | {"scale": 1}, torch.randn_like(q)
    with compiling() as compiled:
        results = [f(q, k, v, **options).to(q) for f in (attention, truth)]
        gradients = [torch.autograd.grad(o, q, weights)[0] for o in results]
    assert compiled == []
    for ours, expected in (results, gradients):
        assert (ours - expected).norm() < 0.02 * expected.norm()


@pytest.mark.gpu
@pytest.mark.parametrize(("dtype", "D", "mask"), [("bfloat16", 80, {"align": "start"}), ("float16", 40, MASKED)])
def test_hopper_gradients_pass_between_tiles(dtype, D, mask, hopper):
    """Some tiles have one step, and some none that the mask leaves. The sums repeat bit for bit."""
    for S, S_KV in (779, 395), (200, 651):
        case = attention.case(dtype, B=2, H=6, H_KV=2, S=S, S_KV=S_KV, D=D)
        inputs = [x.requires_grad_() for x in case.inputs(hopper)]
        o = truth(*inputs, **mask).to(inputs[0])
        tensors = [x.detach() for x in (*inputs, o, torch.randn_like(o))]
        backward = partial(kk.op("attention_backward"), *tensors, causal=True, **mask, schedule={"blocks": 5})
        for ours, again, expected in zip(
            backward(), backward(), torch.autograd.grad(o, inputs, tensors[-1]), strict=True
        ):
            assert torch.equal(ours, again) and (ours - expected).float().norm() < 0.01 * expected.float().norm()


def test_defaults_leave_a_cases_id_and_counts_follow_the_mask():
    assert attention.case(scale=None, window=None, align="start").id == attention.case().id
    assert "window" not in attention.case().id
    case = attention.case(B=2, H=1, S=70, S_KV=459, D=32, **MASKED)
    mask = seen(70, 459, 37)
    assert (case.flop, case.mem_bytes) == (2 * 4 * 32 * mask.sum(), 2 * 2 * 32 * 4 * (70 + mask.any(0).sum()))
    case = paged.case()
    assert case.flop == 4 * 2 * 32 * case.inputs("cpu")[-1].sum() and not case.estimated


@pytest.mark.parametrize("bad", [{"window": 0}, {"window": 2.5}, {"align": "last"}, {"scale": -1.0}], ids=str)
def test_bad_options_are_named(bad):
    with pytest.raises(InputError, match=next(iter(bad))):
        attention(*attention.case().inputs("cpu"), **bad)


def test_few_queries_take_the_decoding_program():
    def factory(hardware, **dims):
        case = attention.case("float16", H=32, H_KV=8, **dims)
        return candidate(case, None, target_of(load_hardware(hardware))).factory

    assert factory("h100", S=1, S_KV=4096) is factory("a100", S=4, S_KV=4096) is serving.attention_decoding
    assert factory("h100", S=512, S_KV=4096) is not serving.attention_decoding


def test_decoding_splits_the_keys_of_a_cache_that_is_read_in_place(device):
    case = attention.case("float16", B=2, H=4, H_KV=1, S=3, S_KV=2999, D=64, causal=True, align="end")
    q, k, v = case.inputs(device)
    if device == "cuda":
        k, v = k[:, :, :2701], v[:, :, :2701]
        result = attention(q, k, v, causal=True, align="end")
    else:  # The op takes this program only on a GPU.
        result = kk.build(case, kernel=serving.DECODING, device=device)(q, k, v)
    assert_close(result, truth(q, k, v))


def test_packed_sequences_with_a_window(device):
    q, k, v, *_ = varlen.case("float16", TOKENS=300, TOKENS_KV=400, H=4, H_KV=2, D=64).inputs(device)
    q_offsets, k_offsets = [2, 150, 150, 151, 160, 290], [0, 200, 230, 330, 330, 390]
    k[200:230] = v[200:230] = v[390:] = torch.nan
    expected = torch.zeros(q.shape, dtype=torch.float64)
    for i in (0, 2, 4):
        queries, keys = slice(*q_offsets[i : i + 2]), slice(*k_offsets[i : i + 2])
        heads = (x.transpose(0, 1) for x in (q[queries], k[keys], v[keys]))
        expected[queries] = truth(*heads, scale=0.3, window=37).transpose(0, 1)
    offsets = ints(q_offsets, device), ints(k_offsets, device).long()
    assert_close(varlen(q, k, v, *offsets, scale=0.3, window=37), expected)
    if device == "cuda" and torch.cuda.get_device_capability() == (9, 0):  # Each block then claims several tiles.
        assert_close(varlen(q, k, v, *offsets, scale=0.3, window=37, schedule={"blocks": 3}), expected)


def test_packed_queries_with_no_keys_get_zeros_without_a_mask(device):
    """Those of an empty sequence, and those outside every sequence."""
    q, k, v, *_ = varlen.case("float16", TOKENS=300, TOKENS_KV=200, H=2, D=32).inputs(device)
    expected = torch.zeros(q.shape, dtype=torch.float64)
    heads = (x.double().cpu().transpose(0, 1) for x in (q[150:290], k, v))
    expected[150:290] = torch.nn.functional.scaled_dot_product_attention(*heads).transpose(0, 1)
    assert_close(varlen(q, k, v, ints([2, 150, 290], device), ints([0, 0, 200], device)), expected)


@pytest.mark.parametrize(
    ("offsets", "cause"), [([0, 9, 5, 64], r"\[2\]"), ([-1, 0, 5, 64], r"\[0\]"), ([0, 5, 9, 10**9], r"\[3\]")]
)
def test_bad_offsets(offsets, cause, device):
    q, k, v, good, _ = varlen.case().inputs(device)
    with pytest.raises(InputError, match="k_offsets" + cause):
        varlen(q, k, v, good, ints(offsets, device))
    with pytest.raises(InputError, match="q_offsets" + cause):
        varlen(q, k[:0], v[:0], ints(offsets, device), good * 0)
    assert varlen(q, k, v, good, ints(offsets, device), validate=False).isfinite().all()


def paged_truth(q, k_pages, v_pages, page_table, lengths, **options):
    keys = [
        [x[row.clamp(0)].flatten(0, 1)[:n].transpose(0, 1) for x in (k_pages, v_pages)]
        for row, n in zip(page_table, lengths, strict=True)
    ]
    return torch.stack([truth(x, *kv, **options) for x, kv in zip(q, keys, strict=True)])


def test_a_ragged_batch_of_pages_with_freed_ones_before_the_window(device):
    q, k, v, *_ = paged.case("float16", B=300, H=4, H_KV=1, S=2, D=64, P=200).inputs(device)
    table, lengths = torch.randint(1, 200, (300, 130), device=device), torch.arange(300, device=device) % 5
    lengths[[3, 280]] = torch.tensor([2000, 1111], device=device)
    expected = paged_truth(q, k, v, table, lengths, window=900)
    table[3, :68], k[0], v[0] = -1, torch.nan, torch.nan
    assert_close(paged(q, k, v, table, lengths, window=900), expected)


@pytest.mark.parametrize(
    ("page", "length", "cause"),
    [(8, 64, r"page_table\[1\]"), (-1, 1, r"page_table\[1\]"), (0, 65, r"lengths\[1\]"), (10**9, -1, r"lengths\[1\]")],
)
def test_bad_pages_and_lengths(page, length, cause, device):
    q, k, v, table, lengths = paged.case().inputs(device)
    table[1], lengths[1] = page, length
    with pytest.raises(InputError, match=cause):
        paged(q, k, v, table, lengths)
    assert paged(q, k, v, table, lengths, validate=False).isfinite().all()


@pytest.mark.gpu
def test_a_captured_step_is_replayed_with_new_lengths():
    q, k, v, _, lengths = paged.case("float16", B=5, H=8, H_KV=2, D=128, P=300, PAGES=200).inputs("cuda")
    table = torch.randint(300, (5, 200), dtype=torch.int32, device="cuda")
    paged(q, k, v, table, lengths, validate=False)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        o = paged(q, k, v, table, lengths, validate=False)
    lengths.copy_(ints([1, 3200, 0, 777, 65], "cuda"))
    graph.replay()
    assert_close(o, paged_truth(q, k, v, table, lengths))


def test_a_whole_decoding_step_reads_nothing_on_the_host(device, monkeypatch):
    q, k, v, _, lengths = paged.case("float16", B=2, H=4, H_KV=2, D=64, P=4, PAGE=16).inputs(device)
    table, positions, slots = ints([[0, 1], [2, 3]], device), ints([[0], [0]], device), ints([0, 32], device)
    cos, sin = torch.randn(2, 32, 32, dtype=q.dtype, device=device)
    new = torch.randn(2, 2, 2, 64, dtype=q.dtype, device=device)
    lengths.fill_(1)

    def step():
        kk.op("kv_append")(k, v, *new, slots, validate=False)
        return paged(kk.op("rope")(q, cos, sin, positions, validate=False), k, v, table, lengths, validate=False)

    with monkeypatch.context() as patch:
        for name in ("item", "tolist", "cpu", "__bool__", "__int__"):
            patch.setattr(torch.Tensor, name, lambda *_: pytest.fail("the host read a tensor"))
        step()
    if device == "cuda":
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            o = step()
    for x, values in ((lengths, [20, 7]), (positions, [[19], [6]]), (slots, [19, 38])):
        x.copy_(ints(values, device))
    if device == "cuda":
        graph.replay()
    else:
        o = step()
    assert torch.equal(k[1, 3], new[0, 0]) and torch.equal(v[2, 6], new[1, 1])
    assert_close(o, paged_truth(kk.op("rope")(q, cos, sin, positions), k, v, table, lengths))


@pytest.mark.parametrize("hardware", ["a100", "h100"])
def test_a_released_schedule_of_the_backward_still_traces(hardware):
    case = kk.op("attention_backward").case("bfloat16", B=1, H=1, S=256, D=64)
    chosen = candidate(case, None, target_of(load_hardware(hardware)))
    knobs = {"rows": 64, "step_keys": 64, "step_queries": 64, "stages": 2, "threads": 128, "tma": True}
    assert len(chosen.trace(chosen.schedule(knobs))[1]) >= 1


@pytest.mark.parametrize("name", ["attention_varlen", "attention_paged", "grouped_matmul"])
def test_the_backward_of_a_ragged_batch_counts_about_twice_the_work(name):
    for case in (kk.op(name).case(), kk.op(name).cases("bench-gpu")[0]):
        assert 2 <= case.backward().flop / case.flop < 3.5
