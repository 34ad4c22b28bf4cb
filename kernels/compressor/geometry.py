"""Sizes that the compressor's kernel and its launcher share. No compiler is imported here."""

OVERLAPS = {4: 2, 128: 1}  # for each ratio, the groups of tokens that an entry pools
WIDTHS = 128, 512
WARPS = 8
THREAD_TOKENS = 4  # of an entry's, for each thread
THREAD_CHANNELS = 4


def team_warps(ratio: int) -> int:
    """The warps that pool a slice of an entry together."""
    return 1 if ratio == 4 else WARPS


def slice_channels(ratio: int) -> int:
    return 32 * team_warps(ratio) * THREAD_TOKENS * THREAD_CHANNELS // (ratio * OVERLAPS[ratio])
