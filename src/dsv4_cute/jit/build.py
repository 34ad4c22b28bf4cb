"""Building many kernels at once."""

import os
import threading
from collections.abc import Iterable
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from pathlib import Path
from typing import NamedTuple

from dsv4_cute.jit import cache, worker
from dsv4_cute.jit.errors import KernelError
from dsv4_cute.jit.progress import Progress
from dsv4_cute.jit.spec import KernelSpec
from dsv4_cute.jit.store import Entry, Store
from dsv4_cute.jit.toolchain import default_cuda

MAX_DEFAULT_JOBS = 8  # each compiler holds about half a gigabyte
HEARTBEAT_S = 5.0


class Build(NamedTuple):
    entries: dict[KernelSpec, Entry]
    built: int  # of those, how many this call compiled


class BuildFailed(KernelError):
    """Some kernels did not compile. The others are in the cache, and in the bundle if one was asked for."""

    def __init__(self, failures: dict[KernelSpec, str]) -> None:
        others = f"\n{len(failures) - 1} more kernels failed." if len(failures) > 1 else ""
        super().__init__(next(iter(failures.values())) + others)
        self.failures = failures


def build_all(
    specs: Iterable[KernelSpec],
    arch: str,
    *,
    cuda: int | None = None,
    folder: Path | None = None,
    jobs: int | None = None,
    progress: Progress | None = None,
    remedy: str | None = None,
) -> Build:
    """Compile what the caches lack, `jobs` at a time, and with `folder` add all of `specs` to a bundle there.

    `progress` is called as kernels are done, and every HEARTBEAT_S while none is. `remedy` is the command that a
    refused miss should name.
    """
    cuda = cuda or default_cuda()
    # Every rank takes the same order, so ranks that start together queue for the same locks and share `jobs`.
    found = {spec: cache.find(spec, arch, cuda) for spec in sorted(set(specs), key=str)}
    entries = {spec: entry for spec, entry in found.items() if isinstance(entry, Entry)}
    missing = [spec for spec in found if spec not in entries]
    if missing and remedy:
        others = f" and {len(missing) - 1} more" if len(missing) > 1 else ""
        cache.require_compiler(f"{missing[0]}{others} for {arch}", str(found[missing[0]]), remedy)
    built = 0
    failures: dict[KernelSpec, KernelError] = {}
    for spec, outcome in _obtain_in_parallel(missing, arch, cuda, jobs, progress).items():
        try:
            entries[spec], compiled = outcome.result()
            built += compiled
        except KernelError as error:
            failures[spec] = error
    if folder is not None:
        export(entries.values(), folder)
    if failures:
        raise BuildFailed({spec: str(error) for spec, error in failures.items()}) from next(iter(failures.values()))
    return Build(entries, built)


def _obtain_in_parallel(
    specs: list[KernelSpec], arch: str, cuda: int, jobs: int | None, progress: Progress | None
) -> dict[KernelSpec, Future[tuple[Entry, bool]]]:
    """The finished futures. An exception here, such as Ctrl-C's, stops the threads and their compilers at once."""
    if not specs:
        return {}
    progress = progress or (lambda done, total: None)
    progress(0, len(specs))
    pool = ThreadPoolExecutor(jobs or min(MAX_DEFAULT_JOBS, len(os.sched_getaffinity(0))))
    cancelled = threading.Event()
    try:
        futures = {spec: pool.submit(cache.obtain, spec, arch, cuda, cancelled) for spec in specs}
        pending = set(futures.values())
        while pending:
            pending = wait(pending, HEARTBEAT_S, FIRST_COMPLETED).not_done
            progress(len(specs) - len(pending), len(specs))
        return futures
    finally:
        cancelled.set()
        pool.shutdown(cancel_futures=True)
        worker.stop_idle_workers()


def require_saved(entries: Iterable[Entry]) -> None:
    """For callers whose whole purpose is to fill the cache."""
    if any(map(cache.is_unsaved, entries)):
        place = f" in {store.root}" if (store := cache.user_store()) else ""
        raise KernelError(f"the kernels were built, but could not be saved{place}")


def export(entries: Iterable[Entry], folder: Path) -> None:
    """Add entries to the bundle in `folder`, making it if need be."""
    bundle = Store(Path(folder), is_bundle=True)
    bundle.create()
    for entry in entries:
        bundle.publish(entry)
