"""Find the kernels that GPU tests and benchmarks launch, by running them without a GPU.

They get meta tensors, which take the GPU's path through each operation; launches are recorded and checked, not run.
"""

import argparse
import contextlib
import dataclasses
import io
import json
import os
import runpy
import sys
import traceback
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import pytest

from dsv4_cute.jit import Gpu, KernelSpec
from dsv4_cute.jit.runtime import recording
from tools.fake_gpu import fake_gpu
from tools.gpu_host import ROOT, benchmark_modules
from tools.lenient import compile_leniently, lenient_checks
from tools.signature import launch_mismatches

H100 = Gpu("sm_90a", 132)


@dataclasses.dataclass
class DryRun:
    """`problems` holds what would fail on a GPU, and what ended early and so may need more kernels."""

    gpu: Gpu = H100
    specs: set[KernelSpec] = dataclasses.field(default_factory=set)
    problems: list[str] = dataclasses.field(default_factory=list)
    _launches: list[Any] = dataclasses.field(default_factory=list)
    _mismatched: set[str] = dataclasses.field(default_factory=set)

    def tests(self, arguments: Sequence[str]) -> None:
        """Run the GPU tests among those that pytest's `arguments` select."""
        options = [
            "-m",
            "gpu and not no_dry_run",
            "-q",
            "--assert=plain",
            "--tb=short",
            "-p",
            "no:cacheprovider",
            "--no-header",
        ]
        with self._faking():
            status = pytest.main([*options, *arguments], plugins=[_Plugin(self)])
        if status not in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED):
            self.problems.append(f"pytest {' '.join(arguments)}: {pytest.ExitCode(status).name}")

    def script(self, command: Sequence[str]) -> None:
        """Run `script.py arguments` or `-m module arguments`. What it prints is meaningless, and dropped."""
        is_module = command[0] == "-m"
        argv = list(command[1:] if is_module else command)
        try:
            with self._faking(), mock.patch.object(sys, "argv", argv), contextlib.redirect_stdout(io.StringIO()):
                if is_module:
                    runpy.run_module(argv[0], run_name="__main__", alter_sys=True)
                else:
                    exec(compile_leniently(argv[0]), {"__name__": "__main__", "__file__": argv[0]})
        except (Exception, SystemExit) as error:
            if not isinstance(error, SystemExit) or error.code:
                traceback.print_exc()
                self.problems.append(f"{' '.join(command)} ended early: {error!r}")

    def everything(self) -> None:
        """All GPU tests and all benchmarks. The working directory must be the repository's root."""
        self.tests([])
        for module in benchmark_modules():
            self.script(["-m", module])

    @contextlib.contextmanager
    def _faking(self) -> Iterator[None]:
        with recording(self.gpu) as self._launches, fake_gpu(self.gpu), lenient_checks():
            try:
                yield
            finally:
                self.collect(" ".join(sys.argv))

    def collect(self, origin: str) -> None:
        """Take in the launches recorded so far."""
        for spec, arguments in self._launches:
            self.specs.add(spec)
            if arguments is None or spec.name in self._mismatched:  # None: warm-up only loads it
                continue
            if wrong := launch_mismatches(spec, arguments):
                self._mismatched.add(spec.name)  # once is enough
                self.problems.append(f"{origin} launches {spec} wrongly: {'; '.join(wrong)}")
        self._launches.clear()


class _Plugin:
    def __init__(self, run: DryRun) -> None:
        self.run = run

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self.run.collect(report.nodeid)
        if report.failed:
            self.run.problems.append(f"{report.nodeid} ended early")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("result", type=Path, help="a JSON file for the kernels and the problems")
    result = parser.parse_args().result.resolve()
    os.chdir(ROOT)
    run = DryRun()
    run.everything()
    kernels = [[spec.name, dict(spec.settings)] for spec in sorted(run.specs, key=str)]
    result.write_text(json.dumps({"kernels": kernels, "problems": run.problems}))


if __name__ == "__main__":
    main()
