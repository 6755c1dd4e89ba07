"""A run's ending and a step's failure, as the exceptions that the SDK's users expect."""

from agents import AgentsException, MaxTurnsExceeded

from agentgpu.result import Ending, Result


class RunEndedError(AgentsException):
    """The run was cancelled or stopped, or it had failed in an earlier call or in another process."""

    def __init__(self, result: Result) -> None:
        super().__init__(f"the run {result.key!r} ended as {result.ending.value}: {result.reason}")
        self.result = result
        """The run's ending, usage and messages."""


class LimitExceededError(RunEndedError, MaxTurnsExceeded):
    """The run has reached one of its `Limits`, has used up a shared `Budget`, or was in a loop."""


def error_of(result: Result, raised: BaseException | None) -> BaseException:
    """`raised` is what the SDK has raised in this process."""
    if result.ending is Ending.FAILED and isinstance(raised, Exception):
        return raised
    is_limit = result.ending not in (Ending.FAILED, Ending.CANCELLED)
    return LimitExceededError(result) if is_limit else RunEndedError(result)


def original(error: BaseException) -> BaseException:
    """A step raises a copy of its exception, which lacks what is not JSON, such as an HTTP response."""
    cause = error.__cause__
    return cause if cause is not None and isinstance(error, type(cause)) else error
