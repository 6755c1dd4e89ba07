"""The adapter with several processes: kills at every point, a shared budget, and `serve`."""

import asyncio
import gc
import itertools
import os
import signal
import tarfile
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

import agentgpu
import pytest
from agentgpu import Budget, Limits, Runtime
from agentgpu.errors import RunError
from agentgpu.integrations.openai_agents import Durable, LimitExceededError
from agentgpu.models import OpenAI, Price
from agents import Agent, RunContextWrapper, Runner, SQLiteSession, function_tool, handoff
from fixtures import counter
from frameworks import Deeds, until_ownerless, victims
from scripted import until
from test_openai_agents_script import Chat, model_at, scripted

SCRIPTS = {
    "front": [[("transfer_to_desk", {})], "unused"],
    "desk": [[("look", {}), ("clerk", {"input": "pay"})], "RESULTS"],
    "clerk": [[("pay", {"euros": 5})], "clerk: RESULTS"],
}


@dataclass
class Case:
    key: str
    notes: list[str] = field(default_factory=list)


def office(url, folder, runtime, **options):
    deeds, model = Deeds(folder), model_at(url)

    @function_tool
    async def look(run: RunContextWrapper[Case]) -> str:
        return f"seen {run.context.notes[0]}"

    @function_tool(needs_approval=True)
    def pay(run: RunContextWrapper[Case], euros: int) -> str:
        deeds.add(run.context.key)
        run.context.notes.append("paid")
        return f"paid {euros}"

    clerk = Agent("clerk", instructions="clerk", model=model, tools=[pay])
    desk = Agent("desk", instructions="desk", model=model, tools=[look, clerk.as_tool("clerk", "")])
    to_desk = handoff(desk, on_handoff=lambda run: run.context.notes.append("moved"))
    front = Agent("front", instructions="front", model=model, handoffs=[to_desk])
    return Durable(
        front, runtime=runtime, tools={"look": {"safe_to_repeat": True}}, price=Price(1, 1), **options
    )


async def handle(durable, folder, key, is_streamed, has_session=True):
    session = SQLiteSession(key, folder / "chats.db") if has_session else None
    options = {"key": key, "context": Case(key), "session": session}
    if not is_streamed:
        return await durable.run(key, **options)
    result = durable.run_streamed(key, **options)
    async for _ in result.stream_events():
        pass
    return result


class Victim:
    def __init__(self, url):
        self.url = url

    def __setstate__(self, state):
        """In the process that the victims fork from. The SDK's first run takes a second, to load the rest."""

        async def warm_up():
            agent = Agent("clerk", instructions="clerk", model=model_at(self.url))
            config = {"tool_not_found_behavior": "return_error_to_model"}
            await Runner.run(agent, "go", run_config=config)
            async for _ in Runner.run_streamed(agent, "go", run_config=config).stream_events():
                pass

        vars(self).update(state)
        asyncio.run(warm_up())
        gc.freeze()
        gc.disable()  # A victim is too short-lived to gain from a collection.

    def __call__(self, folder, key, is_streamed, has_session=True, approver=lambda _: True):
        with Runtime(folder / "state") as runtime:
            agent = office(self.url, folder, runtime, approver=approver)
            asyncio.run(handle(agent, folder, key, is_streamed, has_session))


@pytest.fixture(scope="module")
def killing(processes):
    with scripted(**SCRIPTS) as server, victims(processes, Victim(server.url)) as run:
        until(lambda: len(server.received) == 4)
        yield server, run


def die(_):
    os.kill(os.getpid(), signal.SIGKILL)


def test_a_kill_at_any_point_repeats_no_stored_call_and_no_unsafe_tool(killing, durable, tmp_path):
    """Streamed and whole runs take turns, and so do a caller and `recover`."""

    def restore(key, session_id):
        return {"session": SQLiteSession(session_id, tmp_path / "chats.db")}

    outcomes = Counter()
    server, run = killing
    for point in itertools.count(1):
        key, is_streamed = f"case-{point}", point % 2 == 0
        server.received.clear()
        if not run(point, tmp_path, key, is_streamed):
            break
        until_ownerless(durable)
        stored = durable.get(key).usage.steps
        before = len(server.received)
        agent = office(server.url, tmp_path, durable, approver=lambda _: True, restore=restore)
        if point % 4 < 2:
            assert [one.result().ok for one in agent.recover(key)] == [True]
        result = asyncio.run(handle(agent, tmp_path, key, is_streamed))

        assert len(server.received) - before == 5 - stored, point
        is_known = result.final_output.endswith("seen moved | clerk: paid 5")
        assert is_known or "seen moved | clerk: The outcome is unknown" in result.final_output
        paid = list(Deeds(tmp_path)).count(key)
        assert paid == 1 if is_known else paid <= 1
        assert result.context_wrapper.context.notes == ["moved", "paid"][: 1 + is_known]
        history = asyncio.run(SQLiteSession(key, tmp_path / "chats.db").get_items())
        assert history == result.to_input_list(), point
        outcomes[is_known] += 1
    assert outcomes[True] > 30 and outcomes[False] >= 2


def spend(folder, url, budget):
    with Runtime(folder) as runtime:
        model = OpenAI("m", base_url=url, api_key="none")
        agent = agentgpu.Agent(model, instructions="one", limits=Limits(shared=budget), runtime=runtime)
        while agent.run("go").ok:
            pass


def test_a_budget_that_a_plain_agent_in_another_process_shares_holds(processes, durable):
    budget = Budget("team", tokens=13 * 40, reserve=13)

    async def main(agent):
        ours = 0
        with pytest.raises(LimitExceededError) as raised:
            while True:
                await agent.run("go")
                if (ours := ours + 1) == 1:
                    other.start()
                    await asyncio.to_thread(until, lambda: len(server.received) > 1)
        assert raised.value.result.ending == "out_of_budget"
        return ours

    with scripted(Chat, one=["hi"]) as server:
        other = processes.Process(target=spend, args=(os.path.dirname(durable.socket), server.url, budget))
        ours = asyncio.run(main(Durable(server.agent("one"), limits=Limits(shared=budget), runtime=durable)))
        other.join()
        assert other.exitcode == 0 and 0 < ours < len(server.received) == 40
    assert durable.balance(budget).spent == 13 * 40


def test_serve_unloads_a_run_that_waits_and_any_process_can_approve_it(
    killing, durable, workers, tmp_path, in_a_hurry
):
    server, run = killing
    server.received.clear()
    assert run(0, tmp_path, "k", False, False, die)
    worker = workers()
    agent, loads = office(server.url, tmp_path, worker), []
    agent.agent.instructions = lambda _, __: loads.append(1) or "front"
    with worker.serve([agent]):
        until(lambda: loads)
        until_ownerless(durable)
        (approval,) = durable.approvals("k")
        assert (approval.tool, approval.arguments) == ("pay", {"euros": 5})
        approval.approve(arguments={"euros": 2})
        until(lambda: durable.get("k").ending)
    assert len(loads) == 2 and len(server.received) == 5
    assert durable.get("k").text.endswith('approving: {"euros": 2}\npaid 2')


def test_a_run_whose_session_cannot_be_built_again_is_left_for_its_caller(killing, durable, tmp_path):
    server, run = killing
    assert run(0, tmp_path, "k", False, True, die)
    until_ownerless(durable)
    agent = office(server.url, tmp_path, durable, approver=lambda _: True)
    with pytest.raises(RunError, match=r"`session` could not be stored.*`restore`"):
        agent.recover()[0].result()
    until_ownerless(durable)
    assert asyncio.run(handle(agent, tmp_path, "k", False)).final_output.endswith("paid 5")


def test_stored_runs_go_on_in_every_later_release(tmp_path):
    with tarfile.open(Path(counter.__file__).with_name("counter-3.tar.xz")) as archive:
        archive.extractall(tmp_path, filter="data")
    deeds = []
    with Runtime(tmp_path / "state") as runtime:
        done, killed = (counter.call(counter.make(runtime, deeds.append), key) for key in ("done", "killed"))
    assert deeds == ["answer clerk"]
    assert done.final_output == "{'stamps': {7}} | paid" and "| The outcome is unknown" in killed.final_output
    for result in done, killed:
        assert result.context_wrapper.context.notes == [
            "check",
            "move",
            "brief",
            "ask",
            "stamp",
            "brief",
            "hook",
        ]
