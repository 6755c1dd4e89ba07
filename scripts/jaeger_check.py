"""Sends the spans of three runs to a real Jaeger on loopback, and checks the traces that its API returns.

One run stays in its process, one is killed during a tool, and one is left while it waits for approval.
docs/internals/testing.md says how to run this.
"""

import argparse
import contextlib
import json
import multiprocessing
import os
import signal
import socket
import subprocess
import tempfile
import time
import urllib.parse
import urllib.request
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import agentgpu
from agentgpu import Agent, Approval, Limits, ModelError, Reply, Request, Runtime, ToolCall, tool
from opentelemetry import trace
from opentelemetry.exporter.zipkin.json import ZipkinExporter
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor

T = TypeVar("T")
PATIENCE_S = 60
SECRET = "card 4111"
LISTENERS = [
    "admin.http.host-port",
    "collector.grpc-server.host-port",
    "collector.http-server.host-port",
    "collector.zipkin.host-port",
    "http-server.host-port",
    "processor.jaeger-binary.server-host-port",
    "processor.jaeger-compact.server-host-port",
    "processor.zipkin-compact.server-host-port",
    "query.grpc-server.host-port",
    "query.http-server.host-port",
]
START = """\
POST /orders
  invoke_agent clerk
    chat
      retry
    execute_tool billing
      invoke_agent billing
        chat
        execute_tool refund
          wait_for_approval
          UPDATE orders
"""
EXPECTED = {
    "stays": START + "        chat\n    chat\n",
    "killed": START + "          UPDATE orders\n        chat\n    take_over\n    chat\n",
    "left": START + "        chat\n    leave\n    take_over\n    chat\n",
}


def until(condition: Callable[[], T]) -> T:
    deadline = time.monotonic() + PATIENCE_S
    while True:
        with contextlib.suppress(OSError):
            if value := condition():
                return value
        if time.monotonic() > deadline:
            raise SystemExit("what was waited for did not come")
        time.sleep(0.05)


@contextlib.contextmanager
def jaeger(program: Path) -> Iterator[tuple[str, str]]:
    """Gives the addresses for spans and for queries. Each of its listeners is on loopback."""
    with contextlib.ExitStack() as stack:
        sockets = {name: stack.enter_context(socket.create_server(("127.0.0.1", 0))) for name in LISTENERS}
        addresses = {name: f"127.0.0.1:{one.getsockname()[1]}" for name, one in sockets.items()}
    flags = [f"--{name}={address}" for name, address in addresses.items()]
    own_spans_off = os.environ | {"JAEGER_DISABLED": "true"}
    with subprocess.Popen([program, "--log-level=error", *flags], env=own_spans_off) as process:
        try:
            queries = f"http://{addresses['query.http-server.host-port']}"
            until(lambda: get(f"{queries}/api/services"))
            yield f"http://{addresses['collector.zipkin.host-port']}/api/v2/spans", queries
        finally:
            process.terminate()


def get(url: str) -> Any:
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url, timeout=PATIENCE_S) as answer:
        return json.load(answer)


def clerk(runtime: Runtime, after_refund: Callable[[], None]) -> Agent:
    def think(call: ToolCall, request: Request) -> Reply:
        time.sleep(0.02)
        calls = [call] if len(request.messages) == 1 else []
        return Reply(SECRET, calls, input_tokens=100, output_tokens=10)

    def clerks_model(request: Request) -> Reply:
        if (len(request.messages), request.attempt) == (1, 1):
            raise ModelError(f"too busy for {SECRET}")
        return think(ToolCall("billing", {"task": SECRET}), request)

    @tool(needs_approval=True, safe_to_repeat=True)
    def refund(card: str) -> str:
        with trace.get_tracer("shop").start_as_current_span("UPDATE orders"):
            time.sleep(0.02)
        after_refund()
        return card

    billing = Agent(
        lambda request: think(ToolCall("refund", {"card": SECRET}), request), [refund], name="billing"
    )
    return Agent(clerks_model, [billing], name="clerk", limits=Limits(backoff=0.05), runtime=runtime)


def work(collector: str, folder: str, fate: str, is_first: bool) -> None:
    """One process's share of the run whose key is `fate`."""
    os.environ["no_proxy"] = "127.0.0.1"
    provider = TracerProvider(resource=Resource.create({"service.name": "first" if is_first else "second"}))
    provider.add_span_processor(BatchSpanProcessor(ZipkinExporter(endpoint=collector)))
    trace.set_tracer_provider(provider)

    def die_if_due() -> None:
        if is_first and fate == "killed":
            provider.force_flush()  # As the next batch would. Open spans are not in it.
            os.kill(os.getpid(), signal.SIGKILL)

    with Runtime(folder) as runtime:
        agent = clerk(runtime, die_if_due)
        if is_first:
            with trace.get_tracer("shop").start_as_current_span("POST /orders"):
                run = agent.start(SECRET, key=fate)
        else:
            (run,) = until(lambda: agent.recover(fate))
        for step in run:
            if isinstance(step, Approval):
                if is_first and fate == "left":
                    break
                step.approve()
    provider.shutdown()


def outline(spans: list[Any], parent: str | None = None, depth: int = 0) -> str:
    """A span whose parent is missing is not in it."""
    below = [one for one in spans if next((to["spanID"] for to in one["references"]), None) == parent]
    return "".join(
        f"{'  ' * depth}{one['operationName']}\n{outline(spans, one['spanID'], depth + 1)}"
        for one in sorted(below, key=lambda one: one["startTime"])
    )


def require(is_true: object, complaint: str) -> None:
    if not is_true:
        raise SystemExit(f"FAILED: {complaint}")


def check(queries: str, fate: str) -> None:
    search = {"service": "first", "tags": json.dumps({"gen_ai.conversation.id": fate})}
    url = f"{queries}/api/traces?{urllib.parse.urlencode(search)}"
    count = EXPECTED[fate].count("\n")
    until(lambda: sum(len(one["spans"]) for one in get(url)["data"]) >= count)
    answer = get(url)
    require(len(answer["data"]) == 1, f"the run is in {len(answer['data'])} traces")
    spans = answer["data"][0]["spans"]
    print(f"{fate}: {queries}/trace/{spans[0]['traceID']}\n{outline(spans)}")
    require((outline(spans), len(spans)) == (EXPECTED[fate], count), f"expected\n{EXPECTED[fate]}")
    require(not any(one["warnings"] for one in spans), f"Jaeger warns: {[one['warnings'] for one in spans]}")
    require(SECRET not in json.dumps(answer), "the trace holds content")

    services = {one["serviceName"] for one in answer["data"][0]["processes"].values()}
    require(len(services) == (1 if fate == "stays" else 2), f"the spans came from {services}")
    (run,) = (one for one in spans if one["operationName"] == "invoke_agent clerk")
    tags = {one["key"]: str(one["value"]) for one in run["tags"]}
    totals = tags["agentgpu.run.ending"], tags["gen_ai.usage.input_tokens"]
    require(totals == ("done", "400"), f"the run's span has {tags}")

    command = [str(Path(agentgpu.__file__).with_name("bin") / "agentgpuctl"), "--json", "trace", "-"]
    rows = json.loads(subprocess.check_output(command, input=json.dumps(answer).encode()))["rows"]
    routes = ["tool:billing", "tool:refund", "final_or_text", "final_or_text"]
    require([row["route"] for row in rows] == routes, f"agentgpuctl trace finds {rows}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jaeger", type=Path, help="the program jaeger-all-in-one, of version 1.31")
    parser.add_argument("--wait", action="store_true", help="keep Jaeger running until Enter is pressed")
    arguments = parser.parse_args()
    processes = multiprocessing.get_context("spawn")
    with jaeger(arguments.jaeger) as (collector, queries), tempfile.TemporaryDirectory() as folder:
        for fate in EXPECTED:
            with Runtime(folder):
                for is_first in [True] if fate == "stays" else [True, False]:
                    worker = processes.Process(target=work, args=(collector, folder, fate, is_first))
                    worker.start()
                    worker.join(PATIENCE_S)
                    worker.kill()
                    status = -signal.SIGKILL if is_first and fate == "killed" else 0
                    require(worker.exitcode == status, f"a worker ended with {worker.exitcode}")
            check(queries, fate)
        print("All three traces are whole.")
        if arguments.wait:
            input()


if __name__ == "__main__":
    main()
