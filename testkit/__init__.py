"""Inputs, float64 oracles and comparisons that the tests and the benchmarks share. Not part of the package."""
