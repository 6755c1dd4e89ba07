"""Kills, freezes and partitions in a seeded order. The seed can't pick what is under way when one strikes."""

import random
import signal
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial

from networks import DATABASE, Link

from cluster import Cluster, Host

# In leases. A machine stops trusting its leader after 1.5, and its clients are dropped after 2.
_LENGTHS = {"short": (0.2, 0.8), "past the lease": (1.1, 1.9), "past the eviction": (2.5, 4)}
_OVERLAP_CHANCE = 0.2
_AWAIT_COMPACTION = """DO $$ BEGIN
  FOR i IN 1..500 LOOP
    EXIT WHEN (SELECT count(name) FROM agentgpu.journal_files) > 1;
    PERFORM pg_sleep(0.002);
  END LOOP;
END $$"""


class Mixer:
    def __init__(self, cluster: Cluster, seed: int) -> None:
        self.faults: Counter[str] = Counter()
        self.circumstances: Counter[str] = Counter()
        self._cluster = cluster
        self._random = random.Random(seed)
        self._kinds: dict[str, Callable[[Host], AbstractContextManager[None]]] = {
            "kill": partial(self._kill, is_silent=False),
            "power failure": partial(self._kill, is_silent=True),
            "freeze": self._freeze,
            "freeze of the daemon": self._freeze_daemon,
            "cut from all": partial(self._cut, peers=True, database=True),
            "cut from peers": partial(self._cut, peers=True),
            "cut from the database": partial(self._cut, database=True),
            "one-sided cut from peers": partial(self._cut, peers=True, is_one_sided=True),
            "one-sided cut from the database": partial(self._cut, database=True, is_one_sided=True),
            "cut from one peer": self._cut_from_one,
        }
        self._deck = self._deal(list(self._kinds))
        self._lengths = self._deal([*_LENGTHS, "past the eviction"])

    def run(self, faults: int) -> None:
        cluster = self._cluster
        while self.faults.total() < faults:
            cluster.await_work()
            cluster.pause(self._random.uniform(0, 0.3))
            with ExitStack() as lasting:
                self._strike(lasting)
                if self._random.random() < _OVERLAP_CHANCE and self.faults.total() < faults:
                    self.circumstances["during another fault"] += 1
                    self._strike(lasting)
            cluster.log.write("healed")
            while len(cluster.hosts) < 3:
                cluster.add()

    def _deal(self, cards: list[str]) -> Iterator[str]:
        """So that even a short check has every kind."""
        while True:
            yield from self._random.sample(cards, len(cards))

    def _strike(self, lasting: ExitStack) -> None:
        cluster, kind, length = self._cluster, next(self._deck), next(self._lengths)
        aims_at_leader, aims_at_compaction, pick = (self._random.random() for _ in range(3))
        leader = cluster.leader()
        others = [host for host in cluster.hosts if host is not leader]
        host = leader if leader and aims_at_leader < 0.6 else others[int(pick * len(others))]
        if aims_at_compaction < 0.5:
            cluster.postgres.sql(_AWAIT_COMPACTION)
        cluster.log.write("fault", name=kind, length=length, number=host.number, leads=host is leader)
        lasting.enter_context(self._kinds[kind](host))
        self.faults[kind] += 1
        self.circumstances.update([length, "at the leader" if host is leader else "at another machine"])
        if cluster.is_compacting():
            self.circumstances["in a compaction" + (", at the leader" if host is leader else "")] += 1
        cluster.pause(self._random.uniform(*_LENGTHS[length]) * cluster.lease_s)

    @contextmanager
    def _kill(self, host: Host, is_silent: bool) -> Iterator[None]:
        self._cluster.kill(host, is_silent)
        yield

    @contextmanager
    def _freeze(self, host: Host) -> Iterator[None]:
        host.signal(signal.SIGSTOP)
        yield
        host.signal(signal.SIGCONT)

    @contextmanager
    def _freeze_daemon(self, host: Host) -> Iterator[None]:
        host.daemon.process.send_signal(signal.SIGSTOP)
        yield
        host.daemon.process.send_signal(signal.SIGCONT)

    def _cut(
        self, host: Host, peers: bool = False, database: bool = False, is_one_sided: bool = False
    ) -> AbstractContextManager[None]:
        others = [DATABASE] * database + (self._peers_of(host) if peers else [])
        sides = [(host.number, other) for other in others], [(other, host.number) for other in others]
        return self._without(self._random.choice(sides) if is_one_sided else [*sides[0], *sides[1]])

    def _cut_from_one(self, host: Host) -> AbstractContextManager[None]:
        other = self._random.choice(self._peers_of(host))
        return self._without([(host.number, other), (other, host.number)])

    def _peers_of(self, host: Host) -> list[int]:
        return [other.number for other in self._cluster.hosts if other is not host]

    @contextmanager
    def _without(self, links: list[Link]) -> Iterator[None]:
        self._cluster.network.cut(links)
        yield
        self._cluster.network.heal(links)
