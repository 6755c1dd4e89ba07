"""Makes steps of a session's reads and writes, so a replay sees the same history and adds nothing twice."""

import inspect
import itertools
import json
from collections.abc import Awaitable, Callable
from typing import Any

from agents import OpenAIConversationsSession

from agentgpu.errors import InvalidError
from agentgpu.integrations.openai_agents._callbacks import resolved
from agentgpu.integrations.openai_agents._calls import Outcome, ToolStep
from agentgpu.integrations.openai_agents._scope import Scope

_METHODS = "get_items", "add_items", "pop_item", "clear_session"


def session_id_of(session: Any) -> str:
    """Refuses a session that can't be durable."""
    if callable(getattr(session, "run_compaction", None)):
        raise InvalidError(
            "a session that compacts itself can't be durable: no limit would see its model calls. Pass its "
            "underlying_session, and call run_compaction between runs"
        )
    try:
        return str(session.session_id)
    except (AttributeError, ValueError) as error:
        raise InvalidError(f"a durable run's session needs its id from the start: {error}") from None


def durable_session(session: Any, scope: Scope) -> Any:
    if session is None or isinstance(session, _Session):
        return session
    return (_Conversation if isinstance(session, OpenAIConversationsSession) else _Session)(session, scope)


class _Session:
    _is_live = False
    """This process has made a call, so the next is none that another process has begun."""

    def __init__(self, session: Any, scope: Scope) -> None:
        self.session_id = session_id_of(session)
        self.session_settings = getattr(session, "session_settings", None)
        self._session, self._scope = session, scope
        methods = (getattr(session, name, None) for name in _METHODS)
        self._takes_wrapper = all(one and "wrapper" in inspect.signature(one).parameters for one in methods)

    async def get_items(self, limit: int | None = None, *, wrapper: Any = None) -> Any:
        limited = {} if limit is None else {"limit": limit}
        return await self._step("get_items", lambda: self._call("get_items", wrapper, **limited))

    async def add_items(self, items: list[Any], *, wrapper: Any = None) -> None:
        attempts = itertools.count()

        async def add() -> None:
            if next(attempts) or not self._is_live:  # An earlier attempt may have got through.
                last = await self._call("get_items", wrapper, limit=len(items))
                if [*map(_essence, last)] == [*map(_essence, items)]:
                    return
            await self._call("add_items", wrapper, items)

        if items:
            await self._step("add_items", add)

    async def pop_item(self, *, wrapper: Any = None) -> Any:
        return await self._step("pop_item", lambda: self._call("pop_item", wrapper), is_safe=False)

    async def clear_session(self, *, wrapper: Any = None) -> None:
        await self._step("clear_session", lambda: self._call("clear_session", wrapper))

    async def _step(self, method: str, call: Callable[[], Awaitable[Any]], is_safe: bool = True) -> Any:
        async def invoke(_: object) -> Outcome:
            return Outcome(json.dumps(await call(), ensure_ascii=False), {})

        seen = self._scope.context if self._takes_wrapper else None
        step = ToolStep(self._scope, f"session.{method}", "", {}, {"safe_to_repeat": is_safe}, invoke, seen)
        return json.loads((await step.uncounted().run()).value)

    async def _call(self, method: str, wrapper: Any, *args: Any, **kwargs: Any) -> Any:
        self._is_live = True
        if wrapper is not None and self._takes_wrapper:
            kwargs["wrapper"] = wrapper
        return await resolved(getattr(self._session, method)(*args, **kwargs))


class _Conversation(_Session, OpenAIConversationsSession):
    """The SDK prepares the items differently for this class."""


def _essence(item: Any) -> object:
    """A service that keeps a conversation gives its items ids, and makes a list of a plain text."""
    content = item.get("content")
    if isinstance(content, list):
        content = "".join(str(part.get("text", "")) for part in content)
    return item.get("role"), item.get("call_id"), item.get("arguments"), content or None
