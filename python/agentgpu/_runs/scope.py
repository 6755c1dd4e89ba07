"""What all the parts of one run share: who it is for, and its way to the daemon and the store."""

import operator
import types
from collections.abc import Callable, Coroutine, Generator
from contextlib import suppress
from contextvars import Context
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias, TypeVar

from agentgpu._link.feed import Feed
from agentgpu._link.jobs import Job, end_spare_task
from agentgpu._link.link import Link, Owned, Report
from agentgpu._link.store_queue import Batch
from agentgpu._native import Decision
from agentgpu._runs.output import InvalidAnswerError
from agentgpu._runs.plan import Plan
from agentgpu._runs.shared_limits import SharedLimits
from agentgpu._storage import records, requests
from agentgpu._storage.requests import Answer, Request
from agentgpu._storage.transcript import Transcript
from agentgpu.errors import Error, RunError, StoreError
from agentgpu.messages import Reply
from agentgpu.result import Result
from agentgpu.steps import Approver, Step, _Answerer
from agentgpu.store import MemoryStore

if TYPE_CHECKING:
    from agentgpu._tracing.run_spans import RunSpans

T = TypeVar("T")
Then: TypeAlias = Callable[[Any], None]
Calls: TypeAlias = list[tuple[str, int]]
"""The keys of sessions, each with the number of its current call."""


class Work(Protocol):
    """What a run does while it owns its session."""

    def note_wait(self) -> None: ...

    def only_waits(self) -> bool:
        """For a person or a timer."""

    def prepare_to_idle(self) -> Calls: ...

    def drain(self) -> None: ...

    def is_at_rest(self, waits_for_model: bool) -> bool: ...


class Host(Protocol):
    """What a run knows of the services of its process."""

    def is_served(self, plan: Plan) -> bool: ...

    def may_take(self, agent: str) -> bool: ...

    def note_idle(self, scope: "Scope") -> None: ...

    def stand_aside(self, scope: "Scope", seconds: float, then: Then) -> None: ...


@types.coroutine
def suspend(begin: Callable[[Then], None]) -> Generator[Callable[[Then], None], Any, Any]:
    """In a coroutine that `Scope.drive` runs: gives the value that `begin` passes to its callback."""
    return (yield begin)


class Scope:
    """Use it only in what its link calls. What it sends takes effect in order, after what it has stored."""

    __slots__ = (
        "__weakref__",
        "_at_hand",
        "_batch",
        "_memory",
        "answer",
        "approver",
        "budgets",
        "client",
        "context",
        "early_message",
        "feed",
        "handles",
        "has_row",
        "host",
        "idle_calls",
        "is_broken",
        "is_cancelling",
        "is_draining",
        "is_found",
        "is_kept",
        "key",
        "link",
        "on_cancel",
        "on_failure",
        "parent",
        "plan",
        "publish",
        "run",
        "runtime",
        "send",
        "spans",
        "token",
        "transcript",
        "use_without_entries",
        "work",
        "written_bytes",
    )  # fmt: skip

    def __init__(
        self,
        link: Link,
        budgets: SharedLimits,
        plan: Plan,
        key: str,
        context: Context,
        runtime: _Answerer,
        parent: "Scope | None" = None,
    ) -> None:
        self.link = link
        if link.awaiting_connection is None:  # Otherwise it gets that as it begins.
            self.client = link.client
        self.budgets = budgets
        self.key = key
        self.context = context
        self.runtime = runtime
        self.parent = parent
        self.feed = Feed(link.loop)
        self.approver: Approver | None = plan.approver or (parent.approver if parent else None)
        self.token = records.new_token()
        """Starts the ids of its replies. Numbers from the daemon would come again after a restore."""
        self.run = 0
        """Of its session, while it owns one."""
        self.is_kept = True
        """Its payloads outlast its end."""
        self.is_broken = self.is_cancelling = False
        self.on_cancel: Callable[[], None] | None = None
        self.on_failure: Callable[[], list[Owned]] | None = None
        """Stops what is under way, and names the further sessions that are to lose their owner."""
        self.work: Work | None = None
        self.transcript: Transcript | None = None
        """Of a run inside another, once it has its session."""
        self.host: Host | None = None
        self.handles = 0
        self.idle_calls: Calls | None = None
        """While the run only waits."""
        self.is_draining = False
        """It starts no further call."""
        self.is_found = False
        """An earlier start has stored the run and opened its session."""
        self.early_message = 0
        """The number of the last that was sent before it had its session."""
        self.written_bytes = 0
        self.spans: RunSpans | None = None
        """Only while it is being traced."""
        self.answer: tuple[str, Any] | None = None
        """The text that was last found to be a valid `output`, and its value."""
        self.use_without_entries = 0, 0, 0.0
        """Of a sub-agent of format 1, once it has ended: what its caller has yet to count."""

        own = link.own_store
        self._at_hand = own if own is not None and not own.blocks else None
        self._memory = own if type(own) is MemoryStore and not own.blocks else None
        self._batch: Batch | None = None
        self.has_row = own is None and parent is None
        """In the daemon's store, which alone takes what is given to `note`."""
        self.set_plan(plan)

    def set_plan(self, plan: Plan) -> None:
        self.plan = plan
        # With a store at hand and no charges, nothing ever has to wait.
        may_wait = self._at_hand is None or plan.budget_key is not None
        self.send: Callable[..., None] = self._send_in_order if may_wait else operator.call
        """Calls its first argument, mostly a method of `client`, with the rest."""
        self.publish: Callable[[Step], None] = self._publish_in_order if may_wait else self.feed.publish

    @property
    def root(self) -> "Scope":
        return self.parent.root if self.parent else self

    def child(self, plan: Plan, key: str) -> "Scope":
        return Scope(self.link, self.budgets, plan, key, self.context, self.runtime, self)

    def listen(self, key: str, hear: Callable[[Decision], None]) -> None:
        self.link.listeners[key] = self, hear

    def stop_listening(self, key: str) -> None:
        listener = self.link.listeners.get(key)
        if listener is not None and listener[0] is self:
            del self.link.listeners[key]

    def as_caller(self, function: Callable[..., T], *arguments: Any) -> T:
        """For what may call the user's validators or serializers. The current task may be any run's."""
        return self.context.copy().run(function, *arguments)

    def start_job(
        self, call: Callable[[], Any], awaits: bool, report: Report, context: Context | None = None
    ) -> Job:
        return Job(self.link, self, self.context if context is None else context, call, awaits, report)

    def put(self, key: str, name: str, data: bytes) -> None:
        self.written_bytes += len(data)
        if self._memory is None:
            self.request((requests.PUT, key, name, data, 0))
        elif not self.is_broken:
            self._memory._put(key, name, data)

    def put_on_leaving(self, name: str, data: bytes) -> None:
        """For `on_failure`. It is lost if the link has failed too."""
        was_broken, self.is_broken = self.is_broken, False
        with suppress(Exception):  # The store may be what has failed.
            self.put(self.key, name, data)
        self.is_broken = was_broken

    def forget(self, key: str, keep_row_ms: int = 0) -> None:
        self.request((requests.FORGET, key, "", b"", keep_row_ms))

    def request(self, request: Request, answers: list[Answer] | None = None) -> None:
        """To the daemon's store, or else the user's. `answers` is filled before any later send."""
        if self.is_broken:
            return
        if self._at_hand is not None:
            found = requests.carry_out(self._at_hand, (request,))
            if answers is not None:
                answers += found
        else:
            self._batch = batch = self.link.stores.filling
            (batch.daemon if self.link.own_store is None else batch.own).add(self, request, answers)

    def request_of_daemon(self, request: Request, answers: list[Answer] | None = None) -> None:
        if not self.is_broken:
            self._batch = batch = self.link.stores.filling
            batch.daemon.add(self, request, answers)

    def charge(self, account: str, charge: Request) -> None:
        """The budget's session hears of it once it is stored."""
        answers: list[Answer] = []
        self.request_of_daemon(charge, answers)
        self.after_store(partial(self.budgets.tell_sum, account, answers))

    def await_charges(self) -> None:
        """What it sends next waits for what a caller has just requested of the daemon's store, too."""
        if (batch := self.link.stores.filling).daemon.requests:
            self._batch = batch

    def after_store(self, action: Callable[[], None]) -> None:
        """Once all that was requested so far is stored, even if the run has failed by then."""
        if self._batch is None or self._batch.is_done:
            action()
        else:
            self._batch.held.append((self.link, action, ()))

    def note(self, request: Request) -> None:
        if self.has_row:
            self.request_of_daemon(request)

    async def ask(self, *wanted: Request) -> list[Answer]:
        if self._at_hand is not None and not self.is_broken:
            return requests.carry_out(self._at_hand, wanted)
        answers: list[Answer] = []
        for request in wanted:
            self.request(request, answers)
        await suspend(lambda then: self.send(then, None))
        return answers

    async def read(self, key: str, *names: str) -> dict[str, bytes]:
        if (store := self._at_hand) is not None:
            return {name: data for name in names if (data := store.read(key, name)) is not None}
        return requests.payloads_in(await self.ask(*[(requests.GET, key, name, b"", 0) for name in names]))

    def drive(self, coroutine: Coroutine[Any, Any, None], value: object = None) -> None:
        """Runs a coroutine that awaits only `suspend`. It needs no task, and stops if the run fails."""
        try:
            begin = coroutine.send(value)
        except StopIteration:
            return
        except Error:
            raise
        except (KeyError, TypeError, ValueError) as error:  # These coroutines are what reads stored records.
            raise StoreError(f"a payload of the run {self.key!r} is damaged: {error!r}") from error
        begin(partial(self.drive, coroutine))

    def cancel(self) -> None:
        if self.feed.outcome is None and not self.is_cancelling:
            self.is_cancelling = True
            self.link.leavers.add(self.feed)
            if self.on_cancel is not None:
                self.on_cancel()

    def drain(self) -> None:
        self.is_draining = True
        if self.work is not None:
            self.work.drain()

    def is_at_rest(self, waits_for_model: bool) -> bool:
        """Whether another process could go on from here, with nothing lost or left in doubt."""
        is_stored = self._batch is None or self._batch.is_done
        if self.work is None or self.is_broken or self.is_cancelling or not is_stored:
            return False
        return self.work.is_at_rest(waits_for_model)

    def drop_handle(self) -> None:
        """The collector may call this, so it takes no lock."""
        self.handles -= 1
        if self.idle_calls is not None and self.host is not None:
            self.host.note_idle(self)

    def fail(self, error: BaseException) -> None:
        """Stops following the sessions, which stay as they are for whoever takes them next."""
        if self.is_broken or self.feed.outcome is not None:
            return
        self.is_broken, self.send = True, _ignore
        link, listener = self.link, self.link.listeners.get(self.key)
        may_own = self.run != 0 or (listener is not None and listener[0] is self)  # It may be opening.
        self.stop_listening(self.key)
        # Its own goes last, since whoever takes that takes the others from any owner.
        last = partial(link.give_up, [(self.key, self.run, 0)] if may_own else [], partial(self.end, error))
        link.give_up(self.on_failure() if self.on_failure else [], last)

    def end(self, outcome: Result | BaseException) -> None:
        self.stop_listening(self.key)
        if self.is_kept and self.parent is None:
            self.link.announcer.leave(self.key, self.feed)
        self.link.owners.pop(self, None)
        self.link.on_overflow.pop(self, None)
        end_spare_task(self.link, self)
        self.link.leavers.discard(self.feed)
        self.on_cancel = self.on_failure = self.work = self.idle_calls = None
        self.send = self.publish = _ignore  # They referred to it.
        if self.plan.output is not None and isinstance(outcome, Result):
            outcome = self._with_output(outcome)
        if (spans := self.spans) is not None:
            self.spans = None
            spans.end(outcome)
        self.feed.end(outcome)

    def _with_output(self, result: Result) -> Result | RunError:
        assert self.plan.output is not None
        if self.answer is not None and self.answer[0] == result.text:
            return replace(result, output=self.answer[1])
        last = result.messages[-1] if result.messages else None
        if not result.ok and (not isinstance(last, Reply) or last.stop != "finished" or last.tool_calls):
            return result
        try:
            return replace(
                result, output=self.as_caller(self.plan.output.parse, result.text, self.plan.context)
            )
        except BaseException as error:  # Validators are the user's code.
            cause = str(error) if isinstance(error, InvalidAnswerError) else type(error).__name__
            problem = f"the stored answer of {self.key!r} is not of this `output` type: {cause}"
            return RunError(problem) if result.ok else result

    def _send_in_order(self, action: Callable[..., object], *arguments: Any) -> None:
        batch = self._batch
        if batch is None or batch.is_done:
            action(*arguments)
        else:
            batch.held.append((self, action, arguments))

    def _publish_in_order(self, step: Step) -> None:
        """What a reader has seen must not change, so it waits for the store too."""
        self.send(self.feed.publish, step)


def _ignore(*_: object) -> None:
    pass
