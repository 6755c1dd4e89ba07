"""The adapter for the OpenAI Agents SDK: limits, failures, sessions, and what it refuses."""

import asyncio
import copy
import socket
import subprocess
import sys
import threading
from collections import defaultdict
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import agents
import openai
import pytest
from agentgpu import Limits, Rate, flow
from agentgpu.errors import InvalidError, RunError, TryAgainError, UnknownOutcomeError
from agentgpu.integrations.openai_agents import Durable, LimitExceededError, RunEndedError
from agentgpu.integrations.openai_agents._estimates import Estimates
from agentgpu.models import Price
from agents import Agent, RunContextWrapper, Runner, function_tool
from agents.sandbox import SandboxAgent
from provider_server import HANG, HANG_UP
from scripted import until
from test_openai_agents_script import (
    ADDING,
    FAST,
    Items,
    add,
    client_at,
    in_turn,
    model_at,
    scripted,
    text_of,
)


@pytest.fixture
def key(request):
    return request.node.name


def test_the_users_objects_stay_as_they_are_and_the_result_names_them(runtime):
    with scripted(one=[[("transfer_to_two", {})], "unused"], two=ADDING) as server:
        two = server.agent("two", tools=[add])
        one = server.agent("one", handoffs=[two])
        mine = one, two, add, one.model
        before = [dict(vars(thing)) for thing in mine]
        durable = Durable(one, runtime=runtime)
        result = durable.run_sync("go")
        assert [vars(thing) for thing in mine] == before and one.handoffs[0] is two and two.tools[0] is add
        assert result.last_agent is two and result.new_items[0].agent is one
        assert result.new_items[1].target_agent is two

        more = [*result.to_input_list(), {"role": "user", "content": "again"}]
        assert durable.run_sync(more, starting_agent=result.last_agent).final_output.endswith("3 | 3")
        with pytest.raises(InvalidError, match="can hand off to"):
            durable.run_sync("go", starting_agent=server.agent("two"))


def test_a_plain_run_is_no_durable_one_and_a_copy_that_has_leaked_refuses_it(runtime):
    seen = []
    with scripted(one=["hi"]) as server:
        agent = server.agent("one", instructions=lambda _, given: seen.append(given) or "one")
        Durable(agent, runtime=runtime).run_sync("go")
        agent.model = model_at(server.url)
        assert asyncio.run(Runner.run(agent, "go")).final_output == "hi" and seen[1] is agent
        with pytest.raises(InvalidError, match="only inside that run"):
            asyncio.run(Runner.run(seen[0], "go"))


def test_a_run_is_listed_with_its_messages_usage_and_cost(runtime, key):
    with scripted(one=ADDING) as server:
        durable = Durable(server.agent("one", tools=[add]), runtime=runtime, price=Price(1e6, 2e6))
        durable.run_sync("go", key=key, labels={"test": key}, session=agents.SQLiteSession("s"))
        with pytest.raises(RunError, match=r"other|another"):
            durable.run_sync("something else", key=key)
    stored = runtime.get(key)
    assert [one.text for one in stored.messages] == ["go", "", "3", "sum 3"]
    assert (stored.usage.steps, stored.usage.tool_calls, stored.usage.cost) == (2, 1, 32)
    assert [one.agent for one in runtime.runs(labels={"test": key})] == ["one"]


@pytest.mark.parametrize(
    ("limits", "ending", "requests"),
    [(Limits(), "looping", 5), (Limits(steps=2), "out_of_steps", 2), (Limits(cost=20), "out_of_cost", 2)],
)
def test_a_limit_raises_the_sdks_own_exception_with_our_result(runtime, limits, ending, requests):
    with scripted(one=[*[ADDING[0]] * 9, "unused"]) as server:
        durable = Durable(server.agent("one", tools=[add]), runtime=runtime, price=Price(1e6, 0))
        with pytest.raises(agents.MaxTurnsExceeded) as raised:
            durable.run_sync("go", limits=limits)
        assert raised.value.result.ending == ending and len(server.received) <= requests


def test_a_loop_in_an_agent_tool_ends_the_whole_run_and_equal_sub_agents_are_no_loop(runtime):
    side_by_side = [[("two", {"input": "same"})] * 6, "RESULTS"]
    with scripted(one=side_by_side, two=ADDING) as server:
        agent = server.agent("one", tools=[server.agent("two", tools=[add]).as_tool("two", "")])
        assert Durable(agent, runtime=runtime).run_sync("go").final_output.count("sum 3") == 6
    with scripted(one=[[("two", {"input": "x"})], "RESULTS"], two=[*[ADDING[0]] * 9, ""]) as server:
        agent = server.agent("one", tools=[server.agent("two", tools=[add]).as_tool("two", "")])
        with pytest.raises(LimitExceededError, match="looping"):
            Durable(agent, runtime=runtime).run_sync("go")


def test_tenants_share_one_durable_and_one_rate(runtime, key):
    @function_tool
    async def sign(run: RunContextWrapper[dict]) -> str:
        run.context["signed"] = run.context["tenant"]
        return run.context["tenant"]

    running, most, lock = [], [], threading.Lock()

    async def main(server):
        limits = Limits(shared=Rate(key, concurrent=1))
        durable = Durable(server.agent("one", tools=[sign]), runtime=runtime, limits=limits)
        return await asyncio.gather(*(durable.run("go", context={"tenant": name}) for name in "abcde"))

    def respond(body):
        with lock:
            running.append(1)
            most.append(len(running))
        threading.Event().wait(0.005)
        running.pop()
        return usual(body)

    with scripted(one=[[("sign", {})], "RESULTS"]) as server:
        usual, server.respond = server.respond, respond
        results = asyncio.run(main(server))
    assert [(one.final_output, one.context_wrapper.context["signed"]) for one in results] == [
        (name, name) for name in "abcde"
    ]
    assert max(most) == 1


def test_a_limit_on_cost_without_a_price_is_refused_before_that_models_first_call(runtime):
    with scripted(one=[[("two", {"input": "x"})], "RESULTS"]) as server:
        with pytest.raises(InvalidError, match="give the model m a `price`"):
            Durable(server.agent("one"), limits=Limits(cost=1))
        two = server.agent("two", model=model_at(server.url, name="other"))
        durable = Durable(
            server.agent("one", tools=[two.as_tool("two", "")]), runtime=runtime, price={"m": Price(1, 1)}
        )
        with pytest.raises(InvalidError, match="give the model other a `price`"):
            durable.run_sync("go", limits=Limits(cost=1))
        assert len(server.received) == 1


@pytest.mark.parametrize("is_streamed", [False, True])
def test_only_the_daemon_retries_and_the_providers_own_error_reaches_the_caller(runtime, is_streamed):
    async def run(durable):
        if not is_streamed:
            return await durable.run("go")
        await text_of(result := durable.run_streamed("go"))
        return result

    async def main(server):
        client = client_at(server.url, max_retries=4)
        retry = agents.ModelRetrySettings(max_retries=4, policy=lambda _: True)
        settings = {
            "model": Items.sdk_model("m", client),
            "model_settings": agents.ModelSettings(retry=retry),
        }
        durable = Durable(
            server.agent("one", **settings), runtime=runtime, limits=Limits(attempts=2, backoff=0.001)
        )
        assert (await run(durable)).final_output == "hi"
        with pytest.raises(openai.InternalServerError) as raised:
            await run(durable)
        assert raised.value.response.status_code == 503 and len(server.received) == 4
        with pytest.raises(openai.BadRequestError):
            await run(durable)
        assert len(server.received) == 5 and client.max_retries == 4

    script = in_turn(HANG_UP, Items.reply("hi"), Items.error(500), Items.error(503), Items.error(400))
    with scripted(one=[script]) as server:
        asyncio.run(main(server))


@pytest.mark.parametrize(
    ("first", "error"),
    [
        (Items.error(429), None),
        (Items.error(500), openai.InternalServerError),
        (HANG_UP, openai.APIConnectionError),
    ],
)
def test_a_call_that_adds_to_a_conversation_is_repeated_only_if_it_was_refused(runtime, first, error):
    with scripted(one=[in_turn(first, Items.reply("hi"))]) as server:
        durable = Durable(server.agent("one"), runtime=runtime, limits=FAST)
        with pytest.raises(error) if error else nullcontext():
            assert durable.run_sync("go", conversation_id="conv_1").final_output == "hi"
        assert len(server.received) == (1 if error else 2)


def test_a_call_that_adds_to_a_conversation_is_repeated_after_a_failed_connect(runtime):
    async def misdirect(request):
        tries.append(request)
        if len(tries) == 1:
            request.url = request.url.copy_with(port=closed.getsockname()[1])

    tries = []
    with scripted(one=["hi"]) as server, socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))  # It doesn't listen.
        model = model_at(server.url)
        model._client._client.event_hooks["request"].append(misdirect)
        durable = Durable(server.agent("one", model=model), runtime=runtime, limits=FAST)
        assert durable.run_sync("go", key="connect", conversation_id="conv_1").final_output == "hi"
        assert (len(tries), len(server.received)) == (2, 1)
        assert not runtime.get("connect").usage.estimated


@pytest.mark.parametrize("is_safe", [False, True])
def test_a_crash_repeats_a_call_that_adds_to_a_conversation_only_if_that_is_allowed(
    durable, workers, is_safe
):
    def make(runtime):
        tools = {"conversation_id": {"safe_to_repeat": True}} if is_safe else {}
        return Durable(server.agent("one", model=model_at(server.url)), runtime=runtime, tools=tools)

    async def interrupt(worker):
        running = asyncio.ensure_future(make(worker).run("go", **options))
        await asyncio.to_thread(lambda: until(lambda: server.received) and worker.close())
        await asyncio.gather(running, return_exceptions=True)

    options = {"key": "k", "conversation_id": "conv_1"}
    with scripted(one=[in_turn(HANG, Items.reply("hi"))]) as server:
        asyncio.run(interrupt(workers()))
        with nullcontext() if is_safe else pytest.raises(UnknownOutcomeError, match="may have taken effect"):
            assert make(durable).run_sync("go", **options).final_output == "hi"
        assert len(server.received) == 1 + is_safe


def test_retry_goes_on_from_a_failed_model_call(runtime, key):
    with scripted(one=[ADDING[0], in_turn(Items.error(400), Items.reply("fine"))]) as server:
        durable = Durable(server.agent("one", tools=[add]), runtime=runtime)
        with pytest.raises(openai.BadRequestError):
            durable.run_sync("go", key=key)
        with pytest.raises(RunEndedError, match=r"failed.*BadRequestError"):
            durable.run_sync("go", key=key)
        assert durable.retry(key).output == durable.run_sync("go", key=key).final_output == "fine"
        assert len(server.received) == 3


def test_a_tool_is_tried_again_only_if_that_is_safe(runtime):
    calls = defaultdict(int)

    def flaky(name, error):
        def call() -> str:
            calls[name] += 1
            if calls[name] == 1:
                raise error
            return "ok"

        return function_tool(call, name_override=name, failure_error_function=lambda *_: "failed")

    tools = [flaky("safe", OSError()), flaky("unsafe", OSError()), flaky("harmless", TryAgainError("busy"))]
    with scripted(one=[[(one.name, {}) for one in tools], "RESULTS"]) as server:
        options = {"runtime": runtime, "limits": FAST, "tools": {"safe": {"safe_to_repeat": True}}}
        result = Durable(server.agent("one", tools=tools), **options).run_sync("go")
    assert result.final_output == "ok | failed | ok" and calls == {"safe": 2, "unsafe": 1, "harmless": 2}


def test_the_users_exceptions_and_tripwires_reach_the_caller_as_without_us(runtime):
    problem = LookupError("mine")

    @function_tool(failure_error_function=None)
    def fail() -> str:
        raise problem

    trip = agents.output_guardrail(lambda *_: agents.GuardrailFunctionOutput("why", True))
    with scripted(one=[[("fail", {})], "unused"], two=["hi"]) as server:
        with pytest.raises(agents.UserError, match="Error running tool fail: mine") as raised:
            Durable(server.agent("one", tools=[fail]), runtime=runtime).run_sync("go")
        assert raised.value.__cause__ is problem
        two = server.agent("two", output_guardrails=[trip])
        with pytest.raises(agents.OutputGuardrailTripwireTriggered) as raised:
            Durable(two, runtime=runtime).run_sync("go")
        assert raised.value.run_data.last_agent is two


def test_a_replay_keeps_a_tool_guardrails_first_verdict(runtime, key):
    verdicts = agents.ToolGuardrailFunctionOutput
    guarded = copy.copy(add)
    guarded.tool_input_guardrails = [
        agents.ToolInputGuardrail(in_turn(verdicts.reject_content("closed"), verdicts.allow()))
    ]
    with scripted(one=ADDING) as server:
        durable = Durable(server.agent("one", tools=[guarded]), runtime=runtime)
        assert [durable.run_sync("go", key=key).new_items[1].output for _ in range(2)] == ["closed"] * 2


def test_a_provider_may_use_one_call_id_in_several_conversations(runtime, key):
    def respond(body):
        said = body["input"][0]["content"]
        if results := Items.results(body):
            return Items.reply(" ".join(results))
        if said == "go":
            return Items.reply(calls=[(name, "two", {"input": name}) for name in "12"])
        return Items.reply(calls=[("same", "add", {"a": int(said), "b": 0})])

    with scripted(one=[respond], two=[respond]) as server:
        agent = server.agent("one", tools=[server.agent("two", tools=[add]).as_tool("two", "")])
        result, replayed = (Durable(agent, runtime=runtime).run_sync("go", key=key) for _ in range(2))
    assert result.final_output == "1 2" and replayed.to_input_list() == result.to_input_list()


def test_any_process_can_cancel_a_run(runtime, key):
    async def main(server):
        task = asyncio.create_task(Durable(server.agent("one"), runtime=runtime).run("go", key=key))
        await asyncio.to_thread(lambda: until(lambda: server.received) and runtime.cancel(key))
        with pytest.raises(RunEndedError, match="cancelled") as raised:
            await task
        assert not isinstance(raised.value, agents.MaxTurnsExceeded)
        await asyncio.to_thread(server.disconnected.acquire)

    with scripted(one=[lambda _: HANG]) as server:
        asyncio.run(main(server))


def test_a_session_carries_a_chat_and_a_repeated_key_adds_nothing(runtime, key):
    session = agents.SQLiteSession("chat")
    with scripted(one=[lambda body: Items.reply(f"{len(body['input'])} items")]) as server:
        durable = Durable(server.agent("one"), runtime=runtime)
        said = [durable.run_sync("go", key=key + turn, session=session).final_output for turn in "1212"]
    assert said == ["1 items", "3 items"] * 2 and len(asyncio.run(session.get_items())) == 4


def test_the_sdk_prepares_a_conversations_items_as_it_does_without_us(runtime):
    class Kept(agents.OpenAIConversationsSession):
        async def get_items(self, limit=None):
            return list(self.items)

        async def add_items(self, items):
            self.items += items

    async def chat(run):
        session = Kept(conversation_id="conv_1", openai_client=client_at(server.url))
        session.items = []
        for _ in range(2):
            await run("go", session=session)
        return session.items, server.last

    with scripted(one=ADDING) as server:
        agent = server.agent("one", tools=[add])
        plain = asyncio.run(chat(partial(Runner.run, agent)))
        agent.model = model_at(server.url)
        assert asyncio.run(chat(Durable(agent, runtime=runtime).run)) == plain


def test_inside_a_flow_a_run_is_a_step(runtime):
    @flow(runtime=runtime)
    async def twice() -> list[str]:
        first = await durable.run("go")
        await text_of(second := durable.run_streamed("go"))
        return [first.final_output, second.final_output]

    with scripted(one=ADDING) as server:
        durable = Durable(server.agent("one", tools=[add]), runtime=runtime)
        result = twice.run()
    assert result.output == ["sum 3"] * 2 and result.usage.input_tokens == 40


def test_a_plain_tool_can_run_an_agent_on_its_thread_and_that_counts(runtime, key):
    @function_tool
    def consult() -> str:
        return Runner.run_sync(server.agent("two", tools=[add]), "go").final_output

    with scripted(one=[[("consult", {})], "RESULTS"], two=ADDING) as server:
        result = Durable(server.agent("one", tools=[consult]), runtime=runtime).run_sync("go", key=key)
    assert result.final_output == "sum 3" and runtime.get(key).usage.input_tokens == 40


def behind(**fields):
    """An agent that only a handoff and an agent tool lead to."""
    last = fields.pop("kind", Agent)("last", **fields)
    return Agent("first", handoffs=[agents.handoff(Agent("second", tools=[last.as_tool("last", "")]))])


@pytest.mark.parametrize(
    ("agent", "options", "reason"),
    [
        ("text", {}, "takes an Agent"),
        (behind(tools=[agents.ComputerTool(lambda **_: None)]), {}, "state of its screen"),
        (behind(tools=[agents.LocalShellTool(print)]), {}, "Use ShellTool"),
        (behind(tools=[agents.ShellTool(print, on_approval=print)]), {}, "`approver`"),
        (behind(kind=SandboxAgent), {}, "sandbox"),
        (behind(tools=[add]), {"tools": {"ad": {"needs_approval": True}}}, "'ad', which no agent has"),
        (behind(), {"tools": {"last": {"timeout": 1}}}, "is an agent"),
        (behind(), {"tools": {"transfer_to_second": {"needs_approval": True}}}, "is a handoff"),
        (
            behind(tools=[agents.WebSearchTool()]),
            {"tools": {"web_search": {"needs_approval": True}}},
            "provider",
        ),
    ],
)
def test_what_cannot_be_durable_is_refused_when_it_is_built(agent, options, reason):
    with pytest.raises(InvalidError, match=reason):
        Durable(agent, **options)


def test_what_cannot_be_durable_is_refused_before_its_run_starts(runtime):
    with scripted(one=["hi"]) as server:
        durable = Durable(server.agent("one"), runtime=runtime)
        client = client_at(server.url)
        compacting = agents.OpenAIResponsesCompactionSession("s", agents.SQLiteSession("s"), client=client)
        for given, options, reason in [
            (durable.run_sync("go").to_state(), {}, "RunState"),
            (7, {}, "str or a list"),
            ("go", {"turns": 1}, "no option 'turns'"),
            ("go", {"session": compacting}, "compacts"),
            ("go", {"session": agents.OpenAIConversationsSession(openai_client=client)}, "needs its id"),
        ]:
            with pytest.raises(InvalidError, match=reason):
                durable.run_sync(given, **options)
        assert len(server.received) == 1


@pytest.mark.skipif(not hasattr(agents, "RunInputQueue"), reason="this release of the SDK has none")
def test_an_input_queue_is_refused(runtime):
    with scripted() as server, pytest.raises(InvalidError, match="input_queue"):
        durable = Durable(server.agent("one"), runtime=runtime)
        durable.run_sync("go", run_config={"input_queue": agents.RunInputQueue()})


def test_the_example_runs(serve, monkeypatch, tmp_path):
    monkeypatch.setenv("AGENTGPU_SOCKET", str(serve("--state-dir", tmp_path)))
    example = Path(__file__).parents[2] / "examples" / "python" / "openai_agents_agent.py"
    done = subprocess.run([sys.executable, example], capture_output=True, text=True, check=False)
    assert (done.returncode, done.stderr) == (0, "")
    assert done.stdout == (
        "approving refund {'euros': 250, 'order': 17}\nrefunding order 17\n"
        + "Billing: Refunded 250 euros.\n" * 2
    )


def test_a_request_in_another_script_is_not_underestimated():
    assert Estimates().of(None, [{"role": "user", "content": "語" * 1000}], []) >= 1000
