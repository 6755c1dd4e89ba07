"""Which attachments an API takes, and what is sent in place of the others."""

import base64
import re
from collections.abc import Container, Iterable

from agentgpu.attachments import Attachment
from agentgpu.errors import ModelError

IMAGES = frozenset({"image/png", "image/jpeg", "image/gif", "image/webp"})
IMAGES_AND_PDF = IMAGES | {"application/pdf"}

_TEXT = re.compile(r"text/.*|application/(.*[+-])?(json|ndjson|xml|yaml|toml|sql|javascript|sh)(;.*)?")


def check(attachments: Iterable[Attachment], media_types: Container[str]) -> None:
    for one in attachments:
        if one.media_type not in media_types and not _TEXT.fullmatch(one.media_type):
            cause = f"this API takes no file of type {one.media_type}, as {one.name!r} is"
            raise ModelError(f"{cause}; send a PDF, an image or a text", retry=False)


def as_text(file: Attachment) -> str:
    if _TEXT.fullmatch(file.media_type):
        return f"<file name={file.name!r}>\n{file.data.decode(errors='replace')}\n</file>"
    return f"[The file {file.name!r} can't be shown, because its type is {file.media_type}.]"


def in_base64(attachment: Attachment) -> str:
    return base64.b64encode(attachment.data).decode()


def data_url(attachment: Attachment) -> str:
    return f"data:{attachment.media_type};base64,{in_base64(attachment)}"
