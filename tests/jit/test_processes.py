"""The cache under what a fleet does to it, with real processes and real files."""

import json
import os
import signal
import subprocess

import pytest


def test_a_miss_is_logged_and_the_next_process_hits_without_writing(sandbox):
    assert sandbox.run() == ["built"]
    assert "compiled scale.Scale(index=0) for sm_90a in" in sandbox.log and "(not in the cache)" in sandbox.log
    assert sandbox.cache.stat().st_mode & 0o777 == 0o700
    before = {path: path.stat().st_mtime_ns for path in sandbox.cache.rglob("*")}
    assert sandbox.run("get(); assert 'cutlass' not in sys.modules") == ["found"]
    assert {path: path.stat().st_mtime_ns for path in sandbox.cache.rglob("*")} == before
    assert sandbox.run("get(1); get(arch='sm_100a'); get(cuda=12); get()") == ["built"] * 3 + ["found"]


def test_eight_ranks_survive_the_death_of_the_one_that_is_compiling(sandbox):
    (sandbox.root / "hold").touch()
    first = sandbox.start()
    sandbox.wait_for_builds(1)
    others = [sandbox.start("print('started', flush=True); get()") for _ in range(7)]
    for process in others:
        assert process.stdout.readline() == "started\n"
    assert len(sandbox.builds()) == 1
    first.kill()
    sandbox.wait_for_builds(2)
    (sandbox.root / "hold").unlink()
    assert sorted(word for process in others for word in sandbox.finish(process)) == ["built"] + ["found"] * 6
    sandbox.finish(first, status=-signal.SIGKILL)
    assert len(sandbox.builds()) == 2 and len(sandbox.entries()) == 1
    assert sandbox.run(DSV4_CUTE_NO_COMPILE=1) == ["found"]


def test_a_stuck_builder_is_not_waited_for_for_ever(sandbox):
    (sandbox.root / "hold").touch()
    stuck = sandbox.start()
    sandbox.wait_for_builds(1)
    stuck.send_signal(signal.SIGSTOP)
    try:
        (sandbox.root / "hold").unlink()
        assert sandbox.run("store.LOCK_PATIENCE_S = 0.1; get()") == ["built"]
    finally:
        stuck.send_signal(signal.SIGCONT)
    assert sandbox.finish(stuck) == ["built"] and "WARNING" not in sandbox.log
    assert len(sandbox.entries()) == 1


NO_LOCKS = "fcntl.flock = mock.Mock(side_effect=OSError(errno.ENOLCK, 'No locks available'))\n"


def test_without_locks_each_process_uses_what_it_built(sandbox):
    (sandbox.root / "hold").touch()
    processes = [sandbox.start(NO_LOCKS + "get()") for _ in range(4)]
    sandbox.wait_for_builds(4)
    (sandbox.root / "hold").unlink()
    for process in processes:
        assert sandbox.finish(process) == ["built"] and "WARNING" not in sandbox.log
    assert len(sandbox.entries()) == 1 and not list(sandbox.cache.glob(".staging*"))
    assert sandbox.run() == ["found"]


@pytest.mark.parametrize("locks", ["", NO_LOCKS], ids=["locks", "no locks"])
def test_threads_build_a_key_once(sandbox, locks):
    sandbox.run(
        locks + "from concurrent.futures import ThreadPoolExecutor\nlist(ThreadPoolExecutor(8).map(get, [0, 1] * 4))"
    )
    assert sorted(spec for _, _, spec in sandbox.builds()) == ["scale.Scale(index=0)", "scale.Scale(index=1)"]


@pytest.mark.parametrize("error", ["ENOENT", "ESTALE"])
@pytest.mark.parametrize("rename_fails_too", [False, True])
def test_an_entry_that_is_unreadable_just_after_its_rename_is_still_used(sandbox, error, rename_fails_too):
    code = f"""
        failure = OSError(errno.{error}, os.strerror(errno.{error}))
        real_rename = os.rename
        def rename(source, target):
            real_rename(source, target)
            store.Path.read_bytes = os.open = mock.Mock(side_effect=failure)
            if {rename_fails_too}:
                raise failure
        os.rename = rename
        get()
    """
    assert sandbox.run(code) == ["built"] and "WARNING" not in sandbox.log
    assert sandbox.run() == ["found"]


def flip_a_bit(data):
    return data[:100] + bytes([data[100] ^ 1]) + data[101:]


@pytest.mark.parametrize(
    ("file", "damage"),
    [
        ("kernel.so", lambda data: data[: len(data) // 2]),
        ("kernel.so", lambda data: b""),
        ("kernel.so", flip_a_bit),
        ("kernel.so", None),
        ("entry.json", lambda data: data[: len(data) // 2]),
        ("entry.json", lambda data: b""),
        ("entry.json", lambda data: b"[]"),
        ("entry.json", lambda data: data.replace(b'"index": 0', b'"index": 1')),
        ("entry.json", lambda data: data.replace(b'"format": 1', b'"format": 2', 1)),
        ("entry.json", None),
    ],
)
def test_a_damaged_entry_is_rebuilt(sandbox, file, damage):
    sandbox.run()
    path = sandbox.entries()[0] / file
    path.write_bytes(damage(path.read_bytes())) if damage else path.unlink()
    assert sandbox.run("get(); get()") == ["built", "found"]
    assert str(path.parent) in sandbox.log and "WARNING" not in sandbox.log


def test_an_edit_rebuilds_only_the_kernels_that_import_the_file(sandbox):
    both = "get(); get(name='other.Other')"
    sandbox.run(both)
    helper = sandbox.kernels / "factor.py"
    before = helper.stat()
    helper.write_text("FACTOR = 7654321\n")
    os.utime(helper, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert sandbox.run(both) == ["built", "found"]


def test_an_edit_during_a_build_poisons_nothing(sandbox):
    (sandbox.root / "hold").touch()
    process = sandbox.start()
    sandbox.wait_for_builds(1)
    (sandbox.kernels / "factor.py").write_text("FACTOR = 2\n")
    (sandbox.root / "hold").unlink()
    sandbox.finish(process, status=1)
    assert "changed while this process was running" in sandbox.log and not sandbox.entries()


def test_a_read_only_cache_serves_hits_and_a_miss_costs_one_warning(sandbox):
    sandbox.run()
    home = sandbox.root / "home"
    home.mkdir()
    subprocess.run(["chmod", "-R", "0555", sandbox.cache, home], check=True)
    if sandbox.run(f"print(os.access({str(home)!r}, os.W_OK))") == ["True"]:
        pytest.skip("file modes do not bind this user")
    code = "get(); get(1); get(2); get(1)"
    assert sandbox.run(code, HOME=home) == ["found", "built", "built", "found"]
    assert sandbox.log.count("WARNING") == 1 and "DSV4_CUTE_CACHE_DIR" in sandbox.log
    default_folder = {"HOME": home, "XDG_CACHE_HOME": "", "DSV4_CUTE_CACHE_DIR": ""}
    assert sandbox.run(code, **default_folder, DSV4_CUTE_BUNDLES=sandbox.cache) == ["found", "built", "built", "found"]
    assert sandbox.log.count("WARNING") == 1 and str(home) in sandbox.log
    subprocess.run(["chmod", "-R", "u+w", sandbox.cache, home], check=True)


@pytest.mark.parametrize("cache_dir", ["", "~/kernels"])
def test_a_user_without_a_home_folder_is_served_by_a_bundle(sandbox, cache_dir):
    sandbox.run()
    code = """
        import pwd
        pwd.getpwuid = mock.Mock(side_effect=KeyError)
        os.environ.pop("HOME", None)
        os.chdir(os.environ["SANDBOX"])
        get(); get(1); get(2); get(1)
    """
    environment = {"XDG_CACHE_HOME": "", "DSV4_CUTE_CACHE_DIR": cache_dir, "DSV4_CUTE_BUNDLES": sandbox.cache}
    assert sandbox.run(code, **environment) == ["found", "built", "built", "found"]
    assert sandbox.log.count("WARNING") == 1 and "no home folder" in sandbox.log
    assert not (sandbox.root / "~").exists()


def test_a_full_disk_serves_hits_and_a_miss_costs_one_warning(sandbox):
    sandbox.run()
    code = """
        os.fsync = mock.Mock(side_effect=OSError(errno.ENOSPC, "No space left on device"))
        usage = store.shutil.disk_usage
        store.shutil.disk_usage = lambda path: usage(path)._replace(free=0) if path != "/dev/shm" else usage(path)
        get(); get(1); get(2); get(1)
    """
    assert sandbox.run(code) == ["found", "built", "built", "found"]
    assert sandbox.log.count("WARNING") == 1 and "No space left" in sandbox.log
    assert len(sandbox.entries()) == 1 and not list(sandbox.cache.glob(".staging*"))


@pytest.mark.parametrize("depth", range(4), ids=["library", "entry", "key", "root"])
@pytest.mark.parametrize("variable", ["DSV4_CUTE_CACHE_DIR", "DSV4_CUTE_BUNDLES"])
def test_what_other_users_can_write_is_not_loaded(sandbox, depth, variable):
    sandbox.run()
    library = sandbox.entries()[0] / "kernel.so"
    [library, *library.parents][depth].chmod(0o777)
    environment = {"DSV4_CUTE_CACHE_DIR": sandbox.root / "private", variable: sandbox.cache}
    assert sandbox.run(**environment) == ["built"]
    assert sandbox.log.count("WARNING") == 1 and "other users can write" in sandbox.log


def test_another_users_folder_serves_only_as_a_bundle(sandbox):
    sandbox.run()
    if os.geteuid() == 0:
        sandbox.cache.chmod(0o755)
        os.chown(sandbox.cache, 54321, -1)
    as_stranger = "os.geteuid = lambda: 12345; get()"
    sandbox.run(as_stranger, status=1, DSV4_CUTE_NO_COMPILE=1)
    assert "belongs to another user" in sandbox.log
    assert sandbox.run(as_stranger, DSV4_CUTE_NO_COMPILE=1, DSV4_CUTE_BUNDLES=sandbox.cache) == ["found"]


@pytest.mark.parametrize(
    ("toolchain", "cause"),
    [
        ({"dsl": "4.1.0"}, None),
        ({"tvm_ffi": "0.1.99"}, None),
        ({"tvm_ffi": "0.2.0"}, "apache-tvm-ffi 0.2.0"),
        ({"cuda": 12}, "built for CUDA 12, not 13"),
        ({"machine": "riscv64"}, "built for riscv64"),
    ],
)
def test_which_other_toolchains_serve(sandbox, toolchain, cause):
    sandbox.run()
    other = sandbox.rewrite_record(sandbox.entries()[0], **toolchain)
    assert sandbox.run() == ["built" if cause else "found"]
    assert (cause or "") in sandbox.log and other.exists()


def test_a_bundle_holds_just_what_was_asked_and_serves_without_compiling(sandbox):
    bundle = sandbox.root / "bundle"
    code = f"get(0); get(9); print(build.build_all(map(spec, range(4)), 'sm_90a', cuda=13, folder='{bundle}').built)"
    assert sandbox.run("os.umask(0o077); " + code) == ["built", "built", "3"]
    indices = [json.loads((path / "entry.json").read_text())["recipe"]["settings"] for path in sandbox.entries(bundle)]
    assert sorted(settings["index"] for settings in indices) == [0, 1, 2, 3]
    assert all(path.stat().st_mode & 0o046 == 0o044 for path in [bundle, *bundle.rglob("*")])
    assert all(not path.stat().st_mode & 0o022 for path in [bundle, *bundle.rglob("*")])

    serving = {
        "DSV4_CUTE_CACHE_DIR": sandbox.root / "unused",
        "DSV4_CUTE_BUNDLES": f"{sandbox.root / 'missing'}::{bundle}",
        "DSV4_CUTE_NO_COMPILE": 1,
    }
    assert sandbox.run("get(1); get(3); get(9)", status=1, **serving) == ["found", "found"]
    assert sandbox.log.count("WARNING") == 1 and "missing is not a readable folder" in sandbox.log
    assert 'dsv4-cute cache build "scale.Scale(index=9)" --arch sm_90a --cuda 13' in sandbox.log
    assert not (sandbox.root / "unused").exists()


def test_a_damaged_bundle_is_left_alone_and_the_cache_makes_up_for_it(sandbox):
    sandbox.run()
    bundle = sandbox.cache.rename(sandbox.root / "bundle")
    library = sandbox.entries(bundle)[0] / "kernel.so"
    library.write_bytes(b"")
    assert sandbox.run("get(); get()", DSV4_CUTE_BUNDLES=bundle) == ["built", "found"]
    assert library.read_bytes() == b""


def test_kernels_are_built_in_parallel(sandbox):
    (sandbox.root / "hold").touch()
    process = sandbox.start("build.build_all(map(spec, range(6)), 'sm_90a', cuda=13, jobs=3, progress=print)")
    sandbox.wait_for_builds(3)
    (sandbox.root / "hold").unlink()
    numbers = list(map(int, sandbox.finish(process)))
    done, totals = numbers[::2], numbers[1::2]
    assert done == sorted(done) and (done[0], done[-1]) == (0, 6) and set(totals) == {6}
    assert len({pid for pid, _, _ in sandbox.builds()}) == 3


def test_a_failure_or_crash_of_the_compiler_spares_the_other_kernels(sandbox):
    code = """
        try:
            build.build_all(map(spec, ["crash", "invalid", 0]), "sm_90a", cuda=13, jobs=1)
        except build.BuildFailed as error:
            assert "ended with status 11" in error.failures.pop(spec("crash"))
            assert error.failures.pop(spec("invalid")).endswith("failed: TypeError: index must be a number")
            assert not error.failures
            get()
    """
    assert sandbox.run(code) == ["found"]


def test_a_traceback_of_ours_shows_where_the_compiler_failed(sandbox):
    sandbox.run("build.build_all([spec('invalid')], 'sm_90a', cuda=13)", status=1)
    assert "in compile_kernel" in sandbox.log


def test_an_idle_compiler_leaves_and_the_next_miss_starts_another(sandbox):
    main = sandbox.package / "jit/worker_main.py"
    main.write_text(main.read_text().replace("IDLE_S = 30", "IDLE_S = 0.2"))
    assert sandbox.run("get(0); cache.worker._idle[0].process.wait(30); get(1)") == ["built", "built"]


def test_a_compiler_killed_while_idle_is_replaced(sandbox):
    code = "get(0); idle = cache.worker._idle[0].process; idle.kill(); idle.wait(); get(1)"
    assert sandbox.run(code) == ["built", "built"]


def test_a_daemon_forked_after_a_miss_can_compile(sandbox):
    code = """
        import multiprocessing
        get(0)
        child = multiprocessing.get_context("fork").Process(target=get, args=(1,), daemon=True)
        child.start(); child.join(); get(1); get(2)
    """
    assert sandbox.run(code) == ["built", "built", "found", "built"]
    assert len({pid for pid, _, _ in sandbox.builds()}) == 2
