"""What an FP8 head does to a language model's next-token distribution. Runs on the CPU.

python -m benchmarks.head_accuracy [--model NAME_OR_FOLDER]

The text, head_accuracy.txt, was written for this study by a language model: one passage a paragraph.
"""

import argparse
from collections import defaultdict
from pathlib import Path

import torch

from benchmarks.harness import Table
from dsv4_cute import fp8_gemv, quantize_fp8, quantize_fp8_weight


def head_and_hidden_states(name: str) -> tuple[torch.Tensor, list[torch.Tensor]]:
    """The model's head, and what goes into it for each passage, in bf16, with zeros added to fill groups of 128."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(name)
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    passages = Path(__file__).with_suffix(".txt").read_text(encoding="utf-8").strip().split("\n\n")
    states = [model.base_model(**tokenizer(text, return_tensors="pt")).last_hidden_state[0] for text in passages]
    matrices = model.get_output_embeddings().weight, *states
    head, *states = (torch.nn.functional.pad(each.bfloat16(), (0, -each.shape[1] % 128)) for each in matrices)
    return head, states


def divergence(exact: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
    """KL(exact || logits) in nats, for each position."""
    pairs = ((p.double().log_softmax(0), q.double().log_softmax(0)) for p, q in zip(exact, logits, strict=True))
    return torch.stack([log_p.exp() @ (log_p - log_q) for log_p, log_q in pairs])


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2")
    name = parser.parse_args().model
    head, states = head_and_hidden_states(name)
    plain, refined = quantize_fp8_weight(head), quantize_fp8_weight(head, residual=True)
    kept, divergences = defaultdict(list), defaultdict(list)
    wide_head = head.float()
    for x in states:
        exact = x.float() @ wide_head.T
        forms = {
            "FP8 rows": fp8_gemv(quantize_fp8(x), plain, out_dtype=torch.float32),
            "bf16 rows": fp8_gemv(x, plain, out_dtype=torch.float32),
            "bf16 rows, residual": fp8_gemv(x, refined, out_dtype=torch.float32),
            "bf16 head, bf16 logits": exact.bfloat16(),
        }
        for form, logits in forms.items():
            kept[form].append(logits.argmax(-1) == exact.argmax(-1))
            divergences[form].append(divergence(exact, logits))
    print(f"{name}: head {len(head)} x {head.shape[1]}, {sum(map(len, states))} positions")
    energy = torch.cat(states).float().square().sum(0)
    print(f"The 3 largest channels hold {energy.topk(3).values.sum() / energy.sum():.0%} of the hidden states' energy.")
    print("Against the bf16 head. Logits are fp32 unless the row says otherwise.\n")
    table = Table({"form": "", "same argmax": ".1%", "mean KL": ".1e", "largest KL": ".1e"})
    for form in kept:
        each = torch.cat(divergences[form])
        table.row(form, float(torch.cat(kept[form]).float().mean()), float(each.mean()), float(each.max()))


if __name__ == "__main__":
    main()
