"""What `run_streamed` returns. The SDK's own result exists only once the flow has started."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import aclosing
from typing import Any, Literal

from agents import Agent, RawResponsesStreamEvent, RunResultStreaming, StreamEvent

from agentgpu._flows import launch
from agentgpu._flows.calls import here
from agentgpu.integrations._adapter import Adapter, FrameworkRun
from agentgpu.integrations.openai_agents._agents import original_of, restore_originals, with_originals
from agentgpu.result import Result
from agentgpu.run import Run

_LISTS = (
    "new_items", "raw_responses", "interruptions", "input_guardrail_results", "output_guardrail_results",
    "tool_input_guardrail_results", "tool_output_guardrail_results",
)  # fmt: skip
_ENDING_A_TURN = "tool_output", "handoff_occured"


class Stream:
    """It passes for a `RunResultStreaming`, whose other attributes show through."""

    run_loop_task: asyncio.Task[Any]
    _inner: RunResultStreaming | None = None
    _started: Run | None = None
    _mode: Literal["immediate", "after_turn"] | None = None
    _readers = 0

    def __init__(self, agent: Agent[Any], given: Any) -> None:
        self._events: asyncio.Queue[StreamEvent | None] = asyncio.Queue()
        self._is_read = asyncio.Event()
        self._at_first: dict[str, Any] = {name: [] for name in _LISTS}
        self._at_first |= {"input": given, "final_output": None, "current_turn": 0, "last_response_id": None}
        self._at_first |= {"current_agent": agent, "last_agent": agent}

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return RunResultStreaming

    def __getattr__(self, name: str) -> Any:
        if self._inner is not None:
            return original_of(getattr(self._inner, name))
        if name in vars(self).get("_at_first", ()):
            return self._at_first[name]
        raise AttributeError(f"{name!r} is there once the run's first event has come")

    def __str__(self) -> str:
        return "RunResultStreaming: not started" if self._inner is None else str(self._inner)

    @property
    def is_complete(self) -> bool:
        return self.run_loop_task.done() or self._mode == "immediate"

    @property
    def run_loop_exception(self) -> BaseException | None:
        task = self.run_loop_task
        return task.exception() if task.done() and not task.cancelled() else None

    def cancel(self, mode: Literal["immediate", "after_turn"] = "immediate") -> None:
        if self._mode == "immediate" or self.run_loop_task.done():
            return
        self._mode = mode
        if mode == "after_turn" and self._inner is not None:
            self._inner.cancel(mode)
        else:
            self._cancel_run()

    async def stream_events(self) -> AsyncIterator[StreamEvent]:
        self._readers += 1
        try:
            while not (self.run_loop_task.done() and self._events.empty()):
                if self._events.empty():
                    self._is_read.set()
                if (event := await self._events.get()) is not None and self._mode != "immediate":
                    yield event
        except asyncio.CancelledError:
            self.run_loop_task.cancel()
            raise
        finally:
            self._readers -= 1
            self._is_read.set()
        if self._mode is None or self.run_loop_exception is not None:
            self.run_loop_task.result()

    def _start(
        self, adapter: Adapter, run: FrameworkRun[Any], end: Callable[[Result], Awaitable[Any]]
    ) -> None:
        loop = asyncio.get_running_loop()
        if here() is None:
            self._started = launch.begin(adapter, run.start, run.key, blocking=False)
        self.run_loop_task = loop.create_task(self._follow(run, end))
        self.run_loop_task.add_done_callback(self._hear_end)

    async def _follow(self, run: FrameworkRun[Any], end: Callable[[Result], Awaitable[Any]]) -> None:
        result = await (self._started or run.arun())
        if self._mode is None or result.ending != "cancelled":
            await end(result)

    def _hear_end(self, _: object) -> None:
        if self._started is not None:
            self._started._leave()
        self._events.put_nowait(None)

    def _cancel_run(self) -> None:
        (self._started or self.run_loop_task).cancel()

    async def _relay(self, inner: RunResultStreaming) -> RunResultStreaming:
        """Inside the flow."""
        self._inner = inner
        events: Any = inner.stream_events()
        try:
            async with aclosing(events):
                async for event in events:
                    is_raw = isinstance(event, RawResponsesStreamEvent)
                    self._events.put_nowait(event if is_raw else with_originals(event))
                    # As in the SDK, a reader can cancel before the next turn begins.
                    if self._readers and getattr(event, "name", None) in _ENDING_A_TURN:
                        self._is_read.clear()
                        await self._is_read.wait()
        except asyncio.CancelledError:
            inner.cancel()
            raise
        finally:
            restore_originals(inner)
        if (
            self._mode is not None and inner.final_output is None
        ):  # It is unfinished, and must not end as done.
            self._cancel_run()
            await asyncio.Future()
        return inner
