"""The weight of an FP8 projection. The constructor checks shapes, types and devices, and reads no values."""

import torch

from dsv4_cute.checks import check_tensor
from dsv4_cute.formats.tensors import FP8_GROUP

CHUNK_WEIGHTS = 2**21
_LONGEST_AXIS = 2**28  # the kernel counts the bytes of a row of x or of the result in 32 bits

_SCALE_TYPES = (torch.float32, torch.bfloat16, torch.float16)
_EXPONENT_TYPES = (torch.float8_e8m0fnu, torch.uint8)


class Fp8Weight:
    """E4M3 values (N, K), with K a multiple of 128. A weight is value x row scale x block scale + code x step.

    `row_scales` is (N,) or (N, 1). `block_scales` has one for each 128 x 128 block, as a float or as E8M0. Either may
    be None, which means 1. `residual` (N, K/2) holds two's-complement INT4 codes, the even one in the low nibble, and
    `residual_scales` (N, K/128) their steps. Scales are kept as fp32.
    """

    def __init__(
        self,
        values: torch.Tensor,
        row_scales: torch.Tensor | None = None,
        block_scales: torch.Tensor | None = None,
        *,
        residual: torch.Tensor | None = None,
        residual_scales: torch.Tensor | None = None,
    ) -> None:
        check_tensor("values", values, (torch.float8_e4m3fn, torch.uint8, torch.int8), ("N", "K"))
        check_shape("values", values)
        (rows, columns), device = values.shape, values.device
        groups = columns // FP8_GROUP
        if row_scales is not None:
            if isinstance(row_scales, torch.Tensor) and row_scales.shape == (rows, 1):
                row_scales = row_scales[:, 0]
            check_tensor("row_scales", row_scales, _SCALE_TYPES, (rows,), device)
            row_scales = row_scales.float()
        if block_scales is not None:
            blocks = ((rows + FP8_GROUP - 1) // FP8_GROUP, groups)
            check_tensor("block_scales", block_scales, _SCALE_TYPES + _EXPONENT_TYPES, blocks, device)
            if block_scales.dtype == torch.uint8:
                block_scales = block_scales.view(torch.float8_e8m0fnu)
            block_scales = block_scales.float()
        if residual is not None or residual_scales is not None:
            check_tensor("residual", residual, (torch.uint8,), (rows, columns // 2), device)
            check_tensor("residual_scales", residual_scales, (torch.float32,), (rows, groups), device)
        self.values = values if values.dtype == torch.float8_e4m3fn else values.view(torch.float8_e4m3fn)
        self.row_scales, self.block_scales = row_scales, block_scales
        self.residual, self.residual_scales = residual, residual_scales

    @property
    def shape(self) -> torch.Size:
        return self.values.shape

    @property
    def device(self) -> torch.device:
        return self.values.device

    def to(self, device: torch.device | str | int) -> "Fp8Weight":
        if not isinstance(device, torch.device | str | int):
            raise TypeError(f"device must be a device, but is {device!r}; dequantize(dtype) changes the type")
        optional = self.row_scales, self.block_scales, self.residual, self.residual_scales
        rows, blocks, residual, steps = (None if field is None else field.to(device) for field in optional)
        return Fp8Weight(self.values.to(device), rows, blocks, residual=residual, residual_scales=steps)

    def dequantize(self, dtype: torch.dtype = torch.bfloat16) -> torch.Tensor:
        """The weights, for inspection: plain torch on any device, in fp32, or in float64 for float64."""
        if dtype not in (*_SCALE_TYPES, torch.float64):
            raise TypeError(f"dtype must be torch.bfloat16, float16, float32 or float64, but is {dtype}")
        result = torch.empty(self.shape, dtype=dtype, device=self.device)
        for rows in row_chunks(self.shape):
            result[rows] = dequantize_chunk(self, rows, torch.promote_types(dtype, torch.float32))
        return result

    def __repr__(self) -> str:
        return f"Fp8Weight(shape={tuple(self.shape)}, residual={self.residual is not None}, device={self.device})"


def check_shape(name: str, matrix: torch.Tensor) -> None:
    if matrix.shape[1] == 0 or matrix.shape[1] % FP8_GROUP:
        raise ValueError(
            f"{name} must have shape (N, K) with K a positive multiple of {FP8_GROUP}, but has {tuple(matrix.shape)}"
        )
    if max(matrix.shape) > _LONGEST_AXIS:
        raise ValueError(
            f"{name} may have at most {_LONGEST_AXIS} rows and as many columns, but is {tuple(matrix.shape)}"
        )


def row_chunks(shape: torch.Size) -> list[slice]:
    """Whole blocks of rows, about `CHUNK_WEIGHTS` at a time, which bounds the memory that temporaries take."""
    step = max(1, CHUNK_WEIGHTS // shape[1] // FP8_GROUP) * FP8_GROUP
    return [slice(first, first + step) for first in range(0, shape[0], step)]


def dequantize_chunk(weight: Fp8Weight, rows: slice, dtype: torch.dtype) -> torch.Tensor:
    """One of the `row_chunks`, computed in `dtype`."""
    groups = weight.values[rows].to(dtype).unflatten(1, (-1, FP8_GROUP))
    if weight.row_scales is not None:
        groups = groups * weight.row_scales[rows, None, None]
    if weight.block_scales is not None:
        blocks = weight.block_scales[rows.start // FP8_GROUP : rows.stop // FP8_GROUP]
        groups = groups * blocks.repeat_interleave(FP8_GROUP, dim=0)[: len(groups), :, None]
    if weight.residual is not None and weight.residual_scales is not None:
        pairs = weight.residual[rows].view(torch.int8)
        codes = torch.stack([pairs << 4 >> 4, pairs >> 4], dim=-1).reshape(groups.shape)
        groups = groups + codes.to(dtype) * weight.residual_scales[rows, :, None]
    return groups.flatten(1)
