"""The indexer over dense keys."""

import random

import pytest
import torch

from dsv4_cute import Fp8Tensor, indexer_scores, indexer_topk
from dsv4_cute.ops.indexer.dense import MIN_WORKSPACE_BYTES, plan_chunks
from dsv4_cute.ops.quantize.reference import quantize_fp8
from testkit.compare import assert_rows_close, assert_same_bits
from testkit.indexer import (
    FP8,
    assert_same_picks,
    best_by_sorting,
    exact_scores,
    in_range,
    random_keys,
    random_queries,
)
from tests.support.graphs import capture

BOUND = 2e-3


def assert_scores_right(scores, q, keys, weights, starts, ends):
    seen = in_range(starts, ends, keys.shape[0])
    assert torch.equal(scores == -torch.inf, ~seen)
    # A row that sees a key or two may nearly cancel, so the error is measured on the whole row.
    whole = indexer_scores(q, keys, weights)
    assert_rows_close(whole, exact_scores(q, keys, weights), BOUND)
    assert_same_bits(scores, whole.masked_fill(~seen, -torch.inf))


@pytest.mark.parametrize("heads", [64, 32])
@pytest.mark.parametrize(("rows", "count"), [(1, 64), (3, 63), (8, 1000), (21, 4099)])
def test_scores_match_float64(anywhere, heads, rows, count):
    (q, weights), keys = random_queries(rows, heads, anywhere), random_keys(count, anywhere)
    assert_rows_close(indexer_scores(q, keys, weights), exact_scores(q, keys, weights), BOUND)


def test_known_scores(anywhere):
    q = torch.ones(2, 64, 128, device=anywhere)
    q[:, 1::2] = -1  # the ReLU drops these heads
    weights = torch.tensor([[0.5], [-2.0]], device=anywhere).expand(2, 64)
    keys = Fp8Tensor(torch.ones(1, 128, device=anywhere).to(FP8), torch.full((1, 1), 0.25, device=anywhere))
    assert indexer_scores(q.to(FP8), keys, weights).tolist() == [[512.0], [-2048.0]]


def test_bf16_queries_are_quantized_for_each_head(anywhere):
    sizes = torch.logspace(-2, 2, 64, device=anywhere)
    q = (torch.randn(11, 64, 128, device=anywhere) * sizes[:, None]).bfloat16()
    weights, keys = (torch.randn(11, 64, device=anywhere) / sizes).bfloat16(), random_keys(500, anywhere)
    rounded = quantize_fp8(q)
    exact = exact_scores(rounded.values.double() * rounded.scales.double(), keys, weights)
    assert_rows_close(indexer_scores(q, keys, weights), exact, BOUND)


def test_nan_stays_in_its_row_and_column(anywhere):
    (q, weights), keys = random_queries(9, 64, anywhere), random_keys(200, anywhere)
    expected = indexer_scores(q, keys, weights)
    q.view(torch.uint8)[2, 5, 7] = keys.values.view(torch.uint8)[70, 3] = 0x7F
    weights[4, 63] = keys.scales[199] = torch.nan
    expected[2] = expected[4] = expected[:, 70] = expected[:, 199] = torch.nan
    scores = indexer_scores(q, keys, weights)
    assert_same_bits(scores.nan_to_num(nan=12345.0), expected.nan_to_num(nan=12345.0))
    assert_same_bits(indexer_topk(q, keys, weights, 256, sorted=True), best_by_sorting(scores, 256))


@pytest.mark.parametrize("seed", range(8))
def test_random_ranges_strides_and_budgets(anywhere, seed):
    draw = random.Random(seed)
    rows, count, heads = draw.randint(1, 40), draw.randint(64, 6000), draw.choice([32, 64])
    k, index_type = draw.choice([1, 37, 512, 2048]), draw.choice([torch.int32, torch.int64])
    (q, weights), keys = random_queries(rows, heads, anywhere), random_keys(count, anywhere)
    wild = torch.iinfo(index_type)
    starts = [draw.choice([0, -5, wild.max, *draw.sample(range(count), 5)]) for _ in range(rows)]
    ends = [draw.choice([wild.min, wild.max, count, *draw.sample(range(count), 3)]) for _ in range(rows)]
    starts, ends = torch.tensor([*zip(starts, ends, strict=True)], dtype=index_type, device=anywhere).T

    def moved(tensor):
        """The same values in a view of a larger tensor, aligned or not."""
        offset = draw.choice([0, 1, 16])
        raw = tensor.view(torch.uint8) if tensor.dtype == FP8 else tensor
        return torch.nn.functional.pad(raw, (offset, 0), value=127)[..., offset:].view(tensor.dtype)

    views = moved(q), Fp8Tensor(moved(keys.values), moved(keys.scales)), moved(weights)
    guarded = torch.full((rows + 2, count + seed % 2), 7.0, device=anywhere)
    scores = indexer_scores(*views, starts=starts, ends=ends, out=guarded[1:-1, :count])
    assert_scores_right(scores, q, keys, weights, starts, ends)
    assert (guarded[[0, -1]] == 7).all() and (guarded[:, count:] == 7).all()

    expected = best_by_sorting(scores, k, starts)
    for budget in MIN_WORKSPACE_BYTES, 2**19, 2**26:
        options = {"starts": starts, "ends": ends, "max_workspace_bytes": budget}
        guarded = torch.full((rows + 2, k + seed // 4), 7, dtype=torch.int32, device=anywhere)
        assert_same_picks(indexer_topk(*views, k, **options, out=guarded[1:-1, :k]), expected)
        assert (guarded[[0, -1]] == 7).all() and (guarded[:, k:] == 7).all()
        assert_same_bits(indexer_topk(*views, k, **options, sorted=True), expected)


@pytest.mark.parametrize("pattern", ["equal", "rising", "falling", "clustered"])
def test_ties_and_order_across_chunks_of_keys(anywhere, pattern):
    count, k = 20_000, 512
    steps = torch.arange(count, device=anywhere)
    steps = {"equal": steps * 0, "rising": steps, "falling": count - steps, "clustered": steps * 7919 % 53}[pattern]
    keys = Fp8Tensor(torch.ones(count, 128, device=anywhere).to(FP8), 1 + steps[:, None] * 2.0**-23)
    q, weights = torch.ones(8, 32, 128, device=anywhere).to(FP8), torch.ones(8, 32, device=anywhere)
    picks = indexer_topk(q, keys, weights, k, sorted=True, max_workspace_bytes=MIN_WORKSPACE_BYTES)
    assert_same_bits(picks, steps.sort(descending=True, stable=True).indices[:k].int().expand(8, k))


def test_no_queries_or_no_keys(device):
    (q, weights), keys = random_queries(2, 64, device), random_keys(5, device)
    assert indexer_scores(q[:0], keys, weights[:0]).shape == (0, 5)
    assert indexer_topk(q[:0], keys, weights[:0], 4).shape == (0, 4)
    assert indexer_scores(q, random_keys(0, device), weights).shape == (2, 0)
    assert indexer_topk(q, random_keys(0, device), weights, 2).tolist() == [[-1, -1]] * 2


def test_plans_fit_their_budget():
    draw = random.Random(0)
    for _ in range(5000):
        rows, count, k = (int(2 ** draw.uniform(0, top)) for top in (17, 26, 11.0005))
        staging, budget = draw.choice([0, 8448, 34_000]), int(MIN_WORKSPACE_BYTES * 2 ** draw.uniform(0, 10))
        plan = plan_chunks(rows, count, k, staging, budget)
        carried = k if plan.keys < count else 0
        assert plan.rows > 0 and 0 < plan.keys <= plan.row_floats - carried
        assert plan.rows * (4 * (plan.row_floats + carried) + staging) <= budget
        assert plan.keys == count or plan.keys % 64 == 0


@pytest.mark.parametrize(
    ("rows", "count", "dtype", "budget"),
    [(4096, 65536, FP8, 2**26), (4096, 2048, torch.bfloat16, 2**24), (20, 2**21 + 5, torch.bfloat16, 2**22)],
)
def test_long_prefill_stays_within_its_budget(cuda, rows, count, dtype, budget):
    (q, weights), keys = random_queries(rows, 64, cuda), random_keys(count, cuda)
    q, out = q.to(dtype), torch.empty(rows, 1024, dtype=torch.int32, device=cuda)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_stats().get("requested_bytes.all.current", 0)
    indexer_topk(q, keys, weights, 1024, max_workspace_bytes=budget, out=out)
    assert budget // 2 < torch.cuda.memory_stats().get("requested_bytes.all.peak", 0) - before <= budget
    for scores, picks in zip(indexer_scores(q, keys, weights).split(512), out.split(512), strict=True):
        assert_same_picks(picks, best_by_sorting(scores, 1024))


def test_scores_past_2_gib_and_more_groups_than_one_launch_takes(on_gpu):
    (q, weights), keys = random_queries(8300, 64, on_gpu), random_keys(65536, on_gpu)
    rows = [0, 4095, 4096, 8191, 8192, 8299]
    exact = exact_scores(q.float()[rows], keys, weights[rows])
    assert_rows_close(indexer_scores(q, keys, weights)[rows], exact, BOUND)


def test_keys_past_2_gib(cuda):
    (q, weights), last = random_queries(2, 64, cuda), random_keys(3000, cuda)
    count = 2**24 + 3000
    keys = Fp8Tensor(torch.empty(count, 128, dtype=FP8, device=cuda), torch.empty(count, 1, device=cuda))
    keys.values[-3000:], keys.scales[-3000:] = last.values, last.scales
    picks = indexer_topk(q, keys, weights, 512, starts=torch.full((2,), 2**24, device=cuda))
    assert_same_picks(picks, best_by_sorting(indexer_scores(q, last, weights), 512))


def test_graph_replays_with_new_ranges(on_gpu):
    (q, weights), keys = random_queries(700, 64, on_gpu), random_keys(9000, on_gpu)
    starts, ends = torch.zeros(2, 700, dtype=torch.int32, device=on_gpu)
    replay, picks = capture(
        lambda: indexer_topk(q, keys, weights, 512, starts=starts, ends=ends, max_workspace_bytes=2**23)
    )
    scores = indexer_scores(q, keys, weights)
    for shift in 0, 17, 4000, 8900:
        starts.copy_(torch.arange(700, device=on_gpu) // 300 * shift)
        ends.copy_(starts + (torch.arange(700, device=on_gpu) + shift) // 4)
        replay()
        seen = scores.masked_fill(~in_range(starts, ends, 9000), -torch.inf)
        assert_same_picks(picks, best_by_sorting(seen, 512, starts))


def test_two_streams_repeat_the_same_bits(on_gpu):
    (q, weights), keys = random_queries(300, 64, on_gpu), random_keys(20_000, on_gpu)
    expected = indexer_scores(q, keys, weights), indexer_topk(q, keys, weights, 512)
    torch.cuda.synchronize()
    results = []
    for stream in [torch.cuda.Stream(), torch.cuda.Stream()] * 10:
        with torch.cuda.stream(stream):
            results.append((indexer_scores(q, keys, weights), indexer_topk(q, keys, weights, 512)))
    torch.cuda.synchronize()
    for scores, picks in results:
        assert torch.equal(scores, expected[0]) and torch.equal(picks, expected[1])


def test_torch_compile_traces_it(device):
    (q, weights), keys = random_queries(5, 32, device), random_keys(300, device)
    ends = torch.tensor([0, 1, 70, 299, 300], device=device)

    def both(q, values, scales, weights):
        keys = Fp8Tensor(values, scales)
        return indexer_scores(q, keys, weights, ends=ends), indexer_topk(q, keys, weights, 64, ends=ends)

    arguments = q, keys.values, keys.scales, weights
    compiled = torch.compile(both, fullgraph=True, backend="aot_eager")
    for actual, expected in zip(compiled(*arguments), both(*arguments), strict=True):
        assert_same_bits(actual, expected)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"q": torch.zeros(2, 64, 128)}, TypeError, "q must have dtype .* but has torch.float32"),
        ({"q": torch.zeros(2, 48, 128).bfloat16()}, ValueError, "32 or 64 heads, but has 48"),
        ({"q": torch.zeros(2, 64, 64).bfloat16()}, ValueError, r"q must have shape \(T, heads, 128\)"),
        ({"keys": torch.zeros(5, 128)}, TypeError, "keys must be an Fp8Tensor"),
        ({"keys": Fp8Tensor(torch.zeros(5, 128).to(FP8), torch.ones(5, 2), 64)}, ValueError, "one scale each"),
        ({"weights": torch.zeros(2, 32)}, ValueError, r"weights must have shape \(2, 64\)"),
        ({"weights": torch.zeros(2, 64, device="meta")}, ValueError, "weights must be on cpu"),
        ({"ends": torch.zeros(2)}, TypeError, "ends must have dtype"),
        ({"starts": torch.zeros(3).int()}, ValueError, r"starts must have shape \(2\)"),
        ({"k": 2049}, ValueError, "2049"),
        ({"max_workspace_bytes": 1000}, ValueError, "at least 131072, but is 1000"),
        ({"out": torch.zeros(2, 4).long()}, TypeError, "out must have dtype torch.int32"),
    ],
)
def test_bad_arguments_are_named(change, error, message):
    q, weights = random_queries(2, 64, "cpu")
    with pytest.raises(error, match=message):
        indexer_topk(**{"q": q, "keys": random_keys(5, "cpu"), "weights": weights, "k": 4} | change)
