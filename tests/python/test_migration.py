"""What an earlier release stored opens whole."""

import os
import shutil
from pathlib import Path

from agentgpu import Agent, Reply, Runtime, ToolCall, ToolResult, UserMessage, tool
from scripted import PATIENCE_S, Script, calls, echo, outcomes, until

FIXTURES = Path(__file__).with_name("fixtures")
HISTORY = (
    UserMessage("earlier"),
    Reply("", [ToolCall("echo", {"n": 1}, "a")]),
    ToolResult(ToolCall("echo", {"n": 1}, "a"), "1"),
)


def stored_agent(runtime):
    helper = Agent(Script(Reply("helped", output_tokens=7)), name="helper")
    first = Reply(
        "é", [ToolCall("helper", {"task": "a"}), ToolCall("echo", "{")], 3, 4, 0.5, extra={"a": [1]}
    )
    model = Script(None, first, calls("echo", n=2), "done")
    return Agent(model, [tool(echo, needs_approval=True), helper], name="stored", runtime=runtime)


def write_fixture(folder):
    with Runtime(folder) as runtime:
        for key in "ended", "waiting":
            run = stored_agent(runtime).start("go", key=key, history=HISTORY)
            until(runtime.approvals)
            run.send("by the way")
            if key == "ended":
                runtime.approvals()[0].deny("no")
                run.result()


def test_each_stored_format_opens_whole(tmp_path):
    """To add the fixture of a new format, set AGENTGPU_NEW_FIXTURE to its folder."""
    if new := os.environ.get("AGENTGPU_NEW_FIXTURE"):
        write_fixture(new)
    folders = sorted(FIXTURES.glob("format-*"))
    assert folders
    for folder in folders:
        with Runtime(shutil.copytree(folder, tmp_path / folder.name)) as runtime:
            agent = stored_agent(runtime)
            ended = agent.run("go", key="ended", history=HISTORY)
            (approval,) = runtime.approvals()
            assert (approval.key, approval.arguments) == ("waiting", {"n": 2}) and approval.deny("no")
            (run,) = agent.recover()
            assert run.result(PATIENCE_S).messages == ended.messages
            assert outcomes(ended) == ["succeeded", "succeeded", "failed", "denied"]
            assert ended.messages[4].extra == {"a": [1]} and ended.messages[-2] == UserMessage("by the way")
            assert (ended.ok, ended.usage.tokens, ended.usage.cost) == (True, 14, 0.5)
            assert run.result().usage == ended.usage
