"""What Chat Completions and Responses have in common."""

from collections.abc import Mapping
from typing import Any

from agentgpu.messages import Request, ToolResult
from agentgpu.models import _output
from agentgpu.models._api import starts_turn
from agentgpu.models._history import Json

_BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf", "minItems", "maxItems")


def named_schema(schema: Mapping[str, Any]) -> Json:
    strict = _output.strict(schema, _BOUNDS)
    return {"name": "answer", "schema": strict or dict(schema), "strict": strict is not None}


def with_tools(options: Json, tools: list[Json], request: Request) -> Json:
    fields = dict(options)
    if tools := [*tools, *fields.pop("tools", ())]:
        fields["tools"] = tools
        if request.wrap_up:
            fields["tool_choice"] = "none"
        elif "tool_choice" in fields and not starts_turn(request):
            fields["tool_choice"] = _unforced(fields["tool_choice"])
    else:  # Both are errors without tools.
        fields.pop("tool_choice", None)
        fields.pop("parallel_tool_calls", None)
    return fields


def result_text(result: ToolResult) -> str:
    """Neither API has a flag for a failure."""
    return result.text if result.outcome == "succeeded" else f"[{result.outcome}] {result.text}"


def _unforced(choice: Any) -> Any:
    if not isinstance(choice, Mapping):
        return "auto" if choice == "required" else choice
    if "allowed_tools" in choice:
        return {**choice, "allowed_tools": {**choice["allowed_tools"], "mode": "auto"}}
    return {**choice, "mode": "auto"} if "mode" in choice else "auto"
