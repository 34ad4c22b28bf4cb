"""`vllm serve --moe-backend dsv4_cute`, asked through its completions route on loopback."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import time

import httpx

from tests.servers import checkpoints, oracle
from tests.servers.vllm.engine import ON_GPU, SMALL


@contextlib.contextmanager
def serving(folder, log):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", folder, "--moe-backend", "dsv4_cute"]
    settings = SMALL | {"host": "127.0.0.1", "port": port, "max_logprobs": checkpoints.VOCABULARY}
    command += [f"--{name}={value}" for name, value in settings.items()]
    command += ["--skip-tokenizer-init"] + ([] if ON_GPU else ["--enforce-eager"])
    environment = os.environ | {"VLLM_ENABLE_V1_MULTIPROCESSING": "1"}  # as users run it
    client = httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=300, trust_env=False)
    with log.open("w") as file, client:
        server = subprocess.Popen(command, env=environment, stdout=file, stderr=file, start_new_session=True)
        try:
            while not is_healthy(client):
                assert server.poll() is None, log.read_text()[-6000:]
                time.sleep(0.5)
            yield client
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(server.pid, signal.SIGKILL)  # with its engine and workers
            server.wait()


def is_healthy(client):
    with contextlib.suppress(httpx.TransportError):
        return client.get("/health").is_success


def complete(client, prompt):
    request = {"prompt": prompt, "max_tokens": oracle.STEPS, "temperature": 0, "ignore_eos": True}
    request |= {"logprobs": checkpoints.VOCABULARY, "return_tokens_as_token_ids": True, "return_token_ids": True}
    response = client.post("/v1/completions", json=request)
    assert response.is_success, response.text
    (choice,) = response.json()["choices"]
    steps = choice["logprobs"]["top_logprobs"]
    scores = [[step[f"token_id:{token}"] for token in range(checkpoints.VOCABULARY)] for step in steps]
    return oracle.Generation(prompt, choice["token_ids"], scores)


def test_completions_match_transformers(tmp_path):
    checkpoint, log = checkpoints.build("modelopt"), tmp_path / "log"
    with serving(checkpoint.save(tmp_path / "model"), log) as client:
        generations = [complete(client, prompt) for prompt in oracle.prompts()]
    oracle.assert_matches(checkpoint.model, generations)
    assert log.read_text().count("dsv4_cute took over") == 1
