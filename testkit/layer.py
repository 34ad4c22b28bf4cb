"""The example's decoder layer with random weights, as one of 8 ranks has it."""

from typing import NamedTuple

import torch

import dsv4_cute as dc
from examples import decoder_layer as example
from testkit.inputs import mhc_parameters, normal

RANKS, CONTEXT, TOP_K = 8, 8192, 6
E4M3 = torch.float8_e4m3fn


class Model(NamedTuple):
    hidden: int
    heads: int
    query_rank: int
    experts: int
    intermediate: int
    picks: int


MODELS = {"flash": Model(4096, 64, 1024, 256, 2048, 512), "pro": Model(7168, 128, 1536, 384, 3072, 1024)}


def random_layer(model: Model, experts: dc.Experts, ratio: int = 4) -> example.DecoderLayer:
    """Its tensors are one rank's share already."""
    device, hidden, heads, width = experts.device, model.hidden, model.heads // RANKS, experts.intermediate_size
    fp8 = {
        "attn.wq_a": (model.query_rank, hidden),
        "attn.wkv": (512, hidden),
        "attn.wq_b": (heads * 512, model.query_rank),
        "attn.indexer.wq_b": (8192, model.query_rank),
        "attn.wo_a": (heads * 128, 4096),
        "attn.wo_b": (hidden, heads * 128),
        **{f"ffn.shared_experts.{name}": (width, hidden) for name in ("w1", "w3")},
        "ffn.shared_experts.w2": (hidden, width),
    }
    bf16 = {"ffn.gate": model.experts, "attn.indexer.weights_proj": 64}
    norms = {"attn.q_norm": model.query_rank, "attn.kv_norm": 512}
    tensors = {"attn.attn_sink": torch.randn(heads, device=device)}
    tensors["ffn.gate.bias"] = torch.zeros(model.experts, device=device)
    for name, channels in (("attn.compressor", 512), ("attn.indexer.compressor", 128)) if ratio else ():
        projected = channels * (2 if ratio == 4 else 1)
        bf16 |= {f"{name}.wkv": projected, f"{name}.wgate": projected}
        norms[f"{name}.norm"], tensors[f"{name}.ape"] = channels, torch.randn(ratio, projected, device=device)
    for name, (rows, columns) in fp8.items():
        tensors[f"{name}.weight"] = normal(rows, columns, device=device).to(E4M3)
        tensors[f"{name}.scale"] = torch.full((rows // 128, columns // 128), 121, dtype=torch.uint8, device=device)
    tensors |= {f"{name}.weight": normal(rows, hidden, device=device) / hidden**0.5 for name, rows in bf16.items()}
    tensors |= {f"{name}.weight": 1 + normal(size, device=device) / 4 for name, size in norms.items()}
    for block in "attn", "ffn":
        names = f"hc_{block}_fn", f"hc_{block}_scale", f"hc_{block}_base", f"{block}_norm.weight"
        tensors |= zip(names, mhc_parameters(hidden, device), strict=True)
    config = {"num_experts_per_tok": TOP_K, "routed_scaling_factor": 1.5, "index_topk": model.picks}
    return example.DecoderLayer(tensors, experts, config | {"max_position_embeddings": CONTEXT})
