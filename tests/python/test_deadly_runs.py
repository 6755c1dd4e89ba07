"""A run that kills whichever process carries it out must end, and not kill every worker for ever."""

import os
import signal

import pytest
from agentgpu import Agent, Ending, Limits, Runtime
from scripted import PATIENCE_S, Script, calls, echo, results, sessions, until

DEATHS = 6


def die(*_):
    os.kill(os.getpid(), signal.SIGKILL)


def work(folder, deadly):
    parts = {"model": Script(calls("echo"), "done")} | {deadly: die}
    agent = Agent(tools=[echo], name="a", limits=Limits(backoff=0.001), runtime=Runtime(folder), **parts)
    agent.run("go", key="k")


@pytest.mark.parametrize("deadly", ["model", "before_model", "before_tool"])
def test_a_run_that_kills_its_process_is_given_up(tmp_path, processes, deadly):
    with Runtime(tmp_path) as runtime:
        for expected in [-signal.SIGKILL] * DEATHS + [0]:
            process = processes.Process(target=work, args=[tmp_path, deadly])
            process.start()
            process.join(PATIENCE_S)
            assert process.exitcode == expected
            until(lambda: not any(one.owned for one in sessions(runtime, "tool_loop")))
        run = runtime.get("k")
        cause = f"its process stopped during the call, {DEATHS} times in a row"
        if deadly == "before_tool":
            assert run.ending is Ending.DONE and cause in results(run.messages)[0].text
        else:
            assert run.ending is Ending.FAILED and cause in run.reason
            assert Agent(Script("mended"), [echo], name="a", runtime=runtime).retry("k").text == "mended"
