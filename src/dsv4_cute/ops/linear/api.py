"""Products with FP8 weights: a layer's projections, the output head, and the quantizer of the head's weights."""

import functools

import torch

from dsv4_cute import jit
from dsv4_cute.checks import check_tensor
from dsv4_cute.formats.fp8_weight import Fp8Weight, check_shape, row_chunks
from dsv4_cute.formats.swiglu import SwiGLU, swiglu_from_numbers, swiglu_numbers
from dsv4_cute.formats.tensors import FP8_GROUP, Fp8Tensor, count_groups
from dsv4_cute.jit import Gpu, KernelSpec, kernel_spec
from dsv4_cute.ops.common.custom_op import opaque
from dsv4_cute.ops.common.invariance import is_batch_invariant
from dsv4_cute.ops.common.rows import TYPE_NAMES, check_matrix_size
from dsv4_cute.ops.common.views import dense, flat, is_dense, overlap
from dsv4_cute.ops.linear import plans, reference
from dsv4_cute.ops.linear.launch import Operands, run_linear, shape_of

_WEIGHT_TYPES = (torch.bfloat16, torch.float16, torch.float32)
_RESULT_TYPES = (torch.bfloat16, torch.float32)
_WIDE_FROM = 12288  # outputs
_GEMV_TOKENS = 16  # in a tile of `fp8_gemv`'s own kernel
_MAX_ROW = 2**28  # values in a token's groups together; the kernels count its bytes in 32 bits
_BLOCK_SHARED_BYTES = 99 * 1024  # the most that a block's stages take


def quantize_fp8_weight(w: torch.Tensor, *, residual: bool = False) -> Fp8Weight:
    """Weights (N, K) to E4M3 with a scale a row. `residual=True` also keeps the rounding error, as INT4."""
    check_tensor("w", w, _WEIGHT_TYPES, ("N", "K"))
    check_shape("w", w)
    rows, columns = w.shape
    values = w.new_empty((rows, columns), dtype=torch.uint8)
    row_scales = w.new_empty((rows, 1), dtype=torch.float32)
    codes = w.new_empty((rows, columns // 2), dtype=torch.uint8) if residual else None
    steps = w.new_empty((rows, columns // FP8_GROUP), dtype=torch.float32) if residual else None
    _quantize(w, values, row_scales, codes, steps)
    return Fp8Weight(values, row_scales, residual=codes, residual_scales=steps)


@opaque("quantize_fp8_weight", mutates=("values", "row_scales", "codes", "steps"))
def _quantize(
    w: torch.Tensor,
    values: torch.Tensor,
    row_scales: torch.Tensor,
    codes: torch.Tensor | None,
    steps: torch.Tensor | None,
) -> None:
    # The reference, and the copy of a strided view, need scratch memory: they go a chunk at a time.
    at_once = w.device.type != "cpu" and is_dense(w) and len(w) > 0
    for rows in [slice(None)] if at_once else row_chunks(w.shape):
        results = [None if whole is None else whole[rows] for whole in (values, row_scales, codes, steps)]
        if w.device.type == "cpu":
            made = reference.quantize_fp8_weight(w[rows], codes is not None)
            fields = made.values.view(torch.uint8), made.row_scales, made.residual, made.residual_scales
            for result, field in zip(results, fields, strict=True):
                if result is not None and field is not None:
                    result.copy_(field.reshape(result.shape))
        else:
            named = dict(zip(("values", "row_scales", "residual", "steps"), results, strict=True))
            jit.launch(_quantizer_spec(w.dtype, codes is not None), w.device, w=dense(w[rows]), **named)


def fp8_linear(
    x: torch.Tensor | Fp8Tensor,
    weight: Fp8Weight,
    *,
    swiglu: SwiGLU | None = None,
    out_dtype: torch.dtype = torch.bfloat16,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    """x (T, K) times the transpose of `weight` (N, K), both in FP8, for any T.

    x is an `Fp8Tensor` with a scale for each 128, or bf16, which is rounded as `quantize_fp8(x, power_of_two=True)`
    does. With `swiglu` the gate rows come first, and the result is (T, N / 2). With x of (T, G, K), group g meets the
    g-th of G equal runs of the weight's rows. `out_dtype` is bf16 or fp32, and `out` must have it.
    """
    _check_weight(weight)
    if weight.residual is not None:
        raise ValueError("weight must have no residual, which only fp8_gemv adds")
    is_grouped = isinstance(x, torch.Tensor | Fp8Tensor) and len(x.shape) == 3
    rows, x_scales = _checked_rows(x, weight, ("T", "G") if is_grouped else ("T",))
    check_matrix_size("x", rows.shape)
    numbers, (outputs, columns) = swiglu_numbers(swiglu), weight.shape
    if is_grouped:
        groups = rows.shape[1]
        if groups == 0 or outputs % groups or groups * columns > _MAX_ROW:
            raise ValueError(
                f"x must have shape (T, G, K) with G a divisor of the weight's {outputs} rows "
                f"and G x K at most {_MAX_ROW}, but has {tuple(rows.shape)}"
            )
        if numbers:
            raise ValueError(f"swiglu needs x of shape (T, K), but x has {tuple(rows.shape)}")
    if numbers and outputs % 2:
        raise ValueError(f"with swiglu, weight must have an even number of rows, but has {outputs}")
    out = _checked_result(out, out_dtype, (rows.shape[0], outputs // 2 if numbers else outputs), weight.device)
    _linear(rows, x_scales, weight.values, weight.row_scales, weight.block_scales, out, numbers)
    return out


@opaque("fp8_linear", mutates=("out",))
def _linear(
    x: torch.Tensor,
    x_scales: torch.Tensor | None,
    values: torch.Tensor,
    row_scales: torch.Tensor | None,
    block_scales: torch.Tensor | None,
    out: torch.Tensor,
    swiglu: list[float],
) -> None:
    activation = swiglu_from_numbers(*swiglu)
    if out.numel() == 0:
        return
    if x.is_cpu:
        rows = x if x_scales is None else Fp8Tensor(x, x_scales)
        out.copy_(reference.fp8_linear(rows, Fp8Weight(values, row_scales, block_scales), activation))
        return
    if x.dim() == 3:
        x, x_scales = x.flatten(1), None if x_scales is None else x_scales.flatten(1)
    gpu, operands = jit.gpu_of(x.device), Operands(x, x_scales, values, row_scales, block_scales)
    shape = shape_of(operands, out)
    choose = plans.choose_invariant if is_batch_invariant() else plans.choose
    run_linear(operands, activation, out, shape, choose(gpu, gpu.wgmma, shape, x.device))


def fp8_gemv(
    x: torch.Tensor | Fp8Tensor,
    weight: Fp8Weight,
    *,
    out_dtype: torch.dtype = torch.bfloat16,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    """x (T, K) times the transpose of `weight` (N, K), summed in fp32. Tuned for T up to 16.

    x is bf16, or an `Fp8Tensor` with a scale for each 128. `out_dtype` is bf16 or fp32, and `out` must have it.
    """
    _check_weight(weight)
    rows, x_scales = _checked_rows(x, weight, ("T",))
    out = _checked_result(out, out_dtype, (rows.shape[0], weight.shape[0]), weight.device)
    fields = weight.values, weight.row_scales, weight.block_scales, weight.residual, weight.residual_scales
    _multiply(rows, x_scales, *fields, out)
    return out


def _check_weight(weight: Fp8Weight) -> None:
    if not isinstance(weight, Fp8Weight):
        raise TypeError(f"weight must be an Fp8Weight (see quantize_fp8_weight), but is a {type(weight).__name__}")


def _checked_rows(
    x: torch.Tensor | Fp8Tensor, weight: Fp8Weight, leading: tuple[str, ...]
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """x's values, and its scales if it has any."""
    columns = weight.shape[1]
    if not isinstance(x, Fp8Tensor):
        check_tensor("x, unless it is an Fp8Tensor,", x, (torch.bfloat16,), (*leading, columns), weight.device)
        return x, None
    check_tensor("x", x.values, (torch.float8_e4m3fn,), (*leading, columns), weight.device)
    if x.group != FP8_GROUP and (columns > FP8_GROUP or count_groups(columns, x.group) > 1):
        raise ValueError(f"x must have a scale for each {FP8_GROUP} columns, but has group={x.group}")
    return x.values, x.scales


def _checked_result(
    out: torch.Tensor | None, dtype: torch.dtype, shape: tuple[int, int], device: torch.device
) -> torch.Tensor:
    if dtype not in _RESULT_TYPES:
        raise TypeError(f"out_dtype must be torch.bfloat16 or torch.float32, but is {dtype}")
    if out is None:
        return torch.empty(shape, dtype=dtype, device=device)
    check_tensor("out, to match out_dtype,", out, (dtype,))
    check_tensor("out", out, (dtype,), shape, device)
    return out


@opaque("fp8_gemv", mutates=("out",))
def _multiply(
    x: torch.Tensor,
    x_scales: torch.Tensor | None,
    values: torch.Tensor,
    row_scales: torch.Tensor | None,
    block_scales: torch.Tensor | None,
    residual: torch.Tensor | None,
    residual_scales: torch.Tensor | None,
    out: torch.Tensor,
) -> None:
    device = x.device
    if device.type == "cpu":
        weight = Fp8Weight(values, row_scales, block_scales, residual=residual, residual_scales=residual_scales)
        out.copy_(reference.fp8_gemv(x if x_scales is None else Fp8Tensor(x, x_scales), weight))
        return
    if out.numel() == 0:
        return
    gpu = jit.gpu_of(device)
    may_tile = gpu.wgmma and x_scales is not None and residual is None and len(values) >= _WIDE_FROM
    may_tile &= out.dtype == torch.bfloat16  # wgmma's short FP8 accumulator would show in fp32 logits
    if may_tile and (len(x) > _GEMV_TOKENS or is_batch_invariant()):  # the two kernels sum in different orders
        operands = Operands(x, x_scales, values, row_scales, block_scales)
        shape = shape_of(operands, out)
        run_linear(operands, None, out, shape, plans.head_plan(gpu, shape))
        return
    x = dense(x)
    # Blocks store their results while others still read x.
    in_place = is_dense(out, out.element_size()) and not overlap(x, out)
    result = out if in_place else torch.empty(out.shape, dtype=out.dtype, device=device)
    jit.launch(
        _gemv_spec(gpu.arch, x_scales is not None, residual is not None, len(values) >= _WIDE_FROM),
        device,
        x=_bytes(x),
        x_scales=None if x_scales is None else dense(x_scales, 4),
        values=_bytes(dense(values)),
        block_scales=_flat_or_empty(block_scales, device),
        residual=None if residual is None else dense(residual),
        residual_scales=None if residual_scales is None else dense(residual_scales, 4),
        row_scales=_flat_or_empty(row_scales, device),
        out=_bytes(result),
    )
    if not in_place:
        out.copy_(result)


def fp8_gemv_kernels(arch: str, outputs: int) -> set[KernelSpec]:
    """Every form of the product for N = `outputs`. They do not depend on K."""
    both, wide = (False, True), outputs >= _WIDE_FROM
    specs = {_gemv_spec(arch, fp8_rows, residual, wide) for fp8_rows in both for residual in both}
    return specs | {plans.head_kernel()} if wide and Gpu(arch, 0).wgmma else specs


def quantize_fp8_weight_kernels(arch: str) -> set[KernelSpec]:
    return {_quantizer_spec(dtype, residual) for dtype in _WEIGHT_TYPES for residual in (False, True)}


@functools.cache
def _gemv_spec(arch: str, fp8_rows: bool, residual: bool, wide: bool) -> KernelSpec:
    """Wide tiles reread x least; narrow ones fill the GPU when N is small."""
    rows, k_warps = (128, 1) if wide else (32, 4)
    stages = (3 if residual else 4) if wide else (2 if residual else 3)
    spills_if_paired = arch != "sm_90a" and fp8_rows and residual
    return kernel_spec(
        "linear.gemv.Fp8Gemv",
        fp8_rows=fp8_rows,
        residual=residual,
        rows=rows,
        k_warps=k_warps,
        tokens=_GEMV_TOKENS,
        stages=stages,
        blocks_per_sm=1 if spills_if_paired else Gpu(arch, 0).shared_bytes // _BLOCK_SHARED_BYTES,
    )


def _quantizer_spec(dtype: torch.dtype, residual: bool) -> KernelSpec:
    return kernel_spec("linear.quantize_weight.QuantizeFp8Weight", dtype=TYPE_NAMES[dtype], residual=residual)


def _bytes(matrix: torch.Tensor) -> torch.Tensor:
    return flat(matrix).view(torch.uint8).view(matrix.shape[0], -1)


def _flat_or_empty(scales: torch.Tensor | None, device: torch.device) -> torch.Tensor:
    return torch.empty(0, dtype=torch.float32, device=device) if scales is None else flat(dense(scales, 4))
