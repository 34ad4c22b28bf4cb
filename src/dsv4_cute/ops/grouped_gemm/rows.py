"""From the rows that a caller has to the rows that the grouped GEMM multiplies."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from dsv4_cute.checks import check_tensor, fits_shape
from dsv4_cute.formats.packed import FP8_MODES
from dsv4_cute.formats.tensors import FP8_GROUP, Fp8Tensor, Nvfp4Tensor, QuantizedTensor, count_groups
from dsv4_cute.jit import KernelSpec
from dsv4_cute.ops.common.rows import Rows, rows_from_parts
from dsv4_cute.ops.common.views import dense, flat
from dsv4_cute.ops.quantize.api import quantize_fp8_into, quantize_fp8_kernels, quantize_nvfp4_kernels
from dsv4_cute.ops.quantize.dequantize import dequantize_into, dequantize_kernels

ROW_TYPES = (torch.bfloat16, torch.float16)
# The columns that share a scale, where we quantize rows to FP8. None is the whole row.
FP8_GROUPS = {"fp8": FP8_GROUP, "fp8_fast": None}


class Operand(NamedTuple):
    """Dense rows, as the kernel reads them.

    bf16 `values` have no `scales`, or factors of (T or 1, 1). FP8 ones are bytes, with scales of (T, K / 128) or, for
    compute="fp8_fast", of (T, 1). With `sources` the rows are not sorted: sorted row i is row `sources[i]` of these.
    """

    values: torch.Tensor
    scales: torch.Tensor | None = None
    sources: torch.Tensor | None = None


def check_rows(x: Rows, shape: Sequence[int | str], compute: str, device: torch.device) -> None:
    """Refuse rows that `compute` could multiply only by quantizing them a second time."""
    if not isinstance(x, QuantizedTensor):
        check_tensor("x", x, ROW_TYPES, shape, device)
        return
    have = x.shape
    if not fits_shape(have, shape):
        raise ValueError(f"x must have shape ({', '.join(map(str, shape))}), but has {tuple(have)}")
    if x.device != device:
        raise ValueError(f"x must be on {device}, but is on {x.device}")
    if compute in FP8_MODES:
        if not isinstance(x, Fp8Tensor):
            raise TypeError(
                f'x must be bf16, fp16 or an Fp8Tensor for compute="{compute}", but is an {type(x).__name__}'
            )
        if x.group != FP8_GROUP and x.group != FP8_GROUPS[compute]:
            groups = f"in groups of {FP8_GROUP}" + " or have group=None" * (compute == "fp8_fast")
            raise ValueError(f'x must be {groups} for compute="{compute}", but has group={x.group}')
    elif compute == "fp4" and not isinstance(x, Nvfp4Tensor):
        raise TypeError(f'x must be bf16, fp16 or an Nvfp4Tensor for compute="fp4", but is an {type(x).__name__}')


def prepare_rows(
    tensors: list[torch.Tensor],
    format: str,
    group: int,
    compute: str,
    room: torch.Tensor | None = None,
    scale_room: torch.Tensor | None = None,
) -> Operand:
    """Convert `row_parts`, in one launch, unless they are already as `compute` multiplies them.

    The values go to the start of `room` and FP8 scales to that of `scale_room`, or without those to new memory.
    """
    if compute in FP8_MODES:
        if format == "fp8":
            return Operand(dense(tensors[0]), dense(tensors[1], align=4))
        (x,), columns = tensors, FP8_GROUPS[compute]
        values = matrix_in(room, x.shape, torch.uint8, x.device)
        scales = matrix_in(scale_room, (x.shape[0], count_groups(x.shape[1], columns)), torch.float32, x.device)
        quantize_fp8_into(x, values, scales, columns, power_of_two=True)
        return Operand(values, scales)
    if format == "plain" and tensors[0].dtype == torch.bfloat16:
        return Operand(dense(tensors[0]))
    rows = rows_from_parts(tensors, format, group)
    values = matrix_in(room, rows.shape, torch.bfloat16, rows.device)
    # NVFP4's global scales wait for the fp32 accumulators, so that the rows expand exactly.
    factors = dense(rows.global_scale.reshape(-1, 1), align=4) if isinstance(rows, Nvfp4Tensor) else None
    dequantize_into(values, rows, global_scale=False)
    return Operand(values, factors)


def matrix_in(
    room: torch.Tensor | None, shape: Sequence[int], dtype: torch.dtype, device: torch.device
) -> torch.Tensor:
    """A dense matrix in the first bytes of `room`, or in new memory."""
    if room is None:
        return torch.empty(shape, dtype=dtype, device=device)
    return flat(room).view(dtype).as_strided(shape, (shape[1], 1))


def conversion_kernels(arch: str, compute: str, k: int) -> set[KernelSpec]:
    """For every type of row that `check_rows` lets pass."""
    if compute == "fp4":
        return {spec for dtype in ROW_TYPES for spec in quantize_nvfp4_kernels(arch, dtype=dtype)}
    if compute in FP8_MODES:
        return {spec for dtype in ROW_TYPES for spec in quantize_fp8_kernels(arch, k, FP8_GROUPS[compute], dtype)}
    sources = "fp16", "nvfp4", "mxfp4", "fp8"
    return {spec for each in sources for spec in dequantize_kernels(arch, each, global_scale=False, any_group=True)}
