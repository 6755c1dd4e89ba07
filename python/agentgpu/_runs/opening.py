"""Finds out, from the daemon and the store, whether a key names a new run, a broken-off one or a past one.

The store picks who writes a run's first record, and the daemon who owns its session. Any process may die or
stall between the two, so what was read before owning the session is read again after.
"""

import time

from agentgpu import _keys
from agentgpu._flows.flow_loop import FlowLoop
from agentgpu._native import Decision, Inspection
from agentgpu._runs import rows, sessions
from agentgpu._runs.agent_loop import AgentLoop
from agentgpu._runs.scope import Scope
from agentgpu._runs.start import Start, other_agent
from agentgpu._storage import records, requests, transcripts
from agentgpu._storage.flow_log import FlowLog
from agentgpu._storage.records import Record
from agentgpu._storage.transcript import Transcript
from agentgpu.errors import Error, HandedOverError, InvalidError, RunError
from agentgpu.messages import UserMessage

# The daemon takes a moment to notice that an owner has died.
_OWNER_LOOKS = 20
_OWNER_LOOK_PERIOD_S = 0.1
# Another process may take a stored run that it has seen without a session for this long.
PATIENCE_S = 2.0
# For the prompt of a run without a key, should its process die before there is a session, and none take it.
_UNOPENED_MS = 7 * 86_400_000


async def start_without_key(scope: Scope, start: Start) -> None:
    scope.is_kept, began = False, time.monotonic()
    scope.put(scope.key, records.START, start.data)
    rows.begin(scope, start.record)
    scope.note((requests.EXPIRE, scope.key, "", b"", _UNOPENED_MS))
    try:
        heard = await sessions.open_new(scope, scope.plan.loop_overrides)
    except Error:
        rows.discard(scope)
        await scope.ask((requests.FORGET, scope.key, "", b"", 0))
        raise
    # Whoever has taken it meanwhile may have ended and forgotten it too. A quick start needs no such look.
    is_late = scope.has_row and time.monotonic() - began > PATIENCE_S / 2
    if heard is not None and is_late:
        found = await scope.read(scope.key, records.START, cancel := records.cancel_name(0))
        if records.START not in found:
            await sessions.close(scope, scope.run)
            heard = None
        elif cancel in found:
            scope.cancel()
    if heard is None:
        raise RunError(f"another process has taken the run {scope.key!r}, since this one stalled as it began")
    follow(scope, transcripts.new(scope.key, start.record, start.messages), heard)


async def run_once(scope: Scope, start: Start | None) -> None:
    """Without a `start`, the run must exist."""
    key, looks, has_seemed_lost = scope.key, 0, False
    while True:
        seen = await sessions.inspect(scope)
        is_new = seen.inspection is None and start is not None
        if start and is_new and await rows.add_first_record(scope, records.START, start.data, start.record):
            transcript = transcripts.new(key, start.record, start.messages)
            if heard := await _open_first(scope, transcript, start.data):
                return follow(scope, transcript, heard)
            continue
        stored = await read_all(scope)
        first = stored.get(records.START)
        if first is None:
            if seen.inspection is not None and (await sessions.inspect(scope)).run != seen.run:
                continue  # It has just been forgotten.
            if seen.final and _keys.is_sub_agent(key):
                await sessions.close(scope, seen.run)  # Its process died between forgetting and closing it.
            elif not is_new:
                raise no_run(key, seen)
            continue
        if start is not None:
            start.check_against(key, first)
        transcript = transcripts.load(key, stored)
        if not transcript.is_under_way:
            if seen.inspection is not None:
                await sessions.close(scope, seen.run)
            if not scope.is_kept:
                await scope.ask((requests.FORGET, key, "", b"", 0))
            adopt(scope, transcript, has_ended=True)
            scope.use_without_entries = transcript.use_without_entries()
            return scope.end(scope.plan.result_of(transcript))
        if scope.is_cancelling and not scope.is_kept and seen.inspection is None:
            await scope.ask((requests.FORGET, key, "", b"", 0))
            raise no_run(key, seen)
        check_taker(scope, transcript, seen)
        adopt(scope, transcript)
        if seen.inspection is not None:
            scope.is_found = True
            scope.feed.changed()
            if await take_over(scope, seen.run):
                return None
            if await _outwait_worker(scope, seen.run):
                continue
            if (looks := looks + 1) > _OWNER_LOOKS:
                raise RunError(f"another process is carrying out the run {key!r}")
            await sessions.sleep(scope, _OWNER_LOOK_PERIOD_S)
        elif transcript.has_progress:
            # The first time, another process may have started it since the daemon answered.
            if has_seemed_lost:
                raise RunError(
                    f"the daemon no longer has the unfinished run {key!r}: it was restarted without its "
                    "state folder, or the session was closed. Runtime.forget() frees the key"
                )
            has_seemed_lost = True
        elif heard := await open_stored(scope, transcript, first):
            return follow(scope, transcript, heard)


async def _open_first(scope: Scope, transcript: Transcript, start: bytes) -> list[Decision] | None:
    try:
        return await open_session(scope, transcript, start, scope.plan.loop_overrides)
    except Error as refusal:  # Its caller is told so, and no service may begin it after all.
        rows.end_unopened(scope, transcript, str(refusal))
        await scope.read(scope.key, records.START)  # The row is written by then.
        raise


async def _outwait_worker(scope: Scope, run: int) -> bool:
    """In a service, any worker may have taken the run over. True once that one has finished or left it."""
    while scope.host is not None and scope.host.is_served(scope.plan) and not scope.is_cancelling:
        if scope.is_draining:
            raise HandedOverError(f"`serve` has ended, and another process has the run {scope.key!r}")
        if not scope.handles:
            break
        await sessions.sleep(scope, _OWNER_LOOK_PERIOD_S)
        seen = await sessions.inspect(scope)
        if seen.inspection is None or seen.run != run or not seen.inspection.owned:
            return True
    return False


async def open_stored(scope: Scope, transcript: Transcript, start: bytes) -> list[Decision] | None:
    first, variables = start, scope.plan.loop_overrides
    if transcript.turn:
        # The preset counts steps by the turn, and a run's limit is for all its retries together.
        variables = scope.plan.session_vars() | transcript.carried_over()
        variables["max_steps"] = max(variables["max_steps"] - transcript.steps, 0)
        first = transcript.stored[records.turn_name(transcript.turn)]
    if heard := await open_session(scope, transcript, first, variables):
        # No sooner, or a crash would hide it from the list of failed runs.
        rows.begin(scope, transcript.begun)
    return heard


def turn_record(scope: Scope, transcript: Transcript, prompt: Record) -> Record:
    """The first record of the next turn."""
    plan = scope.plan
    record: Record = {"agent": plan.name, "budget": plan.agents_budget_key, "by": scope.token}
    record |= {"after": transcript.anchor[1], "messages": transcript.last_stored_message()}
    return record | prompt | plan.options


async def read_all(scope: Scope) -> dict[str, bytes]:
    return requests.payloads_in(await scope.ask((requests.GET_ALL, scope.key, "", b"", 0)))


async def open_session(
    scope: Scope, transcript: Transcript, first: bytes, variables: dict[str, int]
) -> list[Decision] | None:
    """For a turn without a session, whose first record is `first`. None if another process was quicker."""
    heard = await sessions.open_new(scope, variables)
    if heard is None:
        return None
    name, cancel = records.turn_name(transcript.turn), records.cancel_name(transcript.turn)
    anchor, token = transcript.anchor
    found = await scope.read(
        scope.key, name, transcript.end_name, cancel, *([anchor] if transcript.turn else ())
    )
    if found.get(name) == first and transcript.end_name not in found:
        if not transcript.turn or (anchor in found and records.decode(found[anchor]).get("by") == token):
            if cancel in found:
                scope.cancel()
            return heard
        scope.put(scope.key, name, records.encode({"after": None}))  # Its chat has been forgotten.
        rows.end_unopened(scope, transcript, "the chat was forgotten as the turn began")
    await sessions.close(scope, scope.run)
    return None


async def take_over(scope: Scope, run: int) -> bool:
    """Goes on with a session that has no owner. False if it has one, or is not that of the last turn."""
    claimed = await sessions.claim(scope, run)
    if claimed is None:
        return False
    session, heard = claimed
    stored = await read_all(scope)
    transcript = transcripts.load(scope.key, stored) if records.START in stored else None
    values = session.vars
    if (
        transcript is None
        or not transcript.is_under_way
        or (transcript.turn and values["turn_start"] != transcript.before["steps"])
    ):
        await sessions.close(scope, run)
        return False
    if not scope.is_cancelling and not scope.plan.may_pay_for(transcript.begun, values.get("reserve")):
        raise _other_budget(scope.key)
    adopt(scope, transcript)
    transcript.add_stored_replies(values["steps"])
    if transcript.is_chat and not transcript.turn:  # In format 1, a chat had one session for all its turns.
        transcript.began_ms = scope.link.clock.date_ms() - session.age_ms
        scope.link.send_now(scope.client.event, scope.key, "finish", None, run)
    follow(scope, transcript, heard, session)
    return True


def follow(
    scope: Scope, transcript: Transcript, heard: list[Decision], taken_over: Inspection | None = None
) -> None:
    if isinstance(transcript, FlowLog):
        FlowLoop(scope, transcript, _start_nested).attach(heard, taken_over)
    else:
        AgentLoop(scope, transcript, _start_sub_agent).attach(heard, taken_over)


def adopt(scope: Scope, transcript: Transcript, has_ended: bool = False) -> None:
    """A run keeps the options that it began with. A sub-agent has its caller's, and a cancel needs none."""
    if scope.parent is not None or scope.is_cancelling:
        return
    try:
        plan = scope.plan.with_output_of(transcript.begun)
        scope.set_plan(plan if has_ended else plan.as_begun(transcript.begun))
    except InvalidError as error:
        raise RunError(f"this agent can't go on with the run {scope.key!r}: {error}") from None


def check_taker(scope: Scope, transcript: Transcript, seen: Decision) -> None:
    """Refuses to carry out what another tenant's agent began. A cancel carries out nothing."""
    if not scope.is_cancelling or scope.parent is None:
        check_agent(scope, transcript.begun, seen.inspection and seen.inspection.vars.get("reserve"))


def check_agent(scope: Scope, begun: Record, reserve: int | None) -> None:
    if not scope.plan.has_begun(begun) and scope.parent is None:
        raise other_agent(scope.key, begun)
    if not scope.plan.may_pay_for(begun, reserve):
        raise _other_budget(scope.key)


def no_run(key: str, seen: Decision) -> RunError:
    if seen.inspection is not None and not _keys.is_made_up(key):
        return RunError(f"the key {key!r} names a session that is no run in this runtime's store")
    return RunError(f"there is no run with the key {key!r}")


def _other_budget(key: str) -> RunError:
    return RunError(f"the run {key!r} began with another shared budget; only an agent with that one takes it")


def _start_sub_agent(scope: Scope, task: str | None) -> None:
    _start_nested(scope, None if task is None else Start.of(scope.plan, [UserMessage(task)]))


def _start_nested(scope: Scope, start: Start | None) -> None:
    scope.drive(run_once(scope, start))
