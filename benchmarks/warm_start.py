"""What the cache costs a server: the start from a warm cache, a launch, and with --cold the build from nothing.

python -m benchmarks.warm_start [--model v4-pro]      needs a GPU
python -m benchmarks.warm_start --cold [--jobs N]     needs the compiler, and no GPU
"""

import argparse
import json
import os
import resource
import subprocess
import sys
import tempfile
import time
import timeit
from unittest import mock

import torch

import dsv4_cute
from benchmarks import harness
from dsv4_cute.jit import cache, runtime
from dsv4_cute.jit.inventory import survey
from dsv4_cute.jit.key import parameters_of

NEW_SERVER = """
import json, sys, time, torch
torch.zeros(1, device="cuda").item()
times = [time.perf_counter()]
import dsv4_cute
times.append(time.perf_counter())
found, built = dsv4_cute.warmup(sys.argv[1])
times.append(time.perf_counter())
assert not built and "cutlass" not in sys.modules
print(json.dumps([found, times[1] - times[0], times[2] - times[1]]))
"""


def warm_start(model: str) -> None:
    device = harness.device()
    dsv4_cute.warmup(model)
    if harness.is_dry_run():
        return
    environment = os.environ | {"DSV4_CUTE_NO_COMPILE": "1", "PYTHONPATH": os.pathsep.join(sys.path)}
    printed = subprocess.check_output([sys.executable, "-c", NEW_SERVER, model], env=environment)
    kernels, importing, warming = json.loads(printed)
    print(harness.card())
    print(f"Warm start of {model}, beyond importing torch and starting CUDA: {importing + warming:.2f} s")
    print(f"  {importing:.2f} s to import dsv4_cute, {warming:.2f} s to check and load {kernels} kernels")
    print(f"A launch adds {launch_microseconds(device):.2f} us of Python to the compiled function's own time")


def launch_microseconds(device: torch.device, calls: int = 20_000) -> float:
    spec = max((spec for spec, _ in runtime._by_arch), key=lambda spec: len(spec.settings))
    arguments = dict.fromkeys(parameters_of(spec.name), 0)
    with (
        mock.patch.dict(runtime._by_device, clear=True),
        mock.patch.object(runtime, "load", lambda *_: lambda *_: None),
    ):
        times = timeit.repeat(lambda: runtime.launch(spec, device, **arguments), number=calls, repeat=3)
    return min(times) / calls * 1e6


def cold_build(model: str, arch: str, jobs: int | None) -> None:
    def cpu_seconds() -> float:
        usages = resource.getrusage(resource.RUSAGE_SELF), resource.getrusage(resource.RUSAGE_CHILDREN)
        return sum(usage.ru_utime + usage.ru_stime for usage in usages)

    with tempfile.TemporaryDirectory() as folder:
        os.environ.update(DSV4_CUTE_CACHE_DIR=folder, DSV4_CUTE_BUNDLES="")
        start, cpu_start = time.perf_counter(), cpu_seconds()
        built = dsv4_cute.warmup(model, arch=arch, jobs=jobs).built
        wall, cpu = time.perf_counter() - start, cpu_seconds() - cpu_start
        size = sum(item.size for item in survey(cache.user_store()))
    print(f"Cold build of {model} for {arch}: {built} kernels, {size / 1e6:.1f} MB, {cpu:.0f} CPU-s, {wall:.0f} s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="v4-pro")
    parser.add_argument("--cold", action="store_true", help="build into an empty cache")
    parser.add_argument("--arch", default="sm_90a", help="of the cold build")
    parser.add_argument("--jobs", type=int, help="of the cold build")
    options = parser.parse_args()
    if options.cold:
        cold_build(options.model, options.arch, options.jobs)
    else:
        warm_start(options.model)


if __name__ == "__main__":
    main()
