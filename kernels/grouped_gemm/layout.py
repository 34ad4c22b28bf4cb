"""The packed weights' layout, shared by the packer and the kernels. Plain Python.

A *slab* is the 64 weight rows of one warpgroup: 32 from the first half of N (gate), the same 32 from the second (up).
Warp w holds gate rows 8w to 8w + 7 in fragment rows 0-7 and their up rows in 8-15, so one thread has both.
A *k-tile* is 128 columns. One k-tile of one slab is contiguous: its codes, then its scales, in the order
that threads read them.
"""

SLAB_ROWS = 64
SLAB_COLUMNS = SLAB_ROWS // 2  # output columns in each half of N
K_TILE = 128
CODE_BYTES = SLAB_ROWS * K_TILE // 2
FACTOR_BYTES = SLAB_ROWS * 8  # for each row, an fp32 factor and an fp32 bias

# The layouts, by format and arithmetic: the bytes of one k-tile of one slab.
K_TILE_BYTES = {
    "nvfp4": CODE_BYTES + SLAB_ROWS * K_TILE // 16,
    "mxfp4": CODE_BYTES + SLAB_ROWS * K_TILE // 32,
    "mxfp4_fp8": CODE_BYTES + SLAB_ROWS * K_TILE // 64,  # its 12 levels fit in 4 bits
}

# A code's sign, exponent and mantissa at these bits of a bf16 give its value x 2^-126.
BF16_FIELD = 0x81C0
# Three pairs of codes sit in a word, rotated by 0, 3 and 6. The fourth is in the spare bits,
# and multiplying those by SPREAD moves it to the field.
SPARE_BITS = 0x001B
SPREAD = 2208

# How many binades a block's scale may lie below the largest of its row.
BINADES = {"mxfp4": 30, "mxfp4_fp8": 11}
# What the decoded weights are short of, apart from their row's factor.
GAIN = {"nvfp4": 2.0**8, "mxfp4": 2.0**-1, "mxfp4_fp8": 2.0**-6}
