"""Sending signals to flows with agentgpuctl."""

import json

from agentgpu import (
    MemoryStore,
    Runtime,
    flow,
    receive,
)
from flow_support import states
from operated import AWKWARD, Operator, asked, refunder
from scripted import PATIENCE_S, inspect, until


async def listen():
    return await receive("go")


def test_a_signal_is_stored_and_received_as_pythons_is(service, operator):
    values = [None, True, -5, 2**64 - 1, 0.1, 1.0, "", "null", AWKWARD, [1, 2], [], {"b": "é", "a": [{}]}]

    async def collect():
        return [await receive("é") for _ in values]

    theirs, ours = (flow(collect, runtime=service).start(key=key) for key in ("theirs", "ours"))
    for number, value in enumerate(values):
        assert service.signal("theirs", "é", value, id=f"n{number}")
        until(lambda: inspect(service, "ours").inspection)
        assert operator("signal", "ours", "é", json.dumps(value, indent=1), "--id", f"n{number}")["sent"]
    assert ours.result(PATIENCE_S).text == theirs.result(PATIENCE_S).text
    assert ours.result().output == values
    for number in range(1, len(values) + 1):
        stored = [json.loads(service.store.read(key, f"message {number}")) for key in ("theirs", "ours")]
        assert 0 <= stored[1].pop("at") - stored[0].pop("at") < 1000 * PATIENCE_S and stored[0] == stored[1]


def test_of_many_signals_at_once_each_is_received_once(durable):
    async def collect():
        return sorted([await receive("n") for _ in range(8)])

    operator, run = Operator("--socket", durable.socket), flow(collect, runtime=durable).start(key="job")
    assert durable.signal("job", "n", 0)
    senders = [operator.start("signal", "job", "n", n) for n in range(1, 7)]
    assert durable.signal("job", "n", 7)
    assert all(one.communicate(timeout=PATIENCE_S) and one.returncode == 0 for one in senders)
    assert run.result(PATIENCE_S).output == list(range(8))


def test_a_signal_that_cannot_be_sent_says_why(socket, service, operator):
    run = flow(listen, runtime=service).start(key="job")
    until(lambda: states(operator, "job"))
    for arguments, cause in [
        (["go", "yes"], "must be JSON"),
        (["go", ""], "must be JSON"),
        (["go", "NaN"], "NaN"),
        (["go", "1e999"], "overflow"),
        (["go", '"\udcff"'], "UTF-8"),
        (["go", "[" * 101 + "]" * 101], "nested more than 100"),
        ([""], "empty"),
        (["é" * 201], "200 characters"),
        (["\udcff"], "UTF-8"),
        (["go", "--id", ""], "empty"),
        (["go", "--id", "x" * 201], "200 characters"),
    ]:
        assert cause in operator("signal", "job", *arguments, code=2)["error"]
    assert service.store.read("job", "message 1") is None

    asked(refunder(service).start("go", key="agent"))
    assert "only a flow receives signals" in operator.text("signal", "agent", "go", code=1)
    with Runtime(socket=socket, store=MemoryStore()) as other:
        flow(listen, runtime=other).start(key="elsewhere")
        until(lambda: inspect(service, "elsewhere").inspection)
        assert "use Runtime.signal()" in operator.text("signal", "elsewhere", "go", code=1)
    assert "no flow with the key 'x' is under way" in operator.text("signal", "x", "go", code=1)

    assert operator.text("signal", "job", "go", "[" * 100 + "]" * 100) == 'sent "go" to the flow "job"\n'
    assert run.result(PATIENCE_S).ok
    assert operator("signal", "job", "go", code=1) == {"key": "job", "name": "go", "sent": False}
    assert service.store.read("job", "message 2") is None
