"""`sleep` and `receive`. Their timer is a `tool_call` session that runs nothing."""

import json
from collections.abc import Callable
from functools import partial
from typing import Any

from agentgpu._flows import identity, values
from agentgpu._flows.calls import Spec
from agentgpu._flows.inbox import checked_name
from agentgpu._flows.step_run import StepRun
from agentgpu._link.link import Owned
from agentgpu._native import Decision
from agentgpu._runs import outcomes
from agentgpu._runs.scope import Calls
from agentgpu._storage.flow_log import RECEIVE, SLEEP
from agentgpu._storage.records import Record
from agentgpu._units import NO_LIMIT, milliseconds

SHORT_MS = 5000
"""A flow stays loaded for a timer that has less than this to run."""


def sleep(seconds: float) -> Spec:
    """Its length is no part of its identity, so that a flow can sleep until a date."""
    delay = {"delay_ms": max(milliseconds("seconds", seconds), 1), "safe_to_repeat": 1}
    return Spec(SLEEP, SLEEP, {"seconds": delay["delay_ms"] / 1000}, SLEEP, settings=delay)


def receive(name: str, timeout: float | None, output: Any) -> Spec:
    delay = {"delay_ms": max(milliseconds("timeout", timeout), 1), "safe_to_repeat": 1}
    named = {"name": checked_name("a signal's name", name)}
    load = values.load if output is None else partial(_validated, output)
    return Spec(RECEIVE, identity.digest(RECEIVE, name), named, RECEIVE, settings=delay, load=load)


def _validated(output: Any, record: Record) -> Any:
    return values.adapter(output).validate_json(
        record["text"] if "as" in record else json.dumps(record["text"])
    )


class Sleep(StepRun):
    def open(self) -> None:
        self._is_admitted = True
        if (delay_ms := self._spec.settings["delay_ms"]) < NO_LIMIT:
            self._open_session({"delay_ms": delay_ms})
        else:
            self._state = "sleeping"
            self._flow.rest.note_wait()

    def only_waits(self) -> bool:
        if self._state != "sleeping" or self.has_result:
            return False
        return self._due_ms() - self._scope.link.clock.date_ms() >= SHORT_MS

    def prepare_to_idle(self) -> Calls:
        return super().prepare_to_idle() if self._has_session else []

    def _due_ms(self) -> int:
        due_ms: int = self.record["at"] + (self.call.spec.settings["delay_ms"] if self.call else 0)
        return due_ms

    def _follow(self) -> None:
        if self._state == "sleeping":
            self._flow.rest.note_wait()
        elif self._state == "succeeded":
            self._time_up()
        else:
            self._conclude(outcomes.no_result("unknown"))

    def _time_up(self) -> None:
        self._conclude({"text": "null", "as": "json", "outcome": "succeeded"})

    def _conclude(self, result: Record) -> None:
        result["times"] = self.record["at"], self._scope.link.clock.date_ms()
        super()._conclude(result)


class Receive(Sleep):
    def open(self) -> None:
        self._listen()
        if not self.has_result:
            super().open()

    def close(self, result: Record, then: Callable[[], None]) -> None:
        if "message" in result and result["outcome"] == "succeeded":
            self._flow.inbox.mark_taken(result["message"])
            if "abandoned" in result:
                self._flow.inbox.give_back(self._name, result["message"], _value_in(result))
        super().close(result, then)

    def abandon(self) -> Owned:
        self._flow.inbox.withdraw(self._name, self._hear_signal)
        return super().abandon()

    @property
    def _name(self) -> str:
        name: str = self.record["arguments"]["name"]
        return name

    def _listen(self) -> None:
        self._flow.inbox.receive(self._name, self._hear_signal)

    def _hear_resumed(self, decision: Decision) -> None:
        """A signal that came in time counts, even if the timer has run out before there was a process."""
        is_late = decision.final and not self._flow.inbox.has_come_by(self._name, self._due_ms())
        if decision.status != "refused" and not self._is_cancelling and not is_late:
            self._has_session = True
            self._listen()
        if not self.has_result:
            super()._hear_resumed(decision)

    def _hear_signal(self, number: int, record: Record) -> None:
        result = _value_in(record) | {"outcome": "succeeded", "message": number, "signal": self._name}
        self._scope.link.do(self._scope, self._conclude, result)

    def _time_up(self) -> None:
        words = f"no signal {self._name!r} has come in time"
        self._conclude({"text": f"Error: {words}", "outcome": "timed_out", "words": words})

    def _conclude(self, result: Record) -> None:
        self._flow.inbox.withdraw(self._name, self._hear_signal)
        super()._conclude(result)


def _value_in(record: Record) -> Record:
    return {name: record[name] for name in ("text", "as") if name in record}
