"""What hooks and approvers have said about one tool call, stored under the key of the call's session."""

from collections.abc import Mapping
from typing import Any

from agentgpu._runs.arguments import Bind, bind_approved
from agentgpu._runs.scope import Scope
from agentgpu._storage import records
from agentgpu._storage.records import Record
from agentgpu.tools import Tool


class ApprovalState:
    def __init__(self, scope: Scope, key: str) -> None:
        self.checked: Record | None = None
        """What `before_tool` and a function for `needs_approval` have made of the call."""
        self.approval: Record | None = None
        """What an approver is shown."""
        self.verdict: Record | None = None
        """The first yes, with its edits."""
        self._scope = scope
        self._key = key

    async def read(self) -> None:
        names = records.CHECKED, records.APPROVAL, records.VERDICT
        found = await self._scope.read(self._key, *names)
        self.checked, self.approval, self.verdict = (
            records.decode(found[name]) if name in found else None for name in names
        )

    def forget(self) -> None:
        self._scope.forget(self._key)

    def store_check(self, checked: Record) -> None:
        self.checked = checked
        self._scope.put(self._key, records.CHECKED, records.encode(checked))

    def describe(self, call_id: str, tool: Tool[..., Any], bound: Mapping[str, Any]) -> bytes:
        """The record for `store_approval`. This calls the user's serializers."""
        record: Record = {"id": call_id, "key": self._scope.root.key, "tool": tool.schema.name}
        record |= {"arguments": tool._shown(bound), "format": records.FORMAT, "schema": tool._schema_of_hints}
        return records.encode(record | {"at": self._scope.link.clock.date_ms()})

    def store_approval(self, data: bytes) -> None:
        self.approval = records.decode(data)
        self._scope.put(self._key, records.APPROVAL, data)

    def arguments(self, tool: Tool[..., Any], bind: Bind, written: Mapping[str, Any] | str) -> dict[str, Any]:
        """What the model wrote, as the hook and the approver have changed it."""
        if self.checked is not None:
            written = self.checked.get("arguments", written)
        if self.approval is None:
            return bind(written)
        edits = self.verdict.get("arguments", {}) if self.verdict else {}
        return bind_approved(tool, bind, written, self.approval, edits)
