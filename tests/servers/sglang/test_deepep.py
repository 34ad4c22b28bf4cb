"""DeepEP's two layouts, through SGLang's dispatchers and its DeepEPMoE."""

import pytest
import torch
from sglang.srt.layers.moe.ep_moe.layer import DeepEPMoE

from testkit.compare import assert_rows_close, assert_same_bits
from tests.servers.sglang.deepep import RANKS, deepep_worker, fp8_rows
from tests.servers.sglang.layers import BOUNDS, MODES, exact, load, loaded_layer, make_layer, recorded, routing, sample

LAYOUTS = ("normal", "low_latency")


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(("format", "compute"), MODES)
def test_the_ranks_results_add_up(format, compute, layout, monkeypatch):
    monkeypatch.setenv("DSV4_CUTE_COMPUTE", compute)
    batches = [routing(tokens) for tokens in (0, 1, 50)]
    totals = [0] * len(batches)
    for rank in range(RANKS):
        with deepep_worker(rank, layout) as buffer:
            layer = loaded_layer(format)
            totals = [total + layer(*batch).double() for total, batch in zip(totals, batches, strict=True)]
        assert isinstance(layer, DeepEPMoE)
        assert buffer.row_type == (torch.bfloat16 if compute == "bf16" else torch.float8_e4m3fn)
    for total, batch in zip(totals, batches, strict=True):
        assert_rows_close(total, exact(sample(format), *batch), BOUNDS[compute])


@pytest.mark.parametrize("layout", LAYOUTS)
def test_fp8_rows_for_bf16_arithmetic_if_the_user_asks(layout):
    x, picks = routing(20)
    total = 0
    for rank in range(RANKS):
        with deepep_worker(rank, layout, deepep_dispatcher_output_dtype="fp8") as buffer:
            total += loaded_layer("modelopt")(x, picks).double()
        assert buffer.row_type == torch.float8_e4m3fn
    values, scales = fp8_rows(x)
    received = values.float() * scales.repeat_interleave(128, 1)
    assert_rows_close(total, exact(sample("modelopt"), received, picks), BOUNDS["bf16"])


def test_a_captured_low_latency_call_sees_new_picks_and_a_reload():
    x, picks = routing(16)
    total = 0
    for rank in range(RANKS):
        with deepep_worker(rank, "low_latency"):
            layer, captured = loaded_layer("v4"), routing(16)[1]
            graph = recorded(lambda layer=layer, captured=captured: layer(x, captured))
            captured.topk_ids.copy_(picks.topk_ids)
            captured.topk_weights.copy_(picks.topk_weights)
            load(layer, sample("v4", 1).tensors)
            total += graph().double()
    assert_rows_close(total, exact(sample("v4", 1), x, picks), BOUNDS["bf16"])


@pytest.mark.parametrize("compute", ["bf16", "fp8"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_expert_call_traces_with_no_graph_break(layout, compute, monkeypatch):
    monkeypatch.setenv("DSV4_CUTE_COMPUTE", compute)
    torch.compiler.reset()
    with deepep_worker(0, layout):
        layer, (x, picks) = loaded_layer("v4"), routing(20)
        dispatched = layer.dispatcher.dispatch(hidden_states=x, topk_output=picks)
        compiled = torch.compile(layer.run_moe_core, fullgraph=True, backend="aot_eager")
        assert_same_bits(layer.dispatcher.combine(combine_input=compiled(dispatched)), layer(x, picks))


def test_nvfp4_rows_are_refused():
    refusal = pytest.raises(ValueError, match="--deepep-dispatcher-output-dtype nvfp4")
    with deepep_worker(0, "low_latency", deepep_dispatcher_output_dtype="nvfp4"), refusal:
        make_layer("modelopt")


def test_fp4_arithmetic_is_refused_in_the_low_latency_layout(monkeypatch):
    monkeypatch.setenv("DSV4_CUTE_COMPUTE", "fp4")
    with deepep_worker(0, "auto"), pytest.raises(ValueError, match="--deepep-mode auto with DSV4_CUTE_COMPUTE=fp4"):
        make_layer("modelopt")
