"""Makes the backend's name known to torch, which runs this at the end of its own import."""

from typing import Any


def _create(options: Any, _: object) -> Any:
    from .torch.forming import create

    return create(options)


def register() -> None:
    import torch.distributed as dist

    if dist.is_available():
        dist.Backend.register_backend("spinwire", _create, extended_api=True, devices=["cpu"])
