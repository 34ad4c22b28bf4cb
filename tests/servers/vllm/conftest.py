"""These tests run in vLLM's environment: `make test-servers SERVERS=vllm`."""

import multiprocessing.forkserver
import os
import sys
from pathlib import Path

import pytest
import torch

from testkit.vllm_engine import ENVIRONMENT, engine_processes

ON_THE_CPU = {
    "VLLM_TARGET_DEVICE": "cpu",
    "TRITON_INTERPRET": "1",  # the worker's own kernels are Triton's
    "CUDA_VISIBLE_DEVICES": "",  # an empty list, unlike none, keeps Triton on
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",  # or each rank wants a NUMA node of its own
}

folders = [str(Path(__file__).resolve().parents[3])]
os.environ |= ENVIRONMENT
if torch.cuda.is_available():
    # They are for the CPU: hide the GPU to run them.
    collect_ignore = ["test_layer.py", "test_ops_refusals.py", "test_ranks.py"]
else:
    os.environ |= ON_THE_CPU
    folders.append(str(Path(__file__).with_name("site")))  # the entry point of stand_ins.py
sys.path += folders
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), *folders]))


@pytest.fixture(scope="session", autouse=True)
def _fork_server():
    on_cpu = ["vllm.v1.worker.cpu_worker", "vllm.model_executor.layers.fused_moe", "tests.servers.vllm.layers"]
    engine_processes(*[] if torch.cuda.is_available() else on_cpu)
    multiprocessing.forkserver.ensure_running()
