"""Sizes and codes that the expert layer's kernels and their launchers agree on. Plain Python."""

WEIGHT_TYPES = ("fp32", "bf16", "fp16")  # of `topk_weights`; the small-batch kernel is told a place in this list
LIVE_ROW_WARPS = 4  # in a block of `ConvertLiveRows`

# The kernels for one token.
ONE_TOKEN_WARPS = 16
ONE_TOKEN_CHOICES = 8
MAX_DOWN_TILES = 4  # in a block
ROW_K_TILE_BYTES = 256 + 16  # 128 16-bit values, and room for their FP8 scale
SHARES_AT = 8 * (ONE_TOKEN_WARPS * 32 + MAX_DOWN_TILES * ONE_TOKEN_CHOICES * 8)  # behind pairs of sums and of factors
RINGS_AT = SHARES_AT + 32 * ONE_TOKEN_WARPS * (ONE_TOKEN_CHOICES + 2)


def one_token_shared_bytes(unit_bytes: int, stages: int, k_tiles: int) -> int:
    """Of a block whose rows have `k_tiles` in all."""
    return RINGS_AT + ONE_TOKEN_WARPS * stages * (unit_bytes // 4) + k_tiles * ROW_K_TILE_BYTES
