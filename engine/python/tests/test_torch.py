"""The backend of torch.distributed, beside Gloo."""

import os
import signal
import subprocess
import sys
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.distributed import ReduceOp

import spinwire.torch

FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
INTEGERS = [torch.uint8, torch.int8, torch.int32, torch.int64, torch.bool]
ARITHMETIC = [ReduceOp.SUM, ReduceOp.PRODUCT, ReduceOp.MIN, ReduceOp.MAX]
BITWISE = [ReduceOp.BAND, ReduceOp.BOR, ReduceOp.BXOR]


@pytest.fixture
def meeting(tmp_path):
    return {"MEETING": f"file://{tmp_path}/store", "GLOO_SOCKET_IFNAME": "lo"}


def join(**options):
    rank, size = int(os.environ["SPINWIRE_RANK"]), int(os.environ["SPINWIRE_SIZE"])
    dist.init_process_group("spinwire", os.environ["MEETING"], rank=rank, world_size=size, **options)
    return rank, size


def operations(rank, size, dtype, count):
    """Each is a function of keywords, which starts something and returns its work and its results."""

    def own(blocks=1, seed=0):
        return ((torch.arange(blocks * count) * 3 + 2 * rank + seed) % 5).to(dtype)

    def zeros(blocks=1):
        return torch.zeros(blocks * count, dtype=dtype)

    def several(make):
        return [make(seed) for seed in range(size)]

    root, is_root = size - 1, rank == size - 1
    ops = ARITHMETIC + (BITWISE if dtype in INTEGERS else [ReduceOp.AVG])
    for op in [ReduceOp.SUM] if dtype.is_complex else ops:
        yield lambda op=op, **k: (dist.all_reduce(t := own(), op, **k), [t])
        if not dtype.is_complex:
            yield lambda op=op, **k: (dist.reduce(t := own(), root, op, **k), [t] * is_root)
            yield lambda op=op, **k: (dist.reduce_scatter_tensor(t := zeros(), own(size), op, **k), [t])
            yield lambda op=op, **k: (
                dist.reduce_scatter(t := zeros(), several(lambda s: own(1, s)), op, **k),
                [t],
            )
    yield lambda **k: (dist.broadcast(t := own(), root, **k), [t])
    yield lambda **k: (dist.all_gather(t := several(lambda _: zeros()), own(), **k), t)
    yield lambda **k: (dist.all_gather_into_tensor(t := zeros(size), own(), **k), [t])
    # Gloo has neither for complex numbers.
    if not dtype.is_complex:
        yield lambda **k: (dist.gather(own(), t := several(lambda _: zeros()) * is_root, root, **k), t)
        yield lambda **k: (dist.scatter(t := zeros(), several(lambda s: own(1, s)) * is_root, root, **k), [t])
    yield lambda **k: (dist.all_to_all_single(t := zeros(size), own(size), **k), [t])
    sent, received = [count * (other + 1) for other in range(size)], [count * (rank + 1)] * size
    uneven = own(sum(sent) // count)
    yield lambda **k: (
        dist.all_to_all_single(t := zeros(size * (rank + 1)), uneven, received, sent, **k),
        [t],
    )


def beside_gloo():
    rank, size = join()
    gloo, compared = dist.new_group(backend="gloo"), 0
    for dtype, count in [(dtype, 7) for dtype in [*FLOATS, *INTEGERS, torch.complex64]] + [
        (torch.float32, 70_000)
    ]:
        for number, operation in enumerate(operations(rank, size, dtype, count)):
            expected = operation(group=gloo)[1]
            for way in ("blocking", "work", "future"):
                work, results = operation(async_op=way != "blocking")
                if work is not None:
                    (work if way == "work" else work.get_future()).wait()
                for ours, theirs in zip(results, expected, strict=True):
                    # Gloo adds booleans as bytes.
                    theirs = theirs.view(torch.uint8) != 0 if dtype is torch.bool else theirs
                    torch.testing.assert_close(
                        ours, theirs, msg=f"{dtype}, operation {number}: {ours} {theirs}"
                    )
                compared += 1
    assert compared > 900
    dist.destroy_process_group()


@pytest.mark.parametrize("ranks", [2, 3])
def test_every_operation_and_dtype_gives_what_gloo_gives(job, fabric, meeting, ranks):
    job(ranks, beside_gloo, fabric | meeting)


def the_rest():
    rank, size = join()
    left, right, total = (rank - 1) % size, (rank + 1) % size, sum(range(size))
    inbox, outbox = torch.zeros(50_000, 2)[:, 0], torch.full((50_000,), float(rank))
    for work in dist.batch_isend_irecv(
        [dist.P2POp(dist.isend, outbox, right), dist.P2POp(dist.irecv, inbox, left)]
    ):
        work.wait()
    dist.send(outbox[:1], right, tag=3)
    assert (inbox == left).all() and dist.recv(inbox[:1], tag=3) == left

    work, kept = dist.irecv(swapped := torch.zeros(1 << 24), left), torch.ones(1 << 24)
    swapped.data = torch.zeros(1)
    dist.send(kept, right)
    work.wait()

    columns = torch.full((3, 4), float(rank), requires_grad=True).t()
    work = dist.all_reduce(columns, async_op=True)
    while not work.is_completed():
        time.sleep(0.001)
    assert (columns == total).all()
    dist.all_to_all(outs := [torch.zeros(1) for _ in range(size)], list(outbox[:size].split(1)))
    assert torch.cat(outs).tolist() == list(range(size))
    dist.all_reduce(sparse := torch.sparse_coo_tensor([[rank, 5]], [1.0, 2.0], (6,)))
    assert sparse.to_dense().tolist() == [1] * size + [0] * (5 - size) + [2 * size]
    dist.all_gather_object(names := [None] * size, {"rank": rank})
    assert names == [{"rank": other} for other in range(size)]

    ends = dist.new_group([0, size - 1])
    if rank in (0, size - 1):
        dist.broadcast(word := torch.tensor([rank]), size - 1, group=ends)
        assert word == size - 1 and dist.get_backend(ends) == "spinwire"
        dist.destroy_process_group(ends)
    with pytest.raises(spinwire.InvalidArgumentError, match="takes CPU tensors"):
        dist.all_reduce(torch.zeros(1, device="meta"))
    dist.barrier()
    dist.destroy_process_group()


def test_messages_subgroups_and_odd_tensors(job, fabric, meeting):
    job(3, the_rest, fabric | meeting)


def train(group, rank):
    torch.manual_seed(0)
    layers = torch.nn.Sequential(torch.nn.Linear(32, 256), torch.nn.BatchNorm1d(256), torch.nn.Linear(256, 1))
    model = torch.nn.parallel.DistributedDataParallel(layers, process_group=group, bucket_cap_mb=0.001)
    optimiser, losses = torch.optim.SGD(model.parameters(), 0.01), []
    data = torch.randn(64, 32, generator=torch.Generator().manual_seed(rank))
    for _ in range(2):
        for batch in torch.utils.data.DataLoader(data, 8, num_workers=1, multiprocessing_context="fork"):
            optimiser.zero_grad()
            (loss := (model(batch) - batch[:, :1]).square().mean()).backward()
            optimiser.step()
            losses.append(loss.item())
    return losses


def training():
    rank, _ = join()
    assert train(None, rank) == train(dist.new_group(backend="gloo"), rank)
    dist.destroy_process_group()


def test_training_with_forking_loaders_has_gloos_losses(job, fabric, meeting):
    job(2, training, fabric | meeting)


def failures():
    rank, _ = join()
    with pytest.raises(RuntimeError, match=r"(?s)(?=.*allreduce)(?=.*barrier)"):
        group = dist.new_group()
        dist.barrier(group) if rank else dist.all_reduce(torch.ones(1), group=group)
    impatient = dist.new_group(timeout=timedelta(seconds=1))
    if rank == 0:
        with pytest.raises(TimeoutError, match="time-out of 1 s"):
            dist.barrier(impatient)
        time.sleep(0.2)
        dist.send(torch.ones(1), 1, impatient)
    else:
        # The time-out counts from the wait.
        work = dist.irecv(torch.zeros(1), 0, impatient)
        time.sleep(0.7)
        work.wait()
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
    loss = model(torch.ones(2)).sum()
    dist.barrier()
    if rank == 1:
        time.sleep(0.2)
        os.kill(os.getpid(), signal.SIGKILL)
    with pytest.raises(RuntimeError, match="rank 1"):
        loss.backward()
    print("told", flush=True)


def test_a_mismatch_a_time_out_and_a_death_are_named(job, meeting):
    assert job(2, failures, meeting, status=1) == "told\n"


PROGRAM = """
import os, torch, torch.distributed as dist, spinwire.torch
dist.init_process_group("spinwire")
dist.all_reduce(total := torch.ones(1))
if dist.get_rank() == 1 and not os.path.exists("failed"):
    open("failed", "w")
    os._exit(1)
dist.barrier()
os.write(1, f"sum {total.item()} ".encode())
dist.destroy_process_group()
"""


@pytest.mark.parametrize(
    "script",
    [
        "$RUN --nproc-per-node 2 --master-addr 127.0.0.1 program.py",
        """mount -t tmpfs none /run; ip netns add other; ip link add one type veth peer name two netns other
        ip addr add 10.1.0.1/24 dev one; ip link set one up; ip -n other addr add 10.1.0.2/24 dev two
        ip -n other link set two up; ip -n other link set lo up; touch failed
        two="--nnodes 2 --master-addr 10.1.0.1 program.py"
        ip netns exec other $RUN --node-rank 1 $two & $RUN --node-rank 0 $two; wait $!""",
    ],
    ids=["restart", "namespaces"],
)
def test_torchrun_starts_it(script, tmp_path):
    (tmp_path / "program.py").write_text(PROGRAM)
    ended = subprocess.run(
        ["unshare", "--map-root-user", "--net", "--mount", "bash", "-ec", f"ip link set lo up; {script}"],
        cwd=tmp_path,
        env={**os.environ, "RUN": f"timeout 120 {sys.executable} -m torch.distributed.run --max-restarts 1"},
        capture_output=True,
        text=True,
        check=False,
    )
    assert (ended.returncode, ended.stdout.count("sum 2.0")) == (0, 2), ended.stderr
