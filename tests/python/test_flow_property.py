"""Random flows are killed at random, again and again. AGENTGPU_FLOWS sets how many."""

import asyncio
import itertools
import json
import os
import random
import signal
import threading
from collections import Counter

import pytest
from agentgpu import (
    Agent,
    Budget,
    Limits,
    Reply,
    Runtime,
    UnknownOutcomeError,
    Usage,
    flow,
    receive,
    sleep,
    step,
)
from frameworks import Deeds, until_ownerless
from scripted import PATIENCE_S, calls, results, sessions, stored_keys

FLOWS = int(os.environ.get("AGENTGPU_FLOWS", "24"))
LEAVES = (
    "unsafe",
    "unsafe",
    "safe",
    "plain",
    "model",
    "raise",
    "flaky",
    "approved",
    "sleep",
    "receive",
    "agent",
)
BRANCHES = "sequence", "sequence", "gather", "group", "race", "flow", "inside"


def make_code(rng, name="n", depth=3):
    if not depth or (depth < 3 and rng.random() < 0.3):
        return [rng.choice(LEAVES), name, rng.choice([0, 0, 0.001, 0.004])]
    return [
        rng.choice(BRANCHES),
        name,
        [make_code(rng, f"{name}.{n}", depth - 1) for n in range(rng.randint(2, 3))],
    ]


def nodes(code):
    yield code
    for part in code[2] if code[0] in BRANCHES else ():
        yield from nodes(part)


class Program:
    """Each node is given a token that stands for all that came before it, and gives a token of its own."""

    def __init__(self, folder, key, runtime):
        self.deeds, self.key = Deeds(folder), key
        limits = Limits(backoff=0.001, steps=None, shared=budget_of(key))
        self.flow = flow(self.main, name="random", runtime=runtime, limits=limits, approver=lambda _: True)

    def do(self, name, given):
        token = os.urandom(4).hex()
        self.deeds.add(json.dumps([self.key, name, given, token]))
        return token

    async def act(self, name, given, seconds):
        await asyncio.sleep(seconds)
        token = self.do(name, given)
        await asyncio.sleep(seconds)
        return token

    async def fail(self, name, given):
        raise LookupError(self.do(name, given))

    async def fail_at_first(self, name, given):
        token = self.do(name, given)
        if sum(json.loads(one)[:2] == [self.key, name] for one in self.deeds) == 1:
            raise OSError
        return token

    async def main(self, code, given):
        return await self.run(code, given)

    async def run(self, code, given):
        kind, name, parts = code
        if kind in BRANCHES:
            return await getattr(self, f"run_{kind}")(name, parts, given)
        try:
            return {"name": name, "given": given, "token": await self.leaf(kind, name, given, parts)}
        except LookupError as error:
            return {"name": name, "given": given, "token": error.args[0]}
        except UnknownOutcomeError as error:
            assert error.step == name
            return {"name": name, "given": given, "token": "unknown"}

    async def leaf(self, kind, name, given, seconds):
        match kind:
            case "sleep":
                return await sleep(seconds) or "slept"
            case "receive":
                return await receive(name, timeout=1000 if seconds else None)
            case "agent":
                return (await self.agent(name, given).arun("go")).text
        function = {"plain": self.do, "raise": self.fail, "flaky": self.fail_at_first}.get(kind)
        options = {
            "safe": {"safe_to_repeat": True},
            "flaky": {"safe_to_repeat": True},
            "approved": {"needs_approval": True},
            "model": {"usage": lambda _: Usage(input_tokens=1)},
        }.get(kind, {})
        arguments = (name, given) if function else (name, given, seconds)
        return await step(function or self.act, *arguments, name=name, **options)

    def agent(self, name, given):
        async def model(request):
            done = results(request.messages)
            return (
                Reply(done[0].text if done[0].outcome == "succeeded" else "unknown") if done else calls("act")
            )

        async def act():
            return self.do(name, given)

        return Agent(model, [act], name="nested")

    async def run_sequence(self, name, parts, given):
        done = []
        for part in parts:
            done.append(await self.run(part, given))
            given = done[-1]["token"]
        return {"name": name, "token": given, "parts": done}

    def joined(self, name, done):
        """In the order in which they ended, which a replay must keep."""
        return {"name": name, "token": "+".join(one["token"] for one in done), "parts": done}

    async def run_gather(self, name, parts, given):
        done = []

        async def run(part):
            done.append(await self.run(part, given))

        await asyncio.gather(*map(run, parts))
        return self.joined(name, done)

    async def run_group(self, name, parts, given):
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(self.run(part, given)) for part in parts]
        return self.joined(name, [task.result() for task in tasks])

    async def run_race(self, name, parts, given):
        tasks = [asyncio.create_task(self.run(part, given)) for part in parts]
        try:
            await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            return self.joined(name, [next(task.result() for task in tasks if task.done())])
        finally:
            for task in tasks:
                task.cancel()

    async def run_flow(self, name, parts, given):
        result = await flow(self.main, name="inner", limits=Limits(backoff=0.001)).arun(
            ["sequence", name, parts], given
        )
        assert result.ok, result.reason
        return result.output

    async def run_inside(self, name, parts, given):
        """A step that has steps. They are matched in any order, so it takes only the leaves."""
        leaves = [one for part in parts for one in nodes(part) if one[0] in LEAVES][:3]
        return await step(self.run_sequence, name, leaves, given, safe_to_repeat=True)


def budget_of(key):
    return Budget(key, tokens=10**6, reserve=1)


def go(folder, runtime, key, code):
    started = Program(folder, key, runtime).flow.start(code, "start", key=key)
    for kind, name, _ in nodes(code):
        if kind == "receive":
            runtime.signal(key, name, f"for {name}", id=name)
    return started.result(PATIENCE_S)


def victim(folder, key, code, last_point):
    def count(frame, event, _):
        if event == "call" and "/agentgpu/_" in frame.f_code.co_filename and next(points) == last_point:
            os.kill(os.getpid(), signal.SIGKILL)

    runtime, points = Runtime(folder / "state"), itertools.count(1)
    threading.setprofile(count)
    go(folder, runtime, key, code)
    os._exit(0)


def judge(code, output, deeds, was_killed):
    kinds = {name: kind for kind, name, _ in nodes(code)}
    runs = Counter(name for name, _, _ in deeds)
    repeatable = "safe", "model", "flaky"
    assert not [name for name, count in runs.items() if count > 1 and kinds[name] not in repeatable]
    assert all(len({given for one, given, _ in deeds if one == name}) == 1 for name in runs)

    def check(node):
        name, token = node["name"], node["token"]
        if "parts" in node:
            for part in node["parts"]:
                check(part)
        elif token == "unknown":
            assert was_killed and kinds[name] not in (*repeatable, "sleep", "receive")
        elif kinds[name] in ("sleep", "receive"):
            assert token == ("slept" if kinds[name] == "sleep" else f"for {name}")
        else:
            assert [name, node["given"], token] == [one for one in deeds if one[0] == name][-1]

    check(output)


@pytest.mark.parametrize("first", range(0, FLOWS, 8))
def test_a_killed_flow_gives_what_an_unkilled_one_could(tmp_path, processes, first):
    kills = 0
    with Runtime(tmp_path / "state") as runtime:
        for seed in range(first, first + 8):
            rng, key, before = random.Random(seed), f"k{seed}", kills
            code = make_code(rng)
            for _ in range(3):  # A step that kills its process more often is given up.
                point = rng.randrange(1, 250 * len([*nodes(code)]))
                process = processes.Process(target=victim, args=[tmp_path, key, code, point])
                process.start()
                process.join()
                assert process.exitcode in (0, -signal.SIGKILL), seed
                kills += process.exitcode != 0
                until_ownerless(runtime)
            result = go(tmp_path, runtime, key, code)
            assert result.ok, (seed, result.reason)
            deeds = [one[1:] for one in map(json.loads, Deeds(tmp_path)) if one[0] == key]
            judge(code, result.output, deeds, kills > before)
            balance = runtime.balance(budget_of(key))
            assert balance.reserved == 0 and balance.spent >= result.usage.tokens, seed
            assert [one.key for one in sessions(runtime) if not one.program.startswith("budget")] == [], seed
        assert sorted(stored_keys(runtime)) == sorted(f"k{seed}" for seed in range(first, first + 8))
    assert kills >= 4
