"""What a checkpoint's config.json says about its experts."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dsv4_cute.checkpoints.files import is_index, is_listed, read_json

HIDDEN_KEYS = ("hidden_size",)
INTERMEDIATE_KEYS = ("moe_intermediate_size", "intermediate_size")
EXPERT_COUNT_KEYS = ("n_routed_experts", "num_local_experts", "num_experts")
MAX_EXPERT_COUNT = 2**20  # of a whole layer, over all ranks

_MAX_SIZE = 2**31 - 1
_MAX_FP32 = 3.4e38
# Where multimodal models nest the language model's settings, outermost first.
_LANGUAGE_MODEL_SECTIONS = ("thinker_config", "llm_config", "language_config", "text_config")
_FORMATS = ("mxfp4", "nvfp4")
# Keys of a quantization_config under which a format's name says nothing about the weights.
_NOT_ABOUT_WEIGHTS = re.compile("kv|activation|input|output|ignore|exclude|not_convert|producer")


class Config:
    """The settings of the language model. With no config.json, every setting is absent."""

    def __init__(self, path: Path) -> None:
        """`path` is a checkpoint's folder, one of its files, or a config under any name that ends in .json."""
        is_config = path.suffix.lower() == ".json" and not is_index(path)
        self.file = path / "config.json" if path.is_dir() else path if is_config else path.with_name("config.json")
        self.found = is_listed(self.file)
        self.settings = read_json(self.file) if self.found else {}
        for key in _LANGUAGE_MODEL_SECTIONS:
            self.settings |= self.section(key)

    @property
    def family(self) -> str | None:
        """The model type, or else the architecture, in one spelling: gpt_oss and GptOssForCausalLM are "gptoss"."""
        name = self.settings.get("model_type") or self.settings.get("architectures")
        if not name:
            return None
        letters = re.sub("[^a-z0-9]", "", str(name).lower())
        return re.sub("(text|forcausallm|forconditionalgeneration)$", "", letters)

    def wrong(self, key: str, needed: str, value: object) -> ValueError:
        return ValueError(f"{key} in {self.file} must be {needed}, but is {value!r:.100}")

    def section(self, key: str) -> dict[str, Any]:
        section = self.settings.get(key) or {}
        if not isinstance(section, dict):
            raise self.wrong(key, "an object", section)
        return section

    def size(self, *keys: str) -> int | None:
        """The first of `keys` that is set, as a positive integer."""
        for key in keys:
            value = self.settings.get(key)
            if value is not None:
                most = MAX_EXPERT_COUNT if key in EXPERT_COUNT_KEYS else _MAX_SIZE
                if not _is_number(value) or not 1 <= value <= most or value != int(value):
                    raise self.wrong(key, f"an integer from 1 to {most}", value)
                return int(value)
        return None

    def required_size(self, *keys: str) -> int:
        value = self.size(*keys)
        if value is None:
            raise ValueError(f"{self.file} has no {' or '.join(keys)}")
        return value

    def number(self, key: str, value: Any) -> float | None:
        """`value`, which stands under `key`, as a number that the kernels can take."""
        if value is None:
            return None
        if not _is_number(value) or not 0 <= value <= _MAX_FP32:
            raise self.wrong(key, "a number that is finite in fp32, and not below 0", value)
        return float(value)


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


@dataclass(frozen=True)
class ModelShapes:
    """What decides which kernels a checkpoint needs. A size is None where the model has no such part."""

    formats: tuple[str, ...]  # "mxfp4", "nvfp4", or both where the config leaves it open
    hidden: int
    intermediate: int
    experts: int
    top_k: int
    bias: bool
    vocabulary: int | None
    streams: int | None
    index_heads: int | None
    index_top_k: int | None


def read_model_shapes(config: Config) -> ModelShapes:
    """Reads the JSON files alone, so that an image can be warmed up without the weights."""
    if not config.found:
        raise FileNotFoundError(f"{config.file} is missing")
    hidden = config.size(*HIDDEN_KEYS)
    if hidden is None:
        raise ValueError(f"{config.file} has no hidden_size, as a model's config would; a manifest is written in TOML")
    return ModelShapes(
        hidden=hidden,
        experts=config.required_size(*EXPERT_COUNT_KEYS),
        intermediate=config.required_size(*INTERMEDIATE_KEYS),
        top_k=config.required_size("num_experts_per_tok", "experts_per_token", "num_experts_per_token"),
        formats=_declared_formats(config),
        bias=config.family == "gptoss",
        vocabulary=config.size("vocab_size"),
        streams=config.size("hc_mult"),
        index_heads=config.size("index_n_heads"),
        index_top_k=config.size("index_topk"),
    )


def _declared_formats(config: Config) -> tuple[str, ...]:
    quantization = config.section("quantization_config")
    modelopt_file = config.file.with_name("hf_quant_config.json")
    modelopt = read_json(modelopt_file) if is_listed(modelopt_file) else {}
    # Writers name the format under many keys, at any depth. A key for the experts alone overrules the others, and
    # all overrule `expert_dtype`, which a conversion of DeepSeek-V4 to NVFP4 keeps from the release.
    words = list(_words_about_weights([quantization, modelopt]))
    for declared in str(quantization.get("moe_quant_algo")).lower(), " ".join(words):
        if formats := tuple(name for name in _FORMATS if name in declared):
            return formats
    expert_dtype = config.settings.get("expert_dtype") or quantization.get("expert_dtype")
    if str(expert_dtype).lower() == "fp4":
        return ("mxfp4",)
    method = str(quantization.get("quant_method")).lower()
    if expert_dtype is None and config.family in ("deepseekv4", "deepseekv41") and method.endswith("fp8"):
        return ("mxfp4",)  # as vLLM reads it: "fp8" there speaks of the other weights
    # Unquantized experts take the format that `register(quantize=)` asks for. Quark calls both formats "fp4".
    if not (quantization or modelopt) or (method == "quark" and "fp4" in words):
        return _FORMATS
    raise ValueError(
        f'{config.file} declares no 4-bit experts: it has no "expert_dtype": "fp4", and its quantization_config names '
        "neither NVFP4 nor MXFP4. If you quantize them yourself, pass a manifest or the packed Experts instead"
    )


def _words_about_weights(node: object) -> Iterator[str]:
    """The strings at any depth of a quantization_config, in lower case."""
    if isinstance(node, dict):
        node = [value for key, value in node.items() if not _NOT_ABOUT_WEIGHTS.search(key.lower())]
    if isinstance(node, list):
        for value in node:
            yield from _words_about_weights(value)
    elif isinstance(node, str):
        yield node.lower()


def refuse_online_transforms(config: Config) -> None:
    """compressed-tensors can rotate the weights and leave the inverse rotation of the rows to run time."""
    transforms = config.section("quantization_config").get("transform_config") or {}
    try:
        groups = transforms.get("config_groups", {}).items()
        locations = [(name, step["location"]) for name, group in groups for step in group.get("apply", ())]
    except (AttributeError, KeyError, TypeError):
        needed = 'of the form {"config_groups": {NAME: {"apply": [{"location": ...}]}}}'
        raise config.wrong("transform_config", needed, transforms) from None
    for name, location in locations:
        # The first two are folded into the weights, and the others belong to attention.
        if location not in ("weight_input", "weight_output", "q_attn", "k_cache"):
            raise ValueError(f"transform_config in {config.file} has {name}, which transforms rows at run time")
