"""Fill a folder with what a GPU host without network or compiler needs: kernels, and the wheels that it lacks.

The kernels are found by a dry run of the GPU tests and of every benchmark. `tools/gpu_host.py` runs them there.
"""

import argparse
import os
import shutil
import subprocess
import sys
from collections.abc import Iterable
from pathlib import Path

from dsv4_cute.jit import Gpu, KernelSpec
from dsv4_cute.jit.build import build_all
from tools.dry_run import H100, DryRun
from tools.gpu_host import BUNDLE, ROOT

MAX_BYTES = 60 << 20
# What a PyTorch image lacks: for the package, for tests in parallel, then the benchmarks' peers. These versions work
# together on torch 2.11.
WHEELS = (
    "apache-tvm-ffi==0.1.11",
    "platformdirs==4.*",
    "pytest-xdist==3.*",
    "execnet==2.*",
    "humming-kernels==0.1.21.post1",
    "sgl-deep-gemm==0.1.4.post1",
    "sgl-flash-mla==1.0.0",
    "sglang==0.5.16",
)
_PLATFORMS = ("manylinux2014_x86_64", *(f"manylinux_2_{glibc}_x86_64" for glibc in range(17, 35)))


def fill_store(specs: Iterable[KernelSpec], arch: str, store: Path, jobs: int) -> None:
    """Make `store` a read-only cache of exactly these kernels."""
    shutil.rmtree(store, ignore_errors=True)
    store.mkdir(parents=True)
    build_all(sorted(specs, key=str), arch, folder=store, jobs=jobs)


def download_wheels(folder: Path, python_version: str) -> None:
    request = [f"--python-version={python_version}", *(f"--platform={name}" for name in _PLATFORMS), *WHEELS]
    stamp = folder / "request.txt"
    if stamp.exists() and stamp.read_text().split() == request:
        return
    shutil.rmtree(folder, ignore_errors=True)  # two versions of one package would stop the install
    pip = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "--only-binary=:all:"]
    subprocess.run([*pip, f"--dest={folder}", *request], check=True)
    stamp.write_text("\n".join(request))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--arch", default=H100.arch)
    parser.add_argument("--sms", type=int, default=H100.sms, help="the card's SM count, which may choose kernels")
    parser.add_argument("--python-version", default="3.12", help="of the GPU host")
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    options = parser.parse_args()

    os.chdir(ROOT)
    run = DryRun(Gpu(options.arch, options.sms))
    run.everything()
    if run.problems:
        raise SystemExit("The dry run failed:\n  " + "\n  ".join(run.problems))

    fill_store(run.specs, options.arch, BUNDLE / "store", options.jobs)
    download_wheels(BUNDLE / "wheels", options.python_version)
    size = sum(path.stat().st_size for path in BUNDLE.rglob("*") if path.is_file())
    print(f"{BUNDLE.relative_to(ROOT)}: {len(run.specs)} kernels and {len(WHEELS)} wheels, {size / 2**20:.1f} MiB")
    if size > MAX_BYTES:
        raise SystemExit(f"That is over the limit of {MAX_BYTES >> 20} MiB.")


if __name__ == "__main__":
    main()
