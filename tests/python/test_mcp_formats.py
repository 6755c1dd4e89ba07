"""What needs no server: settings, names, schemas and content."""

import base64
import re
import socket
import sys

import pytest
from agentgpu import Image, InvalidError, ToolError
from agentgpu._tools.mcp.content import value_of
from agentgpu._tools.mcp.remote_tool import RemoteTool, portable_name
from agentgpu.mcp import MCP
from mcp import types

URL = "http://127.0.0.1/mcp"  # Nothing connects to it.


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({}, "takes a URL"),
        ({"url": URL, "command": ["true"]}, "takes a URL"),
        ({"url": URL, "env": {}}, "takes a URL"),
        ({"url": "npx server"}, "starts with http"),
        ({"url": ["npx"]}, "can't be used"),
        ({"url": URL, "headers": {"Authorization": None}}, "can't be used"),
        ({"url": URL, "headers": {"Authorization": "token\n"}}, "line break"),
        ({"command": "npx server"}, "a list of words"),
        ({"command": ["no-such-server"]}, "no program 'no-such-server'"),
        ({"command": ["true"], "env": {"PORT": 1}}, "values are str"),
        ({"command": ["true"], "cwd": __file__}, "must be a folder"),
        ({"url": URL, "prefix": "a."}, "the prefix"),
        ({"url": URL, "only": "add"}, "a list of tools' names"),
        ({"url": URL, "name": "files"}, "belongs in `per_tool`"),
        ({"url": URL, "retries": 1}, "no option 'retries'"),
        ({"url": URL, "per_tool": {"add": {"timeout": -1}}}, "timeout must be"),
        ({"url": URL, "per_tool": {"add": True}}, "a dict of options"),
        ({"url": URL, "per_tool": ["add"]}, "a dict of options"),
    ],
)
def test_wrong_settings_are_refused_at_once(settings, words):
    with pytest.raises(InvalidError, match=words):
        MCP(**settings)


def test_a_missing_library_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "agentgpu._tools.mcp", None)
    with pytest.raises(ImportError, match=r"agentgpu\[mcp\]"):
        MCP(URL)


def test_names_become_ones_that_providers_accept_and_stay_apart():
    names = [portable_name(name) for name in ("a_b", "a.b", "a/b", "", "é", "x" * 65, "x" * 66)]
    assert names[:2] == ["a_b", "a_b_" + names[1][-8:]] and len(set(names)) == len(names)
    assert all(re.fullmatch(r"[A-Za-z0-9_-]{1,64}", name) for name in names)


def bind(schema, /, **arguments):
    return RemoteTool(print, {"type": "object", **schema})._bind(arguments, str)


def test_any_name_is_the_servers_own_argument():
    arguments = {"self": 1, "idempotency_key": "theirs", "a-b": "[]"}
    assert bind({}, **arguments) == arguments


def test_arguments_are_checked_in_the_schemas_dialect():
    schema = {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "properties": {"pair": {"type": "array", "items": [{"$ref": "#/definitions/id"}]}},
        "definitions": {"id": {"type": "integer"}},
        "required": ["name"],
    }
    with pytest.raises(ToolError, match=r"pair\.0: 'a' is not of type 'integer'; 'name' is a required"):
        bind(schema, pair='["a"]')


@pytest.mark.parametrize("schema", [{"pattern": "^b$"}, {"type": "text"}, {"$ref": "#/properties/value"}])
def test_what_is_slow_or_faulty_in_a_schema_is_left_to_the_server(schema):
    assert bind({"properties": {"value": schema}}, value="a") == {"value": "a"}


def test_a_remote_reference_is_not_fetched():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        schema = {"$ref": f"http://127.0.0.1:{listener.getsockname()[1]}/schema"}
        assert bind({"properties": {"value": schema}}, value="a") == {"value": "a"}
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()


def text(words):
    return {"type": "text", "text": words}


def blob(data, **more):
    return {"type": "resource", "resource": {"uri": "a:b", "blob": base64.b64encode(data).decode(), **more}}


@pytest.mark.parametrize(
    ("content", "structured", "value"),
    [
        ([], None, ""),
        ([], {"a": "é"}, '{"a":"é"}'),
        ([], {"result": []}, '{"result":[]}'),
        ([text('{\n"a": 1}')], {"a": 1}, '{\n"a": 1}'),
        ([text("1"), text("2")], {"result": [1, 2]}, "1\n2"),
        ([text("Done.")], {"result": 5}, 'Done.\n{"result":5}'),
        ([{"type": "resource", "resource": {"uri": "a:b", "text": "words"}}], None, "a:b:\nwords"),
        ([{"type": "resource_link", "uri": "a:b", "name": "notes"}], None, "[notes](a:b)"),
        ([blob(b"words")], None, "a:b:\nwords"),
        ([blob(b"GIF89a")], None, [Image(b"GIF89a")]),
        ([blob(b"\xff", mimeType="a/zip")], None, "[a:b of type a/zip, which can't be shown]"),
        (
            [{"type": "image", "data": "a", "mimeType": "a/b"}],
            None,
            "[image of type a/b, which can't be shown]",
        ),
    ],
)
def test_content_is_carried_over_once(content, structured, value):
    assert value_of(types.CallToolResult(content=content, structured_content=structured)) == value
