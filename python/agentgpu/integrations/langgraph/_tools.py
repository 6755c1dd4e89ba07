"""A tool call as a step, in an agent or in a hand-built graph."""

import asyncio
import dataclasses
import itertools
import json
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from langchain_core.messages import ToolMessage
from langchain_core.runnables import RunnableConfig
from langchain_core.tools import BaseTool
from langchain_core.utils.function_calling import convert_to_openai_tool
from langgraph.errors import GraphInterrupt
from langgraph.prebuilt import ToolNode
from langgraph.prebuilt.tool_node import ToolCallRequest
from langgraph.types import Command
from pydantic import BaseModel, ValidationError

from agentgpu._flows import identity
from agentgpu._flows.calls import Attempt, UnfitError
from agentgpu.errors import StepError
from agentgpu.integrations._steps import tool_spec
from agentgpu.integrations.langgraph import _values
from agentgpu.integrations.langgraph._context import GraphRun, active_run
from agentgpu.integrations.langgraph._positions import position
from agentgpu.integrations.langgraph._thread import TOOL
from agentgpu.integrations.langgraph._work import Work

_SCRATCHPAD = "__pregel_scratchpad"
_SUBGRAPHS_PER_CALL = 1000


class DurableToolNode(ToolNode):
    """A `ToolNode` whose calls are steps. It takes the same arguments."""

    def __init__(self, tools: Sequence[BaseTool | Callable[..., Any]], **options: Any) -> None:
        outer, async_outer = options.pop("wrap_tool_call", None), options.pop("awrap_tool_call", None)

        def wrap(request: ToolCallRequest, handler: Callable[..., Any]) -> Any:
            inner = partial(_call_among_others, handler=handler)
            return outer(request, inner) if outer else inner(request)

        async def awrap(request: ToolCallRequest, handler: Callable[..., Any]) -> Any:
            inner = partial(_acall_among_others, handler=handler)
            if async_outer is not None or outer is None:
                return await (async_outer(request, inner) if async_outer else inner(request))
            loop = asyncio.get_running_loop()
            return await asyncio.to_thread(
                outer, request, lambda one: asyncio.run_coroutine_threadsafe(inner(one), loop).result()
            )

        super().__init__(tools, wrap_tool_call=wrap, awrap_tool_call=awrap, **options)


def call(request: ToolCallRequest, handler: Callable[[ToolCallRequest], Any]) -> Any:
    if (run := active_run()) is None:
        return handler(request)
    try:
        return _work(run, request, handler, is_async=False).wait()
    except StepError as error:
        return _no_result(request, error)


async def acall(request: ToolCallRequest, handler: Callable[[ToolCallRequest], Awaitable[Any]]) -> Any:
    if (run := active_run()) is None:
        return await handler(request)
    try:
        return await _work(run, request, handler, is_async=True).await_()
    except StepError as error:
        return _no_result(request, error)


def text_of(result: Any) -> str:
    """What the model is shown, for readers and for finding loops."""
    if isinstance(result, Command):
        messages = result.update.get("messages") if isinstance(result.update, dict) else None
        return text_of(messages[-1]) if isinstance(messages, list) and messages else ""
    if isinstance(result, list):
        return "\n".join(map(text_of, result))
    if isinstance(result, ToolMessage):
        return result.content if isinstance(result.content, str) else str(result.text) or str(result.content)
    return str(result)


def _work(run: GraphRun, request: ToolCallRequest, handler: Callable[..., Any], is_async: bool) -> Work:
    asked = request.tool_call

    def use(attempt: Attempt) -> Any:
        if not attempt.edits:
            return handler(request)
        return handler(request.override(tool_call=asked | {"args": {**asked["args"], **attempt.edits}}))

    work, options = Work(use, is_async, run, text_of), run.tools.get(asked["name"], {})
    arguments = _converted(request.tool, asked["args"]) if options.get("needs_approval") else asked["args"]
    work.spec = spec = tool_spec(
        position().conversation, asked["name"], asked["id"] or "", arguments, options, work.call
    )
    spec.dump, spec.load, spec.schema = work.dump, work.load, partial(_schema, request.tool)
    return work


def _converted(tool: BaseTool | None, arguments: dict[str, Any]) -> dict[str, Any]:
    """As the tool would get them. A model may leave out a default, or write "false" for False."""
    schema = None if tool is None else tool.tool_call_schema
    if isinstance(schema, type) and issubclass(schema, BaseModel):
        with suppress(ValidationError):  # The tool will refuse them, or has validators that mend them.
            return arguments | dict(schema.model_validate(arguments))
    return arguments


def _schema(tool: BaseTool | None) -> Mapping[str, Any]:
    return {} if tool is None else dict(convert_to_openai_tool(tool)["function"].get("parameters", {}))


def _no_result(request: ToolCallRequest, error: StepError) -> ToolMessage:
    asked = request.tool_call
    if error.step != asked["name"]:  # It is the tool's own exception.
        raise error
    return ToolMessage(error.text, name=asked["name"], tool_call_id=asked["id"], status="error")


class _Sibling:
    """One of the calls of a task. If one interrupts, LangGraph makes them all again in the next run."""

    def __init__(self, run: GraphRun, request: ToolCallRequest) -> None:
        asked, info = request.tool_call, request.runtime.execution_info
        self.task: str = info.task_id if info else ""
        self._checkpoint: str = info.checkpoint_id if info else ""
        name = identity.digest(self.task, asked["name"], asked["id"] or "", identity.as_text(asked["args"]))
        is_kept = not run.tools.get(asked["name"], {}).get("safe_to_repeat")
        self._run, self._name = run, TOOL + name
        self.thread = run.thread if is_kept else None
        _number_subgraphs(request.runtime.config, int(name[:8], 16) * _SUBGRAPHS_PER_CALL)

    def earlier(self) -> Any:
        """Blocks. The result that another run has had, or None."""
        data = self.thread and self._run.store.read(self.thread.key, self._name)
        if not data or (record := json.loads(data))["by"] == self._run.token:
            return None
        return _values.load(record["value"], self._run.serde)

    def keep(self, result: Any) -> Any:
        if self.thread is not None:
            record = {"by": self._run.token, "value": _values.dump(result, self._run.serde)}
            self.thread.write([(self._name, record | {"checkpoint": self._checkpoint})])
        return result


def _number_subgraphs(config: RunnableConfig, first: int) -> None:
    """LangGraph numbers a task's subgraphs as they start, so after a crash one would get a sibling's
    checkpoint. It has no public way to choose the numbers.
    """
    given = config["configurable"]
    try:
        own = dataclasses.replace(given[_SCRATCHPAD], subgraph_counter=itertools.count(first).__next__)
    except (KeyError, TypeError) as error:
        raise UnfitError(
            f"DurableToolNode needs the `subgraph_counter` of `{_SCRATCHPAD}`, which this release of "
            "LangGraph lacks; upgrade agentgpu, or install an earlier LangGraph"
        ) from error
    config["configurable"] = given | {_SCRATCHPAD: own}


def _call_among_others(request: ToolCallRequest, handler: Callable[..., Any]) -> Any:
    if (run := active_run()) is None:
        return handler(request)
    sibling = _Sibling(run, request)
    return (run.continues_tasks and sibling.earlier()) or sibling.keep(call(request, handler))


async def _acall_among_others(request: ToolCallRequest, handler: Callable[..., Any]) -> Any:
    if (run := active_run()) is None:
        return await handler(request)
    sibling, done = _Sibling(run, request), asyncio.get_running_loop().create_future()
    running = run.running_tools.setdefault(sibling.task, set())
    running.add(done)

    def leave() -> None:
        running.discard(done)
        if not done.done():
            done.set_result(None)
        if not running:
            run.running_tools.pop(sibling.task, None)

    try:
        earlier = run.continues_tasks and await asyncio.to_thread(sibling.earlier)
        return earlier or sibling.keep(await acall(request, handler))
    except GraphInterrupt:
        leave()
        if running:  # The run is about to end, which would cut them short.
            await asyncio.wait(running)
        raise
    finally:
        leave()
