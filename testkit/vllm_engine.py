"""Running vLLM's engine for a test or a benchmark: on token ids, reporting nothing, and no further than loopback."""

import multiprocessing
from typing import Any

# Set these before vLLM is imported.
ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1", "HF_HUB_OFFLINE": "1",
    "VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo",
    # The engine stays in this process, and compiles less before it starts.
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0", "VLLM_USE_FLASHINFER_SAMPLER": "0", "VLLM_DEEP_GEMM_WARMUP": "skip",
}  # fmt: skip
# Arguments of `vllm.LLM`: no text, no reuse of earlier prompts, and every logit on request.
OPTIONS = {
    "skip_tokenizer_init": True, "enable_prefix_caching": False, "max_logprobs": -1, "logprobs_mode": "raw_logits",
}  # fmt: skip


def engine_processes(*modules: str) -> Any:
    """A `multiprocessing` context whose processes start with vLLM and `modules` imported.

    Those imports take longer than a small model's run. None of them may start CUDA, which does not survive a fork.
    """
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["vllm.entrypoints.llm", *modules])
    return context


def generate(llm: Any, prompts: list[list[int]], tokens: int, *, with_logits: bool = False) -> list[Any]:
    """Exactly `tokens` greedy tokens for each prompt, as vLLM's `CompletionOutput`s."""
    from vllm import SamplingParams

    logprobs = -1 if with_logits else None
    sampling = SamplingParams(max_tokens=tokens, temperature=0, ignore_eos=True, detokenize=False, logprobs=logprobs)
    results = llm.generate([{"prompt_token_ids": prompt} for prompt in prompts], sampling, use_tqdm=False)
    return [result.outputs[0] for result in results]


def logits_of(output: Any) -> list[list[float]]:
    """For each generated token, the whole vocabulary's logits."""
    return [[step[token].logprob for token in sorted(step)] for step in output.logprobs]
