"""What the package raises, and what models and tools raise to tell it how they failed."""


class Error(Exception):
    """The base of all that agentgpu raises."""


class InvalidError(Error, ValueError):
    """A key, name, value or program can't be used."""


class NoDaemonError(Error):
    """Nothing answers at the socket, or a private daemon could not start."""


class VersionError(Error):
    """The daemon or the store was made by a release that this one can't work with."""


class FullError(Error):
    """A limit or a quota is reached."""


class ClosedError(Error):
    """No daemon will serve this connection again."""


class StoreError(Error):
    """The payload store could not be read or written."""


class RunError(Error):
    """This process can't carry out the run that a key names."""


class ModelError(Exception):
    """Raised by a model. If `retry` is true the daemon may call it again, after `retry_after` s or more."""

    def __init__(self, message: str, *, retry: bool = True, retry_after: float = 0.0) -> None:
        super().__init__(message)
        self.retry = retry
        self.retry_after = retry_after


class ToolError(Exception):
    """Raised by a tool whose failure is final. The model is shown the message."""


class TryAgainError(Exception):
    """Raised by a tool that has had no effect, and so may run again even if it isn't safe to repeat."""

    def __init__(self, message: str, *, retry_after: float = 0.0) -> None:
        super().__init__(message)
        self.retry_after = retry_after
