"""Sizes that the hyper-connection kernels and their launchers agree on."""

STREAMS = 4
VECTOR = 8  # bf16 values in one 16-byte access
PROJECTIONS = 24  # 4 for the mix, 4 for post, 16 for comb
RECORD = 32  # floats in one partial result: the projections, the sum of squares, and padding
TILE_TOKENS = 128
K_TILE = 128  # columns of flat(X) that the projection takes at a time
POST_TOKENS = 16  # that a block of `MhcPostProject` takes at a time
