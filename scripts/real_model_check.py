"""Runs an agent against a real model under llama.cpp, and kills it and its daemon twice on the way.

The first kill comes during a model call, the second during a tool that is not safe to repeat.
Then streaming, typed output and trimming are checked. docs/building/providers.md says how to run this.
"""

import argparse
import contextlib
import os
import shutil
import signal
import socket
import struct
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

from agentgpu import Agent, Limits, Runtime
from agentgpu.messages import Message, Reply, Request, ToolCall, ToolResult, UserMessage
from agentgpu.models import OpenAI
from real_model_features import CONTEXT_TOKENS, overflow, streaming, trimming, typed_output

PATIENCE_S = 120
TASK = "Check the weather in {}, then book a hotel there."
City = Literal["Lima", "Oslo", "Paris"]


def say(line: str) -> None:
    os.write(sys.stdout.fileno(), f"{line}\n".encode())


def get_weather(city: City) -> str:
    """Gives the weather in a city."""
    say(f"ran get_weather for {city}")
    return f"It is snowing in {city}."


def book_hotel(city: City) -> str:
    """Books a hotel in a city."""
    say(f"ran book_hotel for {city}")
    time.sleep(PATIENCE_S / 2)  # The room is booked, and the confirmation is slow.
    return f"Booked a room in {city}."


def example(city: str, weather: str) -> list[Message]:
    """A model this small learns to call tools, and not to book twice, only from examples."""
    look, book = (ToolCall(name, {"city": city}, name + city) for name in ("get_weather", "book_hotel"))
    return [
        UserMessage(TASK.format(city)),
        Reply(tool_calls=[look]),
        ToolResult(look, f"It is {weather} in {city}."),
        Reply(tool_calls=[book]),
        ToolResult(book, "The outcome is unknown. It may have taken effect.", "unknown"),
        Reply(f"It is {weather} in {city}. Please check whether your room is booked."),
    ]


def run_agent(url: str, folder: Path) -> None:
    """The process that gets killed."""
    llama = OpenAI("smollm2", base_url=url, temperature=0, max_tokens=100)
    history = [*example("Paris", "sunny"), *example("Lima", "cloudy")]

    async def model(request: Request) -> Reply:
        step = 1 + sum(isinstance(message, Reply) for message in request.messages[len(history) :])
        say(f"asked for reply {step}")
        reply = await llama(request)
        say(f"got reply {step}: {[(call.name, call.arguments) for call in reply.tool_calls] or reply.text!r}")
        return reply

    limits = Limits(steps=5, time=5 * PATIENCE_S)
    with Runtime(folder) as runtime:
        say(f"daemon {listener_pid(runtime.socket)}")
        agent = Agent(model, [get_weather, book_hotel], limits=limits, runtime=runtime)
        result = agent.run(TASK.format("Oslo"), key="trip", history=history)
    for message in result.messages[len(history) :]:
        if isinstance(message, ToolResult):
            say(f"outcome of {message.call.name}: {message.outcome}")
    say(f"ending: {result.ending}")
    say(str(result.usage))


def listener_pid(path: str) -> int:
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(path)
        credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, struct.calcsize("3i"))
    return int(struct.unpack("3i", credentials)[0])


def live(url: str, folder: Path, kill_at: str | None) -> list[str]:
    """One life of the agent's process, up to the line that starts with `kill_at`."""
    # A configured daemon is someone else's, and must not be the one that is killed.
    environment = {name: value for name, value in os.environ.items() if name != "AGENTGPU_SOCKET"}
    lines: list[str] = []
    command = [sys.executable, __file__, "--agent", url, str(folder)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment) as agent:
        assert agent.stdout is not None
        for line in agent.stdout:
            lines.append(line.rstrip())
            say(f"  {lines[-1]}")
            if kill_at and line.startswith(kill_at):
                agent.send_signal(signal.SIGSTOP)  # So that neither sees the other go.
                os.kill(int(lines[0].removeprefix("daemon ")), signal.SIGKILL)
                agent.kill()
                say("SIGKILL to the agent and its daemon")
    if agent.returncode != (-signal.SIGKILL if kill_at else 0):
        sys.exit(f"the agent ended with {agent.returncode}" + (f" before {kill_at!r}" if kill_at else ""))
    return lines


@contextlib.contextmanager
def llama_server(program: str, gguf: Path, threads: int, log: Path) -> Iterator[str]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [program, "--model", str(gguf), "--host", "127.0.0.1", "--port", str(port)]
    command += ["--threads", str(threads), "--parallel", "1", "--ctx-size", str(CONTEXT_TOKENS)]
    command += ["--cache-reuse", "16", "--cache-ram", "0"]  # So a trimmed prompt is not read afresh.
    command += ["--chat-template-file", str(Path(__file__).with_suffix(".jinja"))]
    with log.open("w") as output, subprocess.Popen(command, stdout=output, stderr=output) as server:
        try:
            deadline_s = time.monotonic() + PATIENCE_S
            while not answers(f"http://127.0.0.1:{port}/health"):
                if server.poll() is not None or time.monotonic() > deadline_s:
                    sys.exit(f"llama-server did not start:\n{log.read_text()[-2000:]}")
                time.sleep(0.1)
            yield f"http://127.0.0.1:{port}/v1"
        finally:
            server.kill()


def answers(url: str) -> bool:
    try:
        with urllib.request.urlopen(url, timeout=5):
            return True
    except OSError:
        return False


def recovery(url: str, folder: Path) -> dict[str, bool]:
    lines = []
    for kill_at in "asked for reply 2", "ran book_hotel", None:
        say("starting the agent")
        lines += live(url, folder, kill_at)

    def seen(start: str) -> int:
        return sum(line.startswith(start) for line in lines)

    return {
        "the run finished": seen("ending: done") == 1,
        "the call that was cut short was made again": seen("asked for reply 2") == 2,
        "no reply was requested after it had arrived": seen("asked for reply 1") == seen("got reply 2") == 1,
        "the tool that had finished ran once": seen("ran get_weather") == 1,
        "the tool that was cut short ran once": seen("ran book_hotel") == 1,
        "and its outcome is given as unknown": seen("outcome of book_hotel: unknown") == 1,
    }


def report(checks: dict[str, bool]) -> bool:
    for claim, holds in checks.items():
        say(f"{'ok' if holds else 'FAILED'}: {claim}")
    return all(checks.values())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("gguf", type=Path, help="the file that real_model_gguf.py wrote")
    parser.add_argument("--server", default="llama-server", help="llama.cpp's server program")
    parser.add_argument("--threads", type=int, default=1)
    flags = parser.parse_args()
    if shutil.which(flags.server) is None:
        parser.error(f"there is no {flags.server}; install llama.cpp, or give --server")
    with (
        tempfile.TemporaryDirectory() as folder,
        llama_server(flags.server, flags.gguf, flags.threads, Path(folder, "llama.log")) as url,
    ):
        passed = report(recovery(url, Path(folder, "state")))
        with Runtime(Path(folder, "features")) as runtime:
            for check in streaming, typed_output, trimming, overflow:
                passed &= report(check(url, runtime))
    sys.exit(0 if passed else 1)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--agent"]:
        run_agent(sys.argv[2], Path(sys.argv[3]))
    else:
        main()
