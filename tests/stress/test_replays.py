"""A chain of all our operations, each reading what the one before has just written, replayed 10,000 times.

The inputs change with each replay, so a kernel that runs ahead of its predecessor finds the previous replay's values.
"""

import copy

import pytest
import torch

import dsv4_cute as dc
from examples import decoder_layer as example
from testkit import layer
from testkit.gemm import pack, random_fp4
from testkit.indexer import cache_of
from testkit.inputs import V4, integers, mhc_parameters, normal, random_experts, whole_keys
from tests.stress.trial import as_bytes
from tests.support.graphs import capture

HIDDEN, EXPERTS, PAGES, VOCABULARY = 1024, 4, 100, 9000
VARIANTS = 3


class Model:
    """Not a real layer: ids, weights, slots and lengths too come straight from our kernels."""

    def __init__(self, mode, tokens, device):
        self.experts = random_experts(mode, EXPERTS, HIDDEN, 1024, device)[0]
        self.mhc = mhc_parameters(HIDDEN, device)
        self.to_queries = pack("nvfp4", random_fp4("nvfp4", (2 * 64 * 128, HIDDEN), device))
        self.to_keys = pack("nvfp4", random_fp4("nvfp4", (128, HIDDEN), device))
        self.router, self.to_weights, self.head = (
            dc.quantize_fp8_weight(normal(outputs, HIDDEN, device=device)) for outputs in (EXPERTS + 2, 64, VOCABULARY)
        )
        self.keys = whole_keys(PAGES * 64, device)
        self.cache = cache_of(self.keys)
        self.table = integers(0, PAGES - 1, tokens, PAGES, device=device)
        self.slots = torch.rand(PAGES * 64, device=device).argsort()[:tokens].int()
        self.inputs = normal(VARIANTS, tokens, 4, HIDDEN, device=device)

    def step(self, X, after=lambda result: result):
        """Every result as one vector of bytes. `after` is called on each."""
        results, tokens, cache = [], len(X), self.cache.clone()

        def run(operation, *arguments, **options):
            results.append(after(operation(*arguments, **options)))
            return results[-1]

        z, post, comb = run(dc.mhc_pre, X, *self.mhc)
        ids = run(dc.topk_indices, run(dc.fp8_gemv, z, self.router, out_dtype=torch.float32), 4, sorted=True)
        y = run(dc.run_moe, z, self.experts, ids, post)
        y = run(dc.run_moe, y, self.experts, ids, post)
        X = run(dc.mhc_post, y, X, post, comb)
        rows = run(dc.mhc_rmsnorm_quantize_nvfp4, X, post, self.mhc[3])
        q = run(dc.run_grouped_gemm, rows, self.to_queries, swiglu=V4).view(tokens, 64, 128)
        weights = run(dc.fp8_gemv, y, self.to_weights, out_dtype=torch.float32)
        lengths = run(dc.topk_indices, run(dc.fp8_gemv, y, self.head, out_dtype=torch.float32), 1)
        run(dc.indexer_topk, q, self.keys, weights, 512, ends=lengths[:, 0], sorted=True)
        after(dc.store_indexer_keys(cache, run(dc.run_grouped_gemm, z, self.to_keys), self.slots))
        run(dc.paged_indexer_topk, q[:, None], cache, weights, lengths, self.table, 512, physical=True)
        return as_bytes((*results, cache))

    def one_at_a_time(self):
        def settle(result):
            torch.cuda._sleep(1)  # a plain kernel: it starts after its predecessor, and ends before its successor
            return result

        return torch.stack([self.step(X, settle) for X in self.inputs])


class Layers:
    """The example's layers of ratios 4 and 128, and what it leaves out. Each request's first token closes an entry."""

    def __init__(self, requests, tokens, device):
        sizes = layer.Model(HIDDEN, 128, 256, 8, 2048, 20)
        self.experts = random_experts("mxfp4-fp8-fast", sizes.experts, HIDDEN, 256, device)[0]
        positions = torch.arange(127 + tokens, device=device).expand(requests, -1).tensor_split([127], dim=1)
        prompt, self.layers = example.first_residual(normal(requests * 127, HIDDEN, device=device)), []
        for ratio in 4, 128:
            block, cache = layer.random_layer(sizes, self.experts, ratio), example.Cache(requests, 256, ratio, device)
            prefill, step = (example.Step(each, each, 256, ratio) for each in positions)
            block(prompt, prefill, cache)
            self.layers.append((block, step, cache))
        fn, scale, base, weight = mhc_parameters(HIDDEN, device)
        self.last_mix = fn[:4], scale[:1], base[:4], weight
        self.counts = torch.full((sizes.experts,), requests * tokens, device=device)
        self.inputs = normal(VARIANTS, requests * tokens, HIDDEN, device=device)

    def step(self, embeddings):
        residual = example.first_residual(embeddings)
        for block, step, cache in self.layers:
            own = copy.copy(cache)  # two streams must not write to one cache
            vars(own).update({name: pages.clone() for name, pages in vars(cache).items()})
            residual = block(residual, step, own)
        z = dc.mhc_head(dc.mhc_post(*residual), *self.last_mix)
        return as_bytes((*residual, dc.run_moe_masked(z.expand(len(self.counts), -1, -1), self.experts, self.counts)))


class Replays:
    """A graph that takes the next input, runs the model, and counts the replays whose bits are right."""

    def __init__(self, model, expected):
        self.turn, self.right = (expected.new_zeros(1, dtype=torch.int64) for _ in range(2))

        def advance():
            variant = self.turn % VARIANTS
            self.right += (model.step(model.inputs[variant][0]) == expected[variant][0]).all()
            self.turn += 1

        self.replay, _ = capture(advance)
        self.right.zero_()


def bytes_in_use():
    torch.cuda.synchronize()
    return torch.cuda.memory_allocated(), torch.cuda.memory_reserved()


@pytest.mark.parametrize(
    ("mode", "tokens", "count"),
    [("mxfp4-fp8", 2, 10_000), ("nvfp4", 3, 1000), ("mxfp4-fp8", 20, 400), ("nvfp4", 140, 200)],
)
def test_replays_on_two_streams_of_a_busy_gpu(cuda, mode, tokens, count):
    model = Model(mode, tokens, cuda)
    assert_replays_agree(model, model.one_at_a_time(), count)


@pytest.mark.parametrize(("requests", "tokens", "count"), [(3, 1, 1000), (2, 70, 300)])
def test_decoder_layers_on_two_streams_of_a_busy_gpu(cuda, requests, tokens, count, monkeypatch):
    # Our product in place of cuBLAS's, whose one workspace both graphs would share. All else is in the default mode.
    monkeypatch.setattr(example, "is_batch_invariant", lambda: True)
    model = Layers(requests, tokens, cuda)
    assert_replays_agree(model, torch.stack([model.step(embeddings) for embeddings in model.inputs]), count)


def assert_replays_agree(model, expected, count):
    assert (expected[0] != expected[1]).any()
    graphs, (*streams, other) = [Replays(model, expected) for _ in range(2)], [torch.cuda.Stream() for _ in range(3)]
    square, product = normal(2, 4096, 4096, device=expected.device)

    def keep_busy():  # takes every SM, and gives them back a few at a time
        with torch.cuda.stream(other):
            torch.mm(square, square, out=product)

    torch.cuda.synchronize()
    keep_busy()
    before = bytes_in_use()
    for turn in range(count):
        # The first half has the GPU to itself, where kernels overlap their predecessors most.
        crowded = turn >= count // 2
        if crowded and turn % 20 == 0:
            keep_busy()
        with torch.cuda.stream(streams[turn % 2 * crowded]):
            graphs[turn % 2 * crowded].replay()
    assert bytes_in_use() == before
    assert int(graphs[0].right + graphs[1].right) == count


def test_eager_calls_keep_no_memory(cuda):
    model = Model("mxfp4-fp8", 2, cuda)
    expected, right = model.one_at_a_time(), torch.zeros((), dtype=torch.int64, device=cuda)
    before = bytes_in_use()[0]
    for turn in range(2 * VARIANTS):
        right += (model.step(model.inputs[turn % VARIANTS]) == expected[turn % VARIANTS]).all()
    assert bytes_in_use()[0] == before
    assert int(right) == 2 * VARIANTS
