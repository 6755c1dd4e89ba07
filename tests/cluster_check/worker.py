"""One machine's load: runs, a watcher of the other machines' runs, an approver, and a client that counts.

    python worker.py SOCKET EVENTS MACHINE

SIGUSR1 makes it start no further work, and SIGTERM drain and leave.
"""

import asyncio
import faulthandler
import itertools
import logging
import random
import signal
import sys
import traceback
from collections.abc import Awaitable, Callable
from pathlib import Path

from agentgpu import Client, Reply, Result, Runtime, ToolResult
from application import Application, summary
from events import EventLog
from tally import TALLY

_RUNS_AT_ONCE = 3
_COUNT_EVERY_S = 0.04
_COUNTS_IN_FLIGHT_MAX = 200


class Worker:
    def __init__(self, runtime: Runtime, events: Path, machine: int) -> None:
        self._runtime = runtime
        self._machine = machine
        self._log = EventLog(events, machine)
        self._log.skip_to_end()
        self._application = Application(runtime, self._log)
        self._numbers = itertools.count()
        self._is_finishing = False

    async def work(self) -> None:
        loop, leaving = asyncio.get_running_loop(), asyncio.Event()
        loop.add_signal_handler(signal.SIGTERM, leaving.set)
        loop.add_signal_handler(signal.SIGUSR1, setattr, self, "_is_finishing", True)
        async with self._runtime, self._runtime.serve([self._application.agent, self._application.flow]):
            approver = asyncio.create_task(self._repeat(self._approve, lambda: False))
            jobs = [self._run] * _RUNS_AT_ONCE + [self._watch, self._count]
            load = asyncio.gather(*(self._repeat(job, lambda: self._is_finishing) for job in jobs))
            load.add_done_callback(lambda _: self._log.write("finished"))
            await leaving.wait()
            self._is_finishing = True
            approver.cancel()
            load.cancel()
            await asyncio.gather(approver, load, return_exceptions=True)

    async def _repeat(self, job: Callable[[], Awaitable[None]], is_over: Callable[[], bool]) -> None:
        while not is_over():
            try:
                await job()
            except Exception as error:
                traceback.print_exc()
                self._log.write("error", job=job.__name__[1:], type=type(error).__name__, text=str(error))
                await asyncio.sleep(0.2)

    async def _run(self) -> None:
        key = f"{random.choice(('agent', 'flow'))}-{self._machine}-{next(self._numbers)}"
        self._log.write("asked", key=key)
        run = await self._application.of(key).astart(key, key=key)
        self._log.write("started", key=key)
        self._see_result(key, await run)

    async def _watch(self) -> None:
        await asyncio.sleep(0.1)
        started = [one for one in self._log.read_new() if one["kind"] == "started"]
        if not (keys := [one["key"] for one in started if one["machine"] != self._machine]):
            return
        async for number, step in self._runtime.awatch(key := keys[-1]):
            if isinstance(step, Result):
                self._see_result(key, step)
            elif isinstance(step, Reply | ToolResult):
                self._log.write("watched", key=key, first=number - 1, messages=[summary(step)])

    def _see_result(self, key: str, result: Result) -> None:
        messages = [summary(one) for one in result.messages]
        self._log.write("ended", key=key, ending=result.ending, reason=result.reason, messages=messages)
        if key.startswith("flow") and result.output:
            self._log.write("stepped", key=key, values=result.output)

    async def _approve(self) -> None:
        await asyncio.sleep(0.3)
        for approval in await asyncio.to_thread(self._runtime.approvals):
            if await asyncio.to_thread(approval.approve):
                self._log.write("approved", key=approval.key, call=approval.arguments["call"])

    async def _count(self) -> None:
        """Adds 1 to a new session's total, for as long as the client lasts."""
        key = f"count-{self._machine}-{next(self._numbers)}"
        with await asyncio.to_thread(Client, self._runtime.socket) as client:
            await asyncio.to_thread(client.load, TALLY)
            client.open(key, "tally", {"patience_ms": 1_800_000}, keep=True)
            sent = 0
            while client.unanswered or not self._is_finishing:
                for _ in range(0 if self._is_finishing or client.unanswered > _COUNTS_IN_FLIGHT_MAX else 2):
                    sent += 1
                    client.event(key, "add", {"amount": 1}, tag=sent)
                await asyncio.sleep(_COUNT_EVERY_S)
                if decisions := [(one.tag, one.status, one.values.get("total")) for one in client.poll()]:
                    self._log.write("counted", key=key, decisions=decisions)


async def main() -> None:
    faulthandler.register(signal.SIGUSR2)
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    await Worker(Runtime(socket=sys.argv[1]), Path(sys.argv[2]), int(sys.argv[3])).work()


if __name__ == "__main__":
    asyncio.run(main())
