"""Decode speed in transformers: a few layers of V4-Flash's real size, with our experts backend and with its own.

All backends get the same random MXFP4 values. transformers' own get them as bf16, since its FP4 kernels are
downloaded on first use. Three layers need about 55 GB.
"""

import argparse
import copy
import statistics
import time
from collections.abc import Callable
from functools import partial

import torch
import transformers
from transformers import AutoModelForCausalLM, DeepseekV4Config, PreTrainedModel

from benchmarks import harness
from dsv4_cute import quantize_mxfp4
from dsv4_cute.integrations.transformers import register

OURS = "dsv4_cute"
BACKENDS = (OURS, "grouped_mm", "batched_mm", "eager")
BATCHES = (1, 32)
PROMPT_TOKENS = 8
LAYER_TYPES = ("compressed_sparse_attention", "heavily_compressed_attention")


def build_model(layers: int) -> PreTrainedModel:
    config = DeepseekV4Config(  # the defaults are Flash's sizes
        num_hidden_layers=layers,
        layer_types=[LAYER_TYPES[layer % 2] for layer in range(layers)],
        mlp_layer_types=["moe"] * layers,
    )
    with harness.device():
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    for layer in model.model.layers:
        for weights in layer.mlp.experts.parameters():
            for some in weights.split(32):
                some.copy_(quantize_mxfp4(some).dequantize())
    return model


def with_backend(experts: torch.nn.Module, backend: str) -> torch.nn.Module:
    """A module that shares the weights of `experts`."""
    twin = copy.deepcopy(experts, memo={id(weights): weights for weights in experts.parameters()})
    twin.config._experts_implementation = backend
    return twin


def decode_seconds(model: PreTrainedModel, modules: dict[str, list], batch: int, steps: int) -> dict[str, float]:
    """The median time of a decode step. The backends take turns, step by step.

    Each has its own cache: attention does more on every fourth step, which would else always fall to the same one.
    """
    prompt = torch.randint(model.config.vocab_size, (batch, PROMPT_TOKENS), device=harness.device())
    states = dict.fromkeys(modules, (prompt, None))
    times: dict[str, list[float]] = {backend: [] for backend in modules}
    for step in range(steps + 2):
        for backend in modules:
            experts = modules[backend if step else OURS]  # on the prompt, batched_mm would copy 48 GiB of weights
            for layer, module in zip(model.model.layers, experts, strict=True):
                layer.mlp.experts = module
            tokens, cache = states[backend]
            torch.cuda.synchronize()
            start = time.perf_counter()
            output = model(tokens, past_key_values=cache, use_cache=True)
            states[backend] = output.logits[:, -1:].argmax(-1), output.past_key_values
            torch.cuda.synchronize()
            times[backend].append(time.perf_counter() - start)
    return {backend: statistics.median(each[2:]) for backend, each in times.items()}


def expert_calls(modules: list, config: DeepseekV4Config, batch: int) -> list[Callable[[], torch.Tensor]]:
    """One call for each layer, with the same uniform routing for every backend."""
    torch.manual_seed(batch)
    x = torch.randn(batch, config.hidden_size, dtype=torch.bfloat16, device=harness.device())
    weights, ids = torch.rand(batch, config.n_routed_experts, device=x.device).topk(config.num_experts_per_tok)
    return [partial(module, x, ids, weights) for module in modules]


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=3)
    parser.add_argument("--steps", type=int, default=16)
    arguments = parser.parse_args()

    register()
    model = build_model(1 if harness.is_dry_run() else arguments.layers)
    backends = BACKENDS[:1] if harness.is_dry_run() else BACKENDS
    modules = {name: [with_backend(layer.mlp.experts, name) for layer in model.model.layers] for name in backends}

    print(f"{arguments.layers} layers of V4-Flash on {harness.card()}, transformers {transformers.__version__}")
    start = time.perf_counter()
    for first_call in expert_calls(modules[OURS], model.config, 1):
        first_call()
    torch.cuda.synchronize()
    print(f"packing: {(time.perf_counter() - start) / arguments.layers:.1f} s a layer")
    table = harness.Table({"backend": "", "batch": "", "tokens/s": ".1f", "experts, us a layer": ".0f"}, 10)
    for batch in BATCHES:
        calls = {name: expert_calls(modules[name], model.config, batch) for name in backends}
        ours, theirs = (calls[name][0]().float() for name in (OURS, backends[-1]))
        assert ((ours - theirs).norm(dim=-1) <= 2e-2 * theirs.norm(dim=-1)).all(), "the backends disagree"
        seconds = decode_seconds(model, modules, batch, 1 if harness.is_dry_run() else arguments.steps)
        # eager waits for the GPU, so no graph can hold it.
        kernel_time = harness.compare({name: calls[name] for name in backends if name != "eager"}, seconds=0.05)
        for name in backends:
            table.row(name, batch, batch / seconds[name], kernel_time.get(name))


if __name__ == "__main__":
    main()
