"""Operands for the grouped GEMM, and a float64 oracle that shares no code with the library."""

import torch

from dsv4_cute import Fp8Tensor, Mxfp4Tensor, Nvfp4Tensor, pack_weights, quantize_fp8

MODES = {
    "nvfp4": ("nvfp4", "bf16"),
    "mxfp4": ("mxfp4", "bf16"),
    "mxfp4-fp8": ("mxfp4", "fp8"),
    "mxfp4-fp8-fast": ("mxfp4", "fp8_fast"),
}
MAGNITUDES = [0, 0.5, 1, 1.5, 2, 3, 4, 6]


def random_bytes(low, high, shape, device):
    return torch.randint(low, high, shape, dtype=torch.uint8, device=device)


def random_fp4(mode, shape, device):
    """Random codes and scales, sized so that products with unit rows come out near 1."""
    *rows, k = shape
    codes = random_bytes(0, 256, (*rows, k // 2), device)
    if mode != "nvfp4":
        return Mxfp4Tensor(codes, random_bytes(116, 123, (*rows, k // 32), device))
    global_scale = (1 + torch.rand(*rows, 1, device=device)) / (400 * k**0.5)
    return Nvfp4Tensor(codes, random_bytes(0x50, 0x7F, (*rows, k // 16), device), global_scale)


def ones(mode, experts, n, device, k=256, scale_byte=None, global_scale=1.0):
    """Every code is 1.0 and, by default, every scale is 1."""
    codes = torch.full((experts, n, k // 2), 0x22, dtype=torch.uint8, device=device)
    if mode == "nvfp4":
        return Nvfp4Tensor(codes, codes.new_full((experts, n, k // 16), scale_byte or 0x38), global_scale)
    return Mxfp4Tensor(codes, codes.new_full((experts, n, k // 32), 127))


def pack(mode, weights, bias=None):
    return pack_weights(weights, bias=bias, compute=MODES[mode][1])


def exact_values(x, index=...):
    """`x[index]` of a quantized tensor, in float64."""
    if isinstance(x, Fp8Tensor):
        k = x.shape[-1]
        return x.values[index].double() * x.scales[index].double().repeat_interleave(x.group or k, -1)[..., :k]
    table = torch.tensor(MAGNITUDES + [-m for m in MAGNITUDES], dtype=torch.float64, device=x.device)
    codes = x.codes[index]
    values = table[torch.stack([codes & 15, codes >> 4], -1).flatten(-2).int()]
    if isinstance(x, Mxfp4Tensor):
        return values * (x.scales.view(torch.uint8)[index].double() - 127).exp2().repeat_interleave(32, -1)
    global_scale = x.global_scale.expand(*x.shape[:-1], 1)[index].double()
    return values * x.scales[index].double().repeat_interleave(16, -1) * global_scale


def exact_rows(mode, x):
    """The rows as they are multiplied."""
    fp8, group = "fp8" in mode, None if MODES[mode][1] == "fp8_fast" else 128
    if isinstance(x, torch.Tensor):
        return exact_values(quantize_fp8(x, group, power_of_two=True)) if fp8 else x.bfloat16().double()
    values = exact_values(x)
    return values.float().bfloat16().double() if isinstance(x, Fp8Tensor) and not fp8 else values


def exact_gemm(mode, x, weights, counts, bias=None, swiglu=None):
    rows = exact_rows(mode, x)
    sums = rows.new_zeros(len(rows), weights.shape[1])
    first = 0
    for expert, count in enumerate(counts):
        if count:
            product = rows[first : first + count] @ exact_values(weights, expert).T
            sums[first : first + count] = product if bias is None else product + bias[expert].double()
        first += count
    return sums if swiglu is None else activate(sums, swiglu)


def activate(sums, swiglu):
    gate, up = sums.chunk(2, -1)
    limit = torch.inf if swiglu.limit is None else swiglu.limit
    gate = gate.clamp(max=limit)
    return gate / (1 + (-swiglu.alpha * gate).exp()) * (up.clamp(-limit, limit) + swiglu.up_offset)


def error_bound(mode, swiglu=None):
    return 6e-3 if swiglu or "fp8" in mode else 4e-3


def ends_of(counts, device, dtype=torch.int32):
    return torch.tensor(counts).cumsum(0).to(device, dtype)
