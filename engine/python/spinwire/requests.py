"""Operations that have been started."""

import asyncio
from collections.abc import Generator
from typing import Generic, TypeVar, cast

from . import _native

T_co = TypeVar("T_co", covariant=True)

# An awaited request is tested at each pass of the event loop so many times, and then at this interval.
_BUSY_PASSES = 100
_INTERVAL = 0.001


class Request(Generic[T_co]):
    """A send, a receive or a collective that is running. Leave its arrays alone until it has ended.

    Dropping it cancels a receive, and lets anything else go on. It can also be awaited.
    """

    __slots__ = ("_native",)

    def __init__(self, native: _native.Request) -> None:
        self._native = native

    def wait(self, timeout: float | None = None) -> T_co:
        """Returns a receive's status or None, or raises the error. A time-out or Ctrl-C leaves it running."""
        return cast(T_co, self._native.wait(timeout))

    def test(self) -> bool:
        """Whether it has ended, so that `wait` would return at once."""
        return self._native.test()

    def cancel(self) -> bool:
        """Ends it now, and is false if that came too late. Cancelling a collective revokes its group."""
        return self._native.cancel()

    def __await__(self) -> Generator[object, None, T_co]:
        passes = 0
        while not self.test():
            passes += 1
            yield from asyncio.sleep(0 if passes < _BUSY_PASSES else _INTERVAL).__await__()
        return self.wait()
