"""A folder of compiled kernels: ROOT/KEY/TOOLCHAIN/{entry.json, kernel.so}. cache/README.md describes the format.

Entries appear and vanish by rename, so readers need no lock, and they write nothing.
"""

import contextlib
import fcntl
import hashlib
import json
import os
import re
import shutil
import tempfile
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from dsv4_cute.jit import trust
from dsv4_cute.jit.errors import Cancelled
from dsv4_cute.jit.key import FORMAT, key_of
from dsv4_cute.jit.toolchain import Toolchain

LOCK_PATIENCE_S = 300.0  # a builder that holds its lock longer is taken to be stuck
_KEY = re.compile(r"[0-9a-f]{32}")
_TOOLCHAIN = re.compile(r"cu\d+-")  # so that pruning spares what others keep in the same folder
_STAGING = ".staging-"


@dataclass(frozen=True)
class Entry:
    """A compiled kernel, in memory. One that `Store.read` returns has passed its checksum."""

    recipe: dict[str, Any]
    toolchain: Toolchain
    binary: bytes = field(repr=False)
    built: float  # seconds since the epoch

    @property
    def key(self) -> str:
        return key_of(self.recipe)


class UnusableEntry(Exception):
    """An entry that must not be loaded; the message says why."""


class DamagedEntry(UnusableEntry):
    pass


class OtherFormat(UnusableEntry):
    pass


class Untrusted(UnusableEntry):
    pass


@dataclass(frozen=True)
class Store:
    root: Path
    is_bundle: bool = False  # the user named it as a source of code, so it may have another owner

    def distrust(self, path: Path | None = None) -> str | None:
        """Why code may not come from `path` (by default the root); None if it may, or if there is no such path."""
        return trust.distrust(path or self.root, self.root, any_owner=self.is_bundle)

    def fault(self) -> str | None:
        """What keeps the whole store from serving, if anything."""
        if not self.is_bundle and not os.path.lexists(self.root):
            return None  # the first miss makes it
        if not (os.path.isdir(self.root) and os.access(self.root, os.R_OK | os.X_OK)):
            return f"{self.root} is not a readable folder"
        return self.distrust()

    def variants(self, key: str) -> list[Path]:
        return [folder for folder in _children(self.root / key) if _TOOLCHAIN.match(folder.name)]

    def folders(self) -> list[Path]:
        """The folder of every entry, sound or not."""
        keys = [path for path in _children(self.root) if _KEY.fullmatch(path.name)]
        return [folder for key in keys for folder in self.variants(key.name)]

    def read(self, folder: Path) -> Entry:
        try:
            record = json.loads((folder / "entry.json").read_bytes())
            if record["format"] != FORMAT:
                raise OtherFormat(f"format {record['format']}, not {FORMAT}")
            toolchain = Toolchain(**record["toolchain"])
            binary_path = folder / _binary_name(toolchain)
            for path in self.root, folder.parent, folder, folder / "entry.json", binary_path:
                if reason := self.distrust(path):
                    raise Untrusted(reason)
            entry = Entry(record["recipe"], toolchain, binary_path.read_bytes(), float(record["built"]))
            if (entry.key, str(toolchain)) != (folder.parent.name, folder.name):
                raise DamagedEntry("entry.json describes another entry")
            if hashlib.sha256(entry.binary).hexdigest() != record["sha256"]:
                raise DamagedEntry(f"{binary_path.name} fails its checksum")
        except OSError as error:
            raise DamagedEntry(f"cannot read {Path(error.filename or folder).name}: {error.strerror}") from error
        except (ValueError, KeyError, TypeError) as error:
            raise DamagedEntry("entry.json is malformed") from error
        return entry

    def create(self) -> None:
        if not self.root.is_dir():
            # Entries are executable code, so a cache is private; a bundle is made to be read by others.
            self.root.mkdir(mode=0o700, parents=True, exist_ok=True)
            if self.is_bundle:
                self.root.chmod(0o755)
        if reason := self.distrust():
            raise PermissionError(reason)

    def publish(self, entry: Entry) -> None:
        """Add an entry, in place of an unusable one if need be. To find a sound one there first is success."""
        self.create()
        folder = self.root / entry.key / str(entry.toolchain)
        record = {
            "format": FORMAT,
            "recipe": entry.recipe,
            "toolchain": entry.toolchain._asdict(),
            "sha256": hashlib.sha256(entry.binary).hexdigest(),
            "built": entry.built,
        }
        with self._staging() as staging:
            _write(staging / _binary_name(entry.toolchain), entry.binary)
            _write(staging / "entry.json", json.dumps(record, indent=1).encode())
            staging.chmod(0o755)
            _sync(staging)
            for attempts_left in 2, 1, 0:
                try:
                    folder.parent.mkdir(exist_ok=True, mode=0o755)
                    with contextlib.suppress(PermissionError):  # another member of a trusted group made it
                        folder.parent.chmod(0o755)
                    staging.rename(folder)
                    break
                except OSError:
                    # NFS may report a rename as failed when it was only repeated.
                    if not staging.exists() or self._is_sound(folder):
                        return
                    if not attempts_left:
                        raise
                    self.remove(folder)
        _sync(folder.parent)

    def remove(self, folder: Path) -> None:
        with self._staging() as staging, contextlib.suppress(FileNotFoundError):
            folder.rename(staging / "removed")
        with contextlib.suppress(OSError):  # another toolchain's entry may remain
            folder.parent.rmdir()

    def remove_leftovers(self, older_than_s: float = 3600) -> None:
        """Delete the staging folders and lock files that no live builder can still be using."""
        staged = [path for path in _children(self.root) if path.name.startswith(_STAGING)]
        locks = [path for path in _children(self.root / ".locks") if _KEY.fullmatch(path.name)]
        for path in staged + locks:
            with contextlib.suppress(OSError):
                if time.time() - path.stat().st_mtime > older_than_s:
                    shutil.rmtree(path) if path.is_dir() else path.unlink()

    @contextlib.contextmanager
    def building(self, key: str, cancelled: threading.Event) -> Iterator[None]:
        """Wait until no other thread or process builds `key`. The kernel drops the lock of one that dies.

        The lock only saves work, so where it cannot be had we go on without it. That is why this is not `filelock`,
        some versions of which take ENOLCK for a held lock and wait for ever.
        """
        with contextlib.ExitStack() as stack:
            with contextlib.suppress(OSError):
                self.create()
                (self.root / ".locks").mkdir(mode=0o700, exist_ok=True)
                lock = stack.enter_context((self.root / ".locks" / key).open("wb"))
                deadline = time.monotonic() + LOCK_PATIENCE_S
                while time.monotonic() < deadline:
                    with contextlib.suppress(BlockingIOError):
                        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                        stack.callback(_unlock, lock.fileno())
                        break
                    if cancelled.wait(0.05):
                        raise Cancelled
            yield

    def _is_sound(self, folder: Path) -> bool:
        try:
            self.read(folder)
        except UnusableEntry:
            return False
        return True

    @contextlib.contextmanager
    def _staging(self) -> Iterator[Path]:
        staging = Path(tempfile.mkdtemp(prefix=_STAGING, dir=self.root))
        try:
            yield staging
        finally:
            shutil.rmtree(staging, ignore_errors=True)


def _binary_name(toolchain: Toolchain) -> str:
    return "kernel.so" if toolchain.linked else "kernel.o"


def _children(folder: Path) -> list[Path]:
    try:
        return sorted(folder.iterdir())
    except OSError:
        return []


def _write(path: Path, data: bytes) -> None:
    with path.open("wb") as file:
        os.fchmod(file.fileno(), 0o644)
        file.write(data)
        file.flush()
        os.fsync(file.fileno())


def _sync(folder: Path) -> None:
    with contextlib.suppress(OSError):  # not every file system can; the checksum covers what a crash then leaves
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _unlock(descriptor: int) -> None:
    """Closing is not enough if the process forked meanwhile."""
    with contextlib.suppress(OSError):
        fcntl.flock(descriptor, fcntl.LOCK_UN)
