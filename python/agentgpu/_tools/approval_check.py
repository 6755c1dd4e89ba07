"""Calls a `needs_approval` function with the arguments that its parameters ask for."""

from collections.abc import Awaitable, Callable, Mapping
from typing import Any, TypeAlias

from agentgpu._tools import callables
from agentgpu._tools.signature import KEY_PARAMETER, Signature
from agentgpu.errors import InvalidError

Check: TypeAlias = Callable[[Mapping[str, Any], Any], bool | Awaitable[bool]]
"""Takes the arguments that the model gave, once they are validated, and the run's context."""


def make(tool_name: str, function: Callable[..., Any], tool: Signature) -> Check:
    try:
        wanted = callables.parameters(function)[0].values()
    except (TypeError, ValueError) as error:
        raise InvalidError(f"needs_approval of {tool_name!r} has no signature: {error}") from error
    offered = {*tool.visible, *tool.fixed}
    contexts = {*tool.contexts, "context"} - offered
    others = [one.name for one in wanted if one.name not in offered | contexts]
    takes_dict = len(others) == 1 and not any(one.name in offered for one in wanted)
    for one in wanted:
        is_starred = one.kind in (one.VAR_POSITIONAL, one.VAR_KEYWORD)
        if is_starred or (one.name in others and (one.name == KEY_PARAMETER or not takes_dict)):
            raise InvalidError(
                f"needs_approval of {tool_name!r} can't be given {one.name!r}. It may take any of "
                f"{', '.join([*tool.visible, 'context'])}, or one dict of all the arguments"
            )
    by_place = [one.name for one in wanted if one.kind is one.POSITIONAL_ONLY]
    by_name = [one.name for one in wanted if one.kind is not one.POSITIONAL_ONLY]

    def check(arguments: Mapping[str, Any], context: Any) -> Any:
        given = {**tool.defaults, **arguments}
        values = {**given, **tool.fixed, **dict.fromkeys(contexts, context)}
        if takes_dict:
            values[others[0]] = given
        # A server's tool may have optional parameters without defaults.
        return function(*map(values.get, by_place), **{name: values.get(name) for name in by_name})

    return check
