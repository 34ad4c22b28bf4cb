"""Run tests or benchmarks from the bundle of `make bundle`, on a GPU host with no network and no compiler.

python3 tools/gpu_host.py test [pytest arguments]       the GPU tests, four files at a time; -n 8 makes it eight
python3 tools/gpu_host.py memcheck [pytest arguments]   the same under compute-sanitizer; also racecheck, initcheck
python3 tools/gpu_host.py bench [NAME [arguments]]      benchmarks/NAME.py, or all of them
python3 tools/gpu_host.py python [arguments]            anything else
"""

import hashlib
import os
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
BUNDLE = ROOT / "build" / "gpu"
SANITIZERS = ("memcheck", "racecheck", "initcheck")
_NEED_NO_GPU = ("head_accuracy", "perplexity", "plot")
_NEED_A_SERVER = ("serving",)
_TEST_PROCESSES = 4
_INSTALL_TIME = 1_600_000_000  # any fixed time serves


def benchmark_modules() -> list[str]:
    """The GPU benchmarks. Run without arguments, each must launch every kernel that its options can select."""
    paths = sorted((ROOT / "benchmarks").glob("*.py"))
    scripts = [path.stem for path in paths if 'if __name__ == "__main__"' in path.read_text()]
    return [f"benchmarks.{name}" for name in scripts if name not in _NEED_NO_GPU + _NEED_A_SERVER]


def commands_for(task: str, arguments: list[str]) -> list[list[str]]:
    pytest = [sys.executable, "-m", "pytest", "-m", "gpu", "--dist", "loadfile"]
    if task == "test":
        return [[*pytest, "-n", str(_TEST_PROCESSES), *arguments]]
    if task in SANITIZERS:
        # Watching only our kernels saves most of the time, but initcheck must see torch's writes too.
        only_ours = [] if task == "initcheck" else ["--kernel-name", "kns=kernel_cutlass"]
        # cuda-python probes the driver for functions that it may lack, which memcheck would count as errors.
        options = ["--tool", task, "--error-exitcode", "1", "--report-api-errors", "no", *only_ours]
        return [["compute-sanitizer", *options, *pytest, *arguments]]
    if task == "bench":
        modules = [f"benchmarks.{arguments[0]}"] if arguments else benchmark_modules()
        return [[sys.executable, "-m", module, *arguments[1:]] for module in modules]
    if task == "python":
        return [[sys.executable, *arguments]]
    raise SystemExit(__doc__)


def install(wheels: list[Path], parent: Path) -> Path:
    """A folder under `parent` with the wheels in it, made on first use.

    Humming keys its compile cache on its headers' paths and times, so the same wheels always get the same of both.
    """
    site = parent / hashlib.sha256(" ".join(wheel.name for wheel in wheels).encode()).hexdigest()[:12]
    if site.is_dir():
        return site
    parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=parent) as scratch:
        staged = Path(scratch, "site")
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-index", "--no-deps", "--no-compile"]
        subprocess.run([*pip, f"--target={staged}", *wheels], check=True)
        for path in staged.rglob("*"):
            os.utime(path, (_INSTALL_TIME, _INSTALL_TIME))
        try:
            staged.rename(site)
        except OSError:
            if not site.is_dir():  # or else another command was quicker
                raise
    return site


def main(task: str = "", *arguments: str) -> int:
    commands = commands_for(task, list(arguments))
    wheels = sorted((BUNDLE / "wheels").glob("*.whl"))
    if not wheels or not (BUNDLE / "store").is_dir():
        raise SystemExit(f"{BUNDLE} holds no bundle: run `make bundle` where the compiler is, and copy it here.")
    site = install(wheels, BUNDLE.with_name("site"))  # beside the bundle, so that a new copy of that spares it
    environment = os.environ | {
        "DSV4_CUTE_BUNDLES": str(BUNDLE / "store"),
        "DSV4_CUTE_NO_COMPILE": "1",
        "PYTHONPATH": os.pathsep.join(map(str, [ROOT / "src", ROOT, site])),
        "PYTHONUNBUFFERED": "1",
    }
    if task == "test":
        environment.setdefault("OMP_NUM_THREADS", str(max(1, len(os.sched_getaffinity(0)) // _TEST_PROCESSES)))
    if task in SANITIZERS:  # or an access beyond a tensor would land in torch's pool, and look sound
        environment["PYTORCH_NO_CUDA_MEMORY_CACHING"] = "1"
    failures = [command for command in commands if subprocess.run(command, cwd=ROOT, env=environment).returncode]
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
