"""Draw the speed-up over Humming on the 24 cases, from the files that `benchmarks.grouped_gemm --json` writes."""

import argparse
import json
import statistics
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.figure import Figure

TITLES = {
    "nvfp4": "NVFP4 weights, bf16 rows",
    "mxfp4": "MXFP4 weights, bf16 rows",
    "mxfp4-fp8": "MXFP4, FP8 rows in groups",
    "mxfp4-fp8-fast": "MXFP4, FP8 rows with one scale",
}
COLOURS = ("#0072b2", "#56b4e9", "#d55e00", "#e69f00")  # told apart with any colour vision
BAR_WIDTH = 0.2


def draw_mode(axes: Any, table: dict[str, Any]) -> None:
    ratios = {(case["gemm"], case["load"]): case["ratio"] for case in table["cases"] if "ratio" in case}
    gemms, loads = (list(dict.fromkeys(names)) for names in zip(*ratios, strict=True))
    for index, (gemm, colour) in enumerate(zip(gemms, COLOURS, strict=False)):
        shift = (index - (len(gemms) - 1) / 2) * BAR_WIDTH
        heights = [ratios.get((gemm, load), 0) for load in loads]
        axes.bar([place + shift for place in range(len(loads))], heights, BAR_WIDTH, color=colour, label=gemm)
    axes.axhline(1, color="black", linewidth=1)
    axes.set_xticks(range(len(loads)), ["1 token" if load == "token" else load for load in loads])
    axes.set_xlabel("rows for each expert")
    axes.set_title(f"{TITLES[table['mode']]}: {statistics.geometric_mean(ratios.values()):.2f}x", fontsize=11)
    axes.spines[["top", "right"]].set_visible(False)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, nargs="+")
    parser.add_argument("--out", type=Path, required=True, help="a .svg or .png file")
    options = parser.parse_args()
    runs = [json.loads(path.read_text(encoding="utf-8")) for path in options.results]
    tables = [table for run in runs for table in run["tables"] if table["set"] == "v4"]
    tables = [table for table in tables if any("ratio" in case for case in table["cases"])]
    if not tables:
        raise SystemExit("These results hold no run of the v4 set beside Humming.")

    figure = Figure(figsize=(max(6.5, 3.8 * len(tables)), 3.6), layout="constrained")
    panels = figure.subplots(1, len(tables), sharey=True, squeeze=False)[0]
    for axes, table in zip(panels, tables, strict=True):
        draw_mode(axes, table)
    panels[0].set_ylabel("Humming's time / ours")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=4, frameon=False)
    figure.suptitle(f"Grouped GEMM on {runs[0]['card'].partition(',')[0]}")
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "0"}):  # small, and the same on every run
        figure.savefig(options.out, metadata={"Date": None}, dpi=150)


if __name__ == "__main__":
    main()
