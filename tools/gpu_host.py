"""Run tests or benchmarks from the bundle of `make bundle`, on a GPU host with no network and no compiler.

python3 tools/gpu_host.py test [pytest arguments]       the GPU tests
python3 tools/gpu_host.py memcheck [pytest arguments]   the same under compute-sanitizer; also racecheck, initcheck
python3 tools/gpu_host.py bench [NAME [arguments]]      benchmarks/NAME.py, or all of them
python3 tools/gpu_host.py python [arguments]            anything else
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
BUNDLE = ROOT / "build" / "gpu"
SANITIZERS = ("memcheck", "racecheck", "initcheck")
_NEED_NO_GPU = ("head_accuracy", "perplexity", "plot")


def benchmark_modules() -> list[str]:
    """The GPU benchmarks. Run without arguments, each must launch every kernel that its options can select."""
    paths = sorted((ROOT / "benchmarks").glob("*.py"))
    scripts = [path.stem for path in paths if 'if __name__ == "__main__"' in path.read_text()]
    return [f"benchmarks.{name}" for name in scripts if name not in _NEED_NO_GPU]


def commands_for(task: str, arguments: list[str]) -> list[list[str]]:
    pytest = [sys.executable, "-m", "pytest", "-m", "gpu", *arguments]
    if task == "test":
        return [pytest]
    if task in SANITIZERS:
        # Watching only our kernels saves most of the time, but initcheck must see torch's writes too.
        only_ours = [] if task == "initcheck" else ["--kernel-name", "kns=kernel_cutlass"]
        return [["compute-sanitizer", "--tool", task, "--error-exitcode", "1", *only_ours, *pytest]]
    if task == "bench":
        modules = [f"benchmarks.{arguments[0]}"] if arguments else benchmark_modules()
        return [[sys.executable, "-m", module, *arguments[1:]] for module in modules]
    if task == "python":
        return [[sys.executable, *arguments]]
    raise SystemExit(__doc__)


def main(task: str = "", *arguments: str) -> int:
    commands = commands_for(task, list(arguments))
    wheels = sorted((BUNDLE / "wheels").glob("*.whl"))
    if not wheels or not (BUNDLE / "store").is_dir():
        raise SystemExit(f"{BUNDLE} holds no bundle: run `make bundle` where the compiler is, and copy it here.")
    with tempfile.TemporaryDirectory() as site:
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-index", "--no-deps", "--no-compile"]
        subprocess.run([*pip, f"--target={site}", *wheels], check=True)
        environment = os.environ | {
            "DSV4_CUTE_BUNDLES": str(BUNDLE / "store"),
            "DSV4_CUTE_NO_COMPILE": "1",
            "PYTHONPATH": os.pathsep.join([str(ROOT / "src"), str(ROOT), site]),
            "PYTHONUNBUFFERED": "1",
        }
        if task in SANITIZERS:  # or an access beyond a tensor would land in torch's pool, and look sound
            environment["PYTORCH_NO_CUDA_MEMORY_CACHING"] = "1"
        failures = [command for command in commands if subprocess.run(command, cwd=ROOT, env=environment).returncode]
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
