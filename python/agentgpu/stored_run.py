"""What `Runtime.get` says of a run."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime

from agentgpu.messages import Message
from agentgpu.result import Ending, Usage
from agentgpu.run_info import RunState
from agentgpu.steps import Approval


@dataclass(frozen=True, slots=True)
class StoredRun:
    """A run or a chat, as far as it has come. A chat has the ending and labels of its last turn."""

    key: str
    """The key that was given to the run or the chat, or else a generated one."""
    agent: str
    """The name of the agent."""
    state: RunState
    """As in `RunInfo`."""
    ending: Ending | str | None
    """How it ended, or None while it is under way."""
    reason: str
    """The sentence that explains the ending."""
    usage: Usage
    """What it has used so far."""
    labels: Mapping[str, str] = field(hash=False)
    """The labels that were given to it."""
    began: datetime | None
    """When it began, in UTC. It is None with a store of your own."""
    ended: datetime | None
    """When it ended, in UTC. It is None while it is under way, and with a store of your own."""
    text: str = ""
    """The text of the model's last reply."""
    messages: Sequence[Message] = field(default=(), repr=False, hash=False)
    """The conversation so far. A run without a key has none once it has ended."""
    approvals: Sequence[Approval] = field(default=(), hash=False)
    """The tool calls that wait for approval."""
    number: int = 0
    """The number of its last step. Pass it as `after` to `Runtime.watch`, to go on from here."""
