"""Ctrl-C and SIGTERM in a build. The lock or the compiler is held for ever, so only a prompt exit can pass."""

import fcntl
import os
import signal
import subprocess
import sys

import pytest

from dsv4_cute.jit.key import key_of, recipe_of
from dsv4_cute.jit.spec import parse_spec

WARM_UP = """
    import signal
    from dsv4_cute.jit import progress
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background jobs ignore it
    build.HEARTBEAT_S = progress.LINE_EVERY_S = 0.05
    try:
        with progress.progress_on_stderr() as show:
            build.build_all(map(spec, range(3)), "sm_90a", cuda=13, jobs=2, progress=show)
    except KeyboardInterrupt:
        sys.exit(130)
"""


@pytest.fixture
def temporary(tmp_path):
    (tmp_path / "temporary").mkdir()
    return tmp_path / "temporary"


@pytest.fixture
def compiling(sandbox, temporary):
    """A warm-up whose two compilers never finish."""
    (sandbox.root / "hold").touch()
    process = sandbox.start(WARM_UP, TMPDIR=temporary)
    try:
        sandbox.wait_for_builds(2)
        assert len(list(temporary.iterdir())) == 2
        yield process
    finally:
        (sandbox.root / "hold").unlink()
        process.kill()


@pytest.mark.parametrize(
    ("number", "status"), [(signal.SIGINT, 130), (signal.SIGTERM, -signal.SIGTERM), (signal.SIGKILL, -signal.SIGKILL)]
)
def test_a_warm_up_that_is_ended_leaves_nothing_behind(sandbox, compiling, temporary, number, status):
    compiling.send_signal(number)
    sandbox.finish(compiling, status)  # the compilers share its standard error, so this waits for them too
    assert "Traceback" not in sandbox.log and list(temporary.iterdir()) == []
    assert len(sandbox.builds()) == 2 and sandbox.entries() == []


def test_sigterm_to_every_process_as_a_service_manager_sends_it(sandbox, compiling, temporary):
    compiling.send_signal(signal.SIGSTOP)  # so that each process gets the signal before it can react to another's end
    for pid, _, _ in sandbox.builds():
        os.kill(int(pid), signal.SIGTERM)
    compiling.terminate()
    compiling.send_signal(signal.SIGCONT)
    sandbox.finish(compiling, -signal.SIGTERM)
    assert "Traceback" not in sandbox.log and list(temporary.iterdir()) == []


def test_a_wait_for_another_process_is_reported_and_ends_on_ctrl_c(sandbox, compiling):
    waiting = sandbox.start(WARM_UP)
    for _ in range(3):
        assert "compiling kernels, 0 of 3 done" in waiting.stderr.readline()
    waiting.send_signal(signal.SIGINT)
    sandbox.finish(waiting, 130)
    assert "Traceback" not in sandbox.log and len(sandbox.builds()) == 2


@pytest.mark.compiler
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_the_command_exits_as_a_shell_expects(empty_cache, number):
    kernel = "quantize.swizzle.Swizzle(inverse=False, scale_bytes=1)"
    empty_cache.mkdir(mode=0o700)
    (empty_cache / ".locks").mkdir()
    with (empty_cache / ".locks" / key_of(recipe_of(parse_spec(kernel), "sm_90a"))).open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        process = subprocess.Popen(
            [sys.executable, "-m", "dsv4_cute", "cache", "build", kernel, "--arch", "sm_90a"],
            stderr=subprocess.PIPE,
            text=True,
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        )
        assert any("0 of 1 done" in line for line in process.stderr)
        process.send_signal(number)
        log = process.communicate(timeout=120)[1]
    assert process.returncode == 128 + number and "Traceback" not in log
