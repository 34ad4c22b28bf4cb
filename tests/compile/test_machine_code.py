"""The checks of compiled code can fail: each finds a fault that was planted."""

import sys
from pathlib import Path

import pytest

import dsv4_cute.kernels
from dsv4_cute.jit import kernel_spec
from tests.compile.machine_code import Instruction, faults_of, is_wgmma_serialized, releases_under_loads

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


@pytest.mark.parametrize(("threads", "faults"), [(384, []), (288, ["registers moved in part of a warpgroup"])])
def test_registers_must_move_in_whole_warpgroups(compile_faulty, threads, faults):
    assert faults_of(compile_faulty(moving_threads=threads)) == faults


def test_too_large_a_launch_is_found(compile_faulty):
    assert faults_of(compile_faulty(launch_kib=100)) == ["too much shared memory"]


def test_too_large_an_allocation_is_found(compile_faulty):
    try:
        binary = compile_faulty(shared_kib=100)
    except Exception as refusal:  # from DSL 4.9 on
        assert "102400 exceeds" in str(refusal)
    else:
        assert faults_of(binary) == ["too much shared memory"]


PRODUCT = Instruction("HGMMA.64x8x16.F32.BF16 R24, R4, gdesc[UR4], R24, gsb0")
WAIT, NOP = Instruction("WARPGROUP.DEPBAR.LE gsb0, 0x0"), Instruction("NOP")


def test_serialized_wgmma_is_found():
    assert is_wgmma_serialized([PRODUCT, NOP, WAIT] * 4)
    assert not is_wgmma_serialized([PRODUCT, NOP, PRODUCT, WAIT] * 2)


def test_a_release_under_a_load_is_found():
    first, second = (Instruction("LDSM.16.M88.4 R16, [R4]", sets=scoreboard) for scoreboard in (0, 5))
    use_first, use_second = (Instruction("HMMA.16816.F32.BF16 R8, R4, R16, R8", waits=1 << i) for i in (0, 5))
    release = Instruction("SYNCS.ARRIVE.TRANS64.A1T0 RZ, [R2+URZ], RZ", is_predicated=True)
    assert releases_under_loads([first, second, use_first, release, use_second])
    assert releases_under_loads([PRODUCT, first, WAIT, release])
    assert not releases_under_loads([first, second, use_second, release])
    assert not releases_under_loads([first, PRODUCT, WAIT, release])
    assert not releases_under_loads([first, second, Instruction("MEMBAR.ALL.CTA"), release])
