"""The documents' Python examples run, and their links lead somewhere."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PAGES = sorted([*ROOT.glob("README.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("cache/README.md")])
# An example that needs a GPU, a checkpoint or a server says so on the line above it: <!-- not run: the reason -->
EXAMPLE = re.compile(r"^(?P<not_run><!-- not run: .+? -->\n+)?```python\n(?P<code>(?s:.*?))^```", re.MULTILINE)
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


@each_page
def test_examples_run_on_the_cpu(page, tmp_path, monkeypatch):
    """A page's examples share their names, in order, and "cuda" stands for the CPU."""
    monkeypatch.chdir(tmp_path)
    text, names = page.read_text(encoding="utf-8"), {"__name__": "example"}
    for example in EXAMPLE.finditer(text):
        lines_above = "\n" * text.count("\n", 0, example.start("code"))  # so that an error names the page's line
        source = example["code"].replace('"cuda"', '"cpu"').replace(".cuda()", ".cpu()")
        code = compile(lines_above + source, str(page), "exec")
        if not example["not_run"]:
            exec(code, names)


@each_page
def test_links_lead_to_files(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)
    targets = re.findall(r"\]\((?!\w+:)([^)#\s]+)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []
