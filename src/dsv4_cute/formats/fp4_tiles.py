"""Moving weights into the tiles that Blackwell's tensor cores read (kernels/fp4_gemm/layout.py), and back.

Rows here are (2, R, ...): R gate rows and their R up rows, with R a multiple of 64 and K a multiple of 256.
"""

import torch

from dsv4_cute.formats.swizzle import swizzle, unswizzle
from dsv4_cute.kernels.fp4_gemm.layout import CODE_BYTES, ROW_BYTES, SCALE_BYTES, TILE_COLUMNS, TILE_ROWS

_ROW_SCALES = SCALE_BYTES // TILE_ROWS  # in one k-tile


def pack_tiles(codes: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    """Codes (2, R, K/2) and scales (2, R, K/16), both uint8, to (tiles, k-tiles, bytes)."""
    scales = scales & 0x7F  # the tensor cores' scales have no sign, and -0 is a valid one
    return torch.cat([_swap_chunks(_to_tiles(codes, ROW_BYTES)), swizzle(_to_tiles(scales, _ROW_SCALES))], -1)


def unpack_tiles(packed: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The inverse of `pack_tiles`."""
    codes = _swap_chunks(packed[..., :CODE_BYTES]).unflatten(-1, (TILE_ROWS, ROW_BYTES))
    return _from_tiles(codes), _from_tiles(unswizzle(packed[..., CODE_BYTES:], TILE_ROWS, _ROW_SCALES))


def _to_tiles(rows: torch.Tensor, k_tile_bytes: int) -> torch.Tensor:
    """To (tiles, k-tiles, 128 rows, `k_tile_bytes`)."""
    return rows.unflatten(2, (-1, k_tile_bytes)).unflatten(1, (-1, TILE_COLUMNS)).permute(1, 3, 0, 2, 4).flatten(2, 3)


def _from_tiles(tiles: torch.Tensor) -> torch.Tensor:
    return tiles.unflatten(2, (2, TILE_COLUMNS)).permute(2, 0, 3, 1, 4).flatten(3, 4).flatten(1, 2)


def _swap_chunks(codes: torch.Tensor) -> torch.Tensor:
    """The 128-byte swizzle of each k-tile's codes, which is its own inverse."""
    chunk = torch.arange(CODE_BYTES // 16, device=codes.device)
    return codes.reshape(*codes.shape[:2], -1, 16).index_select(2, chunk ^ (chunk >> 3 & 7)).flatten(2)
