"""Sizes that the dense kernels and their launchers agree on."""

K_TILE_BYTES = 128  # of each row that is multiplied at a time; in FP8, the reach of a scale
SCALE_BLOCK = 128  # weight rows that share a block scale
MAX_SPLIT = 8  # blocks in a cluster

SKINNY_ROWS = 64  # weight rows in a tile of the skinny kernel
SKINNY_WARPS = {8: 8, 16: 4}  # the most in a block, by its tokens

RESIDENT_ROWS = 224  # tokens x k-tiles that a block of the resident kernel keeps
RESIDENT_SPLIT = 4  # the most blocks in its cluster


def multicast_sharers(multicast: bool, tokens: int, rows: int) -> tuple[int, int]:
    """The blocks that share a tile's tokens, and its weight rows. A pair shares whichever it has more of."""
    if not multicast:
        return 1, 1
    return (1, 2) if rows > tokens else (2, 1)
