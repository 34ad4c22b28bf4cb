import copy

import pytest
import safetensors.torch
import torch

from dsv4_cute import Experts, MoeLayer, Mxfp4Tensor, Nvfp4Tensor, SwiGLU, pack_weights, run_moe
from testkit.compare import assert_same_bits
from testkit.gemm import exact_values, random_fp4
from tests.support.graphs import capture
from tests.support.packed import (
    addresses_of,
    assert_same_packing,
    each_kind,
    each_kind_that_runs,
    random_experts,
    routed_tokens,
)

NVFP4, MXFP4 = ("nvfp4", "bf16"), ("mxfp4", "bf16")


def random_layer(kind, device="cpu", **sizes):
    return MoeLayer(random_experts(kind, device, **sizes))


@each_kind_that_runs
def test_forward_is_run_moe_with_its_keywords(device, kind):
    layer = random_layer(kind, device)
    x, ids, weights = routed_tokens(device)
    expert_map, out = torch.tensor([2, -1, 0, 1], device=device), torch.empty_like(x)
    assert layer(x, ids, weights, expert_map=expert_map, out=out) is out
    assert_same_bits(out, run_moe(x, layer.experts, ids, weights, expert_map=expert_map))


@pytest.mark.parametrize("format", ["nvfp4", "mxfp4"])
def test_the_state_is_plain_codes_and_scales(device, format):
    sources = {"gate_up": random_fp4(format, (3, 64, 96), device), "down": random_fp4(format, (3, 96, 32), device)}
    bias = torch.randn(3, 96, device=device)
    experts = Experts(pack_weights(sources["gate_up"]), pack_weights(sources["down"], bias=bias), SwiGLU())
    state = MoeLayer(experts).state_dict()
    tensor_type, fields = (Mxfp4Tensor, ["codes", "scales"])
    if format == "nvfp4":
        tensor_type, fields = Nvfp4Tensor, [*fields, "global_scale"]
    for name, source in sources.items():
        stored = tensor_type(*(state.pop(f"{name}.{field}") for field in fields))
        assert torch.equal(stored.codes, source.codes) and torch.equal(exact_values(stored), exact_values(source))
    assert torch.equal(state.pop("down.bias"), bias) and not state.pop("gate_up.bias").any()
    assert not state


@each_kind
def test_a_model_goes_through_safetensors_to_the_same_bytes_in_place(device, kind):
    saved, loaded = (torch.nn.Sequential(random_layer(kind, device), torch.nn.Linear(2, 2)) for _ in range(2))
    experts = loaded[0].experts
    addresses = addresses_of(experts)
    state = {name: tensor.cpu() for name, tensor in saved.state_dict().items()}
    loaded.load_state_dict(safetensors.torch.load(safetensors.torch.save(state)))
    assert loaded[0].experts is experts and addresses_of(experts) == addresses
    assert_same_packing(experts, saved[0].experts)


def test_a_state_loads_into_a_layer_with_another_compute():
    source, layer = random_layer(("nvfp4", "fp4")), random_layer(NVFP4)
    layer.load_state_dict(source.state_dict())
    assert torch.equal(layer.experts.down.dequantize(torch.float64), source.experts.down.dequantize(torch.float64))


def nan_scale(state):
    state["down.scales"][3, 7, 0] = 0xFF
    return state


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (nan_scale, "down cannot be loaded .* expert 3, row 7 has a NaN"),
        (lambda state: state | {"down.codes": state["down.codes"].half()}, "down cannot .* codes must have dtype"),
        (lambda state: {name: state[name] for name in state if name != "down.bias"}, "down.bias is missing"),
        (lambda state: random_layer(NVFP4).state_dict(), r"PackedWeights\(mxfp4.* scales must have shape"),
        (lambda state: random_layer(MXFP4, hidden=128).state_dict(), "gate_up cannot .* must have shape"),
        (lambda state: {name: state[name].to("meta") for name in state}, "meta device"),
    ],
)
@pytest.mark.parametrize("strict", [False, True])
def test_a_refused_state_changes_neither_projection(damage, words, strict):
    layer = random_layer(MXFP4)
    before = copy.deepcopy(layer)
    with pytest.raises(RuntimeError, match=words):
        layer.load_state_dict(damage(random_layer(MXFP4).state_dict()), strict=strict)
    assert_same_packing(layer.experts, before.experts)


def test_missing_and_unexpected_keys_are_reported_as_for_any_module():
    layer = random_layer(MXFP4)
    report = layer.load_state_dict({"down.other": torch.ones(1)}, strict=False)
    assert (report.missing_keys, report.unexpected_keys) == (list(layer.state_dict()), ["down.other"])


@pytest.mark.parametrize(
    "cast",
    [
        torch.nn.Module.half,
        torch.nn.Module.double,
        lambda model: model.to(torch.bfloat16),
        lambda model: model.type(torch.float16),
        lambda model: model.to(memory_format=torch.channels_last),
    ],
)
def test_a_cast_changes_nothing(device, cast):
    layer = random_layer(NVFP4, device)
    experts, before = layer.experts, copy.deepcopy(layer.experts)
    cast(torch.nn.Sequential(layer))
    assert layer.experts is experts
    assert_same_packing(experts, before)


@each_kind
def test_a_move_with_a_cast_keeps_the_bytes(cuda, kind):
    layer = random_layer(kind)
    on_cpu = layer.experts
    torch.nn.Sequential(layer).to(cuda, torch.float16)
    assert layer.experts.device == cuda
    assert_same_packing(layer.experts, on_cpu)


@each_kind
@pytest.mark.parametrize("assign", [False, True])
def test_a_layer_on_the_meta_device_is_filled_from_a_state(kind, assign):
    source = random_layer(kind)
    layer = copy.deepcopy(source).to("meta")
    assert layer.experts.device.type == "meta" and layer.state_dict().keys() == source.state_dict().keys()
    (layer if assign else layer.to_empty(device="cpu")).load_state_dict(source.state_dict(), assign=assign)
    assert_same_packing(layer.experts, source.experts)


def test_it_compiles_to_one_graph_that_sees_a_new_state(device):
    layer, other = random_layer(MXFP4, device), random_layer(MXFP4, device)
    inputs, expert_map = routed_tokens(device), torch.tensor([2, -1, 0, 1], device=device)
    torch.compiler.reset()
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    assert_same_bits(compiled(*inputs, expert_map=expert_map), layer(*inputs, expert_map=expert_map))
    layer.load_state_dict(other.state_dict())
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_same_bits(compiled(*inputs, expert_map=expert_map), other(*inputs, expert_map=expert_map))


def test_a_captured_graph_sees_a_new_state(cuda):
    layer, other, inputs = random_layer(NVFP4, cuda), random_layer(NVFP4, cuda), routed_tokens(cuda)
    replay, result = capture(lambda: layer(*inputs))
    layer.load_state_dict(other.state_dict())
    replay()
    assert_same_bits(result, other(*inputs))


def test_only_experts_make_a_layer():
    with pytest.raises(TypeError, match="must be an Experts, but is a PackedWeights"):
        MoeLayer(random_experts(MXFP4, "cpu").down)
