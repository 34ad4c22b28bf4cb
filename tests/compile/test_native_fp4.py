"""What the compiler alone can show about the native FP4 GEMM. Spills are in `test_kernels.py`."""

import re
import sys
from pathlib import Path

import pytest

import dsv4_cute.kernels
from dsv4_cute.jit import Gpu, kernel_spec
from dsv4_cute.jit.build import build_all
from dsv4_cute.ops.fp4_gemm.launch import NATIVE_GEMMS
from tests.compile.machine_code import faults_of, instructions_of

pytestmark = pytest.mark.compiler


@pytest.mark.parametrize(("arch", "spec"), NATIVE_GEMMS.items())
def test_the_sass_holds_block_scaled_mma_through_tensor_memory(arch, spec):
    binary = build_all([spec], arch).entries[spec].binary
    assert faults_of(binary) == []
    names = [instruction.text.split()[0] for instruction in instructions_of(binary)]
    # FP4 MMA with four scales for its 64 columns, the scales' copies to tensor memory, and the sums' loads from it.
    for pattern in r"UTCOMMA.*\.(4X|BLOCK16)", "UTCCP", "LDTM":
        assert any(re.match(pattern, name) for name in names), pattern
    assert not any(re.match("[HQ]MMA", name) for name in names)


def test_it_fits_shared_and_tensor_memory():
    from dsv4_cute.kernels.common.ptx import tcgen05
    from dsv4_cute.kernels.fp4_gemm.sm100 import K_TILE_BYTES, STAGE_BYTES, Fp4Gemm

    kernel = Fp4Gemm()
    assert kernel.shared_bytes <= Gpu("sm_100a", 148).shared_bytes
    assert kernel.tensor_columns <= tcgen05.COLUMNS == 512
    assert STAGE_BYTES % 1024 == K_TILE_BYTES % 1024 == 0  # the swizzle's period: no descriptor has a base offset


EVENTS = {
    "tcgen05.alloc": "allocate",
    "tcgen05.relinquish_alloc_permit": "relinquish",
    "tcgen05.dealloc": "free",
    "tcgen05.fence::before_thread_sync": "before",
    "tcgen05.fence::after_thread_sync": "after",
    "tcgen05.cp": "copy",
    "tcgen05.mma": "multiply",
    "tcgen05.commit": "commit",
    "tcgen05.ld": "load",
    "tcgen05.wait::ld": "loaded",
    "mbarrier.try_wait": "wait",
    "mbarrier.arrive": "arrive",
    "bar.sync": "sync",
}


def test_each_handover_of_tensor_memory_has_its_fences(tmp_path):
    """The emulation cannot miss a fence, and the hardware might do so only once in a long while."""
    from dsv4_cute.jit.compiler import compile_kernel

    compile_kernel(NATIVE_GEMMS["sm_100a"], "sm_100a", tmp_path, keep_assembly=True)
    ptx = next(tmp_path.glob("*.ptx")).read_text()
    events = " ".join(EVENTS[name] for name in re.findall("|".join(map(re.escape, EVENTS)), ptx))
    for handover in (
        "allocate relinquish before sync after",
        "wait after " + "copy " * 8 + "multiply " * 4 + "commit",
        "wait after load loaded load loaded",
        "before arrive",
        "before sync after free",
    ):
        assert handover in events
    assert events.count("commit") == 2  # one frees a stage, and one hands over the sums
    assert re.search(r"\.extern \.shared \.align 1024 ", ptx)  # the swizzle's period


def tcgen05_instructions(ptx):
    """Each one's name and operands, in straight-line PTX whose registers all hold constants."""
    values, found = {}, []
    for name, text in re.findall(r"\b((?:mov|setp\.ne|tcgen05)\.\S+)\s+([^;]+);", ptx):
        first, *others = re.findall(r"-?%?\w+", text)
        numbers = [values[word] if word in values else int(word) for word in others]
        if name.startswith("tcgen05"):
            found.append((name.removesuffix(".collector::a::discard"), values[first], *numbers))  # the default
        elif name.startswith(("setp", "mov.pred")):
            values[first] = numbers[0] != 0
        else:
            values[first] = sum(number << 32 * i for i, number in enumerate(numbers))
    return found


def test_descriptors_and_addresses_are_those_of_the_dsls_own_atoms(tmp_path, monkeypatch):
    from dsv4_cute.jit.compiler import compile_kernel
    from dsv4_cute.kernels.fp4_gemm import sm100 as fp4_gemm
    from tests.compile.fp4_probes import START

    monkeypatch.setattr(dsv4_cute.kernels, "__path__", [*dsv4_cute.kernels.__path__, str(Path(__file__).parent)])
    monkeypatch.setattr(fp4_gemm, "shared_address", lambda offset: START + offset)
    issued = []
    for probe in "OurStep", "AtomsStep":
        (folder := tmp_path / probe).mkdir()
        compile_kernel(kernel_spec(f"fp4_probes.{probe}"), "sm_100a", folder, keep_assembly=True)
        issued.append(tcgen05_instructions(next(folder.glob("*.ptx")).read_text()))
    del sys.modules["dsv4_cute.kernels.fp4_probes"]
    ours, theirs = issued
    assert len(ours) == 12  # eight copies of scales in any order, then four MMAs
    assert (set(ours[:8]), ours[8:]) == (set(theirs[:8]), theirs[8:])
