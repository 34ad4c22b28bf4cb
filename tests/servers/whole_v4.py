"""A small V4 with every kind of layer, and a load for it that has each kind of step."""

from typing import NamedTuple

import torch

from testkit.compare import row_errors
from testkit.vllm_engine import logits_of
from tests.servers import checkpoints, oracle

# Ratios 0, 4, 128 and 4 again, since layers of one kind share what they derive from a step's metadata.
LAYERS = ["sliding_attention", "compressed_sparse_attention", "heavily_compressed_attention"]
LAYERS.append(LAYERS[1])
YARN = {"rope_type": "yarn", "factor": 16.0, "original_max_position_embeddings": 256}
PAGE = 256  # tokens in a block of vLLM's prefix cache
STEPS = 6


def build(picks, **sizes):
    layers = {"num_hidden_layers": 4, "layer_types": LAYERS, "mlp_layer_types": ["hash_moe", "moe", "moe", "moe"]}
    heads = {"num_attention_heads": 8, "index_n_heads": 32, "index_topk": picks, "moe_intermediate_size": 128}
    return checkpoints.build("v4", _draw, **layers | heads | sizes, rope_parameters=YARN)


def _draw(name, tensor):
    """Every part matters. The few entries of ratio 128 are large, or they would vanish beside the window."""
    if name.endswith(("norm.weight", "scale")):
        tensor.uniform_(0.5, 1.5).mul_(2 if name.endswith(".2.self_attn.compressor.kv_norm.weight") else 1)
    elif tensor.is_floating_point():
        is_matrix = tensor.dim() > 1 and not name.endswith(("embed_tokens.weight", "position_bias"))
        gain = 0.5 if name.endswith(("down_proj", "down_proj.weight", "o_b_proj.weight")) else 1
        tensor.normal_(std=gain * tensor.shape[-1] ** -0.5 if is_matrix else 1)
    if tensor.is_floating_point():
        tensor.copy_(tensor.bfloat16())


def with_draft_layer(checkpoint):
    """A layer for multi-token prediction, from the model's own tensors. transformers has none to compare it with."""
    tensors, hidden = checkpoint.tensors, checkpoint.config["hidden_size"]
    draft = {name: tensors[name] for name in ("hc_head_fn", "hc_head_scale", "hc_head_base", "norm.weight")}
    draft |= dict.fromkeys(("enorm.weight", "hnorm.weight"), tensors["norm.weight"])
    for name, tensor in tensors.items():
        if name.startswith("layers.1.ffn.") or (name.startswith("layers.0.") and ".ffn." not in name):
            draft[name.split(".", 2)[2]] = tensor
    for projection, layer in ("e_proj", 0), ("h_proj", 1):
        draft |= {f"{projection}.{part}": tensors[f"layers.{layer}.attn.wo_b.{part}"] for part in ("weight", "scale")}
    assert draft["e_proj.weight"].shape == (hidden, hidden)
    added = {f"mtp.0.{name}": tensor.clone() for name, tensor in draft.items()}
    return checkpoint._replace(tensors=tensors | added, config=checkpoint.config | {"num_nextn_predict_layers": 1})


class Scored(NamedTuple):
    tokens: list[int]
    scores: list[list[float]]  # the whole vocabulary's, after each of the last so many tokens
    cached: int  # tokens that came from the prefix cache


def serve(llm, longest):
    """The last two results are those of the longest prompt, and of one that begins as it did."""
    # The short ones decode while the longest is fed in chunks, and the second closes an entry of ratio 128 meanwhile.
    *together, ending = oracle.prompts((3, 125, longest, 9))
    mixed = score(llm, together, prompt_logprobs=-1)
    cached = score(llm, [together[-1][: longest // PAGE * PAGE + 10] + ending])
    # A graph for four decodes these. Its spare row has the first's number, and a position that the first still needs.
    padded = score(llm, oracle.prompts((5, 2, 2)))
    without_entries = score(llm, [ending[:2]], steps=1)
    return padded + without_entries + mixed + cached


def score(llm, prompts, steps=STEPS, **options):
    from vllm import SamplingParams

    def scored(result):
        (output,) = result.outputs
        output.logprobs = [*list(result.prompt_logprobs or [])[1:], *output.logprobs]
        return Scored([*result.prompt_token_ids, *output.token_ids[:-1]], logits_of(output), result.num_cached_tokens)

    greedy = SamplingParams(max_tokens=steps, temperature=0, ignore_eos=True, detokenize=False, logprobs=-1, **options)
    return list(map(scored, llm.generate([{"prompt_token_ids": each} for each in prompts], greedy, use_tqdm=False)))


@torch.no_grad()
def errors(model, served):
    """For each request, the relative error of each row of scores."""

    def centred(rows):
        return rows - rows.mean(1, keepdim=True)

    def exact(tokens, rows):
        return model(torch.tensor([tokens], device=model.device), use_cache=False).logits[0, -rows:].cpu()

    model.to("cuda" if torch.cuda.is_available() else "cpu")
    return [row_errors(centred(torch.tensor(got)), centred(exact(tokens, len(got)))) for tokens, got, _ in served]
