"""Evaluates type hints one at a time, so that those a model never sees need not be importable."""

import ast
import inspect
import sys
import typing
from collections.abc import Iterator
from types import SimpleNamespace, UnionType
from typing import Annotated, Any, ForwardRef, TypeAlias, TypeVar

_T = TypeVar("_T")
_CONTEXT_MARK = object()

Context: TypeAlias = Annotated[_T, _CONTEXT_MARK]
"""A tool's parameter of type `Context[Customer]` gets the run's context, and the model doesn't see it."""


class Namespace:
    """A module's names, and on demand those that it imports under `if TYPE_CHECKING:`."""

    def __init__(self, global_names: dict[str, Any]) -> None:
        self._globals = global_names
        self._imported: dict[str, Any] = {}

    def evaluate(self, hint: Any) -> Any:
        """In a `Context[T]`, the `T` is left out."""
        if self._names_context(hint):
            return Annotated[Any, _CONTEXT_MARK]
        holder = SimpleNamespace(__annotations__={"hint": hint})
        while True:
            try:
                return typing.get_type_hints(holder, self._globals, self._imported, True)["hint"]
            except NameError as error:
                if error.name in self._imported or not self._import(error.name or ""):
                    raise

    def _names_context(self, hint: Any) -> bool:
        text = hint.__forward_arg__ if isinstance(hint, ForwardRef) else hint
        if not isinstance(text, str):
            return is_context(hint)
        tree = ast.parse(text.strip(), mode="eval")
        if isinstance(tree.body, ast.Constant):
            return self._names_context(tree.body.value)
        generics = (ast.unparse(node.value) for node in ast.walk(tree) if isinstance(node, ast.Subscript))
        return any(is_context(self.evaluate(generic)) for generic in generics)

    def _import(self, name: str) -> bool:
        for statement in self._statements_for_checkers():
            if isinstance(statement, ast.Import | ast.ImportFrom):
                # The statement's other names may be the reason why it is for checkers only.
                statement.names = [
                    one for one in statement.names if (one.asname or one.name.partition(".")[0]) == name
                ]
                if statement.names:
                    exec(ast.unparse(statement), dict(self._globals), self._imported)
        return name in self._imported

    def _statements_for_checkers(self) -> Iterator[ast.AST]:
        try:
            tree = ast.parse(inspect.getsource(sys.modules[self._globals["__name__"]]))
        except (KeyError, OSError, TypeError):  # It has no source.
            return
        for block in tree.body:
            if isinstance(block, ast.If) and ast.unparse(block.test).endswith("TYPE_CHECKING"):
                yield from block.body


def is_context(hint: Any) -> bool:
    hint = getattr(hint, "__value__", hint)  # That of a `type` statement.
    return any(note is _CONTEXT_MARK for note in _notes(hint))


def description(hint: Any) -> str | None:
    """The words in `Annotated[int, "words"]` or `Annotated[int, Doc("words")]`."""
    notes = (getattr(note, "documentation", note) for note in reversed(_notes(hint)))
    return next((note for note in notes if isinstance(note, str)), None)


def _notes(hint: Any) -> list[Any]:
    origin = typing.get_origin(hint)
    if origin is Annotated:
        return [*_notes(hint.__origin__), *hint.__metadata__]
    if origin in (typing.Union, UnionType):
        return [note for one in typing.get_args(hint) for note in _notes(one)]
    return []
