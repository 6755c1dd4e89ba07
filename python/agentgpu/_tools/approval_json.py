"""A call's validated arguments as JSON, for an approver."""

from typing import Any

import pydantic
import pydantic_core


def as_json(value: Any) -> Any:
    """With the fields that a model excludes from its JSON, since the tool gets those too."""
    shown = pydantic_core.to_jsonable_python(value, fallback=lambda one: f"<{type(one).__name__}>")
    _add_excluded(value, shown)
    return shown


def _add_excluded(value: Any, shown: Any) -> None:
    if isinstance(value, pydantic.BaseModel) and isinstance(shown, dict):
        for name, field in type(value).model_fields.items():
            if field.exclude:
                shown[field.alias or name] = as_json(getattr(value, name))
            else:
                _add_excluded(getattr(value, name), shown.get(field.serialization_alias or name))
    elif isinstance(value, dict) and isinstance(shown, dict):
        for one, its_json in zip(value.values(), shown.values(), strict=False):
            _add_excluded(one, its_json)
    elif isinstance(value, list | tuple) and isinstance(shown, list):
        for one, its_json in zip(value, shown, strict=False):
            _add_excluded(one, its_json)
