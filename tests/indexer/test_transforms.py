"""`indexer_queries`, and the keywords of `store_indexer_keys`."""

import pytest
import torch

from dsv4_cute import indexer_queries, quantize_fp8, store_indexer_keys
from dsv4_cute.ops.quantize import reference
from testkit.attention import exact_transform, hadamard_matrix
from testkit.compare import assert_same_bits
from testkit.indexer import FP8
from testkit.inputs import normal
from tests.attention.support import WILD_64, turn_of
from tests.support.guards import Guards


def exact(x, hadamard, **options):
    turned = exact_transform(x, **options)
    return turned @ hadamard_matrix(x.device) if hadamard else turned


def assert_rounded_to_fp8(codes, scales, expected):
    """Each value is within half a step of E4M3, whose smallest is 2^-9."""
    torch.testing.assert_close(codes.double(), expected / scales, rtol=1.001 * 2**-4, atol=1.1 * 2**-10)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_queries_with_no_keywords_are_only_quantized(device, dtype):
    q, weights = normal(5, 33, 128, device=device), normal(5, 33, device=device, dtype=dtype)
    (codes, folded), quantized = indexer_queries(q, weights), quantize_fp8(q.cpu())
    assert_same_bits(codes, quantized.values)
    assert_same_bits(folded, weights.cpu().float() * quantized.scales[..., 0])


@pytest.mark.parametrize(("turned", "hadamard"), [(True, False), (False, True), (True, True)])
def test_queries(device, turned, hadamard):
    guards, turn = Guards(device), turn_of(7, device) if turned else {}
    if turned:
        turn = {"rope": guards.copy(turn["rope"]), "positions": torch.tensor([*WILD_64, 3, 200], device=device)}
    q, weights = guards.copy(normal(7, 64, 128, device=device), row_padding=8), torch.randn(64, 7, device=device).T
    codes, folded = indexer_queries(q, weights, hadamard=hadamard, scale=0.3, **turn)
    expected = exact(q, hadamard, **turn)
    scales = expected.abs().amax(-1, keepdim=True) / 448
    assert (codes.dtype, folded.dtype) == (FP8, torch.float32)
    assert_rounded_to_fp8(codes, scales, expected)
    torch.testing.assert_close(folded.double(), weights * scales[..., 0] * 0.3, rtol=1e-5, atol=0)


def stored_keys(keys, **options):
    """Codes and scales, after a store in reverse order."""
    cache = torch.zeros(1, 64, 1, 132, dtype=torch.uint8, device=keys.device)
    slots = torch.arange(len(keys), device=keys.device).flip(0)
    store_indexer_keys(cache, keys, slots, **options)
    page = cache.flatten()
    return page[:8192].view(64, 128)[slots].view(FP8), page[8192:].view(torch.float32)[slots, None]


@pytest.mark.parametrize("power_of_two", [False, True])
def test_keys_with_no_keywords_are_only_quantized(device, power_of_two):
    keys = normal(37, 128, device=device)
    expected = reference.quantize_fp8(keys.cpu(), power_of_two=power_of_two)
    codes, scales = stored_keys(keys, power_of_two=power_of_two)
    assert_same_bits(codes, expected.values)
    assert_same_bits(scales, expected.scales)


@pytest.mark.parametrize(("normed", "turned", "hadamard"), [(1, 0, 0), (0, 1, 0), (0, 0, 1), (1, 1, 1)])
def test_keys(device, normed, turned, hadamard):
    keys, norm = normal(37, 128, device=device), {"eps": 0.5, "weight": normal(128, device=device)}
    options = (norm if normed else {}) | (turn_of(37, device) if turned else {})
    codes, scales = stored_keys(keys, hadamard=bool(hadamard), **options)
    expected = exact(keys, hadamard, **options)
    assert_rounded_to_fp8(codes, scales, expected)
    steps = expected.abs().amax(-1, keepdim=True) / scales
    assert ((steps > 223.99) & (steps < 448.01) & (torch.frexp(scales).mantissa == 0.5)).all()


def test_no_queries(device):
    codes, folded = indexer_queries(normal(0, 64, 128, device=device), normal(0, 64, device=device))
    assert (codes.shape, folded.shape) == ((0, 64, 128), (0, 64))


def test_bad_arguments_are_named():
    q, weights = normal(2, 4, 128, device="cpu"), torch.zeros(2, 4)
    with pytest.raises(ValueError, match=r"weights must have shape \(2, 4\)"):
        indexer_queries(q, weights.T)
    with pytest.raises(ValueError, match="positions is None"):
        indexer_queries(q, weights, rope=torch.zeros(3, 64))
    with pytest.raises(ValueError, match="needs eps"):
        stored_keys(q[0], weight=q[0, 0])
