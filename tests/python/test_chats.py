"""Each turn of a chat is a thing of its own. Each runtime on a daemon stands for a process."""

import asyncio
import gc
import os
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor, wait
from contextvars import ContextVar

import pydantic
import pytest
from agentgpu import (
    Agent,
    Approval,
    Budget,
    Client,
    ClosedError,
    Ending,
    Limits,
    MemoryStore,
    ModelError,
    Reply,
    RunError,
    Runtime,
    Stranded,
    ToolResult,
    UserMessage,
    tool,
)
from agentgpu._runs import turns
from scripted import PATIENCE_S, Script, calls, counting, echo, outcomes, sessions, stored_keys, until

user = ContextVar("user", default="nobody")


async def forever(request=None):
    await asyncio.Event().wait()


def texts(messages):
    return [message.text for message in messages if isinstance(message, UserMessage)]


def caller():
    return user.get()


def parrot(request):
    return f"to {request.messages[-1].text}"


def ask_who(request):
    last = request.messages[-1]
    return Reply(last.text, input_tokens=100) if isinstance(last, ToolResult) else calls("who")


def budget_of(tenant):
    return Budget(tenant, tokens=10_000, reserve=100)


def agent_of(tenant, runtime, model=ask_who, **options):
    def who():
        return f"{tenant} as {user.get()}"

    limits = Limits(shared=budget_of(tenant))
    return Agent(model, [tool(who, **options)], name="support", limits=limits, runtime=runtime)


@pytest.fixture(params=["the daemon's store", "the user's store"])
def restart(request, serve):
    socket, store = serve(), MemoryStore() if "user" in request.param else None
    return lambda: Runtime(socket=socket, store=store)


def break_off_in_a_turn(restart):
    """The second turn of the chat "k" is the admin's, and its approved tool has yet to run."""
    with restart() as runtime, ThreadPoolExecutor() as pool:
        agent_of("admin", runtime, parrot).chat(key="k").say("one")
        turn = pool.submit(agent_of("admin", runtime, needs_approval=True).chat(key="k").say, "two")
        until(lambda: runtime.approvals("k"))
        runtime.close()
        assert isinstance(turn.exception(), ClosedError)
    with restart() as runtime:
        until(lambda: not any(one.owned for one in sessions(runtime)))
        assert runtime.approvals("k")[0].approve()


def test_a_chat_has_many_turns_each_with_its_own_steps(runtime):
    model = Script(*[counting("echo"), "answer"] * 4)
    with Agent(model, [echo], limits=Limits(steps=2), runtime=runtime).chat() as chat:
        assert chat.run is None
        for turn in range(3):
            assert chat.say(f"turn {turn}").ok
        last = asyncio.run(chat.asay("last"))
    assert texts(last.messages) == ["turn 0", "turn 1", "turn 2", "last"]
    assert (last.usage.steps, last.usage.tool_calls) == (8, 4)
    assert chat.run.result() == chat.resume() == last and tuple(chat.run) == last.messages[1:]
    with pytest.raises(RunError, match="the chat is over: it was closed"):
        chat.say("more")


def test_a_chat_outlives_an_event_loop_and_ends_at_a_limit_on_all_of_it(runtime):
    chat = Agent(Script(Reply("hi", output_tokens=6)), limits=Limits(tokens=10), runtime=runtime).chat()
    assert asyncio.run(chat.asay("one")).ok and asyncio.run(chat.asay("two")).ok
    assert chat.say("three").ending is chat.run.result().ending is Ending.OUT_OF_TOKENS
    with pytest.raises(RunError, match=r"Limits\.tokens"):
        chat.say("four")


def test_a_limit_on_time_counts_from_the_first_turn(runtime, monkeypatch):
    chat = Agent(parrot, limits=Limits(time=60), runtime=runtime).chat()
    assert chat.say("one").ok
    later_ms = runtime._executor.clock.date_ms() + 60_000
    monkeypatch.setattr(runtime._executor.clock, "date_ms", lambda: later_ms)
    assert chat.say("two").ending is Ending.OUT_OF_TIME


def test_a_turn_has_its_callers_context_agent_and_budget(restart):
    async def request(tenant):
        user.set(tenant.title())
        return (await agent_of(tenant, runtime).chat(key="k").asay("who am I?")).text

    async def main():
        return await asyncio.gather(*map(request, ["admin", "guest", "guest"]))

    with restart() as runtime:
        assert asyncio.run(main()) == ["admin as Admin", "guest as Guest", "guest as Guest"]
        assert [runtime.balance(budget_of(one)).spent for one in ("admin", "guest")] == [100, 200]


@pytest.mark.parametrize("folder", [None, "state"])
def test_validators_and_serializers_have_the_callers_context_and_no_tool_sets_it_for_the_next(
    tmp_path, folder
):
    class Shown(pydantic.BaseModel):
        account: str

        @pydantic.field_serializer("account")
        def _with_reader(self, account):
            return f"{account} for {user.get()}"

    async def who(account: str = pydantic.Field(default_factory=caller)):
        seen = Shown(account=f"{account} as {user.get()}")
        user.set("a tool's own")
        return seen

    async def request(name):
        user.set(name)
        result = await agent.chat(key=name).asay("who am I?")
        return [one.text for one in result.messages if isinstance(one, ToolResult)]

    async def main():
        return await asyncio.gather(*map(request, names))

    names = [f"u{n}" for n in range(30)]
    with Runtime(folder and tmp_path / folder) as runtime:
        agent = Agent(Script(calls("who"), calls("who"), "done"), [who], runtime=runtime)
        assert asyncio.run(main()) == [[f'{{"account":"{name} as {name} for {name}"}}'] * 2 for name in names]


def test_a_process_that_keeps_a_chat_busy_lets_one_that_waits_have_its_turn(restart):
    async def slow(request):
        await asyncio.sleep(0.05)
        return parrot(request)

    def keep_busy():
        return [Agent(slow, runtime=busy).chat(key="k").say("busy") for _ in iter(has_spoken.is_set, True)]

    has_spoken = threading.Event()
    with restart() as busy, restart() as patient, ThreadPoolExecutor() as pool:
        pool.submit(keep_busy)
        try:
            until(lambda: sessions(patient))
            chat = Agent(parrot, runtime=patient).chat(key="k")
            said = texts([chat.say("patient") for _ in range(4)][-1].messages)
        finally:
            has_spoken.set()
    assert said.count("patient") == 4 and len(said) < 40


def test_a_turn_waits_for_another_process_only_within_its_limit_on_time(restart):
    with restart() as runtime, restart() as other, ThreadPoolExecutor() as pool:
        pool.submit(Agent(forever, runtime=other).chat(key="k").say, "one")
        until(lambda: sessions(runtime))
        result = Agent(parrot, limits=Limits(time=0.05), runtime=runtime).chat(key="k").say("two")
        assert result.ending is Ending.OUT_OF_TIME and runtime.cancel("k")


@pytest.mark.parametrize("is_begun_anew", [False, True])
def test_a_turn_that_races_with_forget_brings_nothing_back(serve, is_begun_anew):
    class Racing(MemoryStore):
        blocks = True

        def add(self, key, name, data):
            if name == "turn 2" and races:
                races.pop()()
            return super().add(key, name, data)

    def race():
        assert other.forget("k")
        if is_begun_anew:
            Agent(parrot, runtime=other).chat(key="k").say("new")

    socket, store, races = serve(), Racing(), [race]
    with Runtime(socket=socket, store=store) as runtime, Runtime(socket=socket, store=store) as other:
        chat = Agent(parrot, runtime=runtime).chat(key="k")
        results = [chat.say(text) for text in ("secret", "two", "three")]
        assert texts(results[-1].messages) == ["new"] * is_begun_anew + ["two", "three"]
        assert Agent(parrot, runtime=other).chat(key="k").resume() == results[-1]
        assert b"secret" not in b"".join(store.read_all("k").values())


def test_no_turn_starts_while_its_chat_is_being_forgotten(serve):
    class Racing(MemoryStore):
        def write(self, payloads, forget=(), defaults=()):
            if "k" in forget:
                turn.append(pool.submit(chat.say, "two"))
                assert not wait(turn, timeout=0.1).done
            super().write(payloads, forget, defaults)

    socket, store, turn = serve(), Racing(), []
    with Runtime(socket=socket, store=store) as runtime, ThreadPoolExecutor() as pool:
        chat = Agent(parrot, runtime=runtime).chat(key="k")
        chat.say("secret")
        assert runtime.forget("k") and texts(turn[0].result(PATIENCE_S).messages) == ["two"]


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_that_exits_leaves_its_parents_chat_open(durable):
    with Agent(parrot, runtime=durable).chat() as chat:
        chat.say("one")
        if (child := os.fork()) == 0:
            chat.__exit__(SystemExit)
            chat.__exit__(None)
            durable.close()
            os._exit(0)
        os.waitpid(child, 0)
        assert texts(chat.say("two").messages) == ["one", "two"]


def test_turns_that_overlap_take_place_in_order_each_with_its_answer(durable):
    async def main():
        async with Agent(parrot, runtime=durable).chat() as chat:
            return await asyncio.gather(*map(chat.asay, "abcde"))

    results = asyncio.run(main())
    assert [result.text for result in results] == [f"to {one}" for one in "abcde"]
    assert [texts(result.messages) for result in results] == [list("abcde"[:n]) for n in range(1, 6)]


def test_any_process_takes_the_next_turn_and_none_holds_an_idle_chat(restart):
    def talk(name):
        with restart() as runtime:
            chat = Agent(parrot, runtime=runtime).chat(key="k")
            return [chat.say(f"{name}{n}") for n in range(15)]

    with ThreadPoolExecutor() as pool, restart() as runtime:
        results = [result for some in pool.map(talk, "abc") for result in some]
        whole = Agent(parrot, runtime=runtime).chat(key="k").resume().messages
        assert sessions(runtime) == []
    assert [result.text for result in results] == [f"to {name}{n}" for name in "abc" for n in range(15)]
    assert len(whole) == 90 and all(one.messages == whole[: len(one.messages)] for one in results)


def test_a_runtime_reads_a_chat_once_and_then_only_the_turns_that_others_took(serve):
    class Counting(MemoryStore):
        def read_all(self, key):
            reads.append(key)
            return super().read_all(key)

    reads, socket, store = [], serve(), Counting()
    with Runtime(socket=socket, store=store) as here, Runtime(socket=socket, store=store) as there:
        counts = []
        for runtime in here, here, there, there, here:
            reads.clear()
            last = agent_of("a", runtime).chat(key="k").say(str(len(counts)))
            counts.append(len(reads))
        assert counts == [1, 0, 1, 0, 0] and texts(last.messages) == list("01234")
        assert last == Agent(ask_who, runtime=Runtime(socket=socket, store=store)).chat(key="k").resume()
        assert there.forget("k") and Agent(parrot, runtime=there).chat(key="k").say("new").ok
        assert texts(Agent(parrot, runtime=here).chat(key="k").say("next").messages) == ["new", "next"]


def test_idle_chats_take_no_memory(durable, monkeypatch):
    async def model(request):
        return "ok"

    async def talk(batch):
        await asyncio.gather(*(agent.chat(key=f"{batch}-{n}").asay("x" * 5000) for n in range(200)))
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    async def main():
        return [await talk(batch) for batch in range(4)]

    monkeypatch.setattr("agentgpu._runs.recent_chats._RECENT_BYTES_MAX", 100_000)
    agent = Agent(model, runtime=durable)
    tracemalloc.start()
    try:
        sizes = asyncio.run(main())
    finally:
        tracemalloc.stop()
    assert sizes[3] - sizes[1] < 400 * 100


@pytest.mark.parametrize("key", [None, "k"])
def test_a_caller_that_leaves_cancels_its_turn_unless_there_is_a_key_and_the_chat_stays_open(durable, key):
    async def main():
        started, release = asyncio.Event(), asyncio.Event()

        async def slow():
            started.set()
            await release.wait()

        chat = Agent(Script(calls("slow"), "answer"), [slow], runtime=durable).chat(key=key)
        left, queued = (asyncio.create_task(chat.asay(text)) for text in ("one", "two"))
        await started.wait()
        queued.cancel()
        left.cancel()
        await asyncio.wait([left, queued])
        if key:
            release.set()
        return await chat.asay("three")

    result = asyncio.run(main())
    assert result.ok and outcomes(result) == ["succeeded" if key else "cancelled"]
    assert texts(result.messages) == (["one", "two", "three"] if key else ["one", "three"])


def test_after_a_turn_that_fails_or_is_cancelled_the_next_one_works(restart):
    def model(request):
        if request.messages[-1].text == "fail":
            raise ModelError("503")
        if request.messages[-1].text == "cancel":
            runtime.cancel("k")
        return parrot(request)

    with restart() as runtime:
        agent = Agent(model, limits=Limits(backoff=0.001), runtime=runtime)
        results = [agent.chat(key="k").say(text) for text in ("fail", "one", "cancel", "two")]
        assert [one.ending for one in results] == ["failed", "done", "cancelled", "done"]
        assert [one.text for one in results] == ["", "to one", "", "to two"]
    with restart() as runtime:
        assert Agent(model, runtime=runtime).chat(key="k").resume() == results[-1]


def test_a_turn_that_a_crash_cut_short_is_recovered_only_with_its_budget(restart, caplog):
    break_off_in_a_turn(restart)
    with restart() as runtime:
        gc.collect()
        assert agent_of("guest", runtime).recover() == [] and "'k' is stranded" in caplog.text
        assert runtime.stranded() == [Stranded("k", "support", "admin")]
        with pytest.raises(RunError, match="another shared budget"):
            agent_of("guest", runtime).chat(key="k").resume()
        admin = agent_of("admin", runtime, needs_approval=True)
        assert runtime.stranded() == []
        (run,) = admin.recover()
        assert run.result(PATIENCE_S).text == admin.chat(key="k").resume().text == "admin as nobody"
        assert [runtime.balance(budget_of(one)).spent for one in ("admin", "guest")] == [100, 0]


def test_a_turn_that_a_crash_cut_short_never_runs_in_the_next_turns_context(restart):
    break_off_in_a_turn(restart)
    with restart() as runtime:
        result = agent_of("guest", runtime).chat(key="k").say("three")
        assert (result.text, outcomes(result)) == ("guest as nobody", ["not_run", "succeeded"])
        assert texts(result.messages) == ["one", "two", "three"]
        assert [one.key for one in sessions(runtime) if not one.program.startswith("budget")] == []


def test_a_turn_whose_session_is_gone_keeps_what_it_had_and_the_chat_goes_on(restart, monkeypatch):
    monkeypatch.setattr(turns, "_OPENING_PATIENCE_S", 0.01)
    break_off_in_a_turn(restart)
    with restart() as runtime, Client(runtime.socket) as operator:
        operator.close("k")
        operator.wait(PATIENCE_S)
        result = agent_of("guest", runtime).chat(key="k").say("three")
        assert texts(result.messages) == ["one", "two", "three"]
        assert outcomes(result) == ["unknown", "succeeded"]


@pytest.mark.parametrize(("rival", "said"), [("say", ["rival", "stalled"]), ("resume", ["stalled"])])
def test_a_process_that_stalls_before_its_turn_has_a_session_still_gets_one_answer(
    serve, monkeypatch, rival, said
):
    class Stalling(MemoryStore):
        blocks = True

        def add(self, key, name, data):
            is_added = super().add(key, name, data)
            if name == "turn 1" and not stalled.is_set():
                stalled.set()
                assert go_on.wait(PATIENCE_S)
            return is_added

    monkeypatch.setattr(turns, "_OPENING_PATIENCE_S", 0.01)
    socket, store, stalled, go_on = serve(), Stalling(), threading.Event(), threading.Event()
    with Runtime(socket=socket, store=store) as slow, Runtime(socket=socket, store=store) as quick:
        with ThreadPoolExecutor() as pool:
            turn = pool.submit(Agent(parrot, runtime=slow).chat(key="k").say, "stalled")
            assert stalled.wait(PATIENCE_S)
            chat = Agent(parrot, runtime=quick).chat(key="k")
            assert (chat.say("rival") if rival == "say" else chat.resume()).ok
            go_on.set()
        assert (turn.result().text, texts(turn.result().messages)) == ("to stalled", said)
        assert chat.resume() == turn.result() and sessions(quick) == []


def test_a_message_for_an_idle_chat_is_seen_by_its_next_turn(restart):
    with restart() as runtime:
        chat = Agent(parrot, runtime=runtime).chat(key="k")
        assert chat.resume() is None and not runtime.send("k", "too soon")
        chat.say("one")
        assert runtime.send("k", "two") and texts(chat.say("three").messages) == ["one", "two", "three"]
        assert chat.run.send("four") and chat.resume().text == "to four"
        chat.close()
        assert not runtime.send("k", "too late")
        with pytest.raises(RunError, match="it was closed"):
            Agent(parrot, runtime=runtime).chat(key="k").say("more")


def test_the_run_of_a_chat_shows_later_turns_and_cancels_them(runtime):
    model = Script("hello", calls("echo"), "done", calls("forever"))
    chat = Agent(model, [tool(echo, needs_approval=True), forever], runtime=runtime).chat()
    chat.say("one")
    with ThreadPoolExecutor() as pool:
        turn = pool.submit(chat.say, "two")
        assert next(step for step in chat.run if isinstance(step, Approval)).approve()
        assert turn.result(PATIENCE_S).text == "done"
        turn, run = pool.submit(chat.say, "three"), chat.run
        until(lambda: len(model.requests) == 4)
        run.cancel()
        assert run.result(PATIENCE_S) == turn.result() and turn.result().ending is Ending.CANCELLED


def test_a_chat_without_a_key_leaves_nothing_once_it_is_dropped_or_recovered(tmp_path):
    with Runtime(tmp_path) as runtime:
        Agent(parrot, runtime=runtime).chat().say("dropped")
        kept = Agent(parrot, runtime=runtime).chat()
        kept.say("idle at the end")
        assert stored_keys(runtime) == [kept.key]
        with ThreadPoolExecutor() as pool:
            chat = Agent(forever, name="talker", runtime=runtime).chat()
            pool.submit(chat.say, "cut short")
            until(lambda: sessions(runtime))
            runtime.close()
    with Runtime(tmp_path) as runtime:
        assert stored_keys(runtime) == [chat.key]
        (run,) = Agent(parrot, name="talker", runtime=runtime).recover()
        assert run.result(PATIENCE_S).text == "to cut short"
        assert stored_keys(runtime) == sessions(runtime) == []


def test_a_key_names_either_a_run_or_a_chat(runtime):
    agent = Agent(parrot, runtime=runtime)
    agent.run("go", key="a run")
    agent.chat(key="a chat").say("go")
    with pytest.raises(RunError, match="no chat"):
        agent.chat(key="a run").say("go")
    with pytest.raises(RunError, match="another prompt"):
        agent.run("go", key="a chat")
