"""`Runtime.watch`: the same numbered steps in every process, and text that is never garbled."""

import asyncio
import os
import queue
import random
import signal
import threading
import time
from contextlib import aclosing, closing, suppress
from dataclasses import replace
from functools import partial

import pytest
from agentgpu import (
    Agent,
    Approval,
    ClosedError,
    Ending,
    FullError,
    InvalidError,
    Limits,
    MemoryStore,
    ModelError,
    Reply,
    Result,
    Retry,
    RunError,
    Runtime,
    TextDelta,
    ToolCall,
    ToolResult,
    TryAgainError,
    UserMessage,
    tool,
)
from agentgpu._link import relay
from agentgpu._storage import records
from agentgpu._watch.timeline import Timeline
from scripted import PATIENCE_S, Script, calls, echo, kill_daemon, sessions, until

RACES = int(os.environ.get("AGENTGPU_WATCH_RACES", "100"))
QUICK = Limits(backoff=0.001)


class Reader:
    """Reads a watch on a thread, as a page would. A step that never comes fails the test."""

    def __init__(self, runtime, key, **options):
        self.stored, self.draft, self.live = [], "", []
        self.number = options.get("after", 0)
        self._queue = queue.Queue()
        threading.Thread(target=self._read, args=[runtime.watch(key, **options)], daemon=True).start()

    def until(self, kind=None):
        """Returns the next step of that kind. Without one, it reads to the end."""
        while (item := self._queue.get(timeout=PATIENCE_S)) is not None:
            if isinstance(item, Exception):
                raise item
            self._show(*item)
            if kind and isinstance(item[1], kind):
                return item[1]
        assert kind is None
        return self.stored

    def until_text(self, text):
        while self.draft != text:
            self.until(TextDelta | Retry)

    def _show(self, number, step):
        if isinstance(step, TextDelta | Retry | Approval):
            self.live.append(step)
        else:
            self.number += 1
            self.stored.append(step)
        assert number == self.number
        if isinstance(step, TextDelta):
            self.draft += step.text
        elif isinstance(step, Retry | Reply | Result):
            assert not isinstance(step, Reply) or self.draft in ("", step.text)
            self.draft = ""

    def _read(self, steps):
        try:
            for item in steps:
                self._queue.put(item)
        except Exception as error:
            self._queue.put(error)
        self._queue.put(None)


class Typist:
    """A model that does as it is told: it writes each text, and returns a reply or raises an error."""

    def __init__(self):
        self.orders = queue.Queue()
        self.do = self.orders.put

    def __call__(self, request):
        while isinstance(order := self.orders.get(timeout=PATIENCE_S), str):
            request.emit(order)
        if isinstance(order, Exception):
            raise order
        return order


def everything(runtime, key, **options):
    return Reader(runtime, key, **options).until()


def test_the_steps_are_the_messages_and_the_result_from_any_number_on(any_runtime, request):
    key = request.node.name
    early = Reader(any_runtime, key)
    agent = Agent(
        Script(calls("echo", "echo", "missing"), calls("echo", n=1), "done"), [echo], runtime=any_runtime
    )
    result = agent.run("go", key=key, history=[UserMessage("earlier")], labels={"a": "b"})
    steps = [*result.messages, result]
    assert early.until() == steps and len(steps) == 10
    for after in range(len(steps) + 2):
        assert everything(any_runtime, key, after=after) == steps[after:]


def test_a_watcher_gets_each_step_while_the_run_is_held_up(any_runtime, request):
    key, model, gate = request.node.name, Typist(), threading.Event()

    def slow():
        assert gate.wait(PATIENCE_S)

    run = Agent(model, [echo, slow], runtime=any_runtime).start("go", key=key)
    reader = Reader(any_runtime, key)
    assert reader.until(UserMessage).text == "go"
    model.do(calls("echo", "slow"))
    assert reader.until(ToolResult).call.name == "echo"
    assert run.send("and this")
    gate.set()
    assert reader.until(UserMessage).text == "and this"
    model.do(Reply("done"))
    assert reader.until() == [*run.result().messages, run.result()]


def test_a_failed_attempt_of_a_tool_gets_no_number(durable):
    attempts, gate = [], threading.Event()

    def flaky():
        attempts.append(1)
        if len(attempts) == 1:
            raise TryAgainError("not yet")
        assert gate.wait(PATIENCE_S)
        return "at last"

    def broken():
        raise ValueError("for good")

    agent = Agent(Script(calls("broken", "flaky"), "done"), [broken, flaky], limits=QUICK, runtime=durable)
    run = agent.start("go", key="k")
    until(lambda: len(attempts) == 2)
    reader = Reader(durable, "k")
    assert reader.until(ToolResult).outcome == "failed"
    assert b"not yet" in durable.store.read("k", records.result_name(1, 1))
    gate.set()
    assert reader.until(ToolResult).text == "at last"
    assert reader.until() == [*run.result().messages, run.result()]


def test_a_stored_reply_that_the_daemon_has_not_accepted_gets_no_number(durable):
    model = Typist()
    run = Agent(model, runtime=durable).start("go", key="k")
    until(lambda: sessions(durable, "tool_loop"))
    late = records.from_reply(Reply("too late")) | {"id": "x", "seen": 0}
    durable.store.write([("k", records.reply_name(1), records.encode(late))], (), ())
    reader = Reader(durable, "k")
    reader.until(UserMessage)
    model.do(Reply("in time"))
    assert reader.until() == [*run.result().messages, run.result()]


def test_a_waiting_approval_is_shown_to_each_watcher_even_a_sub_agents(any_runtime, request):
    key = request.node.name
    refund = tool(needs_approval=True, name="refund")(echo)
    clerk = Agent(Script(calls("refund", n=2), "paid"), [refund], name="clerk")
    model = Script(
        Reply(tool_calls=[*calls("refund", n=1).tool_calls, *calls("clerk", task="pay").tool_calls]), "done"
    )
    early = Reader(any_runtime, key)
    run = Agent(model, [refund, clerk], runtime=any_runtime).start("go", key=key)
    asked = sorted([early.until(Approval), early.until(Approval)], key=lambda one: one.arguments["n"])
    assert asked == any_runtime.approvals(key)
    assert asked[0].approve()
    late = Reader(any_runtime, key, after=2)
    assert late.until(Approval) == asked[1] and asked[1].deny()
    assert late.until() == early.until()[2:] == [*run.result().messages[2:], run.result()]
    assert len(early.live) == 2 and len(late.live) == 1


def test_a_chat_is_watched_through_its_turns_until_it_is_closed(any_runtime, request):
    key, model = request.node.name, Typist()
    chat = Agent(model, [echo], runtime=any_runtime).chat(key=key, deltas=True)
    reader = Reader(any_runtime, key, deltas=True, wait=None)
    for order in calls("echo"), "o", "ne", Reply("one"), ValueError("broken"), Reply("three"):
        model.do(order)
    first = chat.say("1")
    assert reader.until(Result) == first
    assert chat.say("2").ending == reader.until(Result).ending == Ending.FAILED
    assert any_runtime.send(key, "between")
    last = chat.say("3")
    chat.close()
    assert [step for step in reader.until() if not isinstance(step, Result)] == list(last.messages)
    assert reader.stored[-1] == last and everything(any_runtime, key) == reader.stored


def test_a_turn_that_never_began_keeps_its_numbers(durable):
    chat = Agent(Script("one", "two"), runtime=durable).chat(key="k")
    chat.say("1")
    by = records.decode(durable.store.read("k", "end 1"))["by"]
    durable.store.add("k", "turn 2", records.encode({"after": by, "messages": 0, "text": "lost"}))
    reader = Reader(durable, "k", after=3)
    assert reader.until(UserMessage).text == "lost"
    durable.store.add("k", "end 2", records.VOID)
    last = chat.say("2")
    chat.close()
    assert reader.until()[1].ending == Ending.FAILED and reader.stored[2:] == [*last.messages[2:], last]
    assert everything(durable, "k", after=3) == reader.stored


def test_text_is_whole_for_those_who_join_late_reconnect_or_see_a_failure(any_runtime, request):
    key, model = request.node.name, Typist()
    run = Agent(model, limits=QUICK, runtime=any_runtime).start("go", key=key, deltas=True)
    model.do("Hel")
    assert next(iter(run)) == TextDelta("Hel")
    reader, plain = Reader(any_runtime, key, deltas=True), Reader(any_runtime, key)
    reader.until_text("Hel")
    model.do("p \ud83d")
    reader.until_text("Help \ud83d")

    again = Reader(any_runtime, key, deltas=True, after=1)
    again.draft = "Hel"
    again.until_text("Help \ud83d")
    model.do(ModelError("overloaded"))
    assert reader.until(Retry) == Retry(None, "overloaded")
    model.do("Hi " * 10_000)
    for one in reader, again:
        one.until_text("Hi " * 10_000)
    model.do(Reply("Hi " * 10_000 + "there"))
    assert reader.until() == plain.until() == [*run.result().messages, run.result()]
    assert reader.live[-1] == TextDelta("there") and not plain.live


def test_a_reader_that_has_stopped_holds_up_no_run(tmp_path, processes):
    def model(request):
        assert gate.wait(PATIENCE_S)
        for _ in range(4000):
            request.emit("x" * 1000)
        return "x" * 4_000_000

    gate, heard = threading.Event(), processes.Queue()
    with Runtime(tmp_path) as runtime:
        run = Agent(model, runtime=runtime).start("go", key="k", deltas=True)
        watcher = processes.Process(target=watch_elsewhere, args=[tmp_path, heard])
        watcher.start()
        assert heard.get(timeout=PATIENCE_S) == "watching"
        os.kill(watcher.pid, signal.SIGSTOP)
        try:
            gate.set()
            result = run.result(PATIENCE_S)
        finally:
            os.kill(watcher.pid, signal.SIGCONT)
        assert heard.get(timeout=PATIENCE_S) == [*result.messages, result]
        watcher.join()


def watch_elsewhere(folder, heard):
    with Runtime(folder) as runtime:
        reader = Reader(runtime, "k", deltas=True)
        reader.until(UserMessage)
        heard.put("watching")
        heard.put(reader.until())


def write_and_hang(folder):
    def model(request):
        if len(request.messages) == 1:
            return calls("echo")
        request.emit("the first ")
        return threading.Event().wait()

    Agent(model, [echo], name="a", runtime=Runtime(folder)).run("go", key="k", deltas=True)


def test_a_watch_goes_on_through_a_crash_and_a_restart_of_the_daemon(tmp_path, processes):
    with Runtime(tmp_path) as runtime:
        reader, model = Reader(runtime, "k", deltas=True, wait=None), Typist()
        victim = processes.Process(target=write_and_hang, args=[tmp_path])
        victim.start()
        reader.until_text("the first ")
        victim.kill()
        victim.join()
        (run,) = until(Agent(model, [echo], name="a", runtime=runtime).recover)
        model.do("the second ")
        reader.until_text("the second ")
        kill_daemon(runtime.socket)
        model.do("try")
        reader.until_text("the second try")
        model.do(Reply("the second try"))
        assert reader.until() == [*run.result().messages, run.result()]


@pytest.mark.filterwarnings("ignore:This process.*is multi-threaded")
def test_a_forked_child_watches_for_itself(durable):
    model = Typist()
    run = Agent(model, runtime=durable).start("go", key="k")
    steps = durable.watch("k")
    next(steps)
    reading, writing = os.pipe()
    if (child := os.fork()) == 0:
        try:
            with pytest.raises(ClosedError):
                next(steps)
            reader = Reader(durable, "k")
            reader.until(UserMessage)
            os.write(writing, b"!")
            os._exit(0 if reader.until(Result).text == "done" else 1)
        finally:
            os._exit(2)
    os.close(writing)
    assert os.read(reading, 1) == b"!"
    os.close(reading)
    model.do(Reply("done"))
    assert [step for _, step in steps] == [run.result().messages[-1], run.result()]
    assert os.waitpid(child, 0)[1] == 0


def test_watchers_that_race_with_the_start_and_the_end_miss_nothing(any_runtime, request):
    async def one(agent, number):
        async def run():
            await asyncio.sleep(number % 7 / 1000)
            return await agent.arun("go", key=key, deltas=True)

        key = f"{request.node.name}{number}"
        task = asyncio.create_task(run())
        await asyncio.sleep(number % 11 / 1000)
        steps = [step async for _, step in any_runtime.awatch(key, wait=None)]
        assert steps == [*(await task).messages, await task]

    async def main():
        agent = Agent(Script(calls("echo", "echo"), "done"), [echo], runtime=any_runtime)
        async with asyncio.timeout(PATIENCE_S):
            await asyncio.gather(*(one(agent, number) for number in range(300)))

    asyncio.run(main())
    until(lambda: not any_runtime._executor.watches._topics)


def test_readers_that_keep_reconnecting_agree_with_runs_in_which_everything_races(durable):
    chance = random.Random(1)

    async def pause(seconds=0.01):
        await asyncio.sleep(chance.random() * seconds)

    @tool(safe_to_repeat=True, timeout=0.02)
    async def flaky(n: float):
        await pause(0.025)
        if chance.random() < 0.5:
            raise ValueError(chance.random())

    async def model(request):
        letter = chance.choice("abcdefgh")
        for _ in range(3):
            request.emit(letter)
            await pause()
        if chance.random() < 0.2:
            raise ModelError("overloaded")
        asked = [ToolCall("flaky", {"n": chance.random()}) for _ in range(chance.randrange(3))]
        return Reply(letter * 4, asked or ())

    async def read(key):
        steps, draft = [], ""
        while not (steps and isinstance(steps[-1], Result)):
            async with aclosing(durable.awatch(key, after=len(steps), deltas=True, wait=None)) as watch:
                async for number, step in watch:
                    steps += [step] * (not isinstance(step, TextDelta | Retry))
                    assert number == len(steps)
                    if isinstance(step, TextDelta):
                        draft += step.text
                        assert len(set(draft)) == 1 and len(draft) <= 4
                    elif isinstance(step, Retry | Reply | Result):
                        draft = ""
                    if chance.random() < 0.2:
                        break
        return steps

    async def one(agent, key):
        async with at_once:
            readers = asyncio.gather(read(key), read(key))
            run = agent.start("go", key=key, deltas=True)
            for disturb in chance.sample([run.cancel, partial(durable.send, key, "more"), int, int], 2):
                await pause(0.1)
                await asyncio.to_thread(disturb)
            result = replace(await run, error=None)
            assert await readers == [[*result.messages, result]] * 2

    async def main():
        agent = Agent(model, [flaky], limits=Limits(backoff=0.001, model_timeout=0.025), runtime=durable)
        async with asyncio.timeout(PATIENCE_S + RACES):
            await asyncio.gather(*(one(agent, str(number)) for number in range(RACES)))

    at_once = asyncio.Semaphore(20)
    asyncio.run(main())


def test_a_blocking_watch_refuses_to_hold_up_the_run_that_it_waits_for(runtime):
    async def main():
        run = Agent(Script("done"), runtime=runtime).start("go", key="on this loop")
        with pytest.raises(RunError, match="awatch"):
            list(runtime.watch("on this loop"))
        result = await run
        assert list(runtime.watch("on this loop", after=2)) == [(3, result)]

    asyncio.run(main())


def test_a_run_that_ends_before_its_loop_has_heard_of_the_watcher_is_announced(runtime, monkeypatch):
    monkeypatch.setattr("agentgpu._link.announcer.Announcer._register", lambda self: None)

    async def model(request):
        readers.append(Reader(runtime, "unheard"))
        readers[0].until(UserMessage)
        return "done"

    async def main():
        await agent.arun("go", key="unheard")
        assert readers[0].until(Result).ok

    readers, agent = [], Agent(model, runtime=runtime)
    asyncio.run(main())


def test_an_unwatched_run_sends_nothing_and_a_quiet_one_is_not_looked_at(durable, monkeypatch):
    def spy(owner, name, seen):
        plain = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *given: (seen.append(given), plain(*given))[1])

    agent, model, sent, looks = (
        Agent(Script(calls("echo"), "done"), [echo], runtime=durable),
        Typist(),
        [],
        [],
    )
    agent.run("go", key="first")
    run = Agent(model, runtime=durable).start("go", key="quiet")
    reader = Reader(durable, "quiet")
    reader.until(UserMessage)
    until(lambda: any(link.announcer._outlets for link, _ in durable._executor._links.values()))
    spy(Timeline, "catch_up", looks)
    agent.run("go", key="second")
    spy(relay.RelayConnection, "add", sent)
    agent.run("go", key="unwatched", deltas=True)
    time.sleep(0.3)
    assert not sent and len(looks) <= 1
    model.do(Reply("done"))
    assert reader.until(Result) == run.result() and sent and looks


def test_what_ends_a_watch_with_an_error(tmp_path):
    with Runtime(tmp_path) as runtime:
        agent = Agent(Script("hello"), runtime=runtime)
        for options in {"wait": 0.01}, {"after": 1, "wait": None}:
            with pytest.raises(RunError, match="no run with the key 'none'"):
                everything(runtime, "none", **options)
        for key, options in ("k", {"after": -1}), ("k", {"after": "3"}), ("k", {"wait": "long"}), ("", {}):
            with pytest.raises(InvalidError):
                runtime.watch(key, **options)
        with pytest.raises(InvalidError, match="start it with `key=`"):
            runtime.watch(agent.start("go").key)

        agent.chat(key="k").say("1")
        reader = Reader(runtime, "k")
        reader.until(Result)
        runtime.forget("k")
        with pytest.raises(RunError, match="forgotten"):
            reader.until()

        agent.chat(key="k").say("anew")
        reader = Reader(runtime, "k")
        assert reader.until(UserMessage).text == "anew"
    with pytest.raises(ClosedError):
        reader.until()
    with pytest.raises(ClosedError):
        next(runtime.watch("k"))


def test_a_damaged_run_fails_only_its_own_watchers():
    with Runtime(store=MemoryStore()) as runtime:
        agent = Agent(Script("hello"), runtime=runtime)
        agent.run("go", key="damaged")
        runtime.store.write([("damaged", "reply 1", b"[]")], (), ())
        reader = Reader(runtime, "fine")
        with pytest.raises(Exception, match="is damaged"):
            everything(runtime, "damaged")
        assert agent.run("go", key="fine") == reader.until(Result)


def test_the_relay_refuses_watches_past_its_limit_and_frees_those_of_a_client_that_leaves():
    with Runtime() as runtime:
        Agent(Script("hello"), runtime=runtime).run("go", key="k")
        with closing(relay.RelayConnection(runtime.socket, is_announcer=False)) as crowd:
            for number in range(65_536):
                crowd.add(relay.WATCH, str(number))
            until(lambda: crowd.flush() or (relay.WATCH, "65535", b"") in crowd.receive())
            with pytest.raises(FullError):
                everything(runtime, "k")

        def has_room():
            with suppress(FullError):
                return everything(runtime, "k")

        assert until(has_room)[-1].ok
