"""Refuses a replay in which code that runs beside tools, such as an event handler, changes deps twice.

What such code changes while a tool runs is stored with that tool's result, and a replay runs it again. Events
come in another order then, so the two can't be matched.
"""

from typing import Any

from pydantic_ai import RunContext
from pydantic_ai.capabilities import AbstractCapability, CapabilityOrdering
from pydantic_ai.messages import ModelResponse

from agentgpu._storage.records import Record
from agentgpu.errors import InvalidError
from agentgpu.integrations._authors import AuthoredChanges, Objects
from agentgpu.integrations._snapshots import Difference, Snapshot, may_add_up, place_of


class ReplayedChanges(AuthoredChanges):
    """In a turn with stored changes, it looks at what changes outside its tools and their hooks."""

    def __init__(
        self, stored: list[Record], is_copy: bool, has_hooks: bool, has_handlers: bool, is_detached: bool
    ) -> None:
        """`is_detached` says that events are read in a task of their own, so even beside a single tool."""
        super().__init__(stored, is_copy, has_hooks)
        self._has_handlers, self._is_detached = has_handlers, is_detached
        self._edits_by_turn: dict[int, list[Record]] = {}
        for change in self._stored:
            self._edits_by_turn.setdefault(change["at"][0], []).extend(change["edits"])
        self._turn_edits: list[Record] = []
        self._known: dict[str, Snapshot] = {}
        self._is_parallel = self._is_in_slice = False
        self._repeated: Record | None = None

    def watch(self, ctx: RunContext[Any], objects: Objects) -> None:
        """From the turn's first call on."""
        if edits := self._edits_by_turn.pop(ctx.run_step, None):
            self._turn_edits, self._is_parallel = edits, _has_parallel_calls(ctx)
            is_needed = self._is_parallel or self._is_detached
            self._known = {name: Snapshot(one) for name, one in objects.items() if is_needed}

    def end_turn(self) -> None:
        self._look_aside()
        self._known = {}
        if self._repeated is not None:
            raise InvalidError(
                f"an event handler or a validator has changed {place_of(self._repeated)} beside a tool, "
                "whose stored result may have that change already. Make the change in a hook such as "
                "`after_tool_execute`"
            )

    async def begin(self, objects: Objects, turn: int) -> None:
        self._look_aside()
        await super().begin(objects, turn)

    async def _resume_step(self, objects: Objects) -> None:
        await super()._resume_step(objects)
        self._enter_slice()

    def _suspend_step(self, objects: Objects, call: str) -> None:
        self._leave_slice()
        super()._suspend_step(objects, call)

    async def _resume_hooks(self, objects: Objects, call: str) -> None:
        await super()._resume_hooks(objects, call)
        self._enter_slice()

    def _suspend_hooks(self, objects: Objects, call: str) -> None:
        self._leave_slice()
        super()._suspend_hooks(objects, call)

    def _apply(self, objects: Objects, change: Record) -> None:
        self._look_aside()
        super()._apply(objects, change)
        self._renew()

    def _enter_slice(self) -> None:
        self._look_aside()
        self._is_in_slice = True

    def _leave_slice(self) -> None:
        self._renew()
        self._is_in_slice = False

    def _renew(self) -> None:
        self._known = {name: one.renewed() for name, one in self._known.items()}

    def _look_aside(self) -> None:
        before = self._known
        self._renew()
        may_be_a_thread = bool(self._running or self._in_hooks)
        if self._is_in_slice or (may_be_a_thread and not self._has_handlers):
            return
        is_certain = self._is_parallel and not may_be_a_thread
        for name, after in self._known.items():
            for edit in Difference(before[name], after, may_connect=True).edits:
                new = edit | {"in": name}
                # To take out what a tool has put in is no repeat.
                if (is_certain or new.get("add") != []) and any(
                    may_add_up(old, new, is_certain) for old in self._turn_edits
                ):
                    self._repeated = new


class EndOfTurn(AbstractCapability[Any]):
    """It is innermost, so it comes after a turn's last event and before the hooks that follow."""

    def __init__(self, changes: ReplayedChanges) -> None:
        self._changes = changes

    def get_ordering(self) -> CapabilityOrdering:
        return CapabilityOrdering(position="innermost")

    async def after_node_run(self, ctx: RunContext[Any], *, node: Any, result: Any) -> Any:
        self._changes.end_turn()
        return result


def _has_parallel_calls(ctx: RunContext[Any]) -> bool:
    if ctx.tool_manager is not None and ctx.tool_manager.get_parallel_execution_mode() == "sequential":
        return False
    last = next((one for one in reversed(ctx.messages) if isinstance(one, ModelResponse)), None)
    tools = (ctx.tools.get(call.tool_name) for call in (last.tool_calls if last else ()))
    return sum(tool is None or not tool.sequential for tool in tools) > 1
