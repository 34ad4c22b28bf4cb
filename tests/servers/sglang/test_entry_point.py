"""The entry point, in fresh processes: what it does to a server without our flag, and to versions that have changed."""

import subprocess
import sys
import textwrap

PRELUDE = """
import importlib.metadata, sys
import torch
import tests.servers.sglang.stand_ins
from sglang.srt import runtime_context
from sglang.srt.plugins.hook_registry import HookRegistry
from sglang.srt.server_args import ServerArgs

HookRegistry.reset()  # no stand-ins: only our hooks are to be seen
torch.cuda._lazy_init = lambda: sys.exit("started CUDA")
(entry_point,) = importlib.metadata.entry_points(group="sglang.srt.plugins", name="dsv4_cute")

def load():
    entry_point.load()()
    HookRegistry.apply_hooks()

def start(**settings):
    runtime_context.publish(ServerArgs(model_path="dummy", **settings), role="scheduler")
"""
TESTED = "It was tested with sglang 1.0.1"


def run(code, *arguments):
    command = [sys.executable, "-c", PRELUDE + textwrap.dedent(code), *arguments]
    return subprocess.run(command, capture_output=True, text=True)


def test_loaded_twice_and_without_our_flag_it_imports_and_patches_nothing_more():
    done = run("""
        before = set(sys.modules)
        load(), load()
        assert set(sys.modules) - before == {"_dsv4_cute_plugins", "_dsv4_cute_plugins.sglang"}
        assert list(HookRegistry._hooks) == ["sglang.srt.runtime_context.publish"]
        from sglang.srt.server_args import MOE_RUNNER_BACKEND_CHOICES
        assert MOE_RUNNER_BACKEND_CHOICES.count("dsv4_cute") == 1
        start(), start(moe_runner_backend="triton")
        assert "dsv4_cute" not in sys.modules
        start(moe_runner_backend="dsv4_cute"), start(moe_runner_backend="dsv4_cute")
        assert "dsv4_cute.integrations.sglang._hooks" in sys.modules
    """)
    assert done.returncode == 0, done.stderr


def test_an_entry_hook_that_has_moved_stops_only_a_server_with_our_flag():
    done = run("""
        del runtime_context.publish
        load()
        print("unharmed")
        sys.argv += ["--moe-runner-backend=dsv4_cute"]
        load()
    """)
    assert "unharmed" in done.stdout
    assert done.returncode == 1
    assert TESTED in done.stderr


def test_a_later_hook_that_has_moved_stops_only_a_server_with_our_flag():
    done = run("""
        from sglang.srt.layers.moe.moe_runner import runner
        del runner.register_moe_runner_core
        load(), start()
        print("unharmed")
        start(moe_runner_backend="dsv4_cute")
    """)
    assert "unharmed" in done.stdout
    assert TESTED in done.stderr
    assert "register_moe_runner_core" in done.stderr.splitlines()[-1]
