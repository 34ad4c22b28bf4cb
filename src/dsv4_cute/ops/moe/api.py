"""The expert layer in four launches: sort and gather, gate/up with SwiGLU, down, and the weighted sum.

A few tokens take the two launches of small_batch.py instead.
"""

from typing import NamedTuple

import torch

from dsv4_cute.checks import INDEX_TYPES, check_tensor
from dsv4_cute.formats.experts import Experts
from dsv4_cute.formats.packed import PackedWeights
from dsv4_cute.formats.swiglu import swiglu_from_numbers, swiglu_numbers
from dsv4_cute.formats.tensors import FP8_GROUP, count_groups
from dsv4_cute.jit import KernelSpec
from dsv4_cute.ops.common.custom_op import opaque
from dsv4_cute.ops.common.views import dense
from dsv4_cute.ops.common.workspace import ALIGN, Buffer, carve, workspace_bytes
from dsv4_cute.ops.fp4_gemm.first_use import fp4_gemm_kernels, require_fp4
from dsv4_cute.ops.fp4_gemm.launch import fp4_scratch_bytes, launch_fp4_gemm
from dsv4_cute.ops.grouped_gemm.launch import gemm_kernels, launch_gemm
from dsv4_cute.ops.moe import reference
from dsv4_cute.ops.moe.permute import (
    MAX_TOP_K,
    ROW_TYPES,
    WEIGHT_DTYPES,
    launch_combine,
    launch_permute,
    permute_kernels,
)
from dsv4_cute.ops.moe.small_batch import (
    MAX_CHOICES,
    MAX_FP8_TOKENS,
    is_small_batch,
    launch_small_batch,
    small_batch_kernels,
)
from dsv4_cute.ops.quantize.api import quantize_nvfp4_kernels

MAX_SLOTS = 2**24  # every block of the sort counts all the ids, which beyond this would take seconds


def run_moe(
    x: torch.Tensor,
    experts: Experts,
    topk_ids: torch.Tensor,
    topk_weights: torch.Tensor,
    *,
    expert_map: torch.Tensor | None = None,
    out: torch.Tensor | None = None,
    workspace: torch.Tensor | None = None,
) -> torch.Tensor:
    """For each row of x (T, H), the fp32 sum of weight x down(SwiGLU(gate_up(row))) over its slots.

    `topk_ids` and `topk_weights` are (T, top_k). `expert_map[id]` turns a global id into a local one, or -1. An id
    that names no local expert adds exactly zero, whatever its weight. `out` may be `x`. `workspace` is uint8 and holds
    at least `moe_workspace_bytes`; without it, each call takes its own from torch's allocator.
    """
    _check_experts(experts)
    device = experts.device
    check_tensor("x", x, ROW_TYPES, ("tokens", experts.hidden_size), device)
    check_tensor("topk_ids", topk_ids, INDEX_TYPES, (x.shape[0], "top_k"), device)
    tokens, top_k = topk_ids.shape
    if not 1 <= top_k <= MAX_TOP_K:
        raise ValueError(f"topk_ids must have 1 to {MAX_TOP_K} columns, but has {top_k}")
    if tokens * top_k > MAX_SLOTS:
        raise ValueError(f"topk_ids must have at most {MAX_SLOTS} elements, but has {tokens * top_k}")
    check_tensor("topk_weights", topk_weights, WEIGHT_DTYPES, (tokens, top_k), device)
    if expert_map is not None:
        check_tensor("expert_map", expert_map, INDEX_TYPES, ("global experts",), device)
    if workspace is not None:
        check_tensor("workspace", workspace, (torch.uint8,), ("bytes",), device)
        needed = _workspace_bytes(experts, tokens * top_k)
        if workspace.shape[0] < needed:
            raise ValueError(
                f"workspace must hold moe_workspace_bytes(experts, {tokens}, {top_k}) = {needed} bytes, "
                f"but holds {workspace.shape[0]}"
            )
    if out is None:
        out = x.new_empty(x.shape)
    else:
        check_tensor("out", out, (x.dtype,), x.shape, device)
    routing = topk_ids, topk_weights.detach(), expert_map
    if torch.compiler.is_compiling():
        weights = *experts.gate_up._parts(), *experts.down._parts()
        _traced(x.detach(), *weights, swiglu_numbers(experts.swiglu), *routing, out.detach(), workspace)
    else:  # spares the host taking the experts apart and putting them together again
        _run(x.detach(), experts, *routing, out.detach(), workspace)
    return out


def moe_workspace_bytes(experts: Experts, tokens: int, top_k: int) -> int:
    """The size of a workspace that serves `run_moe` for any call with at most `tokens` x `top_k` slots."""
    _check_experts(experts)
    for name, count in ("tokens", tokens), ("top_k", top_k):
        if not isinstance(count, int | torch.SymInt):
            raise TypeError(f"{name} must be an int, but is a {type(count).__name__}")
        if count < 0:
            raise ValueError(f"{name} must not be negative, but is {count}")
    return _workspace_bytes(experts, tokens * top_k)


def moe_kernels(arch: str, format: str, compute: str, max_tokens: int) -> set[KernelSpec]:
    """Every kernel that `run_moe` may launch for "nvfp4" or "mxfp4" weights, whatever their shapes."""
    if compute == "fp4":
        return fp4_gemm_kernels(arch) | quantize_nvfp4_kernels(arch) | permute_kernels(False, max_tokens)
    fp8 = compute == "fp8"
    gemms = gemm_kernels(arch, format, compute) | gemm_kernels(arch, format, compute, quantize_out=fp8)
    return gemms | permute_kernels(fp8, max_tokens) | small_batch_kernels(arch, format, compute)


def _check_experts(experts: object) -> None:
    if not isinstance(experts, Experts):
        raise TypeError(f"experts must be an Experts, but is a {type(experts).__name__}")


@opaque("moe", mutates=("out", "workspace"))
def _traced(
    x: torch.Tensor,
    gate_up_tensors: list[torch.Tensor],
    gate_up_meta: list[int],
    down_tensors: list[torch.Tensor],
    down_meta: list[int],
    activation: list[float],
    topk_ids: torch.Tensor,
    topk_weights: torch.Tensor,
    expert_map: torch.Tensor | None,
    out: torch.Tensor,
    workspace: torch.Tensor | None,
) -> None:
    swiglu = swiglu_from_numbers(*activation)
    assert swiglu is not None
    experts = Experts(
        PackedWeights._from_parts(gate_up_tensors, gate_up_meta),
        PackedWeights._from_parts(down_tensors, down_meta),
        swiglu,
    )
    _run(x, experts, topk_ids, topk_weights, expert_map, out, workspace)


def _run(
    x: torch.Tensor,
    experts: Experts,
    topk_ids: torch.Tensor,
    topk_weights: torch.Tensor,
    expert_map: torch.Tensor | None,
    out: torch.Tensor,
    workspace: torch.Tensor | None,
) -> None:
    if x.device.type == "cpu":
        out.copy_(reference.moe(x, experts, topk_ids, topk_weights, expert_map))
    elif x.shape[0]:
        if experts.compute == "fp4":
            require_fp4(x.device)
        topk_weights = dense(topk_weights, topk_weights.itemsize)  # any copy must come before the GEMMs
        rows = expected_rows(experts, topk_ids, expert_map)
        if is_small_batch(experts, *topk_ids.shape):
            (activations,) = carve(
                [(torch.bfloat16, (topk_ids.numel(), experts.intermediate_size))], workspace, x.device
            )
            launch_small_batch(x, experts, topk_ids, topk_weights, expert_map, activations, out, rows)
            return
        buffers = carve_workspace(experts, topk_ids.numel(), workspace)
        launch_permute(x, topk_ids, expert_map, buffers.places, buffers.ends, buffers.rows, buffers.row_scales)
        launch_experts(experts, buffers, rows)
        launch_combine(buffers.results, buffers.places, topk_weights, out)


class Buffers(NamedTuple):
    """What passes between the launches, a row for each slot. Rows and activations are FP8 where they have scales."""

    places: torch.Tensor
    ends: torch.Tensor
    rows: torch.Tensor
    row_scales: torch.Tensor | None
    activations: torch.Tensor
    activation_scales: torch.Tensor | None
    results: torch.Tensor  # in the memory of `rows`, which the first GEMM has finished with
    fp4_scratch: torch.Tensor | None = None


def launch_experts(experts: Experts, buffers: Buffers, expected_rows: int) -> None:
    """The two GEMMs, from `buffers.rows` to `buffers.results`."""
    _, ends, rows, row_scales, activations, scales, results, scratch = buffers
    if experts.compute == "fp4":
        launch_fp4_gemm(rows, experts.gate_up, ends, experts.swiglu, activations, zero_tail=False, scratch=scratch)
        launch_fp4_gemm(activations, experts.down, ends, None, results, zero_tail=False, scratch=scratch)
        return
    launch_gemm(
        *(rows, row_scales, experts.gate_up, ends, experts.swiglu, activations),
        out_scales=scales,
        expected_rows=expected_rows,
        zero_tail=False,
    )
    launch_gemm(
        *(activations, scales, experts.down, ends, None, results),
        expected_rows=expected_rows,
        zero_tail=False,
        settled_ends=True,
    )


def expected_rows(experts: Experts, topk_ids: torch.Tensor, expert_map: torch.Tensor | None) -> int:
    """How many slots this rank would serve if routing were even. It only chooses the GEMMs' tiles."""
    everywhere = experts.num_experts if expert_map is None else max(expert_map.shape[0], experts.num_experts)
    return -(-topk_ids.numel() * experts.num_experts // everywhere)


def carve_workspace(experts: Experts, slots: int, workspace: torch.Tensor | None = None) -> Buffers:
    places, ends, results, activations, *rest = carve(_buffers(experts, slots), workspace, experts.device)
    if experts.compute != "fp8":
        return Buffers(places, ends, results, None, activations, None, results, *rest)
    rows = results.view(-1).view(torch.uint8)[: results.numel()].view(results.shape)
    return Buffers(places, ends, rows, rest[0], activations, rest[1], results)


def _buffers(experts: Experts, slots: int) -> list[Buffer]:
    local, hidden, intermediate = experts.down._sizes
    fp8 = experts.compute == "fp8"
    buffers: list[Buffer] = [(torch.int32, (slots,)), (torch.int32, (local,)), (torch.bfloat16, (slots, hidden))]
    buffers.append((torch.uint8 if fp8 else torch.bfloat16, (slots, intermediate)))
    if fp8:
        buffers += [(torch.float32, (slots, count_groups(k, FP8_GROUP))) for k in (hidden, intermediate)]
    if experts.compute == "fp4":
        scratch = torch.sym_max(fp4_scratch_bytes(experts.gate_up, slots), fp4_scratch_bytes(experts.down, slots))
        buffers.append((torch.uint8, (scratch,)))
    return buffers


def _workspace_bytes(experts: Experts, slots: int) -> int:
    # The small-batch path keeps its activations in bf16, also where `Buffers` has them in FP8.
    small_batch = experts.intermediate_size * MAX_FP8_TOKENS * MAX_CHOICES if experts.compute == "fp8" else 0
    return workspace_bytes(_buffers(experts, slots)) + small_batch + ALIGN
