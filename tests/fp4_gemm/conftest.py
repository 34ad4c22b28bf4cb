"""Tests of compute="fp4". On sm_100a and sm_103a they run the real kernel, and on Hopper its emulation."""

import pytest

from dsv4_cute import jit
from dsv4_cute.ops.fp4_gemm import first_use
from dsv4_cute.ops.fp4_gemm.launch import NATIVE_GEMMS


@pytest.fixture
def tensor_cores(request, monkeypatch):
    monkeypatch.setitem(NATIVE_GEMMS, "sm_90a", jit.kernel_spec("fp4_gemm.emulated_sm90.EmulatedFp4Gemm"))
    monkeypatch.setattr(first_use, "_passed", set())
    for device in map(request.getfixturevalue, {"device", "cuda"} & set(request.fixturenames)):
        if device.type != "cpu" and jit.gpu_of(device).arch not in NATIVE_GEMMS:
            pytest.skip("this GPU has neither the tensor cores nor the shared memory to emulate them")
