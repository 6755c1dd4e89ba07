"""From a server's result to what a tool of ours would return."""

import base64
import json
from contextlib import suppress
from typing import Any

from mcp import types

from agentgpu.attachments import Attachment, File, Image
from agentgpu.errors import ToolError


def value_of(result: types.CallToolResult) -> str | list[str | Attachment]:
    """Raises ToolError if the server says that the tool failed."""
    parts = [_part(block) for block in result.content]
    texts = [part for part in parts if isinstance(part, str)]
    attachments = [part for part in parts if not isinstance(part, str)]
    if result.structured_content is not None and not _is_repeated(result.structured_content, texts):
        texts.append(json.dumps(result.structured_content, ensure_ascii=False, separators=(",", ":")))
    if result.is_error:
        raise ToolError("\n".join(texts) or "the tool failed, and its server gave no reason")
    return [*texts, *attachments] if attachments else "\n".join(texts)


def _part(block: types.ContentBlock) -> str | Attachment:
    if isinstance(block, types.TextContent):
        return block.text
    if isinstance(block, types.ImageContent | types.AudioContent):
        return _data(block.data, block.mime_type, block.type)
    if isinstance(block, types.ResourceLink):
        return f"[{block.name}]({block.uri}) {block.description or ''}".rstrip()
    resource = block.resource
    if isinstance(resource, types.TextResourceContents):
        return f"{resource.uri}:\n{resource.text}"
    return _data(resource.blob, resource.mime_type, resource.uri)


def _data(encoded: str, media_type: str | None, name: str) -> str | Attachment:
    """What providers don't take is only mentioned, since it would fail every later call of the model."""
    with suppress(ValueError):
        data = base64.b64decode(encoded)
        with suppress(ValueError):
            return Image(data)
        if data.startswith(b"%PDF-"):
            return File(data, name=name.rpartition("/")[2])
        if data and b"\0" not in data:
            return f"{name}:\n{data.decode()}"
    return f"[{name} of type {media_type or 'unknown'}, which can't be shown]"


def _is_repeated(structured: Any, texts: list[str]) -> bool:
    """Servers should give it as text too. Some wrap what is no object as `{"result": ...}`."""
    values = list(map(_parsed, texts))
    if isinstance(structured, dict) and structured.keys() == {"result"} and structured not in values:
        structured = structured["result"]
    return bool(texts) and structured in (texts, values, *texts, *values)


def _parsed(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return text
