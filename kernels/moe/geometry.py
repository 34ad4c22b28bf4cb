"""Sizes and codes that the expert layer's kernels and their launchers agree on. Plain Python."""

WEIGHT_TYPES = ("fp32", "bf16", "fp16")  # of `topk_weights`; the small-batch kernel is told a place in this list
LIVE_ROW_WARPS = 4  # in a block of `ConvertLiveRows`
