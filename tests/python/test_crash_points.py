"""A run with every option is killed at one point after another, and `recover` ends it as it would have."""

import itertools
import os
import random
import signal
import threading
from dataclasses import dataclass, replace

import pytest
from agentgpu import Agent, Budget, Context, Image, Limits, Reply, Runtime, UserMessage, tool
from scripted import PATIENCE_S, PNG, calls, results, sessions, until

POINTS = 40


@dataclass
class Customer:
    name: str


@dataclass
class Answer:
    said: list[str]


def make_agent(runtime):
    @tool(safe_to_repeat=True, needs_approval=lambda euros: euros > 100)
    async def refund(euros: int, customer: Context[Customer]):
        return [f"{euros} to {customer.name}", Image(PNG)]

    async def model(request):
        assert request.emit and request.output["required"] == ["said"]
        done = results(request.messages)
        if not done:
            return replace(calls("refund", euros=60), input_tokens=1)
        if not isinstance(request.messages[-1], UserMessage):
            return Reply("no JSON", input_tokens=1)
        pictures = [one for message in (request.messages[0], *done) for one in message.attachments]
        said = request.instructions, done[0].text.splitlines()[-1], done[0].answered_by, str(len(pictures))
        return Reply('{"said": ["%s", "%s", "%s", "%s"]}' % said, input_tokens=1)  # noqa: UP031

    async def instructions(customer):
        return f"help {customer.name}"

    async def shout(request):
        return replace(request, instructions=request.instructions.upper())

    async def double(call):
        return {"euros": 2 * call.arguments["euros"]}

    def approver(approval):
        assert approval.arguments == {"euros": 120}
        approval.approve(arguments={"euros": 20}, by="sam")
        return True

    hooks = {"instructions": instructions, "before_model": shout, "before_tool": double, "approver": approver}
    return Agent(model, [refund], name="a", context=Customer, runtime=runtime, **hooks)


def budget_of(key):
    return Budget(key, tokens=1000, reserve=1)


def go(agent, key, is_chat):
    options = {"context": Customer(key), "labels": {"of": key}, "output": Answer, "deltas": True}
    options["limits"] = Limits(shared=budget_of(key), backoff=0.001)
    prompt = ["look", Image(PNG)]
    return agent.chat(key=key).say(prompt, **options) if is_chat else agent.run(prompt, key=key, **options)


def victim(folder, key, is_chat, last_point, counted):
    def count(frame, event, _):
        if event == "call" and "/_runs/" in frame.f_code.co_filename:
            counted.value = next(points)
            if counted.value == last_point:
                os.kill(os.getpid(), signal.SIGKILL)

    points = itertools.count(1)
    threading.setprofile(count)
    go(make_agent(Runtime(folder)), key, is_chat)
    os._exit(0)


@pytest.mark.parametrize("is_chat", [False, True])
def test_every_option_survives_a_kill_at_any_point(tmp_path, processes, is_chat):
    counted, recovered = processes.RawValue("i"), 0

    def run_victim(key, last_point):
        process = processes.Process(target=victim, args=[tmp_path, key, is_chat, last_point, counted])
        process.start()
        process.join()
        return process.exitcode

    with Runtime(tmp_path) as runtime:
        agent = make_agent(runtime)
        assert run_victim("whole", 0) == 0
        stride = counted.value // POINTS
        for point in range(POINTS):
            key = f"k{point}"
            run_victim(key, 1 + point * stride + random.Random(point).randrange(stride))
            until(lambda: not any(one.owned for one in sessions(runtime, "tool_loop")))
            expected = [f"HELP {key.upper()}", f"20 to {key}", "sam", "2"]
            for run in agent.recover():
                result, recovered = run.result(PATIENCE_S), recovered + 1
                assert (result.output, result.labels) == ({"said": expected}, {"of": key})
                assert runtime.balance(budget_of(key)).spent == result.usage.tokens >= 3
            if not is_chat:
                assert go(agent, key, is_chat).output == Answer(expected)
    assert recovered > POINTS // 2
