"""A DeepSeek-V4 decoder layer on one tensor-parallel rank, for prefill and decode: a map of the library.

    python examples/decoder_layer.py CHECKPOINT [--layer 2] [--rank 0 --ranks 8] [--device cuda]

Every step is one of our operations, but for the compressors' bf16 product, which is torch's unless it must be
batch-invariant. A server would bring its own paging and batches; here request b simply owns the b-th stretch of each
cache, and all bring equally many tokens.
"""

import argparse
import functools
import json
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import safe_open

import dsv4_cute as dc
from dsv4_cute.ops.common.invariance import is_batch_invariant
from dsv4_cute.ops.router.product import invariant_product

WINDOW, PAGE, EPS = 128, 64, 1e-6
HEAD, INDEX_HEAD = 512, 128  # channels


class Residual(NamedTuple):
    """What passes between blocks: `mhc_post`'s arguments, so that it can be fused with the next block's mix."""

    y: torch.Tensor
    streams: torch.Tensor
    post: torch.Tensor
    comb: torch.Tensor


def first_residual(embeddings: torch.Tensor) -> Residual:
    """The embeddings (T, H), as the output of a block that sets all four streams to them."""
    tokens, hidden = embeddings.shape
    post = torch.ones(tokens, 4, device=embeddings.device)
    return Residual(embeddings, embeddings.new_zeros(tokens, 4, hidden), post, post.new_zeros(tokens, 4, 4))


class Step:
    """Where one step's tokens (B, n) read and write, for all layers of one ratio. A request holds `capacity` tokens."""

    def __init__(self, token_ids: torch.Tensor, positions: torch.Tensor, capacity: int, ratio: int) -> None:
        def count(length: int) -> torch.Tensor:
            return torch.arange(length, dtype=torch.int32, device=positions.device)

        batch, positions = len(positions), positions.int()
        self.token_ids, self.positions = token_ids.flatten(), positions.flatten()
        self.requests = count(batch).repeat_interleave(positions.shape[1])
        self.slots = self.requests * capacity + self.positions
        self.window = torch.where(count(WINDOW) <= self.positions[:, None], self.slots[:, None] - count(WINDOW), -1)
        if ratio:
            self.state_pages = count(batch * capacity // PAGE).view(batch, -1)
            self.entry_counts = (positions + 1) // ratio
            self.entry_positions = self.positions // ratio * ratio
            self.entry_slots = torch.where((self.positions + 1) % ratio == 0, self.slots // ratio, -1)
        if ratio == 4:
            self.key_pages = count(batch * capacity // ratio // PAGE).view(batch, -1)
        elif ratio == 128:
            self.all_entries = self.requests[:, None] * (capacity // ratio) + count(capacity // ratio)


class Cache:
    """One layer's memory of `batch` requests. `capacity` is a multiple of 256. Nothing needs clearing."""

    def __init__(self, batch: int, capacity: int, ratio: int, device: torch.device | str) -> None:
        def pages(entries: int, *entry: int, dtype: torch.dtype = torch.uint8) -> torch.Tensor:
            return torch.empty(-(-batch * entries // PAGE), PAGE, *entry, dtype=dtype, device=device)

        self.window = pages(capacity, 1, 584)
        if ratio:
            self.entries = pages(capacity // ratio, 1, 584)
            self.state = pages(capacity, (4 if ratio == 4 else 2) * HEAD, dtype=torch.float32)
        if ratio == 4:
            self.keys = pages(capacity // ratio, 1, 132)
            self.key_state = pages(capacity, 4 * INDEX_HEAD, dtype=torch.float32)


class Branch:
    """A CUDA stream for steps that the queries do not need. In decode no step fills the GPU, so both advance."""

    def __init__(self, device: torch.device) -> None:
        self.backend = torch.cpu if device.type == "cpu" else torch.cuda
        self.stream = torch.cpu.Stream() if device.type == "cpu" else torch.cuda.Stream(device)

    def fork(self) -> AbstractContextManager:
        self.stream.wait_stream(self.backend.current_stream())
        return self.backend.stream(self.stream)

    def join(self) -> None:
        self.backend.current_stream().wait_stream(self.stream)


@functools.cache
def branches(device: torch.device) -> tuple[Branch, Branch]:
    """All layers share them, since torch keeps a pool of memory for each stream."""
    return Branch(device), Branch(device)


class DecoderLayer:
    """`tensors` are the layer's, named as after `layers.N.`; `experts` is this rank's slice of the routed ones."""

    def __init__(
        self, tensors: dict[str, torch.Tensor], experts: dc.Experts, config: dict, rank: int = 0, ranks: int = 1
    ) -> None:
        def fp8(*names: str, axis: int | None = None) -> dc.Fp8Weight:
            """The matrices above each other; with `axis`, this rank's share of each."""
            fields = []
            for field in "weight", "scale":
                parts = [tensors[f"{name}.{field}"].view(torch.uint8) for name in names]
                fields.append(torch.cat([part if axis is None else share(part, axis) for part in parts]))
            return dc.Fp8Weight(fields[0], block_scales=fields[1])

        def share(tensor: torch.Tensor, axis: int) -> torch.Tensor:
            return tensor.unflatten(axis, (ranks, -1)).select(axis, rank)

        self.experts, self.config, self.sink = experts, config, share(tensors["attn.attn_sink"], 0)
        self.small = {name: tensor for name, tensor in tensors.items() if tensor.element_size() > 1}
        self.wq_a_and_wkv, self.wq_b = fp8("attn.wq_a", "attn.wkv"), fp8("attn.wq_b", axis=0)
        self.wo_a, self.wo_b = fp8("attn.wo_a", axis=0), fp8("attn.wo_b", axis=1)
        self.w13 = fp8("ffn.shared_experts.w1", "ffn.shared_experts.w3", axis=0)
        self.w2 = fp8("ffn.shared_experts.w2", axis=1)

        self.ratio = len(tensors.get("attn.compressor.ape", ()))
        theta, yarn_factor = (160_000, 16) if self.ratio else (10_000, 1)
        self.rope = dc.rope_table(
            config["max_position_embeddings"], theta, yarn_factor=yarn_factor, device=experts.device
        )
        if self.ratio:
            self.keys_branch, self.entries_branch = branches(experts.device)
            names = ["compressor.wkv", "compressor.wgate"]
            if self.ratio == 4:
                names += ["indexer.compressor.wkv", "indexer.compressor.wgate", "indexer.weights_proj"]
                self.index_wq_b = fp8("attn.indexer.wq_b")
            self.bf16_projections = torch.cat([self.small.pop(f"attn.{name}.weight") for name in names])

    def __call__(self, residual: Residual, step: Step, cache: Cache, all_reduce: Callable = lambda y: y) -> Residual:
        streams, x, post, comb = self.mix(residual, "attn")
        residual = Residual(all_reduce(self.attend(x, step, cache)), streams, post, comb)
        streams, x, post, comb = self.mix(residual, "ffn")
        return Residual(all_reduce(self.feed_forward(x, step)), streams, post, comb)

    def mix(self, residual: Residual, block: str) -> tuple[torch.Tensor, ...]:
        parameters = (self.small[f"hc_{block}_{name}"] for name in ("fn", "scale", "base"))
        return dc.mhc_post_pre(*residual, *parameters, self.small[f"{block}_norm.weight"])

    def attend(self, x: torch.Tensor, step: Step, cache: Cache) -> torch.Tensor:
        """This rank's heads' share of the attention block's output."""
        turn, extra = {"rope": self.rope, "positions": step.positions}, {}
        head_weights = self.compress(x, step, cache) if self.ratio else None
        both = dc.fp8_linear(x, self.wq_a_and_wkv)
        low_rank = dc.norm_rope(both[:, :-HEAD], eps=EPS, weight=self.small["attn.q_norm.weight"])
        dc.store_kv(
            cache.window, both[:, -HEAD:], step.slots, eps=EPS, weight=self.small["attn.kv_norm.weight"], **turn
        )
        q = dc.fp8_linear(low_rank, self.wq_b).unflatten(1, (-1, HEAD))
        if self.ratio == 4:
            extra = {"extra_cache": cache.entries, "extra_slots": self.pick(low_rank, head_weights, step, cache)}
        elif self.ratio == 128:
            extra = {"extra_cache": cache.entries, "extra_slots": step.all_entries}
            extra["extra_lengths"] = step.entry_counts.flatten()
        if self.ratio:
            self.entries_branch.join()
        heads = dc.sparse_attention(q, cache.window, step.window, sink=self.sink, eps=EPS, **turn, **extra)
        return dc.fp8_linear(dc.fp8_linear(heads.view(len(x), -1, self.wo_a.shape[1]), self.wo_a), self.wo_b)

    def compress(self, x: torch.Tensor, step: Step, cache: Cache) -> torch.Tensor:
        """Start to keep the entries and keys that these tokens close. Returns the weights of the indexer's heads."""

        def pool(name: str, rows: torch.Tensor, state: torch.Tensor, store: Callable, into: torch.Tensor) -> None:
            ape, weight = self.small[f"{name}.ape"], self.small[f"{name}.norm.weight"]
            entries = dc.compress_kv(rows, ape, state, step.state_pages, step.requests, step.positions)
            store(
                into, entries, step.entry_slots, eps=EPS, weight=weight, rope=self.rope, positions=step.entry_positions
            )

        with self.keys_branch.fork():
            if is_batch_invariant():  # which torch's products are not
                projected = invariant_product(x, self.bf16_projections)
            elif x.is_cpu:  # where torch has no bf16 product with an fp32 result
                projected = x.float() @ self.bf16_projections.float().T
            else:
                projected = torch.mm(x, self.bf16_projections.T, out_dtype=torch.float32)
            width = cache.state.shape[2]
            entries, keys, head_weights = projected.tensor_split([width, width + 4 * INDEX_HEAD], dim=1)
            with self.entries_branch.fork():
                pool("attn.compressor", entries, cache.state, dc.store_kv, cache.entries)
            if self.ratio == 4:
                store = functools.partial(dc.store_indexer_keys, hadamard=True)
                pool("attn.indexer.compressor", keys, cache.key_state, store, cache.keys)
        return head_weights

    def pick(self, low_rank: torch.Tensor, weights: torch.Tensor, step: Step, cache: Cache) -> torch.Tensor:
        """The entries that each token attends to. One has the same slot among the keys as among the entries."""
        q = dc.fp8_linear(low_rank, self.index_wq_b).unflatten(1, (-1, INDEX_HEAD))
        self.keys_branch.join()
        turn, scale = {"rope": self.rope, "positions": step.positions}, self.index_wq_b.shape[0] ** -0.5
        q, weights = dc.indexer_queries(q, weights, hadamard=True, scale=scale, **turn)
        q, count = q.unflatten(0, step.entry_counts.shape), self.config["index_topk"]
        return dc.paged_indexer_topk(q, cache.keys, weights, step.entry_counts, step.key_pages, count, physical=True)

    def feed_forward(self, x: torch.Tensor, step: Step) -> torch.Tensor:
        """This rank's share of the shared and the routed experts."""
        if "ffn.gate.tid2eid" in self.small:
            choice = {"table": self.small["ffn.gate.tid2eid"], "token_ids": step.token_ids}
        else:
            choice = {"bias": self.small["ffn.gate.bias"]}
        top_k, scale = self.config["num_experts_per_tok"], self.config["routed_scaling_factor"]
        ids, weights = dc.route_tokens(x, self.small["ffn.gate.weight"], top_k, scale=scale, **choice)
        shared = dc.fp8_linear(dc.fp8_linear(x, self.w13, swiglu=self.experts.swiglu), self.w2)
        return dc.run_moe(x, self.experts, ids, weights, add=shared)


def load_layer(folder: Path, index: int, device: torch.device | str, rank: int = 0, ranks: int = 1) -> DecoderLayer:
    prefix, tensors = f"layers.{index}.", {}
    for path in sorted(folder.glob("*.safetensors")):
        with safe_open(path, "pt") as file:
            names = [name for name in file.keys() if name.startswith(prefix) and ".experts." not in name]  # noqa: SIM118
            tensors |= {name.removeprefix(prefix): file.get_tensor(name).to(device) for name in names}
    experts = dc.load_experts(folder, index, device=device, shard=(rank, ranks))
    return DecoderLayer(tensors, experts, json.loads((folder / "config.json").read_text()), rank, ranks)


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint", type=Path)
    for name, default in ("layer", 2), ("rank", 0), ("ranks", 1):
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    options = parser.parse_args()
    layer = load_layer(options.checkpoint, options.layer, options.device, options.rank, options.ranks)
    cache = Cache(1, 256, layer.ratio, options.device)
    for positions in torch.arange(131, device=options.device)[None].split([130, 1], dim=1):  # a prompt, then a token
        embeddings = torch.randn(positions.numel(), layer.experts.hidden_size, device=options.device).bfloat16()
        step = Step(torch.zeros_like(positions), positions, 256, layer.ratio)
        streams = dc.mhc_post(*layer(first_residual(embeddings), step, cache))
        print(f"ratio {layer.ratio}: streams of shape {tuple(streams.shape)}, mean size {streams.abs().mean():.3f}")


if __name__ == "__main__":
    main()
