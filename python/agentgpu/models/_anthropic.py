"""Anthropic's models."""

from typing import Any

from agentgpu.models._api import Api
from agentgpu.models._history import Json
from agentgpu.models._messages import Messages
from agentgpu.models._provider import Provider


class Anthropic(Provider):
    """A model that is called through Anthropic's Messages API. It needs `agentgpu[anthropic]`.

    Args:
        name: The model's name at the provider.
        base_url: The address of another server. It gets no key or header from the environment.
        api_key: The key. By default the library finds it, for example in `$ANTHROPIC_API_KEY`.
        client: A client of the provider's library, in place of `base_url` and `api_key`.
        price: The model's price, in place of the one that the genai-prices package lists.
        stall_timeout: The seconds for which a stream may be silent. None means no limit.
        **options: Further arguments for the library's `create`, such as `max_tokens`.
    """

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
