"""Applies limits to the models and tools that a node calls by itself, through LangChain's callbacks.

A callback can hold a call back and see its result, but not replace it. So such a call is a step that is
counted and shown, and never replayed or retried.
"""

import asyncio
import inspect
import secrets
import sys
from collections.abc import Callable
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
from agentgpu.integrations._steps import tool_spec
from agentgpu.integrations.langgraph import _models, _tools
from agentgpu.integrations.langgraph._context import GraphRun, active_run
from agentgpu.integrations.langgraph._positions import check_may_block, graph_place, position
from agentgpu.integrations.langgraph._work import Work, current_work

_ONE_TRY = {"max_attempts": 1, "timeout_ms": NO_LIMIT}


class _Passage:
    """The step of one call. Its work is to wait while the caller makes the call."""

    emit: Callable[[str], None] | None = None

    def __init__(self) -> None:
        self.admitted: Future[None] = Future()
        self.outcome: Future[Any] = Future()
        self.stored: Future[None] = Future()

    def open(self, spec: Spec) -> Future[None]:
        place = graph_place()
        assert place.steps.loop is not None
        spec.identity, spec.settings = secrets.token_hex(10), _ONE_TRY
        self._step = asyncio.run_coroutine_threadsafe(place.await_for(spec), place.steps.loop)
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


class _waiting:  # noqa: N801
    """A callback that may return a future to wait for. It blocks or awaits, as its caller does.

    LangChain runs a plain callback of an async call on a small pool, and an async callback of a plain call
    too late and without its exception. It doesn't say which the call is, but looks the callback up each time.
    """

    def __init__(self, method: Callable[..., Future[None] | None]) -> None:
        self._method = method

    def __get__(self, gate: object, kind: type | None = None) -> Callable[..., Any]:
        is_awaited = sys._getframe(1).f_code.co_flags & inspect.CO_COROUTINE
        return partial(self._await if is_awaited else self._wait, gate)

    def _wait(self, gate: object, *args: Any, **kwargs: Any) -> None:
        if (future := self._method(gate, True, *args, **kwargs)) is not None:
            try:
                future.result()
            except CancelledError:
                raise FlowStopped from None

    async def _await(self, gate: object, *args: Any, **kwargs: Any) -> None:
        if (future := self._method(gate, False, *args, **kwargs)) is not None:
            await asyncio.wrap_future(future)


class Gate(BaseCallbackHandler):
    raise_error = run_inline = True
    ignore_chain = ignore_retriever = ignore_retry = ignore_custom_event = True

    def __init__(self, run: GraphRun) -> None:
        self._run = run
        self._calls: dict[UUID, _Passage | Work] = {}

    def _is_bypassed(self) -> bool:
        """Inside an `Agent`. A thread that has no context at all is refused."""
        return current_gate.get() is not None and active_run() is None

    def _start_model(
        self, blocks: bool, serialized: Any, prompts: list[Any], *, run_id: UUID, **more: Any
    ) -> Future[None] | None:
        if self._is_bypassed():
            return None
        metadata, settings = more.get("metadata") or {}, (serialized or {}).get("kwargs", {})
        names = _models.names_in(more.get("invocation_params") or {})
        names += _models.names_in({"ls_model_name": metadata.get("ls_model_name")})
        if (work := current_work.get()) is not None and work.spec.kind == MODEL:
            self._start_own_model(work, names, run_id)
            return None
        name = next(iter(names), (serialized or {}).get("name", "model"))
        if blocks:
            check_may_block(graph_place(), name)
        if (more.get("batch_size") or 1) > 1 and self._run.flow.scope.plan.limits.shared:
            raise InvalidError(
                f"{name!r} is given several prompts in one call, which can't wait for a shared limit "
                "one by one; call `invoke` for each"
            )
        messages = prompts[0] if isinstance(prompts[0], list) else prompts
        has_tool_calls = "ls_structured_output_format" not in (more.get("options") or {})
        passage = _Passage()
        spec = self._run.model_calls(name, _models.url_in(settings, metadata.get("ls_provider", ""))).spec(
            _conversation(),
            passage.call,
            estimate=partial(_models.estimate, messages),
            describe=partial(_models.describe, has_tool_calls=has_tool_calls),
            dump=lambda message: {"text": str(message.text)},
            load=_nothing,
        )
        spec.translate = lambda error: ModelError(str(error), retry=False)
        self._calls[run_id] = passage
        return passage.open(spec)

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
        if self._is_bypassed():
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
        if blocks and asyncio._get_running_loop() is not None:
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
            _settle(call.outcome.set_result, _message_of(result) if isinstance(result, LLMResult) else result)
            return call.stored
        if call is not None:
            call.calls_open -= 1
        return None

    def _fail(self, error: BaseException, *, run_id: UUID, **_: Any) -> None:
        if isinstance(call := self._calls.pop(run_id, None), _Passage):
            call.fail(error)
        elif call is not None:
            call.calls_open -= 1

    def on_llm_new_token(self, token: Any, *, run_id: UUID, chunk: Any = None, **_: Any) -> None:
        call = self._calls.get(run_id)
        if emit := call.attempt.emit if isinstance(call, Work) else call and call.emit:
            emit(token if isinstance(token, str) else str(getattr(chunk, "text", "")))

    on_chat_model_start = on_llm_start = _waiting(_start_model)
    on_tool_start = _waiting(_start_tool)
    on_llm_end = on_tool_end = _waiting(_end)
    on_llm_error = on_tool_error = _fail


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


# LangChain adds its value to the callbacks of every call, even of one that is given callbacks of its own.
current_gate: ContextVar[Gate | None] = ContextVar("agentgpu_graph_gate", default=None)
register_configure_hook(current_gate, inheritable=True)
