"""The site shows only what has a docstring, so everything public needs one."""

import re

import griffe
from manual import ROOT

PACKAGE = griffe.load("agentgpu", search_paths=[ROOT / "python"], allow_inspection=False)
LISTED = re.findall(r"^::: agentgpu\.(\S+)", (ROOT / "docs/reference/python.md").read_text(), re.MULTILINE)


def test_the_reference_lists_every_exported_name():
    modules = PACKAGE, *(PACKAGE[name] for name in ("client", "mcp", "models", "tools"))
    exported = {module[str(name)].canonical_path for module in modules for name in module.exports}
    assert exported - {PACKAGE[name].canonical_path for name in LISTED} == set()


def test_all_that_it_lists_has_a_docstring():
    listed = [PACKAGE[name] for name in LISTED]
    members = [one for owner in listed for name, one in owner.all_members.items() if name[0] != "_"]
    assert [one.path for one in listed + members if not one.docstring] == []
