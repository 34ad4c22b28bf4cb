"""Tiny random checkpoints in the released formats, each with a transformers model that holds the same values."""

import json
import re
from typing import NamedTuple

import torch
import transformers
from safetensors.torch import save_file

from dsv4_cute import quantize_mxfp4, quantize_nvfp4

FORMATS = ("v4", "gpt-oss", "modelopt", "compressed-tensors")  # the last two are NVFP4, on Qwen3's layers
EXPERTS = 8  # every token takes them all, since a top-k's last pick flips on rounding
VOCABULARY = 256
SIZES = {"vocab_size": VOCABULARY, "hidden_size": 256, "num_hidden_layers": 2, "num_experts_per_tok": EXPERTS}
HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 64}
NVFP4 = {"num_bits": 4, "type": "float", "strategy": "tensor_group", "group_size": 16, "symmetric": True}
QUANTIZATION = {
    "v4": {
        "quant_method": "fp8", "activation_scheme": "dynamic", "scale_fmt": "ue8m0", "weight_block_size": [128, 128],
    },
    "gpt-oss": {"quant_method": "mxfp4"},
    "modelopt": {"quant_method": "modelopt", "quant_algo": "NVFP4", "ignore": ["lm_head", "*self_attn*", "*mlp.gate"]},
    "compressed-tensors": {
        "quant_method": "compressed-tensors", "format": "nvfp4-pack-quantized",
        "ignore": ["lm_head", "re:.*self_attn.*", "re:.*mlp.gate$"],
        "config_groups": {
            "group_0": {"targets": ["Linear"], "weights": NVFP4, "input_activations": NVFP4 | {"dynamic": "local"}},
        },
    },
}  # fmt: skip
V4_FP8 = re.compile(r"(attn\.(wq_a|wq_b|wkv|wo_a|wo_b|indexer\.wq_b)|shared_experts\.w\d)\.weight")
V4_NAMES = {  # transformers' names and the release's, replaced in this order
    "model.": "", "embed_tokens": "embed", "lm_head": "head", "hc_head.hc_": "hc_head_", "self_attn": "attn",
    "mlp": "ffn", "attn_hc.": "hc_attn_", "ffn_hc.": "hc_ffn_", "input_layernorm": "attn_norm", "sinks": "attn_sink",
    "post_attention_layernorm": "ffn_norm", "q_a_proj": "wq_a", "q_a_norm": "q_norm", "q_b_proj": "wq_b",
    "kv_proj": "wkv", "o_a_proj": "wo_a", "o_b_proj": "wo_b", "e_score_correction_bias": "bias",
    "experts.gate_proj": "experts.w1", "experts.up_proj": "experts.w3", "experts.down_proj": "experts.w2",
    "gate_proj": "wgate", "position_bias": "ape", "compressor.indexer.wq_b": "indexer.wq_b",
    "compressor.indexer.scorer": "indexer", "compressor.indexer": "indexer.compressor",
    "compressor.kv_norm": "compressor.norm",
}  # fmt: skip


class Checkpoint(NamedTuple):
    tensors: dict[str, torch.Tensor]
    config: dict
    model: torch.nn.Module  # in fp32, with exactly the values that `tensors` stand for

    def save(self, folder):
        folder.mkdir(parents=True, exist_ok=True)
        save_file(self.tensors, folder / "model.safetensors")
        (folder / "config.json").write_text(json.dumps(self.config))
        return folder

    def misnumbered(self):
        """The same `model`, but in `tensors` each expert has the down projection of the one before it."""
        tensors = {}
        for name, tensor in self.tensors.items():
            if match := re.fullmatch(r"(.*\.experts\.)(\d+)(\.(?:w2|down_proj)\..*)", name):
                name = f"{match[1]}{(int(match[2]) + 1) % EXPERTS}{match[3]}"
            tensors[name] = tensor.roll(1, 0) if ".experts.down_proj" in name else tensor  # gpt-oss's are stacked
        return self._replace(tensors=tensors)


@torch.no_grad()
def build(format, draw=None, **settings):
    """A checkpoint in one of FORMATS. `settings` replace those of transformers' config.

    `draw(name, tensor)` fills each of the model's tensors, in place of the draw that suits the servers' tests.
    """
    torch.manual_seed(0)
    config, release_config = describe(format, **settings)
    model = transformers.AutoModelForCausalLM.from_config(config, experts_implementation="eager").eval()
    convert = {"v4": _v4, "gpt-oss": _gpt_oss, "modelopt": _modelopt, "compressed-tensors": _compressed}[format]
    tensors = {}
    for name, tensor in model.state_dict().items():
        (draw or _draw)(name, tensor)
        tensors |= {key: value.contiguous().clone() for key, value in convert(name, tensor)}
    return Checkpoint(tensors, release_config, model)


def describe(format, **settings):
    """transformers' config, and the contents of config.json."""
    if format == "v4":
        family = "DeepseekV4"
        sizes = {
            "n_routed_experts": EXPERTS, "moe_intermediate_size": 256, "num_attention_heads": 4, "q_lora_rank": 128,
            "o_groups": 2, "o_lora_rank": 128, "max_position_embeddings": 4096, "mlp_layer_types": ["hash_moe", "moe"],
            "layer_types": ["sliding_attention"] * 2, "expert_dtype": "fp4", "topk_method": "noaux_tc",
        }  # fmt: skip
    elif format == "gpt-oss":  # two ranks split this intermediate size into 96 and 64
        family = "GptOss"
        sizes = HEADS | {"num_local_experts": EXPERTS, "intermediate_size": 160, "sliding_window": 16}
    else:
        family = "Qwen3Moe"
        sizes = HEADS | {"num_experts": EXPERTS, "moe_intermediate_size": 128, "norm_topk_prob": True}
    config = getattr(transformers, f"{family}Config")(**SIZES | sizes | settings)
    release = {"quantization_config": QUANTIZATION[format], "architectures": [f"{family}ForCausalLM"]}
    return config, config.to_dict() | release | {"dtype": "bfloat16"}


def _draw(name, tensor):
    """The experts reach SwiGLU's clamp and outweigh attention, whose FP8 rounding in a server would blur the logits."""
    if ".experts." in name:
        down, bias = "down" in name, name.endswith("bias")
        tensor.normal_(std=(0.2 if down else 2) if bias else (0.003 if down else 0.5))
    elif ".shared_experts." in name:  # values that stay exact where a server fuses this expert into the MXFP4 ones
        tensor.copy_(quantize_mxfp4(tensor.normal_(std=0.002 if "down" in name else 0.25)).dequantize(torch.float32))
    elif "o_a_proj" in name:  # or attention would grow with the number of heads
        tensor.mul_((1024 / tensor.shape[-1]) ** 0.5)
    elif "embed_tokens" in name:
        tensor.normal_()
    if tensor.is_floating_point():
        tensor.copy_(tensor.bfloat16())


# Each converter yields the checkpoint's tensors for one of the model's, and rounds the model's to match.


def _matrices(name, stack, names):
    """Each expert's matrices in one of transformers' stacks, as (checkpoint name, view)."""
    stem, kind = name.rsplit(".", 1)
    for expert, rows in enumerate(stack):
        parts = zip(names, rows.chunk(2), strict=False) if kind == "gate_up_proj" else [(names[2], rows)]
        yield from ((f"{stem}.{expert}.{part}", matrix) for part, matrix in parts)


def _modelopt(name, tensor):
    if ".experts." not in name:
        yield name, tensor.bfloat16()
        return
    for stem, matrix in _matrices(name, tensor, ("gate_proj", "up_proj", "down_proj")):
        rounded = quantize_nvfp4(matrix * (0.5 + torch.rand(())), "tensor")  # another global scale for each matrix
        matrix.copy_(rounded.dequantize(torch.float32))
        yield f"{stem}.weight", rounded.codes
        yield f"{stem}.weight_scale", rounded.scales
        yield f"{stem}.weight_scale_2", rounded.global_scale
        yield f"{stem}.input_scale", torch.ones(())


def _compressed(name, tensor):
    """ModelOpt's tensors under other names, with global scales that divide."""
    divisors = {"weight_scale_2": "weight_global_scale", "input_scale": "input_global_scale"}
    for key, value in _modelopt(name, tensor):
        stem, part = key.rsplit(".", 1)
        if part in divisors:
            yield f"{stem}.{divisors[part]}", 1 / value.view(1)
        else:
            yield f"{key}_packed" if value.dtype == torch.uint8 else key, value


def _gpt_oss(name, tensor):
    if not name.endswith(("gate_up_proj", "down_proj")):
        yield name, tensor.bfloat16()
        return
    rounded = quantize_mxfp4(tensor.mT)
    tensor.copy_(rounded.dequantize(torch.float32).mT)
    yield f"{name}_blocks", rounded.codes.unflatten(-1, (-1, 16))
    yield f"{name}_scales", rounded.scales.view(torch.uint8)


def _v4(name, tensor):
    if ".experts." in name:
        for stem, matrix in _matrices(name.removeprefix("model.").replace("mlp", "ffn"), tensor, ("w1", "w3", "w2")):
            rounded = quantize_mxfp4(matrix)
            matrix.copy_(rounded.dequantize(torch.float32))
            yield f"{stem}.weight", rounded.codes.view(torch.int8)
            yield f"{stem}.scale", rounded.scales
        return
    for theirs, released in V4_NAMES.items():
        name = name.replace(theirs, released)
    if V4_FP8.search(name):
        scale = (tensor.abs().max() / 448).log2().ceil().exp2()
        values = (tensor / scale).to(torch.float8_e4m3fn)
        tensor.copy_(values.float() * scale)
        yield name, values
        blocks = [size // 128 for size in tensor.shape]
        yield name.replace(".weight", ".scale"), scale.expand(blocks).to(torch.float8_e8m0fnu)
    elif name.endswith("tid2eid"):
        yield name, tensor.copy_(torch.rand(len(tensor), EXPERTS).argsort()[:, : tensor.shape[1]])
    else:
        yield name, tensor.bfloat16() if name.endswith("weight") else tensor
