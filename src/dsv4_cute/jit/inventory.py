"""What a store holds, and what can go."""

import contextlib
import time
from pathlib import Path
from typing import Literal, NamedTuple

from dsv4_cute.jit.key import key_of, recipe_of, spec_from_json
from dsv4_cute.jit.spec import KernelSpec
from dsv4_cute.jit.store import DamagedEntry, Entry, OtherFormat, Store, Untrusted

# "stale": sound, but built from other sources than this version's, or in another entry format.
State = Literal["ok", "stale", "damaged", "untrusted"]


class Item(NamedTuple):
    folder: Path
    state: State
    size: int  # bytes
    problem: str | None = None
    entry: Entry | None = None
    spec: KernelSpec | None = None


def survey(store: Store) -> list[Item]:
    """Read and check every entry."""
    items = [_examine(store, folder) for folder in store.folders()]
    # One that another process has just removed is not damaged.
    return [item for item in items if item.state != "damaged" or item.folder.exists()]


def prunable(items: list[Item], *, older_than_s: float | None = None, max_bytes: float | None = None) -> list[Item]:
    """All that this version cannot use; then the old; then the oldest of the rest, until it fits `max_bytes`."""
    doomed = [item for item in items if item.state != "ok"]
    usable = [(item.entry.built, item) for item in items if item.state == "ok" and item.entry]
    kept_bytes = sum(item.size for _, item in usable)
    for built, item in sorted(usable, key=lambda pair: pair[0]):
        too_old = older_than_s is not None and time.time() - built > older_than_s
        if too_old or (max_bytes is not None and kept_bytes > max_bytes):
            doomed.append(item)
            kept_bytes -= item.size
    return doomed


def _examine(store: Store, folder: Path) -> Item:
    size = 0
    with contextlib.suppress(OSError):
        size = sum(path.stat().st_size for path in folder.iterdir())
    try:
        entry = store.read(folder)
    except DamagedEntry as error:
        return Item(folder, "damaged", size, str(error))
    except Untrusted as error:
        return Item(folder, "untrusted", size, str(error))
    except OtherFormat as error:
        return Item(folder, "stale", size, str(error))
    spec = spec_from_json(entry.recipe["kernel"], entry.recipe["settings"])
    with contextlib.suppress(ModuleNotFoundError):
        if key_of(recipe_of(spec, entry.recipe["arch"])) == entry.key:
            return Item(folder, "ok", size, None, entry, spec)
    return Item(folder, "stale", size, "built from other sources", entry, spec)
