"""Makes steps of a run's filters and formatters, where other steps may run beside them."""

import dataclasses
import json
from collections.abc import Callable
from typing import Any

import pydantic_core
from agents import HandoffInputData
from agents.run import CallModelData, ModelInputData

from agentgpu.errors import InvalidError
from agentgpu.integrations.openai_agents._callbacks import once, once_if, recorded, resolved
from agentgpu.integrations.openai_agents._copies import state_of, with_copy
from agentgpu.integrations.openai_agents._scope import current_scope

_CHANGED = (
    "output_guardrail_blocked_message has changed the context, which a replay could not do exactly once. "
    "Make that change in the guardrail"
)


class _Wrapper:
    def __init__(self, function: Callable[[Any], Any]) -> None:
        self._function = function

    @classmethod
    def of(cls, function: Any) -> Any:
        """An agent tool hands on its caller's RunConfig, whose functions are wrapped already."""
        return function if isinstance(function, cls) or not callable(function) else cls(function)


class ModelFilter(_Wrapper):
    async def __call__(self, data: CallModelData[Any]) -> Any:
        scope = current_scope()
        if not scope.shares_context:
            return await resolved(self._function(data))

        def split(done: Any) -> tuple[Any, ...]:
            if not isinstance(done, ModelInputData):  # The SDK refuses it.
                return ()
            earlier, scope.filtered = scope.filtered, [*map(_text, done.input)]
            return done.instructions, json.dumps(_shortened(scope.filtered, earlier))

        def join(instructions: str | None = None, stored: str | None = None) -> ModelInputData | None:
            if stored is None:
                return None
            earlier, scope.filtered = scope.filtered, []
            for part in json.loads(stored):
                scope.filtered += [part] if isinstance(part, str) else earlier[slice(*part)]
            given = {_text(one): one for one in data.model_data.input}  # The SDK knows them by their ids.
            return ModelInputData([given.get(one) or json.loads(one) for one in scope.filtered], instructions)

        return await once("call_model_input_filter", "", lambda: self._function(data), split, join)


class HandoffFilter(_Wrapper):
    async def __call__(self, data: HandoffInputData) -> Any:
        if not (scope := current_scope()).shares_context or data.run_context is None:
            return await resolved(self._function(data))
        async with recorded(scope, "input_filter", "") as is_new:
            given = data if is_new else data.clone(run_context=with_copy(data.run_context))
            return await resolved(self._function(given))


class ErrorFormatter(_Wrapper):
    async def __call__(self, about: Any) -> Any:
        has_context = current_scope().context is not None
        return await once_if(
            has_context, "tool_error_formatter", about.call_id, lambda: self._function(about)
        )


class BlockedMessage(_Wrapper):
    """The SDK lets this function wait for nothing, so it can't be a step."""

    def __call__(self, about: Any) -> Any:
        if not (scope := current_scope()).shares_context:
            return self._function(about)
        wrapper = with_copy(about.run_context)
        before = state_of(wrapper.context)
        try:
            return self._function(dataclasses.replace(about, run_context=wrapper))
        finally:
            if state_of(wrapper.context) != before:
                scope.run.refuse(InvalidError(_CHANGED))


def _text(item: Any) -> str:
    if hasattr(item, "model_dump"):
        item = item.model_dump(mode="json", exclude_unset=True, warnings=False)
    return pydantic_core.to_json(item).decode()


def _shortened(items: list[str], earlier: list[str]) -> list[str | list[int]]:
    """Has ranges of the last turn's items in their place, so a history is not stored again in each turn."""
    places = {item: place for place, item in reversed([*enumerate(earlier)])}
    parts: list[str | list[int]] = []
    for item in items:
        if parts and isinstance(last := parts[-1], list) and earlier[last[1] : last[1] + 1] == [item]:
            last[1] += 1
        else:
            parts.append([places[item], places[item] + 1] if item in places else item)
    return parts
