"""vLLM's models on the CPU without its engine: its own configuration, worker hook, loader and layers."""

import contextlib
from typing import NamedTuple

import torch
import vllm.v1.worker.cpu.shm  # noqa: F401 (gives torch the stream and event types that vLLM uses on the CPU)
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.distributed import parallel_state
from vllm.engine.arg_utils import EngineArgs
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner
from vllm.model_executor.model_loader import get_model
from vllm.v1.worker.worker_base import WorkerBase

from tests.servers.checkpoints import EXPERTS

TOP_K = 3


def configure(folder, **options):
    defaults = {"moe_backend": "dsv4_cute", "skip_tokenizer_init": True, "max_model_len": 256, "enforce_eager": True}
    return EngineArgs(str(folder), **defaults | options).create_engine_config()


class Served(NamedTuple):
    config: VllmConfig
    model: torch.nn.Module

    @property
    def layers(self):
        return [module for module in self.model.modules() if isinstance(module, MoERunner)]

    @contextlib.contextmanager
    def step(self, *tokens_by_rank):
        counts = torch.tensor(tokens_by_rank, dtype=torch.int32)
        tokens = tokens_by_rank[self.config.parallel_config.data_parallel_rank]
        forward_pass = set_forward_context(None, self.config, tokens, counts)
        with set_current_vllm_config(self.config), forward_pass, torch.inference_mode():
            yield


def load(config):
    """This rank's model. torch's default process group must exist, and be of the size that `config` names."""
    rank = torch.distributed.get_rank()
    with set_current_vllm_config(config):
        WorkerBase(config, local_rank=rank, rank=rank, distributed_init_method="")
        parallel_state.init_distributed_environment(torch.distributed.get_world_size(), rank, "", rank, "gloo")
        parallel_state.ensure_model_parallel_initialized(config.parallel_config.tensor_parallel_size, 1)
        return Served(config, get_model(vllm_config=config))


def routed_tokens(tokens, hidden=256, seed=0):
    """Rows, with the weights and ids of a top-k."""
    generator = torch.Generator().manual_seed(seed)
    x = torch.randn(tokens, hidden, generator=generator).bfloat16()
    return x, *torch.rand(tokens, EXPERTS, generator=generator).topk(TOP_K)


@torch.no_grad()
def expected(checkpoint, layer, x, weights, ids):
    """What transformers' routed experts give, in fp32."""
    return checkpoint.model.model.layers[layer].mlp.experts(x.float(), ids.long(), weights.float())
