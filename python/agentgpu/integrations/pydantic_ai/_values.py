"""What tools and output functions return, as JSON. It keeps its class wherever that can be done."""

import json
from functools import cache
from typing import Any

from pydantic import ConfigDict, TypeAdapter
from pydantic_ai.messages import ToolReturn, ToolReturnPart

from agentgpu._flows import classes, values
from agentgpu._storage.records import Record
from agentgpu.errors import InvalidError


def dump(what: str, value: Any) -> Record:
    """Plain JSON, an object that pydantic can validate, or a list or a dict of such objects of one class."""
    shape, kind = _class_in(value)
    record = values.dump(what, value, lambda: _hint(shape, kind))
    return (
        record | {"class": classes.path_of(kind), "shape": shape} if record.get("as") == "hinted" else record
    )


def load(record: Record) -> Any:
    if record.get("as") != "hinted":
        return values.load(record)
    if (kind := classes.find(object, record["class"], exactly=True)) is None:
        raise InvalidError(f"a stored value is a {record['class'][-1][1]}, and no such class is imported")
    return values.load(record, lambda: _hint(record["shape"], kind))


def dump_state(value: Any, hint: Any) -> Record:
    """By its declared type if it can. The text is the same in every process, as a set's order is not."""
    try:
        record = values.dump("", value, lambda: hint)
    except InvalidError:
        record = {"as": "model"}
    if record.get("as") == "model":
        record = dump("", value)
    if record.get("as") == "hinted":
        kind = _hint(record["shape"], _class_in(value)[1]) if "shape" in record else hint
        usual = values.adapter(kind).dump_python(value, by_alias=True, round_trip=True)
        record["text"] = json.dumps(_with_sorted_sets(json.loads(record["text"]), usual))
    return record


def load_state(record: Record, hint: Any) -> Any:
    return load(record) if "shape" in record else values.load(record, lambda: hint)


def dump_tool_result(value: Any) -> Record:
    """What has no such form comes back as it does in a stored history, which a model sees no differently."""
    if not isinstance(value, ToolReturn):
        try:
            return dump("", value)
        except InvalidError:
            pass
    whole = value if isinstance(value, ToolReturn) else ToolReturn(value)
    text = ToolReturnPart("", whole.return_value, "").model_response_str()
    returned = _tool_returns().dump_json(whole, by_alias=True).decode()
    return {"text": text, "returned": returned, "is_whole": whole is value}


def load_tool_result(record: Record) -> Any:
    if "returned" in record:
        whole = _tool_returns().validate_json(record["returned"])
        return whole if record["is_whole"] else whole.return_value
    try:
        return load(record)
    except ValueError:  # Its class has gone, or has changed.
        return values.load({"text": record["text"], "as": "json"})


def _class_in(value: Any) -> tuple[str, type]:
    shape = type(value).__name__ if type(value) in (list, dict) and value else ""
    kind = type(next(iter(value.values() if shape == "dict" else value)) if shape else value)
    return shape, kind


def _with_sorted_sets(dumped: Any, value: Any) -> Any:
    if isinstance(dumped, list) and isinstance(value, set | frozenset):
        return sorted(dumped, key=json.dumps)
    if isinstance(dumped, list) and isinstance(value, list | tuple) and len(dumped) == len(value):
        return list(map(_with_sorted_sets, dumped, value))
    if isinstance(dumped, dict) and isinstance(value, dict) and len(dumped) == len(value):
        return dict(zip(dumped, map(_with_sorted_sets, dumped.values(), value.values()), strict=True))
    return dumped


def _hint(shape: str, kind: Any) -> Any:
    return {"list": list[kind], "dict": dict[str, kind]}.get(shape, kind)


@cache
def _tool_returns() -> TypeAdapter[Any]:
    # A union takes a config, which a dataclass by itself does not.
    return TypeAdapter(ToolReturn | None, config=ConfigDict(ser_json_bytes="base64", val_json_bytes="base64"))
