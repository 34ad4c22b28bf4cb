"""A model's shapes, from a manifest or a checkpoint's config. docs/deployment.md describes the file."""

import codecs
import difflib
import os
import re
import tomllib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from dsv4_cute.checkpoints.config import Config, read_model_shapes
from dsv4_cute.formats.tensors import FP8_GROUP
from dsv4_cute.jit.cache import log
from dsv4_cute.kernels.router.geometry import MAX_EXPERTS, MAX_TOP_K
from dsv4_cute.ops.common.model import (
    COMPRESS_RATIOS,
    INDEXER_HEADS,
    MAX_ATTENTION_HEADS,
    ExpertShapes,
    IndexerShapes,
    Manifest,
    RouterShapes,
)

VERSION = 1
BUILT_IN = Path(__file__).parent.parent / "manifests"
FORMATS = ("mxfp4", "nvfp4")
_KEYS = {
    "": ("version", "hidden", "experts", "mhc", "indexer", "attention", "compressor", "head", "linear", "router"),
    "experts": ("formats", "intermediate", "count", "top_k", "bias"),
    "mhc": ("streams",),
    "indexer": ("heads", "top_k"),
    "attention": ("heads",),
    "compressor": ("ratios",),
    "head": ("vocabulary",),
    "linear": ("block",),
    "router": ("count", "top_k"),
}
# What config.json calls a manifest's key, for the messages about a checkpoint.
_CONFIG_KEYS = {
    "hidden": "hidden_size",
    "experts.intermediate": "moe_intermediate_size or intermediate_size",
    "experts.top_k": "num_experts_per_tok",
    "mhc.streams": "hc_mult",
    "indexer.top_k": "index_topk",
}
_MAX_MANIFEST_BYTES = 2**20


def built_in_models() -> list[str]:
    return sorted(path.stem for path in BUILT_IN.glob("*.toml"))


def read_manifest(model: str | os.PathLike[str]) -> Manifest:
    """`model` is a built-in name, or else the path of a manifest, a checkpoint folder or its config.json."""
    if isinstance(model, str) and model in built_in_models():
        return _from_toml(BUILT_IN / f"{model}.toml")
    path = Path(os.path.expanduser(model))
    if not os.fspath(model) or not path.exists():
        raise FileNotFoundError(
            f"{os.fspath(model)!r} is not a manifest, a checkpoint folder, or one of {', '.join(built_in_models())}"
        )
    if path.is_dir() or path.suffix.lower() in (".json", ".safetensors"):
        return _from_checkpoint(path)
    return _from_toml(path)


def _from_checkpoint(path: Path) -> Manifest:
    """The config is restated as a manifest, so that both meet the same limits."""
    config = Config(path)
    shapes = read_model_shapes(config)
    settings: dict[str, Any] = {"hidden": shapes.hidden}
    settings["experts"] = {
        "formats": list(shapes.formats),
        "intermediate": shapes.intermediate,
        "count": shapes.experts,
        "top_k": shapes.top_k,
        "bias": shapes.bias,
    }
    if shapes.streams:
        settings["mhc"] = {"streams": shapes.streams}
    if shapes.index_heads in INDEXER_HEADS and shapes.index_top_k:
        settings["indexer"] = {"heads": shapes.index_heads, "top_k": shapes.index_top_k}
    elif shapes.index_heads:  # the model's experts can still be served
        log.warning("%s: leaving out the indexer, which needs index_topk, and index_n_heads of 32 or 64", config.file)
    heads = config.size("num_attention_heads") if config.family == "deepseekv4" else None  # V4.1 has another cache
    if heads in range(8, MAX_ATTENTION_HEADS + 1, 8):
        settings["attention"], settings["compressor"] = {"heads": heads}, {"ratios": list(COMPRESS_RATIOS)}
    elif heads:
        log.warning("%s: leaving out attention, which needs num_attention_heads of 8, 16, ... 128", config.file)
    if shapes.vocabulary and shapes.hidden % FP8_GROUP == 0:  # as `Fp8Weight` demands
        settings["head"] = {"vocabulary": shapes.vocabulary}
    if config.family == "deepseekv4":
        if shapes.hidden % FP8_GROUP == 0:
            settings["linear"] = {"block": FP8_GROUP}
        if shapes.experts <= MAX_EXPERTS and shapes.top_k <= MAX_TOP_K:
            settings["router"] = {"count": shapes.experts, "top_k": shapes.top_k}
    return _checked(_Table(config.file, "", settings, _CONFIG_KEYS))


def _read_toml(path: Path) -> dict[str, Any]:
    with path.open("rb") as stream:
        data = stream.read(_MAX_MANIFEST_BYTES + 1)
    if len(data) > _MAX_MANIFEST_BYTES or path.suffix.lower() in (".gguf", ".bin", ".pt", ".pth"):
        raise ValueError(
            f"{path} is not a manifest, which is TOML of at most 1 MiB. "
            "For a checkpoint, pass its config.json or the folder that holds it"
        )
    try:
        utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))  # as Windows PowerShell saves text
        text = data.decode("utf-16" if utf16 else "utf-8-sig")
        return tomllib.loads(text)
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not valid TOML in UTF-8: {error}") from None
    except tomllib.TOMLDecodeError as error:
        # The line shows the key and, escaped, any character that only looks like a space or a quote.
        place = re.search(r"at line (\d+)", str(error))
        line = text.split("\n")[int(place[1]) - 1] if place else text.rstrip().rpartition("\n")[2]
        raise ValueError(f"{path} is not valid TOML: {error}: {line[:100]!a}") from None


def _from_toml(path: Path) -> Manifest:
    settings = _read_toml(path)
    # The version comes first: a newer manifest may have keys that we do not know.
    if type(settings.get("version")) is not int or settings["version"] != VERSION:
        found = f"is {settings['version']!r}" if "version" in settings else "is missing"
        raise ValueError(f"{path}: version {found}, and this dsv4_cute needs the line `version = {VERSION}`")
    return _checked(_Table(path, "", settings, {}))


def _checked(top: "_Table") -> Manifest:
    experts, mhc, indexer, head = map(top.section, ("experts", "mhc", "indexer", "head"))
    attention, compressor = top.section("attention"), top.section("compressor")
    linear, router = top.section("linear"), top.section("router")
    if not (experts or mhc or indexer or attention or compressor or head or linear or router):
        raise ValueError(f"{top.path} describes nothing: add [experts], [mhc], [indexer], [attention] or [head]")
    return Manifest(
        hidden=top.size("hidden", multiple_of=FP8_GROUP if head or linear else 16),
        experts=_expert_shapes(top, experts) if experts else None,
        streams=mhc.size("streams", at_most=4) if mhc else None,
        indexer=IndexerShapes(indexer.one_of("heads", INDEXER_HEADS), indexer.size("top_k", 1, 2048))
        if indexer
        else None,
        vocabulary=head.size("vocabulary") if head else None,
        attention_heads=attention.size("heads", 8, MAX_ATTENTION_HEADS) if attention else None,
        compress_ratios=_compress_ratios(compressor) if compressor else (),
        fp8_linear=bool(linear and linear.one_of("block", (FP8_GROUP,))),
        router=_router_shapes(router) if router else None,
    )


class _Table:
    """One table of a manifest. Every complaint names the file and the key."""

    def __init__(self, path: Path, name: str, settings: dict[str, Any], names_in_file: dict[str, str]) -> None:
        self.path, self.prefix, self.settings, self.names_in_file = path, name and f"{name}.", settings, names_in_file
        known = _KEYS[name]
        absent = [key for key in known if key not in settings]
        for key in (key for key in settings if key not in known):
            # To pass over a misspelt table would leave a part of the model cold.
            if meant := difflib.get_close_matches(key.lower(), absent, n=1, cutoff=0.8):
                raise ValueError(f"{path}: {self.prefix}{key} is unknown; did you mean {meant[0]}?")
            log.warning("%s: ignoring %s; the keys here are %s", path, self.prefix + key, ", ".join(known))

    def wrong(self, key: str, needed: str) -> ValueError:
        found = repr(self.settings[key]) if key in self.settings else "missing"
        origin = self.names_in_file.get(self.prefix + key)
        source = f" (from {origin})" if origin else ""
        return ValueError(f"{self.path}: {self.prefix}{key} must be {needed}, but is {found}{source}")

    def section(self, key: str) -> "_Table | None":
        if key not in self.settings:
            return None
        if not isinstance(self.settings[key], dict):
            raise self.wrong(key, f"a table, written [{key}]")
        return _Table(self.path, key, self.settings[key], self.names_in_file)

    def size(self, key: str, multiple_of: int = 1, at_most: int = 2**31 - 1) -> int:
        value = self.settings.get(key)
        if type(value) is not int or value < 1:
            raise self.wrong(key, "a positive integer")
        if value % multiple_of:
            raise self.wrong(key, f"a multiple of {multiple_of}")
        if value > at_most:
            raise self.wrong(key, f"at most {at_most}")
        return value

    def one_of(self, key: str, choices: Iterable[int]) -> int:
        if self.size(key) not in choices:
            raise self.wrong(key, " or ".join(map(str, choices)))
        return self.settings[key]


def _compress_ratios(table: _Table) -> tuple[int, ...]:
    """A config's list by layer may be pasted in: its 0 stands for a layer with no compressor."""
    ratios = table.settings.get("ratios")
    ratios = ratios if isinstance(ratios, list) else [ratios]
    if not any(ratios) or any(type(ratio) is not int or ratio not in (0, *COMPRESS_RATIOS) for ratio in ratios):
        raise table.wrong("ratios", "a list of 4, 128 or both")
    return tuple(sorted(set(ratios) - {0}))


def _router_shapes(table: _Table) -> RouterShapes:
    count = table.size("count", at_most=MAX_EXPERTS)
    return RouterShapes(count, table.size("top_k", at_most=min(count, MAX_TOP_K)))


def _expert_shapes(top: _Table, table: _Table) -> ExpertShapes:
    formats = table.settings.get("formats")
    formats = [formats] if isinstance(formats, str) else formats
    if not isinstance(formats, list) or not formats or any(str(name).lower() not in FORMATS for name in formats):
        raise table.wrong("formats", 'a list of "mxfp4", "nvfp4" or both')
    formats = tuple(sorted({name.lower() for name in formats}))
    bias = table.settings.get("bias", False)
    if not isinstance(bias, bool):
        raise table.wrong("bias", "true or false")
    block = 32 if "mxfp4" in formats else 16
    top.size("hidden", multiple_of=block)
    count = table.size("count")
    return ExpertShapes(formats, table.size("intermediate", block), count, table.size("top_k", at_most=count), bias)
