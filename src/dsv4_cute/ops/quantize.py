"""The quantizers."""

import torch

from dsv4_cute.formats.tensors import Fp8Tensor, Mxfp4Tensor, Nvfp4Tensor
from dsv4_cute.reference import quantize as reference


def quantize_nvfp4(x: torch.Tensor, global_scale: str | float | torch.Tensor = "row") -> Nvfp4Tensor:
    return reference.quantize_nvfp4(x, global_scale)


def quantize_mxfp4(x: torch.Tensor) -> Mxfp4Tensor:
    return reference.quantize_mxfp4(x)


def quantize_fp8(x: torch.Tensor, group: int | None = 128, power_of_two: bool = False) -> Fp8Tensor:
    return reference.quantize_fp8(x, group, power_of_two)
