"""A model behind one of the official clients: its set-up, and the course of a call."""

import asyncio
import importlib
import inspect
import json
import math
from abc import ABC, abstractmethod
from dataclasses import replace
from functools import cached_property
from types import ModuleType
from typing import Any, ClassVar

from agentgpu._spend import Metered
from agentgpu._tracing.switch import Endpoint, observed
from agentgpu.errors import InvalidError, ModelError
from agentgpu.messages import Reply, Request
from agentgpu.models import _output, _price, _threads, _transport
from agentgpu.models._api import Api
from agentgpu.models._connections import connections
from agentgpu.models._errors import ReportedError
from agentgpu.models._history import Json, at
from agentgpu.models._meter import Meter
from agentgpu.models._price import Price, Tariff
from agentgpu.models._readers import MALFORMED, Reader

MAX_ERROR_CHARS = 1000

_REFUSED_OPTIONS = {
    "messages": "they come from the run",
    "timeout": "use Limits(model_timeout=)",
    "max_retries": "use Limits(attempts=)",
    "stream": "a run streams if it is started with deltas=True",
}


class Provider(ABC):
    """Retries are the daemon's. A call sends again only what was turned away and can be put right."""

    _PACKAGE: ClassVar[str]
    _OWN_HOSTS: ClassVar[tuple[str, ...]]
    """How the names of the provider's own hosts end."""
    _is_metered = True
    """Each call stores an estimate before it is sent."""

    def __init__(
        self,
        name: str,
        *,
        base_url: str | None = None,
        api_key: str | None = None,
        client: Any = None,
        price: Price | tuple[float, ...] | None = None,
        stall_timeout: float | None = 300.0,
        **options: Any,
    ) -> None:
        self.name = name
        """The model's name at the provider."""
        self.price = Price(*price) if isinstance(price, tuple) else price
        """The price that was given to the model, if any."""
        if not isinstance(self.price, Price | None):
            raise InvalidError(f"price must be Price(input, output), for a million tokens, not {price!r}")
        if not (
            stall_timeout is None or (isinstance(stall_timeout, int | float) and 0 < stall_timeout < math.inf)
        ):
            raise InvalidError(f"stall_timeout must be a number of seconds above 0, not {stall_timeout!r}")
        self._stall_timeout = stall_timeout
        self._library = _imported(self._PACKAGE)
        is_users = client is not None
        if is_users and not (base_url is None and api_key is None):
            raise InvalidError("a client has its own base_url and api_key; give either it or them")
        client = self._users_client(client) if is_users else self._own_client(base_url, api_key)
        api = self._choose_api(client, options, is_default=not is_users and base_url is None)
        self._check_options(api, client, options)
        self._api = api(name, client.base_url.host, options)
        self._url = str(client.base_url)
        self._endpoint = Endpoint(self._PACKAGE, name, self._url, options)
        self._pace = name, f"{self._url} {getattr(client, 'api_key', '')}"
        """Calls that have this in common are likely to share the provider's rate limits."""
        if self.price or client.base_url.scheme != "https":  # No listed service is without it.
            self._tariff = self.price.of if self.price else None
        self._is_own_host = f".{client.base_url.host}".endswith(self._OWN_HOSTS)
        self._renews_token = is_users or bool(getattr(client, "credentials", None))
        self._rejected_formats: set[str] = set()
        self._send = (
            _users_send(api, client) if is_users else self._own_send(api, client, base_url is not None)
        )

    @property
    def priced(self) -> bool:
        """Whether the model's price is known, so that its replies have a cost."""
        return self._tariff is not None

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.name!r})"

    async def __call__(self, request: Request) -> Reply:
        try:
            async with asyncio.timeout(request.timeout):  # The library's own starts again at each read.
                if "_tariff" not in vars(self):  # To load the price list would stall the loop.
                    await asyncio.wrap_future(_threads.start(lambda: self._tariff))
                reply = await self._answer(request)
        except TimeoutError as error:
            raise ModelError(f"{self!r}: the request timed out") from error
        except ModelError as error:
            cause = "".join(char if char.isprintable() else " " for char in str(error)[:MAX_ERROR_CHARS])
            named = ModelError(
                f"{self!r}: {cause}", retry=error.retry, retry_after=error.retry_after, status=error.status
            )
            raise named from error.__cause__
        if request.wrap_up:
            reply.extra = {**(reply.extra or {}), "wrap_up": True}
        return reply

    @cached_property
    def _tariff(self) -> Tariff | None:
        return _price.listed(self.name, self._url)

    @abstractmethod
    def _connect(self, **settings: Any) -> Any:
        """An async client, or None if it finds no credentials."""

    @abstractmethod
    def _choose_api(self, client: Any, options: Json, is_default: bool) -> type[Api]:
        """`is_default` says that neither a `base_url` nor a `client` was given."""

    @staticmethod
    @abstractmethod
    def _forget_account(client: Any) -> None:
        """Removes the account's details that the client has read from the environment."""

    def _users_client(self, client: Any) -> Any:
        """It may be a wrapper around one, so its class says nothing."""
        try:
            copy = client.with_options(max_retries=0)
            self._choose_api(copy, {}, is_default=False).endpoint(copy)
        except AttributeError:
            kind = type(client).__name__
            raise InvalidError(
                f"client must be a client of the {self._PACKAGE} package, not {kind}"
            ) from None
        return copy

    def _own_client(self, base_url: str | None, api_key: str | None) -> Any:
        if base_url is not None:
            if not base_url.lower().startswith(("http://", "https://")):
                raise InvalidError(f"base_url must start with http:// or https://, not {base_url!r}")
            api_key = api_key or "none"  # The environment's key is for the provider, not for any server.
        pool = _transport.new_pool(self._library)
        client = self._connect(base_url=base_url, api_key=api_key, max_retries=0, http_client=pool)
        if client is None:
            variable = f"{self._PACKAGE.upper()}_API_KEY"
            raise InvalidError(f"{self!r} needs a key: set {variable}, or give api_key or base_url")
        return client

    def _check_options(self, api: type[Api], client: Any, options: Json) -> None:
        for option, value in (options | dict(options.get("extra_body") or {})).items():
            if reason := _REFUSED_OPTIONS.get(option) or (value and api.REFUSED_OPTIONS.get(option)):
                raise InvalidError(f"{self!r} takes no {option}: {reason}")
        if unknown := options.keys() - api.options(client):
            raise InvalidError(
                f"the {self._PACKAGE} package knows no option {min(unknown)!r} for {api.__name__}; "
                "a server's own fields go in extra_body={...}"
            )

    def _own_send(self, api: type[Api], client: Any, has_base_url: bool) -> _transport.Send:
        forget_account = self._forget_account

        def create_with(pool: Any) -> _transport.Create:
            copy = client.with_options(http_client=pool)
            if has_base_url:  # Each copy reads the environment again, and has no switch against that.
                copy._custom_headers.clear()
                forget_account(copy)
            return api.endpoint(copy)

        return _transport.with_a_pool_for_each_loop(self._library, create_with)

    async def _answer(self, request: Request) -> Reply:
        """Has the server enforce an output's schema where it can, and else asks the model to follow it."""
        meter = Meter(repr(self), self._api, self._tariff, request)
        if request.output is None:
            return await self._authorized(request, None, meter)
        asking = replace(
            request, instructions=_output.instructions_with(request.instructions, request.output)
        )
        # Other servers hold all of a reply to the schema, which rules tool calls out, and never show it.
        may_enforce = self._is_own_host or not request.tools
        output_format = self._api.output_format(request.output) if may_enforce else None
        if output_format is None or (key := json.dumps(output_format)) in self._rejected_formats:
            return await self._authorized(asking, None, meter)
        try:
            return await self._authorized(request if self._is_own_host else asking, output_format, meter)
        except ReportedError as error:
            if error.status not in (400, 422):
                raise
        reply = await self._authorized(asking, None, meter)
        self._rejected_formats.add(key)  # Only now is the format known to have been the cause.
        return reply

    async def _authorized(self, request: Request, output_format: Json | None, meter: Meter) -> Reply:
        """A client drops a token that was rejected, and gets a new one for its next request."""
        try:
            return await self._request(request, output_format, meter)
        except ReportedError as error:
            if not (error.status == 401 and self._renews_token):
                raise
        return await self._request(request, output_format, meter)

    async def _request(self, request: Request, output_format: Json | None, meter: Meter) -> Reply:
        arguments, context = self._api.encode(request, output_format)
        arguments |= {"model": self.name, "timeout": request.timeout}
        reader = Reader()
        if request.emit is not None:
            silence_s = min(filter(None, (self._stall_timeout, request.timeout)), default=None)
            arguments |= {"stream": True, "timeout": self._library.Timeout(request.timeout, read=silence_s)}
            reader = self._api.READER(request.emit)
        async with (
            connections,
            Metered(meter.estimate(), lambda: meter.spend(reader)) as call,
            observed(self._endpoint, request) as exchange,
        ):
            try:
                with _transport.translated_errors(self._library, reader):
                    await self._send(arguments, reader)
                reply = self._decode(reader, context)
            except ReportedError as error:
                if not error.is_refusal:
                    reader.may_be_billed &= error.status is not None or meter.has_begun(reader)
                    raise
                reply = Reply(error.message, stop="refused")
            finally:
                call.spend = meter.spend(reader)
                if exchange:
                    tokens = self._api.tokens(reader.body)
                    exchange.report(call.spend, reader.body, tokens.cache_read, tokens.cache_write)
            if exchange:
                exchange.reply = reply
        reply.input_tokens, reply.output_tokens, reply.cost, reply.estimated, unpriced = call.spend
        reply.priced = not unpriced
        return reply

    def _decode(self, reader: Reader, context: str) -> Reply:
        if not reader.is_whole:
            raise ModelError("the stream ended before the reply did")
        if at(reader.body, "error"):
            raise ReportedError(reader.body)
        try:
            return self._api.decode(reader.body, context)
        except MALFORMED as error:
            raise ModelError(f"the response holds no reply: {reader.body!r}") from error


def _users_send(api: type[Api], client: Any) -> _transport.Send:
    create = api.endpoint(client)
    if inspect.iscoroutinefunction(inspect.unwrap(create)):
        return _transport.without_keep_alive(create)
    return _transport.in_a_thread(create)


def _imported(package: str) -> ModuleType:
    try:
        return importlib.import_module(package)
    except ModuleNotFoundError as error:
        if error.name != package:
            raise
        message = f"this model needs the {package} package: pip install 'agentgpu[{package}]'"
        raise ModuleNotFoundError(message, name=package) from None
