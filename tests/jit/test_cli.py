import itertools
import json
import os
import pwd
import shutil
import time
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from dsv4_cute.cli import check
from dsv4_cute.jit import Gpu, cache, kernel_spec, key, progress
from dsv4_cute.jit.errors import KernelError, SelfCheckFailed

KERNELS = [f"quantize.swizzle.Swizzle(inverse=False, scale_bytes={size})" for size in (1, 2, 4)]


@pytest.fixture
def filled(run, stand_in_compiler, empty_cache):
    """The folders of three entries, oldest first."""
    for kernel in KERNELS:
        run(f"cache build '{kernel}' --arch sm_90a")
    folders = {row["kernel"]: row["path"] for row in run("cache list --json")}
    return [empty_cache / folders[kernel.replace("False", "0")] for kernel in KERNELS]


def edit_record(folder, **changes):
    record = json.loads((folder / "entry.json").read_text()) | changes
    (folder / "entry.json").write_text(json.dumps(record))


@pytest.mark.parametrize(
    "command",
    [
        "",
        "demo",
        "warmup",
        "check",
        "cache",
        *(f"cache {verb}" for verb in ("list", "verify", "prune", "export", "build")),
    ],
)
def test_help(run, command):
    assert f"Usage: dsv4-cute {command}" in run(f"{command} --help")


@pytest.mark.parametrize("columns", ["50", "80"])
@pytest.mark.parametrize(("command", "ending"), [("", "against float64."), ("cache", "for DSV4_CUTE_BUNDLES.")])
def test_no_summary_is_cut_off(run, monkeypatch, columns, command, ending):
    monkeypatch.setenv("COLUMNS", columns)
    summaries = " ".join(run(f"{command} --help").partition("Commands:")[2].split())
    assert ending in summaries and "..." not in summaries


@pytest.mark.parametrize(
    ("line", "status", "message"),
    [
        ("warmup v4-max --arch sm_90a", 2, "one of gpt-oss, v4-flash, v4-pro"),
        ("warmup v4-pro", 2, "name the arch"),
        ("warmup v4-pro --arch h100", 2, "arch must be one of"),
        ("warmup v4-pro --arch sm_90a --cuda 11", 2, "cuda must be 12 or 13"),
        ("warmup v4-pro --arch sm_90a --tp 0", 2, "--tp"),
        ("warmup {folder} --arch sm_90a", 2, "config.json is missing"),
        ("warmup {file} --arch sm_90a", 2, "not valid TOML"),
        ("check v4-max", 2, "one of gpt-oss"),
        ("cache build nonsense --arch sm_90a", 2, "folder.file.Class"),
        ("cache build 'no.Such(a=1)' --arch sm_90a", 2, "has no kernel no.Such"),
        ("cache build 'quantize.swizzle.Swizzle(inverse=None)' --arch sm_90a", 2, "inverse must be True, False"),
        ("cache export {folder}", 1, "nothing to export"),
        ("cache export {file}", 2, "is a file"),
        ("cache prune --older-than -1", 2, "--older-than"),
    ],
)
def test_a_mistake_gets_a_message_and_no_traceback(run, stand_in_compiler, tmp_path, line, status, message):
    (tmp_path / "file").write_text("?")
    assert message in run(line.format(folder=tmp_path, file=tmp_path / "file"), status)


def test_warm_export_and_serve_from_the_bundle(run, stand_in_compiler, empty_cache, tmp_path, monkeypatch):
    first = run("warmup gpt-oss --arch sm_90a --json")
    assert (first["found"], first["built"]) == (0, len(stand_in_compiler))
    assert "compiled quantize.swizzle" in run(f"-v cache build '{KERNELS[0]}' --arch sm_120a")
    assert f"Exported {first['built']} entries" in run(f"cache export {tmp_path}/bundle --arch sm_90a")
    shutil.rmtree(empty_cache)
    monkeypatch.setenv("DSV4_CUTE_BUNDLES", str(tmp_path / "bundle"))
    monkeypatch.setenv("DSV4_CUTE_NO_COMPILE", "1")
    assert f"{first['built']} found, 0 built" in run("warmup gpt-oss --arch sm_90a")
    assert "DSV4_CUTE_NO_COMPILE is set" in run("warmup gpt-oss --arch sm_120a", 1)
    assert "0 bad" in run("cache verify")


def test_the_command_in_a_refused_miss_builds_the_kernel(run, stand_in_compiler, monkeypatch):
    spec = kernel_spec("quantize.swizzle.Swizzle", name="bf16", flag=True, widths=(8,))
    with monkeypatch.context() as forbidding, pytest.raises(KernelError) as refusal:
        forbidding.setenv("DSV4_CUTE_NO_COMPILE", "1")
        cache.obtain(spec, "sm_100a", 12)
    run(str(refusal.value).partition("run: dsv4-cute ")[2].splitlines()[0])
    assert cache.obtain(spec, "sm_100a", 12)[1] is False


def test_warming_fails_if_nothing_can_be_saved(run, stand_in_compiler, empty_cache):
    empty_cache.write_text("a file is in the way")
    assert "could not be saved" in run("warmup gpt-oss --arch sm_90a", 1)


def test_dgx_spark_gets_the_kernels_of_rtx_blackwell(run, stand_in_compiler):
    count = run("warmup v4-flash --arch sm_120a --json")["built"]
    run("warmup v4-flash --arch sm_121a")
    assert set(stand_in_compiler[:count]) == set(stand_in_compiler[count:])
    assert Gpu("sm_121a", 48).shared_bytes == 99 * 1024


def test_progress_in_a_file_is_a_line_now_and_then(run, stand_in_compiler, monkeypatch):
    clock = SimpleNamespace(monotonic=itertools.count(step=progress.LINE_EVERY_S / 3).__next__)
    monkeypatch.setattr(progress, "time", clock)
    lines = run("warmup gpt-oss --arch sm_90a").splitlines()
    total = len(stand_in_compiler)
    assert lines[0].startswith(f"{total} kernels")  # the result, on standard output
    assert f"0 of {total} done" in lines[1] and f"{total} of {total} done" in lines[-1]
    assert len(lines) <= total / 3 + 3
    assert len(run("warmup gpt-oss --arch sm_90a").splitlines()) == 1


def test_without_a_home_folder_the_commands_serve_from_a_bundle(run, filled, tmp_path, monkeypatch):
    run(f"cache export {tmp_path}/bundle")
    monkeypatch.setenv("DSV4_CUTE_BUNDLES", str(tmp_path / "bundle"))
    monkeypatch.setattr(pwd, "getpwuid", mock.Mock(side_effect=KeyError))
    for variable in "HOME", "XDG_CACHE_HOME", "DSV4_CUTE_CACHE_DIR":
        monkeypatch.delenv(variable, raising=False)
    assert "1 found, 0 built" in run(f"cache build '{KERNELS[0]}' --arch sm_90a")
    assert len(run("cache list --json")) == 3 and "0 bad" in run("cache verify")
    assert "3 ok" in run("check", check.NO_GPU)
    assert "could not be saved" in run(f"cache build '{KERNELS[0]}' --arch sm_100a", 1)
    assert "DSV4_CUTE_CACHE_DIR" in run("cache prune", 1)


def test_an_empty_cache_is_no_fault_and_is_not_created(run, stand_in_compiler, empty_cache):
    assert run("cache list --json") == []
    assert "0 bad" in run("cache verify") and "Removed 0" in run("cache prune")
    assert not empty_cache.exists()


def test_verify_finds_damage_and_prune_removes_it(run, filled):
    assert run("cache list").count("Swizzle(") == 3
    (filled[0] / "kernel.so").write_bytes(b"")
    assert "fails its checksum" in run("cache verify", 1) and "1 damaged" in run("check", 1)
    assert [row["path"] for row in run("cache verify --json", 1)["bad"]] == [str(filled[0])]
    assert "Would remove 1 entry" in run("cache prune --dry-run") and filled[0].exists()
    assert run("cache prune --json")["kept"] == 2 and not filled[0].parent.exists()
    assert run("cache verify --json")["checked"] == 2


def test_verify_finds_a_missing_bundle(run, filled, monkeypatch, tmp_path):
    monkeypatch.setenv("DSV4_CUTE_BUNDLES", str(tmp_path / "typo"))
    assert "typo is not a readable folder" in run("cache verify", 1)


def test_entries_of_other_versions_are_stale_and_not_damaged(run, filled, monkeypatch, tmp_path):
    edit_record(filled[0], format=2)
    assert sorted(row["state"] for row in run("cache list --json")) == ["ok", "ok", "stale"]
    monkeypatch.setattr(key, "sources_digest", lambda kernel: "edited")
    assert [row["state"] for row in run("cache list --json")] == ["stale"] * 3
    run("cache verify")
    run(f"cache export {tmp_path}/bundle", 1)
    assert "Removed 3" in run("cache prune")


@pytest.mark.parametrize(
    ("options", "kept"),
    [("", [1, 1, 1]), ("--older-than 7", [0, 1, 1]), ("--max-size 0.002", [0, 0, 1]), ("--all", [0, 0, 0])],
)
def test_prune_by_age_and_size(run, filled, options, kept):
    edit_record(filled[0], built=time.time() - 8 * 86400)
    run(f"cache prune {options}")
    assert [folder.exists() for folder in filled] == kept


def test_prune_spares_foreign_files_live_builders_and_bundles(run, filled, empty_cache, tmp_path, monkeypatch):
    run(f"cache export {tmp_path}/bundle")
    monkeypatch.setenv("DSV4_CUTE_BUNDLES", str(tmp_path / "bundle"))
    # Other tools name folders by hashes too.
    foreign = [empty_cache / "notes" / "mine", empty_cache / ("0" * 32) / "mine"]
    live, abandoned = empty_cache / ".staging-live", empty_cache / ".staging-abandoned"
    for folder in *foreign, live, abandoned:
        folder.mkdir(parents=True)
    os.utime(abandoned, (0, 0))
    run("cache prune --all")
    assert all(folder.exists() for folder in (*foreign, live)) and not abandoned.exists()
    assert len(run("cache list --json")) == 3


def test_check_without_a_gpu_claims_nothing(run, filled):
    report = run("check --json", check.NO_GPU)
    assert report["system"]["gpu"] is None and report["operations"] == []
    assert report["caches"][0]["entries"] == {"ok": 3}


def test_check_reports_a_wrong_kernel(run, stand_in_compiler, monkeypatch):
    monkeypatch.setattr(check, "current_gpu", lambda: torch.device("cpu"))
    monkeypatch.setattr(check, "gpu_of", lambda device: Gpu("sm_90a", 132))
    monkeypatch.setattr(check, "warm_kernels", lambda *arguments, **options: None)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "H100")
    monkeypatch.setattr(check.Comparer, "error", lambda _, trial: 0.5 * (trial.workload.operation == "run_moe"))
    printed = run("check gpt-oss", 1)
    assert printed.count("WRONG") == 1 and "run_moe(format=mxfp4" in printed and "agrees" not in printed


def test_check_reports_that_the_native_kernel_was_refused(run, monkeypatch):
    def refuse(*arguments, **options):
        raise SelfCheckFailed("it differs in 3 rows")

    monkeypatch.setattr(check, "current_gpu", lambda: torch.device("cpu"))
    monkeypatch.setattr(check, "gpu_of", lambda device: Gpu("sm_100a", 148))
    monkeypatch.setattr(check, "warm_kernels", refuse)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "B200")
    monkeypatch.setattr(check.Comparer, "error", lambda _, trial: refuse() if "=fp4" in trial.workload.form else 0)
    failures = [line for row in run("check --compute fp4 --json", 1)["operations"] for line in row["failures"]]
    assert failures == ["run_grouped_gemm: it differs in 3 rows", "run_moe: it differs in 3 rows"]


def test_the_demo_without_a_gpu(run, stand_in_compiler):
    printed = run("demo")
    assert "CPU path" in printed and "against float64" in printed and "Compiled it" in printed
    assert [spec.name for spec in stand_in_compiler] == ["grouped_gemm.sm90.GroupedGemm"]
    assert "already in the cache" in run("demo")


def test_the_demo_on_the_gpu(run, cuda):
    assert "TB/s" in run("demo")


def test_check_on_the_gpu(run, cuda):
    assert "Every kernel agrees with its reference" in run("check")
