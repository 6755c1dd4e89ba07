"""Processes that want the same run at once. Each runtime on a folder stands for one."""

import threading
from contextlib import ExitStack, suppress

import pytest
from agentgpu import Agent, MemoryStore, Reply, RunError, Runtime, tool
from scripted import PATIENCE_S, Script, calls, outcomes, sessions, until


def payer(runtime, paid, **options):
    def pay(idempotency_key: str):
        paid.append(idempotency_key)

    return Agent(Script(calls("pay"), Reply("paid")), [tool(pay, **options)], name="payer", runtime=runtime)


class Gated:
    """A view of a store whose first addition waits: before it takes effect, or after."""

    blocks = True

    def __init__(self, store, is_before):
        self.write, self.read, self.read_all = store.write, store.read, store.read_all
        self.store, self.is_before = store, is_before
        self.reached, self.opened = threading.Event(), threading.Event()

    def add(self, *payload):
        is_added = self.is_before or self.store.add(*payload)
        self.reached.set()
        assert self.opened.wait(PATIENCE_S)
        return self.store.add(*payload) if self.is_before else is_added


@pytest.mark.parametrize(("prompt", "is_before"), [("go", True), ("go", False), ("another", True)])
def test_a_key_that_another_process_runs_while_we_start_it_runs_once(serve, prompt, is_before):
    paid, socket, shared = [], serve(), MemoryStore()
    store = Gated(shared, is_before)
    with Runtime(socket=socket, store=shared) as quick, Runtime(socket=socket, store=store) as slow:
        late = payer(slow, paid).start(prompt, key="k")
        assert store.reached.wait(PATIENCE_S)
        result = payer(quick, paid).run("go", key="k")
        store.opened.set()
        if prompt == "go":
            assert late.result(PATIENCE_S) == result
        else:
            with pytest.raises(RunError, match="another prompt"):
                late.result(PATIENCE_S)
        assert payer(quick, paid).run("go", key="k") == result
        assert len(paid) == 1 and not sessions(quick)


def test_of_processes_that_recover_at_once_one_gets_each_run(tmp_path):
    paid, keys = [], [f"k{number}" for number in range(40)]
    with ExitStack() as stack:
        rivals = [stack.enter_context(Runtime(tmp_path)) for _ in range(3)]
        with Runtime(tmp_path) as first:
            for key in keys:
                payer(first, paid, needs_approval=True).start("go", key=key)
            until(lambda: len(first.approvals()) == len(keys))
        until(lambda: not any(one.owned for one in sessions(rivals[0])))
        for approval in rivals[0].approvals():
            approval.approve()

        agents = [payer(runtime, paid, needs_approval=True) for runtime in rivals]
        runs = [agent.start("go", key=key) for key in keys for agent in agents]
        for run in runs:
            with suppress(RunError):
                assert outcomes(run.result(PATIENCE_S)) == ["succeeded"]
        assert all(outcomes(agents[0].run("go", key=key)) == ["succeeded"] for key in keys)
        assert len(paid) == len(set(paid)) == len(keys)


def test_a_key_belongs_to_its_agent(runtime):
    Agent(Script(Reply("a poem")), name="writer", runtime=runtime).run("go", key="one agent")
    with pytest.raises(RunError, match="another agent, 'writer'"):
        Agent(Script(Reply("a review")), name="critic", runtime=runtime).run("go", key="one agent")
