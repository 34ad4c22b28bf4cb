"""The compressor in plain torch."""

import torch

from dsv4_cute.kernels.compressor.geometry import OVERLAPS
from dsv4_cute.ops.common.invariance import by_rows

_MAX_POSITION = 2**31 - 2
_TOKENS_AT_ONCE = 4096  # of the entries that are pooled together, which bounds the scratch


def _places(
    state: torch.Tensor, block_table: torch.Tensor, requests: torch.Tensor, positions: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Which positions the state keeps, and the pages and rows of those. Requests must be in range."""
    columns = positions // state.shape[1]
    listed = (positions >= 0) & (columns < block_table.shape[1])
    pages = torch.full_like(positions, -1)
    pages[listed] = block_table[requests[listed], columns[listed]].long()
    kept = (pages >= 0) & (pages < len(state))
    return kept, pages[kept], positions[kept] % state.shape[1]


def compress_kv(
    projected: torch.Tensor,
    ape: torch.Tensor,
    state: torch.Tensor,
    block_table: torch.Tensor,
    requests: torch.Tensor,
    positions: torch.Tensor,
    out: torch.Tensor,
) -> None:
    ratio, channels = ape.shape
    window, width = ratio * OVERLAPS[ratio], out.shape[1]
    requests, positions = requests.long(), positions.long()
    exists = (requests >= 0) & (requests < len(block_table)) & (positions >= 0) & (positions <= _MAX_POSITION)
    tokens = torch.cat([projected[:, :channels], projected[:, channels:] + ape[positions % ratio]], dim=1)

    back = torch.arange(window - 1, -1, -1, device=out.device)
    for closers in (exists & (positions % ratio == ratio - 1)).nonzero()[:, 0].split(_TOKENS_AT_ONCE // window):
        # Each is (entries, window).
        rows, wanted = closers[:, None] - back, positions[closers, None] - back
        owners = requests[closers, None].expand_as(rows)
        inside = rows.clamp(min=0)
        in_call = (rows >= 0) & (wanted >= 0) & (requests[inside] == owners) & (positions[inside] == wanted)
        pooled = tokens.new_zeros(len(closers), window, 2 * channels)
        pooled[..., channels:] = -torch.inf
        kept, pages, places = _places(state, block_table, owners, wanted)
        pooled[kept] = state[pages, places]
        pooled[in_call] = tokens[rows[in_call]]
        # Group i of the window gives its i-th run of `width` channels.
        groups = pooled.double().unflatten(2, (2, -1, width)).split(ratio, dim=1)
        values, gates = torch.cat([group[..., i, :] for i, group in enumerate(groups)], dim=1).unbind(2)
        out[closers] = by_rows(lambda v, g: (v * g.softmax(dim=1)).sum(dim=1), values, gates).to(out.dtype)

    kept, pages, places = _places(state, block_table, requests[exists], positions[exists])
    state[pages, places] = tokens[exists][kept]
