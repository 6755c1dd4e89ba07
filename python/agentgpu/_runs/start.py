"""A run's or a chat's first record, and whether a stored one is of the same run."""

import json
from collections.abc import Sequence
from dataclasses import dataclass

from agentgpu import _keys
from agentgpu._runs.plan import Plan
from agentgpu._storage import records
from agentgpu._storage.records import Record
from agentgpu.errors import InvalidError, RunError
from agentgpu.limits import Budget, _stored_shared
from agentgpu.messages import Message


@dataclass(frozen=True, slots=True)
class Start:
    messages: Sequence[Message]
    record: Record
    data: bytes
    plan: Plan

    @staticmethod
    def of(plan: Plan, messages: Sequence[Message], **more: object) -> "Start":
        record = {
            "format": records.FORMAT,
            "agent": plan.name,
            "budget": plan.agents_budget_key,
            "chat": False,
        } | more
        try:
            data = records.encode(record | {"messages": records.from_messages(messages)})
        except (InvalidError, TypeError, ValueError, RecursionError) as error:
            raise InvalidError(f"the prompt and history can't be stored: {error}") from None
        return Start(messages, record, data, plan)

    def check_against(self, key: str, stored: bytes) -> None:
        if stored == self.data:
            return
        ours, theirs = records.decode(self.data), records.decode(stored)
        if _task_of(ours) != _task_of(theirs):
            other = "other arguments" if "flow" in ours and "flow" in theirs else "another prompt"
            raise RunError(f"the key {key!r} names a run with {other}; use a new key, or Runtime.forget() it")
        if ours["agent"] != theirs["agent"] and not _keys.is_sub_agent(key):
            raise other_agent(key, theirs)
        kind = self.plan.context_type
        if kind and "context" in theirs and kind.load(theirs["context"]) != self.plan.context:
            raise RunError(f"the key {key!r} names a run with another context; use a new key")
        budgets = {_own_budgets(ours), _own_budgets(theirs)}
        if len(budgets) > 1 and all(budgets):  # They may be two tenants'.
            raise RunError(f"the key {key!r} names a run with another shared budget; use a new key")


def _task_of(start: Record) -> object:
    if "flow" not in start:
        return start["chat"], start["messages"]
    # The order of a dict's keys is no difference.
    return {
        name: json.dumps(json.loads(one["text"]), sort_keys=True) if "as" in one else [one["text"]]
        for name, one in start["flow"].items()
    }


def _own_budgets(start: Record) -> frozenset[str]:
    """The names of the budgets that the run was given, apart from its agent's."""
    return frozenset(one.name for one in _stored_shared(start.get("limits", {})) if isinstance(one, Budget))


def other_agent(key: str, begun: Record) -> RunError:
    return RunError(
        f"the key {key!r} names a run of another agent, {begun['agent']!r}. "
        "An agent keeps its runs through changes if it has a `name`"
    )
