"""Keeps a long conversation within a model's context window."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from agentgpu import _tokens
from agentgpu._units import count
from agentgpu.errors import ModelError
from agentgpu.messages import Message, Reply, Request, ToolResult, UserMessage

_CUT = "\n[... left out ...]\n"
_EARLIER = UserMessage("[Earlier messages are left out.]")  # Providers want a user's message first.
_RESULT_TOKENS_MIN = 50


def trim(tokens: int) -> Callable[[Request], Request]:
    """Returns a `before_model` hook that keeps each request within about `tokens` tokens.

    The hook leaves out the oldest messages. It always keeps the instructions, the tools, the last reply, and
    what the user has said since the last answer.
    """
    count("tokens", tokens, least=1)

    def trimmed(request: Request) -> Request:
        messages = _within(request.messages, tokens - _tokens.in_preamble(request))
        if messages is None:
            raise ModelError(
                f"trim({tokens}) has no room for the instructions, the tools, the task and the last reply",
                retry=False,
            )
        return request if messages is request.messages else replace(request, messages=messages)

    return trimmed


def _within(messages: Sequence[Message], room: int) -> Sequence[Message] | None:
    task = _task(messages)
    room -= sum(_tokens.in_message(one) for one in task.values())
    starts: list[int] = []  # Where a cut may be, latest first.
    used = 0
    for place in reversed(range(len(messages))):
        used += 0 if place in task else _tokens.in_message(messages[place])
        if isinstance(messages[place], ToolResult):
            continue
        if used + (_tokens.in_message(_EARLIER) if place else 0) > room:
            break
        starts.append(place)
    else:
        return messages
    cut = _cache_aligned(starts) if starts else place
    head = [one for at, one in task.items() if at < cut]
    if not head and not isinstance(messages[cut], UserMessage):
        head, room = [_EARLIER], room - _tokens.in_message(_EARLIER)
    tail = messages[cut:] if starts else _shortened(messages[cut:], room)
    return None if tail is None else (*head, *tail)


def _task(messages: Sequence[Message]) -> dict[int, Message]:
    """The user's messages since the last answer, by their places."""
    task: dict[int, Message] = {}
    for place in reversed(range(len(messages))):
        message = messages[place]
        if isinstance(message, UserMessage):
            task[place] = message
        elif task and isinstance(message, Reply) and not message.tool_calls and message.stop != "paused":
            break
    return dict(reversed(task.items()))


def _cache_aligned(starts: list[int]) -> int:
    """Cuts up to a quarter more, so that the cut stays for several calls and a prompt cache is of use."""
    stride = 1 << max((starts[0] - starts[-1]) // 4, 1).bit_length() - 1
    wanted = -(-starts[-1] // stride) * stride
    return next(place for place in reversed(starts) if place >= wanted)


def _shortened(messages: Sequence[Message], room: int) -> list[Message] | None:
    """The last message, and any results after it, of which the largest lose their middle."""
    shortened = list(messages)
    room -= 0 if isinstance(messages[0], UserMessage) else _tokens.in_message(messages[0])
    sizes = sorted((_tokens.in_message(one), place) for place, one in enumerate(messages) if place)
    for left, (size, place) in zip(range(len(sizes), 0, -1), sizes, strict=True):
        result = messages[place]
        assert isinstance(result, ToolResult)
        if room // left < min(size, _RESULT_TOKENS_MIN):
            return None
        shortened[place] = _fitted(result, room // left)
        room -= _tokens.in_message(shortened[place])
    return shortened if room >= 0 else None


def _fitted(result: ToolResult, room: int) -> ToolResult:
    fitted, half = result, len(result.text) // 2
    least = min(_tokens.in_message(result), _tokens.in_message(replace(result, text=_CUT)))
    if result.attachments and least > room:
        fitted = replace(result, text=result.text + _CUT, attachments=())
    while half and (size := _tokens.in_message(fitted)) > room:
        half = min(half - 1, half * room // size)
        fitted = replace(fitted, text=result.text[:half] + _CUT + result.text[len(result.text) - half :])
    return fitted
