"""Two networks whose links can be cut. Machines count from 1, and a link is a sender and a receiver."""

import os
import subprocess
import threading
from collections import Counter
from collections.abc import Iterable
from contextlib import ExitStack
from typing import NamedTuple, TypeAlias

from clusters import Proxy, free_port
from scripted import until

DATABASE = 0
Link: TypeAlias = tuple[int, int]

_RULES = """
table inet check {
  set silenced { type ipv4_addr; }
  chain input { type filter hook input priority 0; ip saddr @silenced drop; }
}
"""


class Place(NamedTuple):
    """What a machine's daemon is started with."""

    prefix: list[str]
    address: str
    database_ports: list[int]


class Network:
    host: str
    """Where the databases listen."""

    def __init__(self) -> None:
        self._cuts: Counter[Link] = Counter()
        self._stack = ExitStack()

    def add(self, machine: int, database_ports: list[int]) -> Place:
        raise NotImplementedError

    def remove(self, machine: int) -> None:
        raise NotImplementedError

    def cut(self, links: Iterable[Link]) -> None:
        """What is sent on them vanishes, with no error. Cuts may overlap."""
        for link in links:
            self._cuts[link] += 1
            if self._cuts[link] == 1:
                self._switch(link, is_cut=True)

    def heal(self, links: Iterable[Link]) -> None:
        for link in links:
            self._cuts[link] -= 1
            if self._cuts[link] == 0:
                self._switch(link, is_cut=False)

    def close(self) -> None:
        self._stack.close()

    def _switch(self, link: Link, is_cut: bool) -> None:
        raise NotImplementedError


class Namespaces(Network):
    """A network namespace for each machine, on a bridge. This process must have a new namespace too."""

    host = "10.77.0.1"

    def __init__(self) -> None:
        super().__init__()
        if self._run(DATABASE, "ip", "route"):
            raise RuntimeError("this network namespace is in use; the check needs a new one")
        self._holders: dict[int, subprocess.Popen[bytes]] = {}
        self._ip(DATABASE, "link add name bridge0 type bridge")
        self._set_up(DATABASE, "bridge0")
        self._stack.callback(self._take_down)

    def add(self, machine: int, database_ports: list[int]) -> Place:
        holder = self._holders[machine] = subprocess.Popen(["unshare", "--net", "cat"], stdin=subprocess.PIPE)
        until(lambda: os.readlink(f"/proc/{holder.pid}/ns/net") != os.readlink("/proc/self/ns/net"))
        self._ip(
            DATABASE,
            f"link add name veth{machine} type veth peer name eth0 netns {holder.pid}",
            f"link set dev veth{machine} master bridge0 up",
        )
        self._set_up(machine, "eth0")
        return Place(self._enter(machine), f"{self._address(machine)}:7433", database_ports)

    def remove(self, machine: int) -> None:
        self._ip(DATABASE, f"link delete dev veth{machine}")
        self._holders.pop(machine).communicate()

    def _take_down(self) -> None:
        for machine in list(self._holders):
            self.remove(machine)
        self._ip(DATABASE, "link delete dev bridge0")
        self._run(DATABASE, "nft", "delete table inet check")

    def _set_up(self, machine: int, device: str) -> None:
        # A bridge would otherwise change its address as its ports come and go.
        hardware = f"02:00:00:00:{machine >> 8:02x}:{machine & 255:02x}"
        address = f"address add {self._address(machine)}/16 dev {device}"
        self._ip(machine, "link set dev lo up", address, f"link set dev {device} address {hardware} up")
        self._run(machine, "nft", "--file", "-", text=_RULES)

    def _switch(self, link: Link, is_cut: bool) -> None:
        sender, receiver = link
        if receiver == DATABASE or receiver in self._holders:
            change = f"element inet check silenced {{ {self._address(sender)} }}"
            self._run(receiver, "nft", "add" if is_cut else "delete", change)

    def _address(self, machine: int) -> str:
        return f"10.77.{machine // 250}.{machine % 250 + 1}"

    def _enter(self, machine: int) -> list[str]:
        return [] if machine == DATABASE else ["nsenter", f"--net=/proc/{self._holders[machine].pid}/ns/net"]

    def _ip(self, machine: int, *commands: str) -> None:
        self._run(machine, "ip", "-batch", "-", text="\n".join(commands))

    def _run(self, machine: int, *command: str, text: str = "") -> str:
        return subprocess.check_output([*self._enter(machine), *command], input=text, text=True)


class Loopback(Network):
    """A proxy on each link, which needs no privileges. A cut holds the bytes up, as TCP's retries would.

    A machine learns the leader's address from the database, so its proxy there puts in that of another.
    """

    host = "127.0.0.1"

    def __init__(self) -> None:
        super().__init__()
        self._ports: dict[int, int] = {}
        self._detours: dict[int, dict[bytes, bytes]] = {}
        self._changed = threading.Condition()

    def add(self, machine: int, database_ports: list[int]) -> Place:
        port, detours = free_port(), {}
        for other, its_port in self._ports.items():
            detours = detours | self._detour(machine, other, its_port)
            self._detours[other] = self._detours[other] | self._detour(other, machine, port)
        self._ports[machine], self._detours[machine] = port, detours
        proxies = [self._proxy(machine, DATABASE, one) for one in database_ports]
        return Place([], f"{self.host}:{port}", proxies)

    def remove(self, machine: int) -> None:
        del self._ports[machine]
        self.cut((machine, other) for other in (DATABASE, *self._ports))

    def _detour(self, machine: int, other: int, port: int) -> dict[bytes, bytes]:
        real, proxy = (f"{self.host}:{one}".encode() for one in (port, self._proxy(machine, other, port)))
        assert len(real) == len(proxy)
        return {real: proxy}

    def _proxy(self, machine: int, other: int, port: int) -> int:
        def on_request(data: bytes, _: object) -> bytes:
            self._pass((machine, other))
            return data

        def on_reply(data: bytes, _: object) -> bytes:
            self._pass((other, machine))
            for real, proxy in self._detours[machine].items() if other == DATABASE else ():
                data = data.replace(real, proxy)
            return data

        return self._stack.enter_context(Proxy(port, on_request, on_reply)).port

    def _pass(self, link: Link) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not self._cuts[link])

    def _switch(self, link: Link, is_cut: bool) -> None:
        with self._changed:
            self._changed.notify_all()
