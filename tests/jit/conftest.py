import json
import platform
import shlex

import pytest
import torch

from dsv4_cute import cli
from dsv4_cute.jit import cache, runtime, worker
from dsv4_cute.jit.toolchain import Toolchain, installed_version
from tests.jit.sandbox import Sandbox


@pytest.fixture
def sandbox(tmp_path):
    return Sandbox(tmp_path)


@pytest.fixture
def run(capsys):
    """Run a command line, require its exit code, and return what it printed."""

    def run(line, status=0):
        with pytest.raises(SystemExit) as exit:
            cli.main(shlex.split(line))
        printed = capsys.readouterr()
        assert exit.value.code == status, printed.out + printed.err
        return json.loads(printed.out) if "--json" in line else printed.out + printed.err

    return run


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    """The path of this process's cache, which does not exist yet. There are no bundles."""
    monkeypatch.setenv("DSV4_CUTE_CACHE_DIR", str(tmp_path / "cache"))
    for variable in "DSV4_CUTE_BUNDLES", "DSV4_CUTE_NO_COMPILE", "DSV4_CUTE_TRUST_GROUP":
        monkeypatch.delenv(variable, raising=False)
    monkeypatch.setattr(cache, "_unsaved", {})
    return tmp_path / "cache"


@pytest.fixture
def stand_in_compiler(empty_cache, monkeypatch):
    """Makes compiles instant, and lists them. What they make cannot be loaded."""
    compiled = []

    def compile_in_worker(spec, arch, cuda, spare_folder, cancelled):
        compiled.append(spec)
        return Toolchain(cuda, platform.machine(), "4.9.0", installed_version("apache-tvm-ffi"), True), b"code" * 250

    monkeypatch.setattr(worker, "compile_in_worker", compile_in_worker)
    monkeypatch.setattr(worker, "compiler_installed", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    return compiled


@pytest.fixture
def nothing_loaded(monkeypatch):
    """As in a new process: each kernel gets a fresh copy of its library, which has never touched CUDA."""
    monkeypatch.setattr(runtime, "_by_arch", {})
    monkeypatch.setattr(runtime, "_by_device", {})
