"""Blackwell's layout for block scales, in plain torch: tiles of 128 rows by 4 columns, 512 scales each."""

import torch

TILE_ROWS = 128
TILE_COLUMNS = 4


def padded_shape(rows: int, columns: int) -> tuple[int, int]:
    """The shape in whole tiles."""
    return (rows + TILE_ROWS - 1) // TILE_ROWS * TILE_ROWS, (columns + TILE_COLUMNS - 1) // TILE_COLUMNS * TILE_COLUMNS


def swizzle(scales: torch.Tensor) -> torch.Tensor:
    """(..., R, C) to (..., padded R x padded C). Each matrix is padded with zero bytes and swizzled alone."""
    *batch, rows, columns = scales.shape
    padded_rows, padded_columns = padded_shape(rows, columns)
    padded = torch.nn.functional.pad(_plain(scales), (0, padded_columns - columns, 0, padded_rows - rows))
    # (row tile, r // 32, r % 32, column tile, c % 4) -> (row tile, column tile, r % 32, r // 32, c % 4)
    tiles = padded.reshape(*batch, padded_rows // TILE_ROWS, 4, 32, padded_columns // TILE_COLUMNS, TILE_COLUMNS)
    return tiles.transpose(-4, -2).reshape(*batch, padded_rows * padded_columns).view(scales.dtype)


def unswizzle(flat: torch.Tensor, rows: int, columns: int) -> torch.Tensor:
    """(..., padded R x padded C) to (..., R, C)."""
    batch = flat.shape[:-1]
    padded_rows, padded_columns = padded_shape(rows, columns)
    tiles = _plain(flat).reshape(*batch, padded_rows // TILE_ROWS, padded_columns // TILE_COLUMNS, 32, 4, TILE_COLUMNS)
    padded = tiles.transpose(-4, -2).reshape(*batch, padded_rows, padded_columns)
    return padded[..., :rows, :columns].contiguous().view(flat.dtype)


def _plain(scales: torch.Tensor) -> torch.Tensor:
    """torch cannot pad or copy every 8-bit float type."""
    return scales.view(torch.uint8) if scales.element_size() == 1 else scales
