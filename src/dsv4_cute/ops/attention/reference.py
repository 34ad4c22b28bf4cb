"""The cache and sparse attention in plain torch. `pages` is a paged cache as (pages, bytes of a page)."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from dsv4_cute.kernels.attention.geometry import (
    ENTRY_BYTES,
    FP8_DIM,
    FP8_GROUPS,
    GROUP,
    SCALE_BYTES,
    VALUE_BYTES,
)
from dsv4_cute.ops.common.transform import Transform
from dsv4_cute.ops.quantize.reference import decode_e8m0, quantize_fp8


class Source(NamedTuple):
    """A cache, as pages or as a bf16 matrix, and each query's slots in it."""

    cache: torch.Tensor
    slots: torch.Tensor
    lengths: torch.Tensor | None

    @property
    def page_entries(self) -> int:
        """0 for a matrix."""
        return self.cache.shape[1] // ENTRY_BYTES if self.cache.dtype == torch.uint8 else 0

    @property
    def entries(self) -> int:
        return self.cache.shape[0] * (self.page_entries or 1)


def _parts(pages: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Views of the values and of the scales, each (pages, P, bytes)."""
    entries = pages.shape[1] // ENTRY_BYTES
    values, scales = pages.split([entries * VALUE_BYTES, entries * SCALE_BYTES], dim=1)
    return values.unflatten(1, (entries, -1)), scales.unflatten(1, (entries, -1))


def store_kv(pages: torch.Tensor, kv: torch.Tensor, slots: torch.Tensor, transform: Transform) -> None:
    values, scales = _parts(pages)
    entries = values.shape[1]
    kept = (slots >= 0) & (slots < len(pages) * entries)
    rows, at = transform.of_rows(kept).apply(kv[kept]), (slots[kept] // entries, slots[kept] % entries)
    quantized = quantize_fp8(rows[:, :FP8_DIM], GROUP, power_of_two=True)
    turned = rows[:, FP8_DIM:].to(torch.bfloat16, memory_format=torch.contiguous_format)
    values[at] = torch.cat([quantized.values.view(torch.uint8), turned.view(torch.uint8)], dim=1)
    exponents = (quantized.scales.view(torch.int32) >> 23).to(torch.uint8)
    scales[at] = torch.nn.functional.pad(exponents, (0, SCALE_BYTES - FP8_GROUPS))


def read_entries(pages: torch.Tensor, slots: torch.Tensor) -> torch.Tensor:
    """The values at slots that are in range, as float64."""
    values, scales = _parts(pages)
    at = slots // values.shape[1], slots % values.shape[1]
    rows = values[at]
    groups = rows[:, :FP8_DIM].view(torch.float8_e4m3fn).double().unflatten(1, (FP8_GROUPS, GROUP))
    scaled = groups * decode_e8m0(scales[at][:, :FP8_GROUPS, None])
    return torch.cat([scaled.flatten(1), rows[:, FP8_DIM:].view(torch.bfloat16).double()], dim=1)


def _entries_of(source: Source, token: int) -> torch.Tensor:
    slots = source.slots[token] if source.lengths is None else source.slots[token, : max(int(source.lengths[token]), 0)]
    slots = slots[(slots >= 0) & (slots < source.entries)]
    return read_entries(source.cache, slots) if source.page_entries else source.cache[slots].double()


def sparse_attention(
    q: torch.Tensor,
    sources: Sequence[Source],
    sink: torch.Tensor | None,
    scale: float,
    transform: Transform,
    out: torch.Tensor,
) -> None:
    """A query at a time, so that its bits depend on no other, and in float64, so that large logits lose nothing."""
    sinks = q.new_full((q.shape[1], 1), -torch.inf, dtype=torch.float64) if sink is None else sink.double()[:, None]
    for token in range(len(q)):
        entries = [_entries_of(source, token) for source in sources]
        if not any(map(len, entries)):
            out[token] = 0
            continue
        keys, own = torch.cat(entries), transform.of_rows(slice(token, token + 1))
        logits = own.apply(q[token : token + 1].double())[0] @ keys.T * scale
        weights = torch.cat([logits, sinks.clamp(max=1e300)], dim=1).softmax(dim=1)[:, :-1]
        out[token] = own.turn((weights @ keys)[None], back=True)[0]
