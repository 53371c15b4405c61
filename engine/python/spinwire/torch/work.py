"""torch's handle for an operation that has been started."""

import math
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


class Completer:
    """Runs jobs in turn, on a thread that ends when it has been idle for a while and never delays an exit."""

    def __init__(self) -> None:
        self._jobs: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._lock = threading.Lock()
        self._is_running = False

    def run(self, job: Callable[[], None]) -> None:
        with self._lock:
            self._jobs.put(job)
            if not self._is_running:
                threading.Thread(target=self._serve, name="spinwire-futures", daemon=True).start()
                self._is_running = True

    def _serve(self) -> None:
        while True:
            try:
                self._jobs.get(timeout=1)()
            except queue.Empty:
                with self._lock:
                    if self._jobs.empty():
                        self._is_running = False
                        return


class Work(dist.Work):
    """`finish` puts the results where they belong, once the requests have ended.

    A group's collectives share a `completer`, since none depends on a later one. A send or a receive has none.
    """

    def __init__(
        self,
        requests: Sequence[Request[Any]],
        finish: Sequence[Callable[[], object]],
        outputs: Sequence[Any],
        timeout: float,
        completer: Completer | None,
    ) -> None:
        super().__init__()
        self._requests, self._finish, self._outputs = requests, list(finish), list(outputs)
        self._timeout, self._completer = timeout, completer
        self._lock = threading.Lock()
        self._error: Exception | None = None
        self._future: Any = None

    def wait(self, timeout: timedelta | None = None) -> bool:
        """A time-out that is given leaves the operation running. The process group's ends it."""
        self._wait(timeout.total_seconds() if timeout else self._timeout, cancels=not timeout)
        return True

    def _wait(self, seconds: float, cancels: bool) -> None:
        deadline = time.monotonic() + seconds
        if self._error is not None:
            raise self._error
        try:
            for request in self._requests:
                request.wait(max(0.0, deadline - time.monotonic()))
        except TimedOutError:
            if not cancels:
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
                    self._wait(self._timeout if self._completer else math.inf, cancels=True)
                except Exception as error:
                    outcome.set_exception(error)
                else:
                    outcome.set_result(self._outputs)

            if all(request.test() for request in self._requests):
                complete()
            else:
                (self._completer or Completer()).run(complete)
        return self._future
