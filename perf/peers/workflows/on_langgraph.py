"""A session as a LangGraph thread: one node that loops, and one channel that holds all of its state.

python -m peers.workflows.on_langgraph SCRIPTS DATABASE_URL
"""

import sys
from typing import Any, TypedDict

from langgraph.checkpoint.postgres import PostgresSaver
from langgraph.graph import END, START, StateGraph

from peers.workflows.tool_loop import Decision, Settings, ToolLoop
from peers.workflows.worker import act, serve


class State(TypedDict):
    session: tuple[str, dict[str, Any], Decision]  # Its key, its vars and its last decision.


def step(state: State) -> State:
    """Carry out the last decision, and make the next."""
    key, values, decision = state["session"]
    loop = ToolLoop.of(values)
    decision = loop.apply(act(key, decision))
    return {"session": (key, vars(loop), decision)}


def route(state: State) -> str:
    """Go on until the session ends."""
    return str(END) if "final" in state["session"][2] else "step"


builder: Any = StateGraph(State)
builder.add_node("step", step).add_edge(START, "step").add_conditional_edges("step", route)


def run_session(key: str, settings: Settings) -> Decision:
    """Use a checkpointer of its own, since one that threads share lets only one of them write at a time."""
    loop = ToolLoop.of(settings)
    decision = loop.open()
    config = {"configurable": {"thread_id": key}, "recursion_limit": sys.maxsize}
    with PostgresSaver.from_conn_string(sys.argv[2]) as saver:
        graph = builder.compile(checkpointer=saver)
        last: State = graph.invoke({"session": (key, vars(loop), decision)}, config, durability="sync")
    return last["session"][2]


if __name__ == "__main__":
    with PostgresSaver.from_conn_string(sys.argv[2]) as first:
        first.setup()
    serve(run_session)
