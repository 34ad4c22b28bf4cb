"""The route from source to a loaded function, with the real compiler and a tiny kernel."""

import os
import py_compile
import shutil
import struct

import pytest
import torch

from dsv4_cute.jit import linker, loader
from dsv4_cute.jit.errors import InvalidSpec
from dsv4_cute.jit.spec import parse_spec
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


def install_cc(folder, text):
    (folder / "cc").write_text(text)
    (folder / "cc").chmod(0o755)


def test_a_cc_that_cannot_link_leaves_the_object_file(tmp_path, flavour):
    sandbox = Sandbox(tmp_path, real_compiler=True)
    install_cc(tmp_path, "#!/bin/sh\necho 'cannot find crti.o' >&2; exit 1")
    assert sandbox.run(f"get(cuda={flavour}); get(cuda={flavour})", PATH=tmp_path) == ["built", "found"]
    assert "cc could not link it: cannot find crti.o" in sandbox.log
    (entry,) = entries_of(sandbox.cache)
    assert not entry.toolchain.linked
    assert_checks_its_arguments(loader.load(entry))

    (object_file,) = shutil.copytree(sandbox.entries()[0], tmp_path / "copy").glob("kernel.o")
    for cc in "#!/bin/sh\nexit 0", "no program at all":
        install_cc(tmp_path, cc)
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("PATH", str(tmp_path))
            assert linker.link(object_file, flavour) == object_file
    if shutil.which("gcc"):  # the next linker is tried
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
            assert linker.link(object_file, flavour).name == "kernel.so"


GEMM = "layout='nvfp4', slabs=2, splits=1, warpgroups=2, widths=(8,), max_stages=4, shared_kib=227"


@pytest.mark.parametrize(
    ("kernel", "message"),
    [
        ("quantize.swizzle.Swizle()", "no kernel class Swizle; that file has Swizzle"),
        ("quantize.swizzle.tensor()", "no kernel class tensor"),
        ("quantize.swizzle.Swizzle(inverse=False)", r"missing .* 'scale_bytes'; .* are \(scale_bytes, inverse\)"),
        ("quantize.swizzle.Swizzle(inverse=False, scale_bytes=1, tile=8)", "unexpected .* 'tile'"),
        ("quantize.swizzle.Swizzle(inverse=False, scale_bytes='1')", "scale_bytes must be an integer, but is '1'"),
        ("quantize.swizzle.Swizzle(inverse='no', scale_bytes=1)", "inverse must be True or False, but is 'no'"),
        ("quantize.swizzle.Swizzle(inverse=False, scale_bytes=3)", "does not take these settings"),
        ("grouped_gemm.sm90.GroupedGemm()", "missing .* 'layout'"),
        (f"grouped_gemm.sm90.GroupedGemm({GEMM}, quantize_out='no')", "quantize_out must be True or False"),
    ],
)
def test_a_mistake_in_a_spec_is_named(tmp_path, kernel, message):
    from dsv4_cute.jit.compiler import compile_kernel

    with pytest.raises(InvalidSpec, match=message):
        compile_kernel(parse_spec(kernel), "sm_90a", tmp_path)


def test_the_command_reports_a_misspelt_class_in_one_line(run, empty_cache):
    printed = run("cache build 'quantize.swizzle.Swizle()' --arch sm_90a", 2)
    assert printed.splitlines()[-1].startswith("error: ") and "that file has Swizzle" in printed
    assert "Traceback" not in printed
