"""The compressor's kernels for warm-up, and their cases for `dsv4-cute check`."""

from collections.abc import Iterator
from typing import Any

import torch

from dsv4_cute.jit import KernelSpec
from dsv4_cute.kernels.compressor.geometry import OVERLAPS
from dsv4_cute.ops.common.model import Manifest
from dsv4_cute.ops.common.warmup import FP32, Inputs, Target, Workload, forms
from dsv4_cute.ops.compressor.api import compress_kv, compressor_kernel

_PAGE, _WIDTH = 8, 512
_FIRST_POSITION = 127  # so that the first token closes an entry, whose other tokens come from the state


def kernels(model: Manifest, target: Target) -> set[KernelSpec]:
    return {compressor_kernel(target.arch, ratio) for ratio in model.compress_ratios}


def workloads(model: Manifest, compute: str | None) -> Iterator[Workload]:
    yield from forms(model, _compress_kv, 4e-3, ratio=model.compress_ratios)


def _compress_kv(model: Manifest, inputs: Inputs, tokens: int, ratio: int) -> Any:
    channels, pages = OVERLAPS[ratio] * _WIDTH, (_FIRST_POSITION + tokens) // _PAGE + 1
    projected, ape = inputs.normal(tokens, 2 * channels, dtype=FP32), inputs.normal(ratio, channels, dtype=FP32)
    state = inputs.normal(pages, _PAGE, 2 * channels, dtype=FP32)
    table = torch.arange(pages, dtype=torch.int32, device=inputs.device).flip(0)[None]
    positions = torch.arange(tokens, device=inputs.device) + _FIRST_POSITION
    return compress_kv(projected, ape, state, table, torch.zeros_like(positions), positions)[::ratio], state
