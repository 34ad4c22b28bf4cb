import json

import pytest

from dsv4_cute.ops.common.model import RouterShapes
from dsv4_cute.warming.manifest import BUILT_IN, ExpertShapes, IndexerShapes, Manifest, built_in_models, read_manifest

PRO_EXPERTS = ExpertShapes(("mxfp4", "nvfp4"), 3072, 384, 6)
PRO = Manifest(7168, PRO_EXPERTS, 4, IndexerShapes(64, 1024), 129280, 128, (4, 128), True, RouterShapes(384, 6))
TEXT = (BUILT_IN / "v4-pro.toml").read_text()
PRO_CONFIG = {
    "hidden_size": 7168,
    "moe_intermediate_size": 3072,
    "n_routed_experts": 384,
    "num_experts_per_tok": 6,
    "hc_mult": 4,
    "index_n_heads": 64,
    "index_topk": 1024,
    "vocab_size": 129280,
}


def test_built_in_models():
    assert built_in_models() == ["gpt-oss", "v4-flash", "v4-pro", "v4.1-flash"]
    assert read_manifest("v4-pro") == PRO
    assert read_manifest("v4-flash").experts == ExpertShapes(("mxfp4", "nvfp4"), 2048, 256, 6)
    assert read_manifest("gpt-oss") == Manifest(2880, ExpertShapes(("mxfp4",), 2880, 128, 4, True))
    assert read_manifest("v4.1-flash") == Manifest(5120, ExpertShapes(("mxfp4", "nvfp4"), 2304, 384, 6))


@pytest.mark.parametrize(
    "data",
    [
        TEXT.encode("utf-8-sig"),
        TEXT.encode("utf-16"),
        TEXT.replace("\n", "\r\n").encode(),
        TEXT.replace('["mxfp4", "nvfp4"]', '["NVFP4", "MXFP4"]').replace("129280", "129_280").encode(),
        (TEXT.replace("[mhc]\nstreams = 4\n", "") + "[mhc]\nstreams = 4").encode(),
        TEXT.replace("[4, 128]", "[0, 0, 128, 4, 128]").encode(),
    ],
    ids=["BOM", "UTF-16", "CRLF", "spelling", "order", "ratios by layer"],
)
def test_other_ways_to_save_a_manifest(tmp_path, data):
    (tmp_path / "mine.toml").write_bytes(data)
    assert read_manifest(tmp_path / "mine.toml") == PRO


def test_unknown_keys_are_ignored_with_a_warning(tmp_path, caplog):
    text = 'name = "mine"\n' + TEXT.replace("count = 384", "count = 384\ncounts = 1") + "[notes]\nlayers = 61\n"
    (tmp_path / "blob").write_text(text)
    (tmp_path / "mine.toml").symlink_to("blob")
    assert read_manifest(tmp_path / "mine.toml") == PRO
    assert all(f"mine.toml: ignoring {key};" in caplog.text for key in ("name", "experts.counts", "notes"))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("version = 1", "", "version is missing"),
        ("version = 1", "version = 2\nnovelty = 1", "version is 2"),
        ("hidden = 7168", "", "hidden must be a positive integer, but is missing"),
        ("7168", '"7168"', "hidden must be a positive integer, but is '7168'"),
        ("7168", "7184", "hidden must be a multiple of 128"),
        ("3072", "3088", "experts.intermediate must be a multiple of 32"),
        ("intermediate", "intermedate", "experts.intermedate is unknown; did you mean intermediate"),
        ("[indexer]", "[index]", "index is unknown; did you mean indexer"),
        ("[head]", "[[head]]", "head must be a table"),
        ("vocabulary = 129280", "", "head.vocabulary must be a positive integer, but is missing"),
        ("count = 384", "count = true", "experts.count must be a positive integer"),
        ("count = 384", "count = 4", "experts.top_k must be at most 4"),
        ("count = 384", "count = 384\nbias = 1", "experts.bias must be true or false"),
        ('"nvfp4"', '"int4"', "experts.formats must be"),
        ("heads = 64", "heads = 48", "indexer.heads must be 32 or 64"),
        ("top_k = 1024", "top_k = 4096", "indexer.top_k must be at most 2048"),
        ("heads = 128", "heads = 12", "attention.heads must be a multiple of 8"),
        ("[4, 128]", "[4, 8]", "compressor.ratios must be a list of 4, 128 or both"),
        ("block = 128", "block = 64", "linear.block must be 128"),
        ("[router]\ncount = 384", "[router]\ncount = 2000", "router.count must be at most 1024"),
        ("streams = 4", "streams = 0", "mhc.streams must be a positive integer"),
        ("streams = 4", "streams: 4", "not valid TOML.*line 12.*'streams: 4'"),
        ("streams = 4", "streams =\xa04", r"not valid TOML.*'streams =\\xa04'"),
        ("129280\n", "[129280", r"not valid TOML.*end of document.*'vocabulary = \[129280'"),
        (TEXT[TEXT.index("[experts]") :], "", "describes nothing"),
    ],
    ids=lambda text: text[:20],
)
def test_a_mistake_names_the_file_and_the_key(tmp_path, old, new, message):
    (tmp_path / "mine.toml").write_text(TEXT.replace(old, new))
    with pytest.raises(ValueError, match=f"mine.toml.*{message}"):
        read_manifest(str(tmp_path / "mine.toml"))


@pytest.mark.parametrize("name", ["v4-max", ""])
def test_an_unknown_name_lists_the_known_ones(name):
    with pytest.raises(FileNotFoundError, match="gpt-oss, v4-flash, v4-pro"):
        read_manifest(name)


def from_config(folder, **settings):
    (folder / "config.json").write_text(json.dumps(PRO_CONFIG | settings))
    return read_manifest(folder)


def test_only_v4_has_fp8_projections_and_this_router(tmp_path):
    v4, other = (from_config(tmp_path, model_type=name) for name in ("deepseek_v4", "deepseek_v3"))
    assert (v4.fp8_linear, v4.router, other.fp8_linear, other.router) == (True, RouterShapes(384, 6), False, None)


def test_a_checkpoint_needs_only_its_config(tmp_path):
    expected = Manifest(7168, ExpertShapes(("mxfp4",), 3072, 384, 6), 4, IndexerShapes(64, 1024), 129280)
    assert from_config(tmp_path, expert_dtype="fp4") == read_manifest(tmp_path / "config.json") == expected
    (tmp_path / "model.safetensors.index.json").write_text("{}")
    assert read_manifest(tmp_path / "model.safetensors.index.json") == expected
    assert read_manifest((tmp_path / "config.json").rename(tmp_path / "pro.json")) == expected


def test_json_that_is_no_config(tmp_path):
    (tmp_path / "mine.json").write_text(json.dumps({"version": 1, "hidden": 7168}))
    with pytest.raises(ValueError, match=r"mine\.json has no hidden_size.*a manifest is written in TOML"):
        read_manifest(tmp_path / "mine.json")


MXFP4, NVFP4, BOTH = ("mxfp4",), ("nvfp4",), ("mxfp4", "nvfp4")


@pytest.mark.parametrize(
    ("settings", "quantization", "formats"),
    [
        ({}, {"quant_method": "mxfp4", "kv_cache_quant_algo": "NVFP4"}, MXFP4),
        ({}, {"quant_method": "mxfp4", "kv_cache_scheme": {"format": "nvfp4"}, "ignore": ["nvfp4_head"]}, MXFP4),
        ({}, {"quant_algo": "NVFP4", "config_groups": {"a": {"input_activations": {"format": "mxfp4"}}}}, NVFP4),
        ({}, {"quant_algo": "NVFP4", "moe_quant_algo": "MXFP4"}, MXFP4),
        ({}, {"config_groups": {"a": {"format": "nvfp4-pack-quantized"}, "b": {"format": "mxfp4-pack"}}}, BOTH),
        ({}, {"quant_method": "quark", "global_quant_config": {"weight": {"dtype": "fp4"}}}, BOTH),
        ({}, {"quant_method": "fp8", "expert_dtype": "fp4"}, MXFP4),
        ({"expert_dtype": "fp4"}, {"quant_method": "fp8", "moe_quant_algo": "NVFP4"}, NVFP4),
        ({"model_type": "deepseek_v4"}, {"quant_method": "fp8"}, MXFP4),
        ({"model_type": "qwen3_moe", "dtype": "bfloat16"}, None, BOTH),  # for `register(quantize=)`
    ],
)
def test_the_experts_format_as_writers_declare_it(settings, quantization, formats, tmp_path):
    assert from_config(tmp_path, **settings, quantization_config=quantization).experts.formats == formats


def test_modelopt_declares_it_in_a_file_of_its_own(tmp_path):
    (tmp_path / "hf_quant_config.json").write_text(json.dumps({"quantization": {"quant_algo": "NVFP4"}}))
    assert from_config(tmp_path, expert_dtype="fp4").experts.formats == NVFP4


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"hc_mult": 8}, "mhc.streams must be at most 4, but is 8 .from hc_mult"),
        ({"index_topk": 4096}, "indexer.top_k must be at most 2048, but is 4096 .from index_topk"),
        ({"hidden_size": 250}, "hidden must be a multiple of 16, but is 250 .from hidden_size"),
        ({"moe_intermediate_size": 3088}, "experts.intermediate must be a multiple of 32"),
        ({"num_experts_per_tok": 385}, "experts.top_k must be at most 384"),
        ({"quantization_config": {"quant_method": "fp8", "kv_cache_quant_algo": "NVFP4"}}, "no 4-bit experts"),
        (
            {"model_type": "deepseek_v4", "expert_dtype": "fp8", "quantization_config": {"quant_method": "fp8"}},
            "no 4-bit experts.*pass a manifest",
        ),
    ],
)
def test_a_config_meets_the_limits_of_a_manifest(settings, message, tmp_path):
    with pytest.raises(ValueError, match=f"config.json.*{message}"):
        from_config(tmp_path, **settings)


def test_a_manifest_without_attention_warms_none(tmp_path):
    (tmp_path / "mine.toml").write_text(TEXT[: TEXT.index("[attention]")])
    model = read_manifest(tmp_path / "mine.toml")
    assert (model.attention_heads, model.compress_ratios, model.indexer) == (None, (), PRO.indexer)


@pytest.mark.parametrize(
    ("family", "heads", "expected"),
    [("deepseek_v4", 64, (64, (4, 128))), ("deepseek_v4", 4, (None, ())), ("deepseek_v41", 64, (None, ()))],
)
def test_only_v4_has_our_attention(tmp_path, family, heads, expected):
    model = from_config(tmp_path, model_type=family, num_attention_heads=heads)
    assert (model.attention_heads, model.compress_ratios) == expected


def test_an_indexer_that_is_not_served_is_left_out_with_a_warning(tmp_path, caplog):
    assert from_config(tmp_path, index_n_heads=48).indexer is None
    assert "leaving out the indexer" in caplog.text
