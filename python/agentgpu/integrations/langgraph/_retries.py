"""Keeps the SDKs of OpenAI's and Anthropic's chat models from making requests that no limit sees."""

import weakref
from collections.abc import Mapping
from functools import cached_property
from typing import Any

from langchain_core.language_models import BaseChatModel

from agentgpu._runs.plan import Plan
from agentgpu.errors import InvalidError

_PROVIDERS = "openai", "azure", "anthropic"
_SDK_RETRIES = 2
_COMPLETIONS = {"client": "root_client", "async_client": "root_async_client"}

_clients: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()
_copies: dict[int, tuple[dict[str, Any], BaseChatModel]] = {}
"""By the id of a living model: what it held, and its copy, which keeps the clients that it makes."""


def check_retries(name: str, provider: str, settings: Mapping[str, Any], plan: Plan) -> None:
    """For a call that only a callback hears of. That is given the model's settings, but not the model."""
    retries = settings.get("max_retries", _SDK_RETRIES) if settings and provider in _PROVIDERS else 0
    if not retries:
        return
    attempts = plan.limits.attempts
    if rate := next((one for one in plan.rates if one.per_minute is not None), None):
        limit = f"the rate {rate.name!r}"
    elif attempts is not None and retries >= attempts and "attempts" in plan.limits._changes():
        limit = f"Limits(attempts={attempts})"
    else:
        return
    raise InvalidError(
        f"the SDK of {name!r} would retry this call up to {retries} times, which {limit} can't see. Give the "
        "model max_retries=0, and retry with its `with_retry()` or the node's `retry_policy`"
    )


def without_retries(model: BaseChatModel) -> BaseChatModel:
    """A copy, since the run retries. Another model may keep state, and stays."""
    held = vars(model).copy()
    if not any(name in held for name in (*_COMPLETIONS.values(), "anthropic_api_url")):
        return model
    earlier, copy = _copies.get(id(model)) or ({}, model)
    if earlier.keys() != held.keys() or any(one is not held[name] for name, one in earlier.items()):
        if not earlier:
            weakref.finalize(model, _copies.pop, id(model), None)
        copy = _copy(model, held)
        _copies[id(model)] = held, copy
    return copy


def _copy(model: BaseChatModel, held: dict[str, Any]) -> BaseChatModel:
    """Anthropic's makes its clients on first use, from `max_retries`."""
    copy = model.model_copy(update={"max_retries": 0} if "max_retries" in held else {})
    own = vars(copy)
    for name, value in held.items():
        if hasattr(value, "with_options") and hasattr(value, "max_retries"):
            if (client := _clients.get(value)) is None:
                client = _clients[value] = value.with_options(max_retries=0)
            own[name] = client
        elif isinstance(getattr(type(model), name, None), cached_property):
            del own[name]
    for name, root in _COMPLETIONS.items():
        if hasattr(held.get(root), "chat") and held.get(name) is held[root].chat.completions:
            own[name] = own[root].chat.completions
    return copy
