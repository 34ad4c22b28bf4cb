"""`run_moe`."""

import torch

from dsv4_cute.checks import INDEX_TYPES, check_tensor
from dsv4_cute.formats.experts import Experts
from dsv4_cute.ops.common.custom_op import eager, opaque
from dsv4_cute.ops.common.rows import Rows, row_parts, rows_from_parts
from dsv4_cute.ops.grouped_gemm.rows import check_rows
from dsv4_cute.ops.moe import reference
from dsv4_cute.ops.moe.arguments import MAX_SLOTS, check_count, check_experts, experts_from_parts, experts_parts
from dsv4_cute.ops.moe.launch import launch_moe, needed_workspace_bytes
from dsv4_cute.ops.moe.permute import MAX_TOP_K, WEIGHT_DTYPES


def run_moe(
    x: Rows,
    experts: Experts,
    topk_ids: torch.Tensor,
    topk_weights: torch.Tensor,
    *,
    expert_map: torch.Tensor | None = None,
    add: torch.Tensor | None = None,
    expected_rows: int | None = None,
    out: torch.Tensor | None = None,
    workspace: torch.Tensor | None = None,
) -> torch.Tensor:
    """For each row of x (T, H), the fp32 sum of weight x down(SwiGLU(gate_up(row))) over its slots, plus `add`.

    x is bf16, fp16, or any quantized type that `run_grouped_gemm` takes for these weights; the result is then bf16.
    `topk_ids` and `topk_weights` are (T, top_k). `expert_map[id]` turns a global id into a local one, or -1. An id
    that names no local expert adds exactly zero, whatever its weight. `expected_rows` is how many slots are likely to
    be local, and only chooses tiles. `out` may be `x` or `add`. `workspace` is uint8 and holds at least
    `moe_workspace_bytes`; without it, each call takes its own from torch's allocator.
    """
    check_experts(experts)
    device = experts.device
    check_rows(x, ("tokens", experts.hidden_size), experts.compute, device)
    shape, dtype = x.shape, x.dtype if isinstance(x, torch.Tensor) else torch.bfloat16
    _check_routing(topk_ids, topk_weights, expert_map, shape[0], device)
    if add is not None:
        check_tensor("add", add, (dtype,), shape, device)
    if expected_rows is not None:
        check_count("expected_rows", expected_rows)
    if workspace is not None:
        _check_workspace(workspace, experts, *topk_ids.shape)
    if out is None:
        out = torch.empty(shape, dtype=dtype, device=device)
    else:
        check_tensor("out", out, (dtype,), shape, device)
    routing = topk_ids, topk_weights, expert_map
    if torch.compiler.is_compiling():
        _traced(*row_parts(x), *experts_parts(experts), *routing, add, expected_rows, out, workspace)
    else:  # spares the host taking the experts apart and putting them together again
        _run(*row_parts(x), experts, *routing, add, expected_rows, out, workspace)
    return out


def moe_workspace_bytes(experts: Experts, tokens: int, top_k: int) -> int:
    """The size of a workspace that serves `run_moe` for any call with at most `tokens` x `top_k` slots."""
    check_experts(experts)
    check_count("tokens", tokens)
    check_count("top_k", top_k)
    return needed_workspace_bytes(experts, tokens * top_k)


def even_share_of_slots(experts: Experts, topk_ids: torch.Tensor, expert_map: torch.Tensor | None) -> int:
    """How many slots this rank would serve if routing were even."""
    everywhere = experts.num_experts if expert_map is None else max(expert_map.shape[0], experts.num_experts)
    return -(-topk_ids.numel() * experts.num_experts // everywhere)


def _check_routing(
    topk_ids: torch.Tensor,
    topk_weights: torch.Tensor,
    expert_map: torch.Tensor | None,
    tokens: int,
    device: torch.device,
) -> None:
    check_tensor("topk_ids", topk_ids, INDEX_TYPES, (tokens, "top_k"), device)
    top_k = topk_ids.shape[1]
    if not 1 <= top_k <= MAX_TOP_K:
        raise ValueError(f"topk_ids must have 1 to {MAX_TOP_K} columns, but has {top_k}")
    if tokens * top_k > MAX_SLOTS:
        raise ValueError(f"topk_ids must have at most {MAX_SLOTS} elements, but has {tokens * top_k}")
    check_tensor("topk_weights", topk_weights, WEIGHT_DTYPES, (tokens, top_k), device)
    if expert_map is not None:
        check_tensor("expert_map", expert_map, INDEX_TYPES, ("global experts",), device)


def _check_workspace(workspace: torch.Tensor, experts: Experts, tokens: int, top_k: int) -> None:
    check_tensor("workspace", workspace, (torch.uint8,), ("bytes",), experts.device)
    needed = needed_workspace_bytes(experts, tokens * top_k)
    if workspace.shape[0] < needed:
        raise ValueError(
            f"workspace must hold moe_workspace_bytes(experts, {tokens}, {top_k}) = {needed} bytes, "
            f"but holds {workspace.shape[0]}"
        )


@opaque("moe", mutates=("out", "workspace"))
def _traced(
    x_tensors: list[torch.Tensor],
    x_format: str,
    x_group: int,
    weight_tensors: list[torch.Tensor],
    weight_numbers: list[int],
    activation: list[float],
    topk_ids: torch.Tensor,
    topk_weights: torch.Tensor,
    expert_map: torch.Tensor | None,
    add: torch.Tensor | None,
    expected_rows: int | None,
    out: torch.Tensor,
    workspace: torch.Tensor | None,
) -> None:
    experts = experts_from_parts(weight_tensors, weight_numbers, activation)
    _run(x_tensors, x_format, x_group, experts, topk_ids, topk_weights, expert_map, add, expected_rows, out, workspace)


@eager(mutates=("out", "workspace"))
def _run(
    x_tensors: list[torch.Tensor],
    x_format: str,
    x_group: int,
    experts: Experts,
    topk_ids: torch.Tensor,
    topk_weights: torch.Tensor,
    expert_map: torch.Tensor | None,
    add: torch.Tensor | None,
    expected_rows: int | None,
    out: torch.Tensor,
    workspace: torch.Tensor | None,
) -> None:
    x = x_tensors, x_format, x_group
    if out.is_cpu:
        out.copy_(reference.moe(rows_from_parts(*x), experts, topk_ids, topk_weights, expert_map, add))
    elif out.shape[0]:
        rows = even_share_of_slots(experts, topk_ids, expert_map) if expected_rows is None else expected_rows
        launch_moe(x, experts, topk_ids, topk_weights, expert_map, add, out, workspace, min(rows, topk_ids.numel()))
