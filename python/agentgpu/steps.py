"""What a run's stream gives, besides the messages themselves."""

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
    """A piece of the reply being written. A `Retry` of the model voids those since the last reply."""

    text: str


@dataclass(frozen=True, slots=True)
class Retry:
    """An attempt has failed, and the daemon will ask for another."""

    call: ToolCall | None
    """None for the model."""
    cause: str


@dataclass(frozen=True, slots=True)
class Approval:
    """A tool call that waits for a yes or a no. Of two answers, the first counts and the other gets False."""

    id: str
    key: str
    """The run's. For a sub-agent's call it is that of the outermost run."""
    tool: str
    arguments: Mapping[str, Any]
    """As JSON, and as the tool will get them: converted, and with their defaults."""
    _runtime: _Answerer = field(repr=False, compare=False)

    def approve(self, *, arguments: Mapping[str, Any] | None = None, by: str | None = None) -> bool:
        """`arguments` replace those of the same names. `by` is kept as the result's `answered_by`."""
        return self._runtime.approve(self.id, arguments=arguments, by=by)

    def deny(self, reason: str = "", *, by: str | None = None) -> bool:
        """The model is shown the reason."""
        return self._runtime.deny(self.id, reason, by=by)


Step: TypeAlias = Message | TextDelta | Retry | Approval

Approver: TypeAlias = Callable[[Approval], bool | Awaitable[bool]]
