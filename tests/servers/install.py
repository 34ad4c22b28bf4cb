"""Install a server for the CPU into the running Python's environment, and then this project beside it.

The server is its released wheel with its requirements, less those that need a GPU. Run this in a new environment that
has `packaging`, as `make test-servers` does.
"""

import argparse
import importlib.metadata
import runpy
import subprocess
import sys
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).resolve().parents[2]
VERSIONS = runpy.run_path(str(ROOT / "src/_dsv4_cute_plugins/__init__.py"))["TESTED_VERSIONS"]
TORCH = {"vllm": ["torch==2.13.0"], "sglang": ["torch==2.14.1", "torchvision==0.29.1"]}  # SGLang imports torchvision
TEST_TOOLS = ["hypothesis", "pytest", "pytest-timeout"]
# The starts of the names of requirements that are left out. torch and its companions are installed from TORCH.
NEED_A_GPU = (
    "cuda-toolkit", "fastsafetensors", "flashinfer", "humming", "instanttensor", "nvidia-cudnn", "nvidia-mathdx",
    "nvshmem", "pynvvideocodec", "quack", "sgl-", "sglang-kernel", "tilelang", "timm", "tml-", "tokenspeed", "torch",
)  # fmt: skip


def pip_install(*arguments):
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-warn-conflicts"]
    subprocess.run([*pip, *arguments], check=True)
    importlib.invalidate_caches()


def requirements_for_the_cpu(server):
    listed = map(Requirement, importlib.metadata.requires(server))
    needed = [each for each in listed if each.marker is None or each.marker.evaluate({"extra": ""})]
    return [str(each) for each in needed if not canonicalize_name(each.name).startswith(NEED_A_GPU)]


def installed_versions():
    return {canonicalize_name(each.name): each.version for each in importlib.metadata.distributions()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("server", choices=VERSIONS)
    server = parser.parse_args().server

    pip_install("--no-deps", f"{server}=={VERSIONS[server]}")
    pip_install(*TORCH[server])  # first and alone, as in the Makefile
    pip_install(*TORCH[server], "triton", *requirements_for_the_cpu(server), *TEST_TOOLS)

    before = installed_versions()
    pip_install("--editable", str(ROOT))  # as a user would: nothing tells pip to keep the server's versions
    after = installed_versions()
    moved = [name for name in before if name != "dsv4-cute" and after.get(name) != before[name]]
    if moved:
        raise SystemExit(f"Installing dsv4-cute beside {server} changed the versions of {', '.join(moved)}.")


if __name__ == "__main__":
    main()
