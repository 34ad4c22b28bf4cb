"""The hyper-connection, against the card's read rate and torch.compile: python -m benchmarks.mhc"""

import argparse
import functools
from collections.abc import Callable
from typing import Any

import torch

import dsv4_cute
from benchmarks import harness
from dsv4_cute.ops.mhc import reference
from testkit.compare import assert_rows_close

OPERATIONS = ("mhc_rmsnorm_quantize_nvfp4", "mhc_pre", "mhc_post")


def arguments(operation: str, tokens: int, hidden: int) -> tuple[torch.Tensor, ...]:
    random = functools.partial(torch.randn, device=harness.device())
    X, weight = random(tokens, 4, hidden, dtype=torch.bfloat16), random(hidden, dtype=torch.bfloat16)
    if operation == "mhc_pre":
        return X, random(24, 4 * hidden).div_(hidden**0.5), random(3), random(24), weight
    if operation == "mhc_post":
        return random(tokens, hidden, dtype=torch.bfloat16), X, random(tokens, 4), random(tokens, 4, 4)
    return X, random(tokens, 4), weight


def tensors(result: Any) -> tuple[torch.Tensor, ...]:
    if isinstance(result, dsv4_cute.Nvfp4Tensor):
        return result.codes, result.scales, result.global_scale
    return result if isinstance(result, tuple) else (result,)


def check(operation: str, inputs: tuple[torch.Tensor, ...]) -> None:
    ours, exact = (getattr(module, operation)(*inputs) for module in (dsv4_cute, reference))
    if isinstance(ours, dsv4_cute.Nvfp4Tensor):  # a few values may round across a tie
        assert_rows_close(ours.dequantize(), exact.dequantize(), 0.03)
    else:
        for have, want in zip(tensors(ours), tensors(exact), strict=True):
            assert_rows_close(have.flatten(1), want.flatten(1), 4e-3)


@functools.cache
def peer(operation: str) -> Callable[..., Any]:
    """The same arithmetic under torch.compile, specialized for each shape."""
    return torch.compile(getattr(reference, operation), fullgraph=True, dynamic=False)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, nargs="+", default=[1, 16, 128, 1024, 8192])
    parser.add_argument("--peer-tokens", type=int, nargs="*", default=[1, 128], help="where torch.compile runs too")
    parser.add_argument("--operations", nargs="+", choices=OPERATIONS, default=OPERATIONS)
    parser.add_argument("--hidden", type=int, default=7168)
    options = parser.parse_args()
    print(f"{harness.card()}; reads {harness.read_rate() / 1e6:.2f} TB/s; H = {options.hidden}\n")
    columns = {"T": "", "us": ".1f", "of read rate": ".0%", "torch.compile, us": ".1f", "speed-up": ".2f"}
    table = harness.Table({"operation": "", **columns}, first_width=26)
    for operation in options.operations:
        for tokens in options.tokens:
            first, ours = arguments(operation, tokens, options.hidden), getattr(dsv4_cute, operation)
            check(operation, first)
            moved = sum(each.nbytes for each in (*first, *tensors(ours(*first))))  # each input and result once
            copies = harness.copies_to_exceed_l2(moved)
            inputs = [first, *([each.clone() for each in first] for _ in range(copies - 1))]
            contenders = {"ours": ours}
            if tokens in options.peer_tokens and not harness.is_dry_run():
                contenders["peer"] = peer(operation)
            calls = {name: [functools.partial(f, *each) for each in inputs] for name, f in contenders.items()}
            times = harness.compare(calls, seconds=0.02)
            mine, theirs = times["ours"], times.get("peer")
            table.row(
                operation, tokens, mine, harness.floor_microseconds(moved) / mine, theirs, theirs and theirs / mine
            )


if __name__ == "__main__":
    main()
