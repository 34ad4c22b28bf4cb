"""Sizes that the quantizer kernels and their launchers agree on."""

RUN = 16  # consecutive values in one thread: an NVFP4 block
LANE_GROUPS = (16, 32, 64, 128, 256, 512)  # FP8 groups that are a power of two of runs, within one warp
PARTIAL_MAXIMA = 128  # blocks that search for a tensor's largest magnitude; one warp reads all results with one load
