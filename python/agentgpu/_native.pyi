"""The C client library, for Python. docs/building/python-client.md is the manual."""

from array import array
from collections.abc import Iterable, Iterator, Mapping
from os import PathLike
from typing import Literal, Protocol, SupportsIndex, TypeAlias, final

class _Integers(Protocol):
    """A list, a range, an `array.array`, a numpy array or the like."""

    def __len__(self) -> int: ...
    def __getitem__(self, index: int, /) -> SupportsIndex: ...

_Column: TypeAlias = SupportsIndex | _Integers
_Path: TypeAlias = str | PathLike[str]
_Status: TypeAlias = Literal["applied", "timer", "duplicate", "stale", "ignored", "refused"]

@final
class Inspection:
    @property
    def program(self) -> str: ...
    @property
    def version(self) -> int: ...
    @property
    def vars(self) -> dict[str, int]: ...
    @property
    def owned(self) -> bool: ...
    @property
    def kept(self) -> bool: ...
    @property
    def queue(self) -> str | None: ...
    @property
    def seq(self) -> int | None: ...
    @property
    def age_ms(self) -> int: ...
    @property
    def timeout_in_ms(self) -> int | None: ...
    @property
    def deadline_in_ms(self) -> int | None: ...

@final
class Decision:
    @property
    def key(self) -> str:
        """Empty for a `serve`, and for work whose session was opened without its key's text."""
    @property
    def run(self) -> int: ...
    @property
    def tag(self) -> int: ...
    @property
    def status(self) -> _Status: ...
    @property
    def state(self) -> str | None: ...
    @property
    def reason(self) -> str | None:
        """Of a refusal or a fault, such as "no such session" or "unknown field 'cost'"."""
    @property
    def final(self) -> bool: ...
    @property
    def notice(self) -> bool:
        """It answers no input: a timer or another client moved the session, or this is work."""
    @property
    def call(self) -> int:
        """The id of the call that this decision issues, or 0."""
    @property
    def effect(self) -> str | None: ...
    @property
    def count(self) -> int: ...
    @property
    def values(self) -> dict[str, int]:
        """The call's args, the result or the state's report."""
    @property
    def elsewhere(self) -> bool: ...
    @property
    def redelivered(self) -> bool: ...
    @property
    def overflow(self) -> bool: ...
    @property
    def open_indexes(self) -> list[int]:
        """The copies of the call that are to be answered."""
    @property
    def inspection(self) -> Inspection | None: ...
    @property
    def work(self) -> bool:
        """It is from the queue that this client serves. Only work has the next three."""
    @property
    def index(self) -> int: ...
    @property
    def program(self) -> str | None: ...
    @property
    def version(self) -> int: ...

@final
class Batch:
    """Decisions, with no Python object for each until it is asked for."""

    def __len__(self) -> int: ...
    def __iter__(self) -> Iterator[Decision]: ...
    def __getitem__(self, index: int) -> Decision: ...
    def where(
        self,
        *,
        effect: str | None = None,
        state: str | None = None,
        status: _Status | None = None,
        final: bool | None = None,
    ) -> Batch:
        """Those that match all that is given, in order."""
    @property
    def keys(self) -> list[str]: ...
    @property
    def runs(self) -> array[int]: ...
    @property
    def tags(self) -> array[int]: ...
    @property
    def calls(self) -> array[int]: ...
    @property
    def copies(self) -> array[int]:
        """How many open copies each decision has."""
    def values(self, name: str) -> array[int]:
        """One value of each decision. They must all have it."""

class Connection:
    """Inputs go to the ring at once, in order; those that don't fit wait here and go with later calls."""

    def __init__(self, socket: _Path) -> None: ...
    def open(
        self,
        key: str,
        program: str,
        vars: Mapping[str, SupportsIndex] | None = None,
        keep: bool = False,
        tag: int = 0,
        child: bool = False,
        tell_close: bool = False,
    ) -> None: ...
    def event(
        self,
        key: str,
        event: str,
        fields: Mapping[str, SupportsIndex] | None = None,
        run: int = 0,
        call: int = 0,
        index: int = 0,
        tag: int = 0,
        seq: int | None = None,
    ) -> None: ...
    def answer(
        self,
        decision: Decision,
        event: str,
        fields: Mapping[str, SupportsIndex] | None = None,
        index: int | None = None,
        tag: int | None = None,
    ) -> None:
        """By default it answers the first open copy, with the decision's tag."""
    def resume(
        self, key: str, run: int = 0, tag: int = 0, if_ownerless: bool = False, tell_close: bool = False
    ) -> None: ...
    def close(self, key: str, run: int = 0, tag: int = 0) -> None: ...
    def inspect(self, key: str, tag: int = 0) -> None: ...
    def serve(self, queue: str, capacity: int, tag: int = 0) -> None: ...
    def open_many(
        self,
        keys: Iterable[str],
        program: str,
        vars: Mapping[str, _Column] | None = None,
        keep: bool = False,
        tags: _Column | None = None,
        child: bool = False,
    ) -> None: ...
    def event_many(
        self,
        sessions: Batch | Iterable[str],
        event: str,
        fields: Mapping[str, _Column] | None = None,
        tags: _Column | None = None,
    ) -> None:
        """The events answer no call. With a batch they have its runs, and by default its tags."""
    def answer_many(self, batch: Batch, event: str, fields: Mapping[str, _Column] | None = None) -> None:
        """Answers every open copy. A column has a value for each decision, or for each copy."""
    def close_many(self, sessions: Batch | Iterable[str], tags: _Column | None = None) -> None: ...
    def poll(self) -> Batch: ...
    def poll_list(self) -> list[Decision]: ...
    @property
    def shards(self) -> int:
        """With one, inputs for different sessions also take effect in order."""
    @property
    def unanswered(self) -> int:
        """Inputs whose decisions have not been polled yet."""
    @property
    def backlog(self) -> int:
        """Those of them that wait behind a full ring."""
    def knows(self, name: str) -> bool:
        """Whether a program that uses this name has been loaded."""
    def arm(self) -> bool:
        """True if it is safe to sleep on `fileno()`; false if a poll has something to do."""
    def fileno(self) -> int: ...
    def disconnect(self) -> None:
        """Sends the backlog first. Unread decisions are dropped."""

@final
class Listed:
    @property
    def key(self) -> str: ...
    @property
    def run(self) -> int: ...
    @property
    def program(self) -> str: ...
    @property
    def version(self) -> int: ...
    @property
    def state(self) -> str: ...
    @property
    def final(self) -> bool: ...
    @property
    def owned(self) -> bool: ...

@final
class StoreConnection:
    """The handle of agentgpu_store.h. A request is its `kind + 256 * flags`, key, name, data and number."""

    def __init__(self, socket: _Path, client: Connection | None = None) -> None: ...
    def submit(self, requests: list[tuple[int, str, str, bytes, int]]) -> None: ...
    def poll(self) -> list[tuple[int, int, str, bytes, int]] | None:
        """Once the batch is done: each answer's request, kind, name, data and number."""
    @property
    def folder(self) -> tuple[int, int] | None:
        """The device and inode of the daemon's state folder."""
    def fileno(self) -> int: ...
    def disconnect(self) -> None: ...

def load(socket: _Path, file: _Path, text: str, if_absent: bool = False) -> tuple[str, int]: ...
def sessions(socket: _Path, ownerless: bool) -> list[Listed]: ...
def check_key(key: str) -> None: ...
