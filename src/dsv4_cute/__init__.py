"""CuTe-DSL kernels for serving DeepSeek-V4.

The names in `__all__`, `dsv4_cute.compat` and `dsv4_cute.integrations` are public. Every other module is private.
"""

from dsv4_cute.checkpoints.load import load_experts
from dsv4_cute.formats.experts import Experts
from dsv4_cute.formats.fp8_weight import Fp8Weight
from dsv4_cute.formats.packed import PackedWeights, pack_weights
from dsv4_cute.formats.swiglu import SwiGLU
from dsv4_cute.formats.tensors import Fp8Tensor, Mxfp4Tensor, Nvfp4Tensor
from dsv4_cute.ops.attention.api import sparse_attention
from dsv4_cute.ops.attention.cache import store_kv
from dsv4_cute.ops.attention.rope import norm_rope, rope_table
from dsv4_cute.ops.compressor.api import compress_kv
from dsv4_cute.ops.grouped_gemm.api import run_grouped_gemm
from dsv4_cute.ops.indexer.dense import indexer_scores, indexer_topk
from dsv4_cute.ops.indexer.paged import paged_indexer_topk, store_indexer_keys
from dsv4_cute.ops.indexer.queries import indexer_queries
from dsv4_cute.ops.linear.api import fp8_gemv, fp8_linear, quantize_fp8_weight
from dsv4_cute.ops.mhc.api import mhc_head, mhc_post, mhc_post_pre, mhc_pre, mhc_rmsnorm_quantize_nvfp4
from dsv4_cute.ops.moe.api import moe_workspace_bytes, run_moe
from dsv4_cute.ops.moe.layer import MoeLayer
from dsv4_cute.ops.moe.masked import run_moe_masked
from dsv4_cute.ops.quantize import dequantize as _dequantize  # noqa: F401 (gives the tensor types their dequantize method)
from dsv4_cute.ops.quantize.api import quantize_fp8, quantize_mxfp4, quantize_nvfp4
from dsv4_cute.ops.quantize.swizzle import swizzle_scales, unswizzle_scales
from dsv4_cute.ops.router.api import route_tokens
from dsv4_cute.ops.topk.api import topk_indices
from dsv4_cute.warming.warm import warmup

__version__ = "0.2.0"  # pyproject.toml reads it from here

__all__: list[str] = [
    "Experts",
    "Fp8Tensor",
    "Fp8Weight",
    "MoeLayer",
    "Mxfp4Tensor",
    "Nvfp4Tensor",
    "PackedWeights",
    "SwiGLU",
    "compress_kv",
    "fp8_gemv",
    "fp8_linear",
    "indexer_queries",
    "indexer_scores",
    "indexer_topk",
    "load_experts",
    "mhc_head",
    "mhc_post",
    "mhc_post_pre",
    "mhc_pre",
    "mhc_rmsnorm_quantize_nvfp4",
    "moe_workspace_bytes",
    "norm_rope",
    "pack_weights",
    "paged_indexer_topk",
    "quantize_fp8",
    "quantize_fp8_weight",
    "quantize_mxfp4",
    "quantize_nvfp4",
    "rope_table",
    "route_tokens",
    "run_grouped_gemm",
    "run_moe",
    "run_moe_masked",
    "sparse_attention",
    "store_indexer_keys",
    "store_kv",
    "swizzle_scales",
    "topk_indices",
    "unswizzle_scales",
    "warmup",
]
