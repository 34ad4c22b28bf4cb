"""The hyper-connection in plain torch. Sums are fp32, or float64 if X is; results keep X's type."""

import torch

from dsv4_cute.formats.tensors import Nvfp4Tensor
from dsv4_cute.ops.common.invariance import by_rows
from dsv4_cute.ops.quantize.reference import NVFP4_DIVISOR, quantize_nvfp4


def mix_and_normalize(X: torch.Tensor, A: torch.Tensor, weight: torch.Tensor, eps: float) -> torch.Tensor:
    """z, not yet rounded to X's type."""
    X = _widened(X)
    u = (A.to(X.dtype)[..., None] * X).sum(dim=1)
    return u * _inverse_rms(u, eps) * weight.to(X.dtype)


def mhc_rmsnorm_quantize_nvfp4(
    X: torch.Tensor, A: torch.Tensor, weight: torch.Tensor, eps: float = 1e-6, divisor: float = NVFP4_DIVISOR
) -> Nvfp4Tensor:
    return quantize_nvfp4(by_rows(lambda X, A: mix_and_normalize(X, A, weight, eps), X, A), "row", divisor)


def mhc_pre(
    X: torch.Tensor,
    fn: torch.Tensor,
    scale: torch.Tensor,
    base: torch.Tensor,
    norm_weight: torch.Tensor,
    eps: float = 1e-6,
    hc_eps: float = 1e-6,
    sinkhorn_iterations: int = 20,
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    m = _project(X, fn, eps)
    A = torch.sigmoid(m[:, :4] * scale[0] + base[:4]) + hc_eps
    post = 2 * torch.sigmoid(m[:, 4:8] * scale[1] + base[4:8])
    comb = (m[:, 8:] * scale[2] + base[8:]).unflatten(1, (4, 4)).softmax(dim=2) + hc_eps
    comb = comb / (comb.sum(dim=1, keepdim=True) + hc_eps)
    for _ in range(sinkhorn_iterations - 1):
        comb = comb / (comb.sum(dim=2, keepdim=True) + hc_eps)
        comb = comb / (comb.sum(dim=1, keepdim=True) + hc_eps)
    return mix_and_normalize(X, A, norm_weight, eps).to(X.dtype), post, comb


def mhc_post(y: torch.Tensor, X: torch.Tensor, post: torch.Tensor, comb: torch.Tensor) -> torch.Tensor:
    sums = post[:, :, None] * _widened(y)[:, None]
    for j in range(X.shape[1]):
        sums = sums + comb[:, j, :, None] * _widened(X[:, j, None])
    return sums.to(X.dtype)


def mhc_head(
    X: torch.Tensor,
    fn: torch.Tensor,
    scale: torch.Tensor,
    base: torch.Tensor,
    norm_weight: torch.Tensor,
    eps: float = 1e-6,
    hc_eps: float = 1e-6,
) -> torch.Tensor:
    A = torch.sigmoid(_project(X, fn, eps) * scale + base) + hc_eps
    return mix_and_normalize(X, A, norm_weight, eps).to(X.dtype)


def _project(X: torch.Tensor, fn: torch.Tensor, eps: float) -> torch.Tensor:
    flat = _widened(X).flatten(1)
    return flat @ fn.to(flat.dtype).T * _inverse_rms(flat, eps)


def _widened(x: torch.Tensor) -> torch.Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _inverse_rms(x: torch.Tensor, eps: float) -> torch.Tensor:
    return torch.rsqrt(x.square().mean(dim=-1, keepdim=True) + eps)
