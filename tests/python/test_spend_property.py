"""Random runs against a provider that fails, cancels and kills. Every call is counted, and once.

The provider reports a different power of two for each call, so a total shows which reports are in it.
"""

import itertools
import json
import os
import random
import signal
import threading
from collections import Counter
from contextlib import suppress
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from agentgpu import Agent, Budget, Limits, Request, Runtime, UserMessage, _tokens
from agentgpu.models import OpenAI, Price
from scripted import echo, inspect, sessions, until

RUNS = int(os.environ.get("AGENTGPU_SPEND_RUNS", "30"))
CALLS_MAX = 24
UNIT = 1 << 16  # Above all estimates of a run together.
ONLY_REQUEST = Request("", [UserMessage("go")], ())
ESTIMATE = _tokens.in_request(ONLY_REQUEST)
FATES = {
    "echo": 4,
    "inner": 4,
    "nested": 2,
    "die": 1,
    "answer": 3,
    "lost tool call": 1,
    "429": 1,
    "503": 1,
    "504": 1,
    "hang up": 1,
    "kill": 2,
    "cancel": 0.3,
    "cancel a sub-agent": 1,
}


def budget_of(key):
    return Budget(key, tokens=1 << 60, reserve=1)


def make_agent(runtime, url, key):
    def as_ever(request):
        """So that each estimate is the same."""
        return replace(ONLY_REQUEST, timeout=request.timeout)

    def die():
        os.kill(os.getpid(), signal.SIGKILL)

    async def nested():
        return (await model(ONLY_REQUEST)).text

    def agent(name, *inner, **more):
        limits = Limits(tokens=None, repeats=None, backoff=0.001, **more)
        tools = [echo, die, nested, *inner]
        return Agent(model, tools, name=name, limits=limits, before_model=as_ever, runtime=runtime)

    model = OpenAI("m", base_url=url, price=Price(1e6, 1e6))
    return agent("outer", agent("inner", agent("inner")), shared=budget_of(key))


def live(folder, url, key, last_point):
    def count(frame, event, _):
        if event == "call" and "/_runs/" in frame.f_code.co_filename and next(points) == last_point:
            os.kill(os.getpid(), signal.SIGKILL)

    points = itertools.count(1)
    threading.setprofile(count)
    make_agent(Runtime(folder), url, key).run("go", key=key)
    os._exit(0)


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        self.rfile.read(int(self.headers["content-length"]))
        server = self.server
        number = len(server.fates)
        (fate,) = server.rng.choices([*FATES], [*FATES.values()]) if number < CALLS_MAX else ["answer"]
        tool_calls = [one.key for one in sessions(server.runtime, "tool_call") if not one.final]
        if fate == "cancel a sub-agent" and not tool_calls:
            fate = "hang up"
        server.fates.append(fate)
        if fate == "kill":
            os.kill(server.victim.pid, signal.SIGKILL)
        elif fate.startswith("cancel"):
            server.runtime._control.tell(server.key if fate == "cancel" else min(tool_calls), "cancel")
            with suppress(OSError):
                self.rfile.read()  # Until the client leaves.
        elif fate in ("429", "503", "504"):
            self.answer(int(fate), {"error": {"message": "no"}})
        elif fate != "hang up":
            server.reported |= 1 << number
            self.answer(200, completion(fate, UNIT << number))

    def answer(self, status, body):
        data = json.dumps(body).encode()
        with suppress(OSError):
            self.send_response(status)
            self.send_header("content-type", "application/json")
            self.send_header("content-length", str(len(data)))
            self.end_headers()
            self.wfile.write(data)

    def log_message(self, *_):
        pass


def completion(fate, tokens):
    function = {"name": fate, "arguments": '{"task": "a"}' if fate == "inner" else "{}"}
    calls = (
        []
        if fate in ("answer", "lost tool call")
        else [{"id": "c", "type": "function", "function": function}]
    )
    message = {"role": "assistant", "content": "hello", "tool_calls": calls}
    choice = {"index": 0, "message": message, "finish_reason": "stop" if fate == "answer" else "tool_calls"}
    return {"choices": [choice], "usage": {"prompt_tokens": tokens, "completion_tokens": 0}}


@pytest.fixture
def provider():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.daemon_threads = False
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def test_usage_and_balance_are_the_reports_and_an_estimate_for_each_lost_reply(tmp_path, processes, provider):
    url, seen = f"http://127.0.0.1:{provider.server_port}", Counter()
    with Runtime(tmp_path) as runtime:
        for seed in range(RUNS):
            rng, key = random.Random(seed), f"k{seed}"
            vars(provider).update(rng=random.Random(-seed), runtime=runtime, key=key, fates=[], reported=0)
            kills_anywhere = 0
            for life in itertools.count():
                last_point = rng.randrange(1, 700) if seed % 2 and life < 4 else 0
                provider.victim = victim = processes.Process(
                    target=live, args=[tmp_path, url, key, last_point]
                )
                victim.start()
                victim.join()
                until(lambda: not any(one.owned for one in sessions(runtime, "tool_loop")))
                if victim.exitcode == 0:
                    break
                assert victim.exitcode == -signal.SIGKILL
                kills_anywhere += last_point > 0

            usage = make_agent(runtime, url, key).run("go", key=key).usage
            counted, guessed = divmod(usage.input_tokens, UNIT)
            estimates, rest = divmod(guessed, ESTIMATE)
            billed = [fate for fate in provider.fates if fate not in ("429", "503")]
            story = seed, provider.fates, usage
            assert counted & ~provider.reported == 0 and rest == 0 and usage.estimated == (estimates > 0), (
                story
            )
            # Such a kill may come after a report was sent and before it was read, or just before a request.
            unread = (provider.reported & ~counted).bit_count()
            unsent = counted.bit_count() + estimates - len(billed)
            assert unsent >= 0 and unread + unsent <= kills_anywhere, story
            assert runtime.balance(budget_of(key)).spent == usage.tokens == usage.cost, story
            assert inspect(runtime, key).inspection is None
            seen.update(provider.fates)
    assert seen.keys() == FATES.keys()
