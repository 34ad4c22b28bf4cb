import random

import pytest
import torch

from dsv4_cute import SwiGLU, quantize_fp8, quantize_mxfp4, quantize_nvfp4, run_grouped_gemm
from testkit.compare import assert_rows_close, assert_same_bits
from testkit.gemm import MODES, ends_of, error_bound, exact_gemm, ones, pack, random_fp4
from tests.support.graphs import capture
from tests.support.guards import Guards

each_mode = pytest.mark.parametrize("mode", MODES)


def rows(count, k, device):
    return torch.randn(count, k, device=device, dtype=torch.bfloat16)


def one_rows(count, device):
    return torch.ones(count, 256, device=device, dtype=torch.bfloat16)


def assert_all_near(y, value):
    assert_rows_close(y, torch.full(y.shape, value, dtype=torch.float64), 2**-8)


@pytest.mark.parametrize(
    ("gate", "up", "limit", "expected"), [(1, 4, None, 2.9242), (20, -30, 10.0, -99.995), (-20, 1, 10.0, -4.1223e-8)]
)
def test_gate_and_up_keep_their_own_scale_and_limits(device, gate, up, limit, expected):
    global_scale = torch.tensor([abs(gate) / 256] * 16 + [abs(up) / 256] * 16, device=device)[:, None]
    weights = ones("nvfp4", 1, 32, device, global_scale=global_scale)
    weights.codes[:, :16] |= 0x88 * (gate < 0)
    weights.codes[:, 16:] |= 0x88 * (up < 0)
    assert_all_near(run_grouped_gemm(one_rows(3, device), pack("nvfp4", weights), swiglu=SwiGLU(limit)), expected)


@each_mode
def test_empty_experts_and_no_rows(device, mode):
    packed, x = pack(mode, ones(mode, 5, 64, device)), one_rows(130, device)
    assert (run_grouped_gemm(x, packed, ends_of([0, 1, 0, 129, 0], device)) == 256).all()
    assert (run_grouped_gemm(x, packed, ends_of([0] * 5, device)) == 0).all()
    assert run_grouped_gemm(x[:0], packed, ends_of([0] * 5, device)).shape == (0, 64)


def test_the_smallest_subnormal_scale(device):
    packed = pack("nvfp4", ones("nvfp4", 1, 16, device, scale_byte=0x01))
    assert (run_grouped_gemm(one_rows(1, device), packed) == 0.5).all()


@each_mode
@pytest.mark.parametrize("swiglu", [None, SwiGLU(10.0)])
def test_nan_stays_in_its_row(device, mode, swiglu):
    packed, ends = pack(mode, random_fp4(mode, (3, 96, 160), device)), ends_of([5, 0, 14], device)
    x = rows(40, 160, device)
    clean = run_grouped_gemm(x, packed, ends, swiglu=swiglu)
    x[19:], x[5, 7] = torch.nan, torch.nan
    out = run_grouped_gemm(x, packed, ends, swiglu=swiglu, out=torch.full_like(clean, torch.nan))
    assert out[5].isnan().all()
    assert (out[19:] == 0).all()
    out[5] = clean[5]
    assert_same_bits(out, clean)


@each_mode
@pytest.mark.parametrize("seed", range(24))
def test_random_shapes_and_offsets(device, mode, seed):
    draw = random.Random(seed)
    experts = draw.choice([1, 2, 5, 33, 70])
    n = 16 * draw.randint(1, 40 if experts < 10 else 6)
    k = (16 if mode == "nvfp4" else 32) * draw.randint(1, draw.choice([8, 80]))
    most = draw.choice([2, 12, 40, 150, 400])
    counts = [draw.randint(0, most) * (draw.random() < 0.8) for _ in range(experts)]
    swiglu = draw.choice([None, None, SwiGLU(10.0), SwiGLU(0.7, 1.702, 1.0), SwiGLU()]) if n >= 64 else None
    weights = random_fp4(mode, (experts, n, k), device)
    bias = torch.randn(experts, n, device=device) if draw.random() < 0.5 else None
    x = rows(sum(counts) + draw.choice([0, 0, 1, 37]), k, device)
    ends = ends_of([0] * draw.randint(0, 1) + counts, device, draw.choice([torch.int32, torch.int64]))
    guards = Guards(device)
    out = guards.empty((len(x), n // 2 if swiglu else n), torch.bfloat16)
    assert run_grouped_gemm(x, pack(mode, weights, bias), ends, swiglu=swiglu, out=out) is out
    assert_rows_close(out, exact_gemm(mode, x, weights, counts, bias, swiglu), error_bound(mode, swiglu))
    guards.check()


ROW_TYPES = {
    "fp16": lambda x: x.half(),
    "nvfp4": quantize_nvfp4,
    "nvfp4-tensor": lambda x: quantize_nvfp4(x, "tensor"),
    "mxfp4": quantize_mxfp4,
    "fp8": quantize_fp8,
    "fp8-row": lambda x: quantize_fp8(x, None),
}


@pytest.mark.parametrize(
    ("mode", "kind"),
    [("nvfp4", kind) for kind in ROW_TYPES]
    + [("mxfp4", "nvfp4"), ("mxfp4-fp8", "fp8"), ("mxfp4-fp8", "fp16")]
    + [("mxfp4-fp8-fast", kind) for kind in ("fp8", "fp8-row", "fp16")],
)
@pytest.mark.parametrize("counts", [[2, 0, 3], [20, 1, 45], [200, 0, 170]])
def test_row_types(device, mode, kind, counts):
    weights, bias = random_fp4(mode, (3, 160, 1184), device), torch.randn(3, 160, device=device)
    x = ROW_TYPES[kind](rows(sum(counts), 1184, device) * torch.rand(sum(counts), 1, device=device).bfloat16())
    packed = pack(mode, weights, bias)
    for swiglu in None, SwiGLU(10.0):
        y = run_grouped_gemm(x, packed, ends_of(counts, device), swiglu=swiglu)
        assert y.dtype == (torch.float16 if kind == "fp16" else torch.bfloat16)
        assert_rows_close(y, exact_gemm(mode, x, weights, counts, bias, swiglu), error_bound(mode, swiglu))


@each_mode
def test_strided_unaligned_and_aliased_tensors(device, mode):
    packed, x, ends = (
        pack(mode, random_fp4(mode, (2, 256, 256), device)),
        rows(50, 256, device),
        ends_of([20, 30], device),
    )
    expected = run_grouped_gemm(x, packed, ends)
    shifted = x.new_empty(x.numel() + 1)[1:].view_as(x).copy_(x)
    assert_same_bits(run_grouped_gemm(shifted, packed, ends.repeat_interleave(2)[::2]), expected)
    assert_same_bits(run_grouped_gemm(x.T.contiguous().T.requires_grad_(), packed, ends), expected)
    wide = x.new_zeros(50, 259)
    run_grouped_gemm(x, packed, ends, out=wide[:, 3:])
    assert_same_bits(wide, torch.cat([x.new_zeros(50, 3), expected], 1))
    assert_same_bits(run_grouped_gemm(x, packed, ends, out=x), expected)


@each_mode
def test_torch_compile_traces_it(device, mode):
    packed = pack(mode, random_fp4(mode, (2, 64, 128), device))

    def layer(x, ends):
        return run_grouped_gemm(x * 2, packed, ends, swiglu=SwiGLU(10.0)) * 2

    torch.compiler.reset()
    inductor = device.type != "cpu" and mode == "nvfp4"
    compiled = torch.compile(layer, fullgraph=True, backend="inductor" if inductor else "aot_eager")
    for counts in [3, 4], [9, 30]:
        x, ends = rows(sum(counts), 128, device), ends_of(counts, device)
        assert_same_bits(compiled(x, ends), layer(x, ends))


@pytest.mark.parametrize("ends", [[3, 2], [2, 9], [-1, 4], [1, 2, 4]])
def test_the_cpu_refuses_bad_offsets(ends):
    with pytest.raises(ValueError, match="expert_offsets"):
        run_grouped_gemm(one_rows(4, "cpu"), pack("nvfp4", ones("nvfp4", 2, 16, "cpu")), torch.tensor(ends))


@pytest.mark.parametrize(
    ("change", "error", "words"),
    [
        ({"x": torch.ones(4, 256)}, TypeError, "x must have dtype .* float32|torch.float32"),
        ({"x": torch.ones(4, 128).bfloat16()}, ValueError, r"x must have shape \(T, 256\)"),
        ({"x": torch.ones(4, 256, device="meta").bfloat16()}, ValueError, "x must be on cpu"),
        ({"x": quantize_mxfp4(torch.ones(4, 256))}, TypeError, "Mxfp4Tensor"),
        ({"x": quantize_fp8(torch.ones(4, 256), 64)}, ValueError, "groups of 128"),
        ({"weights": ones("mxfp4", 2, 16, "cpu")}, TypeError, "pack_weights"),
        ({"expert_offsets": None}, ValueError, "2 experts"),
        ({"expert_offsets": torch.ones(2)}, TypeError, "expert_offsets"),
        ({"expert_offsets": torch.ones(4, dtype=torch.int32)}, ValueError, r"\(2,\) or \(3,\)"),
        ({"swiglu": 10.0}, TypeError, "SwiGLU"),
        ({"out": torch.ones(4, 8).bfloat16()}, ValueError, "out must have shape"),
    ],
)
def test_bad_arguments(change, error, words):
    packed = pack("mxfp4-fp8", ones("mxfp4", 2, 16, "cpu"))
    arguments = {"x": one_rows(4, "cpu"), "weights": packed, "expert_offsets": torch.tensor([1, 4])}
    with pytest.raises(error, match=words):
        run_grouped_gemm(**arguments | change)


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_the_gpu_clamps_bad_offsets(cuda, dtype):
    draw, limits = random.Random(0), torch.iinfo(dtype)
    packed, x = pack("nvfp4", random_fp4("nvfp4", (40, 64, 128), cuda)), rows(300, 128, cuda)
    for _ in range(50):
        ends = [draw.randint(-20, 10 * e + 10) for e in range(40)]
        ends[draw.randrange(40)] = draw.choice([limits.min, limits.max, limits.max // 2 + 6, -1, 301, 5])
        clamped = torch.tensor(ends).clamp(0, 300).cummax(0).values.to(cuda)
        guards = Guards(cuda)
        out = run_grouped_gemm(
            x, packed, torch.tensor(ends, dtype=dtype).to(cuda), out=guards.empty((300, 64), x.dtype)
        )
        assert_same_bits(out, run_grouped_gemm(x, packed, clamped))
        guards.check()


@each_mode
@pytest.mark.parametrize("tokens", [8, 200, 2000])
def test_a_graph_replays_with_new_offsets(cuda, mode, tokens):
    weights = random_fp4(mode, (6, 512, 1024), cuda)
    packed, x, ends = pack(mode, weights), rows(tokens, 1024, cuda), ends_of([0] * 5 + [tokens], cuda)
    replay, y = capture(lambda: run_grouped_gemm(x, packed, ends, swiglu=SwiGLU(10.0)))
    for live in tokens, tokens // 2, 0:
        counts = torch.bincount(torch.randint(6, (live,)), minlength=6).tolist()
        x.normal_()
        ends.copy_(ends_of(counts, cuda))
        replay()
        assert_rows_close(y, exact_gemm(mode, x, weights, counts, swiglu=SwiGLU(10.0)), 6e-3)


@each_mode
@pytest.mark.parametrize("tokens", [6, 400, 3000])
def test_two_streams_give_the_same_bits_every_time(cuda, mode, tokens):
    packed, x = pack(mode, random_fp4(mode, (8, 2048, 2048), cuda)), rows(tokens, 2048, cuda)
    ends = ends_of(torch.bincount(torch.randint(8, (tokens,)), minlength=8).tolist(), cuda)

    def chain():  # each launch overlaps the end of the one that makes its rows
        return run_grouped_gemm(run_grouped_gemm(x, packed, ends), packed, ends)

    expected, streams, results = chain(), [torch.cuda.Stream(), torch.cuda.Stream()], []
    torch.cuda.synchronize()
    for i in range(50):
        with torch.cuda.stream(streams[i % 2]):
            results.append(chain())
    torch.cuda.synchronize()
    for result in results:
        assert_same_bits(result, expected)


@each_mode
@pytest.mark.parametrize(("experts", "n", "k"), [(4, 6144, 7168), (1, 6144, 7168), (48, 7168, 3072)])
def test_real_sizes(cuda, mode, experts, n, k):
    weights = random_fp4(mode, (experts, n, k), cuda)
    packed = pack(mode, weights)
    for tokens, swiglu in (1, None), (6, SwiGLU(10.0)), (20 * experts, None), (300 * min(experts, 20), SwiGLU(10.0)):
        counts = torch.bincount(torch.randint(experts, (tokens,)), minlength=experts).tolist()
        x = rows(tokens, k, cuda)
        y = run_grouped_gemm(x, packed, ends_of(counts, cuda), swiglu=swiglu)
        assert_rows_close(y, exact_gemm(mode, x, weights, counts, swiglu=swiglu), error_bound(mode, swiglu))


def test_a_result_past_2_to_the_32_bytes(cuda):
    weights, x = random_fp4("nvfp4", (1, 7168, 256), cuda), rows(299_600, 256, cuda)
    y = run_grouped_gemm(x, pack("nvfp4", weights))
    for part in slice(0, 200), slice(149_700, 149_900), slice(-200, None):
        assert_rows_close(y[part], exact_gemm("nvfp4", x[part], weights, [200]), 4e-3)


def test_weights_past_2_to_the_31_bytes(cuda):
    weights, x, counts = random_fp4("nvfp4", (100, 6144, 7168), cuda), rows(1, 7168, cuda), [0] * 99 + [1]
    y = run_grouped_gemm(x, pack("nvfp4", weights), ends_of(counts, cuda))
    assert_rows_close(y, exact_gemm("nvfp4", x, weights, counts), 4e-3)
