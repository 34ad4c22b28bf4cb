"""vLLM's real engine with our flag, against transformers. On a GPU it decodes in CUDA graphs."""

import re

import pytest
import torch

from tests.servers import checkpoints, oracle
from tests.servers.vllm.engine import ON_GPU, running

FP8_BOUND = 0.1  # E4M3 rounds each row by about 3%, twice in each of two layers, and SwiGLU doubles the first
RANKS = {
    "one_rank": {},
    "tensor_parallel": {"tensor_parallel_size": 2},
    "expert_parallel": {"tensor_parallel_size": 2, "enable_expert_parallel": True},
}
LOG_LINE = re.compile(r"dsv4_cute took over 2 layers of (\d) (\w+) experts .* \d+ kernels compiled")


def build(format):
    """On a GPU, V4 has its compressed layers too, for which the CPU has no stand-ins."""
    compressed = {"layer_types": ["compressed_sparse_attention", "heavily_compressed_attention"]}
    return checkpoints.build(format, **compressed if ON_GPU and format == "v4" else {})


@pytest.mark.parametrize("format", checkpoints.FORMATS)
@pytest.mark.parametrize("ranks", RANKS)
def test_logits_match_transformers_before_and_after_reloads(ranks, format, tmp_path):
    size = RANKS[ranks].get("tensor_parallel_size", 1)
    if ON_GPU and torch.cuda.device_count() < size:
        pytest.skip(f"needs {size} GPUs")
    checkpoint = build(format)
    right, wrong = checkpoint.save(tmp_path / "right"), checkpoint.misnumbered().save(tmp_path / "wrong")
    log = tmp_path / "log"
    bound = FP8_BOUND if ON_GPU and format == "v4" else oracle.BOUND  # there vLLM rounds V4's dense rows and its cache
    with running(right, log, **RANKS[ranks]) as generate:
        oracle.assert_matches(checkpoint.model, generate(), bound)
        oracle.assert_differs(checkpoint.model, generate(reload=wrong), bound)
        oracle.assert_matches(checkpoint.model, generate(reload=right), bound)
    experts = checkpoints.EXPERTS // size if ranks == "expert_parallel" else checkpoints.EXPERTS
    assert LOG_LINE.findall(log.read_text()) == size * [
        (str(experts), "MXFP4" if format in ("v4", "gpt-oss") else "NVFP4")
    ]


@pytest.mark.parametrize("compute", ["fp8", "fp8_fast"])
def test_a_variable_picks_the_arithmetic(compute, tmp_path, monkeypatch):
    monkeypatch.setenv("DSV4_CUTE_COMPUTE", compute)
    checkpoint, log = build("v4"), tmp_path / "log"
    with running(checkpoint.save(tmp_path / "model"), log) as generate:
        oracle.assert_matches(checkpoint.model, generate(), FP8_BOUND)
    assert f"compute={compute})" in log.read_text()
