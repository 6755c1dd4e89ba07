"""How long a stream's first piece of text takes from the provider's library to the caller of an agent."""

import asyncio
import json
import threading
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from statistics import median, quantiles
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

import openai
from agentgpu import Agent, Runtime, TextDelta
from agentgpu.models import OpenAI
from harness.outcome import Outcome, Target, microseconds, progress
from harness.processes import MeasurementError

STREAMS = 200
WORDS = "one ", "two ", "three"
GAP_S = 0.005  # 200 tokens a second.


class Provider(BaseHTTPRequestHandler):
    disable_nagle_algorithm = True

    def do_POST(self) -> None:
        self.rfile.read(int(self.headers["content-length"]))
        self.send_response(200)
        self.send_header("content-type", "text/event-stream")
        self.end_headers()
        for word in WORDS:
            time.sleep(GAP_S)
            reason = "stop" if word == WORDS[-1] else None
            chunk = {"choices": [{"index": 0, "delta": {"content": word}, "finish_reason": reason}]}
            self.wfile.write(f"data: {json.dumps(chunk)}\n\n".encode())
        self.wfile.write(b"data: [DONE]\n\n")

    def log_message(self, *_: object) -> None:
        pass


@contextmanager
def noting_yields() -> Iterator[list[int]]:
    """The times at which the library gives each chunk."""
    times: list[int] = []
    iterate = openai.AsyncStream.__aiter__

    async def noted(stream: openai.AsyncStream[Any]) -> AsyncIterator[Any]:
        async for chunk in iterate(stream):
            times.append(time.perf_counter_ns())
            yield chunk

    with patch.object(openai.AsyncStream, "__aiter__", noted):
        yield times


def delay_ns(arrivals: list[tuple[int, object]], yields: list[int]) -> int:
    deltas = [(time_ns, step.text) for time_ns, step in arrivals if isinstance(step, TextDelta)]
    if tuple(text for _, text in deltas) != WORDS:
        raise MeasurementError(f"a stream gave {deltas}")
    return deltas[0][0] - yields[-len(WORDS)]


def delays_ns(agent: Agent, yields: list[int]) -> dict[str, list[int]]:
    def in_a_thread() -> int:
        return delay_ns([(time.perf_counter_ns(), step) for step in agent.stream("go", deltas=True)], yields)

    async def in_a_task() -> int:
        steps = agent.astream("go", deltas=True)
        return delay_ns([(time.perf_counter_ns(), step) async for step in steps], yields)

    async def in_tasks() -> list[int]:
        return [await in_a_task() for _ in range(STREAMS)]

    return {"stream": [in_a_thread() for _ in range(STREAMS)], "astream": asyncio.run(in_tasks())}


def outcome(state_dir: Path) -> Outcome:
    progress("deltas")
    with (
        ThreadingHTTPServer(("127.0.0.1", 0), Provider) as server,
        TemporaryDirectory(prefix="agentgpu-perf-", dir=state_dir) as folder,
        Runtime(folder) as runtime,
        noting_yields() as yields,
    ):
        threading.Thread(target=server.serve_forever, daemon=True).start()
        model = OpenAI("any", base_url=f"http://127.0.0.1:{server.server_port}")
        delays = delays_ns(Agent(model, runtime=runtime), yields)
        server.shutdown()
    figures = {name: (median(some), quantiles(some, n=100)[-1]) for name, some in delays.items()}
    rows = [[name, *map(microseconds, both)] for name, both in figures.items()]
    targets = [
        Target(f"the first delta through {name}, p99", p99 / 1e6, at_most=1, unit="ms")
        for name, (_, p99) in figures.items()
    ]
    return Outcome(
        "Deltas", [[["from the library to the caller", "p50", "p99"], *rows]], targets, {"ns": figures}
    )
