"""Sizes that the indexer's kernels and their launcher share. No compiler is imported here."""

HEAD_DIM = 128
PAGE_KEYS = 64  # also the keys of one tile, the M side of one warpgroup's product
PAGE_VALUE_BYTES = PAGE_KEYS * HEAD_DIM  # a page's scales come after these
PAGE_BYTES = PAGE_VALUE_BYTES + 4 * PAGE_KEYS

MAX_GROUPS = 1024  # groups of queries in one launch: their spans are kept in shared memory
MAX_KEYS = 2**26  # so that the tiles of one launch can be counted in 32 bits
