"""The router in plain torch."""

import torch

from dsv4_cute.ops.common.invariance import by_rows, times_transposed


def route_tokens(
    x: torch.Tensor,
    gate: torch.Tensor,
    top_k: int,
    bias: torch.Tensor | None,
    table: torch.Tensor | None,
    token_ids: torch.Tensor | None,
    scale: float,
) -> tuple[torch.Tensor, torch.Tensor]:
    logits = times_transposed(x.double(), gate.double()).float()
    # In float64, since softplus underflows in fp32 long before its root does.
    scores = by_rows(lambda rows: torch.nn.functional.softplus(rows, threshold=40).sqrt(), logits.double()).float()
    if table is not None and token_ids is not None:
        known = (token_ids >= 0) & (token_ids < len(table))
        ids = table[torch.where(known, token_ids, 0)].long()
        ids = torch.where(known[:, None] & (ids >= 0) & (ids < len(gate)), ids, -1)
    else:
        keys = scores if bias is None else scores + bias
        ids = torch.where(keys.isnan(), -torch.inf, keys).argsort(dim=1, descending=True, stable=True)[:, :top_k]
    picked = torch.where(ids >= 0, scores.gather(1, ids.clamp(min=0)), 0)
    weights = picked / (by_rows(lambda rows: rows.sum(dim=1, keepdim=True), picked) + 1e-20) * scale
    return ids.int(), torch.where(ids >= 0, weights, 0)
