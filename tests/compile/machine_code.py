"""Reading a compiled kernel's SASS."""

import functools
import importlib.metadata
import re
import shutil
import subprocess
import tempfile

_INSTRUCTION = re.compile(r"^\s*/\*[0-9a-f]+\*/\s+(?:@!?U?P\w+\s+)?(.*?)\s*;", re.MULTILINE)
# Too large an `smem=`, or with DSL 4.8 too large an allocation, compiles, and leaves this message for the launch to
# print. It is also there when the size is a run-time value.
_OVERSIZED_LAUNCH = b"launch shared memory exceeds current GPU arch"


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
        listing = subprocess.run([_nvdisasm(), "--print-code", cubin.name], capture_output=True, text=True, check=True)
    return _INSTRUCTION.findall(listing.stdout)


def spills(instructions):
    return sum(instruction.startswith("STL") for instruction in instructions)


def is_wgmma_serialized(instructions):
    """ptxas may silently give up overlapping wgmma: it then waits for each one before it starts the next."""
    events = "".join(
        "m" if re.match(r"[HQI]GMMA", instruction) else "w" if instruction.startswith("WARPGROUP.DEPBAR") else ""
        for instruction in instructions
    )
    return events.count("m") > 1 and "mm" not in events


def faults_of(binary, *, fixed_shared_memory=True):
    instructions = instructions_of(binary)
    assert any(instruction.startswith("EXIT") for instruction in instructions), "the SASS was not understood"
    faults = []
    if count := spills(instructions):
        faults.append(f"{count} stores to local memory")
    if is_wgmma_serialized(instructions):
        faults.append("serialized wgmma")
    if b"__cuda_syscall" in binary:  # the driver then reserves a stack for every thread that the GPU can hold
        faults.append("a system call")
    if fixed_shared_memory and _OVERSIZED_LAUNCH in binary:
        faults.append("too much shared memory")
    return faults
