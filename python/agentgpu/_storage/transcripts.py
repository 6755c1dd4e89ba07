"""Makes the transcript that suits a first record: an agent's, or a flow's log."""

from collections.abc import Iterable

from agentgpu._storage import records
from agentgpu._storage.flow_log import FlowLog
from agentgpu._storage.records import Record
from agentgpu._storage.transcript import Transcript
from agentgpu.messages import Message


def new(key: str, start: Record, messages: Iterable[Message]) -> Transcript:
    return (FlowLog if "flow" in start else Transcript)(key, start, messages)


def load(key: str, stored: dict[str, bytes]) -> Transcript:
    """All turns that have ended, and the prompt of one that has not. It takes `stored` over."""
    start = records.decode(stored[records.START])
    transcript = new(key, start, map(records.to_message, start.pop("messages")))
    transcript.add_turns(stored)
    del stored[records.START]
    return transcript
