"""The links, anchors and repository paths in the manual exist, and so do the pages that the source names."""

from pathlib import Path

import pytest
from links import files_of, problems_of_page, problems_of_source
from manual import PAGES, ROOT

# These tests make up pages of their own.
HAVE_MADE_UP_PAGES = {Path("tests/docs/test_links.py"), Path("tests/perf/test_publish.py")}


def fail_on(problems):
    if problems := list(problems):
        pytest.fail("\n".join(problems), pytrace=False)


def test_the_links_and_paths_in_the_pages_exist():
    fail_on(problem for page in [*PAGES, "CHANGELOG.md"] for problem in problems_of_page(ROOT, page))


def test_the_pages_that_other_files_name_exist():
    files = (file for file in files_of(ROOT) if not (ROOT / file).is_symlink())
    fail_on(problem for file in set(files) - HAVE_MADE_UP_PAGES for problem in problems_of_source(ROOT, file))


@pytest.fixture
def root(tmp_path):
    (tmp_path / "docs").mkdir()
    (tmp_path / "docs/other.md").write_text("# A `run`'s key\n\n```text\n# Code\n```\n")
    (tmp_path / "LICENSE").touch()
    return tmp_path


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ("[a](other.md#a-runs-key) [b](https://example.org/) `docs/*.md` `and/or`", None),
        ("[a](gone.md)", "there is no gone.md"),
        ("![a](gone.svg)", "there is no gone.svg"),
        ("[a](other.md#code)", "no heading matches other.md#code"),
        ("[a](#gone)", "no heading matches #gone"),
        ("[a](../LICENSE)", "../LICENSE is outside docs/, which the site lacks; name it in backticks"),
        ("`docs/gone.hpp`", "the repository has no docs/gone.hpp"),
    ],
)
def test_a_problem_is_found_at_its_line(root, text, problem):
    (root / "docs/page.md").write_text(f"A line,\nand {text}\n")
    assert list(problems_of_page(root, "docs/page.md")) == ([f"docs/page.md:2: {problem}"] if problem else [])


def test_a_missing_page_is_found_in_a_comment(root):
    (root / "main.cpp").write_text("// See docs/other.md.\n// See docs/gone.md.\n")
    assert list(problems_of_source(root, "main.cpp")) == ["main.cpp:2: there is no docs/gone.md"]
