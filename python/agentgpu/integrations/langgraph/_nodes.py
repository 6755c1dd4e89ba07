"""Makes the nodes of a hand-built graph steps, since nothing else is known of what they do."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from difflib import get_close_matches
from functools import partial
from typing import Any

from langchain_core.runnables import Runnable, RunnableConfig
from langgraph.channels import UntrackedValue
from langgraph.graph.state import CompiledStateGraph
from langgraph.prebuilt import ToolNode
from langgraph.types import Command

from agentgpu._flows.calls import Spec
from agentgpu._storage.flow_log import INTERNAL
from agentgpu._units import NO_LIMIT
from agentgpu.errors import InvalidError, UnknownOutcomeError
from agentgpu.integrations.langgraph._context import GraphRun, active_run
from agentgpu.integrations.langgraph._middleware import MARK
from agentgpu.integrations.langgraph._positions import position
from agentgpu.integrations.langgraph._tools import DurableToolNode
from agentgpu.integrations.langgraph._work import Work
from agentgpu.tools import ToolOptions

Graph = CompiledStateGraph[Any, Any, Any, Any]

# LangGraph's own timeouts and retry policies apply.
_SETTINGS = {"max_attempts": 1, "timeout_ms": NO_LIMIT}


def with_steps(graph: Graph, safe: Collection[str] | bool, tools: Mapping[str, ToolOptions]) -> Graph:
    """A copy. The user's graph stays as it is."""
    if not isinstance(safe, bool) and (isinstance(safe, str) or not isinstance(safe, Collection)):
        raise InvalidError(f"safe_nodes is a list of the names of nodes, or True for all, not {safe!r:.80}")
    _check_spelling(tools, {*_tool_names(graph)})
    names: set[str] = set()
    graph = _with_steps(graph, safe, tools, names)
    if not isinstance(safe, bool) and (unknown := set(safe) - names):
        raise InvalidError(f"the graph has no node {unknown.pop()!r}; it has {', '.join(sorted(names))}")
    return graph


def untracked_in(graph: Graph) -> set[str]:
    """The channels that LangGraph leaves out of checkpoints."""
    return {name for name, one in graph.channels.items() if isinstance(one, UntrackedValue)}


def _with_steps(
    graph: Graph, safe: Collection[str] | bool, tools: Mapping[str, ToolOptions], names: set[str]
) -> Graph:
    names.update(graph.builder.nodes)
    if MARK in graph.channels:
        return graph
    if (graph.config or {}).get("metadata", {}).get("ls_integration") == "langchain_create_agent":
        raise InvalidError(
            f"the agent {graph.name!r} needs DurableMiddleware() as the last of its `middleware`, "
            "so that its model calls and tool calls are steps"
        )
    nodes, untracked = dict(graph.nodes), untracked_in(graph)
    for name in graph.builder.nodes:
        node = nodes[name]
        for inner in node.subgraphs:
            _check_subgraph(name, inner)
        if isinstance(bound := node.bound, CompiledStateGraph):
            inner = _with_steps(bound, safe, tools, names)
            nodes[name] = node = node.copy({"bound": inner, "subgraphs": [inner] if node.subgraphs else []})
            if bound.checkpointer is not False:  # It goes on from a checkpoint of its own.
                continue
        elif isinstance(bound, DurableToolNode):
            continue
        elif isinstance(bound, ToolNode):
            _check_tool_node(name, bound, tools)
        if safe if isinstance(safe, bool) else name in safe:
            nodes[name] = node.copy({"bound": _SafeNode(node.bound)})
        else:
            nodes[name] = node.copy({"bound": _NodeStep(name, node.bound, untracked)})
    return graph.copy({"nodes": nodes})


def _tool_names(graph: Any) -> Iterator[str]:
    for node in getattr(graph, "nodes", {}).values():
        yield from getattr(node.bound, "tools_by_name", ())
        for inner in node.subgraphs:
            yield from _tool_names(inner)


def _check_spelling(tools: Mapping[str, ToolOptions], known: set[str]) -> None:
    """Middleware and sub-agents may bring tools that can't be seen yet, so only a near miss is refused."""
    for name in tools.keys() - known:
        if meant := get_close_matches(name, known - tools.keys(), n=1, cutoff=0.75):
            raise InvalidError(
                f"`tools` names {name!r}, which the graph doesn't have; did you mean {meant[0]!r}? "
                f"If those are two tools, give {meant[0]!r} an entry too, such as {{}}"
            )


def _check_subgraph(name: str, graph: Any) -> None:
    if getattr(graph, "interrupt_before_nodes", None) or getattr(graph, "interrupt_after_nodes", None):
        raise InvalidError(
            f"the subgraph in {name!r} has `interrupt_before` or `interrupt_after`, which a recovered run "
            "would pass without stopping; call interrupt() in a node"
        )


def _check_tool_node(name: str, node: ToolNode, tools: Mapping[str, ToolOptions]) -> None:
    for tool in node.tools_by_name:
        if options := tools.get(tool, {}).keys() - {"polling"}:
            raise InvalidError(
                f"{min(options)!r} can't apply to the tool {tool!r} in the ToolNode {name!r}; "
                "make that a DurableToolNode"
            )


class _SafeNode(Runnable[Any, Any]):
    def __init__(self, bound: Runnable[Any, Any]) -> None:
        self.name, self._bound = getattr(bound, "name", None), bound

    def invoke(self, input: Any, config: RunnableConfig | None = None, **kwargs: Any) -> Any:
        with self._watched():
            return self._bound.invoke(input, config, **kwargs)

    async def ainvoke(self, input: Any, config: RunnableConfig | None = None, **kwargs: Any) -> Any:
        with self._watched():
            return await self._bound.ainvoke(input, config, **kwargs)

    @staticmethod
    def _watched() -> AbstractContextManager[None]:
        run = active_run()
        return run.changes.repeatable(position().task) if run and run.changes else nullcontext()


class _NodeStep(Runnable[Any, Any]):
    def __init__(self, name: str, bound: Runnable[Any, Any], untracked: Collection[str]) -> None:
        self.name, self._node, self._bound, self._untracked = (
            getattr(bound, "name", None),
            name,
            bound,
            untracked,
        )

    def invoke(self, input: Any, config: RunnableConfig | None = None, **kwargs: Any) -> Any:
        function = partial(self._bound.invoke, input, config, **kwargs)
        if (run := active_run()) is None:
            return function()
        work = self._work(run, function, is_async=False)
        try:
            return work.wait()
        except UnknownOutcomeError as error:
            raise self._explained(run, error) from None

    async def ainvoke(self, input: Any, config: RunnableConfig | None = None, **kwargs: Any) -> Any:
        function = partial(self._bound.ainvoke, input, config, **kwargs)
        if (run := active_run()) is None:
            return await function()
        work = self._work(run, function, is_async=True)
        try:
            return await work.await_()
        except UnknownOutcomeError as error:
            raise self._explained(run, error) from None

    def _work(self, run: GraphRun, function: partial[Any], is_async: bool) -> Work:
        if error := run.lost_nodes.get(position()):  # The default retry policy retries any unknown error.
            raise error
        work = Work(lambda _: function(), is_async, run, lambda _: "", self._storable)
        work.spec = Spec(self._node, "node", {}, INTERNAL, work.call, True, _SETTINGS, work.dump, work.load)
        return work

    def _explained(self, run: GraphRun, error: UnknownOutcomeError) -> UnknownOutcomeError:
        if error.step == self._node:
            words = (
                f"the node {self._node!r} was cut short, and may have taken effect. If it may run twice, "
                "list it in `safe_nodes`. To run it again now, invoke the thread with None"
            )
            error = UnknownOutcomeError(words, error.step, error.outcome, error.text)
        run.lost_nodes[position()] = error
        return error

    def _storable(self, result: Any) -> Any:
        if not self._untracked:
            return result
        if isinstance(result, Command):
            update = self._storable(result.update)
            return Command(graph=result.graph, update=update, resume=result.resume, goto=result.goto)
        if isinstance(result, dict):
            return {name: one for name, one in result.items() if name not in self._untracked}
        return result
