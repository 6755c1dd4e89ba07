"""Drives workers on one folder through faults, and has the log judged as it grows.

    python driver.py DIR FAULTS SEED

`DIR/disk` must exist, and may be a small file system. It prints how often each fault and each kind of work
happened. The seed picks the faults, but not what the processes are doing when one strikes, so
`DIR/events.jsonl` is the record of a failure.
"""

import json
import os
import random
import shutil
import signal
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Callable
from functools import partial
from pathlib import Path

import agentgpu
import worker
from disk import Disk
from event_log import EventLog
from judge import Judge, require
from processes import Process, Workers, daemon_of
from worker import Order

_CTL = Path(agentgpu.__file__).parent / "bin" / "agentgpuctl"
_WORKERS = 3
_PATIENCE_S = 45
_PAUSE_MAX_S = 0.2
_REPLIES_BETWEEN_FAULTS = 6
# The judge can't know how much of this work a backup holds, so the workers wait for one that takes longer.
_LOG_BYTES_DURING_BACKUP = 40_000

# Dealt in a random order, with an audit after each deal. So even a short test has every fault.
_DECK = {
    "kill worker": 5,
    "kill daemon": 3,
    "stop worker": 3,
    "stop daemon": 2,
    "fork and keep runtime": 2,
    "fork and open runtime": 1,
    "restart worker": 2,
    "fill disk": 1,
    "restore": 1,
}


class Driver:
    def __init__(self, root: Path, seed: int) -> None:
        self.faults: Counter[str] = Counter()
        self.judge = Judge()
        self._random = random.Random(seed)
        self._folder = root / "disk" / "state"
        self._backup = root / "backup"
        self._disk = Disk(root / "disk")
        self._log = EventLog(root / "events.jsonl")
        self._workers = Workers(self._log)
        self._running: list[Process] = []
        self._leaving: list[Process] = []
        self._lasting: list[tuple[int, Callable[[], None]]] = []
        """The faults that later ones overlap: until which count each lasts, and what ends it."""
        self._heard: Counter[str] = Counter()

    def run(self, faults: int) -> None:
        try:
            while self.faults.total() < faults:
                self._deal()
                self._audit(everything=self.faults.total() >= faults)
        finally:
            self._end_lasting()
            self._workers.kill_all()

    def _deal(self) -> None:
        deck = list(Counter(_DECK).elements())
        self._random.shuffle(deck)
        restore = deck.index("restore")
        deck.insert(max(restore - self._random.randrange(6), 0), "back up")
        for name in deck:
            self._pause()
            self._log.write("fault", name=name)
            getattr(self, "_" + name.replace(" ", "_"))()
            self.faults.update([name] if name in _DECK else [])

    def _pause(self) -> None:
        self._end_lasting(due=self.faults.total())
        while len(self._running) < _WORKERS:
            self._running.append(self._workers.start(partial(worker.work, self._folder, self._log)))
        if not self._lasting:
            self._await_events("reply", _REPLIES_BETWEEN_FAULTS)
        time.sleep(self._random.uniform(0, _PAUSE_MAX_S))
        self._read_log()
        require(not any(one.has_ended() for one in self._running), "no worker ends by itself")

    def _kill_worker(self) -> None:
        self._take_worker().signal(signal.SIGKILL)

    def _restart_worker(self) -> None:
        self._leaving.append(leaver := self._take_worker())
        leaver.signal(self._random.choice((Order.CLOSE, Order.FINISH)))

    def _stop_worker(self) -> None:
        self._stop(self._pick_worker())

    def _kill_daemon(self) -> None:
        self._daemon().signal(signal.SIGKILL)

    def _stop_daemon(self) -> None:
        self._stop(self._daemon())

    def _fork_and_keep_runtime(self) -> None:
        self._fork(Order.FORK_AND_KEEP_RUNTIME)

    def _fork_and_open_runtime(self) -> None:
        self._fork(Order.FORK_AND_OPEN_RUNTIME)

    def _fill_disk(self) -> None:
        """Lasts until a write has failed, since the daemon's files have some room in them."""
        self._end_lasting()
        daemon = self._daemon()
        self._await(lambda: self._disk.fill(daemon) or daemon.has_ended(0.01), "a full disk stops the daemon")
        self._last(self._disk.make_room)

    def _back_up(self) -> None:
        self._end_lasting()
        self._await_events("reply", 1)
        shutil.rmtree(self._backup, ignore_errors=True)
        self._log.write("backup_begins")
        goal, deadline = self._log.size() + _LOG_BYTES_DURING_BACKUP, time.monotonic() + 1
        command = [_CTL, "--folder", self._folder, "backup", self._backup]
        with subprocess.Popen(command, stdout=subprocess.DEVNULL) as backup:
            while backup.poll() is None and self._log.size() < goal and time.monotonic() < deadline:
                time.sleep(0.002)  # To judge meanwhile would let the workers run far ahead.
            for one in self._running + self._leaving:
                self._stop(one)
            require(backup.wait(_PATIENCE_S) == 0, "a backup can be made under load")
        self._log.write("backup_ends")
        self._end_lasting()

    def _restore(self) -> None:
        self._kill_all()
        self._log.write("restore")
        shutil.rmtree(self._folder)
        shutil.copytree(self._backup, self._folder)

    def _audit(self, everything: bool) -> None:
        """One worker is killed, to leave work undone. The others finish, which shows that none hangs."""
        self._pause()
        self._end_lasting()
        self._kill_worker()
        self._leaving += self._running
        for one in self._running:
            one.signal(Order.FINISH)
        self._await(lambda: all(one.has_ended() for one in self._leaving), "every job ends")
        self._kill_all()
        history, audits = self.judge.history, self._heard["audit"]
        names = history.unaudited | (history.conversations.keys() if everything else set())
        keys = sorted(name for name in names if name.startswith(("run", "chat")))
        self._leaving = [auditor := self._workers.start(partial(worker.audit, self._folder, self._log, keys))]
        self._await(auditor.has_ended, "everything can be recovered", _PATIENCE_S + len(keys) / 10)
        self._kill_all()
        require(self._heard["audit"] > audits, "the audit was made")

    def _fork(self, order: Order) -> None:
        self._end_lasting()
        forks = self._heard["forked"]
        self._pick_worker().signal(order)
        self._await(lambda: self._heard["forked"] > forks, "a worker can fork")

    def _stop(self, process: Process) -> None:
        process.signal(signal.SIGSTOP)
        self._last(partial(process.signal, signal.SIGCONT))

    def _last(self, end: Callable[[], None]) -> None:
        self._lasting.append((self.faults.total() + self._random.randint(1, 3), end))

    def _end_lasting(self, due: float = float("inf")) -> None:
        for until, end in self._lasting:
            if until <= due:
                end()
        self._lasting = [(until, end) for until, end in self._lasting if until > due]

    def _kill_all(self) -> None:
        self._end_lasting()
        self._workers.kill_all()
        self._read_log()
        self._running, self._leaving = [], []

    def _pick_worker(self) -> Process:
        return self._running[int(self._random.random() * len(self._running))]

    def _take_worker(self) -> Process:
        self._running.remove(taken := self._pick_worker())
        return taken

    def _daemon(self) -> Process:
        if (daemon := daemon_of(self._folder)) is None:
            self._end_lasting()
            daemon = self._await(partial(daemon_of, self._folder), "a new daemon is started")
        return daemon

    def _await_events(self, kind: str, count: int) -> None:
        self._read_log()
        goal = self._heard[kind] + count
        self._await(lambda: self._heard[kind] >= goal, "work goes on after a fault")

    def _await(
        self, condition: Callable[[], object], promise: str, patience_s: float = _PATIENCE_S
    ) -> object:
        deadline = time.monotonic() + patience_s
        while not (value := condition()):
            if time.monotonic() > deadline:
                self._show_stacks()
                require(False, promise)
            time.sleep(0.005)
            self._read_log()
        return value

    def _show_stacks(self) -> None:
        for one in self._running + self._leaving:
            one.signal(worker.SHOW_STACKS)
            time.sleep(0.2)
        subprocess.run(
            [_CTL, "--folder", self._folder, "sessions"], stdout=sys.stderr, timeout=5, check=False
        )

    def _read_log(self) -> None:
        for event in self._log.read_new():
            self._heard[event["kind"]] += 1
            self.judge.hear(event)
            if event["kind"] == "forked":
                self._running.append(Process(event["pid"]))


def main() -> None:
    root, faults, seed = Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3])
    os.environ.pop("AGENTGPU_SOCKET", None)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("terminated"))
    driver = Driver(root, seed)
    driver.run(faults)
    print(json.dumps({"faults": driver.faults, "work": driver.judge.work}))


if __name__ == "__main__":
    main()
