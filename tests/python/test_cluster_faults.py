"""A short `./dev cluster-check` on loopback, and proof that its judge can fail."""

import copy
import json
import os
import subprocess
import sys
from pathlib import Path

CHECK = Path(__file__).parents[1] / "cluster_check"


def check(folder, part, *flags):
    command = [sys.executable, CHECK / "main.py", part, "--loopback", "--logs", folder, *flags]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    done = subprocess.run(command, env=environment, stdout=subprocess.PIPE, text=True, check=False)
    assert done.returncode == 0, f"see the standard error, and {folder / part}"
    return json.loads(done.stdout)


def test_kills_freezes_and_partitions_break_no_promise(tmp_path):
    kinds = "kill", "freeze", "cut-peers", "cut-database-one-way"
    report = check(tmp_path, "mixed", "--faults=4", "--lease-ms=500", *(f"--kind={one}" for one in kinds))
    assert report["faults"] == dict.fromkeys(kinds, 1)
    assert all(report["work"][kind] for kind in ("decision", "effect", "stepped", "watched"))


def test_lost_replies_to_commits_break_no_promise_and_the_judge_would_notice(tmp_path, monkeypatch):
    assert check(tmp_path, "lost-replies", "--rounds=1")["lost replies"] == 3

    monkeypatch.syspath_prepend(CHECK)
    import judge
    from events import EventLog

    true_events = EventLog(tmp_path / "lost-replies" / "events.jsonl").read_new()

    def broken_by(kind, falsify, **fields):
        """The events that `falsify` returns go in place of the first one of that kind."""
        events = copy.deepcopy(true_events)
        wanted = {"kind": kind, **fields}.items()
        place = next(place for place, event in enumerate(events) if wanted <= event.items())
        events[place : place + 1] = falsify(events[place])
        (verdict := judge.Judge()).hear(events)
        return set(verdict.broken)

    def changing(**changes):
        return lambda event: [event | changes]

    assert not broken_by("effect", changing())
    assert judge.TWICE in broken_by("effect", lambda event: [event, event], is_safe=False)
    assert judge.KEYS in broken_by("effect", lambda event: [event, event | {"call": "another"}])
    assert judge.OUTCOME in broken_by("effect", changing(value="another"), is_safe=False)
    assert judge.CHANGED in broken_by("saw", changing(messages=[["user", "another"]]))
    assert judge.CHANGED in broken_by("stepped", changing(values=["another"]))
    assert judge.LOST in broken_by("stored_run", changing(messages=None))
    assert judge.LOST in broken_by("stored_count", changing(total=-1))
    assert judge.ENDS in broken_by("stored_run", changing(ending=None))
    assert judge.COUNTS in broken_by("counted", lambda event: [event, event])
    assert judge.COUNTS in broken_by("counted", lambda event: [])
    assert judge.BUDGET in broken_by("stored_rest", lambda event: [event | {"spent": event["spent"] + 1}])
