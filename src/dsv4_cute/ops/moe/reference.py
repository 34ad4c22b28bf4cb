"""The expert layer in plain torch, in the same steps and with the same roundings as the kernels."""

import torch

from dsv4_cute.formats.experts import Experts
from dsv4_cute.ops.grouped_gemm.reference import grouped_gemm


def moe(
    x: torch.Tensor,
    experts: Experts,
    topk_ids: torch.Tensor,
    topk_weights: torch.Tensor,
    expert_map: torch.Tensor | None = None,
) -> torch.Tensor:
    top_k = topk_ids.shape[1]
    slots, ends = sort_slots(topk_ids, expert_map, experts.num_experts)
    rows = x.bfloat16() if experts.compute == "fp4" else x  # sorted as bf16, and only then quantized
    activations = grouped_gemm(rows[slots // top_k], experts.gate_up, ends, experts.swiglu, torch.bfloat16)
    results = grouped_gemm(activations, experts.down, ends)
    total = torch.zeros_like(x, dtype=torch.float32)
    for choice in range(top_k):
        chosen = slots % top_k == choice
        tokens = slots[chosen] // top_k
        total[tokens] += topk_weights[tokens, choice, None].float() * results[chosen].float()
    return total.to(x.dtype)


def sort_slots(
    topk_ids: torch.Tensor, expert_map: torch.Tensor | None, experts: int
) -> tuple[torch.Tensor, torch.Tensor]:
    """The slots that a local expert serves, as indices into the flat ids, by expert; and each expert's end."""
    local = topk_ids.flatten().long()
    if expert_map is not None:
        known = (local >= 0) & (local < len(expert_map))
        local = torch.full_like(local, -1).masked_scatter(known, expert_map[local[known]].long())
    slots = ((local >= 0) & (local < experts)).nonzero()[:, 0]
    return slots[local[slots].argsort(stable=True)], local[slots].bincount(minlength=experts).cumsum(0)
