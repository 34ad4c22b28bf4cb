"""The FP8 products and the weight quantizer in plain torch. The quantizer's kernel gives the same bytes."""

import torch

from dsv4_cute.formats.fp8_weight import Fp8Weight, dequantize_chunk, row_chunks
from dsv4_cute.formats.swiglu import SwiGLU
from dsv4_cute.formats.tensors import FP8_GROUP, Fp8Tensor
from dsv4_cute.ops.common.invariance import times_transposed
from dsv4_cute.ops.grouped_gemm.reference import apply_swiglu
from dsv4_cute.ops.quantize.reference import E4M3_MAX, dequantize, divide, quantize_fp8

INT4_MAX = 7


def quantize_fp8_weight(w: torch.Tensor, residual: bool = False) -> Fp8Weight:
    w = w.float()
    scales = divide(w.abs().amax(dim=1, keepdim=True), E4M3_MAX)
    scales = torch.where(scales == 0, 1, scales)
    values = (w / scales).clamp(-E4M3_MAX, E4M3_MAX).to(torch.float8_e4m3fn)
    if not residual:
        return Fp8Weight(values, scales)
    errors = (w - values.float() * scales).unflatten(1, (-1, FP8_GROUP))
    steps = divide(errors.abs().amax(dim=2), INT4_MAX)
    codes = (errors / steps[..., None]).nan_to_num(0).round().clamp(-INT4_MAX, INT4_MAX).flatten(1)
    nibbles = codes.to(torch.int8).view(torch.uint8) & 15
    return Fp8Weight(values, scales, residual=nibbles[:, 0::2] | nibbles[:, 1::2] << 4, residual_scales=steps)


def fp8_gemv(x: torch.Tensor | Fp8Tensor, weight: Fp8Weight) -> torch.Tensor:
    """The product in fp32."""
    rows = dequantize(x, torch.float32) if isinstance(x, Fp8Tensor) else x.float()
    result = rows.new_empty((len(rows), weight.shape[0]))
    for chunk in row_chunks(weight.shape):
        result[:, chunk] = times_transposed(rows.double(), dequantize_chunk(weight, chunk, torch.float64))
    return result


def fp8_linear(x: torch.Tensor | Fp8Tensor, weight: Fp8Weight, swiglu: SwiGLU | None = None) -> torch.Tensor:
    """The result in fp32, for x of (T, K) or (T, G, K)."""
    rows = dequantize(x if isinstance(x, Fp8Tensor) else quantize_fp8(x, power_of_two=True), torch.float64)
    groups = (rows if rows.dim() == 3 else rows[:, None]).unbind(1)
    result, group_rows = rows.new_empty((len(rows), weight.shape[0])), weight.shape[0] // len(groups)
    for chunk in row_chunks(weight.shape):
        matrix = dequantize_chunk(weight, chunk, torch.float64)
        end = chunk.start + len(matrix)
        for group in range(chunk.start // group_rows, -(-end // group_rows)):
            first, last = max(chunk.start, group * group_rows), min(end, (group + 1) * group_rows)
            result[:, first:last] = times_transposed(groups[group], matrix[first - chunk.start : last - chunk.start])
    return apply_swiglu(result.float(), swiglu) if swiglu else result.float()
