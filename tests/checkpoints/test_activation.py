"""The activation comes from config.json, or is refused by name. It is never guessed."""

import math

import pytest
import torch

from dsv4_cute import SwiGLU, load_experts, run_moe
from testkit.compare import assert_rows_close
from tests.support.checkpoints import LAYER, make_sample, random_routing
from tests.support.constant_expert import HIDDEN, UNLIMITED, constant_sample, run_on_ones

GPT_OSS = SwiGLU(7.0, 1.702, 1.0)


def activation_of(sample, folder):
    return load_experts(sample.save(folder), LAYER, device="cpu").swiglu


@pytest.mark.parametrize("tokens", [1, 300])
@pytest.mark.parametrize("key", ["expert_swiglu_limit_list", "swiglu_limits"])
def test_a_list_gives_each_layer_a_limit_after_silu(key, tokens, device, tmp_path):
    folder = constant_sample(nvfp4=True, layers=range(4), **{key: [0, 4, None, 0.5]}).save(tmp_path)
    for layer, value in enumerate([UNLIMITED, -16.0, UNLIMITED, -0.25]):  # a limit before SiLU gives -15.7 and -0.16
        y = run_on_ones(load_experts(folder, layer, device=device), tokens)
        assert_rows_close(y, torch.full((tokens, HIDDEN), value), 4e-3)


def test_a_limit_after_silu_on_gates_of_every_size(device, tmp_path):
    sample = make_sample("deepseek", experts=1)
    del sample.config["swiglu_limit"]
    sample.config |= {"model_type": "bailing_hybrid", "expert_swiglu_limit_list": [0, 1.5]}
    x, ids, weights = random_routing(9, 1, device, top_k=1)
    y = run_moe(x, load_experts(sample.save(tmp_path), LAYER, device=device), ids, weights)
    gate, up = (x.cpu().double() @ sample.gate_up[0].T).chunk(2, dim=1)
    activations = torch.nn.functional.silu(gate).clamp(max=1.5) * up.clamp(-1.5, 1.5)
    assert_rows_close(y, weights.cpu() * activations @ sample.down[0].T, 1e-2)


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"expert_swiglu_limit_list": [4]}, "an entry for layer 1"),
        ({"expert_swiglu_limit_list": 4}, "expert_swiglu_limit_list"),
        ({"expert_swiglu_limit_list": [0, "4"]}, r"expert_swiglu_limit_list\[1\]"),
        ({"expert_swiglu_limit_list": [0, 4], "swiglu_limit": 10}, "both"),
        ({"swiglu_limit": 1e39}, "swiglu_limit"),
        ({"swiglu_limit": 10**400}, "swiglu_limit"),
        ({"swiglu_limit": math.nan}, "swiglu_limit"),
        ({"swiglu_alpha": 1.702, "hidden_act": "gelu"}, "gelu"),
        ({"hidden_act": "swigluoai"}, "swigluoai"),
        ({"swiglu_alpha": 1.702, "swiglu_beta": 0}, "swiglu_beta"),
        ({"swiglu_limt": 10}, "swiglu_limt"),
        ({"SwiGLU-Limit": 10}, "SwiGLU-Limit"),
        ({"activationLimit": 10}, "activationLimit"),
        ({"moe_swiglu_clamp": [0, 4]}, "moe_swiglu_clamp"),
        ({"activation_situ_beta": 4.0}, "activation_situ_beta"),
        ({"activation_function": "relu2"}, "activation_function"),
        ({"mlp_hidden_act": "relu2"}, "mlp_hidden_act"),
        ({"mlp_up_softcap": 25.0}, "mlp_up_softcap"),
        ({"ffn_clamp_threshold": 5}, "ffn_clamp_threshold"),
        ({"expert_limit": 5}, "expert_limit"),
        ({"gate_clip": 5}, "gate_clip"),
        ({"moe_config": {"swiglu_limit": 4}}, r"moe_config\.swiglu_limit"),
        ({"llm_config": {"glu_cap": 4}}, "glu_cap"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_may_change_the_activation_is_refused_by_name(settings, named, tmp_path):
    sample = constant_sample(**settings)
    with pytest.raises(ValueError, match=named) as raised:
        activation_of(sample, tmp_path)
    assert "config.json" in str(raised.value)
    assert load_experts(tmp_path, LAYER, device="cpu", swiglu=SwiGLU(3.0)).swiglu == SwiGLU(3.0)


def test_settings_that_are_off_or_about_other_parts_are_passed_over(tmp_path):
    off = {"limit_after_act": False, "mlp_up_softcap": None, "glu_clamps": [0, 0], "activation_function": "SiLU"}
    others = {
        "share_expert_swiglu_limit_list": [0, 4],
        "moe_router_activation_func": "sigmoid",
        "final_logit_softcapping": 30.0,
        "projector_hidden_act": "gelu",
        "vision_config": {"hidden_act": "gelu"},
        "activation_dropout": 0.1,
        "clip_qkv": 8,
        "time_step_limit": [0.1, 100],
        "routed_scaling_factor": 2.5,
        "n_activated_experts": 6,
    }
    assert activation_of(constant_sample(**off, **others), tmp_path) == SwiGLU()


@pytest.mark.parametrize(
    "settings",
    [{"model_type": "gpt-oss"}, {"model_type": "GPT_OSS"}, {"architectures": ["GptOssForCausalLM"]}],
    ids=str,
)
def test_gpt_oss_by_any_name(settings, tmp_path):
    sample = make_sample("gpt-oss", experts=1)
    del sample.config["model_type"]
    sample.config |= settings
    assert activation_of(sample, tmp_path) == GPT_OSS


@pytest.mark.parametrize("model_type", [None, "gpt", "qwen3_moe"])
def test_gpt_oss_tensors_never_get_the_plain_swiglu(model_type, tmp_path):
    sample = make_sample("gpt-oss", experts=1)
    sample.config["model_type"] = model_type
    with pytest.raises(ValueError, match=r"model_type.*swiglu=SwiGLU\(7.0, 1.702, 1.0\)"):
        activation_of(sample, tmp_path)


@pytest.mark.parametrize(
    ("settings", "swiglu"),
    [
        ({"model_type": "gpt_oss", "swiglu_alpha": None}, GPT_OSS),
        ({"model_type": "DeepSeek-V4"}, SwiGLU(10.0)),
        ({"text_config": {"model_type": "deepseek_v41_text"}}, SwiGLU(10.0)),
        ({"llm_config": {"model_type": "gpt_oss"}}, GPT_OSS),
        ({"thinker_config": {"text_config": {"swiglu_limit": 5}}}, SwiGLU(5.0)),
    ],
    ids=str,
)
def test_defaults_and_nested_settings(settings, swiglu, tmp_path):
    assert activation_of(constant_sample(**settings), tmp_path) == swiglu


@pytest.mark.parametrize(
    "model_type", ["deepseek_v4", "gpt_oss", "glm5_next_text", "hy_v4", "hy_v4_vl_text", "minimax_m3_vl_text"]
)
def test_defaults_are_those_of_transformers(model_type, tmp_path):
    transformers = pytest.importorskip("transformers")
    if model_type not in transformers.CONFIG_MAPPING:
        pytest.skip("this transformers is older than the model")
    theirs = transformers.CONFIG_MAPPING[model_type]()
    swiglu = activation_of(constant_sample(model_type=model_type), tmp_path)
    assert swiglu.limit == theirs.swiglu_limit
    assert swiglu.alpha == getattr(theirs, "swiglu_alpha", 1.702 if model_type == "gpt_oss" else 1.0)
