"""The values, exceptions and arguments of a flow's steps."""

import datetime
import enum
import threading
import uuid
from dataclasses import dataclass

import pydantic
import pytest
from agentgpu import (
    InvalidError,
    step,
)
from flow_support import Order, output, run


class Color(enum.StrEnum):
    RED = "red"


@dataclass
class Line:
    color: Color


@pytest.mark.parametrize(
    ("value", "hint"),
    [
        (Order(no=1, day=datetime.date(2026, 1, 2)), Order),
        (Order(no=1), None),
        ([Line(Color.RED)], list[Line]),
        (Color.RED, Color),
        ({1: (2, 3)}, dict[int, tuple[int, int]]),
        (b"\xff\0", bytes),
        ({"a"}, set[str]),
        (None, str),
        ("\ud800", None),
        ({"a": [1.0, float("inf"), True, 2**70]}, None),
    ],
    ids=ascii,
)
def test_a_value_comes_back_as_it_was(durable, value, hint):
    def give():
        return value

    async def passing(given):
        assert given == value and type(given) is type(value)
        return await step(give)

    if hint is not None:
        give.__annotations__ = {"return": hint}
        passing.__annotations__ = {"given": hint, "return": hint}
    for _ in "from the run", "from the store":
        returned = output(run(durable, passing, value, key="k"))
        assert returned == value and type(returned) is type(value)


@pytest.mark.parametrize(
    "value", [{1: 2}, Color.RED, object(), {"at": datetime.date.min}, iter([1])], ids=type
)
def test_a_value_that_json_would_change_is_refused(runtime, value):
    def give() -> dict[str, object]:
        return value

    async def passing(given=None):
        return value if given else await step(give)

    assert "the step 'give' has run, but its result can't be stored" in run(runtime, passing).reason
    assert "the flow's result can't be stored" in run(runtime, passing, True).reason
    with pytest.raises(InvalidError, match="the argument 'given' can't be stored"):
        run(runtime, passing, value)


class DeclinedError(ValueError):
    def __init__(self, card, *, response):
        super().__init__(f"{card} was declined")
        self.card, self.response = card, response

    def __str__(self):
        return f"{self.args[0]} by {self.response.name}"


def invalid_order():
    try:
        Order(no="x")
    except pydantic.ValidationError as error:
        return error


@pytest.mark.parametrize(
    ("error", "field"),
    [
        (KeyError("k"), "args"),
        (FileNotFoundError(2, "No such file", "a.txt"), "filename"),
        (DeclinedError("visa", response=threading.current_thread()), "card"),
        (ExceptionGroup("two", [KeyError(1), OSError()]), "message"),
        (UnicodeDecodeError("utf-8", b"\xff", 0, 1, "bad"), "__class__"),
        (invalid_order(), "title"),
    ],
    ids=lambda one: type(one).__name__,
)
def test_an_exception_keeps_its_type(runtime, error, field):
    def fail():
        raise error

    async def catching():
        with pytest.raises(type(error)) as caught:
            await step(fail)
        assert caught.value is not error and caught.value.__cause__ is error
        assert getattr(caught.value, field) == getattr(error, field)
        assert str(caught.value).splitlines()[0] == str(error).splitlines()[0]

    output(run(runtime, catching))


def test_arguments_that_are_no_json_only_name_a_step(runtime):
    circle, deep = [], []
    circle.append(circle)
    for _ in range(400):
        deep = [deep]

    def take(*_):
        pass

    async def odd():
        numbers = iter([1, 2])
        for given in (
            circle,
            deep,
            {1: 2, "a": {3}},
            {(1, 2): 3},
            10**5000,
            float("nan"),
            b"\xff",
            "\ud800",
            numbers,
        ):
            await step(take, given)
        return list(numbers)

    assert output(run(runtime, odd)) == [1, 2]


def test_ids_and_clocks_are_steps_and_the_order_of_a_dict_is_no_other_argument(runtime):
    def stamp(_):
        return [type(step(one)).__name__ for one in (uuid.uuid4, datetime.datetime.now)]

    for given in {"a": 1, "b": 2}, {"b": 2, "a": 1}:
        assert output(run(runtime, stamp, given, key="stamp")) == ["UUID", "datetime"]
