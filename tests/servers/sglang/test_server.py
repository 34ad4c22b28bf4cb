"""The real server through its HTTP routes, against transformers."""

import pytest
import tokenizers
import torch
import transformers

from tests.servers.checkpoints import FORMATS, HEADS, SIZES, VOCABULARY
from tests.servers.oracle import BOUND, assert_differs, assert_matches, step_errors
from tests.servers.sglang.server import OURS, checkpoint, serve

RANKS = {"one": "", "tensor": "--tp-size 2", "expert": "--tp-size 2 --ep-size 2"}


@pytest.mark.parametrize("ranks", RANKS)
@pytest.mark.parametrize("format", FORMATS)
def test_logits_match_at_the_start_and_follow_each_update(format, ranks, tmp_path):
    right = checkpoint(format)
    with serve(right.save(tmp_path / "right"), f"{OURS} {RANKS[ranks]}") as server:
        assert_matches(right.model, server.generate())
        server.update(right.misnumbered().save(tmp_path / "wrong"))
        assert_differs(right.model, server.generate())
        server.update(tmp_path / "right")
        assert_matches(right.model, server.generate())
        server.assert_graphs_ran()
        lines = server.log_lines("dsv4_cute took over")
    assert len(lines) == (1 if ranks == "one" else 2)  # one from each rank
    assert f"2 layers of {4 if ranks == 'expert' else 8} " in lines[0]


def test_the_load_balancer_moves_experts_between_ranks(tmp_path, monkeypatch):
    monkeypatch.setenv("SGLANG_LOG_EXPERT_LOCATION_METADATA", "1")
    right = checkpoint("modelopt")
    balancing = "--enable-eplb --ep-num-redundant-experts 4 --eplb-rebalance-num-iterations 3"
    with serve(right.save(tmp_path), f"{OURS} {RANKS['expert']} {balancing}") as server:
        for _ in range(3):
            assert_matches(right.model, server.generate())
        assert server.log_lines("rebalance end")
        assert "changed_physical_slots=0/" not in server.log_lines("changed_physical_slots")[0]


def test_v4s_shared_expert_fused_into_the_routed_ones(tmp_path):
    right = checkpoint("v4", mlp_layer_types=["moe"] * 2)  # SGLang itself refuses this with hash routing
    with serve(right.save(tmp_path), f"{OURS} --enforce-shared-experts-fusion") as server:
        assert_matches(right.model, server.generate())
        assert server.log_lines("2 layers of 9 MXFP4 experts")


def test_the_completions_route(tmp_path):
    right = checkpoint("modelopt")
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{token}": token for token in range(VOCABULARY)}, "w0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(tmp_path)
    with serve(right.save(tmp_path), OURS, tokenizer=True) as server:
        request = {"model": "any", "prompt": "w5 w77 w200", "max_tokens": 4, "temperature": 0, "logprobs": 1}
        (choice,) = server.post("/v1/completions", **request)["choices"]
    tokens = [int(word[1:]) for word in choice["text"].split()]
    exact = right.model(torch.tensor([[5, 77, 200, *tokens[:-1]]])).logits[0, -4:].log_softmax(1)
    chosen = exact[range(4), tokens].tolist()
    assert choice["logprobs"]["token_logprobs"] == pytest.approx(chosen, abs=0.02)
    assert chosen == pytest.approx(exact.amax(1).tolist(), abs=0.02)  # the likeliest words, or as good as tied


def test_a_model_without_experts_is_served_with_a_warning(tmp_path):
    config = transformers.Qwen3Config(**SIZES, **HEADS, intermediate_size=128)
    model = transformers.AutoModelForCausalLM.from_config(config).bfloat16()
    model.save_pretrained(tmp_path)
    with serve(tmp_path, OURS) as server:
        assert step_errors(model.float(), server.generate()).max() < BOUND
        assert server.log_lines("dsv4_cute is not in use")


def test_a_refused_setting_stops_the_server_before_it_loads(tmp_path):
    folder = checkpoint("modelopt").save(tmp_path)
    refusal = pytest.raises(ChildProcessError, match="dsv4_cute cannot serve --cpu-offload-gb")
    with refusal as failure, serve(folder, f"{OURS} --cpu-offload-gb 1"):
        pass
    assert "Load weight begin" not in str(failure.value)
