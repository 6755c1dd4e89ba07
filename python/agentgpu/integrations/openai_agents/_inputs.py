"""A call's arguments as JSON, from which another process can make the same call."""

from collections.abc import Callable, Mapping
from typing import Any

import pydantic_core

from agentgpu.errors import InvalidError, RunError
from agentgpu.integrations import _trees
from agentgpu.integrations.openai_agents._callbacks import resolved
from agentgpu.integrations.openai_agents._runner import check_input, config_of
from agentgpu.integrations.openai_agents._sessions import session_id_of

_PLAIN = "max_turns", "previous_response_id", "auto_previous_response_id", "conversation_id"
_OBJECTS = "context", "session", "hooks", "run_config", "error_handlers"


def dump(agent: str, given: Any, is_streamed: bool, options: Mapping[str, Any]) -> dict[str, Any]:
    """`needs` names the objects that only the user's code can build again."""
    check_input(given)
    if not isinstance(given, str | list):
        raise InvalidError(f"the input is a str or a list of items, not {given!r:.80}")
    try:
        items = given if isinstance(given, str) else [*map(_item, given)]
    except pydantic_core.PydanticSerializationError as error:
        raise InvalidError(f"the input can't be stored as JSON: {error}") from None
    inputs = {"agent": agent, "input": items, "is_streamed": is_streamed}
    inputs |= {name: options[name] for name in _PLAIN if name in options}
    needs = [name for name in _OBJECTS if options.get(name) is not None]
    if "context" in needs and (tree := _trees.whole(options["context"])):
        inputs["context"] = tree[0]
        needs.remove("context")
    if "session" in needs:
        inputs["session_id"] = session_id_of(options["session"])
    if "run_config" in needs:
        config_of(options["run_config"])
    return inputs | {"needs": needs}


async def load_options(
    key: str, inputs: Mapping[str, Any], restore: Callable[[str, str | None], Any] | None
) -> dict[str, Any]:
    options = {name: inputs[name] for name in _PLAIN if name in inputs}
    if "context" in inputs:
        options["context"] = _trees.read(inputs["context"])
    if restore is not None and inputs["needs"]:
        restored = await resolved(restore(key, inputs.get("session_id")))
        if not isinstance(restored, Mapping) or restored.keys() - set(_OBJECTS):
            raise RunError(f"`restore` must return a dict with some of {', '.join(_OBJECTS)}")
        options |= {name: restored[name] for name in inputs["needs"] if name in restored}
    if missing := [name for name in inputs["needs"] if options.get(name) is None]:
        raise RunError(
            f"its `{missing[0]}` could not be stored. Call it again with its key and its arguments, or give "
            "Durable a `restore` that builds that"
        )
    return options


def prompt_of(given: Any) -> str:
    """What readers are shown: the last thing that the user has said."""
    if isinstance(given, str):
        return given
    said = (one.get("content") for one in reversed(given) if one.get("role") == "user")
    content = next(said, "")
    return content if isinstance(content, str) else "".join(part.get("text", "") for part in content or ())


def _item(item: Any) -> Any:
    if hasattr(item, "model_dump"):
        return item.model_dump(mode="json", exclude_unset=True, warnings=False)
    if not isinstance(item, dict):
        raise InvalidError(f"an item of the input is a dict, not {item!r:.80}")
    return pydantic_core.to_jsonable_python(item)
