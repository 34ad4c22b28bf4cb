"""Expert layers on two gloo ranks: vLLM's dispatchers, its load balancer's moves, and who applies the routed scale."""

import os

import pytest
import torch
from vllm.distributed import get_ep_group
from vllm.distributed.eplb.eplb_communicator import TorchDistNcclEplbCommunicator
from vllm.distributed.eplb.rebalance_execute import rearrange_expert_weights_inplace

from testkit.compare import assert_rows_close, row_errors
from tests.servers import checkpoints
from tests.servers.vllm import deep_ep_on_gloo, layers
from tests.support.ranks import run_on_ranks

BOUNDS = {"bf16": 1.2e-2, "fp8": 8e-2, "fp8_fast": 8e-2}  # four roundings to bf16; or two of them to E4M3
TOKENS = (11, 4)


def data_parallel(rank, folder, all2all_backend, enable_eplb=False):
    """Each rank has its own tokens and half of the experts."""
    os.environ["RANK"] = str(rank)
    options = {"data_parallel_size": 2, "enable_expert_parallel": True, "max_num_batched_tokens": 16, "max_num_seqs": 4}
    config = layers.configure(folder, distributed_executor_backend="external_launcher", **options)
    # Set afterwards, since vLLM allows neither on the CPU.
    config.parallel_config.all2all_backend, config.parallel_config.enable_eplb = all2all_backend, enable_eplb
    return layers.load(config)


def routed_experts(served, x, weights, ids):
    layer = served.layers[1]
    padded = torch.nn.functional.pad(x, (0, layer.moe_config.hidden_dim - x.shape[1]))  # DeepEP has its own widths
    with served.step(*TOKENS), layer._sequence_parallel_context():
        return layer.routed_experts.forward_modular(padded, weights, ids)[:, : x.shape[1]].clone()


def dispatch_and_combine(rank, folder, all2all_backend, compute):
    os.environ["DSV4_CUTE_COMPUTE"] = compute
    buffer = deep_ep_on_gloo.install() if "deepep" in all2all_backend else deep_ep_on_gloo.Buffer()
    served = data_parallel(rank, folder, all2all_backend)
    return routed_experts(served, *layers.routed_tokens(TOKENS[rank], seed=rank)), str(buffer.sent_type)


@pytest.mark.parametrize(
    ("all2all_backend", "format", "compute", "sent"),
    [
        ("allgather_reducescatter", "v4", "bf16", "None"),
        ("deepep_high_throughput", "modelopt", "bf16", "torch.bfloat16"),
        ("deepep_high_throughput", "v4", "fp8", "torch.float8_e4m3fn"),
        ("deepep_high_throughput", "v4", "fp8_fast", "torch.float8_e4m3fn"),
        ("deepep_low_latency", "compressed-tensors", "bf16", "torch.bfloat16"),
        ("deepep_low_latency", "gpt-oss", "fp8", "torch.float8_e4m3fn"),
        ("deepep_low_latency", "v4", "fp8_fast", "torch.float8_e4m3fn"),
    ],
)
def test_rows_go_through_vllms_dispatcher(all2all_backend, format, compute, sent, tmp_path):
    checkpoint = checkpoints.build(format, num_experts_per_tok=layers.TOP_K)
    folder = checkpoint.save(tmp_path / "model")
    results = run_on_ranks(2, dispatch_and_combine, folder, all2all_backend, compute, scratch=tmp_path)
    for rank, (actual, sent_type) in enumerate(results):
        expected = layers.expected(checkpoint, 1, *layers.routed_tokens(TOKENS[rank], seed=rank))
        assert_rows_close(actual, expected, BOUNDS[compute])
        assert sent_type == sent


def refusal(rank, folder, all2all_backend, compute):
    os.environ["DSV4_CUTE_COMPUTE"] = compute
    with pytest.raises(ValueError) as error:
        data_parallel(rank, folder, all2all_backend)
    return str(error.value)


@pytest.mark.parametrize(
    ("all2all_backend", "compute", "named"),
    [
        ("flashinfer_nvlink_one_sided", "bf16", "--all2all-backend flashinfer_nvlink_one_sided"),
        ("deepep_low_latency", "fp4", "DSV4_CUTE_COMPUTE=fp4 with deepep_low_latency"),
    ],
)
def test_a_dispatch_that_we_cannot_serve_is_named(all2all_backend, compute, named, tmp_path):
    folder = checkpoints.build("modelopt").save(tmp_path / "model")
    for message in run_on_ranks(2, refusal, folder, all2all_backend, compute, scratch=tmp_path):
        assert named in message


PLACEMENT = torch.tensor([5, 0, 7, 1, 2, 6, 3, 4])  # the expert in each place: some change ranks, and some do not


def rebalance(rank, folder):
    served = data_parallel(rank, folder, "allgather_reducescatter", enable_eplb=True)
    weights, group = [served.layers[1].get_expert_weights()], get_ep_group().cpu_group
    buffers, before = [torch.empty_like(tensor) for tensor in weights[0]], torch.arange(checkpoints.EXPERTS)
    mover = TorchDistNcclEplbCommunicator(group)  # plain sends and receives, on whatever group it is given
    rearrange_expert_weights_inplace(before[None], PLACEMENT[None], weights, buffers, group, mover)
    x, shares, ids = layers.routed_tokens(TOKENS[rank], seed=rank)
    return routed_experts(served, x, shares, PLACEMENT.argsort()[ids]), routed_experts(served, x, shares, ids)


@pytest.mark.parametrize("format", ["v4", "gpt-oss", "compressed-tensors"])
def test_the_load_balancer_moves_whole_experts_in_place(format, tmp_path):
    checkpoint = checkpoints.build(format, num_experts_per_tok=layers.TOP_K)
    results = run_on_ranks(2, rebalance, checkpoint.save(tmp_path / "model"), scratch=tmp_path)
    for rank, (by_new_places, by_old_places) in enumerate(results):
        expected = layers.expected(checkpoint, 1, *layers.routed_tokens(TOKENS[rank], seed=rank))
        assert_rows_close(by_new_places, expected, BOUNDS["bf16"])
        assert row_errors(by_old_places, expected).median() > 0.5


def constant_experts():
    """V4 with a routed scale of 1.5. On rows of ones, each routed expert gives 2 and the shared one gives 10."""
    checkpoint = checkpoints.build("v4", num_experts_per_tok=layers.TOP_K, routed_scaling_factor=1.5, swiglu_limit=1e3)
    # Each matrix is constant and has 256 columns. The gate is 32, which SiLU leaves as it is, and up is 1.
    entries = {"w1": 32 / 256, "w3": 1 / 256, "w2": 2 / 32 / 256}
    for name, tensor in checkpoint.tensors.items():
        if "experts." in name and name.endswith(".scale"):
            tensor.copy_(torch.tensor(entries[name.split(".")[-2]]))
        elif ".experts." in name:
            tensor.fill_(0x22)  # two codes of 1
        elif ".shared_experts." in name:
            tensor.copy_(torch.tensor(5.0 if ".w2." in name else 1.0))
    return checkpoint


def both_layers_on_ones(rank, folder, options):
    served = layers.load(layers.configure(folder, **options))
    with served.step(5):
        return [layer.ffn(torch.ones(5, 256).bfloat16(), torch.arange(5)) for layer in served.model.model.layers]


@pytest.mark.parametrize(("ranks", "expert_parallel"), [(1, False), (2, False), (2, True)])
def test_the_routed_scale_is_applied_once(ranks, expert_parallel, tmp_path):
    options = {"tensor_parallel_size": ranks, "enable_expert_parallel": expert_parallel}
    folder = constant_experts().save(tmp_path / "model")
    for by_hash, by_scores in run_on_ranks(ranks, both_layers_on_ones, folder, options, scratch=tmp_path):
        for result in by_hash, by_scores:  # scaled twice it would be 14.5, and never 12
            assert_rows_close(result, torch.full((5, 256), 13.0), 2**-7)
