"""Each kernel family and tile plan once or twice on small, ragged shapes: the file to run under compute-sanitizer.

Inputs are made and results compared on the CPU, so a sanitizer has little to watch but our kernels.
"""

import contextlib
from unittest import mock

import pytest
import torch

import dsv4_cute as dc
from dsv4_cute import compat, jit
from dsv4_cute.ops.common.invariance import batch_invariance
from dsv4_cute.ops.linear import plans as linear_plans
from testkit import attention
from testkit.compare import assert_rows_close, assert_same_bits
from testkit.gemm import ends_of, error_bound, pack, random_fp4
from testkit.indexer import FP8, assert_same_picks, cache_of
from testkit.inputs import V4, integers, mhc_parameters, normal, random_experts, whole_keys, whole_queries
from testkit.linear import exact_linear, random_rows, random_weight
from testkit.quantized import assert_same_fields
from tests.support.plans import EVERY_PLAN, forced_plan

CPU = torch.device("cpu")
# For each tile plan, rows for each expert: one of them needs two tiles.
LOADS = {
    "split_k": [19, 0, 3],
    "paired": [19, 0, 3],
    "deep_split_k": [19, 0, 3],
    "n32": [37, 0, 22],
    "deep_n32": [37, 0, 22],
    "n64": [270, 0, 9],
    "n96": [101, 0, 22],
    "n144": [150, 0, 9],
    "n160": [170, 0, 9],
    "n256": [270, 0, 9],
}
DEEP = 1184  # a K that needs two fetches of FP8 row scales, and ends inside a k-tile
FP8_WORST_ROW = 1 / 8  # an activation near a midpoint may round the other way: see tests/moe/layers.py

each_main_loop = pytest.mark.parametrize("portable", [False, True], ids=["default", "portable"])


def main_loop(portable):
    return jit.portable_kernels() if portable else contextlib.nullcontext()


def moved(value, device):
    if isinstance(value, tuple):
        return tuple(moved(each, device) for each in value)
    return value.to(device) if hasattr(value, "to") else value


def on_both(cuda, operation, *arguments, **options):
    """The GPU's result and the reference's, both on the CPU."""
    result = operation(*moved(arguments, cuda), **{name: moved(value, cuda) for name, value in options.items()})
    return moved(result, CPU), operation(*arguments, **options)


def moe_arguments(mode, tokens):
    ids = integers(0, 2, tokens, 2, device=CPU)
    ids[0, 0] = -1
    return normal(tokens, DEEP, device=CPU), random_experts(mode, 3, DEEP, 160, CPU)[0], ids, torch.rand(tokens, 2)


@pytest.mark.parametrize(("mode", "loop", "name"), EVERY_PLAN)
def test_grouped_gemm(cuda, mode, loop, name):
    packed = pack(mode, random_fp4(mode, (3, 336, DEEP), CPU), torch.randn(3, 336))
    arguments = normal(sum(LOADS[name]) + 3, DEEP, device=CPU), packed, ends_of(LOADS[name], CPU)
    with forced_plan(loop, name):
        assert_rows_close(*on_both(cuda, dc.run_grouped_gemm, *arguments), error_bound(mode))


@pytest.mark.parametrize(("loop", "name"), [plan[1:] for plan in EVERY_PLAN if plan[0] == "mxfp4-fp8"])
def test_moe_with_the_quantizing_epilogue(cuda, loop, name):
    with forced_plan(loop, name):
        result, expected = on_both(cuda, dc.run_moe, *moe_arguments("mxfp4-fp8", sum(LOADS[name]) // 2))
    assert_rows_close(result, expected, FP8_WORST_ROW)


@pytest.mark.parametrize("mode", ["nvfp4", "mxfp4-fp8", "mxfp4-fp8-fast"])
@pytest.mark.parametrize("tokens", [1, 2, 7, 150, 260])
def test_moe(cuda, mode, tokens):
    result, expected = on_both(cuda, dc.run_moe, *moe_arguments(mode, tokens))
    assert_rows_close(result, expected, FP8_WORST_ROW if "fp8" in mode else 1e-2)


def test_moe_of_one_token_in_order(cuda):
    with batch_invariance(True):
        assert_rows_close(*on_both(cuda, dc.run_moe, *moe_arguments("nvfp4", 1)), 1e-2)


@pytest.mark.parametrize("mode", ["nvfp4", "mxfp4-fp8", "mxfp4-fp8-fast"])
@pytest.mark.parametrize("quantized", [False, True])
def test_masked_moe(cuda, mode, quantized):
    x, counts = normal(3, 50, DEEP, device=CPU), torch.tensor([50, 0, 7])
    if quantized:
        x = dc.quantize_fp8(x)
        x = dc.Fp8Tensor(x.values, x.scales.mT.contiguous().mT)
    experts = random_experts(mode, 3, DEEP, 1056, CPU)[0]

    def live_rows(*arguments):  # the others are never written, and initcheck would report their copy to the CPU
        result = dc.run_moe_masked(*arguments, expected_rows=150)
        return torch.cat([result[0], result[2, :7]])

    assert_rows_close(*on_both(cuda, live_rows, x, experts, counts), FP8_WORST_ROW if "fp8" in mode else 1e-2)


def test_compat_gemm(cuda):
    x, w = dc.quantize_nvfp4(torch.randn(7, 80), 1.0), dc.quantize_nvfp4(torch.randn(2, 48, 80), 1.0)
    scale_a = compat.assemble_scales_2d_side([x.scales[:3], x.scales[3:]])
    scale_b = compat.assemble_scales_3d_side(list(w.scales.mT))
    arguments = x.codes, w.codes.mT, scale_a, scale_b, ends_of([3, 4], CPU)
    assert_rows_close(*on_both(cuda, compat.run_nvfp4_grouped_gemm, *arguments), 4e-3)


@pytest.mark.parametrize(
    ("quantize", "columns", "option"),
    [
        (dc.quantize_nvfp4, 1040, ["row"]),
        (dc.quantize_nvfp4, 1040, ["tensor"]),
        (dc.quantize_mxfp4, 1056, []),
        (dc.quantize_fp8, 1040, [128]),
        (dc.quantize_fp8, 1040, [None]),
        (dc.quantize_fp8, 1001, [7]),
    ],
)
def test_quantize_and_dequantize(cuda, quantize, columns, option):
    result, expected = on_both(cuda, quantize, normal(5, columns, device=CPU), *option)
    assert_same_fields(result, expected)
    assert_same_bits(*on_both(cuda, type(expected).dequantize, expected))


def test_swizzle(cuda):
    scales = integers(0, 255, 131, 7, device=CPU, dtype=torch.uint8)
    flat, expected = on_both(cuda, dc.swizzle_scales, scales)
    assert_same_bits(flat, expected)
    assert_same_bits(*on_both(cuda, dc.unswizzle_scales, expected, 131, 7))


@pytest.mark.parametrize(("tokens", "hidden"), [(3, 1040), (131, 272)])
def test_mhc(cuda, tokens, hidden):
    X, parameters = normal(tokens, 4, hidden, device=CPU), mhc_parameters(hidden, CPU)
    results, (z, post, comb) = on_both(cuda, dc.mhc_pre, X, *parameters)
    for result, expected in zip(results, (z, post, comb), strict=True):
        assert_rows_close(result.flatten(1), expected.flatten(1), 4e-3)
    assert_rows_close(*on_both(cuda, dc.mhc_post, z, X, post, comb), 4e-3)
    result, expected = on_both(cuda, dc.mhc_rmsnorm_quantize_nvfp4, X, post, parameters[3])
    assert_rows_close(result.dequantize(), expected.dequantize(), 0.05)  # a code at a tie may go the other way


@pytest.mark.parametrize(("outputs", "columns"), [(75, 640), (12_301, 128)])
@pytest.mark.parametrize("everything", [False, True], ids=["plain", "fp8-rows-and-residual"])
def test_head(cuda, outputs, columns, everything):
    weight, expected = on_both(cuda, dc.quantize_fp8_weight, normal(outputs, columns, device=CPU), residual=everything)
    assert_same_fields(weight, expected)
    x = normal(19, columns, device=CPU)
    assert_rows_close(*on_both(cuda, dc.fp8_gemv, dc.quantize_fp8(x) if everything else x, expected), 4e-3)


@pytest.mark.parametrize(("rows", "columns", "k"), [(3, 1001, 100), (2, 20_011, 513), (1, 70_001, 2048), (270, 301, 9)])
def test_topk(cuda, rows, columns, k):
    scores = torch.randn(rows, columns)
    scores[0] = 1 + torch.arange(columns) % 700 * 2**-23  # a crowded bin
    bounds = {"starts": integers(0, 9, rows, device=CPU), "ends": integers(columns - 9, columns + 2, rows, device=CPU)}
    assert_same_bits(*on_both(cuda, dc.topk_indices, scores, k, sorted=True, **bounds))


@each_main_loop
def test_dense_indexer(cuda, portable):
    (q, weights), keys = whole_queries(11, heads=64, device=CPU), whole_keys(4099, CPU)
    bounds = {"starts": integers(0, 99, 11, device=CPU), "ends": integers(4000, 4101, 11, device=CPU)}
    with main_loop(portable):
        assert torch.equal(*on_both(cuda, dc.indexer_scores, q, keys, weights, **bounds))
        for budget in 2**17, 2**20:  # the smaller one cuts the keys into chunks
            options = {"max_workspace_bytes": budget, **bounds}
            assert_same_picks(*on_both(cuda, dc.indexer_topk, q, keys, weights, 100, **options))


@pytest.mark.parametrize(
    ("queries", "portable"), [(1, False), (2, False), (3, False), (9, False), (1, True), (2, True), (3, True)]
)
def test_paged_indexer(cuda, queries, portable):
    (q, weights), cache = whole_queries(3, queries, heads=64, device=CPU), cache_of(whole_keys(9 * 64, CPU))
    lengths, table = integers(0, 7 * 64, 3, queries, device=CPU), integers(-1, 9, 3, 7, device=CPU)
    with main_loop(portable):
        assert_same_picks(*on_both(cuda, dc.paged_indexer_topk, q, cache, weights, lengths, table, 70, physical=True))


def test_store_keys(cuda):
    def store(cache, keys, slots):
        dc.store_indexer_keys(cache, keys, slots)
        return cache

    cache, slots = cache_of(whole_keys(3 * 64, CPU)), torch.tensor([191, -1, 0, 192, 70], dtype=torch.int32)
    assert_same_bits(*on_both(cuda, store, cache, normal(5, 128, device=CPU), slots))


def turn(tokens):
    return {"rope": dc.rope_table(50, 10_000, device=CPU), "positions": integers(-1, 50, tokens, device=CPU)}


def test_store_keys_normed_and_turned(cuda):
    def store(cache, keys, slots, **options):
        dc.store_indexer_keys(cache, keys, slots, eps=1e-6, hadamard=True, **options)
        return cache

    def keys_in(cache):
        values, scales = cache.flatten(1).split([64 * 128, 64 * 4], dim=1)
        return values.view(FP8).float().view(-1, 128) * scales.view(torch.float32).reshape(-1, 1)

    cache, slots = cache_of(whole_keys(3 * 64, CPU)), torch.tensor([191, -1, 0, 192, 70])
    options = {"weight": normal(128, device=CPU), **turn(5)}
    caches = on_both(cuda, store, cache, normal(5, 128, device=CPU), slots, **options)
    assert_rows_close(*map(keys_in, caches), 0.05)  # a value at a tie may go to the other code


def test_indexer_queries(cuda):
    q, weights = normal(3, 7, 128, device=CPU), torch.rand(3, 7) + 0.5
    results = on_both(cuda, dc.indexer_queries, q, weights, hadamard=True, **turn(3))
    # A value at a tie may go to the other code.
    assert_rows_close(*(codes.float() * folded[..., None] for codes, folded in results), 0.05)


@pytest.mark.parametrize("shape", [(5, 3, 200), (3, 1048)])
def test_norm_rope(cuda, shape):
    options = {"eps": 1e-6, "weight": normal(shape[-1], device=CPU), **turn(shape[0])}
    assert_rows_close(*on_both(cuda, dc.norm_rope, normal(*shape, device=CPU), **options), 4e-3)


def test_store_kv(cuda):
    def store(cache, kv, slots):
        dc.store_kv(cache, kv, slots)
        return cache

    cache, slots = attention.empty_cache(3, 64, CPU), torch.tensor([191, -1, 0, 192, 70])
    assert_same_bits(*on_both(cuda, store, cache, normal(5, 512, device=CPU), slots))


@pytest.mark.parametrize(
    ("tokens", "heads", "page"),
    [(2, 8, 64), (3, 24, 0), (40, 16, 2), (25, 72, 64), (70, 64, 0), (135, 16, 64), (70, 24, 64), (70, 72, 64)],
)
def test_sparse_attention(cuda, tokens, heads, page):
    """Each kernel, with several blocks for a query, with one, and with several queries for a block."""
    cache, extra = (attention.cache_of(normal(256, 512, device=CPU), each)[0] for each in (64, page))
    slots, extra_slots = (integers(-9, 260, tokens, width, device=CPU) for width in (70, 200))
    options = {"extra_cache": extra, "extra_slots": extra_slots, "extra_lengths": integers(0, 210, tokens, device=CPU)}
    options |= {"sink": torch.randn(heads), "eps": 1e-6, **turn(tokens)}
    q = normal(tokens, heads, 512, device=CPU)
    assert_rows_close(*on_both(cuda, dc.sparse_attention, q, cache, slots, **options), 8e-3)


@pytest.mark.parametrize(("ratio", "channels"), [(4, 1024), (4, 256), (128, 512)])
def test_compressor(cuda, ratio, channels):
    def compress(projected, ape, state, *indices):
        return dc.compress_kv(projected, ape, state, *indices)[1::ratio].clone(), state

    floats = torch.randn(135, 2 * channels), torch.randn(ratio, channels), torch.randn(33, 8, 2 * channels)
    indices = torch.randperm(33)[None], torch.zeros(135, dtype=torch.int32), 126 + torch.arange(135)
    (entries, state), (expected, expected_state) = on_both(cuda, compress, *floats, *indices)
    assert_rows_close(entries, expected, 4e-3)
    assert_same_bits(state, expected_state)


@each_main_loop
@pytest.mark.parametrize(("tokens", "fp8"), [(3, False), (3, True), (13, False), (13, True), (270, False)])
def test_fp8_linear(cuda, tokens, fp8, portable):
    """Each kernel that takes so many tokens, with its fewest blocks and with its most."""
    x, weight = random_rows(tokens, 1152, device=CPU, fp8=fp8), random_weight(384, 1152, CPU, row_scaled=True)
    expected, on_gpu, by_kernel = exact_linear(x, weight, V4), moved((x, weight), cuda), {}
    with main_loop(portable):
        gpu, shape = jit.gpu_of(cuda), linear_plans.Shape(tokens, 1, 384, 9, fp8, aligned=True, straddles=False)
        for plan in linear_plans.all_plans(gpu, gpu.wgmma, shape):
            by_kernel.setdefault(plan.spec, []).append(plan)
    for plan in {plan for plans in by_kernel.values() for plan in (plans[0], plans[-1])}:
        # initcheck does not see TMA's stores, so here it is the NaN that shows a value left unwritten.
        out = torch.full(expected.shape, torch.nan, dtype=torch.bfloat16).to(cuda)
        with mock.patch.object(linear_plans, "choose", return_value=plan):
            assert_rows_close(dc.fp8_linear(*on_gpu, swiglu=V4, out=out).to(CPU), expected, 6e-3)


@each_main_loop
@pytest.mark.parametrize(
    ("tokens", "experts"), [(1, 252), (3, 252), (1030, 380), (3590, 252), (4100, 380), (4358, 380)]
)
def test_router(cuda, tokens, experts, portable):
    x, gate = (integers(-2, 2, rows, 1048, device=CPU, dtype=torch.bfloat16) for rows in (tokens, experts))
    table, token_ids = integers(-1, experts, 9, 6, device=CPU), integers(-1, 9, tokens, device=CPU)
    for options in {}, {"table": table, "token_ids": token_ids}:
        with main_loop(portable):
            (ids, weights), expected = on_both(cuda, dc.route_tokens, x, gate / 64, 6, **options)
        assert_same_bits(ids, expected[0])  # whole numbers make the logits exact
        assert_rows_close(weights, expected[1], 1e-4)


@pytest.mark.parametrize(("tokens", "hidden"), [(3, 1040), (131, 272)])
def test_mhc_post_pre_and_head(cuda, tokens, hidden):
    X, (fn, scale, base, weight) = normal(tokens, 4, hidden, device=CPU), mhc_parameters(hidden, CPU)
    block = normal(tokens, hidden, device=CPU), X, torch.rand(tokens, 4), torch.rand(tokens, 4, 4)
    for result, expected in zip(*on_both(cuda, dc.mhc_post_pre, *block, fn, scale, base, weight), strict=True):
        assert_rows_close(result.flatten(1), expected.flatten(1), 4e-3)
    assert_rows_close(*on_both(cuda, dc.mhc_head, X, fn[:4], scale[:1], base[:4], weight), 4e-3)
