"""A bad checkpoint or argument gets a message that names the file, the tensor and the cause."""

import json
import math

import pytest
import torch

from dsv4_cute import load_experts
from tests.support.checkpoints import INDEX, LAYER, make_sample, shard_name

LFS_POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 3567890123\n"
STEM = "layers.1.ffn.experts.2."
STACKED = "model.layers.1.mlp.experts."


def assert_refused(path, *words, error=ValueError, layer=LAYER, **options):
    with pytest.raises(error) as raised:
        load_experts(path, layer, device="cpu", **options)
    for word in words:
        assert str(word) in str(raised.value)


def relink(file):
    file.unlink()
    file.symlink_to("../../blobs/gone")


@pytest.mark.parametrize(
    ("damage", "error", "cause"),
    [
        (lambda file: file.unlink(), FileNotFoundError, "is missing"),
        (relink, FileNotFoundError, "links to ../../blobs/gone"),
        (lambda file: file.write_bytes(file.read_bytes()[:-1]), ValueError, "cut off"),
        (lambda file: file.write_bytes(file.read_bytes()[:20]), ValueError, "cut off"),
        (lambda file: file.write_bytes(b""), ValueError, "cut off"),
        (lambda file: file.write_text(LFS_POINTER), ValueError, "git lfs pull"),
        (lambda file: torch.save({}, file), ValueError, "never read"),
        (lambda file: file.write_bytes(file.with_name(shard_name(0, 4)).read_bytes()), ValueError, INDEX),
    ],
)
def test_damaged_shard(damage, error, cause, tmp_path):
    folder = make_sample("deepseek").save(tmp_path, files=4)
    damage(folder / shard_name(2, 4))
    assert_refused(folder, shard_name(2, 4), f"{STEM}w1.weight", cause, error=error)


def with_last_byte(value):
    def change(tensor):
        tensor.view(torch.uint8).view(-1)[-1] = value
        return tensor

    return change


@pytest.mark.parametrize(
    ("writer", "name", "change", "cause"),
    [
        ("deepseek", f"{STEM}w3.weight", None, "has no tensor"),
        ("modelopt", f"{STEM}w2.weight_scale_2", None, "has no tensor"),
        ("gpt-oss", f"{STACKED}down_proj_bias", None, "has no tensor"),
        ("deepseek", f"{STEM}w2.weight", lambda t: t.T.contiguous(), "shape (256, 64), but has (64, 256)"),
        ("modelopt", f"{STEM}w1.weight_scale", lambda t: t.flatten(), "shape (128, 16), but has (2048,)"),
        ("modelopt", f"{STEM}w1.weight_scale_2", lambda t: t.repeat(2), "one number"),
        ("gpt-oss", f"{STACKED}gate_up_proj_blocks", lambda t: t.flatten(2), "shape (4, 256, 8, 16)"),
        ("deepseek", f"{STEM}w1.weight", lambda t: t.view(torch.float8_e4m3fn), "not 4-bit"),
        ("deepseek", f"{STEM}w1.scale", lambda t: t.view(torch.float8_e4m3fn), "float8_e8m0fnu"),
        ("deepseek", f"{STEM}w3.scale", with_last_byte(0xFF), "NaN"),
        ("gpt-oss", f"{STACKED}down_proj_scales", with_last_byte(0xFF), "NaN"),
        ("modelopt", f"{STEM}w2.weight_scale", with_last_byte(0x7F), "NaN"),
        ("modelopt", f"{STEM}w2.weight_scale", with_last_byte(0xB8), "negative"),
        ("modelopt", f"{STEM}w3.weight_scale_2", lambda t: t * math.nan, "is nan"),
        ("modelopt", f"{STEM}w3.weight_scale_2", lambda t: t * math.inf, "is inf"),
        ("modelopt", f"{STEM}w3.weight_scale_2", lambda t: t.fill_(-1), "is -1.0"),
        ("gpt-oss", f"{STACKED}gate_up_proj_bias", lambda t: t * math.nan, "NaN"),
        ("modelopt", f"{STEM}w1.pre_quant_scale", lambda _: torch.ones(256), "no part of a format"),
        ("deepseek", f"{STEM}w4.weight", lambda _: torch.ones(256), "no part of a format"),
    ],
)
def test_bad_tensor(writer, name, change, cause, tmp_path):
    sample = make_sample(writer)
    tensor = sample.tensors.pop(name, None)
    if change:
        sample.tensors[name] = change(tensor)
    assert_refused(sample.save(tmp_path), tmp_path / "model.safetensors", name, cause)


@pytest.mark.parametrize(
    ("writer", "name", "value"),
    [
        ("modelopt", f"{STEM}w3.weight_scale_2", 2.0**120),
        ("modelopt", f"{STEM}w2.weight_scale", math.nan),
        ("gpt-oss", f"{STACKED}down_proj_scales", 0xFF),
        ("gpt-oss", f"{STACKED}down_proj_bias", math.inf),
    ],
)
def test_a_bad_value_names_the_experts_global_id(writer, name, value, tmp_path):
    sample = make_sample(writer)
    sample.tensors[name] = torch.full(sample.tensors[name].shape, value).to(sample.tensors[name].dtype)
    assert_refused(sample.save(tmp_path), "expert 2", experts=[2])


@pytest.mark.parametrize(("scale_type", "cause"), [(torch.float8_e4m3fn, "global scale"), (torch.uint8, "shape")])
def test_nvfp4_without_global_scales_is_not_taken_for_mxfp4(scale_type, cause, tmp_path):
    sample = make_sample("modelopt")
    sample.tensors = {
        name: tensor.view(scale_type) if name.endswith("weight_scale") else tensor
        for name, tensor in sample.tensors.items()
        if not name.endswith("weight_scale_2")
    }
    assert_refused(sample.save(tmp_path), "w1.weight_scale", cause)


def test_block_fp8_is_not_taken_for_mxfp4(tmp_path):
    sample = make_sample("deepseek")
    stems = {name.rpartition(".")[0] for name in sample.tensors}
    sample.tensors = {f"{stem}.weight": torch.ones(128, 256).to(torch.float8_e4m3fn) for stem in stems}
    sample.tensors |= {f"{stem}.weight_scale_inv": torch.ones(1, 2) for stem in stems}
    assert_refused(sample.save(tmp_path), "not 4-bit")


@pytest.mark.parametrize("name", ["config.json", "README.md"])
def test_a_file_of_another_kind_is_not_called_damaged(name, tmp_path):
    (make_sample("deepseek").save(tmp_path) / "README.md").write_text("# A model")
    assert_refused(tmp_path / name, f"{name} is not a safetensors file", "folder")


def test_a_global_scale_that_divides_cannot_be_zero(tmp_path):
    sample = make_sample("modelopt")
    names = {"weight": "weight_packed", "weight_scale_2": "weight_global_scale"}
    parts = {name: name.rpartition(".") for name in sample.tensors}
    sample.tensors = {f"{stem}.{names.get(end, end)}": sample.tensors[name] for name, (stem, _, end) in parts.items()}
    sample.tensors[f"{STEM}w1.weight_global_scale"].zero_()
    assert_refused(sample.save(tmp_path), f"{STEM}w1.weight_global_scale", "is 0.0")


def test_unquantized_experts(tmp_path):
    sample = make_sample("deepseek")
    sample.tensors = {name: tensor.bfloat16() for name, tensor in sample.tensors.items() if name.endswith("weight")}
    assert_refused(sample.save(tmp_path), "model.safetensors", "not in a 4-bit format", "have only weight")


def test_pickles_are_never_read(tmp_path):
    torch.save(make_sample("deepseek").tensors, tmp_path / "pytorch_model.bin")
    assert_refused(tmp_path, tmp_path, "never read", error=FileNotFoundError)
    assert_refused(tmp_path / "pytorch_model.bin", "pytorch_model.bin", "never read")


def test_a_tensor_in_two_files(tmp_path):
    folder = make_sample("deepseek").save(tmp_path, files=2)
    (folder / INDEX).unlink()
    (folder / "old.safetensors").write_bytes((folder / shard_name(1, 2)).read_bytes())
    assert_refused(folder, f"{STEM}w1.weight", "old.safetensors", shard_name(1, 2))


@pytest.mark.parametrize("file", ["config.json", INDEX])
@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "not valid JSON"),
        ('{"a": 1', "line 1"),
        ("[]", "JSON object"),
        pytest.param("[" * 10**5, "not valid JSON", id="deep"),
        ('{"a": 1, "b": 2, "a": 3}', "a is given twice, as 1 and as 3"),
        (LFS_POINTER, "git lfs"),
    ],
)
def test_bad_json(file, text, cause, tmp_path):
    folder = make_sample("deepseek").save(tmp_path, files=2)
    (folder / file).write_text(text)
    assert_refused(folder, folder / file, cause)


ONLINE_ROTATION = {"config_groups": {"R4": {"apply": [{"targets": ["re:.*down_proj$"], "location": "input"}]}}}


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"hidden_act": "gelu"}, ["config.json", "gelu"]),
        ({"limit_after_act": True}, ["config.json", "limit_after_act"]),
        ({"swiglu_limit": "10"}, ["config.json", "swiglu_limit", "'10'"]),
        ({"swiglu_limit": -1}, ["config.json", "swiglu_limit", "-1"]),
        ({"hidden_size": 2.5}, ["config.json", "hidden_size", "2.5"]),
        ({"hidden_size": 512}, ["experts.0.w1.weight", "shape (128, 256), but has (128, 128)"]),
        ({"n_routed_experts": 3}, ["config.json", "experts.3", "3 experts"]),
        ({"n_routed_experts": 5}, ["has no tensor", "experts.4.w1.weight"]),
        ({"quantization_config": {"transform_config": ONLINE_ROTATION}}, ["config.json", "R4"]),
        *(
            ({"quantization_config": {"transform_config": transforms}}, ["config.json", "transform_config", "must be"])
            for transforms in ("R4", {"config_groups": None}, {"config_groups": {"R4": {"apply": ["input"]}}})
        ),
    ],
)
def test_bad_setting(settings, words, tmp_path):
    sample = make_sample("deepseek")
    sample.config |= settings
    assert_refused(sample.save(tmp_path), *words)


def test_the_activation_is_never_guessed(tmp_path):
    folder = make_sample("deepseek").save(tmp_path)
    (folder / "config.json").write_text(json.dumps({}))
    assert_refused(folder, "config.json", "swiglu=")
    (folder / "config.json").unlink()
    assert_refused(folder, "config.json", "swiglu=", error=FileNotFoundError)


@pytest.mark.parametrize(
    ("options", "error", "cause"),
    [
        ({"layer": 0}, ValueError, "no experts for layer 0, only for layers 1"),
        ({"layer": "1"}, TypeError, "layer must be an integer"),
        ({"experts": [4]}, ValueError, "experts holds 4"),
        ({"experts": [-1]}, ValueError, "none below 0"),
        ({"experts": []}, ValueError, "at least one"),
        ({"experts": 2}, TypeError, "list or range"),
        ({"experts": torch.tensor([True, False])}, TypeError, "must be an integer"),
        ({"shard": (2, 2)}, ValueError, "0 <= rank < ranks"),
        ({"shard": 2}, TypeError, "(rank, ranks)"),
        ({"shard": (0, 5)}, ValueError, "only 4 blocks of 32"),
        ({"shard": (0, 2), "compute": "fp8"}, ValueError, "only 1 blocks of 128"),
        ({"shard": (0, 2), "compute": "fp8_fast"}, ValueError, "only 1 blocks of 128"),
        ({"compute": "int8"}, ValueError, "compute"),
        ({"compute": "fp4"}, (ValueError, TypeError), "fp4"),
        ({"swiglu": 10.0}, TypeError, "must be a SwiGLU"),
    ],
)
def test_bad_argument(options, error, cause, tmp_path):
    assert_refused(make_sample("deepseek").save(tmp_path), cause, error=error, **options)


def test_a_path_that_does_not_exist(tmp_path):
    assert_refused(tmp_path / "deepseek-ai/DeepSeek-V4-Flash", "DeepSeek-V4-Flash is missing", error=FileNotFoundError)
