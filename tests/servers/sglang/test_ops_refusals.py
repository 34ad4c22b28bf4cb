"""What would bypass or break a hook of DSV4_CUTE_OPS is refused at load, by name."""

import json
import re
import types

import pytest
from sglang.srt.configs.model_config import ModelConfig
from sglang.srt.models import deepseek_v4

from dsv4_cute.integrations.sglang import _ops
from dsv4_cute.integrations.sglang._patching import overriding
from tests.servers import checkpoints
from tests.servers.sglang.layers import worker
from tests.servers.sglang.server import configure_as_released

SETTINGS = {
    "load_format": "sharded_state", "cpu_offload_gb": 1, "offload_group_size": 2, "weight_cache_mode": "client",
    "startup_weight_load_mode": "overlap", "cuda_graph_persistence": "save", "enable_lora": True,
    "enable_two_batch_overlap": True, "enable_prefill_cp": True, "enable_cp_decode_attn_tp": True, "attn_cp_size": 2,
    "dcp_size": 2,
}  # fmt: skip
FOR_LINEAR = {
    "--fp8-gemm-backend triton": {"fp8_gemm_runner_backend": "triton"},
    "--moe-a2a-backend megamoe": {"moe_a2a_backend": "megamoe"},
    "SGLANG_FORCE_FP8_MARLIN": {},
    "SGLANG_OPT_MOE_QUANT_ONCE": {},
}
MODELS = {
    "hc_mult 2": {"hc_mult": 2},
    "hc_pre_from_prev_sublayer": {"hc_pre_from_prev_sublayer": True},
    "--dtype float16": {"dtype": "float16"},
}


@pytest.fixture
def start(monkeypatch):
    def started(ops, **settings):
        monkeypatch.setenv("DSV4_CUTE_OPS", ops)
        with worker(**{"moe_runner_backend": "auto"} | settings):
            pass

    monkeypatch.setattr(_ops, "hook_ops", lambda ops: None)  # this process goes on to other tests
    return started


def refusal(words, op):
    return pytest.raises(ValueError, match=f"dsv4_cute cannot serve .*{re.escape(words)}.* leave {op} out of DSV4")


@pytest.mark.parametrize("op", ["mhc", "linear"])
@pytest.mark.parametrize("name", SETTINGS)
def test_a_setting_of_the_server(name, op, start):
    with refusal("--" + name.replace("_", "-"), op):
        start(op, tp_size=2, **{name: SETTINGS[name]})


@pytest.mark.parametrize("words", FOR_LINEAR)
def test_a_setting_that_only_linear_refuses(words, start, monkeypatch):
    monkeypatch.setattr("sglang.srt.arg_groups.mega_moe_hook.check_mega_moe_compat", lambda *_: None)  # needs a GPU
    if words.startswith("SGLANG"):
        monkeypatch.setenv(words, "1")
    start("mhc", **FOR_LINEAR[words])
    with refusal(words, "linear"):
        start("mhc,linear", **FOR_LINEAR[words])


def test_the_flag_and_the_list_must_agree_on_the_experts(start):
    with pytest.raises(ValueError, match="DSV4_CUTE_OPS=mhc lacks experts"):
        start("mhc", moe_runner_backend="dsv4_cute")
    with pytest.raises(ValueError, match="experts, which also need --moe-runner-backend dsv4_cute"):
        start("experts,mhc")


@pytest.fixture
def load(tmp_path, monkeypatch):
    """Our hook around a worker's load, in which SGLang builds some other model than its V4."""

    def loaded(format="v4", is_draft_worker=False, **changes):
        _, config = checkpoints.describe(format)
        if format == "v4":
            configure_as_released(config)
        folder = tmp_path / format  # SGLang remembers each folder's config
        folder.mkdir(exist_ok=True)
        (folder / "config.json").write_text(json.dumps(config | changes))
        with worker():
            runner = types.SimpleNamespace(model_config=ModelConfig(str(folder)), is_draft_worker=is_draft_worker)
            _ops._load_model(("mhc",), lambda runner: setattr(runner, "model", object()), runner)
        return runner

    monkeypatch.setattr(deepseek_v4, "DeepseekV4DecoderLayer", deepseek_v4.DeepseekV4CudaDecoderLayer)
    return loaded


@pytest.mark.parametrize("words", MODELS)
def test_a_setting_of_the_model(words, load):
    with refusal(words, "mhc"):
        load(**MODELS[words])


def test_other_models(load, monkeypatch):
    with refusal("Qwen3MoeForCausalLM (it needs DeepseekV4ForCausalLM)", "mhc"):
        load("modelopt")
    with refusal("object, which does not use the layers that it replaces", "mhc"):
        load()
    monkeypatch.setattr(deepseek_v4, "DeepseekV4DecoderLayer", deepseek_v4.DeepseekV4PlatformDecoderLayer)
    with refusal("DeepseekV4PlatformDecoderLayer (it needs the layer for NVIDIA GPUs)", "mhc"):
        load()


def test_a_draft_model_is_left_alone(load):
    assert load("modelopt", is_draft_worker=True).model


def test_a_method_that_sglang_has_renamed():
    with pytest.raises(AttributeError, match="hc_before"):
        overriding(type("Layer", (deepseek_v4.DeepseekV4CudaDecoderLayer,), {"hc_before": lambda layer: None}))
