"""Makes steps of the hooks around a tool, and of the others where steps may run beside them."""

from functools import partial
from typing import Any

from agents import Agent, ModelSettings, RunContextWrapper
from agents.lifecycle import AgentHooksBase, RunHooksBase

from agentgpu.integrations.openai_agents._callbacks import once
from agentgpu.integrations.openai_agents._copies import with_copy
from agentgpu.integrations.openai_agents._scope import current_scope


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


async def _run(name: str, hook: Any, /, *args: Any, **kwargs: Any) -> None:
    given = *args, *kwargs.values()
    is_of_tool = ".on_tool_" in name
    if not (is_of_tool or current_scope().shares_context):
        await hook(*args, **kwargs)
        return

    before = _settings_of(given)

    def split(_: object) -> list[bool]:
        return [_settings_of(given) != before]

    async def call() -> None:
        await hook(*args, **kwargs)

    about = f"{given[2].name} {getattr(given[0], 'tool_call_id', '')}" if is_of_tool else ""
    # The store has what it changed in the context, but not what it changed in an agent.
    if await once(name, about, call, split):
        await hook(*map(_harmless, args), **{key: _harmless(one) for key, one in kwargs.items()})


def _settings_of(arguments: tuple[Any, ...]) -> list[Any]:
    """Equal until a hook changes an agent that it is given, or a list in one."""
    fields = (one for agent in arguments if isinstance(agent, Agent) for one in vars(agent).values())
    return [[*map(id, one)] if isinstance(one, list) else _outline(one) for one in fields]


def _outline(value: Any) -> Any:
    return dict(vars(value)) if isinstance(value, ModelSettings) else value


def _harmless(argument: Any) -> Any:
    return with_copy(argument) if isinstance(argument, RunContextWrapper) else argument
