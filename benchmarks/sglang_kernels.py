"""SGLang's kernels (sglang 0.5.16), without its server."""

import functools
import importlib
import importlib.util
import sys
from types import ModuleType
from unittest import mock

_SERVER_MODULES = "utils", "srt", "srt.environ", "srt.utils", "srt.utils.common", "srt.utils.custom_op"


@functools.cache
def sglang_kernels(module: str) -> ModuleType:
    """One module of `sglang.jit_kernel` alone: importing its packages would pull in the whole server."""
    server = mock.Mock(get_cuda_version=lambda: (13, 0))
    server.is_hip = server.is_xpu = server.is_gfx942_supported = lambda *_: False
    server.register_custom_op = lambda function=None, **_: function or (lambda function: function)
    for name in _SERVER_MODULES:
        sys.modules.setdefault(f"sglang.{name}", server)
    words = ["sglang", "jit_kernel", *module.split(".")]
    for package in (".".join(words[:count]) for count in range(1, len(words))):
        if package not in sys.modules:
            sys.modules[package] = importlib.util.module_from_spec(importlib.util.find_spec(package))
    return importlib.import_module(".".join(words))
