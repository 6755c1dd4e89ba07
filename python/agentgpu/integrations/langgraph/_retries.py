"""Copies of OpenAI's and Anthropic's chat models whose SDKs don't retry, since the run does."""

import weakref
from functools import cached_property
from typing import Any

from langchain_core.language_models import BaseChatModel

_COMPLETIONS = {"client": "root_client", "async_client": "root_async_client"}

_clients: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()
_copies: dict[int, tuple[dict[str, Any], BaseChatModel]] = {}
"""By the id of a living model: what it held, and its copy, which keeps the clients that it makes."""


def without_retries(model: BaseChatModel) -> BaseChatModel:
    """Another model may keep state, and stays."""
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
