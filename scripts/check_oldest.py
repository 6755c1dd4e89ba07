"""Runs each adapter's tests with the oldest framework that its extra allows. `./dev oldest` runs this."""

import os
import subprocess
import sys
import tomllib
from pathlib import Path

from packaging.requirements import Requirement

ROOT = Path(__file__).parents[1]
# By extra: the packages to hold at their floor, and what else the tests import.
ADAPTERS = {
    "pydantic-ai": ({"pydantic-ai-slim"}, ["pydantic-ai-slim[mcp,openai]"]),
    "openai-agents": ({"openai-agents"}, []),
    "langgraph": (
        {"langchain", "langgraph"},
        ["langchain[mcp]", "langchain-openai", "langgraph-checkpoint-conformance", "numpy"],
    ),
}
FOR_ALL_TESTS = "anthropic", "mcp", "openai", "playwright", "pytest"


def at_floor(text: str, held: set[str]) -> str:
    requirement = Requirement(text)
    if requirement.name not in held:
        return text
    (floor,) = (one.version for one in requirement.specifier if one.operator == ">=")
    return f"{requirement.name}=={floor}"


def passes(extra: str, folder: Path) -> bool:
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    held, more = ADAPTERS[extra]
    wanted = [at_floor(one, held) for one in project["optional-dependencies"][extra]]
    print(f"=== {extra}: {' '.join(wanted)}", flush=True)
    subprocess.run([sys.executable, "-m", "venv", "--clear", folder], check=True)
    install = [str(folder / "bin/pip"), "install", "--quiet", "--disable-pip-version-check"]
    subprocess.run([*install, *project["dependencies"], *wanted, *more, *FOR_ALL_TESTS], check=True)
    tests = sorted((ROOT / "tests/python").glob(f"test_{extra.replace('-', '_')}*.py"))
    assert tests
    environment = os.environ | {"PYTHONPATH": str(ROOT / "python")}
    return (
        subprocess.run([folder / "bin/pytest", "--quiet", *tests], env=environment, check=False).returncode
        == 0
    )


if __name__ == "__main__":
    failed = [extra for extra in ADAPTERS if not passes(extra, Path(sys.argv[1]).absolute() / extra)]
    sys.exit(f"these fail with their oldest versions: {', '.join(failed)}" if failed else 0)
