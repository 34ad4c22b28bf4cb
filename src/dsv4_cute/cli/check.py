"""`dsv4-cute check`."""

import collections
import contextlib
import math
import platform
from typing import Annotated, Any

import torch
import typer

from dsv4_cute import __version__
from dsv4_cute.cli.options import Compute, Jobs
from dsv4_cute.cli.output import AsJson, print_json, print_table
from dsv4_cute.jit import KernelSpec, cache, gpu_of
from dsv4_cute.jit.errors import SelfCheckFailed
from dsv4_cute.jit.inventory import survey
from dsv4_cute.jit.runtime import current_gpu
from dsv4_cute.jit.toolchain import default_cuda, installed_version
from dsv4_cute.ops.common.invariance import is_batch_invariant
from dsv4_cute.warming.manifest import Manifest, read_manifest
from dsv4_cute.warming.self_check import Comparer, Trial, plan_trials
from dsv4_cute.warming.warm import warm_kernels

NO_GPU = 3  # the exit code: nothing is known to be wrong, but no kernel ran


def check(
    model: Annotated[str, typer.Argument(help="Whose kernels to run: a name, a manifest or a checkpoint.")] = "v4-pro",
    compute: Compute = None,
    jobs: Jobs = None,
    as_json: AsJson = False,
) -> None:
    """Show the versions, the GPU and the caches, then run every kernel against its reference.

    Exits with 1 if a kernel is wrong or a cache is faulty, and with 3 if there is no GPU to run on.
    """
    manifest, device = read_manifest(model), current_gpu()
    facts, caches = _facts(device), _caches()
    if not as_json:
        print(*(f"{name:<20}{value or 'none'}" for name, value in facts.items()), sep="\n")
        for row in caches:
            counts = ", ".join(f"{count} {state}" for state, count in row["entries"].items())
            print(f"{row['kind']:<20}{row['path']}: {row['fault'] or counts or 'empty'}", flush=True)
    operations = [] if device is None else _operations(manifest, device, compute, jobs)
    wrong = any(row["failures"] for row in operations)
    faulty = any(row["fault"] or {"damaged", "untrusted"} & set(row["entries"]) for row in caches)
    if as_json:
        print_json({"system": facts, "caches": caches, "operations": operations})
    else:
        _print_verdict(operations, wrong, faulty)
    raise typer.Exit(1 if wrong or faulty else 0 if operations else NO_GPU)


def _facts(device: torch.device | None) -> dict[str, str | None]:
    return {
        "dsv4-cute": __version__,
        **{name: installed_version(name) for name in ("nvidia-cutlass-dsl", "apache-tvm-ffi")},
        "torch": str(torch.__version__),
        "cuda": torch.version.cuda,
        "python": platform.python_version(),
        "gpu": None if device is None else torch.cuda.get_device_name(),
        "compiling": "forbidden" if cache.compiling_forbidden() else "allowed",
        "batch-invariant": "on" if is_batch_invariant() else "off",
    }


def _caches() -> list[dict[str, Any]]:
    return [
        {
            "kind": "bundle" if store.is_bundle else "cache",
            "path": str(store.root),
            "fault": store.fault(),
            "entries": collections.Counter(item.state for item in survey(store)),
        }
        for store in cache.stores()
    ]


def _operations(model: Manifest, device: torch.device, compute: str | None, jobs: int | None) -> list[dict[str, Any]]:
    gpu = gpu_of(device)
    by_operation: dict[str, list[Trial]] = collections.defaultdict(list)
    kernels: set[KernelSpec] = set()
    for trial in plan_trials(model, gpu, compute):
        by_operation[trial.workload.operation].append(trial)
        kernels |= trial.kernels
    with contextlib.suppress(SelfCheckFailed):  # each operation that it stops reports it below
        warm_kernels(kernels, gpu.arch, default_cuda(), device, jobs=jobs)
    comparer, rows = Comparer(device), []
    for operation, trials in by_operation.items():
        error, failures = _compare(comparer, operation, trials)
        rows.append(
            {
                "operation": operation,
                "kernels": len({spec for trial in trials for spec in trial.kernels}),
                "error": min(1e30, error),  # JSON has no infinity
                "failures": failures,
            }
        )
    return rows


def _compare(comparer: Comparer, operation: str, trials: list[Trial]) -> tuple[float, list[str]]:
    """The largest error, and a line for each failure."""
    try:
        errors = [(trial, comparer.error(trial)) for trial in trials]
    except SelfCheckFailed as refusal:
        return math.inf, [f"{operation}: {refusal}"]
    return max(error for _, error in errors), [
        f"{operation}({trial.workload.form}) at {trial.tokens} tokens: {error:.1e} > {trial.workload.tolerance}"
        for trial, error in errors
        if error > trial.workload.tolerance
    ]


def _print_verdict(operations: list[dict[str, Any]], wrong: bool, faulty: bool) -> None:
    print()
    rows = [
        row | {"error": f"{row['error']:.1e}", "result": "WRONG" if row["failures"] else "ok"} for row in operations
    ]
    print_table(rows, ("operation", "kernels", "error", "result"))
    for row in operations:
        for failure in row["failures"]:
            print(failure)
    if not operations:
        print("There is no GPU here, so no kernel was run.")
    elif not wrong:
        print("Every kernel agrees with its reference.")
    if faulty:
        print("A cache is faulty: `dsv4-cute cache verify` says more.")
