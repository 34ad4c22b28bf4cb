"""From a spec to an instance of its kernel class. Specs are also typed by hand, so each mistake gets a message."""

import dataclasses
import inspect
import typing
from collections.abc import Mapping
from types import ModuleType
from typing import Any

from dsv4_cute.jit.errors import InvalidSpec
from dsv4_cute.jit.spec import KernelSpec, Setting

_TYPE_WORDS = {bool: "True or False", int: "an integer", str: "a string", tuple: "a tuple of integers"}


def instantiate(module: ModuleType, spec: KernelSpec) -> Any:
    """The kernel that `spec` describes; `module` holds its class."""
    name, settings = spec.name.rpartition(".")[2], dict(spec.settings)
    classes = {name: each for name, each in inspect.getmembers(module, inspect.isclass) if hasattr(each, "arguments")}
    if name not in classes:
        own = [name for name, each in classes.items() if each.__module__ == module.__name__]
        raise InvalidSpec(f"there is no kernel class {name}; that file has {', '.join(own) or 'none'}")
    signature = inspect.signature(classes[name])
    try:
        signature.bind(**settings)
    except TypeError as error:
        raise InvalidSpec(f"{error}; the settings of {name} are ({', '.join(signature.parameters)})") from None
    _check_types(settings, {each.name: each.annotation for each in signature.parameters.values()})
    try:
        kernel = classes[name](**settings)
    except Exception as error:
        raise InvalidSpec(f"{name} does not take these settings ({type(error).__name__}: {error})") from error
    # A class that takes `**settings` declares their types in the dataclass that holds them, such as its tiling.
    if any(each.kind is each.VAR_KEYWORD for each in signature.parameters.values()):
        for holder in filter(dataclasses.is_dataclass, vars(kernel).values()):
            _check_types(settings, {field.name: field.type for field in dataclasses.fields(holder)})
    return kernel


def _check_types(settings: Mapping[str, Setting], annotations: Mapping[str, Any]) -> None:
    for name, value in settings.items():
        wanted = typing.get_origin(annotations.get(name)) or annotations.get(name)
        # `cache list` prints True and False as 1 and 0.
        if wanted in _TYPE_WORDS and not (value in (0, 1) if wanted is bool else isinstance(value, wanted)):
            raise InvalidSpec(f"{name} must be {_TYPE_WORDS[wanted]}, but is {value!r}")
