"""The adapter for Pydantic AI in one process: limits, errors, approvals, streams and refusals."""

import asyncio
import itertools
import json
import ssl
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import pydantic
import pytest
from agentgpu import Ending, InvalidError, Limits, Rate, RunError, TextDelta, flow
from agentgpu.integrations.pydantic_ai import CancelledRunError, Durable, FailedRunError, LimitError
from agentgpu.models import Price
from frameworks import provider
from openai import AsyncOpenAI, DefaultAsyncHttpxClient
from provider_server import HANG, HANG_UP
from provider_wires import ChatCompletions, Messages
from pydantic_ai import (
    Agent,
    ApprovalRequired,
    DeferredToolRequests,
    DeferredToolResults,
    ModelHTTPError,
    ModelRetry,
    RunCancelled,
    RunContext,
    UsageLimitExceeded,
    UserError,
)
from pydantic_ai.capabilities import AbstractCapability, BatchModelRequests, Capability, RetryOnModelErrors
from pydantic_ai.exceptions import ModelAPIError
from pydantic_ai.models.anthropic import AnthropicModel
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.anthropic import AnthropicProvider
from pydantic_ai.providers.openai import OpenAIProvider
from scripted import PATIENCE_S, until

QUICK = Limits(backoff=0.001)
_NO_CERTIFICATES = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)  # They are slow to load.
_keys = itertools.count()


class Wire(ChatCompletions):
    @classmethod
    def check(cls, body):
        pass


def prompt_of(body):
    content = [one["content"] for one in body["messages"] if one["role"] == "user"][0]  # noqa: RUF015
    return content if isinstance(content, str) else content[0]["text"]


def turn_of(body):
    return sum(one["role"] == "assistant" for one in body["messages"])


def answer(body, reply):
    """A reply is a text, in which `{}` stands for all tool results, or a list of (tool, arguments)."""
    if isinstance(reply, str):
        return Wire.reply(reply.replace("{}", " | ".join(Wire.results(body))))
    if isinstance(reply, list):  # The ids repeat from turn to turn, as some servers' do.
        return Wire.reply(calls=[(f"call_{index}", *call) for index, call in enumerate(reply)])
    return reply(body) if callable(reply) else reply


def scripts(**by_prompt):
    return lambda body: answer(body, by_prompt[prompt_of(body)][turn_of(body)])


def model_at(url, name="m"):
    http = DefaultAsyncHttpxClient(verify=_NO_CERTIFICATES, trust_env=False)
    client = AsyncOpenAI(base_url=url, api_key="none", http_client=http)
    return OpenAIChatModel(name, provider=OpenAIProvider(openai_client=client))


class Site:
    """A provider, and agents that use it."""

    def __init__(self, server, runtime):
        self.server, self.runtime, self.key, self.deeds = server, runtime, f"pydantic-{next(_keys)}", []
        self.model = model_at(server.url)

    def says(self, *replies, **by_prompt):
        self.server.respond = scripts(go=replies, **by_prompt)

    def durable(self, agent=None, **options):
        defaults = {"name": "pydantic", "runtime": self.runtime, "limits": QUICK}
        return Durable(agent or self.agent(), **defaults | options)

    def agent(self, **options):
        def pay(euros: int, to: str = "Ann") -> str:
            self.deeds.append(euros)
            return f"paid {euros} to {to}"

        return Agent(self.model, **{"tools": [pay]} | options)

    @property
    def requests(self):
        return len(self.server.received)


@pytest.fixture
def site(runtime):
    with provider(Wire, None) as server:
        yield Site(server, runtime)


def pay(euros):
    return [("pay", {"euros": euros})]


def waiting(runtime, key, count=1):
    return until(lambda: len(found := runtime.approvals(key)) == count and found)


# Runs and keys.


def test_a_second_call_with_the_key_gives_the_result_and_repeats_nothing(site):
    site.says(pay(5), "{}")
    agent = site.durable(price=Price(1e6, 2e6))
    first, second = (agent.run_sync("go", key=site.key, labels={"team": "a"}) for _ in range(2))
    assert first.output == second.output == "paid 5 to Ann" and (site.requests, site.deeds) == (2, [5])
    assert (first.usage, first.run_id, first.conversation_id) == (
        second.usage,
        second.run_id,
        second.conversation_id,
    )
    stored = site.runtime.get(site.key)
    assert (stored.text, stored.labels, stored.agent) == ("paid 5 to Ann", {"team": "a"}, "pydantic")
    assert (stored.usage.steps, stored.usage.tool_calls, stored.usage.tokens, stored.usage.cost) == (
        2,
        1,
        26,
        32,
    )
    with pytest.raises(RunError):
        agent.run_sync("another", key=site.key)


def test_a_conversation_with_keys_can_be_run_again_from_its_start(site):
    site.says(pay(5), "{}", pay(6), "{}")
    agent = site.durable()
    for _ in range(2):
        first = agent.run_sync("go", key=site.key)
        second = agent.run_sync("more", message_history=first.all_messages(), key=f"{site.key}-2")
        assert second.output == "paid 5 to Ann | paid 6 to Ann" and len(second.new_messages()) == 4
    assert (site.requests, site.deeds) == (4, [5, 6])


def test_many_tenants_share_one_agent(site):
    site.says([("whose", {})], "{}")

    async def whose(ctx: RunContext[str]) -> str:
        return ctx.deps

    async def main():
        agent = site.durable(Agent(site.model, tools=[whose], deps_type=str))
        return await asyncio.gather(*(agent.run("go", deps=f"tenant {n}") for n in range(8)))

    assert [one.output for one in asyncio.run(main())] == [f"tenant {n}" for n in range(8)]


def test_inside_a_flow_it_is_a_step_and_takes_any_argument(site):
    site.says([("final_result", {"response": [1, 2]})])
    agent = site.durable()

    async def job():
        return (await agent.run("go", output_type=list[int], deps=threading.Lock())).output

    result = flow(job, runtime=site.runtime).run()
    assert (result.output, result.usage.tokens) == ([1, 2], 13)


# Limits.


@pytest.mark.parametrize(
    ("limits", "ending", "requests"),
    [
        (Limits(steps=2), Ending.OUT_OF_STEPS, 2),
        (Limits(tool_calls=1), Ending.OUT_OF_TOOL_CALLS, 2),
        (Limits(tokens=20), Ending.OUT_OF_TOKENS, 2),
        (Limits(cost=30), Ending.OUT_OF_COST, 3),
    ],
)
def test_a_limit_raises_the_frameworks_exception_with_our_result(site, limits, ending, requests):
    site.says(*map(pay, range(9)))
    with pytest.raises(UsageLimitExceeded) as raised:
        site.durable(price=Price(1e6, 1e6)).run_sync("go", limits=limits)
    assert (raised.value.result.ending, site.requests) == (ending, requests)


def test_a_loop_is_stopped(site):
    site.says(*[pay(1)] * 20)
    with pytest.raises(LimitError, match="loop") as raised:
        site.durable().run_sync("go")
    assert raised.value.result.ending is Ending.LOOPING and site.requests <= 5


def test_a_run_that_has_reached_a_limit_goes_on_with_a_higher_one(site):
    site.says(pay(1), pay(2), "{}")
    agent = site.durable()
    with pytest.raises(LimitError):
        agent.run_sync("go", key=site.key, limits=Limits(steps=2))
    assert agent.retry(site.key, limits=Limits(steps=5)).output == "paid 1 to Ann | paid 2 to Ann"
    assert (site.requests, site.deeds) == (3, [1, 2])


def test_a_limit_on_cost_needs_a_price(site):
    with pytest.raises(InvalidError, match="price"):
        site.durable(limits=Limits(cost=1))
    with pytest.raises(InvalidError, match="price"):
        site.durable().run_sync("go", limits=Limits(cost=1))
    assert not site.requests


def test_a_rate_holds(site):
    running, most = [], []

    def respond(_):
        running.append(1)
        most.append(len(running))
        threading.Event().wait(0.01)
        running.pop()
        return Wire.reply("ok")

    async def main():
        agent = site.durable(limits=Limits(shared=Rate(site.key, concurrent=1, tokens_per_minute=10**8)))
        await asyncio.gather(*(agent.run("go") for _ in range(4)))

    site.says(respond)
    asyncio.run(main())
    assert most == [1] * 4


@pytest.mark.parametrize("is_durable", [False, True])
def test_an_agent_that_a_tool_delegates_to_is_counted_once(site, is_durable):
    site.says([("delegate", {}), ("delegate", {})], "{}", help=[pay(1), "{}"])
    helper = site.durable(name="helper") if is_durable else site.agent()

    async def delegate(ctx: RunContext) -> str:
        return (await helper.run("help", usage=ctx.usage)).output

    agent = site.durable(Agent(site.model, tools=[delegate]))
    for _ in range(2):
        usage = agent.run_sync("go", key=site.key).usage
        assert (usage.requests, usage.tool_calls, usage.total_tokens) == (6, 4, 78)
    assert (site.runtime.get(site.key).usage.tokens, site.requests) == (78, 6)


def test_cancel_stops_the_request(site):
    site.says(HANG)
    with ThreadPoolExecutor() as pool:
        running = pool.submit(site.durable().run_sync, "go", key=site.key)
        until(lambda: site.requests)
        assert site.runtime.cancel(site.key)
        error = running.exception(PATIENCE_S)
    assert isinstance(error, RunCancelled) and error.result.ending is Ending.CANCELLED
    assert site.server.disconnected.acquire(timeout=PATIENCE_S)


# Errors.


def test_only_one_layer_retries(site):
    site.says(Wire.error(500))
    with pytest.raises(ModelHTTPError) as raised:
        site.durable(limits=Limits(attempts=2, backoff=0.001)).run_sync("go")
    assert (raised.value.status_code, site.requests, site.model.client.max_retries) == (500, 2, 2)


def test_a_capability_that_retries_is_that_layer(site):
    site.says(Wire.error(500, headers={"retry-after": "0"}))
    agent = site.agent(capabilities=[RetryOnModelErrors(max_attempts=2)])
    with pytest.raises(ModelHTTPError):
        site.durable(agent).run_sync("go")
    assert site.requests == 2


def test_a_rejected_request_is_not_retried(site):
    site.says(Wire.error(400))
    with pytest.raises(ModelHTTPError):
        site.durable().run_sync("go")
    assert site.requests == 1


def test_a_tools_exception_reaches_the_caller_itself(site):
    site.says([("broken", {})])
    error = KeyError("no such order")

    def broken():
        raise error

    agent = site.durable(Agent(site.model, tools=[broken]))
    with pytest.raises(KeyError) as raised:
        agent.run_sync("go", key=site.key)
    assert raised.value is error
    with pytest.raises(FailedRunError, match="no such order") as raised:
        agent.run_sync("go", key=site.key)
    assert raised.value.result.ending is Ending.FAILED


def test_a_safe_tool_is_tried_again_but_not_for_a_model_retry(site):
    site.says([("flaky", {})], "{}")
    errors = [ModelRetry("spell it right"), ConnectionError()]

    def flaky():
        raise errors.pop()

    agent = site.durable(Agent(site.model, tools=[flaky]), tools={"flaky": {"safe_to_repeat": True}})
    assert "spell it right" in agent.run_sync("go").output and not errors


def test_the_model_is_told_of_a_tool_that_timed_out(site):
    site.says([("slow", {})], "{}")

    async def slow():
        await asyncio.Event().wait()

    agent = site.durable(Agent(site.model, tools=[slow]), tools={"slow": {"timeout": 0.05}})
    assert "did not finish in time" in agent.run_sync("go").output


# Approvals.


def test_approvals_take_edits_and_denials(site):
    site.says(pay(5) + pay(500) + pay(900), "{}")
    agent = site.durable(tools={"pay": {"needs_approval": lambda euros: euros > 100}})
    with ThreadPoolExecutor() as pool:
        running = pool.submit(agent.run_sync, "go", key=site.key)
        low, high = sorted(waiting(site.runtime, site.key, 2), key=lambda one: one.arguments["euros"])
        assert low.arguments == {"euros": 500, "to": "Ann"}
        with pytest.raises(InvalidError):
            low.approve(arguments={"euros": "many"})
        assert low.approve(arguments={"euros": 50}) and high.deny("Too much.")
        result = running.result(PATIENCE_S)
    assert result.output.startswith("paid 5 to Ann | paid 50 to Ann | ") and "Too much." in result.output
    assert [one.outcome for one in result.all_messages()[2].parts] == ["success", "success", "denied"]
    assert sorted(site.deeds) == [5, 50]


class Order(pydantic.BaseModel):
    item: str
    count: int


def test_an_edit_reaches_a_tool_whose_one_parameter_is_a_model(site):
    site.says([("buy", {"item": "tea", "count": 90})], "{}")

    def buy(order: Order):
        return f"{order.count} {order.item}"

    agent = site.durable(Agent(site.model, tools=[buy]), tools={"buy": {"needs_approval": True}})
    with ThreadPoolExecutor() as pool:
        running = pool.submit(agent.run_sync, "go", key=site.key)
        (approval,) = waiting(site.runtime, site.key)
        assert approval.arguments == {"item": "tea", "count": 90} and approval.approve(arguments={"count": 9})
        assert running.result(PATIENCE_S).output == "9 tea"


@pytest.mark.parametrize("options", [{}, {"needs_approval": True}])
def test_the_frameworks_own_marks_lead_to_our_approvals(site, options):
    site.says([("marked", {"euros": 1}), ("marked", {"euros": 2}), ("raising", {})], "{}")
    agent = Agent(site.model)

    @agent.tool_plain(requires_approval=True)
    def marked(euros: int):
        site.deeds.append(euros)
        return euros

    @agent.tool
    def raising(ctx: RunContext):
        if not ctx.tool_call_approved:
            raise ApprovalRequired({"why": "costly"})
        return "raised"

    agent = site.durable(agent, tools={"marked": options})
    with ThreadPoolExecutor() as pool:
        running = pool.submit(agent.run_sync, "go", key=site.key)
        asked = {one.arguments.get("euros"): one for one in waiting(site.runtime, site.key, 3)}
        assert not site.deeds
        assert asked[1].approve(arguments={"euros": 7}) and asked[2].deny("No.") and asked[None].approve()
        output = running.result(PATIENCE_S).output
    assert output.startswith("7 | ") and output.endswith("No. | raised")
    assert agent.run_sync("go", key=site.key).output == output and site.deeds == [7]


def test_a_capabilitys_tool_takes_options_too(site):
    site.says([("wire", {})], "{}")
    bank = Capability(id="bank")
    bank.tool_plain(name="wire")(lambda: site.deeds.append("wired"))
    agent = site.durable(
        site.agent(capabilities=[bank]), tools={"wire": {"needs_approval": True}}, approver=lambda _: False
    )
    assert "denied" in agent.run_sync("go").output and not site.deeds


def test_an_agent_that_returns_its_requests_still_does_unless_it_has_an_approver(site):
    site.says([("marked", {})], "{}")
    plain = Agent(site.model, output_type=[str, DeferredToolRequests])
    plain.tool_plain(name="marked", requires_approval=True)(lambda: "ran")
    agent = site.durable(plain)
    first = agent.run_sync("go")
    results = DeferredToolResults(approvals={first.output.approvals[0].tool_call_id: True})
    assert agent.run_sync(message_history=first.all_messages(), deferred_tool_results=results).output == "ran"
    assert site.durable(plain, approver=lambda _: True).run_sync("go").output == "ran"


# Streams.


def edited(text, edit):
    reply = Wire.reply(text)
    reply.edit = edit
    return reply


def test_a_stream_is_not_buffered_and_is_given_again_for_its_key(site):
    seen = threading.Event()
    site.says(
        pay(1),
        edited("one two three", lambda events: [*events[:2], lambda: seen.wait(PATIENCE_S), *events[2:]]),
    )

    async def read(agent):
        async with agent.run_stream("go", key=site.key) as stream:
            pieces = []
            async for piece in stream.stream_text(delta=True, debounce_by=None):
                pieces.append((piece, site.runtime.get(site.key).state))
                seen.set()
        return pieces

    agent = site.durable()
    assert asyncio.run(read(agent)) == [("one t", "running"), ("wo th", "running"), ("ree", "running")]
    assert asyncio.run(read(agent)) == [("one two three", "ended")]
    stored = site.runtime.get(site.key)
    assert (site.requests, site.deeds, stored.text, stored.usage.tokens) == (2, [1], "one two three", 26)


def test_watchers_get_the_text_as_it_is_written(site):
    watching = threading.Event()
    site.says(pay(1), edited("one two", lambda events: [lambda: watching.wait(PATIENCE_S), *events]))

    def watch():
        steps = []
        for _, step in site.runtime.watch(site.key, deltas=True):
            steps.append(step)
            watching.set()
        return steps

    with ThreadPoolExecutor() as pool:
        watcher = pool.submit(watch)
        with site.durable().run_stream_sync("go", key=site.key, deltas=True) as stream:
            assert stream.get_output() == "one two"
        steps = watcher.result(PATIENCE_S)
    assert "".join(one.text for one in steps if isinstance(one, TextDelta)) == "one two" == steps[-1].text


async def drain(agent, method, **arguments):
    async with getattr(agent, method)("go", **arguments) as driven:
        if method == "run_stream":
            return await driven.get_output()
        async for _ in driven:
            pass
    return driven.result.output


HELD = ["run_stream", "run_stream_events", "iter"]


@pytest.mark.parametrize("method", HELD)
def test_a_run_in_a_block_is_limited_too(site, method):
    site.says(*map(pay, range(9)))
    for _ in range(2):
        with pytest.raises(LimitError) as raised:
            asyncio.run(drain(site.durable(), method, limits=Limits(steps=2), key=site.key))
        assert (raised.value.result.ending, raised.value.result.usage.tokens) == (Ending.OUT_OF_STEPS, 26)


@pytest.mark.parametrize("method", HELD)
def test_a_run_in_a_block_can_be_cancelled(site, method):
    site.says(HANG)
    with ThreadPoolExecutor() as pool:
        pool.submit(lambda: until(lambda: site.requests) and site.runtime.cancel(site.key))
        with pytest.raises(CancelledRunError):
            asyncio.run(drain(site.durable(), method, key=site.key))


@pytest.mark.parametrize("way", ["break", "cancel", "raise"])
def test_leaving_a_stream_without_a_key_or_cancelling_it_ends_its_run_and_its_request(site, way):
    site.says(edited("one two three", lambda events: [*events[:2], HANG]))

    async def main():
        key = site.key if way == "cancel" else None
        async with site.durable().run_stream("go", key=key, labels={"test": site.key}) as stream:
            async for _ in stream.stream_text(debounce_by=None):
                if way == "raise":
                    raise KeyError(way)
                if way == "break":
                    break
                await stream.cancel()

    if way == "raise":
        with pytest.raises(KeyError):
            asyncio.run(main())
    else:
        asyncio.run(main())
    [stored] = until(lambda: [one for one in site.runtime.runs(labels={"test": site.key}) if one.ending])
    assert stored.ending is (Ending.FAILED if way == "raise" else Ending.CANCELLED) and stored.usage.tokens
    assert site.server.disconnected.acquire(timeout=PATIENCE_S)


def test_a_stream_is_tried_again_only_before_its_first_event(site):
    replies = [edited("one two", lambda events: [*events[:2], HANG_UP]), Wire.error(503)]
    site.says(lambda _: replies.pop())
    with pytest.raises(ModelAPIError):
        asyncio.run(drain(site.durable(), "run_stream"))
    assert site.requests == 2


def test_a_stream_that_stalls_is_not_begun_again(site):
    site.says(edited("one two", lambda events: [*events[:2], HANG]))
    agent, pieces = site.durable(limits=Limits(model_timeout=0.5, backoff=0.001)), []

    async def main():
        async with agent.run_stream("go") as stream:
            async for piece in stream.stream_text(delta=True, debounce_by=None):
                pieces.append(piece)

    with pytest.raises(ModelAPIError):
        asyncio.run(main())
    assert pieces in ([], ["one t"])  # On a slow machine, every attempt may time out before its first event.


def test_structured_output_streams_and_its_function_runs_once(site):
    site.says([("final_result", {"item": "green tea", "count": 2})])

    def place(ctx: RunContext, order: Order) -> Order:
        site.deeds += [] if ctx.partial_output else [order.count]
        return order

    async def main(agent):
        async with agent.run_stream("go", key=site.key) as stream:
            return [one async for one in stream.stream_output(debounce_by=None)][-1]

    agent = site.durable(Agent(site.model, output_type=place))
    assert asyncio.run(main(agent)) == asyncio.run(main(agent)) == Order(item="green tea", count=2)
    assert (site.requests, site.deeds) == (1, [2])


def test_a_tool_may_stream_another_agent_whose_tool_waits_for_approval(site):
    site.says([("delegate", {})], "{}", help=[pay(1), "{}"])
    helper = site.durable(name="helper", tools={"pay": {"needs_approval": True}})

    async def delegate(ctx: RunContext) -> str:
        async with helper.run_stream("help", usage=ctx.usage) as stream:
            return await stream.get_output()

    with ThreadPoolExecutor() as pool:
        running = pool.submit(site.durable(Agent(site.model, tools=[delegate])).run_sync, "go", key=site.key)
        assert waiting(site.runtime, site.key)[0].approve()
        result = running.result(PATIENCE_S)
    assert (result.output, result.usage.total_tokens) == ("paid 1 to Ann", 52)
    assert site.runtime.get(site.key).usage.tokens == 52


@pytest.mark.parametrize("method", ["run", "run_stream"])
def test_another_providers_requests_are_retried_and_stored_too(runtime, method):
    replies = [
        Messages.reply("paid"),
        Messages.reply(calls=[("c", "pay", {"euros": 1})]),
        Messages.error(500),
    ]

    async def main(site):
        client = site.server.client(is_async=True)
        site.model = AnthropicModel("m", provider=AnthropicProvider(anthropic_client=client))
        agent = site.durable(site.agent(model_settings={"max_tokens": 100}))
        async with client:
            if method == "run":
                return [(await agent.run("go", key=site.key)).output for _ in range(2)]
            return [await drain(agent, method, key=site.key) for _ in range(2)]

    with provider(type("Wire", (Messages,), {"check": Wire.check}), lambda _: replies.pop()) as server:
        site = Site(server, runtime)
        assert asyncio.run(main(site)) == ["paid"] * 2 and (site.requests, site.deeds) == (3, [1])
        assert {one.headers["x-stainless-retry-count"] for one in server.received} == {"0"}


# Refusals.


class Browser(AbstractCapability):
    def durable_unsupported_reason(self, spec):
        return f"it would not survive {spec.engine_name}"


@pytest.mark.parametrize(
    ("capability", "words"), [(BatchModelRequests(), "no steps"), (Browser(), "not survive agentgpu")]
)
def test_a_capability_that_cant_be_made_safe_is_refused(site, capability, words):
    with pytest.raises(InvalidError, match=words):
        site.durable(site.agent(capabilities=[capability]))


def test_a_capability_that_is_known_only_in_the_run_is_refused_then(site):
    with pytest.raises(InvalidError, match="not survive"):
        site.durable(site.agent(capabilities=[lambda _: Browser()])).run_sync("go")


@dataclass
class Secret:
    token: pydantic.SecretStr


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"deps": Secret(pydantic.SecretStr("hunter2"))}, "deps=function"),
        ({"toolsets": [object()]}, "`toolsets` can't be stored"),
        ({"output_type": list[int]}, "`output_type` can't be stored"),
        ({"model_settings": {"extra_headers": {"authorization": "hunter2"}}}, "secret"),
    ],
)
def test_an_argument_that_no_other_process_could_have_is_refused(site, arguments, words):
    with pytest.raises(InvalidError, match=words):
        site.durable().run_sync("go", **arguments)


def test_bad_options_are_named(site):
    with pytest.raises(InvalidError, match="name"):
        Durable(site.agent())
    with pytest.raises(InvalidError, match=r"pydantic_ai\.Agent"):
        Durable("agent", name="a")
    with pytest.raises(InvalidError, match="function"):
        site.durable(deps=Secret("x"))
    with pytest.raises(InvalidError, match="no tool 'pya'; it has pay"):
        site.durable(tools={"pya": {"needs_approval": True}})
    with pytest.raises(TypeError, match="'kee'"):
        site.durable().run_sync("go", kee="k")


def test_a_change_that_a_replay_would_miss_is_refused(site):
    site.says([("edit", {})], "{}")

    def history(ctx: RunContext):
        ctx.messages.pop(0)

    def locks(ctx: RunContext):
        ctx.deps.append(threading.Lock())

    for tool, error in (history, UserError), (locks, InvalidError):
        agent = Agent(site.model)
        agent.tool(name="edit")(tool)
        with pytest.raises(error, match="replay would miss"):
            site.durable(agent).run_sync("go", deps=[])


def test_with_a_function_for_deps_none_of_them_is_stored(site):
    site.says(pay(1), "{}")
    site.durable(deps=lambda _: None).run_sync("go", deps={"token": "hunter2"}, key=site.key)
    stored = json.dumps([bytes(one).decode() for one in site.runtime.store.read_all(site.key).values()])
    assert "paid 1" in stored and "hunter2" not in stored
