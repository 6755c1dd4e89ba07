"""OpenAI's models, and those of the servers that speak its protocols."""

import os
import re
from typing import Any, Literal

from agentgpu.errors import InvalidError
from agentgpu.models._api import Api
from agentgpu.models._chat import ChatCompletions
from agentgpu.models._history import Json, at
from agentgpu.models._provider import Provider
from agentgpu.models._responses import Responses

_APIS: dict[str, type[Api]] = {"responses": Responses, "chat": ChatCompletions}
_ONLY_ON_CHAT = re.compile(r"-search-(preview|api)|-audio")


class OpenAI(Provider):
    """A model of OpenAI's, or of a compatible server such as vLLM, llama.cpp or Ollama.

    It needs `agentgpu[openai]`. It also takes `base_url`, `api_key`, `client`, `price` and `stall_timeout`,
    as `Anthropic` does. The default key is `$OPENAI_API_KEY`.

    Args:
        name: The model's name at the provider.
        api: `"responses"` for the Responses API, or `"chat"` for Chat Completions. By default it uses
            Responses with OpenAI's own service, unless the model or an option needs Chat Completions. With
            any other server it uses Chat Completions.
        **options: Further arguments for the library's `create`, such as `temperature`.
    """

    _PACKAGE = "openai"
    _OWN_HOSTS = (".api.openai.com", ".openai.azure.com")

    def __init__(self, name: str, *, api: Literal["responses", "chat"] | None = None, **options: Any) -> None:
        if api not in (None, *_APIS):
            raise InvalidError(f'api must be "responses" or "chat", not {api!r}')
        self.api = api
        """The API that is in use."""
        super().__init__(name, **options)

    def _connect(self, **settings: Any) -> Any:
        try:
            return self._library.AsyncOpenAI(**settings)
        except self._library.OpenAIError:
            return None

    def _choose_api(self, client: Any, options: Json, is_default: bool) -> type[Api]:
        if self.api is None:
            is_own_service = is_default and not os.environ.get("OPENAI_BASE_URL")
            self.api = "responses" if is_own_service and not self._needs_chat(client, options) else "chat"
        return _APIS[self.api]

    def _needs_chat(self, client: Any, options: Json) -> bool:
        fields = options | dict(options.get("extra_body") or {})
        tools = [*fields.get("tools", ()), fields.get("tool_choice")]
        return bool(
            _ONLY_ON_CHAT.search(self.name)
            or fields.keys() - Responses.options(client)
            or fields.get("store")
            # Chat Completions nests a tool's fields under the name of its type.
            or any(at(tool, str(at(tool, "type"))) for tool in tools)
        )

    @staticmethod
    def _forget_account(client: Any) -> None:
        client.organization = client.project = client.admin_api_key = None
