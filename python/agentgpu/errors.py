"""The exceptions that the package raises, and those that models and tools raise to report a failure."""


class Error(Exception):
    """The base class of the exceptions that agentgpu raises."""


class InvalidError(Error, ValueError):
    """An argument cannot be used, such as a bad key, name, value or program."""


class NoDaemonError(Error):
    """Nothing answers at the socket, or a private daemon could not start."""


class VersionError(Error):
    """The daemon or the store belongs to a release that this one cannot work with."""


class FullError(Error):
    """The client's backlog is full, or the daemon has reached a limit or a quota."""


class ClosedError(Error):
    """The client or the runtime has been closed, or no daemon will serve it again."""


class HandedOverError(ClosedError):
    """`Runtime.serve` has ended before the run did. The run is stored, for another process to finish."""


class StoreError(Error):
    """The payload store could not be read or written."""


class RunError(Error):
    """This process cannot carry out the run with that key.

    For example, the key was used with another prompt, or another process is carrying the run out.
    """


class ChangedFlowError(RunError):
    """A flow's code asks for other steps than were stored. The run can go on once the code is put back."""


class StepError(Error):
    """A step of a flow has ended with neither a value nor an exception of its own."""

    def __init__(self, message: str, step: str = "", outcome: str = "", text: str = "") -> None:
        super().__init__(message)
        self.step = step
        """The name of the step."""
        self.outcome = outcome
        """How it ended, as an `Outcome`."""
        self.text = text
        """The same in words for a model, with the reason for a denial."""


class UnknownOutcomeError(StepError):
    """A step was running when its process stopped. It may have taken effect, so it is not run again."""


class StepTimeoutError(StepError, TimeoutError):
    """A step has not finished in time, and may have taken effect. Or no signal has come in time."""


class DeniedError(StepError):
    """A step has not run, since it was denied, or nobody approved it in time."""


class ModelError(Exception):
    """A model raises this to report a failed call."""

    def __init__(
        self, message: str, *, retry: bool = True, retry_after: float = 0.0, status: int | None = None
    ) -> None:
        super().__init__(message)
        self.retry = retry
        """Whether the call may be tried again. If not, the run ends as `FAILED`."""
        self.retry_after = retry_after
        """The least number of seconds to wait before the next attempt."""
        self.status = status
        """The HTTP status, if any. After a 429, the other runs of the model slow down too."""


class ToolError(Exception):
    """A tool raises this for a failure that no retry would fix. The model is shown the message."""


class TryAgainError(Exception):
    """A tool raises this if the attempt had no effect. It may then run again, even if it is not safe to
    repeat.
    """

    def __init__(self, message: str, *, retry_after: float = 0.0) -> None:
        super().__init__(message)
        self.retry_after = retry_after
        """The least number of seconds to wait before the next attempt."""
