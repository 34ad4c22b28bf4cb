"""Every kernel that a model may launch, and a call of each. The families list their own; this joins them."""

from collections.abc import Iterator

from dsv4_cute.formats.experts import Experts
from dsv4_cute.formats.packed import PackedWeights
from dsv4_cute.jit import KernelSpec
from dsv4_cute.ops.attention import warmup as attention
from dsv4_cute.ops.common.model import Manifest
from dsv4_cute.ops.common.warmup import Target, Workload
from dsv4_cute.ops.compressor import warmup as compressor
from dsv4_cute.ops.grouped_gemm import warmup as grouped_gemm
from dsv4_cute.ops.grouped_gemm.api import grouped_gemm_kernels
from dsv4_cute.ops.indexer import warmup as indexer
from dsv4_cute.ops.linear import warmup as linear
from dsv4_cute.ops.mhc import warmup as mhc
from dsv4_cute.ops.moe import warmup as moe
from dsv4_cute.ops.moe.launch import moe_kernels
from dsv4_cute.ops.quantize import warmup as quantize
from dsv4_cute.ops.router import warmup as router
from dsv4_cute.ops.topk import warmup as topk

FAMILIES = (quantize, grouped_gemm, moe, mhc, topk, indexer, attention, compressor, linear, router)


def model_kernels(
    model: Manifest, arch: str, *, compute: str | None = None, tp: int = 1, max_tokens: int = 8192
) -> set[KernelSpec]:
    """For every rank of `tp`, since ranks share a cache."""
    target = Target(arch, compute, tp, max_tokens)
    return {spec for family in FAMILIES for spec in family.kernels(model, target)}


def workloads(model: Manifest, *, compute: str | None = None) -> Iterator[Workload]:
    for family in FAMILIES:
        yield from family.workloads(model, compute)


def weight_kernels(weights: PackedWeights | Experts, arch: str, max_tokens: int) -> set[KernelSpec]:
    if isinstance(weights, PackedWeights):
        return grouped_gemm_kernels(arch, weights._format, weights.compute, weights._sizes[2])
    layer = moe_kernels(arch, weights.down._format, weights.compute, weights.hidden_size, max_tokens)
    return layer | weight_kernels(weights.gate_up, arch, max_tokens) | weight_kernels(weights.down, arch, max_tokens)
