"""Going on with a run that has ended. A retry is a further turn without a prompt, as a chat has them."""

from agentgpu._runs import opening, rows, sessions
from agentgpu._runs.plan import RunOptions
from agentgpu._runs.scope import Scope
from agentgpu._storage import records, requests, transcripts
from agentgpu._storage.records import Record
from agentgpu._storage.transcript import Transcript
from agentgpu.errors import InvalidError, RunError
from agentgpu.messages import Reply
from agentgpu.result import Ending

_OPTIONS = (*RunOptions.__annotations__, "own_limits")


async def retry_run(scope: Scope, changes: Record) -> None:
    """The store picks who adds the retry's first record. From then on it is like any run under way."""
    key = scope.key
    seen = await sessions.inspect(scope)
    stored = await opening.read_all(scope)
    if records.START not in stored:
        raise opening.no_run(key, seen)
    transcript = transcripts.load(key, stored)
    if is_due(transcript):
        agents_plan = scope.plan
        prepare(scope, transcript, changes)
        _check_limits(scope, transcript)
        record = opening.turn_record(scope, transcript, transcript.retry_record())
        scope.set_plan(agents_plan)  # Another process's record may win.
        if seen.inspection is not None:
            await sessions.close(scope, seen.run)
        name, anchor = records.turn_name(transcript.turn + 1), transcript.anchor[0]
        rows.touch(scope)
        await scope.ask((requests.ADD, key, name, records.encode(record), 0))
        if not await scope.read(key, anchor):  # It has just been forgotten, and its context must not stay.
            scope.put(key, name, records.encode({"after": None}))
    await opening.run_once(scope, None)


def is_due(transcript: Transcript) -> bool:
    return not transcript.is_under_way and transcript.before.get("ending", Ending.DONE) != Ending.DONE


def prepare(scope: Scope, transcript: Transcript, changes: Record) -> None:
    """Gives the scope the options that the last turn had, with these changes to its limits."""
    last, begun = transcript.messages[-1], transcript.begun
    opening.check_agent(scope, begun, None)
    if not scope.plan.is_flow and isinstance(last, Reply) and last.stop != "paused":
        raise RunError(
            f"the run {scope.key!r} can't go on, since it ends with the model's reply: "
            f"{transcript.before['reason']}. Its messages can be the `history` of a new one"
        )
    options = {name: begun[name] for name in _OPTIONS if name in begun}
    if changes:
        options["limits"] = options.get("limits", {}) | changes
    try:
        plan = scope.plan.with_output_of(options).as_begun(options)
    except InvalidError as error:
        raise RunError(f"this agent can't go on with the run {scope.key!r}: {error}") from None
    plan.options = options
    scope.set_plan(plan)


def _check_limits(scope: Scope, transcript: Transcript) -> None:
    end, limits = transcript.before, scope.plan.loop_vars
    is_reached = {
        Ending.OUT_OF_STEPS: end["steps"] >= limits["max_steps"],
        Ending.OUT_OF_TOOL_CALLS: end["tool_calls"] + end.get("asked", 1) > limits["max_tool_calls"],
        Ending.OUT_OF_TOKENS: end["tokens"] >= limits["max_tokens"],
        Ending.OUT_OF_COST: end["cost"] >= limits["max_cost"],
    }
    if is_reached.get(end["ending"]):
        raise RunError(f"the run {scope.key!r} can't go on: {end['reason']}. Give the retry higher `limits`")
