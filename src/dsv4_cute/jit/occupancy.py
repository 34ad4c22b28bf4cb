"""How many clusters a GPU runs at once.

A cluster cannot span two of the chip's processing clusters, and their sizes differ from card to card and under MIG. So
the count does not follow from the number of SMs, and only the driver knows it.
"""

import functools
from typing import Any

import torch

from dsv4_cute.jit.errors import KernelError
from dsv4_cute.jit.runtime import gpu_of

# The driver answers only about a kernel. This one is never launched.
_EMPTY_KERNEL = b".version 8.0\n.target sm_90\n.address_size 64\n.visible .entry empty() { ret; }\n\0"


def resident_clusters(device: torch.device, size: int) -> int:
    """Clusters of `size` blocks that fit together, where each block takes a whole SM."""
    return gpu_of(device).sms // size if device.type == "meta" else _ask_driver(device, size)


@functools.cache
def _ask_driver(device: torch.device, size: int) -> int:
    from cuda.bindings import driver

    def call(function: Any, *arguments: Any) -> Any:
        status, *results = function(*arguments)
        if status != driver.CUresult.CUDA_SUCCESS:
            raise KernelError(f"cannot ask the driver how many clusters fit on {device}: it answered {status.name}")
        return results[0] if results else None

    shared_bytes = gpu_of(device).shared_bytes  # so much that no two blocks share an SM
    cluster = driver.CUlaunchAttribute()
    cluster.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
    cluster.value.clusterDim.x, cluster.value.clusterDim.y, cluster.value.clusterDim.z = size, 1, 1
    config = driver.CUlaunchConfig()
    config.gridDimX, config.gridDimY, config.gridDimZ = size, 1, 1
    config.blockDimX, config.blockDimY, config.blockDimZ = 128, 1, 1
    config.sharedMemBytes, config.attrs, config.numAttrs = shared_bytes, [cluster], 1

    call(driver.cuCtxPushCurrent, call(driver.cuDevicePrimaryCtxRetain, call(driver.cuDeviceGet, device.index)))
    try:
        # The module stays loaded: unloading waits for the GPU, which a graph capture forbids.
        kernel = call(driver.cuModuleGetFunction, call(driver.cuModuleLoadData, _EMPTY_KERNEL), b"empty")
        limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        call(driver.cuFuncSetAttribute, kernel, limit, shared_bytes)
        return int(call(driver.cuOccupancyMaxActiveClusters, kernel, config))
    finally:
        call(driver.cuCtxPopCurrent)
