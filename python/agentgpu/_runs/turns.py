"""The turns of a chat. Each has a session of its own under the chat's key, and an idle chat has none.

Whoever adds the record `turn N` to the store has the next turn, and may do so only once the last has ended.
"""

import secrets
import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from agentgpu import _keys
from agentgpu._native import Decision
from agentgpu._runs import charges, claims, opening, outcomes, retries, rows, sessions
from agentgpu._runs.lifecycle import KEYLESS_CHAT_MS
from agentgpu._runs.plan import Plan, RunOptions
from agentgpu._runs.recent_chats import RecentChats, catch_up
from agentgpu._runs.scope import Scope, Then, suspend
from agentgpu._runs.start import Start
from agentgpu._runs.waiting_line import WaitingLine
from agentgpu._storage import records, requests, transcripts
from agentgpu._storage.records import Record
from agentgpu._storage.transcript import NOTHING_YET, Transcript
from agentgpu._units import NO_LIMIT
from agentgpu.errors import Error, RunError
from agentgpu.messages import Message, Prompt, UserMessage
from agentgpu.result import Ending, Result, Usage, reason_for

# For another process's turn, the waits between looks grow from the first to the second.
_FIRST_LOOK_S, _LAST_LOOK_S = 0.005, 0.2
# A turn that has had no session for this long has lost its process.
_OPENING_PATIENCE_S = 2.0
# One that has needed a process for this long has no service left to take it over.
_SERVICE_PATIENCE_S = 5.0


class NoChatError(RunError):
    """No turn has been taken under that key."""


@dataclass(frozen=True, slots=True)
class TurnRequest:
    record: Record
    """The part of the turn's first record that has the prompt."""
    start: Start
    """For when the chat is new."""
    has_begun: bool
    """The chat has no key, and has had a turn. So it must not start anew."""

    @staticmethod
    def of(
        plan: Plan, prompt: Prompt, history: Sequence[Message], has_begun: bool, date_ms: int
    ) -> "TurnRequest":
        messages = records.prompt_messages(prompt)
        record: Record = (
            {"text": prompt} if isinstance(prompt, str) else {"prompt": records.from_messages(messages)}
        )
        records.encode(record)  # Too large a one is refused at once.
        return TurnRequest(
            record, Start.of(plan, history, chat=True, began=date_ms, by=secrets.token_hex(10)), has_begun
        )


class Turn:
    """One caller's wish for a chat: to say something, to get the latest answer, or to close it."""

    def __init__(self, scope: Scope, recent: RecentChats) -> None:
        self._scope = scope
        self._key = scope.key
        self._recent = recent
        self._line = WaitingLine(scope)
        self._look_s = _FIRST_LOOK_S
        self._has_begun = False
        self._waits = True
        """For a turn that another process is carrying out."""
        self._unopened: tuple[int, float] | None = None
        """A turn that was found without a session, and since when."""
        self._served_run = 0
        """The session of an earlier turn that a service is expected to take over."""
        self._orphaned_since: float | None = None

    async def say(self, request: TurnRequest) -> None:
        self._has_begun = request.has_begun
        while (transcript := await self._await_idle(request.start)) is not None:
            self._check_open(transcript)
            if await self._line.is_first(transcript.stored) and await self._take(transcript, request.record):
                return
        ending = Ending.CANCELLED if self._scope.is_cancelling else Ending.OUT_OF_TIME
        self._scope.end(Result(ending, "", reason_for(ending, NOTHING_YET), Usage(), self._key, ()))

    async def resume(self, options: RunOptions, waits: bool = True) -> None:
        """Goes on with a turn that has lost its process, or answers messages that were sent meanwhile."""
        self._waits = waits
        while (transcript := await self._await_idle(None, carries_on=True)) is not None:
            if not waits or transcript.is_closed or transcript.last_stored_message() == transcript.seen:
                if transcript.before.get("ending") is None:
                    raise NoChatError(f"the chat {self._key!r} has had no turn")
                return self._end_as_stored(transcript)
            self._scope.set_plan(self._scope.plan.for_run(options))
            if await self._take(transcript, {"text": None}):
                break
        return None

    async def retry(self, changes: Record) -> None:
        """Goes on with the last turn, unless that is done."""
        scope, agents_plan = self._scope, self._scope.plan
        while (transcript := await self._await_idle(None, carries_on=True)) is not None:
            if transcript.before.get("ending") is None:
                raise NoChatError(f"the chat {self._key!r} has had no turn")
            if not retries.is_due(transcript):
                return self._end_as_stored(transcript)
            retries.prepare(scope, transcript, changes)
            self._check_open(transcript)
            if await self._take(transcript, transcript.retry_record()):
                break
            scope.set_plan(agents_plan)
        return None

    async def close(self) -> None:
        scope = self._scope
        scope.set_plan(scope.plan.with_output_of({"output": None}))
        while (transcript := await self._await_idle(None)) is not None:
            if _keys.is_made_up(self._key):
                await scope.ask((requests.FORGET, self._key, "", b"", scope.link.run_table.keyless_row_ms))
            elif not transcript.is_closed:
                name = records.turn_name(transcript.turn + 1)
                closing = records.encode({"after": transcript.anchor[1], "closes": True})
                if await scope.ask((requests.ADD, self._key, name, closing, 0)):
                    continue
            return scope.end(transcript.result())
        return scope.end(RunError(f"the closing of the chat {self._key!r} was cancelled"))

    def _end_as_stored(self, transcript: Transcript) -> None:
        opening.adopt(self._scope, transcript, has_ended=True)
        self._scope.end(transcript.result())

    async def _await_idle(self, start: Start | None, carries_on: bool = False) -> Transcript | None:
        """None if the caller has left or run out of time, or now carries out the turn under way."""
        scope = self._scope
        while carries_on or not scope.is_cancelling:
            seen = await sessions.inspect(scope)
            is_left_to_service = self._is_left_to_service(seen)
            if is_left_to_service or (seen.inspection and seen.inspection.owned and self._has_waited()):
                if start is not None and not await self._line.join(seen.run):
                    return None
                await self._wait(stands_aside=is_left_to_service)
                continue
            transcript = await self._read(start, seen)
            if not transcript.is_under_way:
                if seen.inspection is not None:
                    await sessions.close(scope, seen.run)
                return transcript
            if seen.inspection is None:
                if await self._settle_without_session(transcript, carries_on):
                    return None
            elif seen.inspection.owned:
                if not self._waits:
                    raise RunError(f"another process is carrying out the turn of {self._key!r}")
                await self._wait()
            elif not carries_on and seen.run != self._served_run and self._is_served(transcript.begun):
                self._served_run = seen.run
            elif not carries_on:
                await self._cancel_orphan(seen.run)
            else:
                if seen.state != "listening":  # In format 1, an idle chat had a session.
                    opening.check_taker(scope, transcript, seen)
                if await opening.take_over(scope, seen.run):
                    return None
        return None

    def _has_waited(self) -> bool:
        return self._waits and self._look_s > _FIRST_LOOK_S

    def _is_served(self, begun: Record) -> bool:
        host = self._scope.host
        return "served" in begun or (host is not None and host.may_take(begun["agent"]))

    def _is_left_to_service(self, seen: Decision) -> bool:
        since, self._orphaned_since = self._orphaned_since, None
        if seen.inspection is None or seen.inspection.owned or seen.final or seen.run != self._served_run:
            return False
        if seen.inspection.idle or seen.state == "backing_off":
            return True
        self._orphaned_since = since or time.monotonic()
        return time.monotonic() < self._orphaned_since + _SERVICE_PATIENCE_S

    async def _wait(self, stands_aside: bool = False) -> None:
        scope = self._scope
        if stands_aside and scope.host is not None:
            await suspend(partial(scope.host.stand_aside, scope, self._look_s))
        else:
            await sessions.sleep(scope, self._look_s)
        self._look_s = min(2 * self._look_s, _LAST_LOOK_S)

    async def _read(self, start: Start | None, seen: Decision) -> Transcript:
        scope, key = self._scope, self._key
        if (recent := self._recent.take(key)) is not None and await catch_up(scope, recent):
            return recent
        while records.START not in (stored := await opening.read_all(scope)):
            if seen.inspection is not None and (await sessions.inspect(scope)).run == seen.run:
                raise opening.no_run(key, seen)
            if start is None:
                raise NoChatError(f"there is no chat with the key {key!r}")
            if self._has_begun:
                raise RunError("the chat is over: it has been forgotten, or has outlasted the retention")
            if not await scope.ask((requests.ADD, key, records.START, start.data, 0)):
                if _keys.is_made_up(key):
                    scope.note((requests.EXPIRE, key, "", b"", KEYLESS_CHAT_MS))
                transcript = Transcript(key, start.record, start.messages)
                transcript.stored_bytes = len(start.data)
                return transcript
        transcript = transcripts.load(key, stored)
        if not transcript.is_chat:
            raise RunError(f"the key {key!r} names a run that is no chat")
        return transcript

    def _check_open(self, transcript: Transcript) -> None:
        """A limit on the whole chat stays reached, unless this turn's agent has a higher one."""
        end, limits = transcript.before, self._variables(transcript, self._scope.plan.options)
        is_spent = {
            Ending.OUT_OF_TOKENS: end["tokens"] >= limits["max_tokens"],
            Ending.OUT_OF_COST: end["cost"] >= limits["max_cost"],
            Ending.OUT_OF_TIME: limits["max_ms"] == 0,
        }.get(end.get("ending", Ending.DONE), False)
        if is_spent or transcript.is_closed:
            raise chat_is_over(end.get("reason") if is_spent or not transcript.turn else None)

    async def _take(self, transcript: Transcript, prompt: Record) -> bool:
        """False if another process has got the turn."""
        scope = self._scope
        record = opening.turn_record(scope, transcript, prompt)
        if scope.host is not None and scope.host.is_served(scope.plan):
            record["served"] = True
        data = records.encode(record)
        turn = transcript.turn + 1
        if not await rows.add_first_record(scope, records.turn_name(turn), data, record, turn):
            return False
        shown = len(transcript.messages) if transcript.before.get("ending") else None
        transcript.begin_turn(record)
        transcript.stored = {}
        transcript.stored_bytes += len(data)
        try:
            heard = await self.open(transcript, data)
        except Error as error:
            rows.end_unopened(scope, transcript, str(error))
            await scope.ask((requests.ADD, self._key, transcript.end_name, records.VOID, 0))
            raise
        if heard is None:
            return await self._await_rival(transcript, data)
        for message in transcript.messages[shown:] if shown else ():
            assert isinstance(message, UserMessage)
            scope.publish(message)
        scope.feed.on_end.insert(0, lambda: self._remember(transcript))
        opening.follow(scope, transcript, heard)
        return True

    async def open(self, transcript: Transcript, first: bytes) -> list[Decision] | None:
        return await opening.open_session(
            self._scope, transcript, first, self._variables(transcript, transcript.begun)
        )

    async def _await_rival(self, transcript: Transcript, first: bytes) -> bool:
        """Another process has the key's session: to void our turn, to carry it out, or for a past turn."""
        scope, name = self._scope, records.turn_name(transcript.turn)
        while True:
            seen = await sessions.inspect(scope)
            found = await scope.read(self._key, name, transcript.end_name)
            if found.get(name) != first or found.get(transcript.end_name) == records.VOID:
                return False
            if transcript.end_name in found:
                stored = await opening.read_all(scope)
                stored.pop(records.turn_name(transcript.turn + 1), None)
                scope.end(transcripts.load(self._key, stored).result())
                return True
            if seen.inspection is None:
                if heard := await self.open(transcript, first):
                    opening.follow(scope, transcript, heard)
                    return True
            elif not seen.inspection.owned and await opening.take_over(scope, seen.run):
                return True
            await self._wait()

    def _variables(self, transcript: Transcript, options: Record) -> dict[str, int]:
        before, variables = transcript.before, self._scope.plan.loop_vars
        totals = transcript.carried_over()
        own = options.get("own_limits", ())
        for name in {"tool_calls", "tokens", "cost"}.intersection(own):
            totals[f"max_{name}"] = min(variables[f"max_{name}"] + before[name], NO_LIMIT)
        if variables["max_ms"] < NO_LIMIT and transcript.began_ms is not None and "time" not in own:
            age_ms = max(self._scope.link.clock.date_ms() - transcript.began_ms, 0)
            totals["max_ms"] = max(variables["max_ms"] - age_ms, 0)
        return variables | totals

    def _remember(self, transcript: Transcript) -> None:
        if not transcript.is_under_way and isinstance(self._scope.feed.outcome, Result):
            transcript.stored_bytes += self._scope.written_bytes
            self._recent.keep(transcript)

    async def _cancel_orphan(self, run: int) -> None:
        """Its caller has gone, and to carry it out would be to do so as this one."""
        scope = self._scope
        stand_in = Scope(scope.link, scope.budgets, scope.plan, self._key, scope.context, scope.runtime)
        scope.link.owners[stand_in] = None
        stand_in.cancel()

        async def take_over() -> None:
            if not await opening.take_over(stand_in, run):
                stand_in.end(NoChatError())

        def begin(then: Then) -> None:
            stand_in.feed.on_end.append(lambda: scope.link.post(scope, then, None))
            scope.link.do(stand_in, stand_in.drive, take_over())

        await suspend(begin)
        outcome = stand_in.feed.outcome
        if isinstance(outcome, BaseException) and not isinstance(outcome, NoChatError):
            raise outcome

    async def _settle_without_session(self, transcript: Transcript, carries_on: bool) -> bool:
        """Returns whether the caller is now carrying the turn out."""
        scope = self._scope
        if self._unopened is None or self._unopened[0] != transcript.turn:
            self._unopened = transcript.turn, time.monotonic()
        if time.monotonic() < self._unopened[1] + _OPENING_PATIENCE_S:
            await self._wait()
            return False
        if transcript.stored_reply(transcript.steps + 1) is not None or not transcript.turn:
            await self._end_lost_turn(transcript)
            return False
        name = records.turn_name(transcript.turn)
        carries_on = carries_on and scope.plan.may_take(transcript.begun, None)
        if carries_on:
            opening.adopt(scope, transcript)
        heard = await self.open(transcript, transcript.stored[name])
        if heard is not None and carries_on:
            opening.follow(scope, transcript, heard)
            return True
        if heard is not None:
            rows.end_unopened(scope, transcript, "the turn's process died before it had a session")
            scope.put(self._key, transcript.end_name, records.VOID)
            await sessions.close(scope, scope.run)
        return False

    async def _end_lost_turn(self, transcript: Transcript) -> None:
        """What it had stored stays part of the chat."""
        # Its session may have been opened since we looked, or have ended in the usual way.
        if (await sessions.inspect(self._scope)).inspection is not None:
            return
        tool_calls, additions = transcript.before["tool_calls"], []
        while transcript.stored_reply(transcript.steps + 1) is not None:
            transcript.add_stored_replies(transcript.steps + 1)
            tool_calls += len(transcript.awaited)
            for index in range(len(transcript.awaited)):
                name = records.result_name(transcript.steps, index)
                if name not in transcript.stored:
                    transcript.stored[name] = data = records.encode(outcomes.no_result("unknown"))
                    additions.append((requests.ADD, self._key, name, data, 0))
        end: Record = {"ending": Ending.FAILED, "reason": "the daemon no longer had the turn's session"}
        end["by"] = self._scope.token
        entries = transcript.take_entries()
        for account, charge in charges.of_entries(self._key, entries):
            self._scope.charge(account, charge)
        # Its claim stays open, since another process may have begun the next turn.
        claims.refund(self._scope, entries, is_repeated=False, closes=False)
        rows.end(self._scope, transcript, Ending.FAILED, end["reason"], transcript.usage(tool_calls))
        await suspend(lambda then: self._scope.send(then, None))  # Nobody makes up for them after the end.
        data = records.encode(transcript.with_spent(transcript.totals(tool_calls) | end))
        await self._scope.ask(*additions, (requests.ADD, self._key, transcript.end_name, data, 0))


def chat_is_over(reason: str | None) -> RunError:
    return RunError(
        f"the chat is over: {reason or 'it was closed'}. Its messages can be the `history` of a new one"
    )
