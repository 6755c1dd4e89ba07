"""The keys of the sessions that the package opens for itself."""

import secrets

from agentgpu._native import check_key
from agentgpu.errors import InvalidError

_OURS = "agentgpu/"
_TOOL_CALL = _OURS + "tool/"
_SUB_AGENT = _OURS + "agent/"


def checked(key: str) -> str:
    check_key(key)
    if key.startswith(_OURS):
        raise InvalidError(f"keys that start with {_OURS!r} are the package's own: {key!r}")
    return key


def is_made_up(key: str) -> bool:
    return key.startswith(_OURS)


def new_run() -> str:
    return f"{_OURS}run/{secrets.token_hex(12)}"


def idempotency(run: int, reply_call: int, index: int) -> str:
    # `tool_loop` issues a reply's tools as its very next call, so this is known even if it never does.
    return f"{run}-{reply_call + 1}-{index}"


def tool_call(idempotency_key: str) -> str:
    return _TOOL_CALL + idempotency_key


def is_tool_call(key: str) -> bool:
    return key.startswith(_TOOL_CALL)


def sub_agent(idempotency_key: str) -> str:
    return _SUB_AGENT + idempotency_key


def is_sub_agent(key: str) -> bool:
    return key.startswith(_SUB_AGENT)


def budget(unit: str, name: str) -> str:
    return f"{_OURS}budget/{unit}/{name}"
