"""The launches of `run_moe`.

- For a few tokens: gate/up, down: see small_batch.py.
- Copying: permute, gate/up, down, combine. The permute writes the rows in sorted order.
- Gathering: sort, a conversion if x needs one, gate/up, down, combine. The first GEMM fetches the rows of x itself.
"""

from typing import NamedTuple

import torch

from dsv4_cute.formats.experts import Experts
from dsv4_cute.formats.packed import FP8_MODES
from dsv4_cute.formats.tensors import FP8_GROUP, Nvfp4Tensor, count_groups
from dsv4_cute.jit import KernelSpec
from dsv4_cute.ops.common.invariance import is_batch_invariant
from dsv4_cute.ops.common.views import dense, has_aligned_rows
from dsv4_cute.ops.common.workspace import ALIGN, Buffer, carve, workspace_bytes
from dsv4_cute.ops.fp4_gemm.first_use import fp4_gemm_kernels, require_fp4
from dsv4_cute.ops.fp4_gemm.launch import fp4_scratch_bytes, launch_fp4_gemm
from dsv4_cute.ops.grouped_gemm.rows import Operand, conversion_kernels, matrix_in, prepare_rows
from dsv4_cute.ops.moe.gemms import Activations, activation_buffers, gemms_kernels, launch_gemms
from dsv4_cute.ops.moe.permute import (
    FEW_TOKENS,
    launch_combine,
    launch_permute,
    launch_sort,
    permute_kernels,
    sort_and_combine_kernels,
)
from dsv4_cute.ops.moe.small_batch import (
    MAX_CHOICES,
    MAX_FP8_TOKENS,
    launch_small_batch,
    plan_small_batch,
    small_batch_kernels,
)
from dsv4_cute.ops.quantize.api import quantize_nvfp4_kernels

_MAX_GATHERING_WIDTH, _MAX_GROUP_SCALED_ROWS = 512, 96
RowParts = tuple[list[torch.Tensor], str, int]  # from `row_parts`


class Buffers(NamedTuple):
    """What passes between the launches."""

    places: torch.Tensor  # each slot's sorted row
    sources: torch.Tensor  # each sorted row's token
    ends: torch.Tensor
    results: torch.Tensor  # until the second GEMM writes it, it holds the first one's rows
    row_scales: torch.Tensor  # of those rows, with FP8
    fp4_scratch: torch.Tensor
    activations: Activations


def launch_moe(
    x: RowParts,
    experts: Experts,
    topk_ids: torch.Tensor,
    topk_weights: torch.Tensor,
    expert_map: torch.Tensor | None,
    add: torch.Tensor | None,
    out: torch.Tensor,
    workspace: torch.Tensor | None,
    expected_rows: int,
) -> None:
    """There is at least one token."""
    # These copies come first: the last launch reads before its wait, so nothing may part it from the one before.
    topk_weights = dense(topk_weights, topk_weights.itemsize)
    add = add if add is None or has_aligned_rows(add) else dense(add)
    (tensors, format, _), slots = x, topk_ids.numel()
    if format == "plain" and (plan := plan_small_batch(experts, tensors[0], topk_ids.shape[1], expected_rows)):
        (activations,) = carve([(torch.bfloat16, (slots, experts.intermediate_size))], workspace, out.device)
        launch_small_batch(plan, tensors[0], experts, topk_ids, topk_weights, expert_map, activations, out, add)
        return
    buffers = carve_workspace(experts, slots, workspace)
    if experts.compute == "fp4":
        _launch_fp4(x, experts, topk_ids, expert_map, buffers)
    else:
        rows = sorted_rows(x, experts, topk_ids, expert_map, buffers)
        launch_gemms(experts, rows, buffers.ends, buffers.activations, buffers.results, expected_rows)
    launch_combine(buffers.results, buffers.places, topk_weights, out, add)


def sorted_rows(
    x: RowParts, experts: Experts, topk_ids: torch.Tensor, expert_map: torch.Tensor | None, buffers: Buffers
) -> Operand:
    """Sort the slots, and return the first GEMM's rows."""
    (tensors, format, _), room = x, buffers.results
    # Batch invariance needs one scale a row at any load, which the permute of a few tokens cannot give.
    needs_quantizer = experts.compute == "fp8_fast" and len(topk_ids) <= FEW_TOKENS and is_batch_invariant()
    if format != "plain" or needs_quantizer or _gathering_pays(experts, *topk_ids.shape):
        launch_sort(topk_ids, expert_map, buffers.places, buffers.ends, buffers.sources)
        return prepare_rows(*x, experts.compute, room, buffers.row_scales)._replace(sources=buffers.sources)
    rows = Operand(room)
    if experts.compute in FP8_MODES:
        scales = buffers.row_scales  # one for each 128. With few tokens the GEMM waits for memory, and they are free
        if experts.compute == "fp8_fast" and len(topk_ids) > FEW_TOKENS:
            scales = matrix_in(scales, (len(room), 1), torch.float32, room.device)
        rows = Operand(matrix_in(room, room.shape, torch.uint8, room.device), scales)
    launch_permute(tensors[0], topk_ids, expert_map, buffers.places, buffers.ends, rows.values, rows.scales)
    return rows


def _gathering_pays(experts: Experts, tokens: int, top_k: int) -> bool:
    """Gathering saves a copy of the rows, but loads them more slowly than TMA does, and once for each tile along N.

    So it suits narrow experts, such as a tensor-parallel rank's. A wide tile with group scales has no bandwidth of
    shared memory to spare for it.
    """
    is_crowded = experts.compute == "fp8" and tokens * top_k > _MAX_GROUP_SCALED_ROWS * experts.num_experts
    return tokens > 2 * FEW_TOKENS and experts.intermediate_size <= _MAX_GATHERING_WIDTH and not is_crowded


def _launch_fp4(
    x: RowParts, experts: Experts, topk_ids: torch.Tensor, expert_map: torch.Tensor | None, buffers: Buffers
) -> None:
    (tensors, format, _), (places, sources, ends, results, _, scratch, activations) = x, buffers
    require_fp4(results.device)
    if format == "plain":
        launch_permute(tensors[0], topk_ids, expert_map, places, ends, results, None)
    else:
        launch_sort(topk_ids, expert_map, places, ends, sources)
    launch_fp4_gemm(
        results if format == "plain" else Nvfp4Tensor(*tensors),
        experts.gate_up,
        ends,
        experts.swiglu,
        activations.bf16,
        zero_tail=False,
        scratch=scratch,
        sources=None if format == "plain" else sources,
    )
    launch_fp4_gemm(activations.bf16, experts.down, ends, None, results, zero_tail=False, scratch=scratch)


def carve_workspace(experts: Experts, slots: int, workspace: torch.Tensor | None = None) -> Buffers:
    places, sources, ends, results, scales, scratch, *rest = carve(_buffers(experts, slots), workspace, experts.device)
    return Buffers(places, sources, ends, results, scales, scratch, Activations(*rest))


def needed_workspace_bytes(experts: Experts, slots: int) -> int:
    # The small-batch path keeps its activations in bf16, also where `Buffers` has them only in FP8.
    small_batch = experts.intermediate_size * MAX_FP8_TOKENS * MAX_CHOICES if experts.compute == "fp8" else 0
    return workspace_bytes(_buffers(experts, slots)) + small_batch + ALIGN


def _buffers(experts: Experts, slots: int) -> list[Buffer]:
    scratch = 0
    if experts.compute == "fp4":
        scratch = torch.sym_max(fp4_scratch_bytes(experts.gate_up, slots), fp4_scratch_bytes(experts.down, slots))
    return [
        (torch.int32, (slots,)),
        (torch.int32, (slots,)),
        (torch.int32, (experts.num_experts,)),
        (torch.bfloat16, (slots, experts.hidden_size)),
        (torch.float32, (slots if experts.compute in FP8_MODES else 0, count_groups(experts.hidden_size, FP8_GROUP))),
        (torch.uint8, (scratch,)),
        *activation_buffers(experts, slots),
    ]


def moe_kernels(arch: str, format: str, compute: str, hidden: int, max_tokens: int) -> set[KernelSpec]:
    """Every kernel that `run_moe` and `run_moe_masked` may launch for "nvfp4" or "mxfp4" weights."""
    around = sort_and_combine_kernels(max_tokens) | permute_kernels(compute, hidden, max_tokens)
    if compute == "fp4":
        return around | quantize_nvfp4_kernels(arch) | fp4_gemm_kernels(arch)
    around |= conversion_kernels(arch, compute, hidden)
    return around | gemms_kernels(arch, format, compute) | small_batch_kernels(arch, format, compute)
