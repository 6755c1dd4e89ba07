"""Readers of a response. Those for streams put together the body that an unstreamed response would have."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

from pydantic_core import from_json

from agentgpu.errors import ModelError
from agentgpu.models._errors import ReportedError
from agentgpu.models._history import Json, at

REASONING_FIELDS = ("reasoning_content", "reasoning", "reasoning_details", "extra_content")
MALFORMED = (AttributeError, LookupError, TypeError, ValueError)
"""What reading a response can raise. The libraries don't validate a 200, and a proxy can send anything."""


class Reader:
    """What is known about one request at each moment. This one takes a whole response."""

    def __init__(self) -> None:
        self.body: Any = {}
        self.may_be_billed = True
        """False while the request is known not to have been sent, and once it has been turned away."""
        self.is_whole = False
        self.has_last_usage = False
        """Any usage in `body` is final, and not a running count."""

    def take(self, response: Any) -> None:
        self.body = _plain(response)
        self.is_whole = self.has_last_usage = True


class StreamReader(Reader, ABC):
    def __init__(self, emit: Callable[[str], None]) -> None:
        super().__init__()
        self._emit = emit

    def take(self, event: Any) -> None:
        try:
            # First, since pydantic takes milliseconds to convert the first event of each type.
            if text := self._text(event):
                self._emit(text)
            self._add(_plain(event))
        except MALFORMED as error:
            raise ModelError(f"the stream holds an event that makes no sense: {event!r}") from error

    @abstractmethod
    def _text(self, event: Any) -> str: ...

    @abstractmethod
    def _add(self, event: Json) -> None: ...


class ChatReader(StreamReader):
    """The library's own accumulator needs an index on each tool call, which Gemini leaves out."""

    def __init__(self, emit: Callable[[str], None]) -> None:
        super().__init__(emit)
        self._message: Json = {}
        self._choice: Json = {"message": self._message}
        self._calls: dict[object, Json] = {}
        """The latest with each index."""
        self.body = {"choices": [self._choice]}

    def _text(self, event: Any) -> str:
        deltas = (choice.delta for choice in event.choices or () if choice.delta and not choice.index)
        return "".join(chat_text(delta.refusal or delta.content) for delta in deltas)

    def _add(self, event: Json) -> None:
        for choice in event.get("choices") or ():
            if not choice.get("index"):
                self._add_delta(choice.get("delta") or {})
                self._choice |= {
                    name: choice[name] for name in ("finish_reason", "error") if choice.get(name)
                }
        self.is_whole = "finish_reason" in self._choice
        self.body |= {
            name: event[name] for name in ("id", "model", "usage", "service_tier") if event.get(name)
        }
        self.has_last_usage |= self.is_whole and bool(event.get("usage"))

    def _add_delta(self, delta: Json) -> None:
        for name, piece in delta.items():
            if piece is None:
                continue
            if name in ("content", "refusal"):
                _append(self._message, name, chat_text(piece))
            elif name == "tool_calls":
                for call in piece:
                    self._add_call(call)
            elif name == "reasoning_details":
                for detail in piece:
                    _add_detail(self._message.setdefault(name, []), detail)
            elif name in REASONING_FIELDS and isinstance(piece, str):
                _append(self._message, name, piece)
            elif name in REASONING_FIELDS:
                self._message[name] = piece

    def _add_call(self, piece: Json) -> None:
        index, function = piece.get("index"), piece.get("function") or {}
        call = self._calls.get(index)
        if call is None or _starts_another(piece, call):
            call = self._calls[index] = {"function": {}}
            self._message.setdefault("tool_calls", []).append(call)
        call |= {name: piece[name] for name in ("id", "extra_content") if piece.get(name)}
        if function.get("name"):
            call["function"]["name"] = function["name"]
        if isinstance(arguments := function.get("arguments"), str):
            _append(call["function"], "arguments", arguments)
        elif arguments is not None:
            call["function"]["arguments"] = arguments


class ResponsesReader(StreamReader):
    def __init__(self, emit: Callable[[str], None]) -> None:
        super().__init__(emit)
        self._done: list[Json] = []
        self._open: Json = {}
        """The text of the item that is being written, to estimate its tokens if the stream is cut."""
        self.body = {"output": [self._open]}

    def _text(self, event: Any) -> str:
        is_text = event.type in ("response.output_text.delta", "response.refusal.delta")
        return chat_text(event.delta) if is_text else ""

    def _add(self, event: Json) -> None:
        kind = event.get("type") or ""
        if kind.endswith(".delta") and isinstance(event.get("delta"), str):
            _append(self._open, "text", event["delta"])
        elif kind == "response.output_item.done":
            self._done.append(event["item"])
            self._open.clear()
            self.body["output"] = [*self._done, self._open]
        elif kind in ("response.completed", "response.incomplete", "response.failed"):
            self.body = event["response"] | {"output": event["response"].get("output") or self._done}
            self.is_whole = self.has_last_usage = True
        elif kind == "error":
            raise ReportedError(event)


class MessagesReader(StreamReader):
    def _text(self, event: Any) -> str:
        if event.type == "content_block_start" and event.content_block.type == "text":
            return chat_text(event.content_block.text)
        is_text = event.type == "content_block_delta" and event.delta.type == "text_delta"
        return chat_text(event.delta.text) if is_text else ""

    def _add(self, event: Json) -> None:
        match event["type"]:
            case "message_start":
                self.body = event["message"] | {"content": event["message"].get("content") or []}
            case "content_block_start":
                self.body["content"].append(event["content_block"])
            case "content_block_delta":
                _add_to_block(self.body["content"][event["index"]], event["delta"])
            case "message_delta":
                self.body |= _given(event["delta"])
                self.body["usage"] = (self.body.get("usage") or {}) | _given(event.get("usage") or {})
                self.has_last_usage = bool(event.get("usage"))
            case "message_stop":
                for block in self.body["content"]:
                    if written := block.pop("partial_json", ""):
                        block["input"] = _parsed(written)
                self.is_whole = True


def chat_text(content: Any) -> str:
    """Mistral sends a list of parts, with its thinking among them."""
    if isinstance(content, str):
        return content
    return "".join(part["text"] for part in content or () if part["type"] == "text")


def _plain(value: Any) -> Any:
    return value.to_dict(warnings=False) if hasattr(value, "to_dict") else value


def _given(fields: Json) -> Json:
    return {name: value for name, value in fields.items() if value is not None}


def _append(fields: Json, name: str, piece: str) -> None:
    fields[name] = (fields.get(name) or "") + piece


def _starts_another(piece: Json, call: Json) -> bool:
    """Gemini and Ollama send whole calls, with no index or all with the same, and some without an id."""
    if not at(piece, "function", "name"):
        return False
    if piece.get("id") and call.get("id"):
        return bool(piece["id"] != call["id"])
    arguments = call["function"].get("arguments") or ""
    return not isinstance(arguments, str) or isinstance(_parsed(arguments), dict)


def _add_detail(details: list[Json], piece: Json) -> None:
    """OpenRouter sends a block of reasoning in pieces, and its signature holds only for the whole."""
    name = {"reasoning.text": "text", "reasoning.summary": "summary"}.get(piece.get("type", ""))
    last = details[-1] if details else {}
    if name and all(last.get(field) == piece.get(field) for field in ("type", "index")):
        _append(last, name, piece.get(name) or "")
        last |= {field: value for field, value in piece.items() if value and field != name}
    else:
        details.append(piece)


def _add_to_block(block: Json, delta: Json) -> None:
    if delta["type"] == "citations_delta":
        block["citations"] = [*(block.get("citations") or ()), delta["citation"]]
    for name in "text", "thinking", "signature", "partial_json":
        if name in delta:
            _append(block, name, delta[name])


def _parsed(text: str) -> Any:
    try:
        return from_json(text)
    except (TypeError, ValueError):
        return text
