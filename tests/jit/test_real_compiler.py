"""The route from source to a loaded function, with the real compiler and a tiny kernel."""

import os
import py_compile
import shutil
import struct

import pytest
import torch

from dsv4_cute.jit import loader
from dsv4_cute.jit.store import Store
from tests.jit.sandbox import Sandbox

pytestmark = pytest.mark.compiler


@pytest.fixture(scope="module")
def flavour():
    import cutlass

    return cutlass.CUDA_VERSION.major


@pytest.fixture(scope="module")
def built(tmp_path_factory, flavour):
    sandbox = Sandbox(tmp_path_factory.mktemp("real"), real_compiler=True)
    code = f"""
        get(0, cuda={flavour}); get(1, cuda={flavour})
        assert "cutlass" not in sys.modules
        try:
            get(cuda={12 if flavour == 13 else 13})
        except cache.KernelError as error:
            print(error, file=sys.stderr)
    """
    # The variable would make the DSL refuse any kernel, if it reached it.
    assert sandbox.run(code, CUTE_DSL_COMPILER_OPT="--no-such-option") == ["built", "built"]
    return sandbox


def entries_of(folder):
    store = Store(folder)
    return [store.read(entry) for entry in store.folders()]


def assert_checks_its_arguments(function):
    with pytest.raises(ValueError, match="device_type=cuda"):
        function(torch.zeros(2, dtype=torch.int32))


def test_another_cuda_flavour_is_refused_with_what_to_install(built, flavour):
    remedy = "uninstall nvidia-cutlass-dsl-libs-cu13" if flavour == 13 else "install 'nvidia-cutlass-dsl[cu13]'"
    assert f"Run: pip {remedy}" in built.log


@pytest.mark.parametrize("memfd", [True, False])
def test_libraries_load_apart_and_outlive_their_files(built, tmp_path, monkeypatch, memfd):
    def mapped_files():
        with open("/proc/self/maps") as maps:
            return {line.split()[4] for line in maps if "memfd:scale" in line or "/dsv4-cute-" in line}

    if not memfd:
        monkeypatch.delattr(os, "memfd_create")
    copy = shutil.copytree(built.cache, tmp_path / "copy")
    before = mapped_files()
    functions = [loader.load(entry) for entry in entries_of(copy)]
    assert len(mapped_files() - before) == 2
    for library in copy.rglob("kernel.so"):
        library.write_bytes(b"")
    shutil.rmtree(copy)
    for function in functions:
        assert_checks_its_arguments(function)


def test_old_bytecode_is_not_compiled_and_no_linker_is_needed(built, tmp_path, flavour):
    sandbox = Sandbox(tmp_path, real_compiler=True)
    helper = sandbox.kernels / "factor.py"
    py_compile.compile(helper, invalidation_mode=py_compile.PycInvalidationMode.TIMESTAMP)
    before = helper.stat()
    helper.write_text("FACTOR = 7654321\n")
    os.utime(helper, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert sandbox.run(f"get(cuda={flavour}); get(cuda={flavour})", PATH="", HOME=os.devnull) == ["built", "found"]

    (entry,) = entries_of(sandbox.cache)
    old, new = (struct.pack("<i", factor) for factor in (1234567, 7654321))
    assert old in entries_of(built.cache)[0].binary
    assert new in entry.binary and old not in entry.binary
    assert not entry.toolchain.linked
    assert_checks_its_arguments(loader.load(entry))
