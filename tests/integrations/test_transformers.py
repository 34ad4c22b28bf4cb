"""The transformers backend, against transformers' own eager experts on dequantized weights."""

import copy
import json
import pickle
import re
import shutil
import warnings
import weakref
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file, save_file

import dsv4_cute
from dsv4_cute.formats.packed import LAYOUTS
from dsv4_cute.integrations.transformers import register
from testkit.compare import assert_rows_close, assert_same_bits, row_errors
from tests.support.checkpoints import V4_QUANTIZATION, make_sample, random_fp4, random_routing
from tests.support.graphs import capture
from tests.support.ranks import run_on_ranks

transformers = pytest.importorskip("transformers")
fp8 = pytest.importorskip("transformers.integrations.finegrained_fp8")
moe = pytest.importorskip("transformers.integrations.moe")

LOGITS_BOUND = 2e-2  # for each token; both sides round to bf16 after every operation
PROMPT = torch.arange(24).mul(37).remainder(256).view(2, 12)
FP8_MATRIX = re.compile(r"(attn\.(wq_a|wq_b|wkv|wo_a|wo_b|indexer\.wq_b)|shared_experts\.w\d)\.weight")
UNWRITTEN_SCALES = torch.nn.Parameter(torch.zeros(4, 256, 4, dtype=torch.uint8).view(torch.float8_e8m0fnu))
RELEASE_NAMES = {"model.": "", "embed_tokens": "embed", "hc_head.hc_": "hc_head_", "attn.norm": "attn.kv_norm"}


@pytest.fixture(autouse=True)
def _registered():
    register()


def small_config(**settings):
    return transformers.DeepseekV4Config(
        vocab_size=256,
        hidden_size=256,
        moe_intermediate_size=128,
        n_routed_experts=4,
        num_experts_per_tok=2,
        num_hidden_layers=2,
        layer_types=["compressed_sparse_attention", "heavily_compressed_attention"],
        # The learned router comes first, so that rounding in the experts cannot change a choice.
        mlp_layer_types=["moe", "hash_moe"],
        num_attention_heads=2,
        head_dim=128,
        q_lora_rank=128,
        o_groups=2,
        o_lora_rank=128,
        index_n_heads=2,
        max_position_embeddings=512,
        eos_token_id=None,
        **settings,
    )


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    """A small DeepSeek-V4 with the release's names and formats: MXFP4 experts, and FP8 in blocks of 128 x 128."""
    torch.manual_seed(0)
    folder = tmp_path_factory.mktemp("release")
    transformers.AutoModelForCausalLM.from_config(small_config(), dtype=torch.bfloat16).save_pretrained(folder)
    tensors = {}
    for name, tensor in load_file(folder / "model.safetensors").items():
        for ours, theirs in RELEASE_NAMES.items():
            name = name.replace(ours, theirs)
        stem = name.removesuffix("weight")
        if ".experts." in name:
            codes, scales, _ = random_fp4(tensor.shape, "mxfp4")
            tensors |= {name: codes.view(torch.int8), f"{stem}scale": scales}
        elif FP8_MATRIX.search(name):
            scales = torch.full((tensor.shape[0] // 128, tensor.shape[1] // 128), 2.0**-11)
            tensors |= {name: (tensor * 2**11).to(torch.float8_e4m3fn), f"{stem}scale": scales.to(torch.float8_e8m0fnu)}
        else:
            tensors[name] = random_routing(256, 4)[1].contiguous() if name.endswith("tid2eid") else tensor.clone()
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    config = json.loads((folder / "config.json").read_text())
    config |= {"expert_dtype": "fp4", "quantization_config": V4_QUANTIZATION}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def load(folder, device, implementation, dequantize, **options):
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder,
        dtype=torch.bfloat16,
        experts_implementation=implementation,
        output_loading_info=True,
        **({"quantization_config": transformers.FineGrainedFP8Config(dequantize=True)} if dequantize else {}),
        **({"device_map": device} if torch.device(device).type == "cuda" else {}),
        **options,
    )
    assert not report["missing_keys"] and not report["unexpected_keys"], report
    for module in model.modules():
        if isinstance(module, fp8.FP8Linear):  # transformers' kernels for these are downloaded on first use
            scales = module.weight_scale_inv.float().repeat_interleave(128, 0).repeat_interleave(128, 1)
            module.weight = torch.nn.Parameter((module.weight.float() * scales).bfloat16())
    return model.to(device)


def keep_fp4(monkeypatch):
    """Without a GPU, transformers would dequantize whatever it is told."""
    quantizer = transformers.quantizers.quantizer_finegrained_fp8.FineGrainedFP8HfQuantizer
    monkeypatch.setattr(quantizer, "validate_environment", lambda *_, **__: None)


@pytest.mark.parametrize("loaded_as", ["fp4", "dequantized"])
@torch.no_grad()
def test_generates_as_with_dequantized_experts(loaded_as, release, device, monkeypatch):
    if loaded_as == "fp4" and device.type != "cuda":
        keep_fp4(monkeypatch)
    model = load(release, device, "dsv4_cute", dequantize=loaded_as == "dequantized")
    experts = model.model.layers[0].mlp.experts
    assert experts.gate_up_proj.dtype == (torch.int8 if loaded_as == "fp4" else torch.bfloat16)
    originals = [weakref.ref(parameter) for parameter in experts.parameters()]
    prompt = PROMPT.to(device)
    logits = model(prompt).logits
    assert all(original() is None for original in originals)
    assert sum(parameter.numel() for parameter in experts.parameters()) == 0
    if device.type == "meta":  # the dry run cannot generate, so it takes one step of that size
        model(prompt[:, :1])
        return

    options = {"max_new_tokens": 4, "do_sample": False, "return_dict_in_generate": True, "output_logits": True}
    generated = model.generate(prompt, attention_mask=torch.ones_like(prompt), **options)
    oracle = load(release, device, "eager", dequantize=True)
    first = oracle(prompt)
    steps = [oracle(ids[:, None], past_key_values=first.past_key_values).logits for ids in generated.sequences.T[12:-1]]
    expected = torch.cat([first.logits, *steps], dim=1)
    actual = torch.cat([logits, torch.stack(generated.logits[1:], dim=1)], dim=1)
    print(f"largest error in a token's logits: {row_errors(actual, expected).max():.2g}")
    assert_rows_close(actual, expected, LOGITS_BOUND)

    for layer in oracle.model.layers:  # the bound is tight enough to notice a missing SwiGLU limit
        layer.mlp.experts.limit = 1e4
    assert row_errors(oracle(prompt).logits, first.logits).max() > 2 * LOGITS_BOUND


def with_other_scale_names(release, folder, format):
    """The release with its experts in ModelOpt's names, and its config untouched, as such conversions leave it."""
    tensors = {}
    for name, tensor in load_file(release / "model.safetensors").items():
        stem, _, suffix = name.rpartition(".")
        if ".experts." not in name:
            tensors[name] = tensor
        elif suffix == "weight":
            codes, scales, _ = random_fp4((len(tensor), 2 * tensor.shape[1]), format)
            tensors |= {name: codes if format == "nvfp4" else tensor, f"{stem}.weight_scale": scales}
            tensors |= {f"{stem}.weight_scale_2": torch.tensor(0.05)} if format == "nvfp4" else {}
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    shutil.copy(release / "config.json", folder)
    return folder


@pytest.mark.parametrize("format", ["nvfp4", "mxfp4"])
def test_a_checkpoint_whose_scales_transformers_drops_is_refused(format, release, tmp_path, monkeypatch):
    keep_fp4(monkeypatch)
    folder = with_other_scale_names(release, tmp_path, format)
    with pytest.raises(ValueError, match=r"without model.layers.0.mlp.experts.down_proj_scale_inv.*load_experts"):
        load(folder, "cpu", "dsv4_cute", dequantize=False)
    with pytest.raises(RuntimeError, match="mismatch"):  # transformers' own refusal
        load(folder, "cpu", "dsv4_cute", dequantize=True)
    assert dsv4_cute.load_experts(folder, 0, device="cpu").num_experts == 4


def rank_logits(rank, folder):
    register()
    parallel = transformers.distributed.DistributedConfig(tp_size=2, enable_expert_parallel=True)
    model = load(folder, "cpu", "dsv4_cute", dequantize=True, distributed_config=parallel)
    assert len(model.model.layers[0].mlp.experts.down_proj.to_local()) == 2
    with torch.no_grad():
        return [model(PROMPT).logits for _ in range(2)]  # the second pass has only the packed weights


def test_transformers_own_expert_parallelism(release, tmp_path):
    expected = load(release, "cpu", "eager", dequantize=True)(PROMPT).logits.detach()
    for passes in run_on_ranks(2, rank_logits, release, scratch=tmp_path):
        for logits in passes:
            assert_rows_close(logits, expected, LOGITS_BOUND)


def plain_module(sample, device="cpu", **settings):
    config = small_config(experts_implementation="dsv4_cute", **settings)
    module = transformers.models.deepseek_v4.modeling_deepseek_v4.DeepseekV4Experts(config)
    module.gate_up_proj.data, module.down_proj.data = sample.gate_up.bfloat16(), sample.down.bfloat16()
    return module.to(device).eval()


def fp4_module(sample, scale_type=torch.float8_e8m0fnu, **settings):
    experts_class = type("FP8Experts", (fp8.FP8Experts,), {})  # the decorator changes the class that it is given
    moe.use_experts_implementation(experts_class, experts_interface=fp8.ALL_FP8_EXPERTS_FUNCTIONS)
    module = experts_class(small_config(experts_implementation="dsv4_cute", **settings), block_size=(128, 128))
    for name, matrices in (("gate_up_proj", ("w1", "w3")), ("down_proj", ("w2",))):
        for target, source in ((name, "weight"), (f"{name}_scale_inv", "scale")):
            parts = [[sample.tensors[f"layers.1.ffn.experts.{e}.{w}.{source}"] for w in matrices] for e in range(4)]
            stacked = torch.stack([torch.cat([part.view(torch.int8) for part in expert]) for expert in parts])
            stacked = stacked.view(torch.float8_e8m0fnu).to(scale_type) if source == "scale" else stacked
            setattr(module, target, torch.nn.Parameter(stacked, requires_grad=False))
    return module.eval()


@pytest.mark.parametrize("scale_type", [torch.float8_e8m0fnu, torch.float32])
def test_the_id_num_experts_adds_nothing(scale_type, device):
    sample = make_sample("deepseek")
    x, ids, weights = random_routing(9, 4, device)
    ids[0], ids[1, 0] = 4, 4
    y = fp4_module(sample, scale_type).to(device)(x, ids, weights)
    assert_rows_close(y, sample.exact(x, ids, weights), 1e-2)


def test_honours_bias_transposed_and_interleaved_weights():
    sample = make_sample("gpt-oss")
    config = transformers.GptOssConfig(**sample.config, experts_implementation="dsv4_cute")
    module = transformers.models.gpt_oss.modeling_gpt_oss.GptOssExperts(config).eval()
    assert (module.has_bias, module.is_transposed, module.is_concatenated) == (True, True, False)
    interleave = torch.arange(256).view(2, 128).T.flatten()
    module.gate_up_proj.data, module.down_proj.data = sample.gate_up[:, interleave].mT.float(), sample.down.mT.float()
    module.gate_up_proj_bias.data = sample.gate_up_bias[:, interleave].float()
    module.down_proj_bias.data = sample.down_bias.float()
    x, ids, weights = random_routing(9, 4)
    y = module(x.float(), ids, weights)
    assert y.dtype == torch.float32
    assert_rows_close(y, sample.exact(x, ids, weights), 1e-2)


def test_honours_swiglu_alpha():
    sample = make_sample("deepseek")
    sample.activation = (7.0, 1.702, 1.0)
    routing = random_routing(9, 4)
    assert_rows_close(fp4_module(sample, swiglu_limit=7.0, swiglu_alpha=1.702)(*routing), sample.exact(*routing), 1e-2)


@pytest.mark.parametrize(
    ("flag", "value", "cause"),
    [
        ("has_gate", False, "has_gate=False"),
        ("has_post_expert_norm", True, "has_post_expert_norm=True"),
        ("activation_scheme", "static", "activation_scheme='static'"),
        ("limit_after_act", True, "limit_after_act=True"),
        ("gate_softcap", 4.0, "gate_softcap=4.0"),
        ("act_fn", torch.nn.GELU(), "act_fn is GELU"),
        ("_apply_gate", lambda rows: rows.chunk(2, dim=-1)[0], "_apply_gate"),
        ("training", True, "training mode"),
        ("_hf_hook", SimpleNamespace(offload=True), "offloads"),
        ("down_proj", torch.nn.Parameter(torch.ones(4, 256, 128).to(torch.float8_e4m3fn)), "down_proj is .*e4m3"),
        ("down_proj_scale_inv", torch.nn.Parameter(torch.full((4, 256, 4), 3.0)), "not powers of two"),
        ("down_proj_scale_inv", torch.nn.Parameter(torch.zeros(4, 256, 4)), "load_experts"),
        ("down_proj_scale_inv", UNWRITTEN_SCALES, "never loaded.*load_experts"),
        ("down_proj_scale_inv", None, "no scales.*load_experts"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refuses_by_name_and_keeps_the_weights(flag, value, cause):
    module = fp4_module(make_sample("deepseek"))
    setattr(module, flag, value)
    with pytest.raises(ValueError, match=f"cannot run FP8Experts: .*{cause}"):
        module(*random_routing(3, 4))
    assert module.state_dict()["gate_up_proj"].shape == (4, 256, 128)


@pytest.mark.parametrize("format", ["nvfp4", "mxfp4"])
def test_other_weights_are_rounded_only_on_request(format):
    sample = make_sample("modelopt")
    module, routing = plain_module(sample), random_routing(9, 4)
    with pytest.raises(ValueError, match="gate_up_proj does not hold MXFP4 values"):
        module(*routing)
    quantize = getattr(dsv4_cute, f"quantize_{format}")
    sample.gate_up, sample.down = (quantize(w.data).dequantize(torch.float64) for w in module.parameters())
    register(quantize=format)
    assert_rows_close(module(*routing), sample.exact(*routing), 1e-2)


@pytest.mark.parametrize("compute", [mode for _, mode in LAYOUTS if mode.startswith("fp8")])
def test_compute_reaches_the_kernels(compute, tmp_path):
    sample, (x, ids, weights) = make_sample("deepseek"), random_routing(9, 4)
    register(compute=compute)
    experts = dsv4_cute.load_experts(sample.save(tmp_path), 1, device="cpu", compute=compute)
    assert_same_bits(fp4_module(sample)(x, ids, weights), dsv4_cute.run_moe(x, experts, ids, weights))
    with pytest.raises(ValueError, match="quantize must be None or 'mxfp4'"):
        register(compute=compute, quantize="nvfp4")
    with pytest.raises(ValueError, match="compute must be"):
        register(compute="int8")


def test_freed_weights_are_not_saved_or_used():
    module, routing = plain_module(make_sample("deepseek")), random_routing(3, 4)
    with torch.inference_mode():
        first = module(*routing)
    assert_same_bits(torch.compile(module, fullgraph=True, backend="aot_eager")(*routing), first)
    with pytest.raises(RuntimeError, match="save before the first forward pass"):
        module.state_dict()
    module.config._experts_implementation = "eager"
    with pytest.raises(RuntimeError, match="reload to switch backends"):
        module(*routing)


CHANGES = {
    "data": lambda module, down: setattr(module.down_proj, "data", 2 * down),
    "data from itself": lambda module, _: setattr(module.down_proj, "data", 2 * module.down_proj.data),
    "parameter": lambda module, down: setattr(module, "down_proj", torch.nn.Parameter(2 * down)),
    "parameter from itself": lambda module, _: setattr(module, "down_proj", torch.nn.Parameter(2 * module.down_proj)),
    "in place": lambda module, _: module.down_proj.mul_(2),
    "data in place": lambda module, _: module.down_proj.data.mul_(2),
    "one expert": lambda module, _: module.down_proj.data[1].zero_(),
    "limit": lambda module, _: setattr(module, "limit", 5.0),
}


@pytest.mark.parametrize("change", CHANGES)
@torch.no_grad()
def test_a_change_after_packing_never_gives_the_old_result(change, device):
    module, routing = plain_module(make_sample("deepseek"), device), random_routing(3, 4, device)
    down = module.down_proj.clone()
    module(*routing)
    with pytest.raises(RuntimeError, match="a change cannot take effect"):
        CHANGES[change](module, down)
        module(*routing)


def test_a_packed_module_survives_what_changes_no_weight():
    module, routing = plain_module(make_sample("deepseek")), random_routing(3, 4)
    first = module(*routing)
    assert "FreedWeight" in repr(module.down_proj)
    module.to("cpu").requires_grad_(False).half().eval()
    for other in module, copy.deepcopy(module), pickle.loads(pickle.dumps(module)):
        assert_same_bits(other(*routing), first)
        with pytest.raises(RuntimeError, match="a change cannot take effect"):
            other.down_proj.mul_(2)


SMALL_MODEL = {"vocab_size": 256, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "head_dim": 32}
SMALL_MODEL |= {"num_attention_heads": 2, "num_key_value_heads": 2, "num_local_experts": 2, "num_experts_per_tok": 1}


def warnings_of_two_passes(model):
    with warnings.catch_warnings(record=True) as caught, torch.no_grad():
        warnings.simplefilter("always")
        model.eval()(PROMPT), model(PROMPT)
    return [str(warning.message) for warning in caught if "dsv4_cute" in str(warning.message)]


@pytest.mark.parametrize("chosen_by", ["from_config", "from_pretrained", "set_experts_implementation"])
def test_llama_4_is_told_that_the_kernels_are_not_in_use(chosen_by, tmp_path):
    config = transformers.Llama4TextConfig(**SMALL_MODEL, intermediate_size_mlp=64)
    model = transformers.Llama4ForCausalLM(config)
    assert warnings_of_two_passes(model) == []
    if chosen_by == "from_config":
        model = transformers.AutoModelForCausalLM.from_config(config, experts_implementation="dsv4_cute")
    elif chosen_by == "from_pretrained":
        model.save_pretrained(tmp_path)
        model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, experts_implementation="dsv4_cute")
    else:
        model.set_experts_implementation("dsv4_cute")
    (warning,) = warnings_of_two_passes(model)
    assert "not in use" in warning and "Llama4TextExperts" in warning


def test_gpt_oss_is_told_only_while_it_is_quantized(monkeypatch):
    from transformers.integrations import mxfp4

    def gpt_oss():
        config = transformers.GptOssConfig(**SMALL_MODEL)
        return transformers.AutoModelForCausalLM.from_config(config, experts_implementation="dsv4_cute")

    register(quantize="mxfp4")
    assert warnings_of_two_passes(gpt_oss()) == []
    # The class that transformers' quantizer puts in. Its own forward pass needs kernels from the Hub.
    model = gpt_oss()
    model.model.layers[0].mlp.experts = mxfp4.Mxfp4GptOssExperts(model.config)
    monkeypatch.setattr(mxfp4.Mxfp4GptOssExperts, "forward", lambda _, rows, *__: rows)
    (warning,) = warnings_of_two_passes(model)
    assert "not in use" in warning and "Mxfp4GptOssExperts" in warning


def test_can_be_captured_once_packed(cuda):
    sample = make_sample("deepseek")
    module, (x, ids, weights) = plain_module(sample, cuda), random_routing(9, 4, cuda)
    replay, y = capture(lambda: module(x, ids, weights))
    ids.copy_(3 - ids)
    replay()
    assert_rows_close(y, sample.exact(x, ids, weights), 1e-2)
