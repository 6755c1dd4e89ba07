"""A guess at the tokens of a run's requests, which looks only at what is new in each."""

from collections.abc import Sequence

from pydantic_ai.messages import ModelMessage, ModelResponse, is_multi_modal_content
from pydantic_ai.models import ModelRequestParameters

from agentgpu import _tokens


class Estimates:
    def __init__(self) -> None:
        self._messages = self._tokens = 0

    def of(self, messages: Sequence[ModelMessage], parameters: ModelRequestParameters) -> int:
        known = self._messages if self._messages <= len(messages) else 0
        tokens = 0
        for index in range(len(messages) - 1, known - 1, -1):
            message = messages[index]
            # A reply's usage covers all before it, unless the history may have been cut since.
            if known and isinstance(message, ModelResponse) and message.usage.input_tokens:
                tokens += message.usage.total_tokens
                break
            tokens += sum(map(_in_part, message.parts))
        else:
            tokens += self._tokens if known else _in_preamble(parameters)
        self._messages, self._tokens = len(messages), tokens
        return tokens


def in_request(given: object) -> int:
    """Of one that stands alone: its messages, or its texts. Anything else counts as nothing."""
    given = getattr(given, "messages", given)
    if isinstance(given, list | tuple):
        return sum(map(in_request, given))
    return (
        _tokens.in_text(given) if isinstance(given, str) else sum(map(_in_part, getattr(given, "parts", ())))
    )


def _in_preamble(parameters: ModelRequestParameters) -> int:
    tools = (*parameters.function_tools, *parameters.output_tools)
    schemas = [(one.name, one.description, one.parameters_json_schema) for one in tools]
    return _tokens._in_json(schemas) + sum(map(_in_part, parameters.instruction_parts or ()))


def _in_part(part: object) -> int:
    return _tokens._PER_MESSAGE + _in_content(getattr(part, "content", None) or getattr(part, "args", ""))


def _in_content(content: object) -> int:
    if isinstance(content, str):
        return _tokens.in_text(content)
    if isinstance(content, list | tuple):
        return sum(map(_in_content, content))
    return _tokens._PER_IMAGE if is_multi_modal_content(content) else _tokens._in_json(content)
