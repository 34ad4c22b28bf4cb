"""Packed weights as a few plain tensors, which depend on no layout and which safetensors can store."""

from collections.abc import Mapping

import torch

from dsv4_cute.formats.packed import ExpertUpdate, PackedWeights, checked_update, unpack_expert
from dsv4_cute.formats.tensors import MXFP4_BLOCK, NVFP4_BLOCK, Mxfp4Tensor, Nvfp4Tensor


def state_fields(packed: PackedWeights) -> dict[str, tuple[tuple[int, ...], torch.dtype]]:
    """The name, shape and type of each tensor. Block scales are raw bytes, which no cast of floats can touch."""
    experts, n, k = packed._sizes
    nvfp4 = packed._format == "nvfp4"
    fields: dict[str, tuple[tuple[int, ...], torch.dtype]] = {
        "codes": ((experts, n, k // 2), torch.uint8),
        "scales": ((experts, n, k // (NVFP4_BLOCK if nvfp4 else MXFP4_BLOCK)), torch.uint8),
        "bias": ((experts, n), torch.float32),
    }
    if nvfp4:
        fields["global_scale"] = (experts, n, 1), torch.float32
    return fields


def to_state(packed: PackedWeights) -> dict[str, torch.Tensor]:
    """A copy of the weights as they are multiplied, so packing it again gives the same bytes."""
    state = {
        name: torch.empty(shape, dtype=dtype, device=packed.device)
        for name, (shape, dtype) in state_fields(packed).items()
    }
    if packed.device.type == "meta":  # no values to unpack
        return state
    for expert in range(packed._sizes[0]):
        weights, bias = unpack_expert(packed, expert)
        state["codes"][expert] = weights.codes
        state["scales"][expert] = weights.scales.view(torch.uint8)
        state["bias"][expert] = bias
        if isinstance(weights, Nvfp4Tensor):
            state["global_scale"][expert] = weights.global_scale
    return state


def checked_state(packed: PackedWeights, state: Mapping[str, torch.Tensor]) -> list[ExpertUpdate]:
    """`checked_update` for tensors like those of `to_state`."""
    weights: Nvfp4Tensor | Mxfp4Tensor
    if packed._format == "nvfp4":
        weights = Nvfp4Tensor(state["codes"], state["scales"], state["global_scale"])
    else:
        weights = Mxfp4Tensor(state["codes"], state["scales"])
    return checked_update(packed, weights, None, state["bias"])
