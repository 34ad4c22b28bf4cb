"""SGLang's `sglang` command, with stand-ins if there is no GPU. Its workers import this module too, and so get them."""

import importlib
import os
import pkgutil

import torch

ON_CPU = not torch.cuda.is_available()
WATCHED = "DSV4_TEST_REPORTS" in os.environ  # by the tests of DSV4_CUTE_OPS

for name, wanted in {"stand_ins": ON_CPU, "nvidia_on_cpu": ON_CPU and WATCHED, "reporting": WATCHED}.items():
    if wanted:
        importlib.import_module(f"tests.servers.sglang.{name}")

if __name__ == "__main__":
    import sglang.srt.models
    from sglang.cli.main import main

    models = {module.name for module in pkgutil.iter_modules(sglang.srt.models.__path__)}
    unused = models - {"deepseek_v4", "gpt_oss", "qwen3", "qwen3_moe"}  # a worker takes ten seconds to import them
    os.environ["SGLANG_DISABLED_MODEL_ARCHS"] = ",".join(unused)
    main()
