"""Which tile plan a grouped GEMM gets. The host knows only the shapes, so the rules assume an even load;
any plan is right for any offsets.
"""

import functools
import math
from typing import Any, NamedTuple

from dsv4_cute.jit import Gpu, KernelSpec, kernel_spec
from dsv4_cute.kernels.grouped_gemm.tiling import Tiling


class Plan(NamedTuple):
    spec: KernelSpec
    tiling: Tiling


def _eights(last: int) -> tuple[int, ...]:
    return tuple(range(8, last + 1, 8))


def _shapes(fp8: bool, wgmma: bool) -> dict[str, dict[str, Any]]:
    """The plans, by rising load, as arguments of `Tiling`. Past 4 or 5 stages in flight, memory gets slower."""
    shapes: dict[str, dict[str, Any]] = {
        # Too few tiles to fill the GPU: one slab a block, and each warpgroup takes a quarter of K.
        "split_k": {"slabs": 1, "splits": 4, "warpgroups": 4, "widths": (8, 16) if wgmma else (8,), "max_stages": 5},
        # Bound by memory: four warpgroups hide each other's decoding.
        "n32": {"slabs": 4, "warpgroups": 4, "widths": _eights(32), "max_stages": 4},
    }
    if not wgmma:
        shapes["n32"]["warpgroups"] = 2 if fp8 else 4  # FP8 on mma.sync needs more registers than four can have
        return shapes | {"n64": {"slabs": 4, "warpgroups": 2, "widths": (16, 32, 48, 64)}}
    shapes["n96"] = {"slabs": 4, "warpgroups": 2 if fp8 else 4, "widths": _eights(96)}
    if not fp8:
        shapes["n144"] = {"slabs": 4, "warpgroups": 2, "widths": (32, *range(64, 145, 16))}
    # Bound by the tensor cores: as many rows for each decoded weight as the registers hold.
    return shapes | {"n256": {"slabs": 2, "warpgroups": 2, "widths": (32, 64, 96, *range(128, 257, 16))}}


@functools.cache
def plans_for(layout: str, quantize_out: bool, shared_bytes: int, wgmma: bool) -> dict[str, Plan]:
    kernel = "grouped_gemm.sm90.GroupedGemm" if wgmma else "grouped_gemm.portable.GroupedGemm"
    common: dict[str, Any] = {"layout": layout, "quantize_out": quantize_out, "shared_kib": shared_bytes // 1024}
    common |= {"splits": 1, "max_stages": 6}
    shapes = _shapes(layout == "mxfp4_fp8", wgmma)
    settings = {name: common | shape for name, shape in shapes.items()}
    return {name: Plan(kernel_spec(kernel, **each), Tiling(**each)) for name, each in settings.items()}


def brief_plan(layout: str, shared_bytes: int) -> Plan:
    """For bf16 launches so short that latency counts: there mma.sync beats wgmma on Hopper too."""
    return plans_for(layout, False, shared_bytes, False)["split_k"]


@functools.lru_cache(maxsize=4096)
def choose_plan(
    gpu: Gpu, wgmma: bool, layout: str, quantize_out: bool, experts: int, slabs: int, k_tiles: int, rows: int
) -> tuple[KernelSpec, int]:
    """The kernel and its number of blocks, for about `rows` live rows."""
    split, *others = plans_for(layout, quantize_out, gpu.shared_bytes, wgmma).values()
    busy_experts = max(1, min(experts, rows))
    rows_each = rows / busy_experts
    if layout != "mxfp4_fp8" and 8 <= k_tiles <= 32 and rows_each <= 2 and busy_experts * slabs <= 3 * gpu.sms:
        chosen = brief_plan(layout, gpu.shared_bytes)
    elif k_tiles >= 8 and rows_each <= (split.tiling.width if busy_experts * slabs < 8 * gpu.sms else 4):
        chosen = split
    else:
        # The narrowest plan that decodes the weights least often, for an expert that is fuller than most.
        full = rows_each + (1.5 * math.sqrt(rows_each) if experts > 1 else 0)
        if busy_experts * slabs <= gpu.sms:  # each slab can have a block, unless a warpgroup takes two
            others.sort(key=lambda plan: plan.tiling.slabs_per_warpgroup)
        chosen = min(others, key=lambda plan: math.ceil(full / plan.tiling.width))
    return chosen.spec, count_blocks(gpu, chosen.tiling)


def count_blocks(gpu: Gpu, tiling: Tiling) -> int:
    """As many as can run at once. A cluster cannot span two processing clusters, which may each strand two SMs."""
    sms = gpu.sms - 12 if tiling.cluster > 2 else gpu.sms
    return max(1, sms // tiling.cluster) * tiling.cluster
