"""The Python binding of the C client library. See docs/building/python-client.md."""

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
    """The details of a session, which `Client.inspect` asks for."""

    @property
    def program(self) -> str:
        """The name of the session's program."""
    @property
    def version(self) -> int:
        """The version of that program."""
    @property
    def vars(self) -> dict[str, int]:
        """The session's variables."""
    @property
    def owned(self) -> bool:
        """Whether a client owns the session."""
    @property
    def idle(self) -> bool:
        """Whether its call is marked as only waiting for someone else."""
    @property
    def kept(self) -> bool:
        """Whether the session stays after it has ended, until it is closed."""
    @property
    def queue(self) -> str | None:
        """The queue that the current state's call goes to, if any."""
    @property
    def seq(self) -> int | None:
        """The `seq` of the last event that was applied with one, if any."""
    @property
    def age_ms(self) -> int:
        """The milliseconds since the session was opened."""
    @property
    def timeout_in_ms(self) -> int | None:
        """The milliseconds until the state's timeout, or None if that timer is not running."""
    @property
    def deadline_in_ms(self) -> int | None:
        """The milliseconds until the session's deadline, or None if that timer is not running."""

@final
class Decision:
    """The daemon's answer to an input, or a notice about a session."""

    @property
    def key(self) -> str:
        """The session's key. It is empty after `serve`, and for work whose session has no key text."""
    @property
    def run(self) -> int:
        """A number that tells this session from earlier and later sessions with the same key."""
    @property
    def tag(self) -> int:
        """The tag of the input. A notice has the tag of the `open` or `resume`, and work has 0."""
    @property
    def status(self) -> _Status:
        """What became of the input: `"applied"`, `"duplicate"`, `"stale"`, `"ignored"` or `"refused"`.

        It is `"timer"` if a timer moved the session.
        """
    @property
    def state(self) -> str | None:
        """The session's state after the step. It is None for a refusal or a close."""
    @property
    def reason(self) -> str | None:
        """The cause of a refusal or a fault, such as "no such session"."""
    @property
    def final(self) -> bool:
        """Whether the session has ended."""
    @property
    def notice(self) -> bool:
        """True if this answers no input: a timer or another client moved the session, or it is work."""
    @property
    def call(self) -> int:
        """The id of the call that this decision issues, or 0 if it issues none."""
    @property
    def effect(self) -> str | None:
        """The name of the work that the call asks for."""
    @property
    def count(self) -> int:
        """How many copies the call has."""
    @property
    def values(self) -> dict[str, int]:
        """The call's arguments, the session's result, or the state's report."""
    @property
    def elsewhere(self) -> bool:
        """True if the call is for the session's owner or for a queue, and not for this client."""
    @property
    def redelivered(self) -> bool:
        """True if a client may have received the call before."""
    @property
    def overflow(self) -> bool:
        """True if notices of closed sessions may have been dropped. Inspect your sessions to find out."""
    @property
    def open_indexes(self) -> list[int]:
        """The indexes of the call's copies that this client should answer."""
    @property
    def inspection(self) -> Inspection | None:
        """The session's details, if this decision answers `inspect`."""
    @property
    def work(self) -> bool:
        """True if this is a copy of a call from the queue that this client serves."""
    @property
    def index(self) -> int:
        """For work, which copy of the call it is."""
    @property
    def program(self) -> str | None:
        """For work, the name of the session's program."""
    @property
    def version(self) -> int:
        """For work, the version of the session's program."""

@final
class Batch:
    """A sequence of decisions, with `len`, indexing and iteration.

    A `Decision` object is made only when you ask for one. The columns, such as `tags`, make none.
    """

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
        """Returns the decisions that match all the given arguments, in their order."""
    @property
    def keys(self) -> list[str]:
        """The `key` of each decision."""
    @property
    def runs(self) -> array[int]:
        """The `run` of each decision."""
    @property
    def tags(self) -> array[int]:
        """The `tag` of each decision."""
    @property
    def calls(self) -> array[int]:
        """The `call` of each decision."""
    @property
    def copies(self) -> array[int]:
        """The number of `open_indexes` of each decision."""
    def values(self, name: str) -> array[int]:
        """Returns the value with this name from each decision. Every decision must have it."""

class Connection:
    """The base class of `Client`, which sends inputs and reads decisions.

    Inputs are sent at once and in order. If the input ring is full, they wait in a backlog that later calls
    send.
    """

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
    ) -> None:
        """Starts a session of a program. This client becomes its owner.

        Args:
            key: The session's name.
            program: The name of a loaded program.
            vars: Values that replace the initial values of the program's variables.
            keep: Whether the session stays after it has ended, until it is closed.
            tag: A 32-bit number of your choice, which comes back in the decision.
            child: Whether the session is part of work under way, so that a draining daemon admits it.
            tell_close: Whether you get a notice if another client closes the session.
        """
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
    ) -> None:
        """Sends an event to a session. To answer a call, `answer` is simpler.

        Args:
            key: The session's name.
            event: The name of the event.
            fields: The event's fields.
            run: If not 0, the event is stale unless the session has this `Decision.run`.
            call: The id of the call that the event answers, or 0.
            index: Which copy of that call it answers.
            tag: A 32-bit number of your choice, which comes back in the decision.
            seq: A rising sequence number. An event whose number is not above the last one is a duplicate.
        """
    def answer(
        self,
        decision: Decision,
        event: str,
        fields: Mapping[str, SupportsIndex] | None = None,
        index: int | None = None,
        tag: int | None = None,
    ) -> None:
        """Sends the event that answers a decision's call.

        By default it answers the first open copy, and uses the decision's tag.
        """
    def resume(
        self, key: str, run: int = 0, tag: int = 0, if_ownerless: bool = False, tell_close: bool = False
    ) -> None:
        """Makes this client the owner of an existing session.

        With `if_ownerless`, the input is ignored if another client owns the session.
        """
    def disown(self, key: str, run: int = 0, call: int = 0, tag: int = 0) -> None:
        """Leaves a session of this client without an owner.

        If `call` is not 0, nobody has started that call or a later one, so it will not come `redelivered`.
        """
    def idle(self, key: str, run: int = 0, call: int = 0, tag: int = 0) -> None:
        """Says that a call only waits for someone else, so its session is no orphan if this client goes.

        That holds until the session enters a state or is resumed. Any other `call` takes it back.
        """
    def close(self, key: str, run: int = 0, tag: int = 0) -> None:
        """Removes a session. If `run` is not 0, the session must have that `Decision.run`."""
    def inspect(self, key: str, tag: int = 0) -> None:
        """Asks for a session's variables and timers. They arrive in `Decision.inspection`."""
    def serve(self, queue: str, capacity: int, tag: int = 0) -> None:
        """Makes this client a worker of a queue, which holds up to `capacity` copies of calls at once.

        A client serves one queue. Call it again to change the capacity, or with 0 to take no more work.
        """
    def open_many(
        self,
        keys: Iterable[str],
        program: str,
        vars: Mapping[str, _Column] | None = None,
        keep: bool = False,
        tags: _Column | None = None,
        child: bool = False,
    ) -> None:
        """Opens a session for each key.

        Each variable, and `tags`, is either one integer for all sessions or a sequence with one for each.
        """
    def event_many(
        self,
        sessions: Batch | Iterable[str],
        event: str,
        fields: Mapping[str, _Column] | None = None,
        tags: _Column | None = None,
    ) -> None:
        """Sends an event that answers no call to each of the sessions.

        If `sessions` is a batch, each event has its decision's `run`, and by default its tag.
        """
    def answer_many(self, batch: Batch, event: str, fields: Mapping[str, _Column] | None = None) -> None:
        """Answers every open copy of each decision's call.

        Each field is one integer for all, or a sequence with one for each decision or for each copy.
        """
    def close_many(self, sessions: Batch | Iterable[str], tags: _Column | None = None) -> None:
        """Removes each of the sessions."""
    def poll(self) -> Batch:
        """Returns the decisions that have arrived, without waiting."""
    def poll_list(self) -> list[Decision]:
        """The same as `poll`, but returns a list."""
    def poll_few(self) -> list[Decision]:
        """The same, but stops after about 64."""
    @property
    def shards(self) -> int:
        """The daemon's number of shards. With one, inputs for different sessions take effect in order."""
    @property
    def unanswered(self) -> int:
        """The number of inputs whose decisions have not been read yet."""
    @property
    def backlog(self) -> int:
        """The number of inputs that wait to be sent because the input ring is full."""
    def knows(self, name: str) -> bool:
        """Returns whether a loaded program uses this name."""
    def arm(self) -> bool:
        """Prepares to sleep on `fileno()` in another event loop.

        Returns True if it is safe to sleep. If it returns False, call `poll` and then `arm` again.
        """
    def fileno(self) -> int:
        """Returns a descriptor that, after `arm`, becomes readable when `poll` has something to do."""
    def disconnect(self) -> None:
        """Sends the backlog and closes the connection. Unread decisions are dropped."""

@final
class Listed:
    """One session in the list that `Client.sessions` returns."""

    @property
    def key(self) -> str:
        """The session's key. It is empty if the session has no key text."""
    @property
    def run(self) -> int:
        """A number that tells this session from earlier and later sessions with the same key."""
    @property
    def program(self) -> str:
        """The name of the session's program."""
    @property
    def version(self) -> int:
        """The version of that program."""
    @property
    def state(self) -> str:
        """The session's current state."""
    @property
    def final(self) -> bool:
        """Whether the session has ended."""
    @property
    def owned(self) -> bool:
        """Whether a client owns the session."""

@final
class OrphanFinder:
    """Lists the sessions that need an owner and have none, for the package's own use. See agentgpu.h."""

    def __init__(self, socket: _Path) -> None: ...
    def has_news(self) -> bool:
        """Returns whether a session may have become an orphan since the last call."""
    def list(self) -> list[Listed]:
        """Returns the orphans of the caller's namespace."""

@final
class StoreConnection:
    """A connection to the daemon's payload store, for the package's own use. See agentgpu_store.h."""

    def __init__(self, socket: _Path, client: Connection | None = None) -> None: ...
    def submit(self, requests: list[tuple[int, str, str, bytes, int]]) -> None:
        """Starts a batch. Each request is its `kind + 256 * flags`, key, name, data and number."""
    def poll(self) -> list[tuple[int, int, str, bytes, int]] | None:
        """Returns None until the batch is done, and then its answers.

        Each answer is the index of its request, and its kind, name, data and number.
        """
    @property
    def folder(self) -> tuple[int, int] | None:
        """The device and inode of the daemon's state folder, or None if it has none."""
    @property
    def date_offset_ns(self) -> int | None:
        """How far the date of the cluster's database is ahead of this machine's. None outside a cluster."""
    def fileno(self) -> int:
        """Returns a descriptor that becomes readable when `poll` has something to do."""
    def disconnect(self) -> None:
        """Closes the connection."""

def load(socket: _Path, file: _Path, text: str, if_absent: bool = False) -> tuple[str, int]:
    """Loads a program, and returns its name and version. `file` names the text in error messages.

    With `if_absent`, a program of that name that is already loaded stays the current one.
    """

def sessions(socket: _Path, ownerless: bool) -> list[Listed]:
    """Lists the sessions of the caller's namespace, or only those that no client owns."""

def is_readable(descriptor: int) -> bool:
    """Unlike `select`, it keeps the GIL. A failure counts as readable."""

def check_key(key: str) -> None:
    """Raises `InvalidError` if the text cannot be a session's key."""
