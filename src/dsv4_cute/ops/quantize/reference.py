"""The quantizers and their inverses in plain torch, on any device. The kernels give the same bytes.

A NaN has one spelling in each format: code 7, scale or value byte 0x7F in E4M3, 0xFF in E8M0, and 0x7FFFFFFF in fp32.
"""

import torch

from dsv4_cute.formats.tensors import (
    FP8_GROUP,
    MXFP4_BLOCK,
    NVFP4_BLOCK,
    Fp8Tensor,
    Mxfp4Tensor,
    Nvfp4Tensor,
    QuantizedTensor,
    count_groups,
)

E2M1_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
E2M1_MAX = 6.0
E4M3_MAX = 448.0
NVFP4_DIVISOR = E2M1_MAX * E4M3_MAX


def encode_e2m1(values: torch.Tensor) -> torch.Tensor:
    """fp32 (..., K) to codes (..., K/2): to nearest, ties to the even code, saturating."""
    size = values.abs()
    codes = torch.zeros_like(values, dtype=torch.uint8)
    for below in range(7):
        midpoint = (E2M1_MAGNITUDES[below] + E2M1_MAGNITUDES[below + 1]) / 2
        codes += size >= midpoint if below % 2 else size > midpoint
    codes = torch.where(values.isnan(), 7, codes + 8 * values.signbit().to(torch.uint8))
    return codes[..., 0::2] | codes[..., 1::2] << 4


def decode_e2m1(codes: torch.Tensor, dtype: torch.dtype = torch.float32) -> torch.Tensor:
    """uint8 codes (..., K/2) to their values (..., K)."""
    magnitudes = torch.tensor(E2M1_MAGNITUDES, dtype=dtype, device=codes.device)
    return torch.cat([magnitudes, -magnitudes])[torch.stack([codes & 15, codes >> 4], dim=-1).flatten(-2).int()]


def quantize_nvfp4(
    x: torch.Tensor, global_scale: str | float | torch.Tensor = "row", divisor: float = NVFP4_DIVISOR
) -> Nvfp4Tensor:
    blocks = _blocks(x.float(), NVFP4_BLOCK)
    block_amax = blocks.abs().amax(dim=-1)
    if isinstance(global_scale, str):
        amax = _amax(block_amax) if global_scale == "row" else _amax(block_amax.flatten()).reshape(())
        global_scale = _one_nan(divide(amax.clamp(min=1e-8), divisor))
    elif not isinstance(global_scale, torch.Tensor):
        global_scale = torch.full((), global_scale, dtype=torch.float32, device=x.device)
    scales = _encode_e4m3((divide(block_amax, E2M1_MAX) / global_scale).clamp(min=2.0**-6))
    multipliers = global_scale.reciprocal() / scales.float()
    return Nvfp4Tensor(encode_e2m1((blocks * multipliers[..., None]).flatten(-2)), scales, global_scale)


def quantize_mxfp4(x: torch.Tensor) -> Mxfp4Tensor:
    blocks = _blocks(x.float(), MXFP4_BLOCK)
    amax = blocks.abs().amax(dim=-1)
    # 6 is 1.5 x 2^2: the scale is 2 below amax's exponent, or 1 below if amax's mantissa is over 1.5.
    scales = (((amax.view(torch.int32) + 0x3FFFFF) >> 23) - 2).clamp(min=0)
    scales = torch.where(amax.isnan(), 255, torch.where(amax.isinf(), 254, scales)).to(torch.uint8)
    return Mxfp4Tensor(encode_e2m1((blocks / decode_e8m0(scales)[..., None]).flatten(-2)), scales)


def quantize_fp8(x: torch.Tensor, group: int | None = FP8_GROUP, power_of_two: bool = False) -> Fp8Tensor:
    columns = x.shape[-1]
    groups, width = count_groups(columns, group), min(group or columns, columns)
    padded = torch.nn.functional.pad(x.float(), (0, groups * width - columns)).unflatten(-1, (groups, width))
    scales = divide(_amax(padded.abs()).clamp(min=1e-4), E4M3_MAX)
    if power_of_two:
        rounded_up = ((scales.view(torch.int32) + 0x7FFFFF) & 0x7F800000).view(torch.float32)
        scales = torch.where(scales.isnan(), scales, rounded_up)
    values = _encode_e4m3(torch.where(scales.isfinite(), padded / scales, torch.nan).flatten(-2)[..., :columns])
    return Fp8Tensor(values.contiguous(), _one_nan(scales.squeeze(-1)), group)


def dequantize(x: QuantizedTensor, dtype: torch.dtype = torch.bfloat16) -> torch.Tensor:
    """The values of any of the three types. The product is formed in fp32, or in float64 for float64."""
    wide = torch.promote_types(dtype, torch.float32)
    if isinstance(x, Fp8Tensor):
        columns = x.shape[-1]
        scales = x.scales.to(wide).repeat_interleave(min(x.group or columns, columns), dim=-1)[..., :columns]
        return (x.values.to(wide) * scales).to(dtype)
    if isinstance(x, Nvfp4Tensor):
        blocks = _blocks(decode_e2m1(x.codes, wide), NVFP4_BLOCK) * x.scales.to(wide)[..., None]
        return (blocks.flatten(-2) * x.global_scale.to(wide)).to(dtype)
    assert isinstance(x, Mxfp4Tensor)
    blocks = _blocks(decode_e2m1(x.codes, wide), MXFP4_BLOCK) * decode_e8m0(x.scales).to(wide)[..., None]
    return blocks.flatten(-2).to(dtype)


def decode_e8m0(scales: torch.Tensor) -> torch.Tensor:
    """2^(byte - 127) in fp32, where the smallest is a subnormal. Byte 255 is NaN."""
    exponents = scales.view(torch.uint8).int()
    return torch.where(exponents == 255, torch.nan, (exponents << 23).clamp(min=1 << 22).view(torch.float32))


def _blocks(x: torch.Tensor, block: int) -> torch.Tensor:
    return x.unflatten(-1, (x.shape[-1] // block, block))


def _amax(sizes: torch.Tensor) -> torch.Tensor:
    """(..., n) to (..., 1); zero if n is 0."""
    return sizes.amax(dim=-1, keepdim=True) if sizes.shape[-1] else sizes.new_zeros((*sizes.shape[:-1], 1))


def divide(x: torch.Tensor, divisor: float) -> torch.Tensor:
    """A true division: on a GPU, torch multiplies by the reciprocal of a Python number."""
    return x / x.new_full((), divisor)


def _encode_e4m3(values: torch.Tensor) -> torch.Tensor:
    rounded = values.clamp(-E4M3_MAX, E4M3_MAX).to(torch.float8_e4m3fn)
    return torch.where(values.isnan(), 0x7F, rounded.view(torch.uint8)).view(torch.float8_e4m3fn)


def _one_nan(values: torch.Tensor) -> torch.Tensor:
    return torch.where(values.isnan(), 0x7FFFFFFF, values.view(torch.int32)).view(torch.float32)
