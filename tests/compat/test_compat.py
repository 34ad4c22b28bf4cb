"""`dsv4_cute.compat`: quantizers, layouts and the indexer. The GEMMs are in test_compat_gemm.py."""

import inspect

import pytest
import torch

from dsv4_cute import compat, quantize_fp8
from dsv4_cute.ops.quantize import reference
from testkit.compare import assert_rows_close, assert_same_bits

BF16, FP4, E4M3 = torch.bfloat16, torch.float4_e2m1fn_x2, torch.float8_e4m3fn
GROUPED = "mat_a mat_b scale_a scale_b expert_offsets global_scale_a global_scale_b"
TUNING = "mma_tiler_mn cluster_shape_mn"
PROMISED_ARGUMENTS = {
    "quantize_to_nvfp4": "x block_size",
    "quantize_weight_to_nvfp4": "w_bf16 block_size",
    "quantize_activation_nvfp4": "x global_scale block_size",
    "quantize_nvfp4_gpu": "x global_scale block_size",
    "quantize_nvfp4_gpu_fused": "x divisor",
    "mhc_rmsnorm_quantize_nvfp4": "X_l A_l norm_weight eps divisor",
    "rmsnorm_quantize_nvfp4": "x_bf16 norm_weight eps divisor",
    "dequantize_nvfp4": "x_fp4 x_sf gsa shape",
    "quantize_to_e2m1": "x",
    "cutlass_nvfp4_blockscaled_gemm": "x_fp4 x_sf w_fp4 w_sf M N K alpha compute",
    "interleave_l1_weights": "w granularity_bf16",
    "deinterleave_l1_weights": "w granularity_bf16",
    "make_b_k_major": "b",
    "pad_and_swizzle_single": "s",
    "compute_expert_offsets": "tokens_per_expert num_experts device",
    "run_nvfp4_grouped_gemm": f"{GROUPED} {TUNING} compute",
    "run_fused_swiglu_grouped_gemm": f"{GROUPED} swiglu_limit {TUNING} compute",
    "warmup_compilation": f"num_experts K_packed N_packed device {TUNING} compute",
    "warmup_fused_swiglu_compilation": f"num_experts K_packed N_packed device swiglu_limit {TUNING} compute",
    "indexer_fp8_score_topk": "q k_fp8 k_scale w_h topk_indices n_ih ihd top_k",
}


def random_bytes(*shape, device):
    return torch.randint(256, shape, dtype=torch.uint8, device=device)


def uneven_rows(device):
    return (torch.randn(5, 256, device=device) * torch.logspace(-2, 2, 5, device=device)[:, None]).to(BF16)


def assert_quantized_as(codes, scales, expected):
    assert (codes.dtype, scales.dtype) == (FP4, E4M3)
    assert_same_bits(codes.view(torch.uint8), expected.codes)
    assert_same_bits(scales, expected.scales)


def swizzled_by_formula(s):
    rows, columns = s.shape
    across = -(-columns // 4)
    r, c = torch.arange(rows, device=s.device)[:, None], torch.arange(columns, device=s.device)
    flat = s.new_zeros(-(-rows // 128) * across * 512)
    flat[(r // 128 * across + c // 4) * 512 + r % 32 * 16 + r % 128 // 32 * 4 + c % 4] = s
    return flat


@pytest.mark.parametrize("name", PROMISED_ARGUMENTS)
def test_argument_names(name):
    assert " ".join(inspect.signature(getattr(compat, name)).parameters) == PROMISED_ARGUMENTS[name]


def test_constants():
    assert compat.SF_VEC_SIZE == 16
    assert compat.E2M1_MAGNITUDES == [0, 0.5, 1, 1.5, 2, 3, 4, 6]
    assert [compat.ceil_div(a, 4) for a in (0, 1, 4, 5)] == [0, 1, 1, 2]
    assert [compat.round_up(a, 4) for a in (0, 1, 4, 5)] == [0, 4, 4, 8]
    assert_same_bits(compat._E2M1_MAGNITUDES, torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6]))


@pytest.mark.parametrize(
    ("name", "ours", "theirs", "others"),
    [
        ("quantize_to_nvfp4", "x", "x_bf16", {"block_size": 16}),
        ("quantize_activation_nvfp4", "x", "x_bf16", {"global_scale": 0.5}),
        ("quantize_nvfp4_gpu", "x", "x_bf16", {"global_scale": 0.5}),
        ("quantize_nvfp4_gpu_fused", "x", "x_bf16", {}),
        ("interleave_l1_weights", "w", "w_ekn", {}),
        ("deinterleave_l1_weights", "w", "w_ekn", {}),
        ("make_b_k_major", "b", "b_tensor", {}),
        ("pad_and_swizzle_single", "s", "raw_scale_2d", {}),
        ("assemble_scales_2d_side", "scales", "raw_scales", {}),
        ("assemble_scales_3d_side", "scales", "raw_scales", {}),
    ],
)
def test_the_first_argument_has_both_names(name, ours, theirs, others):
    function, stack = getattr(compat, name), random_bytes(2, 4, 32, device="cpu")
    value = {"x": uneven_rows("cpu"), "s": stack[0]}.get(ours, stack)
    by_ours, by_theirs = (function(**{keyword: value}, **others) for keyword in (ours, theirs))
    assert torch.equal(by_ours[0].view(torch.uint8), by_theirs[0].view(torch.uint8))
    with pytest.raises(TypeError, match="the same argument"):
        function(**{ours: value, theirs: value}, **others)


def test_a_scale_for_the_tensor(device):
    x = uneven_rows(device)
    codes, scales, global_scale = compat.quantize_to_nvfp4(x)
    expected = reference.quantize_nvfp4(x, "tensor")
    assert_quantized_as(codes, scales, expected)
    assert global_scale.shape == ()
    torch.testing.assert_close(global_scale, x.float().abs().max() / 2688)
    assert_same_bits(compat.dequantize_nvfp4(codes, scales, global_scale), reference.dequantize(expected))


@pytest.mark.parametrize("shape", [None, (), (1,), (5,), (5, 1)])
def test_a_given_scale(device, shape):
    x = uneven_rows(device)
    scale = 0.25 if shape is None else torch.rand(shape, device=device) + 0.1
    expected = reference.quantize_nvfp4(x, scale if shape is None else scale.view(-1, 1))
    codes, scales = compat.quantize_activation_nvfp4(x, scale)
    assert_quantized_as(codes, scales, expected)
    assert_same_bits(compat.dequantize_nvfp4(codes, scales, scale), reference.dequantize(expected))


def test_weights_are_quantized_along_their_first_axis(device):
    w = uneven_rows(device).T.contiguous()
    codes, scales, global_scale = compat.quantize_weight_to_nvfp4(w)
    assert (codes.shape, scales.shape) == ((128, 5), (16, 5)) and codes.is_contiguous() and scales.is_contiguous()
    assert_quantized_as(codes.T, scales.T, reference.quantize_nvfp4(w.T, "tensor"))
    torch.testing.assert_close(global_scale, w.float().abs().max() / 2688)


@pytest.mark.parametrize("dtype", [BF16, torch.float32])
@pytest.mark.parametrize("name", ["quantize_to_e2m1", "_quantize_to_e2m1"])
def test_a_global_scale_of_one(device, name, dtype):
    x = torch.tensor([compat.E2M1_MAGNITUDES * 2], dtype=dtype, device=device) * 4
    codes, scales = getattr(compat, name)(x)
    assert codes.view(torch.uint8).tolist() == [[0x10, 0x32, 0x54, 0x76] * 2]
    assert scales.float().tolist() == [[4]]


@pytest.mark.parametrize("divisor", [2688.0, 100.0])
def test_a_scale_for_each_row(device, divisor):
    x = uneven_rows(device)
    codes, scales, row_scales = compat.quantize_nvfp4_gpu_fused(x, divisor)
    torch.testing.assert_close(row_scales, x.float().abs().amax(1) / divisor)
    assert_quantized_as(codes, scales, reference.quantize_nvfp4(x, row_scales[:, None]))


@pytest.mark.parametrize("tokens", [1, 8])
@pytest.mark.parametrize("divisor", [2688.0, 100.0])
def test_mix_norm_and_quantize(device, tokens, divisor):
    X, A = torch.randn(tokens, 4, 7168, device=device).to(BF16), torch.rand(tokens, 4, device=device).to(BF16)
    weight = torch.randn(7168, device=device)
    u = (A.double()[..., None] * X.double()).sum(1)
    z = u * (u.square().mean(1, keepdim=True) + 0.5).rsqrt() * weight
    result = compat.mhc_rmsnorm_quantize_nvfp4(X, A, weight, eps=0.5, divisor=divisor)
    assert result.x_fp4.dtype == FP4
    torch.testing.assert_close(result.gsa, z.abs().amax(1).float() / divisor, rtol=1e-5, atol=0)
    assert_rows_close(compat.dequantize_nvfp4(result.x_fp4, result.x_sf, result.gsa), z, 0.11)  # NVFP4's own is 0.09


def test_norm_and_quantize(device):
    x, weight = uneven_rows(device), torch.randn(256, device=device)
    z = x.double() * (x.double().square().mean(1, keepdim=True) + 0.5).rsqrt() * weight
    result = compat.rmsnorm_quantize_nvfp4(x, weight, 0.5, 100.0)
    assert result.num_tokens == 5
    torch.testing.assert_close(result.gsa, z.abs().amax(1).float() / 100, rtol=1e-5, atol=0)
    # Half of E2M1's widest gap is 1/6 of a block's largest value; the rest is the rounding of its scale.
    error = (compat.dequantize_nvfp4(*result, shape=z.shape) - z).view(5, 16, 16).abs()
    assert (error <= z.view(5, 16, 16).abs().amax(2, keepdim=True) * 0.19).all()


def test_expert_offsets(device):
    expected = torch.tensor([3, 3, 8], dtype=torch.int32, device=device)
    assert_same_bits(compat.compute_expert_offsets([3, 0, 5], 3, device), expected)


def test_interleaving_in_other_runs():
    interleaved = compat.interleave_l1_weights(torch.arange(8), granularity_bf16=2)
    assert interleaved.tolist() == [0, 1, 4, 5, 2, 3, 6, 7]
    assert compat.deinterleave_l1_weights(interleaved, 2).tolist() == list(range(8))


@pytest.mark.parametrize("dtype", [torch.uint8, FP4, E4M3, BF16, torch.float32])
@pytest.mark.parametrize("n", [16, 48])
def test_interleaving(device, dtype, n):
    raw = random_bytes(2, 3, n, dtype.itemsize, device=device)
    order = [half * n // 2 + run * 8 + i for run in range(n // 16) for half in range(2) for i in range(8)]
    w = raw.flatten(2).view(dtype)
    interleaved = compat.interleave_l1_weights(w)
    assert interleaved.dtype == dtype
    assert torch.equal(interleaved.view(torch.uint8), raw[:, :, order].flatten(2))
    assert torch.equal(compat.deinterleave_l1_weights(interleaved).view(torch.uint8), raw.flatten(2))


def test_k_major(device):
    raw = random_bytes(2, 8, 48, device=device)
    b = compat.make_b_k_major(raw.view(FP4))
    assert (b.dtype, b.stride()) == (FP4, (384, 1, 8))
    assert torch.equal(b.view(torch.uint8), raw)


def test_assembled_scales(device):
    by_rows = [random_bytes(rows, 6, device=device) for rows in (3, 0, 129)]
    assert_same_bits(compat.pad_and_swizzle_single(by_rows[2].view(E4M3)), swizzled_by_formula(by_rows[2]).view(E4M3))
    expected = torch.cat([swizzled_by_formula(each) for each in by_rows]).view(384, 8).view(E4M3)
    assert_same_bits(compat.assemble_scales_2d_side([each.view(E4M3) for each in by_rows]), expected)

    by_columns = random_bytes(3, 6, 144, device=device)
    expected = torch.stack([swizzled_by_formula(each.T) for each in by_columns]).view(E4M3)
    for scales in by_columns.view(E4M3), list(by_columns.view(E4M3)):
        assert_same_bits(compat.assemble_scales_3d_side(scales), expected)
        assert_same_bits(compat.assemble_raw_scales_2d3d_3d_side([each.T for each in scales]), expected)


@pytest.mark.parametrize(("keys", "top_k"), [(3000, 512), (100, 100), (10, 16)])
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_one_indexer_query(device, keys, top_k, dtype):
    q, w = torch.randn(64, 128, device=device).to(BF16), torch.randn(64, device=device).to(BF16)
    k = quantize_fp8(torch.randn(keys, 128, device=device).to(BF16))
    picked = torch.full((top_k,), -7, dtype=dtype, device=device)
    compat.indexer_fp8_score_topk(q, k.values.view(torch.uint8), k.scales[:, 0], w, picked, 64, 128, top_k)

    exact_q, exact_k = (reference.dequantize(each, torch.float64) for each in (reference.quantize_fp8(q), k))
    scores, filled = w.double() @ (exact_q @ exact_k.T).relu(), min(keys, top_k)
    assert len(set(picked[:filled].tolist())) == filled
    assert picked[filled:].tolist() == [-1] * (top_k - filled)
    # Keys whose scores are all but equal may trade places.
    assert ((scores[picked[:filled]] - scores.topk(filled).values).abs() <= 2e-3 * scores.abs().max()).all()


def test_the_indexers_buffers_may_be_longer(device):
    q, w = torch.ones(64, 128, dtype=BF16, device=device), torch.ones(64, dtype=BF16, device=device)
    keys = torch.ones(3, 128, device=device).to(E4M3)
    picked = torch.full((4,), -7, dtype=torch.int32, device=device)
    compat.indexer_fp8_score_topk(q, keys, torch.tensor([1.0, 3, 2, 9], device=device), w, picked, 64, 128, 2)
    assert picked.tolist() == [1, 2, -7, -7]


def test_torch_compile(device):
    def round_trip(x):
        codes, scales, row_scales = compat.quantize_nvfp4_gpu_fused(x_bf16=x)
        return compat.dequantize_nvfp4(codes, scales, row_scales), compat.pad_and_swizzle_single(scales)

    x = uneven_rows(device)
    compiled = torch.compile(round_trip, fullgraph=True, backend="aot_eager" if device.type == "cpu" else "inductor")
    for have, want in zip(compiled(x), round_trip(x), strict=True):
        assert_same_bits(have, want)


def zeros(*shape, dtype=torch.uint8):
    return torch.zeros(shape, dtype=dtype)


def one_query(**changes):
    q, k_scale, w_h = zeros(64, 128, dtype=BF16), zeros(9, dtype=torch.float32), zeros(64, dtype=BF16)
    arguments = {"q": q, "k_fp8": zeros(9, 128), "k_scale": k_scale, "w_h": w_h, "n_ih": 64, "ihd": 128, "top_k": 4}
    compat.indexer_fp8_score_topk(**arguments | {"topk_indices": zeros(4, dtype=torch.int32)} | changes)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: compat.quantize_activation_nvfp4(zeros(1, 16, dtype=BF16), "row"), TypeError, "a number or a tensor"),
        (lambda: compat.quantize_nvfp4_gpu_fused(zeros(1, 16, dtype=BF16), 0.0), ValueError, "divisor must be"),
        (lambda: compat.quantize_to_nvfp4(zeros(1, 32, dtype=BF16), 32), ValueError, "block_size must be 16"),
        (lambda: compat.quantize_weight_to_nvfp4(zeros(8, 16, dtype=BF16)), ValueError, r"w_bf16 .* \(8, 16\)"),
        (lambda: compat.compute_expert_offsets([1], 2, "cpu"), ValueError, "must hold 2 counts"),
        (lambda: compat.warmup_compilation(1, 8, 8, "cpu", 10.0), TypeError, "mma_tiler_mn must be a pair"),
        (lambda: compat.interleave_l1_weights(zeros(2, 16), 0), ValueError, "granularity_bf16 must be"),
        (lambda: compat.interleave_l1_weights(zeros(2, 24)), ValueError, r"multiple of 16, but has \(2, 24\)"),
        (lambda: compat.deinterleave_l1_weights([1]), TypeError, "w must be a tensor"),
        (lambda: compat.make_b_k_major(zeros(8, 16)), ValueError, r"b must have shape \(E, K/2, N\)"),
        (lambda: compat.assemble_scales_2d_side([]), ValueError, "is empty"),
        (lambda: compat.assemble_scales_2d_side([zeros(1, 4), zeros(1, 8)]), ValueError, r"scales\[1\] must have"),
        (lambda: compat.assemble_scales_3d_side([zeros(4, 16), zeros(3, 16)]), ValueError, r"scales\[1\] must have"),
        (lambda: one_query(n_ih=32), ValueError, r"q must have shape \(32, 128\)"),
        (lambda: one_query(top_k=5), ValueError, r"topk_indices must have shape \(5\)"),
        (lambda: one_query(k_scale=zeros(8, dtype=torch.float32)), ValueError, r"k_scale must have shape \(9\)"),
    ],
)
def test_bad_input_is_named(call, error, message):
    with pytest.raises(error, match=message):
        call()
