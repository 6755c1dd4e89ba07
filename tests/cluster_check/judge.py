"""Reads the events in order, and lists the promises that they break."""

from collections import Counter, defaultdict
from collections.abc import Iterable

from events import Event

LOST = "nothing that was seen is lost"
CHANGED = "nothing that was seen changes"
TWICE = "no unsafe tool runs twice"
KEYS = "an idempotency key belongs to one call"
SAME_KEY = "a call keeps its idempotency key"
ONE_ANSWER = "only one answer to an approval counts"
COUNTS = "each event counts exactly once"
ENDS = "every run ends as done"
BUDGET = "the budget adds up"
ERRORS = "no caller gets an error but ClosedError"
OUTCOME = "a tool's stored outcome is true"


class Judge:
    def __init__(self) -> None:
        self.broken: dict[str, list[object]] = defaultdict(list)
        """The evidence against each promise."""
        self.work: Counter[str] = Counter()
        self.errors: Counter[str] = Counter()
        self.asked: set[str] = set()
        self.counts: dict[str, int] = {}
        """The last total that each counter has seen."""
        self.started: set[str] = set()
        self._messages: dict[str, dict[int, list]] = defaultdict(dict)
        self._lengths: dict[str, int] = {}
        self._steps: dict[tuple[str, int], str] = {}
        self._effects: dict[str, list[Event]] = defaultdict(list)
        self._calls: dict[str, str] = {}
        self._approved: set[str] = set()
        self._replies: set[int] = set()
        self._stored_replies: set[int] = set()
        self._last_machine: dict[str, int] = {}

    def hear(self, events: Iterable[Event]) -> None:
        for event in events:
            self.work[event["kind"]] += 1
            if listener := getattr(self, f"_on_{event['kind']}", None):
                listener(event)

    def require(self, condition: object, promise: str, *evidence: object) -> None:
        if not condition:
            self.broken[promise].append(evidence)

    def _on_asked(self, event: Event) -> None:
        self.asked.add(event["key"])

    def _on_started(self, event: Event) -> None:
        self.started.add(event["key"])

    def _on_error(self, event: Event) -> None:
        """Only a machine that the cluster has evicted may fail its callers."""
        self.errors[f"{event['job']}: {event['type']}"] += 1
        self.require(event["type"] == "ClosedError", ERRORS, event)

    def _on_reply(self, event: Event) -> None:
        self._replies.add(event["tokens"])
        self._note_machine(event)

    def _on_approved(self, event: Event) -> None:
        self.require(event["call"] not in self._approved, ONE_ANSWER, event)
        self._approved.add(event["call"])

    def _on_saw(self, event: Event) -> None:
        seen = self._messages[event["key"]]
        for place, message in enumerate(event["messages"], event.get("first", 0)):
            self.require(seen.setdefault(place, message) == message, CHANGED, seen[place], event)

    _on_watched = _on_saw

    def _on_stepped(self, event: Event) -> None:
        for place, value in enumerate(event["values"]):
            first = self._steps.setdefault((event["key"], place), value)
            self.require(first == value, CHANGED, first, event)

    def _on_ended(self, event: Event) -> None:
        key, length = event["key"], len(event["messages"])
        self._on_saw(event)
        self.require(event["ending"] == "done", ENDS, event)
        self.require(self._lengths.setdefault(key, length) == length, CHANGED, self._lengths[key], event)

    def _on_effect(self, event: Event) -> None:
        call, earlier = event["call"], self._effects[event["call"]]
        self.require(event["is_safe"] or not earlier, TWICE, *earlier, event)
        self.require(self._calls.setdefault(event["idempotency_key"], call) == call, KEYS, event)
        self.require(
            all(one["idempotency_key"] == event["idempotency_key"] for one in earlier), SAME_KEY, event
        )
        self.work.update(["repeated safe tool"] if earlier else [])
        earlier.append(event)
        self._note_machine(event)

    def _on_counted(self, event: Event) -> None:
        key = event["key"]
        for tag, status, total in event["decisions"]:
            expected = self.counts.get(key, -1) + 1
            self.require((tag, status, total) == (expected, "applied", expected), COUNTS, expected, event)
            self.counts[key] = tag
        self.work["decision"] += len(event["decisions"])

    def _on_stored_count(self, event: Event) -> None:
        """Events that were in flight when their client ended may count, or not."""
        seen, total = self.counts[event["key"]], event["total"]
        self.require(total is not None and total >= seen, LOST, seen, event)

    def _on_stored_run(self, event: Event) -> None:
        key, messages = event["key"], event["messages"]
        if messages is None:
            self.require(
                key not in self.started and not self._messages[key], LOST, event
            )  # A start that got no answer may leave nothing.
            return
        self._on_ended(event)
        self.require(max(self._messages[key], default=-1) < len(messages), LOST, event)
        self._stored_replies |= {one[2] for one in messages if one[0] == "reply"}
        results = {one[1]: one[2:] for one in messages if one[0] == "result"}
        self.work["unknown outcome"] += sum(outcome == "unknown" for outcome, _ in results.values())
        if key.startswith("agent"):
            for call, (outcome, text) in results.items():
                self._check_outcome(call, text if outcome == "succeeded" else outcome)
            return
        text = self._steps.get((key, 0))
        for place in range(3):
            self._check_outcome(f"{text}.{place}", self._steps.get((key, place + 1)))

    def _check_outcome(self, call: str, value: str | None) -> None:
        effects = self._effects.pop(call, [])
        self.require(value in ("unknown", *(one["value"] for one in effects)), OUTCOME, call, value, effects)

    def _on_stored_rest(self, event: Event) -> None:
        """It comes after all the runs, which have claimed their tools' effects."""
        for effects in self._effects.values():
            self.require(not effects, LOST, "no stored run has this call", effects)
        known = sum(self._stored_replies)
        unused = sorted(self._replies - self._stored_replies)
        self.require(self._stored_replies <= self._replies, CHANGED, self._stored_replies - self._replies)
        self.require(event["spent"] == known, BUDGET, f"{event['spent'] - known} too much", unused[:20])
        self.require(event["reserved"] == 0, BUDGET, event)
        self.require(not event["sessions"], "no session of a run is left", event)

    def _note_machine(self, event: Event) -> None:
        if self._last_machine.get(event["key"], event["machine"]) != event["machine"]:
            self.work["run that moved"] += 1
        self._last_machine[event["key"]] = event["machine"]
