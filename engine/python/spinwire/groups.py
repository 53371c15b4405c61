"""Groups, with their messages and collectives."""

import os
from array import array
from collections.abc import Sequence
from typing import Any, Generic, Literal, TypeAlias, TypeVar

from . import _native
from ._native import Status
from .errors import InvalidArgumentError
from .requests import Request

Op: TypeAlias = Literal["sum", "prod", "min", "max", "and", "or", "xor"]
"""A reduction. The last three are bitwise."""

Array: TypeAlias = object
"""Anything with the buffer protocol or DLPack's, in host memory and contiguous in C's order."""

Counts: TypeAlias = Sequence[int] | None

# What an operation returns, and what a receive does.
Done = TypeVar("Done")
Received = TypeVar("Received")

# In the order of `Kind` in src/collectives.rs.
_BARRIER, _BROADCAST, _REDUCE, _ALLREDUCE, _SCAN, _EXCLUSIVE_SCAN = range(6)
_REDUCE_SCATTER, _GATHER, _SCATTER, _ALLGATHER, _ALLTOALL = range(6, 11)


def _one_list(counts: Counts) -> tuple[Sequence[int], Sequence[int]] | None:
    return None if counts is None else (counts, ())


class _Starter:
    """Stands in for a native group, and wraps each request that it returns."""

    def __init__(self, native: _native.Group) -> None:
        self._native = native

    def send(self, *arguments: Any) -> Request[Any]:
        return Request(self._native.send(*arguments))

    def recv(self, *arguments: Any) -> Request[Any]:
        return Request(self._native.recv(*arguments))

    def collective(self, *arguments: Any) -> Request[Any]:
        return Request(self._native.collective(*arguments))


class Operations(Generic[Done, Received]):
    """What a group does, blocking or started. Members are named by their index, and counts are in elements."""

    def __init__(self, native: _native.Group, blocks: bool) -> None:
        calls = native if blocks else _Starter(native)
        self._send: Any = calls.send
        self._recv: Any = calls.recv
        self._run: Any = calls.collective
        self._blocks = blocks
        self.index = native.index
        """This rank's place among the members."""

    def send(self, data: Array, to: int, tag: int = 0) -> Done:
        """Sends a message. One of more than 8 KiB ends only when it has been received."""
        done: Done = self._send(self._blocks, data, to, tag)
        return done

    def recv(self, out: Array, source: int | None = None, tag: int | None = None) -> Received:
        """Receives the oldest message that fits into the start of `out`. None stands for any."""
        received: Received = self._recv(self._blocks, out, source, tag)
        return received

    def _collective(self, *arguments: object) -> Done:
        done: Done = self._run(self._blocks, *arguments)
        return done

    def barrier(self) -> Done:
        """Ends on no member before it has begun on all."""
        return self._collective(_BARRIER, None, None)

    def broadcast(self, data: Array, root: int = 0) -> Done:
        """Replaces `data` with the root's."""
        return self._collective(_BROADCAST, data, data, None, root)

    def allreduce(self, data: Array, out: Array = None, op: Op = "sum") -> Done:
        """Combines all members' `data`, element by element, into `out` or in place. All get the same bits."""
        done: Done = self._run(self._blocks, _ALLREDUCE, data, data if out is None else out, op)
        return done

    def reduce(self, data: Array, out: Array = None, op: Op = "sum", root: int = 0) -> Done:
        """Like `allreduce`, for the root alone."""
        output = None if self.index != root else data if out is None else out
        return self._collective(_REDUCE, data, output, op, root)

    def scan(self, data: Array, out: Array = None, op: Op = "sum") -> Done:
        """Like `allreduce`, but member i gets those of members 0 to i."""
        return self._collective(_SCAN, data, data if out is None else out, op)

    def exclusive_scan(self, data: Array, out: Array = None, op: Op = "sum") -> Done:
        """Like `scan`, without the member's own. Member 0's output is left alone."""
        return self._collective(_EXCLUSIVE_SCAN, data, data if out is None else out, op)

    def reduce_scatter(self, data: Array, out: Array, op: Op = "sum", counts: Counts = None) -> Done:
        """`data` has a block for each member. Member i's `out` gets everyone's block i, combined."""
        return self._collective(_REDUCE_SCATTER, data, out, op, 0, _one_list(counts))

    def gather(self, data: Array, out: Array = None, root: int = 0, counts: Counts = None) -> Done:
        """The root's `out` gets each member's `data` in turn. If those differ in length, all give `counts`."""
        return self._collective(
            _GATHER, data, out if self.index == root else None, None, root, _one_list(counts)
        )

    def scatter(self, data: Array, out: Array, root: int = 0, counts: Counts = None) -> Done:
        """Each member's `out` gets its block of the root's `data`. The others may give None for that."""
        return self._collective(
            _SCATTER, data if self.index == root else None, out, None, root, _one_list(counts)
        )

    def allgather(self, data: Array, out: Array, counts: Counts = None) -> Done:
        """Like `gather`, for every member."""
        return self._collective(_ALLGATHER, data, out, None, 0, _one_list(counts))

    def alltoall(self, data: Array, out: Array, sent: Counts = None, received: Counts = None) -> Done:
        """Member i's block j becomes member j's block i. Uneven blocks need both lists of counts."""
        if (sent is None) != (received is None):
            raise InvalidArgumentError("give both `sent` and `received`, or neither")
        return self._collective(_ALLTOALL, data, out, None, 0, None if sent is None else (sent, received))


class Group(Operations[None, Status]):
    """Ranks that exchange messages and run collectives together: what MPI calls a communicator.

    All members make its collectives in the same order. Each method blocks, and has a twin in `start` that
    returns a `Request`. A blocking collective that times out or is interrupted revokes the group.
    """

    def __init__(self, native: _native.Group) -> None:
        super().__init__(native, blocks=True)
        self._native = native
        self.members = tuple(native.members)
        """The members' ranks in the job."""
        self.size = len(self.members)
        self.start: Operations[Request[None], Request[Status]] = Operations(native, blocks=False)
        """The same operations, which return at once: `request = group.start.allreduce(data)`."""

    def probe(self, source: int | None = None, tag: int | None = None) -> Status:
        """Waits for a message that fits, and describes it without receiving it."""
        while (status := self._native.probe(True, source, tag)) is None:
            pass
        return status

    def try_probe(self, source: int | None = None, tag: int | None = None) -> Status | None:
        """Like `probe`, but does not wait."""
        return self._native.probe(False, source, tag)

    def split(self, colour: int, key: int = 0) -> "Group":
        """A collective that puts the members with each colour into a new group, in order of `key`."""
        rows = array("q", bytes(3 * 8 * self.size))
        self.allgather(array("q", [colour, key, int.from_bytes(os.urandom(7))]), rows)
        chosen = sorted((rows[3 * at + 1], at) for at in range(self.size) if rows[3 * at] == colour)
        label = rows[3 * chosen[0][1] + 2]
        made = self._labelled([self.members[at] for _, at in chosen], label)
        self.barrier()
        return made

    def dup(self) -> "Group":
        """A collective that makes a new group of the same members, whose traffic is apart from this one's."""
        return self.split(0)

    def revoke(self) -> None:
        """Fails the group's pending and later collectives on every member."""
        self._native.revoke()

    def shrink(self) -> "Group":
        """Makes a new group of the members that remain, once each of them has called this."""
        return Group(self._native.shrink())

    def _labelled(self, ranks: Sequence[int], label: int) -> "Group":
        """Each of the ranks makes it, with a new label, before any uses it."""
        return Group(self._native.labelled(ranks, label))

    def __repr__(self) -> str:
        return f"<spinwire.Group index={self.index} size={self.size}>"
