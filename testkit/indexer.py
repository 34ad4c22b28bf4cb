"""Inputs for the indexer, and oracles that share no code with it."""

import torch

from dsv4_cute import Fp8Tensor

FP8 = torch.float8_e4m3fn


def random_queries(rows, heads, device):
    return torch.randn(rows, heads, 128, device=device).to(FP8), torch.randn(rows, heads, device=device)


def random_keys(count, device):
    return Fp8Tensor(torch.randn(count, 128, device=device).to(FP8), torch.rand(count, 1, device=device) + 0.5)


def exact_scores(q, keys, weights):
    products = torch.einsum("thd,sd->ths", q.double(), keys.values.double() * keys.scales.double())
    return torch.einsum("th,ths->ts", weights.double(), products.relu())


def in_range(starts, ends, count):
    columns = torch.arange(count, device=starts.device)
    return (columns >= starts[:, None]) & (columns < ends[:, None])


def best_by_sorting(scores, k, starts=None):
    """The first k of a stable sort, with -1 for NaN, -inf and missing columns."""
    scores = torch.nn.functional.pad(scores.masked_fill(scores.isnan(), -torch.inf), (0, k), value=-torch.inf)
    values, columns = (scores + 0.0).sort(descending=True, stable=True)
    indices = columns[:, :k] - (0 if starts is None else starts[:, None])
    return torch.where(values[:, :k] > -torch.inf, indices, -1).int()


def assert_same_picks(picks, expected):
    """The same set in each row, with the unfilled slots last."""
    assert picks.dtype == torch.int32
    wrong = (picks.sort().values != expected.sort().values) | ((picks < 0) != (expected < 0))
    assert not wrong.any(), f"rows {wrong.any(1).nonzero()[:10, 0].tolist()} of {len(picks)} differ"


def cache_of(keys, padding=0):
    """A paged cache that holds `keys` in order, with `padding` bytes of 0xFF after each page."""
    pages = keys.shape[0] // 64
    memory = torch.full((pages, 64 * 132 + padding), 0xFF, dtype=torch.uint8, device=keys.device)
    memory[:, : 64 * 128] = keys.values.view(torch.uint8).view(pages, -1)
    memory[:, 64 * 128 : 64 * 132] = keys.scales.view(torch.uint8).view(pages, -1)
    return memory[:, : 64 * 132].view(pages, 64, 1, 132)
