"""The native FP4 GEMM has never met its hardware, so on each GPU it must first agree with the portable kernel."""

import itertools

import torch

from dsv4_cute import jit
from dsv4_cute.formats.packed import pack_weights
from dsv4_cute.formats.swiglu import SwiGLU
from dsv4_cute.formats.tensors import NVFP4_BLOCK, Nvfp4Tensor
from dsv4_cute.jit import KernelSpec
from dsv4_cute.jit.errors import SelfCheckFailed
from dsv4_cute.jit.runtime import record_loads
from dsv4_cute.ops.fp4_gemm.launch import ARRANGE_ROWS, launch_fp4_gemm, native_gemm
from dsv4_cute.ops.grouped_gemm.launch import gemm_kernels, launch_gemm
from dsv4_cute.ops.grouped_gemm.rows import Operand
from dsv4_cute.ops.quantize.reference import dequantize

# Full, short and empty tiles in all three directions, and rows past the last end.
_COUNTS, _TAIL, _N, _K = (131, 0, 1, 77), 3, 272, 1040
# With 2 blocks, each goes several times round its stages and its accumulators.
_CASES = ((None, None), (SwiGLU(10.0), 2))
_TOLERANCE = 4e-3  # of a row's norm: both kernels multiply exactly, and differ only in the order of their fp32 sums
_CPU = torch.device("cpu")

_passed: set[torch.device] = set()


def fp4_gemm_kernels(arch: str) -> set[KernelSpec]:
    """For rows that are already NVFP4. The portable GEMM is among them because of the check."""
    return {native_gemm(arch), ARRANGE_ROWS} | gemm_kernels(arch, "nvfp4", "bf16")


def require_fp4(device: torch.device) -> None:
    """Raise unless `device` has the tensor cores and the kernel is right on it. The first call waits for the GPU."""
    if device in _passed or record_loads(fp4_gemm_kernels(jit.gpu_of(device).arch), device):
        return
    with torch.cuda.device(device):
        if torch.cuda.is_current_stream_capturing():
            raise RuntimeError(
                'compute="fp4" checks itself at its first use, which cannot be inside a CUDA graph capture: '
                "call dsv4_cute.warmup(weights) before the capture"
            )
    for case, native, portable in run_both_kernels(device):
        compare_kernels(case, native.to(_CPU), portable.to(_CPU))
    _passed.add(device)


def run_both_kernels(device: torch.device) -> list[tuple[str, torch.Tensor, torch.Tensor]]:
    """For each case, its name and the native and the portable kernel's results."""
    generator = torch.Generator(_CPU).manual_seed(0)  # the caller's random numbers stay as they are
    rows = sum(_COUNTS) + _TAIL
    x, w = _random_nvfp4(generator, rows), _random_nvfp4(generator, len(_COUNTS), _N)
    bias = torch.randn(w.shape[:2], generator=generator, dtype=torch.float32, device=_CPU)
    tiles, slabs = (pack_weights(w, bias=bias, compute=compute).to(device) for compute in ("fp4", "bf16"))
    expanded = dequantize(Nvfp4Tensor(x.codes, x.scales, 1.0), torch.bfloat16).to(device)  # exact
    x = x.to(device)
    ends = torch.tensor(list(itertools.accumulate(_COUNTS)), dtype=torch.int32, device=device)
    results = []
    for swiglu, blocks in _CASES:
        native, portable = (expanded.new_full((rows, _N // 2 if swiglu else _N), torch.nan) for _ in range(2))
        launch_fp4_gemm(x, tiles, ends, swiglu, native, zero_tail=True, blocks=blocks)
        launch_gemm(
            Operand(expanded, x.global_scale), slabs, ends, swiglu, portable, expected_rows=rows, zero_tail=True
        )
        results.append(("with SwiGLU" if swiglu else "without SwiGLU", native, portable))
    return results


def compare_kernels(case: str, native: torch.Tensor, portable: torch.Tensor) -> None:
    differences = native.float() - portable.float()
    wrong = ~(differences.norm(dim=1) <= _TOLERANCE * portable.float().norm(dim=1))  # NaN is wrong
    if wrong.any():
        row = int(wrong.nonzero()[0])
        column = int(differences[row].abs().argmax())
        raise SelfCheckFailed(
            f'compute="fp4" is refused on this GPU: {case}, its kernel differs from the portable one in '
            f"{int(wrong.sum())} of {len(wrong)} rows; at row {row}, column {column} it gives "
            f"{float(native[row, column]):.4g} for {float(portable[row, column]):.4g}. "
            'Use compute="bf16", and please send us the output of `dsv4-cute check --compute fp4`'
        )


def _random_nvfp4(generator: torch.Generator, *rows: int) -> Nvfp4Tensor:
    """Every block and row has a scale of its own, so that a misplaced one shows. Products come out near 1."""

    def integers(low: int, high: int, columns: int) -> torch.Tensor:
        return torch.randint(low, high, (*rows, columns), generator=generator, dtype=torch.uint8, device=_CPU)

    return Nvfp4Tensor(
        integers(0, 256, _K // 2), integers(0x28, 0x40, _K // NVFP4_BLOCK), integers(4, 8, 1).float() / 64
    )
