"""Making a process group, through the store that torch gives it."""

import itertools
import os
import time
import uuid
import weakref
from typing import Any

from ..core import Core
from ..errors import SetupError
from .process_group import ProcessGroup

# The default group, whose core its subgroups share.
_default: "weakref.ref[ProcessGroup] | None" = None


def _name_attempt(store: Any, rank: int, size: int, timeout: float) -> str:
    """Agrees on a new name for keys. After a restart, the store may still hold those of the last attempt."""
    own = uuid.uuid4().hex
    if rank > 0:
        store.set(f"hello/{rank}", own)
        attempt: str = store.get(f"answer/{own}").decode()
        store.set(f"{attempt}/seen/{rank}", "")
        return attempt
    deadline, missing = time.monotonic() + timeout, list(range(1, size))
    while missing := [other for other in missing if not store.check([f"{own}/seen/{other}"])]:
        if time.monotonic() > deadline:
            raise SetupError(f"ranks {missing} have not joined the process group within {timeout:g} s")
        for other in missing:
            if store.check([f"hello/{other}"]):
                store.set(f"answer/{store.get(f'hello/{other}').decode()}", own)
        time.sleep(0.002)
    return own


def create(options: Any) -> ProcessGroup:
    global _default
    store, rank, size = options.store, options.group_rank, options.group_size
    timeout, ranks = options.timeout.total_seconds(), options.global_ranks_in_group
    attempt, rounds = _name_attempt(store, rank, size, timeout), itertools.count()

    def allgather(own: bytes) -> bytes:
        prefix = f"{attempt}/{next(rounds)}"
        store.set(f"{prefix}/{rank}", own)
        return b"".join(store.get(f"{prefix}/{other}") for other in range(size))

    default = _default() if _default else None
    if ranks and default is not None and default.is_open:
        group = default.group._labelled(ranks, int(attempt[-16:], 16))
        allgather(b"made")
        return ProcessGroup(group, None, timeout)
    # A thread that waits leaves its CPU to torch's own.
    core = Core(exchange=(rank, size, allgather), idle=os.environ.get("SPINWIRE_IDLE") or "sleep")
    made = ProcessGroup(core.world, core, timeout)
    if not ranks:
        _default = weakref.ref(made)
    return made
