"""The grouped GEMM: FP4 weights, decoded in registers, times each expert's rows."""
