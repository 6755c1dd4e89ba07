"""Machines under load, what can be done to them, and the audit at the end."""

import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from itertools import count
from pathlib import Path
from typing import Self

from agentgpu import Client, Runtime
from application import BUDGET, Application, summary
from clusters import PASSWORD, Machine, Postgres
from events import Event, EventLog
from judge import ENDS, Judge
from networks import Network
from tally import drain

_WORKER = Path(__file__).with_name("worker.py")
_PATIENCE_S = 60


class StuckError(Exception):
    """The check can't go on."""


class Host:
    """A machine's daemon, and its worker if it has one."""

    def __init__(self, number: int, daemon: Machine, address: str) -> None:
        self.number, self.daemon, self.address = number, daemon, address
        self.worker: subprocess.Popen[bytes] | None = None

    def signal(self, number: int) -> None:
        for process in filter(None, (self.daemon.process, self.worker)):
            process.send_signal(number)


class Cluster:
    """The machines reach the database at `ports`. The check itself asks `postgres`, which may be changed."""

    def __init__(
        self, folder: Path, network: Network, postgres: Postgres, lease_ms: int, ports: Sequence[int] = ()
    ) -> None:
        self.network, self.postgres, self.lease_s = network, postgres, lease_ms / 1000
        self.hosts: list[Host] = []
        self.judge = Judge()
        self.events: list[Event] = []
        self.log = EventLog(folder / "events.jsonl")
        self._folder, self._lease_ms, self._ports = folder, lease_ms, list(ports or [postgres.port])
        self._numbers = count(1)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for host in list(self.hosts):
            self.kill(host)

    def add(self, *flags: str, prefix: Sequence[str] = (), has_worker: bool = True) -> Host:
        number = next(self._numbers)
        place = self.network.add(number, self._ports)
        servers = ",".join(f"{self.network.host}:{port}" for port in place.database_ports)
        flags = (*flags, "--shards=1", "--journal-slack-kb=4")
        flags += () if "--never-lead" in flags else (f"--advertise={place.address}",)
        url = f"postgresql://app:{PASSWORD}@{servers}/app"
        daemon = Machine(url, *flags, lease_ms=self._lease_ms, prefix=[*place.prefix, *prefix])
        self.hosts.append(host := Host(number, daemon, place.address))
        self.log.write("joined", number=number, date=time.strftime("%T"))
        self.wait(lambda: "in touch with the leader" in daemon.log(), "a new machine joins")
        if has_worker:
            self.start_worker(host, prefix)
        return host

    def start_worker(self, host: Host, prefix: Sequence[str] = ()) -> None:
        command = [sys.executable, _WORKER, host.daemon.socket, self._folder / "events.jsonl", host.number]
        with (self._folder / f"worker-{host.number}.log").open("ab") as log:
            host.worker = subprocess.Popen(
                ["setpriv", "--pdeathsig=KILL", *prefix, *map(str, command)], stderr=log
            )

    def kill(self, host: Host, is_silent: bool = False) -> None:
        """With its disk. If it is silent, as when the power fails, no connection is told."""
        self.hosts.remove(host)
        with ExitStack() as rest:
            rest.enter_context(host.daemon)
            if is_silent:
                host.signal(signal.SIGSTOP)
                self.network.remove(host.number)
            host.signal(signal.SIGKILL)
            host.daemon.process.wait()
            if host.worker is not None:
                host.worker.wait()
            if not is_silent:
                self.network.remove(host.number)
            shutil.copy(host.daemon.folder / "log", self._folder / f"daemon-{host.number}.log")

    def retire(self, host: Host) -> None:
        """As a deploy would."""
        for process in filter(None, (host.worker, host.daemon.process)):
            process.terminate()
            host.worker = None
            self.judge.require(process.wait(_PATIENCE_S) == 0, "SIGTERM ends a process well", host.number)
        self.kill(host)

    def leader(self) -> Host | None:
        address = self.postgres.sql("SELECT address FROM agentgpu.lease WHERE expires > now()")
        return next((host for host in self.hosts if host.address == address), None)

    def await_leader(self) -> Host:
        return self.wait(self.leader, "a machine leads")

    def term(self) -> int:
        return int(self.postgres.sql("SELECT term FROM agentgpu.lease"))

    def is_compacting(self) -> bool:
        return int(self.postgres.sql("SELECT count(name) FROM agentgpu.journal_files")) > 1

    def wait(self, condition: Callable[[], object], promise: str, patience_s: float = _PATIENCE_S) -> object:
        deadline = time.monotonic() + patience_s
        while not (value := condition()):
            if time.monotonic() > deadline:
                for host in self.hosts:
                    if host.worker is not None:
                        host.worker.send_signal(signal.SIGUSR2)
                self.pause(0.5)
                raise StuckError(promise)
            self.pause(0.02)
        return value

    def pause(self, seconds: float) -> None:
        time.sleep(seconds)
        events = self.log.read_new()
        self.events += events
        self.judge.hear(events)
        for host in self.hosts:
            if any(one and one.poll() is not None for one in (host.daemon.process, host.worker)):
                raise StuckError(f"no process ends by itself, as one did on machine {host.number}")

    def await_work(self, kinds: Sequence[str] = ("started", "counted")) -> None:
        """Until each machine's worker has had new answers."""
        self.pause(0)
        first = len(self.events)
        wanted = {(host.number, kind) for host in self.hosts if host.worker for kind in kinds}

        def missing() -> set[tuple[int, str]]:
            return wanted - {(one["machine"], one["kind"]) for one in self.events[first:]}

        try:
            self.wait(lambda: not missing(), "work goes on at every machine")
        except StuckError as error:
            raise StuckError(f"{error}; missing: {sorted(missing())}") from None

    def _have_finished(self) -> bool:
        finished = {one["machine"] for one in self.events if one["kind"] == "finished"}
        return all(host.number in finished for host in self.hosts if host.worker)

    def audit(self) -> None:
        """Lets the work end, and logs what a machine that was not there finds."""
        self.await_work()
        for host in self.hosts:
            if host.worker is not None:
                host.worker.send_signal(signal.SIGUSR1)
        socket = self.add(has_worker=False).daemon.socket
        with Runtime(socket=socket) as runtime, Client(socket) as client:

            def left() -> list[str]:
                return [one.key for one in client.sessions() if one.key.startswith(("agent-", "flow-"))]

            def have_ended() -> bool:
                time.sleep(0.2)
                return not left() and not any(runtime.runs(under_way=True))

            application = Application(runtime, self.log)
            self.wait(self._have_finished, "every worker's runs end")
            with suppress(StuckError):  # The judge names those that have not.
                self.wait(have_ended, ENDS)
            for host in self.hosts[:-1]:
                self.retire(host)
            self.pause(0)
            for key in sorted(self.judge.asked):
                run = runtime.get(key)
                if run and run.ending == "done" and key.startswith("flow"):
                    self.log.write("stepped", key=key, values=application.flow.run(key, key=key).output)
                messages = run and [summary(one) for one in run.messages]
                self.log.write("stored_run", key=key, ending=run and run.ending, messages=messages)
            for key in self.judge.counts:
                client.inspect(key)
                found = drain(client)[-1].inspection
                self.log.write("stored_count", key=key, total=found and found.vars["total"])
            balance = runtime.balance(BUDGET)
            self.log.write("stored_rest", spent=balance.spent, reserved=balance.reserved, sessions=left())
        self.pause(0)
