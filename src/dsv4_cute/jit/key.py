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


def spec_from_json(name: str, settings: dict[str, Any]) -> KernelSpec:
    def frozen(value: Any) -> Any:
        return tuple(map(frozen, value)) if isinstance(value, list) else value

    return KernelSpec(name, tuple((setting, frozen(value)) for setting, value in sorted(settings.items())))


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, separators=(",", ":")).encode()).hexdigest()


def _closure_digest(kernel: str, read: Callable[[str], _Source | None]) -> str:
    root = f"dsv4_cute.kernels.{kernel.rpartition('.')[0]}"
    if "." not in kernel or read(root) is None:
        raise ModuleNotFoundError(f"this version of dsv4_cute has no kernel {kernel}")
    digests: dict[str, str] = {}
    pending = [root]
    while pending:
        module = pending.pop()
        if module.startswith("dsv4_cute.") and module not in digests and (source := read(module)):
            digests[module] = source.digest
            pending += [*source.imports, module.rpartition(".")[0]]
    return _digest(digests)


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
    return _Source(_digest(_code_lines(text, nodes)), frozenset(_imports(nodes, package)))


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
