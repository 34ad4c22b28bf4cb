"""The grouped GEMM in plain torch, with fp32 sums."""

import torch

from dsv4_cute.formats.packed import FP8_MODES, PackedWeights, unpack_expert
from dsv4_cute.formats.swiglu import SwiGLU, limits_of
from dsv4_cute.formats.tensors import FP8_GROUP, Fp8Tensor, QuantizedTensor
from dsv4_cute.ops.common.invariance import by_rows, times_transposed
from dsv4_cute.ops.quantize.reference import dequantize, quantize_fp8, quantize_nvfp4


def grouped_gemm(
    x: torch.Tensor | QuantizedTensor,
    weights: PackedWeights,
    ends: torch.Tensor | None,
    swiglu: SwiGLU | None = None,
    dtype: torch.dtype | None = None,
) -> torch.Tensor:
    rows = rows_as_multiplied(x, weights.compute)
    experts, n, _ = weights._sizes
    dtype = dtype or (torch.float16 if isinstance(x, torch.Tensor) and x.dtype == torch.float16 else torch.bfloat16)
    out = rows.new_zeros(len(rows), n // 2 if swiglu else n, dtype=dtype)
    bounds = _bounds(ends, experts, len(rows))
    for expert in range(experts):
        mine = slice(bounds[expert], bounds[expert + 1])
        if mine.start < mine.stop:
            matrix, bias = unpack_expert(weights, expert)
            sums = times_transposed(rows[mine], dequantize(matrix, torch.float32)) + bias
            out[mine] = apply_swiglu(sums, swiglu) if swiglu else sums
    return out


def rows_as_multiplied(x: torch.Tensor | QuantizedTensor, compute: str) -> torch.Tensor:
    """The fp32 values of the rows, after the rounding that `compute` applies."""
    if isinstance(x, torch.Tensor):
        if compute in FP8_MODES:
            return dequantize(quantize_fp8(x, None if compute == "fp8_fast" else FP8_GROUP, True), torch.float32)
        if compute == "fp4":
            return dequantize(quantize_nvfp4(x), torch.float32)
        return x.bfloat16().float()
    values = dequantize(x, torch.float32)
    return values.bfloat16().float() if compute == "bf16" and isinstance(x, Fp8Tensor) else values


def apply_swiglu(sums: torch.Tensor, swiglu: SwiGLU) -> torch.Tensor:
    gate, up = sums.chunk(2, -1)
    limit, gate_limit = limits_of(swiglu)
    gate, up = gate.clamp(max=gate_limit), up.clamp(-limit, limit)
    return gate * by_rows(torch.sigmoid, swiglu.alpha * gate) * (up + swiglu.up_offset)


def _bounds(ends: torch.Tensor | None, experts: int, rows: int) -> list[int]:
    """The first row of each expert, and the end of the last."""
    bounds = [rows] if ends is None else ends.tolist()
    if len(bounds) == experts:
        bounds = [0, *bounds]
    if bounds[0] != 0:
        raise ValueError(f"expert_offsets has E + 1 entries, so it must start with 0, but starts with {bounds[0]}")
    for expert in range(experts):
        if not bounds[expert] <= bounds[expert + 1] <= rows:
            raise ValueError(
                f"expert_offsets must not decrease or pass the {rows} rows of x, "
                f"but expert {expert} runs from {bounds[expert]} to {bounds[expert + 1]}"
            )
    return bounds
