"""The parts of the check. Each puts a new cluster through its faults, and notes what it has measured."""

import os
import signal
import subprocess
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path
from typing import Any

import judge
from agentgpu import Client, Runtime
from application import Application
from clusters import LEASE_MS, PASSWORD, Postgres, ReplyLoser, free_port
from mixed import Mixer
from networks import Loopback, Network
from tally import TALLY

from cluster import Cluster

_DEFAULT_LEASE_MS = 5000
_CLIENTS_ON_A_RELAY = 4


@dataclass
class Trial:
    """What one part is given. All that it starts ends with `stack`."""

    options: Any
    folder: Path
    network: Network
    stack: ExitStack
    figures: dict[str, object] = field(default_factory=dict)
    cluster: Cluster | None = None

    def postgres(self, *settings: str, primary: Postgres | None = None) -> Postgres:
        server = Postgres("max_connections=300", *settings, host=self.network.host, primary=primary)
        return self.stack.enter_context(server)

    def start(
        self,
        postgres: Postgres | None = None,
        ports: Sequence[int] = (),
        lease_ms: int = LEASE_MS,
        machines: int = 3,
    ) -> Cluster:
        lease_ms = self.options.lease_ms or lease_ms
        self.cluster = Cluster(self.folder, self.network, postgres or self.postgres(), lease_ms, ports)
        self.stack.enter_context(self.cluster)
        for _ in range(machines):
            self.cluster.add()
        self.cluster.await_work()
        return self.cluster

    def use_loopback(self) -> None:
        """For the parts whose own proxy listens there."""
        self.network = Loopback()
        self.stack.callback(self.network.close)

    def mix(self, faults: int) -> None:
        mixer = Mixer(self.cluster, self.options.seed, self.options.kind)
        self.figures |= {"faults": mixer.faults, "circumstances": mixer.circumstances}
        mixer.run(faults)
        query = "SELECT count(*) FROM pg_stat_activity WHERE usename = 'app'"
        self.figures["connections to the database"] = int(self.cluster.postgres.sql(query))


def mixed(trial: Trial) -> None:
    """Kills, freezes and partitions."""
    cluster = trial.start()
    trial.mix(trial.options.faults)
    cluster.audit()


def lost_replies(trial: Trial) -> None:
    """Commits of the journal and the store whose replies never come."""
    trial.use_loopback()
    postgres = trial.postgres()
    proxy = trial.stack.enter_context(ReplyLoser(postgres.port))
    cluster = trial.start(postgres, [proxy.port])
    for _ in range(trial.options.rounds):
        for statement in b"write_journal", b"write_store", b"SET name = $3":
            proxy.lose_reply_to(statement)
            cluster.await_work()
    trial.figures["lost replies"] = proxy.lost
    cluster.audit()


def outage(trial: Trial) -> None:
    """The database crashes, and is away for long. No machine's runs are taken from it."""
    cluster = trial.start(lease_ms=_DEFAULT_LEASE_MS)
    cluster.postgres.kill()
    cluster.pause(trial.options.outage_s)
    cluster.postgres.start()
    back = time.monotonic()
    cluster.await_work()
    trial.figures["seconds until all work again"] = round(time.monotonic() - back, 2)
    _require_no_harm(cluster)
    cluster.audit()


def synchronous_standby(trial: Trial) -> None:
    """The primary crashes, and its synchronous standby is promoted. The URL names both."""
    primary = trial.postgres()
    standby = trial.postgres(primary=primary)
    primary.sql("ALTER SYSTEM SET synchronous_standby_names = '*'", "SELECT pg_reload_conf()")
    cluster = trial.start(primary, [primary.port, standby.port])
    cluster.wait(lambda: primary.sql("SELECT sync_state FROM pg_stat_replication") == "sync", "it is in sync")
    cluster.pause(2)
    _promote(cluster, standby)
    cluster.await_work()
    cluster.judge.require(not _has_noted_loss(cluster), "no loss is reported where there is none")
    cluster.audit()


def lagging_standby(trial: Trial) -> None:
    """A standby that lacks commits is promoted. Every machine says so, and no idempotency key comes again."""
    primary = trial.postgres()
    standby = trial.postgres(primary=primary)
    cluster = trial.start(primary, [primary.port, standby.port])
    cluster.pause(1)
    sender = int(primary.sql("SELECT pid FROM pg_stat_replication"))
    os.kill(sender, signal.SIGSTOP)
    cluster.pause(2)
    cluster.await_work()
    os.kill(sender, signal.SIGKILL)
    asked = sorted(cluster.judge.asked)
    _promote(cluster, standby)
    cluster.wait(lambda: _has_noted_loss(cluster), "the loss is noted in the database")
    cluster.wait(
        lambda: all("has lost commits" in host.daemon.log() for host in cluster.hosts),
        "every machine says so",
    )
    cluster.wait(lambda: cluster.judge.errors["count: ClosedError"] >= 3, "every machine's client is told")
    for host in list(cluster.hosts):
        cluster.add()
        cluster.kill(host)
    with Runtime(socket=cluster.hosts[0].daemon.socket) as runtime:
        lost = [key for key in asked if runtime.get(key) is None]
        application = Application(runtime, cluster.log)
        for run in [application.of(key).start(key, key=key) for key in lost]:
            run.result(60)
    cluster.audit()
    # The judge must see this loss, or it would see none.
    excused = judge.LOST, judge.CHANGED, judge.TWICE, judge.BUDGET, judge.OUTCOME, judge.ONE_ANSWER
    found = {
        promise: len(cluster.judge.broken.pop(promise, ()))
        for promise in (*excused, judge.SAME_KEY, judge.ERRORS)
    }
    trial.figures |= {"runs lost, and run again": len(lost), "broken by the loss": found}
    cluster.judge.require(lost and found[judge.LOST], "the check sees the loss")


def pgbouncer(trial: Trial) -> None:
    """Mixed faults, with PgBouncer in transaction mode before the database."""
    postgres, port = trial.postgres(), free_port()
    (users := postgres.folder / "users").write_text(f'"app" "{PASSWORD}"\n')
    (settings := postgres.folder / "pgbouncer.ini").write_text(
        f"[databases]\napp = host={postgres.host} port={postgres.port}\n"
        f"[pgbouncer]\nlisten_addr = {postgres.host}\nlisten_port = {port}\nunix_socket_dir =\n"
        f"auth_type = md5\nauth_file = {users}\npool_mode = transaction\nmax_client_conn = 1000\n"
    )
    log = trial.folder / "pgbouncer.log"
    command = ["setpriv", *postgres.as_user, "--pdeathsig=KILL", "/usr/sbin/pgbouncer", settings]
    pooler = subprocess.Popen(command, stderr=trial.stack.enter_context(log.open("wb")))
    trial.stack.enter_context(pooler)
    trial.stack.callback(pooler.kill)
    cluster = trial.start(postgres, [port], machines=0)
    cluster.wait(lambda: "process up" in log.read_text(), "PgBouncer starts")
    for _ in range(3):
        cluster.add()
    trial.mix(10 * trial.options.rounds)
    cluster.audit()


def clocks(trial: Trial) -> None:
    """The lead goes round machines whose dates are an hour behind the database's, and an hour ahead."""
    library, source = trial.folder / "shifted_date.so", Path(__file__).with_name("shifted_date.c")
    subprocess.run(["cc", "-shared", "-fPIC", "-o", library, source], check=True)

    def shifted(hours: int) -> list[str]:
        prefix = ["env", f"LD_PRELOAD={library}", f"SHIFT_S={hours * 3600}"]
        assert round((int(subprocess.check_output([*prefix, "date", "+%s"])) - time.time()) / 3600) == hours
        return prefix

    cluster = trial.start(machines=0)
    hours = {cluster.add(prefix=shifted(one)): one for one in (-1, 0, 1)}
    led = trial.figures["hours ahead at each leader"] = []
    for _ in range(3 * trial.options.rounds):
        cluster.await_work()
        led.append(hours[leader := cluster.await_leader()])
        cluster.kill(leader)
        cluster.await_work()
        hours[cluster.add(prefix=shifted(led[-1]))] = led[-1]
    cluster.judge.require({-1, 1} <= set(led), "both wrong clocks have led", led)
    cluster.audit()


def deploy(trial: Trial) -> None:
    """Every machine is replaced in turn. No caller gets an error, and no tool's outcome is unknown."""
    cluster = trial.start()
    for _ in range(trial.options.rounds):
        for host in list(cluster.hosts):
            cluster.add()
            cluster.await_work()
            cluster.retire(host)
    trial.figures["terms"] = cluster.term()
    cluster.audit()
    _require_no_harm(cluster, may_move=True)


def times(trial: Trial) -> None:
    """How long a handover and a takeover hold up the other machines, and a dead machine its runs."""
    cluster = trial.start(lease_ms=_DEFAULT_LEASE_MS)
    goals = {"handover": 1, "takeover": cluster.lease_s + 1, "a dead machine's runs": 20}
    seconds: dict[str, list[float]] = {name: [] for name in goals}
    trial.figures |= {"seconds": seconds, "goals": goals}
    for _ in range(trial.options.rounds):
        leader, first = cluster.await_leader(), len(cluster.events)
        cluster.retire(leader)
        seconds["handover"].append(_longest_pause(cluster, first))
        cluster.add()
        cluster.await_work()

        leader, first, killed = cluster.await_leader(), len(cluster.events), time.monotonic()
        cluster.kill(leader, is_silent=True)
        seconds["takeover"].append(_longest_pause(cluster, first))
        with Client(cluster.hosts[0].daemon.socket) as client:
            names = f"agent-{leader.number}-", f"flow-{leader.number}-"
            cluster.wait(
                lambda names=names: not any(one.key.startswith(names) for one in client.sessions()),
                "a dead machine's runs end",
            )
        seconds["a dead machine's runs"].append(round(time.monotonic() - killed, 2))
        cluster.add()
        cluster.await_work()
    for name, goal in goals.items():
        cluster.judge.require(max(seconds[name]) <= goal, f"{name}: at most {goal} s", seconds[name])
    cluster.audit()


def crowd(trial: Trial) -> None:
    """Four clients on each of many relays count through a takeover, and none is dropped."""
    cluster = trial.start(lease_ms=_DEFAULT_LEASE_MS, machines=0)
    for _ in range(2):
        cluster.add(has_worker=False)
    relays = [cluster.add("--never-lead", has_worker=False) for _ in range(trial.options.relays)]
    clients = [Client(one.daemon.socket) for one in relays for _ in range(_CLIENTS_ON_A_RELAY)]
    clients[0].load(TALLY)
    for number, client in enumerate(clients):
        trial.stack.enter_context(client)
        cluster.wait(lambda client=client: client.knows("tally") or client.poll(), "the names arrive")
        client.open(f"count-{number}", "tally")

    def is_answered() -> bool:
        for number, client in enumerate(clients):
            if decisions := [(one.tag, one.status, one.values.get("total")) for one in client.poll()]:
                cluster.log.write("counted", key=f"count-{number}", decisions=decisions)
        return not any(client.unanswered for client in clients)

    seconds = trial.figures["seconds until all have their answers"] = []
    for total in range(1, trial.options.rounds + 1):
        cluster.wait(is_answered, "every client is answered")
        leader = cluster.await_leader()
        for number, client in enumerate(clients):
            client.event(f"count-{number}", "add", {"amount": 1}, tag=2 * total - 1)
        killed = time.monotonic()
        cluster.kill(leader, is_silent=True)
        for number, client in enumerate(clients):
            client.event(f"count-{number}", "add", {"amount": 1}, tag=2 * total)
        cluster.wait(is_answered, "every client is answered")
        seconds.append(round(time.monotonic() - killed, 2))
        cluster.add(has_worker=False)
    cluster.pause(3 * cluster.lease_s)
    trial.figures["clients"] = len(clients)
    owned = sum(one.owned for one in clients[0].sessions())
    cluster.judge.require(owned == len(clients), "no client is dropped", owned)
    totals = list(cluster.judge.counts.values())
    cluster.judge.require(totals == [2 * trial.options.rounds] * len(clients), judge.COUNTS, totals)


def _promote(cluster: Cluster, standby: Postgres) -> None:
    cluster.postgres.kill()
    standby.sql("SELECT pg_promote()")
    cluster.postgres = standby


def _has_noted_loss(cluster: Cluster) -> bool:
    return bool(cluster.postgres.sql("SELECT lost_commits FROM agentgpu.cluster"))


def _require_no_harm(cluster: Cluster, may_move: bool = False) -> None:
    work, errors = cluster.judge.work, cluster.judge.errors
    cluster.judge.require(not any(one.startswith(("run", "watch")) for one in errors), "no run fails", errors)
    cluster.judge.require(not work["unknown outcome"], "no tool is interrupted", work)
    cluster.judge.require(may_move or not work["run that moved"], "no run is taken from its machine", work)


def _longest_pause(cluster: Cluster, first: int) -> float:
    """Between two answers to a counter of a machine that is still there, since that event."""
    cluster.await_work()
    counted = [one for one in cluster.events[max(first - 100, 0) :] if one["kind"] == "counted"]
    moments = ([one["at"] for one in counted if one["machine"] == host.number] for host in cluster.hosts)
    return round(max(after - before for each in moments for before, after in pairwise(each)), 2)


PARTS: dict[str, Callable[[Trial], None]] = {
    part.__name__.replace("_", "-"): part
    for part in (
        *(mixed, lost_replies, outage, synchronous_standby, lagging_standby),
        *(pgbouncer, clocks, deploy, times, crowd),
    )
}
