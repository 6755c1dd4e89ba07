"""`before_model`, `trim`, `before_tool`, and approvals by a predicate, with edits and names."""

import asyncio
import itertools
import random
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from datetime import date
from typing import Annotated

import pytest
from agentgpu import (
    Agent,
    Ending,
    Image,
    InvalidError,
    Limits,
    Reply,
    Request,
    Runtime,
    ToolCall,
    ToolError,
    ToolResult,
    UserMessage,
    _tokens,
    tool,
    trim,
)
from pydantic import AfterValidator, BaseModel, Field
from scripted import (
    PATIENCE_S,
    PNG,
    Script,
    calls,
    check_history,
    counting,
    echo,
    outcomes,
    results,
    stored_keys,
    until,
)


def test_before_model_changes_the_request_and_not_the_transcript(runtime):
    model = Script("done")
    agent = Agent(
        model,
        context=str,
        before_model=lambda request, context: replace(request, messages=[UserMessage(context)]),
        runtime=runtime,
    )
    assert agent.run("go", context="mine").messages[0] == UserMessage("go")
    assert model.requests[0].messages == [UserMessage("mine")]


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"before_model": lambda request: None}, "must return a Request"),
        ({"before_model": lambda request: 1 / 0}, "ZeroDivisionError"),
        ({"before_model": lambda request: asyncio.Event().wait()}, "no reply came in time"),
        ({"instructions": lambda: None}, "must give a str"),
    ],
)
def test_a_hook_that_fails_fails_its_run_before_the_model(runtime, settings, cause):
    model = Script("done")
    result = Agent(model, limits=Limits(attempts=1, model_timeout=0.3), runtime=runtime, **settings).run("go")
    assert (result.ending, model.requests) == (Ending.FAILED, []) and cause in result.reason
    assert result.reason.startswith("preparing the request failed")


def conversation(rng):
    messages = []
    for turn in range(rng.randrange(1, 5)):
        messages += [UserMessage(f"task {turn} {part}") for part in range(rng.randrange(1, 3))]
        for step in range(rng.randrange(12)):
            messages += [UserMessage(f"task {turn}, and more")] * (rng.random() < 0.1)
            asked = [ToolCall("read", {}, f"{turn}-{step}-{n}") for n in range(rng.randrange(1, 4))]
            messages.append(Reply("", asked))
            for call in asked:
                text = rng.choice(["word ", "1,", "日本"]) * rng.choice([1, 30, 3000])
                messages.append(ToolResult(call, text, attachments=[Image(PNG)] * (rng.random() < 0.1)))
        messages.append(Reply("answer"))
    return messages[:-1]


def test_trim_fits_keeps_the_task_and_parts_no_call_from_its_result():
    for seed in range(300):
        rng = random.Random(seed)
        request, tokens = Request("Be brief.", conversation(rng), ()), rng.choice([400, 2000, 20_000])
        kept = trim(tokens)(request)
        check_history(kept.messages)
        assert _tokens.in_request(kept) <= tokens and isinstance(kept.messages[0], UserMessage)
        said = [one for one in request.messages if isinstance(one, UserMessage)]
        assert all(one in kept.messages for one in said if one.text[:6] == said[-1].text[:6])
        assert getattr(kept.messages[-1], "call", None) == getattr(request.messages[-1], "call", None)
        assert kept is request or _tokens.in_request(request) > tokens - 20


def test_trim_keeps_the_task_through_a_correction_and_fails_if_it_cannot(runtime):
    def model(request):
        step = next(steps)
        firsts.append(request.messages[0].text)
        return counting("echo")(step) if step < 40 else "no" if request.attempt == 1 else "1"

    firsts, steps = [], itertools.count()
    agent = Agent(
        model, [echo], output=int, before_model=trim(800), limits=Limits(backoff=0.001), runtime=runtime
    )
    assert agent.run("add").output == 1 and firsts == ["add"] * 42
    assert "trim(800) has no room" in agent.run("word " * 1000).reason and len(firsts) == 42


def test_a_hook_that_changes_a_message_in_place_changes_only_the_request(runtime):
    def redact(request):
        request.messages[0].text = "***"
        return request

    result = Agent(lambda request: request.messages[0].text, before_model=redact, runtime=runtime).run(
        "secret"
    )
    assert [one.text for one in result.messages] == ["secret", "***"]


def test_with_trim_a_long_run_stays_small_and_mostly_keeps_its_prefix(runtime):
    def model(request):
        seen.append(list(request.messages))
        return "done" if len(seen) == 200 else counting("echo")(len(seen))

    seen = []
    result = Agent(model, [echo], before_model=trim(1500), limits=Limits(steps=None), runtime=runtime).run(
        "go"
    )
    assert len(result.messages) == 400 and max(map(len, seen)) < 150
    assert sum(later[: len(one)] != one for one, later in itertools.pairwise(seen)) < 50


def refund(euros: int, day: date = date(2020, 1, 1)):
    return f"{euros} on {day.isoformat()}"


def in_place(call):
    call.arguments["euros"] = 7


async def refusing(call):
    raise ToolError(f"not {call.arguments['day'].year}")


@pytest.mark.parametrize(
    ("guard", "outcome", "text"),
    [
        (lambda call: None, "succeeded", "50 on 2020-01-01"),
        (lambda call: call, "succeeded", "50 on 2020-01-01"),
        (lambda call: call.arguments | {"day": date(2021, 2, 3)}, "succeeded", "50 on 2021-02-03"),
        (
            lambda call: replace(call, arguments={"euros": call.arguments["euros"] + 1}),
            "succeeded",
            "51 on 2020",
        ),
        (in_place, "succeeded", "7 on 2020-01-01"),
        (refusing, "failed", "Error: not 2020"),
        (lambda call: False, "failed", "before_tool returns None"),
        (lambda call: {"euros": "many"}, "failed", "invalid arguments"),
        (lambda call: asyncio.Event().wait(), "failed", "within 0.5 s"),
    ],
)
def test_before_tool_passes_changes_or_refuses_the_validated_call(guard, outcome, text):
    model = Script(calls("refund", euros="50"), "done")
    with Runtime() as runtime:
        result = Agent(model, [tool(refund, timeout=0.5)], before_tool=guard, runtime=runtime).run("go")
        assert stored_keys(runtime) == []
    assert outcomes(result) == [outcome] and text in results(result.messages)[0].text


def test_a_cancel_does_not_wait_for_before_tool(runtime):
    async def guard(call):
        is_called.set()
        await asyncio.Event().wait()

    is_called = threading.Event()
    run = Agent(Script(calls("echo", "echo")), [echo], before_tool=guard, runtime=runtime).start("go")
    assert is_called.wait(PATIENCE_S)
    run.cancel()
    assert outcomes(run.result(PATIENCE_S)) == ["not_run"] * 2


@pytest.mark.parametrize(
    ("guard", "outcome"), [(refusing, "failed"), (in_place, "failed"), (lambda call: None, "succeeded")]
)
def test_a_guard_that_a_deploy_adds_sees_a_waiting_call(tmp_path, guard, outcome):
    model, tools = Script(calls("refund", euros=5), "done"), [tool(refund, needs_approval=True)]
    with Runtime(tmp_path) as runtime:
        Agent(model, tools, runtime=runtime).start("go")
        until(runtime.approvals)
    with Runtime(tmp_path) as runtime:
        assert runtime.approvals()[0].approve()
        (run,) = Agent(model, tools, before_tool=guard, runtime=runtime).recover()
        assert outcomes(run.result(PATIENCE_S)) == [outcome]


class Payment(BaseModel):
    cents: Annotated[int, AfterValidator(lambda euros: 100 * euros)]
    note: str
    tenant: str = Field("", exclude=True)


@pytest.mark.parametrize("who", ["an approver", "a hook"])
@pytest.mark.parametrize(
    ("change", "paid"),
    [({"note": "y"}, [(500, "y", "b")]), ({"cents": 300}, []), ({"tenant": "a"}, [(500, "x", "a")])],
)
def test_a_change_reaches_the_tool_as_it_was_made_or_the_tool_is_not_run(runtime, who, change, paid):
    def pay(payment: Payment):
        seen.append((payment.cents, payment.note, payment.tenant))

    def approver(approval):
        assert approval.arguments == {"payment": {"cents": 500, "note": "x", "tenant": "b"}}
        return approval.approve(arguments={"payment": approval.arguments["payment"] | change})

    def guard(call):
        vars(call.arguments["payment"]).update(change)

    seen, model = [], Script(calls("pay", payment={"cents": 5, "note": "x", "tenant": "b"}), "done")
    settings = {"approver": approver} if who == "an approver" else {"before_tool": guard}
    Agent(model, [tool(pay, needs_approval=who == "an approver")], runtime=runtime, **settings).run("go")
    assert seen == paid


def test_a_predicate_sees_what_the_guard_has_left(runtime):
    def approver(approval):
        asked.append(approval.arguments["euros"])
        return True

    asked = []
    model = Script(Reply("", [ToolCall("refund", {"euros": euros}) for euros in (5, 60, 500)]), "done")
    tools = [tool(refund, needs_approval=lambda euros: euros > 100)]
    doubling = lambda call: {"euros": 2 * call.arguments["euros"]}  # noqa: E731
    result = Agent(model, tools, before_tool=doubling, approver=approver, runtime=runtime).run("go")
    assert sorted(asked) == [120, 1000]
    assert [one.text.split()[0] for one in results(result.messages)] == ["10", "120", "1000"]


@pytest.fixture
def waiting(durable):
    agent = Agent(
        Script(calls("refund", euros=50), "done"), [tool(refund, needs_approval=True)], runtime=durable
    )
    run = agent.start("go", key="k")
    (approval,) = until(durable.approvals)

    def result():
        assert run.result(PATIENCE_S) == agent.run("go", key="k") and stored_keys(durable) == ["k"]
        return results(run.result().messages)[0]

    return approval, result


def test_an_approver_edits_the_arguments_and_is_named(waiting):
    approval, result = waiting
    for edits, cause in (
        ({"euros": "many"}, "euros: 'many' is not"),
        ({"cents": 1}, "cents"),
        ({"euros": object()}, "JSON"),
    ):
        with pytest.raises(InvalidError, match=cause):
            approval.approve(arguments=edits)
    assert approval.approve(arguments={**approval.arguments, "euros": 20}, by="sam")
    assert result().answered_by == "sam"
    assert (
        result().text == 'The user changed these arguments before approving: {"euros": 20}\n20 on 2020-01-01'
    )


def test_one_who_denies_is_named(waiting):
    approval, result = waiting
    assert approval.deny(by="kim") and not approval.approve(arguments={"euros": 1}, by="sam")
    assert (result().outcome, result().answered_by) == ("denied", "kim")


def test_of_many_answers_at_once_one_counts_with_its_own_edits(waiting):
    def answer(number):
        if number % 4 == 3:
            return approval.deny(f"not {number} on", by=str(number))
        return approval.approve(arguments={"euros": number}, by=str(number))

    approval, result = waiting
    with ThreadPoolExecutor(8) as pool:
        (winner,) = (number for number, won in enumerate(pool.map(answer, range(8))) if won)
    assert result().answered_by == str(winner) and f"{winner} on" in result().text
