"""`run_grouped_gemm`."""

import torch

from dsv4_cute.checks import INDEX_TYPES, check_tensor
from dsv4_cute.formats.packed import PackedWeights
from dsv4_cute.formats.swiglu import SwiGLU, swiglu_from_numbers, swiglu_numbers
from dsv4_cute.formats.tensors import FP8_GROUP, Fp8Tensor, Nvfp4Tensor, QuantizedTensor, count_groups
from dsv4_cute.jit import KernelSpec
from dsv4_cute.ops.common.custom_op import opaque
from dsv4_cute.ops.common.rows import Rows, row_parts, rows_from_parts
from dsv4_cute.ops.common.views import dense, is_dense, overlap
from dsv4_cute.ops.fp4_gemm.first_use import fp4_gemm_kernels, require_fp4
from dsv4_cute.ops.fp4_gemm.launch import launch_fp4_gemm
from dsv4_cute.ops.grouped_gemm import reference
from dsv4_cute.ops.grouped_gemm.launch import gemm_kernels, launch_gemm
from dsv4_cute.ops.quantize.api import quantize_fp8_into, quantize_fp8_kernels, quantize_nvfp4_kernels
from dsv4_cute.ops.quantize.dequantize import dequantize_into, dequantize_kernels

MAX_ROWS = 2**30
_ROW_TYPES = (torch.bfloat16, torch.float16)


def run_grouped_gemm(
    x: Rows,
    weights: PackedWeights,
    expert_offsets: torch.Tensor | None = None,
    *,
    swiglu: SwiGLU | None = None,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    """Multiply each expert's rows of x (T, K) by its weights. The result is (T, N), or (T, N / 2) with `swiglu`.

    x is sorted by expert. `expert_offsets` (E,) holds the end row of each, or (E + 1,) with a leading 0;
    None means one expert. Rows past the last end come back zero.
    """
    if not isinstance(weights, PackedWeights):
        raise TypeError(f"weights must come from pack_weights, but is a {type(weights).__name__}")
    experts, n, k = weights._sizes
    device = weights.device
    rows = _check_rows(x, k, weights.compute, device)
    _check_offsets(expert_offsets, experts, device)
    activation = swiglu_numbers(swiglu)
    shape = (rows, n // 2 if activation else n)
    dtype = x.dtype if isinstance(x, torch.Tensor) else torch.bfloat16
    if out is None:
        out = torch.empty(shape, dtype=dtype, device=device)
    else:
        check_tensor("out", out, (dtype,), shape, device)
    if torch.compiler.is_compiling():
        _traced(*row_parts(x), *weights._parts(), expert_offsets, activation, out)
    else:  # spares the host taking the weights apart and putting them together again
        _multiply(*row_parts(x), weights, expert_offsets, swiglu, out)
    return out


def _check_rows(x: Rows, k: int, compute: str, device: torch.device) -> int:
    if isinstance(x, QuantizedTensor):
        if len(x.shape) != 2 or x.shape[1] != k:
            raise ValueError(f"x must have shape (T, {k}), but has {tuple(x.shape)}")
        if x.device != device:
            raise ValueError(f"x must be on {device}, but is on {x.device}")
        if compute == "fp8" and not isinstance(x, Fp8Tensor):
            raise TypeError(f'x must be bf16, fp16 or an Fp8Tensor for compute="fp8", but is an {type(x).__name__}')
        if compute == "fp8" and isinstance(x, Fp8Tensor) and x.group != FP8_GROUP:
            raise ValueError(f'x must be in groups of {FP8_GROUP} for compute="fp8", but has group={x.group}')
        if compute == "fp4" and not isinstance(x, Nvfp4Tensor):
            raise TypeError(f'x must be bf16, fp16 or an Nvfp4Tensor for compute="fp4", but is an {type(x).__name__}')
    else:
        check_tensor("x", x, _ROW_TYPES, ("T", k), device)
    rows = x.shape[0]
    if rows > MAX_ROWS:
        raise ValueError(f"x must have at most {MAX_ROWS} rows, but has {rows}")
    return rows


def _check_offsets(offsets: torch.Tensor | None, experts: int, device: torch.device) -> None:
    if offsets is None:
        if experts != 1:
            raise ValueError(f"expert_offsets must be given for {experts} experts, but is None")
        return
    check_tensor("expert_offsets", offsets, INDEX_TYPES, None, device)
    if offsets.dim() != 1 or not experts <= offsets.shape[0] <= experts + 1:
        raise ValueError(
            f"expert_offsets must have shape ({experts},) or ({experts + 1},), but has {tuple(offsets.shape)}"
        )


@opaque("grouped_gemm", mutates=("out",))
def _traced(
    x_tensors: list[torch.Tensor],
    x_format: str,
    x_group: int,
    weight_tensors: list[torch.Tensor],
    weight_numbers: list[int],
    offsets: torch.Tensor | None,
    activation: list[float],
    out: torch.Tensor,
) -> None:
    weights = PackedWeights._from_parts(weight_tensors, weight_numbers)
    _multiply(x_tensors, x_format, x_group, weights, offsets, swiglu_from_numbers(*activation), out)


def _multiply(
    x_tensors: list[torch.Tensor],
    x_format: str,
    x_group: int,
    weights: PackedWeights,
    offsets: torch.Tensor | None,
    swiglu: SwiGLU | None,
    out: torch.Tensor,
) -> None:
    if out.device.type == "cpu":
        out.copy_(reference.grouped_gemm(rows_from_parts(x_tensors, x_format, x_group), weights, offsets, swiglu))
    elif out.shape[0]:
        ends = None if offsets is None else dense(offsets, align=4)
        if weights.compute == "fp4":
            require_fp4(out.device)
            result = _result(out, in_place=is_dense(out))
            x = x_tensors[0] if x_format == "plain" else Nvfp4Tensor(*x_tensors)
            launch_fp4_gemm(x, weights, ends, swiglu, result, zero_tail=True)
        else:
            prepare = _fp8_rows if weights.compute == "fp8" else _bf16_rows
            rows, scales = prepare(x_tensors, x_format, x_group)
            result = _result(out, in_place=is_dense(out) and not overlap(out, rows))
            launch_gemm(rows, scales, weights, ends, swiglu, result, expected_rows=out.shape[0], zero_tail=True)
        if result is not out:
            out.copy_(result)


def _result(out: torch.Tensor, in_place: bool) -> torch.Tensor:
    return out if in_place else torch.empty(out.shape, dtype=out.dtype, device=out.device)


def _bf16_rows(tensors: list[torch.Tensor], format: str, group: int) -> tuple[torch.Tensor, torch.Tensor | None]:
    """bf16 rows, and NVFP4's global scales: those wait for the fp32 sums, so that the rows expand exactly."""
    if format == "plain" and tensors[0].dtype == torch.bfloat16:
        return dense(tensors[0]), None
    x = rows_from_parts(tensors, format, group)
    rows = torch.empty(x.shape, dtype=torch.bfloat16, device=x.device)
    dequantize_into(rows, x, global_scale=False)
    return rows, dense(x.global_scale.reshape(-1, 1), align=4) if isinstance(x, Nvfp4Tensor) else None


def _fp8_rows(tensors: list[torch.Tensor], format: str, group: int) -> tuple[torch.Tensor, torch.Tensor]:
    if format == "fp8":
        return dense(tensors[0]), dense(tensors[1], align=4)
    (x,) = tensors
    rows = x.new_empty(x.shape, dtype=torch.uint8)
    scales = x.new_empty((x.shape[0], count_groups(x.shape[1], FP8_GROUP)), dtype=torch.float32)
    quantize_fp8_into(x, rows, scales, power_of_two=True)
    return rows, scales


def grouped_gemm_kernels(arch: str, format: str, compute: str, k: int) -> set[KernelSpec]:
    """Every kernel that `run_grouped_gemm` may launch for such weights: any row type and count, SwiGLU or not."""
    if compute == "fp4":
        return fp4_gemm_kernels(arch).union(*(quantize_nvfp4_kernels(arch, dtype=dtype) for dtype in _ROW_TYPES))
    kernels = gemm_kernels(arch, format, compute)
    if compute == "fp8":
        return kernels.union(*(quantize_fp8_kernels(arch, k, dtype=dtype) for dtype in _ROW_TYPES))
    sources = "fp16", "nvfp4", "mxfp4", "fp8"
    return kernels.union(*(dequantize_kernels(arch, source, global_scale=False, any_group=True) for source in sources))
