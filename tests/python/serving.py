"""What the tests of `Runtime.serve` share. Each worker is a runtime of its own on one daemon."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from agentgpu import (
    Agent,
    Reply,
    tool,
)
from scripted import PATIENCE_S, calls, inspect, until


class Shop:
    """An agent that looks an order up and then refunds it, and a record of what each worker did."""

    def __init__(self, needs_approval=False):
        self.deeds = []
        self.gates = {name: threading.Event() for name in ("model", "look_up", "refund")}
        self.needs_approval = needs_approval
        self.open(*self.gates)

    def open(self, *names):
        for name in names:
            self.gates[name].set()

    @contextmanager
    def holding(self, name):
        self.gates[name].clear()
        try:
            yield
        finally:
            self.open(name)

    def agent(self, runtime, worker, name="shop"):
        def do(deed):
            self.deeds.append(f"{worker} {deed}")
            assert self.gates[deed].wait(PATIENCE_S)

        def model(request):
            do("model")
            step = sum(isinstance(message, Reply) for message in request.messages) % 3
            return (calls("look_up"), calls("refund"), "refunded")[step]

        def look_up():
            do("look_up")

        @tool(needs_approval=self.needs_approval)
        def refund():
            do("refund")

        return Agent(model, [look_up, refund], name=name, runtime=runtime)

    def of(self, worker):
        return [deed.split()[1] for deed in self.deeds if deed.startswith(worker)]


ALL_DEEDS = ["model", "look_up", "model", "refund", "model"]


def ended(runtime, key):
    until(lambda: runtime.store.read(key, "end"))
    return Agent(lambda _: "", name="shop", runtime=runtime).run("?", key=key)


def is_unloaded(runtime, key):
    seen = inspect(runtime, key).inspection
    return seen is not None and not seen.owned and key not in runtime._executor.queues


def orphaned(runtime):
    return runtime._control.orphaned_keys()


@contextmanager
def draining(serving):
    """Leaves the block of `serve` on another thread, and waits for that at the end."""
    with ThreadPoolExecutor() as pool:
        left = pool.submit(serving.__exit__)
        until(lambda: serving.is_draining)
        yield left
        left.result(PATIENCE_S)


def entered(serving):
    serving.__enter__()
    return serving


def leave_orphans(workers, keys, name="shop"):
    async def never(_):
        await asyncio.Event().wait()

    with workers() as runtime:
        runs = [Agent(never, name=name, runtime=runtime).start("?", key=key) for key in keys]
        until(lambda: all(run._feed.is_attached for run in runs))
