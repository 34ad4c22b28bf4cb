"""The dry run, on a small project of its own. It runs in a subprocess because it starts pytest itself."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.compiler
ROOT = Path(__file__).parents[2]

KERNEL = """
import cutlass
from dsv4_cute.kernels.common.arguments import size, tensor

class Fill:
    def __init__(self, tag): pass
    def arguments(self): return [tensor(cutlass.Float32, size())]
    def __call__(self, out, stream): pass
"""
TESTS = """
import pytest, torch
from dsv4_cute import jit

pytestmark = pytest.mark.gpu

def fill(tag, dtype=torch.float32):
    out = torch.empty(4, dtype=dtype, device="cuda")
    jit.launch(jit.kernel_spec("sample.Fill", tag=tag), out.device, out=out)
    return out

def test_runs_to_its_end():
    assert fill("in an assert").sum() == 4 and fill("after a false term").sum() == 4
    assert 1 / fill("before a division by zero").sum().item()
    torch.testing.assert_close(fill("compared"), torch.ones(4))
    with pytest.raises(ValueError):
        fill("meant to raise")
    torch.compile(fill, fullgraph=True)("compiled")

def test_ends_early():
    raise KeyError

@pytest.mark.no_dry_run
def test_opts_out():
    fill("left out")
    raise KeyError

def test_wrong_dtype():
    fill("wrong", torch.int32)
"""
SCRIPT = """
import sys
from tests.test_sample import fill

assert fill(sys.argv[1]).sum() == 4
"""
DRIVER = """
import json, dsv4_cute.kernels
from tools.dry_run import DryRun

dsv4_cute.kernels.__path__.append(".")
run = DryRun()
run.tests(["tests"])
run.script(["script.py", "from a script"])
run.script(["-m", "tests.script", "from a module"])
print(json.dumps([[spec.settings[0][1] for spec in run.specs], run.problems]))
"""


def test_finds_every_kernel_and_reports_problems(tmp_path):
    (tmp_path / "tests").mkdir()
    files = {"sample.py": KERNEL, "tests/__init__.py": "", "tests/test_sample.py": TESTS}
    for name, text in (files | {"script.py": SCRIPT, "tests/script.py": SCRIPT}).items():
        (tmp_path / name).write_text(text)
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT / "src"), str(ROOT)])}
    done = subprocess.run([sys.executable, "-c", DRIVER], cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr

    tags, (early, wrong) = json.loads(done.stdout.splitlines()[-1])
    assert set(tags) == {
        *("in an assert", "after a false term", "before a division by zero", "compared", "meant to raise"),
        *("compiled", "wrong", "from a script", "from a module"),
    }
    assert "test_ends_early ended early" in early
    assert "test_wrong_dtype" in wrong
    assert "must have dtype torch.float32" in wrong
