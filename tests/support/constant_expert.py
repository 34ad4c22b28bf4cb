"""Experts whose answer can be worked by hand: for x all 1, gate is 16, up is -32, and down takes the mean."""

import torch

from dsv4_cute import run_moe
from tests.support.checkpoints import HF_NAMES, LAYER, Sample

HIDDEN, INTERMEDIATE = 256, 128
UNLIMITED, V4_LIMITED = -512.0, -99.995  # 16 x -32, and silu(10) x -10
_MATRICES = {  # the shape, the byte of two codes of 1 or of -1, and the scale's exponent
    "gate_proj": ((INTERMEDIATE, HIDDEN), 0x22, -4),
    "up_proj": ((INTERMEDIATE, HIDDEN), 0xAA, -3),
    "down_proj": ((HIDDEN, INTERMEDIATE), 0x22, -7),
}


def constant_sample(scales="weight_scale", nvfp4=False, layers=(LAYER,), **config):
    tensors = {}
    for layer in layers:
        for name, ((rows, columns), byte, exponent) in _MATRICES.items():
            stem = f"{HF_NAMES[0].format(layer)}0.{name}"
            tensors[f"{stem}.weight"] = torch.full((rows, columns // 2), byte, dtype=torch.uint8)
            if nvfp4:
                tensors[f"{stem}.{scales}"] = torch.ones(rows, columns // 16).to(torch.float8_e4m3fn)
                tensors[f"{stem}.weight_scale_2"] = torch.tensor(2.0**exponent)
            else:
                tensors[f"{stem}.{scales}"] = torch.full((rows, columns // 32), 127 + exponent, dtype=torch.uint8)
    return Sample(tensors, {"model_type": "some_moe", "hidden_act": "silu"} | config, gate_up=None, down=None)


def run_on_ones(experts, tokens=1):
    x = torch.ones(tokens, HIDDEN, dtype=torch.bfloat16, device=experts.device)
    ids = torch.zeros(tokens, 1, dtype=torch.int32, device=experts.device)
    return run_moe(x, experts, ids, torch.ones(tokens, 1, device=experts.device))
