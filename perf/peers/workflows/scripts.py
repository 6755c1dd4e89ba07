"""Seeded sessions of tool_loop.py, and the check that agentgpu's own scheduler decides alike in them."""

import json
import subprocess
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from random import Random

from harness.processes import MeasurementError

from peers import TOOL_LOOP
from peers.workflows.tool_loop import COPIES_MAX, Decision, Event, Settings, ToolLoop

# No timed session ends. Of 16 replies 2 are text, 11 call one tool, 2 call two, and 1 calls three.
ENDLESS = {"max_steps": 1 << 46, "max_tokens": 1 << 46, "turns": 1 << 46}
TOOL_CALLS = (0, 0, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 2, 2, 3)
TIMED_SCRIPTS = 8
TIMED_STEPS = 1000  # So many that opening a session hardly counts.

# For the rules that this mix never reaches.
EDGE_CASE_SCRIPTS = 600
EDGE_CASE_STEPS = 30
EDGE_CASE_SETTINGS = {
    "max_steps": (1, 3, 50),
    "max_tool_calls": (4, 1000),
    "max_tokens": (200, 10_000),
    "max_cost": (20, 10_000),
    "max_repeats": (1, 3),
    "max_parallel": (2, 1000),
    "max_attempts": (1, 5),
    "turns": (1, 3),
    "wrap_up": (0, 1),
    "reserve": (0, 0, 5),
}
EDGE_CASE_FIELDS: dict[str, dict[str, tuple[int, ...]]] = {
    "reply": {
        "tokens": (10, 90),
        "tool_calls": (*TOOL_CALLS, 0, 0, COPIES_MAX + 1),
        "signature": (0, 1, 2, 3),
        "cost": (0, 9),
        "stop": (*[0] * 20, 1, 2, 3),
    },
    "failure": {"permanent": (0, 1)},
    "lost": {},
    "result": {"failed": (0, 2), "tokens": (0, 50), "cost": (0, 5)},
    "reservation": {"granted": (0, 1, 1, 1, 1), "left": (4, 5)},
    "message": {"number": (0, 0, 2)},
    "finish": {},
    "cancel": {},
}
AWAITED = {"thinking": "reply", "acting": "result", "reserving": "reservation"}


@dataclass(frozen=True)
class Script:
    """A session. The first decision answers its opening, and each other one an event."""

    settings: Settings
    events: list[Event]
    decisions: list[Decision]


def awaited_event(loop: ToolLoop, name: str, fields: dict[str, int]) -> Event:
    """Answer the last copy that is still out, if there is one."""
    answering = {"call": loop.call, "index": loop.pending[-1]} if loop.pending else {}
    return {"event": name, "fields": fields, **answering}


def timed_event(loop: ToolLoop, random: Random) -> Event:
    """Say what the benchmark's agent says next."""
    roll = random.randrange(len(TOOL_CALLS))
    fields = {}
    if loop.state == "acting":
        fields = {"failed": int(roll == 0)}
    elif loop.state == "thinking":
        fields = {"tokens": 400 + 250 * roll}
        if TOOL_CALLS[roll]:
            fields.update(tool_calls=TOOL_CALLS[roll], signature=random.getrandbits(46))
    return awaited_event(loop, AWAITED.get(loop.state, "message"), fields)


def edge_case_event(loop: ToolLoop, random: Random) -> Event:
    """Say mostly what is awaited, but also what is out of place, late or repeated."""
    name = (
        AWAITED.get(loop.state, "message") if random.random() < 0.7 else random.choice(list(EDGE_CASE_FIELDS))
    )
    fields = {field: random.choice(values) for field, values in EDGE_CASE_FIELDS[name].items()}
    event = awaited_event(loop, name, fields)
    if random.random() < 0.2:
        event.update(call=max(1, loop.call - random.randrange(2)), index=random.randrange(3))
    return event


def play(
    settings: Settings, agent: Callable[[ToolLoop, Random], Event], steps: int, random: Random
) -> Script:
    """Run the Python rules until the session ends, or for so many steps."""
    loop = ToolLoop.of(settings)
    script = Script(settings, [], [loop.open()])
    while len(script.events) < steps and "final" not in script.decisions[-1]:
        script.events.append(agent(loop, random))
        script.decisions.append(loop.apply(script.events[-1]))
    return script


def simulate(ctl: Path, scripts: list[Script]) -> list[Decision]:
    """Give agentgpu's decisions for all of the scripts, one after the other."""
    lines = [
        json.dumps({"session": str(number), **line})
        for number, script in enumerate(scripts)
        for line in ({"open": "tool_loop", "vars": script.settings}, *script.events)
    ]
    command = [str(ctl), "simulate", str(TOOL_LOOP)]
    # Its exit code says nothing here, since some events are meant to be refused.
    done = subprocess.run(command, input="\n".join(lines), capture_output=True, text=True, check=False)
    answers = [json.loads(line) for line in done.stdout.splitlines()]
    if len(answers) != len(lines):
        raise MeasurementError(f"simulate gave {len(answers)} decisions, not {len(lines)}: {done.stderr}")
    kept = ("status", "state", "call", "final", "result")
    return [{key: answer[key] for key in kept if key in answer} for answer in answers]


def timed_scripts() -> list[Script]:
    """Give the sessions that the peers are measured on."""
    return [play(ENDLESS, timed_event, TIMED_STEPS, Random(seed)) for seed in range(TIMED_SCRIPTS)]


def edge_case_scripts() -> list[Script]:
    """Give sessions with tight limits, and with events that are out of place."""
    scripts = []
    for random in map(Random, range(EDGE_CASE_SCRIPTS)):
        settings = {name: random.choice(values) for name, values in EDGE_CASE_SETTINGS.items()}
        scripts.append(play(settings, edge_case_event, EDGE_CASE_STEPS, random))
    return scripts


def check(ctl: Path, scripts: list[Script]) -> None:
    """Fail unless agentgpu makes every decision of the scripts."""
    expected = iter(simulate(ctl, scripts))
    for number, script in enumerate(scripts):
        for step, decision in enumerate(script.decisions):
            if decision != (wanted := next(expected)):
                place = f"step {step} of script {number}"
                raise MeasurementError(f"at {place}, tool_loop.py decides {decision}, but agentgpu {wanted}")
