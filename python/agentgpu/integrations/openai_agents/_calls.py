"""One call of the user's code as a step, whose result has its value and its changes to the context."""

import json
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from agents import ModelBehaviorError, ToolInputGuardrailTripwireTriggered, UserError

from agentgpu._flows.calls import Attempt, Spec
from agentgpu._runs import outcomes
from agentgpu._storage.flow_log import INTERNAL
from agentgpu._storage.records import Record
from agentgpu.errors import InvalidError, RunError, ToolError
from agentgpu.integrations import _changes, _trees
from agentgpu.integrations._authors import AuthoredChanges
from agentgpu.integrations._steps import tool_spec
from agentgpu.integrations.openai_agents._scope import CONTEXT, Scope, take
from agentgpu.tools import ToolOptions

_ENDS_RUN = "_agentgpu_ends_run"
"""An attribute of a step's exception, which is stored with it."""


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
        self._run, self._invoke = scope.run, invoke
        self._objects = {CONTEXT: context}
        self._changes = None if context is None else scope.changes_in(context)
        self._fresh: Outcome | None = None
        self.spec: Spec = tool_spec(scope.name, name, call_id, arguments, options, self._attempt)
        self.spec.dump, self.spec.load, self.spec.translate = self._dump, lambda record: record, _translate
        self._call = "" if context is None else scope.name_call(self.spec.identity)

    def as_callback(self) -> "ToolStep":
        return self.uncounted().without_retries()

    def uncounted(self) -> "ToolStep":
        """No model has asked for it, so it counts as no tool call."""
        self.spec.kind, self.spec.conversation, self.spec.tool_call = INTERNAL, None, None
        return self

    def without_retries(self) -> "ToolStep":
        self.spec.translate = lambda error: ToolError(str(error))
        return self

    async def run(self) -> Outcome:
        try:
            record = await take(self.spec)
        except Exception as error:
            if getattr(error, _ENDS_RUN, False):
                self._run.refuse(error)
            await self._replay(getattr(error, _changes.FIELD, None))
            if not isinstance(error, ToolFailedError):
                raise
            return self._fresh or load_outcome(error.record)
        if self._changes is not None:
            self._changes.confirm(record.get(_changes.FIELD))
        await self._replay(record.get(_changes.FIELD))
        return self._fresh or load_outcome(record)

    async def _replay(self, note: Record | None) -> None:
        if isinstance(self._changes, AuthoredChanges):
            self._changes.note_turn(self._run.turn)
        try:
            if self._changes is not None:
                await self._changes.replay(self._objects, note)
        except InvalidError as error:
            raise self._run.refuse(error) from None

    async def _attempt(self, attempt: Attempt) -> tuple[Outcome, Record]:
        notes: Record = {}
        raised: list[BaseException] = []

        async def invoke() -> Outcome:
            try:
                return await self._invoke(attempt.edits)
            except BaseException as error:
                raised.append(error)
                raise

        try:
            outcome = await self._recording(
                invoke, lambda note: notes.update({_changes.FIELD: note} if note else {})
            )
        except BaseException as error:
            if isinstance(error, InvalidError) and not raised:
                raised.append(UserError(f"the step {self.spec.name!r} can't be durable: {error}"))
                notes[_ENDS_RUN] = True
            thrown = raised[0] if raised else error
            _changes.attach(thrown, {_changes.FIELD: None} | notes)
        else:
            if outcome.error is None:
                return outcome, dump_outcome(outcome) | notes
            self._fresh, failure = outcome, ToolFailedError(outcomes.describe(outcome.error))
            vars(failure).update(notes, record=dump_outcome(outcome))
            raise failure from outcome.error
        raise thrown

    async def _recording(self, invoke: Callable[[], Awaitable[Outcome]], keep: Callable[[Any], None]) -> Any:
        changes, objects, turn = self._changes, self._objects, self._run.turn
        if changes is None:
            return await invoke()
        if isinstance(changes, AuthoredChanges):
            is_safe = bool(self.spec.settings.get("safe_to_repeat"))
            return await changes.run_step(invoke, objects, turn, self._call, is_safe, keep)
        await changes.begin(objects, turn)
        try:
            return await invoke()
        finally:
            keep(changes.end(objects, turn))

    def _dump(self, done: tuple[Outcome, Record]) -> Record:
        self._fresh = done[0]
        return done[1]


def dump_outcome(outcome: Outcome) -> Record:
    record: Record = {"text": str(outcome.value)}
    if type(outcome.value) is not str and (tree := _trees.whole(outcome.value)):
        record["value"] = tree[0]
    if outcome.is_failure:
        record["is_failure"] = True
    return record | {"edited": dict(outcome.edits)} if outcome.edits else record


def load_outcome(record: Record) -> Outcome:
    """A value that was not stored, or whose class has gone, is its text. The model was given no more."""
    value = record["text"]
    if "value" in record:
        with suppress(RunError, ValueError):
            value = _trees.read(record["value"])
    return Outcome(value, record.get("edited", {}), is_failure=record.get("is_failure", False))


def _translate(error: BaseException) -> BaseException:
    cause = error.__cause__ if isinstance(error, ToolFailedError) else error
    assert cause is not None
    is_final = isinstance(cause, ModelBehaviorError | ToolInputGuardrailTripwireTriggered | UserError)
    return ToolError(str(cause)) if is_final else cause
