"""What the plug-in cannot serve is refused at load, by name."""

import re

import pytest
import torch
from sglang.srt.layers.quantization.fp8 import Fp8Config
from sglang.srt.layers.quantization.unquant import UnquantizedFusedMoEMethod

from tests.servers.checkpoints import FORMATS, QUANTIZATION
from tests.servers.sglang.layers import load, loaded_layer, make_layer, quant_config, sample, worker

SETTINGS = {
    "load_format": "sharded_state", "speculative_draft_load_format": "remote_instance", "cpu_offload_gb": 1,
    "offload_group_size": 2, "enable_paged_experts": True, "kt_weight_path": "weights", "dwdp_size": 2,
    "enable_elastic_expert_backup": True, "weight_cache_mode": "client", "startup_weight_load_mode": "overlap",
    "cuda_graph_persistence": "save", "enable_lora": True, "enable_single_batch_overlap": True,
    "moe_a2a_backend": "mooncake",
}  # fmt: skip
LAYERS = {
    "activation gelu": {"activation": "gelu"},
    "is_gated=False": {"is_gated": False},
    "apply_router_weight_on_input": {"apply_router_weight_on_input": True},
    "no_combine": {"no_combine": True},
    "gemm1_beta=0.5": {"gemm1_alpha": 1.702, "gemm1_beta": 0.5, "gate_up_interleaved": False},
    "gemm1_clamp_limit without gemm1_alpha": {"gemm1_clamp_limit": 7.0},
    "swiglu_limit with gemm1_alpha": {"gemm1_alpha": 1.702, "swiglu_limit": 7.0, "gate_up_interleaved": False},
    "gate_up_interleaved": {"gemm1_alpha": 1.702},
    "with_bias": {"with_bias": True},
    "stacked in one tensor": {"use_weight_loader_fused": True},
    "--dtype float32": {"params_dtype": torch.float32},
    "72 of an expert's columns": {"intermediate_size": 72},
    "with quantization None": {"quant_config": None},
}


def refusal(words):
    return pytest.raises(ValueError, match=f"dsv4_cute .*{re.escape(words)}")


@pytest.mark.parametrize("name", SETTINGS)
def test_a_setting_of_the_server(name):
    with refusal("--" + name.replace("_", "-")), worker(**{name: SETTINGS[name]}):
        make_layer("v4")


@pytest.mark.parametrize("words", LAYERS)
def test_a_setting_of_the_layer(words):
    with worker(), refusal(words):
        make_layer("modelopt", **LAYERS[words])


def test_experts_in_other_formats():
    with worker():
        with refusal("with quantization fp8, SGLang would run it by Fp8MoEMethod"):
            make_layer("v4", quant_config=Fp8Config.from_config(QUANTIZATION["v4"]))
        with refusal("model.layers.0.mlp.experts"):
            make_layer("modelopt", quant_config=quant_config("modelopt", ignore=["*experts*"]))
        with refusal("NVFP4_AWQ"):
            make_layer("modelopt", quant_config=quant_config("modelopt", quant_algo="NVFP4_AWQ"))
        with refusal("UnquantizedFusedMoEMethod"):
            make_layer("v4", quant_method=UnquantizedFusedMoEMethod())


@pytest.mark.parametrize(("format", "compute"), [("modelopt", "fp8"), ("v4", "fp4"), ("v4", "fast")])
def test_arithmetic_that_the_format_lacks(format, compute, monkeypatch):
    monkeypatch.setenv("DSV4_CUTE_COMPUTE", compute)
    with worker(), pytest.raises(ValueError, match=f"DSV4_CUTE_COMPUTE .* not '{compute}'"):
        make_layer(format)


@pytest.mark.parametrize("format", FORMATS)
def test_a_checkpoint_that_lacks_any_kind_of_tensor(format):
    """SGLang passes over a tensor whose name it does not know."""
    tensors = sample(format).tensors
    with worker():
        for lacking in [name for name in tensors if "input" not in name and not re.match("[0-24-9]", name)]:
            with refusal("was given no model.layers.0.mlp.experts.w"):
                load(make_layer(format), {name: tensors[name] for name in tensors if name != lacking})


def test_a_checkpoint_that_lacks_an_expert():
    with worker():
        with pytest.raises(ValueError, match=r"expert 3.* NaN block scale"):
            load(make_layer("v4"), {name: value for name, value in sample("v4").tensors.items() if name[0] != "3"})
        with refusal("was given no"):
            load(make_layer("v4"), {})


def test_a_reload_of_codes_without_their_scales():
    with worker(), refusal("w2_weight_scale_inv for expert 3"):
        load(loaded_layer("v4"), {"3.w2.weight": sample("v4").tensors["3.w2.weight"]})


@pytest.mark.parametrize(("name", "dtype"), [("3.w2.weight", torch.bfloat16), ("3.w2.scale", torch.uint8)])
def test_a_tensor_whose_type_the_loader_would_convert(name, dtype):
    with worker(), refusal(f"was given {dtype}"):
        load(loaded_layer("v4"), {name: sample("v4").tensors[name].view(dtype)})


def test_a_model_with_another_backend_is_left_alone():
    """As a draft model is, in a worker whose main model has our flag."""
    with worker():
        loaded_layer("v4")
    with worker(moe_runner_backend="triton"):
        assert isinstance(make_layer("modelopt", quant_config=None).quant_method, UnquantizedFusedMoEMethod)
        with pytest.raises(ValueError, match="Please use Blackwell"):
            make_layer("modelopt")
