"""Sparse attention, its KV cache, and RoPE."""
