"""The Python high level beside LangGraph: the same conversation, with a model and a tool that take no time.

LangGraph gets its leanest form: two plain nodes, messages as dicts, no argument checks,
and whichever of its sync and async interfaces is the faster in the trial.
"""

import asyncio
import itertools
import operator
import sqlite3
from collections.abc import Callable
from contextlib import AsyncExitStack, closing
from importlib.metadata import version
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Annotated, Any, TypedDict

from harness.outcome import Outcome, Target, progress, rounded
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver
from langgraph.graph import END, START, StateGraph

from python_package.agent_load import (
    STEPS,
    Case,
    add_one,
    check,
    next_move,
    ours,
    rate_of_tasks,
    rate_of_threads,
)

TIMES_LANGGRAPH_MIN = 10
OURS = ("async functions", "plain functions")
THEIRS = ("LangGraph, async", "LangGraph, sync")


CASES = [Case("1 in memory", 1, False), Case("100 in memory", 100, False), Case("100 durable", 100, True)]


class State(TypedDict):
    messages: Annotated[list[dict[str, Any]], operator.add]


def model_node(state: State) -> State:
    last = state["messages"][-1]["content"]
    n = next_move(len(state["messages"]), last)
    calls = [] if n is None else [{"name": "add_one", "args": {"n": n}, "id": f"call_{n}"}]
    return {"messages": [{"role": "assistant", "content": "" if calls else last, "tool_calls": calls}]}


def tool_node(state: State) -> State:
    (call,) = state["messages"][-1]["tool_calls"]
    return {"messages": [{"role": "tool", "content": str(add_one(**call["args"])), "id": call["id"]}]}


def route(state: State) -> str:
    return "tool" if state["messages"][-1]["tool_calls"] else str(END)


def graph(checkpointer: Any, is_async: bool) -> Any:
    def node(function: Callable[[State], Any]) -> Callable[[State], Any]:
        async def awaited(state: State) -> Any:
            return function(state)

        return awaited if is_async else function

    builder: Any = StateGraph(State)
    builder.add_node("model", node(model_node)).add_node("tool", node(tool_node))
    builder.add_edge(START, "model").add_conditional_edges("model", node(route)).add_edge("tool", "model")
    return builder.compile(checkpointer=checkpointer)


_thread_ids = itertools.count()


def invocation(case: Case) -> dict[str, Any]:
    return {
        "input": {"messages": [{"role": "user", "content": "count"}]},
        "config": {"configurable": {"thread_id": next(_thread_ids)}, "recursion_limit": 2 * STEPS},
        "durability": "sync" if case.is_durable else "async",
    }


def langgraph_sync(case: Case, folder: Path, seconds: float) -> float:
    with closing(sqlite3.connect(folder / "sync.sqlite", check_same_thread=False)) as database:
        app = graph(SqliteSaver(database) if case.is_durable else InMemorySaver(), is_async=False)

        def run() -> None:
            messages = app.invoke(**invocation(case))["messages"]
            check(len(messages), messages[-1]["content"])

        return rate_of_threads(run, case.agents, seconds)


async def langgraph_async(case: Case, folder: Path, seconds: float) -> float:
    async with AsyncExitStack() as stack:
        saver: Any = InMemorySaver()
        if case.is_durable:
            saver = await stack.enter_async_context(
                AsyncSqliteSaver.from_conn_string(f"{folder}/async.sqlite")
            )
        app = graph(saver, is_async=True)

        async def run() -> None:
            messages = (await app.ainvoke(**invocation(case)))["messages"]
            check(len(messages), messages[-1]["content"])

        return await rate_of_tasks(run, case.agents, seconds)


def run_trial(case: Case, state_dir: Path, seconds: float) -> dict[str, float]:
    with TemporaryDirectory(prefix="agentgpu-perf-", dir=state_dir) as name:
        arguments = case, Path(name), seconds
        return {
            OURS[0]: asyncio.run(ours(*arguments, is_async=True)),
            THEIRS[0]: asyncio.run(langgraph_async(*arguments)),
            OURS[1]: asyncio.run(ours(*arguments, is_async=False)),
            THEIRS[1]: langgraph_sync(*arguments),
        }


def outcome(state_dir: Path, repeats: int, seconds: float) -> Outcome:
    """Medians over the trials. A ratio is to LangGraph's better rate in the same trial."""
    table = [["steps a second", *OURS, *THEIRS]]
    targets: list[Target] = []
    details: dict[str, object] = {
        "langgraph": version("langgraph"),
        "steps_in_a_run": STEPS,
        "seconds": seconds,
    }
    for case in CASES:
        progress(f"agents: {case.name}")
        details[case.name] = trials = [run_trial(case, state_dir, seconds) for _ in range(repeats)]
        table.append([case.name, *(rounded(median(trial[one] for trial in trials)) for one in OURS + THEIRS)])
        for one in OURS:
            ratio = median(trial[one] / max(trial[peer] for peer in THEIRS) for trial in trials)
            targets.append(Target(f"{case.name}, {one}, to LangGraph", ratio, at_least=TIMES_LANGGRAPH_MIN))
    return Outcome("Agents, with an instant model and tool", [table], targets, details)
