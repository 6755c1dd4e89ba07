import asyncio
import dataclasses
import functools
import json
import logging
import math
import subprocess
import sys
from typing import Annotated, Any, Literal, NamedTuple

import jsonschema
import postponed_hints
import pydantic
import pytest
from agentgpu import InvalidError, ToolError, tool
from agentgpu.tools import Context
from typing_extensions import Doc


def bind(function, context=None, /, **arguments):
    return tool(function)._bind(arguments, lambda: "key", context)


def call(function, context=None, /, **arguments):
    return function(**bind(function, context, **arguments))


def properties(function):
    return tool(function).schema.parameters["properties"]


def descriptions(function):
    return {name: one.get("description") for name, one in properties(function).items()}


def pay(euros: int, who: Context[dict], idempotency_key: str, note: str = "", **more):
    return euros, who, idempotency_key


def test_the_context_is_passed_as_it_is_and_nobody_else_sees_or_sets_it():
    customer, paying = {"name": "Sam"}, tool(pay)
    bound = bind(pay, customer, euros="3")
    assert bound["who"] is customer and paying._wants_context
    assert list(properties(pay)) == ["euros", "note"]
    assert paying._visible(bound) == paying._shown(bound) == {"euros": 3, "note": ""}
    with pytest.raises(ToolError, match="there is no who"):
        bind(pay, customer, euros=3, who={})


@pytest.mark.parametrize(
    "hint", [Context, Context["Unknown"], Context[int] | None, "Context[Unknown] | None"]
)
def test_a_context_is_known_however_it_is_written(hint):
    def whose(context: hint):
        return context

    assert properties(whose) == {} and call(whose, "north") == "north"


def test_a_parameter_that_is_only_named_context_is_the_models():
    def translate(context: str): ...

    assert bind(translate, "ours", context="theirs") == {"context": "theirs"}


def test_hints_that_the_model_never_sees_are_not_imported():
    hidden = functools.partial(postponed_hints.hidden, "db")
    assert call(hidden, "Sam", city="Oslo") == ["db", "Sam", "Oslo"]


def test_hints_that_the_model_sees_are_imported_though_only_checkers_would():
    assert call(postponed_hints.visible, days=["2030-01-02"], price="0.10") == (2030, "0.10")
    assert "Decimal" not in vars(postponed_hints)
    with pytest.raises(InvalidError, match="No module named 'not_installed'"):
        tool(postponed_hints.impossible)


class Range(pydantic.BaseModel):
    default: float = -math.inf


class Point(NamedTuple):
    x: float
    y: float


@pytest.mark.filterwarnings("error")
def test_defaults_and_bounds_that_json_lacks_are_left_out_of_the_schema():
    unset = object()

    def search(within: Range, most: float = pydantic.Field(math.inf, le=math.inf), after: Any = unset):
        return within.default, most

    schema = json.loads(json.dumps(tool(search).schema.parameters, allow_nan=False))
    assert schema["properties"]["most"] == {"title": "Most", "type": "number"}
    assert list(schema["$defs"]["Range"]["properties"]) == ["default"]
    assert call(search, within={}) == (-math.inf, math.inf)


def test_every_array_has_items_and_a_tuple_keeps_its_meaning():
    def draw(at: Point, labels: list[tuple[str, int]]):
        return at, labels

    schema = tool(draw).schema.parameters
    assert schema["properties"]["labels"]["items"]["items"] == {
        "anyOf": [{"type": "string"}, {"type": "integer"}]
    }
    assert "items" in schema["$defs"]["Point"]
    check = jsonschema.Draft202012Validator(schema).is_valid
    assert check({"at": [1, 2], "labels": [["a", 1]]}) and not check({"at": [1, 2], "labels": [[1, "a"]]})
    assert call(draw, at=[1, 2], labels=[["a", 1]]) == (Point(1, 2), [("a", 1)])


def test_a_field_describes_before_an_annotation_and_that_before_the_docstring():
    def find(
        a: Annotated[str, "words"],
        b: Annotated[int, "words", pydantic.Field(description="field")],
        c: Annotated[str, Doc("doc")] | None = None,
        d: int = pydantic.Field(1, description="field"),
        e: int = pydantic.Field(1, gt=0),
    ):
        """Finds.

        Args:
            a: docstring
            d: docstring
            e: docstring
        """

    assert descriptions(find) == {"a": "words", "b": "field", "c": "doc", "d": "field", "e": "docstring"}


GOOGLE = "Args:\n    city (str): Where,\n        in English.\n    days: How many.\n    context: Ours.\n\n"
NUMPY = "Parameters\n----------\ncity : str\n    Where,\n    in English.\ndays\n    How many.\n\n"
SPHINX = ":param city: Where,\n    in English.\n:type city: str\n:param int days: How many.\n"


@pytest.mark.parametrize(
    ("section", "rest"),
    [
        (GOOGLE, "Returns:\n    Degrees."),
        (GOOGLE, "Never guess."),
        (NUMPY, "Returns\n-------\nint\n    Degrees."),
        (NUMPY, ""),
        (SPHINX, ":returns: Degrees."),
    ],
)
def test_a_docstring_describes_the_arguments_and_keeps_the_rest(section, rest, caplog):
    def weather(city, days, context: Context[int], undocumented=0): ...

    caplog.set_level(logging.DEBUG)
    weather.__doc__ = f"The weather.\n\nIn Celsius.\n\n{section}{rest}"
    found = descriptions(weather)
    assert (" ".join(found["city"].split()), found["days"]) == ("Where, in English.", "How many.")
    assert tool(weather).schema.description == f"The weather.\n\nIn Celsius.\n\n{rest}".strip()
    assert "Where," in tool(weather, parameters={"type": "object"}).schema.description
    assert not caplog.records


@pytest.mark.parametrize("lines", ["any city will do", "town: Where.", "city: Where.\n    never abroad"])
def test_a_section_that_is_not_understood_stays_in_the_description(lines, caplog):
    def weather(city): ...

    caplog.set_level(logging.DEBUG)
    weather.__doc__ = f"The weather.\n\nArgs:\n    {lines}\n\nThanks."
    assert tool(weather).schema.description == weather.__doc__ and not caplog.records


def test_a_plain_tool_imports_no_heavy_library():
    code = """
import sys, agentgpu
from agentgpu._tools import results
def plain(a: int): "Note: it takes args."
agentgpu.tool(plain)
assert not {"griffe", "mcp", "numpy"} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", code], check=True)


@tool(name="transfer", needs_approval=lambda account: account == "main", timeout=7)
def move(account: str, euros: int):
    """Moves money.

    Args:
        euros: How much.
    """
    return account, euros


def logged(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        return "logged", function(*args, **kwargs)

    return wrapper


@pytest.mark.parametrize(
    ("wrapped", "result"),
    [
        (functools.partial(move, "main"), ("main", 3)),
        (functools.partial(move, account="main"), ("main", 3)),
        (functools.update_wrapper(functools.partial(move, "main"), move), ("main", 3)),
        (functools.partial(logged(move), "main"), ("logged", ("main", 3))),
        (logged(functools.partial(move, account="main")), ("logged", ("main", 3))),
    ],
)
def test_partials_and_wrappers_of_a_tool_keep_its_options(wrapped, result):
    made = tool(wrapped)
    assert (made.schema.name, made.schema.description) == ("transfer", "Moves money.")
    assert descriptions(made) == {"euros": "How much."}
    assert made._vars["timeout_ms"] == 7000 and tool(wrapped, timeout=1)._vars["timeout_ms"] == 1000
    assert made._approval_check({"euros": 3}, None) is True
    assert call(made, euros="3") == result


def test_a_partial_hides_what_it_fixes_from_a_given_schema_too():
    given = {"type": "object", "properties": {"account": {}, "euros": {}}, "required": ["account", "euros"]}
    shown = tool(functools.partial(tool(move, parameters=given), "main")).schema.parameters
    assert shown == {"type": "object", "properties": {"euros": {}}, "required": ["euros"]}


def test_objects_and_methods_keep_their_words_and_options():
    @dataclasses.dataclass
    class Till:
        limit: int

        @tool(needs_approval=lambda self, euros: euros > self.limit)
        def __call__(self, euros: int):
            """Pays."""

        @logged
        @tool(safe_to_repeat=True)
        def count(self):
            return self.limit

    @dataclasses.dataclass
    class Silent:
        def __call__(self): ...

    paying = tool(Till(5))
    assert (paying.schema.name, paying.schema.description, list(properties(paying))) == (
        "Till",
        "Pays.",
        ["euros"],
    )
    assert [paying._approval_check({"euros": euros}, None) for euros in (5, 6)] == [False, True]
    assert tool(Till(5).count)._vars["safe_to_repeat"] and call(Till(5).count) == ("logged", 5)
    assert tool(Silent()).schema.description == ""
    assert call(postponed_hints.Almanac(), day="2030-01-02") == 2030


def test_an_object_that_yields_is_refused():
    class Lines:
        def __call__(self):
            yield "one"

    with pytest.raises(InvalidError, match="is a generator"):
        tool(Lines())


@pytest.mark.parametrize(
    ("predicate", "given"),
    [
        (lambda: "nothing", "nothing"),
        (lambda note, *, euros: (euros, note), (3, "")),
        (lambda euros, /, context: (euros, context), (3, "Sam")),
        (lambda who: who, "Sam"),
        (lambda arguments: arguments, {"euros": 3, "note": ""}),
        (lambda context, arguments: (context, arguments["euros"]), ("Sam", 3)),
        (functools.partial(lambda euros, limit: (euros, limit), limit=9), (3, 9)),
    ],
)
def test_an_approval_predicate_gets_what_it_names(predicate, given):
    paying = tool(pay, needs_approval=predicate)
    assert paying._vars["needs_approval"] == 0 and not paying._approval_check_is_async
    assert paying._approval_check({"euros": 3, "note": ""}, "Sam") == given


def test_an_approval_predicate_may_be_async():
    async def is_large(euros):
        return euros > 100

    paying = tool(pay, needs_approval=is_large)
    assert paying._approval_check_is_async and asyncio.run(paying._approval_check({"euros": 101}, None))


@pytest.mark.parametrize(
    "predicate", [lambda euros, cents: 1, lambda a, b: 1, lambda **named: 1, lambda idempotency_key: 1]
)
def test_an_approval_predicate_that_cannot_be_called_is_refused_at_once(predicate):
    with pytest.raises(InvalidError, match="It may take any of euros, note, context"):
        tool(pay, needs_approval=predicate)


class Line(pydantic.BaseModel):
    item: str
    sizes: set[int] = set()
    parts: list["Line"] = []


@pytest.mark.parametrize(
    ("hint", "sent", "received"),
    [
        (list[Line], '[{"item": "[1]"}]', [Line(item="[1]")]),
        (list[Line], ['{"item": "a", "sizes": "[1]"}'], [Line(item="a", sizes={1})]),
        (Line, {"item": "{}", "parts": '[{"item": "b"}]'}, Line(item="{}", parts=[Line(item="b")])),
        (dict[str, list[int]] | None, '{"a": "[1]"}', {"a": [1]}),
        (list[int] | None, "null", None),
        (tuple[str, list[int]], '["[1]", "[1]"]', ("[1]", [1])),
        (Literal["all"] | list[int], "[1]", [1]),
        (str, "[1]", "[1]"),
        (str | None, "null", "null"),
        (list[int] | str, "[1]", "[1]"),
        (Any, "[1]", "[1]"),
    ],
)
def test_json_text_is_decoded_only_where_no_text_belongs(hint, sent, received):
    def order(value: hint, other: list[int]): ...

    assert bind(order, value=sent, other="[2]") == {"value": received, "other": [2]}


@pytest.mark.parametrize(
    ("sent", "words"),
    [("[1", "ids: .* valid array"), ("{}", "valid array"), ("[" * 5000, "valid array"), ('["a"]', "ids.0: ")],
    ids=["cut", "object", "deep", "wrong item"],
)
def test_text_that_is_not_the_right_json_is_explained(sent, words):
    def fetch(ids: list[int]): ...

    with pytest.raises(ToolError, match=words):
        bind(fetch, ids=sent)


def test_sets_are_found_in_the_hints_and_not_in_their_words():
    def order(lines: list[Line]): ...
    def plain(text: Annotated[str, "uniqueItems"]): ...

    assert tool(order, parameters={"type": "object"})._has_sets and not tool(plain)._has_sets
