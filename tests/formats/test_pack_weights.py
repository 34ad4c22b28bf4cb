import pytest
import torch

from dsv4_cute import Mxfp4Tensor, Nvfp4Tensor, SwiGLU, pack_weights
from dsv4_cute.formats import packed as packing
from testkit.gemm import MAGNITUDES, MODES, exact_values, ones, pack, random_bytes, random_fp4
from tests.support.packed import assert_same_packing, awkward_weights


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("shape", [(1, 16, 32), (3, 80, 160), (2, 256, 256), (144, 96)])
def test_dequantize_gives_the_values_back(device, mode, shape):
    weights = random_fp4(mode, shape, device)
    packed = pack(mode, weights)
    assert (packed.shape, packed.device, packed.compute) == (shape, device, MODES[mode][1])
    assert torch.equal(packed.dequantize(torch.float64), exact_values(weights))
    assert torch.equal(packed.dequantize(), weights.dequantize())


@pytest.mark.parametrize("mode", MODES)
def test_large_experts_are_packed_in_chunks(monkeypatch, mode):
    monkeypatch.setattr(packing, "_CHUNK_WEIGHTS", 2 * 64 * 160)
    weights = random_fp4(mode, (2, 336, 160), "cpu")
    assert torch.equal(pack(mode, weights).dequantize(torch.float64), exact_values(weights))


def test_every_nvfp4_scale_is_exact(device):
    scales = torch.tensor([*range(0x7F), 0x80], dtype=torch.uint8, device=device).view(16, 8)
    weights = Nvfp4Tensor(random_bytes(0, 256, (16, 64), device), scales, 0.3)
    assert torch.equal(pack_weights(weights).dequantize(torch.float64), exact_values(weights))


@pytest.mark.parametrize(("compute", "binades"), [("bf16", 30), ("fp8", 11)])
@pytest.mark.parametrize("largest", [40, 127, 254])
def test_mxfp4_blocks_far_below_their_row_are_re_rounded(device, compute, binades, largest):
    below = torch.arange(binades + 8, device=device)
    codes = torch.tensor([0x10, 0x32, 0x54, 0x76, 0x98, 0xBA, 0xDC, 0xFE], dtype=torch.uint8, device=device)
    weights = Mxfp4Tensor(codes.repeat(16, 2 * len(below)), (largest - below).to(torch.uint8).repeat(16, 1))
    have, exact = pack_weights(weights, compute=compute).dequantize(torch.float64), exact_values(weights)
    kept = 32 * (binades + 1)
    assert torch.equal(have[:, :kept], exact[:, :kept])
    grid = torch.tensor(MAGNITUDES, dtype=torch.float64, device=device) * 2.0 ** (largest - 127 - binades)
    nearest = (exact[:, kept:, None].abs() - grid).abs().amin(-1)
    assert torch.equal((have - exact)[:, kept:].abs(), nearest)


def test_fp8_fast_packs_the_bytes_of_fp8(device):
    weights = awkward_weights("mxfp4", (2, 80, 160), device)
    fast, fp8 = (pack_weights(weights, compute=compute) for compute in ("fp8_fast", "fp8"))
    assert fast.compute == fast.to(device).compute == "fp8_fast"
    assert_same_packing(fast, fp8)
    assert torch.equal(fast.dequantize(torch.float64), fp8.dequantize(torch.float64))


def test_a_block_of_zeros_does_not_set_its_rows_range():
    codes, scales = random_bytes(0, 256, (16, 32), "cpu"), torch.tensor([127, 0], dtype=torch.uint8).repeat(16, 1)
    codes[:, :16] = 0x80
    weights = Mxfp4Tensor(codes, scales)
    assert torch.equal(pack_weights(weights, compute="fp8").dequantize(torch.float64), exact_values(weights))


@pytest.mark.parametrize("mode", MODES)
def test_the_result_is_no_larger_than_its_source_and_8_bytes_a_row(mode):
    weights = ones(mode, 2, 128, "cpu")
    scale_bytes = weights.scales.nbytes // (2 if "fp8" in mode else 1)
    assert pack(mode, weights).nbytes == weights.codes.nbytes + scale_bytes + 8 * 2 * 128


@pytest.mark.parametrize(("mode", "byte"), [("nvfp4", 0x7F), ("nvfp4", 0xFF), ("nvfp4", 0x81), ("mxfp4", 0xFF)])
def test_a_bad_scale_is_named(mode, byte):
    weights = ones(mode, 3, 32, "cpu")
    weights.scales.view(torch.uint8)[2, 21, 3] = byte
    with pytest.raises(ValueError, match="expert 2, row 21"):
        pack_weights(weights)


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -1.0, 2.0**120])
def test_a_bad_global_scale_is_named(value):
    global_scale = torch.ones(3, 32, 1)
    global_scale[1, 17] = value
    with pytest.raises(ValueError, match=r"expert 1, row 17 .* global scale"):
        pack_weights(ones("nvfp4", 3, 32, "cpu", global_scale=global_scale))


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: pack_weights(torch.ones(16, 32)), TypeError, "Nvfp4Tensor"),
        (lambda: pack_weights(ones("nvfp4", 1, 24, "cpu")), ValueError, "multiple of 16, but N is 24"),
        (lambda: pack_weights(ones("nvfp4", 0, 16, "cpu")), ValueError, "no size 0"),
        (lambda: pack_weights(ones("nvfp4", 1, 16, "cpu"), compute="fp8"), ValueError, "NVFP4 weights, but is 'fp8'"),
        (lambda: pack_weights(ones("mxfp4", 2, 16, "cpu"), bias=torch.ones(16)), ValueError, r"bias .* \(2, 16\)"),
        (lambda: SwiGLU(0.0), ValueError, "None for no limit"),
        (lambda: SwiGLU(torch.nan), ValueError, "limit"),
        (lambda: SwiGLU(1e39), ValueError, r"limit must be within fp32's range.* 1e\+39"),
        (lambda: SwiGLU(10**400), ValueError, "limit must be within fp32's range"),
        (lambda: SwiGLU(alpha=-1e39), ValueError, "alpha must be within fp32's range"),
        (lambda: SwiGLU(up_offset=1e39), ValueError, "up_offset must be within fp32's range"),
        (lambda: SwiGLU(alpha="1"), TypeError, "alpha"),
    ],
)
def test_bad_arguments(call, error, words):
    with pytest.raises(error, match=words):
        call()
