"""Reads the log in order, and raises at the first broken promise.

A restore takes back what happened since the backup, so the judge goes on from a copy of its `History` that it
made then. A backup's moment lies somewhere within its command. What was begun meanwhile may be in it, and
what was seen meanwhile need not be.
"""

import copy
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, fields
from typing import ClassVar

import charges
from event_log import Event
from script import ALL, TENANTS, Prompt, last_prompt

Summary = Sequence[str]

# Each of these is logged before it can have any effect.
_INTENTS = ("ask", "reply", "interruption", "answer")
# The only errors that a job may get: another process has the run, has had it, or is the one to take it.
_RIVALRY = {
    "run_with_key": "another process is carrying out",
    "resume": "began with another shared budget",
    "recover": "another process is carrying out|began with another shared budget|no run .*agentgpu/run/"
    "|agentgpu/run/.* is no run",
}


class BrokenPromiseError(Exception):
    pass


def require(condition: object, promise: str, *evidence: object) -> None:
    if not condition:
        raise BrokenPromiseError("\n  ".join([promise, *map(str, evidence)]))


@dataclass
class History:
    """What has happened, as far as the folder can know. Its values are never changed in place."""

    replies: dict[str, Event] = field(default_factory=dict)
    """All that the models gave since the last audit."""
    stored: set[str] = field(default_factory=set)
    """The replies that anybody saw in a conversation."""
    conversations: dict[str, Sequence[Summary]] = field(default_factory=dict)
    results: dict[str, Summary] = field(default_factory=dict)
    effects: dict[str, Event] = field(default_factory=dict)
    approved: set[str] = field(default_factory=set)
    answered: dict[str, Event] = field(default_factory=dict)
    notes: dict[str, str] = field(default_factory=dict)
    interrupted: set[str] = field(default_factory=set)
    cancelled: set[str] = field(default_factory=set)
    turns: dict[str, str] = field(default_factory=dict)
    """The conversation of each."""
    unaudited: set[str] = field(default_factory=set)
    spent: dict[str, int] = field(default_factory=lambda: dict.fromkeys(TENANTS, 0))
    tokens: dict[str, int] = field(default_factory=lambda: dict.fromkeys(TENANTS, 0))
    """What each tenant's rate had counted at the last audit."""
    requests: dict[str, int] = field(default_factory=lambda: dict.fromkeys(TENANTS, 0))
    settled: set[str] = field(default_factory=set)
    """The replies that their own process went on from, and so has told the rates of."""
    closed: ClassVar[set[int]] = set()
    """The processes that closed their runtime with runs under way. A restore doesn't undo that."""

    def copy(self) -> "History":
        return History(*(copy.copy(getattr(self, one.name)) for one in fields(self)))

    def on_ask(self, event: Event) -> None:
        prompt = Prompt(*event["prompt"])
        self.turns[prompt.turn] = prompt.conversation
        self.unaudited.add(prompt.conversation)

    def on_reply(self, event: Event) -> None:
        self.replies[event["id"]] = event

    def on_closing(self, event: Event) -> None:
        self.closed.add(event["pid"])

    def on_interruption(self, event: Event) -> None:
        self.interrupted.add(event["key"])
        if event.get("cancels"):
            self.cancelled.add(event["key"])

    def on_sent(self, event: Event) -> None:
        self.notes[event["note"]] = event["key"]
        self.unaudited.add(event["key"])

    def on_answer(self, event: Event) -> None:
        self._see_reply(_reply_of(event["call"]))
        if event["approves"]:
            self.approved.add(event["call"])

    def on_answered(self, event: Event) -> None:
        call = event["call"]
        require(self.answered.setdefault(call, event) is event, "only one answer counts", self.answered[call])
        require(event["approves"] or call not in self.effects, "a denied tool doesn't run")

    def on_request(self, event: Event) -> None:
        _check_context(event, last_prompt(event["messages"]))
        self._see_conversation(event["messages"])

    def on_step(self, event: Event) -> None:
        self._see_message(event["message"])

    def on_effect(self, event: Event) -> None:
        call, name = event["call"], event["tool"]
        _check_context(event, Prompt(*event["prompt"]))
        self._see_reply(_reply_of(call))
        first = self.effects.setdefault(call, event)
        require(first is event or "unsafe" not in name, "no unsafe tool runs twice", first)
        if "approved" in name:
            is_denied = not self.answered.get(call, {"approves": True})["approves"]
            require(call in self.approved and not is_denied, "a tool waits for its approval")
        self._check_outcome(call)

    def on_result(self, event: Event) -> None:
        prompt, ending = last_prompt(event["messages"]), event["ending"]
        self._see_conversation(event["messages"])
        require(event["asked"] in (None, list(prompt)), "a caller gets the answer to its own prompt")
        # A `say` cancels a turn that has lost its process, and those who recover may find it so.
        may_be_orphan = event["asked"] is None and prompt.conversation.startswith("chat")
        is_cancelled = ending == "cancelled" and (prompt.conversation in self.cancelled or may_be_orphan)
        require(ending == "done" or is_cancelled, "a run that nobody cancels is done")

    def on_audit(self, event: Event) -> None:
        require(not event["sessions"], "after recovery no session is left")
        for note, key in self.notes.items():
            require(
                ["user", note] in self.conversations[key], "a message that was accepted is kept", key, note
            )
        require(not any(event["held"]), "after recovery nothing is held, and nothing waits")
        for counts in event["spent"], event["tokens"], event["requests"]:
            require(
                counts[ALL] == sum(counts[one] for one in TENANTS), "shared limits count together", counts
            )
        for tenant in TENANTS:
            spent = event["spent"][tenant]
            replies = [one for one in self.replies.values() if one["prompt"][0] == tenant]
            self._check_rate(event, tenant, replies)
            known = self.spent[tenant] + sum(one["tokens"] for one in replies if one["id"] in self.stored)
            doubts = list(self._doubts(replies))
            evidence = f"{tenant} has spent {spent - known} more than is known", doubts
            # A call that dies with its process keeps its reserve of 1.
            answered = sum(one["id"] in self.settled and not one.get("during_backup") for one in replies)
            unanswered = event["requests"][tenant] - self.requests[tenant] - answered
            is_explained = charges.is_explained(spent - known, doubts, unanswered)
            require(is_explained, "every budget adds up exactly", *evidence)
        self.spent, self.replies, self.notes, self.unaudited = event["spent"], {}, {}, set()
        self.tokens, self.requests, self.settled = event["tokens"], event["requests"], set()

    def see_settled(self, event: Event) -> None:
        for message in event.get("messages") or filter(None, [event.get("message")]):
            name = message[4] if message[2:4] == ["sub_agent", "succeeded"] else message[1]
            if name in self.replies and self.replies[name]["pid"] == event["pid"]:
                self.settled.add(name)
        if event["kind"] == "effect" and (reply := self.replies.get(_reply_of(event["call"]))):
            self.settled |= {reply["id"]} if reply["pid"] == event["pid"] else set()

    def _check_rate(self, audit: Event, tenant: str, replies: Sequence[Event]) -> None:
        known = self.tokens[tenant] + sum(one["tokens"] for one in replies if one["id"] in self.settled)
        doubts = [[0, one["tokens"]] for one in replies if one["id"] not in self.settled]
        more = audit["tokens"][tenant] - known
        evidence = f"the rate of {tenant} has counted {more} more than is known", doubts
        require(charges.is_explained(more, doubts), "every rate adds up exactly", *evidence)
        calls = sum(not one.get("during_backup") for one in replies)
        require(audit["requests"][tenant] - self.requests[tenant] >= calls, "no call is made without a turn")

    def _doubts(self, replies: Iterable[Event]) -> Iterable[list[int]]:
        """For each step of which that is not known, what it may have been charged."""
        steps = defaultdict(list)
        for reply in replies:
            steps[Prompt(*reply["prompt"]), reply["step"]].append(reply)
        for (prompt, _), rivals in steps.items():
            unseen = [one["tokens"] for one in rivals if one["id"] not in self.stored]
            require(len(rivals) - len(unseen) <= 1, "no message that was seen changes", *rivals)
            root = self.turns[prompt.turn]
            if root in self.interrupted:  # Any number of replies may have come too late.
                yield from ([0, tokens] for tokens in unseen)
                continue
            # One that came as its process was leaving the run was paid for, beside the one that the run used.
            late = [one for one in rivals if one["id"] not in self.stored and one["pid"] in self.closed]
            yield from ([0, one["tokens"]] for one in late)
            if len(unseen) == len(rivals):
                # A run without a key has ended, even if nobody heard how.
                has_ended = prompt.conversation.startswith("keyless") and not rivals[0].get("during_backup")
                others = [one["tokens"] for one in rivals if one not in late]
                yield others if has_ended and not late else [0, *others]

    def _see_conversation(self, messages: Sequence[Summary]) -> None:
        name = last_prompt(messages).conversation
        before = self.conversations.get(name, [])
        shorter, longer = sorted((before, messages), key=len)
        require(longer[: len(shorter)] == shorter, "no message that was seen changes", before)
        self.conversations[name] = longer
        for message in messages[len(before) :]:
            self._see_message(message)

    def _see_message(self, message: Summary) -> None:
        kind, name, *_ = message
        if kind == "reply":
            self._see_reply(name)
        elif kind == "result":
            first = self.results.setdefault(name, message)
            require(first == message, "no message that was seen changes", first)
            self._check_outcome(name)
            if message[2:4] == ["sub_agent", "succeeded"]:
                self._see_reply(message[4])

    def _see_reply(self, name: str) -> None:
        if name not in self.stored:
            require(name in self.replies, "no reply comes back after a restore or an audit", name)
            self.stored.add(name)
            for message in self.replies[name]["after"]:
                self._see_message(message)

    def _check_outcome(self, call: str) -> None:
        if call in self.effects and call in self.results:
            has_run = self.results[call][3] not in ("not_run", "denied")
            require(
                has_run, "a tool that ran is not said not to have", self.effects[call], self.results[call]
            )


class Judge:
    def __init__(self) -> None:
        self.history = History()
        self.work: Counter[str] = Counter()
        """How often each kind of work was really done."""
        self._backup: History | None = None
        self._is_backing_up = False
        self._calls: dict[str, str] = {}
        self._ids: dict[tuple[str, str], str] = {}
        self._forks: dict[int, str] = {}

    def hear(self, event: Event) -> None:
        try:
            self._follow_backups(event)
            self._check_for_all_time(event)
            self.work.update(self._work_in(event))
            _tell(self.history, event)
        except BrokenPromiseError as error:
            error.add_note(f"at {event}")
            raise

    def _follow_backups(self, event: Event) -> None:
        kind = event["kind"]
        if kind == "backup_begins":
            self._backup, self._is_backing_up = self.history.copy(), True
        elif kind == "backup_ends":
            self._is_backing_up = False
        elif kind == "restore":
            self.history = self._backup.copy()
        elif self._is_backing_up and kind == "answer":
            self._backup.approved |= {event["call"]} if event["approves"] else set()
        elif self._is_backing_up and kind in _INTENTS:
            _tell(self._backup, event | {"during_backup": True})

    def _check_for_all_time(self, event: Event) -> None:
        """The world outside remembers these, whatever is restored."""
        kind = event["kind"]
        if kind == "error":
            expected = _RIVALRY.get(event["job"])
            require(expected and re.search(expected, event["error"]), "a fault fails no caller")
        elif kind in ("effect", "answer"):
            what, given = (
                ("approval id", event["id"]) if kind == "answer" else ("key", event["idempotency_key"])
            )
            call = self._calls.setdefault(f"{what} {given}", event["call"])
            require(call == event["call"], f"no different call gets a used {what}", call)
            require(self._ids.setdefault((what, call), given) == given, f"a call keeps its {what}")

    def _work_in(self, event: Event) -> Iterable[str]:
        history, kind = self.history, event["kind"]
        if kind in ("sent", "cancelled", "audit"):
            yield kind
        elif kind == "forked":
            self._forks[event["pid"]] = event["order"]
        elif kind == "answered":
            if history.replies[_reply_of(event["call"])]["pid"] != event["pid"]:
                yield "answer from another process"
        elif kind == "effect":
            yield event["tool"]
            if event["call"] in history.effects:
                yield "repeated safe tool"
        elif kind == "request":
            if event["caller"] and event["caller"][1] is None:
                yield "recovered"
            if last_prompt(event["messages"]).conversation.startswith("sub"):
                yield "sub-agent"
        elif kind == "result":
            yield last_prompt(event["messages"]).conversation.partition("-")[0]
            if event["pid"] in self._forks:
                yield f"result after {self._forks[event['pid']]}"
            if len({one[1].split()[0] for one in event["messages"] if one[0] == "user"} & {*TENANTS}) > 1:
                yield "chat of several tenants"


def _tell(history: History, event: Event) -> None:
    if listener := getattr(history, f"on_{event['kind']}", None):
        listener(event)
    history.see_settled(event)


def _check_context(event: Event, prompt: Prompt) -> None:
    is_own = event["caller"] in ([prompt.tenant, prompt.turn], [prompt.tenant, None])
    require(is_own and event["agent"] == prompt.tenant, "no turn has another's context", prompt)


def _reply_of(call: str) -> str:
    return call.partition(".")[0]
