"""torch's handle for an operation that has been started."""

import os
import queue
import threading
import time
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from ..errors import TimedOutError
from ..requests import Request


class _Completers:
    """A thread for each future that is pending, so that none waits behind another. They never delay an exit."""

    def __init__(self) -> None:
        self.forget()
        os.register_at_fork(after_in_child=self.forget)

    def forget(self) -> None:
        self._jobs: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._idle = threading.Semaphore(0)

    def run(self, job: Callable[[], None]) -> None:
        if not self._idle.acquire(blocking=False):
            threading.Thread(target=self._serve, name="spinwire-futures", daemon=True).start()
        self._jobs.put(job)

    def _serve(self) -> None:
        while True:
            self._jobs.get()()
            self._idle.release()


_COMPLETERS = _Completers()


class Work(dist.Work):
    """`finish` puts the results where they belong, once the requests have ended."""

    def __init__(
        self,
        requests: Sequence[Request[Any]],
        finish: Sequence[Callable[[], object]],
        outputs: Sequence[Any],
        timeout: float,
    ) -> None:
        super().__init__()
        self._requests, self._finish, self._outputs = requests, list(finish), list(outputs)
        self._timeout, self._start = timeout, time.monotonic()
        self._lock = threading.Lock()
        self._error: Exception | None = None
        self._future: Any = None

    def wait(self, timeout: timedelta | None = None) -> bool:
        """A time-out that is given leaves the operation running. The process group's ends it."""
        limit = self._start + self._timeout
        given = time.monotonic() + timeout.total_seconds() if timeout else None
        if self._error is not None:
            raise self._error
        try:
            for request in self._requests:
                request.wait(max(0.0, (given or limit) - time.monotonic()))
        except TimedOutError:
            if given:
                raise
            self._error = TimedOutError(
                f"the operation has not ended within the time-out of {self._timeout:g} s"
            )
            for request in self._requests:
                request.cancel()
            raise self._error from None
        if self._finish:
            with self._lock, torch.no_grad():
                while self._finish:
                    self._finish[0]()
                    del self._finish[0]
        return True

    def is_completed(self) -> bool:
        if not all(request.test() for request in self._requests):
            return False
        self.exception()
        return True

    def exception(self) -> Exception | None:
        try:
            if all(request.test() for request in self._requests):
                self.wait()
        except Exception as error:
            return error
        return None

    def is_success(self) -> bool:
        return self.exception() is None

    def result(self) -> list[Any]:
        return self._outputs

    def _source_rank(self) -> int:
        return int(self._requests[0].wait().source)

    source_rank = _source_rank

    def get_future(self) -> Any:
        if self._future is None:
            outcome = torch.futures.Future()
            # Only an exception that a callback raises is one to C++ too, as DistributedDataParallel needs.
            self._future = outcome.then(lambda outcome: outcome.value())

            def complete() -> None:
                try:
                    self.wait()
                except Exception as error:
                    outcome.set_exception(error)
                else:
                    outcome.set_result(self._outputs)

            if all(request.test() for request in self._requests):
                complete()
            else:
                _COMPLETERS.run(complete)
        return self._future
