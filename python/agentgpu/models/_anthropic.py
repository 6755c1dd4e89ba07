"""Anthropic's models."""

from typing import Any

from agentgpu.models._api import Api
from agentgpu.models._history import Json
from agentgpu.models._messages import Messages
from agentgpu.models._provider import Provider


class Anthropic(Provider):
    """A model of Anthropic's. `options`, such as `max_tokens`, go to each `client.messages.create`."""

    _PACKAGE = "anthropic"
    _OWN_HOSTS = (".anthropic.com",)

    def _connect(self, **settings: Any) -> Any:
        client = self._library.AsyncAnthropic(**settings)
        return client if client.api_key or client.auth_token or getattr(client, "credentials", None) else None

    def _choose_api(self, client: Any, options: Json, is_default: bool) -> type[Api]:
        return Messages

    @staticmethod
    def _forget_account(client: Any) -> None:
        client.auth_token = None
