"""From a spec to its compiled code: look in the bundles, then in the user's cache, and compile on a miss."""

import logging
import os
import threading
import time
from pathlib import Path

import platformdirs

from dsv4_cute.jit import worker
from dsv4_cute.jit.errors import KernelError
from dsv4_cute.jit.key import key_of, recipe_of, sources_changed
from dsv4_cute.jit.spec import KernelSpec
from dsv4_cute.jit.store import Entry, Store, Untrusted, UnusableEntry

log = logging.getLogger("dsv4_cute")

_unsaved: dict[tuple[str, int], Entry] = {}  # by key and CUDA flavour: built here, but the cache could not take them
_warned: dict[Path, object] = {}
_building: dict[str, threading.Lock] = {}  # by key; threads need these where the file system has no locks
os.register_at_fork(after_in_child=_building.clear)


def user_store() -> Store:
    folder = os.environ.get("DSV4_CUTE_CACHE_DIR") or platformdirs.user_cache_dir("dsv4_cute")
    return Store(Path(os.path.expanduser(folder)).absolute())


def bundles() -> list[Store]:
    folders = filter(None, os.environ.get("DSV4_CUTE_BUNDLES", "").split(os.pathsep))
    return [Store(Path(os.path.expanduser(folder)).absolute(), is_bundle=True) for folder in folders]


def compiling_forbidden() -> bool:
    return os.environ.get("DSV4_CUTE_NO_COMPILE", "").strip().lower() not in ("", "0", "false", "no", "off")


def is_unsaved(entry: Entry) -> bool:
    """Whether the entry will be lost with this process."""
    return (entry.key, entry.toolchain.cuda) in _unsaved


def find(spec: KernelSpec, arch: str, cuda: int) -> Entry | str:
    """A sound entry that this host can load, or else the cause of the miss."""
    key = key_of(recipe_of(spec, arch))
    if entry := _unsaved.get((key, cuda)):
        return entry
    causes = []
    for store in *bundles(), user_store():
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


def obtain(spec: KernelSpec, arch: str, cuda: int) -> tuple[Entry, bool]:
    """The kernel, and whether this call compiled it."""
    found = find(spec, arch, cuda)
    if isinstance(found, Entry):
        return found, False
    require_compiler(f"{spec} for {arch}", found, f'dsv4-cute cache build "{spec}" --arch {arch} --cuda {cuda}')
    store, recipe = user_store(), recipe_of(spec, arch)
    key = key_of(recipe)
    with _building.setdefault(key, threading.Lock()), store.building(key):
        found = find(spec, arch, cuda)
        if isinstance(found, Entry):
            return found, False
        start = time.perf_counter()
        toolchain, binary = worker.compile_in_worker(spec, arch, cuda, store.root)
        if sources_changed(spec.name):
            raise KernelError(f"the source of {spec.name} changed while this process was running: restart it")
        log.info("compiled %s for %s in %.1f s (%s)", spec, arch, time.perf_counter() - start, found)
        # The caller gets these bytes, not a copy read back: on NFS a new file may not be readable at once.
        entry = Entry(recipe, toolchain, binary, time.time())
        try:
            store.publish(entry)
        except OSError as error:
            _unsaved[key, cuda] = entry
            _warn_once(
                store,
                "cannot write to the kernel cache %s (%s), so new kernels last only as long as this process. "
                "Set DSV4_CUTE_CACHE_DIR to a private, writable folder.",
                store.root,
                error.strerror or error,
            )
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


def _warn_once(store: Store, message: str, *arguments: object) -> None:
    mark = object()
    if _warned.setdefault(store.root, mark) is mark:
        log.warning(message, *arguments)
