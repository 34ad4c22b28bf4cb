"""An expert layer's two GEMMs, and the activations between them."""

import functools
import math
from typing import NamedTuple

import torch

from dsv4_cute.formats.experts import Experts
from dsv4_cute.formats.packed import FP8_MODES
from dsv4_cute.formats.tensors import FP8_GROUP, count_groups
from dsv4_cute.jit import KernelSpec
from dsv4_cute.ops.common.invariance import is_batch_invariant
from dsv4_cute.ops.common.workspace import Buffer
from dsv4_cute.ops.grouped_gemm.launch import gemm_kernels, launch_gemm
from dsv4_cute.ops.grouped_gemm.rows import Operand, matrix_in
from dsv4_cute.ops.moe.live_rows import convert_live_rows, live_row_kernels

# With compute="fp8_fast", a pass that gives each row of activations one scale pays from so many rows for an expert on.
_RESCALE_FROM_ROWS = 64
_WIDEST_PLAN_BELOW_THAT = 96


class Activations(NamedTuple):
    """A row for each slot. A buffer that the mode does not use has no rows."""

    bf16: torch.Tensor
    fp8: torch.Tensor
    scales: torch.Tensor  # of `fp8`


def activation_buffers(experts: Experts, slots: int) -> list[Buffer]:
    columns, fp8_slots = experts.intermediate_size, slots if experts.compute in FP8_MODES else 0
    return [
        (torch.bfloat16, (0 if experts.compute == "fp8" else slots, columns)),
        (torch.uint8, (fp8_slots, columns)),
        (torch.float32, (fp8_slots, count_groups(columns, FP8_GROUP))),
    ]


def launch_gemms(
    experts: Experts,
    rows: Operand,
    ends: torch.Tensor,
    activations: Activations,
    results: torch.Tensor,
    expected_rows: int,
    capacity: int = 0,
) -> None:
    """Gate/up with SwiGLU, then down, for any `compute` but "fp4". With `capacity`, `ends` holds counts."""
    gemm = functools.partial(launch_gemm, expected_rows=expected_rows, zero_tail=False, capacity=capacity)
    gate_up = functools.partial(gemm, rows, experts.gate_up, ends, experts.swiglu)
    if experts.compute not in FP8_MODES:
        gate_up(activations.bf16)
        middle = Operand(activations.bf16)
    elif _rescales(experts, expected_rows):
        # A row's largest value is known only when all its tiles are done, so its one scale takes a launch.
        gate_up(activations.bf16)
        scales = matrix_in(activations.scales, (len(results), 1), torch.float32, results.device)
        middle = Operand(activations.fp8, scales)
        counts = ends if capacity else ends[-1:]
        x, out, out_scales = (
            each.unflatten(0, (len(counts), -1)) for each in (activations.bf16, middle.values, scales)
        )
        convert_live_rows("quantize_rows", x, counts, out=out, out_scales=out_scales)
    else:
        gate_up(activations.fp8, out_scales=activations.scales)
        middle = Operand(activations.fp8, activations.scales)
    gemm(middle, experts.down, ends, None, results, settled_ends=True)


def _rescales(experts: Experts, expected_rows: int) -> bool:
    if experts.compute != "fp8_fast":
        return False
    return expected_rows >= _RESCALE_FROM_ROWS * experts.num_experts or is_batch_invariant()


def gemms_kernels(arch: str, format: str, compute: str) -> set[KernelSpec]:
    """Every kernel of `launch_gemms`, and of the conversions that `run_moe_masked` puts before it."""
    max_width = _WIDEST_PLAN_BELOW_THAT if compute == "fp8_fast" else math.inf
    quantizing = gemm_kernels(arch, format, compute, quantize_out=compute in FP8_MODES, max_width=max_width)
    return gemm_kernels(arch, format, compute) | quantizing | live_row_kernels(compute)
