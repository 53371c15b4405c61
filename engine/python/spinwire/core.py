"""A process's place in its job."""

import atexit
import contextlib
import math
import threading
import weakref
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from typing import Self, TypeAlias

from . import _native
from .errors import Error
from .groups import Group

Setting: TypeAlias = str | int | float | bool

# Closing gives what is still running so many seconds: at exit, and after an exception.
_CLOSING_TIME = 10.0
_FAILING_TIME = 0.5
_OPEN: "weakref.WeakSet[Core]" = weakref.WeakSet()


def as_text(settings: Mapping[str, Setting]) -> dict[str, str]:
    """A time is a number of seconds, or text such as "500ms"."""

    def show(name: str, value: Setting) -> str:
        is_time = name.endswith("_timeout") and not isinstance(value, str)
        return f"{round(float(value) * 1e6)}us" if is_time else str(value)

    return {name: show(name, value) for name, value in settings.items()}


class Core:
    """One rank of a job. Making it joins the job that the launcher has started, or a job of one.

    Each keyword is a setting, such as `fabric="udp"`, and overrides its SPINWIRE_ variable. Any thread may use
    the core, and several at once. A forked child may not.

    `exchange` is for processes that can already talk: this one's index, their number, and a function that takes
    this one's bytes and returns those of all, joined in order.
    """

    def __init__(
        self, *, exchange: tuple[int, int, Callable[[bytes], bytes]] | None = None, **settings: Setting
    ) -> None:
        self._native = _native.Core(({}, as_text(settings)), False, exchange)
        self._timeout: float | None = None
        self.rank = self._native.rank
        self.size = self._native.size
        self.world = Group(self._native.world())
        """The group of all ranks."""
        _OPEN.add(self)

    @property
    def timeout(self) -> float | None:
        """The seconds after which a blocking operation gives up with `TimedOutError`. At first None."""
        return self._timeout

    @timeout.setter
    def timeout(self, seconds: float | None) -> None:
        self._native.set_timeout(seconds)
        self._timeout = seconds

    def fabric_to(self, rank: int) -> str | None:
        """What carries messages to another rank: "shm", "verbs", "udp" or "xdp"."""
        return self._native.fabric_to(rank)

    def counters(self) -> dict[str, int]:
        """The core's counters, by name."""
        return self._native.counters()

    def close(self) -> None:
        """Leaves the job once all that was sent has been received, or its receiver has closed."""
        ended: Future[None] = Future()

        def close() -> None:
            try:
                self._native.close(math.inf if self._timeout is None else self._timeout)
            except Error as error:
                ended.set_exception(error)
            else:
                ended.set_result(None)

        # Only this thread's own wait can be interrupted.
        threading.Thread(target=close, name="spinwire-close", daemon=True).start()
        ended.result()

    def _fail(self) -> None:
        # The program's own failure is the one to report.
        with contextlib.suppress(RuntimeError):
            self._native.close(_FAILING_TIME)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is None:
            self.close()
        else:
            self._fail()

    def __repr__(self) -> str:
        return f"<spinwire.Core rank={self.rank} size={self.size}>"


@atexit.register
def _close_all() -> None:
    for core in list(_OPEN):
        core._native.close(_CLOSING_TIME)
