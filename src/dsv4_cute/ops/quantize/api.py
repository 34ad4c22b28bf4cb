"""The quantizers. The `*_into` functions are for other operations: they check nothing, and fill dense matrices."""

import functools

import torch

from dsv4_cute import jit
from dsv4_cute.checks import check_tensor
from dsv4_cute.formats.tensors import (
    FP8_GROUP,
    MXFP4_BLOCK,
    NVFP4_BLOCK,
    Fp8Tensor,
    Mxfp4Tensor,
    Nvfp4Tensor,
    check_global_scale,
    count_groups,
)
from dsv4_cute.jit import KernelSpec, kernel_spec
from dsv4_cute.kernels.quantize.geometry import LANE_GROUPS, PARTIAL_MAXIMA, RUN
from dsv4_cute.ops.common.custom_op import opaque
from dsv4_cute.ops.common.rows import TYPE_NAMES, as_rows, check_matrix_size, check_number, scales_by_row
from dsv4_cute.ops.common.views import dense
from dsv4_cute.ops.quantize import reference
from dsv4_cute.ops.quantize.reference import NVFP4_DIVISOR

INPUT_TYPES = (torch.bfloat16, torch.float16, torch.float32)


def quantize_nvfp4(x: torch.Tensor, global_scale: str | float | torch.Tensor = "row") -> Nvfp4Tensor:
    """Quantize (..., K) to NVFP4; K is a multiple of 16.

    `global_scale` is "row" or "tensor" to derive it from the largest magnitude there, or else the scale itself:
    a positive number, or an fp32 tensor that broadcasts to (..., 1).
    """
    return quantize_nvfp4_with_divisor(x, global_scale, NVFP4_DIVISOR)


def quantize_nvfp4_with_divisor(
    x: torch.Tensor, global_scale: str | float | torch.Tensor, divisor: float
) -> Nvfp4Tensor:
    """`quantize_nvfp4`, where a derived global scale is the largest magnitude over `divisor`."""
    _check_input(x, NVFP4_BLOCK)
    codes, scales = _empty_fp4(x, NVFP4_BLOCK)
    if isinstance(global_scale, torch.Tensor):
        check_global_scale(global_scale, x)
        _nvfp4_given(x, codes, scales, global_scale)
        return Nvfp4Tensor(codes, scales, global_scale)
    if isinstance(global_scale, str):
        if global_scale not in ("row", "tensor"):
            raise ValueError(f'global_scale must be "row", "tensor", a number or a tensor, but is "{global_scale}"')
        source, number = global_scale, check_number("divisor", divisor)
    else:
        source, number = "number", check_number("global_scale", global_scale)
    derived = x.new_empty((*x.shape[:-1], 1) if source == "row" else (), dtype=torch.float32)
    _nvfp4(x, codes, scales, derived, source, number)
    return Nvfp4Tensor(codes, scales, derived)


def quantize_mxfp4(x: torch.Tensor) -> Mxfp4Tensor:
    """Quantize (..., K) to MXFP4; K is a multiple of 32. Scales are rounded up, so no value saturates."""
    _check_input(x, MXFP4_BLOCK)
    codes, scales = _empty_fp4(x, MXFP4_BLOCK)
    _mxfp4(x, codes, scales)
    return Mxfp4Tensor(codes, scales)


def quantize_fp8(x: torch.Tensor, group: int | None = FP8_GROUP, power_of_two: bool = False) -> Fp8Tensor:
    """Quantize (..., K) to E4M3, with a scale for each `group` columns, or for the whole row if that is None."""
    _check_input(x, 1)
    if not isinstance(power_of_two, bool):
        raise TypeError(f"power_of_two must be a bool, but is a {type(power_of_two).__name__}")
    scales = x.new_empty((*x.shape[:-1], count_groups(x.shape[-1], group)), dtype=torch.float32)
    values = x.new_empty(x.shape, dtype=torch.uint8)
    _fp8(x, values, scales, group, power_of_two)
    return Fp8Tensor(values, scales, group)


def _check_input(x: torch.Tensor, block: int) -> None:
    check_tensor("x", x, INPUT_TYPES)
    if x.dim() == 0 or x.shape[-1] % block or x.shape[-1] == 0:
        wanted = f"a positive multiple of {block}" if block > 1 else "positive"
        raise ValueError(f"x must have shape (..., K) with K {wanted}, but has {tuple(x.shape)}")
    check_matrix_size("x", x.shape)


def _empty_fp4(x: torch.Tensor, block: int) -> tuple[torch.Tensor, torch.Tensor]:
    *leading, columns = x.shape
    codes = x.new_empty((*leading, columns // 2), dtype=torch.uint8)
    return codes, x.new_empty((*leading, columns // block), dtype=torch.uint8)


def _copy_fp4(result: Nvfp4Tensor | Mxfp4Tensor, codes: torch.Tensor, scales: torch.Tensor) -> None:
    codes.copy_(result.codes)
    scales.copy_(result.scales.view(torch.uint8))


@opaque("quantize_nvfp4", mutates=("codes", "scales", "derived"))
def _nvfp4(
    x: torch.Tensor, codes: torch.Tensor, scales: torch.Tensor, derived: torch.Tensor, source: str, number: float
) -> None:
    """`number` is the global scale if `source` is "number", and else the divisor."""
    if x.device.type == "cpu":
        result = reference.quantize_nvfp4(x, number if source == "number" else source, divisor=number)
        _copy_fp4(result, codes, scales)
        derived.copy_(result.global_scale)
    elif source == "row":
        quantize_nvfp4_into(as_rows(x), as_rows(codes), as_rows(scales), derived.view(-1), number)
    else:
        x, codes, scales = dense(as_rows(x)), as_rows(codes), as_rows(scales)
        if not x.numel():
            # The global scale must still be written: quantize a row of zeros aside.
            x = x.new_zeros((1, NVFP4_BLOCK))
            codes, scales = _empty_fp4(x, NVFP4_BLOCK)
        maxima = None
        if source == "tensor":
            maxima = derived.new_empty(PARTIAL_MAXIMA)
            jit.launch(_maxima_spec(x.dtype), x.device, x=x, maxima=maxima)
        spec = _nvfp4_spec(x.dtype, source)
        jit.launch(
            spec, x.device, x=x, codes=codes, scales=scales, source=maxima, number=number, written=derived.view(1)
        )


@opaque("quantize_nvfp4_given", mutates=("codes", "scales"))
def _nvfp4_given(x: torch.Tensor, codes: torch.Tensor, scales: torch.Tensor, global_scale: torch.Tensor) -> None:
    if x.device.type == "cpu":
        _copy_fp4(reference.quantize_nvfp4(x, global_scale), codes, scales)
    elif x.numel():
        jit.launch(
            _nvfp4_spec(x.dtype, "given"),
            x.device,
            x=dense(as_rows(x)),
            codes=as_rows(codes),
            scales=as_rows(scales),
            source=scales_by_row(global_scale, x.shape),
            number=0.0,
            written=None,
        )


@opaque("quantize_mxfp4", mutates=("codes", "scales"))
def _mxfp4(x: torch.Tensor, codes: torch.Tensor, scales: torch.Tensor) -> None:
    if x.device.type == "cpu":
        _copy_fp4(reference.quantize_mxfp4(x), codes, scales)
    elif x.numel():
        jit.launch(_mxfp4_spec(x.dtype), x.device, x=dense(as_rows(x)), codes=as_rows(codes), scales=as_rows(scales))


@opaque("quantize_fp8", mutates=("values", "scales"))
def _fp8(x: torch.Tensor, values: torch.Tensor, scales: torch.Tensor, group: int | None, power_of_two: bool) -> None:
    if x.device.type == "cpu":
        result = reference.quantize_fp8(x, group, power_of_two)
        values.copy_(result.values.view(torch.uint8))
        scales.copy_(result.scales)
    else:
        quantize_fp8_into(as_rows(x), as_rows(values), as_rows(scales), group, power_of_two)


def quantize_nvfp4_into(
    x: torch.Tensor,
    codes: torch.Tensor,
    scales: torch.Tensor,
    row_scales: torch.Tensor,
    divisor: float = NVFP4_DIVISOR,
) -> None:
    """GPU only: x (T, K) to uint8 `codes` and `scales`, and fp32 `row_scales` (T,)."""
    if x.numel():
        spec = _nvfp4_spec(x.dtype, "row")
        jit.launch(spec, x.device, x=dense(x), codes=codes, block_scales=scales, row_scales=row_scales, option=divisor)


def quantize_fp8_into(
    x: torch.Tensor,
    values: torch.Tensor,
    scales: torch.Tensor,
    group: int | None = FP8_GROUP,
    power_of_two: bool = False,
) -> None:
    """GPU only: x (T, K) to uint8 `values` (T, K) and fp32 `scales` (T, groups)."""
    if not x.numel():
        return
    columns = x.shape[1]
    spec = _fp8_spec(x.dtype, columns, group)
    x, flag = dense(x), int(power_of_two)
    if spec.name == _ROWS:
        jit.launch(spec, x.device, x=x, codes=values, block_scales=None, row_scales=scales.view(-1), option=flag)
    elif spec.name == _ANY_GROUP:
        group = min(group or columns, columns)
        jit.launch(spec, x.device, x=x, values=values, scales=scales, power_of_two=flag, group=group)
    else:
        jit.launch(spec, x.device, x=x, values=values, scales=scales, power_of_two=flag)


_ROWS = "quantize.rows.QuantizeRows"
_ANY_GROUP = "quantize.rows.QuantizeFp8AnyGroup"


@functools.lru_cache(256)
def _fp8_spec(dtype: torch.dtype, columns: int, group: int | None) -> KernelSpec:
    name, group = TYPE_NAMES[dtype], group or columns
    if columns % RUN == 0 and group in LANE_GROUPS:
        return kernel_spec("quantize.blocks.QuantizeFp8", dtype=name, group=group, ragged=columns % group > 0)
    if columns % RUN == 0 and group >= columns:
        return kernel_spec(_ROWS, dtype=name, to="fp8")
    return kernel_spec(_ANY_GROUP, dtype=name)


@functools.cache
def _nvfp4_spec(dtype: torch.dtype, scale: str) -> KernelSpec:
    if scale == "row":
        return kernel_spec(_ROWS, dtype=TYPE_NAMES[dtype], to="nvfp4")
    return kernel_spec("quantize.blocks.QuantizeNvfp4", dtype=TYPE_NAMES[dtype], scale=scale)


def _maxima_spec(dtype: torch.dtype) -> KernelSpec:
    return kernel_spec("quantize.rows.PartialMaxima", dtype=TYPE_NAMES[dtype])


def _mxfp4_spec(dtype: torch.dtype) -> KernelSpec:
    return kernel_spec("quantize.blocks.QuantizeMxfp4", dtype=TYPE_NAMES[dtype])


def quantize_nvfp4_kernels(arch: str, scale: str = "row", dtype: torch.dtype = torch.bfloat16) -> set[KernelSpec]:
    """`scale` is "row", "tensor", "number", or "given" for a tensor of scales. No kernel depends on the shape."""
    return {_nvfp4_spec(dtype, scale)} | ({_maxima_spec(dtype)} if scale == "tensor" else set())


def quantize_mxfp4_kernels(arch: str, dtype: torch.dtype = torch.bfloat16) -> set[KernelSpec]:
    return {_mxfp4_spec(dtype)}


def quantize_fp8_kernels(
    arch: str, columns: int, group: int | None = FP8_GROUP, dtype: torch.dtype = torch.bfloat16
) -> set[KernelSpec]:
    return {_fp8_spec(dtype, columns, group)}
