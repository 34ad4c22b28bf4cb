"""vLLM's engine in a process of its own."""

import contextlib
import multiprocessing
import os
import sys
from concurrent.futures import ProcessPoolExecutor

import torch

from testkit.vllm_engine import OPTIONS, generate, logits_of
from tests.servers import oracle

ON_GPU = torch.cuda.is_available()
SMALL = {"max_model_len": 2560, "max_num_seqs": 4, "max_num_batched_tokens": 512, "kv_cache_memory_bytes": 1 << 28}
SMALL["gpu_memory_utilization"] = 0.05  # so that several engines can start at once
# vLLM's own warm-up would compile its kernels for every size of batch, which takes minutes.
GRAPHS = {"compilation_config": {"cudagraph_capture_sizes": [1, 4]}, "kernel_config": {"enable_jit_warmup": False}}

_llm = None  # in the engine's process


@contextlib.contextmanager
def started(folder, log, prepare=None, **options):
    """Yields `call(function, *arguments)`, which runs `function(llm, *arguments)` there. `prepare()` runs first."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as process:
        try:
            process.submit(_start, str(folder), log, prepare, options, dict(os.environ)).result()
            yield lambda *call: process.submit(_call, *call).result()
        except BaseException:
            print(log.read_text()[-6000:])
            raise
        finally:
            process.submit(_stop)


@contextlib.contextmanager
def running(folder, log, **options):
    """Yields a function that generates from the oracle's prompts, after reloading the checkpoint that it is given."""
    with started(folder, log, **options) as call:
        yield lambda reload=None: call(_generate, reload)


def _start(folder, log, prepare, options, environment):
    global _llm
    os.environ |= environment
    with log.open("w") as file:
        for stream in sys.stdout, sys.stderr:
            os.dup2(file.fileno(), stream.fileno())
    if prepare:
        prepare()
    from vllm import LLM

    mode = GRAPHS if ON_GPU else {"enforce_eager": True}
    _llm = LLM(folder, **{"moe_backend": "dsv4_cute"} | OPTIONS | SMALL | mode | options)


def _call(function, *arguments):
    return function(_llm, *arguments)


def _generate(llm, reload):
    if reload:
        llm.collective_rpc("reload_weights", kwargs={"weights_path": str(reload)})
    prompts = oracle.prompts()
    outputs = zip(prompts, generate(llm, prompts, oracle.STEPS, with_logits=True), strict=True)
    return [oracle.Generation(prompt, list(output.token_ids), logits_of(output)) for prompt, output in outputs]


def _stop():
    if _llm:
        _llm.llm_engine.engine_core.shutdown()
