"""The package as users get it: built into a wheel or installed from git, and run outside the checkout."""

import os
import shutil
import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path

import pytest

import dsv4_cute

pytestmark = pytest.mark.compiler  # without a GPU the demo compiles a kernel
ROOT = Path(__file__).parent.parent
# The dependencies and setuptools come from the test environment, so nothing is downloaded.
OFFLINE = ["--quiet", "--no-deps", "--no-index", "--no-build-isolation", "--no-cache-dir"]


def run(*command, cwd, **variables):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"} | variables
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def pip(verb, *arguments, cwd):
    run(sys.executable, "-m", "pip", verb, *OFFLINE, *arguments, cwd=cwd)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """The working tree's sources, links kept, in a new git repository: building would litter the checkout."""
    folder = tmp_path_factory.mktemp("source")
    litter = shutil.ignore_patterns("__pycache__", "*.egg-info")
    for name in "src", "kernels", "cache/manifests":
        shutil.copytree(ROOT / name, folder / name, symlinks=True, ignore=litter)
    for path in ROOT.iterdir():
        if path.is_file() and path.name != ".git":
            shutil.copy(path, folder)
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false"]
    for step in "init", "add --all", "commit --message sources":
        run(*git, *step.split(), cwd=folder)
    return folder


@pytest.fixture(scope="module")
def wheel(source, tmp_path_factory):
    """Built from the source distribution, as a package index would have it, so this tests both."""
    folder = tmp_path_factory.mktemp("dist")
    run(sys.executable, "-c", f"from setuptools import build_meta; build_meta.build_sdist({str(folder)!r})", cwd=source)
    (archive,) = folder.glob("*.tar.gz")
    with tarfile.open(archive) as files:
        assert not any(member.issym() for member in files)
    pip("wheel", str(archive), cwd=folder)
    (wheel,) = folder.glob("*.whl")
    return wheel


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    return tmp_path_factory.mktemp("cache")


def files_under(folder):
    walk = os.walk(folder, followlinks=True)
    paths = (Path(parent, name) for parent, _, names in walk for name in names if name != ".gitkeep")
    return {str(path.relative_to(folder)) for path in paths if "__pycache__" not in path.parts}


def test_the_wheel_holds_the_whole_package_and_nothing_else(wheel):
    with zipfile.ZipFile(wheel) as archive:
        names = {name for name in archive.namelist() if ".dist-info/" not in name}
    packages = "dsv4_cute", "_dsv4_cute_plugins"
    assert names == {f"{package}/{name}" for package in packages for name in files_under(ROOT / "src" / package)}
    assert {"dsv4_cute/py.typed", "dsv4_cute/kernels/moe/__init__.py", "dsv4_cute/manifests/v4-pro.toml"} <= names


def test_the_wheel_has_the_packages_version(wheel):
    assert wheel.name.startswith(f"dsv4_cute-{dsv4_cute.__version__}-")


@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_the_demo_runs_when_installed(origin, wheel, source, cache, tmp_path):
    site = tmp_path / "site"
    pip("install", f"--target={site}", str(wheel) if origin == "wheel" else f"git+{source.as_uri()}", cwd=tmp_path)
    assert files_under(site / "dsv4_cute") == files_under(ROOT / "src" / "dsv4_cute")

    variables = {"PYTHONPATH": str(site), "DSV4_CUTE_CACHE_DIR": str(cache), "DSV4_CUTE_BUNDLES": ""}
    locate = "import importlib.util; print(importlib.util.find_spec('dsv4_cute').origin)"
    assert run(sys.executable, "-c", locate, cwd=tmp_path, **variables).startswith(str(site))
    assert "float64" in run(site / "bin" / "dsv4-cute", "demo", cwd=tmp_path, **variables)
    assert list(cache.rglob("entry.json")), "the demo left no compiled kernel"
