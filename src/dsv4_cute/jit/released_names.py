"""What kernels were called in earlier releases. Errors print those names in commands, which users keep in scripts."""

from typing import Any

_KERNELS = {
    "portable.dequantize": "quantize.dequantize",
    "portable.expert_scales": "quantize.expert_scales",
    "portable.fp4_rows": "fp4_gemm.arrange_rows",
    "portable.fp8_gemv": "linear.gemv",
    "portable.grouped_gemm": "grouped_gemm.portable",
    "portable.indexer_carry": "indexer.carry",
    "portable.indexer_mask": "indexer.mask",
    "portable.indexer_scores": "indexer.scores",
    "portable.indexer_store": "indexer.store",
    "portable.mhc_mix": "mhc.mix",
    "portable.mhc_post": "mhc.post",
    "portable.mhc_project": "mhc.project",
    "portable.moe_direct": "moe.small_batch",
    "portable.moe_route": "moe.permute",
    "portable.moe_sum": "moe.combine",
    "portable.quantize_blocks": "quantize.blocks",
    "portable.quantize_fp8_weight": "linear.quantize_weight",
    "portable.quantize_rows": "quantize.rows",
    "portable.swizzle": "quantize.swizzle",
    "portable.topk": "topk.select",
    "portable.topk_sort": "topk.sort",
    "sm100.fp4_gemm": "fp4_gemm.sm100",
    "sm90.fp4_gemm_emulated": "fp4_gemm.emulated_sm90",
    "sm90.grouped_gemm": "grouped_gemm.sm90",
    "sm90.indexer_scores": "indexer.scores_sm90",
}
_CLASSES = {"Route": "Permute", "WeightedSum": "Combine"}
_SETTINGS = {"groups": "warpgroups", "most_stages": "max_stages"}


def current_names(kernel: str, settings: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    """A kernel's name and settings as they are spelt today. Today's spelling passes unchanged."""
    module, _, name = kernel.rpartition(".")
    if module not in _KERNELS:
        return kernel, settings
    renamed = {_SETTINGS.get(setting, setting): value for setting, value in settings.items()}
    return f"{_KERNELS[module]}.{_CLASSES.get(name, name)}", renamed
