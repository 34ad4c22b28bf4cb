"""The quantized tensor types, and `.dequantize()` against ml_dtypes."""

import ml_dtypes
import numpy as np
import pytest
import torch

from dsv4_cute import Fp8Tensor, Mxfp4Tensor, Nvfp4Tensor
from dsv4_cute.ops.quantize.dequantize import dequantize_into
from testkit.compare import assert_same_bits
from testkit.quantized import assert_same_fields
from tests.support.guards import Guards

every_type = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32, torch.float64], ids=str)


def random_bytes(*shape):
    return torch.randint(0, 256, shape, dtype=torch.uint8)


def decoded(raw, kind):
    return torch.from_numpy(raw.numpy().view(kind).astype(np.float64))


def code_values(codes):
    return decoded(torch.stack([codes & 15, codes >> 4], dim=-1).flatten(-2), ml_dtypes.float4_e2m1fn)


def assert_is_rounded(actual, exact):
    """Products have few enough bits to be exact in float64, so fp32 must hold them rounded once."""
    expected = exact if actual.dtype == torch.float64 else exact.float().to(actual.dtype)
    assert torch.equal(actual.isnan().cpu(), expected.isnan())
    assert_same_bits(*(torch.where(each.isnan(), 0, each) for each in (actual, expected)))


def every_code_with_every_scale():
    return torch.arange(256, dtype=torch.uint8).repeat(256, 1), torch.arange(256, dtype=torch.uint8)[:, None]


@every_type
def test_nvfp4_values(device, dtype):
    codes, scales = every_code_with_every_scale()
    global_scale = torch.rand(256, 1)
    x = Nvfp4Tensor(codes, scales.expand(256, 32), global_scale).to(device)
    assert_is_rounded(x.dequantize(dtype), code_values(codes) * decoded(scales, ml_dtypes.float8_e4m3fn) * global_scale)


@every_type
def test_mxfp4_values(device, dtype):
    codes, scales = every_code_with_every_scale()
    x = Mxfp4Tensor(codes, scales.expand(256, 16)).to(device)
    assert_is_rounded(x.dequantize(dtype), code_values(codes) * decoded(scales, ml_dtypes.float8_e8m0fnu))


@every_type
@pytest.mark.parametrize(("columns", "group"), [(256, 128), (2880, 128), (72, None), (72, 24), (37, None), (40, 3)])
def test_fp8_values(device, dtype, columns, group):
    values, width = random_bytes(2, 5, columns), group or columns
    scales = torch.rand(2, 5, -(-columns // width))
    exact = decoded(values, ml_dtypes.float8_e4m3fn) * scales[..., torch.arange(columns) // width]
    assert_is_rounded(Fp8Tensor(values, scales, group).to(device).dequantize(dtype), exact)


@pytest.mark.parametrize("placement", [{}, {"offset": 1}, {"row_padding": 3}], ids=str)
def test_fp4_blocks_in_strided_and_unaligned_fields(device, placement):
    guards, codes = Guards(device), random_bytes(3, 7, 48)
    nv, mx, by_expert = random_bytes(3, 7, 6) % 127, random_bytes(3, 7, 3) % 200, torch.rand(3, 1, 1)
    placed = [guards.copy(field.to(device), **placement) for field in (codes, nv, mx, by_expert)]
    exact = code_values(codes) * decoded(nv, ml_dtypes.float8_e4m3fn).repeat_interleave(16, dim=-1) * by_expert
    assert_is_rounded(Nvfp4Tensor(placed[0], placed[1], placed[3]).dequantize(), exact)
    exact = code_values(codes) * decoded(mx, ml_dtypes.float8_e8m0fnu).repeat_interleave(32, dim=-1)
    assert_is_rounded(Mxfp4Tensor(placed[0], placed[2]).dequantize(), exact)


def test_expanding_rows_for_a_gemm(cuda):
    guards, codes, scales = Guards(cuda), random_bytes(5, 24), random_bytes(5, 3) % 127
    out = guards.empty((5, 48), torch.bfloat16)
    dequantize_into(out, Nvfp4Tensor(codes, scales, 0.3).to(cuda), global_scale=False)
    exact = code_values(codes) * decoded(scales, ml_dtypes.float8_e4m3fn).repeat_interleave(16, dim=-1)
    assert_same_bits(out.double(), exact)
    half = torch.randn(5, 48, dtype=torch.float16, device=cuda)
    dequantize_into(out, half)
    assert_same_bits(out, half.bfloat16())
    guards.check()


def test_raw_bytes_and_typed_fields_are_the_same():
    codes, scales, wide = random_bytes(2, 32), random_bytes(2, 4), torch.rand(2, 1)
    typed = Nvfp4Tensor(codes.view(torch.float4_e2m1fn_x2), scales.view(torch.float8_e4m3fn), torch.tensor(2.0))
    assert_same_fields(Nvfp4Tensor(codes.view(torch.int8), scales, 2), typed)
    assert (typed.shape, typed.codes.dtype, typed.scales.dtype) == ((2, 64), torch.uint8, torch.float8_e4m3fn)
    assert Mxfp4Tensor(codes, scales[:, :2]).scales.dtype == torch.float8_e8m0fnu
    assert_same_fields(Fp8Tensor(codes, wide.view(torch.uint8)), Fp8Tensor(codes.view(torch.float8_e4m3fn), wide))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda c: Nvfp4Tensor(c.float(), c[:, :4], 1.0), TypeError, "codes must have dtype"),
        (lambda c: Nvfp4Tensor(c[:, :12], c[:, :1], 1.0), ValueError, "K a multiple of 16"),
        (lambda c: Nvfp4Tensor(c, c[:, :2], 1.0), ValueError, r"scales must have shape \(2, 4\), but has \(2, 2\)"),
        (lambda c: Nvfp4Tensor(c, c[:, :4].view(torch.float8_e8m0fnu), 1.0), TypeError, "scales must have dtype"),
        (lambda c: Nvfp4Tensor(c, c[:, :4].to("meta"), 1.0), ValueError, "scales must be on cpu"),
        (lambda c: Nvfp4Tensor(c, c[:, :4], torch.ones(2)), ValueError, "global_scale must broadcast"),
        (lambda c: Nvfp4Tensor(c, c[:, :4], torch.ones(1, 1, 1)), ValueError, "global_scale must broadcast"),
        (lambda c: Mxfp4Tensor(c, c[:, :2].view(torch.float8_e4m3fn)), TypeError, "scales must have dtype"),
        (lambda c: Fp8Tensor(c, torch.ones(2, 1), 16), ValueError, r"scales must have shape \(2, 2\)"),
        (lambda c: Fp8Tensor(c.view(torch.float8_e5m2), torch.ones(2, 1)), TypeError, "values must have dtype"),
        (lambda c: Mxfp4Tensor(c, c[:, :2]).dequantize(torch.int32), TypeError, "dtype must be.*int32"),
        (lambda c: Mxfp4Tensor(c, c[:, :2]).to(torch.float32), TypeError, "device must be a device"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call(random_bytes(2, 32))
