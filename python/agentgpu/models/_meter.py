"""What one request has cost so far: as reported, or else as estimated."""

from typing import Any

from agentgpu import _tokens
from agentgpu._spend import Spend
from agentgpu.messages import Request
from agentgpu.models._api import Api
from agentgpu.models._history import at
from agentgpu.models._price import Tariff, Tokens
from agentgpu.models._readers import Reader

_TEXT_FIELDS = {
    *("content", "text", "refusal"),
    *("name", "arguments", "partial_json"),
    *("reasoning", "reasoning_content", "thinking"),
}


class Meter:
    def __init__(self, model: str, api: Api, tariff: Tariff | None, request: Request) -> None:
        self._model = model
        self._api = api
        self._tariff = tariff
        self._input = _tokens.in_request(request)

    def estimate(self) -> Spend:
        """Before anything has come back."""
        return self._priced(Tokens(self._input), estimated=True)

    def has_begun(self, reader: Reader) -> bool:
        """Whether the provider has reported any use, or written anything."""
        return any(self._api.tokens(reader.body)) or _written(at(reader.body, self._api.WRITTEN)) > 0

    def spend(self, reader: Reader) -> Spend:
        if not reader.may_be_billed:
            return Spend()
        tokens = self._api.tokens(reader.body)
        if reader.has_last_usage and (tokens.input or tokens.output):
            return self._priced(tokens, estimated=False)
        written = _written(at(reader.body, self._api.WRITTEN))
        guess = tokens._replace(input=tokens.input or self._input, output=max(tokens.output, written))
        return self._priced(guess, estimated=True)

    def _priced(self, tokens: Tokens, estimated: bool) -> Spend:
        if self._tariff is None:
            return Spend(tokens.input, tokens.output, 0.0, estimated, unpriced=self._model)
        return Spend(tokens.input, tokens.output, self._tariff(tokens), estimated)


def _written(value: Any, name: str = "") -> int:
    """The tokens of the texts in a part of a response, leaving out its ids, types and signatures."""
    if isinstance(value, list):
        return sum(map(_written, value))
    if name == "input":
        return _tokens.in_text(str(value))
    if isinstance(value, dict):
        return sum(_written(part, field) for field, part in value.items())
    return _tokens.in_text(value) if isinstance(value, str) and name in _TEXT_FIELDS else 0
