"""Time run_grouped_gemm beside Humming, on the same weights and rows, after checking both against float64.

Times are microseconds, and count all that a call launches. Humming runs in each of its settings, and "ratio" is its
best time over ours. The floor is the longer of reading the live experts' weights and doing the arithmetic, at rates
measured on this card in this run.
"""

import argparse
import functools
import json
import statistics
import subprocess
import sys
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch

import dsv4_cute
from benchmarks import gemm_cases as cases
from benchmarks import harness, humming_peer
from benchmarks.gemm_cases import MODES, SETS, Gemm
from benchmarks.humming_peer import HummingGemm
from testkit.compare import row_errors

Record = dict[str, Any]
COLUMNS = {  # heading: key in a record, format
    "GEMM": ("gemm", ""),
    "rows": ("load", ""),
    "floor": ("floor", ".1f"),
    "ours": ("ours", ".1f"),
    "of floor": ("share", ".0%"),
    "Humming": ("peer", ".1f"),
    "ratio": ("ratio", ".2f"),
    "SwiGLU": ("swiglu_cost", "+.1%"),
    "error": ("error", ".1e"),
    "check": ("check", ""),
}


def load_peer(mode: str, gemm: Gemm, weights: cases.Weights) -> HummingGemm | None:
    """Humming, compiled and checked on the first load; or None, with the reason printed."""
    routings = [cases.routings(gemm, load)[0] for load in gemm.loads]
    x = cases.random_rows(mode, int(routings[0].sum()), gemm.k, harness.device())
    out = torch.empty(x.shape[0], gemm.n, dtype=torch.bfloat16, device=harness.device())
    try:
        peer = HummingGemm(mode, weights, [int(counts.sum()) for counts in routings])
        torch.cuda.empty_cache()  # its repacking leaves gigabytes behind, and compiling is slow
        for setting in peer.options:
            peer.call(setting, x, routings[0], out)()
    except ModuleNotFoundError as error:
        raise SystemExit(f"{error}: install humming-kernels, or pass --no-peer.") from error
    except Exception:  # a shape that the peer refuses should not cost the rest of the table
        print(f"Humming failed on {mode} {gemm.name}:\n{traceback.format_exc(limit=-3)}", flush=True)
        return None
    error = cases.Expected(x, weights, routings[0]).worst_row_error(out)
    if error > humming_peer.ERROR_BOUND:
        print(f"Humming is wrong on {mode} {gemm.name}: row error {error:.1e}", flush=True)
    return peer


def pack(mode: str, weights: cases.Weights) -> tuple[Any, Record]:
    """The packed weights, and what packing them cost."""
    compute = MODES[mode].compute
    dsv4_cute.pack_weights(cases.expert_of(weights, slice(1)), compute=compute)  # loads the kernels
    torch.cuda.synchronize()
    torch.cuda.reset_peak_memory_stats()
    start = time.perf_counter()
    packed = dsv4_cute.pack_weights(weights, compute=compute)
    torch.cuda.synchronize()
    seconds = time.perf_counter() - start
    scratch = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
    return packed, {"pack_ms": seconds * 1e3, "pack_scratch_mib": scratch / 2**20}


class Bench:
    """One GEMM's weights, in our layout and in the peer's."""

    def __init__(self, mode: str, gemm: Gemm, options: argparse.Namespace) -> None:
        self.mode, self.gemm, self.options = mode, gemm, options
        self.weights = cases.random_weights(mode, gemm, harness.device())
        self.packed, self.packing = pack(mode, self.weights)
        with_peer = not options.no_peer and not harness.is_dry_run() and humming_peer.supports(mode, gemm)
        self.peer = load_peer(mode, gemm, self.weights) if with_peer else None

    def measure(self, load: str) -> Record:
        gemm, mode = self.gemm, MODES[self.mode]
        routings = cases.routings(gemm, load)
        rows = int(routings[0].sum())
        x = cases.random_rows(self.mode, rows, gemm.k, harness.device())
        calls, outs = self._contenders(x, routings)
        error, wrong = self._check(x, routings[0], calls, outs)
        times = harness.compare(calls, self.options.seconds)

        live = statistics.mean(int((counts > 0).sum()) for counts in routings)
        weight_bytes, operations = live * gemm.n * gemm.k * mode.bytes_per_weight, 2 * rows * gemm.n * gemm.k
        floor = harness.floor_microseconds(weight_bytes, operations, mode.tensor_core_type)
        record = {"gemm": gemm.name, "load": load, "floor": floor, "share": floor / times["ours"], **times}
        record |= {"error": error, "check": f"WRONG: {', '.join(wrong)}" if wrong else "ok"}
        if self.peer:
            record["peer"] = min(time for name, time in times.items() if name.startswith("peer"))
            record["ratio"] = record["peer"] / times["ours"]
        if "swiglu" in times:
            record["swiglu_cost"] = times["swiglu"] / times["ours"] - 1
        if load == "token":
            ends = routings[0].cumsum(0).to(harness.device(), torch.int32)
            record["host"] = harness.host_microseconds(lambda: dsv4_cute.run_grouped_gemm(x, self.packed, ends))
        return record

    def _contenders(self, x: cases.Rows, routings: list[torch.Tensor]) -> tuple[Record, dict[str, torch.Tensor]]:
        """For each contender, a call for each routing and the output that those share."""
        device, calls, outs = harness.device(), {}, {}

        def new_out(name: str, width: int) -> torch.Tensor:
            outs[name] = torch.full((x.shape[0], width), torch.nan, dtype=torch.bfloat16, device=device)
            return outs[name]

        def ours(**keywords: Any) -> list[harness.Call]:
            all_ends = [counts.cumsum(0).to(device, torch.int32) for counts in routings]
            return [functools.partial(dsv4_cute.run_grouped_gemm, x, self.packed, e, **keywords) for e in all_ends]

        calls["ours"] = ours(out=new_out("ours", self.gemm.n))
        for setting in self.peer.options if self.peer else ():
            out = new_out(f"peer, {setting}", self.gemm.n)
            calls[f"peer, {setting}"] = [self.peer.call(setting, x, counts, out) for counts in routings]
        if not self.options.no_swiglu:
            calls["swiglu"] = ours(swiglu=dsv4_cute.SwiGLU(cases.SWIGLU_LIMIT), out=new_out("swiglu", self.gemm.n // 2))
        return calls, outs

    def _check(self, x: cases.Rows, counts: torch.Tensor, calls: Record, outs: Record) -> tuple[float, list[str]]:
        """Our worst row error, and who is over their bound."""
        expected = cases.Expected(x, self.weights, counts)
        errors = {}
        for name, out in outs.items():
            calls[name][0]()
            is_whole = out.isfinite().all()
            errors[name] = expected.worst_row_error(out, swiglu=name == "swiglu") if is_whole else float("inf")
        for name in (name for name in outs if name.startswith("peer")):  # this covers the rows that float64 does not
            errors[f"ours against {name}"] = float(row_errors(outs["ours"], outs[name]).max())
        bounds = {"ours": MODES[self.mode].error_bound, "swiglu": cases.SWIGLU_ERROR_BOUND}
        over = [name for name, error in errors.items() if error > bounds.get(name, humming_peer.ERROR_BOUND)]
        return errors["ours"], [f"{name} {errors[name]:.1e}" for name in over]


def run_table(mode: str, set_name: str, gemms: list[Gemm], options: argparse.Namespace) -> Record:
    print(f"\n{mode}, {set_name} shapes\n")
    table = harness.Table({heading: spec for heading, (_, spec) in COLUMNS.items()}, first_width=20)
    records, packing = [], {}
    for gemm in gemms:
        bench = Bench(mode, gemm, options)
        packing[gemm.name] = bench.packing
        for load in gemm.loads:
            records.append(bench.measure(load))
            table.row(*(records[-1].get(key) for key, _ in COLUMNS.values()))
        del bench
    print_summary(records, packing)
    return {"mode": mode, "set": set_name, "cases": records, "packing": packing}


def print_summary(records: list[Record], packing: dict[str, Record]) -> None:
    def column(key: str) -> list[float]:
        return [record[key] for record in records if key in record]

    mean = harness.geometric_mean
    print(f"\nGeometric means of {len(records)} cases: {mean(column('share')):.1%} of the floor", end="")
    if ratios := column("ratio"):
        print(f"; {mean(ratios):.3f}x Humming over {len(ratios)} ({min(ratios):.2f}x to {max(ratios):.2f}x)", end="")
    if costs := column("swiglu_cost"):
        print(f"; SwiGLU {mean(1 + cost for cost in costs) - 1:+.1%}", end="")
    print(".")
    if host := column("host"):
        print(f"Host time of an eager call: {min(host):.1f} to {max(host):.1f} us.")
    spent = (f"{name} {p['pack_ms']:.0f} ms, {p['pack_scratch_mib']:.0f} MiB" for name, p in packing.items())
    print(f"Packing time and scratch memory: {'; '.join(spent)}.", flush=True)


def warm_peer(tables: list[tuple[str, str, list[Gemm]]], jobs: int) -> None:
    """Have Humming compile into its disk cache, in a process for each GEMM."""
    work = [(mode, name, gemm) for mode, name, gemms in tables for gemm in gemms if humming_peer.supports(mode, gemm)]
    if len(work) == 1:
        ((mode, _, gemm),) = work
        start = time.perf_counter()
        if load_peer(mode, gemm, cases.random_weights(mode, gemm, harness.device())):
            print(f"{mode} {gemm.name}: ready in {time.perf_counter() - start:.0f} s", flush=True)
        return
    script = [sys.executable, "-m", "benchmarks.grouped_gemm", "--warm"]
    filters = [["--mode", mode, "--set", name, "--gemm", gemm.name, "--rows", *gemm.loads] for mode, name, gemm in work]
    with ThreadPoolExecutor(jobs) as pool:
        list(pool.map(subprocess.run, [script + each for each in filters]))


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mode", nargs="+", choices=MODES, default=list(MODES))
    parser.add_argument("--set", nargs="+", choices=SETS, default=list(SETS), help="v4 is the 24 cases")
    parser.add_argument("--gemm", nargs="+", default=[""], help="only GEMMs whose name holds one of these")
    parser.add_argument("--rows", nargs="+", choices=(*cases.LOADS, "128"), help="only these loads")
    parser.add_argument("--no-peer", action="store_true")
    parser.add_argument("--no-swiglu", action="store_true")
    parser.add_argument("--seconds", type=float, default=0.15, help="GPU time for each figure")
    parser.add_argument("--json", type=Path, help="also write the results to this file")
    parser.add_argument("--warm", action="store_true", help="time nothing: only fill Humming's compile cache")
    parser.add_argument("--jobs", type=int, default=4, help="processes for --warm")
    return parser.parse_args()


def select(set_name: str, options: argparse.Namespace) -> list[Gemm]:
    named = [gemm for gemm in SETS[set_name] if any(part in gemm.name for part in options.gemm)]
    narrowed = [g._replace(loads=tuple(load for load in g.loads if load in (options.rows or g.loads))) for g in named]
    return [gemm for gemm in narrowed if gemm.loads]


def main() -> None:
    options = parse_options()
    tables = [(mode, name, gemms) for name in options.set for mode in options.mode if (gemms := select(name, options))]
    if not tables:
        raise SystemExit("No case matches the filters.")
    harness.device()
    if options.warm:
        return None if harness.is_dry_run() else warm_peer(tables, options.jobs)

    torch.manual_seed(0)
    types = dict.fromkeys(MODES[mode].tensor_core_type for mode in options.mode)
    rates = "".join(f", {harness.matmul_rate(dtype) / 1e6:.0f} TFLOP/s in {dtype}" for dtype in types)
    heading = f"{harness.card()}: reads {harness.read_rate() / 1e6:.2f} TB/s{rates}"
    print(heading)
    results = []
    for table in tables:
        results.append(run_table(*table, options))
        if options.json and not harness.is_dry_run():
            options.json.write_text(json.dumps({"card": heading, "tables": results}, indent=1))
    if any(case["check"] != "ok" for result in results for case in result["cases"]):
        raise SystemExit("Some results are wrong, so their times do not count.")


if __name__ == "__main__":
    main()
