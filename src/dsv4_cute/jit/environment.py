"""Reading environment variables. Those of the cache are read at each use; docs/deployment.md describes them."""

import os
from pathlib import Path

import platformdirs

_OFF, _ON = ("", "0", "false", "no", "off"), ("1", "true", "yes", "on")


def is_set(variable: str) -> bool:
    return os.environ.get(variable, "").strip().lower() not in _OFF


def read_switch(variable: str) -> bool:
    """`is_set`, for a variable that changes results: there a value that is neither on nor off is an error."""
    value = os.environ.get(variable, "")
    if value.strip().lower() not in (*_OFF, *_ON):
        raise ValueError(f"{variable} must be 1 or 0, or unset, but is {value!r}")
    return is_set(variable)


def cache_folder() -> Path | None:
    """None if it would lie in a home folder and there is none, as in a container that runs under an arbitrary uid."""
    try:
        folder = os.path.expanduser(os.environ.get("DSV4_CUTE_CACHE_DIR") or platformdirs.user_cache_dir("dsv4_cute"))
    except RuntimeError:  # how newer versions of platformdirs say so; older ones leave the "~" in place
        return None
    return None if folder.startswith("~") else Path(folder).absolute()


def bundle_folders() -> list[Path]:
    folders = filter(None, os.environ.get("DSV4_CUTE_BUNDLES", "").split(os.pathsep))
    return [Path(os.path.expanduser(folder)).absolute() for folder in folders]
