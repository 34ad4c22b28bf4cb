"""Milliseconds a step in vLLM, with our kernels and with its own, on the same random model.

Run it in an environment that has vLLM. A model is 24 layers of 32 experts of V4-Flash's size, about one rank's share
of the real thing. The case v4-rank has the sizes of one of Flash's 8 tensor-parallel ranks, and also times
DSV4_CUTE_OPS=all. Each backend has its own engine and process: they start together, then take turns on the card.
"""

import argparse
import collections
import fcntl
import json
import multiprocessing
import os
import signal
import statistics
import tempfile
import time
import zlib
from collections.abc import Callable
from concurrent.futures import Future, ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import torch

from testkit.compare import row_errors
from testkit.vllm_engine import ENVIRONMENT, OPTIONS, generate

VOCABULARY = 32000
DECODE_STEPS = 32
# Each load's prompts, as (count, length), and its number of decoding steps. With none, the prefill is timed.
LOADS = {
    "batch 1": (1, 8, DECODE_STEPS), "batch 16": (16, 8, DECODE_STEPS), "batch 128": (128, 8, DECODE_STEPS),
    "prefill 8 x 1024": (8, 1024, 0),
}  # fmt: skip
ENGINE_GIB = 14  # with 24 layers
BOUND = 0.1  # on a row of the first layer's result, between backends that may round its operands to FP8


class Backend(NamedTuple):
    name: str
    flag: str
    variables: dict[str, str]


def ours(compute: str) -> Backend:
    return Backend(f"ours, {compute}", "dsv4_cute", {"DSV4_CUTE_COMPUTE": compute})


def all_ours(compute: str) -> Backend:
    return Backend(f"ours, all, {compute}", "dsv4_cute", {"DSV4_CUTE_COMPUTE": compute, "DSV4_CUTE_OPS": "all"})


def with_ops(backend: Backend, ops: list[str]) -> Backend:
    """With `ops` on our kernels too. The variable is always set, so that the caller's own cannot reach a peer."""
    own = backend.variables.get("DSV4_CUTE_OPS", "experts" if backend.flag == "dsv4_cute" else "")
    name = f"{backend.name}, with our {' and '.join(ops)}" if ops and own != "all" else backend.name
    return Backend(name, backend.flag, backend.variables | {"DSV4_CUTE_OPS": ",".join(filter(None, [own, *ops]))})


def humming(rows: str, **schema: object) -> Backend:
    variables = {"VLLM_HUMMING_INPUT_QUANT_CONFIG": json.dumps(schema)} if schema else {}
    return Backend(f"Humming, {rows}", "humming", variables)


# Each case's layers, format and backends. The last backend is the one that the others are compared with.
CASES = {
    "v4": ("v4", "mxfp4", [ours("bf16"), ours("fp8_fast"), humming("FP8 as vLLM sets it")]),
    "v4-rank": ("v4-rank", "mxfp4", [all_ours("fp8_fast"), ours("fp8_fast"), humming("FP8 as vLLM sets it")]),
    "qwen3-nvfp4": ("qwen3", "nvfp4", [ours("bf16"), humming("bf16")]),
    "qwen3-mxfp4": ("qwen3", "mxfp4", [ours("bf16"), humming("bf16")]),
    "qwen3-mxfp4-fp8": (
        *("qwen3", "mxfp4"),
        [
            ours("fp8_fast"),
            humming("FP8 by groups of 128", dtype="float8e4m3", group_size=128),
            humming("FP8 by rows", dtype="float8e4m3"),
        ],
    ),
}


def model_config(family: str, format: str, layers: int) -> dict[str, Any]:
    """The contents of config.json."""
    import transformers

    sizes = {"hidden_size": 4096, "moe_intermediate_size": 2048, "num_experts_per_tok": 6, "num_attention_heads": 8}
    sizes |= {"vocab_size": VOCABULARY, "num_hidden_layers": layers, "dtype": "bfloat16"}
    if family.startswith("v4"):
        sizes |= {"n_routed_experts": 32, "mlp_layer_types": ["moe"] * layers}
        if family == "v4-rank":  # as in Flash, token ids route the first layer, so that all backends pick alike there
            routing = ["hash_moe"] + ["moe"] * (layers - 1)
            sizes |= {"n_routed_experts": 256, "moe_intermediate_size": 256, "mlp_layer_types": routing}
        attention = ["compressed_sparse_attention", "heavily_compressed_attention"] * layers
        config = transformers.DeepseekV4Config(
            **sizes, q_lora_rank=1024, o_groups=1, o_lora_rank=1024, max_position_embeddings=4096,
            layer_types=attention[:layers], expert_dtype="fp4", topk_method="noaux_tc",
            architectures=["DeepseekV4ForCausalLM"],
        )  # fmt: skip
        quantization = {"quant_method": "fp8", "activation_scheme": "dynamic", "scale_fmt": "ue8m0"}
        return config.to_dict() | {"quantization_config": quantization | {"weight_block_size": [128, 128]}}
    config = transformers.Qwen3MoeConfig(
        **sizes, num_experts=32, num_key_value_heads=2, head_dim=128, norm_topk_prob=True,
        architectures=["Qwen3MoeForCausalLM"],
    )  # fmt: skip
    nvfp4 = {"quant_method": "modelopt", "quant_algo": "NVFP4", "ignore": ["lm_head", "*self_attn*", "*mlp.gate"]}
    return config.to_dict() | {"quantization_config": nvfp4 if format == "nvfp4" else {"quant_method": "mxfp4"}}


def fill_weights(loader: Any, model: torch.nn.Module, config: Any) -> None:
    """vLLM's own dummy weights are nearly zero, which would spare the card power and skew the routing."""
    for name, parameter in model.named_parameters():
        torch.manual_seed(zlib.crc32(name.encode()))
        tensor = parameter.data
        if name.endswith(("w13_weight", "w2_weight")):
            tensor.random_(256)
        elif name.endswith(("w13_weight_scale", "w2_weight_scale")):  # 2^-8 or 2^-7; in NVFP4, 1 to 2
            tensor.view(torch.uint8).random_(*((119, 121) if tensor.dtype == torch.uint8 else (56, 65)))
        elif "weight_scale" in name:
            tensor.copy_(torch.tensor(2.0**-8 if name.endswith("_2") else 2.0**-7))
        elif name.endswith("tid2eid"):
            tensor.copy_(torch.rand(len(tensor), config.hf_config.n_routed_experts).topk(tensor.shape[1]).indices)
        elif tensor.ndim == 1 or "scale" in name:
            tensor.fill_(1)
        else:
            spread = 1 if "embed" in name or tensor.itemsize == 1 else tensor.shape[-1] ** -0.5 / 2
            tensor.copy_(torch.randn(tensor.shape, device=tensor.device) * spread)


class Engine:
    """vLLM with one backend, in the process that a `Contender` starts."""

    def __init__(self, folder: str, backend: Backend) -> None:
        os.environ |= ENVIRONMENT | backend.variables
        os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")
        from vllm import LLM
        from vllm.model_executor.model_loader.dummy_loader import DummyModelLoader

        DummyModelLoader.load_weights = fill_weights
        self.generator = torch.Generator().manual_seed(0)  # every backend gets the same prompts
        self.llm = LLM(
            folder, moe_backend=backend.flag, load_format="dummy", **OPTIONS, max_model_len=2048, max_num_seqs=128,
            max_num_batched_tokens=8192, gpu_memory_utilization=0.01,
            kv_cache_memory_bytes=(4 << 30) if "deepseek" in Path(folder, "config.json").read_text() else (1 << 29),
            compilation_config={"cudagraph_capture_sizes": [1, 16, 128]},
        )  # fmt: skip

    def prompts(self, count: int, length: int) -> list[list[int]]:
        return torch.randint(VOCABULARY, (count, length), generator=self.generator).tolist()

    def first_layer_result(self) -> list[list[float]]:
        """Up to here the backends have the same picks. Later, a pick that flips would hide any fault."""
        from vllm.model_executor.layers.fused_moe import RoutedExperts

        forward, results = RoutedExperts.forward_modular, []

        def record(*args: Any, **kwargs: Any) -> torch.Tensor:
            result = forward(*args, **kwargs)
            results.append(result.clone())
            return result

        RoutedExperts.forward_modular = record
        generate(self.llm, self.prompts(1, 200), 1)  # more tokens than any captured graph has
        RoutedExperts.forward_modular = forward
        return results[0].tolist()

    def milliseconds(self) -> list[float]:
        """A step of each load. Decoding is timed as the difference from the prefill alone."""

        def seconds(prompts: list[list[int]], tokens: int) -> float:
            start = time.perf_counter()
            generate(self.llm, prompts, tokens)
            return time.perf_counter() - start

        times = []
        for count, length, steps in LOADS.values():
            prompts = self.prompts(count, length)
            prefill = seconds(prompts, 1)
            times.append(1e3 * ((seconds(prompts, 1 + steps) - prefill) / steps if steps else prefill))
        return times

    def profile(self, load: str) -> list[tuple[str, float, float]]:
        """Each kernel's name, with its launches and microseconds in a step, slowest first."""
        count, length, steps = LOADS[load]
        prompts, launches, microseconds = self.prompts(count, length), collections.Counter(), collections.Counter()
        for tokens, share in ((1 + steps, 1 / steps), (1, -1 / steps)) if steps else ((1, 1),):
            with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
                generate(self.llm, prompts, tokens)
            for event in profiler.key_averages():
                launches[event.key] += share * event.count
                microseconds[event.key] += share * event.self_device_time_total
        return [(name, launches[name], total) for name, total in microseconds.most_common() if total > 0]


_engine: Engine  # of this process


def _start_engine(folder: str, backend: Backend) -> list[list[float]]:
    global _engine
    _engine = Engine(folder, backend)
    result = _engine.first_layer_result()
    _engine.milliseconds()  # whatever compiles on first use
    if torch.cuda.is_available():
        torch.cuda.empty_cache()
    return result


def _call_engine(method: Callable[..., Any], *arguments: Any) -> Any:
    return method(_engine, *arguments)


class Contender:
    """An `Engine` in its own process. If that fails or hangs, this says so once, and answers None from then on."""

    def __init__(self, case: str, backend: Backend, folder: Path) -> None:
        self.case, self.name, self.failed = case, backend.name, False
        self.pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        self.pid = self.pool.submit(os.getpid)
        self.started = self.pool.submit(_start_engine, str(folder), backend)

    def wait(self, job: Future, seconds: float) -> Any:
        try:
            return job.result(max(seconds, 0))
        except Exception as error:
            print(f"{self.case}, {self.name}: FAILED with {error!r}\n{str(error.__cause__ or '')[-2000:]}", flush=True)
            self.stop()
            self.failed = True

    def call(self, method: Callable[..., Any], *arguments: Any) -> Any:
        return None if self.failed else self.wait(self.pool.submit(_call_engine, method, *arguments), 60)

    def stop(self) -> None:
        for process in multiprocessing.active_children():
            if process.pid == self.pid.result():
                os.kill(process.pid, signal.SIGKILL)  # vLLM's own shutdown takes seconds
        self.pool.shutdown(cancel_futures=True)


def check(contenders: list[Contender]) -> bool:
    """Whether each backend's first layer agrees with the last backend's."""
    *others, peer = contenders
    agree = True
    for contender in others:
        if not (contender.failed or peer.failed):
            error = row_errors(*(torch.tensor(each.started.result()) for each in (contender, peer))).max()
            print(f"{peer.case}, {contender.name}: the first layer is within {error:.1%} of {peer.name}", flush=True)
            agree &= bool(error < BOUND)
    return agree


def time_case(contenders: list[Contender], rounds: int) -> None:
    turns = [[contender.call(Engine.milliseconds) for contender in contenders] for _ in range(rounds)]
    times = {
        contender: list(zip(*own_turns, strict=True))
        for contender, *own_turns in zip(contenders, *turns, strict=True)
        if own_turns and not contender.failed
    }
    for contender, by_load in times.items():
        cells = [f"{statistics.median(load):.2f} ({min(load):.2f} to {max(load):.2f})" for load in by_load]
        peer = times.get(contenders[-1], by_load)
        ratios = (statistics.median(theirs) / statistics.median(own) for theirs, own in zip(peer, by_load, strict=True))
        speedups = "" if peer is by_load else ", ".join(f"{ratio:.2f}x" for ratio in ratios)
        print(contender.case, contender.name, *cells, speedups, sep=" | ", flush=True)


def print_profiles(contenders: list[Contender], loads: list[str]) -> None:
    for load in loads:
        for contender in contenders:
            kernels = contender.call(Engine.profile, load) or []
            print(f"\n{contender.case}, {contender.name}, {load}: {sum(row[2] for row in kernels):.0f} µs of kernels")
            for name, launches, microseconds in kernels[:20]:
                print(f"{microseconds:9.1f} µs {launches:6.1f} launches  {name[:110]}", flush=True)


def run_together(cases: list[str], options: argparse.Namespace, scratch: Path) -> bool:
    """Returns whether every backend ran and agreed."""
    by_case: dict[str, list[Contender]] = {}
    for case in cases:
        family, format, backends = CASES[case]
        folder = scratch / case
        folder.mkdir()
        (folder / "config.json").write_text(json.dumps(model_config(family, format, options.layers)))
        ops = options.ours_everywhere if family.startswith("v4") else []
        by_case[case] = [Contender(case, with_ops(each, ops), folder) for each in backends if options.only in each.name]
    everyone = [contender for contenders in by_case.values() for contender in contenders]
    deadline = time.monotonic() + options.timeout
    for contender in everyone:
        contender.wait(contender.started, deadline - time.monotonic())
    agreed = [check(contenders) for contenders in by_case.values() if contenders]
    with open(options.lock or scratch / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        for contenders in by_case.values():
            time_case(contenders, options.rounds)
        for contenders in by_case.values():  # last, since the profiler slows later launches
            print_profiles(contenders, options.profile)
    for contender in everyone:
        contender.stop()
    return all(agreed) and not any(contender.failed for contender in everyone)


def groups_that_fit(cases: list[str], engines: int) -> list[list[str]]:
    groups: list[list[str]] = []
    for case in cases:
        if groups and sum(len(CASES[other][2]) for other in [*groups[-1], case]) <= engines:
            groups[-1].append(case)
        else:
            groups.append([case])
    return groups


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--only", default="", help="run only the backends whose names contain this")
    parser.add_argument(
        "--ours-everywhere", nargs="+", choices=("indexer", "attention", "mhc", "linear"), default=[],
        help="give these steps of V4 to our kernels in every backend, on a host where vLLM's own cannot run",
    )  # fmt: skip
    parser.add_argument("--layers", type=int, default=24)
    parser.add_argument("--rounds", type=int, default=5, help="turns for each backend; 0 only fills the JIT caches")
    parser.add_argument("--profile", nargs="+", choices=LOADS, default=[], help="list the kernels of these loads")
    parser.add_argument("--engines", type=int, default=5, help=f"how many fit on the card, at {ENGINE_GIB} GiB each")
    parser.add_argument("--timeout", type=float, default=900, help="seconds for the engines to start")
    parser.add_argument("--lock", help="a file to hold with flock while timing, on a card that other jobs use")
    options = parser.parse_args()
    print(f"vLLM, {options.layers} layers: median (least to most) ms a step, of {options.rounds} rounds")
    print("case", "backend", *LOADS, "speed-up over the case's last backend", sep=" | ", flush=True)
    with tempfile.TemporaryDirectory() as scratch:
        groups = groups_that_fit(options.cases, options.engines)
        passed = [run_together(cases, options, Path(scratch)) for cases in groups]
    if not all(passed):
        raise SystemExit(f"A backend failed, or differs from its peer by more than {BOUND:.0%}.")


if __name__ == "__main__":
    main()
