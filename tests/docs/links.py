"""Finds links, anchors and paths that lead nowhere."""

import os
import re
from collections import Counter
from functools import cache
from pathlib import Path
from urllib.parse import unquote, urlsplit

from manual import tokens_of

PAGE_IN_SOURCE = re.compile(r"(?<![\w/.-])docs/[\w/-]+\.md(?:#[\w-]+)?")
PLACEHOLDER = re.compile(r"/[A-Z]+(?:/|$)")  # A path is checked up to a part such as /TARGET/.


def problems_of_page(root, page):
    """Yields "PAGE:LINE: what is wrong"."""
    folders = {path.name for path in root.iterdir() if path.is_dir() and not is_generated(path.name)}
    for line, token in inline_tokens(root / page):
        problem = None
        if token.type in ("link_open", "image"):
            problem = problem_of_link(root, root / page, token.attrs.get("href") or token.attrs["src"])
        elif token.type == "code_inline" and re.fullmatch(r"[\w.-]+/[\w./*-]*", token.content):
            path = PLACEHOLDER.split(token.content)[0].rstrip("/")
            if path.partition("/")[0] in folders and not any(root.glob(path)):
                problem = f"the repository has no {token.content}"
        if problem:
            yield f"{page}:{line}: {problem}"


def problems_of_source(root, file):
    """The same for the pages that a file names by their path from the root."""
    for line, text in enumerate((root / file).read_text(errors="replace").splitlines(), 1):
        for target in PAGE_IN_SOURCE.findall(text):
            if problem := problem_of_link(root, root / "README.md", target):
                yield f"{file}:{line}: {problem}"


def files_of(root):
    for folder, subfolders, names in os.walk(root):
        subfolders[:] = [
            name for name in subfolders if not is_generated(Path(folder, name).relative_to(root))
        ]
        yield from (Path(folder, name).relative_to(root) for name in names)


def is_generated(folder):
    return re.fullmatch(r"build[^/]*|\.(?!ci$).*|.*__pycache__", str(folder)) is not None


def problem_of_link(root, page, target):
    url = urlsplit(target)
    if url.scheme or url.netloc:
        return None
    path = Path(os.path.normpath(page.parent / unquote(url.path))) if url.path else page
    if not (path.is_relative_to(root) and path.exists()):
        return f"there is no {target}"
    if page.is_relative_to(root / "docs") and not path.is_relative_to(root / "docs"):
        return f"{target} is outside docs/, which the site lacks; name it in backticks"
    if url.fragment and path.suffix == ".md" and unquote(url.fragment) not in anchors_of(path):
        return f"no heading matches {target}"
    return None


def inline_tokens(page):
    line = 0
    for block in tokens_of(page):
        line = block.map[0] + 1 if block.map else line
        for token in block.children or ():
            line += token.type in ("softbreak", "hardbreak")
            yield line, token


@cache
def anchors_of(page):
    """As GitHub makes them. The site's build checks its own."""
    tokens, seen, anchors = tokens_of(page), Counter(), set()
    for index, token in enumerate(tokens):
        if token.type == "heading_open":
            parts = (part for part in tokens[index + 1].children if part.type in ("text", "code_inline"))
            slug = re.sub(r"[^\w -]", "", "".join(part.content for part in parts).lower()).replace(" ", "-")
            anchors.add(f"{slug}-{seen[slug]}" if seen[slug] else slug)
            seen[slug] += 1
    return anchors
