"""Low-latency messages, collectives and services.

    import numpy, spinwire

    with spinwire.Core() as core:
        total = numpy.array([core.rank])
        core.world.allreduce(total)

Start that with `spinwire run -n 4 -- python program.py`, or under srun, mpirun or torchrun.
`import spinwire.torch` adds a backend to torch.distributed.
"""

from ._native import VERSION, Status
from .core import Core
from .errors import (
    CallError,
    ClosedError,
    Error,
    InvalidArgumentError,
    MismatchError,
    PeerError,
    RevokedError,
    SetupError,
    TimedOutError,
)
from .groups import Group, Op
from .requests import Request
from .services import Client, Procedure, Service

__version__ = VERSION
__all__ = [
    "CallError",
    "Client",
    "ClosedError",
    "Core",
    "Error",
    "Group",
    "InvalidArgumentError",
    "MismatchError",
    "Op",
    "PeerError",
    "Procedure",
    "Request",
    "RevokedError",
    "Service",
    "SetupError",
    "Status",
    "TimedOutError",
]
