"""A connection to the daemon's relay, which never blocks. shm/relay_protocol.hpp describes its frames."""

import os
import select
import socket
import struct
import weakref
from contextlib import closing, suppress
from typing import NamedTuple

from agentgpu.errors import Error, FullError, NoDaemonError, VersionError

WATCH, UNWATCH, FULL, LISTED, CHANGED, DELTA, GOODBYE = range(1, 8)
RECONNECT_S = 0.1

# As in shm/protocol.hpp.
_HEADER = struct.Struct("4sIHHI")
_REQUESTS_VERSION, _RELAY = 5, 20
_REFUSALS: dict[int, type[Error]] = {3: FullError, 6: NoDaemonError}
_HEAD = struct.Struct("BBH")
_DELTA_HEAD = struct.Struct("qqqq")
_READ_BYTES = 1 << 16
_REPLY_PATIENCE_MS = 1000

DELTA_CHARS_MAX = 8192
"""So many fit in a frame."""
VOID = -1


class Delta(NamedTuple):
    """A piece of the reply that one attempt of a model call is writing."""

    turn: int
    step: int
    attempt: int
    """A random number."""
    offset: int
    """Of `text` within the reply. If it is `VOID`, the attempt has failed, and `text` says why."""
    text: str

    def encode(self) -> bytes:
        return _DELTA_HEAD.pack(*self[:4]) + self.text.encode(errors="surrogatepass")

    @staticmethod
    def decode(data: bytes) -> "Delta":
        turn, step, attempt, offset = _DELTA_HEAD.unpack_from(data)
        return Delta(turn, step, attempt, offset, data[_DELTA_HEAD.size :].decode(errors="surrogatepass"))


class RelayConnection:
    """Its methods raise `NoDaemonError` once the daemon has gone."""

    def __init__(self, path: str, is_announcer: bool) -> None:
        self.is_accepted = False
        """Frames wait until then."""
        self.unsent = bytearray()
        self._received = bytearray()
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
        _sockets.add(self._socket)
        request = _HEADER.pack(b"AGPU", _REQUESTS_VERSION, _RELAY, 0, 4) + struct.pack("I", is_announcer)
        try:
            self._socket.connect(path)
            self._socket.send(request, socket.MSG_NOSIGNAL)
        except OSError as error:
            self.close()
            raise NoDaemonError(f"cannot reach a daemon at {path}: {error}") from None

    def fileno(self) -> int:
        return self._socket.fileno()

    @property
    def needs_room(self) -> bool:
        return self.is_accepted and bool(self.unsent)

    def add(self, notice: int, key: str = "", data: bytes = b"") -> None:
        encoded = key.encode()
        self.unsent += _HEAD.pack(notice, len(encoded), len(data)) + encoded + data

    def flush(self) -> None:
        """Sends as much as there is room for."""
        try:
            if self.needs_room:
                del self.unsent[: self._socket.send(self.unsent, socket.MSG_NOSIGNAL)]
        except BlockingIOError:
            pass
        except OSError as error:
            raise NoDaemonError(f"the daemon has hung up: {error}") from None

    def receive(self) -> list[tuple[int, str, bytes]]:
        """The notices that have come, each with its key and data."""
        received = self._received
        with suppress(BlockingIOError):
            while len(data := self._read()) == _READ_BYTES:
                received += data
            received += data
        if not (self.is_accepted or self._take_reply()):
            return []
        notices, at = [], 0
        while len(received) >= at + _HEAD.size:
            notice, key_bytes, data_bytes = _HEAD.unpack_from(received, at)
            key_at = at + _HEAD.size
            if len(received) < (end := key_at + key_bytes + data_bytes):
                break
            key = received[key_at : key_at + key_bytes].decode(errors="replace")
            notices.append((notice, key, bytes(received[key_at + key_bytes : end])))
            at = end
        del received[:at]
        return notices

    def await_reply(self) -> bool:
        """For one that is about to close, and so drops what it receives. Returns whether it is accepted."""
        waited = select.poll()
        waited.register(self, select.POLLIN)
        waited.poll(0 if self.is_accepted else _REPLY_PATIENCE_MS)
        self.receive()
        return self.is_accepted

    def close(self) -> None:
        self._socket.close()

    def _read(self) -> bytes:
        with suppress(ConnectionError):
            if data := self._socket.recv(_READ_BYTES):
                return data
        raise NoDaemonError("the daemon has hung up")

    def _take_reply(self) -> bool:
        if len(self._received) < _HEADER.size:
            return False
        refusal = _HEADER.unpack_from(self._received)[3]
        del self._received[: _HEADER.size]
        if refusal:
            kind = _REFUSALS.get(refusal, VersionError)
            raise kind(f"the daemon refused to relay: {self._received.decode(errors='replace')}")
        self.is_accepted = True
        return True


def announce(path: str, *keys: str) -> None:
    """Has the keys' watchers look again, for a thread that may wait."""
    with suppress(Error), closing(RelayConnection(path, is_announcer=False)) as connection:
        for key in keys:
            connection.add(CHANGED, key)
        if connection.await_reply():
            connection.flush()


_sockets: weakref.WeakSet[socket.socket] = weakref.WeakSet()


def _after_fork() -> None:
    """A child that kept them would hide its parent's death from the daemon."""
    for inherited in _sockets:
        inherited.close()


os.register_at_fork(after_in_child=_after_fork)
