"""A stand-in for CUDA graphs, under vLLM's own dispatch, padding and capture inputs.

A graph keeps the addresses and the Python values that it saw at capture. So a replay here runs the model again on the
capture's inputs and metadata, and sees of the real step only what vLLM has written into those tensors. The eager breaks
of a piecewise graph get the real step's metadata, as they do on a GPU.
"""

import dataclasses
import functools
from types import SimpleNamespace
from unittest.mock import patch

import torch
from vllm.compilation import breakable_cudagraph
from vllm.config import CUDAGraphMode
from vllm.forward_context import get_forward_context, override_forward_context
from vllm.platforms.cpu import CpuPlatform
from vllm.v1.worker.cpu_worker import CPUWorker
from vllm.v1.worker.gpu.cudagraph_utils import CudaGraphManager


def capturing(value):
    return patch("torch.cuda.is_current_stream_capturing", lambda: value)


@torch.inference_mode()
def capture(manager, create_forward, *unused, **also_unused):
    manager.pieces = {}
    for batches in manager._capture_descs.values():
        for batch in batches:
            run = capturing(True)(functools.partial(create_forward(batch), batch.cg_mode))
            run()
            if batch.cg_mode == CUDAGraphMode.FULL:
                manager.graphs[batch] = SimpleNamespace(replay=run)
    manager._graphs_captured = True


def run_piecewise(manager, model, inputs):
    step = get_forward_context()
    captured, inputs = manager.pieces.setdefault(step.batch_descriptor, (step, inputs))

    def run_eagerly(function):
        with override_forward_context(step), capturing(False):
            return function()

    breaks = SimpleNamespace(_capturing=True, add_eager=run_eagerly)
    with (
        override_forward_context(dataclasses.replace(captured, additional_kwargs={}, moe_layer_index=0)),
        patch.object(breakable_cudagraph.BreakableCUDAGraphCapture, "current", lambda: breaks),
        capturing(True),
    ):
        return model(**inputs)


def install():
    configure, warm_up = CpuPlatform.check_and_update_config, CPUWorker.compile_or_warm_up_model

    def configure_with_graphs(config):
        sizes = config.compilation_config.cudagraph_capture_sizes
        configure(config)
        config.compilation_config.cudagraph_capture_sizes = sizes

    def warm_up_and_capture(worker):
        """As a GPU worker does. From here on vLLM's workspace cannot grow."""
        if worker.model_runner.cudagraph_manager.needs_capture():
            worker.model_runner.capture_model()
        return warm_up(worker)

    CpuPlatform.check_and_update_config = staticmethod(configure_with_graphs)
    CpuPlatform.support_static_graph_mode = staticmethod(lambda: True)
    CpuPlatform.get_global_graph_pool = staticmethod(lambda: None)
    CPUWorker.compile_or_warm_up_model = warm_up_and_capture
    CPUWorker._should_warm_up_model = lambda worker: True  # the pass with no caches, which measures memory
    CudaGraphManager.capture, CudaGraphManager.run_pw_graph = capture, run_piecewise
    breakable_cudagraph._weak_ref_capture_arg = lambda argument: argument
    torch.cuda.is_current_stream_capturing = lambda: False
