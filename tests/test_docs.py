"""The README and the manual, as printed: their Python runs, their commands parse, and their links lead somewhere."""

import re
import shlex
from pathlib import Path

import pytest

from kvpack.cli.main import build_parser

ROOT = Path(__file__).resolve().parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
# This page's example registers a method, and tests/methods runs it.
RUN_ELSEWHERE = "reference.md"


def blocks(page, *languages):
    found = re.findall(r"^```(\w*)\n(.*?)^```$", page.read_text(), re.DOTALL | re.MULTILINE)
    return [code for language, code in found if language in languages]


def lines_that_start(word):
    shell = "\n".join(code for page in PAGES for code in blocks(page, "", "sh", "bash")).replace("\\\n", " ")
    return sorted({line for line in shell.splitlines() if line.startswith(f"{word} ")})


@pytest.mark.real_model
@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if blocks(page, "python") and page.name != RUN_ELSEWHERE],
    ids=lambda page: page.name,
)
def test_the_python_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(compile("\n".join(blocks(page, "python")), page.name, "exec"), {"__name__": "__main__"})


@pytest.mark.parametrize("line", lines_that_start("kvpack"))
def test_the_commands_parse(line):
    words = shlex.split(line, comments=True)[1:]
    _, unknown = build_parser(words[0]).parse_known_args(words)
    assert not unknown or words[0] == "serve"  # which passes them on


@pytest.mark.parametrize("line", lines_that_start("make"))
def test_the_make_targets_exist(line):
    assert re.search(rf"^{line.split()[1]}:", (ROOT / "Makefile").read_text(), re.MULTILINE)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files_and_headings(page):
    for target, heading in re.findall(r"\]\((?!https?:)([^)#]*)(?:#([^)]*))?\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if heading:
            titles = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert heading in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]


def test_the_readme_lists_every_page():
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in PAGES[0].read_text()] == []
