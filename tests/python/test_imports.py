import ast
from graphlib import TopologicalSorter
from pathlib import Path

import agentgpu

ROOT = Path(agentgpu.__file__).parent


def test_no_imports_form_a_circle_not_even_those_for_type_checkers():
    files = {
        ".".join(path.relative_to(ROOT.parent).with_suffix("").parts): path for path in ROOT.rglob("*.py")
    }
    imports = {}
    for module, path in files.items():
        found = [node for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, ast.ImportFrom)]
        assert not any(node.level for node in found)
        names = {
            name
            for node in found
            for one in node.names
            for name in (node.module, f"{node.module}.{one.name}")
        }
        imports[module] = names & files.keys()
    assert "agentgpu._runs.plan" in imports["agentgpu.agent"]
    TopologicalSorter(imports).prepare()
