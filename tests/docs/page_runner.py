"""Runs one page. The docstring of test_pages.py has the rules."""

import json
import re
import subprocess
import tomllib

import yaml
from manual import PageError, read_page
from sandbox import sandbox

TIMEOUT_S = 60
PARSERS = {"toml": tomllib.loads, "json": json.loads, "yaml": yaml.safe_load}


def run_page(path, timeout_s=TIMEOUT_S):
    page = read_page(path)
    for block in page.blocks:
        check_syntax(path, block)
    if not any(block.runs for block in page.blocks):
        return
    with sandbox(page.has_daemon) as box:
        printed = ""
        for block in page.blocks:
            if block.title:
                box.write(block.title, block.text)
            elif block.runs:
                printed = run_block(path, block, box, timeout_s)
            elif block.marker == "output" and not matches(block.text, printed):
                complaint = f"the output differs.\n--- The page has:\n{block.text}--- It was:\n{printed}"
                raise PageError(path, block.line, complaint)


def check_syntax(path, block):
    try:
        if block.language == "python":
            compile(numbered(block), str(path), "exec")
        elif block.language == "sh":
            subprocess.run(["bash", "-n"], input=numbered(block), capture_output=True, text=True, check=True)
        elif block.language in PARSERS and not block.title:  # A file may be an example of a mistake.
            PARSERS[block.language](block.text)
    except (SyntaxError, ValueError, yaml.YAMLError, subprocess.CalledProcessError) as error:
        reason = getattr(error, "stderr", error)
        raise PageError(path, block.line, f"the block is not valid {block.language}: {reason}") from None


def numbered(block):
    """Pads the block's text, so that error messages have the page's line numbers."""
    return "\n" * block.line + block.text


def run_block(path, block, box, timeout_s):
    must_fail = block.marker == "fails"
    outcome, printed = box.run(block.language, numbered(block), must_fail, timeout_s)
    if box.refused_hosts():
        raise PageError(path, block.line, f"the block tried to reach the network: {box.refused_hosts()}")
    if outcome != ("failed" if must_fail else "succeeded"):
        raise PageError(path, block.line, f"the block {outcome}. It printed:\n{printed}")
    return printed


def matches(expected, printed):
    def tidy(text):
        return "".join(line.rstrip() + "\n" for line in text.strip("\n").splitlines())

    def pattern(line):
        return ".*?" if line.strip() == "..." else ".*?".join(map(re.escape, line.split("...")))

    lines = tidy(expected).splitlines(keepends=True)
    return re.fullmatch("".join(map(pattern, lines)), tidy(printed), re.DOTALL) is not None
