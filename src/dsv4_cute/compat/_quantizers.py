"""The NVFP4 quantizers, with loose tensors in place of an `Nvfp4Tensor`."""

from typing import NamedTuple

import torch

from dsv4_cute.checks import check_tensor
from dsv4_cute.compat._keywords import also_named
from dsv4_cute.formats.tensors import NVFP4_BLOCK, Nvfp4Tensor
from dsv4_cute.ops.mhc.api import mhc_quantize_with_divisor
from dsv4_cute.ops.quantize import reference
from dsv4_cute.ops.quantize.api import INPUT_TYPES, quantize_nvfp4, quantize_nvfp4_with_divisor

SF_VEC_SIZE = NVFP4_BLOCK
E2M1_MAGNITUDES = list(reference.E2M1_MAGNITUDES)
_E2M1_MAGNITUDES = torch.tensor(E2M1_MAGNITUDES, dtype=torch.float32, device="cpu")


class QuantizedActivation(NamedTuple):
    """Codes (T, K/2), block scales (T, K/16), and a global scale for each row (T,)."""

    x_fp4: torch.Tensor
    x_sf: torch.Tensor
    gsa: torch.Tensor

    @property
    def num_tokens(self) -> int:
        return self.x_fp4.shape[0]


@also_named("x", "x_bf16")
def quantize_to_nvfp4(
    x: torch.Tensor, block_size: int = SF_VEC_SIZE
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Codes, block scales, and one 0-d global scale for the whole tensor."""
    _check_block_size(block_size)
    quantized = quantize_nvfp4(x, "tensor")
    return *_codes_and_scales(quantized), quantized.global_scale


def quantize_weight_to_nvfp4(
    w_bf16: torch.Tensor, block_size: int = SF_VEC_SIZE
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """`quantize_to_nvfp4` along the first axis of (K, N): codes (K/2, N), block scales (K/16, N) and a global scale."""
    check_tensor("w_bf16", w_bf16, INPUT_TYPES, ("K", "N"))
    if w_bf16.shape[0] % NVFP4_BLOCK:
        raise ValueError(f"w_bf16 must have shape (K, N) with K a multiple of 16, but has {tuple(w_bf16.shape)}")
    codes, scales, global_scale = quantize_to_nvfp4(w_bf16.T, block_size)
    codes, scales = (each.view(torch.uint8).T.contiguous().view(each.dtype) for each in (codes, scales))
    return codes, scales, global_scale


@also_named("x", "x_bf16")
def quantize_activation_nvfp4(
    x: torch.Tensor, global_scale: torch.Tensor | float, block_size: int = SF_VEC_SIZE
) -> tuple[torch.Tensor, torch.Tensor]:
    """Codes and block scales under a given global scale: one number, or one for each row."""
    _check_block_size(block_size)
    if isinstance(global_scale, str):  # a derived scale would not be returned
        raise TypeError("global_scale must be a number or a tensor, but is a str")
    return _codes_and_scales(quantize_nvfp4(x, _as_column(global_scale, x)))


quantize_nvfp4_gpu = quantize_activation_nvfp4


@also_named("x", "x_bf16")
def quantize_nvfp4_gpu_fused(x: torch.Tensor, divisor: float = 2688.0) -> QuantizedActivation:
    """Codes, block scales, and each row's global scale: its largest magnitude over `divisor`."""
    return _by_row(quantize_nvfp4_with_divisor(x, "row", divisor))


def mhc_rmsnorm_quantize_nvfp4(
    X_l: torch.Tensor, A_l: torch.Tensor, norm_weight: torch.Tensor, eps: float = 1e-6, divisor: float = 2688.0
) -> QuantizedActivation:
    """Mix the streams X_l (T, 4, H) by A_l (T, 4), apply RMSNorm, and quantize as `quantize_nvfp4_gpu_fused` does."""
    return _by_row(mhc_quantize_with_divisor(X_l, A_l, norm_weight, eps, divisor))


def rmsnorm_quantize_nvfp4(
    x_bf16: torch.Tensor, norm_weight: torch.Tensor, eps: float = 1e-6, divisor: float = 2688.0
) -> QuantizedActivation:
    """`mhc_rmsnorm_quantize_nvfp4` of the single stream (T, H)."""
    check_tensor("x_bf16", x_bf16, (torch.bfloat16,), ("T", "H"))
    return mhc_rmsnorm_quantize_nvfp4(x_bf16[:, None], x_bf16.new_ones(len(x_bf16), 1), norm_weight, eps, divisor)


def quantize_to_e2m1(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Codes and block scales under a global scale of 1."""
    return _codes_and_scales(quantize_nvfp4(x, 1.0))


_quantize_to_e2m1 = quantize_to_e2m1


def dequantize_nvfp4(
    x_fp4: torch.Tensor, x_sf: torch.Tensor, gsa: torch.Tensor | float, shape: object = None
) -> torch.Tensor:
    """The values in bf16. `gsa` is one global scale, or one for each row. `shape` is ignored."""
    return Nvfp4Tensor(x_fp4, x_sf, _as_column(gsa, x_fp4)).dequantize()


def _check_block_size(block_size: int) -> None:
    if block_size != NVFP4_BLOCK:
        raise ValueError(f"block_size must be {NVFP4_BLOCK}, as NVFP4's is, but is {block_size!r}")


def _codes_and_scales(quantized: Nvfp4Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    return quantized.codes.view(torch.float4_e2m1fn_x2), quantized.scales


def _by_row(quantized: Nvfp4Tensor) -> QuantizedActivation:
    return QuantizedActivation(*_codes_and_scales(quantized), quantized.global_scale.squeeze(-1))


def _as_column(scale: torch.Tensor | float, rows: torch.Tensor) -> torch.Tensor | float:
    if isinstance(scale, torch.Tensor) and isinstance(rows, torch.Tensor) and scale.shape == rows.shape[:-1]:
        return scale[..., None]
    return scale
