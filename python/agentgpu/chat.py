"""A conversation of many turns."""

import os
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import dropwhile
from typing import Any, Self, Unpack

from agentgpu import _keys
from agentgpu._link.feed import Feed
from agentgpu._runs.plan import Plan, RunOptions
from agentgpu._runs.scope import Scope
from agentgpu._runs.turns import NoChatError, Turn, TurnRequest, chat_is_over
from agentgpu.messages import Message, Prompt, UserMessage
from agentgpu.result import Ending, Result, Usage
from agentgpu.run import Run, _Execution
from agentgpu.runtime import Runtime
from agentgpu.steps import Step


class Chat:
    """A conversation of many turns. `Agent.chat` makes one.

    A turn's result has the messages and the usage of the whole chat so far. Each turn runs with its caller's
    context variables, and with the tools, limits and budget of the agent that made this object. Turns with
    the same key run one after the other, even in different processes.
    """

    __slots__ = (
        "__weakref__",
        "_closing",
        "_has_begun",
        "_history",
        "_options",
        "_plan",
        "_process",
        "_runtime",
        "_turns",
        "_view",
        "key",
    )

    def __init__(
        self, runtime: Runtime, plan: Plan, key: str | None, history: Sequence[Message], options: RunOptions
    ) -> None:
        self._process = 0
        """Where it took its first turn."""
        self.key = key or _keys.new_run()
        """The key that was given to the chat, or else a generated one."""
        self._runtime = runtime
        self._plan = plan
        self._options = options
        self._history = tuple(history)
        self._has_begun = False
        self._turns: tuple[Scope, ...] = ()
        self._closing: Scope | None = None
        self._view: _View | None = None

    @property
    def run(self) -> Run | None:
        """The chat as one `Run`, or None before the first turn.

        It yields the steps of each turn. It ends when the chat is closed, or when a turn does not end as
        `DONE`.
        """
        if self._process and self._view is None:
            self._view = _View(self._runtime, self.key, self._turns, self._closing)
        return self._view.run if self._view else None

    def say(self, text: Prompt, **options: Unpack[RunOptions]) -> Result:
        """Sends a user's message, and waits for the result of the turn.

        The chat stays open after a turn that fails or is cancelled.
        """
        turn = self._say(text, options, blocking=True)
        try:
            return turn.result()
        finally:
            turn._leave()

    async def asay(self, text: Prompt, **options: Unpack[RunOptions]) -> Result:
        """The same as `say`, for asyncio."""
        turn = self._say(text, options, blocking=False)
        try:
            return await turn
        finally:
            turn._leave()

    def stream(self, text: Prompt, **options: Unpack[RunOptions]) -> Iterator[Step | Result]:
        """Takes a turn like `say`. Yields each step as it happens, and then the `Result`."""
        steps = self._say(text, options, blocking=True)._stream()
        try:
            yield from dropwhile(lambda step: isinstance(step, UserMessage), steps)
        finally:
            steps.close()

    async def astream(self, text: Prompt, **options: Unpack[RunOptions]) -> AsyncIterator[Step | Result]:
        """The same as `stream`, for asyncio."""
        turn = self._say(text, options, blocking=False)
        try:
            is_prompt = True
            async for step in turn:
                if not (is_prompt := is_prompt and isinstance(step, UserMessage)):
                    yield step
            yield await turn
        finally:
            turn._leave()

    def resume(self) -> Result | None:
        """Returns the result of the latest turn, or None for a new chat.

        If a crash interrupted that turn, it is finished first.
        """
        with suppress(NoChatError):
            return self._resume(blocking=True).result()
        return None

    async def aresume(self) -> Result | None:
        """The same as `resume`, for asyncio."""
        with suppress(NoChatError):
            return await self._resume(blocking=False)
        return None

    def close(self) -> None:
        """Waits for the turn under way, and ends the chat. The end of a `with` block does the same.

        To continue a chat later, give it a key and leave it open.
        """
        closing = self._close()
        if closing._feed.may_block():
            with suppress(NoChatError):
                closing.result()

    async def aclose(self) -> None:
        """The same as `close`, for asyncio."""
        with suppress(NoChatError):
            await self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if self._is_inherited():
            return
        if kind is None:
            self.close()
        elif _keys.is_made_up(self.key) and self._process:
            for turn in self._turns:
                turn.link.do(turn, turn.cancel)
            closing = self._close()._feed
            if self._closing is not None and closing.outcome is None:
                self._closing.link.leavers.add(closing)  # The program may be about to end.

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is None and not self._is_inherited():
            await self.aclose()
        else:
            self.__exit__(kind)

    def __del__(self) -> None:
        if self.key in self._runtime._executor.keyless_chats:
            self._runtime._executor.dropped_chats.add(self.key)

    def _say(self, text: Prompt, options: RunOptions, blocking: bool) -> Run:
        plan = self._plan.for_turn(self._options, options)
        has_begun = self._has_begun and _keys.is_made_up(self.key)
        request = TurnRequest.of(
            plan, text, self._history, has_begun, self._runtime._executor.clock.date_ms()
        )
        if self._is_closed():
            raise chat_is_over(None)
        executor = self._runtime._executor
        if executor.dropped_chats:
            executor.forget_dropped_chats()
        if not self._process and _keys.is_made_up(self.key):
            executor.keyless_chats.add(self.key)
        return self._take_turn(plan, partial(Turn.say, request=request), blocking)

    def _resume(self, blocking: bool) -> Run:
        if self._is_closed():
            assert self._closing is not None
            return self._handle(self._closing)
        plan = (
            self._plan.for_run(self._options)
            if "context" in self._options or not self._plan.needs_context
            else self._plan
        )
        return self._take_turn(plan, partial(Turn.resume, options=self._options), blocking)

    def _close(self) -> Run:
        if self._closing is None or isinstance(self._closing.feed.outcome, BaseException):
            self._closing = self._start(self._plan, Turn.close, blocking=False)
            self._closing.feed.on_end.append(partial(self._runtime._executor.keyless_chats.discard, self.key))
            if self._view is not None:
                self._view.follow(self._closing, is_last=True)
        return self._handle(self._closing)

    def _is_inherited(self) -> bool:
        """A forked child that leaves its parent's `with` must not end the parent's chat."""
        return self._process not in (0, os.getpid())

    def _is_closed(self) -> bool:
        return self._closing is not None and not isinstance(self._closing.feed.outcome, BaseException)

    def _take_turn(
        self, plan: Plan, wish: Callable[[Turn], Coroutine[Any, Any, None]], blocking: bool
    ) -> Run:
        if self._view is not None and (self._view.run.done or self._is_inherited()):
            self._view = None
        turn = self._start(plan, wish, blocking)
        self._process = self._process or os.getpid()
        with turn.link.lock:
            if turn.feed.outcome is None:
                self._turns += (turn,)
                turn.feed.on_end.append(self._drop_ended_turns)
            self._has_begun = self._has_begun or turn.feed.is_attached
        if self._view is not None:
            self._view.follow(turn)
        return self._handle(turn)

    def _start(self, plan: Plan, wish: Callable[[Turn], Coroutine[Any, Any, None]], blocking: bool) -> Scope:
        executor = self._runtime._executor
        return executor.start(
            self._runtime,
            plan,
            self.key,
            lambda scope: wish(Turn(scope, executor.recent_chats)),
            blocking=blocking,
            is_turn=True,
        )

    def _handle(self, turn: Scope) -> Run:
        return Run(_Execution(self._runtime._executor, turn))

    def _drop_ended_turns(self) -> None:
        self._has_begun = self._has_begun or any(turn.feed.is_attached for turn in self._turns)
        self._turns = tuple(turn for turn in self._turns if turn.feed.outcome is None)


class _View:
    """A chat as one run. It is made only when asked for, since it keeps every step."""

    def __init__(self, runtime: Runtime, key: str, turns: tuple[Scope, ...], closing: Scope | None) -> None:
        self.key = key
        self.feed = Feed(None)
        self.executor = runtime._executor
        self.run = Run(self)
        self._runtime = runtime
        self._turns: list[Scope] = []
        outcome = closing.feed.outcome if closing else None
        self._latest = outcome if isinstance(outcome, Result) else self.executor.control.latest_answer(key)
        if self._latest is not None:
            messages = self._latest.messages
            prompt = next((n for n, one in enumerate(messages) if isinstance(one, UserMessage)), -1)
            self.feed.steps += messages[prompt + 1 :]
        for turn in turns:
            self.follow(turn)
        if closing is not None:
            self.follow(closing, is_last=True)
        elif not turns and self._latest is not None and not self._latest.ok:
            self.feed.end(self._latest)

    def follow(self, turn: Scope, is_last: bool = False) -> None:
        with turn.link.lock:
            for step in turn.feed.steps:
                self.feed.publish(step)
            turn.feed.follower, turn.feed.is_watched = self.feed, self.feed.is_watched
            self._turns.append(turn)
            if turn.feed.outcome is None:
                turn.feed.on_end.append(partial(self._turn_ended, turn, is_last))
            else:
                self._turn_ended(turn, is_last)

    def cancel(self) -> None:
        turns = list(self._turns)
        for turn in turns:
            turn.link.do(turn, turn.cancel)
        if not turns:
            latest = self._latest or Result(Ending.DONE, "", "", Usage(), self.key, ())
            self.feed.end(replace(latest, ending=Ending.CANCELLED, reason="the run was cancelled"))

    def send(self, text: str) -> bool:
        return self._runtime.send(self.key, text)

    def _turn_ended(self, turn: Scope, is_last: bool) -> None:
        self._turns.remove(turn)
        outcome = turn.feed.outcome
        assert outcome is not None
        if isinstance(outcome, Result):
            self._latest = outcome
        if is_last or turn.is_cancelling or not (isinstance(outcome, Result) and outcome.ok):
            self.feed.end(outcome)
