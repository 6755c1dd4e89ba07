"""A conversation, in no provider's terms, and what a model is given and gives back."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

from agentgpu.attachments import Attachment

Stop: TypeAlias = Literal["finished", "cut_off", "refused", "paused"]
Outcome: TypeAlias = Literal[
    "succeeded", "failed", "timed_out", "unknown", "cancelled", "denied", "unanswered", "not_run"
]


@dataclass(slots=True)
class UserMessage:
    text: str
    attachments: Sequence[Attachment] = ()
    """They follow the text."""


@dataclass(slots=True)
class ToolCall:
    name: str
    arguments: Mapping[str, Any] | str = field(default_factory=dict)
    """A text is what the model wrote where a JSON object belongs."""
    id: str = ""
    """One is made up if this is empty, or another call of the reply has it."""


@dataclass(slots=True)
class Reply:
    text: str = ""
    tool_calls: Sequence[ToolCall] = ()
    input_tokens: int = 0
    """With those that were read from or written to a cache."""
    output_tokens: int = 0
    cost: float = 0.0
    stop: Stop = "finished"
    extra: Mapping[str, Any] | None = None
    """JSON that the provider wants back with this reply, such as signed reasoning."""
    estimated: bool = False
    """The provider reported no usage, so the tokens and the cost are a guess."""
    priced: bool = True
    """False if the model has no known price, and `cost` is 0 for that reason alone."""


@dataclass(slots=True)
class ToolResult:
    call: ToolCall
    text: str
    outcome: Outcome = "succeeded"
    attachments: Sequence[Attachment] = ()
    answered_by: str | None = None
    """Who approved or denied the call, if they gave a name."""


Message: TypeAlias = UserMessage | Reply | ToolResult
Prompt: TypeAlias = str | Attachment | Sequence[str | Attachment]


@dataclass(frozen=True, slots=True)
class ToolSchema:
    name: str
    description: str
    parameters: Mapping[str, Any]
    """The JSON Schema of an object."""


@dataclass(slots=True)
class Request:
    """One call of a model. Right after each reply, `messages` has one result for each of its tool calls."""

    instructions: str
    messages: Sequence[Message]
    tools: Sequence[ToolSchema]
    wrap_up: bool = False
    """The last call after a limit was reached. Tools that it asks for will not run."""
    attempt: int = 1
    timeout: float | None = None
    """The seconds after which the daemon gives this call up."""
    output: Mapping[str, Any] | None = None
    """The JSON Schema of an object. The text of a reply without tool calls must match it."""
    context: Any = None
    """The run's."""
    emit: Callable[[str], None] | None = None
    """Set if the run streams. Call it, from any thread, with each new piece of the reply's text."""
    is_correction: bool = False
    """The last two messages are an answer that did not match `output`, and what is wrong with it."""


Model: TypeAlias = Callable[[Request], Reply | str | Awaitable[Reply | str]]
