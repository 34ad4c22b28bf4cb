"""Small checkpoints of random bytes in each writer's layout, with their values worked out in float64."""

import json
from dataclasses import dataclass

import torch
from safetensors.torch import save_file

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6], dtype=torch.float64)
LAYER = 1
INDEX = "model.safetensors.index.json"
V4_NAMES = ("layers.{}.ffn.experts.", ("w1", "w3", "w2"))
HF_NAMES = ("model.layers.{}.mlp.experts.", ("gate_proj", "up_proj", "down_proj"))
V4_QUANTIZATION = {
    "quant_method": "fp8",
    "activation_scheme": "dynamic",
    "fmt": "e4m3",
    "scale_fmt": "ue8m0",
    "weight_block_size": [128, 128],
}


def random_fp4(shape, format):
    """Codes, scales as their own 8-bit float type, and the values."""
    *rows, columns = shape
    codes = torch.randint(256, (*rows, columns // 2), dtype=torch.uint8)
    if format == "mxfp4":
        block, scales = (
            32,
            torch.randint(121, 125, (*rows, columns // 32), dtype=torch.uint8).view(torch.float8_e8m0fnu),
        )
    else:
        block, scales = 16, torch.randint(48, 72, (*rows, columns // 16), dtype=torch.uint8).view(torch.float8_e4m3fn)
    nibbles = torch.stack([codes & 15, codes >> 4], dim=-1).flatten(-2)
    return codes, scales, E2M1[nibbles.long()] * scales.double().repeat_interleave(block, dim=-1)


@dataclass
class Sample:
    """The tensors and config to save, and the layer that they stand for."""

    tensors: dict
    config: dict
    gate_up: torch.Tensor  # (E, 2I, H), gate first
    down: torch.Tensor
    gate_up_bias: torch.Tensor | float = 0.0
    down_bias: torch.Tensor | float = 0.0
    activation: tuple = (10.0, 1.0, 0.0)

    def save(self, folder, files=1):
        """With several files, each has a run of the tensors in name order, and there is an index."""
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "config.json").write_text(json.dumps(self.config, indent=2))
        if files == 1:
            save_file(self.tensors, folder / "model.safetensors")
            return folder
        names = sorted(self.tensors)
        homes = {name: shard_name(i * files // len(names), files) for i, name in enumerate(names)}
        for file in set(homes.values()):
            save_file({name: self.tensors[name] for name in names if homes[name] == file}, folder / file)
        (folder / INDEX).write_text(json.dumps({"metadata": {}, "weight_map": homes}, indent=2))
        return folder

    def exact(self, x, ids, weights):
        """Every expert on every row, then the chosen ones summed. An id out of range adds nothing."""
        limit, alpha, up_offset = self.activation
        gate, up = (torch.einsum("th,enh->ten", x.cpu().double(), self.gate_up) + self.gate_up_bias).chunk(2, dim=-1)
        gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
        outputs = torch.einsum("tei,ehi->teh", gate * torch.sigmoid(alpha * gate) * (up + up_offset), self.down)
        chosen = ids.cpu()[..., None] == torch.arange(len(self.down))
        return torch.einsum("tke,tk,teh->th", chosen.double(), weights.cpu().double(), outputs + self.down_bias)


def shard_name(index, files):
    return f"model-{index + 1:05}-of-{files:05}.safetensors"


def make_sample(writer, experts=4, hidden=256, intermediate=128):
    """`writer` is deepseek, modelopt, modelopt-hf or gpt-oss."""
    if writer == "gpt-oss":
        return _gpt_oss(experts, hidden, intermediate)
    prefix, names = HF_NAMES if writer == "modelopt-hf" else V4_NAMES
    tensors, matrices = {}, ([], [], [])
    for expert in range(experts):
        for name, values, shape in zip(
            names, matrices, [(intermediate, hidden)] * 2 + [(hidden, intermediate)], strict=True
        ):
            stem = f"{prefix.format(LAYER)}{expert}.{name}"
            codes, scales, exact = random_fp4(shape, "mxfp4" if writer == "deepseek" else "nvfp4")
            if writer == "deepseek":
                tensors |= {f"{stem}.weight": codes.view(torch.int8), f"{stem}.scale": scales}
            else:
                global_scale = 0.02 + 0.06 * torch.rand(())  # another for each matrix
                tensors |= {f"{stem}.weight": codes, f"{stem}.weight_scale": scales}
                tensors |= {f"{stem}.weight_scale_2": global_scale, f"{stem}.input_scale": torch.rand(())}
                exact = exact * global_scale.double()
            values.append(exact)
    config = {
        "model_type": "deepseek_v4",
        "hidden_size": hidden,
        "moe_intermediate_size": intermediate,
        "n_routed_experts": experts,
        "num_experts_per_tok": 2,
        "hidden_act": "silu",
        "swiglu_limit": 10.0,
        "expert_dtype": "fp4",
        "quantization_config": V4_QUANTIZATION | ({} if writer == "deepseek" else {"moe_quant_algo": "NVFP4"}),
    }
    gate, up, down = map(torch.stack, matrices)
    return Sample(tensors, config, torch.cat([gate, up], dim=1), down)


def _gpt_oss(experts, hidden, intermediate):
    tensors, values = {}, []
    for name, shape in (("gate_up_proj", (2 * intermediate, hidden)), ("down_proj", (hidden, intermediate))):
        stem = HF_NAMES[0].format(LAYER) + name
        codes, scales, exact = random_fp4((experts, *shape), "mxfp4")
        bias = torch.randn(experts, shape[0]).bfloat16()
        tensors |= {f"{stem}_blocks": codes.unflatten(-1, (-1, 16)), f"{stem}_scales": scales.view(torch.uint8)}
        tensors[f"{stem}_bias"] = bias
        values += [exact, bias.double()]
    gate_up, gate_up_bias = (torch.cat([rows[:, 0::2], rows[:, 1::2]], dim=1) for rows in values[:2])
    config = {
        "model_type": "gpt_oss",
        "hidden_size": hidden,
        "intermediate_size": intermediate,
        "num_local_experts": experts,
        "experts_per_token": 2,
        "hidden_act": "silu",
        "swiglu_limit": 7.0,
        "quantization_config": {"quant_method": "mxfp4"},
    }
    return Sample(tensors, config, gate_up, values[2], gate_up_bias, values[3], (7.0, 1.702, 1.0))


def random_routing(tokens, experts, device="cpu", hidden=256, top_k=2):
    x = torch.randn(tokens, hidden).bfloat16()
    ids = torch.rand(tokens, experts).argsort(dim=1)[:, :top_k]
    return x.to(device), ids.to(device), (0.25 + torch.rand(tokens, top_k)).to(device)
