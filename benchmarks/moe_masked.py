"""`run_moe_masked` beside `run_moe` on the same rows: python -m benchmarks.moe_masked

Each expert has room for 256 rows, of which a share is in use. With FP8 the rows arrive as DeepEP sends them.
"""

import functools

import torch

from benchmarks import harness
from benchmarks.gemm_cases import MODES
from benchmarks.moe import LAYERS
from dsv4_cute import Experts, Fp8Tensor, quantize_fp8, run_moe, run_moe_masked
from testkit.compare import assert_rows_close

CAPACITY = 256
SHARES = (0.05, 0.5)


def measure(experts: Experts, fp8: bool, share: float) -> dict[str, float]:
    device, local = harness.device(), experts.num_experts
    rows = round(share * local * CAPACITY)
    ids = torch.randint(local, (rows,), generator=torch.Generator().manual_seed(0)).sort().values
    counts = ids.bincount(minlength=local)
    live = (ids * CAPACITY + torch.arange(rows) - (counts.cumsum(0) - counts)[ids]).to(device)
    masked = torch.randn(local, CAPACITY, experts.hidden_size, device=device, dtype=torch.bfloat16)
    listed = masked.flatten(0, 1)[live]
    if fp8:
        masked, listed = quantize_fp8(masked), quantize_fp8(listed)
        masked = Fp8Tensor(masked.values, masked.scales.mT.contiguous().mT)
    ids, counts, weights = ids[:, None].to(device), counts.to(device), torch.ones(rows, 1, device=device)
    calls = {
        "masked": functools.partial(run_moe_masked, masked, experts, counts, expected_rows=rows),
        "no hint": functools.partial(run_moe_masked, masked, experts, counts),
        "run_moe": functools.partial(run_moe, listed, experts, ids, weights),
    }
    for name in "masked", "no hint":
        assert_rows_close(calls[name]().flatten(0, 1)[live], calls["run_moe"](), 3e-2 if fp8 else 4e-3)
    return harness.compare({name: [call] * 2 for name, call in calls.items()}, seconds=0.02)


def main() -> None:
    print(f'{harness.card()}. Microseconds; "no hint" is without expected_rows.\n')
    times = dict.fromkeys(["masked", "no hint", "run_moe"], ".1f")
    table = harness.Table(
        {"layer": "", "mode": "", "in use": ".0%", **times, "masked / run_moe": ".2f"}, first_width=10
    )
    for name in "flash.ep8", "pro.ep8":
        for mode in "mxfp4", "mxfp4-fp8", "mxfp4-fp8-fast":
            experts = LAYERS[name].experts(mode, LAYERS[name].weights(mode))
            for share in SHARES:
                found = measure(experts, MODES[mode].fp8, share)
                table.row(name, mode, share, *found.values(), found["masked"] / found["run_moe"])


if __name__ == "__main__":
    main()
