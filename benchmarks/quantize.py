"""The quantizers and `.dequantize()`, against the card's read rate: python -m benchmarks.quantize"""

import argparse
import functools
from collections.abc import Callable
from typing import Any

import torch

from benchmarks import harness
from dsv4_cute import quantize_fp8, quantize_mxfp4, quantize_nvfp4
from dsv4_cute.ops.quantize import reference
from testkit.compare import assert_same_bits
from testkit.quantized import assert_same_fields

# The quantizer, its options, and how often it must read its input.
QUANTIZERS: dict[str, tuple[Callable[..., Any], dict[str, Any], int]] = {
    "NVFP4, row scale": (quantize_nvfp4, {}, 1),
    "NVFP4, tensor scale": (quantize_nvfp4, {"global_scale": "tensor"}, 2),
    "NVFP4, given scale": (quantize_nvfp4, {"global_scale": 0.002}, 1),
    "MXFP4": (quantize_mxfp4, {}, 1),
    "FP8, groups of 128": (quantize_fp8, {}, 1),
    "FP8, row scale": (quantize_fp8, {"group": None}, 1),
}
DEQUANTIZERS = {"NVFP4": quantize_nvfp4, "MXFP4": quantize_mxfp4, "FP8": quantize_fp8}


def stored_bytes(quantized: Any) -> int:
    return sum(field.nbytes for field in vars(quantized).values() if isinstance(field, torch.Tensor))


def time_over(function: Callable[[Any], Any], inputs: list[Any]) -> float:
    """Results are kept, so that each call writes to memory of its own."""
    kept: list[Any] = []
    return harness.microseconds([lambda x=x: kept.append(function(x)) for x in inputs], seconds=0.02)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, nargs="+", default=[1, 128, 8192])
    parser.add_argument("--hidden", type=int, default=7168)
    options = parser.parse_args()
    print(f"{harness.card()}; reads {harness.read_rate() / 1e6:.2f} TB/s; bf16 rows of {options.hidden}\n")
    inputs = [
        list(torch.randn(copies, tokens, options.hidden, dtype=torch.bfloat16, device=harness.device()))
        for tokens in options.tokens
        for copies in [max(6, harness.copies_to_exceed_l2(2 * tokens * options.hidden))]
    ]
    timings = {f"T = {tokens}, us": ".1f" for tokens in options.tokens}
    table = harness.Table({"operation": "", **timings, "of read rate": ".0%", "host, us": ".0f"})

    def report(name: str, function: Callable[[Any], Any], arguments: list[list[Any]], moved: int) -> None:
        times = [time_over(function, each) for each in arguments]
        host = harness.host_microseconds(lambda: function(arguments[0][0]))
        table.row(name, *times, harness.floor_microseconds(moved) / times[-1], host)

    last = inputs[-1][0]
    for name, (function, settings, reads) in QUANTIZERS.items():
        quantize = functools.partial(function, **settings)
        assert_same_fields(quantize(last), getattr(reference, function.__name__)(last, **settings))
        report(name, quantize, inputs, reads * last.nbytes + stored_bytes(quantize(last)))
    for name, quantize in DEQUANTIZERS.items():
        quantized = [[quantize(x) for x in each] for each in inputs]
        assert_same_bits(quantized[-1][0].dequantize(), reference.dequantize(quantized[-1][0]))
        report(f"dequantize {name}", lambda x: x.dequantize(), quantized, last.nbytes + stored_bytes(quantized[-1][0]))


if __name__ == "__main__":
    main()
