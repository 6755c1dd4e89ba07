"""The adapter for Pydantic AI in one process: keys, limits, errors and refusals."""

import asyncio
import json
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import pydantic
import pydantic_site
import pytest
from agentgpu import Ending, InvalidError, Limits, Rate, RunError, flow
from agentgpu.integrations.pydantic_ai import Durable, FailedRunError, LimitError
from agentgpu.models import Price
from provider_server import HANG
from pydantic_ai import (
    Agent,
    ModelHTTPError,
    ModelRetry,
    RunCancelled,
    RunContext,
    UsageLimitExceeded,
    UserError,
)
from pydantic_ai.capabilities import AbstractCapability, BatchModelRequests, RetryOnModelErrors
from pydantic_site import Wire, pay
from scripted import PATIENCE_S, until

site = pydantic_site.site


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
