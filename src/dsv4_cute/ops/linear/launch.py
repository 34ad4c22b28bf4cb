"""Launching the dense kernels: `fp8_linear`'s, which also serve `fp8_gemv` and the router."""

import functools
from typing import NamedTuple

import torch

from dsv4_cute import jit
from dsv4_cute.formats.swiglu import SwiGLU
from dsv4_cute.formats.tensors import FP8_GROUP
from dsv4_cute.jit import KernelSpec, Overlap, kernel_spec
from dsv4_cute.kernels.linear.geometry import SCALE_BLOCK
from dsv4_cute.ops.common.activation import activation_arguments
from dsv4_cute.ops.common.views import dense, has_aligned_rows
from dsv4_cute.ops.linear import plans
from dsv4_cute.ops.linear.plans import Plan, Shape

_QUANTIZE = kernel_spec("linear.quantize_rows.QuantizeColumns")


class Operands(NamedTuple):
    """x is (T, groups x K), and the weights (groups x n, K). Scales that are None count as 1."""

    x: torch.Tensor
    x_scales: torch.Tensor | None
    weights: torch.Tensor
    row_scales: torch.Tensor | None = None
    block_scales: torch.Tensor | None = None


def linear_kernels(arch: str) -> set[KernelSpec]:
    """Every kernel of `fp8_linear`. None depends on a size."""
    return plans.product_kernels(jit.Gpu(arch, 0).wgmma) | {_QUANTIZE}


def shape_of(operands: Operands, out: torch.Tensor) -> Shape:
    (tokens, width), (rows, columns) = operands.x.shape, operands.weights.shape
    groups = width // columns
    outputs = out.shape[1] // groups
    # Halves of 64 rows, or of 32, start at multiples of `outputs`.
    straddles = operands.block_scales is not None and outputs < rows and outputs % (SCALE_BLOCK // 2) > 0
    aligned = out.dtype == torch.bfloat16 and outputs % 8 == 0
    fp8_rows = operands.x_scales is not None
    return Shape(tokens, groups, rows // groups, columns // FP8_GROUP, fp8_rows, aligned, straddles)


def run_linear(operands: Operands, swiglu: SwiGLU | None, out: torch.Tensor, shape: Shape, plan: Plan) -> None:
    """Fill `out` (T, groups x outputs), which is not empty."""
    x, x_scales = aligned_rows(operands.x), operands.x_scales
    if x_scales is None and not (plan.is_skinny or plan.is_resident):
        x, x_scales = _quantize(x)
    tokens, outputs = shape.tokens, out.shape[1] // shape.groups
    # The skinny kernel stores single values, and the others 16 bytes.
    run = 1 if plan.is_skinny else 16 // out.itemsize
    # Blocks store their results while others still read x.
    in_place = outputs % run == 0 and _has_runs(out, run) and x.untyped_storage() is not out.untyped_storage()
    if in_place:
        row_stride = out.stride(0) if tokens > 1 else out.shape[1]
        result = out.as_strided((tokens, shape.groups, outputs), (row_stride, outputs, 1))
    else:
        result = out.new_empty((tokens, shape.groups, outputs + -outputs % run))
    launch_product(
        plan,
        operands._replace(x=x, x_scales=x_scales),
        result,
        outputs=outputs,
        k_tiles=shape.k_tiles,
        group_step=(shape.rows, 0),
        swiglu=swiglu,
    )
    if not in_place:
        out.unflatten(1, (shape.groups, outputs)).copy_(result[..., :outputs])


def launch_product(
    plan: Plan,
    operands: Operands,
    result: torch.Tensor,
    *,
    outputs: int,
    k_tiles: int,
    group_step: tuple[int, int],
    swiglu: SwiGLU | None = None,
) -> None:
    """`result` is (T, groups, at least `outputs`). `group_step` is `Problem`'s group_rows and group_k_tiles."""
    x, x_scales, weights, row_scales, block_scales = operands
    no_vector, no_matrix = _absent_scales(result.device)
    jit.launch(
        plan.spec,
        result.device,
        Overlap(writes=[result]),
        x=_bytes(x),
        x_scales=no_matrix if x_scales is None else x_scales,
        weights=_bytes(aligned_rows(weights)),
        block_scales=no_matrix if block_scales is None else block_scales,
        row_scales=no_vector if row_scales is None else dense(row_scales, 4),
        out=result.view(torch.uint8),
        outputs=outputs,
        k_tiles=k_tiles,
        group_rows=group_step[0],
        group_k_tiles=group_step[1],
        out_fp32=int(result.dtype == torch.float32),
        gated=int(swiglu is not None),
        early_k_tiles=plan.early_k_tiles,
        **activation_arguments(swiglu),
        blocks=plan.blocks,
        split=plan.split,
        warps=plan.warps,
    )


def aligned_rows(matrix: torch.Tensor) -> torch.Tensor:
    """The matrix, or a copy, with rows that start at multiples of 16 bytes and lie less than 2^31 elements apart."""
    if has_aligned_rows(matrix) and matrix.stride(0) < 2**31:
        return matrix
    return matrix.clone(memory_format=torch.contiguous_format)


def _quantize(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    tokens, columns = x.shape
    values = x.new_empty((tokens, columns), dtype=torch.uint8)
    scales = x.new_empty((columns // FP8_GROUP, tokens), dtype=torch.float32)
    jit.launch(_QUANTIZE, x.device, x=x, values=values, scales=scales)
    return values, scales.T


def _has_runs(out: torch.Tensor, run: int) -> bool:
    """Whether the rows are apart, and each starts at a multiple of `run` neighbouring elements."""
    (tokens, columns), (stride, step) = out.shape, out.stride()
    rows_fit = tokens == 1 or (stride >= columns and stride % run == 0)
    return step == 1 and rows_fit and out.data_ptr() % (run * out.itemsize) == 0


def _bytes(matrix: torch.Tensor) -> torch.Tensor:
    return matrix if matrix.dtype == torch.uint8 else matrix.view(torch.uint8)


@functools.cache
def _absent_scales(device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
    """Empty tensors own no memory, so they may be kept."""
    return torch.empty(0, dtype=torch.float32, device=device), torch.empty((0, 1), dtype=torch.float32, device=device)
