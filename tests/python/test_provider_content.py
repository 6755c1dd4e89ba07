"""Typed output and attachments, as each API gets them."""

import base64
import json
from typing import Annotated, Any, Literal

import jsonschema
import pytest
from agentgpu._spend import Spend
from agentgpu.attachments import File, Image
from agentgpu.messages import Reply, ToolCall, ToolResult, UserMessage
from agentgpu.models._output import strict
from provider_server import HELLO, ask, failure, hosted, metered
from provider_wires import ChatCompletions, Messages, Responses
from pydantic import BaseModel, Field, create_model

ASKED = "It must match this JSON Schema"
PNG, PDF = Image(b"\x89PNG\r\n\x1a\n..."), File(b"%PDF-1.7", name="a.pdf")
ZIP = File(b"PK", name="a.zip", media_type="application/zip")
ONE, TWO = ToolCall("add", {}, "one"), ToolCall("add", {}, "two")


class Cat(BaseModel):
    kind: Literal["cat"]


class Dog(BaseModel):
    kind: Literal["dog"]


class Home(BaseModel):
    title: str = Field("Home", max_length=9)
    pet: Annotated[Cat | Dog, Field(discriminator="kind")]
    first: Cat = Field(description="The first.")


class Tree(BaseModel):
    branches: list["Tree"]


HOME = Home.model_json_schema()


def schema_with(kind):
    return create_model("Answer", value=kind).model_json_schema()


def test_a_strict_schema_is_closed_and_keeps_what_it_cannot_enforce_in_words():
    made = strict(HOME)
    assert (made["required"], made["additionalProperties"]) == (["title", "pet", "first"], False)
    assert made["$defs"]["Cat"]["additionalProperties"] is False
    cat, dog = {"$ref": "#/$defs/Cat"}, {"$ref": "#/$defs/Dog"}
    assert made["properties"] == {
        "title": {"type": "string", "title": "Title", "description": '{"default": "Home", "maxLength": 9}'},
        "pet": {"anyOf": [cat, dog], "title": "Pet"},
        "first": {"anyOf": [cat], "description": "The first."},
    }
    jsonschema.validate({"title": "Den", "pet": {"kind": "dog"}, "first": {"kind": "cat"}}, made)
    assert Home.model_json_schema() == HOME


def test_a_recursive_schema_has_an_object_at_its_root():
    made = strict(Tree.model_json_schema())
    assert made["type"] == "object"
    jsonschema.validate({"branches": [{"branches": []}]}, made)


@pytest.mark.parametrize("kind", [Any, dict, dict[str, int], list, tuple[int, str], list[dict] | None])
def test_a_schema_that_allows_anything_somewhere_has_no_strict_form(kind):
    assert strict(schema_with(kind)) is None


def test_the_providers_own_service_enforces_the_schema_beside_the_tools(wire):
    model, sent = hosted(wire, wire.reply("{}"))
    ask(model, output=HOME)
    assert wire.output_format(sent[0])["schema"] == strict(HOME) and ASKED not in json.dumps(sent[0])
    assert wire is Messages or wire.output_format(sent[0])["strict"]


def test_a_schema_with_no_strict_form_still_reaches_the_model(wire):
    model, sent = hosted(wire, wire.reply("{}"))
    ask(model, output=(schema := schema_with(dict[str, int])))
    if wire is Messages:
        assert wire.output_format(sent[0]) is None and sent[0]["system"].endswith(json.dumps(schema))
    else:
        assert wire.output_format(sent[0]).items() >= {"schema": schema, "strict": False}.items()


def test_another_server_is_told_the_schema_and_enforces_it_only_without_tools(wire, wire_server):
    model = wire_server.model(wire.reply("{}"), wire.reply("{}"))
    ask(model, output=HOME)
    ask(model, output=HOME, tools=())
    with_tools, without = (received.body for received in wire_server.received)
    assert wire.output_format(with_tools) is None and wire.output_format(without)["schema"] == strict(HOME)
    assert ASKED in json.dumps(with_tools) and ASKED in json.dumps(without)


def test_a_rejected_schema_moves_to_the_instructions_for_good(wire):
    model, sent = hosted(wire, wire.error(400, "too complex"), wire.reply("{}"), wire.reply("{}"))
    with metered() as account:
        assert [ask(model, output=HOME).text for _ in range(2)] == ["{}", "{}"]
    assert [bool(wire.output_format(body)) for body in sent] == [True, False, False]
    assert ASKED in json.dumps(sent[2]) and account.spends[0] == Spend()


def test_another_bad_request_is_not_blamed_on_the_schema(wire):
    model, sent = hosted(wire, wire.error(400, "too long"), wire.error(400, "too long"), wire.reply("{}"))
    assert not failure(model, output=HOME).retry
    ask(model, output=HOME)
    assert wire.output_format(sent[2])


@pytest.mark.parametrize(
    ("wire", "option", "value"),
    [(Responses, "text", {"verbosity": "low"}), (Messages, "output_config", {"effort": "low"})],
)
def test_the_format_joins_the_options_beside_it(wire, option, value):
    model, sent = hosted(wire, wire.reply("{}"), **{option: value})
    ask(model, output=HOME)
    assert sent[0][option].keys() == {*value, "format"}


def parts(wire, *things):
    def part(thing):
        if isinstance(thing, str):
            return {"type": "input_text" if wire is Responses else "text", "text": thing}
        data = base64.b64encode(thing.data).decode()
        url = f"data:{thing.media_type};base64,{data}"
        source = {"type": "base64", "media_type": thing.media_type, "data": data}
        file = {"filename": "a.pdf", "file_data": url}
        return {
            (ChatCompletions, PNG): {"type": "image_url", "image_url": {"url": url}},
            (ChatCompletions, PDF): {"type": "file", "file": file},
            (Responses, PNG): {"type": "input_image", "image_url": url, "detail": "auto"},
            (Responses, PDF): {"type": "input_file"} | file,
            (Messages, PNG): {"type": "image", "source": source},
            (Messages, PDF): {"type": "document", "source": source, "title": "a.pdf"},
        }[wire, thing]

    return [*map(part, things)]


def test_user_messages_merge_in_order_with_their_attachments(wire, wire_server):
    ask(wire_server.model(wire.reply("hi")), UserMessage("", [PNG]), UserMessage("and", [PDF, PNG]), HELLO)
    assert wire_server.last[wire.history][-1]["content"] == parts(wire, PNG, "and", PDF, PNG, "hello")


def test_attachments_in_results(wire, wire_server):
    results = ToolResult(ONE, "", attachments=[PNG]), ToolResult(TWO, "read", attachments=[PDF])
    ask(wire_server.model(wire.reply("hi")), HELLO, Reply("", [ONE, TWO]), *results)
    if wire is ChatCompletions:
        assert wire.results(wire_server.last) == ["The result is in the next message.", "read"]
        shown = parts(wire, "From the tool call one:", PNG, "From the tool call two:", PDF)
        assert wire_server.last["messages"][-1] == {"role": "user", "content": shown}
    else:
        assert wire.results(wire_server.last) == [parts(wire, PNG), parts(wire, "read", PDF)]


def test_a_text_file_is_sent_as_text(wire, wire_server):
    files = File("é,1".encode(), name="a.csv"), File(b"{}", name="a.json")
    ask(wire_server.model(wire.reply("hi")), UserMessage("Read.", files))
    text = "Read.\n\n<file name='a.csv'>\né,1\n</file>\n\n<file name='a.json'>\n{}\n</file>"
    assert wire_server.last[wire.history][-1]["content"] in (text, parts(wire, text))


def test_a_file_that_the_api_cannot_take_fails_a_prompt_before_it_is_sent(wire_server):
    with metered() as account:
        error = failure(wire_server.model(), UserMessage("Read.", [ZIP]))
    assert not error.retry and "no file of type application/zip, as 'a.zip' is" in str(error)
    assert not wire_server.received and not account.estimates


def test_in_a_result_or_an_earlier_prompt_such_a_file_becomes_a_note(wire, wire_server):
    history = UserMessage("Read.", [ZIP]), HELLO, Reply("", [ONE]), ToolResult(ONE, "", attachments=[ZIP])
    ask(wire_server.model(wire.reply("hi")), *history)
    note = "[The file 'a.zip' can't be shown, because its type is application/zip.]"
    assert wire.results(wire_server.last) == [note] and json.dumps(wire_server.last).count(note) == 2
