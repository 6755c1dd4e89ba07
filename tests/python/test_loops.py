"""A run is in a loop if its tool calls repeat, and their results do too."""

import asyncio
import itertools

import pytest
from agentgpu import Agent, Ending, Image, Reply, Runtime, ToolCall, tool
from scripted import PATIENCE_S, PNG, Script, calls, until


def following(pattern, steps=40):
    replies = itertools.islice(itertools.cycle(pattern), steps)
    return Script(*(calls("do", what=what) for what in replies), "done")


@tool(name="do")
def same(what: str):
    return "the same"


@pytest.mark.parametrize(("length", "steps"), [(1, 4), (2, 5), *((n, 2 * n + 2) for n in range(3, 9))])
def test_a_cycle_with_the_same_results_is_stopped(runtime, length, steps):
    async def do(what: str):
        raise ValueError("it failed again")

    result = Agent(following("abcdefgh"[:length]), [do], runtime=runtime).run("go")
    assert (result.ending, result.usage.steps) == (Ending.LOOPING, steps)


@pytest.mark.parametrize("length", range(1, 9))
@pytest.mark.parametrize("news", [str, lambda page: Image(PNG + bytes([page]))])
def test_a_cycle_in_which_one_result_is_new_each_time_goes_on(runtime, length, news):
    async def do(what: str):
        return news(next(pages)) if what == "a" else "the same"

    pages = itertools.count()
    assert Agent(following("abcdefgh"[:length]), [do], runtime=runtime).run("go").ok


def test_reading_the_same_files_again_between_new_steps_is_no_loop(runtime):
    pattern = [what for edit in range(6) for what in ("a", "b", "c", "d", f"edit {edit}")]
    assert Agent(following(pattern, 30), [same], runtime=runtime).run("go").ok


def test_paging_that_runs_dry_is_stopped(runtime):
    async def do(what: str):
        return min(next(pages), 10)

    pages = itertools.count()
    result = Agent(following("a"), [do], runtime=runtime).run("go")
    assert (result.ending, result.usage.steps) == (Ending.LOOPING, 15)


def test_the_order_of_calls_and_arguments_makes_no_difference(runtime):
    async def do(a: int, b: int):
        return a + b

    first = [ToolCall("do", {"a": 1, "b": 2}), ToolCall("do", {"a": 3, "b": 4})]
    second = [ToolCall("do", {"b": 4, "a": 3}), ToolCall("do", {"b": 2, "a": 1})]
    model = Script(lambda step: Reply(tool_calls=second if step % 2 else first))
    assert Agent(model, [do], runtime=runtime).run("go").usage.steps == 4


@pytest.mark.parametrize("crash_step", [3, 7, 9])
def test_a_crash_makes_it_no_later(tmp_path, crash_step):
    async def model(request):
        if len(request.messages) // 2 == crash_step and runtime is first:
            has_stopped.append(True)
            await asyncio.Event().wait()
        return await script(request)

    script, has_stopped = following("abcd"), []
    with Runtime(tmp_path) as first:
        runtime = first
        Agent(model, [same], runtime=runtime).start("go")
        until(lambda: has_stopped)
    with Runtime(tmp_path) as runtime:
        (run,) = Agent(model, [same], runtime=runtime).recover()
        assert (run.result(PATIENCE_S).ending, run.result().usage.steps) == (Ending.LOOPING, 10)
