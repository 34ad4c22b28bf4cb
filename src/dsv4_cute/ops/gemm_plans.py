"""Which tile plan a grouped GEMM gets. The host knows only the shapes, so the rules assume an even load;
any plan is right for any offsets.
"""

import functools
from typing import Any, NamedTuple

from dsv4_cute.jit import Gpu, KernelSpec, kernel_spec
from dsv4_cute.kernels.common.gemm.tiling import Tiling


class Plan(NamedTuple):
    spec: KernelSpec
    tiling: Tiling


def _eights(last: int, first: int = 8) -> tuple[int, ...]:
    return tuple(range(first, last + 1, 8))


def _shape(name: str, fp8: bool, wgmma: bool) -> dict[str, Any]:
    """Slabs, K splits, warpgroups and widths (kernels/common/gemm/tiling.py) of a plan."""
    if name == "split":  # too few tiles to fill the GPU: one slab a block, and each warpgroup takes a quarter of K
        return {"slabs": 1, "splits": 4, "groups": 4, "widths": (8, 16) if wgmma else (8,)}
    if name == "narrow":  # bound by memory: four warpgroups hide each other's decoding
        return {"slabs": 4, "splits": 1, "groups": 4, "widths": _eights(32)}
    if not wgmma:
        return {"slabs": 4, "splits": 1, "groups": 2, "widths": (16, 32, 48, 64)}
    if name == "medium":
        return {"slabs": 4, "splits": 1, "groups": 2 if fp8 else 4, "widths": _eights(96)}
    # Bound by the tensor cores: as many rows for each decoded weight as the registers hold.
    return {"slabs": 2, "splits": 1, "groups": 2, "widths": (32, 64, 96, *range(128, 257, 16))}


PLAN_NAMES = ("split", "narrow", "medium", "wide")


@functools.cache
def named_plan(name: str, layout: str, quantize_out: bool, shared_bytes: int, wgmma: bool) -> Plan:
    settings = _shape(name, layout == "mxfp4_fp8", wgmma)
    settings |= {"layout": layout, "quantize_out": quantize_out, "shared_kib": shared_bytes // 1024}
    kernel = "sm90.grouped_gemm.GroupedGemm" if wgmma else "portable.grouped_gemm.GroupedGemm"
    return Plan(kernel_spec(kernel, **settings), Tiling(**settings))


@functools.lru_cache(maxsize=4096)
def choose_plan(
    gpu: Gpu, wgmma: bool, layout: str, quantize_out: bool, experts: int, slabs: int, steps: int, rows: int
) -> tuple[KernelSpec, int]:
    """The kernel and its number of blocks, for about `rows` live rows."""
    plan = functools.partial(
        named_plan, layout=layout, quantize_out=quantize_out, shared_bytes=gpu.shared_bytes, wgmma=wgmma
    )
    busy_experts = max(1, min(experts, rows))
    rows_each = rows / busy_experts
    chosen = plan("narrow")
    if rows_each > 0.8 * plan("medium").tiling.width:
        chosen = plan("wide")
    elif rows_each > 0.7 * chosen.tiling.width:
        chosen = plan("medium")
    elif steps >= 8 and rows_each <= (plan("split").tiling.width if busy_experts * slabs < 8 * gpu.sms else 4):
        chosen = plan("split")
    return chosen.spec, count_blocks(gpu, chosen.tiling)


def count_blocks(gpu: Gpu, tiling: Tiling) -> int:
    """As many as can run at once. A cluster cannot span two processing clusters, which may each strand two SMs."""
    sms = gpu.sms - 12 if tiling.cluster > 2 else gpu.sms
    return max(1, sms // tiling.cluster) * tiling.cluster
