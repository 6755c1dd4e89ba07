"""The keys of the sessions that the package opens for itself."""

import hashlib
import secrets

from agentgpu._native import check_key
from agentgpu.errors import InvalidError

_OURS = "agentgpu/"
_TOOL_CALL = _OURS + "tool/"
_BUDGET = _OURS + "budget/"
_SUB_AGENT = _OURS + "agent/"


def checked(key: str) -> str:
    check_key(key)
    if key.startswith(_OURS):
        raise InvalidError(f"keys that start with {_OURS!r} are the package's own: {key!r}")
    return key


def of_kept_run(key: str) -> str:
    if isinstance(key, str) and is_made_up(key):
        raise InvalidError(
            f"{key!r} was given no key, so nothing of it outlasts its end; start it with `key=`"
        )
    return checked(key)


def is_made_up(key: str) -> bool:
    return key.startswith(_OURS)


def new_run() -> str:
    return f"{_OURS}run/{secrets.token_hex(12)}"


def idempotency(key: str, call: str) -> str:
    """Two daemons can give out the same run numbers, so the key of the session counts too."""
    return f"{hashlib.blake2b(key.encode(), digest_size=12).hexdigest()}-{call}"


def tool_call(call: str) -> str:
    return _TOOL_CALL + call


def is_tool_call(key: str) -> bool:
    return key.startswith(_TOOL_CALL)


def sub_agent(call: str) -> str:
    return _SUB_AGENT + call


def is_sub_agent(key: str) -> bool:
    return key.startswith(_SUB_AGENT)


def nothing() -> str:
    return _OURS + "nothing"


def late_charge(token: str) -> str:
    return f"{_OURS}late {token}"


def migration() -> str:
    return _OURS + "migration"


def is_budget(key: str) -> bool:
    return key.startswith(_BUDGET)


def budget_name(key: str | None) -> str | None:
    return key and key.split("/", 3)[3]


def budget_unit(key: str) -> str:
    return key.split("/", 3)[2]


def budget(unit: str, name: str) -> str:
    return f"{_BUDGET}{unit}/{name}"
