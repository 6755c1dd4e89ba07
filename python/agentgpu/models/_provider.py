"""What the two official clients have in common."""

import asyncio
import functools
import importlib
import inspect
import json
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable
from types import ModuleType
from typing import Any, ClassVar

from agentgpu.errors import InvalidError, ModelError
from agentgpu.messages import Reply, Request
from agentgpu.models import _retry, _transport
from agentgpu.models._history import Json
from agentgpu.models._price import Price, Tokens

MAX_ERROR_CHARS = 1000

_SET_ELSEWHERE = {
    "messages": "they come from the run",
    "system": "use the agent's instructions",
    "timeout": "use Limits(model_timeout=)",
    "max_retries": "use Limits(attempts=)",
    "stream": "replies are read whole",
}


class Provider(ABC):
    """A model that makes exactly one HTTP request for each call. Retries are the daemon's to decide."""

    _PACKAGE: ClassVar[str]

    def __init__(
        self,
        name: str,
        *,
        base_url: str | None = None,
        api_key: str | None = None,
        client: Any = None,
        price: Price | tuple[float, ...] | None = None,
        **options: Any,
    ) -> None:
        self.name = name
        self.price = Price(*price) if isinstance(price, tuple) else price
        if not isinstance(self.price, Price | None):
            raise InvalidError(f"price must be Price(input, output), for a million tokens, not {price!r}")
        self._options = options
        self._library = _imported(self._PACKAGE)
        if client is None:
            self._send = self._own_client(base_url, api_key)
        elif base_url is None and api_key is None:
            self._send = self._users_client(client)
        else:
            raise InvalidError("a client has its own base_url and api_key; give either it or them")

    @property
    def priced(self) -> bool:
        """Whether replies carry their cost."""
        return self.price is not None

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.name!r})"

    async def __call__(self, request: Request) -> Reply:
        fields, context = self._encode(request)
        try:
            async with asyncio.timeout(request.timeout):  # The library's own starts again at each read.
                response = await self._send({**fields, "model": self.name, "timeout": request.timeout})
        except self._library.APIStatusError as error:
            return self._refusal_or_raise(error)
        except (TimeoutError, self._library.APITimeoutError) as error:
            raise self._error("the request timed out") from error
        except self._library.APIConnectionError as error:
            host = error.request.url.netloc.decode()
            raise self._error(f"the connection to {host} failed: {error.__cause__!r}") from error
        except (json.JSONDecodeError, UnicodeDecodeError) as error:
            raise self._error(f"the response is not JSON: {error}") from error
        reply = self._reply(response, context)
        if request.wrap_up:
            reply.extra = {**(reply.extra or {}), "wrap_up": True}
        return reply

    def _own_client(self, base_url: str | None, api_key: str | None) -> _transport.Send:
        if base_url is not None:
            if not base_url.lower().startswith(("http://", "https://")):
                raise InvalidError(f"base_url must start with http:// or https://, not {base_url!r}")
            api_key = api_key or "none"  # The environment's key is for the provider, not for any server.
        new_pool = functools.partial(self._library.DefaultAsyncHttpxClient, verify=_tls_context())
        client = self._connect(base_url=base_url, api_key=api_key, max_retries=0, http_client=new_pool())
        if client is None:
            variable = f"{self._PACKAGE.upper()}_API_KEY"
            raise InvalidError(f"{self!r} needs a key: set {variable}, or give api_key or base_url")
        self._check_options(self._endpoint(client))
        return _transport.with_a_pool_for_each_loop(
            lambda: client.with_options(http_client=new_pool()), self._endpoint
        )

    def _users_client(self, client: Any) -> _transport.Send:
        try:
            create = self._endpoint(client.with_options(max_retries=0))
        except AttributeError:
            kind = type(client).__name__
            raise InvalidError(
                f"client must be a client of the {self._PACKAGE} package, not {kind}"
            ) from None
        self._check_options(create)
        if inspect.iscoroutinefunction(inspect.unwrap(create)):
            return _transport.without_keep_alive(create)
        return _transport.in_a_thread(create)

    def _check_options(self, create: Callable[..., Any]) -> None:
        known = inspect.signature(create).parameters
        for option in self._options:
            if option in _SET_ELSEWHERE:
                raise InvalidError(f"{self!r} takes no {option}: {_SET_ELSEWHERE[option]}")
            if option not in known:
                raise InvalidError(
                    f"the {self._PACKAGE} package knows no option {option!r}; "
                    "a server's own fields go in extra_body={...}"
                )

    def _reply(self, response: Any, context: str) -> Reply:
        # The libraries don't validate a 200, which a proxy can fill with anything.
        body = response.to_dict(warnings=False) if hasattr(response, "to_dict") else response
        try:
            reply = self._decode(body, context)
            tokens = self._tokens(body.get("usage") or {})
        except (AttributeError, LookupError, TypeError, ValueError) as error:
            raise self._error(f"the response holds no reply: {body!r}") from error
        if not any(tokens):
            message = f"{self!r} reports no usage, so limits on tokens and cost don't count its replies"
            warnings.warn(message, RuntimeWarning, stacklevel=1)
        reply.input_tokens, reply.output_tokens = tokens.input, tokens.output
        reply.cost = self.price.of(tokens) if self.price else 0.0
        return reply

    def _refusal_or_raise(self, error: Any) -> Reply:
        status, headers = error.status_code, error.response.headers
        detail = error.body.get("error", error.body) if isinstance(error.body, dict) else error.body
        message = detail.get("message", detail) if isinstance(detail, dict) else detail
        if self._is_filtered(error):
            return Reply(str(message), stop="refused")
        raise self._error(
            f"HTTP {status}: {message or error.response.reason_phrase}",
            retry=_retry.may_retry(status, headers) and not self._is_out_of_credit(error),
            retry_after=_retry.retry_after_s(headers),
        ) from error

    def _error(self, cause: str, *, retry: bool = True, retry_after: float = 0.0) -> ModelError:
        printable = "".join(char if char.isprintable() else " " for char in cause[:MAX_ERROR_CHARS])
        return ModelError(f"{self!r}: {printable}", retry=retry, retry_after=retry_after)

    @abstractmethod
    def _connect(self, **settings: Any) -> Any:
        """An async client, or None if it finds no credentials."""

    @staticmethod
    @abstractmethod
    def _endpoint(client: Any) -> Any: ...

    @abstractmethod
    def _encode(self, request: Request) -> tuple[Json, str]:
        """The endpoint's arguments, and a name for the context in which the reply's reasoning is valid."""

    @abstractmethod
    def _decode(self, body: Json, context: str) -> Reply: ...

    @abstractmethod
    def _tokens(self, usage: Json) -> Tokens: ...

    @abstractmethod
    def _is_out_of_credit(self, error: Any) -> bool: ...

    def _is_filtered(self, error: Any) -> bool:
        return False


def count(fields: Json, name: str) -> int:
    return max(0, int(fields.get(name) or 0))


@functools.cache
def _tls_context() -> Any:
    """Loading the certificates for each pool would stall its event loop for tens of milliseconds."""
    return importlib.import_module("httpx2").create_ssl_context()


def _imported(package: str) -> ModuleType:
    try:
        return importlib.import_module(package)
    except ModuleNotFoundError as error:
        if error.name != package:
            raise
        message = f"this model needs the {package} package: pip install 'agentgpu[{package}]'"
        raise ModuleNotFoundError(message, name=package) from None
