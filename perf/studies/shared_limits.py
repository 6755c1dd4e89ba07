"""Measure what waiting for a budget costs, and how well several processes keep to a provider's rate limit."""

import argparse
import asyncio
import json
import multiprocessing
import os
import socket
import struct
import sys
import time
from collections import Counter, deque
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from agentgpu import Agent, Budget, Limits, Rate, Reply, Request, Runtime
from agentgpu.models import OpenAI

ANSWER_S = 0.05
REPLY = {
    "choices": [{"index": 0, "message": {"role": "assistant", "content": "ok"}, "finish_reason": "stop"}],
    "usage": {"prompt_tokens": 10, "completion_tokens": 1},
}
REFUSAL = {"error": {"message": "Rate limit reached.", "type": "rate_limit_error"}}


def cpu_s(pid: int) -> float:
    """Give the time that all threads of a process have run."""
    threads = Path(f"/proc/{pid}/task").iterdir()
    return sum(int((thread / "schedstat").read_text().split()[0]) for thread in threads) / 1e9


def daemon_pid(runtime: Runtime) -> int:
    """Ask the daemon's socket who is at its other end."""
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(runtime.socket)
        return int(struct.unpack("3i", connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))[0])


async def waiting(runtime: Runtime, runs: int, seconds: float) -> dict[str, Any]:
    """Have one run hold all of a budget while the others wait, and then let them through one by one."""
    budget, gate, served = Budget("waiting", tokens=1, reserve=1), asyncio.Event(), []

    async def model(request: Request) -> Reply:
        served.append(int(request.messages[0].text))
        await gate.wait()
        return Reply("ok")

    agent = Agent(model, limits=Limits(shared=budget), runtime=runtime)
    started = []
    for number in range(runs + 1):
        started.append(agent.start(str(number)))
        if number % 100 == 0:
            await asyncio.sleep(0)
    while (await asyncio.to_thread(runtime.balance, budget)).waiting < runs:
        await asyncio.sleep(0.05)
    await asyncio.sleep(seconds / 5)

    pids = {"python": os.getpid(), "daemon": daemon_pid(runtime)}
    before = {name: cpu_s(pid) for name, pid in pids.items()}
    await asyncio.sleep(seconds)
    percent = {name: round(100 * (cpu_s(pid) - before[name]) / seconds, 3) for name, pid in pids.items()}

    began = time.monotonic()
    gate.set()
    endings = Counter([(await run).ending for run in started])
    return {
        "percent_of_a_core": percent,
        "endings": endings,
        "in_order": served == list(range(runs + 1)),
        "served_per_second": round(runs / (time.monotonic() - began)),
    }


def token_bucket(per_second: int) -> Callable[[float], bool]:
    """Admit requests from a bucket that holds one second's allowance."""
    level, last = float(per_second), 0.0

    def admits(now: float) -> bool:
        nonlocal level, last
        level, last = min(level + (now - last) * per_second, per_second), now
        is_admitted = level >= 1
        level -= is_admitted
        return is_admitted

    return admits


def sliding_window(per_second: int) -> Callable[[float], bool]:
    """Admit no more than the allowance in any one second."""
    admitted: deque[float] = deque(maxlen=per_second)

    def admits(now: float) -> bool:
        if len(admitted) == per_second and now - admitted[0] < 1:
            return False
        admitted.append(now)
        return True

    return admits


PROVIDERS = {"bucket": token_bucket, "window": sliding_window}


class Provider:
    """Speaks just enough HTTP for OpenAI's client, so that it takes little of the machine."""

    def __init__(self, admits: Callable[[float], bool], retry_after: str) -> None:
        self.admitted: list[float] = []
        self.refused: list[float] = []
        self._admits = admits
        self._retry_after = retry_after

    async def serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        """Answer the requests of one connection."""
        try:
            while True:
                head = (await reader.readuntil(b"\r\n\r\n")).lower()
                await reader.readexactly(int(head.partition(b"content-length:")[2].split()[0]))
                writer.write(await self._answer())
        except (asyncio.IncompleteReadError, asyncio.CancelledError, ConnectionError):
            writer.close()

    async def _answer(self) -> bytes:
        if self._admits(now := time.monotonic()):
            self.admitted.append(now)
            await asyncio.sleep(ANSWER_S)
            status, body = "200 OK", json.dumps(REPLY)
        else:
            self.refused.append(now)
            status, body = f"429 Too Many Requests\r\nretry-after: {self._retry_after}", json.dumps(REFUSAL)
        head = f"HTTP/1.1 {status}\r\ncontent-type: application/json\r\ncontent-length: {len(body)}"
        return f"{head}\r\n\r\n{body}".encode()


def work(daemon: str, url: str, rate: Rate | None, runs: int) -> Counter[str]:
    """Start all of one process's runs at once, and give their endings."""

    async def run_all(agent: Agent) -> Counter[str]:
        return Counter(result.ending for result in await asyncio.gather(*map(agent.arun, ["go"] * runs)))

    with Runtime(socket=daemon) as runtime:
        return asyncio.run(
            run_all(Agent(OpenAI("m", base_url=url), limits=Limits(shared=rate), runtime=runtime))
        )


async def rate(runtime: Runtime, options: argparse.Namespace) -> dict[str, Any]:
    """Have several processes call a provider that enforces its limit."""
    provider = Provider(PROVIDERS[options.provider](options.per_second), options.retry_after)
    shared = None if options.without_rate else Rate("provider", per_minute=60 * options.per_second)
    async with await asyncio.start_server(provider.serve, "127.0.0.1", 0, backlog=4096) as server:
        url = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"
        with ProcessPoolExecutor(options.processes, multiprocessing.get_context("spawn")) as pool:
            share = options.runs // options.processes
            jobs = [pool.submit(work, runtime.socket, url, shared, share) for _ in range(options.processes)]
            endings = sum(await asyncio.gather(*map(asyncio.wrap_future, jobs)), Counter[str]())
    admitted, seconds = len(provider.admitted), provider.admitted[-1] - provider.admitted[0]
    return {
        "endings": endings,
        "refused_by_second": Counter(int(at - provider.admitted[0]) for at in provider.refused),
        "percent_refused": round(100 * len(provider.refused) / (len(provider.refused) + admitted), 2),
        "percent_of_allowance": round(100 * admitted / (seconds * options.per_second), 1),
        "seconds": round(seconds, 1),
    }


def main() -> int:
    """Fail if a run does or the order is wrong, but never on speed."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--durable", action="store_true", help="give the daemon a state folder")
    studies = parser.add_subparsers(dest="study", required=True)
    one = studies.add_parser("waiting", help=waiting.__doc__)
    one.add_argument("--runs", type=int, default=100_000)
    one.add_argument("--seconds", type=float, default=5)
    one = studies.add_parser("rate", help=rate.__doc__)
    one.add_argument("--runs", type=int, default=5000)
    one.add_argument("--processes", type=int, default=4)
    one.add_argument("--per-second", type=int, default=100)
    one.add_argument("--provider", choices=PROVIDERS, default="window")
    one.add_argument("--retry-after", default="1", help="the header of a 429")
    one.add_argument("--without-rate", action="store_true")
    options = parser.parse_args()
    os.environ.pop("AGENTGPU_SOCKET", None)
    with (
        TemporaryDirectory(dir="/var/tmp") as folder,
        Runtime(folder if options.durable else None) as runtime,
    ):
        is_waiting = options.study == "waiting"
        study = waiting(runtime, options.runs, options.seconds) if is_waiting else rate(runtime, options)
        report = asyncio.run(study)
    print(json.dumps(report))
    return int(report["endings"].keys() != {"done"} or not report.get("in_order", True))


if __name__ == "__main__":
    sys.exit(main())
