"""Top-k's kernels for warm-up, and their cases for `dsv4-cute check`."""

from collections.abc import Iterator
from typing import Any

from dsv4_cute.jit import KernelSpec
from dsv4_cute.ops.common.model import Manifest
from dsv4_cute.ops.common.warmup import BOTH, FP32, Inputs, Target, Workload, forms
from dsv4_cute.ops.topk.api import topk_indices, topk_kernels

KEYS = 2560  # more than any top-k keeps


def kernels(model: Manifest, target: Target) -> set[KernelSpec]:
    return topk_kernels(target.arch) if model.indexer else set()


def workloads(model: Manifest, compute: str | None) -> Iterator[Workload]:
    if model.indexer:
        yield from forms(model, _topk_indices, 0, sorted=BOTH)


def _topk_indices(model: Manifest, inputs: Inputs, tokens: int, sorted: bool) -> Any:
    assert model.indexer
    indices = topk_indices(inputs.normal(tokens, KEYS, dtype=FP32), model.indexer.top_k, sorted=sorted)
    return indices.float() if sorted else indices
