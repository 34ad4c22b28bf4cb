"""Caches for attention, and float64 oracles that share no code with the operations."""

import torch

FP8 = torch.float8_e4m3fn


def empty_cache(pages, page_entries, device, fill=0xFF):
    """With pages padded to a multiple of 576 bytes, as the servers have them. 0xFF is NaN in every part of an entry."""
    page_bytes = page_entries * 584
    memory = torch.full((pages, page_bytes + -page_bytes % 576), fill, dtype=torch.uint8, device=device)
    return memory[:, :page_bytes].view(pages, page_entries, 1, 584)


def encode(entries):
    """For (S, 512): each entry's 576 bytes of values, its 8 of scales, and in float64 what these stand for."""
    groups = entries[:, :448].double().view(-1, 7, 64)
    exponents = (groups.abs().amax(-1, keepdim=True).clamp(min=1e-4) / 448).log2().sub(1e-12).ceil()
    codes, turned = (groups / exponents.exp2()).float().to(FP8), entries[:, 448:].bfloat16().contiguous()
    values = torch.cat([codes.view(torch.uint8).flatten(1), turned.view(torch.uint8)], dim=1)
    scales = torch.nn.functional.pad(exponents[..., 0] + 127, (0, 1)).to(torch.uint8)
    return values, scales, torch.cat([(codes.double() * exponents.exp2().float()).flatten(1), turned.double()], dim=1)


def _bytes_of(cache, slots):
    """Indices into `cache.flatten(1)`: of the values at `slots`, and of their scales."""
    size, columns = cache.shape[1], torch.arange(576, device=cache.device)
    page, place = slots[:, None] // size, slots[:, None] % size
    return (page, 576 * place + columns), (page, 576 * size + 8 * place + columns[:8])


def write_entries(cache, slots, entries):
    """Returns the values as stored."""
    (values, scales, stored), (value_bytes, scale_bytes) = encode(entries), _bytes_of(cache, slots)
    cache.flatten(1)[value_bytes], cache.flatten(1)[scale_bytes] = values, scales
    return stored


def read_entries(cache, slots):
    values, scales = (cache.flatten(1)[at] for at in _bytes_of(cache, slots))
    steps = (scales[:, :7].double() - 127).exp2().float().repeat_interleave(64, dim=1)
    return torch.cat([values[:, :448].view(FP8).double() * steps, values[:, 448:].view(torch.bfloat16).double()], dim=1)


def cache_of(entries, page_entries):
    """A cache that holds `entries` in order, and their values as stored. A page size of 0 gives a bf16 matrix."""
    if not page_entries:
        return entries.bfloat16(), entries.bfloat16().double()
    cache = empty_cache(-(-len(entries) // page_entries), page_entries, entries.device)
    return cache, write_entries(cache, torch.arange(len(entries), device=entries.device), entries)


def exact_transform(x, *, eps=None, weight=None, rope=None, positions=None, back=False):
    """The norm, and the turn as a product of complex numbers."""
    x = x.double()
    if eps is not None:
        x = x / (x.square().mean(-1, keepdim=True) + eps).sqrt() * (1 if weight is None else weight.double())
    if rope is None:
        return x
    rows = rope[positions.clamp(0, len(rope) - 1)].double()
    turns = torch.complex(rows[:, :32], -rows[:, 32:] if back else rows[:, 32:])
    pairs = torch.complex(x[..., -64::2], x[..., -63::2]) * (turns[:, None] if x.dim() == 3 else turns)
    return torch.cat([x[..., :-64], torch.view_as_real(pairs).flatten(-2)], dim=-1)


def exact_attention(q, lists, *, sink=None, scale=512**-0.5, eps=None, rope=None, positions=None):
    """`lists` holds, for each cache, its values as stored (S, 512), the slots, and the lengths or None."""
    keys, present = [], []
    for stored, slots, lengths in lists:
        exists = (slots >= 0) & (slots < len(stored))
        if lengths is not None:
            exists &= torch.arange(slots.shape[1], device=q.device) < lengths[:, None]
        keys.append(torch.where(exists[..., None], stored[slots * exists], 0))
        present.append(exists)
    keys, present = torch.cat(keys, dim=1), torch.cat(present, dim=1)
    logits = exact_transform(q, eps=eps, rope=rope, positions=positions) @ keys.mT * scale
    logits = logits.masked_fill(~present[:, None], -torch.inf)
    total = logits.logsumexp(-1, keepdim=True)
    if sink is not None:
        total = torch.logaddexp(total, sink.double()[:, None])
    weights = torch.where(present[:, None], (logits - total).exp(), 0)
    return exact_transform(weights @ keys, rope=rope, positions=positions, back=True)


def hadamard_matrix(device):
    """Sylvester's: entry (i, j) is negative where i and j share an odd number of bits."""
    signs = [[(-1) ** (i & j).bit_count() for j in range(128)] for i in range(128)]
    return torch.tensor(signs, dtype=torch.float64, device=device) / 128**0.5


def exact_entries(projected, ape):
    """The compressor's entries for a whole request, from position 0."""
    (ratio, channels), count = ape.shape, len(projected) // len(ape)
    values, gates = projected[: count * ratio].double().view(count, ratio, 2, channels).unbind(2)
    gates = gates + ape.double()
    if ratio == 4:
        half, pad = channels // 2, torch.nn.functional.pad
        values = torch.cat([pad(values[..., :half], (0, 0, 0, 0, 1, 0))[:-1], values[..., half:]], dim=1)
        gates = torch.cat([pad(gates[..., :half], (0, 0, 0, 0, 1, 0), value=-torch.inf)[:-1], gates[..., half:]], dim=1)
    return (values * gates.softmax(dim=1)).sum(dim=1)
