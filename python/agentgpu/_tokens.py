"""A guess at the tokens in a request, for where no tokenizer is at hand."""

import re
import string
from collections.abc import Iterable

import pydantic_core

from agentgpu.attachments import Attachment, Image
from agentgpu.messages import Message, Reply, Request

_WORD_BYTES = (string.ascii_letters + " ").encode()
_NON_ASCII = bytes(range(128, 256))
_PER_MESSAGE = 6  # Its role and delimiters.
_PER_IMAGE = 1600  # About the most, after a provider has scaled it down.
_PER_PAGE = 2000  # Its text, and a picture of it.
_PAGE = re.compile(rb"/Type\s*/Page\b")
_BYTES_PER_PAGE = 100_000  # For a PDF whose list of pages is compressed.


def in_text(text: str) -> int:
    return _in_bytes(text.encode(errors="replace"))


def in_message(message: Message) -> int:
    if isinstance(message, Reply):
        more = sum(_PER_MESSAGE + _in_json((call.name, call.arguments)) for call in message.tool_calls)
    else:
        more = _in_attachments(message.attachments)
    return _PER_MESSAGE + in_text(message.text) + more


def in_preamble(request: Request) -> int:
    """All but the messages."""
    return _PER_MESSAGE + in_text(request.instructions) + _in_json((request.tools, request.output))


def in_request(request: Request) -> int:
    return in_preamble(request) + sum(map(in_message, request.messages))


def _in_bytes(data: bytes) -> int:
    """Words have about four bytes to a token, other scripts three, and digits and punctuation one."""
    others = data.translate(None, _WORD_BYTES)
    single = len(others.translate(None, _NON_ASCII))
    return (len(data) - len(others) + 3) // 4 + (len(others) - single + 2) // 3 + single


def _in_json(value: object) -> int:
    try:
        return _in_bytes(pydantic_core.to_json(value, fallback=repr))
    except pydantic_core.PydanticSerializationError:  # A model can write half of a surrogate pair.
        return in_text(ascii(value))


def _in_attachments(attachments: Iterable[Attachment]) -> int:
    total = 0
    for one in attachments:
        if isinstance(one, Image):
            total += _PER_IMAGE
        elif one.media_type == "application/pdf":
            total += _PER_PAGE * (len(_PAGE.findall(one.data)) or 1 + len(one.data) // _BYTES_PER_PAGE)
        else:
            total += _in_bytes(one.data)
    return total
