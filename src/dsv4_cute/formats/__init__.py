"""Private: quantized tensor types and weight packing."""
