"""DSV4_CUTE_OPS in the real server, on the model that it builds for NVIDIA GPUs, against transformers."""

import contextlib
import pickle
import re

import pytest
import torch

from tests.servers import whole_v4
from tests.servers.checkpoints import V4_FP8
from tests.servers.oracle import prompts, step_errors
from tests.servers.sglang.server import GPUS, OURS, V4_HEADS, configure_as_released, serve

LAYERS = 3
# Each operation's calls in a step, on one stage. Between any two blocks mHC takes the fused one.
CALLS = {
    "experts": {"run_moe": LAYERS},
    "mhc": {"mhc_pre": 1, "mhc_post_pre": 2 * LAYERS - 1, "mhc_post": 1, "mhc_head": 1},
    "linear": {"fp8_linear": 6 * LAYERS},  # wqkv_a, wq_b, wo_a, wo_b, and the shared expert's two
}
ALL = ",".join(CALLS)
# On a step's error. Only `linear` rounds each product's rows to FP8: the stand-in for SGLang's kernel does not.
# On a GPU, SGLang's own kernels round the rows too.
FP8_BOUND = 0.045
BOUND = FP8_BOUND if GPUS else 0.02


def build_whole(**sizes):
    built = whole_v4.build(512, **V4_HEADS, **sizes)
    configure_as_released(built.config)
    return built


def build():
    kinds = {"layer_types": ["sliding_attention"] * LAYERS, "mlp_layer_types": ["hash_moe", "moe", "moe"]}
    built = build_whole(num_hidden_layers=LAYERS, moe_intermediate_size=256, o_groups=4, **kinds)
    for name in filter(V4_FP8.search, built.tensors):
        vary_block_scales(built.tensors, name, name.replace(".weight", ".scale"))
    return built


def vary_block_scales(tensors, values, scales):
    """The same weights. With one scale for all of a matrix's blocks, reading the wrong block's would do no harm."""
    factors = torch.randint(4, tensors[scales].shape).exp2()
    tensors[scales] = (tensors[scales].float() * factors).to(torch.float8_e8m0fnu)
    tensors[values] = (tensors[values].float() / factors.kron(torch.ones(128, 128))).to(torch.float8_e4m3fn)


@pytest.fixture(scope="module")
def right():
    return build()


@pytest.fixture
def start(right, tmp_path, monkeypatch):
    @contextlib.contextmanager
    def started(ops, flags=OURS, checkpoint=right):
        monkeypatch.setenv("DSV4_CUTE_OPS", ops)
        monkeypatch.setenv("DSV4_TEST_REPORTS", str(tmp_path))
        with serve(checkpoint.save(tmp_path / "right"), flags) as server:
            yield server

    return started


def reports(folder):
    """One from each rank."""
    return [pickle.loads(file.read_bytes()) for file in folder.glob("*.report")]


def assert_matches(model, generations, bound=FP8_BOUND):
    errors = step_errors(model, generations)
    print(f"logit error {errors.min():.2%} to {errors.max():.2%}")
    assert errors.max() < bound, f"the steps' errors are {errors.tolist()}"


def assert_calls(report, expected):
    """`expected` are those of one step."""
    steps = report.calls.total() // sum(expected.values())
    assert steps and report.calls == {name: count * steps for name, count in expected.items()}
    assert not report.cold


def calls_of(ops):
    return {name: count for op in ops.split(",") for name, count in CALLS[op].items()}


@pytest.mark.parametrize("ops", CALLS)
def test_each_hook_alone(ops, right, start, tmp_path):
    with start(ops, OURS if "experts" in ops else "") as server:
        assert_matches(right.model, server.generate(), FP8_BOUND if "linear" in ops else BOUND)
    (report,) = reports(tmp_path)
    assert_calls(report, calls_of(ops))


@pytest.mark.skipif(not GPUS, reason="only there do SGLang's own kernels round as ours do")
@pytest.mark.parametrize("ops", ["experts,mhc", "experts,linear", ALL])
def test_logits_are_as_close_as_with_experts_alone(ops, right, start, tmp_path):
    """Over many steps, since a single one's error is mostly the luck of its rounding."""

    def mean_error(chosen):
        with start(chosen) as server:
            generations = server.generate(prompts((3, 21, 150, 40, 77, 9, 100, 60)), steps=32)
            server.assert_graphs_ran()
        errors = step_errors(right.model, generations)
        print(f"{chosen}: logit error {errors.mean():.2%}, at worst {errors.max():.2%}")
        return errors.mean()

    with_hooks = mean_error(ops)
    (report,) = reports(tmp_path)
    assert_calls(report, calls_of(ops))
    assert with_hooks < min(FP8_BOUND, 1.1 * mean_error("experts"))


def test_all_hooks_follow_a_weight_update(right, start, tmp_path):
    def scaled(ending, factor):
        changed = {name: (factor * t.float()).to(t.dtype) for name, t in right.tensors.items() if name.endswith(ending)}
        return right._replace(tensors=right.tensors | changed).save(tmp_path / ending)

    factors = dict.fromkeys(("wo_a.weight", "wq_b.weight", "shared_experts.w1.weight", "hc_ffn_fn"), -1)
    factors["hc_head_fn"] = -16  # the last streams are so alike that only a very different mix of them shows
    with start(ALL) as server:
        assert_matches(right.model, server.generate())
        for ending, factor in factors.items():
            server.update(scaled(ending, factor))
            errors = step_errors(right.model, server.generate())
            assert errors.max() > FP8_BOUND, f"a wrong {ending} would pass: {errors.tolist()}"
        server.update(tmp_path / "right")
        assert_matches(right.model, server.generate())
        server.assert_graphs_ran()
        (line,) = server.log_lines("took over mhc")
    assert re.search(rf"dsv4_cute took over mhc in {LAYERS} layers, linear in {6 * LAYERS} layers; \d+ kernels", line)
    (report,) = reports(tmp_path)
    assert_calls(report, calls_of(ALL))
    assert not report.copiers


@pytest.mark.parametrize("flags", ["--tp-size 2", "--tp-size 2 --attn-dp-size 2"])
def test_two_ranks(flags, right, start, tmp_path):
    with start(ALL, f"{OURS} {flags}") as server:
        assert_matches(right.model, server.generate())
        assert len(server.log_lines("took over mhc")) == 2
    first, second = reports(tmp_path)
    assert set(first.calls) == set(second.calls) == set(calls_of(ALL))  # an idle rank skips some of a step's
    assert not first.cold | second.cold


def test_two_stages(right, start, tmp_path):
    with start(ALL, f"{OURS} --pp-size 2") as server:
        assert_matches(right.model, server.generate())
    first, last = sorted(reports(tmp_path), key=lambda report: report.calls["mhc_head"])
    assert set(last.calls) == set(calls_of(ALL)) == {*first.calls, "mhc_head"}


def test_sglangs_other_defaults_and_switches(right, start, tmp_path, monkeypatch):
    """Blackwell's `wo_a`, `wq_a` apart from `wkv`, and no fused mix across layers."""
    monkeypatch.setenv("DSV4_TEST_BLACKWELL", "1")
    monkeypatch.setenv("SGLANG_OPT_FUSE_WQA_WKV", "0")
    monkeypatch.setenv("SGLANG_OPT_FUSE_MHC_POST_PRE", "0")
    with start(ALL) as server:
        assert_matches(right.model, server.generate())
    (report,) = reports(tmp_path)
    by_layer = dict.fromkeys(("run_moe", "mhc_pre", "mhc_post_pre", "mhc_post"), LAYERS)
    assert_calls(report, by_layer | {"mhc_head": 1, "fp8_linear": 7 * LAYERS})


def test_linear_takes_the_indexers_projection_too(start):
    """Without a GPU, layers with a compressor can be built and loaded, but not run."""
    with start(ALL, checkpoint=build_whole()) as server:
        assert server.log_lines(f"mhc in 4 layers, linear in {6 * 4 + 2} layers")


@pytest.mark.skipif(not GPUS, reason="SGLang's compressor and indexer need a GPU")
@pytest.mark.parametrize("ops", [ALL, "experts"])
def test_every_kind_of_layer_with_a_long_prompt_in_chunks(ops, start, tmp_path):
    """The longest prompt has more entries than the indexer picks. The bounds are those of vLLM's test of this model."""
    whole = build_whole()
    flags = f"{OURS} --context-length 4096 --max-total-tokens 131072 --chunked-prefill-size 1024"
    with start(ops, flags, whole) as server:
        generations = server.generate(prompts((3, 125, 3500)), steps=16)
        server.assert_graphs_ran()
    served = [whole_v4.Scored(prompt + tokens[:-1], scores, cached=0) for prompt, tokens, scores in generations]
    errors = torch.stack(whole_v4.errors(whole.model, served))
    for name, parameter in whole.model.named_parameters():
        parameter.data = -parameter.data if name.endswith("indexer.q_b_proj.weight") else parameter.data
    (with_wrong_picks,) = whole_v4.errors(whole.model, served[-1:])
    print(f"logit error {errors.mean():.2%}, at worst {errors.max():.2%}; wrong picks: {with_wrong_picks.mean():.2%}")
    assert errors.mean() < 0.045 and errors.max() < 0.09, errors.tolist()
    assert with_wrong_picks.mean() > 1.2 * errors[-1].mean()
    (report,) = reports(tmp_path)
    assert set(report.calls) == set(calls_of(ops))
    assert not report.cold


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"ignored_layers": ["model.layers.1.self_attn.wq_b"]}, "model.layers.1.self_attn.wq_b, which is not in FP8"),
        ({"weight_block_size": [64, 64]}, "projections that are not FP8 in blocks of 128 x 128"),
    ],
    ids=["bf16", "blocks"],
)
def test_linear_refuses_projections_in_other_formats(change, words, right, start):
    config = right.config | {"quantization_config": right.config["quantization_config"] | change}
    refusal = pytest.raises(ChildProcessError, match=f"dsv4_cute cannot serve {words}. Change that, or leave linear")
    with refusal, start(ALL, checkpoint=right._replace(config=config)):
        pass
