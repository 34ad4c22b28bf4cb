"""`run_grouped_gemm`."""

import torch

from dsv4_cute.checks import INDEX_TYPES, check_tensor
from dsv4_cute.formats.packed import PackedWeights
from dsv4_cute.formats.swiglu import SwiGLU, swiglu_from_numbers, swiglu_numbers
from dsv4_cute.formats.tensors import Nvfp4Tensor
from dsv4_cute.jit import KernelSpec
from dsv4_cute.ops.common.custom_op import eager, opaque
from dsv4_cute.ops.common.rows import Rows, row_parts, rows_from_parts
from dsv4_cute.ops.common.views import dense, is_dense, overlap
from dsv4_cute.ops.fp4_gemm.first_use import fp4_gemm_kernels, require_fp4
from dsv4_cute.ops.fp4_gemm.launch import launch_fp4_gemm
from dsv4_cute.ops.grouped_gemm import reference
from dsv4_cute.ops.grouped_gemm.launch import gemm_kernels, launch_gemm
from dsv4_cute.ops.grouped_gemm.rows import check_rows, conversion_kernels, prepare_rows

MAX_ROWS = 2**30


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
    check_rows(x, ("T", k), weights.compute, device)
    rows = x.shape[0]
    if rows > MAX_ROWS:
        raise ValueError(f"x must have at most {MAX_ROWS} rows, but has {rows}")
    _check_offsets(expert_offsets, experts, device)
    activation = swiglu_numbers(swiglu)
    shape = (rows, n // 2 if activation else n)
    dtype = x.dtype if isinstance(x, torch.Tensor) else torch.bfloat16
    if out is None:
        out = torch.empty(*shape, dtype=dtype, device=device)
    else:
        check_tensor("out", out, (dtype,), shape, device)
    if torch.compiler.is_compiling():
        _traced(*row_parts(x), *weights._parts(), expert_offsets, activation, out)
    else:  # spares the host taking the weights apart and putting them together again
        _multiply(*row_parts(x), weights, expert_offsets, swiglu, out)
    return out


def _check_offsets(offsets: torch.Tensor | None, experts: int, device: torch.device) -> None:
    if offsets is None:
        if experts != 1:
            raise ValueError(f"expert_offsets must be given for {experts} experts, but is None")
        return
    check_tensor("expert_offsets", offsets, INDEX_TYPES, None, device)
    if offsets.shape not in ((experts,), (experts + 1,)):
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


@eager(mutates=("out",))
def _multiply(
    x_tensors: list[torch.Tensor],
    x_format: str,
    x_group: int,
    weights: PackedWeights,
    offsets: torch.Tensor | None,
    swiglu: SwiGLU | None,
    out: torch.Tensor,
) -> None:
    if out.is_cpu:
        out.copy_(reference.grouped_gemm(rows_from_parts(x_tensors, x_format, x_group), weights, offsets, swiglu))
    elif count := out.shape[0]:
        ends = None if offsets is None else dense(offsets, align=4)
        if weights.compute == "fp4":
            require_fp4(out.device)
            result = _result(out, in_place=is_dense(out))
            x = x_tensors[0] if x_format == "plain" else Nvfp4Tensor(*x_tensors)
            launch_fp4_gemm(x, weights, ends, swiglu, result, zero_tail=True)
        else:
            rows = prepare_rows(x_tensors, x_format, x_group, weights.compute)
            result = _result(out, in_place=is_dense(out) and not overlap(out, rows.values))
            launch_gemm(rows, weights, ends, swiglu, result, expected_rows=count, zero_tail=True)
        if result is not out:
            out.copy_(result)


def _result(out: torch.Tensor, in_place: bool) -> torch.Tensor:
    return out if in_place else torch.empty(out.shape, dtype=out.dtype, device=out.device)


def grouped_gemm_kernels(arch: str, format: str, compute: str, k: int) -> set[KernelSpec]:
    """Every kernel that `run_grouped_gemm` may launch for such weights: any row type and count, SwiGLU or not."""
    gemms = fp4_gemm_kernels(arch) if compute == "fp4" else gemm_kernels(arch, format, compute)
    return gemms | conversion_kernels(arch, compute, k)
