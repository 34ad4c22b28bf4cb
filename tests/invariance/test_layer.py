"""The example's whole layer gives a prompt the same bits whole, in chunks, token by token, and beside others."""

import pytest
import torch

from dsv4_cute import jit
from examples import decoder_layer as example
from testkit.inputs import normal, random_experts
from testkit.layer import MODELS, Model, random_layer
from tests.support.token_cases import bytes_by_row, small


def feed(layer, embeddings, chunks, capacity):
    """Each token's results as bytes, (requests, tokens, bytes)."""
    (batch, tokens, _), device = embeddings.shape, embeddings.device
    cache, results = example.Cache(batch, capacity, layer.ratio, device), []
    positions = torch.arange(tokens, device=device).expand(batch, -1)
    for rows, places in zip(embeddings.split(chunks, dim=1), positions.split(chunks, dim=1), strict=True):
        step = example.Step(places, places, capacity, layer.ratio)
        residual = layer(example.first_residual(rows.flatten(0, 1)), step, cache)
        results.append(bytes_by_row(residual).unflatten(0, places.shape))
    assert residual.y.isfinite().all()
    return torch.cat(results, dim=1)


def assert_same_tokens(actual, expected):
    differing = (actual != expected).any(dim=1)
    assert not differing.any(), f"{int(differing.sum())} tokens differ, from {differing.nonzero()[:8, 0].tolist()}"


def check_layer(ratio, mode, device):
    # So few picks that the indexer must choose, and on a GPU enough for two of attention's tiles.
    model = small(device, Model(128, 64, 128, 6, 1024, 2), MODELS["flash"]._replace(experts=16, picks=80))
    experts = random_experts(mode, model.experts, model.hidden, model.intermediate // 8, device)[0]
    layer = random_layer(model, experts, ratio)
    requests, tokens = small(device, (2, 130 if ratio == 128 else 18), (16, 512))
    embeddings, own = normal(requests, tokens, model.hidden, device=device), slice(requests - 1, requests)

    whole = feed(layer, embeddings[own], [tokens], 512)[0]
    assert_same_tokens(feed(layer, embeddings, [tokens], 768)[-1], whole)
    assert_same_tokens(feed(layer, embeddings[own], [1, 3, tokens - 7, 1, 2], 1024)[0], whole)
    if device.type != "cpu":  # the dry run takes too long over so many calls, which need no other kernels
        chunks = [tokens] if device.type == "meta" else [1] * tokens
        assert_same_tokens(feed(layer, embeddings[own], chunks, 512)[0], whole)


@pytest.mark.parametrize(("ratio", "mode"), [(0, "mxfp4-fp8-fast"), (4, "mxfp4"), (128, "mxfp4-fp8")])
def test_a_prompt_however_it_is_fed(device, ratio, mode):
    check_layer(ratio, mode, device)


def test_a_prompt_on_the_portable_kernels(cuda):
    with jit.portable_kernels():
        check_layer(4, "mxfp4-fp8", cuda)
