"""Weights as release 0.1.0 (commit 505a4c9) pickled them. The files beside this one must never be written again.

They came from running this file with that release on the path. It uses only that release's public names.
"""

import gzip
import pickle
from pathlib import Path

import torch

from dsv4_cute import Experts, Mxfp4Tensor, Nvfp4Tensor, SwiGLU, pack_weights

KINDS = [("nvfp4", "bf16"), ("mxfp4", "bf16"), ("mxfp4", "fp8"), ("nvfp4", "fp4")]
FILES = {name: Path(__file__).with_name(f"{name}.gz") for name in ("pickle", "torch_save")}
MATRIX = (80, 160)  # more than one slab and one k-tile


def scrambled(low, high, *shape):
    """Bytes that do not depend on torch's random numbers."""
    index = torch.arange(torch.Size(shape).numel())
    return (low + (index * index * 7919 + index * 104729) % 65521 % (high - low)).to(torch.uint8).view(shape)


def source(format, shape):
    """MXFP4's scales are close enough that no layout re-rounds them."""
    *rows, k = shape
    codes = scrambled(0, 256, *rows, k // 2)
    if format == "mxfp4":
        return Mxfp4Tensor(codes, scrambled(114, 125, *rows, k // 32))
    return Nvfp4Tensor(codes, scrambled(0, 0x7F, *rows, k // 16), scrambled(1, 256, *rows, 1) / 2**18)


def stored_objects(format, compute):
    """A `PackedWeights` of one matrix, and `Experts` with biases."""
    gate_up, down = (
        pack_weights(source(format, shape), bias=scrambled(0, 256, *shape[:2]) / 256 - 0.5, compute=compute)
        for shape in [(2, 64, 32), (2, 32, 32)]
    )
    return pack_weights(source(format, MATRIX), compute=compute), Experts(gate_up, down, SwiGLU(7.0, 1.702, 1.0))


if __name__ == "__main__":
    objects = {kind: stored_objects(*kind) for kind in KINDS}
    for name, dump in ("pickle", pickle.dump), ("torch_save", torch.save):
        with gzip.open(FILES[name], "wb") as file:
            dump(objects, file)
