"""The keys of the sessions that the package opens for itself."""

import hashlib
import secrets
from collections.abc import Iterable

from agentgpu._native import check_key
from agentgpu.errors import InvalidError

_OURS = "agentgpu/"
_TOOL_CALL = _OURS + "tool/"
_BUDGET = _OURS + "budget/"  # Of a sum in the store. Earlier releases kept the session there too.
_SHARED = _OURS + "shared/"
_SUB_AGENT = _OURS + "agent/"


def checked(key: str) -> str:
    check_key(key)
    if key.startswith(_OURS):
        raise InvalidError(f"keys that start with {_OURS!r} are the package's own: {key!r}")
    return key


def checked_if_given(key: str | None) -> str | None:
    return None if key is None else checked(key)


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


def forgetting(key: str) -> str:
    return f"{_OURS}forgetting/{hashlib.blake2b(key.encode(), digest_size=12).hexdigest()}"


def late_charge(token: str) -> str:
    return f"{_OURS}late {token}"


def migration() -> str:
    return _OURS + "migration"


def shared(kind: str, name: str) -> str:
    return f"{_SHARED}{kind}/{name}"


def claim(run_key: str) -> str:
    return shared("claim", hashlib.blake2b(run_key.encode(), digest_size=12).hexdigest())


def is_limit(key: str) -> bool:
    return key.startswith((_BUDGET, _SHARED))


def budget_account(key: str) -> str | None:
    """The key of the store's sum for the session with this key, if that is a budget."""
    is_budget = is_limit(key) and budget_unit(key) in ("tokens", "cost")
    return _BUDGET + key.split("/", 2)[2] if is_budget else None


def budget_session(account: str) -> str:
    return _SHARED + account.removeprefix(_BUDGET)


def budget_unit(key: str) -> str:
    return key.split("/", 3)[2]


def joined_accounts(accounts: Iterable[str]) -> str | None:
    """As records name them."""
    return "\n".join(accounts) or None


def accounts_in(joined: str | None) -> list[str]:
    return [_BUDGET + one for one in f"\n{joined}".split(f"\n{_BUDGET}")[1:]] if joined else []


def budget_name(joined: str | None) -> str | None:
    return ", ".join(one.split("/", 3)[3] for one in accounts_in(joined)) or None
