"""The programs that come with the package."""

import hashlib
import tomllib
from collections.abc import Mapping
from functools import cache
from pathlib import Path

from agentgpu.errors import InvalidError

NAMES = ("budget", "claim", "flow", "rate", "tool_call", "tool_loop")
_FOLDER = Path(__file__).absolute().parents[1] / "presets"


@cache
def text(name: str) -> str:
    if name not in NAMES:
        raise InvalidError(f"there is no preset {name!r}; choose from {', '.join(NAMES)}")
    return (_FOLDER / f"{name}.toml").read_text(encoding="utf-8")


@cache
def own_name(name: str) -> str:
    """What this package's runs open. No program of a user's, nor of another release, takes its place."""
    return f"{name}@{hashlib.blake2b(text(name).encode(), digest_size=4).hexdigest()}"


def own_text(name: str) -> str:
    return text(name).replace(f'\nname = "{name}"\n', f'\nname = "{own_name(name)}"\n', 1)


def overrides(name: str, settings: Mapping[str, int]) -> dict[str, int]:
    """Those that differ from the preset's own. An open with fewer is quicker."""
    return {var: value for var, value in settings.items() if value != _defaults(name)[var]}


@cache
def _defaults(name: str) -> dict[str, int]:
    defaults: dict[str, int] = tomllib.loads(text(name))["vars"]
    return defaults


def plain_name(program: str) -> str:
    return program.partition("@")[0]
