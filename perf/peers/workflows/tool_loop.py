"""peers/tool_loop.toml in plain Python, for the workflow engines. It has no clock, and so no timers."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar, Self

# Both as in JSON Lines, without `session` and `run`.
Event = dict[str, Any]
Decision = dict[str, Any]
Settings = dict[str, int]

NO_LIMIT = 2**63 - 1
COPIES_MAX = 256
WAITING = {"listening", "backing_off", "queueing"}  # Neither final, nor with a call.
STAY = "stay"  # What a rule without `goto` gives.


@dataclass
class ToolLoop:
    """One session. A method that is named for a state or an event gives the state where the step rests."""

    max_steps: int = 50
    max_tool_calls: int = NO_LIMIT
    max_tokens: int = 1_000_000
    max_cost: int = NO_LIMIT
    max_repeats: int = 3
    max_parallel: int = 128
    max_attempts: int = 5
    turns: int = 1
    wrap_up: int = 0
    reserve: int = 0

    steps: int = 0
    turn_start: int = 0
    tool_calls: int = 0
    tokens: int = 0
    cost: int = 0
    attempts: int = 0
    asked: int = 0
    failed_tools: int = 0
    repeats: int = 0
    last_signature: int = 0
    earlier_signature: int = 0
    messages: int = 0
    seen: int = 0
    limit: str = ""  # The ending for the one that was reached.

    state: str = ""
    call: int = 0
    copies: int = 0
    pending: list[int] = field(default_factory=list)

    @classmethod
    def of(cls, values: Mapping[str, Any]) -> Self:
        """Make one from its settings, or from all of its `vars`."""
        return cls(**values)

    def open(self) -> Decision:
        """Make the first decision."""
        return self._enter(self._checking())

    def apply(self, event: Event) -> Decision:
        """Make one step."""
        if "call" in event and (objection := self._objection(event["call"], event["index"])):
            return objection
        home, rules = self._RULES[event["event"]]
        if home not in (None, self.state):
            return {"status": "ignored", "state": self.state}
        if "call" in event:
            self.pending.remove(event["index"])
        target = rules(self, **event["fields"])
        return {"status": "applied", "state": self.state} if target == STAY else self._enter(target)

    def _objection(self, call: int, index: int) -> Decision | None:
        if call != self.call or self.copies == 0:
            return {"status": "stale", "state": self.state}
        if index >= self.copies:
            return {"status": "refused"}
        return None if index in self.pending else {"status": "duplicate", "state": self.state}

    def _enter(self, state: str) -> Decision:
        self.state, self.copies, self.pending = state, 0, []
        decision: Decision = {"status": "applied", "state": state}
        if state == "thinking":
            decision["call"] = self._issue(
                "call_model",
                1,
                step=self.steps + 1,
                attempt=self.attempts + 1,
                failed_tools=self.failed_tools,
                messages=self.seen,
                wrap_up=int(bool(self.limit)),
            )
        elif state == "acting":
            decision["call"] = self._issue("run_tool", self.asked, step=self.steps)
        elif state == "reserving":
            decision["call"] = self._issue("reserve", 1, amount=self.reserve)
        elif state not in WAITING:
            decision.update(final=True, result=self._result())
        return decision

    def _issue(self, effect: str, count: int, **args: int) -> dict[str, object]:
        self.call, self.copies, self.pending = self.call + 1, count, list(range(count))
        return {"id": self.call, "effect": effect, "count": count, "args": args}

    def _result(self) -> dict[str, int]:
        names = ["steps", "tool_calls", "tokens", "cost", "messages"]
        if self.state == "failed":
            names.append("attempts")
        if self.state in ("too_many_tools", "out_of_tool_calls"):
            names.append("asked")
        return {} if self.state == "faulted" else {name: getattr(self, name) for name in names}

    # The automatic rules.

    def _checking(self) -> str:
        if self.limit:
            return self._stopping(self.limit)
        if self.tokens >= self.max_tokens:
            return self._stopping("out_of_tokens")
        if self.cost >= self.max_cost:
            return self._stopping("out_of_cost")
        if self.asked > 0:
            return self._vetting()
        if self.steps - self.turn_start + bool(self.wrap_up) >= self.max_steps:
            return self._stopping("out_of_steps")
        return "reserving" if self.reserve > 0 else self._thinking()

    def _vetting(self) -> str:
        if self.repeats >= self.max_repeats:
            return self._stopping("looping")
        if self.asked > self.max_parallel:
            return self._stopping("too_many_tools")
        if self.tool_calls + self.asked > self.max_tool_calls:
            return self._stopping("out_of_tool_calls")
        self.tool_calls += self.asked
        return "faulted" if self.asked > COPIES_MAX else "acting"

    def _stopping(self, limit: str) -> str:
        self.limit = limit
        if not self.wrap_up or self.steps - self.turn_start >= self.max_steps:
            return limit
        return "reserving" if self.reserve > 0 else self._thinking()

    def _thinking(self) -> str:
        self.seen = self.messages
        return "thinking"

    def _listening(self, otherwise: str) -> str:
        if self.messages > self.seen:
            return self._checking()
        return "done" if self.turns <= 0 else otherwise

    def _staying(self) -> str:
        if self.state == "acting" and not self.pending:
            self.asked = 0
            return self._checking()
        return self._listening(STAY) if self.state == "listening" else STAY

    # The rules on events.

    def _on_reply(
        self, tokens: int = 0, tool_calls: int = 0, signature: int = 0, cost: int = 0, stop: int = 0
    ) -> str:
        self.steps += 1
        self.tokens += tokens
        self.cost += cost
        if self.limit or stop in (1, 2):
            return self.limit or ("cut_off" if stop == 1 else "refused")
        self.attempts = self.failed_tools = 0
        if tool_calls > 0 or stop == 3:
            is_repeat = signature and signature in (self.last_signature, self.earlier_signature)
            self.asked, self.repeats = tool_calls, self.repeats + 1 if is_repeat else 0
            self.earlier_signature, self.last_signature = self.last_signature, signature
            return self._checking()
        if self.turns > 1:
            self.turn_start = self.steps
        self.turns -= 1
        self.repeats = self.earlier_signature = self.last_signature = 0
        return self._listening("listening")

    def _on_failure(self, permanent: int = 0) -> str:
        self.attempts += 1
        if permanent or self.attempts >= self.max_attempts:
            return self.limit or "failed"
        return "backing_off"

    def _on_result(self, failed: int = 0, tokens: int = 0, cost: int = 0) -> str:
        self.failed_tools += bool(failed)
        self.tokens += tokens
        self.cost += cost
        return self._staying()

    def _on_reservation(self, granted: int = 0, left: int = 0) -> str:
        if granted:
            return self._thinking()
        return "queueing" if left >= self.reserve else self.limit or "out_of_budget"

    def _on_message(self, number: int = 0) -> str:
        self.messages = max(self.messages, number) if number else self.messages + 1
        return self._staying()

    def _on_finish(self) -> str:
        self.turns = 0
        return self._staying()

    # For each event, the one state that takes it, if not all do, and its rules.
    _RULES: ClassVar[dict[str, tuple[str | None, Callable[..., str]]]] = {
        "reply": ("thinking", _on_reply),
        "failure": ("thinking", _on_failure),
        "lost": ("thinking", _checking),
        "result": ("acting", _on_result),
        "reservation": ("reserving", _on_reservation),
        "message": (None, _on_message),
        "finish": (None, _on_finish),
        "cancel": (None, lambda _: "cancelled"),
    }
