"""The calls in a flow's log, by identity, and which of them still count.

A call that doesn't count is made anew. The new call takes its place, and names it as its `first`, so that it
has the same idempotency key and finds the same steps inside it.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from agentgpu._flows.calls import Call
from agentgpu._storage.flow_log import MODEL, RECEIVE
from agentgpu._storage.records import Record


@dataclass(slots=True, eq=False)
class Stored:
    number: int
    record: Record
    result: Record | None = None
    call: Call | None = None
    """Once the code has made it again."""


def first_of(record: Record) -> str:
    first: str = record.get("first") or record["id"]
    return first


class StoredCalls:
    def __init__(
        self,
        loaded: Sequence[Record],
        is_ordered: bool,
        again: Collection[int] = (),
        kept: Collection[int] = (),
    ) -> None:
        """Retries have set the calls in `again` aside. Those in `kept` no longer count as given up."""
        self.entries: list[tuple[Stored, bool]] = []
        """Those of the function itself, each once as a call and once with True as a result."""
        self._is_ordered = is_ordered
        self._again = again
        self._unfinished: defaultdict[int, dict[int, Stored]] = defaultdict(dict)
        """Those without a result that the code has not made again, by the call that they are in, or 0."""
        self._alike: defaultdict[tuple[str, str], list[Stored]] = defaultdict(list)
        self._places: dict[str, int] = {}
        """In `_alike`, by the id of the first."""
        self._taken: Counter[tuple[str, tuple[int, int] | None]] = Counter()
        by_number: dict[int, Stored] = {}
        for number, record in enumerate(loaded, 1):
            if "call" in record:
                by_number[number] = stored = Stored(number, record)
                self._add(stored, by_number[record["in"][0]].record if "in" in record else None)
            elif "of" in record:
                stored = by_number[record["of"]]
                stored.result = record
            else:  # Its caller was cancelled just as the result came.
                dropped = by_number[record["dropped"]]
                dropped.result = {**(dropped.result or {}), "abandoned": record["abandoned"]}
                continue
            if is_ordered and "in" not in stored.record:
                self.entries.append((stored, "of" in record))
        for stored in by_number.values():
            if stored.result is None:
                self.leave(stored)
            elif stored.number in kept:
                stored.result = {name: one for name, one in stored.result.items() if name != "abandoned"}
        self.entries = [entry for entry in self.entries if self._counts(entry[0], None)]

    @property
    def has_unfinished(self) -> bool:
        return bool(self._unfinished)

    def take(self, call: Call, outer: Record | None) -> Stored | None:
        """None if it is to be made anew. `outer` is the call that it is inside."""
        identity, inside = call.spec.identity, call.place.inside
        if outer is None and not self._alike:
            return None
        alike = self._alike.get((identity, first_of(outer) if outer else ""), ())
        while (place := self._taken[identity, inside]) < len(alike):
            self._taken[identity, inside] += 1
            stored = alike[place]
            if self._counts(stored, inside):
                self._unfinished.get(_outer_of(stored), {}).pop(stored.number, None)
                stored.call, call.number = call, stored.number
                return stored
            # A framework that gives a call up mostly makes it again.
            if self._is_ordered or place + 1 == len(alike) or "abandoned" not in (stored.result or ()):
                call.first = first_of(stored.record)
                break
        return None

    def add_inside(self, call: Call, record: Record, outer: Record) -> Stored:
        """A new call, which a later attempt of the step around it may find."""
        if call.first is None:
            self._taken[call.spec.identity, call.place.inside] += 1
        self._add(stored := Stored(call.number, record), outer)
        return stored

    def results(self) -> list[Record]:
        """Of the function's own calls that count."""
        own = (one for (_, outer), alike in list(self._alike.items()) if not outer for one in alike)
        return [one.result for one in own if one.result is not None and self._counts(one, None)]

    def leave(self, stored: Stored) -> None:
        self._unfinished[_outer_of(stored)][stored.number] = stored

    def take_unfinished(self, inside: int | None) -> list[Stored]:
        """Those inside that call, or all."""
        groups = list(self._unfinished) if inside is None else [inside]
        return [one for group in groups for one in self._unfinished.pop(group, {}).values()]

    def _add(self, stored: Stored, outer: Record | None) -> None:
        alike = self._alike[stored.record["identity"], first_of(outer) if outer else ""]
        place = self._places.setdefault(first_of(stored.record), len(alike))
        alike[place : place + 1] = [stored]

    def _counts(self, stored: Stored, inside: tuple[int, int] | None) -> bool:
        record, result = stored.record, stored.result
        if result is None or stored.number in self._again:
            return result is None
        if "abandoned" in result and self._is_ordered and inside is None:
            return True
        outcome, is_given_back = result["outcome"], "message" in result and "abandoned" in result
        is_safe = "safe" in record or "harmless" in result
        if is_given_back or outcome == "not_run" or (outcome == "cancelled" and is_safe):
            return False
        if inside is None or tuple(record["in"]) == inside:
            return True
        # Of an earlier attempt. What is safe and costs nothing is repeated, since it may now go better.
        if "safe" not in record:
            return "harmless" not in result
        return outcome == "succeeded" and record["kind"] in (MODEL, RECEIVE)


def _outer_of(stored: Stored) -> int:
    number: int = stored.record["in"][0] if "in" in stored.record else 0
    return number
