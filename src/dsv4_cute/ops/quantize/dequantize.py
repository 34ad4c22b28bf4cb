"""`.dequantize()` of the quantized tensor types."""

import functools

import torch

from dsv4_cute import jit
from dsv4_cute.formats.tensors import QuantizedTensor
from dsv4_cute.jit import KernelSpec, kernel_spec
from dsv4_cute.ops.common.custom_op import opaque
from dsv4_cute.ops.common.rows import TYPE_NAMES, as_rows, check_matrix_size, row_parts, rows_from_parts, scales_by_row
from dsv4_cute.ops.common.views import dense
from dsv4_cute.ops.quantize import reference

_RUN = 8


def dequantize(x: QuantizedTensor, dtype: torch.dtype) -> torch.Tensor:
    if not isinstance(dtype, torch.dtype) or dtype not in TYPE_NAMES:
        raise TypeError(f"dtype must be {' or '.join(map(str, TYPE_NAMES))}, but is {dtype}")
    check_matrix_size("the tensor", x.shape)
    out = torch.empty(x.shape, dtype=dtype, device=x.device)
    _dequantize(out, *row_parts(x))
    return out


QuantizedTensor._dequantizer = dequantize


def dequantize_into(out: torch.Tensor, x: QuantizedTensor | torch.Tensor, global_scale: bool = True) -> None:
    """GPU only, for other operations: fill a dense `out` from quantized rows, or from fp16 rows of a multiple of 8.

    Without its `global_scale`, NVFP4 expands exactly to bf16.
    """
    tensors, source, group = row_parts(x)
    _launch(out, "fp16" if source == "plain" else source, group, *(tensors if global_scale else tensors[:2]))


@opaque("dequantize", mutates=("out",))
def _dequantize(out: torch.Tensor, tensors: list[torch.Tensor], source: str, group: int) -> None:
    if out.device.type != "cpu":
        _launch(out, source, group, *tensors)
    elif out.numel():
        x = rows_from_parts(tensors, source, group)
        assert isinstance(x, QuantizedTensor)
        out.copy_(reference.dequantize(x, out.dtype))


def _launch(
    out: torch.Tensor,
    source: str,
    group: int,
    data: torch.Tensor,
    scales: torch.Tensor | None = None,
    global_scale: torch.Tensor | None = None,
) -> None:
    if not out.numel():
        return
    group = min(group, out.shape[-1])
    run = 1 if source == "fp8" and (out.shape[-1] % _RUN or group % _RUN) else _RUN
    jit.launch(
        _spec(source, out.dtype, global_scale is not None, run),
        out.device,
        out=as_rows(out),
        data=dense(as_rows(data)),
        scales=None if scales is None else dense(as_rows(scales), align=scales.element_size()),
        row_scales=None if global_scale is None else scales_by_row(global_scale, out.shape),
        group=group,
    )


@functools.cache
def _spec(source: str, dtype: torch.dtype, global_scale: bool, run: int) -> KernelSpec:
    return kernel_spec(
        "quantize.dequantize.Dequantize", source=source, dtype=TYPE_NAMES[dtype], global_scale=global_scale, run=run
    )


def dequantize_kernels(
    arch: str, source: str, dtype: torch.dtype = torch.bfloat16, global_scale: bool = True, any_group: bool = False
) -> set[KernelSpec]:
    """`source` is "nvfp4", "mxfp4", "fp8" or "fp16". `any_group` adds FP8 whose rows or groups are no multiple of 8."""
    runs = (_RUN, 1) if any_group and source == "fp8" else (_RUN,)
    return {_spec(source, dtype, global_scale and source == "nvfp4", run) for run in runs}
