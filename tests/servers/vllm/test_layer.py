"""One rank's expert layers, as vLLM's loader makes them."""

import functools
import gc
import runpy
import weakref
from pathlib import Path

import pytest
import torch
import vllm
from torch.utils._python_dispatch import TorchDispatchMode
from vllm.config import WeightTransferConfig, set_current_vllm_config
from vllm.model_executor.layers.fused_moe import FusedMoEFactory
from vllm.model_executor.model_loader.reload.inplace import reload_weights
from vllm.models.deepseek_v4 import quant_config
from vllm.v1.worker.worker_base import WorkerBase

from dsv4_cute.integrations import _serving
from dsv4_cute.integrations.vllm import _weights
from dsv4_cute.ops.common.invariance import batch_invariance, is_batch_invariant
from testkit.compare import assert_rows_close, assert_same_bits, row_errors
from tests.servers import checkpoints
from tests.servers.vllm import layers
from tests.support.ranks import process_group

BOUND = 1e-2  # three roundings to bf16
each_format = pytest.mark.parametrize("format", checkpoints.FORMATS)


@pytest.fixture(scope="module", autouse=True)
def _one_rank(tmp_path_factory):
    with process_group(0, 1, torch.device("cpu"), tmp_path_factory.mktemp("group")):
        yield


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    @functools.cache
    def save(format):
        checkpoint = checkpoints.build(format, num_experts_per_tok=layers.TOP_K)
        return checkpoint, checkpoint.save(tmp_path_factory.mktemp(format))

    return save


def run(served, x, weights, ids):
    with served.step(len(x)):
        return served.layers[1].routed_experts.forward_modular(x, weights, ids)


@each_format
def test_vllms_own_top_k_goes_through_the_right_experts(format, saved):
    checkpoint, folder = saved(format)
    served = layers.load(layers.configure(folder))
    layer, x, logits = served.layers[1], torch.randn(37, 256).bfloat16(), torch.randn(37, checkpoints.EXPERTS)
    with served.step(len(x)):
        weights, ids = layer.router.select_experts(hidden_states=x, router_logits=logits)
    assert ids.shape == (37, layers.TOP_K)
    assert_rows_close(run(served, x, weights, ids), layers.expected(checkpoint, 1, x, weights, ids), BOUND)


@pytest.mark.parametrize("asked", [False, True])
def test_vllms_batch_invariant_mode_turns_ours_on(asked, saved, monkeypatch):
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", str(int(asked)))
    checkpoint, folder = saved("modelopt")
    with batch_invariance(False):  # the plug-in sets the mode for the whole process
        served, routed = layers.load(layers.configure(folder)), layers.routed_tokens(37)
        assert is_batch_invariant() == asked
        together = run(served, *routed).clone()
        assert_rows_close(together, layers.expected(checkpoint, 1, *routed), BOUND)
        for token in range(37) if asked else ():
            assert_same_bits(run(served, *(each[token, None] for each in routed))[0], together[token])


@pytest.mark.parametrize("index", [0, 1], ids=["hash", "learned"])
@torch.no_grad()
def test_v4s_whole_layer_with_its_routing_and_shared_expert(index, saved):
    checkpoint, folder = saved("v4")
    served = layers.load(layers.configure(folder))
    x, tokens = torch.randn(37, 256).bfloat16(), torch.randint(checkpoints.VOCABULARY, (37,))
    with served.step(len(x)):
        actual = served.model.model.layers[index].ffn(x, tokens)
    expected = checkpoint.model.model.layers[index].mlp(x[None].float(), input_ids=tokens[None])[0]
    assert_rows_close(actual, expected, BOUND)


def test_the_method_that_v4_gets_on_hopper_is_served(saved, monkeypatch):
    # Read by its path, since its package imports GPU libraries.
    source = Path(vllm.__file__).with_name("models") / "deepseek_v41/nvidia/quantization.py"
    monkeypatch.setattr(quant_config, "Mxfp4MoEMethod", runpy.run_path(str(source))["MarlinMxfp4MoEMethod"])
    checkpoint, folder = saved("v4")
    served, inputs = layers.load(layers.configure(folder)), layers.routed_tokens(9)
    assert served.layers[1].routed_experts.quant_method.method_name == "MarlinMxfp4MoEMethod"
    assert_rows_close(run(served, *inputs), layers.expected(checkpoint, 1, *inputs), BOUND)


def test_a_method_that_converts_its_weights_in_its_own_way_is_refused(saved, monkeypatch):
    class Rescaled(quant_config.Mxfp4MoEMethod):
        def process_weights_after_loading(self, layer):
            layer.w2_weight_scale += 1

    monkeypatch.setattr(quant_config, "Mxfp4MoEMethod", Rescaled)
    with pytest.raises(ValueError, match=r"not in a known .* format \(Rescaled\)"):
        layers.load(layers.configure(saved("v4")[1]))


@each_format
def test_the_layer_compiles_with_no_graph_break(format, saved):
    served = layers.load(layers.configure(saved(format)[1]))
    forward, graphs = served.layers[1].routed_experts.forward_modular, []

    def record(graph, _):
        graphs.append(graph)
        return graph.forward

    torch._dynamo.reset()
    compiled = torch.compile(forward, fullgraph=True, dynamic=True, backend=record)
    for tokens in 11, 37:
        inputs = layers.routed_tokens(tokens)
        with served.step(tokens):
            assert_same_bits(compiled(*inputs), forward(*inputs))
    (graph,) = graphs
    assert "dsv4_cute.moe" in graph.code


@each_format
@pytest.mark.parametrize("transfer", [None, WeightTransferConfig()], ids=["from_disk", "with_weight_transfer"])
def test_a_reload_writes_into_the_same_memory(transfer, format, saved, tmp_path):
    """With a weight transfer engine, vLLM would by default write the checkpoint over tensors that we have freed."""
    checkpoint, folder = saved(format)
    config = layers.configure(checkpoint.misnumbered().save(tmp_path), weight_transfer_config=transfer)
    served, inputs = layers.load(config), layers.routed_tokens(9)
    expected = layers.expected(checkpoint, 1, *inputs)
    assert row_errors(run(served, *inputs), expected).min() > 0.1

    def addresses():
        return [tensor.data_ptr() for tensor in served.layers[1].get_expert_weights()]

    before = addresses()
    with set_current_vllm_config(config):
        reload_weights(config, served.model, None, str(folder), True)
    assert addresses() == before
    assert_rows_close(run(served, *inputs), expected, BOUND)


class LiveBytes(TorchDispatchMode):
    """The most bytes that were alive at once, in storages that torch allocated under this mode."""

    def __init__(self):
        super().__init__()
        self.sizes, self.peak = weakref.WeakKeyDictionary(), 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if isinstance(result, torch.Tensor) and not result.is_meta and not function.is_view:
            self.sizes[result.untyped_storage()] = result.untyped_storage().nbytes()
            self.peak = max(self.peak, sum(self.sizes.values()))
        return result


@each_format
def test_weights_are_held_once_and_loading_needs_one_layer_more(format, tmp_path):
    count = {"v4": "n_routed_experts", "gpt-oss": "num_local_experts"}.get(format, "num_experts")
    width = "intermediate_size" if format == "gpt-oss" else "moe_intermediate_size"
    checkpoint = checkpoints.build(format, **{count: 64, width: 256})
    layer = sum(tensor.nbytes for name, tensor in checkpoint.tensors.items() if ".experts." in name) / 2
    config = layers.configure(checkpoint.save(tmp_path), load_format="safetensors")
    with LiveBytes() as live:
        served = layers.load(config)
    gc.collect()
    held = sum(tensor.untyped_storage().nbytes() for tensor in served.layers[0].routed_experts.parameters())
    assert layer <= held < 1.1 * layer  # packing adds a factor and a bias for each row
    assert live.peak - sum(live.sizes.values()) < 1.2 * layer  # and needs scratch memory for one expert


def test_layers_of_one_shape_are_warmed_once_for_vllms_largest_batch(saved, monkeypatch):
    calls = []
    monkeypatch.setattr(_serving, "warmup", lambda experts, max_tokens: calls.append(max_tokens) or (0, 0))
    layers.load(layers.configure(saved("modelopt")[1], max_num_batched_tokens=777))
    assert calls == [777]


@pytest.mark.parametrize(
    ("options", "variables", "named"),
    [
        ({"dtype": "float16"}, {}, "--dtype float16"),
        ({"enable_lora": True}, {}, "--enable-lora"),
        ({"cpu_offload_gb": 1}, {}, "--cpu-offload-gb"),
        ({"offload_group_size": 2}, {}, "--offload-group-size"),
        ({"load_format": "sharded_state"}, {}, "--load-format sharded_state"),
        ({"quantization_config": {"moe": {"activation": "nvfp4_per_token"}}}, {}, "--quantization-config"),
        ({}, {"VLLM_RELOAD_MODE": "direct"}, "VLLM_RELOAD_MODE=direct"),
        ({}, {"VLLM_STRICT_QUANT_SCHEME": "1"}, "VLLM_STRICT_QUANT_SCHEME"),
        ({}, {"DSV4_CUTE_COMPUTE": "fp8"}, "DSV4_CUTE_COMPUTE must be bf16 or fp4 for NVFP4 experts, not 'fp8'"),
    ],
)
def test_a_setting_that_we_cannot_serve_is_named(options, variables, named, saved, monkeypatch):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    config = layers.configure(saved("modelopt")[1], **options)
    with pytest.raises(ValueError, match=named):
        layers.load(config)


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"quantization_config": None}, r"layers\.0\.mlp\.experts, whose experts are not .*UnquantizedFusedMoEMethod"),
        ({"architectures": ["Qwen3ForCausalLM"], "num_local_experts": 0}, "Qwen3ForCausalLM, which has no routed"),
    ],
)
def test_a_model_without_fp4_experts_is_refused(changes, named, saved, tmp_path):
    checkpoint, _ = saved("modelopt")
    config = layers.configure(checkpoint._replace(config=checkpoint.config | changes).save(tmp_path))
    with pytest.raises(ValueError, match=named):
        layers.load(config)


def test_a_model_that_runs_its_experts_by_itself_is_refused(saved, monkeypatch):
    class OwnExperts(WorkerBase):
        def load_model(self):
            self.model = torch.nn.Linear(8, 8)

    monkeypatch.setattr(_weights, "takeover", _serving.Takeover(print))  # as in a new process
    with pytest.raises(ValueError, match="whose experts do not use vLLM's MoE backends"):
        OwnExperts(layers.configure(saved("modelopt")[1]), 0, 0, "").load_model()


def make_layer(served, **settings):
    """A layer as another of vLLM's models would make it, with this one's quantization."""
    sizes = {"num_experts": 2, "top_k": 1, "hidden_size": 128, "intermediate_size": 64}
    with set_current_vllm_config(served.config):
        return FusedMoEFactory(**sizes | settings, quant_config=served.config.quant_config, prefix="layers.9.experts")


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"activation": "gelu"}, "activation gelu"),
        ({"activation": "swiglustep"}, "activation swiglustep"),
        ({"activation": "swigluoai"}, "activation swigluoai"),
        ({"swiglu_alpha": 1.702}, "swiglu_alpha"),
        ({"swiglu_beta": 1.0}, "swiglu_beta"),
        ({"apply_router_weight_on_input": True}, "apply_router_weight_on_input"),
        ({"has_bias": True}, "biases"),
        ({"intermediate_size": 72}, "--tensor-parallel-size 1, which cuts blocks of 16 at 72"),
    ],
)
def test_a_layer_that_we_cannot_serve_is_named(settings, named, saved):
    served = layers.load(layers.configure(saved("modelopt")[1]))
    with pytest.raises(ValueError, match=named):
        make_layer(served, **settings)


def test_swiglu_with_its_own_limit_alpha_and_offset(saved):
    served = layers.load(layers.configure(saved("v4")[1]))
    settings = {"activation": "swigluoai_uninterleave", "swiglu_limit": 3.0, "swiglu_alpha": 0.5, "swiglu_beta": 2.0}
    layer = make_layer(served, **settings).routed_experts
    for stem, exponent in ("w13", -5), ("w2", -6):  # rows of ones give gate = up = 4, and down takes the mean
        getattr(layer, f"{stem}_weight").fill_(0x22)
        getattr(layer, f"{stem}_weight_scale").fill_(127 + exponent)
    with served.step(1):
        layer.quant_method.process_weights_after_loading(layer)
        actual = layer.forward_modular(torch.ones(1, 128).bfloat16(), torch.ones(1, 1), torch.zeros(1, 1).int())
    assert_rows_close(actual, torch.full((1, 128), 0.5 * 3).sigmoid() * 3 * (3 + 2), BOUND)
