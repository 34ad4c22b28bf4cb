"""From a spec to its compiled code: look in the bundles, then in the user's cache, and compile on a miss."""

import contextlib
import logging
import os
import threading
import time
from collections.abc import Iterator
from pathlib import Path

from dsv4_cute.jit import environment, worker
from dsv4_cute.jit.errors import Cancelled, KernelError
from dsv4_cute.jit.key import key_of, recipe_of, sources_changed
from dsv4_cute.jit.spec import KernelSpec
from dsv4_cute.jit.store import Entry, Store, Untrusted, UnusableEntry

log = logging.getLogger("dsv4_cute")
CACHE_DIR_REMEDY = "Set DSV4_CUTE_CACHE_DIR to a private, writable folder."

_unsaved: dict[tuple[str, int], Entry] = {}  # by key and CUDA flavour: built here, but the cache could not take them
_warned: dict[Path | None, object] = {}
_building: dict[str, threading.Lock] = {}  # by key; threads need these where the file system has no locks
os.register_at_fork(after_in_child=_building.clear)


def user_store() -> Store | None:
    """The writable cache; None if there is no home folder to keep it in."""
    folder = environment.cache_folder()
    return Store(folder) if folder else None


def stores() -> list[Store]:
    """In the order in which they are searched."""
    bundles = [Store(folder, is_bundle=True) for folder in environment.bundle_folders()]
    return [*bundles, cache] if (cache := user_store()) else bundles


def compiling_forbidden() -> bool:
    return environment.is_set("DSV4_CUTE_NO_COMPILE")


def is_unsaved(entry: Entry) -> bool:
    """Whether the entry will be lost with this process."""
    return (entry.key, entry.toolchain.cuda) in _unsaved


def find(spec: KernelSpec, arch: str, cuda: int) -> Entry | str:
    """A sound entry that this host can load, or else the cause of the miss."""
    key = key_of(recipe_of(spec, arch))
    if entry := _unsaved.get((key, cuda)):
        return entry
    causes = []
    for store in stores():
        if fault := store.fault():
            _warn_once(store, "ignoring the kernel %s: %s", "bundle" if store.is_bundle else "cache", fault)
            causes.append(fault)
            continue
        for folder in reversed(store.variants(key)):
            try:
                entry = store.read(folder)
            except UnusableEntry as error:
                if isinstance(error, Untrusted):
                    _warn_once(store, "ignoring compiled kernels: %s", error)
                causes.append(f"{folder}: {error}")
                continue
            if not (mismatch := entry.toolchain.mismatch(cuda)):
                return entry
            causes.append(f"{folder}: {mismatch}")
    return "; ".join(causes) or "not in the cache"


def obtain(spec: KernelSpec, arch: str, cuda: int, cancelled: threading.Event | None = None) -> tuple[Entry, bool]:
    """The kernel, and whether this call compiled it.

    Signals reach only the main thread. So a caller that runs this in another passes `cancelled`, and sets it to end
    the wait for a lock or for the compiler.
    """
    found = find(spec, arch, cuda)
    if isinstance(found, Entry):
        return found, False
    require_compiler(f"{spec} for {arch}", found, f'dsv4-cute cache build "{spec}" --arch {arch} --cuda {cuda}')
    store, recipe = user_store(), recipe_of(spec, arch)
    cancelled = cancelled or threading.Event()
    with _sole_builder(key_of(recipe), store, cancelled):
        found = find(spec, arch, cuda)
        if isinstance(found, Entry):
            return found, False
        start = time.perf_counter()
        toolchain, binary = worker.compile_in_worker(spec, arch, cuda, store.root if store else None, cancelled)
        if sources_changed(spec.name):
            raise KernelError(f"the source of {spec.name} changed while this process was running: restart it")
        log.info("compiled %s for %s in %.1f s (%s)", spec, arch, time.perf_counter() - start, found)
        # The caller gets these bytes, not a copy read back: on NFS a new file may not be readable at once.
        entry = Entry(recipe, toolchain, binary, time.time())
        _save(entry, store)
        return entry, True


def require_compiler(what: str, cause: str, remedy: str) -> None:
    if compiling_forbidden():
        obstacle = "DSV4_CUTE_NO_COMPILE is set"
    elif not worker.compiler_installed():
        obstacle = "nvidia-cutlass-dsl is not installed"
    else:
        return
    raise KernelError(
        f"cannot load {what} ({cause}), and {obstacle}. Where compiling is possible, run: {remedy}\n"
        "Then ship the result with `dsv4-cute cache export DIR`, and name DIR in DSV4_CUTE_BUNDLES."
    )


@contextlib.contextmanager
def _sole_builder(key: str, store: Store | None, cancelled: threading.Event) -> Iterator[None]:
    """Wait for the other threads that build `key`, and then for the other processes."""
    lock = _building.setdefault(key, threading.Lock())
    while not lock.acquire(timeout=0.05):
        if cancelled.is_set():
            raise Cancelled
    try:
        with store.building(key, cancelled) if store else contextlib.nullcontext():
            yield
    finally:
        lock.release()


def _save(entry: Entry, store: Store | None) -> None:
    """Put it in the cache or, failing that, keep it for this process."""
    problem = "there is no home folder to keep the kernel cache in"
    if store:
        try:
            store.publish(entry)
            return
        except OSError as error:
            problem = f"cannot write to the kernel cache {store.root} ({error.strerror or error})"
    _unsaved[entry.key, entry.toolchain.cuda] = entry
    _warn_once(store, "%s, so new kernels last only as long as this process. %s", problem, CACHE_DIR_REMEDY)


def _warn_once(store: Store | None, message: str, *arguments: object) -> None:
    mark = object()
    if _warned.setdefault(store.root if store else None, mark) is mark:
        log.warning(message, *arguments)
