"""The adapter for Pydantic AI across processes: kills, takeovers and shared budgets."""

import asyncio
import datetime
import itertools
import subprocess
import sys
import tarfile
import threading
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

import agentgpu
import pydantic
import pytest
from agentgpu import Budget, Ending, Limits, RunError, Runtime
from agentgpu.integrations.pydantic_ai import Durable, LimitError, _models
from fixtures import library
from frameworks import Deeds, provider, until_ownerless, victims
from plain_spender import spend_as_a_plain_agent
from pydantic_ai import Agent, BinaryContent, RunContext, UsageLimits
from pydantic_ai.messages import ModelRequest, ModelResponse, TextPart, UserPromptPart
from pydantic_site import Site, Wire, drain, model_at, pay, prompt_of, scripts, turn_of, waiting
from scripted import PATIENCE_S, until
from serving import is_unloaded

REFUNDS = scripts(
    go=[[("mail", {}), ("research", {})], [("refund", {})], "{}"],
    help=[[("fetch", {})], "{}"],
)


@dataclass
class Case:
    notes: list[str] = field(default_factory=list)


def refunds(runtime, url, deeds):
    helper, agent = Agent(model := model_at(url)), Agent(model, deps_type=Case)

    @helper.tool_plain
    async def fetch():
        deeds.add("fetch")
        return "fetched"

    durable_helper = Durable(helper, name="helper", runtime=runtime)

    @agent.tool
    async def mail(ctx: RunContext[Case]):
        deeds.add("mail")
        ctx.deps.notes.append("mailed")
        return "mailed"

    @agent.tool
    async def research(ctx: RunContext[Case]):
        return (await durable_helper.run("help", usage=ctx.usage)).output

    @agent.tool(requires_approval=True)
    async def refund(ctx: RunContext[Case]):
        deeds.add("refund")
        return f"refunded after {ctx.usage.requests} requests and {ctx.deps.notes}"

    tools = {"research": {"safe_to_repeat": True}}
    return Durable(agent, name="refunds", runtime=runtime, tools=tools, approver=lambda _: True)


@dataclass
class Victim:
    url: str

    def __setstate__(self, state):
        """In the process that the victims fork from. Each would otherwise build the libraries' schemas."""
        self.url = state["url"]
        agent = Agent(model_at(self.url))

        @agent.tool_plain
        async def fetch():
            return "warm"

        asyncio.run(agent.run("help")).all_messages_json()
        _models._responses()

    def __call__(self, state, folder, key):
        with Runtime(state) as runtime:
            refunds(runtime, self.url, Deeds(folder)).run_sync("go", deps=Case(), key=key)


def test_a_kill_at_any_point_repeats_no_stored_reply_and_no_unsafe_tool(durable, processes, tmp_path):
    unknowns = 0
    with provider(Wire, REFUNDS) as server, victims(processes, Victim(server.url)) as run:
        until(lambda: len(server.received) == 2)
        for point in itertools.count(1):
            (folder := tmp_path / str(point)).mkdir()
            server.received.clear()
            if not run(point, tmp_path / "state", folder, key := f"k{point}"):
                break
            until_ownerless(durable)
            sent, stored = len(server.received), durable.get(key).usage.steps
            (recovered,) = refunds(durable, server.url, deeds := Deeds(folder)).recover()
            result = recovered.result(PATIENCE_S)

            assert result.ok, (point, result)
            asked = [(prompt_of(one.body), turn_of(one.body)) for one in server.received]
            assert not {("go", turn) for turn in range(stored)} & set(asked[sent:])
            # Only the request that was under way may be sent again.
            assert len(set(asked)) == 5 and set(asked[:sent]) & set(asked[sent:]) <= set(
                asked[sent - 1 : sent]
            )
            assert set(Counter(deeds).values()) == {1}
            notes = ["mailed"] if result.output.startswith("mailed") else []
            told = "mailed", "fetched", f"refunded after 4 requests and {notes}"
            for deed, words, part in zip(
                ("mail", "fetch", "refund"), told, result.output.split(" | "), strict=True
            ):
                assert (part == words and deed in deeds) or "outcome is unknown" in part, (
                    point,
                    result.output,
                )
            unknowns += "unknown" in result.output
    assert point > 30 and 0 < unknowns < point / 2


def test_a_budget_holds_with_a_plain_agent_in_another_process(durable, processes, tmp_path):
    budget, started, both = (
        Budget("team", tokens=13 * 12, reserve=13),
        processes.Event(),
        threading.Barrier(2),
    )

    def respond(body):
        if not turn_of(body):
            both.wait(PATIENCE_S)
        return Wire.reply(
            calls=[
                (
                    "c",
                    "tick" if prompt_of(body) == "plain" else "pay",
                    {"n": turn_of(body), "euros": turn_of(body)},
                )
            ]
        )

    with provider(Wire, respond) as server:
        other = processes.Process(
            target=spend_as_a_plain_agent, args=(tmp_path / "state", server.url, budget, started)
        )
        other.start()
        assert started.wait(PATIENCE_S)
        agent = Agent(model_at(server.url))
        agent.tool_plain(name="pay")(lambda n, euros: n)
        with pytest.raises(LimitError) as raised:
            Durable(agent, name="a", runtime=durable, limits=Limits(shared=budget)).run_sync("go")
        other.join(PATIENCE_S)
    assert (raised.value.result.ending, other.exitcode, len(server.received)) == (Ending.OUT_OF_BUDGET, 0, 12)


@pytest.fixture
def site(durable):
    with provider(Wire, None) as server:
        yield Site(server, durable)


def leave_waiting(site, runtime, agent, **arguments):
    """Starts a run, and stops waiting for it once it asks for approval."""

    async def main():
        running = asyncio.ensure_future(agent.run(**{"user_prompt": "go"} | arguments, key=site.key))
        await asyncio.to_thread(waiting, runtime, site.key)
        running.cancel()
        await asyncio.wait([running])
        del running
        await asyncio.to_thread(until, lambda: is_unloaded(runtime, site.key))

    async def served():
        async with runtime.serve([agent]):
            await main()

    asyncio.run(served())


GATED = {"pay": {"needs_approval": True}}


class Receipt(pydantic.BaseModel):
    day: datetime.date


def test_a_run_that_waits_is_unloaded_and_another_worker_has_all_its_arguments(site, workers, in_a_hurry):
    site.says("unused", pay(1), [("final_result", {"day": "2020-02-02"})])
    arguments = {
        "user_prompt": ["this", BinaryContent(b"\xff\xfe", media_type="image/png")],
        "message_history": [ModelRequest([UserPromptPart("go")]), ModelResponse([TextPart("What?")])],
        "instructions": "Be brief.",
        "model_settings": {"temperature": 0.25},
        "usage_limits": UsageLimits(request_limit=7),
        "output_type": Receipt,
        "deps": Case(["old"]),
    }

    def make(runtime):
        site.model = model_at(site.server.url)
        agent = site.agent(deps_type=Case)
        agent.instructions(lambda ctx: f"{ctx.deps} {ctx.usage_limits.request_limit} {ctx.run_id}")
        return site.durable(agent, runtime=runtime, tools=GATED)

    leave_waiting(site, first := workers(), make(first), **arguments)
    with site.runtime.serve([make(site.runtime)]):
        assert waiting(site.runtime, site.key)[0].approve()
        until(lambda: site.runtime.get(site.key).ending)
    before, after = (one.body for one in site.server.received)
    assert after | {"messages": after["messages"][:-2]} == before
    assert make(site.runtime).run_sync(**arguments, key=site.key).output == Receipt(
        day=datetime.date(2020, 2, 2)
    )
    assert (site.requests, site.deeds) == (2, [1])


class Connection:
    def __init__(self, tenant):
        self.tenant, self.lock, self.uses = tenant, threading.Lock(), 0


def test_a_worker_builds_deps_from_the_labels_and_one_that_cant_leaves_the_run(site, workers, in_a_hurry):
    site.says([("use", {})], pay(1), [("use", {})], "{}")

    def make(runtime, **options):
        site.model = model_at(site.server.url)
        agent = site.agent(deps_type=Connection)

        @agent.tool
        def use(ctx: RunContext[Connection]):
            ctx.deps.uses += 1
            return f"{ctx.deps.tenant} {ctx.deps.uses}"

        return site.durable(agent, runtime=runtime, tools=GATED, **options)

    async def connect(labels):
        return Connection(labels["tenant"])

    first = workers()
    leave_waiting(site, first, make(first, deps=connect), deps=Connection("acme"), labels={"tenant": "acme"})
    assert waiting(site.runtime, site.key)[0].approve()
    with pytest.raises(RunError, match="no `deps` function"):
        until(make(workers()).recover)[0].result(PATIENCE_S)
    until_ownerless(site.runtime)
    result = until(make(site.runtime, deps=connect).recover)[0].result(PATIENCE_S)
    assert result.output == "acme 1 | paid 1 to Ann | acme 2"


@pytest.mark.parametrize("method", ["run_stream", "iter"])
def test_a_run_in_a_block_is_finished_by_another_worker(site, workers, method):
    site.says(pay(1), "{}")

    async def main(runtime):
        running = asyncio.ensure_future(
            drain(site.durable(runtime=runtime, tools=GATED), method, key=site.key)
        )
        await asyncio.to_thread(waiting, runtime, site.key)
        await runtime.aclose(0)
        with pytest.raises(agentgpu.ClosedError):
            await running

    asyncio.run(main(workers()))
    site.model = model_at(site.server.url)
    assert waiting(site.runtime, site.key)[0].approve()
    assert until(site.durable(tools=GATED).recover)[0].result(PATIENCE_S).output == "paid 1 to Ann"
    assert (site.requests, site.deeds) == (2, [1])


def test_a_replay_leaves_alone_what_others_have_changed_since(site):
    site.says([("count", {})], "counted")
    shared = {"visits": 0}

    def count(ctx: RunContext[dict]):
        ctx.deps["visits"] += 1

    agent = site.durable(Agent(site.model, tools=[count]), deps=lambda _: shared)
    for key in "a", "b", "a":
        agent.run_sync("go", deps=shared, key=key)
    assert shared == {"visits": 2}


class Client:
    def __init__(self):
        self._connection, self._is_connected = None, False

    def connect(self):
        self._connection, self._is_connected = threading.Lock(), True


def test_a_replay_does_not_make_a_new_client_look_connected(site):
    site.says([("query", {})], "done")
    agent = Agent(site.model)
    agent.tool(name="query")(lambda ctx: ctx.deps.connect())
    clients = [Client(), Client()]
    for client in clients:
        site.durable(agent, deps=lambda _: Client()).run_sync("go", deps=client, key=site.key)
    assert [one._is_connected for one in clients] == [True, False]


def test_deps_with_a_set_are_the_same_arguments_in_any_order(site):
    site.says("done")
    one, other = ({"ids": set(numbers)} for numbers in ([0, 8, 16], [16, 8, 0]))
    assert list(one["ids"]) != list(other["ids"])
    agent = site.durable(Agent(site.model, deps_type=dict[str, set[int]]))
    assert [agent.run_sync("go", deps=deps, key=site.key).output for deps in (one, other)] == ["done"] * 2
    assert site.requests == 1


def test_stored_runs_go_on_in_every_later_release(tmp_path):
    with tarfile.open(Path(library.__file__).with_name("library-3.tar.xz")) as archive:
        archive.extractall(tmp_path, filter="data")
    deeds, card = [], library.Card()
    with Runtime(tmp_path / "state") as runtime:
        agent = library.make(runtime, deeds.append)
        done = agent.run_sync("A book.", deps=card, key="done")
        assert (deeds, card) == ([], library.Card(4, [library.Book(due=datetime.date(2027, 5, 1))]))
        (recovered,) = agent.recover()
        assert recovered.result(PATIENCE_S).output == done.output
    assert done.output == "due=datetime.date(20 | taken | Superb. | Superb. | Superb. 3 2027"
    assert deeds == ["lend", "turn 3"]


def test_the_example(tmp_path):
    example = Path(__file__).parents[2] / "examples" / "python" / "pydantic_ai_agent.py"
    done = subprocess.run(
        [sys.executable, example], capture_output=True, text=True, timeout=120, cwd=tmp_path, check=False
    )
    assert (done.returncode, done.stderr) == (0, "")
    assert done.stdout.splitlines() == [
        "approving refund {'euros': 49.9, 'order': 17}",
        "paying 49.90 euros to Ann",
        *["Receipt(order=17, euros=49.9)"] * 2,
    ]
