"""Keeps a process that takes one turn of a chat after another from starving those that wait for it.

The payload `waiting` names the one that has waited longest. Nothing breaks if it is wrong.
"""

from agentgpu._runs import sessions
from agentgpu._runs.scope import Scope
from agentgpu._storage import records

# Longer than one that waits takes to look again. After that, it has died or left.
_COURTESY_LOOKS = 25
_LOOK_S = 0.02


class WaitingLine:
    def __init__(self, scope: Scope) -> None:
        self._scope = scope
        self._since_ms = scope.link.clock.date_ms()
        self._place = f"{self._since_ms:020} {scope.token}".encode()  # An earlier one sorts first.
        self._behind_run = 0

    async def join(self, run: int) -> bool:
        """While another's session has the chat. False once the wait alone has used up the limit on time."""
        scope = self._scope
        if run != self._behind_run:
            self._behind_run = run
            first = await self._first()
            if not first or first > self._place:
                scope.put(scope.key, records.WAITING, self._place)
        return scope.link.clock.date_ms() - self._since_ms < scope.plan.loop_vars["max_ms"]

    async def is_first(self, stored: dict[str, bytes]) -> bool:
        """When the chat is idle. If not, it has let another go first, and the chat must be read again."""
        scope, first = self._scope, stored.get(records.WAITING)
        if not first or first > self._place:
            return True
        for _ in range(0 if first == self._place else _COURTESY_LOOKS):
            await sessions.sleep(scope, _LOOK_S)
            if await self._first() != first:
                return False
        scope.put(scope.key, records.WAITING, b"")
        return True

    async def _first(self) -> bytes | None:
        return (await self._scope.read(self._scope.key, records.WAITING)).get(records.WAITING)
