"""Every operation that takes compute="fp4", against float64."""

import pytest
import torch

from dsv4_cute import (
    Experts,
    Nvfp4Tensor,
    PackedWeights,
    SwiGLU,
    compat,
    load_experts,
    moe_workspace_bytes,
    pack_weights,
    quantize_fp8,
    quantize_mxfp4,
    quantize_nvfp4,
    run_grouped_gemm,
    run_moe,
)
from testkit.compare import assert_rows_close, assert_same_bits
from testkit.gemm import ends_of, error_bound, exact_gemm, ones, random_fp4
from tests.compat.test_gemm import activation, grouped_problem
from tests.support.checkpoints import LAYER, make_sample
from tests.support.graphs import capture
from tests.support.guards import Guards

pytestmark = pytest.mark.usefixtures("tensor_cores")


def problem(counts, n, k, device, tail=0, dtype=torch.bfloat16):
    x = torch.randn(sum(counts) + tail, k, device=device).to(dtype)
    weights, bias = random_fp4("nvfp4", (len(counts), n, k), device), torch.randn(len(counts), n, device=device)
    return x, weights, bias, pack_weights(weights, bias=bias, compute="fp4")


@pytest.mark.parametrize("swiglu", [None, SwiGLU(1.5, 1.702, 1.0)])
@pytest.mark.parametrize(
    ("counts", "n", "k", "dtype"),
    [
        ([1], 16, 16, torch.bfloat16),
        ([0, 1, 0, 129, 0], 272, 208, torch.float16),
        ([0, 0], 48, 256, torch.bfloat16),
        ([128, 7], 128, 7168, torch.bfloat16),
        ([1300, 3, 260], 3600, 272, torch.bfloat16),  # two bands of row tiles, and about three tiles for each SM
    ],
)
def test_grouped_gemm(device, counts, n, k, dtype, swiglu):
    x, weights, bias, packed = problem(counts, n, k, device, tail=2, dtype=dtype)
    x[-2:] = torch.nan
    guards = Guards(device)
    out = guards.empty((len(x), n // 2 if swiglu else n), dtype)
    assert run_grouped_gemm(x, packed, ends_of(counts, device), swiglu=swiglu, out=out) is out
    guards.check()
    exact = exact_gemm("nvfp4", quantize_nvfp4(x), weights, counts, bias, swiglu)
    assert_rows_close(out, exact, error_bound("nvfp4", swiglu))


def test_gate_and_up_keep_their_own_scales(device):
    global_scale = torch.tensor([1 / 256, 1 / 64], device=device).repeat_interleave(16)[None, :, None]
    packed = pack_weights(ones("nvfp4", 1, 32, device, global_scale=global_scale), compute="fp4")
    y = run_grouped_gemm(torch.ones(3, 256, dtype=torch.bfloat16, device=device), packed, swiglu=SwiGLU(10.0))
    assert_rows_close(y, torch.full((3, 16), 2.9242), 4e-3)


@pytest.mark.parametrize("global_scale", ["row", "tensor"])
def test_nvfp4_rows_are_used_as_they_are_in_any_view_and_with_any_sign(device, global_scale):
    counts, guards = [5, 130], Guards(device)
    x, weights, bias, packed = problem(counts, 80, 336, device)
    x = quantize_nvfp4(x, global_scale)
    x.scales.view(torch.uint8)[::2, ::3] |= 0x80
    fields = (guards.copy(field.view(torch.uint8), offset=1, row_padding=3) for field in (x.codes, x.scales))
    out = guards.empty((135, 80), torch.bfloat16, offset=1, row_padding=1)
    run_grouped_gemm(Nvfp4Tensor(*fields, x.global_scale), packed, ends_of([0, *counts], device, torch.int64), out=out)
    guards.check()
    assert_rows_close(out, exact_gemm("nvfp4", x, weights, counts, bias), 4e-3)


def test_every_pair_of_scales_multiplies_exactly(device):
    """Zeros and subnormals too, which the quantizer never makes. A product of two has 8 bits, as bf16 does."""
    scales = torch.tensor([*range(0x7F), 0x80], dtype=torch.uint8)[:, None]
    values = scales.view(torch.float8_e4m3fn).float()
    x = Nvfp4Tensor(torch.full((128, 8), 0x22, dtype=torch.uint8), scales, 1.0).to(device)  # every code is 1.0
    y = run_grouped_gemm(x, pack_weights(x, compute="fp4"))
    assert torch.equal(y.cpu().float(), 16 * values * values.T)


def test_nan_stays_in_its_row(device):
    x, _, _, packed = problem([3, 4], 32, 64, device)
    ends, others = ends_of([3, 4], device), [0, 1, 3, 4, 5, 6]
    clean = run_grouped_gemm(x, packed, ends, swiglu=SwiGLU(10.0))
    x[2, 5] = torch.nan
    y = run_grouped_gemm(x, packed, ends, swiglu=SwiGLU(10.0))
    assert y[2].isnan().all()
    assert_same_bits(y[others], clean[others])


def test_out_may_be_x_and_there_may_be_no_rows(device):
    x, _, _, packed = problem([140], 256, 256, device)
    expected = run_grouped_gemm(x, packed)
    assert_same_bits(run_grouped_gemm(x, packed, out=x), expected)
    assert run_grouped_gemm(x[:0], packed).shape == (0, 256)


def test_weights_and_results_past_2_to_the_31_bytes(cuda):
    x, weights, bias, last = problem([1], 6144, 7168, cuda)
    tensors, numbers = last._parts()
    packed = PackedWeights._from_parts([torch.cat([torch.zeros_like(t)] * 99 + [t]) for t in tensors], numbers)
    y = run_grouped_gemm(x, packed, ends_of([0] * 99 + [1], cuda))
    assert_rows_close(y, exact_gemm("nvfp4", quantize_nvfp4(x), weights, [1], bias), 4e-3)

    x, weights, bias, packed = problem([1], 7168, 16, cuda, tail=150_000)
    out = torch.full((len(x), 7168), torch.nan, dtype=torch.bfloat16, device=cuda)
    assert not run_grouped_gemm(x, packed, ends_of([1], cuda), out=out)[1:].any()


def test_a_graph_reads_new_offsets(cuda):
    x, weights, bias, packed = problem([100, 100, 0], 64, 272, cuda)
    ends = ends_of([100, 100, 0], cuda)
    replay, y = capture(lambda: run_grouped_gemm(x, packed, ends))
    ends.copy_(ends_of([1, 129, 1], cuda))
    replay()
    assert_rows_close(y, exact_gemm("nvfp4", quantize_nvfp4(x), weights, [1, 129, 1], bias), 4e-3)


@pytest.mark.parametrize("quantize", [quantize_fp8, quantize_mxfp4])
def test_nothing_is_quantized_twice(quantize):
    x, _, _, packed = problem([2], 16, 128, "cpu")
    with pytest.raises(TypeError, match='or an Nvfp4Tensor for compute="fp4"'):
        run_grouped_gemm(quantize(x), packed)


def test_mxfp4_weights_are_refused():
    with pytest.raises(ValueError, match="for MXFP4 weights, but is 'fp4'"):
        pack_weights(ones("mxfp4", 1, 16, "cpu"), compute="fp4")


def layer(device, count=4, hidden=272, intermediate=144):
    shapes = (count, 2 * intermediate, hidden), (count, hidden, intermediate)
    gate_up, down = (random_fp4("nvfp4", shape, device) for shape in shapes)
    return gate_up, down, Experts(*(pack_weights(w, compute="fp4") for w in (gate_up, down)), SwiGLU(10.0))


@pytest.mark.parametrize(("tokens", "dtype"), [(1, torch.bfloat16), (300, torch.float16)])
def test_moe(device, tokens, dtype):
    """Stage by stage: a last-bit difference in the activations would move some to other codes."""
    (gate_up, down, experts), guards = layer(device), Guards(device)
    x = torch.randn(tokens, 272, device=device).to(dtype)
    ids, weights = torch.randint(-1, 5, (tokens, 3), device=device), torch.rand(tokens, 3, device=device)
    ids[0, 0] = 2
    workspace = guards.empty((moe_workspace_bytes(experts, tokens, 3),), torch.uint8, offset=1)
    y = run_moe(x, experts, ids, weights, workspace=workspace)
    guards.check()

    rows, exact = quantize_nvfp4(x.bfloat16()), 0
    for expert in range(4):
        counts = [tokens * (other == expert) for other in range(4)]
        activations = run_grouped_gemm(rows, experts.gate_up, ends_of(counts, device), swiglu=experts.swiglu)
        assert_rows_close(activations, exact_gemm("nvfp4", rows, gate_up, counts, swiglu=experts.swiglu), 6e-3)
        results = exact_gemm("nvfp4", quantize_nvfp4(activations), down, counts)
        exact += (weights * (ids == expert)).sum(1, keepdim=True) * results
    assert_rows_close(y, exact, 1e-2)


@pytest.mark.parametrize("tokens", [3, 150])
def test_moe_takes_rows_that_are_quantized_already(device, tokens):
    experts, x = layer(device)[2], torch.randn(tokens, 272, device=device).bfloat16()
    ids, weights = torch.randint(-1, 5, (tokens, 3), device=device), torch.rand(tokens, 3, device=device)
    assert_same_bits(run_moe(quantize_nvfp4(x), experts, ids, weights), run_moe(x, experts, ids, weights))


def test_a_workspace_serves_every_smaller_call():
    experts = layer("cpu")[2]
    sizes = [moe_workspace_bytes(experts, tokens, 1) for tokens in range(300)]
    assert sizes == sorted(sizes)


def test_torch_compile_traces_the_layer_at_any_token_count():
    experts = layer("cpu")[2]
    workspace = torch.empty(moe_workspace_bytes(experts, 9, 2), dtype=torch.uint8)
    compiled = torch.compile(run_moe, fullgraph=True, dynamic=True, backend="eager")
    for tokens in 2, 9:
        arguments = torch.randn(tokens, 272).bfloat16(), experts, torch.randint(4, (tokens, 2)), torch.rand(tokens, 2)
        assert_same_bits(compiled(*arguments, workspace=workspace), run_moe(*arguments))


def test_load_experts(device, tmp_path):
    sample = make_sample("modelopt")
    experts = load_experts(sample.save(tmp_path), LAYER, device=device, compute="fp4", shard=(1, 2))
    assert experts.compute == "fp4"
    assert_rows_close(experts.down.dequantize(torch.float32), sample.down[..., 64:], 3e-7)


def test_compat(device):
    arguments, product = grouped_problem([0, 1, 129, 7], 272, 208, device, interleaved=True)
    unfused = compat.run_nvfp4_grouped_gemm(**arguments, compute="fp4")
    assert_rows_close(compat.deinterleave_l1_weights(unfused), product, 4e-3)
    fused = compat.run_fused_swiglu_grouped_gemm(**arguments, swiglu_limit=10.0, compute="fp4")
    assert_rows_close(fused, activation(product, 10.0), 6e-3)
