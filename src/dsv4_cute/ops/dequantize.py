"""`.dequantize()` of the quantized tensor types."""

import functools

import torch

from dsv4_cute import jit
from dsv4_cute.formats.tensors import Fp8Tensor, Mxfp4Tensor, Nvfp4Tensor, QuantizedTensor
from dsv4_cute.jit import KernelSpec, kernel_spec
from dsv4_cute.ops.dispatch import dense, opaque
from dsv4_cute.ops.rows import TYPE_NAMES, as_rows, check_matrix_size, scales_by_row
from dsv4_cute.reference import quantize as reference

_RUN = 8


def dequantize(x: QuantizedTensor, dtype: torch.dtype) -> torch.Tensor:
    if not isinstance(dtype, torch.dtype) or dtype not in TYPE_NAMES:
        raise TypeError(f"dtype must be {' or '.join(map(str, TYPE_NAMES))}, but is {dtype}")
    check_matrix_size("the tensor", x.shape)
    out = torch.empty(x.shape, dtype=dtype, device=x.device)
    _dequantize(out, *_fields(x))
    return out


QuantizedTensor._dequantizer = dequantize


def dequantize_into(out: torch.Tensor, x: QuantizedTensor | torch.Tensor, global_scale: bool = True) -> None:
    """GPU only, for other operations: fill a dense `out` from quantized rows, or from fp16 rows of a multiple of 8.

    Without its `global_scale`, NVFP4 expands exactly to bf16.
    """
    if isinstance(x, torch.Tensor):
        _launch(out, "fp16", x, None, None, 0)
    else:
        source, data, scales, row_scales, group = _fields(x)
        _launch(out, source, data, scales, row_scales if global_scale else None, group)


def _fields(x: QuantizedTensor) -> tuple[str, torch.Tensor, torch.Tensor, torch.Tensor | None, int]:
    """The format's name, data and scales with 8-bit types as bytes, the global scale, and FP8's group."""
    if isinstance(x, Fp8Tensor):
        return "fp8", x.values.view(torch.uint8), x.scales.detach(), None, x.group or x.shape[-1]
    if isinstance(x, Nvfp4Tensor):
        return "nvfp4", x.codes, x.scales.view(torch.uint8), x.global_scale.detach(), 0
    assert isinstance(x, Mxfp4Tensor)
    return "mxfp4", x.codes, x.scales.view(torch.uint8), None, 0


@opaque("dequantize", mutates=("out",))
def _dequantize(
    out: torch.Tensor,
    source: str,
    data: torch.Tensor,
    scales: torch.Tensor,
    global_scale: torch.Tensor | None,
    group: int,
) -> None:
    if out.device.type != "cpu":
        _launch(out, source, data, scales, global_scale, group)
    elif out.numel():
        if global_scale is not None:
            x: QuantizedTensor = Nvfp4Tensor(data, scales, global_scale)
        else:
            x = Fp8Tensor(data, scales, group) if source == "fp8" else Mxfp4Tensor(data, scales)
        out.copy_(reference.dequantize(x, out.dtype))


def _launch(
    out: torch.Tensor,
    source: str,
    data: torch.Tensor,
    scales: torch.Tensor | None,
    global_scale: torch.Tensor | None,
    group: int,
) -> None:
    if not out.numel():
        return
    group = min(group, out.shape[-1])
    run = 1 if source == "fp8" and (out.shape[-1] % _RUN or group % _RUN) else _RUN
    jit.launch(
        _spec(source, out.dtype, global_scale is not None, run),
        out.device,
        as_rows(out),
        dense(as_rows(data)),
        None if scales is None else dense(as_rows(scales), align=scales.element_size()),
        None if global_scale is None else scales_by_row(global_scale, out.shape),
        group,
    )


@functools.cache
def _spec(source: str, dtype: torch.dtype, global_scale: bool, run: int) -> KernelSpec:
    return kernel_spec(
        "portable.dequantize.Dequantize", source=source, dtype=TYPE_NAMES[dtype], global_scale=global_scale, run=run
    )


def dequantize_kernels(
    arch: str, source: str, dtype: torch.dtype = torch.bfloat16, global_scale: bool = True, any_group: bool = False
) -> set[KernelSpec]:
    """`source` is "nvfp4", "mxfp4", "fp8" or "fp16". `any_group` adds FP8 whose rows or groups are no multiple of 8."""
    runs = (_RUN, 1) if any_group and source == "fp8" else (_RUN,)
    return {_spec(source, dtype, global_scale and source == "nvfp4", run) for run in runs}
