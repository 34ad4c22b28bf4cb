"""Fixtures like `device` and `cuda` that run the GPU once with each score kernel."""

import contextlib

import pytest
import torch

from dsv4_cute import jit

ON_GPU = [pytest.param(kernels, marks=pytest.mark.gpu) for kernels in ("default", "portable")]


def _place(request):
    with jit.portable_kernels() if request.param == "portable" else contextlib.nullcontext():
        yield torch.empty(0, device="cpu" if request.param == "cpu" else "cuda").device


@pytest.fixture(params=["cpu", *ON_GPU])
def anywhere(request):
    yield from _place(request)


@pytest.fixture(params=ON_GPU)
def on_gpu(request):
    yield from _place(request)
