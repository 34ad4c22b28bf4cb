"""The quantizers: against the reference byte for byte, and against torchao, ml_dtypes and known values."""

import functools
import random

import ml_dtypes
import numpy as np
import pytest
import torch

from dsv4_cute import Fp8Tensor, quantize_fp8, quantize_mxfp4, quantize_nvfp4
from dsv4_cute.ops.quantize import api as ops
from dsv4_cute.ops.quantize import reference
from testkit.compare import assert_rows_close, assert_same_bits
from testkit.quantized import assert_same_fields, fields
from tests.support.graphs import capture
from tests.support.guards import Guards

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
MODES = {
    "nvfp4-row": ("quantize_nvfp4", ()),
    "nvfp4-tensor": ("quantize_nvfp4", ("tensor",)),
    "nvfp4-number": ("quantize_nvfp4", (0.003,)),
    "mxfp4": ("quantize_mxfp4", ()),
    "fp8": ("quantize_fp8", ()),
    "fp8-power-of-two": ("quantize_fp8", (128, True)),
    "fp8-row": ("quantize_fp8", (None,)),
    "fp8-odd-group": ("quantize_fp8", (23, True)),
}
every_mode = pytest.mark.parametrize("mode", MODES)


def quantize(mode, x, module=ops):
    name, arguments = MODES[mode]
    return getattr(module, name)(x, *arguments)


def assert_matches_reference(mode, x):
    assert_same_fields(quantize(mode, x), quantize(mode, x.cpu(), reference))


def spread(rows, columns, dtype=BF16):
    """Rows and blocks of very different sizes."""
    sizes = 2.0 ** (torch.randint(-12, 6, (rows, 1)) + torch.randint(-14, 4, (rows, -(-columns // 16))))
    return (torch.randn(rows, columns) * sizes.repeat_interleave(16, dim=1)[:, :columns]).to(dtype)


def every_finite_bf16():
    values = torch.arange(-(2**15), 2**15).to(torch.int16).view(BF16)
    return values[values.isfinite()]


def unpack(codes):
    return torch.stack([codes & 15, codes >> 4], dim=-1).flatten(-2).cpu()


@every_mode
@pytest.mark.parametrize("dtype", [BF16, FP16, FP32], ids=str)
def test_kernels_give_the_bytes_of_the_reference(cuda, mode, dtype):
    for rows, columns in (1, 32), (3, 2880), (67, 7168), (2, 32768 + 16416):
        assert_matches_reference(mode, spread(rows, columns, dtype).to(cuda))


@every_mode
@pytest.mark.parametrize("dtype", [BF16, FP16, FP32], ids=str)
def test_any_bit_pattern_gives_the_bytes_of_the_reference(cuda, mode, dtype):
    garbage = torch.randint(0, 256, (64, 256 * dtype.itemsize), dtype=torch.uint8).view(dtype)
    finite = garbage.nan_to_num(1.0, 2.0, -0.0)
    infinite = finite.clone()
    infinite[::3, 5], infinite[1::3, 77] = torch.inf, -torch.inf
    by_size = finite.flatten()[finite.flatten().abs().argsort()].view(finite.shape)
    for x in garbage, finite, infinite, by_size:
        assert_matches_reference(mode, x.to(cuda))


@every_mode
def test_random_shapes_strides_and_offsets(device, mode):
    draw, guards = random.Random(mode), Guards(device)
    for _ in range(6):
        leading = [draw.randint(1, 7) for _ in range(draw.randint(0, 3))]
        columns = draw.randint(1, 400) if mode.startswith("fp8") else 32 * draw.randint(1, 20)
        x = torch.randn(*leading, columns, dtype=BF16, device=device)
        assert_matches_reference(mode, guards.copy(x, offset=draw.randint(0, 8), row_padding=draw.choice([0, 0, 3])))
    assert_matches_reference(mode, spread(64, 96).to(device).T)
    guards.check()


@pytest.mark.parametrize(("columns", "group"), [(144, 128), (64, 128), (96, 16), (1040, 512), (144, 48), (160, 2**40)])
def test_fp8_groups(device, columns, group):
    x = spread(5, columns)
    result = quantize_fp8(x.to(device), group)
    for index, part in enumerate(x.float().split(group, dim=1)):
        scale = part.abs().amax(dim=1, keepdim=True).clamp(min=1e-4) / 448
        assert_same_bits(result.scales[:, index : index + 1], scale)
        assert_same_bits(result.values[:, index * group :][:, : part.shape[1]], (part / scale).to(torch.float8_e4m3fn))


@pytest.mark.parametrize(("columns", "group"), [(144, 128), (256, 128), (144, None), (37, 5)])
def test_fp8_kernels_stay_inside_their_outputs(cuda, columns, group):
    x, guards = spread(5, columns), Guards(cuda)
    expected = reference.quantize_fp8(x, group)
    values, scales = guards.empty(x.shape, torch.uint8), guards.empty(expected.scales.shape, FP32)
    ops.quantize_fp8_into(guards.copy(x.to(cuda)), values, scales, group)
    assert_same_fields(Fp8Tensor(values, scales, group), expected)
    guards.check()


def test_fp8_divides_every_pair_of_bf16_mantissas_exactly(device):
    """Many of these quotients are ties, which a multiplication by the reciprocal would miss."""
    mantissas = 1 + torch.arange(128) / 128
    x = torch.cat([mantissas[:, None], (mantissas / 2.0 ** torch.arange(1, 20)[:, None]).flatten().expand(128, -1)], 1)
    x = torch.nn.functional.pad(x, (0, 15))
    scales = mantissas[:, None] / 448
    expected = (x / scales).numpy().astype(ml_dtypes.float8_e4m3fn).view(np.uint8)
    assert_same_bits(quantize_fp8(x.to(device, BF16), None).values.view(torch.uint8), torch.from_numpy(expected))


def test_scales_round_up_to_a_power_of_two(device):
    x = torch.zeros(4, 128)
    x[:, 0] = torch.tensor([448.0, 448.0001, 447.0, 0.0])
    assert quantize_fp8(x.to(device), power_of_two=True).scales[:, 0].tolist() == [1.0, 2.0, 1.0, 2.0**-22]
    x[:, 0] = torch.tensor([6.0, 6.0000005, 5.9, 0.0])
    assert quantize_mxfp4(x.to(device)).scales.view(torch.uint8)[:, 0].tolist() == [127, 128, 127, 0]


def test_e2m1_ties_go_to_the_even_code(device):
    sizes = torch.tensor([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, 6])
    rounded = torch.tensor([0.0, 1, 1, 2, 2, 4, 4, 6])
    x, expected = (torch.cat([half, -half]).repeat(1, 2) for half in (sizes, rounded))
    assert_same_bits(quantize_nvfp4(x.to(device), 1.0).dequantize(FP32), expected)
    assert_same_bits(quantize_mxfp4(x.to(device)).dequantize(FP32), expected)


def test_e2m1_rounding_agrees_with_ml_dtypes_on_every_finite_bf16(device):
    values = every_finite_bf16()
    small, large = values[values.abs() <= 6], values[values.abs() > 6]
    # A 6 in the block makes its scale 1. Past 6 the scale grows, until at 448 it saturates and the codes do too.
    blocks = torch.full((len(small), 16), 6.0, dtype=BF16)
    blocks[:, 0] = small
    expected = torch.from_numpy(small.float().numpy().astype(ml_dtypes.float4_e2m1fn).view(np.uint8))
    assert_same_bits(unpack(quantize_nvfp4(blocks.to(device), 1.0).codes)[:, 0], expected)
    result = quantize_nvfp4(large[:, None].repeat(1, 16).to(device), 2.0**-12)
    assert_same_bits(unpack(result.codes)[:, 0], torch.where(large < 0, 15, 7).to(torch.uint8))
    every = torch.from_numpy(values.float().numpy().astype(ml_dtypes.float4_e2m1fn).view(np.uint8))
    assert_same_bits(unpack(reference.encode_e2m1(values.float())), every)


@pytest.mark.parametrize("dtype", [BF16, FP32], ids=str)
def test_fp4_agrees_with_torchao(device, dtype):
    nvfp4 = pytest.importorskip("torchao.prototype.mx_formats.nvfp4_tensor")
    mx = pytest.importorskip("torchao.prototype.mx_formats.mx_tensor")
    x = spread(64, 1024, dtype)
    for scale, amax in ("row", x.abs().amax(dim=1, keepdim=True)), ("tensor", x.abs().max()):
        result, global_scale = quantize_nvfp4(x.to(device), scale), amax.float() / 2688
        scales, codes = nvfp4.nvfp4_quantize(x, 16, global_scale)
        assert_same_bits(result.global_scale, global_scale)
        assert_same_bits(result.scales, scales)
        assert_same_bits(result.codes, codes)
    scales, codes = mx.to_mx(x, torch.float4_e2m1fn_x2, 32, mx.ScaleCalculationMode.RCEIL)
    result = quantize_mxfp4(x.to(device))
    assert_same_bits(result.scales, scales)
    assert_same_bits(result.codes, codes)


@pytest.mark.parametrize("shape", [(), (1,), (3, 1, 1), (5, 1), (3, 5, 1)], ids=str)
def test_given_global_scales_broadcast(device, shape):
    x, scale = spread(15, 48).view(3, 5, 48), torch.rand(shape) * 0.01 + 1e-4
    result = quantize_nvfp4(x.to(device), scale.to(device))
    assert_same_fields(result, reference.quantize_nvfp4(x, scale))
    by_row = reference.quantize_nvfp4(x.view(15, 48), scale.expand(3, 5, 1).reshape(15, 1))
    assert_same_bits(result.dequantize().view(15, 48), reference.dequantize(by_row))


@pytest.mark.parametrize("scale", ["row", "tensor"])
def test_divisor(device, scale):
    x = torch.full((2, 16), 3.0, dtype=BF16, device=device)
    result = ops.quantize_nvfp4_with_divisor(x, scale, 6.0)
    assert (result.global_scale == 0.5).all() and (result.scales.float() == 1).all() and (result.codes == 0x77).all()


@every_mode
def test_zero_and_tiny_rows(device, mode):
    x = torch.ones(3, 128)
    x[0], x[1], x[2, :16] = 0, 1e-30, 0
    result = quantize(mode, x.to(device, BF16))
    values = reference.dequantize(result, FP32)
    assert values.isfinite().all()
    assert (values[0] == 0).all() and (values[2, :16] == 0).all() and (values[1].abs() <= 2e-30).all()
    assert_rows_close(values[2], x[2], 0.07)


@every_mode
def test_nan_stays_visible_and_in_its_row(device, mode):
    clean = spread(4, 256)
    x = clean.clone()
    x[2, 201] = torch.nan
    values = reference.dequantize(quantize(mode, x.to(device)))
    assert values[2, 201].isnan()
    if mode != "nvfp4-tensor":
        assert_same_bits(values[[0, 1, 3]], reference.dequantize(quantize(mode, clean, reference))[[0, 1, 3]])


@every_mode
def test_no_rows(device, mode):
    for shape in (0, 64), (2, 0, 64):
        x = torch.empty(shape, dtype=BF16, device=device)
        assert_matches_reference(mode, x)
        assert quantize(mode, x).dequantize().shape == shape


@every_mode
def test_parameters_are_accepted_and_no_gradient_is_kept(device, mode):
    result = quantize(mode, torch.nn.Parameter(torch.ones(2, 128, dtype=BF16, device=device)))
    assert not any(field.requires_grad for field in fields(result))


@every_mode
def test_graph_replay_on_new_values(cuda, mode):
    x = spread(33, 1024).to(cuda)
    replay, result = capture(lambda: quantize(mode, x))
    x.copy_(spread(33, 1024) / 64)
    replay()
    assert_same_fields(result, quantize(mode, x.cpu(), reference))


@every_mode
def test_two_streams_and_repeats(cuda, mode):
    inputs = [torch.randn(512, 4096, dtype=BF16, device=cuda) * size for size in (1, 50)]
    expected = [quantize(mode, x, reference) for x in inputs]
    torch.cuda.synchronize()
    streams, results = [torch.cuda.Stream() for _ in inputs], []
    for turn in range(10):
        with torch.cuda.stream(streams[turn % 2]):
            results.append(quantize(mode, inputs[turn % 2]))
    torch.cuda.synchronize()
    for turn, result in enumerate(results):
        assert_same_fields(result, expected[turn % 2])


@every_mode
def test_past_two_to_the_31_elements(cuda, mode):
    x = torch.zeros(2**31 // 7168 + 3, 7168, dtype=BF16, device=cuda)
    x[-2:] = tail = spread(2, 7168).to(cuda)
    result, expected = quantize(mode, x), quantize(mode, tail, reference)
    del x
    for field, wanted in zip(fields(result), fields(expected), strict=True):
        assert_same_bits(field[-2:] if field.dim() else field, wanted)
    assert_same_bits(result.dequantize()[-2:], reference.dequantize(expected))


def test_torch_compile(device):
    def round_trips(x, scale):
        results = [quantize(mode, x) for mode in MODES] + [quantize_nvfp4(x, scale)]
        return results, [result.dequantize() for result in results]

    compiled = torch.compile(round_trips, fullgraph=True, backend="aot_eager" if device.type == "cpu" else "inductor")
    for rows in 3, 5:  # the second is traced with a symbolic row count
        arguments = spread(rows, 256).to(device), torch.full((rows, 1), 0.01, device=device)
        for have, want in zip(*(zip(*f(*arguments), strict=True) for f in (compiled, round_trips)), strict=True):
            assert_same_fields(have[0], want[0])
            assert_same_bits(have[1], want[1])


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: quantize_nvfp4(x[:, :24]), ValueError, r"multiple of 16, but has \(2, 24\)"),
        (lambda x: quantize_mxfp4(x[:, :48]), ValueError, "multiple of 32"),
        (lambda x: quantize_fp8(x[:, :0]), ValueError, "K positive"),
        (lambda x: quantize_fp8(x[0, 0]), ValueError, r"but has \(\)"),
        (lambda x: quantize_fp8(x[:1].expand(2**31, 64)), ValueError, "at most"),
        (lambda x: quantize_mxfp4(x.double()), TypeError, "x must have dtype.*float64"),
        (lambda x: quantize_nvfp4([1.0]), TypeError, "x must be a tensor"),
        (lambda x: quantize_nvfp4(x, "column"), ValueError, 'global_scale.*"column"'),
        (lambda x: quantize_nvfp4(x, None), TypeError, "global_scale.*NoneType"),
        (lambda x: quantize_nvfp4(x, x[:, 0]), ValueError, r"broadcast to \(2, 1\), but has shape \(2,\)"),
        (lambda x: quantize_nvfp4(x, x[0, 0].half()), TypeError, "global_scale must have dtype"),
        (lambda x: quantize_fp8(x, 0), ValueError, "group must be positive"),
        (lambda x: quantize_fp8(x, True), TypeError, "group must be an int"),
        (lambda x: quantize_fp8(x, power_of_two="yes"), TypeError, "power_of_two"),
        *[
            (functools.partial(quantize_nvfp4, global_scale=bad), ValueError, "global_scale must be positive")
            for bad in (0, -1.0, float("nan"), float("inf"), 1e-60)
        ],
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call(torch.ones(2, 64))
