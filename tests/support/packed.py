"""Weights of every kind that can be packed, with the blocks that packing treats specially."""

import pytest
import torch

from dsv4_cute import Experts, Mxfp4Tensor, Nvfp4Tensor, SwiGLU, pack_weights
from dsv4_cute.formats.packed import LAYOUTS
from testkit.compare import assert_same_bits
from testkit.gemm import random_fp4

each_kind = pytest.mark.parametrize("kind", LAYOUTS, ids="-".join)
# compute="fp4" runs on few GPUs; it can be packed on all.
each_kind_that_runs = pytest.mark.parametrize("kind", [kind for kind in LAYOUTS if kind[1] != "fp4"], ids="-".join)

EXPERTS, HIDDEN, INTERMEDIATE = 4, 160, 96  # no whole number of slabs or k-tiles, so every layout has padding


def awkward_weights(format, shape, device):
    """Random, with a row of zeros, a block of -0, a scale of zero, and blocks far enough down to be re-rounded."""
    weights = random_fp4(format, shape, device)
    scales = weights.scales.view(torch.uint8)
    weights.codes[..., 1, :] = 0
    weights.codes[..., 2, :16] = 0x88
    scales[..., 3, 0] = 0
    scales[..., 4, 0] = 0x80 if format == "nvfp4" else 106
    scales[..., 5, 0] = 1 if format == "nvfp4" else 88
    return weights


def select(weights, index):
    """`weights[index]`."""
    fields = weights.codes[index], weights.scales.view(torch.uint8)[index]
    return (
        Mxfp4Tensor(*fields) if isinstance(weights, Mxfp4Tensor) else Nvfp4Tensor(*fields, weights.global_scale[index])
    )


def random_experts(kind, device, hidden=HIDDEN):
    format, compute = kind
    shapes = (EXPERTS, 2 * INTERMEDIATE, hidden), (EXPERTS, hidden, INTERMEDIATE)
    gate_up, down = (
        pack_weights(
            awkward_weights(format, shape, device), bias=torch.randn(shape[:2], device=device), compute=compute
        )
        for shape in shapes
    )
    return Experts(gate_up, down, SwiGLU(10.0))


def routed_tokens(device, tokens=9):
    x = torch.randn(tokens, HIDDEN, device=device, dtype=torch.bfloat16)
    topk_weights, topk_ids = torch.rand(tokens, EXPERTS, device=device).topk(2)
    return x, topk_ids, topk_weights


def tensors_of(weights):
    """What the kernels read, of `PackedWeights` or `Experts`."""
    if isinstance(weights, Experts):
        return tensors_of(weights.gate_up) + tensors_of(weights.down)
    return weights._parts()[0]


def addresses_of(weights):
    return [tensor.data_ptr() for tensor in tensors_of(weights)]


def assert_same_packing(actual, expected):
    for have, want in zip(tensors_of(actual), tensors_of(expected), strict=True):
        assert_same_bits(have, want)
