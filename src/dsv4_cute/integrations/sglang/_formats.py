"""The four checkpoint formats, as SGLang's loaders see them."""

from typing import Any, NamedTuple

import torch

from dsv4_cute.integrations._serving import refuse


class Format(NamedTuple):
    """The names that SGLang looks for after `w13_` and `w2_`. It converts values, so the types must be the file's."""

    number_format: str
    block: int
    code_type: torch.dtype
    scale_type: torch.dtype
    codes: str = "weight"
    scales: str = "weight_scale"
    global_scales: str | None = None
    input_scales: str | None = None  # loaded and dropped: we do not round rows by a calibrated scale
    divides: bool = False  # whether the global scales are divisors


V4 = Format("mxfp4", 32, torch.int8, torch.float8_e8m0fnu, scales="weight_scale_inv")
GPT_OSS = Format("mxfp4", 32, torch.uint8, torch.uint8)
MODELOPT = Format(
    "nvfp4", 16, torch.uint8, torch.float8_e4m3fn, global_scales="weight_scale_2", input_scales="input_scale"
)
COMPRESSED_TENSORS = MODELOPT._replace(
    codes="weight_packed", global_scales="weight_global_scale", input_scales="input_global_scale", divides=True
)

# By the class that would serve the layer without us. A subclass loads in ways of its own, so it does not count.
_FORMAT_OF_METHOD = {
    "Mxfp4FlashinferCutlassMoEMethod": V4,  # these three are for the draft layers of V4 in NVFP4
    "Mxfp4FlashinferTrtllmMoEMethod": V4,
    "Mxfp4MarlinMoEMethod": V4,
    "CompressedTensorsW4A4Nvfp4MoE": COMPRESSED_TENSORS,
    "CompressedTensorsW4A16Nvfp4MoE": COMPRESSED_TENSORS,
}


def format_of(layer: Any) -> Format:
    """Ask SGLang how it would serve the layer, since that applies the checkpoint's lists of excluded layers."""
    config = layer.quant_config
    method: Any = None if config is None else config.get_quant_method(layer, layer.layer_name)
    method, layer.scheme = layer.scheme or method, None  # compressed-tensors leaves its real choice on the layer
    name = "UnquantizedFusedMoEMethod" if method is None else type(method).__name__
    if name == "Fp8MoEMethod" and method.is_fp4_expert:
        return V4
    if name == "Mxfp4MoEMethod" and config.get_name() == "mxfp4":
        return GPT_OSS
    if name == "ModelOptNvFp4FusedMoEMethod":
        _check_modelopt(method.quant_config)
        return MODELOPT
    flag = "--speculative-moe-runner-backend" if layer.is_draft else "--moe-runner-backend"
    quantization = None if config is None else config.get_name()
    experts = f"{layer.layer_name} as its {flag}: with quantization {quantization}, SGLang would run it by {name}"
    refuse({f"{experts}, and we take only MXFP4 as in V4 or gpt-oss, and NVFP4": name not in _FORMAT_OF_METHOD})
    return _FORMAT_OF_METHOD[name]


def _check_modelopt(config: Any) -> None:
    refuse(
        {
            "--quantization modelopt_fp4 on a checkpoint that is not NVFP4": not config.is_checkpoint_nvfp4_serialized,
            "quant_algo NVFP4_AWQ": config.is_awq,
            f"group_size {config.group_size}": config.group_size != MODELOPT.block,
        }
    )
