"""A run that is not done, as the exception that Pydantic AI's users catch."""

from pydantic_ai.exceptions import AgentRunError, RunCancelled, UsageLimitExceeded

from agentgpu.result import Ending, Result


class LimitError(UsageLimitExceeded):
    """The run has reached one of its `Limits`, or a shared budget, or was in a loop."""

    result: Result
    """Its `ending` says which."""


class CancelledRunError(RunCancelled):
    """The run was cancelled, as by `Runtime.cancel`."""

    result: Result
    """What it had done and used."""


class FailedRunError(AgentRunError):
    """The run has failed, and its exception is not at hand: it was raised earlier, or in another process."""

    result: Result
    """Its `reason` names the exception."""


def error_of(result: Result, raised: BaseException | None) -> BaseException:
    """`raised` is what the framework has raised in this process."""
    assert not result.ok
    error: LimitError | CancelledRunError | FailedRunError
    if result.ending is Ending.FAILED:
        if isinstance(raised, Exception):
            return raised
        error = FailedRunError(result.reason)
    elif result.ending is Ending.CANCELLED:
        error = CancelledRunError(result.reason)
    else:
        error = LimitError(result.reason)
    error.result = result
    return error
