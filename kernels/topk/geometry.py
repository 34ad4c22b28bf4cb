"""Sizes that the top-k kernels and their launcher share. Pure Python."""

MAX_K = 2048
MAX_COLUMNS = 1 << 30
MAX_CLUSTER = 16
MIN_THREADS = 256  # one for each contender
PAGE_KEYS = 64

CHUNK = 512  # columns that a warp takes at a time: four quads a lane
BINS = 1024  # 32 groups of 32, so that one warp searches them in two steps
MAX_CONTENDERS = 256  # the most scores of the cut's bin that are ranked pair by pair; a fuller bin is split again

# Shared memory, in 32-bit words and in this order. The kept bins follow, and their size is chosen at launch.
SHARED_WORDS = {
    "histogram": BINS,
    "winners": MAX_K,
    "contenders": MAX_CONTENDERS,
    "sort_keys": 2 * MAX_CONTENDERS,
    "mailboxes": 3 * MAX_CLUSTER * 32,
    "warp_results": 4 * 32,
    "window": 8,
    "cut": 8,
    "tickets": 8,
    "barriers": 8,
}
FIXED_SHARED_BYTES = 4 * sum(SHARED_WORDS.values())
KEPT_CHUNK_BYTES = 2 * CHUNK
