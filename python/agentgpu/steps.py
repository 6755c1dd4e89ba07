"""The steps that a run's stream yields besides its messages."""

from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeAlias

from agentgpu.messages import Message, ToolCall


class _Answerer(Protocol):
    def approve(
        self, approval_id: str, *, arguments: Mapping[str, Any] | None = None, by: str | None = None
    ) -> bool: ...

    def deny(self, approval_id: str, reason: str = "", *, by: str | None = None) -> bool: ...


@dataclass(frozen=True, slots=True)
class TextDelta:
    """A piece of the reply that the model is writing.

    If a `Retry` of the model follows, discard the pieces that came since the last `Reply`.
    """

    text: str
    """The text to append."""


@dataclass(frozen=True, slots=True)
class Retry:
    """An attempt has failed, and the daemon will ask for another."""

    call: ToolCall | None
    """The tool call that failed, or None if the model failed."""
    cause: str
    """What went wrong."""


@dataclass(frozen=True, slots=True)
class Approval:
    """A tool call that waits to be approved or denied. Only the first answer counts."""

    id: str
    """Identifies the call for `Runtime.approve` and `Runtime.deny`. It stays the same after a crash."""
    key: str
    """The key of the run. For a sub-agent's call, it is the key of the outermost run."""
    tool: str
    """The name of the tool."""
    arguments: Mapping[str, Any]
    """The arguments that the tool will get, as JSON. They are validated, and include the defaults."""
    _runtime: _Answerer = field(repr=False, compare=False)

    def approve(self, *, arguments: Mapping[str, Any] | None = None, by: str | None = None) -> bool:
        """Lets the tool run. Returns False if the call is no longer waiting.

        `arguments` replace the call's arguments of the same names. `by` is stored as the result's
        `answered_by`.
        """
        return self._runtime.approve(self.id, arguments=arguments, by=by)

    def deny(self, reason: str = "", *, by: str | None = None) -> bool:
        """Refuses the call, and shows the model the reason. Returns False if the call is no longer waiting.

        `by` is stored as the result's `answered_by`.
        """
        return self._runtime.deny(self.id, reason, by=by)


Step: TypeAlias = Message | TextDelta | Retry | Approval
"""Anything that a run's stream yields before its result."""

Approver: TypeAlias = Callable[[Approval], bool | Awaitable[bool]]
"""A function, plain or async, that answers approvals. Only `True` approves."""
