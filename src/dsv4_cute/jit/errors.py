"""Why a kernel could not be had."""


class KernelError(RuntimeError):
    """A kernel is in no cache and may not or could not be compiled. The message says what to do."""


class UnsupportedGpu(RuntimeError):
    """There are no kernels for this GPU."""


class SelfCheckFailed(RuntimeError):
    """A kernel that checks itself at its first use gave a wrong result."""
