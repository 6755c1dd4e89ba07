"""Steps towards owning a key's session, for coroutines that a scope drives."""

from collections.abc import Callable
from functools import partial

from agentgpu._daemon import presets
from agentgpu._native import Decision, Inspection
from agentgpu._runs.scope import Scope, Then, suspend
from agentgpu.errors import FullError, RunError

# Beyond the numbers of calls, which tag replies.
CHECK_TAG = 2**32 - 3  # Of an inspection that asks only whether a session is still there.
_ASK_TAG = 2**32 - 2
CLOSE_TAG = 2**32 - 1
# While a key is being forgotten, a session of this program keeps any run from starting under it.
LOCK_PROGRAM = presets.own_name("budget")
_LOCK_LOOK_S = 0.005


def is_of_run(program: str) -> bool:
    return presets.plain_name(program) in ("tool_loop", "flow")


def is_lock(seen: Decision) -> bool:
    return seen.inspection is not None and seen.inspection.program.startswith("budget@")


async def inspect(scope: Scope) -> Decision:
    """All that is left from an earlier time with this key comes before its answer."""
    while is_lock(seen := await _ask(scope, scope.client.inspect, scope.key, _ASK_TAG)):
        assert seen.inspection is not None
        await (sleep(scope, _LOCK_LOOK_S) if seen.inspection.owned else close(scope, seen.run))
    return seen


async def close(scope: Scope, run: int) -> None:
    scope.run = 0
    await _ask(scope, scope.client.close, scope.key, run, _ASK_TAG)


async def sleep(scope: Scope, seconds: float) -> None:
    link = scope.link
    await suspend(lambda then: link.on_loop(scope, link.loop.call_later, seconds, link.do, scope, then, None))


async def open_new(scope: Scope, variables: dict[str, int]) -> list[Decision] | None:
    """The open's decision, in a list that goes on collecting. None if the key has a session already."""
    heard: list[Decision] = []

    def hear(then: Then, decision: Decision) -> None:
        heard.append(decision)
        if len(heard) == 1:
            then(None)

    def begin(then: Then) -> None:
        scope.listen(scope.key, partial(hear, then))
        program, is_child = scope.plan.program, scope.parent is not None
        scope.send(scope.client.open, scope.key, program, variables, True, 0, is_child, True)

    await suspend(begin)
    first = heard[0]
    if first.status == "refused":
        kind = RunError if "unknown" in (first.reason or "unknown") else FullError
        raise kind(f"the daemon refused the run {scope.key!r}: {first.reason}")
    if first.status != "applied":
        return None
    scope.run = first.run
    return heard


async def claim(scope: Scope, run: int) -> tuple[Inspection, list[Decision]] | None:
    """None if another client has it. It may move until it is ours, so only a later inspection counts."""
    heard: list[Decision] = []

    def hear(then: Then, decision: Decision) -> None:
        if decision.tag == _ASK_TAG and not decision.notice:
            then(decision)
        elif heard or not decision.notice:
            heard.append(decision)

    def begin(then: Then) -> None:
        scope.listen(scope.key, partial(hear, then))
        scope.send(scope.client.resume, scope.key, run, 0, True, True)
        scope.send(scope.client.inspect, scope.key, _ASK_TAG)

    seen: Decision = await suspend(begin)
    if heard[0].status != "applied" or seen.inspection is None or seen.run != run:
        return None
    scope.run = run
    return seen.inspection, heard


async def _ask(scope: Scope, submit: Callable[..., None], *arguments: object) -> Decision:
    def hear(then: Then, decision: Decision) -> None:
        if decision.tag == _ASK_TAG and not decision.notice:
            scope.stop_listening(scope.key)
            then(decision)

    def begin(then: Then) -> None:
        scope.listen(scope.key, partial(hear, then))
        scope.send(submit, *arguments)

    answer: Decision = await suspend(begin)
    return answer
