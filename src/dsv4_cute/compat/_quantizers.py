"""The NVFP4 quantizers, with loose tensors in place of an `Nvfp4Tensor`."""

from typing import NamedTuple

import torch

from dsv4_cute.formats.tensors import NVFP4_BLOCK, Nvfp4Tensor
from dsv4_cute.ops.mhc.api import mhc_quantize_with_divisor
from dsv4_cute.ops.quantize import reference
from dsv4_cute.ops.quantize.api import quantize_nvfp4, quantize_nvfp4_with_divisor

SF_VEC_SIZE = NVFP4_BLOCK
E2M1_MAGNITUDES = list(reference.E2M1_MAGNITUDES)


class QuantizedActivation(NamedTuple):
    """Codes (T, K/2), block scales (T, K/16), and a global scale for each row (T,)."""

    x_fp4: torch.Tensor
    x_sf: torch.Tensor
    gsa: torch.Tensor


def quantize_to_nvfp4(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Codes, block scales, and one 0-d global scale for the whole tensor."""
    quantized = quantize_nvfp4(x, "tensor")
    return *_codes_and_scales(quantized), quantized.global_scale


def quantize_activation_nvfp4(x: torch.Tensor, global_scale: torch.Tensor | float) -> tuple[torch.Tensor, torch.Tensor]:
    """Codes and block scales under a given global scale: one number, or one for each row."""
    if isinstance(global_scale, str):  # a derived scale would not be returned
        raise TypeError("global_scale must be a number or a tensor, but is a str")
    return _codes_and_scales(quantize_nvfp4(x, _as_column(global_scale, x)))


def quantize_nvfp4_gpu_fused(x: torch.Tensor, divisor: float = 2688.0) -> QuantizedActivation:
    """Codes, block scales, and each row's global scale: its largest magnitude over `divisor`."""
    return _by_row(quantize_nvfp4_with_divisor(x, "row", divisor))


def mhc_rmsnorm_quantize_nvfp4(
    X_l: torch.Tensor, A_l: torch.Tensor, norm_weight: torch.Tensor, eps: float = 1e-6, divisor: float = 2688.0
) -> QuantizedActivation:
    """Mix the streams X_l (T, 4, H) by A_l (T, 4), apply RMSNorm, and quantize as `quantize_nvfp4_gpu_fused` does."""
    return _by_row(mhc_quantize_with_divisor(X_l, A_l, norm_weight, eps, divisor))


def quantize_to_e2m1(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Codes and block scales under a global scale of 1."""
    return _codes_and_scales(quantize_nvfp4(x, 1.0))


def dequantize_nvfp4(x_fp4: torch.Tensor, x_sf: torch.Tensor, gsa: torch.Tensor | float) -> torch.Tensor:
    """The values in bf16. `gsa` is one global scale, or one for each row."""
    return Nvfp4Tensor(x_fp4, x_sf, _as_column(gsa, x_fp4)).dequantize()


def _codes_and_scales(quantized: Nvfp4Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    return quantized.codes.view(torch.float4_e2m1fn_x2), quantized.scales


def _by_row(quantized: Nvfp4Tensor) -> QuantizedActivation:
    return QuantizedActivation(*_codes_and_scales(quantized), quantized.global_scale.squeeze(-1))


def _as_column(scale: torch.Tensor | float, rows: torch.Tensor) -> torch.Tensor | float:
    if isinstance(scale, torch.Tensor) and isinstance(rows, torch.Tensor) and scale.shape == rows.shape[:-1]:
        return scale[..., None]
    return scale
