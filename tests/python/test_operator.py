"""What agentgpuctl says of runs and does to them is what Python says and does."""

import asyncio
import json
import math
import threading
import time
from dataclasses import asdict
from datetime import date
from enum import Enum
from typing import Annotated, Literal

import pydantic
import pytest
from agentgpu import (
    Agent,
    Budget,
    Ending,
    File,
    InvalidError,
    Limits,
    MemoryStore,
    ModelError,
    Reply,
    Runtime,
    ToolResult,
    UserMessage,
    tool,
)
from agentgpu._runs import approval_answers
from fixtures import shop
from operated import AWKWARD, Operator, asked, awkward, eventful, priced, refund, refunder
from scripted import PATIENCE_S, Script, calls, inspect, results, stored_keys, until
from test_migration import FIRST_RELEASE, files, sharing, unpack  # noqa: F401


def as_row(info):
    row = {name: value for name, value in asdict(info).items() if name not in ("began", "ended")}
    dates = {"began_ms": info.began, "ended_ms": info.ended}
    return row | {name: one and round(one.timestamp() * 1000) for name, one in dates.items()}


def as_step(message):
    def as_call(call):
        return {"tool": call.name, "arguments": call.arguments, "id": call.id}

    if isinstance(message, UserMessage):
        return {"kind": "user", "text": message.text}
    if isinstance(message, ToolResult):
        step = {
            "kind": "result",
            "text": message.text,
            "outcome": message.outcome,
            "call": as_call(message.call),
        }
        return step | ({"answered_by": message.answered_by} if message.answered_by else {})
    step = {
        name: getattr(message, name) for name in ("text", "stop", "input_tokens", "output_tokens", "cost")
    }
    return step | {"kind": "reply", "calls": [as_call(call) for call in message.tool_calls]}


def check_shown(shown, result):
    extra = "turn", "step", "spans", "sub_agent", "attachments"
    steps = [{name: one for name, one in step.items() if name not in extra} for step in shown["steps"]]
    assert [step for step in steps if step["kind"] != "end"] == [as_step(one) for one in result.messages]
    assert (shown["ending"], shown["reason"], shown["labels"]) == (
        result.ending,
        result.reason,
        result.labels,
    )
    assert shown["usage"] == asdict(result.usage) and "incomplete" not in shown


def kinds(step):
    return [span["kind"] for span in step.get("spans", ())]


def test_runs_are_filtered_and_paged_as_in_python(service, operator):
    def model(request):
        if request.messages[-1].text == "fail":
            raise ModelError("no\0way", retry=False)
        return priced(Reply("done"))

    agents = [Agent(model, name=name, runtime=service) for name in ("a", "b")]
    for n in range(12):
        labels = {"tenant": f"t={n % 3}", "odd": str(n % 2)}
        agents[n % 2].run("fail" if n % 4 == 0 else "go", key=f"run {n}" if n % 5 else None, labels=labels)
    chat = agents[0].chat(key="chat")
    chat.say("go"), chat.say("fail")
    asked(refunder(service).start("go", key="asks"))

    everything = list(service.runs())
    assert len(everything) == 15 and everything[0].state == "waiting"
    moment = everything[0].began.replace(microsecond=0)
    for flags, named in [
        ([], {}),
        (["--agent", "a"], {"agent": "a"}),
        (["--ending", "failed"], {"ending": "failed"}),
        (["--label", "tenant=t=1", "--label", "odd=0"], {"labels": {"tenant": "t=1", "odd": "0"}}),
        (["--key", "chat"], {"key": "chat"}),
        (["--under-way"], {"under_way": True}),
        (["--since", moment.isoformat()], {"since": moment}),
        (["--since", "1d", "--until", "2999-01-01"], {}),
        (["--after", everything[4].cursor], {"after": everything[4].cursor}),
    ]:
        expected = [as_row(one) for one in service.runs(**named)]
        assert expected and operator("runs", *flags)["runs"] == expected
    assert operator("runs", "--until", "1h")["runs"] == []
    assert operator("runs", "--until", moment.strftime("%Y-%m-%d %H:%M+02:00"))["runs"] == []

    pages = [operator("runs", "--limit", 5)]
    while "next" in pages[-1]:
        pages.append(operator("runs", "--limit", 5, "--after", pages[-1]["next"]))
    assert [page["runs"] for page in pages] == [[*map(as_row, everything[at : at + 5])] for at in (0, 5, 10)]

    for flag, group_of in (
        ("agent", lambda one: one.agent),
        ("label:tenant", lambda one: one.labels.get("tenant")),
    ):
        sums = operator("runs", "--sum", flag)
        groups = {group_of(one) for one in everything}
        expected = {name: [one.usage.cost for one in everything if group_of(one) == name] for name in groups}
        found = {one["group"]: (one["runs"], one["usage"]["cost"]) for one in sums["groups"]}
        assert found == {name: (len(costs), sum(costs)) for name, costs in expected.items()}
        assert (sums["total"]["runs"], sums["total"]["under_way"], sums["total"]["usage"]["cost"]) == (
            15,
            1,
            2.5,
        )


def test_wrong_usage_names_its_cause(operator):
    assert ", ".join(Ending) in operator.text("runs", "--ending", "faild", code=2)
    for arguments, cause in [
        (["runs", "--label", "acme"], "NAME=VALUE"),
        (["runs", "--since", "yesterday"], "such as"),
        (["runs", "--until", "2026-04-31"], "such as"),
        (["runs", "--after", "17"], "no cursor"),
        (["runs", "--sum", "tenant"], "label:NAME"),
        (["runs", "--agent", ""], "empty"),
        (["approve", "x", "--arguments", "[1]"], "an object"),
        (["approve", "x", "--arguments", "{euros: 1}"], "column 2"),
        (["approve", "x", "--arguments", f'{{"n": {10**30}}}'], "64 bits"),
        (["approve", "x", "--arguments", "[" * 50_000], "nested"),
        (["deny", "x", "--by", "é" * 201], "200 characters"),
        (["deny", "x", "--reason", "\udcff"], "UTF-8"),
    ]:
        assert cause in operator(*arguments, code=2)["error"]
    assert "no run has the key 'x'" in operator.text("run", "x", code=1)
    assert operator("approve", "x", code=1) == {"id": "x", "approved": False}
    assert operator("cancel", "x", code=1) == {"key": "x", "cancelled": False}


def test_a_run_shows_its_attempts_waits_and_sub_agents(service, operator):
    run = eventful(service).start("Refund 17.", key="job", labels={"tenant": "acme"})
    approval = asked(run)

    shown = operator("run", "job")
    (waiting,) = [step for step in shown["steps"][-1]["sub_agent"]["steps"] if "session" in step]
    assert (shown["state"], shown["usage"]["cost"], shown["usage"]["tool_calls"]) == ("waiting", 0.75, 3)
    assert (waiting["state"], waiting["session"]) == ("asking", f"agentgpu/tool/{approval.id}")
    assert (kinds(waiting), waiting["spans"][0]["to_ms"]) == (["approval"], None)
    assert f'waiting for approval  {{"euros": 250}}  id {approval.id}' in operator.text("run", "job")

    # Each of its sessions leads to it.
    origins = {
        (one["program"][:9], one.get("tool"), one.get("of")) for one in operator("sessions")["sessions"]
    }
    calls_under_way = {
        ("tool_call", "clerk", "job"),
        ("tool_loop", "clerk", "job"),
        ("tool_call", "refund", "job"),
    }
    assert origins == {("tool_loop", None, None), *calls_under_way}
    assert 'refund, of the run "job"' in operator.text("session", waiting["session"])
    assert operator("run", approval.id)["key"] == operator("run", waiting["session"])["key"] == "job"

    listed = [{"id": approval.id, "key": "job", "tool": "refund", "arguments": {"euros": 250}}]
    for found in operator("approvals"), operator("approvals", "job"):
        assert found["approvals"][0].pop("asked_ms") >= shown["began_ms"] and found["approvals"] == listed
    assert operator("approvals", "another")["approvals"] == []
    assert operator("approve", approval.id, "--by", "billing")["approved"]

    result = run.result(PATIENCE_S)
    check_shown(shown := operator("run", "job"), result)
    _, first, lookup, _, _, clerk, last, _ = shown["steps"]
    assert (kinds(first), first["spans"][0]["text"]) == (["failed", "backoff", "model"], "overloaded")
    assert (kinds(lookup), lookup["spans"][0]["text"]) == (
        ["failed", "backoff", "tool"],
        "Error: the database is busy",
    )
    assert kinds(last) == ["model"]
    task, asking, paid, answer, end = clerk["sub_agent"]["steps"]
    assert [task["text"], paid["text"], answer["text"], end["ending"]] == [
        "pay it back",
        "refunded 250",
        "done",
        "done",
    ]
    assert (kinds(paid), paid["answered_by"]) == (["approval", "tool"], "billing")
    dates = [
        span[edge]
        for step in (first, lookup, asking, paid, last)
        for span in step["spans"]
        for edge in ("from_ms", "to_ms")
    ]
    assert dates == sorted(dates)


def test_a_wait_for_a_budget_and_a_cancelled_call_are_shown(service, operator):
    async def model(request):
        if request.messages[0].text == "hold":
            is_holding.set()
            await asyncio.Event().wait()
        return "done"

    is_holding, limits = threading.Event(), Limits(shared=Budget("acme", cost=1, reserve=1), backoff=0.01)
    agent = Agent(model, limits=limits, runtime=service)
    holder = agent.start("hold", key="holds")
    assert is_holding.wait(PATIENCE_S)
    waiter = agent.start("go", key="waits")
    until(lambda: inspect(service, "waits").state == "reserving")
    assert kinds(operator("run", "waits")["steps"][-1]) == ["limit"]
    shown = operator("run", "holds")
    assert (shown["state"], kinds(shown["steps"][-1])) == ("running", ["model"])

    time.sleep(0.01)  # A shorter wait is not stored.
    assert operator("cancel", "holds") == {"key": "holds", "cancelled": True}
    assert holder.result(PATIENCE_S).ending is Ending.CANCELLED and waiter.result(PATIENCE_S).ok
    assert kinds(operator("run", "holds")["steps"][-1])[-1] == "stopped"
    wait, call = operator("run", "waits")["steps"][1]["spans"]
    assert (wait["kind"], wait["text"], call["kind"]) == ("limit", "acme", "model")
    assert not operator("cancel", "holds", code=1)["cancelled"] and not service.cancel("holds")


def test_failed_attempts_are_shown_at_once_and_outlast_their_process(socket, service, operator):
    def model(request):
        raise ModelError("overloaded", status=503, retry_after=3600)

    with Runtime(socket=socket) as first:
        Agent(model, name="a", runtime=first).start("go", key="k")
        until(lambda: getattr(inspect(service, "k"), "state", None) == "backing_off")
        assert kinds(operator("run", "k")["steps"][-1]) == ["failed", "backoff"]
    (run,) = Agent(model, name="a", runtime=service).recover()
    assert next(iter(run)).cause == "overloaded"
    run.cancel()
    assert run.result(PATIENCE_S).ending is Ending.CANCELLED
    assert operator("run", "k")["steps"][-1]["spans"][0]["text"] == "overloaded"


def test_a_chat_and_unusual_values_are_read_as_python_reads_them(service, operator):
    def model(request):
        if request.messages[-1].text == "fail":
            raise ModelError("down")
        return priced(Reply(f"{len(request.messages)} \0 😀"))

    agent = Agent(model, limits=Limits(attempts=2, backoff=0.01), runtime=service)
    earlier = refunder(service, tool(refund.function)).run("go")
    assert operator("run", earlier.key)["usage"] == asdict(earlier.usage)
    assert "only a run with a key" in operator("run", earlier.key)["incomplete"]
    with agent.chat(key="chat", history=earlier.messages) as chat:
        chat.say(["read", File(b"12345", name="a.txt", media_type="text/plain")])
        chat.say("fail")
        service.send("chat", "meanwhile")
        result = chat.say("again", labels={"turn": "last"})
    check_shown(shown := operator("run", "chat"), result)
    assert shown["steps"][4]["attachments"] == [{"name": "a.txt", "type": "text/plain", "bytes": 5}]
    ends = [(step["turn"], step["ending"], kinds(step)) for step in shown["steps"] if step["kind"] == "end"]
    assert ends == [(1, "done", []), (2, "failed", ["failed", "backoff", "failed"]), (3, "done", [])]

    model = Script(calls("nothing", a=math.nan, b=-math.inf, c=10**30, d="\\ud800 NaN"), "half \ud800 😀")
    Agent(model, runtime=service).run("go", key="odd")
    _, _, failed, answer, _ = operator("run", "odd")["steps"]
    assert failed["call"]["arguments"] == {"a": "NaN", "b": "-Infinity", "c": str(10**30), "d": "\\ud800 NaN"}
    assert answer["text"] == "half \\ud800 😀"

    service.store.write([("odd", "reply 2", b'{"text": ')], (), ())
    shown = operator("run", "odd")
    assert "'reply 2'" in shown["incomplete"] and len(shown["steps"]) == 3 and shown["ending"] == "done"


def test_a_retried_run_shows_each_ending(service, operator):
    def fail(step):
        raise ModelError("down", retry=False)

    model = Script(priced(calls("nothing")), fail)
    agent = Agent(model, runtime=service)
    agent.run("go", key="job")
    model.replies = (priced(Reply("done")),)
    result = agent.retry("job")
    check_shown(shown := operator("run", "job"), result)
    assert [step["ending"] for step in shown["steps"] if step["kind"] == "end"] == ["failed", "done"]
    assert shown["began_ms"] <= shown["steps"][1]["spans"][0]["from_ms"]


@pytest.mark.parametrize(
    ("flags", "answer"),
    [
        (["approve"], lambda one: one.approve()),
        (
            ["approve", "--by", "é", "--arguments", '{"euros": 20}'],
            lambda one: one.approve(arguments={"euros": 20}, by="é"),
        ),
        (["approve", "--arguments", '{"euros": 250}'], lambda one: one.approve(arguments={"euros": 250})),
        (["deny"], lambda one: one.deny()),
        (["deny", "--by", "é", "--reason", AWKWARD], lambda one: one.deny(AWKWARD, by="é")),
    ],
)
def test_an_answer_has_the_same_effect_as_pythons(service, operator, flags, answer):
    theirs, ours = (refunder(service).start("go", key=key) for key in ("theirs", "ours"))
    approval = asked(ours)
    assert answer(asked(theirs))
    operator(*flags, approval.id)
    operator(*flags, approval.id, code=1)
    assert not approval.approve() and not approval.deny()
    assert ours.result(PATIENCE_S).messages == theirs.result(PATIENCE_S).messages


def test_of_many_who_answer_at_once_one_counts(durable):
    operator = Operator("--socket", durable.socket)
    for number in range(3):
        run = refunder(durable).start("go", key=f"job {number}")
        approval = asked(run)
        flags = {f"ctl {n}": ["approve", "--arguments", f'{{"euros": {n}}}'] for n in (1, 2)} | {
            "no": ["deny"]
        }
        rivals = {name: operator.start(*one, approval.id, "--by", name) for name, one in flags.items()}
        if number:
            operator("approvals")  # By now they are on their way.
        winners = ["python 3"] * approval.approve(arguments={"euros": 3}, by="python 3")
        winners += [name for name, rival in rivals.items() if rival.communicate() and rival.returncode == 0]
        (result,) = results(run.result(PATIENCE_S).messages)
        assert winners == [result.answered_by]
        assert (
            result.outcome == "denied"
            if winners == ["no"]
            else result.text.endswith(f"refunded {winners[0][-1]}")
        )
    until(lambda: sorted(stored_keys(durable)) == ["job 0", "job 1", "job 2"])


def test_a_yes_whose_giver_died_is_passed_on_and_ours_does_not_count(service, operator):
    run = refunder(service).start("go")
    approval = asked(run)
    service.store.add(f"agentgpu/tool/{approval.id}", "verdict", b'{"answered_by":"first"}')
    assert "an earlier approval counts" in operator.text("approve", approval.id, "--by", "second", code=1)
    assert results(run.result(PATIENCE_S).messages)[0].answered_by == "first"


class Colour(Enum):
    RED = "red"


class Line(pydantic.BaseModel, extra="forbid"):
    count: Annotated[int, pydantic.Field(gt=0, le=9)]
    parts: list["Line"] = []


def test_edits_are_checked_as_python_checks_them(service, operator):
    @tool(needs_approval=True)
    def order(
        line: Line | None = None,
        note: Annotated[str, pydantic.Field(min_length=1, max_length=2)] = "x",
        pair: tuple[int, bool] = (1, True),
        tags: frozenset[float] = frozenset(),
        table: dict[str, Colour] | None = None,
        kind: Literal["a", 1] = "a",
        day: date | None = None,
        code: Annotated[str, pydantic.Field(pattern="^a")] = "a",
    ):
        pass

    candidates = {
        "line": [
            {"count": 9},
            {"count": 1.0},
            {"count": 0},
            {"count": 10},
            {"count": 1.5},
            {"count": True},
            {},
            3,
        ],
        "note": ["éé", "", "abc", 1, None],
        "pair": [[2, False], [2], [2, 2], [2, False, 3]],
        "tags": [[1, 2.5], [1, 1.0], ["1"]],
        "table": [{"a": "red"}, {"a": "blue"}],
        "kind": [1, "b", True],
        "day": ["2030-01-02", 5],
        "other": [1],
    }
    candidates["line"] += [{"count": 1, "x": 1}, *({"count": 1, "parts": [{"count": n}]} for n in (0, 1))]
    agent, approval, accepted = refunder(service, order), None, 0
    for name, values in candidates.items():
        for value in values:
            approval = approval or asked(agent.start("go"))
            record = json.loads(service.store.read(f"agentgpu/tool/{approval.id}", "approval"))
            flags = "approve", approval.id, "--arguments", json.dumps({name: value})
            try:
                approval_answers._checked({name: value}, record)
            except InvalidError:
                assert name in operator(*flags, code=1)["error"].partition("are invalid: ")[2]
            else:
                operator(*flags)
                approval, accepted = None, accepted + 1
    assert accepted == 9
    refusal = operator.text("approve", approval.id, "--arguments", '{"code": "ab"}', code=1)
    assert "only Runtime.approve() can check" in refusal and approval.approve(arguments={"code": "ab"})


def test_a_folder_that_no_program_is_using(tmp_path):
    operator = Operator("--folder", tmp_path / "state")
    with Runtime(tmp_path / "state") as runtime:
        ids = {
            key: asked(refunder(runtime).start("go", key=key)).id for key in ("yes", "no", "cancel", "later")
        }
    assert {one["state"] for one in operator("runs")["runs"]} == {"waiting"}
    assert "when a process serves" in operator.text("approve", ids["yes"], "--arguments", '{"euros": 1}')
    operator("deny", ids["no"], "--reason", "Too much.")
    operator("cancel", "cancel")
    assert not operator("approve", ids["cancel"], code=1)["approved"]
    assert [one["id"] for one in operator("approvals")["approvals"]] == [ids["later"]]
    assert [one["key"] for one in operator("runs", "--orphaned")["runs"]] == ["cancel", "no", "yes"]
    assert "next" in operator("runs", "--orphaned", "--limit", 2)
    shown = operator.text("run", "yes")
    assert "nobody carries it out" in shown and "waiting for a process" in shown

    with Runtime(tmp_path / "state") as runtime:
        assert operator("runs")["runs"] == [as_row(one) for one in runtime.runs()]
        assert not runtime.approve(ids["cancel"]) and not runtime.deny(ids["cancel"])
        runtime.deny(ids["later"])
        ended = {run.key: run.result(PATIENCE_S) for run in refunder(runtime).recover()}
    assert results(ended["yes"].messages)[0].text.endswith("refunded 1")
    assert results(ended["no"].messages)[0].text.endswith("Too much.")
    assert ended["cancel"].ending is Ending.CANCELLED
    check_shown(shown := operator("run", "yes"), ended["yes"])
    assert kinds(shown["steps"][2]) == ["approval", "tool"]


def test_a_call_whose_records_are_elsewhere_is_not_answered(socket, operator):
    with Runtime(socket=socket, store=MemoryStore()) as runtime:
        run = refunder(runtime).start("go", key="job")
        approval = asked(run)
        assert operator("approvals") == {"approvals": [], "elsewhere": 1}
        assert "answer it from Python" in operator.text("approve", approval.id, code=1)
        assert runtime.approvals() == [approval]
        operator("cancel", "job")
        assert run.result(PATIENCE_S).ending is Ending.CANCELLED


def test_runs_of_the_first_release(tmp_path, sharing):  # noqa: F811
    folder = unpack(FIRST_RELEASE, tmp_path) / "state"
    operator, before = Operator("--folder", folder), files(folder)
    approval_id = (tmp_path / "approval").read_text()
    assert "earlier release" in operator.text("approve", approval_id, code=1) and files(folder) == before

    with Runtime(folder) as runtime:
        agent = shop.open_shop(runtime, tmp_path / "deeds")
        check_shown(operator("run", "finished"), agent.run("pay a", key="finished"))
        check_shown(operator("run", "closed chat"), agent.chat(key="closed chat").resume())
        delegated = operator("run", "in a sub-agent")["steps"][-1]["sub_agent"]["steps"][-1]
        assert (delegated["call"]["tool"], delegated["state"]) == ("look", "no_process")
        assert operator("approvals", "waiting")["approvals"][0]["id"] == approval_id
        operator("approve", approval_id, "--arguments", '{"task": "z"}')
        (run,) = agent.recover("waiting")
        result = run.result(PATIENCE_S)
        assert results(result.messages)[0].text.endswith("did refund z")
        check_shown(operator("run", "waiting"), result)
        result = agent.chat(key="open chat").say("say l")
        check_shown(operator("run", "open chat"), result)
        operator("run", "finished", "--report", tmp_path / "old.html")
        assert "without their times" in (tmp_path / "old.html").read_text()


def test_every_text_stays_text_on_a_terminal(service, operator):
    run = awkward(service)
    approval = asked(run)
    printed = [
        operator.text(*one)
        for one in (["approvals"], ["run", AWKWARD], ["approve", approval.id, "--by", AWKWARD])
    ]
    result = run.result(PATIENCE_S)
    lists = [operator.text("runs", *flags) for flags in ([], ["--sum", "agent"], ["--sum", "label:tenant"])]
    assert [text.count("\n") for text in (printed[0], printed[2], *lists)] == [5, 1, 2, 3, 3]
    for text in *printed, *lists, operator.text("run", AWKWARD):
        assert "<script>" in text and text.replace("\n", "").isprintable()
    check_shown(operator("run", AWKWARD), result)
