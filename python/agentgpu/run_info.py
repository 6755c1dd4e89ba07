"""What `Runtime.runs` says of a run."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime
from typing import Literal, TypeAlias

from agentgpu.result import Ending, Usage

RunState: TypeAlias = Literal["starting", "running", "waiting", "orphaned", "lost", "ended"]


@dataclass(frozen=True, slots=True)
class RunInfo:
    """A run, or one turn of a chat."""

    key: str
    """The key that was given to the run or the chat, or else a generated one."""
    turn: int
    """The number of a chat's turn, from 1. It is 0 for a run."""
    agent: str
    """The name of the agent."""
    state: RunState
    """One of `starting`, `running`, `waiting`, `orphaned`, `lost` and `ended`."""
    ending: Ending | str | None
    """How it ended, or None while it is under way. Only a client in another language leaves a plain `str`."""
    reason: str
    """The sentence that explains the ending."""
    usage: Usage
    """What this run or this turn used. It is filled in at the end."""
    labels: Mapping[str, str] = field(hash=False)
    """The labels that were given to the run or the turn."""
    began: datetime
    """When it began, in UTC."""
    ended: datetime | None
    """When it ended, or None while it is under way."""
    nested: bool
    """True if a model, hook or tool of another run started it. That run's usage includes this one's."""
    cursor: str = field(repr=False)
    """Pass it as `after` to list the runs that come after this one."""
