"""The middleware that makes an agent's model calls and tool calls steps."""

from collections.abc import Awaitable, Callable
from typing import Annotated, Any, NotRequired

from langchain.agents.middleware import AgentMiddleware, AgentState, ModelRequest, ModelResponse
from langchain.agents.middleware.types import PrivateStateAttr
from langchain_core.language_models import BaseChatModel
from langgraph.prebuilt.tool_node import ToolCallRequest

from agentgpu.errors import InvalidError
from agentgpu.integrations.langgraph import _models, _objects, _retries, _tools
from agentgpu.integrations.langgraph._context import GraphRun, active_run
from agentgpu.integrations.langgraph._positions import position
from agentgpu.integrations.langgraph._work import Work

MARK = "agentgpu_middleware"


class _State(AgentState[Any]):
    # Never written. A compiled graph shows its channels, and not its middleware.
    agentgpu_middleware: NotRequired[Annotated[bool, PrivateStateAttr]]


class DurableMiddleware(AgentMiddleware[Any, Any, Any]):
    """Makes each model call and tool call of an agent a step. Put it last in the agent's `middleware`.

    It does nothing unless the agent runs in a `Durable`.
    """

    state_schema = _State

    def wrap_model_call(self, request: ModelRequest[Any], handler: Callable[[ModelRequest[Any]], Any]) -> Any:
        """Calls the model as a step."""
        if (run := active_run()) is None or not isinstance(request.model, BaseChatModel):
            return handler(request)
        call = _ModelCall(run, request, handler, is_async=False)
        try:
            return _response(call.work.wait())
        except Exception:
            call.note_failure()
            raise

    async def awrap_model_call(
        self, request: ModelRequest[Any], handler: Callable[[ModelRequest[Any]], Awaitable[Any]]
    ) -> Any:
        """The same as `wrap_model_call`, for asyncio."""
        if (run := active_run()) is None or not isinstance(request.model, BaseChatModel):
            return await handler(request)
        call = _ModelCall(run, request, handler, is_async=True)
        try:
            return _response(await call.work.await_())
        except Exception:
            call.note_failure()
            raise

    def wrap_tool_call(self, request: ToolCallRequest, handler: Callable[[ToolCallRequest], Any]) -> Any:
        """Calls the tool as a step."""
        return _tools.call(request, handler)

    async def awrap_tool_call(
        self, request: ToolCallRequest, handler: Callable[[ToolCallRequest], Awaitable[Any]]
    ) -> Any:
        """The same as `wrap_tool_call`, for asyncio."""
        return await _tools.acall(request, handler)


class _ModelCall:
    def __init__(
        self, run: GraphRun, request: ModelRequest[Any], handler: Callable[..., Any], is_async: bool
    ) -> None:
        for answer in _objects.classes_in(getattr(request.response_format, "schema", None)):
            if reason := _objects.refusal(answer, run.serde):  # Now, and not only after a crash.
                raise InvalidError(reason)
        settings, kind, here = vars(request.model), type(request.model), position()
        name = next(iter(_models.names_in(request.model_settings, settings)), kind.__name__)
        provider = kind.__module__.partition(".")[0].removeprefix("langchain_")
        calls = run.model_calls(name, _models.url_in(settings, provider))
        messages = [request.system_message or "", *request.messages]

        def ask(_: object) -> Any:
            return handler(request.override(model=_retries.without_retries(request.model)))

        self.work = work = Work(ask, is_async, run, _text, _storable)
        work.spec = calls.spec(
            here.conversation,
            work.call,
            estimate=lambda: _models.estimate(messages),
            describe=lambda response: _models.describe(_message(response)),
            dump=work.dump,
            load=work.load,
        )
        work.is_model, work.is_unnamed = True, name == kind.__name__
        self._failed, self._which = run.failed_models, (here, name)
        if self._which in self._failed:  # A middleware or a retry policy is trying again, so we don't.
            work.spec.settings = {"max_attempts": 1}

    def note_failure(self) -> None:
        self._failed.add(self._which)


def _message(response: Any) -> Any:
    return next(iter(getattr(response, "result", ())), None)


def _text(response: Any) -> str:
    return "" if (message := _message(response)) is None else str(message.text)


def _storable(response: ModelResponse[Any]) -> dict[str, Any]:
    return {"result": response.result, "structured_response": response.structured_response}


def _response(value: Any) -> Any:
    return ModelResponse(**value) if isinstance(value, dict) else value
