"""The files of a checkpoint: JSON, and safetensors with or without an index. Nothing here unpickles."""

import json
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

_SINGLE_FILE = "model.safetensors"
_INDEX_FILE = "model.safetensors.index.json"
_PICKLE_SUFFIXES = (".bin", ".pt", ".pth", ".ckpt", ".pkl")
_LFS_POINTER = b"version https://git-lfs"
_MAX_JSON_BYTES = 2**28  # the index of a model with 900 experts in each of 90 layers is about 2^26
_LFS_ADVICE = "is a Git LFS pointer, not the file itself: run `git lfs pull`"
_PICKLE_ADVICE = "pickles can run code and are never read, so convert the checkpoint to safetensors"


def read_json(file: Path) -> dict[str, Any]:
    _require_file(file)
    if file.stat().st_size > _MAX_JSON_BYTES:
        raise ValueError(f"{file} is too large for a config or an index: {file.stat().st_size} bytes")
    data = file.read_bytes()
    if data.startswith(_LFS_POINTER):
        raise ValueError(f"{file} {_LFS_ADVICE}")
    try:
        content = json.loads(data, object_pairs_hook=_without_conflicts)  # it handles a byte order mark and UTF-16
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{file} is not valid JSON: {error}") from None
    if not isinstance(content, dict):
        raise ValueError(f"{file} must hold a JSON object, but holds a {type(content).__name__}")
    return content


def _without_conflicts(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """A line added by hand above the one that it was meant to replace would otherwise lose without a word."""
    content = dict(pairs)
    for key, value in pairs:
        if value is not content[key] and value != content[key]:
            raise ValueError(f"{key} is given twice, as {value!r:.100} and as {content[key]!r:.100}")
    return content


def is_index(file: Path) -> bool:
    return file.name.endswith(".index.json")


def is_listed(file: Path) -> bool:
    """True also for a link whose target is gone, as after a partial clean-up of a Hugging Face cache."""
    return file.is_symlink() or file.exists()


class TensorFiles:
    """A checkpoint's tensors by name. With an index, a file is opened only when one of its tensors is read."""

    def __init__(self, path: Path) -> None:
        self._opened: dict[Path, Any] = {}
        self._repeated: dict[str, Path] = {}
        # Links are never resolved: in a Hugging Face cache, a file's neighbours lie beside the link.
        if not path.is_dir():
            self.listing = path
        elif is_listed(path / _SINGLE_FILE):
            self.listing = path / _SINGLE_FILE
        elif is_listed(path / _INDEX_FILE):
            self.listing = path / _INDEX_FILE
        else:
            self.listing = path
        self.locations = self._read_index() if is_index(self.listing) else self._read_headers()

    def read(self, name: str) -> torch.Tensor:
        """A view of the mapped file: only the bytes that the caller touches are read from disk."""
        if name not in self.locations:
            raise ValueError(f"{self.listing} has no tensor {name}")
        file = self.locations[name]
        if name in self._repeated:
            raise ValueError(f"{name} is in both {self._repeated[name]} and {file}, and no index says which to use")
        handle = self._open(file, f"cannot read {name}: ")
        try:
            return handle.get_tensor(name)
        except SafetensorError as error:
            raise ValueError(f"cannot read {name} from {file}, where {self.listing.name} puts it: {error}") from None

    def cite(self, name: str) -> str:
        """A tensor and its file, for a message."""
        return f"{name} in {self.locations[name]}"

    def _read_index(self) -> dict[str, Path]:
        weight_map = read_json(self.listing).get("weight_map")
        if not isinstance(weight_map, dict) or not all(isinstance(file, str) for file in weight_map.values()):
            raise ValueError(f"{self.listing} must have a weight_map from tensor names to file names")
        files = {file: self.listing.parent / file for file in set(weight_map.values())}
        return {name: files[file] for name, file in weight_map.items()}

    def _read_headers(self) -> dict[str, Path]:
        files = [self.listing]
        if self.listing.is_dir():
            # Names that start with a dot are not shards: macOS leaves "._model.safetensors" beside a copy.
            files = sorted(self.listing.glob("[!.]*.safetensors"))
            if not files:
                has_pickles = any(file.suffix in _PICKLE_SUFFIXES for file in self.listing.iterdir())
                advice = f"; {_PICKLE_ADVICE}" if has_pickles else ""
                raise FileNotFoundError(f"{self.listing} has no .safetensors file{advice}")
        locations: dict[str, Path] = {}
        for file in files:
            for name in self._open(file).keys():  # noqa: SIM118 (not a dict)
                if name in locations:
                    self._repeated[name] = locations[name]
                locations[name] = file
        return locations

    def _open(self, file: Path, purpose: str = "") -> Any:
        if file not in self._opened:
            _require_file(file, purpose)
            # Asked first, because opening maps the whole file, whatever it is.
            if cause := _why_not_safetensors(file):
                raise ValueError(f"{purpose}{file} {cause}")
            try:
                self._opened[file] = safe_open(file, framework="pt")
            except SafetensorError as error:
                cause = f"is cut off or damaged ({file.stat().st_size} bytes; {error}): download it again"
                raise ValueError(f"{purpose}{file} {cause}") from None
        return self._opened[file]


def _require_file(file: Path, purpose: str = "") -> None:
    if file.is_dir():
        raise FileNotFoundError(f"{purpose}{file} is a folder, not a file")
    if not file.is_file():
        state = f"links to {file.readlink()}, which is missing" if file.is_symlink() else "is missing"
        raise FileNotFoundError(f"{purpose}{file} {state}")


def _why_not_safetensors(file: Path) -> str | None:
    with file.open("rb") as stream:
        start = stream.read(len(_LFS_POINTER))
    if start[7:9] == b"\0{":  # the header's length in 8 bytes, and then its JSON
        return None
    if start == _LFS_POINTER:
        return _LFS_ADVICE
    if file.suffix in _PICKLE_SUFFIXES or start.startswith(b"PK\x03\x04"):  # torch.save writes a zip file
        return f"is not a safetensors file; {_PICKLE_ADVICE}"
    if start.startswith(b"GGUF"):
        return "is in the GGUF format, and only safetensors is read"
    if file.suffix != ".safetensors":
        return "is not a safetensors file: pass the checkpoint's folder, its .index.json or a .safetensors file"
    return None
