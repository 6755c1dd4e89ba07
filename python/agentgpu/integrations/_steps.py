"""A framework's model calls and tool calls, as steps."""

from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from contextvars import ContextVar
from functools import lru_cache, partial
from typing import Any

from agentgpu._flows import functions, identity
from agentgpu._flows.calls import Attempt, Spec, here
from agentgpu._spend import Metered, Spend
from agentgpu._storage.flow_log import MODEL
from agentgpu._storage.records import Record
from agentgpu.errors import ModelError
from agentgpu.messages import Reply
from agentgpu.models import _price
from agentgpu.models._errors import ReportedError
from agentgpu.models._price import Price, Tariff, Tokens
from agentgpu.tools import ToolOptions, _settings

_CAUSES_MAX = 8
_listed = lru_cache(256)(_price.listed)
is_requesting: ContextVar[bool] = ContextVar("agentgpu_is_requesting", default=False)
"""The code is inside a model's request that is being counted."""
outer_request: ContextVar[Callable[[], None] | None] = ContextVar("agentgpu_outer_request", default=None)
"""Tells the direct call around this code, if there is one, that an inner call is counted in its place."""


def step_reports_usage() -> bool:
    """The code is in a `step` with `usage`, which stands for the calls that it makes."""
    if (place := here()) is None or place.inside is None:
        return False
    steps: Any = place.steps
    call = getattr(steps.open.get(place.inside[0]), "call", None)
    return call is not None and call.spec.kind == MODEL and not call.spec.is_metered


class ModelCalls:
    """Those of one model."""

    def __init__(self, name: str, url: str, price: Price | Mapping[str, Price] | None) -> None:
        given = price.get(name) if isinstance(price, Mapping) else price
        self.name = name
        self._url = url
        self._tariff: Tariff | None = given.of if given else _listed(name, url) if url else None

    @property
    def is_priced(self) -> bool:
        return self._tariff is not None

    def spend(self, tokens: Tokens, is_estimated: bool = False) -> Spend:
        if self._tariff is None:
            return Spend(tokens.input, tokens.output, 0.0, is_estimated, unpriced=self.name)
        return Spend(tokens.input, tokens.output, self._tariff(tokens), is_estimated)

    def spec(
        self,
        conversation: str,
        request: Callable[[Attempt], Awaitable[Any]],
        *,
        estimate: Callable[[], int],
        describe: Callable[[Any], tuple[Reply, Tokens]],
        dump: Callable[[Any], Record],
        load: Callable[[Record], Any],
        position: str = "",
        is_paid: Callable[[], bool] = bool,
    ) -> Spec:
        """The calls with one `conversation` and one `position` are matched in their order.

        `estimate` gives the request's tokens. They are charged if the call is cut short, or reports none.
        `describe` gives a response's text and tool calls, and the usage that it reports.
        `is_paid` says that it reports none because another call's usage includes it.
        """
        replies: list[Reply] = []
        if (waive := outer_request.get()) is not None:
            waive()

        async def call(attempt: Attempt) -> Any:
            guess = estimate()
            async with Metered(self.spend(Tokens(guess), is_estimated=True)) as meter:
                token = is_requesting.set(True)
                try:
                    response = await request(attempt)
                except Exception as error:
                    if _is_unbilled(error):
                        meter.spend = Spend()
                    raise
                finally:
                    with suppress(ValueError):  # The coroutine is being closed in another context.
                        is_requesting.reset(token)
                reply, tokens = describe(response)
                if is_estimated := not (tokens.input or tokens.output or is_paid()):
                    tokens = Tokens(guess, len(f"{reply.text}{reply.tool_calls or ''}") // 4 + 1)
                meter.spend = spend = self.spend(tokens, is_estimated)
            reply.input_tokens, reply.output_tokens, reply.cost, reply.estimated, _ = spend
            reply.priced = self.is_priced
            replies.append(reply)
            return response

        spec = Spec(self.name, identity.digest(MODEL, conversation, position), {}, MODEL, call, awaits=True)
        spec.dump, spec.load, spec.reply, spec.tokens = dump, load, lambda _: replies[-1], estimate
        spec.conversation, spec.model, spec.is_metered = conversation, (self.name, self._url), True
        spec.translate = as_model_error
        return spec


def tool_spec(
    conversation: str,
    name: str,
    call_id: str,
    arguments: Mapping[str, Any],
    options: ToolOptions,
    call: Callable[[Attempt], Any],
    *,
    awaits: bool = True,
) -> Spec:
    """`call` must apply the attempt's `edits`. Set `dump`, `load`, `schema` and `translate` as needed."""
    text, approval = identity.as_text(arguments), options.get("needs_approval")
    # The id alone names it: a validator may give other arguments each time, such as today's date.
    spec = Spec(name, identity.digest(conversation, name, call_id), identity.shown(text, bool(approval)))
    spec.call, spec.awaits, spec.conversation, spec.tool_call = call, awaits, conversation, call_id
    if options:
        spec.settings, spec.is_polling = _settings(options), bool(options.get("polling"))
    if callable(approval):
        spec.needs_approval = partial(functions.ask, approval, dict(arguments))
    return spec


def as_model_error(error: BaseException) -> BaseException:
    """By the provider's own error, which a framework may have wrapped."""
    for cause in _causes(error):
        if isinstance(cause, ModelError):
            return cause
        if isinstance(status := getattr(cause, "status_code", None), int) and hasattr(cause, "response"):
            return ReportedError(
                getattr(cause, "body", None), status, getattr(cause.response, "headers", None)
            )
        if isinstance(cause, ConnectionError | TimeoutError) or _is_a(
            cause, "APIConnectionError", "TransportError"
        ):
            return ModelError(str(cause))
    if isinstance(status := getattr(error, "status_code", None), int):
        return ReportedError(getattr(error, "body", None), status)
    return error


def _is_unbilled(error: BaseException) -> bool:
    """The provider has refused the request, or was never reached."""
    return any(
        isinstance(getattr(one, "status_code", None), int) or _is_a(one, "ConnectError", "ConnectTimeout")
        for one in _causes(error)
    )


def _causes(error: BaseException | None) -> list[BaseException]:
    causes: list[BaseException] = []
    while error is not None and len(causes) < _CAUSES_MAX:
        causes.append(error)
        error = error.__cause__
    return causes


def _is_a(error: BaseException, *names: str) -> bool:
    """By name, since each provider's package has classes of its own."""
    return any(kind.__name__ in names for kind in type(error).__mro__)
