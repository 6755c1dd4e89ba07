"""Keeps a long conversation within a model's context."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from agentgpu import _tokens
from agentgpu._units import count
from agentgpu.messages import Message, Request, ToolResult, UserMessage

_CUT = "\n[... left out ...]\n"


def trim(tokens: int) -> Callable[[Request], Request]:
    """A `before_model` hook that leaves out the oldest messages, to keep a request within about `tokens`.

    The instructions, the tools, the user's latest message and the last reply always stay.
    """
    count("tokens", tokens, least=1)

    def trimmed(request: Request) -> Request:
        messages = _within(request.messages, tokens - _tokens.in_preamble(request))
        return request if messages is request.messages else replace(request, messages=messages)

    return trimmed


def _within(messages: Sequence[Message], room: int) -> Sequence[Message]:
    task = _latest_task(messages)
    room -= sum(_tokens.in_message(messages[place]) for place in task)
    starts: list[int] = []  # Where a cut may be, latest first.
    used = 0
    for place in reversed(range(len(messages))):
        used += 0 if place in task else _tokens.in_message(messages[place])
        if isinstance(messages[place], ToolResult):
            continue
        if used > room and starts:
            break
        starts.append(place)
        if used > room:
            return *messages[task.start : min(task.stop, place)], *_shortened(messages[place:], room)
    else:
        return messages
    cut = _steady(starts)
    if cut >= task.stop:
        return *messages[task.start : task.stop], *messages[cut:]
    # Providers want a user's message first.
    first = next(place for place in range(cut, task.stop) if isinstance(messages[place], UserMessage))
    return messages[min(first, task.start) :]


def _latest_task(messages: Sequence[Message]) -> range:
    """The last messages of the user's that stand together."""
    stop = len(messages)
    while stop and not isinstance(messages[stop - 1], UserMessage):
        stop -= 1
    start = stop
    while start and isinstance(messages[start - 1], UserMessage):
        start -= 1
    return range(start, stop)


def _steady(starts: list[int]) -> int:
    """Cuts up to a quarter more, so that the cut stays for several calls and a prompt cache is of use."""
    stride = 1 << max((starts[0] - starts[-1]) // 4, 1).bit_length() - 1
    wanted = -(-starts[-1] // stride) * stride
    return next(place for place in reversed(starts) if place >= wanted)


def _shortened(messages: Sequence[Message], room: int) -> list[Message]:
    """A reply and its results, of which the largest lose their middle."""
    shortened = list(messages)
    room -= _tokens.in_message(messages[0])
    sizes = sorted((_tokens.in_message(one), place) for place, one in enumerate(messages) if place)
    for left, (_, place) in zip(range(len(sizes), 0, -1), sizes, strict=True):
        result = messages[place]
        assert isinstance(result, ToolResult)
        shortened[place] = _fitted(result, room // left)
        room -= _tokens.in_message(shortened[place])
    return shortened


def _fitted(result: ToolResult, room: int) -> ToolResult:
    fitted, half = result, len(result.text) // 2
    if result.attachments and _tokens.in_message(replace(result, text="")) > room:
        fitted = replace(result, text=result.text + _CUT, attachments=())
    while half and (size := _tokens.in_message(fitted)) > room:
        half = min(half - 1, half * max(room, 0) // size)
        fitted = replace(fitted, text=result.text[:half] + _CUT + result.text[len(result.text) - half :])
    return fitted
