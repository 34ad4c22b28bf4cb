"""Exact top-k, in plain torch."""

import torch

from dsv4_cute.kernels.topk.geometry import MAX_COLUMNS


def topk_indices(
    scores: torch.Tensor,
    k: int,
    *,
    starts: torch.Tensor | None = None,
    ends: torch.Tensor | None = None,
    sorted: bool = False,
) -> torch.Tensor:
    """Each row's best k columns of [start, end), counted from the start. Always sorted: that serves for any order."""
    rows, columns = scores.shape
    column = torch.arange(columns, device=scores.device)
    start = column.new_zeros(rows, 1) if starts is None else starts.long().clamp(-MAX_COLUMNS, MAX_COLUMNS)[:, None]
    eligible = (scores > -torch.inf) & (column >= start)
    if ends is not None:
        eligible &= column < ends[:, None]
    # Adding zero turns -0 into 0.
    best, order = torch.where(eligible, scores + 0.0, -torch.inf).sort(dim=1, descending=True, stable=True)
    picks = torch.where(best[:, :k] > -torch.inf, order[:, :k] - start, -1)
    return torch.nn.functional.pad(picks, (0, k - picks.shape[1]), value=-1).int()
