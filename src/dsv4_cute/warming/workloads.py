"""Calls of every public operation at a model's shapes, on seeded inputs, in every form that warm-up covers.

`dsv4-cute check` compares them between the GPU and the CPU. Tests use them to show that warm-up misses nothing.
"""

import functools
import itertools
import zlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from dsv4_cute.formats.experts import Experts
from dsv4_cute.formats.fp8_weight import Fp8Weight
from dsv4_cute.formats.packed import PackedWeights, pack_weights
from dsv4_cute.formats.swiglu import SwiGLU
from dsv4_cute.formats.swizzle import TILE_ROWS, padded_shape
from dsv4_cute.formats.tensors import Fp8Tensor, Mxfp4Tensor, Nvfp4Tensor
from dsv4_cute.ops.expert_scales import gather_expert_scales
from dsv4_cute.ops.fp8_gemv import fp8_gemv, quantize_fp8_weight
from dsv4_cute.ops.grouped_gemm import run_grouped_gemm
from dsv4_cute.ops.indexer import indexer_scores, indexer_topk
from dsv4_cute.ops.mhc import mhc_post, mhc_pre, mhc_rmsnorm_quantize_nvfp4
from dsv4_cute.ops.moe import run_moe
from dsv4_cute.ops.paged_indexer import paged_indexer_topk, store_indexer_keys
from dsv4_cute.ops.quantize import quantize_fp8, quantize_mxfp4, quantize_nvfp4
from dsv4_cute.ops.swizzle import swizzle_scales, unswizzle_scales
from dsv4_cute.ops.topk import topk_indices
from dsv4_cute.warming.kernel_lists import FLOAT_TYPES, NVFP4_SCALES, expert_modes
from dsv4_cute.warming.manifest import Manifest

BF16, FP16, FP32 = FLOAT_TYPES
_KEYS, _PAGE, _HEAD_DIM = 2560, 64, 128  # more keys than any top-k keeps
_QUANTIZED_ROWS = {"bf16": ("fp8", "nvfp4", "mxfp4", "fp8 by 12"), "fp8": ("fp8",), "fp4": ("nvfp4",)}
# Where the intermediate rows are quantized, a last-bit difference between the two sides can move them to other codes.
_MOE_TOLERANCES = {"bf16": 1e-2, "fp8": 3e-2, "fp4": 1e-1}


class Inputs:
    """Random tensors on `device`. They depend only on what is asked for and on `source`, the device that draws them."""

    def __init__(self, device: torch.device, source: torch.device | None = None) -> None:
        self.device, self.source = device, source or device
        self.packed = functools.cache(self._packed)

    def _generator(self, *request: object) -> torch.Generator | None:
        if self.source.type == "meta":
            return None
        return torch.Generator(self.source).manual_seed(zlib.crc32(repr(request).encode()))

    def normal(self, *shape: int, dtype: torch.dtype = BF16, std: float = 1.0) -> torch.Tensor:
        values = torch.empty(shape, dtype=dtype if dtype in FLOAT_TYPES else BF16, device=self.source)
        if not values.is_meta:
            values.normal_(std=std, generator=self._generator(shape))
        return values.to(dtype).to(self.device)

    def integers(self, low: int, high: int, *shape: int, dtype: torch.dtype = torch.uint8) -> torch.Tensor:
        values = torch.empty(shape, dtype=dtype, device=self.source)
        if not values.is_meta:
            values.random_(low, high, generator=self._generator(low, high, shape))
        return values.to(self.device)

    def scales(self, *shape: int) -> torch.Tensor:
        return self.integers(1, 9, *shape, dtype=FP32) / 256

    def rows(self, kind: str | torch.dtype, *shape: int) -> Any:
        """Values of about 1 / sqrt(K), which keeps their products near 1; unquantized ones are about 1."""
        *leading, k = shape
        if isinstance(kind, torch.dtype):
            return self.normal(*shape, dtype=kind)
        if kind.startswith("fp8"):
            group = {"fp8": 128, "fp8 by row": None, "fp8 by 12": 12}[kind]
            values = self.normal(*shape, dtype=torch.float8_e4m3fn)
            return Fp8Tensor(values, self.scales(*leading, -(-k // (group or k))), group)
        codes = self.integers(0, 256, *leading, k // 2)
        if kind == "mxfp4":
            return Mxfp4Tensor(codes, self.integers(118, 121, *leading, k // 32))
        return Nvfp4Tensor(codes, self.integers(0x20, 0x38, *leading, k // 16), self.scales(*leading, 1))

    def _packed(self, format: str, compute: str, experts: int, n: int, k: int, bias: bool) -> PackedWeights:
        biases = self.normal(experts, n) if bias else None
        return pack_weights(self.rows(format, experts, n, k), bias=biases, compute=compute)


class Workload(NamedTuple):
    """`tolerance` bounds each row's relative error; for indices, the share of a row's that may differ."""

    operation: str
    form: str
    tolerance: float
    run: Callable[[Inputs, int], Any]  # of the inputs and a token count


def workloads(model: Manifest, *, compute: str | None = None) -> Iterator[Workload]:
    def forms(function: Callable[..., Any], tolerance: float, **choices: Any) -> Iterator[Workload]:
        for values in itertools.product(*choices.values()):
            form = dict(zip(choices, values, strict=True))
            text = ", ".join(f"{name}={str(value).removeprefix('torch.')}" for name, value in form.items())
            yield Workload(function.__name__[1:], text, tolerance, functools.partial(function, model, **form))

    both = False, True
    yield from forms(_quantize_nvfp4, 0, dtype=FLOAT_TYPES, scale=NVFP4_SCALES)
    yield from forms(_quantize_mxfp4, 0, dtype=FLOAT_TYPES)
    yield from forms(_quantize_fp8, 0, dtype=FLOAT_TYPES, group=(128, None))
    yield from forms(_dequantize, 0, dtype=FLOAT_TYPES, rows=("nvfp4", "mxfp4", "fp8", "fp8 by row"))
    yield from forms(_swizzle_scales, 0)
    for format, mode in expert_modes(model.experts, compute) if model.experts else ():
        weights = {"format": [format], "compute": [mode]}
        rows = BF16, FP16, *_QUANTIZED_ROWS[mode]
        yield from forms(_run_grouped_gemm, 6e-3, **weights, rows=rows, down=both)
        yield from forms(_run_moe, _MOE_TOLERANCES[mode], **weights, rows=(BF16, FP16), weights=FLOAT_TYPES)
    if model.experts and "nvfp4" in model.experts.formats:
        yield from forms(_gather_expert_scales, 0, offsets=(torch.int32, torch.int64))
    if model.streams:
        # A last-bit difference can move a value to the next 4-bit code.
        yield from forms(_mhc_rmsnorm_quantize_nvfp4, 5e-2, gates=(BF16, FP32), weight=(BF16, FP32))
        yield from forms(_mhc_pre, 4e-3, weight=(BF16, FP32))
        yield from forms(_mhc_post, 4e-3)
    if model.indexer:
        yield from forms(_topk_indices, 0, sorted=both)
        yield from forms(_indexer_scores, 4e-3)
        yield from forms(_indexer_topk, 2e-2, workspace_mib=(64, 1))
        yield from forms(_paged_indexer_topk, 2e-2, queries=(1, 2, 3, 4, 8))
        yield from forms(_store_indexer_keys, 0, slots=(torch.int32, torch.int64))
    if model.vocabulary:
        yield from forms(_quantize_fp8_weight, 0, dtype=FLOAT_TYPES, residual=both)
        yield from forms(_fp8_gemv, 6e-3, outputs=(model.hidden, model.vocabulary), rows=(BF16, "fp8"), residual=both)


def _quantize_nvfp4(model: Manifest, inputs: Inputs, tokens: int, dtype: torch.dtype, scale: str) -> Any:
    global_scale: Any = {"number": 0.01, "given": inputs.scales(tokens, 1)}.get(scale, scale)
    return quantize_nvfp4(inputs.rows(dtype, tokens, model.hidden), global_scale)


def _quantize_mxfp4(model: Manifest, inputs: Inputs, tokens: int, dtype: torch.dtype) -> Any:
    return quantize_mxfp4(inputs.rows(dtype, tokens, model.hidden))


def _quantize_fp8(model: Manifest, inputs: Inputs, tokens: int, dtype: torch.dtype, group: int | None) -> Any:
    return quantize_fp8(inputs.rows(dtype, tokens, model.hidden), group)


def _dequantize(model: Manifest, inputs: Inputs, tokens: int, dtype: torch.dtype, rows: str) -> Any:
    return inputs.rows(rows, tokens, model.hidden).dequantize(dtype)


def _swizzle_scales(model: Manifest, inputs: Inputs, tokens: int) -> Any:
    flat = swizzle_scales(inputs.integers(0, 256, tokens, model.hidden // 16))
    return flat, unswizzle_scales(flat, tokens, model.hidden // 16)


def _experts(model: Manifest, inputs: Inputs, format: str, compute: str) -> Experts:
    assert model.experts
    count, hidden, intermediate = model.experts.count, model.hidden, model.experts.intermediate
    gate_up = inputs.packed(format, compute, count, 2 * intermediate, hidden, model.experts.bias)
    return Experts(gate_up, inputs.packed(format, compute, count, hidden, intermediate, model.experts.bias), SwiGLU(10))


def _run_grouped_gemm(
    model: Manifest, inputs: Inputs, tokens: int, format: str, compute: str, rows: str | torch.dtype, down: bool
) -> Any:
    experts = _experts(model, inputs, format, compute)
    weights, swiglu = (experts.down, None) if down else (experts.gate_up, experts.swiglu)
    ends = torch.arange(1, experts.num_experts + 1, device=inputs.device) * tokens // experts.num_experts
    x = inputs.rows(rows, tokens, weights.shape[-1])
    return run_grouped_gemm(x, weights, ends, swiglu=swiglu)


def _run_moe(
    model: Manifest, inputs: Inputs, tokens: int, format: str, compute: str, rows: torch.dtype, weights: torch.dtype
) -> Any:
    assert model.experts
    slots = tokens, model.experts.top_k
    ids = inputs.integers(0, model.experts.count, *slots, dtype=torch.int32)
    experts = _experts(model, inputs, format, compute)
    return run_moe(inputs.rows(rows, tokens, model.hidden), experts, ids, (32 * inputs.scales(*slots)).to(weights))


def _gather_expert_scales(model: Manifest, inputs: Inputs, tokens: int, offsets: torch.dtype) -> Any:
    ends, blocks = torch.tensor([tokens // 3, tokens], dtype=offsets).to(inputs.device), model.hidden // 16
    swizzled = inputs.integers(0, 256, *padded_shape(tokens + TILE_ROWS, blocks))
    return gather_expert_scales(swizzled, ends, [inputs.scales(2)], tokens, blocks)


def _mhc_rmsnorm_quantize_nvfp4(
    model: Manifest, inputs: Inputs, tokens: int, gates: torch.dtype, weight: torch.dtype
) -> Any:
    assert model.streams
    streams, mix = inputs.normal(tokens, model.streams, model.hidden), inputs.normal(tokens, model.streams, dtype=gates)
    return mhc_rmsnorm_quantize_nvfp4(streams, mix, inputs.normal(model.hidden, dtype=weight))


def _mhc_pre(model: Manifest, inputs: Inputs, tokens: int, weight: torch.dtype) -> Any:
    fn = inputs.normal(24, 4 * model.hidden, dtype=FP32, std=0.01)
    scale, base = inputs.normal(3, dtype=FP32), inputs.normal(24, dtype=FP32)
    return mhc_pre(inputs.normal(tokens, 4, model.hidden), fn, scale, base, inputs.normal(model.hidden, dtype=weight))


def _mhc_post(model: Manifest, inputs: Inputs, tokens: int) -> Any:
    post, comb = inputs.normal(tokens, 4, dtype=FP32), inputs.normal(tokens, 4, 4, dtype=FP32)
    return mhc_post(inputs.normal(tokens, model.hidden), inputs.normal(tokens, 4, model.hidden), post, comb)


def _topk_indices(model: Manifest, inputs: Inputs, tokens: int, sorted: bool) -> Any:
    assert model.indexer
    indices = topk_indices(inputs.normal(tokens, _KEYS, dtype=FP32), model.indexer.top_k, sorted=sorted)
    return indices.float() if sorted else indices  # as floats they are compared in order


def _indexer_operands(model: Manifest, inputs: Inputs, tokens: int, keys: int = _KEYS) -> tuple[Any, Any, Any]:
    assert model.indexer
    q = inputs.normal(tokens, model.indexer.heads, _HEAD_DIM)
    return q, inputs.rows("fp8", keys, _HEAD_DIM), inputs.normal(tokens, model.indexer.heads, dtype=FP32)


def _indexer_scores(model: Manifest, inputs: Inputs, tokens: int) -> Any:
    ends = inputs.integers(_KEYS // 2, _KEYS, tokens, dtype=torch.int32)
    return indexer_scores(*_indexer_operands(model, inputs, tokens), ends=ends)


def _indexer_topk(model: Manifest, inputs: Inputs, tokens: int, workspace_mib: int) -> Any:
    assert model.indexer
    # One query whose scores exceed the workspace must take its keys in several runs.
    operands = _indexer_operands(model, inputs, tokens, 2**18 + 1 if tokens == 1 else _KEYS)
    return indexer_topk(*operands, model.indexer.top_k, max_workspace_bytes=workspace_mib << 20)


def _key_cache(inputs: Inputs, keys: int, slots: torch.dtype) -> torch.Tensor:
    cache = torch.zeros(-(-keys // _PAGE), _PAGE, 1, _HEAD_DIM + 4, dtype=torch.uint8, device=inputs.device)
    store_indexer_keys(cache, inputs.normal(keys, _HEAD_DIM), torch.arange(keys, dtype=slots, device=inputs.device))
    return cache


def _store_indexer_keys(model: Manifest, inputs: Inputs, tokens: int, slots: torch.dtype) -> Any:
    return _key_cache(inputs, tokens, slots)


def _paged_indexer_topk(model: Manifest, inputs: Inputs, tokens: int, queries: int) -> Any:
    assert model.indexer
    sequences, pages = max(1, tokens // queries), _KEYS // _PAGE
    q, _, weights = _indexer_operands(model, inputs, sequences * queries, keys=1)
    lengths = inputs.integers(_KEYS - 256, _KEYS, sequences, queries, dtype=torch.int32)
    table = torch.arange(pages, dtype=torch.int32, device=inputs.device).flip(0).repeat(sequences, 1)
    cache = _key_cache(inputs, _KEYS, torch.int32)
    return paged_indexer_topk(q.unflatten(0, (-1, queries)), cache, weights, lengths, table, model.indexer.top_k)


def _quantize_fp8_weight(model: Manifest, inputs: Inputs, tokens: int, dtype: torch.dtype, residual: bool) -> Any:
    return quantize_fp8_weight(inputs.rows(dtype, 256, model.hidden), residual=residual)


def _fp8_gemv(
    model: Manifest, inputs: Inputs, tokens: int, outputs: int, rows: str | torch.dtype, residual: bool
) -> Any:
    k = model.hidden
    weight = Fp8Weight(
        inputs.normal(outputs, k, dtype=torch.float8_e4m3fn),
        inputs.scales(outputs),
        residual=inputs.integers(0, 256, outputs, k // 2) if residual else None,
        residual_scales=inputs.scales(outputs, k // 128) / 8 if residual else None,
    )
    return fp8_gemv(inputs.rows(rows, tokens, k), weight)
