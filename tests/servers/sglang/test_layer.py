"""SGLang's FusedMoE with the plug-in, against float64: sharding, reloads, balancing, graphs and tracing."""

import logging

import pytest
import torch
from sglang.srt.eplb.expert_location_updater import create_temp_buffers, update_expert_weights_single_layer
from sglang.srt.layers.moe.topk import TopK, TopKOutputFormat
from sglang.srt.layers.quantization.modelopt_quant import HybridFp8NvFp4Config
from sglang.srt.model_loader.weight_utils import initialize_dummy_weights
from sglang.srt.models.qwen3_moe import Qwen3MoeSparseMoeBlock
from torch.multiprocessing.reductions import StorageWeakRef

from testkit.compare import assert_rows_close, assert_same_bits, row_errors
from tests.servers.checkpoints import EXPERTS, FORMATS
from tests.servers.sglang import layers
from tests.servers.sglang.layers import (
    BOUNDS,
    DEVICE,
    MODES,
    exact,
    load,
    loaded_layer,
    make_layer,
    recorded,
    routing,
    sample,
    worker,
)

BOUND = BOUNDS["bf16"]


def memory_of(layer):
    """The size of each block of memory that the layer's parameters use, by address."""
    blocks = (parameter.untyped_storage() for parameter in layer.parameters())
    return {block.data_ptr(): block.nbytes() for block in blocks if block.nbytes()}


@pytest.mark.parametrize(("format", "compute"), MODES)
def test_a_layer_matches_float64(format, compute, monkeypatch):
    monkeypatch.setenv("DSV4_CUTE_COMPUTE", compute)
    with worker():
        layer = loaded_layer(format)
        assert layer.quant_method.experts.compute == compute
        for tokens in 0, 1, 5, 300:
            x, picks = routing(tokens)
            assert_rows_close(layer(x, picks), exact(sample(format), x, picks), BOUNDS[compute])


@pytest.mark.parametrize("format", FORMATS)
def test_sglangs_router_picks_a_real_top_k(format):
    x, _ = routing(40)
    logits = torch.randn(40, EXPERTS, device=DEVICE)
    with worker():
        router = TopK(layers.TOP_K, layer_id=0, output_format=TopKOutputFormat.STANDARD)
        picks = (router.forward_cuda if x.is_cuda else router.forward_native)(x, logits)
        result = loaded_layer(format)(x, picks)
    scores, ids = logits.double().topk(layers.TOP_K)
    assert_rows_close(result, sample(format).exact(x, ids, scores.softmax(1)), BOUND)


@pytest.mark.parametrize(("tp_size", "ep_size"), [(2, 1), (2, 2), (4, 2)])
@pytest.mark.parametrize("format", FORMATS)
def test_the_ranks_results_add_up_before_and_after_a_reload(format, tp_size, ep_size):
    x, picks = routing(20)
    first = second = 0
    for rank in range(tp_size):
        with worker(rank, tp_size=tp_size, ep_size=ep_size):
            layer = loaded_layer(format)
            first += layer(x, picks).double()
            second += load(layer, sample(format, 1).tensors)(x, picks).double()
    assert_rows_close(first, exact(sample(format), x, picks), BOUND)
    assert_rows_close(second, exact(sample(format, 1), x, picks), BOUND)


def test_v4_in_nvfp4():
    """Its config is FP8's, with ModelOpt's for the experts."""
    config = HybridFp8NvFp4Config(layers.quant_config("v4"), layers.quant_config("modelopt"))
    x, picks = routing(5)
    with worker():
        layer = load(make_layer("modelopt", quant_config=config), sample("modelopt").tensors)
        assert_rows_close(layer(x, picks), exact(sample("modelopt"), x, picks), BOUND)


def test_fp16_rows():
    x, picks = routing(5)
    with worker():
        layer = load(make_layer("modelopt", params_dtype=torch.float16), sample("modelopt").tensors)
        assert_rows_close(layer(x.half(), picks), exact(sample("modelopt"), x, picks), BOUND)


@pytest.mark.parametrize("format", FORMATS)
def test_dummy_weights(format):
    with worker(load_format="dummy"):
        layer = make_layer(format)
        initialize_dummy_weights(layer)
        result = load(layer, {})(*routing(5))
    assert result.isfinite().all()
    assert result.any(1).all()


@pytest.mark.parametrize(("format", "compute"), MODES)
def test_a_captured_graph_sees_a_reload(format, compute, monkeypatch):
    monkeypatch.setenv("DSV4_CUTE_COMPUTE", compute)
    with worker():
        layer = loaded_layer(format)
        inputs = [routing(tokens) for tokens in (2, 200)]
        graphs = [recorded(lambda each=each: layer(*each)) for each in inputs]
        before = memory_of(layer)
        for index in 1, 0:
            with torch.inference_mode():
                load(layer, sample(format, index).tensors)
            for graph, each in zip(graphs, inputs, strict=True):
                assert_rows_close(graph(), exact(sample(format, index), *each), BOUNDS[compute])
        assert memory_of(layer) == before


@pytest.mark.parametrize(("format", "compute"), MODES)
def test_the_weights_are_held_once_even_during_a_reload(format, compute, monkeypatch):
    monkeypatch.setenv("DSV4_CUTE_COMPUTE", compute)
    with worker():
        layer = make_layer(format)
        as_loaded = [StorageWeakRef(parameter.untyped_storage()) for parameter in layer.parameters()]
        load(layer, sample(format).tensors)
        assert all(block.expired() for block in as_loaded)  # so the next layer can be packed into them
        experts = layer.quant_method.experts
        packed = experts.gate_up.nbytes + experts.down.nbytes
        assert sum(memory_of(layer).values()) == packed
        layers.write(layer, sample(format, 1).tensors)
        # Only biases and global scales get memory of their own, and in the FP8 modes the block scales.
        assert sum(memory_of(layer).values()) < packed * (1.02 if compute == "bf16" else 1.08)
        with pytest.raises(RuntimeError, match="until its weight update has ended"):
            layer(*routing(1))


@pytest.mark.parametrize("format", FORMATS)
def test_a_reload_keeps_what_it_does_not_send(format):
    """Here that is all but the down projection, of one expert where the format allows."""
    old, new = sample(format).tensors, sample(format, 1).tensors
    sent = {name: new[name] for name in new if name.startswith(("3.w2.", "3.down_proj.", "down_proj_b", "down_proj_s"))}
    x, picks = routing(30)
    with worker():
        layer = loaded_layer(format)
        before = layer(x, picks)
        assert_same_bits(load(layer, {})(x, picks), before)
        after = load(layer, sent)(x, picks)
        assert_same_bits(after, load(make_layer(format), old | sent)(x, picks))
    assert row_errors(after, before).max() > 0.1


def test_a_refused_reload_is_mended_by_the_next():
    """SGLang answers a failed update by loading the old checkpoint again."""
    faulty = dict(sample("v4", 1).tensors)
    faulty["5.w2.scale"] = torch.full_like(faulty["5.w2.scale"].view(torch.uint8), 0xFF).view(torch.float8_e8m0fnu)
    x, picks = routing(30)
    with worker():
        layer = loaded_layer("v4")
        before = layer(x, picks)
        with pytest.raises(ValueError, match=r"expert 5.* NaN block scale"):
            load(layer, faulty)
        assert_same_bits(load(layer, sample("v4").tensors)(x, picks), before)


@pytest.mark.parametrize("format", FORMATS)
def test_a_captured_graph_sees_the_load_balancers_moves(format):
    placement = [3, 0, 1, 2, 7, 7, 4, 5]  # the logical expert in each slot
    x, picks = routing(30)
    with worker():
        layer = loaded_layer(format)
        graph = recorded(lambda: layer(x, picks))
        tensors = Qwen3MoeSparseMoeBlock.get_moe_weights(torch.nn.ModuleDict({"experts": layer}))
        buffers = create_temp_buffers(tensors)
        update_expert_weights_single_layer(tensors, buffers, list(range(EXPERTS)), placement, EXPERTS, 1, 0, 1)
        logical = picks._replace(topk_ids=torch.tensor(placement, device=DEVICE)[picks.topk_ids])
        assert_rows_close(graph(), exact(sample(format), x, logical), BOUND)


@pytest.mark.parametrize("ep_size", [1, 2])
@pytest.mark.parametrize("format", ["gpt-oss", "modelopt"])
def test_the_layer_traces_with_no_graph_break(format, ep_size):
    torch.compiler.reset()
    with worker(tp_size=ep_size, ep_size=ep_size):
        layer = loaded_layer(format)
        layer.dispatcher.prebuild()
        compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
        for tokens in 5, 140:
            x, picks = routing(tokens)
            assert_same_bits(compiled(x, picks), layer(x, picks))


def test_one_line_is_logged_for_a_model(caplog):
    with worker(), caplog.at_level(logging.INFO, "dsv4_cute.integrations"):
        model = [make_layer("v4") for _ in range(3)]
        for layer in model * 2:  # a load, and a reload
            load(layer, sample("v4").tensors)
    (line,) = (message for message in caplog.messages if "took over" in message)
    assert "3 layers of 8 MXFP4 experts (256 x 256, compute=bf16)" in line
    assert "kernels compiled" in line
