"""Every kernel compiles for its chips, and its machine code has none of the faults of machine_code.py."""

import ast
import contextlib
import functools
import importlib
import inspect
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from dsv4_cute.jit.build import BuildFailed, build_all
from dsv4_cute.jit.key import parameters_of, spec_from_json
from dsv4_cute.warming.families import model_kernels
from dsv4_cute.warming.manifest import built_in_models, read_manifest
from tests.compile.machine_code import faults_of

pytestmark = pytest.mark.compiler
ROOT = Path(__file__).parents[2]
# For each suffix of a file, its chips and how many variants of a kernel are compiled for each by default.
VARIANTS = {
    "": {"sm_90a": 3, "sm_100a": 1, "sm_120a": 2},
    "sm90": {"sm_90a": 8},
    "sm100": {"sm_100a": 3},
}
# These files' kernels size it at each launch, so the tests of their plans hold the limit instead.
SHARED_MEMORY_SIZED_AT_LAUNCH = ("topk.select.", "moe.one_token_sm90.", "moe.in_order_sm90.")


def kernel_classes():
    """The kernel classes: those that have `arguments`, of their own or inherited, and are not named as bases are."""
    paths = sorted((ROOT / "kernels").rglob("*.py"))
    classes = [(path, node) for path in paths for node in ast.parse(path.read_bytes()).body]
    classes = [(path, node) for path, node in classes if isinstance(node, ast.ClassDef)]

    def has_arguments(node):
        inherited = {ast.unparse(base).rpartition(".")[2] for base in node.bases} - {node.name}
        own = any(getattr(member, "name", "") == "arguments" for member in node.body)
        return own or any(has_arguments(other) for _, other in classes if other.name in inherited)

    return [
        f"{path.parent.name}.{path.stem}.{node.name}"
        for path, node in classes
        if path.parent.name != "common" and has_arguments(node) and not node.name.endswith(("Base", "Kernel"))
    ]


KERNELS = kernel_classes()


def variant_counts(kernel):
    suffix = kernel.split(".")[1].rpartition("_")[2]
    return VARIANTS.get(suffix, VARIANTS[""])


@pytest.fixture(scope="module")
def dry_run(tmp_path_factory):
    result = tmp_path_factory.mktemp("dry_run") / "result.json"
    environment = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
    command = [sys.executable, "-m", "tools.dry_run", result]
    done = subprocess.run(
        command, cwd=ROOT, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )
    assert done.returncode == 0, done.stdout
    found = json.loads(result.read_text())
    return {spec_from_json(*kernel) for kernel in found["kernels"]}, found["problems"], done.stdout


@functools.cache
def warmed(arch):
    """What the built-in models launch on this chip."""
    specs = {spec for model in built_in_models() for spec in model_kernels(read_manifest(model), arch)}
    return specs | model_kernels(read_manifest("v4-pro"), arch, compute="fp4") if arch == "sm_100a" else specs


def most_varied(specs, count):
    """Greedily, each with the most settings not seen yet. Ties go to the largest numbers, which need most resources."""
    left, seen, chosen = set(specs), set(), []

    def novelty(spec):
        size = sum(value for _, value in spec.settings if isinstance(value, int))
        return len(set(spec.settings) - seen), size, str(spec)

    while left and len(chosen) < count:
        chosen.append(max(left, key=novelty))
        left.remove(chosen[-1])
        seen.update(chosen[-1].settings)
    return chosen


def test_the_dry_run_follows_every_gpu_test_and_benchmark(dry_run):
    _, problems, output = dry_run
    assert problems == [], output


def test_every_kernel_in_use_was_discovered(dry_run):
    assert {spec.name for spec in dry_run[0] | warmed("sm_90a") | warmed("sm_100a")} <= set(KERNELS)


@pytest.mark.parametrize("kernel", KERNELS)
def test_the_names_of_its_arguments_are_read_from_the_source(kernel):
    module, _, name = kernel.rpartition(".")
    call = getattr(importlib.import_module(f"dsv4_cute.kernels.{module}"), name).__call__
    assert parameters_of(kernel) == tuple(inspect.signature(call).parameters)[1:-1]


@pytest.fixture(scope="module")
def variants(dry_run, request):
    """The specs for each selected kernel and chip. They are built together here, to start the compiler less often."""
    selected = [item.callspec.params for item in request.session.items if "variants" in item.fixturenames]
    chosen = {}
    for kernel, arch in ((params["kernel"], params["arch"]) for params in selected):
        served, tested = ({spec for spec in specs if spec.name == kernel} for specs in (warmed(arch), dry_run[0]))
        if not request.config.getoption("--all-kernels"):
            chosen[kernel, arch] = most_varied(served or tested, variant_counts(kernel)[arch])
        else:  # the dry run plans for Hopper, so its variants need not fit another chip
            chosen[kernel, arch] = served | tested if arch == "sm_90a" else served or tested
    for arch in {arch for _, arch in chosen}:
        with contextlib.suppress(BuildFailed):  # the kernel's own test reports it
            build_all([spec for (_, chip), specs in chosen.items() if chip == arch for spec in specs], arch)
    return chosen


@pytest.mark.parametrize(("kernel", "arch"), [(kernel, arch) for kernel in KERNELS for arch in variant_counts(kernel)])
def test_kernel_compiles_cleanly(kernel, arch, variants):
    assert variants[kernel, arch], f"neither warm-up nor any GPU test uses {kernel}"
    fixed = not kernel.startswith(SHARED_MEMORY_SIZED_AT_LAUNCH)
    entries = build_all(variants[kernel, arch], arch).entries
    faults = {spec: faults_of(entry.binary, fixed_shared_memory=fixed) for spec, entry in entries.items()}
    assert not any(faults.values()), "\n".join(f"{spec}: {', '.join(found)}" for spec, found in faults.items() if found)
