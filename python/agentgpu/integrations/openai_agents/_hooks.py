"""Makes steps of the hooks around a tool, and of a sub-agent's hooks if it has a context.

They run while other tools do. What they change in the context is then stored with those tools' results too,
and a replay that called them again would make the change twice.
"""

from collections.abc import Mapping
from functools import partial
from typing import Any

from agents.lifecycle import AgentHooksBase, RunHooksBase

from agentgpu.integrations.openai_agents._calls import Outcome, ToolStep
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
    scope, about = current_scope(), ""
    context, *others = *args, *kwargs.values()
    if ".on_tool_" in name:
        about = f"{others[1].name} {getattr(context, 'tool_call_id', '')}"
    elif scope.is_main or context.context is None:
        await hook(*args, **kwargs)
        return

    inner = scope.child(name, about)

    async def invoke(_: Mapping[str, Any]) -> Outcome:
        with inner.anew().entered():
            await hook(*args, **kwargs)
        return Outcome("", {})

    step = ToolStep(scope, name, about, {}, {"safe_to_repeat": True}, invoke, context.context)
    await step.as_callback().run()
