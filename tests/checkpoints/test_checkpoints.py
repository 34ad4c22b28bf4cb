"""`load_experts` on each format, against the values that were written."""

import itertools
import json
import random

import pytest
import torch
from safetensors.torch import save_file

from dsv4_cute import SwiGLU, load_experts, run_moe
from dsv4_cute.checkpoints.config import Config, ModelShapes, read_model_shapes
from testkit.compare import assert_rows_close
from tests.support.checkpoints import HF_NAMES, INDEX, LAYER, Sample, make_sample, random_routing, shard_name
from tests.support.constant_expert import HIDDEN, V4_LIMITED, constant_sample, run_on_ones

WRITERS = ["deepseek", "modelopt", "modelopt-hf", "gpt-oss"]


def assert_holds(experts, gate_up, down):
    for packed, exact in ((experts.gate_up, gate_up), (experts.down, down)):
        torch.testing.assert_close(packed.dequantize(torch.float32).cpu().double(), exact, rtol=3e-7, atol=0)


@pytest.mark.parametrize("files", [1, 3])
@pytest.mark.parametrize("writer", WRITERS)
def test_loads_the_written_values(writer, files, device, tmp_path):
    sample = make_sample(writer)
    experts = load_experts(sample.save(tmp_path, files), LAYER, device=device)
    assert_holds(experts, sample.gate_up, sample.down)
    x, ids, weights = random_routing(9, 4, device)
    assert_rows_close(run_moe(x, experts, ids, weights), sample.exact(x, ids, weights), 1e-2)


@pytest.mark.parametrize("scheme", ["NVFP4", "NVFP4A16", "MXFP4A16"])
def test_files_written_by_compressed_tensors(scheme, tmp_path):
    library = pytest.importorskip("compressed_tensors")
    from compressed_tensors import quantization
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    shapes = {"gate_proj": (256, 128), "up_proj": (256, 128), "down_proj": (128, 256)}
    model = torch.nn.ModuleList(
        torch.nn.ModuleDict({name: torch.nn.Linear(*shape, bias=False) for name, shape in shapes.items()})
        for _ in range(2)
    )
    quantization.apply_quantization_config(model, quantization.QuantizationConfig(config_groups={scheme: ["Linear"]}))
    values = {name: [] for name in shapes}
    for expert in model:
        for (name, linear), size in zip(expert.items(), (1.0, 7.0, 0.1), strict=True):
            weight, settings, global_scale = linear.weight.data.mul_(size), linear.quantization_scheme.weights, None
            if hasattr(linear, "weight_global_scale"):
                global_scale = linear.weight_global_scale.data = generate_gparam(weight.min(), weight.max())
            blocks = weight.unflatten(1, (-1, settings.group_size))
            scales, zeros = calculate_qparams(blocks.amin(-1), blocks.amax(-1), settings, global_scale)
            linear.weight_scale.data = scales
            values[name].append(quantization.fake_quantize(weight, scales, zeros, settings, global_scale=global_scale))
    compressor = library.ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)

    config = make_sample("deepseek", experts=2).config
    del config["quantization_config"], config["expert_dtype"]
    gate, up, down = (torch.stack(matrices).double() for matrices in values.values())
    sample = Sample(model.state_dict(prefix=HF_NAMES[0].format(LAYER)), config, torch.cat([gate, up], dim=1), down)
    compressor.update_config(str(sample.save(tmp_path)))
    assert_holds(load_experts(tmp_path, LAYER, device="cpu"), sample.gate_up, sample.down)
    assert read_model_shapes(Config(tmp_path)).formats == (scheme[:5].lower(),)


def test_gpt_oss_equals_the_transformers_module(tmp_path):
    pytest.importorskip("transformers")
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors
    from transformers.models.gpt_oss.modeling_gpt_oss import GptOssConfig, GptOssExperts

    sample = make_sample("gpt-oss")
    module = GptOssExperts(GptOssConfig(**sample.config, experts_implementation="eager"))
    for name in ("gate_up_proj", "down_proj"):
        blocks, scales, bias = (
            sample.tensors[f"{HF_NAMES[0].format(LAYER)}{name}_{part}"] for part in ("blocks", "scales", "bias")
        )
        getattr(module, name).data = convert_moe_packed_tensors(blocks, scales).float()
        getattr(module, f"{name}_bias").data = bias.float()
    x, ids, weights = random_routing(9, 4)
    experts = load_experts(sample.save(tmp_path), LAYER, device="cpu")
    assert_rows_close(run_moe(x, experts, ids, weights), module(x.float(), ids, weights).detach(), 1e-2)


@pytest.mark.parametrize("scale_type", [torch.uint8, torch.float8_e8m0fnu], ids=str)
@pytest.mark.parametrize("scales", ["scale", "weight_scale", "weight_scale_inv"])
def test_mxfp4_scales_by_each_name(scales, scale_type, device, tmp_path):
    sample = constant_sample(scales, model_type="deepseek_v4")
    sample.tensors |= {name: raw.view(scale_type) for name, raw in sample.tensors.items() if name.endswith(scales)}
    y = run_on_ones(load_experts(sample.save(tmp_path), LAYER, device=device))
    assert_rows_close(y, torch.full((1, HIDDEN), V4_LIMITED), 4e-3)


def test_gate_and_up_keep_their_own_global_scales(tmp_path):
    sample = make_sample("modelopt", experts=1)
    for name, tensor in sample.tensors.items():
        ones = {"weight": 0x22, "weight_scale": 0x38}.get(name.rpartition(".")[2])
        if ones:
            tensor.view(torch.uint8).fill_(ones)
    for matrix, scale in (("w1", 1 / 256), ("w3", 1 / 64), ("w2", 1 / 128)):
        sample.tensors[f"layers.1.ffn.experts.0.{matrix}.weight_scale_2"].fill_(scale)
    experts = load_experts(sample.save(tmp_path), LAYER, device="cpu")
    y = run_moe(torch.ones(1, 256).bfloat16(), experts, torch.zeros(1, 1, dtype=torch.int32), torch.ones(1, 1))
    assert_rows_close(y, torch.full((1, 256), 2.9242), 4e-3)


@pytest.mark.parametrize(
    ("writer", "compute", "intermediate", "sizes"),
    [
        ("modelopt", "bf16", 96, [32, 32, 16, 16]),
        ("deepseek", "bf16", 160, [64, 32, 32, 32]),
        ("gpt-oss", "bf16", 288, [96, 64, 64, 64]),
        ("gpt-oss", "fp8", 448, [256, 128, 64]),
    ],
)
def test_shards_sum_to_the_layer(writer, compute, intermediate, sizes, tmp_path):
    sample = make_sample(writer, intermediate=intermediate)
    folder = sample.save(tmp_path)
    x, ids, weights = random_routing(9, 4)
    total = 0
    for rank, columns in enumerate(torch.arange(intermediate).split(sizes)):
        experts = load_experts(folder, LAYER, device="cpu", compute=compute, shard=(rank, len(sizes)))
        assert_holds(
            experts, sample.gate_up[:, torch.cat([columns, intermediate + columns])], sample.down[..., columns]
        )
        total += run_moe(x, experts, ids, weights).double()
    whole = run_moe(x, load_experts(folder, LAYER, device="cpu", compute=compute), ids, weights)
    assert_rows_close(total, whole if compute == "fp8" else sample.exact(x, ids, weights), 1e-2)


def test_separate_biases_are_added_once(tmp_path):
    sample = make_sample("modelopt")
    biases = {"w1": torch.randn(4, 128), "w3": torch.randn(4, 128), "w2": 30 * torch.randn(4, 256)}
    sample.tensors |= {f"layers.1.ffn.experts.{e}.{name}.bias": biases[name][e] for name in biases for e in range(4)}
    sample.gate_up_bias, sample.down_bias = torch.cat([biases["w1"], biases["w3"]], dim=1), biases["w2"]
    x, ids, weights = random_routing(9, 4)
    shards = [load_experts(sample.save(tmp_path), LAYER, device="cpu", shard=(rank, 2)) for rank in range(2)]
    total = sum(run_moe(x, shard, ids, weights).double() for shard in shards)
    assert_rows_close(total, sample.exact(x, ids, weights), 1e-2)


@pytest.mark.parametrize("writer", ["deepseek", "gpt-oss"])
@pytest.mark.parametrize("chosen", [[3, 0], range(1, 3), torch.tensor([2, 2])], ids=str)
def test_chosen_experts_come_in_the_order_given(writer, chosen, tmp_path):
    sample = make_sample(writer)
    experts = load_experts(sample.save(tmp_path), LAYER, device="cpu", experts=chosen)
    rows = [int(expert) for expert in chosen]
    assert_holds(experts, sample.gate_up[rows], sample.down[rows])


def test_other_ranks_files_are_not_needed(tmp_path):
    sample = make_sample("deepseek")
    folder = sample.save(tmp_path, files=4)
    for other in (0, 1, 3):
        (folder / shard_name(other, 4)).unlink()
    assert_holds(load_experts(folder, LAYER, device="cpu", experts=[2]), sample.gate_up[2:3], sample.down[2:3])


@pytest.mark.parametrize("writer", ["deepseek", "gpt-oss"])
def test_host_memory_stays_near_one_expert(writer, tmp_path, monkeypatch):
    """With the packer left out, since on the CPU its result is host memory too."""
    sample = make_sample(writer, experts=32)
    folder = sample.save(tmp_path)
    one_expert = sum(tensor.nbytes for tensor in sample.tensors.values()) / 32
    monkeypatch.setattr("dsv4_cute.checkpoints.load.pack_experts", lambda pieces, *_, **__: sum(1 for _ in pieces))
    monkeypatch.setattr("dsv4_cute.checkpoints.load.Experts", lambda *fields: fields[:2])
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        assert load_experts(folder, LAYER, device="cpu") == (32, 32)
    events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    changes = [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]
    mapping = (folder / "model.safetensors").stat().st_size  # page cache, which torch reports as an allocation
    peak = max(itertools.accumulate(change for change in changes if abs(change) != mapping))
    assert one_expert / 2 < peak < 2 * one_expert


def test_other_layers_and_draft_layers_are_left_alone(tmp_path):
    sample, other = make_sample("deepseek"), make_sample("modelopt")
    for stem in ("layers.11.", "layers.0.", "mtp.1.", "mtp.layers.1."):
        sample.tensors |= {name.replace("layers.1.", stem): tensor.clone() for name, tensor in other.tensors.items()}
    sample.tensors["layers.1.ffn.shared_experts.w1.weight"] = torch.zeros(128, 256)
    folder = sample.save(tmp_path)
    assert_holds(load_experts(folder, 1, device="cpu"), sample.gate_up, sample.down)
    assert_holds(load_experts(folder, 11, device="cpu"), other.gate_up, other.down)


def test_every_way_to_name_the_files(tmp_path):
    sample = make_sample("deepseek")
    single, sharded, unindexed = (sample.save(tmp_path / name, n) for name, n in (("a", 1), ("b", 3), ("c", 3)))
    (unindexed / INDEX).unlink()
    (unindexed / f"._{shard_name(0, 3)}").write_bytes(b"left by macOS")
    for path in (str(single), single / "model.safetensors", sharded / INDEX, unindexed):
        assert_holds(load_experts(path, LAYER, device="cpu"), sample.gate_up, sample.down)


@pytest.mark.parametrize("writer", ["deepseek", "gpt-oss"])
def test_a_bare_file_with_torchs_4_bit_type(writer, tmp_path):
    sample = make_sample(writer)
    tensors = {
        name: tensor.view(torch.float4_e2m1fn_x2) if name.endswith(("weight", "blocks")) else tensor
        for name, tensor in sample.tensors.items()
    }
    save_file(tensors, tmp_path / "experts.safetensors")
    experts = load_experts(tmp_path / "experts.safetensors", LAYER, device="cpu", swiglu=SwiGLU(3.0))
    assert_holds(experts, sample.gate_up, sample.down)
    assert experts.swiglu == SwiGLU(3.0)


@pytest.mark.parametrize(
    ("config", "swiglu"),
    [
        ({"model_type": "deepseek_v4"}, SwiGLU(10.0)),
        ({"model_type": "deepseek_v4", "swiglu_limit": 4}, SwiGLU(4.0)),
        ({"model_type": "deepseek_v4", "swiglu_limit": 0}, SwiGLU()),
        ({"model_type": "deepseek_v4", "swiglu_limit": None}, SwiGLU()),
        ({"model_type": "gpt_oss"}, SwiGLU(7.0, 1.702, 1.0)),
        ({"model_type": "qwen3_moe", "hidden_act": "silu"}, SwiGLU()),
        ({"model_type": "other", "text_config": {"swiglu_limit": 5, "swiglu_alpha": 2}}, SwiGLU(5.0, 2.0, 1.0)),
    ],
)
def test_activation_comes_from_the_config(config, swiglu, tmp_path):
    sample = make_sample("deepseek", experts=1)
    sample.config = config
    assert load_experts(sample.save(tmp_path), LAYER, device="cpu").swiglu == swiglu
    assert load_experts(tmp_path, LAYER, device="cpu", swiglu=SwiGLU(1.0)).swiglu == SwiGLU(1.0)


def shuffled(value):
    if not isinstance(value, dict):
        return value
    return {key: shuffled(value[key]) for key in random.Random(0).sample(list(value), len(value))}


REWRITES = {
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "reordered": lambda text: json.dumps(shuffled(json.loads(text))).encode(),
    "unknown keys": lambda text: json.dumps({"né": [1, {}], **json.loads(text)}, ensure_ascii=False).encode(),
}


@pytest.mark.parametrize("rewrite", REWRITES)
def test_json_as_other_tools_save_it(rewrite, tmp_path):
    sample = make_sample("modelopt")
    sample.config["swiglu_limit"] = 6.5
    folder = sample.save(tmp_path, files=3)
    shapes = read_model_shapes(Config(folder))
    for file in folder.glob("*.json"):
        file.write_bytes(REWRITES[rewrite](file.read_text()))
    experts = load_experts(folder, LAYER, device="cpu")
    assert_holds(experts, sample.gate_up, sample.down)
    assert experts.swiglu == SwiGLU(6.5)
    assert read_model_shapes(Config(folder)) == shapes


@pytest.mark.parametrize(("files", "entry"), [(3, "."), (1, "."), (1, "model.safetensors")])
def test_through_the_links_of_a_hugging_face_cache(files, entry, tmp_path):
    sample = make_sample("deepseek")
    sample.config["swiglu_limit"] = 6.5
    snapshot = sample.save(tmp_path / "snapshots" / "0123abcd", files)
    (tmp_path / "blobs").mkdir()
    for number, file in enumerate(list(snapshot.iterdir())):
        file.rename(tmp_path / "blobs" / f"{number:064x}")
        file.symlink_to(f"../../blobs/{number:064x}")
    experts = load_experts(snapshot / entry, LAYER, device="cpu")
    assert_holds(experts, sample.gate_up, sample.down)
    assert experts.swiglu == SwiGLU(6.5)


@pytest.mark.parametrize(
    ("writer", "format", "bias"),
    [("deepseek", "mxfp4", False), ("modelopt", "nvfp4", False), ("gpt-oss", "mxfp4", True)],
)
def test_model_shapes_need_only_the_config(writer, format, bias, tmp_path):
    config = make_sample(writer).config | {"vocab_size": 1000, "hc_mult": 4, "index_n_heads": 64}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert read_model_shapes(Config(tmp_path)) == ModelShapes((format,), 256, 128, 4, 2, bias, 1000, 4, 64, None)
