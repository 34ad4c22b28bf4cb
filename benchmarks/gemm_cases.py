"""The grouped GEMM's benchmark cases: shapes, routings, random operands, and a check against float64."""

import math
from typing import NamedTuple

import torch

from dsv4_cute import Fp8Tensor, Mxfp4Tensor, Nvfp4Tensor
from dsv4_cute.ops.quantize.reference import dequantize
from testkit.compare import row_errors

Weights = Nvfp4Tensor | Mxfp4Tensor
Rows = torch.Tensor | Fp8Tensor

TOP_K = 6
SWIGLU_LIMIT = 10.0
# A load is the mean number of rows for an expert, or "token": one row for each of TOP_K experts.
LOADS = ("token", "2", "16", "64", "256", "1024")


class Mode(NamedTuple):
    compute: str
    bytes_per_weight: float  # as we pack them
    tensor_core_type: torch.dtype
    error_bound: float  # for each row, without SwiGLU
    group: int | None = None  # FP8 rows arrive with a scale for so many columns; None is one for the row

    @property
    def fp8(self) -> bool:
        return self.tensor_core_type == torch.float8_e4m3fn


MODES = {
    "nvfp4": Mode("bf16", 1 / 2 + 1 / 16, torch.bfloat16, 4e-3),
    "mxfp4": Mode("bf16", 1 / 2 + 1 / 32, torch.bfloat16, 4e-3),
    "mxfp4-fp8": Mode("fp8", 1 / 2 + 1 / 64, torch.float8_e4m3fn, 6e-3, group=128),
    "mxfp4-fp8-fast": Mode("fp8_fast", 1 / 2 + 1 / 64, torch.float8_e4m3fn, 6e-3),
}
SWIGLU_ERROR_BOUND = 6e-3


class Gemm(NamedTuple):
    name: str
    experts: int
    n: int
    k: int
    loads: tuple[str, ...] = LOADS
    skewed: bool = False  # one expert takes half of all rows


_FEW_LOADS = ("token", "16", "256")
SETS = {
    # One GPU's share of eight, at six loads: the 24 cases.
    "v4": (
        Gemm("pro.gate_up", 48, 6144, 7168),
        Gemm("pro.down", 48, 7168, 3072),
        Gemm("flash.gate_up", 32, 4096, 4096),
        Gemm("flash.down", 32, 4096, 2048),
    ),
    # Shapes that the tile plans were not tuned on.
    "untuned": (
        Gemm("h5120.gate_up", 32, 4608, 5120, _FEW_LOADS),
        Gemm("h5120.down", 32, 5120, 2304, _FEW_LOADS),
        Gemm("gpt-oss.gate_up", 32, 5760, 2880, _FEW_LOADS),
        Gemm("gpt-oss.down", 32, 2880, 2880, _FEW_LOADS),
        Gemm("pro.tp8.gate_up", 384, 768, 7168, ("token", "2", "128")),
        Gemm("pro.tp8.down", 384, 7168, 384, ("token", "2", "128")),
        Gemm("pro.down.skewed", 48, 7168, 3072, ("16", "256"), skewed=True),
        Gemm("flash.gate_up.skewed", 32, 4096, 4096, ("16", "256"), skewed=True),
    ),
}


def routings(gemm: Gemm, load: str) -> list[torch.Tensor]:
    """The rows of each expert, on the CPU, in several random draws that together read far more than L2 holds."""
    experts, draws = gemm.experts, torch.Generator().manual_seed(0)
    if load == "token":
        order = torch.randperm(experts, generator=draws)
        picks = [order[first : first + TOP_K] for first in range(0, experts - TOP_K + 1, TOP_K)]
    else:
        picks = [torch.randint(experts, (experts * int(load),), generator=draws) for _ in range(4)]
    if gemm.skewed:
        for pick in picks:
            pick[: len(pick) // 2] = int(pick[0])
    return [torch.bincount(pick, minlength=experts) for pick in picks]


def random_weights(mode: str, gemm: Gemm, device: torch.device) -> Weights:
    """Random codes and scales, which is far quicker than quantizing. Outputs come out near unit size."""

    def random_bytes(low: int, high: int, per_row: int) -> torch.Tensor:
        return torch.randint(low, high, (gemm.experts, gemm.n, per_row), dtype=torch.uint8, device=device)

    codes = random_bytes(0, 256, gemm.k // 2)
    if mode != "nvfp4":
        return Mxfp4Tensor(codes, random_bytes(118, 121, gemm.k // 32))  # 2^-9 to 2^-7
    global_scale = (1 + torch.rand(gemm.experts, 1, 1, device=device)) / (1000 * math.sqrt(gemm.k))
    return Nvfp4Tensor(codes, random_bytes(0x68, 0x7F, gemm.k // 16), global_scale)  # 64 to 448


def random_rows(mode: str, rows: int, k: int, device: torch.device) -> Rows:
    x = torch.randn(rows, k, dtype=torch.bfloat16, device=device)
    if not MODES[mode].fp8:
        return x
    group = MODES[mode].group
    scales = torch.randint(-7, -4, (rows, math.ceil(k / (group or k))), device=device).float().exp2()
    return Fp8Tensor((x * 64).clamp(-448, 448).to(torch.float8_e4m3fn), scales, group)


def expert_of(weights: Weights, index: int | slice) -> Weights:
    if isinstance(weights, Nvfp4Tensor):
        return Nvfp4Tensor(weights.codes[index], weights.scales[index], weights.global_scale[index])
    return Mxfp4Tensor(weights.codes[index], weights.scales[index])


class Expected:
    """Float64 results for all rows of three experts: the first and the last that have any, and the fullest."""

    def __init__(self, x: Rows, weights: Weights, counts: torch.Tensor) -> None:
        ends, live = counts.cumsum(0).tolist(), counts.nonzero().flatten().tolist()
        self.parts = []
        for expert in sorted({live[0], live[-1], int(counts.argmax())}):
            rows = slice(ends[expert] - int(counts[expert]), ends[expert])
            is_fp8 = isinstance(x, Fp8Tensor)
            values = (
                dequantize(Fp8Tensor(x.values[rows], x.scales[rows], x.group), torch.float64) if is_fp8 else x[rows]
            )
            self.parts.append((rows, values.double() @ dequantize(expert_of(weights, expert), torch.float64).T))

    def worst_row_error(self, out: torch.Tensor, *, swiglu: bool = False) -> float:
        errors = [row_errors(out[rows], _swiglu(exact) if swiglu else exact) for rows, exact in self.parts]
        return float(torch.cat(errors).max())


def _swiglu(sums: torch.Tensor) -> torch.Tensor:
    gate, up = sums.chunk(2, dim=-1)
    return torch.nn.functional.silu(gate.clamp(max=SWIGLU_LIMIT)) * up.clamp(-SWIGLU_LIMIT, SWIGLU_LIMIT)
