"""examples/decoder_layer.py: a small random V4 against transformers, and its ranks' shares against the whole."""

import sys

import pytest
import torch

import dsv4_cute as dc
from dsv4_cute.ops.linear import reference as linear_reference
from examples import decoder_layer as example
from testkit.compare import assert_rows_close, row_errors

checkpoints = pytest.importorskip("tests.servers.checkpoints")

LAYER_TYPES = ["sliding_attention", "heavily_compressed_attention", "compressed_sparse_attention"]
PROMPT, DECODED, CAPACITY = 120, 20, 256  # the window fills, and an entry of ratio 128 closes, while decoding
# Rounding flips near picks, so every expert is picked, and every compressed entry. The picks are tested apart.
SIZES = {"index_n_heads": 32, "index_topk": 64, "max_position_embeddings": CAPACITY}
YARN = {
    "rope_type": "yarn",
    "factor": 16.0,
    "original_max_position_embeddings": 65536,
    "beta_fast": 32.0,
    "beta_slow": 1.0,
}


def save_checkpoint(folder, layer_types, **sizes):
    routing = ["hash_moe", "moe", "moe"][-len(layer_types) :]
    layers = {"num_hidden_layers": len(layer_types), "layer_types": layer_types, "mlp_layer_types": routing}
    checkpoint = checkpoints.build("v4", **SIZES, **layers, **sizes, rope_parameters=YARN, draw=draw)
    return checkpoint, checkpoint.save(folder)


def draw(name, tensor):
    """Every part matters: norms and gates are far from 1 and 0, and each product keeps the size of its input."""
    if name.endswith(("norm.weight", "scale")):
        tensor.uniform_(0.5, 1.5)
    elif tensor.is_floating_point():
        is_matrix = tensor.dim() > 1 and not name.endswith(("embed_tokens.weight", "position_bias"))
        tensor.normal_(std=tensor.shape[-1] ** -0.5 if is_matrix else 1).copy_(tensor.bfloat16())


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """The checkpoint and its folder, two requests' tokens, and transformers' logits for them in fp32."""
    checkpoint, folder = save_checkpoint(tmp_path_factory.mktemp("v4"), LAYER_TYPES, num_attention_heads=8)
    token_ids = torch.randint(checkpoints.VOCABULARY, (2, PROMPT + DECODED))
    with torch.no_grad():
        return checkpoint, folder, token_ids, checkpoint.model(token_ids, use_cache=False).logits


def generate(checkpoint, layers, token_ids, chunks):
    """The logits of every position, with the tokens fed in `chunks`."""
    device, batch = token_ids.device, len(token_ids)
    names = "embed.weight", "hc_head_fn", "hc_head_scale", "hc_head_base", "norm.weight", "head.weight"
    embed, *last_mix, head = (checkpoint.tensors[name].to(device) for name in names)
    caches, logits = [example.Cache(batch, CAPACITY, layer.ratio, device) for layer in layers], []
    positions = torch.arange(token_ids.shape[1], device=device).expand(batch, -1)
    for ids, places in zip(token_ids.split(chunks, dim=1), positions.split(chunks, dim=1), strict=True):
        residual = example.first_residual(embed[ids.flatten()])
        for layer, cache in zip(layers, caches, strict=True):
            residual = layer(residual, example.Step(ids, places, CAPACITY, layer.ratio), cache)
        z = dc.mhc_head(dc.mhc_post(*residual), *last_mix)
        logits.append((z.float() @ head.float().T).unflatten(0, ids.shape))
    return torch.cat(logits, dim=1)


def logit_errors(model, device, chunks):
    checkpoint, folder, token_ids, expected = model
    layers = [example.load_layer(folder, index, device) for index in range(len(LAYER_TYPES))]
    assert [layer.ratio for layer in layers] == [0, 128, 4]
    return row_errors(generate(checkpoint, layers, token_ids.to(device), chunks), expected)


def test_a_prompt_and_decoded_tokens_agree_with_transformers(device, model):
    errors = logit_errors(model, device, [PROMPT] + [1] * DECODED)
    assert errors.mean() < 0.06 and errors.max() < 0.11, f"{errors.mean():.3g}, and at worst {errors.max():.3g}"


def test_most_of_the_error_is_the_rounding_of_rows_to_fp8(model, monkeypatch):
    """transformers leaves that out, and also the FP8 of the caches and the bf16 between steps, which cause the rest."""
    monkeypatch.setattr(linear_reference, "quantize_fp8", lambda x, **_: x)
    monkeypatch.setattr(linear_reference, "dequantize", lambda x, dtype: x.to(dtype))
    errors = logit_errors(model, "cpu", [PROMPT, DECODED])
    assert errors.mean() < 0.02 and errors.max() < 0.05, f"{errors.mean():.3g}, and at worst {errors.max():.3g}"


def test_eight_ranks_sum_to_the_whole_layer(device, tmp_path):
    sizes = {"num_attention_heads": 64, "o_groups": 8, "moe_intermediate_size": 1024, "hidden_size": 128}
    folder = save_checkpoint(tmp_path, LAYER_TYPES[2:], **sizes, n_routed_experts=2, num_experts_per_tok=2)[1]
    x, positions = torch.randn(9, 128, device=device).bfloat16(), torch.arange(9, device=device)[None]
    step = example.Step(positions, positions, CAPACITY, 4)

    def blocks(rank, ranks):
        layer = example.load_layer(folder, 0, device, rank, ranks)
        attended = layer.attend(x, step, example.Cache(1, CAPACITY, 4, device))
        return torch.stack([attended, layer.feed_forward(x, step)]).float()

    assert_rows_close(sum(blocks(rank, 8) for rank in range(8)), blocks(0, 1), 1e-2)


def test_the_command_runs(model, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["decoder_layer.py", str(model[1]), "--device", "cpu"])
    example.main()
    assert "ratio 4: streams of shape (1, 4, 256)" in capsys.readouterr().out
