"""What each format costs on trained weights: a small model's MLPs, quantized and run through `run_moe`.

The weights are rounded to nearest, with no calibration. The default text was written for this project by a
language model, so the measured model has not been trained on it. The CPU sums in fp32 in every mode, so only
`--device cuda` shows what Hopper's short FP8 accumulator costs.
"""

import argparse
from collections.abc import Callable
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks import harness
from dsv4_cute import Experts, SwiGLU, pack_weights, quantize_mxfp4, quantize_nvfp4, run_moe

WINDOW = 2048
CASES = {
    "NVFP4, bf16 rows": (quantize_nvfp4, "bf16"),
    "MXFP4, bf16 rows": (quantize_mxfp4, "bf16"),
    "MXFP4, FP8 rows": (quantize_mxfp4, "fp8"),
    "MXFP4, fp8_fast": (quantize_mxfp4, "fp8_fast"),
}


class QuantizedMLP(torch.nn.Module):
    """A Llama MLP as one expert, which every token picks."""

    def __init__(self, mlp: torch.nn.Module, quantize: Callable, compute: str) -> None:
        super().__init__()
        matrices = torch.cat([mlp.gate_proj.weight, mlp.up_proj.weight]), mlp.down_proj.weight
        self.experts = Experts(*(pack_weights(quantize(w.detach()), compute=compute) for w in matrices), SwiGLU())

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        rows = x.flatten(0, -2).bfloat16()
        ids, weights = rows.new_zeros(len(rows), 1, dtype=torch.int32), rows.new_ones(len(rows), 1, dtype=torch.float32)
        return run_moe(rows, self.experts, ids, weights).view(x.shape).to(x.dtype)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M", help="a Llama-style model's name or folder")
    parser.add_argument("--text", type=Path, default=Path(__file__).with_name("head_accuracy.txt"))
    parser.add_argument("--device", default="cpu")
    arguments = parser.parse_args()

    model = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32).to(arguments.device)
    text = arguments.text.read_text(encoding="utf-8-sig")
    tokens = AutoTokenizer.from_pretrained(arguments.model)(text, return_tensors="pt").input_ids[:, :WINDOW]
    tokens = tokens.to(arguments.device)

    def log_probabilities() -> torch.Tensor:
        return model(tokens, use_cache=False).logits[0, :-1].log_softmax(-1)

    print(f"{arguments.model}, {tokens.shape[1]} tokens of {arguments.text.name}")
    table = harness.Table({"MLPs": "", "perplexity": ".2f", "KL from the original": ".4f"})
    original = log_probabilities()

    def report(name: str, predicted: torch.Tensor) -> None:
        divergence = torch.nn.functional.kl_div(predicted, original, reduction="batchmean", log_target=True)
        table.row(name, torch.nn.functional.nll_loss(predicted, tokens[0, 1:]).exp().item(), divergence.item())

    report("original", original)
    mlps = [layer.mlp for layer in model.model.layers]
    for name, (quantize, compute) in CASES.items():
        for layer, mlp in zip(model.model.layers, mlps, strict=True):
            layer.mlp = QuantizedMLP(mlp, quantize, compute)
        report(name, log_probabilities())


if __name__ == "__main__":
    main()
