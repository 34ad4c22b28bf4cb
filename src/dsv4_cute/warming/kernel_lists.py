"""Every kernel that a model, or one set of weights, may launch. Each operation lists its own; this joins them."""

import torch

from dsv4_cute.checkpoints.shards import shard_columns
from dsv4_cute.formats.experts import Experts
from dsv4_cute.formats.packed import LAYOUTS, PackedWeights
from dsv4_cute.jit import KernelSpec
from dsv4_cute.ops.dequantize import dequantize_kernels
from dsv4_cute.ops.expert_scales import expert_scales_kernels
from dsv4_cute.ops.fp8_gemv import fp8_gemv_kernels, quantize_fp8_weight_kernels
from dsv4_cute.ops.grouped_gemm import grouped_gemm_kernels
from dsv4_cute.ops.indexer import indexer_kernels
from dsv4_cute.ops.mhc import mhc_kernels
from dsv4_cute.ops.moe import moe_kernels
from dsv4_cute.ops.paged_indexer import paged_indexer_kernels
from dsv4_cute.ops.quantize import quantize_fp8_kernels, quantize_mxfp4_kernels, quantize_nvfp4_kernels
from dsv4_cute.ops.swizzle import swizzle_kernels
from dsv4_cute.warming.manifest import INDEXER_HEADS, ExpertShapes, Manifest

FLOAT_TYPES = (torch.bfloat16, torch.float16, torch.float32)
NVFP4_SCALES = ("row", "tensor", "number", "given")


def model_kernels(
    model: Manifest, arch: str, *, compute: str | None = None, tp: int = 1, max_tokens: int = 8192
) -> set[KernelSpec]:
    """For every rank of `tp`, since ranks share a cache."""
    specs = _format_kernels(arch, model.hidden)
    if model.experts:
        specs |= _expert_kernels(arch, model.hidden, model.experts, compute, tp, max_tokens)
    if model.streams:
        specs |= mhc_kernels(arch, model.streams)
    if model.indexer:
        # Hosts either repeat the indexer on each rank or share out its heads.
        for heads in {model.indexer.heads, model.indexer.heads // tp}.intersection(INDEXER_HEADS):
            specs |= indexer_kernels(arch, heads, max_tokens) | paged_indexer_kernels(arch, heads, max_tokens)
    if model.vocabulary:
        specs |= quantize_fp8_weight_kernels(arch)
        # The head, whole or shared out; and the model's other FP8 projections, which are about as wide as it.
        for outputs in model.vocabulary, model.vocabulary // tp, -(-model.vocabulary // tp), model.hidden:
            specs |= fp8_gemv_kernels(arch, outputs, max_tokens)
    return specs


def weight_kernels(weights: PackedWeights | Experts, arch: str, max_tokens: int) -> set[KernelSpec]:
    if isinstance(weights, PackedWeights):
        return grouped_gemm_kernels(arch, weights._format, weights.compute, weights._sizes[2])
    layer = moe_kernels(arch, weights.down._format, weights.compute, max_tokens)
    return layer | weight_kernels(weights.gate_up, arch, max_tokens) | weight_kernels(weights.down, arch, max_tokens)


def expert_modes(experts: ExpertShapes, compute: str | None) -> list[tuple[str, str]]:
    """The pairs of weight format and arithmetic to warm."""
    possible = [(format, mode) for format, mode in LAYOUTS if format in experts.formats]
    chosen = [(format, mode) for format, mode in possible if mode == compute or (compute is None and mode != "fp4")]
    if not chosen:
        modes = " or ".join(sorted({repr(mode) for _, mode in possible}))
        raise ValueError(f"compute must be {modes} for {' and '.join(experts.formats)} experts, but is {compute!r}")
    return chosen


def _format_kernels(arch: str, hidden: int) -> set[KernelSpec]:
    specs = swizzle_kernels(arch)
    for dtype in FLOAT_TYPES:
        specs = specs.union(
            *(quantize_nvfp4_kernels(arch, scale, dtype) for scale in NVFP4_SCALES),
            quantize_mxfp4_kernels(arch, dtype),
            quantize_fp8_kernels(arch, hidden, dtype=dtype),
            quantize_fp8_kernels(arch, hidden, group=None, dtype=dtype),
            *(dequantize_kernels(arch, source, dtype) for source in ("nvfp4", "mxfp4", "fp8")),
        )
    return specs


def _expert_kernels(
    arch: str, hidden: int, experts: ExpertShapes, compute: str | None, tp: int, max_tokens: int
) -> set[KernelSpec]:
    specs = expert_scales_kernels(arch) if "nvfp4" in experts.formats else set()  # for `compat`
    for format, mode in expert_modes(experts, compute):
        slices = {len(shard_columns(experts.intermediate, format, mode, rank, tp)) for rank in range(tp)}
        specs = specs.union(
            *(grouped_gemm_kernels(arch, format, mode, k) for k in {hidden, experts.intermediate, *slices}),
            moe_kernels(arch, format, mode, max_tokens),
        )
    return specs
