"""Services and their clients, for asyncio."""

import asyncio
import itertools
import logging
from collections.abc import Awaitable, Callable
from typing import NamedTuple, Self, TypeAlias

from . import _native
from .core import Setting, as_text
from .errors import CallError, ClosedError

Handler: TypeAlias = Callable[[bytes], Awaitable[object]]

_LOG = logging.getLogger("spinwire")


class Procedure(NamedTuple):
    """Names a method of a service, by the same three numbers as in Rust and C."""

    service: int
    version: int
    method: int


class Service:
    """Answers calls at `HOST:PORT`, within `async with`. Clients need the same key.

    It has a core of its own, which is in no job and sleeps in the event loop. Keywords are settings.
    """

    def __init__(self, address: str, key: str = "", **settings: Setting) -> None:
        self.address = address
        """Once it is serving, this has the port that was chosen for a port of 0."""
        self._key = key
        self._settings: tuple[dict[str, str], dict[str, str]] = ({}, {**as_text(settings), "idle": "sleep"})
        self._core = _native.Core(self._settings, True, None)
        self._handlers: dict[tuple[int, int, int], Handler] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._descriptor: int | None = None
        self._is_due = False

    def handler(self, procedure: Procedure) -> Callable[[Handler], Handler]:
        """Decorates an async function that takes a request's bytes, and returns any buffer or None.

        Each call is a task. Raising `CallError(code=...)` gives the caller that code. Any other exception is
        logged, and fails the call too.
        """

        def register(handler: Handler) -> Handler:
            self._core.register(procedure)
            self._handlers[procedure] = handler
            self._poll_soon()
            return handler

        return register

    async def serve_forever(self) -> None:
        """Serves until this task is cancelled."""
        async with self:
            await asyncio.Event().wait()

    async def __aenter__(self) -> Self:
        self.address, self._descriptor = self._core.serve(self.address, self._key, self._settings)
        asyncio.get_running_loop().add_reader(self._descriptor, self._poll)
        self._poll()
        return self

    async def __aexit__(self, *_: object) -> None:
        """Refuses new calls, answers those that have come, and closes."""
        try:
            while not self._core.drain():
                self._poll()
                await asyncio.sleep(0.001)
        finally:
            if self._descriptor is not None:
                asyncio.get_running_loop().remove_reader(self._descriptor)
            self._descriptor = None
            for task in self._tasks:
                task.cancel()
            await asyncio.to_thread(self._core.close, 1.0)

    def _poll_soon(self) -> None:
        """Must follow each use of the core, since that undoes its readiness for sleep."""
        if self._descriptor is not None and not self._is_due:
            self._is_due = True
            asyncio.get_running_loop().call_soon(self._poll)

    def _poll(self) -> None:
        self._is_due = False
        if self._descriptor is None:
            return
        calls, may_sleep = self._core.take_calls()
        for number, procedure, request in calls:
            task = asyncio.create_task(self._answer(number, procedure, request))
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)
        if not may_sleep:
            self._poll_soon()

    async def _answer(self, number: int, procedure: tuple[int, int, int], request: bytes) -> None:
        try:
            reply = await self._handlers[procedure](request)
            self._core.reply(number, b"" if reply is None else reply)
        except BaseException as error:
            code = error.code if isinstance(error, CallError) else None
            code = code if isinstance(code, int) and 0 <= code < 1 << 64 else None
            if self._descriptor is not None:
                self._core.fail(number, code)
            if not isinstance(error, Exception):
                raise
            if code is None:
                _LOG.exception("the handler of %s has failed", Procedure(*procedure))
        finally:
            self._poll_soon()


class Client:
    """Calls the service at `HOST:PORT`, from one event loop at a time.

    It connects at its first call and whenever the connection is lost, and keeps trying for `retry_time` seconds.
    Other keywords are settings.
    """

    def __init__(self, address: str, key: str = "", *, retry_time: float = 60, **settings: Setting) -> None:
        self._native = _native.Client(address, key, retry_time, ({}, as_text(settings)))
        self._numbers = itertools.count()
        self._pending: dict[int, asyncio.Future[bytes | Exception]] = {}

    async def call(
        self,
        procedure: Procedure,
        request: object = b"",
        *,
        timeout: float | None = None,
        idempotent: bool = False,
    ) -> bytes:
        """Sends a copy of any buffer, and returns the reply. Cancelling the task cancels the call.

        A call is made again only if it never ran, or is `idempotent`.
        """
        loop, number = asyncio.get_running_loop(), next(self._numbers)
        self._native.start(number, procedure, request, timeout, idempotent)
        if not self._pending:
            loop.add_reader(self._native.fileno(), self._on_ready)
        self._pending[number] = loop.create_future()
        try:
            answer = await self._pending[number]
        finally:
            self._native.cancel(number)
            del self._pending[number]
            if not self._pending:
                loop.remove_reader(self._native.fileno())
        if isinstance(answer, Exception):
            raise answer
        return answer

    def _on_ready(self) -> None:
        for number, answer in self._native.take_ended():
            if not self._pending[number].done():
                self._pending[number].set_result(answer)

    async def close(self) -> None:
        """Fails the calls that are pending, and ends the connection."""
        for future in self._pending.values():
            if not future.done():
                future.set_result(ClosedError("the client is closed"))
        await asyncio.to_thread(self._native.close)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()
