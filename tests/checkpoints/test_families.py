"""Each family in docs/checkpoints.md: transformers writes its names and config, and its own experts are the oracle.

DeepSeek-V4's release is also loaded in tests/integrations/test_transformers.py, and gpt-oss in test_checkpoints.py.
"""

import re

import pytest
import torch
from safetensors.torch import load_file, save_file

from dsv4_cute import load_experts, run_moe
from dsv4_cute.warming.manifest import read_manifest
from testkit.compare import assert_rows_close
from tests.support.checkpoints import LAYER, V4_QUANTIZATION, make_sample, random_fp4, random_routing

transformers = pytest.importorskip("transformers")

SMALL = {"vocab_size": 64, "hidden_size": 256, "num_hidden_layers": 2, "num_experts_per_tok": 2}
SMALL |= {"num_attention_heads": 2, "num_key_value_heads": 2, "bos_token_id": 0, "eos_token_id": 1, "pad_token_id": 2}
LIKE_MIXTRAL = SMALL | {"num_local_experts": 4, "intermediate_size": 128}
LIKE_QWEN = SMALL | {"num_experts": 4, "moe_intermediate_size": 128, "intermediate_size": 64}
LIKE_R1 = SMALL | {"n_routed_experts": 4, "moe_intermediate_size": 128, "intermediate_size": 64, "n_group": 1}
LIKE_R1 |= {"topk_group": 1, "first_k_dense_replace": 1}
V4 = SMALL | {"n_routed_experts": 4, "moe_intermediate_size": 128, "head_dim": 128, "q_lora_rank": 64, "o_groups": 1}
KIMI_VISION = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
FAMILIES = {  # transformers' model type, its settings, and the start of the names that it writes for layer 1
    "Qwen3": ("qwen3_moe", LIKE_QWEN, "model.layers.1.mlp.experts.0.gate_proj"),
    "DeepSeek-R1": ("deepseek_v3", LIKE_R1, "model.layers.1.mlp.experts.0.gate_proj"),
    "Kimi": (
        "kimi_k25",
        {"text_config": LIKE_R1 | {"model_type": "kimi_k2"}, "vision_config": KIMI_VISION},
        "language_model.model.layers.1.mlp.experts.0.gate_proj",
    ),
    "GLM": ("glm4_moe", LIKE_R1, "model.layers.1.mlp.experts.0.gate_proj"),
    "Mixtral": ("mixtral", LIKE_MIXTRAL, "model.layers.1.block_sparse_moe.experts.0.w1"),
    "MiniMax": ("minimax_m2", LIKE_MIXTRAL, "model.layers.1.block_sparse_moe.experts.0.w1"),
    "DeepSeek-V4": ("deepseek_v4", V4, "model.layers.1.ffn.experts.0.w1"),
}


def convert_to_nvfp4(folder):
    """With random values for the experts. Returns all tensors twice: as floats, and as ModelOpt writes them."""
    # transformers loads Kimi's released names, but saves its layers under the name of the vision tower's blocks.
    saved, quantized = load_file(folder / "model.safetensors"), {}
    floats = {name.replace(".model.blocks.", ".model.layers."): tensor for name, tensor in saved.items()}
    for name, tensor in floats.items():
        if re.search(r"\.experts\.\d+\.", name):
            codes, scales, values = random_fp4(tensor.shape, "nvfp4")
            floats[name] = values.float() / 8  # large enough that a limit of 10 would show
            quantized |= {name: codes, f"{name}_scale": scales, f"{name}_scale_2": torch.tensor(1 / 8)}
    return floats, floats | quantized


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_in_nvfp4_equals_its_transformers_experts(family, device, tmp_path):
    model_type, settings, stem = FAMILIES[family]
    config = transformers.AutoConfig.for_model(model_type, **settings)
    auto = transformers.AutoModelForImageTextToText if family == "Kimi" else transformers.AutoModelForCausalLM
    auto.from_config(config).save_pretrained(tmp_path)
    floats, quantized = convert_to_nvfp4(tmp_path)
    assert f"{stem}.weight_scale" in quantized
    save_file(floats, tmp_path / "model.safetensors")
    model = auto.from_pretrained(tmp_path, experts_implementation="eager")
    (oracle,) = (module for name, module in model.named_modules() if re.search(r"layers\.1\.\w+\.experts$", name))
    save_file(quantized, tmp_path / "quantized.safetensors")

    x, ids, weights = random_routing(9, 4)
    experts = load_experts(tmp_path / "quantized.safetensors", LAYER, device=device)
    y = run_moe(x.to(device), experts, ids.to(device), weights.to(device))
    assert_rows_close(y, oracle(x.float(), ids, weights).detach(), 1e-2)
    shapes = read_manifest(tmp_path).experts
    assert (shapes.intermediate, shapes.count, shapes.top_k) == (128, 4, 2)


def test_deepseek_v4_1(device, tmp_path):
    """transformers lacks it. It has V4's tensors, nests its settings, and keeps expert_dtype with the quantization."""
    sample = make_sample("deepseek")
    text = {key: value for key, value in sample.config.items() if key not in ("expert_dtype", "quantization_config")}
    sample.config = {
        "model_type": "deepseek_v41",
        "quantization_config": V4_QUANTIZATION | {"weight_block_size": [32, 32], "expert_dtype": "fp4"},
        "text_config": text | {"model_type": "deepseek_v41_text", "dspark_n_routed_experts": 2},
        "vision_config": {"hidden_size": 1024, "intermediate_size": 2816},
    }
    x, ids, weights = random_routing(9, 4, device)
    y = run_moe(x, load_experts(sample.save(tmp_path), LAYER, device=device), ids, weights)
    assert_rows_close(y, sample.exact(x, ids, weights), 1e-2)
    assert read_manifest(tmp_path).experts.formats == ("mxfp4",)
