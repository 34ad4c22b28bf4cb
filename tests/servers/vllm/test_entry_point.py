"""What the installed package does to a fresh vLLM process, with and without our flag."""

import subprocess
import sys
import textwrap

from _dsv4_cute_plugins import TESTED_VERSIONS

START = """
import sys
from importlib.metadata import entry_points

import pytest
import torch
import vllm.v1.engine.async_llm  # as `vllm serve` does
from vllm.config import KernelConfig, VllmConfig, kernel
from vllm.engine.arg_utils import EngineArgs
from vllm.v1.worker.worker_base import WorkerBase

(entry_point,) = entry_points(group="vllm.general_plugins", name="dsv4_cute")

def start_worker(backend):
    WorkerBase(VllmConfig(kernel_config=KernelConfig(moe_backend=backend)), 0, 0, "")
"""
TESTED = f"It was tested with vllm {TESTED_VERSIONS['vllm']}"


def run(script):
    done = subprocess.run([sys.executable, "-c", START + textwrap.dedent(script)], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-4000:]


def test_without_the_flag_nothing_is_imported_or_changed():
    run(f"""
        torch.cuda._lazy_init = lambda: sys.exit("a CUDA context was started")
        before = set(sys.modules)
        entry_point.load()()
        hooked = WorkerBase.__init__
        entry_point.load()()
        assert WorkerBase.__init__ is hooked
        assert set(sys.modules) - before == {{"_dsv4_cute_plugins", "_dsv4_cute_plugins.vllm"}}

        KernelConfig(moe_backend="dsv4_cute")
        with pytest.raises(ValueError, match="Unknown moe_backend"):
            KernelConfig(moe_backend="dsv5_cute")
        for backend in "auto", "triton":
            start_worker(backend)
        assert "dsv4_cute" not in sys.modules
        from vllm.model_executor.layers.fused_moe import RoutedExperts, oracle
        assert RoutedExperts._get_quant_method.__module__.startswith("vllm.")

        # With the flag, in a version that has moved something that only the flag needs.
        del oracle.base.make_moe_kernel
        with pytest.raises(RuntimeError, match="make_moe_kernel.*{TESTED}"):
            start_worker("dsv4_cute")
    """)


def test_a_version_without_our_first_hook_still_starts_and_tells_those_who_ask_for_us():
    run(f"""
        del kernel.validate_moe_backend
        register = entry_point.load()
        sys.argv = ["vllm", "serve", "/models/dsv4_cute", "--moe-backend", "triton"]
        register()
        with pytest.raises(RuntimeError, match="validate_moe_backend.*{TESTED}"):
            EngineArgs(".", moe_backend="dsv4_cute").create_engine_config()

        register.cache_clear()
        sys.argv[-1] = "dsv4_cute"
        with pytest.raises(RuntimeError, match="{TESTED}"):
            register()
    """)
