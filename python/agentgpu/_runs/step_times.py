"""When a model call or a tool call ran, and what came before its last attempt, for `agentgpuctl run`.

They are stored in records that are written anyway, and so cost no commit.
"""

from agentgpu._daemon.clock import Clock
from agentgpu._storage.records import Record

_CAUSE_CHARS_MAX = 500
_EARLIER_MAX = 200
_WAIT_MS_MIN = 10  # Even a limit with room takes a moment to say so.


class NoTimes:
    """For a store that agentgpuctl can't read."""

    def wait(self, what: str) -> None:
        """A wait for shared limits starts, or goes on. It lasts until the next attempt or the end."""

    def begin(self) -> None:
        """An attempt starts."""

    def fail(self, cause: str) -> None:
        """The attempt under way, if any, has failed."""

    def restore(self, record: Record) -> None:
        """Goes on after a failed attempt that another process has stored."""

    def stamp(self, record: Record) -> None:
        """Adds the times to the record of the attempt that has just ended."""

    def stamp_earlier(self, record: Record) -> None:
        """Adds the attempts and waits that have ended."""

    def stamp_end(self, end: Record) -> None:
        """Adds to a run's last record what has led to no reply."""

    def clear(self) -> None:
        """The next call starts."""


NO_TIMES = NoTimes()


class StepTimes(NoTimes):
    _began_ms = 0
    _wait: tuple[int, str] | None = None
    _earlier: tuple[tuple[str, int, int, str], ...] = ()

    def __init__(self, clock: Clock) -> None:
        self._clock = clock

    def wait(self, what: str) -> None:
        if self._wait is None:
            self._began_ms, self._wait = 0, (self._clock.date_ms(), what)

    def begin(self) -> None:
        if self._wait or self._began_ms:
            self._end_span("stopped", "")
        self._began_ms = self._clock.date_ms()

    def fail(self, cause: str) -> None:
        self._end_span("failed", cause)

    def restore(self, record: Record) -> None:
        self._earlier = tuple(record.get("earlier", ()))
        if "times" in record:
            began_ms, ended_ms = record["times"]
            self._add("failed", began_ms, ended_ms, record["text"])

    def stamp(self, record: Record) -> None:
        now = self._clock.date_ms()
        record["times"] = self._began_ms or now, now
        self.stamp_earlier(record)

    def stamp_earlier(self, record: Record) -> None:
        if self._earlier:
            record["earlier"] = self._earlier

    def stamp_end(self, end: Record) -> None:
        self._end_span("stopped", "")
        end["at"] = self._clock.date_ms()
        self.stamp_earlier(end)

    def clear(self) -> None:
        self._began_ms, self._earlier = 0, ()

    def _end_span(self, kind: str, cause: str) -> None:
        if self._wait is not None:
            self._add("wait", self._wait[0], self._clock.date_ms(), self._wait[1])
        elif self._began_ms:
            self._add(kind, self._began_ms, self._clock.date_ms(), cause)
        self._began_ms, self._wait = 0, None

    def _add(self, kind: str, from_ms: int, to_ms: int, text: str) -> None:
        earlier = self._earlier
        if kind == "wait" and to_ms - from_ms < _WAIT_MS_MIN:
            return
        if len(earlier) == _EARLIER_MAX:  # The last one stands for all further ones.
            earlier, kind, from_ms, text = earlier[:-1], "more", earlier[-1][1], ""
        self._earlier = (*earlier, (kind, from_ms, to_ms, text[:_CAUSE_CHARS_MAX]))
