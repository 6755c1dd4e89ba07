"""What limits need to know of LangChain's models and their replies."""

from collections.abc import Iterable, Mapping
from typing import Any

from langchain_core.messages import AIMessage, BaseMessage

from agentgpu.messages import Reply, ToolCall
from agentgpu.models._price import Tokens

_NAMES = "model_name", "model", "model_id", "ls_model_name"
_URLS = "openai_api_base", "anthropic_api_url", "azure_endpoint", "base_url"
_OWN_URLS = {
    "openai": "https://api.openai.com/v1",
    "anthropic": "https://api.anthropic.com",
    "google_genai": "https://generativelanguage.googleapis.com",
}
_CHARS_PER_TOKEN = 4
_TOKENS_PER_ATTACHMENT = 1000


def names_in(*settings: Mapping[str, Any]) -> list[str]:
    return [name for one in settings for field in _NAMES if isinstance(name := one.get(field), str) and name]


def url_in(settings: Mapping[str, Any], provider: str) -> str:
    """Only for prices and for rate limits. Nothing is sent there."""
    if url := getattr(settings.get("root_async_client"), "base_url", None):
        return str(url).rstrip("/")
    given = (url for field in _URLS if isinstance(url := settings.get(field), str) and url)
    return next(given, _OWN_URLS.get(provider, "")).rstrip("/")


def estimate(messages: Iterable[BaseMessage | str]) -> int:
    return (
        sum(_size(one if isinstance(one, str) else one.content) for one in messages) // _CHARS_PER_TOKEN + 1
    )


def describe(message: BaseMessage | None, has_tool_calls: bool = True) -> tuple[Reply, Tokens]:
    """Without `has_tool_calls`, those of the message only carry typed output, which may well repeat."""
    if not isinstance(message, AIMessage):
        return Reply("" if message is None else str(message.text)), Tokens()
    calls = [ToolCall(one["name"], dict(one["args"]), one["id"] or "") for one in message.tool_calls]
    usage: Mapping[str, Any] = message.usage_metadata or {}
    details = {name: one or 0 for name, one in (usage.get("input_token_details") or {}).items()}
    for_an_hour = details.get("ephemeral_1h_input_tokens", 0)
    tokens = Tokens(
        usage.get("input_tokens", 0),
        usage.get("output_tokens", 0),
        sum(one for name, one in details.items() if name.endswith("cache_read")),
        max(details.get("cache_creation", 0), details.get("ephemeral_5m_input_tokens", 0) + for_an_hour),
        for_an_hour,
        service_tier=message.response_metadata.get("service_tier") or "",
    )
    return Reply(str(message.text), calls if has_tool_calls else ()), tokens


def _size(content: Any) -> int:
    if isinstance(content, str):
        return len(content)
    texts = (one if isinstance(one, str) else one.get("text") for one in content)
    return sum(
        len(one) if isinstance(one, str) else _TOKENS_PER_ATTACHMENT * _CHARS_PER_TOKEN for one in texts
    )
