"""Checks that never fail, so that a test runs to its end on meaningless values.

`python -O` would not do: it drops the whole assert statement, and with it any kernel launched there.
"""

import ast
import contextlib
import sys
import traceback
from collections.abc import Iterator
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import CodeType
from typing import Any
from unittest import mock

import pytest

_PACKAGES = ("benchmarks", "build", "examples", "testkit", "tests")


@contextlib.contextmanager
def ignoring_bad_values() -> Iterator[None]:
    """Arithmetic on zeros may raise in an assert's expression. An error from inside the library still counts."""
    try:
        yield
    except Exception as error:
        modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(error.__traceback__))
        if any(module.startswith("dsv4_cute") for module in modules):
            raise


class _EvaluateAsserts(ast.NodeTransformer):
    def visit_Assert(self, node: ast.Assert) -> list[ast.stmt]:
        is_conjunction = isinstance(node.test, ast.BoolOp) and isinstance(node.test.op, ast.And)
        terms = node.test.values if is_conjunction else [node.test]  # type: ignore[attr-defined]
        return [self._evaluate(term) for term in terms]

    @staticmethod
    def _evaluate(term: ast.expr) -> ast.stmt:
        guard = ast.parse(f"__import__('sys').modules['{__name__}'].ignoring_bad_values()", mode="eval").body
        return ast.copy_location(ast.With([ast.withitem(guard)], [ast.copy_location(ast.Expr(term), term)]), term)


def compile_leniently(path: str) -> CodeType:
    tree = _EvaluateAsserts().visit(ast.parse(Path(path).read_bytes(), path))
    return compile(ast.fix_missing_locations(tree), path, "exec", dont_inherit=True)


class _Loader(SourceFileLoader):
    def get_code(self, fullname: str) -> CodeType:
        return compile_leniently(self.path)  # never through __pycache__, which real runs share


class _Finder:
    @staticmethod
    def find_spec(name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name.partition(".")[0] in _PACKAGES else None
        if spec and isinstance(spec.loader, SourceFileLoader):
            spec.loader = _Loader(name, spec.loader.path)
        return spec


@contextlib.contextmanager
def lenient_checks() -> Iterator[None]:
    strict_raises = pytest.raises

    @contextlib.contextmanager
    def raises(*args: Any, **kwargs: Any) -> Iterator[Any]:
        with contextlib.suppress(pytest.fail.Exception), strict_raises(*args, **kwargs) as caught:
            yield caught

    with (
        mock.patch.object(sys, "meta_path", [_Finder, *sys.meta_path]),
        mock.patch("pytest.raises", raises),
        mock.patch("torch.testing.assert_close"),
        mock.patch("numpy.testing.assert_allclose"),
        mock.patch("numpy.testing.assert_array_equal"),
    ):
        yield
