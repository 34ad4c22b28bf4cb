"""What users of version 0.1.0 have kept: its cache, and the commands that its errors printed."""

import hashlib
import importlib
import json
import platform
from pathlib import Path

import pytest

from dsv4_cute.jit import cache
from dsv4_cute.jit.errors import KernelError
from dsv4_cute.jit.instantiate import instantiate
from dsv4_cute.jit.spec import parse_spec
from dsv4_cute.jit.toolchain import installed_version

SWIZZLE = "portable.swizzle.Swizzle(inverse=False, scale_bytes=1)"
# One kernel of each class, as that version printed it.
KERNELS = Path(__file__).with_name("released_kernels.txt").read_text().splitlines()


@pytest.fixture
def released_cache(stand_in_compiler, empty_cache):
    """SWIZZLE's entry as that version wrote it, but with a short binary, and a toolchain that this host would load."""
    binary, machine, tvm_ffi = b"released code", platform.machine(), installed_version("apache-tvm-ffi")
    record = {
        "format": 1,
        "recipe": {
            "format": 1,
            "kernel": "portable.swizzle.Swizzle",
            "settings": {"inverse": 0, "scale_bytes": 1},
            "arch": "sm_90a",
            "options": "--enable-tvm-ffi",
            "sources": "b91905586d17e733523e9576279c2f36acae32a59a804d13123168be613e4b4a",
        },
        "toolchain": {"cuda": 13, "machine": machine, "dsl": "4.9.0", "tvm_ffi": tvm_ffi, "linked": True},
        "sha256": hashlib.sha256(binary).hexdigest(),
        "built": 1798375097.9645538,
    }
    folder = empty_cache / "347c526bc9741d25fcbb4311544aad77" / f"cu13-{machine}-dsl4.9.0-ffi{tvm_ffi}"
    folder.mkdir(parents=True)
    (folder / "entry.json").write_text(json.dumps(record, indent=1))
    (folder / "kernel.so").write_bytes(binary)
    for path in empty_cache, *empty_cache.rglob("*"):
        path.chmod(path.stat().st_mode & 0o755)
    return empty_cache


@pytest.mark.parametrize("variable", ["DSV4_CUTE_CACHE_DIR", "DSV4_CUTE_BUNDLES"])
def test_its_entries_are_stale_not_damaged_and_never_loaded(run, released_cache, monkeypatch, variable):
    monkeypatch.setenv("DSV4_CUTE_CACHE_DIR", str(released_cache.with_name("new")))
    monkeypatch.setenv(variable, str(released_cache))
    assert [row["state"] for row in run("cache list --json")] == ["stale"]
    assert "0 bad" in run("cache verify") and "1 stale" in run("check", 3)
    with monkeypatch.context() as forbidding, pytest.raises(KernelError, match="not in the cache"):
        forbidding.setenv("DSV4_CUTE_NO_COMPILE", "1")
        cache.obtain(parse_spec(SWIZZLE), "sm_90a", 13)
    assert "0 found, 1 built" in run(f"cache build '{SWIZZLE}' --arch sm_90a --cuda 13")
    assert sorted(row["state"] for row in run("cache list --json")) == ["ok", "stale"]


def test_its_entries_are_pruned_and_not_exported(run, released_cache, tmp_path):
    assert "nothing to export" in run(f"cache export {tmp_path}/bundle", 1)
    assert "Removed 1 entry" in run("cache prune")


@pytest.mark.compiler
@pytest.mark.parametrize("kernel", KERNELS, ids=lambda kernel: kernel.partition("(")[0])
def test_its_kernel_names_and_settings_make_a_kernel_of_today(kernel):
    spec = parse_spec(kernel)
    module = importlib.import_module(f"dsv4_cute.kernels.{spec.name.rpartition('.')[0]}")
    assert instantiate(module, spec).arguments()


@pytest.mark.parametrize(
    "line",
    [
        "--version",
        "--verbose cache list --json",
        "-v warmup gpt-oss --arch sm_103a --cuda 12 --compute fp8 --tp 2 --max-tokens 8 --jobs 1 --json",
        "cache verify --json",
        "cache prune --older-than 1 --max-size 1 --all --dry-run --json",
    ],
)
def test_its_options_are_still_taken(run, released_cache, line):
    assert run(line)
