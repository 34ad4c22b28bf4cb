"""The expert layer around the grouped GEMM."""
