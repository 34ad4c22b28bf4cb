"""--enable-deterministic-inference turns on our batch-invariant mode."""

import pytest
import torch
from sglang.srt.layers.moe.topk import StandardTopKOutput

from dsv4_cute.ops.common.invariance import batch_invariance, is_batch_invariant
from tests.servers.oracle import assert_matches, prompts
from tests.servers.sglang.layers import loaded_layer, routing, worker
from tests.servers.sglang.server import GPUS, OURS, checkpoint, serve

FLAG = "--enable-deterministic-inference"


@pytest.fixture(autouse=True)
def default_mode():
    with batch_invariance(False):
        yield


def test_a_token_has_the_same_bits_alone_and_in_a_batch():
    with worker(enable_deterministic_inference=True):
        assert is_batch_invariant()  # before any layer is made, and so before warm-up and capture
        layer, (x, picks) = loaded_layer("v4"), routing(150)
        alone = [
            layer(row, StandardTopKOutput(weights, ids, None))
            for row, weights, ids in zip(*(each.split(1) for each in (x, *picks[:2])), strict=True)
        ]
        assert torch.equal(layer(x, picks), torch.cat(alone))


def test_the_mode_stays_off_without_the_flag():
    with worker():
        loaded_layer("v4")
        assert not is_batch_invariant()


def test_each_rank_of_a_server_is_in_the_mode_before_it_loads(tmp_path):
    right = checkpoint("modelopt")
    with serve(right.save(tmp_path), f"{OURS} {FLAG} --tp-size 2") as server:
        assert_matches(right.model, server.generate())
        lines = server.log_lines("dsv4_cute took over")
    assert len(lines) == 2
    assert all(line.endswith("in the batch-invariant mode") for line in lines)


@pytest.mark.skipif(not GPUS, reason="SGLang's own invariant kernels need a GPU")
def test_a_request_has_the_same_scores_alone_and_in_a_batch(tmp_path):
    right = checkpoint("modelopt")
    with serve(right.save(tmp_path), f"{OURS} {FLAG} --disable-radix-cache") as server:
        together = server.generate()
        alone = [server.generate([prompt])[0] for prompt in prompts()]
        server.assert_graphs_ran()
        assert server.log_lines("in the batch-invariant mode")
    assert_matches(right.model, together)
    assert alone == together


def test_sglang_itself_refuses_the_flag_for_v4(tmp_path):
    refusal = pytest.raises(ChildProcessError, match=r"supported for deterministic inference, .* 'dsv4'")
    with refusal, serve(checkpoint("v4").save(tmp_path), f"{OURS} {FLAG}"):
        pass
