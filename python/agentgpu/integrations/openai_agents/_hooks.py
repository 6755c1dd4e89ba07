"""Makes steps of the hooks of agents and runs, and keeps those of a tool behind its approval."""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

from agents import Agent, CustomTool, FunctionTool, RunContextWrapper
from agents.lifecycle import AgentHooksBase, RunHooksBase

from agentgpu.integrations.openai_agents._callbacks import once
from agentgpu.integrations.openai_agents._copies import with_copy
from agentgpu.integrations.openai_agents._scope import Scope, current_scope

ASKS = "_agentgpu_asks"
"""On the copy of a tool that has a `needs_approval` of its own."""


def durable_hooks(hooks: Any) -> Any:
    if isinstance(hooks, _Hooks) or not isinstance(hooks, AgentHooksBase | RunHooksBase):
        return hooks
    return _Hooks(hooks)


class _Hooks:
    """It passes for the user's object, whose other hooks show through."""

    def __init__(self, hooks: Any) -> None:
        self.__hooks = hooks
        base = RunHooksBase if isinstance(hooks, RunHooksBase) else AgentHooksBase
        for name in (one for one in vars(base) if one.startswith("on_")):
            if getattr(hook := getattr(hooks, name), "__func__", None) is not getattr(base, name):
                setattr(self, name, partial(_run, f"{base.__name__.removesuffix('Base')}.{name}", hook))

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.__hooks)

    def __getattr__(self, name: str) -> Any:
        if name.endswith("__hooks"):  # A copy has none yet.
            raise AttributeError(name)
        return getattr(self.__hooks, name)


def call_of(tool: Any, context: Any) -> str:
    """The SDK gives the hooks of a shell or a patch no call's id, and makes those calls one at a time."""
    return f"{tool.name} {context.tool_call_id if isinstance(tool, FunctionTool | CustomTool) else ''}"


async def run_held(hooks: list[Callable[[], Awaitable[Any]]]) -> None:
    """In a tool's step, which has its approval. A second attempt runs only those that are left."""
    while hooks:
        await hooks[0]()
        del hooks[0]


async def _run(name: str, hook: Any, /, *args: Any, **kwargs: Any) -> None:
    scope, given = current_scope(), (*args, *kwargs.values())
    about = call_of(given[2], given[0]) if ".on_tool_" in name else ""
    if name.endswith(".on_tool_start") and _may_ask(given[2], scope):
        scope.denied.discard(about)
        scope.held_hooks.setdefault(about, []).append(partial(hook, *args, **kwargs))
        return
    if about in scope.denied:  # As in the SDK, such a call has no hooks.
        return

    async def call() -> None:
        await hook(*args, **kwargs)

    # The store has what it changed in the context, but not what it changed in its other arguments.
    before = _outline(given)
    if await once(name, about, call, lambda _: [_outline(given) != before]):
        await hook(*map(_harmless, args), **{key: _harmless(one) for key, one in kwargs.items()})


def _may_ask(tool: Any, scope: Scope) -> bool:
    return bool(getattr(tool, ASKS, False) or scope.run.options_of(tool).get("needs_approval"))


def _outline(value: Any) -> Any:
    """Equal until a hook changes an agent, a request, a response or an output in place."""
    if isinstance(value, Agent):
        return [[*map(id, one)] if isinstance(one, list) else id(one) for one in vars(value).values()], repr(
            value.model_settings
        )
    if isinstance(value, tuple):
        return [*map(_outline, value)]
    return None if isinstance(value, RunContextWrapper) else repr(value)


def _harmless(argument: Any) -> Any:
    return with_copy(argument) if isinstance(argument, RunContextWrapper) else argument
