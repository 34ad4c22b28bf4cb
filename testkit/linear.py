"""Random operands of `fp8_linear`, and its result in float64."""

import torch

from dsv4_cute import Fp8Tensor, Fp8Weight

E4M3 = torch.float8_e4m3fn


def random_scales(*shape, device):
    """No powers of two, and far enough apart that a wrong one shows."""
    return torch.randn(shape, device=device).mul(0.5).exp()


def random_weight(rows, columns, device, *, row_scaled=False, block_scaled=True):
    """Products with normal rows are near 1."""
    values = torch.randn(rows, columns, device=device, dtype=torch.bfloat16).to(E4M3)
    row_scales = random_scales(rows, device=device) if row_scaled else None
    block_scales = random_scales(-(-rows // 128), columns // 128, device=device) / columns**0.5
    return Fp8Weight(values, row_scales, block_scales if block_scaled else None)


def random_rows(*shape, device, fp8=False):
    """Each 128 columns have a size of their own."""
    values, scales = torch.randn(shape, device=device), random_scales(*shape[:-1], shape[-1] // 128, device=device)
    return Fp8Tensor(values.to(E4M3), scales) if fp8 else (values * scales.repeat_interleave(128, -1)).bfloat16()


def rows_as_multiplied(x):
    """bf16 rows go to E4M3, under the least power of two for each 128 that keeps them within 448."""
    if isinstance(x, Fp8Tensor):
        return x.values.double() * x.scales.double().repeat_interleave(128, -1)
    runs = x.double().unflatten(-1, (-1, 128))
    mantissas, exponents = (runs.abs().amax(-1, keepdim=True).clamp(min=1e-4) / 448).frexp()
    scales = torch.ldexp(torch.where(mantissas == 0.5, 0.5, 1.0).double(), exponents)
    return ((runs / scales).float().to(E4M3).double() * scales).flatten(-2)


def exact_linear(x, weight, swiglu=None):
    rows, w = rows_as_multiplied(x), weight.values.double()
    if weight.row_scales is not None:
        w *= weight.row_scales[:, None]
    if weight.block_scales is not None:
        w.unflatten(1, (-1, 128)).mul_(weight.block_scales.repeat_interleave(128, 0)[: len(w), :, None])
    if rows.dim() == 3:
        return torch.einsum("tgk,gnk->tgn", rows, w.unflatten(0, (rows.shape[1], -1))).flatten(1)
    if swiglu is None:
        return rows @ w.T
    (gate, up), limit = (rows @ w.T).chunk(2, dim=1), swiglu.limit or torch.inf
    gate = gate.clamp(max=limit)
    return gate * torch.sigmoid(swiglu.alpha * gate) * (up.clamp(-limit, limit) + swiglu.up_offset)
