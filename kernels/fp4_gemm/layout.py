"""How the native FP4 GEMM's operands lie in memory, shared by the packer and the kernels. Plain Python.

A *tile* is 128 rows of either operand, and a *k-tile* is 256 of its columns. One k-tile of one tile is, byte for byte,
what the tensor cores read from shared memory, so plain bulk copies load it:

- Codes: 128 bytes a row. The 16-byte chunk c of row r lies at chunk c ^ (r % 8), which is the 128-byte swizzle.
- Scales: an *atom* of 512 bytes for each 64 columns. The four scales of row r are at (r % 32) * 16 + (r // 32) * 4.

A tile of weights is 64 rows from the first half of N (gate), and then the same 64 from the second (up).
"""

TILE_ROWS = 128
TILE_COLUMNS = TILE_ROWS // 2  # output columns in each half of N
K_TILE = 256
ROW_BYTES = K_TILE // 2
CODE_BYTES = TILE_ROWS * ROW_BYTES
ATOM = 64  # columns, which is also the K of one MMA
ATOM_BYTES = TILE_ROWS * ATOM // 16
SCALE_BYTES = K_TILE // ATOM * ATOM_BYTES
K_TILE_BYTES = CODE_BYTES + SCALE_BYTES

# The schedule is a table of int32. Entry 0 is (row tiles, rows that belong to any expert, 0, 0),
# and entry 1 + i is row tile i: (expert, first row, rows, 0).
ENTRY_WORDS = 4
