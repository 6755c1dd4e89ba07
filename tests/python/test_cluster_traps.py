"""Ways in which a cluster on PostgreSQL is easy to get wrong."""

import asyncio
import signal
import threading
from collections import Counter
from contextlib import ExitStack, suppress

import pytest
from agentgpu import Agent, Client, ClosedError, Runtime
from agentgpu._runs import takeovers
from clusters import LEASE_MS, Machine, Proxy, schema_of
from scripted import PATIENCE_S, until
from tally import SHARDS, TALLY, drain, one, total_of

SYNC = b"S\0\0\0\4"  # It ends a statement, and the server commits only then.


def counter(machine):
    client = Client(machine.socket)
    client.load(TALLY)
    client.open("count", "tally")
    one(client)
    return client


def add(client):
    client.event("count", "add", {"amount": 1})
    return one(client).values["total"]


@pytest.mark.parametrize("paused", ["leader", "relay"])
def test_a_machine_that_wakes_cannot_change_a_finished_run(join, paused):
    machines = [join(), join()]
    sleeper, other = machines if paused == "leader" else reversed(machines)
    is_called, may_answer, has_answered = (threading.Event() for _ in range(3))

    def slow_model(request):
        is_called.set()
        may_answer.wait(PATIENCE_S)
        has_answered.set()
        return "the stale answer"

    with Runtime(socket=sleeper.socket) as old, Runtime(socket=other.socket) as new:
        run = Agent(slow_model, name="oracle", runtime=old).start("Well?", key="question")
        assert is_called.wait(PATIENCE_S)
        sleeper.process.send_signal(signal.SIGSTOP)
        may_answer.set()
        assert has_answered.wait(PATIENCE_S)
        successor = Agent(lambda request: "the answer", name="oracle", runtime=new)
        with new.serve([successor]):
            until(lambda: new.get("question").ending)
        sleeper.process.send_signal(signal.SIGCONT)
        with suppress(ClosedError):
            assert run.result(PATIENCE_S).text == "the answer"
        assert [message.text for message in new.get("question").messages] == ["Well?", "the answer"]
        assert successor.run("Well?", key="question").text == "the answer"


@pytest.mark.parametrize("table", ["journal_writes", "store_log"])
def test_a_result_that_comes_before_a_failed_commit_is_not_trusted(join, postgres, table):
    machine, schema = join(), schema_of(join.url)
    with counter(machine) as client, Runtime(socket=machine.socket) as runtime:
        agent = Agent(lambda request: "kept", runtime=runtime)
        agent.run("Load the programs.")
        # The notice flushes the statement's result. A sequence counts even in a transaction that fails.
        postgres.sql(
            f"SET ROLE app; CREATE SEQUENCE {schema}.commits",
            f"""CREATE FUNCTION {schema}.fail_once() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
                  IF nextval('{schema}.commits') > 1 THEN RETURN NULL; END IF;
                  RAISE NOTICE 'committing';
                  PERFORM pg_sleep(0.2);
                  RAISE 'the commit has failed';
                END $$""",
            f"CREATE CONSTRAINT TRIGGER fail_once AFTER INSERT ON {schema}.{table} INITIALLY DEFERRED"
            f" FOR EACH ROW EXECUTE FUNCTION {schema}.fail_once()",
        )
        if table == "journal_writes":
            assert add(client) == 1
        else:
            assert runtime.store.add("note", "text", b"kept")
        assert "the commit has failed" in machine.log()
        successor = join()
    machine.stop(signal.SIGKILL)
    with Client(successor.socket) as client, Runtime(socket=successor.socket) as runtime:
        stored = total_of(client, "count"), runtime.store.read("note", "text")
        assert stored == ((1, None) if table == "journal_writes" else (0, b"kept"))


@pytest.mark.parametrize("statement", [b"write_journal", b"resignations * (1"], ids=["commit", "renewal"])
def test_a_leader_that_stops_inside_a_statement_does_not_block_the_takeover(join, postgres, statement):
    is_armed, has_stopped = threading.Event(), threading.Event()

    def stop_before_the_commit(data, notes):
        if has_stopped.is_set():
            ended.wait()
        if is_armed.is_set() and statement in data and data.endswith(SYNC):
            has_stopped.set()
            return data.removesuffix(SYNC)
        return data

    with ExitStack() as stack:
        stack.callback((ended := threading.Event()).set)
        proxy = stack.enter_context(Proxy(postgres.port, stop_before_the_commit))
        leader = stack.enter_context(Machine(postgres.url(schema_of(join.url), proxy.port), SHARDS))
        leader.await_leader()
        client = stack.enter_context(counter(join()))
        is_armed.set()
        client.event("count", "add", {"amount": 1})
        assert has_stopped.wait(PATIENCE_S)
        leader.process.send_signal(signal.SIGSTOP)
        assert [one(client).values["total"], add(client)] == [1, 2]


def test_commits_leave_no_row_versions_to_pile_up_under_an_old_snapshot(join, postgres):
    machine, schema = join(lease_ms=60_000), schema_of(join.url)
    versions = (
        f"SELECT array_agg(xmin::text ORDER BY ctid) FROM {schema}.{table}"
        for table in ("fences", "cluster", "journal_files")
    )
    query = " UNION ALL ".join(versions)
    with counter(machine) as client, postgres.transaction("SELECT 1"):
        before = postgres.sql(query)
        assert [add(client) for _ in range(200)] == list(range(1, 201))
        assert postgres.sql(query) == before
        assert int(postgres.sql(f"SELECT pg_relation_size('{schema}.lease')")) == 8192


def test_clients_that_are_slow_to_return_after_a_takeover_keep_their_sessions(join):
    leader, relay = join(), join()
    with ExitStack() as stack:
        clock = stack.enter_context(counter(relay))
        clients = [stack.enter_context(Client(relay.socket)) for _ in range(12)]
        for number, client in enumerate(clients):
            client.open(f"count-{number}", "tally")
            one(client)
        leader.stop(signal.SIGKILL)
        # The others make no call, and so stay away, for longer than an eviction takes.
        clock.open("timer", "tally", {"patience_ms": 3 * LEASE_MS})
        drain(clock)
        until(lambda: clock.wait(1).where(state="late"))
        assert [session.owned for session in clock.sessions() if "count" in session.key] == [True] * 13
        for number, client in enumerate(clients):
            client.event(f"count-{number}", "add", {"amount": number})
        assert [one(client).values["total"] for client in clients] == list(range(12))


def test_recover_waits_out_a_takeover_and_the_survivors_share_the_orphans(join, monkeypatch):
    for name in "_LOOK_S", "_LOOK_S_MAX":  # Each survivor looks once, so that no race decides.
        monkeypatch.setattr(takeovers, name, 3600)
    leader, *others = join(), join(), join()
    keys, finishers = [f"run-{number}" for number in range(40)], Counter()

    async def hanging_model(request):
        await asyncio.Event().wait()

    def survivor(runtime):
        async def model(request):
            finishers[runtime.socket] += 1
            return "done"

        return Agent(model, name="worker", runtime=runtime)

    with ExitStack() as stack:
        doomed, *runtimes = (stack.enter_context(Runtime(socket=one.socket)) for one in (leader, *others))
        agent, agents = Agent(hanging_model, name="worker", runtime=doomed), list(map(survivor, runtimes))
        runs = [agent.start("Work.", key=key) for key in keys]
        until(lambda: all(map(runtimes[0].get, keys)))
        leader.stop(signal.SIGKILL)
        assert Agent(hanging_model, name="idle", runtime=runtimes[0]).recover() == []
        until(lambda: [run.state for run in runtimes[0].runs()] == ["orphaned"] * len(keys))
        for runtime, its_agent, share in zip(runtimes, agents, (20, 10), strict=True):
            stack.enter_context(runtime.serve([its_agent], drain=0))
            until(lambda runtime=runtime, share=share: finishers[runtime.socket] >= share)
        assert [run.result(PATIENCE_S).text for run in agents[1].recover()] == ["done"] * 10
        until(lambda: all(runtimes[0].get(run.key).ending == "done" for run in runs))
    assert list(finishers.values()) == [20, 20]
