"""One call of the user's code as a step, whose result has its value and its changes to the context."""

import json
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from agents import ModelBehaviorError, UserError

from agentgpu._flows import functions, identity
from agentgpu._flows.calls import Attempt, Spec
from agentgpu._runs import outcomes
from agentgpu._storage.flow_log import INTERNAL
from agentgpu._storage.records import Record
from agentgpu.errors import ToolError
from agentgpu.integrations._steps import tool_spec
from agentgpu.integrations.openai_agents import _trees
from agentgpu.integrations.openai_agents._context import Snapshot
from agentgpu.integrations.openai_agents._scope import Scope, take
from agentgpu.tools import ToolOptions


@dataclass
class Outcome:
    value: Any
    edits: Mapping[str, Any]
    error: BaseException | None = None
    """If there is one, the value is what the tool's `failure_error_function` has made of it."""
    is_failure: bool = False

    def with_edits(self) -> Any:
        """For a model, which would otherwise take its own arguments for those that were used."""
        if not self.edits:
            return self.value
        edits = json.dumps(self.edits, ensure_ascii=False)
        return f"The user changed these arguments before approving: {edits}\n{self.value}"


class ToolFailedError(Exception):
    """Makes an attempt count as failed, although the model will be given a text."""

    record: Record


class ToolStep:
    """`invoke` takes the approver's edits."""

    def __init__(
        self,
        scope: Scope,
        name: str,
        call_id: str,
        arguments: Mapping[str, Any],
        options: ToolOptions,
        invoke: Callable[[Mapping[str, Any]], Awaitable[Outcome]],
        context: Any,
    ) -> None:
        self._scope, self._invoke, self._context = scope, invoke, context
        self._fresh: Outcome | None = None
        self._before: Snapshot | None = None
        self.spec: Spec = tool_spec(scope.name, name, call_id, arguments, options, self._attempt)
        self.spec.dump, self.spec.load, self.spec.translate = self._dump, self._load, _translate

    def ask_if(self, decide: Callable[[], Awaitable[bool]], arguments: Mapping[str, Any]) -> None:
        self.spec.needs_approval = decide
        self.spec.arguments = identity.shown(identity.as_text(arguments), is_whole=True)

    def as_callback(self) -> "ToolStep":
        """It counts as no tool call, and an exception ends it at once."""
        self.spec.kind, self.spec.conversation, self.spec.tool_call = INTERNAL, None, None
        self.spec.translate = lambda error: ToolError(str(error))
        return self

    async def run(self) -> Outcome:
        try:
            outcome: Outcome = await take(self.spec)
        except ToolFailedError as failure:
            return self._load(failure.record)
        return outcome

    async def _attempt(self, attempt: Attempt) -> tuple[Outcome, Record]:
        # From before the first attempt, since only the last one's result is stored.
        self._before = self._before or Snapshot(self._context)
        outcome = await self._invoke(attempt.edits)
        record = self._record(outcome)
        if outcome.error is None:
            return outcome, record
        self._fresh, failure = outcome, ToolFailedError(outcomes.describe(outcome.error))
        failure.record = record | {"is_failure": True}
        raise failure from outcome.error

    def _record(self, outcome: Outcome) -> Record:
        assert self._before is not None
        record: Record = {"text": str(outcome.value)}
        # One that can't be stored comes back as its text, which is all that the model is given of it.
        if type(outcome.value) is not str and (tree := _trees.whole(outcome.value)):
            record["value"] = tree[0]
        if outcome.edits:
            record["edited"] = dict(outcome.edits)
        try:
            change = self._scope.run.changes.since(self._before)
        except TypeError as error:
            raise UserError(f"{self.spec.name!r} has run, but {error}") from None
        return record if change is None else record | {"change": change}

    def _dump(self, done: tuple[Outcome, Record]) -> Record:
        self._fresh = done[0]
        return done[1]

    def _load(self, record: Record) -> Outcome:
        if self._fresh is not None:
            return self._fresh
        self._scope.run.changes.apply(record.get("change"), self._context)
        value = _trees.read(record["value"]) if "value" in record else record["text"]
        return Outcome(value, record.get("edited", {}), is_failure=record.get("is_failure", False))


def asks(options: ToolOptions, arguments: Mapping[str, Any]) -> Callable[[], Any]:
    """Gives a function that says whether the adapter's own options want an approval."""
    approval = options.get("needs_approval", False)
    return partial(functions.ask, approval, dict(arguments)) if callable(approval) else lambda: approval


def _translate(error: BaseException) -> BaseException:
    cause = error.__cause__ if isinstance(error, ToolFailedError) else error
    assert cause is not None
    return ToolError(str(cause)) if isinstance(cause, ModelBehaviorError | UserError) else cause
