"""The operations, put together as a server would, against transformers' attention block for DeepSeek-V4."""

import functools
import itertools

import pytest
import torch

import dsv4_cute as dc
from testkit.attention import empty_cache
from testkit.compare import row_errors

transformers = pytest.importorskip("transformers")

LENGTH, HIDDEN, HEADS, INDEX_HEADS, WINDOW, PICKS, EPS = 270, 64, 8, 32, 128, 48, 1e-6
LAYER_TYPES = {0: "sliding_attention", 4: "compressed_sparse_attention", 128: "heavily_compressed_attention"}
YARN = {"factor": 16.0, "original_max_position_embeddings": 65536, "beta_fast": 32.0, "beta_slow": 1.0}


@functools.cache
def oracle(ratio):
    """A block's weights; its input; its heads' results before the output projection; and its indexer's picks."""
    config = transformers.DeepseekV4Config(
        **{"vocab_size": 8, "hidden_size": HIDDEN, "num_hidden_layers": 1, "layer_types": [LAYER_TYPES[ratio]]},
        **{"num_attention_heads": HEADS, "q_lora_rank": 64, "o_groups": 1, "o_lora_rank": 8},
        **{"index_n_heads": INDEX_HEADS, "index_topk": PICKS, "rope_parameters": {"rope_type": "yarn", **YARN}},
        **{"moe_intermediate_size": 8, "n_routed_experts": 2, "num_experts_per_tok": 1, "mlp_layer_types": ["moe"]},
        attn_implementation="eager",
        experts_implementation="eager",
    )
    torch.manual_seed(ratio)
    model, seen = transformers.DeepseekV4Model(config).eval().requires_grad_(False), {}
    block = model.layers[0].self_attn
    for name, parameter in block.named_parameters():
        if "norm" in name:
            parameter.uniform_(0.5, 1.5)
        else:
            parameter.normal_(std=parameter.shape[1] ** -0.5 if "proj" in name else 1)
    block.kv_proj.register_forward_pre_hook(lambda _, inputs: seen.update(x=inputs[0][0]))
    block.o_a_proj.register_forward_pre_hook(lambda _, inputs: seen.update(heads=inputs[0].view(LENGTH, HEADS, 512)))
    if ratio == 4:
        block.compressor.indexer.register_forward_hook(lambda _, inputs, picks: seen.update(picks=picks[0]))
    model(inputs_embeds=torch.randn(1, LENGTH, HIDDEN), use_cache=False)
    # Some versions keep the indexer's last projection in a submodule.
    return {name.replace("scorer.", ""): value for name, value in block.state_dict().items()}, seen


class Block:
    """One request. Token p has slot p in the window's cache, and entry c has slot c in the compressed ones."""

    def __init__(self, ratio, weights, device):
        self.ratio, self.weights = ratio, {name: value.to(device) for name, value in weights.items()}
        self.rope = dc.rope_table(LENGTH, 160_000 if ratio else 10_000, yarn_factor=16 if ratio else 1, device=device)
        self.window, self.compressed = empty_cache(2, 256, device), empty_cache(64, 2, device)
        self.index_keys = torch.full((2, 64, 1, 132), 0xFF, dtype=torch.uint8, device=device)
        self.states, self.table = {}, torch.arange(LENGTH // 8 + 1, device=device)[None]

    def project(self, name, x):
        return x.float() @ self.weights[f"{name}.weight"].T

    def compress(self, name, x, positions, store, cache, **options):
        projected = torch.cat([self.project(f"{name}.kv_proj", x), self.project(f"{name}.gate_proj", x)], dim=1)
        if name not in self.states:
            self.states[name] = projected.new_full((self.table.numel(), 8, projected.shape[1]), torch.nan)
        ape, requests = self.weights[f"{name}.position_bias"], torch.zeros_like(positions)
        entries = dc.compress_kv(projected, ape, self.states[name], self.table, requests, positions)
        numbers = positions // self.ratio
        slots = torch.where((positions + 1) % self.ratio == 0, numbers, -1)
        norm = {"eps": EPS, "weight": self.weights[f"{name}.kv_norm.weight"]}
        store(cache, entries, slots, **norm, rope=self.rope, positions=numbers * self.ratio, **options)

    def pick(self, x, low_rank, positions):
        name = "compressor.indexer"
        self.compress(name, x, positions, dc.store_indexer_keys, self.index_keys, hadamard=True)
        q = self.project(f"{name}.q_b_proj", low_rank).bfloat16().unflatten(1, (INDEX_HEADS, 128))
        options = {"rope": self.rope, "positions": positions, "hadamard": True, "scale": (128 * INDEX_HEADS) ** -0.5}
        q, weights = dc.indexer_queries(q, self.project(f"{name}.weights_proj", x), **options)
        table = self.table[:, :2].expand(len(x), -1)
        return dc.paged_indexer_topk(
            q[:, None], self.index_keys, weights, (positions + 1) // 4, table, PICKS, physical=True
        )

    def __call__(self, x, positions, given_picks):
        """The heads' results, and the indexer's picks. `given_picks` are the ones that are attended to."""
        turn, extra, picks = {"rope": self.rope, "positions": positions}, {}, None
        low_rank = dc.norm_rope(self.project("q_a_proj", x).bfloat16(), eps=EPS, weight=self.weights["q_a_norm.weight"])
        kv = self.project("kv_proj", x).bfloat16()
        dc.store_kv(self.window, kv, positions, eps=EPS, weight=self.weights["kv_norm.weight"], **turn)
        if self.ratio:
            self.compress("compressor", x, positions, dc.store_kv, self.compressed)
            extra = {"extra_cache": self.compressed, "extra_slots": given_picks}
        if self.ratio == 4:
            picks = self.pick(x, low_rank, positions)
        elif self.ratio == 128:
            extra |= {"extra_slots": self.table.expand(len(x), -1), "extra_lengths": (positions + 1) // 128}
        q = self.project("q_b_proj", low_rank).bfloat16().unflatten(1, (HEADS, 512))
        slots = positions[:, None] - torch.arange(WINDOW, device=x.device)
        return dc.sparse_attention(q, self.window, slots, sink=self.weights["sinks"], eps=EPS, **turn, **extra), picks


@pytest.mark.parametrize("ratio", LAYER_TYPES)
@pytest.mark.parametrize(
    "chunks",
    [
        pytest.param([LENGTH], id="whole"),
        pytest.param([1, 6, 119, 3, 130, 11], id="chunks"),
        pytest.param([1] * LENGTH, id="tokens", marks=pytest.mark.no_dry_run),  # slow there, and needs no other kernel
    ],
)
def test_against_transformers(device, ratio, chunks):
    """transformers keeps its caches in fp32 here, so the difference is FP8's rounding, of about 3%.

    That rounding also swaps picks whose scores are close. So the picks are compared apart, and theirs are attended to.
    """
    weights, seen = oracle(ratio)
    block, x, positions = Block(ratio, weights, device), seen["x"].to(device), torch.arange(LENGTH, device=device)
    their_picks = seen["picks"].to(device) if ratio == 4 else positions
    parts = [slice(end - count, end) for count, end in zip(chunks, itertools.accumulate(chunks), strict=True)]
    results, picks = zip(*(block(x[part], positions[part], their_picks[part]) for part in parts), strict=True)
    errors = row_errors(torch.cat(results), seen["heads"])
    assert errors.max() < 0.08 and errors.mean() < 0.04, f"{errors.mean():.3g}, and {errors.amax(1).topk(5)}"
    if ratio == 4:
        rows = zip(torch.cat(picks).tolist(), their_picks.tolist(), strict=True)
        missed = [len(set(theirs) - set(ours)) for ours, theirs in rows]
        assert max(missed[: 4 * PICKS]) == 0 and max(missed) <= 3 and sum(missed) < LENGTH - 4 * PICKS, missed
