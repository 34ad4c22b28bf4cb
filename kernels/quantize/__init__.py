"""Quantizers, their inverses, and the layouts of their scales."""
