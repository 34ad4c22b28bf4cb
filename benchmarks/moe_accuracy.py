"""The expert layer's error against float64, for each format and arithmetic: python -m benchmarks.moe_accuracy

"arithmetic" is measured against the same 4-bit weights with nothing else rounded, and "with weights" against the
Gaussian weights before quantizing. Rows are Gaussian too, or have 8 columns 30 times larger, as real ones do.
A second table is one GEMM's error against its operands as multiplied, on data of mean zero and of one sign.
"""

import torch

from benchmarks import harness
from benchmarks.gemm_cases import MODES, SWIGLU_LIMIT, TOP_K
from dsv4_cute import Experts, SwiGLU, pack_weights, quantize_mxfp4, quantize_nvfp4, run_grouped_gemm, run_moe
from dsv4_cute.ops.grouped_gemm.reference import apply_swiglu
from dsv4_cute.ops.quantize.reference import dequantize
from testkit.compare import row_errors
from testkit.gemm import exact_gemm, pack

HIDDEN, INTERMEDIATE, TOKENS = 4096, 2048, 512  # V4-Flash's expert
SWIGLU = SwiGLU(SWIGLU_LIMIT)


def exact_layer(x: torch.Tensor, gate_up: torch.Tensor, down: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    """Slot j of every token goes to expert j."""
    results = apply_swiglu(x.double() @ gate_up.double().mT, SWIGLU) @ down.double().mT
    return (results * weights.T[..., None]).sum(0)


def print_accumulator_errors(device: torch.device) -> None:
    depths = 2048, 4096, 7168
    table = harness.Table({"mode": "", "data": "", **{f"K = {k}, worst": ".2%" for k in depths}}, first_width=14)
    for mode in MODES:
        for name, spread in ("mean zero", torch.clone), ("one sign", torch.abs):
            errors = []
            for k in depths:
                w = (quantize_nvfp4 if mode == "nvfp4" else quantize_mxfp4)(
                    spread(torch.randn(1, 1024, k, device=device))
                )
                x = spread(torch.randn(TOKENS, k, device=device)).bfloat16()
                errors.append(
                    float(row_errors(run_grouped_gemm(x, pack(mode, w)), exact_gemm(mode, x, w, [TOKENS])).max())
                )
            table.row(mode, name, *errors)


def main() -> None:
    torch.manual_seed(0)
    device = harness.device()
    shapes = (2 * INTERMEDIATE, HIDDEN), (HIDDEN, INTERMEDIATE)
    originals = [torch.randn(TOP_K, n, k, device=device) * k**-0.5 for n, k in shapes]
    ids, weights = torch.arange(TOP_K, device=device).repeat(TOKENS, 1), torch.rand(TOKENS, TOP_K, device=device)
    gaussian = torch.randn(TOKENS, HIDDEN, device=device).bfloat16()
    outliers = gaussian.clone()
    outliers[:, :: HIDDEN // 8] *= 30

    print(f"{harness.card()}. Relative error of a row, over {TOKENS} rows.\n")
    columns = dict.fromkeys(["arithmetic, median", "arithmetic, worst", "with weights, median"], ".2%")
    table = harness.Table({"mode": "", "rows": "", **columns}, first_width=14)
    for mode in MODES:
        quantized = [(quantize_nvfp4 if mode == "nvfp4" else quantize_mxfp4)(each) for each in originals]
        experts = Experts(*(pack_weights(each, compute=MODES[mode].compute) for each in quantized), SWIGLU)
        values = [dequantize(each, torch.float64) for each in quantized]
        for name, x in ("Gaussian", gaussian), ("outliers", outliers):
            out = run_moe(x, experts, ids, weights)
            arithmetic, total = (row_errors(out, exact_layer(x, *each, weights)) for each in (values, originals))
            table.row(mode, name, float(arithmetic.median()), float(arithmetic.max()), float(total.median()))
    print()
    print_accumulator_errors(device)


if __name__ == "__main__":
    main()
