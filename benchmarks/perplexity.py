"""What each format costs on trained weights: a small model's MLPs, quantized and run through `run_moe`.

The weights are rounded to nearest, with no calibration. The default text was written for this project by a
language model, so the measured model has not been trained on it. The CPU sums in fp32 in every mode, so only
`--device cuda` shows what Hopper's short FP8 accumulator costs. One rounding early in a window moves all of its later
tokens, so it takes many `--windows` of a long `--text` to tell the FP8 modes apart.
"""

import argparse
from collections.abc import Callable
from pathlib import Path

import torch
from torch.nn.functional import kl_div, nll_loss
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
    parser.add_argument("--windows", type=int, default=1, help=f"read up to so many stretches of {WINDOW} tokens")
    parser.add_argument("--device", default="cpu")
    arguments = parser.parse_args()

    model = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32).to(arguments.device)
    text = arguments.text.read_text(encoding="utf-8-sig")
    tokens = AutoTokenizer.from_pretrained(arguments.model)(text, return_tensors="pt").input_ids[0]
    size = min(WINDOW, len(tokens))
    windows = tokens.unfold(0, size, size)[: arguments.windows].to(arguments.device)
    print(f"{arguments.model}, {windows.numel()} tokens of {arguments.text.name}, on {arguments.device}")

    layers = model.model.layers
    mlps = {"original": [layer.mlp for layer in layers]}
    mlps |= {name: [QuantizedMLP(layer.mlp, *case) for layer in layers] for name, case in CASES.items()}
    losses, divergences = ({name: [] for name in mlps} for _ in range(2))  # each window's mean
    for window in windows:
        for name, modules in mlps.items():
            for layer, mlp in zip(layers, modules, strict=True):
                layer.mlp = mlp
            predicted = model(window[None], use_cache=False).logits[0, :-1].log_softmax(-1)
            if name == "original":
                original = predicted
            losses[name].append(nll_loss(predicted, window[1:]))
            divergences[name].append(kl_div(predicted, original, reduction="batchmean", log_target=True))

    columns = {"perplexity": ".2f", "KL from the original": ".4f", "over FP8 rows": "+.2%", "standard error": ".2%"}
    table = harness.Table({"MLPs": "", **columns})
    for name in mlps:
        loss, divergence = torch.stack(losses[name]), torch.stack(divergences[name])
        extra = loss - torch.stack(losses["MXFP4, FP8 rows"])
        error = extra.std() / len(extra) ** 0.5 if len(extra) > 1 else None
        table.row(name, loss.mean().exp(), divergence.mean(), extra.mean().expm1(), error)


if __name__ == "__main__":
    main()
