"""Finds the manual's pages, and reads their code blocks."""

import re
from dataclasses import dataclass
from pathlib import Path

from markdown_it import MarkdownIt

ROOT = Path(__file__).resolve().parents[2]
PAGES = sorted(
    str(path.relative_to(ROOT))
    for pattern in ("README.md", "CONTRIBUTING.md", "docs/**/*.md")
    for path in ROOT.glob(pattern)
)

SCRIPTS = {"python", "sh"}
COMPILED = {"c", "cpp"}
LANGUAGES = SCRIPTS | COMPILED | {"toml", "json", "yaml", "text", "csv", "ini", "cmake"}


class PageError(Exception):
    def __init__(self, page, line, complaint):
        name = page.relative_to(ROOT) if page.is_relative_to(ROOT) else page
        super().__init__(f"{name}:{line}: {complaint}")


@dataclass
class Block:
    line: int
    """The line of the opening fence."""
    language: str
    title: str | None
    text: str
    marker: str | None
    """Is "output", "fails" or "not run"."""

    @property
    def runs(self):
        return self.language in SCRIPTS and not self.title and self.marker != "not run"


@dataclass
class Page:
    blocks: list[Block]
    has_daemon: bool


def tokens_of(path):
    return MarkdownIt("commonmark").enable("table").parse(path.read_text())


def read_page(path):
    page, marker = Page([], has_daemon=True), None
    tokens = [token for token in tokens_of(path) if token.map]
    for token, following in zip(tokens, [*tokens[1:], None], strict=False):
        line = token.map[0] + 1
        if token.type == "code_block":
            raise PageError(path, line, "an indented block has no language; use a fence")
        if token.type == "fence":
            page.blocks.append(read_block(path, token, marker))
            if complaint := complaint_about(page.blocks):
                raise PageError(path, line, complaint)
            marker = None
        elif token.type == "html_block" and (comment := re.match(r"\s*<!--(.*?)-->", token.content, re.S)):
            words = " ".join(comment[1].split())
            if words == "no daemon":
                page.has_daemon = False
            elif re.fullmatch(r"output|fails|not run: .+", words):
                if following is None or following.type != "fence":
                    raise PageError(path, line, f"no code block follows the marker {words!r}")
                marker = words.partition(":")[0]
            elif not re.fullmatch(r"(figures|counts): .+|end", words):  # Scripts in perf/ write these.
                raise PageError(path, line, f"unknown marker {words!r}")
    return page


def read_block(path, fence, marker):
    line = fence.map[0] + 1
    if not fence.info.strip():
        raise PageError(path, line, "the block has no language")
    info = re.fullmatch(r'(\w+)(?: title="([^"]+)")?', fence.info.strip())
    if not info or info[1] not in LANGUAGES:
        raise PageError(path, line, f"unknown language {fence.info!r}; use {', '.join(sorted(LANGUAGES))}")
    return Block(line, info[1], info[2], fence.content, marker)


def complaint_about(blocks):
    """Says what is wrong with the last of a page's blocks so far, if anything."""
    *earlier, block = blocks
    if block.title and (Path(block.title).is_absolute() or ".." in Path(block.title).parts):
        return "a title must name a file in the page's folder"
    if block.language in COMPILED and not block.title and block.marker != "not run":
        return "a C or C++ block needs a title, so that an sh block can compile it"
    if block.marker == "not run" and block.language not in SCRIPTS | COMPILED:
        return f"a {block.language} block is never run, so it needs no marker"
    if block.marker == "fails" and not block.runs:
        return "only a block that runs can fail"
    if block.marker == "output" and not (block.language == "text" and earlier and earlier[-1].runs):
        return "output must be a text block, and must follow a block that runs"
    return None
