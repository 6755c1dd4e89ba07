"""Kills, freezes and partitions in a seeded order. The seed can't pick what is under way when one strikes."""

import random
import signal
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from functools import partial

from agentgpu import Client, ClosedError
from judge import LOST
from networks import DATABASE, Link
from tally import TALLY, drain

from cluster import Cluster, Host

# In leases. A machine stops trusting its leader after 1.5, and its clients are dropped after 2.
_LENGTHS = {"short": (0.2, 0.8), "past the lease": (1.1, 1.9), "past the eviction": (2.5, 4)}
_OVERLAP_CHANCE = 0.2
_COMPACTION_CHANCE = 0.5
_BALLAST = [f"ballast-{number}" for number in range(2500)]  # A compaction takes several commits to copy them.
_CHURN = [f"churn-{number:090}" for number in range(1000)]
# A compaction of so small a journal would be over before a fault could strike.
_SLOW_COMPACTIONS = """
CREATE FUNCTION agentgpu.dawdle() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
  PERFORM pg_sleep(0.1);
  RETURN NULL;
END $$;
CREATE TRIGGER dawdle AFTER UPDATE ON agentgpu.journal_files FOR EACH ROW EXECUTE FUNCTION agentgpu.dawdle();
"""


class Mixer:
    def __init__(self, cluster: Cluster, seed: int, kinds: Collection[str] | None) -> None:
        self.faults: Counter[str] = Counter()
        self.circumstances: Counter[str] = Counter()
        self._cluster = cluster
        self._random = random.Random(seed)
        self._deck = self._deal(list(kinds or KINDS))
        self._lengths = self._deal([*_LENGTHS, "past the eviction"])

    def run(self, faults: int) -> None:
        cluster = self._cluster
        cluster.postgres.sql(_SLOW_COMPACTIONS)
        with Client(cluster.hosts[0].daemon.socket) as client:
            client.load(TALLY)
            client.open_many(_BALLAST, "tally", {"patience_ms": 86_400_000})
            drain(client)
        while self.faults.total() < faults:
            cluster.await_work()
            cluster.pause(self._random.uniform(0, 0.3))
            with ExitStack() as lasting:
                self._strike(lasting, awaits_compaction=self._random.random() < _COMPACTION_CHANCE)
                if self._random.random() < _OVERLAP_CHANCE and self.faults.total() < faults:
                    self.circumstances["during another fault"] += 1
                    self._strike(lasting, awaits_compaction=False)
            cluster.log.write("healed")
            while len(cluster.hosts) < 3:
                cluster.add()
        cluster.await_work()
        with Client(cluster.hosts[0].daemon.socket) as client:
            missing = set(_BALLAST) - {one.key for one in client.sessions()}
        cluster.judge.require(not missing, LOST, missing)

    def _bring_on_compaction(self) -> None:
        with suppress(ClosedError), Client(self._cluster.hosts[0].daemon.socket) as client:

            def has_begun() -> bool:
                client.poll()
                if not client.unanswered:
                    client.open_many(_CHURN, "tally")
                    client.close_many(_CHURN)
                return self._cluster.is_compacting()

            self._cluster.wait(has_begun, "the journal is compacted")

    def _deal(self, cards: list[str]) -> Iterator[str]:
        """So that even a short check has every kind."""
        while True:
            yield from self._random.sample(cards, len(cards))

    def _strike(self, lasting: ExitStack, awaits_compaction: bool) -> None:
        cluster, kind, length = self._cluster, next(self._deck), next(self._lengths)
        aims_at_leader, pick = self._random.random(), self._random.random()
        leader = cluster.leader()
        others = [host for host in cluster.hosts if host is not leader]
        host = leader if leader and aims_at_leader < 0.6 else others[int(pick * len(others))]
        if awaits_compaction:
            cluster.log.write("churn")
            self._bring_on_compaction()
        cluster.log.write("fault", name=kind, length=length, number=host.number, leads=host is leader)
        lasting.enter_context(KINDS[kind](self, host))
        is_compacting = cluster.is_compacting()
        self.faults[kind] += 1
        self.circumstances.update([length, "at the leader" if host is leader else "at another machine"])
        self.circumstances["in a compaction"] += is_compacting
        self.circumstances["at the leader in a compaction"] += is_compacting and host is leader
        cluster.pause(self._random.uniform(*_LENGTHS[length]) * cluster.lease_s)

    @contextmanager
    def kill(self, host: Host, is_silent: bool) -> Iterator[None]:
        self._cluster.kill(host, is_silent)
        yield

    @contextmanager
    def freeze(self, host: Host) -> Iterator[None]:
        host.signal(signal.SIGSTOP)
        yield
        host.signal(signal.SIGCONT)

    @contextmanager
    def freeze_daemon(self, host: Host) -> Iterator[None]:
        host.daemon.process.send_signal(signal.SIGSTOP)
        yield
        host.daemon.process.send_signal(signal.SIGCONT)

    def cut(
        self, host: Host, peers: bool = False, database: bool = False, is_one_sided: bool = False
    ) -> AbstractContextManager[None]:
        others = [DATABASE] * database + (self._peers_of(host) if peers else [])
        sides = [(host.number, other) for other in others], [(other, host.number) for other in others]
        return self._without(self._random.choice(sides) if is_one_sided else [*sides[0], *sides[1]])

    def cut_from_one(self, host: Host) -> AbstractContextManager[None]:
        other = self._random.choice(self._peers_of(host))
        return self._without([(host.number, other), (other, host.number)])

    def _peers_of(self, host: Host) -> list[int]:
        return [other.number for other in self._cluster.hosts if other is not host]

    @contextmanager
    def _without(self, links: list[Link]) -> Iterator[None]:
        self._cluster.network.cut(links)
        yield
        self._cluster.network.heal(links)


KINDS: dict[str, Callable[[Mixer, Host], AbstractContextManager[None]]] = {
    "kill": partial(Mixer.kill, is_silent=False),
    "power-failure": partial(Mixer.kill, is_silent=True),
    "freeze": Mixer.freeze,
    "freeze-daemon": Mixer.freeze_daemon,
    "cut-all": partial(Mixer.cut, peers=True, database=True),
    "cut-peers": partial(Mixer.cut, peers=True),
    "cut-database": partial(Mixer.cut, database=True),
    "cut-peers-one-way": partial(Mixer.cut, peers=True, is_one_sided=True),
    "cut-database-one-way": partial(Mixer.cut, database=True, is_one_sided=True),
    "cut-one-peer": Mixer.cut_from_one,
}
