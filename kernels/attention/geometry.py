"""Sizes that the attention kernels and their launchers share. No compiler is imported here."""

HEAD_DIM = 512
ROPE_DIM = 64
FP8_DIM = HEAD_DIM - ROPE_DIM
GROUP = 64  # channels that share a scale
FP8_GROUPS = FP8_DIM // GROUP

# A page of P entries has P x VALUE_BYTES of values, and then P x SCALE_BYTES of scales.
VALUE_BYTES = FP8_DIM + 2 * ROPE_DIM
SCALE_BYTES = 8
ENTRY_BYTES = VALUE_BYTES + SCALE_BYTES

TILE = 64  # entries that a block attends to at a time
MAX_SPLITS = 16  # blocks of a cluster, which share out a query's tiles

NORM_RUN = 16  # channels for each thread of `norm_rope`
MAX_NORM_WIDTH = 512 * NORM_RUN
