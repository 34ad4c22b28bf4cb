"""The error bounds hold at both ends of the ranges that docs/interface.md states."""

import pytest
import torch

from dsv4_cute import Fp8Tensor, Mxfp4Tensor, Nvfp4Tensor, indexer_scores, mhc_rmsnorm_quantize_nvfp4, run_grouped_gemm
from testkit.compare import assert_rows_close
from testkit.gemm import MODES, error_bound, exact_gemm, pack, random_fp4
from testkit.indexer import FP8, exact_scores
from tests.mhc.test_mhc import assert_pre_is_right, assert_quantizes, exact_z, norm_weight, parameters


def up_to(exponent, shape, device):
    """Values of both signs, from half of 2^exponent up to it."""
    signs = torch.randint(2, shape, device=device) * 2 - 1
    return (signs * (0.5 + torch.rand(shape, device=device) / 2) * 2.0**exponent).bfloat16()


def times_power_of_two(weights, exponent):
    if isinstance(weights, Nvfp4Tensor):
        return Nvfp4Tensor(weights.codes, weights.scales, weights.global_scale * 2.0**exponent)
    return Mxfp4Tensor(weights.codes, (weights.scales.view(torch.uint8).int() + exponent).to(torch.uint8))


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(("rows", "weights"), [(100, -96), (-60, 100), (-60, -36), (0, 96)])
def test_grouped_gemm(device, mode, rows, weights):
    x = up_to(rows, (3, 7168), device)
    matrix = times_power_of_two(random_fp4(mode, (1, 16, 7168), device), weights)
    assert_rows_close(run_grouped_gemm(x, pack(mode, matrix)), exact_gemm(mode, x, matrix, [3]), error_bound(mode))


@pytest.mark.parametrize(("exponent", "eps"), [(50, 1e-6), (-50, 1e-6), (-50, 0.0)])
def test_mhc(device, exponent, eps):
    X, A, weight = up_to(exponent, (3, 4, 7168), device), torch.ones(3, 4, device=device), norm_weight(7168, device)
    assert_pre_is_right(X, parameters(7168, device), eps=eps)
    assert_quantizes(mhc_rmsnorm_quantize_nvfp4(X, A, weight, eps), exact_z(X, A, weight, eps))


def test_indexer_heads_that_cancel(device):
    """With q and keys of mean 3 the heads' products are nearly equal, so weights of both signs leave little."""
    q, weights = (3 + torch.randn(16, 64, 128, device=device)).to(FP8), torch.randn(16, 64, device=device)
    keys = Fp8Tensor((3 + torch.randn(512, 128, device=device)).to(FP8), torch.ones(512, 1, device=device))
    errors = (indexer_scores(q, keys, weights) - exact_scores(q, keys, weights)).norm(dim=1)
    assert (errors <= 2e-3 * exact_scores(q, keys, weights.abs()).norm(dim=1)).all()
