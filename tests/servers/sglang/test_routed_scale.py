"""V4's whole expert block, as SGLang builds it: the routed scale must be applied once."""

import contextlib
import types

import pytest
import torch
from sglang.srt.layers.moe import topk
from sglang.srt.models import deepseek_v2

from tests.servers.checkpoints import EXPERTS
from tests.servers.sglang.deepep import deepep_worker
from tests.servers.sglang.layers import DEVICE, HIDDEN, TOP_K, load, quant_config, worker

WORKERS = {
    "one rank": [worker],
    "tensor parallel": [lambda rank=rank: worker(rank, tp_size=2) for rank in range(2)],
    "expert parallel": [lambda rank=rank: worker(rank, tp_size=2, ep_size=2) for rank in range(2)],
    "deepep normal": [lambda rank=rank: deepep_worker(rank, "normal") for rank in range(2)],
    "deepep low latency": [lambda rank=rank: deepep_worker(rank, "low_latency") for rank in range(2)],
}
CONFIG = types.SimpleNamespace(
    hidden_size=HIDDEN, moe_intermediate_size=HIDDEN, hidden_act="silu", swiglu_limit=10.0, vocab_size=10,
    n_routed_experts=EXPERTS, num_experts_per_tok=TOP_K, n_shared_experts=1, num_hash_layers=1, n_group=1, topk_group=1,
    routed_scaling_factor=1.5, norm_topk_prob=True, scoring_func="sqrtsoftplus", topk_method="noaux_tc",
    architectures=["DeepseekV4ForCausalLM"], model_type="deepseek_v4",
)  # fmt: skip


def constant_block(layer_id):
    """For rows of ones, each routed expert gives silu(8) x 1 / 4 = 2, and the shared one silu(8) x 1.25 = 10."""
    config = quant_config("v4", ignored_layers=[f"mlp.shared_experts.{name}_proj" for name in ("gate_up", "down")])
    with DEVICE:
        block = deepseek_v2.DeepseekV2MoE(CONFIG, layer_id, config, "mlp", is_deepseek_v4=True, reduce_results=False)
    tensors = {}
    for expert in range(EXPERTS):
        for matrix, scale in ("w1", 8), ("w3", 1), ("w2", 1 / 4):
            tensors[f"{expert}.{matrix}.weight"] = torch.full((HIDDEN, HIDDEN // 2), 0x22, dtype=torch.int8)  # ones
            tensors[f"{expert}.{matrix}.scale"] = torch.full((HIDDEN, HIDDEN // 32), scale / HIDDEN)
    load(block.experts, tensors)
    gate, up = block.shared_experts.gate_up_proj.weight.data.chunk(2)
    gate.fill_(8 / HIDDEN), up.fill_(1.25 / HIDDEN), block.shared_experts.down_proj.weight.data.fill_(1 / HIDDEN)
    generator = torch.Generator().manual_seed(0)  # every rank has the same router
    block.gate.weight.data.copy_(0.1 * torch.randn(EXPERTS, HIDDEN, generator=generator))
    if block.is_hash:
        block.topk.tid2eid.data.copy_(torch.rand(10, EXPERTS, generator=generator).argsort()[:, :TOP_K])
    else:
        block.gate.e_score_correction_bias.data.zero_()
    return block


@contextlib.contextmanager
def bf16_by_default():
    torch.set_default_dtype(torch.bfloat16)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize("ranks", WORKERS)
@pytest.mark.parametrize("layer_id", [0, 1], ids=["hash", "learned"])
def test_routed_2_at_a_scale_of_1_5_and_shared_10_give_13(layer_id, ranks, monkeypatch):
    """Scaled twice it would be 14.5, and never, 12."""
    if DEVICE.type == "cpu":
        from tests.servers.sglang.stand_ins import cuda_branches

        for module, name, value in cuda_branches(deepseek_v2, topk):
            monkeypatch.setattr(module, name, value, raising=False)
    total = 0
    for start in WORKERS[ranks]:
        with start(), bf16_by_default():
            tokens, rows = torch.arange(10, device=DEVICE), torch.ones(10, HIDDEN, device=DEVICE)
            total += constant_block(layer_id)(rows, input_ids=tokens, input_ids_global=tokens).float()
    if "deepep" in ranks:
        total -= 10  # each rank played the owner of these tokens, and so ran all of the shared expert
    torch.testing.assert_close(total, torch.full_like(total, 13), rtol=0, atol=0.13)
