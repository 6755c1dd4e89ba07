"""The tests that the list of promises quotes exist. test_links.py checks its paths."""

import re

from manual import ROOT

FILE_OR_NAME = re.compile(r'`([\w./-]+/[\w.]+)`|"([^"]+)"')
NAME_IN_SOURCE = re.compile(r'TEST_CASE\w*\([^"]*"([^"]+)|def (test_\w+)')


def quoted_names(page):
    """Yields the start of each test's name, with the file that its row names before it."""
    for row in re.findall(r"^\|.*", page, re.MULTILINE):
        file = None
        for path, name in FILE_OR_NAME.findall(row):
            file = path or file
            if name:
                yield file, name


def has_test(file, start):
    names = NAME_IN_SOURCE.findall((ROOT / file).read_text()) if file else []
    return any((cpp or python).startswith(start) for cpp, python in names)


def test_each_quoted_name_starts_a_test_in_its_file():
    quoted = list(quoted_names((ROOT / "docs/internals/promises.md").read_text()))
    assert quoted
    assert [(file, start) for file, start in quoted if not has_test(file, start)] == []


def test_a_name_is_not_found_in_another_file_or_row():
    page = '| A | `tests/docs/manual.py`: "test_each" |\n| B | "test_each" |\n'
    assert [has_test(*quoted) for quoted in quoted_names(page)] == [False, False]
    assert has_test("tests/docs/test_promises.py", "test_each")
