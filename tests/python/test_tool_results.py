import array
import collections
import dataclasses
import datetime
import fractions
import json
import math
import sqlite3
import threading
import types
from contextlib import closing
from pathlib import Path

import numpy as np
import pydantic
import pytest
from agentgpu import File, Image
from agentgpu._tools.results import encode

PNG = Image(b"\x89PNG\r\n\x1a\n")
NOTES = File(b"hello", name="notes.txt")


class Reading(pydantic.BaseModel, arbitrary_types_allowed=True):
    values: np.ndarray | Image


@dataclasses.dataclass
class Page:
    shot: Image
    score: float


def row():
    with closing(sqlite3.connect(":memory:")) as database:
        database.row_factory = sqlite3.Row
        return database.execute("SELECT 1 AS id").fetchone()


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (np.arange(2000), list(range(2000))),
        (np.array([[1234567.891], [0.5]]), [[1234567.891], [0.5]]),
        ({"has": np.bool_(False), np.int64(1): np.int64(3)}, {"has": False, "1": 3}),
        (np.array([1.5], np.longdouble), [1.5]),
        (np.array(["2030-01-02"], "datetime64[ns]"), ["2030-01-02T00:00:00.000000000"]),
        (np.array([(1, "a")], [("id", int), ("name", "U1")]), {"id": [1], "name": ["a"]}),
        (np.ma.array([1, 2], mask=[0, 1]), [1, None]),
        (Reading(values=np.arange(2)), {"values": [0, 1]}),
        ([math.nan, np.float32("inf"), np.array([-math.inf])], ["NaN", "Infinity", ["-Infinity"]]),
        (
            [range(2), collections.deque([1]), {"a": 1}.values(), array.array("i", [1])],
            [[0, 1], [1], [1], [1]],
        ),
        ([row(), types.MappingProxyType({"id": 1}), types.SimpleNamespace(id=1)], [{"id": 1}] * 3),
        ([Path("a"), datetime.date(2030, 1, 2), b"hi", {1}, None], ["a", "2030-01-02", "aGk=", [1], None]),
        ([fractions.Fraction(1, 3), OSError("gone"), collections.UserString("ab")], ["1/3", "gone", "ab"]),
    ],
)
def test_a_result_is_whole_and_valid_json(value, expected):
    text, attachments = encode(value)
    assert json.loads(text, parse_constant=pytest.fail) == expected and not attachments


def test_a_table_keeps_rows_whose_labels_repeat():
    pandas = pytest.importorskip("pandas")
    table = pandas.DataFrame({"a": range(100)}, index=[0] * 100)
    assert json.loads(encode(table)[0])["data"] == [[n] for n in range(100)]
    assert json.loads(encode(table["a"])[0]) == {"index": [0] * 100, "data": list(range(100))}


def test_a_text_is_not_quoted():
    assert encode('a "b"') == ('a "b"', ())
    assert encode("caf\udce9")[0] == "caf\\udce9"
    assert encode(OSError("gone"))[0] == "gone"


class Shortened:
    def __len__(self):
        return 1000

    def __str__(self):
        return "[0, 1, ...]"


@pytest.mark.parametrize("value", [object(), threading.Event(), Shortened(), print])
def test_a_value_with_no_json_form_is_refused_by_name(value):
    with pytest.raises(Exception, match=f"a {type(value).__name__} has no JSON form"):
        encode({"deep": [value]})


@pytest.mark.parametrize(
    ("value", "text", "attachments"),
    [
        (PNG, "", [PNG]),
        (["The page:", PNG, "Its notes:", NOTES], "The page:\nIts notes:", [PNG, NOTES]),
        ([1, PNG, NOTES], '[1,"[attached image 1]","[attached file 2: notes.txt]"]', [PNG, NOTES]),
        ({"a": PNG, "b": [PNG]}, '{"a":"[attached image 1]","b":["[attached image 1]"]}', [PNG]),
        (Page(PNG, 1), '{"shot":"[attached image 1]","score":1}', [PNG]),
        (Reading(values=PNG), '{"values":"[attached image 1]"}', [PNG]),
    ],
)
def test_attachments_are_found_wherever_they_are(value, text, attachments):
    assert encode(value) == (text, attachments)
