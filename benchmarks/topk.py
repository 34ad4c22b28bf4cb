"""`topk_indices` beside SGLang's top-k: `python -m benchmarks.topk [--no-peer]`.

Scores are read again by every call, so those that fit come from the L2 cache, as they do after the indexer wrote them.
"""

import argparse
from types import ModuleType

import torch

from benchmarks import harness
from benchmarks.sglang_kernels import sglang_kernels
from dsv4_cute import topk_indices

K, PAGE, CALLS = 1024, 64, 16
SHAPES = (1, 8192), (1, 262_144), (16, 32_768), (64, 8192), (64, 65_536), (4096, 8192), (4096, 65_536)


def indexer_like(rows: int, columns: int) -> torch.Tensor:
    """Scores distributed as the indexer's are on random inputs: a row has its own mean, and a key its own scale."""
    scores = torch.randn(rows, columns, device=harness.device())
    return scores.add_(0.7 * torch.randn_like(scores[:, :1])).mul_(50 * torch.rand_like(scores[:1]))


def measure(
    table: harness.Table, name: str, scores: torch.Tensor, ends: torch.Tensor, sglang: ModuleType | None
) -> float | None:
    """Print one row of the table, and return the speed-up."""
    rows, columns = scores.shape
    ours, theirs = ends.new_empty(rows, K), ends.new_empty(rows, K)
    in_order = torch.empty_like(ours)
    calls = CALLS if scores.nbytes < 2**28 else 2
    contenders = {
        "ours": [lambda: topk_indices(scores, K, ends=ends, out=ours)] * calls,
        "sorted": [lambda: topk_indices(scores, K, ends=ends, sorted=True, out=in_order)] * calls,
    }
    if sglang:
        pages = torch.arange(columns // PAGE, device=scores.device, dtype=torch.int32).repeat(rows, 1)
        plan = sglang.plan_topk_v2(ends)
        contenders["peer"] = [lambda: sglang.topk_transform_512_v2(scores, ends, pages, theirs, PAGE, plan)] * calls
    times = harness.compare(contenders, seconds=0.02)

    seen = scores[:64].masked_fill(torch.arange(columns, device=scores.device) >= ends[:64, None], -torch.inf)
    assert torch.equal(seen.gather(1, in_order[:64].long()), seen.topk(K).values), name
    assert torch.equal(ours.sort().values, in_order.sort().values), name
    speed_up = times["peer"] / times["ours"] if sglang else None
    table.row(name, times["ours"], times.get("peer"), speed_up, times["sorted"])
    return speed_up


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--no-peer", action="store_true", help="leave SGLang out")
    sglang = None if parser.parse_args().no_peer or harness.is_dry_run() else sglang_kernels("dsv4.topk")
    torch.manual_seed(0)
    print(f"{harness.card()}, k = {K}, microseconds")
    table = harness.Table({"rows x scores": "", "ours": ".1f", "SGLang": ".1f", "speed-up": ".2f", "sorted": ".1f"}, 36)

    def lengths(rows: int, length: int) -> torch.Tensor:
        return torch.full((rows,), length, device=harness.device(), dtype=torch.int32)

    speed_ups = [measure(table, f"{r} x {s}", indexer_like(r, s), lengths(r, s), sglang) for r, s in SHAPES]
    table.row("geometric mean", None, None, harness.geometric_mean(speed_ups) if sglang else None, None)

    # A server's graph is captured for the longest context, and then runs on shorter and ragged ones.
    wide = indexer_like(256, 262_144)
    ragged = torch.logspace(11, 18, 64, base=2, device=wide.device).int()[torch.randperm(64)]
    measure(table, "16 x 1024 of 262144", wide[:16], lengths(16, 1024), sglang)
    measure(table, "16 x 2048 of 262144", wide[:16], lengths(16, 2048), sglang)
    measure(table, "1 x 8192 of 262144", wide[:1], lengths(1, 8192), sglang)
    measure(table, "64 x 8192 of 262144", wide[:64], lengths(64, 8192), sglang)
    measure(table, "256 x 8192 of 262144", wide, lengths(256, 8192), sglang)
    measure(table, "64 x (2048 to 262144)", wide[:64], ragged, sglang)
    measure(table, "1 x 1048576", indexer_like(1, 2**20), lengths(1, 2**20), sglang)
    measure(table, "64 x 65536, all equal", torch.ones(64, 65_536, device=wide.device), lengths(64, 65_536), sglang)


if __name__ == "__main__":
    main()
