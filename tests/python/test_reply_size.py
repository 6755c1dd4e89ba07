"""What an agent sends for a priced reply takes one slot of the input ring."""

import os
import signal

import pytest
from agentgpu import Agent, Budget, Limits, Reply, ToolCall
from agentgpu._runs.model_call import ModelCaller
from agentgpu.client import Client
from scripted import Script, echo

RING_SLOTS = 4096


@pytest.mark.parametrize("shared", [None, Budget("reply size", cost=10_000, reserve=1)])
def test_a_priced_reply_takes_one_slot(runtime, server, monkeypatch, shared):
    sent, offer = [], ModelCaller._offer

    def record_offer(self, decision, reply, record, fields, calls):
        sent.append(fields)
        offer(self, decision, reply, record, fields, calls)

    monkeypatch.setattr(ModelCaller, "_offer", record_offer)
    use = {"input_tokens": 900_000, "output_tokens": 64_000, "cost": 2.5}
    steps = [Reply(tool_calls=[ToolCall("echo", {"n": n})], **use) for n in range(300)]
    model = Script(*steps, Reply("wait", stop="paused", **use), Reply("done", **use))
    limits = Limits(steps=None, tokens=None, shared=shared)
    assert Agent(model, [echo], limits=limits, runtime=runtime).run("go").ok
    assert sent[-3]["signature"] == 300 and len(sent[-2]) == 5 and all(fields["cost"] for fields in sent)

    server.start()
    with Client(server.socket) as client:
        client.load("tool_loop")
        server.process.send_signal(signal.SIGSTOP)
        os.waitpid(server.process.pid, os.WUNTRACED)
        for i in range(RING_SLOTS + 1):
            client.event("a", "reply", sent[i % len(sent)], run=1, call=1)
        backlog = client.backlog
        server.process.send_signal(signal.SIGCONT)
    assert backlog == 1
