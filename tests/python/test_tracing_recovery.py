"""A run is one trace and one span, whichever processes carry it out."""

import json
import signal
from datetime import datetime
from types import SimpleNamespace

import pytest
import traced
from agentgpu import Agent, Approval, ClosedError, Reply, Runtime, tool
from opentelemetry import trace
from scripted import PATIENCE_S, Script, calls, until
from traced import shop, span, take_a_moment, tree


def written(folder):
    """The spans in the file of a console exporter, with as much of the SDK's form as `tree` reads."""
    text, found = (folder / "spans.json").read_text(), []
    while text := text.lstrip():
        one, end = json.JSONDecoder().raw_decode(text)
        text = text[end:]
        context = SimpleNamespace(**{name: int(one["context"][name], 16) for name in ("trace_id", "span_id")})
        parent = one["parent_id"] and SimpleNamespace(span_id=int(one["parent_id"], 16))
        start_ns = round(datetime.fromisoformat(one["start_time"]).timestamp() * 1e6) * 1000
        found.append(SimpleNamespace(name=one["name"], context=context, parent=parent, start_time=start_ns))
    return found


def without(name, nodes):
    return [
        [node[0], *without(name, node[1:])] if isinstance(node, list) else node
        for node in nodes
        if node != name
    ]


@pytest.mark.parametrize("place", ["look_up", "model", "refund"])
def test_after_a_kill_every_exported_span_gets_its_parent(tmp_path, processes, spans, place):
    with Runtime(tmp_path / "state") as runtime:
        victim = processes.Process(target=traced.die, args=(tmp_path, place, traced.writing_provider))
        victim.start()
        victim.join(PATIENCE_S)
        assert victim.exitcode == -signal.SIGKILL
        (run,) = until(shop(runtime).recover)
        assert run.result().ok

    both = written(tmp_path) + spans()
    assert len({one.context.trace_id for one in both}) == 1
    refunds = ["work in refund"] * (2 if place == "refund" else 1)
    billing = ["invoke_agent billing", "chat", ["execute_tool refund", *refunds], "chat"]
    thinking = ["retry", "work in model", "work in model"] if place == "model" else ["work in model"]
    steps = ["chat", ["execute_tool look_up", "work in look_up"], ["chat", *thinking]]
    assert without("take_over", tree(both)) == [
        ["invoke_agent clerk", *steps, ["execute_tool billing", billing], "chat"]
    ]
    starts = {one.context.span_id: one.start_time for one in both}
    assert all(starts[one.parent.span_id] <= one.start_time + 1000 for one in both if one.parent)
    assert spans("invoke_agent clerk")[0].attributes["gen_ai.usage.input_tokens"] == 60
    assert len(spans("take_over")) == 1
    look_up = [one.attributes.get("error.type") for one in spans("execute_tool look_up")]
    assert look_up == (["unknown"] if place == "look_up" else [])


@tool(needs_approval=True)
def pay():
    with span("paying"):
        pass


def cashier(runtime):
    model = Script(
        Reply("hello", (), 5, 1), lambda _: take_a_moment() or calls("pay"), Reply("paid", (), 7, 2)
    )
    return Agent(model, [pay], name="cashier", runtime=runtime)


def leave_waiting_for_approval(folder):
    with Runtime(folder) as runtime:
        chat = cashier(runtime).chat(key="till")
        with span("greeting"):
            chat.say("hello")
        with span("request"):
            steps = chat.stream("pay")
            approval = next(step for step in steps if isinstance(step, Approval))
    with pytest.raises(ClosedError):
        list(steps)
    return approval.id


@pytest.mark.parametrize("approves_first", [False, True])
def test_a_turn_that_is_handed_over_stays_below_its_request(durable, tmp_path, spans, approves_first):
    approval = leave_waiting_for_approval(tmp_path / "state")
    if approves_first:
        assert durable.approve(approval)
    with span("sweep"):
        (run,) = until(cashier(durable).recover)
    if not approves_first:
        assert durable.approve(approval)
    assert run.result().ok

    paying = ["execute_tool pay", "wait_for_approval", "paying"]
    assert tree(spans()) == [
        ["greeting", ["invoke_agent cashier", "chat"]],
        ["request", ["invoke_agent cashier", "chat", paying, "leave", "take_over", "chat"]],
        "sweep",
    ]
    (wait,), (leave,), (take_over,) = spans("wait_for_approval"), spans("leave"), spans("take_over")
    assert wait.start_time < leave.start_time < take_over.start_time < wait.end_time
    assert [link.context.span_id for link in take_over.links] == [spans("sweep")[0].context.span_id]
    assert spans("invoke_agent cashier")[1].attributes["gen_ai.usage.input_tokens"] == 7
    assert all(one.status.is_ok for one in spans())


def test_a_tracer_that_chooses_all_ids_itself_gets_a_span_for_each_process(
    durable, tmp_path, tracer_provider, spans, monkeypatch
):
    def get_tracer(name, *_):
        tracer = type(tracer_provider).get_tracer(tracer_provider, name)
        return SimpleNamespace(
            start_span=tracer.start_span, start_as_current_span=tracer.start_as_current_span
        )

    monkeypatch.setattr(trace, "_TRACER_PROVIDER", SimpleNamespace(get_tracer=get_tracer))
    approval = leave_waiting_for_approval(tmp_path / "state")
    (run,) = until(cashier(durable).recover)
    assert durable.approve(approval) and run.result().ok
    second = [
        "invoke_agent cashier",
        "take_over",
        ["execute_tool pay", "wait_for_approval", "paying"],
        "chat",
    ]
    first = ["invoke_agent cashier", "chat", ["execute_tool pay", "wait_for_approval"], second]
    assert tree(spans())[1] == ["request", first]


def test_runs_stay_whole_through_rolling_restarts_and_unloading(durable, tmp_path, spans):
    @tool(needs_approval=True)
    def refund():
        with span("refunding"):
            take_a_moment()

    def agent(runtime):
        def slowly(reply):
            return lambda _: take_a_moment() or reply

        billing = Agent(Script(slowly(calls("refund")), slowly("refunded")), [refund], name="billing")
        model = Script(slowly(calls("billing", task="go")), slowly(Reply("done", (), 7, 1)))
        return Agent(model, [billing], name="clerk", runtime=runtime)

    def worker(work):
        with (
            Runtime(tmp_path / "state") as runtime,
            runtime.serve([clerk := agent(runtime)], drain=PATIENCE_S),
        ):
            work(clerk)

    def start(clerk):
        for key in keys:
            with span("request"):
                clerk.start("go", key=key)

    def approve(_):
        until(lambda: len(durable.approvals()) == len(keys))
        assert all(approval.approve() for approval in durable.approvals())

    keys = [f"order {number}" for number in range(10)]
    worker(start)
    worker(lambda _: until(lambda: spans("take_over") or len(durable.approvals()) == len(keys)))
    worker(approve)
    worker(lambda _: until(lambda: len(spans("invoke_agent clerk")) == len(keys)))

    refunding = ["execute_tool refund", "wait_for_approval", "refunding"]
    billing = ["execute_tool billing", ["invoke_agent billing", "chat", refunding, "chat"]]
    whole = ["request", ["invoke_agent clerk", "chat", billing, "chat"]]
    assert without("leave", without("take_over", tree(spans()))) == [whole] * len(keys)
    assert len(spans("leave")) == len(spans("take_over")) >= len(keys)
    assert all(one.status.is_ok for one in spans())
