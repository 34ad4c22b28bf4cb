"""Why a kernel could not be had."""


class KernelError(RuntimeError):
    """A kernel is in no cache and may not or could not be compiled. The message says what to do."""


class InvalidSpec(KernelError):
    """There is no such kernel class, or it does not take these settings."""


class Cancelled(Exception):
    """Ends a thread of a build that its caller has given up, as on Ctrl-C."""


class UnsupportedGpu(RuntimeError):
    """There are no kernels for this GPU."""


class SelfCheckFailed(RuntimeError):
    """A kernel that checks itself at its first use gave a wrong result."""
