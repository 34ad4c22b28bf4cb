"""Block scales as the GEMM stores them: a *level* of 4 or 8 bits for each block, and an fp32 factor for each row."""

import functools

import torch

from dsv4_cute.kernels.grouped_gemm.layout import BINADES

_MAGNITUDES = (0, 0.5, 1, 1.5, 2, 3, 4, 6)


def nvfp4_levels(codes: torch.Tensor, scales: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Codes, and bits 11-4 of bf16(scale x 2^118). A level cannot say zero, so such a block's codes are zeroed."""
    scales = scales.view(torch.float8_e4m3fn).float().abs()
    levels = (scales * 2.0**118).bfloat16().view(torch.int16) >> 4
    return (codes.unflatten(-1, (-1, 8)) * (scales != 0)[..., None]).flatten(-2), levels.to(torch.uint8)


def nvfp4_scales(levels: torch.Tensor) -> torch.Tensor:
    """The E4M3 scales of `nvfp4_levels`."""
    return ((levels.short() << 4 | 0x7000).view(torch.bfloat16).float() * 2.0**-118).to(torch.float8_e4m3fn)


def mxfp4_levels(
    codes: torch.Tensor, exponents: torch.Tensor, layout: str
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Codes, levels, and each row's largest scale. Blocks too far below that are re-rounded to the lowest level."""
    blocks = codes.unflatten(-1, (-1, 16))
    # Writers give a block of zeros any scale at all, so it must not set its row's range.
    used = (blocks & 0x77).amax(-1) != 0
    largest = (exponents * used).amax(-1, keepdim=True)
    levels = torch.where(used, exponents.int() - largest + BINADES[layout], 0)
    if (levels < 0).any():
        halvings = (-levels).clamp(0, 5)  # five take every code to zero
        blocks = codes.new_tensor(_halved_bytes())[halvings[..., None] * 256 + blocks]
    levels = levels.clamp(min=0).to(torch.uint8)
    return blocks.flatten(-2), levels * 8 if layout == "mxfp4" else levels, largest.view(torch.float8_e8m0fnu).float()


def mxfp4_scales(levels: torch.Tensor, largest: torch.Tensor, layout: str) -> torch.Tensor:
    """The E8M0 bytes of `mxfp4_levels`. Only a block of zeros can fall below byte 0."""
    levels = levels // 8 if layout == "mxfp4" else levels
    return (levels + (largest.view(torch.int32) >> 23) - BINADES[layout]).clamp(min=0).to(torch.uint8)


@functools.cache
def _halved_bytes() -> list[int]:
    """Flat (6, 256): a byte's two codes after halving their values 0 to 5 times."""
    return [_halved(byte >> 4, times) << 4 | _halved(byte & 15, times) for times in range(6) for byte in range(256)]


def _halved(code: int, times: int) -> int:
    """To the nearest code, with ties to the even one. The sign stays."""
    value = _MAGNITUDES[code & 7] / 2**times
    return code & 8 | min(range(8), key=lambda other: (abs(_MAGNITUDES[other] - value), other % 2))
