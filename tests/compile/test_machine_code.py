"""The checks of compiled code can fail: each finds a fault that was planted."""

import sys
from pathlib import Path

import pytest

import dsv4_cute.kernels
from dsv4_cute.jit import kernel_spec
from tests.compile.machine_code import faults_of, is_wgmma_serialized

pytestmark = pytest.mark.compiler


@pytest.fixture
def compile_faulty(tmp_path, monkeypatch):
    from dsv4_cute.jit.compiler import compile_kernel

    monkeypatch.setattr(dsv4_cute.kernels, "__path__", [*dsv4_cute.kernels.__path__, str(Path(__file__).parent)])
    yield lambda **faults: compile_kernel(
        kernel_spec("faulty_kernel.Faulty", **faults), "sm_120a", tmp_path
    ).read_bytes()
    sys.modules.pop("dsv4_cute.kernels.faulty_kernel", None)


def test_a_sound_kernel_passes(compile_faulty):
    assert faults_of(compile_faulty(launch_kib=99)) == []


def test_a_spill_is_found(compile_faulty):
    (fault,) = faults_of(compile_faulty(local_array=True))
    assert "local memory" in fault


def test_a_system_call_is_found(compile_faulty):
    assert "a system call" in faults_of(compile_faulty(cluster_copy=True))


def test_too_large_a_launch_is_found(compile_faulty):
    assert faults_of(compile_faulty(launch_kib=100)) == ["too much shared memory"]


def test_too_large_an_allocation_is_found(compile_faulty):
    try:
        binary = compile_faulty(shared_kib=100)
    except Exception as refusal:  # from DSL 4.9 on
        assert "102400 exceeds" in str(refusal)
    else:
        assert faults_of(binary) == ["too much shared memory"]


def test_serialized_wgmma_is_found():
    product, wait = "HGMMA.64x8x16.F32.BF16 R24, R4, gdesc[UR4], R24, gsb0", "WARPGROUP.DEPBAR.LE gsb0, 0x0"
    assert is_wgmma_serialized([product, "NOP", wait] * 4)
    assert not is_wgmma_serialized([product, "NOP", product, wait] * 2)
