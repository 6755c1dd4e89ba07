"""Runs the code blocks of README.md, CONTRIBUTING.md and docs/, with one test for each page.

`./dev test docs` runs them all. To run one page on binaries that are already built:

    AGENTGPU_BIN=build/test/bin build/venv/bin/pytest tests/docs/test_pages.py -k building/agents.md

$AGENTGPU_BIN holds agentgpud and agentgpuctl, and ../lib beside it holds libagentgpu.so.

A page's blocks run in order in an empty folder, which has a link `examples` to the repository's. A private
daemon without a state folder listens at $AGENTGPU_SOCKET. The OpenAI and Anthropic libraries reach a local
mock, which answers every request with "Hello from the mock model." The network is blocked. A block has 60
seconds, and whatever a page has started is killed when the page ends.

Every block names its language:

    python             Runs in one interpreter, which the page's blocks share.
    sh                 Runs in one `bash -e`, so variables, `cd` and background jobs last until the page ends.
    c, cpp             Needs a title, and a later sh block that compiles it. `pkg-config agentgpu` works.
    toml, json, yaml   Must parse.
    text, csv, ini, cmake   Is only shown.

A block with a title, as in ```toml title="greeter.toml", is written to that file instead.

A comment on the line before a block changes what happens to it:

    <!-- output -->            This text block is all that the block before it printed, on standard output and
                               standard error. `...` matches anything. Spaces at a line's end are ignored.
    <!-- fails -->             The block must exit with a status other than 0, or raise an exception.
    <!-- not run: REASON -->   The block cannot run in a test. Python and sh must still have valid syntax.

`<!-- no daemon -->`, anywhere on a page, leaves $AGENTGPU_SOCKET unset and starts no daemon. A page needs
this to use `Runtime(folder)`, which refuses a daemon without a state folder.
"""

import pytest
from manual import PAGES, ROOT, PageError
from page_runner import run_page


@pytest.mark.parametrize("page", PAGES)
def test_the_blocks_of_a_page_run(page):
    try:
        run_page(ROOT / page)
    except PageError as error:
        raise pytest.fail.Exception(str(error), pytrace=False) from None
