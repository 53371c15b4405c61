"""One of torch's operations, while it is put together from spinwire's."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch
from torch.distributed import ReduceOp
from torch.utils.dlpack import to_dlpack

from ..errors import InvalidArgumentError
from ..groups import Op
from ..requests import Request

Tensor: TypeAlias = Any

_OPS: dict[int, Op] = {
    int(ReduceOp.SUM): "sum",
    int(ReduceOp.AVG): "sum",
    int(ReduceOp.PRODUCT): "prod",
    int(ReduceOp.MIN): "min",
    int(ReduceOp.MAX): "max",
    int(ReduceOp.BAND): "and",
    int(ReduceOp.BOR): "or",
    int(ReduceOp.BXOR): "xor",
}
_AVERAGE = int(ReduceOp.AVG)


def check(tensor: Tensor) -> Tensor:
    if not tensor.is_cpu:
        raise InvalidArgumentError(
            f"the spinwire backend takes CPU tensors, and this one is on {tensor.device}; "
            "move it, or give it a process group with a backend for that device"
        )
    if tensor.layout is not torch.strided:
        raise InvalidArgumentError("only all_reduce takes a sparse tensor")
    return tensor


def _is_plain(tensor: Tensor) -> bool:
    return bool(check(tensor).is_contiguous() and not tensor.is_conj() and not tensor.is_neg())


def _check_types(tensors: Sequence[Tensor]) -> None:
    if len({check(tensor).dtype for tensor in tensors}) != 1:
        raise InvalidArgumentError("a list must have tensors, all of one dtype")


def counts_of(tensors: Sequence[Tensor]) -> list[int]:
    return [tensor.numel() for tensor in tensors]


class Operation:
    """Its requests, and what is left to do once they have ended."""

    __slots__ = ("finish", "requests")

    def __init__(self) -> None:
        self.requests: list[Request[Any]] = []
        self.finish: list[Callable[[], object]] = []

    def read(self, tensor: Tensor) -> object:
        """An alias keeps the memory even if the tensor is given other memory meanwhile."""
        alias = tensor.detach()
        return to_dlpack(alias if _is_plain(alias) else alias.resolve_conj().resolve_neg().contiguous())

    def written(self, tensor: Tensor) -> object:
        """It may be read too."""
        if _is_plain(alias := tensor.detach()):
            return to_dlpack(alias)
        copy = torch.empty(alias.shape, dtype=alias.dtype, device="cpu").copy_(alias)
        self.finish.append(lambda: alias.data.copy_(copy))
        return to_dlpack(copy)

    def read_blocks(self, tensors: Sequence[Tensor]) -> object:
        _check_types(tensors)
        return self.read(torch.cat([tensor.detach().reshape(-1) for tensor in tensors]))

    def written_blocks(self, tensors: Sequence[Tensor]) -> object:
        _check_types(tensors)
        counts, tensors = counts_of(tensors), list(tensors)
        whole = torch.empty(sum(counts), dtype=tensors[0].dtype, device="cpu")

        def spread() -> None:
            for tensor, block in zip(tensors, whole.split(counts), strict=True):
                tensor.data.copy_(block.view(tensor.shape))

        self.finish.append(spread)
        return to_dlpack(whole)

    def reduction(self, op: Any, output: Tensor | None, size: int) -> Op:
        """This comes after the output has been described."""
        number = int(op.op)
        if number not in _OPS:
            raise InvalidArgumentError(f"the spinwire backend has no {op.op}")
        if number == _AVERAGE and output is not None:
            rounding = None if output.is_floating_point() or output.is_complex() else "trunc"
            self.finish.append(lambda: output.data.div_(size, rounding_mode=rounding))
        return _OPS[number]
