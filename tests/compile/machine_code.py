"""Reading a compiled kernel's SASS."""

import functools
import importlib.metadata
import math
import re
import shutil
import struct
import subprocess
import tempfile
from typing import NamedTuple

# The text, and then the two halves of the encoding. The second holds the scheduling bits.
_INSTRUCTION = re.compile(
    r"^\s*/\*[0-9a-f]+\*/\s+(@!?U?P\w+\s+)?(.*?)\s*;\s*/\* 0x\w+ \*/\s*/\* (0x\w+) \*/", re.MULTILINE
)
_NO_SCOREBOARD, _WGMMA = 7, 8  # the second is ours: what `WARPGROUP.DEPBAR` waits for
# Too large an `smem=`, or with DSL 4.8 too large an allocation, compiles, and leaves this message for the launch to
# print. It is also there when the size is a run-time value.
_OVERSIZED_LAUNCH = b"launch shared memory exceeds current GPU arch"
_BLOCK_SIZE = re.compile(rb"\x04\x10\x0c\x00(.{12})", re.DOTALL)  # the cubin's EIATTR_REQNTID


class Instruction(NamedTuple):
    text: str
    sets: int = _NO_SCOREBOARD  # the scoreboard that it holds until its result is written
    waits: int = 0  # a bit for each scoreboard that it waits for
    is_predicated: bool = False


@functools.cache
def _nvdisasm():
    try:
        files = importlib.metadata.files("nvidia-cuda-nvdisasm")
    except importlib.metadata.PackageNotFoundError:
        return shutil.which("nvdisasm")
    return next(file.locate() for file in files if file.name == "nvdisasm")


def instructions_of(binary):
    """The instructions of the cubin, which is the second ELF image in a kernel's library or object file."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(binary[binary.index(b"\x7fELF", 1) :])
        cubin.flush()
        command = [_nvdisasm(), "--print-code", "--print-instruction-encoding", cubin.name]
        listing = subprocess.run(command, capture_output=True, text=True, check=True)
    return [
        Instruction(text, int(upper, 16) >> 46 & 7, int(upper, 16) >> 52 & 63, bool(predicate))
        for predicate, text, upper in _INSTRUCTION.findall(listing.stdout)
    ]


def spills(instructions):
    return sum(each.text.startswith("STL") for each in instructions)


def is_wgmma_serialized(instructions):
    """ptxas may silently give up overlapping wgmma: it then waits for each one before it starts the next."""
    events = "".join(
        "m" if re.match(r"[HQI]GMMA", each.text) else "w" if each.text.startswith("WARPGROUP.DEPBAR") else ""
        for each in instructions
    )
    return events.count("m") > 1 and "mm" not in events


def releases_under_loads(instructions):
    """Whether a consumer arrives on an mbarrier while a shared load is in flight, which TMA could then overtake.

    A warp's shared loads and wgmmas leave in order, so a wait for one of them is a wait for all before it.
    """
    in_flight = []
    for text, sets, waits, is_predicated in instructions:
        if left := re.fullmatch(r"WARPGROUP\.DEPBAR.*0x(\d)", text):
            while in_flight.count(_WGMMA) > int(left[1]):
                in_flight.pop(0)
        while any(waits >> scoreboard & 1 for scoreboard in in_flight):
            in_flight.pop(0)
        if re.match(r"LDSM?\b\S* (?!RZ)", text):
            in_flight.append(sets)
        elif re.match(r"[HQI]GMMA.*gsb0", text):  # the last of a group
            in_flight.append(_WGMMA)
        elif re.match(r"MEMBAR|BAR\.", text) or (re.match(r"BRA `|EXIT", text) and not is_predicated):
            in_flight.clear()
        elif re.match(r"SYNCS\.ARRIVE\S*\.A1T0", text) and set(in_flight) - {_WGMMA}:
            return True
    return False


def moves_registers_in_part_of_a_warpgroup(binary, instructions):
    """`setmaxnreg` waits for all four warps of a warpgroup, so such a block never ends."""
    if not any(each.text.startswith("USETMAXREG") for each in instructions):
        return False
    (size,) = set(_BLOCK_SIZE.findall(binary))
    return math.prod(struct.unpack("<3I", size)) % 128 != 0


def faults_of(binary, *, fixed_shared_memory=True):
    instructions = instructions_of(binary)
    assert any(each.text.startswith("EXIT") for each in instructions), "the SASS was not understood"
    faults = []
    if count := spills(instructions):
        faults.append(f"{count} stores to local memory")
    if is_wgmma_serialized(instructions):
        faults.append("serialized wgmma")
    if releases_under_loads(instructions):
        faults.append("a stage released under a shared load")
    if moves_registers_in_part_of_a_warpgroup(binary, instructions):
        faults.append("registers moved in part of a warpgroup")
    if b"__cuda_syscall" in binary:  # the driver then reserves a stack for every thread that the GPU can hold
        faults.append("a system call")
    if fixed_shared_memory and _OVERSIZED_LAUNCH in binary:
        faults.append("too much shared memory")
    return faults
