"""Every kernel of a model against its reference: the same calls on the GPU and on the CPU."""

import dataclasses
import math
from typing import Any, NamedTuple

import torch

from dsv4_cute.formats.fp8_weight import Fp8Weight
from dsv4_cute.formats.tensors import QuantizedTensor
from dsv4_cute.jit import Gpu, KernelSpec
from dsv4_cute.jit.runtime import recording
from dsv4_cute.ops.common.warmup import Inputs, Workload
from dsv4_cute.warming.families import workloads
from dsv4_cute.warming.manifest import Manifest

_CPU = torch.device("cpu")
_TOKEN_COUNTS = (17, 1, 2, 50, 100, 150, 300, 500, 800)


class Trial(NamedTuple):
    workload: Workload
    tokens: int
    kernels: frozenset[KernelSpec]


def plan_trials(model: Manifest, gpu: Gpu, compute: str | None = None) -> list[Trial]:
    """The calls that each launch a kernel that their operation's earlier ones did not, found without running any."""
    inputs, seen, trials = Inputs(torch.device("meta")), set[tuple[str, KernelSpec]](), []
    for workload in workloads(_shrunk(model), compute=compute):
        for tokens in _TOKEN_COUNTS:
            with recording(gpu) as launches:
                workload.run(inputs, tokens)
            pairs = {(workload.operation, spec) for spec, _ in launches}
            if not pairs <= seen:
                seen |= pairs
                trials.append(Trial(workload, tokens, frozenset(spec for _, spec in pairs)))
    return trials


class Comparer:
    def __init__(self, device: torch.device) -> None:
        self._sides = Inputs(device, source=_CPU), Inputs(_CPU)

    def error(self, trial: Trial) -> float:
        """The worst row's, in the sense of `Workload.tolerance`."""
        actual, expected = (_tensors(trial.workload.run(inputs, trial.tokens)) for inputs in self._sides)
        return max(map(row_error, actual, expected))


def row_error(actual: torch.Tensor, expected: torch.Tensor) -> float:
    if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        return math.inf
    if actual.dtype == torch.int32:  # indices, in any order
        rows = zip(actual.tolist(), expected.tolist(), strict=True)
        return max(len(set(ours) ^ set(theirs)) / (2 * len(ours)) for ours, theirs in rows)
    actual, expected = (values.double().reshape(len(values), -1) for values in (actual, expected))
    difference = torch.where(actual == expected, 0, actual - expected).norm(dim=1)  # so that -inf equals -inf
    errors = difference / expected.nan_to_num(posinf=0, neginf=0).norm(dim=1).clamp(min=1e-30)
    return errors.nan_to_num(nan=math.inf, posinf=math.inf).max().item()


def _tensors(result: Any) -> list[torch.Tensor]:
    if isinstance(result, tuple):
        return [tensor for part in result for tensor in _tensors(part)]
    result = result.to(_CPU)
    return [result.dequantize(torch.float32) if isinstance(result, QuantizedTensor | Fp8Weight) else result]


def _shrunk(model: Manifest) -> Manifest:
    """Shapes that the CPU can keep up with, and that still pick the same kernels."""

    def smaller(size: int) -> int:
        return min(size, 1024 + size % 128)

    experts = model.experts and dataclasses.replace(
        model.experts, intermediate=smaller(model.experts.intermediate), count=5, top_k=2
    )
    vocabulary = model.vocabulary and min(model.vocabulary, 16384)
    return dataclasses.replace(model, hidden=smaller(model.hidden), experts=experts, vocabulary=vocabulary)
