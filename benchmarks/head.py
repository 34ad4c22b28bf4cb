"""The output head: `fp8_gemv` in its three forms, beside torch's bf16 and FP8 products.

python -m benchmarks.head [--outputs N] [--inputs K] [--tokens T ...]
"""

import argparse
from functools import partial

import torch

from benchmarks import harness
from dsv4_cute import Fp8Weight, fp8_gemv, quantize_fp8_weight
from dsv4_cute.ops.quantize.reference import quantize_fp8
from testkit.compare import assert_rows_close


def stored_bytes(weight: Fp8Weight) -> int:
    return sum(field.nbytes for field in vars(weight).values() if field is not None)


def measure(outputs: int, inputs: int, token_counts: list[int]) -> None:
    device, copies = harness.device(), harness.copies_to_exceed_l2(outputs * inputs)
    heads = [torch.randn(outputs, inputs, device=device, dtype=torch.bfloat16) for _ in range(copies)]
    plain = [quantize_fp8_weight(head) for head in heads]
    refined = [quantize_fp8_weight(head, residual=True) for head in heads]
    # Each form: the bytes of its weights, and its row error's bound against the bf16 product.
    forms = {
        "FP8 rows": (stored_bytes(plain[0]), 0.05),
        "bf16 rows": (stored_bytes(plain[0]), 0.04),
        "bf16 rows, residual": (stored_bytes(refined[0]), 0.006),
        "torch FP8": (stored_bytes(plain[0]), 0.05),
        "torch bf16": (heads[0].nbytes, 0),
    }
    print(f"\n{outputs} x {inputs}: microseconds (share of the read rate)\n")
    table = harness.Table({"tokens": "", **dict.fromkeys(forms, "")}, first_width=6)
    for tokens in token_counts:
        x = torch.randn(tokens, inputs, device=device, dtype=torch.bfloat16)
        by_group, by_row = quantize_fp8(x), quantize_fp8(x, group=None)  # torch's product takes one scale a row
        calls = {
            "FP8 rows": [partial(fp8_gemv, by_group, weight) for weight in plain],
            "bf16 rows": [partial(fp8_gemv, x, weight) for weight in plain],
            "bf16 rows, residual": [partial(fp8_gemv, x, weight) for weight in refined],
            "torch bf16": [partial(torch.mm, x, head.T) for head in heads],
        }
        if not harness.is_dry_run():
            product = partial(torch._scaled_mm, by_row.values, out_dtype=torch.bfloat16)
            calls["torch FP8"] = [partial(product, w.values.T, by_row.scales, w.row_scales[None]) for w in plain]
        for name, each in calls.items():
            assert_rows_close(each[0](), x @ heads[0].T, forms[name][1])
        times = harness.compare({name: each * 2 for name, each in calls.items()})
        shares = {name: harness.floor_microseconds(forms[name][0]) / time for name, time in times.items()}
        table.row(tokens, *(f"{times[name]:.1f} ({shares[name]:.0%})" if name in times else None for name in forms))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--outputs", type=int, nargs="+", default=[129280, 16160, 4096])
    parser.add_argument("--inputs", type=int, default=7168)
    parser.add_argument("--tokens", type=int, nargs="+", default=[1, 4, 16, 32])
    options = parser.parse_args()
    print(f"{harness.card()}, reading {harness.read_rate() / 1e6:.2f} TB/s")
    for outputs in options.outputs:
        measure(outputs, options.inputs, options.tokens)


if __name__ == "__main__":
    main()
