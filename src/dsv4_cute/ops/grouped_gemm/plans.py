"""Which tile plan a grouped GEMM gets.

The host knows only the shapes, so the rules assume an even load. Any plan is right for any offsets.
"""

import functools
import math
from typing import Any, NamedTuple

from dsv4_cute.jit import Gpu, KernelSpec, kernel_spec
from dsv4_cute.kernels.grouped_gemm.tiling import Tiling

_FAST_MEMORY = 32e9  # bytes a second for each SM. H100 has 25e9, and H200 36e9


class Form(NamedTuple):
    """What a GEMM multiplies and writes. These are settings of `Tiling`, which explains them."""

    layout: str
    quantize_out: bool = False
    row_scale: bool = False


class Plan(NamedTuple):
    spec: KernelSpec
    tiling: Tiling


def _eights(last: int) -> tuple[int, ...]:
    return tuple(range(8, last + 1, 8))


def _shapes(form: Form, wgmma: bool) -> dict[str, dict[str, Any]]:
    """The plans, as arguments of `Tiling`. Those that do not split K are named for their widest tile, and rise in that.

    Past 4 or 5 stages in flight, H100's memory gets slower.
    """
    fp8 = form.layout == "mxfp4_fp8"
    group_scales = fp8 and not form.row_scale  # their partial sums take registers
    shapes: dict[str, dict[str, Any]] = {
        # Too few tiles to fill the GPU: one slab a block, and each warpgroup takes a quarter of K.
        "split_k": {"slabs": 1, "splits": 4, "warpgroups": 4, "widths": (8, 16) if wgmma else (8,), "max_stages": 5},
        # Bound by memory: four warpgroups hide each other's decoding.
        "n32": {"slabs": 4, "warpgroups": 4, "widths": _eights(32), "max_stages": 4},
    }
    if not wgmma:
        shapes["n32"]["warpgroups"] = 2 if fp8 else 4  # FP8 on mma.sync needs more registers than four can have
        return shapes | {"n64": {"slabs": 4, "warpgroups": 2, "widths": (16, 32, 48, 64)}}
    if not form.quantize_out:  # whose clusters have another job
        shapes["paired"] = shapes["split_k"] | {"paired": True}
    if group_scales:  # for fast memory, which needs more in flight, and which their decoding barely keeps up with
        shapes |= {
            f"deep_{name}": shapes[name] | {"max_stages": 9, "dot_products": True} for name in ("split_k", "n32")
        }
    shapes["n96"] = {"slabs": 4, "warpgroups": 2 if group_scales else 4, "widths": _eights(96)}
    if not group_scales:
        width = 160 if fp8 else 144
        shapes[f"n{width}"] = {"slabs": 4, "warpgroups": 2, "widths": (32, *range(64, width + 1, 16))}
    # Bound by the tensor cores: as many rows for each decoded weight as the registers hold.
    return shapes | {"n256": {"slabs": 2, "warpgroups": 2, "widths": (32, 64, 96, *range(128, 257, 16))}}


@functools.cache
def plans_for(form: Form, shared_bytes: int, wgmma: bool) -> dict[str, Plan]:
    kernel = "grouped_gemm.sm90.GroupedGemm" if wgmma else "grouped_gemm.portable.GroupedGemm"
    common: dict[str, Any] = {"layout": form.layout, "quantize_out": form.quantize_out}
    common |= {"shared_kib": shared_bytes // 1024, "splits": 1, "max_stages": 6}
    if form.row_scale:  # left out otherwise, so that the other kernels keep their released settings
        common["row_scale"] = True
    settings = {name: common | shape for name, shape in _shapes(form, wgmma).items()}
    return {name: Plan(kernel_spec(kernel, **each), Tiling(**each)) for name, each in settings.items()}


def brief_plan(layout: str, shared_bytes: int) -> Plan:
    """For bf16 launches so short that latency counts: there mma.sync beats wgmma on Hopper too."""
    return plans_for(Form(layout), shared_bytes, False)["split_k"]


@functools.lru_cache(maxsize=4096)
def choose_plan(
    gpu: Gpu, wgmma: bool, form: Form, experts: int, slabs: int, k_tiles: int, rows: int, invariant: bool = False
) -> Plan:
    """For about `rows` live rows. `invariant` keeps to the plans that do not split K, which all give the same bits."""
    plans = plans_for(form, gpu.shared_bytes, wgmma)
    prefix = "deep_" if gpu.memory_rate > _FAST_MEMORY * gpu.sms else ""
    plans = {name: plans.get(prefix + name, plan) for name, plan in plans.items() if not name.startswith("deep_")}
    split_k, others = plans["split_k"], [plan for plan in plans.values() if plan.tiling.splits == 1]
    busy_experts = max(1, min(experts, rows))
    rows_each = rows / busy_experts
    split_tiles = busy_experts * slabs
    may_split, is_brief = k_tiles >= 8 and not invariant, k_tiles <= 32 and rows_each <= 2
    if may_split and is_brief and form.layout != "mxfp4_fp8" and split_tiles <= 3 * gpu.sms:
        return brief_plan(form.layout, gpu.shared_bytes)
    few_waves = split_tiles < 8 * gpu.sms
    if may_split and rows_each <= (split_k.tiling.width if few_waves else 4):
        # Clusters are slower to start, so they pay only where the last wave would leave half of the SMs idle.
        return plans.get("paired", split_k) if few_waves and 0 < split_tiles % gpu.sms <= gpu.sms // 2 else split_k
    # The narrowest plan that decodes the weights least often, for an expert that is fuller than most.
    full = rows_each + (1.25 * math.sqrt(rows_each) if experts > 1 else 0)
    if split_tiles <= gpu.sms:  # each slab can have a block, unless a warpgroup takes two
        others.sort(key=lambda plan: plan.tiling.slabs_per_warpgroup)
    return min(others, key=lambda plan: math.ceil(full / plan.tiling.width))
