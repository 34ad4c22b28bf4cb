"""`run_moe_masked`: the experts on rows that a dispatch has already sorted, as DeepEP's low-latency one does."""

import torch

from dsv4_cute.checks import INDEX_TYPES, check_tensor
from dsv4_cute.formats.experts import Experts
from dsv4_cute.formats.packed import FP8_MODES
from dsv4_cute.formats.tensors import FP8_GROUP, Fp8Tensor, QuantizedTensor, count_groups
from dsv4_cute.ops.common.custom_op import eager, opaque
from dsv4_cute.ops.common.rows import row_parts, rows_from_parts
from dsv4_cute.ops.common.views import dense, is_dense
from dsv4_cute.ops.common.workspace import carve
from dsv4_cute.ops.grouped_gemm.rows import FP8_GROUPS, Operand, check_rows
from dsv4_cute.ops.moe import reference
from dsv4_cute.ops.moe.arguments import MAX_SLOTS, check_count, check_experts, experts_from_parts, experts_parts
from dsv4_cute.ops.moe.gemms import Activations, activation_buffers, launch_gemms
from dsv4_cute.ops.moe.live_rows import QUANTIZERS, convert_live_rows

_USUAL_ROWS = 40  # for an expert, if the caller does not say: the plan for so many loses little at any decode load


def run_moe_masked(
    x: torch.Tensor | Fp8Tensor,
    experts: Experts,
    counts: torch.Tensor,
    *,
    expected_rows: int | None = None,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    """Pass expert e's first `counts[e]` rows of x (E, M, H) through it, unweighted. The result is (E, M, H) bf16.

    x is bf16 or an `Fp8Tensor`, whose scales may be strided. Counts are clamped to 0..M. The other rows may hold
    anything, and their results are unspecified. `expected_rows` is the likely sum of the counts, and only chooses
    tiles. `out` may be `x`.
    """
    check_experts(experts)
    if experts.compute == "fp4":
        raise ValueError('run_moe_masked does not take experts with compute="fp4": pack them with compute="bf16"')
    device, local = experts.device, experts.num_experts
    if not isinstance(x, Fp8Tensor):
        if isinstance(x, QuantizedTensor):
            raise TypeError(f"x must be bf16 or an Fp8Tensor, but is an {type(x).__name__}")
        check_tensor("x", x, (torch.bfloat16,))
    elif x.group not in (FP8_GROUP, None):
        raise ValueError(f"x must be in groups of {FP8_GROUP} or have group=None, but has group={x.group}")
    check_rows(x, (local, "M", experts.hidden_size), experts.compute, device)
    if local * x.shape[1] > MAX_SLOTS:
        raise ValueError(f"x must have at most {MAX_SLOTS} rows over all experts, but has shape {tuple(x.shape)}")
    check_tensor("counts", counts, INDEX_TYPES, (local,), device)
    if expected_rows is not None:
        check_count("expected_rows", expected_rows)
    if out is None:
        out = torch.empty(x.shape, dtype=torch.bfloat16, device=device)
    else:
        check_tensor("out", out, (torch.bfloat16,), x.shape, device)
    if torch.compiler.is_compiling():
        _traced(*row_parts(x), *experts_parts(experts), counts, expected_rows, out)
    else:
        _run(*row_parts(x), experts, counts, expected_rows, out)
    return out


@opaque("moe_masked", mutates=("out",))
def _traced(
    x_tensors: list[torch.Tensor],
    x_format: str,
    x_group: int,
    weight_tensors: list[torch.Tensor],
    weight_numbers: list[int],
    activation: list[float],
    counts: torch.Tensor,
    expected_rows: int | None,
    out: torch.Tensor,
) -> None:
    experts = experts_from_parts(weight_tensors, weight_numbers, activation)
    _run(x_tensors, x_format, x_group, experts, counts, expected_rows, out)


@eager(mutates=("out",))
def _run(
    x_tensors: list[torch.Tensor],
    x_format: str,
    x_group: int,
    experts: Experts,
    counts: torch.Tensor,
    expected_rows: int | None,
    out: torch.Tensor,
) -> None:
    local, capacity, _ = out.shape
    if out.is_cpu:
        reference.moe_masked(rows_from_parts(x_tensors, x_format, x_group), experts, counts, out)
    elif capacity:
        slots, counts = local * capacity, dense(counts, counts.itemsize)
        result = out if is_dense(out) else out.new_empty(out.shape)
        rows = _live_rows(x_tensors, experts.compute, counts)
        activations = Activations(*carve(activation_buffers(experts, slots), None, out.device))
        expected = min(local * _USUAL_ROWS if expected_rows is None else expected_rows, slots)
        launch_gemms(experts, rows, counts, activations, result.flatten(0, 1), expected, capacity)
        if result is not out:
            out.copy_(result)


def _live_rows(tensors: list[torch.Tensor], compute: str, counts: torch.Tensor) -> Operand:
    """The rows as `compute` multiplies them. Unlike `prepare_rows`, it spends no time on those past the counts."""
    x, scales = dense(tensors[0]), tensors[1] if len(tensors) > 1 else None
    if compute not in FP8_MODES:
        if scales is None:
            return Operand(x.flatten(0, 1))
        values = x.new_empty(x.shape, dtype=torch.bfloat16)
        convert_live_rows("dequantize", x, counts, scales=scales, out=values)
        return Operand(values.flatten(0, 1))
    if scales is None:
        values = x.new_empty(x.shape, dtype=torch.uint8)
        own_scales = x.new_empty((*x.shape[:2], count_groups(x.shape[2], FP8_GROUPS[compute])), dtype=torch.float32)
        convert_live_rows(QUANTIZERS[compute], x, counts, out=values, out_scales=own_scales)
    elif is_dense(scales, 4):
        values, own_scales = x, scales
    else:
        values, own_scales = x, scales.new_empty(scales.shape)
        convert_live_rows("gather_scales", x, counts, scales=scales, out_scales=own_scales)
    return Operand(values.flatten(0, 1), own_scales.flatten(0, 1))
