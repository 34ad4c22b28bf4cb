"""One MoE layer spread over the ranks, checked against the whole layer in one process.

    torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node 4 examples/expert_parallel.py [CHECKPOINT --layer 3]

It uses a GPU for each rank if there are enough, and otherwise the CPU. Without a checkpoint it writes a small one.
"""

import argparse
import os
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
from safetensors.torch import save_file

from dsv4_cute import SwiGLU, load_experts, quantize_mxfp4, run_moe
from dsv4_cute.integrations.expert_parallel import ExpertParallelMoE, local_experts

TOP_K = 6


def write_random_layer(file: Path, layer: int, experts: int = 32, hidden: int = 256, intermediate: int = 128) -> Path:
    """In DeepSeek-V4's layout, and the same on every rank."""
    torch.manual_seed(0)
    shapes = {"w1": (intermediate, hidden), "w3": (intermediate, hidden), "w2": (hidden, intermediate)}
    tensors = {}
    for expert in range(experts):
        for name, shape in shapes.items():
            matrix, stem = quantize_mxfp4(0.05 * torch.randn(shape)), f"layers.{layer}.ffn.experts.{expert}.{name}"
            tensors |= {f"{stem}.weight": matrix.codes.view(torch.int8), f"{stem}.scale": matrix.scales}
    save_file(tensors, file)
    return file


def run(path: Path, layer: int, device: torch.device, swiglu: SwiGLU | None = None) -> None:
    whole = load_experts(path, layer, device=device, swiglu=swiglu)  # only to check the result
    num_experts, hidden = whole.num_experts, whole.hidden_size

    own = local_experts(num_experts)
    moe = ExpertParallelMoE(load_experts(path, layer, device=device, experts=own, swiglu=swiglu), num_experts)

    # Each rank has its own tokens and routes them among all experts.
    rank = dist.get_rank()
    torch.manual_seed(rank)
    x = torch.randn(8 + 5 * rank, hidden, dtype=torch.bfloat16, device=device)
    weights, ids = torch.randn(len(x), num_experts, device=device).softmax(-1).topk(min(TOP_K, num_experts))
    y = moe(x, ids, weights)

    expected = run_moe(x, whole, ids, weights).float()
    error = ((y - expected).norm(dim=-1) / expected.norm(dim=-1)).max().item()
    print(f"rank {rank} on {device}: experts {own[0]}-{own[-1]}, {len(x)} tokens, row error {error:.1e}\n", end="")
    if not error < 1e-2:
        raise SystemExit("the result differs from the single-process one")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("checkpoint", nargs="?", type=Path)
    parser.add_argument("--layer", type=int, default=0)
    arguments = parser.parse_args()
    if "LOCAL_RANK" not in os.environ:
        parser.error("start this with torchrun")

    device = torch.device("cpu")
    if torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"]):
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    dist.init_process_group("gloo" if device.type == "cpu" else "nccl")
    if arguments.checkpoint:
        run(arguments.checkpoint, arguments.layer, device)
    else:
        with tempfile.TemporaryDirectory() as folder:
            file = write_random_layer(Path(folder, "model.safetensors"), arguments.layer)
            run(file, arguments.layer, device, SwiGLU(10.0))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
