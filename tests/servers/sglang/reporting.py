"""After each step, a worker writes what spy.py has seen to the folder that DSV4_TEST_REPORTS names."""

import os
import pickle
from pathlib import Path

from sglang.srt.plugins.hook_registry import HookType

from tests.servers import spy
from tests.servers.sglang.worker_hooks import worker_hook

spy.install()


@worker_hook("sglang.srt.model_executor.model_runner.ModelRunner.forward", HookType.AFTER)
def report(*args, **kwargs):
    file = Path(os.environ["DSV4_TEST_REPORTS"]) / f"{os.getpid()}.partial"
    file.write_bytes(pickle.dumps(spy.report(None)))
    file.replace(file.with_suffix(".report"))
