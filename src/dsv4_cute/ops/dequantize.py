"""`.dequantize()` of the quantized tensor types."""

from dsv4_cute.formats.tensors import QuantizedTensor
from dsv4_cute.reference import quantize as reference

QuantizedTensor._dequantizer = reference.dequantize
