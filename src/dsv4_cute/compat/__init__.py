"""The `dsv4.ops` functions of deepseek-v4-nvfp4-kernel, under the same names, as adapters over this library."""

from dsv4_cute.compat._gemm import (
    cutlass_nvfp4_blockscaled_gemm,
    run_fused_swiglu_grouped_gemm,
    run_nvfp4_grouped_gemm,
    warmup_compilation,
    warmup_fused_swiglu_compilation,
)
from dsv4_cute.compat._indexer import indexer_fp8_score_topk
from dsv4_cute.compat._layouts import (
    assemble_scales_2d_side,
    assemble_scales_3d_side,
    ceil_div,
    deinterleave_l1_weights,
    interleave_l1_weights,
    make_b_k_major,
    pad_and_swizzle_single,
)
from dsv4_cute.compat._quantizers import (
    E2M1_MAGNITUDES,
    SF_VEC_SIZE,
    QuantizedActivation,
    dequantize_nvfp4,
    mhc_rmsnorm_quantize_nvfp4,
    quantize_activation_nvfp4,
    quantize_nvfp4_gpu_fused,
    quantize_to_e2m1,
    quantize_to_nvfp4,
)
from dsv4_cute.compat._weights import forget_weights

__all__ = [
    "E2M1_MAGNITUDES",
    "SF_VEC_SIZE",
    "QuantizedActivation",
    "assemble_scales_2d_side",
    "assemble_scales_3d_side",
    "ceil_div",
    "cutlass_nvfp4_blockscaled_gemm",
    "deinterleave_l1_weights",
    "dequantize_nvfp4",
    "forget_weights",
    "indexer_fp8_score_topk",
    "interleave_l1_weights",
    "make_b_k_major",
    "mhc_rmsnorm_quantize_nvfp4",
    "pad_and_swizzle_single",
    "quantize_activation_nvfp4",
    "quantize_nvfp4_gpu_fused",
    "quantize_to_e2m1",
    "quantize_to_nvfp4",
    "run_fused_swiglu_grouped_gemm",
    "run_nvfp4_grouped_gemm",
    "warmup_compilation",
    "warmup_fused_swiglu_compilation",
]
