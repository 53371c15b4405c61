"""The exceptions. A core stays usable after any of them."""


class Error(RuntimeError):
    """The base of all of spinwire's exceptions."""

    def __str__(self) -> str:
        return str(self.args[0]) if self.args else ""


class InvalidArgumentError(Error, ValueError):
    """An argument makes no sense, such as an array that is not contiguous."""


class SetupError(Error):
    """A setting is wrong, the job could not be formed, or a service could not be reached."""


class ClosedError(Error):
    """The core or the client is closed, or belongs to the process that this one was forked from."""


class TimedOutError(Error, TimeoutError):
    """The time-out passed first."""


class MismatchError(Error):
    """Two ranks disagree on a collective, or a message does not fit its receive."""


class PeerError(Error):
    """Another rank has died, closed or given up. `rank` is its rank in the job."""

    def __init__(self, message: str, rank: int) -> None:
        super().__init__(message, rank)
        self.rank = rank


class RevokedError(PeerError):
    """No collective of the group can end any more. `Group.shrink` makes a group of those that remain."""


class CallError(Error):
    """A call has failed. A handler raises it to give its caller a `code`.

    If `may_have_run` is false, the handler never started, and the call is safe to make again.
    """

    def __init__(self, message: str = "", code: int | None = None, may_have_run: bool = True) -> None:
        super().__init__(message, code, may_have_run)
        self.code = code
        self.may_have_run = may_have_run
