"""`sglang serve` on loopback, and the requests that the tests make of it."""

import contextlib
import math
import os
import re
import secrets
import signal
import socket
import subprocess
import sys
import time

import httpx
import pytest
import torch

from tests.servers import checkpoints
from tests.servers.oracle import STEPS, Generation, prompts

OFFLINE = {"HF_HUB_OFFLINE": "1", "DO_NOT_TRACK": "1", "SGLANG_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
SMALL = "--context-length 256 --max-total-tokens 32768 --max-running-requests 4 --skip-server-warmup"
# gpt-oss refuses torch_native attention by name, and intel_amx falls back to it.
ON_THE_CPU = "--device cpu --kv-cache-dtype bfloat16 --attention-backend intel_amx"
ON_THE_GPU = "--attention-backend triton --sampling-backend pytorch --cuda-graph-bs-prefill 16 192"
ON_THE_GPU += " --decode-log-interval 1"  # each step then logs whether it replayed a graph
GPUS = torch.cuda.device_count()
OURS = "--moe-runner-backend dsv4_cute"
V4_HEADS = {"num_attention_heads": 64} if GPUS else {}  # FlashMLA takes no fewer, and a lone rank does not pad them
RATIOS = {"sliding_attention": 0, "compressed_sparse_attention": 4, "heavily_compressed_attention": 128}


def checkpoint(format, **settings):
    """On the CPU V4's attention gives zeros, as it does in stand_ins.py."""
    built = checkpoints.build(format, **(V4_HEADS if format == "v4" else {}) | settings)
    if format == "v4":
        configure_as_released(built.config)
    if format == "gpt-oss":  # the release states it, and not every transformers does
        built.config.setdefault("swiglu_limit", 7.0)
    if format == "v4" and not GPUS:
        for layer in built.model.model.layers:
            layer.self_attn.o_b_proj.weight.data.zero_()
    return built


def configure_as_released(config):
    """SGLang reads V4's config as it was released, and not as transformers writes it."""
    ratios = [RATIOS[kind] for kind in config.pop("layer_types")]
    hash_layers = config.pop("mlp_layer_types").count("hash_moe")
    del config["rope_parameters"]
    yarn = {"type": "yarn", "factor": 16, "original_max_position_embeddings": 256, "beta_fast": 32, "beta_slow": 1}
    config.update(compress_ratios=ratios, num_hash_layers=hash_layers, qk_rope_head_dim=64)
    config.update(rope_theta=10000, rope_scaling=yarn)


class Server:
    def __init__(self, client, log_path):
        self._client, self._log_path = client, log_path

    def log_lines(self, words):
        return [line for line in self._log_path.read_text().splitlines() if words in line]

    def assert_graphs_ran(self):
        """On a GPU, each step of decoding so far has replayed a CUDA graph."""
        if GPUS:
            steps = self.log_lines("Decode batch")
            assert steps and all("cuda graph: True" in step for step in steps)

    def post(self, route, **body):
        response = self._client.post(route, json=body)
        assert response.is_success, response.text
        return response.json()

    def generate(self, batch=None, steps=STEPS):
        batch = batch or prompts()
        outputs = self.post(
            "/generate",
            input_ids=batch,
            sampling_params={"max_new_tokens": steps, "temperature": 0, "ignore_eos": True},
            return_logprob=True,
            token_ids_logprob=list(range(checkpoints.VOCABULARY)),
        )
        return [
            Generation(prompt, output["output_ids"], _scores(output["meta_info"]["output_token_ids_logprobs"]))
            for prompt, output in zip(batch, outputs, strict=True)
        ]

    def update(self, folder):
        self.post("/update_weights_from_disk", model_path=str(folder))


def _scores(steps):
    return [[score for score, *_ in step] for step in steps]


def _listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@contextlib.contextmanager
def serve(folder, flags, tokenizer=False):
    """A server that is ready. If it exits first, that is a ChildProcessError which holds its log."""
    if 0 < GPUS < math.prod(map(int, re.findall(r"--[tp]p-size (\d+)", flags))):
        pytest.skip("needs a GPU for each rank")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    flags = f"{SMALL} {ON_THE_GPU if GPUS else ON_THE_CPU} {flags} --host 127.0.0.1 --port {port}"
    flags += " --skip-tokenizer-init" * (not tokenizer)
    key = secrets.token_hex()  # the route for weight updates is closed without one
    flags += f" --admin-api-key {key}"
    command = [sys.executable, "-m", "tests.servers.sglang.cli", "serve", "--model-path", str(folder), *flags.split()]
    environment = os.environ | OFFLINE | {"TORCHDYNAMO_DISABLE": "1"}  # SGLang would compile its router, for minutes
    environment["SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE"] = f"file://{folder}/ranks-{port}"  # they open no port for it
    environment["TIKTOKEN_ENCODINGS_BASE"] = str(folder)  # or gpt-oss's server tries to download a vocabulary
    if GPUS and "mhc" not in environment.get("DSV4_CUTE_OPS", ""):
        # In decode SGLang's fused mHC kernel splits the hidden size 8 ways, and reads 256 columns from each split's
        # start. With our tiny models' 256 in all it counts columns up to 8 times; the released sizes divide evenly.
        environment.setdefault("SGLANG_OPT_FUSE_MHC_POST_PRE", "0")
    log_path = folder / "server.log"
    with log_path.open("w") as log:
        process = subprocess.Popen(command, env=environment, stdout=log, stderr=log, start_new_session=True)
    try:
        while "ready to roll" not in log_path.read_text() or not _listens(port):
            if process.poll() is not None:
                raise ChildProcessError(log_path.read_text())
            time.sleep(0.5)
        headers = {"Authorization": f"Bearer {key}"}
        with httpx.Client(base_url=f"http://127.0.0.1:{port}", headers=headers, timeout=600, trust_env=False) as client:
            yield Server(client, log_path)
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
        print(log_path.read_text()[-6000:])
