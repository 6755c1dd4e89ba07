"""From what a tool returned to the text and the attachments that the model is shown."""

from collections import UserString
from collections.abc import Collection, Sequence
from types import MethodType, SimpleNamespace
from typing import Any

from pydantic_core import to_json

from agentgpu.attachments import Attachment, File, Image


def encode(value: Any) -> tuple[str, Sequence[Attachment]]:
    """Raises an exception that says why, if the value has no JSON form."""
    if isinstance(value, str):
        return (value if value.isascii() else _encodable(value)), ()
    if type(value) is int:
        return to_json(value).decode(), ()
    found: list[Any] = []
    data = to_json(value, bytes_mode="base64", inf_nan_mode="strings", fallback=MethodType(_stand_in, found))
    return _unwrap(value, data.decode(), found) if found else (data.decode(), ())


def _unwrap(value: Any, text: str, found: list[Any]) -> tuple[str, Sequence[Attachment]]:
    """A value that is only texts and attachments needs no JSON around it."""
    attachments = [one for one in found if isinstance(one, Attachment)]
    parts = value if isinstance(value, list | tuple) else [value]
    if attachments and all(isinstance(one, str | Attachment) for one in parts):
        text = "\n".join(one for one in parts if isinstance(one, str))
    elif found[0] is value:
        text = str(value)
    return text, attachments


def _stand_in(found: list[Any], value: Any) -> Any:
    """For a value that pydantic doesn't know. Those that become a text are added to `found`."""
    if isinstance(value, Attachment):
        attachments = [one for one in found if isinstance(one, Attachment)]
        if value not in attachments:
            attachments.append(value)
            found.append(value)
        kind = "image" if isinstance(value, Image) else "file"
        name = f": {value.name}" if isinstance(value, File) else ""
        return f"[attached {kind} {attachments.index(value) + 1}{name}]"
    libraries = {kind.__module__.partition(".")[0] for kind in type(value).__mro__}
    if "numpy" in libraries and hasattr(value, "dtype"):
        return _from_numpy(value)
    if "pandas" in libraries and hasattr(value, "to_dict"):
        return _from_pandas(value)
    if hasattr(value, "tolist"):  # Tensors and arrays.
        return value.tolist()
    if hasattr(value, "keys") and hasattr(value, "__getitem__"):  # Mappings, and the rows of databases.
        return dict(value)
    if isinstance(value, SimpleNamespace):
        return vars(value)
    if isinstance(value, Collection) and not isinstance(value, UserString):
        return list(value)
    if _is_text(value):
        found.append(value)
        return str(value)
    raise TypeError(f"a {type(value).__name__} has no JSON form")


def _from_numpy(value: Any) -> Any:
    if value.dtype.names:
        return {name: value[name] for name in value.dtype.names}
    if value.dtype.kind in "Mm":  # The finer dates and durations would become bare numbers.
        return value.astype(str).tolist()
    if value.dtype.char in "gG":  # Python has no long double.
        return value.astype(float if value.dtype.char == "g" else complex).tolist()
    return value.tolist()


def _from_pandas(value: Any) -> Any:
    """Not as a dict by label, since labels may repeat."""
    return value.to_dict("split") if value.ndim == 2 else {"index": value.index, "data": value.tolist()}


def _is_text(value: Any) -> bool:
    """Ids, addresses and the like have a `__str__` of their own. That of a container may leave things out."""
    has_own_text = any("__str__" in vars(kind) for kind in type(value).__mro__[:-1])
    return has_own_text and (isinstance(value, UserString) or not hasattr(value, "__len__"))


def _encodable(text: str) -> str:
    """File names can hold lone surrogates, which no provider's client will send."""
    return text.encode(errors="backslashreplace").decode()
