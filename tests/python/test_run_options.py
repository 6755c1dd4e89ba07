"""A run's output type, context, labels, limits and attachments."""

import asyncio
import gc
import threading
from dataclasses import dataclass, replace

import pytest
from agentgpu import (
    Agent,
    Budget,
    Context,
    Ending,
    File,
    Image,
    InvalidError,
    Limits,
    Reply,
    RunError,
    Runtime,
    UserMessage,
    tool,
)
from pydantic import BaseModel, SecretStr
from scripted import PATIENCE_S, PNG, Script, calls, counting, echo, results, until

QUICK = Limits(backoff=0.001)


class Answer(BaseModel):
    euros: int


@dataclass
class Customer:
    name: str


def attempts(*texts):
    def model(request):
        model.requests.append(request)
        return Reply(texts[min(request.attempt, len(texts)) - 1], input_tokens=1)

    model.requests = []
    return model


@pytest.mark.parametrize(
    ("kind", "text", "value"),
    [
        (Answer, '{"euros": 5}', Answer(euros=5)),
        (Answer, ' ```json\n{"euros": 5}\n```\n', Answer(euros=5)),
        (list[Answer], '{"value": [{"euros": 5}]}', [Answer(euros=5)]),
        (list[Answer], '[{"euros": 5}]', [Answer(euros=5)]),
        (Customer | None, '{"value": null}', None),
        (dict[str, int], '{"value": 1}', {"value": 1}),
        (bool, "false", False),
    ],
)
def test_an_answer_has_its_type_also_when_it_is_read_again(durable, kind, text, value):
    model = attempts(text)
    agent = Agent(model, output=kind, runtime=durable)
    for _ in range(2):
        result = agent.run("go", key="k")
        assert result.ok and result.output == value
    assert [request.output["type"] for request in model.requests] == ["object"]


def test_an_invalid_answer_goes_back_with_its_errors_and_uses_an_attempt(runtime):
    model = attempts("five", '{"euros": "five"}', '{"euros": 5}')
    result = Agent(model, output=Answer, limits=QUICK, runtime=runtime).run("go")
    assert (result.output, result.usage.steps, result.usage.tokens) == (Answer(euros=5), 1, 3)
    assert [message.text for message in result.messages] == ["go", '{"euros": 5}']
    _, second, third = ([message.text for message in request.messages] for request in model.requests)
    assert second[1] == "five" and "not JSON" in second[2]
    assert third[1] == '{"euros": "five"}' and "euros: Input should be a valid integer" in third[2]


def test_answers_that_stay_invalid_fail_the_run(runtime):
    result = Agent(attempts("{}"), output=Answer, limits=QUICK, runtime=runtime).run("go")
    assert (result.ending, result.output, result.usage.tokens) == (Ending.FAILED, None, 5)
    assert "euros: Field required" in result.reason


def test_a_stored_answer_of_another_type_is_an_error(durable):
    Agent(attempts('{"euros": 5}'), output=Answer, runtime=durable).run("go", key="k")
    with pytest.raises(RunError, match="name: Field required"):
        Agent(attempts(""), output=Customer, runtime=durable).run("go", key="k")


def test_each_turn_may_have_its_own_output_and_labels(runtime):
    with Agent(Script('{"euros": 5}', "thanks", "[1]"), output=Answer, runtime=runtime).chat(
        labels={"a": "b"}
    ) as chat:
        turns = (
            chat.say("one"),
            chat.say("two", output=str, labels={"c": "d"}),
            chat.say("3", output=list[int]),
        )
        assert chat.resume().output == [1]
    assert [turn.output for turn in turns] == [Answer(euros=5), None, [1]]
    assert [turn.labels for turn in turns] == [{"a": "b"}, {"c": "d"}, {"a": "b"}]


def whose(context: Context[Customer]):
    return context.name


def test_one_agent_serves_every_tenant_with_that_ones_context(runtime):
    async def model(request):
        if len(request.messages) == 1:
            return Reply("", [*calls("whose").tool_calls, *calls("inner", task="a").tool_calls])
        return " ".join(
            [request.instructions, request.context.name, *(one.text for one in results(request.messages))]
        )

    async def main():
        return await asyncio.gather(*(agent.arun("go", context={"name": name}) for name in names))

    names = [f"t{number}" for number in range(20)]
    inner = Agent(
        lambda request: request.messages[-1].text if results(request.messages) else calls("whose"),
        [whose],
        name="inner",
    )
    agent = Agent(
        model, [whose, inner], context=Customer, instructions=lambda customer: customer.name, runtime=runtime
    )
    assert [result.text for result in asyncio.run(main())] == [" ".join([name] * 4) for name in names]


def test_a_key_gives_nothing_to_a_caller_with_another_context(durable):
    def model(request):
        assert may_answer.wait(PATIENCE_S)
        return request.context.name

    may_answer = threading.Event()
    agent = Agent(model, context=Customer, runtime=durable)
    run = agent.start("go", key="k", context=Customer("a"))
    for _ in "under way", "ended":
        with pytest.raises(RunError, match="another context"):
            agent.run("go", key="k", context=Customer("b"))
        may_answer.set()
        assert run.result(PATIENCE_S) == agent.run("go", key="k", context=Customer("a"))


def test_a_key_is_refused_to_a_run_with_another_budget(durable):
    def model(request):
        may_answer.wait(PATIENCE_S)
        return "for a"

    may_answer = threading.Event()
    a, b = (Limits(shared=Budget(name, tokens=100, reserve=1)) for name in "ab")
    agent = Agent(model, runtime=durable)
    run = agent.start("go", key="k", limits=a)
    for _ in "under way", "ended":
        with pytest.raises(RunError, match="another shared budget"):
            agent.run("go", key="k", limits=b)
        may_answer.set()
        assert run.result(PATIENCE_S) == agent.run("go", key="k", limits=a)
    with pytest.raises(InvalidError, match="takes a Budget"):
        durable.balance("a")


class Login(BaseModel):
    token: SecretStr


@pytest.mark.parametrize(
    ("settings", "options", "cause"),
    [
        ({"context": Customer}, {}, "no valid Customer"),
        ({"context": Customer}, {"context": {"name": 5}}, "name: Input should be a valid string"),
        ({"context": Login}, {"context": Login(token="t")}, "Keep secrets"),
        ({"context": str}, {"context": "x" * (1 << 20)}, "at most 1,048,576 bytes"),
        ({"context": threading.Lock().__class__}, {}, "in closures"),
        ({}, {"context": Customer("a")}, "needs its type"),
        ({"tools": [whose]}, {}, "needs its type"),
        ({}, {"output": threading.Event}, "has a JSON Schema"),
        ({}, {"labels": {"tenant": 5}}, "labels are texts"),
        ({}, {"labels": {str(n): "" for n in range(33)}}, "at most 32"),
        ({}, {"limits": {"steps": 5}}, "must be a Limits"),
        ({"instructions": lambda a, b: ""}, {}, "one argument"),
        ({"before_tool": "no"}, {}, "one argument"),
    ],
)
def test_bad_options_are_refused_with_their_cause(runtime, settings, options, cause):
    with pytest.raises(InvalidError, match=cause):
        Agent(Script("done"), runtime=runtime, **settings).run("go", **options)


def test_a_runs_limits_leave_the_agents_others_in_force(runtime):
    budget = Budget("others in force", tokens=1000, reserve=1)
    agent = Agent(
        Script(counting("echo", input_tokens=1)),
        [echo],
        limits=Limits(steps=5, shared=budget),
        runtime=runtime,
    )
    assert agent.run("go", limits=Limits(steps=2)).usage.steps == 2
    assert agent.run("go", limits=Limits(time=float("inf"))).usage.steps == 5
    assert agent.run("go", limits=Limits(shared=None)).usage.steps == 5
    assert runtime.balance(budget).spent == 7


def test_a_turns_limits_add_to_its_chats_and_count_from_its_own_start(runtime):
    budget = Budget("of the chat", tokens=1000, reserve=1)
    agent = Agent(Script(counting("echo", input_tokens=10)), [echo], runtime=runtime)
    with agent.chat(limits=Limits(shared=budget, steps=5)) as chat:
        turns = [
            chat.say("go", limits=limits)
            for limits in (None, Limits(tokens=20), replace(Limits(steps=3), time=60))
        ]
    assert [turn.usage.steps for turn in turns] == [5, 7, 10] and runtime.balance(budget).spent == 100


def test_a_run_whose_context_a_deploy_no_longer_takes_is_stranded(tmp_path):
    model, tools = Script(calls("whose")), [tool(whose, needs_approval=True)]
    with Runtime(tmp_path) as runtime:
        Agent(model, tools, name="deployed", context=Customer, runtime=runtime).start(
            "go", context=Customer("a")
        )
        until(runtime.approvals)
    with Runtime(tmp_path) as runtime:
        for kind in Answer, None:
            gc.collect()
            assert Agent(model, tools, name="deployed", context=kind, runtime=runtime).recover() == []
        assert len(runtime.stranded()) == 1


def test_a_recovered_run_charges_its_own_budget_and_keeps_a_newer_total(tmp_path):
    def model(request):
        if runtime is first:
            is_called.set()
            threading.Event().wait()
        return Reply("done", input_tokens=7)

    def limits(total):
        return Limits(shared=Budget("tenant", tokens=total, reserve=1))

    is_called = threading.Event()
    with Runtime(tmp_path) as first:
        runtime = first
        Agent(model, runtime=runtime).start("go", limits=limits(100))
        assert is_called.wait(PATIENCE_S)
    with Runtime(tmp_path) as runtime:
        agent = Agent(model, runtime=runtime)
        agent.run("go", limits=limits(500))
        assert [run.result(PATIENCE_S).ok for run in agent.recover()] == [True]
        values = runtime._control.inspect(limits(500).shared._key).inspection.vars
        assert (values["total"], values["spent"]) == (500, 14)


def test_attachments_keep_their_order_in_prompts_results_turns_and_histories(durable, tmp_path):
    (tmp_path / "a.csv").write_bytes(b"1,2")
    image, table = Image(PNG), File(tmp_path / "a.csv")
    agent = Agent(Script(calls("look"), "done"), [tool(lambda: ["see", image], name="look")], runtime=durable)
    prompt = [image, "and", table, image]
    expected = [UserMessage("", (image,)), UserMessage("and", (table, image))]
    first = agent.run(prompt, key="k")
    agent.chat(key="c").say(prompt)
    durable._executor.recent_chats.take("c")
    for result in (
        first,
        agent.run(prompt, key="k"),
        agent.chat(key="c").resume(),
        agent.run("on", history=first.messages),
    ):
        assert list(result.messages[:2]) == expected and table.media_type == "text/csv"
        assert [(one.text, list(one.attachments)) for one in results(result.messages)] == [("see", [image])]
    with pytest.raises(RunError, match="another prompt"):
        agent.run([Image(PNG + b"!"), "and", table, image], key="k")


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: Image("/etc/passwd"), "bytes or a Path"),
        (lambda: Image(b"<svg>"), "PNG, JPEG"),
        (lambda: File(b""), "empty"),
        (lambda: File(b"?"), "media_type"),
        (lambda: File(bytes((64 << 20) + 1)), "64 MiB"),
        (lambda: Agent(Script("done")).run([]), "empty list"),
        (lambda: Agent(Script("done")).run(["a", PNG]), "not bytes"),
    ],
)
def test_a_bad_attachment_is_refused(make, cause):
    with pytest.raises(InvalidError, match=cause):
        make()
