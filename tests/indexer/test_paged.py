"""The indexer on the paged cache. Its picks must equal a stable sort of the dense scores of the same keys."""

import random

import pytest
import torch

from dsv4_cute import indexer_scores, paged_indexer_topk, store_indexer_keys, topk_indices
from dsv4_cute.ops.quantize.reference import quantize_fp8
from testkit.compare import assert_same_bits
from testkit.indexer import (
    assert_same_picks,
    best_by_sorting,
    cache_of,
    random_keys,
    random_queries,
)
from tests.support.graphs import capture


def expected_picks(q, keys, weights, lengths, table, k, physical=False):
    """`keys` are the cache's, in the order of its pages."""
    queries, pages = q.shape[1], keys.shape[0] // 64
    table = table.long().repeat_interleave(queries, 0).repeat_interleave(64, 1)
    columns = torch.arange(table.shape[1], device=q.device)
    seen = (table >= 0) & (table < pages) & (columns < lengths.reshape(-1, 1))
    slots = table.clamp(0, pages - 1) * 64 + columns % 64
    scores = indexer_scores(q.flatten(0, 1), keys, weights).gather(1, slots)
    picks = best_by_sorting(scores.masked_fill(~seen, -torch.inf), k)
    return torch.where(picks >= 0, slots.gather(1, picks.clamp(min=0).long()), -1).int() if physical else picks


def batch_of_queries(batch, queries, heads, device):
    q, weights = random_queries(batch * queries, heads, device)
    return q.view(batch, queries, heads, 128), weights


@pytest.mark.parametrize("queries", range(1, 7))
def test_speculative_queries_equal_one_at_a_time(anywhere, queries):
    (q, weights), keys = batch_of_queries(2, queries, 64, anywhere), random_keys(5 * 64, anywhere)
    table = torch.tensor([[3, 0], [1, 4]], dtype=torch.int32, device=anywhere)
    for first, end in (1, 64), (2 * 64, 3 * 64), (4 * 64 + 1, 5 * 64):  # the slots that no query sees
        keys.values.view(torch.uint8)[first:end], keys.scales[first:end] = 0x7F, torch.nan
    lengths = (63 + torch.arange(2 * queries, dtype=torch.int32, device=anywhere) % 3).view(2, queries)
    cache = cache_of(keys)
    for k in 16, 512:
        picks = paged_indexer_topk(q, cache, weights, lengths, table, k)
        assert_same_picks(picks, expected_picks(q, keys, weights, lengths, table, k))
        for i in range(queries):
            alone = paged_indexer_topk(q[:, i : i + 1], cache, weights[i::queries], lengths[:, i], table, k)
            assert_same_picks(picks[i::queries], alone)


@pytest.mark.parametrize("seed", range(10))
def test_random_batches_with_wild_lengths_and_pages(anywhere, seed):
    draw = random.Random(seed)
    batch, queries, heads = draw.randint(1, 6), [1, 2, 4, 7, 19][seed % 5], [64, 32][seed // 5]
    pages, width, k = draw.randint(1, 30), draw.randint(1, 70), draw.choice([1, 100, 512])
    index_type = draw.choice([torch.int32, torch.int64])
    wild = torch.iinfo(index_type)
    (q, weights), keys = batch_of_queries(batch, queries, heads, anywhere), random_keys(pages * 64, anywhere)
    q = q.bfloat16() if seed % 3 == 0 else q

    def numbers(shape, limit, odd_ones):
        values = [draw.choice(odd_ones) if draw.random() < 0.2 else draw.randrange(limit) for _ in range(shape.numel())]
        return torch.tensor(values, dtype=index_type, device=anywhere).view(shape)

    lengths = numbers(q.shape[:2], width * 64 + 1, [0, -1, width * 64, wild.max, wild.min])
    table = numbers(torch.Size((batch, width + 3)), pages, [-1, pages, wild.max, wild.min])[:, 3:]
    cache = cache_of(keys, padding=draw.choice([0, 192, 4]))
    for physical in False, True:
        guarded = torch.full((batch * queries + 2, k + seed % 2), 7, dtype=torch.int32, device=anywhere)
        picks = paged_indexer_topk(q, cache, weights, lengths, table, k, physical=physical, out=guarded[1:-1, :k])
        assert_same_picks(picks, expected_picks(q, keys, weights, lengths, table, k, physical))
        assert (guarded[[0, -1]] == 7).all() and (guarded[:, k:] == 7).all()


@pytest.mark.parametrize("page", [-1, -(2**31), 1, 2**31 - 1])
def test_page_out_of_range_holds_no_keys(anywhere, page):
    (q, weights), cache = batch_of_queries(1, 1, 64, anywhere), cache_of(random_keys(64, anywhere))
    table = torch.tensor([[page, 0]], dtype=torch.int32, device=anywhere)
    picks = paged_indexer_topk(q, cache, weights, torch.tensor([128], device=anywhere), table, 128)
    assert picks.sort().values.tolist() == [[-1] * 64 + list(range(64, 128))]


def test_one_page_and_nothing_at_all(device):
    (q, weights), keys = batch_of_queries(1, 1, 64, device), random_keys(64, device)
    cache, lengths = cache_of(keys), torch.tensor([3], device=device)
    table = torch.zeros(1, 1, dtype=torch.int32, device=device)
    assert paged_indexer_topk(q, cache, weights, lengths, table, 4).sort().values.tolist() == [[-1, 0, 1, 2]]
    assert paged_indexer_topk(q, cache, weights, lengths * 0, table, 2).tolist() == [[-1, -1]]
    assert paged_indexer_topk(q, cache[:0], weights, lengths, table, 2).tolist() == [[-1, -1]]
    assert paged_indexer_topk(q, cache, weights, lengths, table[:, :0], 2).tolist() == [[-1, -1]]
    assert paged_indexer_topk(q[:0], cache, weights[:0], lengths[:0], table[:0], 2).shape == (0, 2)


@pytest.mark.parametrize(
    ("batch", "queries", "width"), [(1, 1, 4096), (40, 2, 600), (9, 4, 900), (1100, 1, 20), (5, 6, 700)]
)
def test_graph_replays_with_new_ragged_lengths(on_gpu, batch, queries, width):
    (q, weights), keys = batch_of_queries(batch, queries, 64, on_gpu), random_keys(1000 * 64, on_gpu)
    cache, table = cache_of(keys), torch.randint(1000, (batch, width), dtype=torch.int32, device=on_gpu)
    lengths = torch.zeros(batch, queries, dtype=torch.int32, device=on_gpu)
    replay, picks = capture(lambda: paged_indexer_topk(q, cache, weights, lengths, table, 1024))
    for skew in 0, 1, 8:
        lengths.copy_(torch.rand(batch, 1, device=on_gpu) ** skew * width * 64 - torch.arange(queries, device=on_gpu))
        replay()
        assert_same_picks(picks, expected_picks(q, keys, weights, lengths, table, 1024))
    first = picks.clone()
    for _ in range(30):
        replay()
        assert torch.equal(picks, first)


@pytest.mark.parametrize("late", ["lengths", "table"])
def test_lengths_or_table_written_by_the_kernel_just_before(on_gpu, late):
    """Top-k lets the next kernel start before it writes its result, so the score kernel plans on the old values."""
    (q, weights), keys = batch_of_queries(3, 1, 64, on_gpu), random_keys(300 * 64, on_gpu)
    cache, table = cache_of(keys), torch.randint(300, (3, 256), dtype=torch.int32, device=on_gpu)
    lengths = torch.full((3, 1), 256 * 64, dtype=torch.int32, device=on_gpu)
    written, limit = (lengths, 256 * 64) if late == "lengths" else (table, 300)
    draws = torch.zeros(3, limit, device=on_gpu)

    def step():
        topk_indices(draws, written.shape[1], out=written)
        return paged_indexer_topk(q, cache, weights, lengths, table, 512)

    replay, picks = capture(step)
    for _ in range(10):
        draws.normal_()
        replay()
        assert_same_picks(picks, expected_picks(q, keys, weights, lengths, table, 512))


@pytest.mark.parametrize("power_of_two", [True, False])
@pytest.mark.parametrize(("index_type", "padding"), [(torch.int64, 0), (torch.int32, 192), (torch.int64, 3)])
def test_store_writes_only_its_slots(device, power_of_two, index_type, padding):
    old = random_keys(3 * 64, device)
    keys = (torch.randn(41, 256, device=device) * torch.logspace(-8, 8, 41, device=device)[:, None]).bfloat16()[:, ::2]
    keys[7] = 0
    slots = torch.randperm(3 * 64, device=device).to(index_type)[:41]
    slots[:4] = torch.tensor([-1, 3 * 64, torch.iinfo(index_type).max, torch.iinfo(index_type).min], device=device)
    cache = cache_of(old, padding)
    store_indexer_keys(cache, keys, slots, power_of_two=power_of_two)

    new = quantize_fp8(keys[4:], power_of_two=power_of_two)
    old.values.view(torch.uint8)[slots[4:]], old.scales[slots[4:]] = new.values.view(torch.uint8), new.scales
    with_padding = (3, 64 * 132 + padding), (64 * 132 + padding, 1)
    assert_same_bits(cache.as_strided(*with_padding), cache_of(old, padding).as_strided(*with_padding))


def test_cache_past_2_gib(on_gpu):
    pages = 2**31 // (64 * 132) + 100
    cache = torch.empty(pages, 64, 1, 132, dtype=torch.uint8, device=on_gpu)
    (q, weights), keys = batch_of_queries(1, 1, 64, on_gpu), torch.randn(640, 128, device=on_gpu).bfloat16()
    first = (pages - 10) * 64
    store_indexer_keys(cache, keys, first + torch.arange(640, device=on_gpu))
    table, lengths = torch.arange(pages - 10, pages, device=on_gpu)[None], torch.tensor([640], device=on_gpu)
    scores = indexer_scores(q[0], quantize_fp8(keys, power_of_two=True), weights)
    picks = paged_indexer_topk(q, cache, weights, lengths, table, 100, physical=True)
    assert_same_picks(picks, first + best_by_sorting(scores, 100))


def test_torch_compile_traces_store_and_select(device):
    (q, weights), keys = batch_of_queries(1, 2, 64, device), torch.randn(100, 128, device=device).bfloat16()
    slots, table = torch.arange(100, device=device), torch.arange(2, device=device)[None]
    lengths = torch.tensor([[99, 100]], device=device)

    def step(cache):
        store_indexer_keys(cache, keys, slots)
        return paged_indexer_topk(q, cache, weights, lengths, table, 16)

    cache = torch.zeros(2, 64, 1, 132, dtype=torch.uint8, device=device)
    compiled = torch.compile(step, fullgraph=True, backend="aot_eager" if device.type == "cpu" else "inductor")
    scores = indexer_scores(q[0], quantize_fp8(keys, power_of_two=True), weights, ends=lengths[0])
    assert_same_picks(compiled(cache), best_by_sorting(scores, 16))
    assert cache.any()


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"lengths": torch.zeros(2).int()}, ValueError, r"lengths must have shape \(2, 3\)"),
        ({"cache": torch.zeros(1, 32, 1, 132).byte()}, ValueError, r"cache must have shape \(pages, 64, 1, 132\)"),
        ({"block_table": torch.zeros(6, 1).int()}, ValueError, r"block_table must have shape \(2, pages\)"),
        ({"block_table": torch.zeros(1, 1).int().expand(2, 2**20 + 1)}, ValueError, "at most 1048576 columns"),
        ({"weights": torch.zeros(2, 3, 64)}, ValueError, r"weights must have shape \(6, 64\)"),
        ({"k": 4096}, ValueError, "4096"),
    ],
)
def test_bad_arguments_are_named(change, error, message):
    q, weights = batch_of_queries(2, 3, 64, "cpu")
    indices = {"lengths": torch.zeros(2, 3).int(), "block_table": torch.zeros(2, 1).int()}
    with pytest.raises(error, match=message):
        paged_indexer_topk(
            **dict(q=q, cache=cache_of(random_keys(64, "cpu")), weights=weights, k=4, **indices) | change
        )


def test_store_refuses_other_keys():
    cache = cache_of(random_keys(64, "cpu"))
    with pytest.raises(TypeError, match=r"keys must have dtype torch\.bfloat16"):
        store_indexer_keys(cache, torch.zeros(1, 128), torch.zeros(1).long())
    with pytest.raises(ValueError, match=r"slots must have shape \(1\)"):
        store_indexer_keys(cache, torch.zeros(1, 128).bfloat16(), torch.zeros(2).long())
