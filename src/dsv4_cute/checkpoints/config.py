"""What a checkpoint's config.json says about its experts."""

import json
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dsv4_cute.checkpoints.files import is_listed, read_json

HIDDEN_KEYS = ("hidden_size",)
INTERMEDIATE_KEYS = ("moe_intermediate_size", "intermediate_size")
EXPERT_COUNT_KEYS = ("n_routed_experts", "num_local_experts", "num_experts")


class Config:
    """The settings of the language model. With no config.json, every setting is absent."""

    def __init__(self, path: Path) -> None:
        self.file = (path if path.is_dir() else path.parent) / "config.json"
        self.found = is_listed(self.file)
        self.settings = read_json(self.file) if self.found else {}
        self.settings |= self.section("text_config")  # multimodal models nest the language model's settings

    def section(self, key: str) -> dict[str, Any]:
        section = self.settings.get(key) or {}
        if not isinstance(section, dict):
            raise ValueError(f"{key} in {self.file} must be an object, but is {section!r}")
        return section

    def size(self, *keys: str) -> int | None:
        """The first of `keys` that is set, as a positive integer."""
        for key in keys:
            value = self.number(key)
            if value is not None:
                if value < 1 or value != int(value):
                    raise ValueError(f"{key} in {self.file} must be a positive integer, but is {self.settings[key]}")
                return int(value)
        return None

    def required_size(self, *keys: str) -> int:
        value = self.size(*keys)
        if value is None:
            raise ValueError(f"{self.file} has no {' or '.join(keys)}")
        return value

    def number(self, key: str, default: float | None = None) -> float | None:
        value = self.settings.get(key, default)
        if value is None:
            return None
        if isinstance(value, bool) or not isinstance(value, int | float) or not 0 <= value < math.inf:
            raise ValueError(f"{key} in {self.file} must be a finite number, not below 0, but is {value!r}")
        return float(value)


@dataclass(frozen=True)
class ModelShapes:
    """What decides which kernels a checkpoint needs. A size is None where the model has no such part."""

    format: str  # "nvfp4" or "mxfp4"
    hidden: int
    intermediate: int
    experts: int
    top_k: int
    bias: bool
    vocabulary: int | None
    streams: int | None
    index_heads: int | None
    index_top_k: int | None


def read_model_shapes(path: Path) -> ModelShapes:
    """Reads the JSON files alone, so that an image can be warmed up without the weights."""
    config = Config(path)
    if not config.found:
        raise FileNotFoundError(f"{config.file} is missing")
    return ModelShapes(
        format=_declared_format(config),
        hidden=config.required_size(*HIDDEN_KEYS),
        intermediate=config.required_size(*INTERMEDIATE_KEYS),
        experts=config.required_size(*EXPERT_COUNT_KEYS),
        top_k=config.required_size("num_experts_per_tok", "experts_per_token"),
        bias=config.settings.get("model_type") == "gpt_oss",
        vocabulary=config.size("vocab_size"),
        streams=config.size("hc_mult"),
        index_heads=config.size("index_n_heads"),
        index_top_k=config.size("index_topk"),
    )


def _declared_format(config: Config) -> str:
    quantization = config.section("quantization_config")
    modelopt_file = config.file.with_name("hf_quant_config.json")
    modelopt = read_json(modelopt_file) if is_listed(modelopt_file) else {}
    # Writers name the format under many keys (quant_algo, moe_quant_algo, format, quant_method), at any depth.
    declared = json.dumps([quantization, modelopt]).lower()
    # NVFP4 comes first: a conversion of DeepSeek-V4 keeps the release's `expert_dtype`.
    for name in ("nvfp4", "mxfp4"):
        if name in declared:
            return name
    if "fp4" in (config.settings.get("expert_dtype"), quantization.get("expert_dtype")):
        return "mxfp4"
    raise ValueError(
        f'{config.file} declares no 4-bit experts: it has no "expert_dtype": "fp4", '
        "and its quantization_config names neither NVFP4 nor MXFP4"
    )
