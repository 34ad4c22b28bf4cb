"""One suite for both devices: a test takes `device` to run on each, or `cuda` to run on the GPU alone."""

import importlib.util
import os
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings

# The tests' kernels stay out of the user's own cache.
os.environ.setdefault("DSV4_CUTE_CACHE_DIR", str(Path(__file__).parent.parent / "cache" / "store"))

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=25, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return torch.empty(0, device=request.param).device


@pytest.fixture(params=[pytest.param("cuda", marks=pytest.mark.gpu)])
def cuda(request):
    return torch.empty(0, device=request.param).device


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _some_tests_need_the_caching_allocator(monkeypatch):
    if os.environ.get("PYTORCH_NO_CUDA_MEMORY_CACHING") == "1":
        for name in "graph", "memory_stats", "memory_allocated":
            monkeypatch.setattr(torch.cuda, name, lambda *_, **__: pytest.skip("needs the caching allocator"))


def pytest_addoption(parser):
    parser.addoption("--all-kernels", action="store_true", help="compile every variant of each kernel, not a few")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    if item.get_closest_marker("compiler") and importlib.util.find_spec("cutlass") is None:
        pytest.skip("needs the CuTe-DSL compiler")
