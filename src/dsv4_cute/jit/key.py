"""The name of a compiled kernel: a hash of all that decides its code, apart from the toolchain.

A key holds no path, time or Python version, so a checkout, a wheel and another machine all agree on it.
"""

import ast
import contextlib
import functools
import hashlib
import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from dsv4_cute.jit.spec import KernelSpec

FORMAT = 1  # of keys and entries; cache/README.md describes it
OPTIONS = "--enable-tvm-ffi"
PACKAGE = Path(__file__).parent.parent


class _Source(NamedTuple):
    digest: str
    imports: frozenset[str]
    classes: dict[str, tuple[tuple[str, ...], tuple[str, ...]]]  # their bases, and the parameters of their `__call__`


def recipe_of(spec: KernelSpec, arch: str) -> dict[str, Any]:
    """What the key is a hash of. It is stored in the entry."""
    return {
        "format": FORMAT,
        "kernel": spec.name,
        # True == 1 in a spec, so the two must share a key too.
        "settings": {name: int(value) if isinstance(value, bool) else value for name, value in spec.settings},
        "arch": arch,
        "options": OPTIONS,
        "sources": sources_digest(spec.name),
    }


def key_of(recipe: dict[str, Any]) -> str:
    return _digest(recipe)[:32]


@functools.cache
def sources_digest(kernel: str) -> str:
    """A hash of the kernel's module and all that it imports from this package, as this process first saw them."""
    return _closure_digest(kernel, _read_source_once)


def sources_changed(kernel: str) -> bool:
    """Whether the files now differ from what `sources_digest` stands for."""
    return _closure_digest(kernel, _read_source) != sources_digest(kernel)


@functools.cache
def parameters_of(kernel: str) -> tuple[str, ...]:
    """The names of a kernel's run-time arguments, in order. They are read from the source, which needs no compiler."""
    classes = {
        name: each for source in _closure(kernel, _read_source_once).values() for name, each in source.classes.items()
    }
    bases, parameters = classes[kernel.rpartition(".")[2]]
    while not parameters:
        bases, parameters = classes[bases[0].rpartition(".")[2]]
    return parameters[1:-1]  # without `self` and `stream`


def spec_from_json(name: str, settings: dict[str, Any]) -> KernelSpec:
    def frozen(value: Any) -> Any:
        return tuple(map(frozen, value)) if isinstance(value, list) else value

    return KernelSpec(name, tuple((setting, frozen(value)) for setting, value in sorted(settings.items())))


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, separators=(",", ":")).encode()).hexdigest()


def _closure_digest(kernel: str, read: Callable[[str], _Source | None]) -> str:
    return _digest({module: source.digest for module, source in _closure(kernel, read).items()})


def _closure(kernel: str, read: Callable[[str], _Source | None]) -> dict[str, _Source]:
    """The kernel's module, and all that it imports from this package."""
    root = f"dsv4_cute.kernels.{kernel.rpartition('.')[0]}"
    if "." not in kernel or read(root) is None:
        raise ModuleNotFoundError(f"this version of dsv4_cute has no kernel {kernel}")
    sources: dict[str, _Source] = {}
    pending = [root]
    while pending:
        module = pending.pop()
        if module.startswith("dsv4_cute.") and module not in sources and (source := read(module)):
            sources[module] = source
            pending += [*source.imports, module.rpartition(".")[0]]
    return sources


def _read_source(module: str) -> _Source | None:
    """None if `module` is not one, as the last part of `from a import b` often is not."""
    stem = PACKAGE.joinpath(*module.split(".")[1:])
    for path, package in (stem / "__init__.py", module), (stem.with_suffix(".py"), module.rpartition(".")[0]):
        if path.is_file():
            return _analyse(path.read_text(encoding="utf-8-sig"), str(path), package)
    return None


_read_source_once = functools.cache(_read_source)


@functools.cache
def _analyse(text: str, file: str, package: str) -> _Source:
    nodes = list(_walk(_parse(text, file)))
    return _Source(_digest(_code_lines(text, nodes)), frozenset(_imports(nodes, package)), dict(_classes(nodes)))


def _classes(nodes: list[ast.AST]) -> Iterator[tuple[str, tuple[tuple[str, ...], tuple[str, ...]]]]:
    for node in nodes:
        if isinstance(node, ast.ClassDef):
            calls = [each for each in node.body if isinstance(each, ast.FunctionDef) and each.name == "__call__"]
            parameters = tuple(parameter.arg for call in calls for parameter in call.args.args)
            yield node.name, (tuple(map(ast.unparse, node.bases)), parameters)


def _parse(text: str, file: str) -> ast.AST:
    """In some releases of Python 3.11, a parse fails if another thread, ours or not, parses meanwhile."""
    for _ in range(20):
        with contextlib.suppress(SystemError):
            return ast.parse(text, file)
    return ast.parse(text, file)


def _walk(tree: ast.AST) -> Iterator[ast.AST]:
    """Every node outside f-strings, whose inner positions depend on Python's version."""
    pending = [tree]
    while pending:
        yield (node := pending.pop())
        if not isinstance(node, ast.JoinedStr | ast.Name | ast.Constant):
            pending += ast.iter_child_nodes(node)


def _imports(nodes: list[ast.AST], package: str) -> Iterator[str]:
    for node in nodes:
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = package.rsplit(".", node.level - 1)[0] if node.level else None
            module = ".".join(part for part in (base, node.module) if part)
            yield module
            yield from (f"{module}.{alias.name}" for alias in node.names)


def _code_lines(text: str, nodes: list[ast.AST]) -> list[str]:
    """The text without docstrings, blank lines and comment lines. (A dump of the tree would vary with Python.)"""
    lines = text.split("\n")
    docstrings: set[int] = set()
    strings: set[int] = set()
    for node in nodes:
        if isinstance(node, ast.Expr | ast.Constant | ast.JoinedStr):
            first, last = node.lineno - 1, (node.end_lineno or node.lineno) - 1
            if not isinstance(node, ast.Expr):
                strings.update(range(first, last + 1))
            elif isinstance(node.value, ast.Constant):
                beside = lines[first].encode()[: node.col_offset] + lines[last].encode()[node.end_col_offset :]
                if not beside.strip():
                    docstrings.update(range(first, last + 1))
    return [
        line
        for number, line in enumerate(lines)
        if number not in docstrings and (number in strings or line.lstrip()[:1] not in ("", "#"))
    ]
