"""`mhc_post_pre` beside `mhc_post` and then `mhc_pre`: python -m benchmarks.mhc_post_pre"""

import argparse
from functools import partial

import torch

from benchmarks import harness
from dsv4_cute import mhc_post, mhc_post_pre, mhc_pre
from testkit.compare import assert_rows_close
from testkit.inputs import mhc_parameters, normal


def two_calls(*arguments: torch.Tensor) -> tuple[torch.Tensor, ...]:
    X = mhc_post(*arguments[:4])
    return X, *mhc_pre(X, *arguments[4:])


def arguments(tokens: int, hidden: int) -> tuple[torch.Tensor, ...]:
    device = harness.device()
    gates = torch.rand(tokens, 4, device=device), torch.rand(tokens, 4, 4, device=device)
    y, X = normal(tokens, hidden, device=device), normal(tokens, 4, hidden, device=device)
    return y, X, *gates, *mhc_parameters(hidden, device)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, nargs="+", default=[1, 16, 64, 128, 256, 768, 2048, 8192])
    parser.add_argument("--hidden", type=int, nargs="+", default=[4096, 7168])
    options = parser.parse_args()
    if harness.is_dry_run():  # no size chooses a kernel
        options.tokens, options.hidden = [8192], [4096]
    print(f"{harness.card()}; reads {harness.read_rate() / 1e6:.2f} TB/s\n")
    columns = {"H": "", "T": "", "floor": ".1f", "us": ".2f", "two calls": ".2f", "speed-up": ".2f"}
    table = harness.Table(columns, first_width=6)
    for hidden in options.hidden:
        for tokens in options.tokens:
            first = arguments(tokens, hidden)
            results = mhc_post_pre(*first)
            for have, want in zip(results, two_calls(*first), strict=True):
                assert_rows_close(have.flatten(1), want.flatten(1), 4e-3)
            moved = sum(each.nbytes for each in (*first, *results))  # each input and result once
            inputs = [first, *(arguments(tokens, hidden) for _ in range(harness.copies_to_exceed_l2(moved) - 1))]
            contenders = {"fused": mhc_post_pre, "apart": two_calls}
            calls = {name: [partial(f, *each) for each in inputs] for name, f in contenders.items()}
            fused, apart = harness.compare(calls, seconds=0.02).values()
            table.row(hidden, tokens, harness.floor_microseconds(moved), fused, apart, apart / fused)


if __name__ == "__main__":
    main()
