"""Expert parallelism gives the single-process result: gloo on four CPU processes, and NCCL on one GPU."""

import pytest
import torch
import torch.distributed as dist

from dsv4_cute import load_experts, run_moe
from dsv4_cute.integrations.expert_parallel import ExpertParallelMoE, local_experts
from examples import expert_parallel as example
from testkit.compare import assert_rows_close, assert_same_bits
from tests.support.checkpoints import LAYER, make_sample, random_routing
from tests.support.graphs import capture
from tests.support.ranks import process_group, run_on_ranks

EXPERTS = 10  # 3, 3, 2 and 2 a rank
TOKEN_COUNTS = [[5, 0, 17, 1], [0, 0, 0, 0], [0, 0, 0, 3]]


def load_layer(folder, device="cpu", group=None):
    experts = load_experts(folder, LAYER, device=device, experts=local_experts(EXPERTS, group))
    return ExpertParallelMoE(experts, EXPERTS, group)


def rank_main(rank, folder, batches):
    layer, results = load_layer(folder), {}
    for counts, batch in zip(TOKEN_COUNTS, batches, strict=True):
        x, ids, weights = (field.split(counts)[rank] for field in batch)
        if rank == 3:  # ranks need not agree on these types
            ids, weights = ids.int(), weights.bfloat16()
        results[str(counts)] = [
            layer(x, ids, weights),
            layer(x, ids, weights),
            layer(x, ids, weights, token_counts=counts),
        ]

    example.run(folder, LAYER, torch.device("cpu"))  # exits if its own check fails

    pair = dist.new_group([2, 3])
    if rank in (2, 3):
        results["pair"] = load_layer(folder, group=pair)(*batches[0])
    with pytest.raises(ValueError, match="all ranks must agree"):
        layer(*random_routing(2, EXPERTS, top_k=2 if rank else 3))
    return results


def test_four_ranks_equal_one_process(tmp_path):
    sample = make_sample("gpt-oss", experts=EXPERTS)
    folder = sample.save(tmp_path / "model")
    batches = [random_routing(sum(counts), EXPERTS, top_k=3) for counts in TOKEN_COUNTS]
    for _, _, weights in batches:
        weights.copy_(weights.bfloat16())
    batches[0][1][:4] = torch.tensor([[-1, EXPERTS, 2**32 + 1], [9, 9, -1], [0, 1, 2], [0, 4, 8]])
    batches[2][1].clamp_(max=2)  # rank 0 does all the work, for rank 3's tokens
    results = run_on_ranks(4, rank_main, folder, batches, scratch=tmp_path)

    whole = load_experts(folder, LAYER, device="cpu")
    for counts, (x, ids, weights) in zip(TOKEN_COUNTS, batches, strict=True):
        assert [len(result[str(counts)][0]) for result in results] == counts
        routed, again, broadcast = map(torch.cat, zip(*(result[str(counts)] for result in results), strict=True))
        assert_same_bits(again, routed)
        for y in (routed, broadcast):
            assert_rows_close(y, run_moe(x, whole, ids, weights), 6e-3)
            assert_rows_close(y, sample.exact(x, ids, weights), 1e-2)
    for rank in (2, 3):
        assert_rows_close(results[rank]["pair"], sample.exact(*batches[0]), 1e-2)


@pytest.mark.parametrize("tokens", [0, 9])
def test_one_rank_equals_run_moe(tokens, device, tmp_path):
    folder = make_sample("deepseek", experts=EXPERTS).save(tmp_path / "model")
    x, ids, weights = random_routing(tokens, EXPERTS, device)
    with process_group(0, 1, device, tmp_path):
        layer = load_layer(folder, device)
        expected = run_moe(x, layer.experts, ids, weights)
        assert_same_bits(layer(x, ids, weights, token_counts=[tokens]), expected)
        if device.type != "meta":  # in the dry run no counts arrive
            assert torch.equal(layer(x, ids, weights), expected)


def test_given_counts_it_can_be_captured(cuda, tmp_path):
    sample = make_sample("deepseek", experts=EXPERTS)
    inputs, new_inputs = (random_routing(9, EXPERTS, cuda) for _ in range(2))
    with process_group(0, 1, cuda, tmp_path):
        layer = load_layer(sample.save(tmp_path / "model"), cuda)
        replay, y = capture(lambda: layer(*inputs, token_counts=[9]))
        for field, new in zip(inputs, new_inputs, strict=True):
            field.copy_(new)
        replay()
        torch.cuda.synchronize()
        del replay  # NCCL cannot shut down while a graph holds its work
    assert_rows_close(y, sample.exact(*new_inputs), 1e-2)


def test_bad_arguments(tmp_path):
    folder = make_sample("deepseek", experts=EXPERTS).save(tmp_path / "model")
    x, ids, weights = random_routing(3, EXPERTS)
    with process_group(0, 1, torch.device("cpu"), tmp_path):
        layer = load_layer(folder)
        with pytest.raises(ValueError, match=r"must hold the 4 experts of range\(0, 4\), but experts has 10"):
            ExpertParallelMoE(layer.experts, 4)
        with pytest.raises(ValueError, match=r"x must have shape \(T, 256\)"):
            layer(x[:, :128], ids, weights)
        with pytest.raises(ValueError, match=r"topk_weights must have shape \(3, 2\)"):
            layer(x, ids, weights[:2])
        with pytest.raises(ValueError, match="with 3 for rank 0"):
            layer(x, ids, weights, token_counts=[4])
