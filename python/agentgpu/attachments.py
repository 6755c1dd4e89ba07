"""Images and files, for prompts and for the results of tools."""

import mimetypes
import os
import re
from pathlib import Path
from typing import TypeAlias

from agentgpu.errors import InvalidError

BYTES_MAX = 64 << 20

_IMAGE_TYPES = {  # Those that the providers take, by how their data starts.
    "image/png": re.compile(rb"\x89PNG\r\n\x1a\n"),
    "image/jpeg": re.compile(rb"\xff\xd8\xff"),
    "image/gif": re.compile(rb"GIF8[79]a"),
    "image/webp": re.compile(rb"RIFF....WEBP", re.DOTALL),
}


# No dataclass, which pydantic would turn into JSON when a tool returns one.
class _Data:
    __slots__ = ("data", "media_type", "name")

    def __init__(self, data: bytes, media_type: str, name: str) -> None:
        self.data = data
        """The content."""
        self.media_type = media_type
        """The content's type, such as `image/png` or `application/pdf`."""
        self.name = name
        """The file's name. It is empty for an image."""

    def __eq__(self, other: object) -> bool:
        return isinstance(other, type(self)) and self._fields() == other._fields()

    def __hash__(self) -> int:
        return hash(self._fields())

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.media_type}, {len(self.data):,} bytes>"

    def _fields(self) -> tuple[bytes, str, str]:
        return self.data, self.media_type, self.name


class Image(_Data):
    """A PNG, JPEG, GIF or WebP image, made from its bytes or from a `Path`. A `str` is refused."""

    __slots__ = ()

    def __init__(self, source: bytes | os.PathLike[str]) -> None:
        data = _read(source)
        media_type = next((name for name, start in _IMAGE_TYPES.items() if start.match(data)), None)
        if media_type is None:
            raise InvalidError(f"an image must be PNG, JPEG, GIF or WebP, and this starts with {data[:12]!r}")
        super().__init__(data, media_type, "")


class File(_Data):
    """A document, such as a PDF or a text file, made from its bytes or from a `Path`. A `str` is refused.

    Without a `media_type`, a PDF is recognised by its content, and any other type by the extension of `name`.
    """

    __slots__ = ()

    def __init__(
        self, source: bytes | os.PathLike[str], *, name: str | None = None, media_type: str | None = None
    ) -> None:
        data = _read(source)
        name = name or (Path(source).name if isinstance(source, os.PathLike) else "file")
        is_pdf = data.startswith(b"%PDF-")
        media_type = media_type or ("application/pdf" if is_pdf else mimetypes.guess_type(name)[0])
        if not isinstance(media_type, str):
            raise InvalidError(
                f"the type of {name!r} is unknown; give it a `media_type`, or a `name` that says it"
            )
        super().__init__(data, media_type.lower(), name)


Attachment: TypeAlias = Image | File
"""An image or a file that goes with a message."""


def _read(source: bytes | os.PathLike[str]) -> bytes:
    # A str may be a user's or a model's text, which must not name one of our files.
    if isinstance(source, os.PathLike):
        with open(source, "rb") as file:
            data = file.read(BYTES_MAX + 1)
    elif isinstance(source, bytes | bytearray | memoryview):
        data = bytes(source)
    else:
        raise InvalidError(f"an image or a file is made from bytes or a Path, not a {type(source).__name__}")
    if not data:
        raise InvalidError("the image or file is empty")
    if len(data) > BYTES_MAX:
        raise InvalidError(f"an image or a file has at most {BYTES_MAX >> 20} MiB")
    return data
