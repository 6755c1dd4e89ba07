"""A Griffe extension for the manual's Python reference. It keeps private details out of the signatures."""

from typing import Any

import griffe

# Users get these from the package, and never construct them.
MADE_BY_THE_PACKAGE = {"Approval", "Chat", "Run"}


class PublicSignatures(griffe.Extension):
    def on_class(self, *, cls: griffe.Class, **_: Any) -> None:
        if cls.name in MADE_BY_THE_PACKAGE:
            cls.members.pop("__init__", None)
        if isinstance(constructor := cls.members.get("__init__"), griffe.Function):
            public = (one for one in constructor.parameters if not one.name.startswith("_"))
            constructor.parameters = griffe.Parameters(*public)

    def on_attribute(self, *, attr: griffe.Attribute, **_: Any) -> None:
        # An assignment in __init__ is no default, and a dataclass's signature shows what field() holds.
        if attr.labels == {"instance-attribute"} or str(attr.value).startswith("field("):
            attr.value = None
