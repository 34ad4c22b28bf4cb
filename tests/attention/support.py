"""Inputs and a comparison for attention's tests."""

import torch

from dsv4_cute import rope_table, sparse_attention
from testkit.attention import cache_of, exact_attention
from testkit.compare import row_errors
from testkit.inputs import integers, normal

BOUND = 8e-3
WILD = (-1, -(2**31), 2**31 - 1, 2**30)
WILD_64 = (2**32, 2**32 + 1, -(2**32) + 1, 2**63 - 1, -(2**63))


def turn_of(tokens, device, dtype=torch.int64):
    table = rope_table(300, 160_000, yarn_factor=16, device=device)
    return {"rope": table, "positions": integers(0, 299, tokens, device=device, dtype=dtype)}


def uneven_entries(count, device):
    """Each group of 64 channels has its own size, so that a scale taken from the wrong place shows."""
    sizes = integers(-3, 1, count, 8, device=device, dtype=torch.float32).exp2()
    return normal(count, 512, device=device, dtype=torch.float32) * sizes.repeat_interleave(64, dim=1)


def random_list(tokens, width, page_entries, device, count=256):
    """A cache, its values as stored, and slots."""
    return *cache_of(uneven_entries(count, device), page_entries), integers(0, count - 1, tokens, width, device=device)


def attend(q, first, extra=None, lengths=None, extra_lengths=None, out=None, **options):
    """Our result and the exact one. `first` and `extra` are as from `random_list`."""
    lists, keywords = [(*first[1:], lengths)], {"lengths": lengths, "out": out}
    if extra is not None:
        lists.append((*extra[1:], extra_lengths))
        keywords |= {"extra_cache": extra[0], "extra_slots": extra[2], "extra_lengths": extra_lengths}
    exact = exact_attention(q, lists, **options)
    return sparse_attention(q, first[0], first[2], **keywords, **options), exact


def assert_heads_close(actual, exact, bound=BOUND):
    """A failure says which queries, heads and channels are wrong, which points to the faulty part of a kernel."""
    assert actual.shape == exact.shape and actual.dtype == torch.bfloat16
    errors = row_errors(actual, exact)
    assert (errors <= bound).all(), _describe(actual.double().cpu(), exact.cpu(), errors.cpu(), bound)


def _describe(actual, exact, errors, bound):
    wrong = errors > bound
    token, head = divmod(int(errors.argmax()), errors.shape[1])
    have, want = actual[token, head], exact[token, head]
    groups = row_errors(have.view(8, 64), want.view(8, 64))
    first = 64 * int(groups.argmax())

    def text(values):
        return " ".join(f"{value:.3g}" for value in values.tolist())

    return (
        f"{int(wrong.sum())} of {wrong.numel()} heads are over {bound}; {int(actual.isnan().sum())} values are NaN\n"
        f"queries {wrong.any(1).nonzero()[:16, 0].tolist()}, heads {wrong.any(0).nonzero()[:32, 0].tolist()}\n"
        f"worst: query {token}, head {head}, error {float(errors.max()):.3g}; by 64 channels: {text(groups)}\n"
        f"from channel {first}: {text(have[first : first + 16])}\nexpected: {text(want[first : first + 16])}"
    )
