"""Dense products with FP8 weights."""
