"""Moving weights to and from the order and bit positions that the GEMM's threads read (kernels/grouped_gemm/layout.py).

Rows here are (2, R, ...): R gate rows and their R up rows, with R a multiple of 32 and K a multiple of 128.
A *level* is a block's stored scale: for NVFP4 its 5 exponent and 3 mantissa bits, for MXFP4 its place among the
binades that are kept, 0 being the lowest.
"""

import functools
from typing import NamedTuple

import torch

from dsv4_cute.kernels.grouped_gemm.layout import BF16_FIELD, CODE_BYTES, K_TILE, SLAB_COLUMNS, SPARE_BITS, SPREAD


class _Order(NamedTuple):
    """Sizes that a k-tile's 64 bytes in a row split into, and the permutation that gathers each word's four bytes."""

    within_k_tile: tuple[int, ...]
    permutation: tuple[int, ...]


# Axes: 0 gate or up, 1 slab, 2 warp, 3 row, 4 k-tile, then `within_k_tile`. Two axes pick the byte of a word. The words
# are then ordered by slab, k-tile, 16-byte load, warp, row, lane of the quad, and place in the load.
_BF16_ORDER = _Order((2, 4, 2, 4), (7, 0, 1, 4, 5, 2, 3, 8, 6))  # load, instruction, column half, lane
_FP8_ORDER = _Order((2, 2, 2, 4, 2), (7, 9, 1, 4, 5, 2, 3, 8, 6, 0))  # load, instruction, column half, lane, pair


def _rotate_left(word: int, bits: int) -> int:
    return (word << bits | word >> (32 - bits)) & 0xFFFFFFFF


def _bf16_bits(place: int, low: int, high: int) -> int:
    """Two codes as the bits that decode to register `place` of a k16 fragment."""
    fields = [(code >> 3) << 15 | (code & 7) << 6 for code in (low, high)]
    if place < 3:
        return _rotate_left(fields[0] | fields[1] << 16, 3 * place)
    spare = {bits * SPREAD & BF16_FIELD: bits for bits in range(32) if bits & SPARE_BITS == bits}
    return spare[fields[0]] | spare[fields[1]] << 16


def _fp8_bits(place: int, low: int, high: int) -> int:
    """Magnitudes are `prmt` selectors. Signs are at the top of their bytes, or 4 bits lower for the second register."""
    register, pair = divmod(place, 2)
    return sum(
        (code & 7) << (16 * register + 4 * byte) | (code >> 3) << (8 * byte + 7 - 4 * register)
        for byte, code in ((2 * pair, low), (2 * pair + 1, high))
    )


@functools.cache
def _word_bits(fp8: bool) -> list[list[int]]:
    """For each of a word's four source bytes, and each of its values, the bits that it sets."""
    bits = _fp8_bits if fp8 else _bf16_bits
    return [[bits(place, byte & 15, byte >> 4) for byte in range(256)] for place in range(4)]


def _word_tables(fp8: bool) -> torch.Tensor:
    """`_word_bits` as int32 (4, 256), on the CPU whatever torch's default device."""
    return torch.tensor(_word_bits(fp8), device="cpu").int()


def pack_k_tiles(codes: torch.Tensor, levels: torch.Tensor, fp8: bool) -> torch.Tensor:
    """Codes (2, R, K/2) and levels (2, R, blocks), both uint8, to (slabs, k-tiles, bytes)."""
    slabs, k_tiles = codes.shape[1] // SLAB_COLUMNS, codes.shape[2] * 2 // K_TILE
    order = _FP8_ORDER if fp8 else _BF16_ORDER
    sources = codes.view(2, slabs, 4, 8, k_tiles, *order.within_k_tile).permute(order.permutation).reshape(4, -1)
    tables = _word_tables(fp8).to(codes.device)
    words = tables[0].index_select(0, sources[0].int())
    for place in range(1, 4):
        words |= tables[place].index_select(0, sources[place].int())

    # To slab, k-tile, row of the 32, block, gate or up.
    scales = levels.view(2, slabs, SLAB_COLUMNS, k_tiles, -1).permute(1, 3, 2, 4, 0)
    if fp8:
        scales = scales[..., 0] | scales[..., 1] << 4
    else:
        # Each level goes to bits 11-4 of its half of the word; those of odd blocks are then rotated left by 8.
        gate, up, odd_gate, odd_up = scales.reshape(-1, 4).int().unbind(1)
        scales = (gate << 4 | odd_gate << 12 | up << 20 | odd_up << 28 | odd_up >> 4).view(torch.uint8)
    return torch.cat([words.view(torch.uint8).view(slabs, k_tiles, -1), scales.reshape(slabs, k_tiles, -1)], -1)


def unpack_k_tiles(packed: torch.Tensor, fp8: bool) -> tuple[torch.Tensor, torch.Tensor]:
    """The inverse of `pack_k_tiles`."""
    slabs, k_tiles, _ = packed.shape
    words = packed[..., :CODE_BYTES].reshape(-1).view(torch.int32)
    sources = []
    for table in _word_tables(fp8):
        mask = functools.reduce(int.__or__, table.tolist())
        bits, source = table.to(packed.device).sort()
        sources.append(source.to(torch.uint8)[torch.searchsorted(bits, words & mask)])
    order = _FP8_ORDER if fp8 else _BF16_ORDER
    sizes = (2, slabs, 4, 8, k_tiles, *order.within_k_tile)
    permuted = torch.stack(sources).view([sizes[axis] for axis in order.permutation])
    codes = permuted.movedim(tuple(range(len(sizes))), order.permutation).reshape(2, slabs * SLAB_COLUMNS, -1)

    scales = packed[..., CODE_BYTES:].reshape(-1)
    if fp8:
        scales = torch.stack([scales & 15, scales >> 4], 1)
    else:
        word = scales.view(torch.int32)
        scales = torch.stack([word >> 4, word >> 20, word >> 12, word >> 28 & 15 | word << 4], 1).to(torch.uint8)
    levels = scales.view(slabs, k_tiles, SLAB_COLUMNS, -1, 2).permute(4, 0, 2, 1, 3)
    return codes, levels.reshape(2, slabs * SLAB_COLUMNS, -1)
