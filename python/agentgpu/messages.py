"""The messages of a conversation, and the request that a model is given. They suit any provider."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

from agentgpu.attachments import Attachment

Stop: TypeAlias = Literal["finished", "cut_off", "refused", "paused"]
"""Why a model stopped writing. After a reply that is `"paused"`, the model is called again to continue."""
Outcome: TypeAlias = Literal[
    "succeeded", "failed", "timed_out", "unknown", "cancelled", "denied", "unanswered", "not_run"
]
"""How a tool call ended.

After `"timed_out"`, `"cancelled"` or `"unknown"`, which follows a crash, the call may have taken effect.
After `"denied"`, `"unanswered"` or `"not_run"`, the tool did not run.
"""


@dataclass(slots=True)
class UserMessage:
    """A message from the user."""

    text: str
    """What the user said."""
    attachments: Sequence[Attachment] = ()
    """Images and files, which the model sees after the text."""


@dataclass(slots=True)
class ToolCall:
    """A model's request to run a tool."""

    name: str
    """The name of the tool."""
    arguments: Mapping[str, Any] | str = field(default_factory=dict)
    """The arguments by name. If the model did not write a JSON object, this is the text that it wrote."""
    id: str = ""
    """Identifies the call. One is generated if this is empty, or if another call of the reply has it."""


@dataclass(slots=True)
class Reply:
    """What a model returns: text, tool calls or both, and what the call used."""

    text: str = ""
    """What the model wrote."""
    tool_calls: Sequence[ToolCall] = ()
    """The tools that the model wants to run."""
    input_tokens: int = 0
    """The tokens of the request, including those that were read from or written to a cache."""
    output_tokens: int = 0
    """The tokens that the model produced."""
    cost: float = 0.0
    """What the call cost."""
    stop: Stop = "finished"
    """Why the model stopped writing."""
    extra: Mapping[str, Any] | None = None
    """JSON that must go back to the provider with this reply, such as signed reasoning."""
    estimated: bool = False
    """True if the provider reported no usage, so that the tokens and the cost are estimates."""
    priced: bool = True
    """False if the model has no known price. `cost` is then 0."""


@dataclass(slots=True)
class ToolResult:
    """The result of one tool call, as the model sees it."""

    call: ToolCall
    """The call that this result belongs to."""
    text: str
    """What the tool returned, or why there is no result."""
    outcome: Outcome = "succeeded"
    """How the call ended."""
    attachments: Sequence[Attachment] = ()
    """The images and files that the tool returned."""
    answered_by: str | None = None
    """Who approved or denied the call, if they gave a name."""


Message: TypeAlias = UserMessage | Reply | ToolResult
"""One message of a conversation."""
Prompt: TypeAlias = str | Attachment | Sequence[str | Attachment]
"""What a user says: a text, an image, a file, or a list of those."""


@dataclass(frozen=True, slots=True)
class ToolSchema:
    """What a model is told about a tool."""

    name: str
    """The name by which the model calls the tool."""
    description: str
    """What the tool does."""
    parameters: Mapping[str, Any]
    """The JSON Schema of the object that holds the arguments."""


@dataclass(slots=True)
class Request:
    """What a model is given for one call."""

    instructions: str
    """The system prompt."""
    messages: Sequence[Message]
    """The conversation so far. Each reply is directly followed by one result for each of its tool calls."""
    tools: Sequence[ToolSchema]
    """The tools that the model may call."""
    wrap_up: bool = False
    """True for the last call after a limit was reached. Tools that the reply asks for will not run."""
    attempt: int = 1
    """Which attempt of the call this is, counted from 1."""
    timeout: float | None = None
    """The seconds after which the daemon gives up on this attempt."""
    output: Mapping[str, Any] | None = None
    """The JSON Schema of a typed answer. The text of a reply without tool calls must match it."""
    context: Any = None
    """The run's context."""
    emit: Callable[[str], None] | None = None
    """A function to call with each piece of the reply's text, from any thread. It is None unless the run
    streams.
    """
    is_correction: bool = False
    """True if the last two messages are an answer that did not match `output`, and a list of its errors."""


Model: TypeAlias = Callable[[Request], Reply | str | Awaitable[Reply | str]]
"""Any function, plain or async, that takes a request and returns a reply or just its text."""
