"""`compress_kv` against float64 over whole requests, however these are cut into calls."""

import itertools
import math

import pytest
import torch

from dsv4_cute import compress_kv
from testkit.attention import exact_entries
from testkit.compare import assert_rows_close, assert_same_bits
from tests.attention.support import WILD, WILD_64
from tests.support.guards import Guards

BOUND = 2**-8  # the result's own rounding
shapes = pytest.mark.parametrize(("ratio", "width"), [(4, 512), (4, 128), (128, 512), (128, 128)])


class Compressor:
    """Requests of random tokens, with a state that starts as NaN, in padded and shuffled pages."""

    def __init__(self, ratio, width, requests, length, device, page=8, **placement):
        self.device, self.guards = device, Guards(device)
        self.ratio, channels, columns = ratio, width * (2 if ratio == 4 else 1), -(-length // page)
        self.ape = torch.randn(ratio, channels, device=device)
        self.tokens = 2 * torch.randn(requests, length, 2 * channels, device=device)
        pages = self.guards.empty((requests * columns, page * 2 * channels), torch.float32, **placement)
        self.state = pages.view(-1, page, 2 * channels)
        self.table = torch.randperm(requests * columns, device=device).view(requests, columns).int()

    def call(self, runs):
        """`runs` are (request, first position, count). Returns the rows that close, by request and position."""
        rows = [(request, first + i) for request, first, count in runs for i in range(count)]
        requests, positions = torch.tensor(rows, device=self.device).T
        result = compress_kv(self.tokens[requests, positions], self.ape, self.state, self.table, requests, positions)
        return {row: result[i] for i, row in enumerate(rows) if (row[1] + 1) % self.ratio == 0}

    def in_chunks(self, counts):
        closed = {}
        for count, end in zip(counts, itertools.accumulate(counts), strict=True):
            closed |= self.call([(0, end - count, count)])
        return closed

    def check(self, closed):
        exact = [exact_entries(tokens, self.ape) for tokens in self.tokens]
        expected = torch.stack([exact[request][position // self.ratio] for request, position in closed])
        assert_rows_close(torch.stack(list(closed.values())), expected, BOUND)
        self.guards.check()


@shapes
def test_a_whole_request_and_its_state(device, ratio, width):
    compressor = Compressor(ratio, width, 1, 264, device, row_padding=16)
    compressor.check(compressor.in_chunks([264]))
    values, gates = compressor.tokens[0].chunk(2, dim=1)
    expected = torch.cat([values, gates + compressor.ape[torch.arange(264, device=device) % ratio]], dim=1)
    assert_same_bits(compressor.state[compressor.table[0]].flatten(0, 1), expected)


@shapes
@pytest.mark.parametrize("page", [1, 8, 100])
def test_chunks_give_the_same_bits(device, ratio, width, page):
    compressor = Compressor(ratio, width, 1, 260, device, page)
    closed = compressor.in_chunks([3, 1, 2, 120, 1, 1, 1, 131])
    compressor.check(closed)
    assert_same_bits(*(torch.stack(list(each.values())) for each in (closed, compressor.in_chunks([260]))))


@shapes
def test_requests_share_a_call(device, ratio, width):
    compressor = Compressor(ratio, width, 3, 136, device)
    closed = compressor.call([(2, 0, 127), (0, 0, 124), (1, 0, 5)])
    # Request 2's position follows request 0's, which must not be taken for its neighbour.
    compressor.check(closed | compressor.call([(0, 124, 3), (2, 127, 1), (1, 5, 130)]))


@shapes
def test_a_long_prefill_keeps_only_its_end(cuda, ratio, width):
    compressor = Compressor(ratio, width, 1, 4352, cuda)
    compressor.table[:, : 4096 // 8 - 1] = -1
    compressor.check(compressor.in_chunks([4099, 253]))


@shapes
@pytest.mark.no_dry_run  # slow there, and needs no other kernel
def test_a_batch_in_which_every_row_closes(cuda, ratio, width):
    compressor = Compressor(ratio, width, 300, 2 * ratio, cuda)
    compressor.call([(request, ratio - 4, ratio + 3) for request in range(300)])
    compressor.check(compressor.call([(request, 2 * ratio - 1, 1) for request in range(300)]))


def counting(width, device):
    """Gates and ape are 0. Token t has t in the first half of its values, and 100 + t in the second."""
    compressor = Compressor(4, width, 1, 16, device)
    compressor.ape.zero_()
    tokens = compressor.tokens.zero_()[0]
    tokens[:, : 2 * width] = torch.arange(16, device=device)[:, None]
    tokens[:, width : 2 * width] += 100
    return compressor


@pytest.mark.parametrize("chunks", [[12], [3, 9], [5, 1, 6], [1] * 12], ids=str)
def test_known_entries(device, chunks):
    entries = torch.stack(list(counting(512, device).in_chunks(chunks).values()))
    assert entries.tolist() == [[value] * 512 for value in (101.5, 53.5, 57.5)]


def test_rejected_draft_tokens_need_no_undoing(device):
    compressor = counting(128, device)
    closed, true_tokens = compressor.call([(0, 0, 7)]), compressor.tokens
    compressor.tokens = torch.full_like(true_tokens, 1e4)
    compressor.call([(0, 7, 7)])
    compressor.tokens = true_tokens
    closed |= compressor.call([(0, 7, 2)]) | compressor.call([(0, 9, 3)])
    assert torch.stack(list(closed.values())).tolist() == [[value] * 128 for value in (101.5, 53.5, 57.5)]


@shapes
def test_large_gates(device, ratio, width):
    compressor = Compressor(ratio, width, 1, 128, device)
    compressor.ape.zero_()
    compressor.tokens[..., compressor.ape.shape[1] :] *= 1e4
    compressor.check(compressor.in_chunks([128]))


@shapes
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_wild_indices_reach_nothing(device, ratio, width, dtype):
    compressor, wild = Compressor(ratio, width, 2, 128, device), [*WILD, *WILD_64 * (dtype == torch.int64)]
    guards, state = compressor.guards, compressor.state
    # Padding; wild positions, in no page; and a closing token whose pages are all wild, so that it is pooled alone.
    rows = [(request, 127) for request in (2, *wild)] + [(0, position) for position in (128, *wild)] + [(1, 127)]
    requests, positions = (guards.copy(each) for each in torch.tensor(rows, dtype=dtype, device=device).T)
    table = guards.copy(compressor.table.to(dtype), row_padding=1)
    table[1] = torch.tensor([len(state), *wild] * 4, dtype=dtype, device=device)[:16]
    projected = guards.copy(compressor.tokens[0, : len(rows)])
    projected[:-1] = math.nan
    out = guards.empty((len(rows), width), torch.bfloat16)
    compress_kv(projected, guards.copy(compressor.ape), state, table, requests, positions, out=out)
    assert (out[:-1].view(torch.int16) == -1).all() and (state.view(torch.int32) == -1).all()
    assert_same_bits(out[-1], projected[-1].chunk(2)[0][-width:].bfloat16())
    guards.check()


@pytest.mark.parametrize("placement", [{"offset": 1}, {"row_padding": 8}, {"row_padding": 3}], ids=str)
def test_views(device, placement):
    compressor = Compressor(4, 128, 1, 16, device, **placement)
    guards, positions = compressor.guards, torch.arange(16, device=device)
    compressor.call([(0, 0, 6)])
    projected, ape = (guards.copy(each, **placement) for each in (compressor.tokens[0, 6:], compressor.ape))
    out, requests = guards.empty((10, 128), torch.bfloat16, **placement), positions[:1].expand(10)
    compress_kv(projected, ape, compressor.state, compressor.table, requests, positions[6:], out=out)
    compressor.check({(0, position): out[position - 6] for position in (7, 11, 15)})


def arguments(tokens=2):
    indices = torch.zeros(tokens, dtype=torch.int32)
    floats = {"projected": torch.zeros(tokens, 512), "ape": torch.zeros(4, 256), "state": torch.zeros(1, 4, 512)}
    return floats | {"block_table": torch.zeros(1, 1, dtype=torch.int32), "requests": indices, "positions": indices}


def test_no_rows():
    assert compress_kv(**arguments(0)).shape == (0, 128)


def test_torch_compile_traces_it():
    compiled, inputs = torch.compile(compress_kv, fullgraph=True, backend="aot_eager"), arguments(1)
    inputs |= {"projected": torch.ones(1, 512), "positions": torch.tensor([3])}
    assert (compiled(**inputs) > 0).all() and (inputs["state"][0, 3] == 1).all()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"ape": torch.zeros(8, 256)}, "ape must have one of the shapes"),
        ({"ape": torch.zeros(4, 512)}, "ape must have one of the shapes"),
        ({"projected": torch.zeros(2, 256)}, r"projected must have shape \(T, 512\)"),
        ({"projected": torch.zeros(2, 512).bfloat16()}, "projected must have dtype"),
        ({"state": torch.zeros(1, 4, 256)}, "state must have shape"),
        ({"state": torch.zeros(1, 0, 512)}, "at least one position"),
        ({"requests": torch.zeros(3).int()}, "requests must have shape"),
        ({"out": torch.zeros(2, 128)}, "out must have dtype"),
    ],
)
def test_bad_arguments_are_named(changes, message):
    with pytest.raises((TypeError, ValueError), match=message):
        compress_kv(**arguments() | changes)
