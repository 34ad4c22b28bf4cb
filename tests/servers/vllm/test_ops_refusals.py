"""What stops a worker at its start when DSV4_CUTE_OPS is set."""

import json

import pytest
from vllm.models import deepseek_v4
from vllm.models.deepseek_v4.nvidia import model as nvidia
from vllm.v1.worker.worker_base import WorkerBase

from tests.servers import checkpoints
from tests.servers.vllm.layers import configure

UNEVEN_BLOCKS = checkpoints.QUANTIZATION["v4"] | {"weight_block_size": [64, 64]}


@pytest.fixture
def start(tmp_path, monkeypatch):
    def start(ops, format="v4", sizes=None, **options):
        config = checkpoints.describe(format, num_attention_heads=8)[1] | (sizes or {})
        (tmp_path / "config.json").write_text(json.dumps(config))
        monkeypatch.setenv("DSV4_CUTE_OPS", ops)
        return WorkerBase(configure(tmp_path, **options), 0, 0, "")

    monkeypatch.setattr(deepseek_v4, "DeepseekV4ForCausalLM", nvidia.DeepseekV4ForCausalLM)
    return start


@pytest.mark.parametrize(
    ("ops", "settings", "message"),
    [
        ("experts,atention", {}, "but has 'atention'"),
        ("all", {"moe_backend": "auto"}, "experts, which also need --moe-backend dsv4_cute"),
        ("all", {"format": "modelopt"}, "Qwen3MoeForCausalLM .* leave indexer, attention, mhc, linear out of"),
        ("mhc", {"moe_backend": "auto", "dtype": "float32"}, "float32"),
        ("mhc", {"cpu_offload_gb": 1}, "--cpu-offload-gb"),
        ("mhc", {"speculative_config": {"method": "ngram", "num_speculative_tokens": 1}}, "speculative method ngram"),
        ("all", {"sizes": {"hc_mult": 2}}, "hc_mult 2 .* leave mhc out of"),
        ("all", {"sizes": {"num_attention_heads": 4}}, "4 attention heads a rank .* leave attention out of"),
        ("all", {"sizes": {"index_n_heads": 16}}, "an indexer with 16 heads .* leave indexer out of"),
        ("indexer", {"sizes": {"index_topk": 4096}}, "index_topk 4096"),
        ("indexer", {"attention_config": {"indexer_kv_dtype": "mxfp4"}}, "indexer_kv_dtype mxfp4"),
        ("attention", {"attention_backend": "FLASHINFER_MLA_SPARSE_DSV4"}, "needs --attention-backend FLASHMLA"),
        ("linear", {"linear_backend": "triton"}, "--linear-backend triton"),
        ("linear", {"sizes": {"quantization_config": UNEVEN_BLOCKS}}, "not FP8 in blocks of 128"),
    ],
)
def test_a_setting_is_refused_by_name(start, ops, settings, message):
    with pytest.raises(ValueError, match=message):
        start(ops, **settings)


def test_vllms_model_for_the_cpu_is_refused(start, monkeypatch):
    monkeypatch.setattr(deepseek_v4, "DeepseekV4ForCausalLM", object)
    with pytest.raises(ValueError, match="the model that vLLM has for cpu"):
        start("mhc")


def test_a_limit_of_one_operation_does_not_bind_another(start):
    worker = start("mhc,linear", sizes={"num_attention_heads": 4, "index_n_heads": 16})
    assert worker.vllm_config.kernel_config.moe_backend == "auto"
    assert nvidia.DeepseekV4DecoderLayer.__module__ == nvidia.__name__  # ours stand in only while a model is made


def test_a_version_that_lacks_a_hook_says_what_was_tested(start, monkeypatch):
    monkeypatch.delattr(nvidia.DeepseekV4Attention, "_get_indexer_cls")
    with pytest.raises(RuntimeError, match=r"_get_indexer_cls.*It was tested with vllm"):
        start("indexer")
