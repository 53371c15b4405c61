"""`collectives.py LIBRARY TEST BYTES ITERATIONS` prints the slowest rank's mean, in ns.

LIBRARY is spinwire or mpi4py on NumPy's arrays, or torch-spinwire or torch-gloo. TEST is allreduce, or with
torch also ddp: a training step of a perceptron with two layers. The loss then follows the time.
"""

import os
import sys
import time
from collections.abc import Callable
from typing import Any


def mean_time(step: Callable[[], object], iterations: int) -> float:
    for _ in range(iterations // 10 + 1):
        step()
    start = time.perf_counter_ns()
    for _ in range(iterations):
        step()
    return (time.perf_counter_ns() - start) / iterations


def on_numpy(library: str, size: int, iterations: int) -> None:
    import numpy

    data, out = numpy.zeros(size // 8), numpy.zeros(size // 8)
    if library == "mpi4py":
        from mpi4py import MPI

        rank, allreduce = MPI.COMM_WORLD.rank, MPI.COMM_WORLD.Allreduce
        slowest = MPI.COMM_WORLD.allreduce(mean_time(lambda: allreduce(data, out), iterations), MPI.MAX)
    else:
        import spinwire

        with spinwire.Core() as core:
            rank, ours = core.rank, core.world.allreduce
            times = numpy.array([mean_time(lambda: ours(data, out), iterations)])
            ours(times, op="max")
            slowest = times[0]
    if rank == 0:
        print(f"{slowest:.0f}")


def training(rank: int, losses: list[Any]) -> Callable[[], None]:
    import torch
    from torch import nn

    torch.manual_seed(0)
    model = nn.parallel.DistributedDataParallel(
        nn.Sequential(nn.Linear(256, 512), nn.ReLU(), nn.Linear(512, 10))
    )
    optimiser = torch.optim.SGD(model.parameters(), 0.01)
    torch.manual_seed(rank)
    inputs, labels = torch.randn(32, 256), torch.randint(10, (32,))

    def step() -> None:
        optimiser.zero_grad()
        losses[:] = [nn.functional.cross_entropy(model(inputs), labels)]
        losses[0].backward()
        optimiser.step()

    return step


def on_torch(backend: str, test: str, size: int, iterations: int) -> None:
    import torch
    import torch.distributed as dist

    import spinwire.torch  # noqa: F401

    rank, data = int(os.environ["RANK"]), torch.zeros(size // 4)
    losses: list[Any] = []
    dist.init_process_group(backend)
    step = training(rank, losses) if test == "ddp" else lambda: dist.all_reduce(data)
    dist.all_reduce(slowest := torch.tensor(mean_time(step, iterations)), dist.ReduceOp.MAX)
    if rank == 0:
        figures = " ".join([f"{slowest.item():.0f}", *(f"{loss.item():.8f}" for loss in losses)])
        # On a line of its own, since Gloo prints too.
        os.write(1, f"\nfigures: {figures}\n".encode())
    dist.destroy_process_group()
    # Gloo's threads can deadlock with the interpreter's end.
    os._exit(0)


if __name__ == "__main__":
    library, test, size, iterations = sys.argv[1:]
    if library.startswith("torch-"):
        on_torch(library.removeprefix("torch-"), test, int(size), int(iterations))
    else:
        on_numpy(library, int(size), int(iterations))
