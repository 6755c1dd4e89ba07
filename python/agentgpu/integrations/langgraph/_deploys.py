"""Notices that a recovered run was on its way to a node that its graph no longer has.

LangGraph skips such a node, so the run would end as done with its work half finished.
"""

from typing import Any

from langgraph.checkpoint.base import CheckpointTuple
from langgraph.graph.state import CompiledStateGraph
from langgraph.types import Send

from agentgpu._flows.calls import UnfitError
from agentgpu.integrations.langgraph._nodes import Graph


def check_nodes(root: Graph, found: CheckpointTuple) -> None:
    graph: Any = root
    for part in filter(None, found.config["configurable"]["checkpoint_ns"].split("|")):
        graph = getattr(graph.nodes.get(part.partition(":")[0]), "bound", None)
        if not isinstance(graph, CompiledStateGraph):  # A function calls it, so it can't be seen from here.
            return
    written = [(channel, value) for _, channel, value in found.pending_writes or ()]
    for channel, value in [*found.checkpoint["channel_values"].items(), *written]:
        sent = [one.node for one in (value if type(value) is list else [value]) if isinstance(one, Send)]
        # A channel that leads to a node ends with its name. One of the state has no colon.
        is_lost = ":" in channel and channel not in graph.channels and value != set()
        lost = [channel.rpartition(":")[2]] if is_lost else [one for one in sent if one not in graph.nodes]
        if lost:
            raise UnfitError(
                f"the run was on its way to the node {lost[0]!r}, which its graph no longer has or leads to. "
                "Recover it with the earlier graph, or cancel it"
            )
