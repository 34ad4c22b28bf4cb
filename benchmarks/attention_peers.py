"""FlashMLA (sgl-flash-mla 1.0.0), and SGLang's kernels around it (sglang 0.5.16), called as the servers call them.

Planning calls are made outside what is timed: a server makes them once for all layers.
"""

from collections.abc import Callable

import torch

from benchmarks.sglang_kernels import sglang_kernels

Call = Callable[[], torch.Tensor]
FEWEST_HEADS = 64  # that FlashMLA takes: the servers pad to it
SCALE, EPS = 512**-0.5, 1e-6


def as_complex(rope: torch.Tensor) -> torch.Tensor:
    return torch.complex(rope[:, :32], rope[:, 32:])


def padded(x: torch.Tensor, axis: int) -> torch.Tensor:
    """With zeros for the heads that FlashMLA needs besides."""
    shape = list(x.shape)
    shape[axis] = max(0, FEWEST_HEADS - shape[axis])
    return torch.cat([x, x.new_zeros(shape)], dim=axis)


def decoder(caches: list[torch.Tensor], lengths: list[torch.Tensor], sink: torch.Tensor) -> Callable[..., torch.Tensor]:
    """A function of padded queries and both lists of slots. Its first call plans."""
    import flash_mla

    options = {"k_cache": caches[0], "extra_k_cache": caches[1], "attn_sink": padded(sink, 0), "softmax_scale": SCALE}
    options |= {"topk_length": lengths[0], "extra_topk_length": lengths[1], "head_dim_v": 512, "block_table": None}
    options |= {"cache_seqlens": None, "is_fp8_kvcache": True, "use_legacy": True}
    options["tile_scheduler_metadata"] = flash_mla.get_mla_metadata()[0]

    def decode(q: torch.Tensor, slots: torch.Tensor, extra_slots: torch.Tensor) -> torch.Tensor:
        lists = {"indices": slots[:, None], "extra_indices_in_kvcache": extra_slots[:, None]}
        return flash_mla.flash_mla_with_kvcache(q=q[:, None], **lists, **options)[0][:, 0]

    return decode


def prefiller(entries: torch.Tensor, slots: torch.Tensor, sink: torch.Tensor) -> Callable[..., torch.Tensor]:
    """A function of padded queries. The servers first widen both caches into `entries`, which is not timed."""
    import flash_mla

    options = {"attn_sink": padded(sink, 0), "topk_length": torch.full_like(slots[:, 0], slots.shape[1])}
    return lambda q: flash_mla.flash_mla_sparse_fwd(
        q, entries[:, None], slots[:, None], SCALE, use_legacy=True, **options
    )[0]


def between_turns(
    attend: Callable[[torch.Tensor], torch.Tensor],
    q: torch.Tensor,
    staged: torch.Tensor,
    turns: torch.Tensor,
    positions: torch.Tensor,
) -> torch.Tensor:
    """Norm and turn q into the padded `staged`, attend, and turn the result back."""
    heads, kernels = q.shape[1], sglang_kernels("dsv4.elementwise")
    kernels.fused_q_norm_rope(q, staged[:, :heads], EPS, turns, positions)
    result = attend(staged)[:, :heads]
    kernels.fused_rope_inplace(result[..., 448:], None, turns, positions, True)
    return result


def compressor(ratio: int, width: int, tokens: int, decode: bool, turns: torch.Tensor) -> Callable[..., None]:
    """A function of projected rows, a state (requests x w, ratio, 2 w d) and a cache: pool, norm, turn and store."""
    kernels, device = sglang_kernels("dsv4.compress"), turns.device
    rows = torch.arange(tokens, device=device)
    if decode:
        plan = kernels.CompressorDecodePlan.generate_legacy(ratio, rows, 8192 + rows)
    else:
        lengths = torch.tensor([8192]), torch.tensor([tokens])
        plan = kernels.CompressorPrefillPlan.generate_legacy(ratio, rows[:1], *lengths, tokens, device)
    ape, weight = torch.randn(8 if ratio == 4 else ratio, width, device=device), torch.randn(width, device=device)
    options = {"norm_weight": weight, "norm_eps": EPS, "freq_cis": turns, "out_loc": rows, "page_size": 256 // ratio}

    def compress(projected: torch.Tensor, state: torch.Tensor, pages: torch.Tensor) -> None:
        pooled = kernels.compress_forward(state, projected, ape, plan, head_dim=width, compress_ratio=ratio)
        kernels.compress_norm_rope_store(pooled, plan, kvcache=pages, **options)

    return compress


def whole_pages(cache: torch.Tensor) -> torch.Tensor:
    """A cache as SGLang passes it: (pages, bytes), with the padding."""
    return cache.as_strided((len(cache), cache.stride(0)), (cache.stride(0), 1))
