"""Milliseconds a step in vLLM, with our kernels and with its own, on the same random model.

Run it in an environment that has vLLM. A model is 24 layers of 32 experts of V4-Flash's size, about one rank's share
of the real thing. The case v4-rank is one of Flash's 8 tensor-parallel ranks, with all 43 layers, and also times
DSV4_CUTE_OPS=all. Each backend has its own engine and process: they start together, then take turns on the card.

A step is one of vLLM's engine core, which schedules, runs the model and samples. `vllm serve` gives that a process to
itself, so the work of the front end, on requests and their outputs, is done here while the clock is stopped.
"""

import argparse
import collections
import fcntl
import itertools
import json
import multiprocessing
import os
import re
import signal
import statistics
import tempfile
import time
import zlib
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import torch

from testkit.compare import row_errors
from testkit.vllm_engine import ENVIRONMENT, OPTIONS, engine_processes, generate

VOCABULARY = 32000
DECODE_STEPS = 24
# vLLM prepares a step while the card runs the one before it. That overlap takes some steps to start, and to end.
UNTIMED_STEPS = 3
PROFILED_STEPS = 4
# Each load's prompts, as (count, length), and its number of decoding steps. With none, the prefill is timed.
LOADS = {
    "batch 1": (1, 8, DECODE_STEPS), "batch 16": (16, 8, DECODE_STEPS), "batch 128": (128, 8, DECODE_STEPS),
    "prefill 8 x 1024": (8, 1024, 0),
}  # fmt: skip
LAYERS = {"qwen3": 24, "v4": 24, "v4-rank": 43}
CACHE_MIB = {"deepseek_v4": 100, "qwen3_moe": 22}  # for each layer; V4's compressors keep a whole step's tokens
ENGINE_GIB, ENGINE_LAYERS = 14, 24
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
        attention = ["compressed_sparse_attention", "heavily_compressed_attention"] * layers
        if family == "v4-rank":  # as in Flash, token ids route the first layers, so that all backends pick alike there
            routing = ["hash_moe"] * 3 + ["moe"] * layers
            sizes |= {"n_routed_experts": 256, "moe_intermediate_size": 256, "mlp_layer_types": routing[:layers]}
            attention = ["sliding_attention"] * 2 + attention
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


def short_name(kernel: str) -> str:
    """Without the DSL's prefix and argument types."""
    return re.sub(r"^void |^kernel_cutlass_(kernel_)?|_object_at_.*", "", kernel)


class Engine:
    """vLLM with one backend, in the process that a `Contender` starts."""

    def __init__(self, folder: str, backend: Backend) -> None:
        os.environ |= backend.variables
        from vllm import LLM
        from vllm.model_executor.model_loader.dummy_loader import DummyModelLoader

        DummyModelLoader.load_weights = fill_weights
        self.generator = torch.Generator().manual_seed(0)  # every backend gets the same prompts
        config = json.loads(Path(folder, "config.json").read_text())
        cache_bytes = max(config["num_hidden_layers"], 8) * CACHE_MIB[config["model_type"]] << 20
        self.llm = LLM(
            folder, moe_backend=backend.flag, load_format="dummy", **OPTIONS, max_model_len=2048, max_num_seqs=128,
            max_num_batched_tokens=8192, gpu_memory_utilization=0.01, kv_cache_memory_bytes=cache_bytes,
            compilation_config={"cudagraph_capture_sizes": [1, 16, 128]},
            kernel_config={"enable_jit_warmup": False},  # an untimed turn compiles the few kernels that are needed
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

    def steps(self, load: str, most: int = DECODE_STEPS) -> Iterator[None]:
        """Pauses before a load's first timed step, and after each."""
        from vllm import SamplingParams

        count, length, steps = LOADS[load]
        engine, untimed = self.llm.llm_engine, UNTIMED_STEPS if steps else 0
        tokens = (min(steps, most) or 1) + 2 * untimed
        greedy = SamplingParams(max_tokens=tokens, temperature=0, ignore_eos=True, detokenize=False)
        for number, prompt in enumerate(self.prompts(count, length)):
            engine.add_request(str(number), {"prompt_token_ids": prompt}, greedy)
        outputs = []
        for step in range(tokens + 1):
            if untimed <= step <= tokens - untimed:
                yield
            if step < tokens:
                outputs.append(next(filter(None, (engine.engine_core.get_output().outputs for _ in itertools.count()))))
        for output in outputs:
            if len(output) != count:
                raise RuntimeError(f"a step of {load} served {len(output)} requests, not {count}")
            engine.output_processor.process_outputs(output)

    def milliseconds(self) -> list[float]:
        """A step of each load."""
        ends = [[time.perf_counter() for _ in self.steps(load)] for load in LOADS]
        return [1e3 * (times[-1] - times[0]) / (len(times) - 1) for times in ends]

    def timeline(self, load: str) -> tuple[list[tuple[int, int, str]], int]:
        """The end and start in nanoseconds, and the name, of each kernel of some steps; and the number of steps."""
        steps, count = self.steps(load, PROFILED_STEPS), min(LOADS[load][2], PROFILED_STEPS) or 1
        next(steps)
        torch.cuda.synchronize()
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
            list(itertools.islice(steps, count))
            torch.cuda.synchronize()
        list(steps)
        events = profiler.profiler.kineto_results.events()
        on_card = [event for event in events if event.device_type() == torch.autograd.DeviceType.CUDA]
        return sorted((event.end_ns(), event.start_ns(), short_name(event.name())) for event in on_card), count

    def profile(self, load: str) -> list[tuple[str, float, float]]:
        """Each kernel's name, with its launches and microseconds in a step, slowest first.

        Kernels overlap, and some start early only to wait. So each is charged from the end of the one before it.
        """
        kernels, steps = self.timeline(load)
        launches, microseconds, previous_end = collections.Counter(), collections.Counter(), 0
        for end, start, name in kernels:
            launches[name] += 1 / steps
            microseconds[name] += (end - max(start, previous_end)) / 1e3 / steps
            previous_end = end
        return [(name, launches[name], total) for name, total in microseconds.most_common()]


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
        self.pool = ProcessPoolExecutor(1, engine_processes())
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
            for name, launches, microseconds in kernels[:30]:
                print(f"{microseconds:9.1f} µs {launches:6.1f} launches  {name[:110]}", flush=True)


class Heat(NamedTuple):
    """Backends of one case that are on the card together. The case's last backend is in each."""

    case: str
    backends: list[Backend]
    layers: int

    @property
    def engines(self) -> int:
        """The room that it takes, in engines of ENGINE_GIB."""
        return len(self.backends) * -(-self.layers // ENGINE_LAYERS)


def heats_of(case: str, options: argparse.Namespace) -> list[Heat]:
    family, _, backends = CASES[case]
    ops = options.ours_everywhere if family.startswith("v4") else []
    chosen = [with_ops(each, ops) for each in backends if options.only in each.name]
    whole = Heat(case, chosen, options.layers or LAYERS[family])
    if whole.engines <= options.engines or len(chosen) <= 2:
        return [whole] if chosen else []
    return [whole._replace(backends=[each, chosen[-1]]) for each in chosen[:-1]]


def groups_that_fit(heats: list[Heat], engines: int) -> list[list[Heat]]:
    groups: list[list[Heat]] = []
    for heat in heats:
        if groups and sum(each.engines for each in [*groups[-1], heat]) <= engines:
            groups[-1].append(heat)
        else:
            groups.append([heat])
    return groups


def run_together(heats: list[Heat], options: argparse.Namespace, scratch: Path) -> bool:
    """Returns whether every backend ran and agreed."""
    by_heat = []
    for case, backends, layers in heats:
        family, format, _ = CASES[case]
        folder = scratch / case
        folder.mkdir(exist_ok=True)
        (folder / "config.json").write_text(json.dumps(model_config(family, format, layers)))
        by_heat.append([Contender(case, each, folder) for each in backends])
    everyone = [contender for contenders in by_heat for contender in contenders]
    deadline = time.monotonic() + options.timeout
    for contender in everyone:
        contender.wait(contender.started, deadline - time.monotonic())
    agreed = [check(contenders) for contenders in by_heat]
    with open(options.lock or scratch / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        for contenders in by_heat:
            time_case(contenders, options.rounds)
        for contenders in by_heat:  # last, since the profiler slows later launches
            print_profiles(contenders, options.profile)
    for contender in everyone:
        contender.stop()
    return all(agreed) and not any(contender.failed for contender in everyone)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--only", default="", help="run only the backends whose names contain this")
    parser.add_argument(
        "--ours-everywhere", nargs="+", choices=("indexer", "attention", "mhc", "linear"), default=[],
        help="give these steps of V4 to our kernels in every backend, on a host where vLLM's own cannot run",
    )  # fmt: skip
    parser.add_argument("--layers", type=int, help="in place of each case's own number")
    parser.add_argument("--rounds", type=int, default=5, help="turns for each backend; 0 only fills the JIT caches")
    parser.add_argument("--profile", nargs="+", choices=LOADS, default=[], help="list the kernels of these loads")
    parser.add_argument("--engines", type=int, default=5, help=f"how many of {ENGINE_GIB} GiB fit on the card")
    parser.add_argument("--timeout", type=float, default=900, help="seconds for the engines to start")
    parser.add_argument("--lock", help="a file to hold with flock while timing, on a card that other jobs use")
    options = parser.parse_args()
    os.environ |= ENVIRONMENT
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")
    print(f"vLLM: median (least to most) ms a step, of {options.rounds} rounds")
    print("case", "backend", *LOADS, "speed-up over the case's last backend", sep=" | ", flush=True)
    with tempfile.TemporaryDirectory() as scratch:
        heats = [heat for case in options.cases for heat in heats_of(case, options)]
        passed = [run_together(group, options, Path(scratch)) for group in groups_that_fit(heats, options.engines)]
    if not all(passed):
        raise SystemExit(f"A backend failed, or differs from its peer by more than {BOUND:.0%}.")


if __name__ == "__main__":
    main()
