"""From what a model or a tool returned or raised to what the daemon and the model are told."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from agentgpu._storage import records
from agentgpu._storage.records import Record
from agentgpu._tools import results
from agentgpu._units import NO_LIMIT, cost_units, milliseconds
from agentgpu.errors import InvalidError, ModelError, ToolError, TryAgainError
from agentgpu.messages import Reply, ToolCall
from agentgpu.result import Result

_STOPS = {"finished": 0, "cut_off": 1, "refused": 2, "paused": 3}
_TOKENS_END = 2**62
# The usual types come first, since a check against an abstract one is slow.
_LISTS = (list, tuple, Sequence)
_ARGUMENTS = (dict, str, Mapping)

# What the model is shown where the tool itself gave no result.
_NO_RESULT = {
    "timed_out": "The tool did not finish in time. It may have taken effect.",
    "unknown": "The outcome is unknown: the agent crashed while the tool ran. It may have taken effect.",
    "cancelled": "The tool was cancelled before it finished. It may have taken effect.",
    "denied": "The user denied this call, so it was not run.",
    "unanswered": "Nobody approved this call in time, so it was not run.",
    "not_run": "The tool was not run: the agent was stopped first.",
}


def describe(error: BaseException) -> str:
    try:
        words = str(error)
    except BaseException:  # Its class is the user's.
        return type(error).__name__
    is_ours = isinstance(error, ModelError | ToolError | TryAgainError)
    return _encodable(words if is_ours else f"{type(error).__name__}: {words}".removesuffix(": "))


def as_reply(value: Any, place: int) -> Reply:
    """`place` is the reply's in the conversation, which makes ids for tool calls that lack one."""
    if type(value) is Reply and type(value.text) is str and type(calls := value.tool_calls) is list:
        call = calls[0] if len(calls) == 1 else None  # The usual reply, quickly.
        if (
            type(call) is ToolCall
            and type(call.arguments) is dict
            and type(call.name) is type(call.id) is str
            and call.id
        ):
            return value
    return _checked_reply(value, place)


def _checked_reply(value: Any, place: int) -> Reply:
    if isinstance(value, str):
        return Reply(value)
    if not isinstance(value, Reply) or not isinstance(value.text, str):
        raise InvalidError(f"a model must return a str, or a Reply whose text is one, not {value!r:.200}")
    if not isinstance(value.tool_calls, _LISTS):
        raise InvalidError(f"a reply's tool_calls must be a list, not {value.tool_calls!r:.200}")
    ids = set()
    for call in value.tool_calls:
        if not isinstance(call, ToolCall) or not isinstance(call.name, str):
            raise InvalidError(f"a reply's tool_calls must be named ToolCall objects, not {call!r:.200}")
        if not isinstance(call.arguments, _ARGUMENTS) or not isinstance(call.id or "", str):
            raise InvalidError(
                f"a tool call's arguments must be a dict or a str, and its id a str: {call!r:.200}"
            )
        ids.add(call.id or "")
    return value if len(ids) == len(value.tool_calls) and "" not in ids else _with_ids(value, place)


def _with_ids(reply: Reply, place: int) -> Reply:
    calls: dict[str, ToolCall] = {}
    for index, call in enumerate(reply.tool_calls):
        name = call.id
        while not name or name in calls:
            name = f"{name}_" if name else f"call_{place}_{index}"
        calls[name] = ToolCall(call.name, call.arguments, name)
    return replace(reply, tool_calls=list(calls.values()))


def reply_fields(reply: Reply) -> dict[str, int]:
    read, written = reply.input_tokens, reply.output_tokens
    if not (isinstance(read, int) and isinstance(written, int) and 0 <= read | written < _TOKENS_END):
        raise InvalidError(f"a reply's tokens must be whole numbers of at least 0, not {read} and {written}")
    # In this order they fit one slot: the first four share two words, and the cost has the third.
    fields = {"tokens": read + written, "tool_calls": len(reply.tool_calls), "signature": 0}
    if reply.stop != "finished":
        if reply.stop not in _STOPS:
            raise InvalidError(f"a reply's stop is one of {', '.join(_STOPS)}, not {reply.stop!r}")
        fields["stop"] = _STOPS[reply.stop]
    if type(reply.cost) is not float or reply.cost:
        if not (isinstance(reply.cost, float | int) and 0 <= reply.cost < _TOKENS_END):
            raise InvalidError(f"a reply's cost must be a number of at least 0, not {reply.cost!r:.200}")
        fields["cost"] = cost_units("a reply's cost", reply.cost)
    return fields


def model_failure(error: BaseException) -> dict[str, int]:
    if isinstance(error, ModelError):
        return {"retry_after_ms": _wait_ms(error), "permanent": not getattr(error, "retry", True)}
    return {"permanent": not isinstance(error, ConnectionError | TimeoutError)}


def tool_success(value: Any) -> Record:
    if isinstance(value, Result):  # Its run has been counted as it went.
        if value.ok:
            return {"text": _encodable(value.text), "outcome": "succeeded"}
        text = f"The agent stopped early: {value.reason}.\n{value.text}".strip()
        return {"text": _encodable(text), "outcome": "failed", "failure": {"permanent": 1}}
    text, attachments = results.encode(value)
    record = {"text": text, "outcome": "succeeded"}
    return records.with_attachments(record, attachments) if attachments else record


def tool_failure(error: BaseException) -> Record:
    if isinstance(error, TryAgainError):
        fields = {"harmless": 1, "retry_after_ms": _wait_ms(error)}
    else:
        fields = {"permanent": int(isinstance(error, ToolError))}
    return {"text": f"Error: {describe(error)}", "outcome": "failed", "failure": fields}


def no_result(outcome: str) -> Record:
    if outcome == "barred":
        return {
            "text": "The tool was not run: it now needs an approval. Call it again.",
            "outcome": "not_run",
        }
    known = (
        outcome if outcome in _NO_RESULT else "unknown"
    )  # Another client ended it, or the program faulted.
    return {"text": _NO_RESULT[known], "outcome": known}


def result_fields(record: Record) -> dict[str, int] | None:
    is_failed = record["outcome"] != "succeeded"
    if "use" not in record:
        return {"failed": 1} if is_failed else None
    input_tokens, output_tokens, cost = record["use"]
    tokens = min(input_tokens + output_tokens, NO_LIMIT)
    return {"failed": is_failed, "tokens": tokens, "cost": cost_units("cost", cost)}


def _wait_ms(error: BaseException) -> int:
    seconds = getattr(error, "retry_after", 0)  # A subclass may not have called our constructor.
    return milliseconds("retry_after", seconds) if isinstance(seconds, int | float) and seconds > 0 else 0


def _encodable(text: str) -> str:
    """File names can hold lone surrogates, which no provider's client will send."""
    return text if text.isascii() else text.encode(errors="backslashreplace").decode()
