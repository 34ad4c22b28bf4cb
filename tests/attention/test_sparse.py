"""`sparse_attention` against float64 on the stored values. The simplest cases come first."""

import math
from unittest import mock

import pytest
import torch

from dsv4_cute import rope_table, sparse_attention, store_kv
from dsv4_cute.jit import Gpu
from dsv4_cute.ops.attention import api
from testkit.attention import cache_of, empty_cache, exact_attention, write_entries
from testkit.compare import assert_same_bits
from testkit.inputs import integers, normal
from tests.attention.support import WILD, WILD_64, assert_heads_close, attend, random_list, turn_of, uneven_entries
from tests.support.graphs import capture
from tests.support.guards import Guards

# Heads, and entries in a page or 0 for a bf16 matrix: each kernel, with each kind of cache that it reads.
CLUSTERED = [(8, 64), (16, 64), (16, 0), (64, 64), (64, 0)]
each_kernel = pytest.mark.parametrize(
    ("heads", "page", "persistent"), [*((*each, False) for each in CLUSTERED), *((h, 64, True) for h in (16, 32, 64))]
)


def kernels(test):
    """The dry run is slow, and learns of every kernel from the first test."""
    return pytest.mark.no_dry_run(each_kernel(test))


@pytest.fixture
def persistent():
    return False


@pytest.fixture(autouse=True)
def _all_heads_in_one_block(request, monkeypatch, persistent):
    """For the tests of each kernel. Small calls would otherwise all get the one with the fewest heads."""

    def plan(gpu, wgmma, tokens, heads, *sizes):
        if persistent and wgmma:  # with so few blocks, one takes several queries
            return api.plan_persistent(tokens, heads, sms=2)
        return api.plan_with(heads if wgmma else min(heads, 16), gpu, tokens, heads, *sizes)

    if persistent and request.node.callspec.params.get("device") == "cpu":
        pytest.skip("the CPU has no plans")
    if "page" in request.fixturenames:
        monkeypatch.setattr(api, "plan_attention", plan)


def flat(tokens, heads, device):
    """Queries that weigh all entries alike."""
    return torch.zeros(tokens, heads, 512, dtype=torch.bfloat16, device=device)


def constant_entries(values, device):
    return torch.tensor(values, dtype=torch.float32, device=device)[:, None].repeat(1, 512)


def slots_of(rows, device, dtype=torch.int32):
    return torch.tensor(rows, dtype=dtype, device=device)


def assert_constant(actual, value):
    assert_same_bits(actual, torch.full_like(actual, value))


@each_kernel
def test_one_entry_is_its_own_result(device, heads, page):
    assert_heads_close(*attend(flat(2, heads, device), random_list(2, 1, page, device)), bound=0)


@kernels
def test_flat_queries_average_a_tile(device, heads, page):
    assert_heads_close(*attend(flat(2, heads, device), random_list(2, 64, page, device)))


@kernels
@pytest.mark.parametrize("channels", [slice(0, 448), slice(448, 512)], ids=["fp8", "bf16"])
def test_logits_of_one_tile(device, heads, page, channels):
    q = flat(2, heads, device)
    q[..., channels] = 4 * normal(2, heads, 512, device=device)[..., channels]
    assert_heads_close(*attend(q, random_list(2, 64, page, device)))


@kernels
@pytest.mark.parametrize("splits", [1, 2, 5, 8])
def test_any_number_of_blocks_may_share_a_query(cuda, heads, page, splits):
    plan = api.plan_attention
    with mock.patch.object(api, "plan_attention", lambda *sizes: plan(*sizes)._replace(splits=splits)):
        lists = random_list(3, 128, page, cuda), random_list(3, 300, page, cuda)
        assert_heads_close(*attend(4 * normal(3, heads, 512, device=cuda), *lists))


@kernels
@pytest.mark.parametrize("splits", [1, 3])
def test_tiles_of_padding_and_blocks_with_no_tile(cuda, heads, page, splits):
    plan, lengths = api.plan_attention, slots_of([0, 1, 64, 65, 129, 200, 700], cuda)
    cache, stored, slots = random_list(len(lengths), 700, page, cuda)
    slots[:, 128:320], slots[:, 400:430] = -1, -1
    with mock.patch.object(api, "plan_attention", lambda *sizes: plan(*sizes)._replace(splits=splits)):
        assert_heads_close(
            *attend(normal(len(lengths), heads, 512, device=cuda), (cache, stored, slots), None, lengths)
        )


@kernels
@pytest.mark.parametrize("keyword", ["sink", "scale", "eps", "rope"])
def test_each_keyword(device, heads, page, keyword):
    options = {
        "sink": {"sink": 3 + 2 * normal(heads, device=device, dtype=torch.float32)},
        "scale": {"scale": 0.1},
        "eps": {"eps": 4.0},
        "rope": turn_of(3, device),
    }
    q = 3 * normal(3, heads, 512, device=device)
    assert_heads_close(*attend(q, random_list(3, 100, page, device), **options[keyword]))


def everything(tokens, heads, widths, pages, device):
    first, extra = (random_list(tokens, width, page, device) for width, page in zip(widths, pages, strict=True))
    lengths = [integers(width // 2, width, tokens, device=device) for width in widths]
    options = {"sink": normal(heads, device=device, dtype=torch.float32), "eps": 1e-6, "scale": 0.2}
    return attend(
        normal(tokens, heads, 512, device=device), first, extra, *lengths, **options, **turn_of(tokens, device)
    )


@pytest.mark.no_dry_run
@pytest.mark.parametrize("heads", [8, 16, 24, 32, 40, 64, 72, 128])
@pytest.mark.parametrize("pages", [(256, 64), (64, 2), (256, 0), (0, 64), (0, 0), (1, 3)], ids=str)
def test_all_keywords_with_any_heads_and_caches(device, heads, pages):
    for tokens in [3] if device.type == "cpu" else [3, 150]:  # more queries get blocks of more heads
        assert_heads_close(*everything(tokens, heads, (128, 133), pages, device))


@pytest.mark.no_dry_run
@pytest.mark.parametrize("heads", [8, 16, 64, 128])
@pytest.mark.parametrize(("tokens", "width"), [(1, 1024), (16, 512), (64, 1024), (300, 512), (2, 16384)])
def test_serving_sizes(cuda, heads, tokens, width):
    assert_heads_close(*everything(tokens, heads, (128, width), (256, 64), cuda))


@kernels
@pytest.mark.parametrize("sink", [None, 0.0])
def test_absent_entries_may_be_nan_and_no_entries_give_zeros(device, heads, page, sink):
    if page:
        cache = empty_cache(2, page, device)
        write_entries(cache, slots_of([5, 6], device), constant_entries([2, 4], device))
    else:
        cache = constant_entries([math.nan] * 5 + [2, 4, math.nan], device).bfloat16()
    slots = slots_of([[-1] * 64 + [5, 6], [-1] * 66], device)
    sinks = None if sink is None else torch.full((heads,), sink, device=device)
    result = sparse_attention(flat(2, heads, device), cache, slots, sink=sinks)
    assert_constant(result[0], 3 if sink is None else 2)
    assert (result[1] == 0).all()


@kernels
@pytest.mark.parametrize(("sink", "expected"), [(math.log(25), 1 / 26), (3e38, 0), (-math.inf, 1)])
def test_sinks(device, heads, page, sink, expected):
    cache, sinks = cache_of(constant_entries([1], device), page)[0], torch.full((heads,), sink, device=device)
    assert_constant(sparse_attention(flat(1, heads, device), cache, slots_of([[0]], device), sink=sinks), expected)


@kernels
def test_the_sink_counts_once_and_a_repeated_slot_twice(device, heads, page):
    cache = cache_of(constant_entries([4], device), page)[0]
    extra = {"extra_cache": cache, "extra_slots": slots_of([[0, 0]], device), "sink": torch.zeros(heads, device=device)}
    assert_constant(sparse_attention(flat(1, heads, device), cache, slots_of([[0]], device), **extra), 3)


@pytest.mark.parametrize("heads", [8, 16, 40, 128])
@pytest.mark.parametrize("width", [1, 133, 192, 1152])
def test_the_last_column_counts(device, heads, width):
    cache, slots = cache_of(constant_entries([0, 128], device), 64)[0], slots_of([[0] * (width - 1) + [1]], device)
    assert_constant(sparse_attention(flat(1, heads, device), cache, slots), 128 / width)


def test_a_page_past_two_gibibytes(device):
    memory = torch.empty(1700, 1_315_008, dtype=torch.uint8, device=device)  # pages that are not touched cost nothing
    page, cache = memory[1699], memory[:, : 64 * 584].view(1700, 64, 1, 584)
    page[576 : 576 + 448], page[576 + 448 : 2 * 576] = 0x38, 0
    page[64 * 576 + 8 : 64 * 576 + 15] = torch.arange(124, 131, dtype=torch.uint8, device=device)
    result = sparse_attention(flat(1, 8, device), cache, slots_of([[1699 * 64 + 1]], device))
    assert result[0, 7, ::64].tolist() == [1 / 8, 1 / 4, 1 / 2, 1, 2, 4, 8, 0]
    store_kv(cache, result[0, :1], slots_of([1699 * 64 + 2], device))
    assert_same_bits(sparse_attention(flat(1, 8, device), cache, slots_of([[1699 * 64 + 2]], device)), result)


def test_the_result_is_turned_back(device):
    cache, entry = empty_cache(1, 64, device), flat(1, 1, device)[0]
    entry[0, 448] = 1
    turn = {"rope": rope_table(8, 10_000, device=device), "positions": slots_of([5], device)}
    store_kv(cache, entry, slots_of([3], device), **turn)
    result = sparse_attention(flat(1, 8, device), cache, slots_of([[3]], device), **turn)
    assert_heads_close(result, entry.double().expand(1, 8, 512), bound=4e-3)


@kernels
@pytest.mark.parametrize(("q_size", "entry_size"), [(2e-20, 1e20), (1e20, 2e-20), (1e4, 1e-3), (1e-3, 1e5), (300, 1)])
def test_large_and_small_values(device, heads, page, q_size, entry_size):
    first = *cache_of(entry_size * uneven_entries(128, device), page), integers(0, 127, 2, 150, device=device)
    assert_heads_close(*attend(q_size * normal(2, heads, 512, device=device), first))


@kernels
def test_logits_that_rise_from_tile_to_tile(device, heads, page):
    """Each head by its own steps, some too small for a kernel to move its reference."""
    entries, q = uneven_entries(640, device), flat(3, heads, device)
    entries[:, 500], q[..., 500] = torch.arange(640, device=device) / 64, torch.arange(heads, device=device) - 4
    listed = (*cache_of(entries, page), torch.arange(640, device=device).expand(3, -1))
    assert_heads_close(*attend(q, listed, scale=0.5))


@kernels
def test_a_huge_entry_of_little_weight_leaves_the_others_their_precision(device, heads, page):
    entries, q = uneven_entries(64, device), normal(1, heads, 512, device=device)
    entries[7], q[..., 0] = 0, 1
    entries[7, 0] = -1e12
    assert_heads_close(*attend(q, (*cache_of(entries, page), torch.arange(64, device=device)[None])))


@kernels
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_wild_indices_reach_nothing(device, heads, page, dtype):
    """Only even slots are written. Odd ones are NaN, and are listed only past the lengths."""
    guards, wild = Guards(device), slots_of(WILD + WILD_64 * (dtype == torch.int64), device, dtype)
    tokens, entries = len(wild) + 3, uneven_entries(128, device)
    entries[1::2] = math.nan
    cache, stored = cache_of(entries, page)
    cache = guards.copy(cache.flatten(1), row_padding=64).view(cache.shape)
    lengths = torch.cat([wild, slots_of([0, 1, 77], device, dtype)])
    slots = 2 * integers(0, 63, tokens, 100, device=device, dtype=dtype)
    slots += torch.arange(100, device=device) >= lengths[:, None]
    slots[:, 10 : 10 + len(wild)], slots[:, 30] = wild, 128
    lists, lengths = (cache, stored, guards.copy(slots, row_padding=3, offset=1)), guards.copy(lengths)
    turn = {"rope": guards.copy(turn_of(1, device)["rope"]), "positions": lengths}
    q, out = guards.copy(normal(tokens, heads, 512, device=device)), guards.empty((tokens, heads, 512), torch.bfloat16)
    assert_heads_close(*attend(q, lists, lists, lengths, lengths, out=out, **turn))
    guards.check()


@kernels
def test_nan_stays_in_its_head_or_query(device, heads, page):
    entries, q = uneven_entries(64, device), normal(3, heads, 512, device=device)
    cache, slots = cache_of(entries, page)[0], integers(1, 63, 3, 70, device=device)
    clean = sparse_attention(q, cache, slots)
    q[0, 3, 5], slots[1, 9] = math.nan, 0
    cache.flatten(1)[0, 0] = 0x7F if page else math.nan
    result = sparse_attention(q, cache, slots)
    assert result[0, 3].isnan().all() and result[1].isnan().all()
    result[0, 3], result[1] = clean[0, 3], clean[1]
    assert_same_bits(result, clean)


@pytest.mark.parametrize("placement", [{"offset": 1}, {"row_padding": 8}, {"row_padding": 3}], ids=str)
def test_views(device, placement):
    guards, q = Guards(device), normal(3, 8, 512, device=device)
    (cache, _, slots), turn = random_list(3, 70, 2, device), turn_of(3, device)
    sink, lengths = normal(8, device=device, dtype=torch.float32), integers(50, 70, 3, device=device)
    expected = sparse_attention(q, cache, slots, sink=sink, lengths=lengths, **turn)
    out = guards.empty(q.shape, q.dtype, **placement)
    strided = {"sink": sink, "lengths": lengths, "positions": turn["positions"]}
    sparse_attention(
        guards.copy(q, **placement),
        guards.copy(cache, **placement),
        slots.T.contiguous().T,
        rope=guards.copy(turn["rope"], **placement),
        out=out,
        **{name: vector.repeat_interleave(2)[::2] for name, vector in strided.items()},
    )
    assert_same_bits(out, expected)
    guards.check()


@kernels
def test_in_place_with_one_list_for_all_queries(device, heads, page):
    q, (cache, stored, slots) = normal(3, heads, 512, device=device), random_list(1, 200, page, device)
    assert_heads_close(*attend(q, (cache, stored, slots.expand(3, -1)), out=q))


def test_nothing_to_do(device):
    q, (cache, stored, slots) = normal(2, 8, 512, device=device), random_list(2, 5, 64, device)
    assert sparse_attention(q[:0], cache, slots[:0]).shape == (0, 8, 512)
    assert (sparse_attention(q, cache, slots[:, :0]) == 0).all() and (sparse_attention(q, cache[:0], slots) == 0).all()
    only_extra = sparse_attention(q, cache, slots[:, :0], extra_cache=cache, extra_slots=slots)
    assert_heads_close(only_extra, exact_attention(q, [(stored, slots, None)]))


@kernels
@pytest.mark.parametrize("tokens", [2, 600])
def test_graph_replays_give_the_same_bits(cuda, heads, page, tokens):
    q, (cache, _, slots) = normal(tokens, heads, 512, device=cuda), random_list(tokens, 640, page, cuda, count=4096)
    replay, results = capture(lambda: [sparse_attention(q, cache, slots, eps=1e-6) for _ in range(4)])
    slots.copy_(slots.flip(0))
    expected = sparse_attention(q, cache, slots, eps=1e-6)
    for _ in range(5):
        replay()
        for result in results:
            assert_same_bits(result, expected)


@kernels
def test_only_the_result_is_allocated(cuda, heads, page):
    q, (cache, _, slots) = normal(8, heads, 512, device=cuda), random_list(8, 16384, page, cuda)
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    sparse_attention(q, cache, slots)
    assert torch.cuda.max_memory_allocated() - before <= q.nbytes


def test_torch_compile_traces_it(device):
    q, (cache, _, slots), turn = normal(2, 8, 512, device=device), random_list(2, 9, 64, device), turn_of(2, device)

    def layer(q, cache, slots):
        store_kv(cache, q[:, 0], torch.arange(2, device=q.device), eps=1e-6, **turn)
        return sparse_attention(q, cache, slots % 4, eps=1e-6, **turn)

    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    assert_same_bits(compiled(q, cache.clone(), slots), layer(q, cache, slots))


@pytest.mark.parametrize(
    "gpu", [Gpu("sm_90a", 132), Gpu("sm_90a", 78), Gpu("sm_100a", 148), Gpu("sm_120a", 188)], ids=str
)
def test_plans_fit_the_gpu(gpu):
    for tokens in 1, 7, 64, 256, 4096:
        for tiles in 0, 1, 10, 18, 512:
            splits = api.plan_attention(gpu, True, tokens, 16, tiles, False).splits
            assert 1 <= splits <= min(max(tiles, 1), 16 if gpu.sms == 132 else 8)
            assert splits == 1 or tokens * splits <= 2 * gpu.sms


def tensor(*shape, dtype=torch.bfloat16):
    return torch.zeros(shape, dtype=dtype)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"q": tensor(2, 12, 512)}, "multiple of 8 heads"),
        ({"q": tensor(2, 136, 512)}, "up to 128"),
        ({"q": tensor(2, 8, 576)}, r"q must have shape \(T, heads, 512\)"),
        ({"q": tensor(2, 8, 512, dtype=torch.float16)}, "q must have dtype"),
        *[({"cache": tensor(1, 64, 1, row, dtype=torch.uint8)}, f"584.*but has.*{row}") for row in (512, 528, 656)],
        ({"cache": tensor(4, 576)}, r"cache must have shape \(S, 512\)"),
        ({"slots": tensor(3, 4, dtype=torch.int32)}, "slots must have shape"),
        ({"slots": tensor(2, 16385, dtype=torch.int32)}, "at most 16384 columns"),
        ({"lengths": tensor(2)}, "lengths must have dtype"),
        ({"extra_cache": tensor(4, 512)}, "extra_slots is None"),
        ({"extra_lengths": tensor(2, dtype=torch.int32)}, "extra_cache is None"),
        ({"sink": tensor(8)}, "sink must have dtype"),
        ({"scale": math.nan}, "scale must be"),
        ({"eps": 0.0}, "eps must be positive"),
        ({"rope": tensor(4, 64, dtype=torch.float32)}, "positions is None"),
        ({"out": tensor(2, 16, 512)}, "out must have shape"),
    ],
)
def test_bad_arguments_are_named(changes, message):
    arguments = {"q": tensor(2, 8, 512), "cache": tensor(4, 512), "slots": tensor(2, 4, dtype=torch.int32)}
    with pytest.raises((TypeError, ValueError), match=message):
        sparse_attention(**arguments | changes)
