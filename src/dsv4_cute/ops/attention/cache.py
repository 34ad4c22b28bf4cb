"""The paged FP8 cache of vLLM, SGLang and FlashMLA."""

import torch

from dsv4_cute import jit
from dsv4_cute.checks import INDEX_TYPES, check_tensor
from dsv4_cute.jit import kernel_spec
from dsv4_cute.kernels.attention.geometry import ENTRY_BYTES, HEAD_DIM
from dsv4_cute.ops.attention import reference
from dsv4_cute.ops.common.custom_op import opaque
from dsv4_cute.ops.common.operands import aligned_rows, dense_vector, typed_address, write_back
from dsv4_cute.ops.common.rows import check_matrix_size
from dsv4_cute.ops.common.transform import Transform, check_norm, check_rope

STORE_KV = kernel_spec("attention.store.StoreKv")
MAX_SLOTS = 2**31 - 1
MAX_PAGE_ENTRIES = 2**20


def store_kv(
    cache: torch.Tensor,
    kv: torch.Tensor,
    slots: torch.Tensor,
    *,
    eps: float | None = None,
    weight: torch.Tensor | None = None,
    rope: torch.Tensor | None = None,
    positions: torch.Tensor | None = None,
) -> None:
    """Write bf16 entries (T, 512) to a cache (pages, P, 1, 584), entry t at slots[t] = page x P + its place there.

    The keywords are those of `norm_rope`. A slot out of range is skipped. The others must differ from each other.
    """
    check_paged_cache("cache", cache, None)
    check_tensor("kv", kv, (torch.bfloat16,), ("T", HEAD_DIM), cache.device)
    check_matrix_size("kv", kv.shape)
    check_tensor("slots", slots, INDEX_TYPES, (kv.shape[0],), cache.device)
    eps = check_norm(kv, eps, weight)
    check_rope(kv, rope, positions)
    _store_kv(cache, kv, slots, eps, weight, rope, positions)


def check_paged_cache(name: str, cache: torch.Tensor, device: torch.device | None) -> None:
    check_tensor(name, cache, (torch.uint8,), ("pages", "P", 1, ENTRY_BYTES), device)
    if cache.shape[0] * cache.shape[1] > MAX_SLOTS or cache.shape[1] > MAX_PAGE_ENTRIES:
        limits = f"{MAX_SLOTS} slots, in pages of at most {MAX_PAGE_ENTRIES}"
        raise ValueError(f"{name} may have at most {limits}, but has shape {tuple(cache.shape)}")


def pages_of(cache: torch.Tensor) -> torch.Tensor:
    """The cache as (pages, bytes of a page). A copy only if a page is scattered, or off a multiple of 16 bytes."""
    return aligned_rows(cache.flatten(1))


@opaque("store_kv", mutates=("cache",))
def _store_kv(
    cache: torch.Tensor,
    kv: torch.Tensor,
    slots: torch.Tensor,
    eps: float,
    weight: torch.Tensor | None,
    rope: torch.Tensor | None,
    positions: torch.Tensor | None,
) -> None:
    if kv.numel() == 0 or cache.numel() == 0:
        return
    pages, transform = pages_of(cache), Transform(eps, weight, rope, positions)
    if cache.is_cpu:
        reference.store_kv(pages, kv, slots, transform)
    else:
        transform, dense_slots = transform.for_kernel(), dense_vector(slots)
        jit.launch(
            STORE_KV,
            cache.device,
            pages=pages,
            page_entries=cache.shape[1],
            kv=aligned_rows(kv),
            slots=typed_address(dense_slots),
            norm=transform.norm_argument(),
            rope=transform.rope_argument(),
        )
    write_back(cache, pages)
