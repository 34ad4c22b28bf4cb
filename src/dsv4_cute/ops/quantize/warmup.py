"""The quantizers' kernels for warm-up, and their cases for `dsv4-cute check`."""

from collections.abc import Iterator
from typing import Any

import torch

from dsv4_cute.formats.swizzle import TILE_ROWS, padded_shape
from dsv4_cute.jit import KernelSpec
from dsv4_cute.ops.common.model import Manifest
from dsv4_cute.ops.common.warmup import FLOAT_TYPES, Inputs, Target, Workload, forms
from dsv4_cute.ops.quantize.api import (
    quantize_fp8,
    quantize_fp8_kernels,
    quantize_mxfp4,
    quantize_mxfp4_kernels,
    quantize_nvfp4,
    quantize_nvfp4_kernels,
)
from dsv4_cute.ops.quantize.dequantize import dequantize_kernels
from dsv4_cute.ops.quantize.expert_scales import expert_scales_kernels, gather_expert_scales
from dsv4_cute.ops.quantize.swizzle import swizzle_kernels, swizzle_scales, unswizzle_scales

_NVFP4_SCALES = ("row", "tensor", "number", "given")


def kernels(model: Manifest, target: Target) -> set[KernelSpec]:
    arch = target.arch
    specs = swizzle_kernels(arch)
    for dtype in FLOAT_TYPES:
        specs = specs.union(
            *(quantize_nvfp4_kernels(arch, scale, dtype) for scale in _NVFP4_SCALES),
            quantize_mxfp4_kernels(arch, dtype),
            quantize_fp8_kernels(arch, model.hidden, dtype=dtype),
            quantize_fp8_kernels(arch, model.hidden, group=None, dtype=dtype),
            *(dequantize_kernels(arch, source, dtype) for source in ("nvfp4", "mxfp4", "fp8")),
        )
    if model.experts and "nvfp4" in model.experts.formats:
        specs |= expert_scales_kernels(arch)  # for `compat`
    return specs


def workloads(model: Manifest, compute: str | None) -> Iterator[Workload]:
    yield from forms(model, _quantize_nvfp4, 0, dtype=FLOAT_TYPES, scale=_NVFP4_SCALES)
    yield from forms(model, _quantize_mxfp4, 0, dtype=FLOAT_TYPES)
    yield from forms(model, _quantize_fp8, 0, dtype=FLOAT_TYPES, group=(128, None))
    yield from forms(model, _dequantize, 0, dtype=FLOAT_TYPES, rows=("nvfp4", "mxfp4", "fp8", "fp8 by row"))
    yield from forms(model, _swizzle_scales, 0)
    if model.experts and "nvfp4" in model.experts.formats:
        yield from forms(model, _gather_expert_scales, 0, offsets=(torch.int32, torch.int64))


def _quantize_nvfp4(model: Manifest, inputs: Inputs, tokens: int, dtype: torch.dtype, scale: str) -> Any:
    global_scale: Any = {"number": 0.01, "given": inputs.scales(tokens, 1)}.get(scale, scale)
    return quantize_nvfp4(inputs.rows(dtype, tokens, model.hidden), global_scale)


def _quantize_mxfp4(model: Manifest, inputs: Inputs, tokens: int, dtype: torch.dtype) -> Any:
    return quantize_mxfp4(inputs.rows(dtype, tokens, model.hidden))


def _quantize_fp8(model: Manifest, inputs: Inputs, tokens: int, dtype: torch.dtype, group: int | None) -> Any:
    return quantize_fp8(inputs.rows(dtype, tokens, model.hidden), group)


def _dequantize(model: Manifest, inputs: Inputs, tokens: int, dtype: torch.dtype, rows: str) -> Any:
    return inputs.rows(rows, tokens, model.hidden).dequantize(dtype)


def _swizzle_scales(model: Manifest, inputs: Inputs, tokens: int) -> Any:
    flat = swizzle_scales(inputs.integers(0, 256, tokens, model.hidden // 16))
    return flat, unswizzle_scales(flat, tokens, model.hidden // 16)


def _gather_expert_scales(model: Manifest, inputs: Inputs, tokens: int, offsets: torch.dtype) -> Any:
    ends, blocks = torch.tensor([tokens // 3, tokens], dtype=offsets).to(inputs.device), model.hidden // 16
    swizzled = inputs.integers(0, 256, *padded_shape(tokens + TILE_ROWS, blocks))
    return gather_expert_scales(swizzled, ends, [inputs.scales(2)], tokens, blocks)
