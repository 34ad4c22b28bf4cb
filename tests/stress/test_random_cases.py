"""Thousands of seeded random cases over every operation. `trial.py` places the tensors and guards all allocations.

A GPU runs them all. The CPU runs a few, which holds the references and these oracles to each other.
"""

import functools

import pytest
import torch

import dsv4_cute as dc
from dsv4_cute import Fp8Tensor, Fp8Weight, Mxfp4Tensor, Nvfp4Tensor, SwiGLU
from dsv4_cute.ops.linear import reference as head_reference
from dsv4_cute.ops.mhc import reference as mhc_reference
from dsv4_cute.ops.quantize import reference
from testkit.compare import assert_same_bits, row_errors
from testkit.gemm import MODES, error_bound, exact_values, pack, random_bytes, random_fp4
from testkit.indexer import FP8, cache_of, exact_scores, in_range
from testkit.inputs import integers, mhc_parameters, normal, random_experts, whole_keys, whole_queries
from tests.stress.oracles import best_columns, exact_grouped, exact_moe, paged_picks
from tests.stress.trial import INDEX_TYPES, Trial, run_cases
from tests.support.token_cases import small

BF16, FP32, FP64 = torch.bfloat16, torch.float32, torch.float64

each_mode = pytest.mark.parametrize("mode", MODES)


def random_ends(trial, experts, rows):
    """Even, skewed or clumped loads, some with spare rows. On a GPU, some hold garbage, which it must clamp."""
    ends = torch.rand(experts, device=trial.device) ** trial.choice([1, 1, 8, 1 / 8])
    grain = trial.choice([1, 1, 8, 50])
    ends = (ends.sort().values * (rows * trial.choice([0.9, 1.1]) + 1)).to(trial.choice(INDEX_TYPES)) // grain * grain
    wild = trial.device.type != "cpu" and trial.random() < 0.4
    return trial.spoil(ends.clamp(max=rows), rows, wild)


@each_mode
@pytest.mark.parametrize(("experts", "n", "k"), [(1, 1040, 2080), (3, 80, 32), (7, 592, 1184), (131, 144, 1056)])
def test_grouped_gemm(device, mode, experts, n, k):
    experts, n = small(device, (min(experts, 3), min(n, 144)), (experts, n))
    weights, bias = random_fp4(mode, (experts, n, k), device), torch.randn(experts, n, device=device)
    packed, matrices = pack(mode, weights, bias), exact_values(weights)

    def case(trial):
        rows = trial.size(small(device, 100, 3000))
        x, ends = normal(rows, k, device=device), random_ends(trial, experts, rows)
        swiglu = trial.choice([None, None, SwiGLU(10.0), SwiGLU(0.7, 1.702, 1.0)])
        exact = x.double()
        if "fp8" in mode:
            quantized = reference.quantize_fp8(x, power_of_two=True)
            x, exact = trial.choice([x, quantized]), exact_values(quantized)
        offsets = trial.choice([ends, torch.nn.functional.pad(ends, (1, 0))])
        out = trial.maybe(trial.empty((rows, n // 2 if swiglu else n), BF16))
        y = trial.run(functools.partial(dc.run_grouped_gemm, out=out), x, packed, offsets, swiglu=swiglu)
        exact = exact_grouped(exact, matrices, ends, bias, swiglu)
        trial.expect_rows_close(f"{rows} rows, {swiglu}", y if out is None else out, exact, error_bound(mode, swiglu))

    run_cases(case, 80, device, first=1000 * experts)


@each_mode
@pytest.mark.parametrize(("count", "hidden", "intermediate"), [(2, 96, 1056), (9, 1120, 160), (40, 288, 96)])
def test_moe(device, mode, count, hidden, intermediate):
    count = small(device, min(count, 3), count)
    experts, quantized = random_experts(mode, count, hidden, intermediate, device)
    gate_up, down = map(exact_values, quantized)

    def case(trial):
        tokens, top_k = trial.size(small(device, 40, 700)), trial.size(10)
        everywhere = trial.choice([count, 3 * count])
        expert_map = None if everywhere == count else trial.indices(-1, count - 1, everywhere)
        ids = trial.indices(0, trial.choice([everywhere - 1, everywhere - 1, 1]), tokens, top_k)
        x, weights = normal(tokens, hidden, device=device), torch.rand(tokens, top_k, device=device)
        exact, served = exact_moe(x, gate_up, down, experts, ids, weights, expert_map)
        workspace = trial.maybe(trial.empty((dc.moe_workspace_bytes(experts, tokens, top_k),), torch.uint8))
        x = trial.place(x)
        layer = functools.partial(dc.run_moe, x, workspace=workspace, out=trial.choice([None, x]))
        y = trial.run(layer, experts, ids, weights.masked_fill(~served, torch.nan), expert_map=expert_map)
        # With FP8, an activation near a midpoint may round the other way: see tests/moe/layers.py.
        what = f"{tokens} tokens x {top_k}"
        trial.expect_rows_close(what, y, exact, 1 / 8 if "fp8" in mode else 1e-2)
        if tokens >= 20:
            trial.expect_at_most(f"median row error of {what}", row_errors(y, exact).sort().values[tokens // 2], 1e-2)

    run_cases(case, 60, device, first=1000 * count)


def any_values(trial, *shape):
    """bf16 rows of very different sizes, or any bit patterns at all."""
    if trial.random() < 0.3:
        return integers(-(2**15), 2**15 - 1, *shape, device=trial.device, dtype=torch.int16).view(BF16)
    return normal(*shape, device=trial.device) * (8 * normal(*shape[:-1], 1, device=trial.device)).exp()


@pytest.mark.parametrize(
    ("name", "multiple", "options"),
    [
        ("quantize_nvfp4", 16, [["row"], ["tensor"]]),
        ("quantize_mxfp4", 32, [[]]),
        ("quantize_fp8", 16, [[128, False], [128, True], [None, False], [None, True]]),
        ("quantize_fp8", 1, [[7, False], [100, True]]),
    ],
)
def test_quantizers(device, name, multiple, options):
    def case(trial):
        leading = trial.choice([[], [trial.size(200)], [trial.size(200)], [trial.size(9), trial.size(9)]])
        columns = trial.size(small(device, 2000, 40_000), multiple)
        x, option = any_values(trial, *leading, columns), trial.choice(options)
        result = trial.run(getattr(dc, name), x, *option)
        trial.expect_same_bits(f"{tuple(x.shape)} {option}", result, getattr(reference, name)(x, *option))

    run_cases(case, 100, device)


def test_dequantize_any_bytes(device):
    def case(trial):
        rows, k = trial.size(100), trial.size(3000, 32)
        noise = functools.partial(random_bytes, 0, 256, device=device)
        if trial.random() < 1 / 3:
            x = Nvfp4Tensor(noise((rows, k // 2)), noise((rows, k // 16)), torch.randn(rows, 1, device=device))
        elif trial.random() < 1 / 2:
            x = Mxfp4Tensor(noise((rows, k // 2)), noise((rows, k // 32)))
        else:
            k, group = k - trial.choice([0, 3]), trial.choice([128, 128, 7])
            x = Fp8Tensor(noise((rows, k)), torch.randn(rows, -(-k // group), device=device), group)
        result, expected = trial.run(type(x).dequantize, x), reference.dequantize(x)
        trial.expect_equal(f"NaNs of {x}", result.isnan(), expected.isnan())
        trial.expect_same_bits(repr(x), *(each.masked_fill(each.isnan(), 0) for each in (result, expected)))

    run_cases(case, 80, device)


def test_swizzle(device):
    def case(trial):
        rows, columns = trial.size(1000), trial.size(500)
        scales = random_bytes(0, 256, (rows, columns), device)
        r, c, quads = torch.arange(rows, device=device)[:, None], torch.arange(columns, device=device), -(-columns // 4)
        places = (r // 128 * quads + c // 4) * 512 + r % 32 * 16 + r % 128 // 32 * 4 + c % 4
        flat = scales.new_zeros(-(-rows // 128) * quads * 512).scatter(0, places.flatten(), scales.flatten())
        trial.expect_equal(f"{rows} x {columns}", trial.run(dc.swizzle_scales, scales), flat)
        trial.expect_equal(f"{rows} x {columns} back", trial.run(dc.unswizzle_scales, flat, rows, columns), scales)

    run_cases(case, 80, device)


def test_mhc(device):
    def case(trial):
        tokens, hidden = trial.size(small(device, 30, 600)), trial.size(9000, trial.choice([1, 8, 16, 16]))
        X, parameters = normal(tokens, 4, hidden, device=device), mhc_parameters(hidden, device)
        what, iterations = f"{tokens} x {hidden}", trial.choice([1, 2, 20])
        z, post, comb = trial.run(dc.mhc_pre, X, *parameters, sinkhorn_iterations=iterations)
        exact = mhc_reference.mhc_pre(X.double(), *map(torch.Tensor.double, parameters), 1e-6, 1e-6, iterations)
        trial.expect_at_most(f"error of post, {what}", (post - exact[1]).abs(), 2e-3)
        trial.expect_at_most(f"error of comb, {what}", (comb - exact[2]).abs(), 2e-3)
        if hidden >= 16:  # a shorter row may cancel as a whole, and has no relative accuracy
            trial.expect_rows_close(f"z, {what}", z, exact[0], 4e-3)
            new = post.double()[:, :, None] * z.double()[:, None] + comb.double().mT @ X.double()
            trial.expect_rows_close(f"X', {what}", trial.run(dc.mhc_post, z, X, post, comb), new, 4e-3)
        if hidden % 16 == 0:
            result = trial.run(dc.mhc_rmsnorm_quantize_nvfp4, X, post, parameters[3])
            z = mhc_reference.mix_and_normalize(X.double(), post, parameters[3], 1e-6)
            expected = reference.quantize_nvfp4(z.float())
            trial.expect_rows_close(f"row scales, {what}", result.global_scale, expected.global_scale, 1e-5)
            # fp32 may round a value or a block's scale across a tie, which changes at most that block.
            blocks = (result.codes != expected.codes).unflatten(1, (-1, 8)).any(2)
            blocks |= result.scales.view(torch.uint8) != expected.scales.view(torch.uint8)
            trial.expect_at_most(f"changed blocks in a row, {what}", blocks.sum(1), 2)

    run_cases(case, 160, device)


def test_head(device):
    def case(trial):
        wide = trial.random() < 0.3
        n = 12_288 + trial.size(900) if wide else 15 + trial.size(3000)
        tokens, k, everything = trial.size(70), trial.size(512 if wide else 2500, 128), trial.random() < 0.5
        w, x = normal(n, k, device=device), normal(tokens, k, device=device)
        weight = trial.run(dc.quantize_fp8_weight, w, residual=everything)
        what = f"{tokens} x {n} x {k}"
        trial.expect_same_bits(f"weights, {what}", weight, head_reference.quantize_fp8_weight(w, everything))
        if not everything and trial.random() < 0.5:
            weight = Fp8Weight(weight.values, block_scales=1 + torch.rand(-(-n // 128), k // 128, device=device))
        rows = reference.quantize_fp8(x) if everything else x
        dtype = trial.choice([BF16, FP32])
        out = trial.empty((tokens, n), dtype)
        trial.run(functools.partial(dc.fp8_gemv, out=out), rows, weight, out_dtype=dtype)
        exact = (exact_values(rows) if everything else x.double()) @ weight.dequantize(FP64).T
        trial.expect_rows_close(what, out, exact, 4e-3)

    run_cases(case, 160, device)


def random_scores(trial, rows, columns):
    kind = trial.choice(["normal", "few values", "one ulp apart", "any bits", "rising", "mostly masked"])
    if kind == "any bits":
        return integers(-(2**31), 2**31 - 1, rows, columns, device=trial.device).view(FP32)
    if kind == "one ulp apart":
        first = trial.choice([0, 0x3F800000 - 40, 0x7F800000 - 40, -(2**31)])
        return (first + integers(0, trial.size(5000), rows, columns, device=trial.device)).view(FP32)
    scores = torch.randn(rows, columns, device=trial.device) * 10.0 ** trial.randint(-3, 3)
    if kind == "few values":
        return scores.round()
    if kind == "rising":
        return scores.abs().cumsum(1) * trial.choice([1, -1])
    return scores.masked_fill(torch.rand_like(scores) < 0.95, -torch.inf) if kind == "mostly masked" else scores


def random_bounds(trial, rows, columns):
    """A start below -2^30 would count to an index that int32 cannot hold."""
    starts = trial.indices(0, trial.choice([0, columns // 8, columns]), rows).clamp(min=-(2**30))
    ends = trial.indices(trial.choice([0, columns // 2]), columns, rows)
    return {"starts": trial.maybe(starts), "ends": trial.maybe(ends)}


def expect_picks(trial, what, picks, expected, ordered):
    trial.expect_equal(f"unfilled slots, {what}", picks < 0, expected < 0)
    trial.expect_equal(what, *(each if ordered else each.sort().values for each in (picks, expected)))


def test_topk(device):
    def case(trial):
        columns = trial.size(small(device, 20_000, 300_000)) + trial.choice([0, 0, 3000])
        rows, k, ordered = trial.size(min(600, 2_000_000 // columns)), trial.size(2048), trial.random() < 0.5
        k = trial.choice([k, 512, 1024])
        scores, bounds = random_scores(trial, rows, columns), random_bounds(trial, rows, columns)
        select = functools.partial(dc.topk_indices, out=trial.maybe(trial.empty((rows, k), torch.int32)))
        picks = trial.run(select, scores, k, sorted=ordered, **bounds)
        expect_picks(trial, f"{k} of {rows} x {columns}", picks, best_columns(scores, k, **bounds), ordered)

    run_cases(case, 600, device)


@pytest.mark.parametrize("heads", [64, 32])
def test_dense_indexer(device, heads):
    def case(trial):
        count = trial.size(small(device, 2000, 40_000))
        rows, k, ordered = trial.size(min(300, 400_000 // count)), trial.size(2048), trial.random() < 0.5
        q, weights = whole_queries(rows, heads=heads, device=device, dtype=trial.choice([FP8, BF16]))
        keys, bounds = whole_keys(count, device), random_bounds(trial, rows, count)
        what, exact = f"{rows} x {count}", exact_scores(q, keys, weights).float()
        limits = zip(bounds.values(), (0, count), strict=True)
        seen = in_range(*(q.new_full((rows,), end, dtype=torch.int64) if b is None else b for b, end in limits), count)
        scores = trial.run(dc.indexer_scores, q, keys, weights, **bounds)
        trial.expect_equal(f"scores, {what}", scores, exact.masked_fill(~seen, -torch.inf))
        options = {"sorted": ordered, "max_workspace_bytes": trial.choice([2**17, 2**19 + 4, 2**26]), **bounds}
        picks = trial.run(dc.indexer_topk, q, keys, weights, k, **options)
        expect_picks(trial, f"{k} of {what}", picks, best_columns(exact, k, **bounds), ordered)

    run_cases(case, 120, device)


def test_paged_indexer(device):
    pages = 37
    keys = whole_keys(pages * 64, device)

    def case(trial):
        batch, queries, width = trial.size(small(device, 4, 40)), trial.size(10), trial.size(small(device, 9, 300))
        q, weights = whole_queries(batch, queries, heads=64, device=device, dtype=trial.choice([FP8, BF16]))
        lengths, table = trial.indices(0, 64 * width, batch, queries), trial.indices(0, pages - 1, batch, width)
        k, physical, cache = trial.size(2048), trial.random() < 0.5, cache_of(keys, trial.choice([0, 4, 192]))
        select = functools.partial(dc.paged_indexer_topk, cache=cache, k=k, physical=physical)
        picks = trial.run(select, q, weights=weights, lengths=lengths, block_table=table)
        expected = paged_picks(exact_scores(q.flatten(0, 1), keys, weights), lengths, table, k, physical)
        expect_picks(trial, f"{k} of {batch} x {queries} x {width} pages", picks, expected, ordered=False)

    run_cases(case, 240, device)


def test_store_keys(device):
    def case(trial):
        room = 64 * trial.size(9)
        count, old, power_of_two = trial.size(room), whole_keys(room + 1, device), trial.random() < 0.5
        slots = torch.rand(room, device=device).argsort()[:count].to(trial.choice(INDEX_TYPES))
        slots, keys = trial.spoil(slots, room - 1), any_values(trial, count, 128)
        cache = trial.place(cache_of(Fp8Tensor(old.values[:room], old.scales[:room])).flatten(1)).unflatten(
            1, (64, 1, -1)
        )
        trial.run(functools.partial(dc.store_indexer_keys, cache), keys, slots, power_of_two=power_of_two)
        new = reference.quantize_fp8(keys, power_of_two=power_of_two)
        rows = torch.where((slots >= 0) & (slots < room), slots, room).long()  # the spare row takes what is skipped
        values = old.values.view(torch.uint8).index_copy(0, rows, new.values.view(torch.uint8))
        expected = cache_of(Fp8Tensor(values[:room], old.scales.index_copy(0, rows, new.scales)[:room]))
        trial.expect_equal(f"{count} keys in {room} slots", cache, expected)

    run_cases(case, 80, device)


def test_a_trial_sees_a_stray_write_and_a_missed_one(device):
    def careless(x):
        result = x.new_empty(len(x))
        result.as_strided(result.shape, (1,), result.storage_offset() + 1).copy_(x)
        return result

    trial, ones = Trial(0, device), torch.ones(5, device=device)
    assert (trial.run(careless, ones) != ones).tolist() == [True, False, False, False, False]
    assert trial.guards.count_changed() == 4


def test_one_int64_index_with_any_stride(device):
    """torch calls it contiguous, yet refuses to view it as 32-bit words."""
    experts, x = random_experts("nvfp4", 1, 32, 32, device)[0], normal(1, 32, device=device)
    zero, one = torch.arange(2, device=device)[None].unbind(1)
    assert_same_bits(dc.run_grouped_gemm(x, experts.down, one), dc.run_grouped_gemm(x, experts.down))
    ids, weights = zero[None], torch.ones(1, 1, device=device)
    expected = dc.run_moe(x, experts, ids.int(), weights)
    assert_same_bits(dc.run_moe(x, experts, ids, weights, expert_map=zero), expected)
