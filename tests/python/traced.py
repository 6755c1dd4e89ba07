"""The real OpenTelemetry SDK for tests, and an agent that is killed while it is traced."""

import os
import signal
import threading
import time
from collections import Counter

from agentgpu import Agent, Limits, ModelError, Reply, Runtime, ToolCall, tool
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import ConsoleSpanExporter, SimpleSpanProcessor


def to_file(file):
    return SimpleSpanProcessor(ConsoleSpanExporter(out=file))


def span(name):
    return trace.get_tracer("test").start_as_current_span(name)


def tree(spans):
    """Their names as nested lists, in the order of their starts. It has each span once, or fails."""
    ids = Counter(one.context.span_id for one in spans)
    assert max(ids.values()) == 1
    assert all(one.parent is None or one.parent.span_id in ids for one in spans)

    def below(parent):
        children = [one for one in spans if (one.parent and one.parent.span_id) == parent]
        children.sort(key=lambda one: one.start_time)
        return [[one.name, *more] if (more := below(one.context.span_id)) else one.name for one in children]

    return below(None)


def take_a_moment():
    """A span that another process ends starts at a stored time, which is in whole milliseconds."""
    time.sleep(0.002)


def shop(runtime, dies_in=None):
    """A clerk looks an order up and asks a sub-agent, which refunds it."""
    has_failed = threading.Event()

    def work(place):
        with span(f"work in {place}"):
            take_a_moment()
        if place == dies_in:
            os.kill(os.getpid(), signal.SIGKILL)

    def look_up():
        work("look_up")

    @tool(safe_to_repeat=True)
    def refund():
        work("refund")

    def clerk(request):
        take_a_moment()
        if len(request.messages) == 1:
            return Reply(tool_calls=[ToolCall("look_up")], input_tokens=10, output_tokens=1)
        if len(request.messages) == 3:
            if dies_in == "model" and not has_failed.is_set():
                has_failed.set()
                raise ModelError("busy")
            work("model")
            return Reply(
                tool_calls=[ToolCall("billing", {"task": "refund"})], input_tokens=20, output_tokens=2
            )
        return Reply("done", input_tokens=30, output_tokens=3)

    def billing(request):
        take_a_moment()
        return Reply(tool_calls=[ToolCall("refund")]) if len(request.messages) == 1 else "refunded"

    tools = [look_up, Agent(billing, [refund], name="billing")]
    return Agent(clerk, tools, name="clerk", limits=Limits(backoff=0.001), runtime=runtime)


def die(folder, place, provider):
    """`provider` gives the tracer provider."""
    trace.set_tracer_provider(provider(folder))
    with Runtime(folder / "state") as runtime:
        shop(runtime, place).run("Refund it.", key="order")


def writing_provider(folder):
    provider = TracerProvider()
    provider.add_span_processor(to_file(open(folder / "spans.json", "a")))  # noqa: SIM115
    return provider
