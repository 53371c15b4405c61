"""Messages, collectives and groups, in jobs of several processes."""

import asyncio
import contextlib
import gc
import os
import signal
import threading
import time

import numpy as np
import pytest

import spinwire

TYPES = ["i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8", "f2", "f4", "f8", "c8", "c16", "?"]
OPS = {"sum": np.add, "prod": np.multiply, "min": np.minimum, "max": np.maximum}
BITWISE = {"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor}


class OnlyDLPack:
    def __init__(self, array):
        self.__dlpack__ = array.__dlpack__


def values(rank, count, dtype="i8"):
    return ((np.arange(count) * 3 + rank * 2) % 5).astype(dtype)


def reductions(world):
    for dtype in map(np.dtype, TYPES):
        ops = {"c": {"sum": np.add}, "f": OPS}.get(dtype.kind, OPS | BITWISE)
        for name, function in ops.items():
            expected = function.reduce([values(rank, 7, dtype) for rank in range(world.size)], dtype=dtype)
            for wrap in (lambda array: array, OnlyDLPack):
                data = values(world.index, 7, dtype)
                world.allreduce(wrap(data), op=name)
                assert (data == expected).all(), (dtype, name)


def each_collective(world, calls, finish, count):
    me, size, root = world.index, world.size, world.size - 1
    every = np.array([values(rank, size * count) for rank in range(size)])
    own, blocks = every[me], every.reshape(size, size, count)
    counts = [count - (rank % 2) for rank in range(size)]
    uneven, start = np.concatenate([every[rank, : counts[rank]] for rank in range(size)]), sum(counts[:me])

    def check(expected, name, *arguments, **keywords):
        out = np.zeros(np.size(expected), "i8")
        finish(getattr(calls, name)(*arguments, out=out, **keywords))
        assert (out == np.ravel(expected)).all(), name

    finish(calls.barrier())
    data = own.copy()
    finish(calls.broadcast(data, root))
    assert (data == every[root]).all()
    check(every.sum(0), "allreduce", own)
    check(every.max(0) * (me == root), "reduce", own, op="max", root=root)
    check(every[: me + 1].sum(0), "scan", own)
    check(every[:me].sum(0), "exclusive_scan", own)
    check(blocks[:, me].sum(0), "reduce_scatter", own)
    check(every.sum(0)[start : start + counts[me]], "reduce_scatter", own[: sum(counts)], counts=counts)
    check(every * (me == root), "gather", own, root=root)
    check(uneven * (me == root), "gather", own[: counts[me]], root=root, counts=counts)
    check(blocks[root, me], "scatter", own, root=root)
    check(every[root, start : start + counts[me]], "scatter", own[: sum(counts)], root=root, counts=counts)
    check(every, "allgather", own)
    check(uneven, "allgather", own[: counts[me]], counts=counts)
    check(blocks[:, me], "alltoall", own)
    received = every[:, start : start + counts[me]]
    check(received, "alltoall", own[: sum(counts)], sent=counts, received=[counts[me]] * size)
    data = np.where(np.arange(size)[:, None] == me, every, 0)
    finish(calls.allgather(data[me], data))
    assert (data == every).all()


def everything():
    with spinwire.Core() as core:
        world, me = core.world, core.rank
        reductions(world)
        for count in (2, 40_000):
            each_collective(world, world, lambda done: done, count)
            each_collective(world, world.start, spinwire.Request.wait, count)
            left, inbox = (me - 1) % core.size, np.zeros(count + 1)
            sending = world.start.send(np.full(count, float(me)), (me + 1) % core.size, tag=7)
            assert world.probe(left).count == 8 * count
            status = world.recv(inbox)
            assert (status.source, status.tag, status.count) == (left, 7, count) and (
                inbox[:-1] == left
            ).all()
            assert sending.wait() is None and sending.test()
        half = world.split(me % 2, key=-me)
        assert half.members == tuple(range(me % 2, core.size, 2))[::-1]
        each_collective(half, half, lambda done: done, 3)
        world.dup().barrier()


def test_every_operation_gives_what_numpy_gives(job, fabric):
    job(3, everything, fabric)


def dropping():
    with spinwire.Core() as core:
        world, inbox = core.world, np.zeros(1 << 18)
        if core.rank == 0:
            handles = [world.start.send(np.full(1 << 18, 5.0), 1), world.start.allreduce(np.ones(1 << 18))]
            handles.append(world.start.recv(inbox, 1))
            thread = threading.Thread(target=handles.clear)
            thread.start(), thread.join(), gc.collect()
            others = [np.full(1 << 18, -1.0) for _ in range(8)]
            world.barrier()
            assert world.recv(others[0], 1).count == 1 and not inbox.any()
        else:
            time.sleep(0.1)
            world.recv(inbox, 0)
            assert (inbox == 5).all()
            world.allreduce(inbox)
            assert (inbox == 6).all()
            world.barrier()
            world.send(np.ones(1), 0)
        # Nobody receives these, and both ranks still get to close.
        world.barrier()
        world.start.send(inbox, 1 - core.rank)
        with contextlib.suppress(spinwire.PeerError):
            core.close()


def test_a_request_that_is_dropped_on_another_thread_keeps_its_memory(job, fabric):
    job(2, dropping, fabric)


def threads():
    with spinwire.Core() as core:
        failures = []

        def work(group, tag):
            try:
                for number in range(200):
                    data = np.array([number + tag])
                    group.allreduce(data)
                    core.world.send(data, 1 - core.rank, tag)
                    core.world.recv(data, tag=tag)
                    assert data[0] == 2 * (number + tag)
            except BaseException as error:
                failures.append(error)

        workers = [threading.Thread(target=work, args=(core.world.dup(), tag)) for tag in range(4)]
        [worker.start() for worker in workers]
        [worker.join() for worker in workers]
        assert not failures


@pytest.mark.parametrize("idle", ["auto", "sleep"])
def test_threads_share_a_core(job, idle):
    job(2, threads, {"SPINWIRE_IDLE": idle})


def interrupted():
    with spinwire.Core() as core:
        copy, data = core.world.dup(), np.zeros(1)
        if core.rank == 0:
            for wait in (lambda: core.world.recv(data), core.world.probe, copy.barrier):
                # The timer's thread needs the interpreter's lock.
                threading.Timer(0.05, os.kill, (os.getpid(), signal.SIGINT)).start()
                with pytest.raises(KeyboardInterrupt):
                    wait()
            core.timeout = 0.01
            with pytest.raises(TimeoutError):
                core.world.recv(data)
            core.timeout = None
        core.world.barrier()
        with pytest.raises(spinwire.RevokedError):
            copy.barrier()


def test_ctrl_c_or_a_time_out_ends_a_wait(job):
    job(2, interrupted)


def failures():
    with spinwire.Core() as core:
        with pytest.raises(spinwire.MismatchError, match=r"(?s)(1 f64.*2 f64|2 f64.*1 f64)"):
            core.world.dup().allreduce(np.zeros(1 + core.rank % 2))
        core.world.barrier()
        if core.rank == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        with pytest.raises(spinwire.PeerError, match="rank 1") as raised:
            core.world.barrier()
        print(raised.value.rank, core.world.shrink().members, flush=True)


def test_a_mismatch_shows_both_calls_and_survivors_go_on(job):
    assert job(3, failures, status=1) == "1 (0, 2)\n" * 2


def test_what_cannot_be_used_is_refused_and_the_core_goes_on():
    with spinwire.Core() as core:
        world, frozen = core.world, np.frombuffer(bytes(8))
        for call, reason in [
            (lambda: world.send(np.zeros(8)[::2], 0), "not contiguous"),
            (lambda: world.allreduce(OnlyDLPack(np.zeros((2, 3)).T)), "not contiguous"),
            (lambda: world.recv(b"bytes"), "read-only"),
            (lambda: world.allreduce(OnlyDLPack(frozen)), "read-only"),
            (lambda: world.broadcast(np.array([None])), "Python objects"),
            (lambda: world.broadcast(np.zeros(1, "i4,O")), "Python objects"),
            (lambda: world.allreduce(np.zeros(1, ">f8")), "byte order"),
            (lambda: world.allreduce(np.zeros(1), op="xor"), "no bitwise"),
            (lambda: world.allreduce(np.zeros(1), op="mean"), "give sum"),
            (lambda: world.allreduce(np.zeros(2, "f4"), np.zeros(1)), "different types"),
            (lambda: world.send(b"", -1), "no member -1"),
            (lambda: setattr(core, "timeout", -1), "give seconds"),
        ]:
            with pytest.raises(spinwire.InvalidArgumentError, match=reason):
                call()
        with pytest.raises(TypeError, match="not list"):
            world.allreduce([1])
        world.allreduce(frozen, np.ones(1))
        world.broadcast(frozen)
        world.start.recv(growing := bytearray(1))
        growing.extend(b"it is free again")
        world.send(b"hello", 0)
        with pytest.raises(spinwire.MismatchError, match="5 bytes"):
            world.recv(bytearray(2))
    with pytest.raises(spinwire.ClosedError):
        world.barrier()
    with pytest.raises(spinwire.SetupError, match="nap"):
        spinwire.Core(idle="nap")


def test_a_request_can_be_awaited_timed_out_and_cancelled():
    with spinwire.Core(peer_timeout=2.5) as core:
        inbox = bytearray(2)
        receiving, other = core.world.start.recv(inbox, tag=1), core.world.start.recv(bytearray(1), tag=2)
        with pytest.raises(spinwire.TimedOutError):
            receiving.wait(0.001)

        async def main():
            asyncio.get_running_loop().call_later(0.01, core.world.send, b"hi", 0, 1)
            return await receiving

        assert (asyncio.run(main()).count, inbox) == (2, b"hi")
        assert other.cancel() and not receiving.cancel()


def forking():
    with spinwire.Core() as core:
        pending = core.world.start.barrier()
        if (child := os.fork()) == 0:
            with pytest.raises(spinwire.ClosedError, match="forked"):
                core.world.barrier()
            raise SystemExit
        assert os.waitpid(child, 0)[1] == 0
        pending.wait()
        core.world.barrier()


def test_a_forked_child_leaves_the_core_alone(job, fabric):
    job(2, forking, fabric)
