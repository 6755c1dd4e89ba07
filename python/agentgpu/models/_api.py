"""What a provider needs to know about an HTTP API, and the rules that the three APIs share."""

import inspect
import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping
from typing import Any, ClassVar

from pydantic_core import from_json

from agentgpu.errors import ModelError
from agentgpu.messages import Reply, Request, Stop, UserMessage
from agentgpu.models._history import Json
from agentgpu.models._price import Tokens
from agentgpu.models._readers import StreamReader

# One table, since servers that imitate an API pass on the words of whatever is behind them.
_STOPS: dict[Stop, tuple[str, ...]] = {
    "finished": ("stop", "end_turn", "stop_sequence", "eos", "eos_token", "completed"),
    "cut_off": (
        "length",
        "model_length",
        "max_tokens",
        "max_output_tokens",
        "max_messages",
        "model_context_window_exceeded",
        "reasoning_deadline_exceeded",
    ),
    "refused": ("refusal", "content_filter", "safety", "recitation", "prohibited_content", "sensitive"),
    "paused": ("pause_turn",),
}
_CALLED = ("tool_calls", "tool_use", "function_call")
_COUNT_END = 2**53


class Api(ABC):
    """Translates between the package's messages and one API's JSON, for one model."""

    READER: ClassVar[type[StreamReader]]
    WRITTEN: ClassVar[str]
    """The field of a response that holds what the model wrote."""
    REFUSED_OPTIONS: ClassVar[Mapping[str, str]] = {}
    """With the reason for each."""

    def __init__(self, model: str, host: str, options: Json) -> None:
        self._model = model
        self._host = host
        self._options = options

    @staticmethod
    @abstractmethod
    def endpoint(client: Any) -> Callable[..., Any]: ...

    @classmethod
    def options(cls, client: Any) -> Collection[str]:
        """Those that the installed library knows."""
        return inspect.signature(cls.endpoint(client)).parameters.keys()

    @abstractmethod
    def output_format(self, schema: Mapping[str, Any]) -> Json | None:
        """What makes the server hold the answer to the schema, or None if the API can't express it."""

    @abstractmethod
    def encode(self, request: Request, output_format: Json | None) -> tuple[Json, str]:
        """The endpoint's arguments, and a name for the context in which the reply's reasoning is valid."""

    @abstractmethod
    def decode(self, body: Json, context: str) -> Reply: ...

    @abstractmethod
    def tokens(self, body: Any) -> Tokens:
        """What the response reports, however malformed the rest of it is."""


def stop_of(reason: object, text: str, has_calls: bool) -> Stop:
    """Raises unless the reason is known, and the reply holds what the reason promises."""
    word = str(reason).partition(":")[0].lower()  # Gemini adds a detail: "content_filter: RECITATION".
    if word in _CALLED:
        if not has_calls:
            raise ModelError(f"the reply stopped for {reason!r}, but holds no tool call")
        return "finished"
    stop = next((stop for stop, words in _STOPS.items() if word in words), None)
    if stop is None:
        raise ModelError(f"the reply broke off, with the stop reason {reason!r}")
    if stop == "finished" and not (has_calls or text.strip()):
        raise ModelError("the reply holds neither text nor a tool call")
    return stop


def starts_turn(request: Request) -> bool:
    last = request.messages[-1] if request.messages else None
    return isinstance(last, UserMessage) and not request.is_correction


def parsed_arguments(written: Any) -> Json | str:
    """Some servers send nothing for a tool without parameters, and some an object in place of its text."""
    text = written if isinstance(written, str) else json.dumps({} if written is None else written)
    try:
        arguments = from_json(text.strip() or "{}")
        json.dumps(arguments, allow_nan=False)  # NaN and 1e999 parse, but can't be sent back.
    except (TypeError, ValueError):
        return text
    return arguments if isinstance(arguments, dict) else text


def count(value: object) -> int:
    return int(value) if isinstance(value, int | float) and 0 < value < _COUNT_END else 0
