"""What the manual shows, across two machines. Their dates are an hour from the database's, either way."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from datetime import UTC, datetime

import pytest
from agentgpu import (
    Agent,
    Budget,
    Client,
    Ending,
    HandedOverError,
    Limits,
    Rate,
    Reply,
    RunError,
    Runtime,
    StepTimeoutError,
    TextDelta,
    Worker,
    flow,
    receive,
    sleep,
    step,
)
from clusters import Machine
from scripted import PATIENCE_S, inspect, outcomes, sessions, until
from serving import ALL_DEEDS, Shop, ended, is_unloaded, leave_orphans
from tally import SHARDS
from test_worker import JOB

HOUR_S = 3600

pytestmark = pytest.mark.usefixtures("in_a_hurry")


@pytest.fixture(scope="module")
def machines(postgres):
    """The first one leads."""
    url = postgres.url()
    with ExitStack() as stack:

        def start(ahead_s):
            # As faketime(1) does, but in the same process.
            library = "LD_PRELOAD=/usr/$LIB/faketime/libfaketimeMT.so.1"
            only_dates = "FAKETIME_DONT_FAKE_MONOTONIC=1", "FAKETIME_FORCE_MONOTONIC_FIX=0"
            prefix = "env", library, f"FAKETIME={ahead_s:+}", *only_dates
            machine = stack.enter_context(Machine(url, SHARDS, lease_ms=10_000, prefix=prefix))
            return machine.await_leader(), ahead_s

        yield [start(HOUR_S), start(-HOUR_S)]


def date_ahead_by(seconds):
    return lambda: time.clock_gettime_ns(time.CLOCK_REALTIME) + seconds * 10**9


@contextmanager
def process_on(machine, ahead_s, **options):
    """It has its machine's date while it connects."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(time, "time_ns", date_ahead_by(ahead_s))
        runtime = Runtime(socket=machine.socket, **options)
    with runtime:
        yield runtime


@pytest.fixture
def pair(machines, monkeypatch):
    """Whatever reads this process's own date later is a day off, as after a clock has been set."""
    monkeypatch.setattr("agentgpu._daemon.clock._SET_EVERY_S", HOUR_S)
    monkeypatch.setattr(time, "time_ns", date_ahead_by(24 * HOUR_S))
    with process_on(*machines[0]) as first, process_on(*machines[1]) as second:
        yield first, second


def plain(runtime, **options):
    return Agent(lambda request: f"{len(request.messages)} so far", name="plain", runtime=runtime, **options)


def is_now(date):
    return abs((date - datetime.now(UTC)).total_seconds()) < HOUR_S / 4


def test_a_run_is_approved_read_and_forgotten_from_another_machine(pair):
    there, here = pair
    shop = Shop(needs_approval=True)
    run = shop.agent(here, "here").start("?", key="refund")
    (approval,) = until(there.approvals)
    assert there.get("refund").state == "waiting" and there.send("refund", "hurry")
    assert approval.approve() and not here.deny(approval.id)
    assert outcomes(run.result(PATIENCE_S)) == ["succeeded", "succeeded"]
    assert shop.agent(there, "there").run("?", key="refund").messages == run.result().messages
    assert shop.of("here") == ALL_DEEDS and not shop.of("there")
    assert there.forget("refund") and here.get("refund") is None


def test_a_clock_follows_the_database_and_gives_spans_the_machines_time(machines, monkeypatch):
    monkeypatch.setattr("agentgpu._daemon.clock._SET_EVERY_S", 0.01)
    with process_on(*machines[0]) as runtime:
        clock = runtime._executor.clock
        # This process now has the true date, so its daemon's offset puts the database an hour behind it.
        until(lambda: time.time() - clock.date_ms() / 1000 > HOUR_S / 2)
        assert is_now(datetime.fromtimestamp(clock.local_ns(clock.date_ms()) / 1e9, UTC))


def test_a_run_is_cancelled_from_another_machine(pair):
    shop = Shop()
    with shop.holding("model"):
        run = shop.agent(pair[0], "first").start("?", key="cancelled")
        until(lambda: shop.deeds)
        assert pair[1].cancel("cancelled")
        assert run.result(PATIENCE_S).ending is Ending.CANCELLED


def test_a_chat_takes_its_turns_on_either_machine_within_one_limit_on_time(pair):
    chats = [plain(runtime, limits=Limits(time=HOUR_S / 2)).chat(key="chat") for runtime in reversed(pair)]
    assert [chats[turn % 2].say("more").text for turn in range(3)] == [f"{n} so far" for n in (1, 3, 5)]


def test_runs_are_listed_in_order_by_the_databases_date(pair):
    keys = [f"listed-{n}" for n in range(4)]
    for n, key in enumerate(keys):
        plain(pair[n % 2]).run("?", key=key, labels={"test": "order"})
    for runtime in pair:
        listed = list(runtime.runs(labels={"test": "order"}, since=time.time() - HOUR_S / 4))
        assert [one.key for one in listed] == keys[::-1]
        assert all(is_now(one.began) and is_now(one.ended) for one in listed)
    assert pair[1].forget(labels={"test": "order"}) == len(keys)


def test_retention_goes_by_the_databases_date(machines, pair):
    plain(pair[1]).run("?", key="kept")
    with process_on(*machines[0], retention=HOUR_S / 2):
        plain(pair[0]).run("?", key="later")
        assert pair[0].get("kept")
    with process_on(*machines[1], retention=0.05):
        until(lambda: not (pair[0].get("kept") or pair[0].get("later")))


def test_deltas_reach_a_watcher_on_another_machine(pair):
    seen = threading.Event()

    def model(request):
        request.emit("Hello")
        assert seen.wait(PATIENCE_S)
        return "Hello there"

    run = Agent(model, name="writer", runtime=pair[1]).start("?", key="watched", deltas=True)
    steps = []
    for _, one in pair[0].watch("watched", deltas=True):
        steps.append(one)
        if isinstance(one, TextDelta):
            seen.set()
    assert TextDelta("Hello") in steps and steps[-1].text == run.result(PATIENCE_S).text == "Hello there"


def review(runtime, deeds, timeout):
    @flow(name="review", runtime=runtime)
    def review():
        step(lambda: deeds.append("drafted"), name="draft")
        sleep(0.01)
        try:
            return receive("verdict", timeout=timeout)
        except StepTimeoutError:
            return "too late"

    return review


def leave_waiting(runtime, key, deeds, timeout):
    """Begins a review, and leaves it to another process while it waits for its signal."""
    served = review(runtime, deeds, timeout)
    with runtime.serve([served]):
        run = served.start(key=key)
        until(lambda: runtime.store.read(key, "start") and len(runtime.get(key).messages) == 3)
        until(lambda: any(one.state == "sleeping" for one in sessions(runtime, "tool_call")))
    with pytest.raises(HandedOverError):
        run.result(PATIENCE_S)


def test_a_flow_sleeps_on_one_machine_and_gets_its_signal_on_another(pair):
    deeds = []
    leave_waiting(pair[1], "review", deeds, HOUR_S / 2)
    served = review(pair[0], deeds, HOUR_S / 2)
    with pair[0].serve([served]):
        assert pair[1].signal("review", "verdict", "approved")
        until(lambda: pair[1].get("review").ending)
    assert served.run(key="review").output == "approved" and deeds == ["drafted"]


def test_a_signal_that_is_late_by_the_databases_date_does_not_count(pair):
    ahead, behind = pair
    leave_waiting(ahead, "late", [], 1.5)
    until(lambda: not any(one.state == "sleeping" for one in sessions(ahead, "tool_call")))
    assert behind.signal("late", "verdict", "approved")
    assert review(behind, [], 1.5).run(key="late").output == "too late"


def test_a_budget_is_shared_and_its_period_is_the_databases(pair):
    budget = Budget("team", tokens=30, reserve=10, per="month")
    limits, reply = Limits(shared=budget), Reply("fine", output_tokens=10)
    agents = [Agent(lambda _: reply, name="payer", limits=limits, runtime=one) for one in pair]
    endings = [agents[n % 2].run("?").ending for n in range(4)]
    assert endings == [Ending.DONE] * 3 + [Ending.OUT_OF_BUDGET]
    assert [runtime.balance(budget).spent for runtime in pair] == [30, 30]
    date_ms = inspect(pair[1], budget._key).inspection.vars["date_ms"]
    assert is_now(datetime.fromtimestamp(date_ms / 1000, UTC))


def test_a_rate_holds_for_both_machines(pair):
    shop, limits = Shop(), Limits(shared=Rate("one at a time", concurrent=1))
    with shop.holding("model"):
        runs = [shop.agent(runtime, "any").start("?", limits=limits) for runtime in pair]
        until(lambda: shop.deeds and len(sessions(pair[0], "claim")) == 2)
        until(lambda: "waiting" in {one.state for one in pair[0].runs(agent="shop", under_way=True)})
        assert shop.of("any") == ["model"]
    assert all(run.result(PATIENCE_S).ok for run in runs)


def test_a_queues_work_goes_to_a_worker_on_another_machine(pair):
    with Client(pair[0].socket) as client, ThreadPoolExecutor() as pool:
        client.load(JOB)
        worker = Worker("makers", lambda work: ("made", {"amount": work.index}), socket=pair[1].socket)
        working = pool.submit(worker.run)
        client.open("job", "job", {"parts": 5})
        try:
            done = until(lambda: next((one for one in client.wait(0.1) if one.final), None))
        finally:
            worker.stop()
        working.result(PATIENCE_S)
    assert done.values == {"sum": 10, "failures": 0}


def test_an_adapters_run_is_approved_and_replayed_on_another_machine(pair):
    from agentgpu.integrations.pydantic_ai import Durable
    from pydantic_ai import Agent as Theirs
    from pydantic_ai.models.test import TestModel

    deeds, support = [], Theirs(TestModel(custom_output_text="on its way"))

    @support.tool_plain(requires_approval=True)
    def refund(order: int) -> str:
        deeds.append(order)
        return "paid"

    there, here = (Durable(support, name="support", runtime=runtime) for runtime in pair)
    with ThreadPoolExecutor() as pool:
        first = pool.submit(here.run_sync, "Refund it.", key="adapted")
        assert until(pair[0].approvals)[0].approve()
        assert first.result(PATIENCE_S).output == "on its way"
    assert there.run_sync("Refund it.", key="adapted").output == "on its way" and len(deeds) == 1


def test_a_run_that_only_waits_goes_on_wherever_it_is_served(pair):
    shop, (new, old) = Shop(needs_approval=True), pair
    agent = shop.agent(old, "old")
    with old.serve([agent]):
        agent.start("?", key="deployed")
        until(lambda: old.approvals("deployed"))
    until(lambda: is_unloaded(old, "deployed"))
    with new.serve([shop.agent(new, "new")]):
        assert old.approvals("deployed")[0].approve()
        assert ended(new, "deployed").ok
    assert (shop.of("old"), shop.of("new")) == (ALL_DEEDS[:3], ALL_DEEDS[3:])


def test_two_machines_never_get_the_same_run(machines, pair):
    keys, asked = [f"contested-{n}" for n in range(40)], []
    leave_orphans(lambda: process_on(*machines[1]), keys[:20], name="contested")
    agents = [Agent(lambda request: asked.append(1) or "fine", name="contested", runtime=one) for one in pair]

    def contend(agent):
        for run in [*agent.recover(), *(agent.start("?", key=key) for key in keys[20:])]:
            try:
                assert run.result(PATIENCE_S).ok
            except RunError as error:
                assert "another process" in str(error)

    with pair[0].serve(agents[:1]), pair[1].serve(agents[1:]), ThreadPoolExecutor() as pool:
        list(pool.map(contend, agents))
        until(lambda: sum(one.ending is Ending.DONE for one in pair[0].runs(agent="contested")) == len(keys))
    assert len(asked) == len(keys)
