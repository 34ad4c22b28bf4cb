"""SGLang's `sglang` command, with the stand-ins. Its workers import this module too, and so get them."""

import os
import pkgutil

from tests.servers.sglang import stand_ins

if stand_ins.NVIDIA_MODEL in os.environ:
    import tests.servers.sglang.nvidia_on_cpu  # noqa: F401

if __name__ == "__main__":
    import sglang.srt.models
    from sglang.cli.main import main

    models = {module.name for module in pkgutil.iter_modules(sglang.srt.models.__path__)}
    unused = models - {"deepseek_v4", "gpt_oss", "qwen3", "qwen3_moe"}  # a worker takes ten seconds to import them
    os.environ["SGLANG_DISABLED_MODEL_ARCHS"] = ",".join(unused)
    main()
