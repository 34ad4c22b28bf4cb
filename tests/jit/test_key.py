import ast
import itertools

import pytest

from dsv4_cute.jit import kernel_spec, key
from dsv4_cute.jit.spec import parse_spec

SOURCES = {
    "kernels/__init__.py": "",
    "kernels/chip/__init__.py": "",
    "kernels/chip/main.py": '''"""A docstring."""
import os
import dsv4_cute.kernels.plain
from dsv4_cute.kernels import by_name
from dsv4_cute.kernels.package.deep import VALUE
from . import sibling
from ..cousin import *

def run(a, width):
    """Its own,
    on two lines."""
    from dsv4_cute.kernels.late import LATE
    # a comment
    return f"""
    # not a comment {a:>{width}}

    """
''',
    "kernels/chip/sibling.py": "from dsv4_cute.kernels.chip import main\nimport dsv4_cute.kernels.indirect\n",
    "kernels/package/__init__.py": "",
    "kernels/package/deep.py": "",
    **{f"kernels/{name}.py": "" for name in ("plain", "by_name", "cousin", "late", "indirect", "unused")},
}
SPEC = kernel_spec("chip.main.Main", flag=True, name="bf16", tile=(64, 8))


@pytest.fixture
def key_after(tmp_path, monkeypatch):
    """The key of SPEC, as a new process would find it after the given files were changed."""

    def forget():
        key.sources_digest.cache_clear()
        key._read_source_once.cache_clear()

    def key_after(changes, spec=SPEC):
        for name, text in (SOURCES | changes).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_bytes(text.encode())
        forget()
        return key.key_of(key.recipe_of(spec, "sm_90a"))

    monkeypatch.setattr(key, "PACKAGE", tmp_path)
    yield key_after
    forget()


def test_the_key_is_the_same_on_every_machine_and_python(key_after):
    assert key_after({}) == "e01135241d33ca22977eb58f815dbc69"


@pytest.mark.parametrize("file", SOURCES)
def test_the_key_follows_every_kind_of_import(key_after, file):
    assert (key_after({file: SOURCES[file] + "X = 1\n"}) == key_after({})) == (file == "kernels/unused.py")


@pytest.mark.parametrize(
    ("old", "new", "same"),
    [
        ("A docstring.", "Another,\nlonger one.", True),
        ("on two lines", "reworded", True),
        ("    # a comment\n", "\n\n# two\n    # comments\n", True),
        ("\n", "\r\n", True),
        ("# not a comment", "# part of a string", False),
        ('\n\n    """', '\n    """', False),
        ('"""A docstring."""', '"""A docstring."""; X = 1', False),
    ],
)
def test_only_edits_to_code_change_the_key(key_after, old, new, same):
    file = "kernels/chip/main.py"
    assert old in SOURCES[file]
    assert (key_after({file: SOURCES[file].replace(old, new)}) == key_after({})) == same


def test_equal_specs_share_a_key(key_after):
    assert key_after({}, kernel_spec("chip.main.Main", tile=(64, 8), name="bf16", flag=1)) == key_after({})


def test_a_parse_that_another_thread_upsets_is_repeated(key_after, monkeypatch):
    parse, calls = ast.parse, itertools.count()

    def upset_parse(*arguments):
        if next(calls) % 2 == 0:
            raise SystemError("AST constructor recursion depth mismatch")
        return parse(*arguments)

    expected = key_after({})
    key._analyse.cache_clear()
    with monkeypatch.context() as patch:
        patch.setattr(ast, "parse", upset_parse)
        assert key_after({}) == expected


def test_a_printed_spec_parses_back():
    assert parse_spec(str(SPEC)) == SPEC
    assert parse_spec(' chip.main.Main(tile=[64, 8], name="bf16", flag=1,)\n') == SPEC


@pytest.mark.parametrize(
    ("texts", "message"),
    [
        (["", "a.B", "a.B(1)", "a.B(", "a/b.C()", "a().B()", "a.B(\0)"], r"folder\.file\.Class"),
        (["a.B(x=1, x=2)", "a.B(**{'x': 1})"], "each setting is written once"),
        ([f"a.B(x={value})" for value in ("bf16", "None", "1.5", "b''", "{1}", "{[]: 1}", "('a',)")], "x must be True"),
    ],
)
def test_what_is_no_spec_is_refused(texts, message):
    for text in texts:
        with pytest.raises(ValueError, match=message):
            parse_spec(text)
