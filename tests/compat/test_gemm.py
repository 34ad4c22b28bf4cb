"""The GEMMs of `dsv4_cute.compat` against float64, and the life of their packed copies of the weights."""

import gc
import itertools
import random
import weakref

import pytest
import torch

from dsv4_cute import Nvfp4Tensor, compat
from dsv4_cute.compat import _gemm, _weights
from dsv4_cute.jit import runtime
from dsv4_cute.ops.quantize.reference import dequantize
from testkit.compare import assert_rows_close, assert_same_bits
from tests.support.graphs import capture

BF16, FP4, E4M3 = torch.bfloat16, torch.float4_e2m1fn_x2, torch.float8_e4m3fn


def exact(codes, scales, global_scale=1.0):
    return dequantize(Nvfp4Tensor(codes, scales, global_scale), torch.float64)


def normal(rows, k, device, size=1.0):
    return (torch.randn(rows, k, device=device) * size).to(BF16)


def stacked(matrices, dtype):
    return torch.stack([matrix.view(torch.uint8).T for matrix in matrices]).view(dtype)


def grouped_problem(counts, n, k, device, interleaved=False):
    """Arguments made as a caller makes them, and the exact product, with gate and up in halves.

    Each expert has global scales of its own, and the sums have a deviation of 4 to 8, so that limits bite.
    """
    rows = [compat.quantize_to_nvfp4(normal(count, k, device, 2 + e % 3)) for e, count in enumerate(counts)]
    weights = [compat.quantize_to_nvfp4(normal(n, k, device, 2 * k**-0.5)) for _ in counts]
    product = torch.cat([exact(*x) @ exact(*w).T for x, w in zip(rows, weights, strict=True)])
    (a, a_scales, a_globals), (b, b_scales, b_globals) = zip(*rows, strict=True), zip(*weights, strict=True)
    b, b_scales = stacked(b, FP4), stacked(b_scales, E4M3)
    if interleaved:
        b, b_scales = compat.interleave_l1_weights(b), compat.interleave_l1_weights(b_scales)
    arguments = {
        "mat_a": torch.cat([codes.view(torch.uint8) for codes in a]).view(FP4),
        "mat_b": compat.make_b_k_major(b),
        "scale_a": compat.assemble_scales_2d_side(a_scales),
        "scale_b": compat.assemble_scales_3d_side(b_scales),
        "expert_offsets": torch.tensor(list(itertools.accumulate(counts)), dtype=torch.int32, device=device),
        "global_scale_a": torch.stack(a_globals),
        "global_scale_b": torch.stack(b_globals),
    }
    return arguments, product


def activation(product, limit):
    gate, up = product.double().chunk(2, dim=1)
    return torch.nn.functional.silu(gate).clamp(max=limit or torch.inf) * up.clamp(-(limit or torch.inf), limit or None)


def check_dense(m, n, k, device, alpha=None):
    x_fp4, x_sf, x_scale = compat.quantize_to_nvfp4(normal(m, k, device))
    w_fp4, w_sf, w_scale = compat.quantize_to_nvfp4(normal(n, k, device))
    alpha = x_scale * w_scale if alpha is None else alpha
    y = compat.cutlass_nvfp4_blockscaled_gemm(x_fp4, x_sf, w_fp4.T, w_sf.T, m, n, k, alpha)
    assert y.dtype == BF16
    assert_rows_close(y, exact(x_fp4, x_sf) @ exact(w_fp4, w_sf).T * alpha, 4e-3)


def check_fused_and_unfused(counts, n, k, device):
    arguments, product = grouped_problem(counts, n, k, device, interleaved=True)
    unfused = compat.deinterleave_l1_weights(compat.run_nvfp4_grouped_gemm(**arguments))
    assert_rows_close(unfused, product, 4e-3)
    for limit in 10.0, 1.0, 0.0:
        fused = compat.run_fused_swiglu_grouped_gemm(**arguments, swiglu_limit=limit)
        assert fused.dtype == BF16
        assert_rows_close(fused, activation(product, limit), 6e-3)
        assert (torch.cosine_similarity(fused.double(), activation(unfused, limit)) >= 0.9995).all()


@pytest.mark.parametrize("shape", [(128, 256, 512), (128, 512, 1024), (1, 128, 256), (1, 256, 512), (1, 1024, 2048)])
def test_dense(device, shape):
    check_dense(*shape, device)


@pytest.mark.parametrize("shape", [(1, 6144, 7168), (1, 7168, 3072), (128, 6144, 7168)])
def test_dense_at_model_size(cuda, shape):
    check_dense(*shape, cuda)


@pytest.mark.parametrize("alpha", [1, -0.5, 0.0])
def test_alpha_is_any_number(device, alpha):
    check_dense(3, 48, 80, device, alpha)


@pytest.mark.parametrize("counts", [[5], [0, 1, 0, 129, 0, 128, 7]])
def test_fused_and_unfused(device, counts):
    check_fused_and_unfused(counts, 272, 208, device)


def test_tuning_arguments_are_taken_and_change_nothing(device):
    arguments, _ = grouped_problem([3, 5], 32, 64, device)
    tuning = {"mma_tiler_mn": (256, 128), "cluster_shape_mn": (2, 1)}
    compat.warmup_compilation(2, 32, 16, device, **tuning)
    compat.warmup_fused_swiglu_compilation(2, 32, 16, device, 10.0, *tuning.values())
    assert_same_bits(compat.run_nvfp4_grouped_gemm(**arguments, **tuning), compat.run_nvfp4_grouped_gemm(**arguments))
    fused = compat.run_fused_swiglu_grouped_gemm
    assert_same_bits(fused(*arguments.values(), 1.0, *tuning.values()), fused(**arguments, swiglu_limit=1.0))


@pytest.mark.parametrize("counts", [[1], [3, 130, 0, 16]])
def test_after_warm_up_nothing_loads_at_model_size(cuda, monkeypatch, counts):
    monkeypatch.setattr(runtime, "_by_device", {})
    monkeypatch.setattr(runtime, "_by_arch", {})
    grouped_problem([1], 16, 7168, cuda)  # the quantizer and the swizzle, which are not part of the run
    compat.warmup_compilation(len(counts), 7168 // 2, 6144 // 2, cuda)
    compat.warmup_fused_swiglu_compilation(len(counts), 7168 // 2, 6144 // 2, "cuda", swiglu_limit=10.0)
    warmed = set(runtime._by_arch)
    check_fused_and_unfused(counts, 6144, 7168, cuda)
    assert set(runtime._by_arch) == warmed


@pytest.mark.parametrize(
    ("gate", "up", "limit", "expected"),
    [(20, -30, 10, -100), (1.25, 1.25, 1, 0.97162), (2, 0.5, 1, 0.5), (-20, 1, 10, -4.1223e-8), (20, -30, 0, -600)],
)
def test_the_gate_is_limited_after_silu(device, gate, up, limit, expected):
    x, w = torch.zeros(1, 16, device=device), torch.zeros(16, 16, device=device)
    x[0, 0], w[:8, 0], w[8:, 0] = 6, gate * 6, up * 6
    (a, a_scales), (b, b_scales) = compat.quantize_to_e2m1(x.to(BF16)), compat.quantize_to_e2m1(w.to(BF16))
    y = compat.run_fused_swiglu_grouped_gemm(
        a,
        b.T[None],
        compat.assemble_scales_2d_side([a_scales]),
        compat.assemble_scales_3d_side([b_scales.T]),
        torch.tensor([1], device=device),
        global_scale_b=torch.full((1,), 1 / 36, device=device),
        swiglu_limit=limit,
    )
    assert_rows_close(y, torch.full((1, 8), float(expected)), 4e-3)


@pytest.mark.parametrize("seed", range(4))
def test_many_experts_and_every_form_of_offsets(device, seed):
    draw = random.Random(seed)
    counts = [draw.choice([0, 0, 1, 2, 33, 128, 130]) for _ in range(70)]
    arguments, product = grouped_problem(counts, 128, 48, device)
    offsets = arguments["expert_offsets"].to(torch.int64 if seed % 2 else torch.int32)
    arguments["expert_offsets"] = torch.nn.functional.pad(offsets, (seed // 2, 0))
    assert_rows_close(compat.run_nvfp4_grouped_gemm(**arguments), product, 4e-3)


@pytest.mark.parametrize("absent", [["global_scale_a"], ["global_scale_b"], ["global_scale_a", "global_scale_b"]])
def test_an_absent_global_scale_is_one(device, absent):
    arguments, _ = grouped_problem([2, 3], 32, 64, device)
    expected = compat.run_nvfp4_grouped_gemm(**arguments | dict.fromkeys(absent, torch.ones(2, device=device)))
    assert_same_bits(compat.run_nvfp4_grouped_gemm(**arguments | dict.fromkeys(absent)), expected)


def test_padding_is_never_read_and_spare_rows_are_zero(device):
    arguments, product = grouped_problem([2, 3], 128, 48, device)
    scales = arguments["scale_a"].view(torch.uint8)
    scales.copy_(torch.where(scales == 0, 0x7F, scales))  # real scales are never zero
    arguments["mat_a"] = torch.nn.functional.pad(arguments["mat_a"].view(torch.uint8), (0, 0, 0, 200), value=0x77)
    assert_rows_close(
        compat.run_nvfp4_grouped_gemm(**arguments), torch.nn.functional.pad(product, (0, 0, 0, 200)), 4e-3
    )


def test_no_rows(device):
    arguments, _ = grouped_problem([0, 0], 32, 64, device)
    assert compat.run_nvfp4_grouped_gemm(**arguments).shape == (0, 32)
    assert compat.run_fused_swiglu_grouped_gemm(**arguments).shape == (0, 16)


def test_strided_views(device):
    arguments, _ = grouped_problem([2, 130], 32, 64, device)

    def spread(tensor):
        plain = tensor.view(torch.uint8) if tensor.element_size() == 1 else tensor
        return torch.stack([plain, plain], dim=-1)[..., 1]

    strided = {name: spread(tensor) for name, tensor in arguments.items()}
    assert_same_bits(compat.run_nvfp4_grouped_gemm(**strided), compat.run_nvfp4_grouped_gemm(**arguments))


def test_rows_whose_scales_are_missing_are_nan(cuda):
    arguments, product = grouped_problem([2, 3], 128, 64, cuda)
    y = compat.run_nvfp4_grouped_gemm(**arguments | {"scale_a": arguments["scale_a"][:128]})
    assert_rows_close(y[:2], product[:2], 4e-3)
    assert y[2:].isnan().all()


@pytest.mark.parametrize("ends", [[2, 2**40, 1], [2, -(2**63), 5], [2, 5, 3]])
def test_wild_offsets_leave_earlier_experts_right(cuda, ends):
    arguments, product = grouped_problem([2, 3, 4], 128, 64, cuda)
    y = compat.run_nvfp4_grouped_gemm(**arguments | {"expert_offsets": torch.tensor(ends, device=cuda)})
    assert_rows_close(y[:2], product[:2], 4e-3)


@pytest.fixture
def packs(monkeypatch):
    """A weak reference to each packed copy that is made."""
    made, pack_experts = [], _gemm.pack_experts

    def watched(*arguments, **options):
        packed = pack_experts(*arguments, **options)
        made.append(weakref.ref(packed))
        return packed

    monkeypatch.setattr(_gemm, "pack_experts", watched)
    return made


def negate(codes):
    codes.view(torch.uint8).bitwise_xor_(0x88)


def test_weights_are_packed_once_and_the_copy_dies_with_them(device, packs):
    arguments, product = grouped_problem([2, 3], 128, 64, device)
    for factor in 1, 2, 3:
        fresh = {"mat_b": arguments["mat_b"].view(torch.uint8), "global_scale_b": arguments["global_scale_b"] * factor}
        assert_rows_close(compat.run_nvfp4_grouped_gemm(**arguments | fresh), product * factor, 4e-3)
        del fresh
        gc.collect()
    assert len(packs) == 1 and packs[0]() is not None
    del arguments["mat_b"]
    assert packs[0]() is None


def test_a_change_in_place_is_seen(device):
    arguments, _ = grouped_problem([2, 3], 32, 64, device)
    before = compat.run_nvfp4_grouped_gemm(**arguments)
    negate(arguments["mat_b"])
    assert torch.equal(compat.run_nvfp4_grouped_gemm(**arguments), -before)
    arguments["scale_b"].view(torch.uint8).sub_(8).clamp_(max=0x7E)  # halves each scale
    assert torch.equal(compat.run_nvfp4_grouped_gemm(**arguments), -before / 2)


def test_slices_of_one_tensor_are_different_weights(device):
    x_fp4, x_sf = compat.quantize_to_e2m1(normal(2, 64, device))
    w_fp4, w_sf = compat.quantize_to_e2m1(normal(256, 64, device))
    for half in slice(0, 128), slice(128, 256):
        y = compat.cutlass_nvfp4_blockscaled_gemm(x_fp4, x_sf, w_fp4[half].T, w_sf[half].T, 2, 128, 64)
        assert_rows_close(y, exact(x_fp4, x_sf) @ exact(w_fp4[half], w_sf[half]).T, 4e-3)


def test_inference_tensors_are_packed_again_once_forgotten(device, packs):
    with torch.inference_mode():
        arguments, _ = grouped_problem([2, 3], 32, 64, device)
        before = compat.run_nvfp4_grouped_gemm(**arguments)
        negate(arguments["mat_b"])
    compat.forget_weights()
    assert packs[0]() is None
    assert torch.equal(compat.run_nvfp4_grouped_gemm(**arguments), -before)


def test_first_use_inside_a_capture_is_refused(monkeypatch):
    arguments, _ = grouped_problem([2], 32, 64, "cpu")
    monkeypatch.setattr(_weights, "_is_capturing", lambda device: True)
    with pytest.raises(RuntimeError, match="once before the capture"):
        compat.run_nvfp4_grouped_gemm(**arguments)


def test_a_graph_follows_new_offsets_and_outlives_a_repacking(cuda, packs):
    arguments, _ = grouped_problem([130, 3, 1], 256, 128, cuda, interleaved=True)
    replay, y = capture(lambda: compat.run_fused_swiglu_grouped_gemm(**arguments, swiglu_limit=10.0))
    others, product = grouped_problem([2, 3, 129], 256, 128, cuda, interleaved=True)
    for name, tensor in arguments.items():
        tensor.view(torch.uint8).copy_(others[name].view(torch.uint8))
    compat.forget_weights()
    assert packs[0]() is not None
    compat.run_fused_swiglu_grouped_gemm(**arguments)
    replay()
    assert_rows_close(y, activation(product, 10.0), 6e-3)


def test_torch_compile(device, packs):
    def layer(x, w_fp4, w_sf, arguments):
        dense = compat.cutlass_nvfp4_blockscaled_gemm(*compat.quantize_to_e2m1(x), w_fp4, w_sf, 3, 32, 64, 0.5)
        return dense, compat.run_fused_swiglu_grouped_gemm(**arguments, swiglu_limit=1.0)

    w_fp4, w_sf = compat.quantize_to_e2m1(normal(32, 64, device))
    inputs = normal(3, 64, device), w_fp4.T, w_sf.T, grouped_problem([2, 3], 32, 64, device)[0]
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager" if device.type == "cpu" else "inductor")
    for _ in range(2):
        for have, want in zip(compiled(*inputs), layer(*inputs), strict=True):
            assert_same_bits(have, want)
        negate(w_fp4)
    assert len(packs) == 3


@pytest.mark.parametrize(
    ("name", "change", "error", "message"),
    [
        ("mat_b", lambda b: b.mT, ValueError, "transpose it"),
        ("mat_b", lambda b: b[:, :16], ValueError, r"mat_b must have shape \(E, 32, N\)"),
        ("mat_b", lambda b: b[..., :40], ValueError, "N must be a positive multiple of 16, but is 40"),
        ("mat_b", lambda b: b.view(torch.uint8).to("meta"), ValueError, "mat_b must be on cpu"),
        ("mat_a", lambda a: a.view(BF16), TypeError, "mat_a must have dtype"),
        ("scale_a", lambda s: s[:5], ValueError, "assemble_scales_2d_side"),
        ("scale_a", lambda s: s[:128], ValueError, "scale_a must have at least 256 rows"),
        ("scale_b", lambda s: s[:1], ValueError, r"scale_b must have shape \(2, 512\)"),
        ("scale_b", lambda s: s.view(torch.uint8) | 0x7F, ValueError, "expert 0, row 0"),
        ("expert_offsets", lambda ends: ends[:1], ValueError, r"expert_offsets must have shape \(2\)"),
        ("expert_offsets", lambda ends: ends.flip(0), ValueError, "neither decrease nor pass"),
        ("expert_offsets", lambda ends: ends + 1, ValueError, "neither decrease nor pass"),
        ("global_scale_a", lambda g: g[:1], ValueError, r"global_scale_a must have shape \(2\)"),
        ("swiglu_limit", lambda _: -1.0, ValueError, "swiglu_limit must be zero or positive"),
        ("compute", lambda _: "fp8", ValueError, "compute must be 'bf16'.*, but is 'fp8'"),
    ],
)
def test_bad_input_is_named(name, change, error, message):
    arguments, _ = grouped_problem([2, 3], 48, 64, "cpu")
    with pytest.raises(error, match=message):
        compat.run_fused_swiglu_grouped_gemm(**arguments | {name: change(arguments.get(name))})


def test_bad_dense_input_is_named():
    x, w = compat.quantize_to_e2m1(normal(3, 64, "cpu")), compat.quantize_to_e2m1(normal(48, 64, "cpu"))
    with pytest.raises(ValueError, match="transpose it"):
        compat.cutlass_nvfp4_blockscaled_gemm(*x, *w, 3, 48, 64)
    with pytest.raises(ValueError, match=r"x_fp4 must have shape \(4, 32\)"):
        compat.cutlass_nvfp4_blockscaled_gemm(*x, w[0].T, w[1].T, 4, 48, 64)
    with pytest.raises(ValueError, match="K must be a positive multiple of 16, but is 24"):
        compat.warmup_compilation(1, 12, 24, "cpu")
