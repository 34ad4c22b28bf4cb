"""DSV4_CUTE_OPS in vLLM's real engine, on its NVIDIA model of V4, against transformers.

Steps that fit run in CUDA graphs, full or piecewise. Without a GPU, see nvidia_on_cpu.py and graphs_on_cpu.py.
"""

import contextlib
import copy
import re

import pytest
import torch

from testkit.compare import row_errors
from tests.servers import spy, whole_v4
from tests.servers.vllm.engine import ON_GPU, started
from tests.servers.vllm.stand_ins import NVIDIA_MODEL

OPERATIONS = {
    "experts": {"run_moe"},
    "indexer": {"compress_kv", "store_indexer_keys", "indexer_queries", "indexer_topk", "paged_indexer_topk"},
    "attention": {"norm_rope", "store_kv", "compress_kv", "sparse_attention"},
    "mhc": {"mhc_pre", "mhc_post_pre", "mhc_post", "mhc_head"},
    "linear": {"fp8_linear"},
}
LAYERS = {"indexer": 2, "attention": 4, "mhc": 4, "linear": 26}
MEAN_BOUND, ROW_BOUND = 0.045, 0.09  # most of it is the rounding of each product's rows to FP8
# Picks, and the tokens of the longest prompt. vLLM's GPU kernels need V4's number of picks, which is slow on the CPU.
FULL_SIZE = 512, 3300
PICKS, LONGEST = FULL_SIZE if ON_GPU else (48, 340)
# Parameters that move the logits too little for those bounds to notice.
FAINT = ("scorer.weights_proj.weight", "indexer.position_bias", "compressor.position_bias")


@pytest.fixture(scope="module")
def checkpoint():
    return whole_v4.build(PICKS)


@contextlib.contextmanager
def engine(ops, checkpoint, folder, kernels="fast", **options):
    """Chunks end inside groups of 4 and of 128, and most steps leave padding in their graph."""
    settings = {
        "max_model_len": 4096,
        "max_num_batched_tokens": 150,
        "enable_prefix_caching": True,
        "enforce_eager": False,
        "compilation_config": {"cudagraph_capture_sizes": [1, 4, 32, 72]},
        "kernel_config": {"enable_jit_warmup": False},
    }
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("DSV4_CUTE_OPS", ops)
        patch.setenv(NVIDIA_MODEL, kernels)
        with started(checkpoint.save(folder / "model"), folder / "log", spy.install, **settings | options) as call:
            yield call


@pytest.fixture(scope="module")
def error_with_experts_alone(checkpoint, tmp_path_factory):
    with engine("", checkpoint, tmp_path_factory.mktemp("experts")) as call:
        served, report = call(whole_v4.serve, LONGEST), call(spy.report)
    assert set(report.calls) == OPERATIONS["experts"]
    return assert_matches(checkpoint.model, served)


def assert_matches(model, served):
    """Returns the mean error."""

    def rows_that_pick(errors):
        """Those of the longest prompt that have more entries than picks, and those of decoding."""
        *_, longest, cached = errors
        steps = whole_v4.STEPS
        return longest[4 * model.config.index_topk : -steps].mean(), torch.cat([longest[-steps:], cached]).mean()

    errors = whole_v4.errors(model, served)
    mean, worst = torch.cat(errors).mean(), torch.cat(errors).max()
    print(f"logit error {mean:.2%}, and at worst {worst:.2%}")
    assert mean < MEAN_BOUND and worst < ROW_BOUND
    assert served[-1].cached >= whole_v4.PAGE
    for ending in FAINT:  # an engine that got such a part wrong would be no closer to `model` than to this one
        wrong = copy.deepcopy(model)
        for name, parameter in wrong.named_parameters():
            parameter.data = -parameter.data if name.endswith(ending) else parameter.data
        for right, other in zip(rows_that_pick(errors), rows_that_pick(whole_v4.errors(wrong, served)), strict=True):
            assert other > 1.2 * right, f"{ending}: {other:.2%} with the wrong sign, and {right:.2%} with the right one"
    return mean


@pytest.mark.parametrize("ops", ["all", *LAYERS], ids=lambda ops: f"ops_{ops}")
def test_logits_are_as_close_as_with_experts_alone(ops, checkpoint, error_with_experts_alone, tmp_path):
    # With the flag and no "experts" in the list, or without the flag, vLLM picks its own experts. On a GPU those round
    # rows to FP8, which would hide a hook's error, so there ours stay.
    chosen = list(OPERATIONS) if ops == "all" else ["experts", ops] if ON_GPU else [ops]
    flag = "auto" if chosen == ["mhc"] else "dsv4_cute"
    with engine(ops if ops == "all" else ",".join(chosen), checkpoint, tmp_path, moe_backend=flag) as call:
        served, report = call(whole_v4.serve, LONGEST), call(spy.report)
    assert assert_matches(checkpoint.model, served) < 1.1 * error_with_experts_alone
    assert set(report.calls) == set().union(*(OPERATIONS[op] for op in chosen))
    assert not report.cold
    assert report.copiers <= ({"fp8_linear"} if ops == "linear" else set())  # vLLM hands `wo_a` its groups transposed
    taken = ", ".join(f"{op} in {LAYERS[op]} layers" for op in chosen if op != "experts")
    assert len(re.findall(rf"dsv4_cute took over {taken}; \d+ kernels compiled", (tmp_path / "log").read_text())) == 1


def test_a_prompt_past_2048_tokens(tmp_path, monkeypatch):
    checkpoint = whole_v4.build(FULL_SIZE[0])
    monkeypatch.setenv("VLLM_SPARSE_INDEXER_MAX_LOGITS_MB", "1")  # so that vLLM cuts a prompt's queries into chunks
    with engine("all", checkpoint, tmp_path, max_num_batched_tokens=1150) as call:
        assert_matches(checkpoint.model, call(whole_v4.serve, FULL_SIZE[1]))
        assert not call(spy.report).cold


# What `vllm serve` does by default, and the other tests leave out.
DEFAULTS = {
    "own_warm_up": {"kernel_config": {"enable_jit_warmup": True}},
    "extensible_cache": {"kv_cache_memory_bytes": None, "enable_extensible_kv_cache": True},
}


@pytest.mark.skipif(not ON_GPU, reason="vLLM has them only on a GPU")
@pytest.mark.parametrize("default", DEFAULTS)
def test_vllms_defaults(default, checkpoint, tmp_path):
    with engine("all", checkpoint, tmp_path, **DEFAULTS[default]) as call:
        assert_matches(checkpoint.model, call(whole_v4.serve, LONGEST))
        assert not call(spy.report).cold


@pytest.mark.skipif(ON_GPU, reason="there every test runs them")
def test_vllms_own_metadata_kernels(checkpoint, tmp_path):
    with engine("all", checkpoint, tmp_path, kernels="interpreted") as call:
        assert_matches(checkpoint.model, call(whole_v4.serve, LONGEST))


@pytest.mark.skipif(ON_GPU and torch.cuda.device_count() < 2, reason="needs 2 GPUs")
@pytest.mark.parametrize("split", ["tensor", "pipeline"])
def test_two_ranks(split, tmp_path):
    checkpoint = whole_v4.build(PICKS, num_attention_heads=16, moe_intermediate_size=256)
    with engine("all", checkpoint, tmp_path, **{f"{split}_parallel_size": 2}) as call:
        assert_matches(checkpoint.model, call(whole_v4.serve, LONGEST))
    assert (tmp_path / "log").read_text().count("dsv4_cute took over indexer") == 2


def reload_in_place(llm, folder):
    def addresses():
        return llm.apply_model(lambda model: [parameter.data_ptr() for parameter in model.parameters()])

    before = addresses()
    llm.collective_rpc("reload_weights", kwargs={"weights_path": str(folder)})
    assert addresses() == before


def test_graphs_see_a_reload(checkpoint, tmp_path):
    def spoilt(tensor):  # doubling would turn FP8's largest values into NaN, which vLLM's sampler cannot start with
        return (tensor.float() / 2).to(tensor.dtype) if tensor.is_floating_point() else tensor

    wrong = checkpoint._replace(tensors={name: spoilt(tensor) for name, tensor in checkpoint.tensors.items()})
    with engine("all", wrong, tmp_path) as call:
        call(reload_in_place, checkpoint.save(tmp_path / "right"))
        assert_matches(checkpoint.model, call(whole_v4.serve, LONGEST))


def draft_logits(llm):
    """Of the draft model, for a prompt that is too long for a graph."""
    model, logits = llm.collective_rpc(lambda worker: worker.get_draft_model())[0], []
    with pytest.MonkeyPatch.context() as patch:
        forward = model.forward
        patch.setattr(model, "forward", lambda *args, **kwargs: logits.append(forward(*args, **kwargs)) or logits[-1])
        whole_v4.score(llm, [list(range(100))], steps=1)
    with torch.inference_mode():
        return model.compute_logits(logits[0][:99]).tolist()


def drafts(tokens):
    """About half of the drafts are accepted, whatever they are. The scores are still the model's own."""
    sampling = {"rejection_sample_method": "synthetic", "synthetic_acceptance_length": 1 + tokens / 2}
    return {"speculative_config": {"method": "mtp", "num_speculative_tokens": tokens, **sampling}}


# With one draft token the indexer gets a row of lengths for each request, and with two a request for each token.
@pytest.mark.parametrize("tokens", [1, 2])
def test_a_draft_layer(tokens, checkpoint, tmp_path):
    checkpoint = whole_v4.with_draft_layer(checkpoint)
    with engine("all", checkpoint, tmp_path, **drafts(tokens)) as call:
        ours, served, report = call(draft_logits), call(whole_v4.serve, LONGEST + whole_v4.PAGE), call(spy.report)
    assert_matches(checkpoint.model, served)
    assert not report.cold
    assert "attention in 5 layers, mhc in 5 layers, linear in 34 layers" in (tmp_path / "log").read_text()
    with engine("", checkpoint, tmp_path, **drafts(tokens)) as call:
        theirs = call(draft_logits)
    assert row_errors(torch.tensor(ours), torch.tensor(theirs)).max() < 2 * ROW_BOUND
