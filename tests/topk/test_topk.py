"""topk_indices against NumPy's sort, on data chosen to crowd bins, defeat the sample and overflow shared memory."""

import itertools
import random

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from dsv4_cute import topk_indices
from dsv4_cute.jit import Gpu
from dsv4_cute.kernels.topk import geometry
from dsv4_cute.ops.topk import api as launcher
from tests.support.graphs import capture
from tests.support.guards import Guards

INF, NAN = float("inf"), float("nan")


def best_indices(row, k, start=0, end=None):
    """The oracle: one row's answer in sorted order."""
    columns = np.arange(len(row))
    columns = columns[(columns >= start) & (columns < (len(row) if end is None else end)) & (row > -INF)]
    if len(columns) > k > 0:
        columns = columns[row[columns] >= np.partition(row[columns], -k)[-k]]
    picks = columns[np.lexsort((columns, -row[columns]))][:k] - start
    return picks.tolist() + [-1] * (k - len(picks))


def assert_exact(picks, scores, starts=None, ends=None, sorted=False):
    assert picks.dtype == torch.int32 and len(picks) == len(scores)
    starts = [0] * len(scores) if starts is None else starts.tolist()
    ends = [None] * len(scores) if ends is None else ends.tolist()
    for number, (have, row) in enumerate(zip(picks.tolist(), scores.cpu().numpy(), strict=True)):
        want = best_indices(row, picks.shape[1], starts[number], ends[number])
        filled = len(want) - want.count(-1)
        same = have == want if sorted else set(have[:filled]) == set(want[:filled]) and have[filled:] == want[filled:]
        assert same, (
            f"row {number}, range {starts[number]}..{ends[number]}, k = {len(want)}: {have.count(-1)} unfilled for "
            f"{want.count(-1)}, lacks {list(set(want) - set(have))[:8]}, adds {list(set(have) - set(want))[:8]}"
        )


def sprinkled(row, values, share):
    chosen = torch.tensor(values)[torch.randint(len(values), row.shape)]
    return torch.where(torch.rand(row.shape) < share, chosen, row)


def spiked_between_samples(n):
    """High only where the kernel takes its sample, so that its first window starts far too high."""
    row = torch.randn(n)
    middles = (torch.arange(1, 256, 2) * n // 256) // 4 * 4
    row[(middles[:, None] + torch.arange(4)).flatten().clamp(max=n - 1)] += 100
    return row


ROWS = {
    "normal": torch.randn,
    "negative": lambda n: -torch.rand(n) - 1e4,
    "heavy tail": lambda n: (8 * torch.randn(n)).exp(),
    "clustered": lambda n: 1 + torch.randperm(n) * 2.0**-23,
    "two clusters": lambda n: torch.randint(2, (n,)) * 1e6 + torch.randint(300, (n,)) / 16,
    "rising": lambda n: torch.arange(n).float(),
    "falling": lambda n: -torch.arange(n).float(),
    "equal": lambda n: torch.full((n,), -3.5),
    "zeros": lambda n: sprinkled(torch.zeros(n), [-0.0, 1e-45, -1e-45], 0.5 * random.Random(n).random()),
    "few values": lambda n: torch.randint(-3, 4, (n,)).float(),
    "bf16": lambda n: torch.randn(n).bfloat16().float(),
    "mostly zero": lambda n: (torch.randn(n) - 2.5).relu(),
    "any bits": lambda n: torch.randint(-(2**31), 2**31, (n,)).int().view(torch.float32),
    "subnormal": lambda n: torch.randn(n) * 1e-41,
    "extremes": lambda n: sprinkled(torch.randn(n), [INF, -INF, NAN, 3.4e38, -3.4e38], 0.05),
    "infinite": lambda n: sprinkled(torch.randn(n), [INF], 0.6),
    "few eligible": lambda n: sprinkled(torch.randn(n), [-INF, NAN], 1 - min(1, 700 / n)),
    "none eligible": lambda n: sprinkled(torch.zeros(n), [-INF, NAN], 1),
    "masked tail": lambda n: torch.where(torch.arange(n) < n // 9, torch.randn(n), -INF),
    "one hill": lambda n: torch.randn(n) + 50 * ((torch.arange(n) - n // 3).abs() < 900),
    "misleading": spiked_between_samples,
}


def every_kind(columns):
    return torch.stack([make(columns) for make in ROWS.values()])


@pytest.mark.parametrize("rows", [1, 33])
@pytest.mark.parametrize("shuffled", [False, True])
def test_scores_one_ulp_apart(device, rows, shuffled):
    steps = torch.randperm(20_000) if shuffled else torch.arange(20_000)
    picks = topk_indices((1 + steps * 2.0**-23).repeat(rows, 1).to(device), 512)
    assert steps[picks.cpu().long()].sort().values.tolist() == [list(range(19488, 20_000))] * rows


def test_signed_zeros_tie_and_repeat(device):
    scores = sprinkled(torch.zeros(1, 8192), [-0.0], 0.3).to(device)
    runs = torch.cat([topk_indices(scores, 512) for _ in range(100)])
    assert runs[0].sort().values.tolist() == list(range(512))
    assert (runs == runs[0]).all()


def test_nan_is_never_picked(device):
    scores = torch.full((1, 4096), NAN)
    scores[0, 5], scores[0, 9] = 1, 2
    picks = topk_indices(scores.to(device), 512)[0].tolist()
    assert sorted(picks[:2]) == [5, 9] and picks[2:] == [-1] * 510
    assert topk_indices(scores.to(device), 512, sorted=True)[0].tolist() == [9, 5] + [-1] * 510


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_short_ranges(device, dtype):
    lengths = torch.tensor([0, 1, 511, 512, 513], dtype=dtype)
    starts, column = torch.full_like(lengths, 7), torch.arange(1024) - 7
    scores = torch.where((column >= 0) & (column < lengths[:, None]), -column.float(), INF)
    picks = topk_indices(scores.to(device), 512, starts=starts.to(device), ends=(starts + lengths).to(device))
    for row, filled in zip(picks.tolist(), (0, 1, 511, 512, 512), strict=True):
        assert sorted(row[:filled]) == list(range(filled)) and row[filled:] == [-1] * (512 - filled)


def test_bounds_out_of_range_are_clamped(device):
    starts = torch.tensor([-5, 0, 900, 2**40, 3000, -(2**20), 10])
    ends = torch.tensor([2000, 2**32 + 5, 100, 2**41, 4000, 50, -(2**32) + 900])
    scores = torch.randn(7, 3000)
    picks = topk_indices(scores.to(device), 100, starts=starts.to(device), ends=ends.to(device), sorted=True)
    assert_exact(picks, scores, starts, ends, sorted=True)


@pytest.mark.parametrize(
    ("columns", "k"), [(1, 1), (700, 1024), (2048, 2048), (2049, 2048), (8192, 1024), (20_001, 3), (40_000, 512)]
)
@pytest.mark.parametrize("sorted", [False, True])
def test_every_kind_of_row(device, columns, k, sorted):
    scores = every_kind(columns)
    assert_exact(topk_indices(scores.to(device), k, sorted=sorted), scores, sorted=sorted)


@pytest.mark.parametrize("kind", ["normal", "clustered", "equal", "few eligible", "any bits"])
@pytest.mark.parametrize(("columns", "k"), [(262_144, 1024), (1_048_576, 2048)])
def test_long_row(cuda, kind, columns, k):
    scores = ROWS[kind](columns)[None]
    assert_exact(topk_indices(scores.to(cuda), k), scores)


@pytest.mark.parametrize("kind", ["normal", "few values"])
def test_row_too_long_to_keep_its_marks(cuda, kind):
    scores = ROWS[kind](5_000_003)[None]
    assert_exact(topk_indices(scores.to(cuda), 777), scores)


@pytest.mark.parametrize("contenders", [31, 32, 33, 255, 256, 257])
@pytest.mark.parametrize("columns", [4000, 60_000])
def test_ties_around_the_most_that_are_ranked_at_once(device, contenders, columns):
    scores, places = torch.rand(1, columns), torch.randperm(columns)
    scores[0, places[:500]] += 1.2
    scores[0, places[500 : 500 + contenders]] = 1.1
    assert_exact(topk_indices(scores.to(device), 512), scores)


@pytest.mark.parametrize("columns", [8192, 70_000])
@pytest.mark.parametrize("copies", [3, 6, 10, 30])
def test_many_rows(cuda, columns, copies):
    """The row count decides how rows are shared out. Copies of a row must agree even in order."""
    scores = every_kind(columns)
    picks = topk_indices(scores.to(cuda).repeat(copies, 1), 1024).view(copies, len(scores), 1024)
    assert_exact(picks[0], scores)
    assert (picks == picks[0]).all()


@pytest.mark.parametrize("seed", range(24))
def test_random_ranges_strides_and_guards(device, seed):
    draw = random.Random(seed)
    torch.manual_seed(seed)
    rows, k = draw.randint(1, 9), draw.choice([1, 31, 512, 1024, 2048, draw.randint(1, 2048)])
    columns = int(2 ** draw.uniform(6, 15 if device.type == "cpu" else 18))
    starts, ends = torch.randint(columns // 3, (rows,)).int(), torch.randint(columns + 1, (rows,))
    scores = torch.stack([draw.choice(list(ROWS.values()))(columns) for _ in range(rows)])
    scores[(torch.arange(columns) < starts[:, None]) | (torch.arange(columns) >= ends[:, None])] = INF
    guards, sorted = Guards(device), seed % 2 == 0
    placed = guards.copy(scores, offset=draw.choice([0, 0, 1]), row_padding=draw.choice([-columns % 4, 1]))
    out = guards.empty((rows, k), torch.int32, offset=draw.randint(0, 3), row_padding=draw.choice([0, 0, 5])).fill_(-7)
    result = topk_indices(placed, k, starts=starts.to(device), ends=ends.to(device), sorted=sorted, out=out)
    assert result is out
    assert_exact(out, scores, starts, ends, sorted)
    guards.check()


@given(
    runs=st.lists(
        st.tuples(st.floats(width=32), st.sampled_from([0, 1, -1, 1000]), st.integers(1, 6000)), min_size=1, max_size=6
    ),
    k=st.integers(1, 2048),
    sorted=st.booleans(),
)
def test_runs_of_rising_falling_and_equal_scores(device, runs, k, sorted):
    """Each run starts at any float and moves by a fixed number of ulps."""
    bits = [torch.tensor(first).view(torch.int32) + step * torch.arange(count).int() for first, step, count in runs]
    scores = torch.cat(bits).view(torch.float32)[None]
    assert_exact(topk_indices(scores.to(device), k, sorted=sorted), scores, sorted=sorted)


def test_views_give_the_same_order(device):
    scores = torch.randn(3, 30_000, device=device)
    ends = torch.tensor([30_000, 0, 9000, 0, 20_001, 0], device=device)[::2]
    expected = topk_indices(scores, 512, ends=ends.contiguous())
    for view in scores.T.contiguous().T, Guards(device).copy(scores, offset=1, row_padding=3):
        assert torch.equal(topk_indices(view, 512, ends=ends), expected)
    assert torch.equal(topk_indices(scores[:1].expand(3, -1), 512), topk_indices(scores[:1].repeat(3, 1), 512))


@pytest.mark.parametrize(("rows", "columns", "k"), [(0, 100, 8), (3, 0, 8), (3, 100, 0)])
def test_empty(device, rows, columns, k):
    picks = topk_indices(torch.zeros(rows, columns, device=device), k, sorted=True)
    assert picks.shape == (rows, k) and (picks == -1).all()


@pytest.mark.parametrize("columns", [4096, 65_536])
def test_positions_in_a_paged_cache(cuda, columns):
    scores, pages = torch.randn(6, columns, device=cuda), columns // 64
    table = torch.randperm(2 * (pages + 3), device=cuda).int().view(2, -1)[:, :pages]
    ends = torch.tensor([0, 63, 65, 2000, columns - 1, columns], device=cuda)
    picks = topk_indices(scores, 512, ends=ends).long()
    positions = torch.empty(6, 512, dtype=torch.int32, device=cuda)
    launcher.launch_topk(scores, positions, ends=ends, block_table=table)
    page = table.repeat_interleave(3, 0).gather(1, picks.clamp(min=0) // 64)
    assert torch.equal(positions.long(), torch.where(picks < 0, -1, page * 64 + picks % 64))


def test_graph_replay_with_new_lengths(cuda):
    scores = torch.randn(4, 262_144)
    on_gpu, ends = scores.to(cuda), torch.zeros(4, dtype=torch.int32, device=cuda)
    replay, picks = capture(lambda: topk_indices(on_gpu, 1024, ends=ends))
    for lengths in [262_144, 0, 1000, 8192], [1, 262_143, 13_000, 1025], [17_000, 33_000, 100_000, 12_288]:
        ends.copy_(torch.tensor(lengths))
        replay()
        assert_exact(picks, scores, ends=ends)


def test_two_streams_repeat_the_same_bits(cuda):
    scores = [every_kind(columns).to(cuda) for columns in (9000, 50_000)]
    expected = [topk_indices(each, 1024) for each in scores]
    streams, runs = [torch.cuda.Stream(), torch.cuda.Stream()], []
    torch.cuda.synchronize()
    for turn in range(100):
        with torch.cuda.stream(streams[turn % 2]):
            runs.append(topk_indices(scores[turn % 2], 1024))
    torch.cuda.synchronize()
    assert all(torch.equal(run, expected[turn % 2]) for turn, run in enumerate(runs))


def test_past_two_to_the_31_elements(cuda):
    scores = torch.empty(2**31 + 20_000, device=cuda).as_strided((3, 20_000), (2**30, 1)).normal_()
    assert_exact(topk_indices(scores, 2048, sorted=True), scores.contiguous(), sorted=True)


@pytest.mark.parametrize("gpu", [Gpu("sm_90a", 132), Gpu("sm_90a", 16), Gpu("sm_100a", 148), Gpu("sm_120a", 170)])
def test_plans_fit_the_chip(gpu):
    for rows, columns in itertools.product([1, 9, 66, 67, 133, 265, 10**5], [0, 1, 4097, 32_769, 2**18, 2**30]):
        plan = launcher._plan(gpu, rows, columns)
        kept_bytes = plan.threads // 32 * plan.kept_chunks * geometry.KEPT_CHUNK_BYTES
        assert 0 < kept_bytes <= gpu.shared_bytes - geometry.FIXED_SHARED_BYTES
        assert geometry.MAX_CONTENDERS <= geometry.MIN_THREADS <= plan.threads <= 1024
        assert plan.cluster in (1, 2, 4, 8) or (plan.cluster, gpu) == (16, Gpu("sm_90a", 132))


def test_torch_compile(device):
    def select(scores, ends):
        return topk_indices(scores + 1, 64, ends=ends, sorted=True)

    scores, ends = torch.randn(5, 999, device=device), torch.tensor([0, 10, 64, 500, 999], device=device)
    compiled = torch.compile(select, fullgraph=True, backend="aot_eager" if device.type == "cpu" else "inductor")
    assert_exact(compiled(scores, ends), scores + 1, ends=ends, sorted=True)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"scores": torch.zeros(2, 8).half()}, TypeError, "scores must have dtype torch.float32"),
        ({"scores": torch.zeros(8)}, ValueError, r"scores must have shape \(T, S\)"),
        ({"scores": torch.zeros(1, 1).expand(2, 2**30 + 1)}, ValueError, "at most 1073741824 columns"),
        ({"k": 2049}, ValueError, "k must be from 0 to 2048, but is 2049"),
        ({"k": -1}, ValueError, "but is -1"),
        ({"k": 4.0}, TypeError, "k must be an int"),
        ({"starts": torch.zeros(2)}, TypeError, "starts must have dtype"),
        ({"ends": torch.zeros(3).int()}, ValueError, r"ends must have shape \(2\)"),
        ({"ends": torch.zeros(2, device="meta").int()}, ValueError, "ends must be on cpu"),
        ({"out": torch.zeros(2, 4).long()}, TypeError, "out must have dtype torch.int32"),
    ],
)
def test_bad_arguments(change, error, message):
    with pytest.raises(error, match=message):
        topk_indices(**{"scores": torch.zeros(2, 8), "k": 4, **change})
