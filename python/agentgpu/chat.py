"""A conversation of many turns, as one session."""

import asyncio
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Self

from agentgpu import _payloads
from agentgpu._opening import Start
from agentgpu._plan import Plan
from agentgpu.errors import RunError
from agentgpu.messages import Message, UserMessage
from agentgpu.result import Result
from agentgpu.run import Run
from agentgpu.runtime import Runtime


class Chat:
    """Made by `Agent.chat`. A turn's result has the messages and usage of the whole chat so far."""

    def __init__(self, runtime: Runtime, plan: Plan, key: str | None, history: Sequence[Message]) -> None:
        self.key = key
        self.run: Run | None = None
        """From the first turn on: for the chat's steps, and to cancel it."""
        self._runtime = runtime
        self._plan = plan
        self._history = tuple(history)

    def say(self, text: str) -> Result:
        """Waits for the model's answer. An ending other than DONE is also the end of the chat."""
        run, is_said = self._reach(text, blocking=True)
        run._feed.wait(lambda: run._feed.is_attached)
        number = 0 if is_said else self._send(run, text)
        run._feed.wait(_answers(run, number))
        return _answer(run, number)

    async def asay(self, text: str) -> Result:
        run, is_said = self._reach(text, blocking=False)
        await run._feed.until(lambda: run._feed.is_attached)
        number = 0 if is_said else await asyncio.to_thread(self._send, run, text)
        await run._feed.until(_answers(run, number))
        return _answer(run, number)

    def resume(self) -> Result | None:
        """The latest answer, which is waited for if a crash cut its turn short. None for a new chat."""
        if not self._exists():
            return None
        run = self._join(blocking=True)
        run._feed.wait(_answers(run, 0))
        return _answer(run, 0)

    async def aresume(self) -> Result | None:
        if not self._exists():
            return None
        run = self._join(blocking=False)
        await run._feed.until(_answers(run, 0))
        return _answer(run, 0)

    def close(self) -> None:
        """Ends the chat once the model has answered. One with a key that is left open can go on later."""
        if self._exists():
            run = self._join(blocking=False)
            run._finish()
            if run._feed.may_block():
                run.result()

    async def aclose(self) -> None:
        if self._exists():
            run = self._join(blocking=False)
            run._finish()
            await run

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is None:
            self.close()
        elif self.run is not None:
            self.run._leave()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is None:
            await self.aclose()
        else:
            self.__exit__(kind)

    def _exists(self) -> bool:
        if self.run is not None or self.key is None:
            return self.run is not None
        data = self._runtime.store.read(self.key, _payloads.START)
        if data is not None and not _payloads.decode(data)["chat"]:
            raise RunError(f"the key {self.key!r} names a run that is no chat")
        return data is not None

    def _reach(self, text: str, blocking: bool) -> tuple[Run, bool]:
        """The chat's run, and whether `text` has just started it."""
        if self._exists():
            return self._join(blocking), False
        start = Start.of(self._plan, (*self._history, UserMessage(text)), is_chat=True)
        self.run = self._runtime._start(self._plan, self.key, start, blocking)
        self.key = self.run.key
        return self.run, True

    def _join(self, blocking: bool) -> Run:
        if self.run is None or not isinstance(self.run._feed.outcome, Result):
            self.run = self._runtime._start(self._plan, self.key, None, blocking)
        return self.run

    def _send(self, run: Run, text: str) -> int:
        number = None if run.done else self._runtime._control.send(run.key, text)
        if number is None:
            reason = run.result().reason or "it was closed"
            raise RunError(f"the chat is over: {reason}. Its messages can be the `history` of a new one")
        return number


def _answers(run: Run, number: int) -> Callable[[], bool]:
    return lambda: run._feed.turn is not None and run._feed.turn[0] >= number


def _answer(run: Run, number: int) -> Result:
    turn = run._feed.turn
    if turn is not None and turn[0] >= number:
        return turn[1]
    result = run._feed.result()
    # A turn that got no reply must not pass off the one before as its answer.
    return replace(result, text="") if isinstance(result.messages[-1], UserMessage) else result
