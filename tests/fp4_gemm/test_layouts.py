"""What the tensor cores will find in memory, against torchao's swizzle and byte-by-byte address arithmetic."""

import itertools
import random

import pytest
import torch
from torch.nn.functional import pad

from dsv4_cute import Nvfp4Tensor, jit, pack_weights
from dsv4_cute.formats import packed as packing
from dsv4_cute.ops.fp4_gemm.launch import ARRANGE_ROWS, max_row_tiles
from testkit.compare import assert_same_bits
from testkit.gemm import exact_values, ones, random_bytes, random_fp4
from tests.support.guards import Guards


def blocked(scales):
    """Up to 128 rows of scale bytes, swizzled and padded to whole k-tiles of 16: (k-tiles, 2048)."""
    r, c = torch.arange(len(scales))[:, None], torch.arange(scales.shape[1])
    k_tiles = scales.new_zeros(-(-len(c) // 16), 2048)
    k_tiles.view(-1)[c // 4 * 512 + r % 32 * 16 + r // 32 * 4 + c % 4] = scales
    return k_tiles


def as_read(k_tile):
    """Rows of 128 bytes as the 128-byte swizzle reads them: bits 7 to 9 of an address flip its bits 4 to 6."""
    address = torch.arange(k_tile.numel())
    return k_tile.flatten()[address ^ (address >> 7 & 7) << 4].view(-1, 128)


@pytest.mark.parametrize("shape", [(1, 16), (77, 32), (128, 448)])
def test_the_expected_scales_are_torchaos(shape):
    """The other tests use `blocked`, so that they also run on a GPU host without torchao."""
    to_blocked = pytest.importorskip("torchao.prototype.mx_formats.utils").to_blocked
    scales = random_bytes(1, 256, shape, "cpu")
    assert torch.equal(blocked(scales).flatten(), to_blocked(scales).flatten())


@pytest.mark.parametrize("shape", [(1, 16, 16), (3, 80, 160), (2, 256, 256), (272, 528)])
def test_dequantize_gives_the_values_back(device, shape):
    weights = random_fp4("nvfp4", shape, device)
    packed = pack_weights(weights, compute="fp4")
    assert (packed.shape, packed.device, packed.compute) == (shape, device, "fp4")
    assert torch.equal(packed.dequantize(torch.float64), exact_values(weights))


def test_every_scale_is_exact_and_has_no_sign():
    scales = torch.tensor([*range(0x7F), 0x80], dtype=torch.uint8).view(16, 8)
    weights = Nvfp4Tensor(random_bytes(0, 256, (16, 64), "cpu"), scales, 0.3)
    packed = pack_weights(weights, compute="fp4")
    assert torch.equal(packed.dequantize(torch.float64), exact_values(weights))
    assert packed._data[..., 128 * 128 :].max() == 0x7E


def test_the_result_is_no_larger_than_its_source_and_8_bytes_a_row():
    weights = ones("nvfp4", 2, 128, "cpu")
    assert pack_weights(weights, compute="fp4").nbytes == weights.codes.nbytes + weights.scales.nbytes + 8 * 2 * 128


def test_a_weight_tile_is_64_gate_rows_and_then_their_up_rows(monkeypatch):
    monkeypatch.setattr(packing, "_CHUNK_WEIGHTS", 1)  # a tile at a time
    weights = random_fp4("nvfp4", (2, 2 * 136, 528), "cpu")
    data = pack_weights(weights, compute="fp4")._data
    assert data.shape[:3] == (2, 3, 3)
    for expert, tile in itertools.product(range(2), range(3)):
        codes, scales = (
            torch.cat([pad(half, (0, 0, 0, 56))[64 * tile : 64 * tile + 64] for half in field[expert].chunk(2)])
            for field in (weights.codes, weights.scales.view(torch.uint8))
        )
        have_codes, have_scales = data[expert, tile].split([128 * 128, 2048], 1)
        assert torch.equal(torch.cat([as_read(k_tile) for k_tile in have_codes], 1), pad(codes, (0, 3 * 128 - 264)))
        assert torch.equal(have_scales, blocked(scales))


def row_tiles(ends, rows):
    """(expert, first row, rows, 0) for each tile, with ends clamped to rise and to stay within the rows."""
    bounds = list(itertools.accumulate((min(end, rows) for end in ends), max, initial=0))
    return [
        (expert, first, min(128, end - first), 0)
        for expert, (start, end) in enumerate(itertools.pairwise(bounds))
        for first in range(start, end, 128)
    ]


@pytest.mark.parametrize("experts", [1, 2, 3])
def test_the_bound_on_row_tiles_is_the_most_that_offsets_can_make(experts):
    for rows in 1, 2, 3, 127, 128, 129, 130, 131, 257, 258, 259:
        cuts = itertools.combinations_with_replacement(range(rows + 1), experts - 1)
        assert max_row_tiles(experts, rows) == max(len(row_tiles([*cut, rows], rows)) for cut in cuts)


def random_ends(experts):
    return list(itertools.accumulate(random.Random(experts).choices([0, 0, 1, 2, 5, 130], k=experts)))


@pytest.mark.parametrize(
    ("ends", "rows", "k", "dtype"),
    [
        ([0, 1, 1, 130, 130], 133, 256, torch.int32),
        ([128, 1409, 1410], 1410, 7168, torch.int64),  # more tiles than a band holds
        ([0, 0], 5, 16, torch.int32),
        ([200, -7, 100, 2**40, 3], 300, 272, torch.int64),
        (random_ends(384), random_ends(384)[-1], 80, torch.int32),
        (random_ends(1024), random_ends(1024)[-1], 48, torch.int32),
    ],
)
def test_rows_are_cut_into_tiles_and_swizzled(cuda, ends, rows, k, dtype):
    codes, scales = random_bytes(0, 256, (rows, k // 2), "cpu"), random_bytes(0, 128, (rows, k // 16), "cpu")
    guards, k_tiles, most = Guards(cuda), -(-k // 256), max_row_tiles(len(ends), rows)
    results = (
        guards.empty((1 + most, 4), torch.int32),
        guards.empty((k_tiles, rows, 128), torch.uint8),
        guards.empty((most, k_tiles, 2048), torch.uint8),
    )
    words = torch.tensor(ends, dtype=dtype, device=cuda).view(torch.int32)
    sources = guards.copy(codes.to(cuda)), guards.copy(scales.to(cuda))
    jit.launch(
        ARRANGE_ROWS,
        cuda,
        **dict(zip(("codes", "scales", "schedule", "tiled_codes", "tiled_scales"), (*sources, *results), strict=True)),
        factors=torch.ones(1, device=cuda),
        sorted_factors=guards.empty((rows,), torch.float32),
        sources=0,
        ends=words,
        words_each_end=dtype.itemsize // 4,
        experts=len(ends),
    )
    guards.check()

    schedule, tiled_codes, tiled_scales = (result.cpu() for result in results)
    tiles = row_tiles(ends, rows)
    header = len(tiles), sum(tile[2] for tile in tiles), 0, 0
    assert list(map(tuple, schedule[: 1 + len(tiles)].tolist())) == [header, *tiles]
    for index, (_, first, count, _) in enumerate(tiles):
        mine = slice(first, first + count)
        have = torch.cat([as_read(k_tile[mine]) for k_tile in tiled_codes], 1)
        assert_same_bits(have, pad(codes[mine], (0, -k % 256 // 2)))
        assert_same_bits(tiled_scales[index], blocked(scales[mine]))
