"""The grouped GEMM on Blackwell's block-scaled tensor cores."""
