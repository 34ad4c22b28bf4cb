"""SGLang's own expert layer in this process, which plays the ranks of a server in turn."""

import contextlib
import functools
import re
import types
from unittest import mock

import torch
from sglang.srt import runtime_context
from sglang.srt.layers.moe import initialize_moe_config
from sglang.srt.layers.moe.ep_moe.layer import get_moe_impl_class
from sglang.srt.layers.moe.fused_moe_triton import layer as fused_moe
from sglang.srt.layers.moe.topk import StandardTopKOutput
from sglang.srt.layers.quantization.compressed_tensors.compressed_tensors import CompressedTensorsConfig
from sglang.srt.layers.quantization.fp8 import Fp8Config
from sglang.srt.layers.quantization.modelopt_quant import ModelOptFp4Config
from sglang.srt.layers.quantization.mxfp4 import Mxfp4Config
from sglang.srt.model_loader.loader import DefaultModelLoader
from sglang.srt.models.gpt_oss import GptOssForCausalLM
from sglang.srt.server_args import ServerArgs

from tests.servers import checkpoints
from tests.servers.checkpoints import EXPERTS, FORMATS, QUANTIZATION
from tests.support.checkpoints import Sample, random_routing
from tests.support.graphs import capture

DEVICE = torch.empty(0, device="cuda" if torch.cuda.is_available() else "cpu").device
HIDDEN, TOP_K = 256, 3
BOUNDS = {"bf16": 1e-2, "fp8": 0.1, "fp8_fast": 0.1}  # on a row's error; the FP8 modes round the rows twice
MODES = [*((format, "bf16") for format in FORMATS), ("v4", "fp8"), ("gpt-oss", "fp8"), ("v4", "fp8_fast")]
ACTIVATIONS = {
    "v4": {"swiglu_limit": 10.0},
    "gpt-oss": {"gemm1_alpha": 1.702, "gemm1_clamp_limit": 7.0, "with_bias": True},
}


@contextlib.contextmanager
def worker(rank=0, **settings):
    """The state of a server's worker as it starts to build its model. `settings` are the server's flags."""
    server_args = ServerArgs(model_path="dummy", **{"moe_runner_backend": "dsv4_cute"} | settings)
    try:
        runtime_context.publish(server_args, role="scheduler", ranks=runtime_context.SpawnRanks(world_rank=rank))
        group = types.SimpleNamespace(rank_in_group=rank, world_size=server_args.tp_size, device_group=None)
        runtime_context.get_parallel().override_permanently(tp_group=group)  # nothing here sends through it
        initialize_moe_config()
        with mock.patch.object(fused_moe, "_is_cpu", False):  # the loader then shards as it does on a GPU
            yield
    finally:
        runtime_context.reset_context()


def quant_config(format, **changes):
    config = QUANTIZATION[format] | changes
    if format == "v4":
        made = Fp8Config.from_config(config)
        made.is_fp4_experts = True
        return made
    kind = {"gpt-oss": Mxfp4Config, "modelopt": ModelOptFp4Config, "compressed-tensors": CompressedTensorsConfig}
    return kind[format].from_config(config | {"packed_modules_mapping": {}})


@functools.cache
def sample(format, index=0):
    """One layer of the tiny checkpoint: its tensors by their names below `experts`, and its values in float64."""
    built = checkpoints.build(format)
    matches = (re.fullmatch(rf"(?:model\.)?layers\.{index}\.\w+\.experts\.(.*)", name) for name in built.tensors)
    tensors = {match[1]: built.tensors[match[0]] for match in matches if match}
    values = {
        name: tensor.double() for name, tensor in built.model.model.layers[index].mlp.experts.state_dict().items()
    }
    if format != "gpt-oss":
        limit = 10.0 if format == "v4" else torch.inf
        return Sample(tensors, built.config, values["gate_up_proj"], values["down_proj"], activation=(limit, 1.0, 0.0))
    alternating = values["gate_up_proj"].mT, values["gate_up_proj_bias"]
    gate_up, bias = (torch.cat([rows[:, 0::2], rows[:, 1::2]], dim=1) for rows in alternating)
    return Sample(
        tensors, built.config, gate_up, values["down_proj"].mT, bias, values["down_proj_bias"], (7.0, 1.702, 1)
    )


def make_layer(format, **changes):
    """As a model makes it. `changes` are arguments of FusedMoE."""
    arguments = {
        "num_experts": EXPERTS,
        "top_k": TOP_K,
        "hidden_size": HIDDEN,
        "intermediate_size": sample(format).down.shape[2],
        "layer_id": 0,
        "params_dtype": torch.bfloat16,
        "quant_config": quant_config(format),
        "prefix": "model.layers.0.mlp.experts",
    }
    with DEVICE:
        return get_moe_impl_class(None)(**arguments | ACTIVATIONS.get(format, {}) | changes)


def write(layer, tensors):
    """Pass tensors to the layer's loaders, as a model's `load_weights` does."""
    if layer.with_bias:
        model = torch.nn.ModuleDict({"experts": layer})
        model.config = types.SimpleNamespace(**sample("gpt-oss").config)
        model._is_on_this_pp_rank = lambda name: True
        GptOssForCausalLM._load_mxfp4_experts_weights(model, [(f"experts.{k}", v) for k, v in tensors.items()])
        return
    for name, tensor in tensors.items():
        expert, matrix, part = name.split(".")
        shard = {"gate_proj": "w1", "up_proj": "w3", "down_proj": "w2"}.get(matrix, matrix)
        name = ("w2_" if shard == "w2" else "w13_") + ("weight_scale_inv" if part == "scale" else part)
        parameter = getattr(layer, name)
        parameter.weight_loader(parameter, tensor, name, shard_id=shard, expert_id=int(expert))


def load(layer, tensors):
    """The steps of a first load, and of a reload."""
    DefaultModelLoader.restore_weights_before_loading(layer, DEVICE)
    write(layer, tensors)
    DefaultModelLoader.postprocess_weights(layer, DEVICE)
    return layer


def loaded_layer(format):
    return load(make_layer(format), sample(format).tensors)


def routing(tokens):
    """Rows, and a router's picks for them."""
    x, ids, weights = random_routing(tokens, EXPERTS, DEVICE, HIDDEN, TOP_K)
    return x, StandardTopKOutput(weights, ids.int(), None)


def exact(sample, x, picks):
    return sample.exact(x, picks.topk_ids, picks.topk_weights)


def recorded(call):
    """A function that gives `call`'s result anew: on a GPU, by replaying a CUDA graph."""
    if DEVICE.type == "cpu":
        return call
    replay, result = capture(call)
    return lambda: (replay(), result.clone())[1]
