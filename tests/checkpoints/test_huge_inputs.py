"""An absurd size or a huge file is refused before anything of that size is allocated."""

import json
import subprocess
import sys

import pytest
import torch

from tests.support.checkpoints import make_sample

# The cap is on address space, beyond what the imports have mapped: a CUDA build of torch maps several GiB.
UNDER_A_CAP = """
import json, os, resource, sys
from dsv4_cute import load_experts, warmup

os.chdir(sys.argv[1])
mapped = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (mapped + 2**30,) * 2)
outcomes = {}
for call in sys.argv[2:]:
    try:
        outcomes[call] = repr(eval(call))
    except Exception as error:
        outcomes[call] = f"{type(error).__name__}: {error}"
print(json.dumps(outcomes))
"""
CAUSES = {
    "load_experts('count', 1, device='cpu')": "n_routed_experts in count/config.json must be an integer from 1 to",
    "warmup('count', arch='sm_90a')": "n_routed_experts in count/config.json",
    "load_experts('many', 1, device='cpu')": "has 1000000 experts, and one Experts holds at most 1024",
    "load_experts('id', 1, device='cpu')": "has layers.1.ffn.experts.1000000000, but ids must be below",
    "load_experts('width', 1, device='cpu')": "moe_intermediate_size in width/config.json",
    "warmup('width', arch='sm_90a')": "moe_intermediate_size in width/config.json",
    "load_experts('lesser width', 1, device='cpu')": "config.json says 4 of 256 x 1073741824",
    "load_experts('many', 1, device='cpu', experts=range(10**9))": "experts must hold at most 1024 ids",
    "warmup('model.gguf', arch='sm_90a')": "model.gguf is not a manifest",
    "warmup('blob', arch='sm_90a')": "blob is not a manifest",
    "warmup('data.json', arch='sm_90a')": "data.json is too large",
    "load_experts('model.gguf', 1, device='cpu')": "model.gguf is in the GGUF format",
    "load_experts('data.json', 1, device='cpu')": "data.json is not a safetensors file",
}


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    root = tmp_path_factory.mktemp("huge")
    for folder, writer, settings in (
        ("count", "deepseek", {"n_routed_experts": 10**9}),
        ("many", "deepseek", {"n_routed_experts": 10**6}),
        ("id", "deepseek", {"n_routed_experts": None}),
        ("width", "gpt-oss", {"moe_intermediate_size": 2**33}),
        ("lesser width", "gpt-oss", {"moe_intermediate_size": 2**30}),
    ):
        sample = make_sample(writer)
        sample.config |= settings
        if folder == "id":
            sample.tensors["layers.1.ffn.experts.1000000000.w1.weight"] = torch.zeros(1, dtype=torch.int8)
        sample.save(root / folder)
    for name, start in ("model.gguf", b"GGUF"), ("blob", b""), ("data.json", b"{"):
        with (root / name).open("wb") as file:
            file.write(start)
            file.truncate(5 * 10**9)  # sparse, so it takes no disk
    done = subprocess.run([sys.executable, "-c", UNDER_A_CAP, root, *CAUSES], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@pytest.mark.parametrize("call", CAUSES)
def test_refused_within_a_gibibyte(call, outcomes):
    assert outcomes[call].startswith("ValueError: ") and CAUSES[call] in outcomes[call]
