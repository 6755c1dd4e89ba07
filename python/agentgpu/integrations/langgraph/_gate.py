"""Applies limits to the models and tools that a node calls by itself, through LangChain's callbacks.

A callback can hold a call back and see its result, but not replace it. So such a call is a step that is
counted and shown, and never replayed or retried.
"""

import asyncio
import secrets
from collections.abc import Callable, Coroutine
from concurrent.futures import CancelledError, Future, InvalidStateError
from contextlib import suppress
from contextvars import ContextVar
from functools import partial
from typing import Any
from uuid import UUID

from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.messages import AIMessage
from langchain_core.outputs import LLMResult
from langchain_core.tracers.context import register_configure_hook

from agentgpu._flows import identity
from agentgpu._flows.calls import Attempt, FlowStopped, Spec
from agentgpu._storage.flow_log import MODEL, STEP
from agentgpu._units import NO_LIMIT
from agentgpu.errors import InvalidError, ModelError
from agentgpu.integrations._steps import step_reports_usage, tool_spec
from agentgpu.integrations.langgraph import _embeddings, _models, _retries, _tools
from agentgpu.integrations.langgraph._context import GraphRun, active_run
from agentgpu.integrations.langgraph._positions import check_may_block, graph_place, position, would_block
from agentgpu.integrations.langgraph._work import Work, current_work

_ONE_TRY = {"max_attempts": 1, "timeout_ms": NO_LIMIT}

_Hear = Callable[..., Future[None] | None]
"""Takes whether the call is plain, and the event. Gives what the call must wait for."""


class _Passage:
    """The step of one call. Its work is to wait while the caller makes the call."""

    emit: Callable[[str], None] | None = None
    batch: object = None
    """The same object for the prompts that a text model is given in one call."""
    is_paid = False

    def __init__(self) -> None:
        self.admitted: Future[None] = Future()
        self.outcome: Future[Any] = Future()
        self.stored: Future[None] = Future()

    def open(self, spec: Spec) -> Future[None]:
        place = graph_place()
        assert place.steps.loop is not None
        spec.identity, spec.settings = secrets.token_hex(10), _ONE_TRY
        return self._begin(place.await_for(spec), place.steps.loop)

    def open_as_no_step(self, spec: Spec, loop: asyncio.AbstractEventLoop) -> Future[None]:
        """Inside an `Agent`. Its account pays, as it does for agentgpu's own models."""
        assert spec.call is not None
        return self._begin(spec.call(Attempt(1, {}, str, _nothing)), loop)

    def _begin(self, step: Coroutine[Any, Any, Any], loop: asyncio.AbstractEventLoop) -> Future[None]:
        self._step = asyncio.run_coroutine_threadsafe(step, loop)
        self._step.add_done_callback(self._hear_ended)
        self.admitted.add_done_callback(lambda admitted: admitted.cancelled() and self._step.cancel())
        return self.admitted

    async def call(self, attempt: Attempt) -> Any:
        self.emit = attempt.emit
        _settle(self.admitted.set_result, None)
        return await asyncio.wrap_future(self.outcome)

    def fail(self, error: BaseException) -> None:
        if isinstance(error, Exception):
            _settle(self.outcome.set_exception, error)
        else:
            self._step.cancel()

    def _hear_ended(self, step: Future[Any]) -> None:
        if step.cancelled():
            self.admitted.cancel()
        elif (error := step.exception()) is not None:
            _settle(self.admitted.set_exception, error)
        _settle(self.stored.set_result, None)


def _settle(method: Callable[[Any], None], value: Any) -> None:
    with suppress(InvalidStateError):  # The other side has given up.
        method(value)


class _Handler(BaseCallbackHandler):
    raise_error = run_inline = True
    ignore_chain = ignore_retriever = ignore_retry = ignore_custom_event = True


class _Gate(_Handler):
    """Holds a plain call back by blocking. An `_AsyncGate` before it holds an async one back.

    LangChain doesn't say which a call is, but the order tells. In an async call it awaits that handler before
    it calls this one. In a plain call it runs that one last. So whichever hears an event first acts on it.
    """

    def __init__(self, run: GraphRun) -> None:
        self._run = run
        self._calls: dict[UUID, _Passage | Work] = {}
        self._heard_once: set[UUID] = set()

    def _is_first(self, run_id: UUID) -> bool:
        is_first = run_id not in self._heard_once
        (self._heard_once.add if is_first else self._heard_once.discard)(run_id)
        return is_first

    def _block(self, hear: _Hear, *args: Any, **more: Any) -> None:
        if _is_on_a_loop() and not self._is_first(more["run_id"]):
            return
        if (future := hear(True, *args, **more)) is not None:
            try:
                future.result()
            except CancelledError:
                raise FlowStopped from None

    async def _await(self, hear: _Hear, *args: Any, **more: Any) -> None:
        if not self._is_first(more["run_id"]):
            return
        try:
            if (future := hear(False, *args, **more)) is not None:
                await asyncio.wrap_future(future)
        except BaseException:
            self._heard_once.discard(more["run_id"])  # No later handler is called.
            raise

    def _start_model(
        self, blocks: bool, serialized: Any, prompts: list[Any], *, run_id: UUID, **more: Any
    ) -> Future[None] | None:
        if step_reports_usage():
            return None
        is_in_agent = active_run() is None
        metadata, settings = more.get("metadata") or {}, (serialized or {}).get("kwargs", {})
        names = _models.names_in(more.get("invocation_params") or {})
        names += _models.names_in({"ls_model_name": metadata.get("ls_model_name")})
        if not is_in_agent and (work := current_work.get()) is not None and work.spec.kind == MODEL:
            self._start_own_model(work, names, run_id)
            return None
        name = next(iter(names), (serialized or {}).get("name", "model"))
        provider = metadata.get("ls_provider", "")
        if not is_in_agent:
            self._check_model(name, blocks, more.get("batch_size") or 1)
            _retries.check_retries(name, provider, settings, self._run.flow.scope.plan)
        messages = prompts[0] if isinstance(prompts[0], list) else prompts
        has_tool_calls = "ls_structured_output_format" not in (more.get("options") or {})
        passage = _Passage()
        spec = self._run.model_calls(name, _models.url_in(settings, provider)).spec(
            _conversation(),
            passage.call,
            estimate=partial(_models.estimate, messages),
            describe=partial(_models.describe, has_tool_calls=has_tool_calls),
            dump=lambda message: {"text": str(message.text)},
            load=_nothing,
            is_paid=lambda: passage.is_paid,
        )
        if messages is prompts and (more.get("batch_size") or 1) > 1:
            passage.batch = more.get("invocation_params")
        spec.translate = lambda error: ModelError(str(error), retry=False)
        loop = self._loop_in_agent(name, blocks) if is_in_agent else None
        self._calls[run_id] = passage
        return passage.open(spec) if loop is None else passage.open_as_no_step(spec, loop)

    def _check_model(self, name: str, blocks: bool, prompts: int) -> None:
        if blocks:
            check_may_block(graph_place(), name)
        if prompts > 1 and self._run.flow.scope.plan.limits.shared:
            raise InvalidError(
                f"{name!r} is given several prompts in one call, which can't wait for a shared limit "
                "one by one; call `invoke` for each"
            )

    def _loop_in_agent(self, name: str, blocks: bool) -> asyncio.AbstractEventLoop:
        """Not the graph's, which an agent with a key may outlast."""
        if not blocks:
            return asyncio.get_running_loop()
        loop: asyncio.AbstractEventLoop = self._run.flow.runtime._executor.background_loop()
        if asyncio._get_running_loop() in (loop, self._run.flow.loop):
            raise would_block(name)
        return loop

    def _start_own_model(self, work: Work, names: list[str], run_id: UUID) -> None:
        """A model that wraps another has the inner call under way while its own is open."""
        is_replaced = names and work.spec.name not in names and not work.is_unnamed
        if not work.calls_open and (work.calls_seen or is_replaced):
            raise InvalidError(
                "a middleware after DurableMiddleware makes model calls of its own, which no limit would "
                "count; put DurableMiddleware last"
            )
        work.calls_seen += 1
        work.calls_open += 1
        self._calls[run_id] = work

    def _start_tool(
        self, blocks: bool, serialized: Any, text: str, *, run_id: UUID, **more: Any
    ) -> Future[None] | None:
        if active_run() is None:
            return None
        name, work = serialized["name"], current_work.get()
        if work is not None and work.spec.kind == STEP and work.spec.name == name and not work.calls_seen:
            work.calls_seen += 1
            return None
        options = self._run.tools.get(name, {})
        if options.get("needs_approval"):
            raise InvalidError(
                f"the tool {name!r} needs approval, and is called where none can be asked for; let a "
                "DurableToolNode call it, or an agent whose last middleware is DurableMiddleware"
            )
        if blocks and _is_on_a_loop():
            check_may_block(graph_place(), name)
        passage, arguments = _Passage(), more.get("inputs") or {"input": text}
        spec = tool_spec(
            _conversation(), name, more.get("tool_call_id") or "", arguments, options, passage.call
        )
        spec.dump, spec.load = lambda result: {"text": _tools.text_of(result)}, _nothing
        self._calls[run_id] = passage
        return passage.open(spec)

    def _end(self, blocks: bool, result: Any, *, run_id: UUID, **_: Any) -> Future[None] | None:
        """The caller waits, so that the step has its result before the node ends."""
        if isinstance(call := self._calls.pop(run_id, None), _Passage):
            if call.batch is not None and (result.llm_output or {}).get("token_usage"):
                self._note_paid(call.batch)
            _settle(call.outcome.set_result, _message_of(result) if isinstance(result, LLMResult) else result)
            return call.stored
        if call is not None:
            call.calls_open -= 1
        return None

    def _note_paid(self, batch: object) -> None:
        """LangChain gives the usage of all its prompts to the first."""
        for other in list(self._calls.values()):
            if isinstance(other, _Passage) and other.batch is batch:
                other.is_paid = True

    def _fail(self, error: BaseException, *, run_id: UUID, **_: Any) -> None:
        if isinstance(call := self._calls.pop(run_id, None), _Passage):
            call.fail(error)
        elif call is not None:
            call.calls_open -= 1

    def on_llm_new_token(self, token: Any, *, run_id: UUID, chunk: Any = None, **_: Any) -> None:
        call = self._calls.get(run_id)
        if emit := call.attempt.emit if isinstance(call, Work) else call and call.emit:
            emit(token if isinstance(token, str) else str(getattr(chunk, "text", "")))

    def on_llm_start(self, *args: Any, **more: Any) -> None:
        self._block(self._start_model, *args, **more)

    def on_tool_start(self, *args: Any, **more: Any) -> None:
        self._block(self._start_tool, *args, **more)

    def on_llm_end(self, *args: Any, **more: Any) -> None:
        self._block(self._end, *args, **more)

    on_chat_model_start, on_tool_end = on_llm_start, on_llm_end
    on_llm_error = on_tool_error = _fail


class _AsyncGate(_Handler):
    def __init__(self, gate: _Gate) -> None:
        self._gate = gate

    @property
    def ignore_llm(self) -> bool:
        """Without a loop the call is plain, and LangChain would start one for nothing."""
        return not _is_on_a_loop()

    ignore_chat_model = ignore_agent = ignore_llm

    async def on_llm_start(self, *args: Any, **more: Any) -> None:
        await self._gate._await(self._gate._start_model, *args, **more)

    async def on_tool_start(self, *args: Any, **more: Any) -> None:
        await self._gate._await(self._gate._start_tool, *args, **more)

    async def on_llm_end(self, *args: Any, **more: Any) -> None:
        await self._gate._await(self._gate._end, *args, **more)

    on_chat_model_start, on_tool_end = on_llm_start, on_llm_end


class _ContextCheck(_Handler):
    """Travels with the config, and so reaches a thread that lacks the context, where the gates are."""

    def on_llm_start(self, *args: Any, **more: Any) -> None:
        if _current_gate.get() is None:
            graph_place()

    on_chat_model_start = on_tool_start = on_llm_start


def install_gate(run: GraphRun) -> None:
    """For all calls in this context."""
    _embeddings.install()
    _current_gate.set(gate := _Gate(run))
    _current_async_gate.set(_AsyncGate(gate))
    _current_check.set(_ContextCheck())


def _is_on_a_loop() -> bool:
    return asyncio._get_running_loop() is not None


def _conversation() -> str:
    """Tasks that were sent side by side may well do the same."""
    here = position()
    return identity.digest(*here) if here.is_sent else here.conversation


def _message_of(result: LLMResult) -> Any:
    first = next((one for some in result.generations for one in some), None)
    if (message := getattr(first, "message", None)) is not None:
        return message
    usage = (result.llm_output or {}).get("token_usage") or {}
    used = {"input_tokens": usage.get("prompt_tokens", 0), "output_tokens": usage.get("completion_tokens", 0)}
    return AIMessage(getattr(first, "text", ""), usage_metadata=used | {"total_tokens": sum(used.values())})


def _nothing(_: object) -> None:
    return None


# LangChain adds their values, in this order, to every call's callbacks, even if it is given some of its own.
_current_async_gate: ContextVar[_AsyncGate | None] = ContextVar("agentgpu_graph_async_gate", default=None)
_current_gate: ContextVar[_Gate | None] = ContextVar("agentgpu_graph_gate", default=None)
_current_check: ContextVar[_ContextCheck | None] = ContextVar("agentgpu_graph_check", default=None)
# Inherited handlers lose their order when configs are merged.
register_configure_hook(_current_async_gate, inheritable=False)
register_configure_hook(_current_gate, inheritable=False)
register_configure_hook(_current_check, inheritable=True)
