import asyncio
import gc
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import pytest
from agentgpu import Agent, Ending, File, Image, Limits, Reply, Retry, Runtime, ToolCall
from agentgpu._tools.mcp.remote_tool import portable_name
from agentgpu.mcp import MCP
from mcp_server import PNG
from scripted import PATIENCE_S, Script, calls, outcomes, results, until

COMMAND = [sys.executable, str(Path(__file__).with_name("mcp_server.py"))]
PID = portable_name("process.id")
QUICK = Limits(backoff=0.001, attempts=2)


class Stdio:
    """The folder of a server, and how to reach it."""

    def __init__(self, folder):
        self.folder = folder
        self.address = {"command": COMMAND, "cwd": str(folder), "env": {"x-token": "given"}}

    def noted(self, name):
        path = self.folder / name
        return path.read_text().split() if path.exists() else []

    def restart(self):
        """That is the client's job."""

    def close(self):
        until(lambda: not any(map(is_alive, self.noted("pids"))))


class Http(Stdio):
    def __init__(self, folder, **headers):
        self.folder, self.process, self.port = folder, None, 0
        self.restart()
        self.address = {
            "url": f"http://127.0.0.1:{self.port}/mcp",
            "headers": {"x-token": "given", **headers},
        }

    def kill(self):
        if self.process:
            self.process.kill()
            self.process.wait()
            self.socket.close()
        # It keeps the port ours, and refuses connections until it listens.
        self.socket = socket.socket()
        self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        self.socket.bind(("127.0.0.1", self.port))
        self.port = self.socket.getsockname()[1]

    def restart(self):
        self.kill()
        self.socket.listen()
        descriptor = self.socket.fileno()
        self.process = subprocess.Popen([*COMMAND, str(descriptor)], pass_fds=[descriptor], cwd=self.folder)

    def close(self):
        self.kill()
        self.socket.close()


def is_alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


@pytest.fixture(params=[Stdio, Http])
def place(request, tmp_path):
    with closing(request.param(tmp_path)) as made:
        yield made


@pytest.fixture(scope="module")
def web(tmp_path_factory):
    with closing(Http(tmp_path_factory.mktemp("web"))) as made:
        yield made


@pytest.fixture(scope="module", params=["stdio", "http", "http with sessions"])
def shared(request, web, tmp_path_factory):
    address = Stdio(tmp_path_factory.mktemp("stdio")).address if request.param == "stdio" else web.address
    if "sessions" in request.param:
        address = address | {"headers": address["headers"] | {"x-sessions": "1"}}
    with pytest.MonkeyPatch.context() as patch, MCP(**address) as server:
        patch.setenv("OUR_SECRET", "hunter2")
        yield server


def run(runtime, server, *replies):
    return (
        Agent(Script(*replies, "done"), [server], limits=QUICK, runtime=runtime)
        .start("go")
        .result(PATIENCE_S)
    )


def call(runtime, server, tool_name, /, **arguments):
    result = run(runtime, server, calls(tool_name, **arguments))
    assert result.ok, result.reason
    return results(result.messages)[0]


def listed(server):
    return {one.schema.name: one for one in asyncio.run(server._list())}


def test_text_images_files_and_structured_content_reach_the_model(runtime, shared):
    assert call(runtime, shared, "add", numbers="[1, 2]").text == "103"
    picture, report = results(run(runtime, shared, calls("picture", "report")).messages)
    assert (picture.text, list(picture.attachments)) == ("A picture:", [Image(PNG)])
    assert (report.text, list(report.attachments)) == (
        'One row.\n{"rows":[1]}',
        [File(b"%PDF-1", name="a.pdf")],
    )


def test_a_failure_and_wrong_arguments_go_back_to_the_model(runtime, shared):
    refused, wrong = call(runtime, shared, "refuse"), call(runtime, shared, "add", numbers=["a"])
    assert (refused.outcome, refused.text) == ("failed", "Error: no such order")
    assert wrong.text == "Error: invalid arguments: numbers.0: 'a' is not of type 'integer'"


def test_the_server_gets_the_headers_or_variables_that_were_given_and_no_others(runtime, shared):
    assert [call(runtime, shared, "setting", name=name).text for name in ("x-token", "OUR_SECRET")] == [
        "given",
        "unset",
    ]


def test_one_connection_serves_several_loops_at_once_and_a_cancel_disturbs_no_other_call(runtime, shared):
    async def ten_runs():
        return await asyncio.gather(*(agent.arun("go") for _ in range(10)))

    pid, before = call(runtime, shared, PID).text, int(call(runtime, shared, "meet", count=0).text.split()[1])
    agent = Agent(Script(calls("meet", count=before + 32), "done"), [shared], runtime=runtime)
    cancelled, waiting = agent.start("go"), agent.start("go")
    until(lambda: call(runtime, shared, "meet", count=0).text == f"{pid} {before + 2}")
    cancelled.cancel()
    assert outcomes(cancelled.result(PATIENCE_S)) == ["cancelled"]
    with ThreadPoolExecutor(3) as threads:
        ended = [one for ten in threads.map(lambda _: asyncio.run(ten_runs()), range(3)) for one in ten]
    ended.append(waiting.result(PATIENCE_S))
    assert [results(one.messages)[0].text for one in ended] == [f"{pid} {before + 32}"] * 31


def test_a_server_that_dies_or_hangs_costs_one_call_which_is_not_sent_again(runtime, place, monkeypatch):
    def add(_):
        place.restart()
        return calls("add", numbers=[1])

    monkeypatch.setattr("agentgpu._tools.mcp.server._PROBE_S", 0.1)
    monkeypatch.setattr("mcp.client.stdio.PROCESS_TERMINATION_TIMEOUT", 0.1)
    monkeypatch.setattr("mcp.client.stdio.FORCE_KILL_TIMEOUT", 0.1)
    with MCP(**place.address, per_tool={"hang": {"timeout": 1}}) as server:
        died = run(runtime, server, calls("die"), add)
        hung = run(runtime, server, calls("hang"), add)
    assert outcomes(died) + outcomes(hung) == ["failed", "succeeded", "timed_out", "succeeded"]
    assert "may have taken effect" in results(died.messages)[0].text
    assert place.noted("calls") == ["die", "hang"]
    assert "was closed" in run(runtime, server).reason


def test_a_call_that_waits_for_a_connection_is_not_said_to_have_timed_out(runtime, web):
    def stall(_):
        web.process.send_signal(signal.SIGSTOP)
        return calls("add", numbers=[1])

    with MCP(**web.address, timeout=1, attempts=1) as server:
        try:
            result = run(runtime, server, stall, calls("add", numbers=[2]))
        finally:
            web.process.send_signal(signal.SIGCONT)
    assert outcomes(result) == ["timed_out", "failed"] and "not ready yet" in results(result.messages)[1].text


def test_a_server_that_is_down_fails_no_run_and_one_that_forgot_its_session_fails_no_call(runtime, tmp_path):
    def add(_):
        place.restart()
        return calls("add", numbers=[1])

    with closing(Http(tmp_path, **{"x-sessions": "1"})) as place, MCP(**place.address) as server:
        assert outcomes(run(runtime, server, add)) == ["succeeded"]
        place.kill()
        agent = Agent(Script(calls("die"), "done"), [server], limits=QUICK, runtime=runtime)
        *steps, result = agent.stream("go")
        assert result.ok and "did not reach" in results(result.messages)[0].text
        assert sum(isinstance(step, Retry) for step in steps) == 2
        with MCP(**place.address) as unknown:
            result = run(runtime, unknown)
        assert result.ending is Ending.FAILED and "did not list its tools" in result.reason
        assert result.error.retry


def test_a_refused_token_is_final_and_the_url_is_not_shown(runtime, web):
    with MCP(web.address["url"] + "?key=secret", headers={"x-status": "401"}) as server:
        result = run(runtime, server)
    assert "HTTP 401 Unauthorized" in result.reason and not result.error.retry
    assert "secret" not in result.reason + repr(server)


def test_a_command_that_is_no_server_fails_the_run(runtime):
    with MCP(command=["false"]) as server:
        assert "the MCP server 'false' did not list its tools" in run(runtime, server).reason


def test_a_change_in_the_tools_reaches_the_next_run_and_a_dropped_server_ends(runtime, tmp_path, monkeypatch):
    monkeypatch.setattr("agentgpu._tools.mcp.server._FRESH_LIST_S", PATIENCE_S)
    with closing(Stdio(tmp_path)) as place:
        server = MCP(**place.address)
        assert listed(server) == listed(server)
        assert outcomes(run(runtime, server, calls("change"), calls("refuse"))) == ["succeeded", "failed"]
        assert listed(server).keys() & {"novelty", "refuse"} == {"novelty"}
        del server
        until(lambda: gc.collect() is not None and not is_alive(place.noted("pids")[0]))


VICTIM = """
from agentgpu import Agent, Reply, Runtime, ToolCall
from agentgpu.mcp import MCP

server = MCP(**{address!r}, per_tool={{"refuse": {{"needs_approval": True}}}})
model = lambda _: Reply(tool_calls=[ToolCall("refuse"), ToolCall("hang")])
Agent(model, [server], name="user", runtime=Runtime("state")).run("go", key="k")
"""


def test_a_run_is_recovered_after_its_process_is_killed_and_the_tools_have_changed(place):
    code = VICTIM.format(address=place.address)
    with subprocess.Popen(
        [sys.executable, "-c", code], cwd=place.folder, stderr=subprocess.DEVNULL
    ) as victim:
        until(lambda: len(place.noted("pids")) == 2)
        victim.kill()
    (place.folder / "changed").touch()
    place.restart()
    until(lambda: not any(map(is_alive, place.noted("pids")[:2])))  # The hung server, and its own child.
    with Runtime(place.folder / "state") as runtime, MCP(**place.address) as server:
        agent = Agent(Script(None, calls("novelty"), "done"), [server], name="user", runtime=runtime)
        (recovered,) = agent.recover()
        until(runtime.approvals)[0].approve()
        result = recovered.result(PATIENCE_S)
    assert result.ok and outcomes(result) == ["failed", "unknown", "succeeded"]
    assert place.noted("calls") == ["hang"]


FORKER = """
import asyncio, gc, os, sys
from agentgpu.mcp import MCP

async def server_pid():
    return await next(one for one in await server._list() if one.schema.name == {name!r})()

server = MCP(**{address!r})
first = asyncio.run(server_pid())
if not os.fork():
    gc.collect()
    sys.exit(asyncio.run(server_pid()) == first)
assert os.wait()[1] == 0 and asyncio.run(server_pid()) == first
"""


def test_a_forked_child_has_its_own_connection_and_no_server_outlives_the_program(tmp_path):
    place = Stdio(tmp_path)
    code = FORKER.format(address=place.address, name=PID)
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, timeout=PATIENCE_S, check=False)
    assert (done.returncode, done.stderr) == (0, b"")
    assert list(map(is_alive, place.noted("pids"))) == [False, False]


def test_tools_are_chosen_named_and_given_options(web, caplog):
    per_tool = {"add": {"timeout": 1}, "process.id": {"name": "pid"}, "ad": {"needs_approval": True}}
    only = ["add", "process.id", "die", "hang"]
    with MCP(
        **web.address, prefix="web_", only=only, exclude=["die"], per_tool=per_tool, timeout=9
    ) as server:
        tools = listed(server)
    assert {name: one._vars["timeout_ms"] for name, one in tools.items()} == {
        "web_add": 1000,
        "pid": 9000,
        "web_hang": 9000,
    }
    assert tools["web_add"].schema.description == "Adds numbers."
    assert "has no tool 'ad'" in caplog.text


@pytest.mark.parametrize("typo", [{"exclude": ["dye"]}, {"per_tool": {"dye": {"needs_approval": True}}}])
def test_a_misspelled_guard_lets_no_tool_run_unasked(web, typo):
    with MCP(**web.address, **typo) as server:
        assert listed(server)["die"]._vars["needs_approval"]


@pytest.mark.parametrize(("options", "safe"), [({}, []), ({"trust_hints": True}, ["add"])])
def test_a_servers_hints_count_only_if_they_are_trusted(web, options, safe):
    with MCP(**web.address, **options) as server:
        assert [name for name, one in listed(server).items() if one._vars["safe_to_repeat"]] == safe


def test_an_approval_predicate_sees_the_servers_defaults_and_a_tool_that_it_does_not_fit_is_left_out(
    runtime, web, caplog
):
    with MCP(**web.address, needs_approval=lambda numbers, start: start > 50) as server:
        reply = Reply(
            tool_calls=[ToolCall("add", {"numbers": []}), ToolCall("add", {"numbers": [], "start": 1})]
        )
        agent = Agent(Script(reply, "done"), [server], approver=lambda _: False, runtime=runtime)
        assert outcomes(agent.run("go")) == ["denied", "succeeded"]
        assert list(listed(server)) == ["add"] and "'die' of <MCP" in caplog.text


def test_a_name_that_clashes_fails_the_run(runtime, web):
    def add(): ...

    with MCP(**web.address) as server:
        result = Agent(Script("done"), [add, server], runtime=runtime).run("go")
    assert result.ending is Ending.FAILED and "'add'" in result.reason
