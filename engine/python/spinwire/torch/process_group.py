"""torch's collectives, as spinwire's."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import torch
import torch.distributed as dist

from ..core import Core
from ..errors import InvalidArgumentError
from ..groups import Group
from .operation import Operation, Tensor, check, counts_of
from .work import Completer, Work

Tensors: TypeAlias = Sequence[Tensor]


def _op_of(opts: Any) -> Any:
    """torch's methods take options, an operation or nothing."""
    return (
        opts.reduceOp
        if hasattr(opts, "reduceOp")
        else dist.ReduceOp(getattr(opts, "op", opts) or dist.ReduceOp.SUM)
    )


def _root_of(opts: Any) -> int:
    return int(getattr(opts, "rootRank", opts or 0))


class ProcessGroup(dist.ProcessGroup):
    """`core` is given if it is this group's to close."""

    def __init__(self, group: Group, core: Core | None, timeout: float) -> None:
        super().__init__(group.index, group.size)
        self.group, self.is_open = group, True
        self._core, self._start, self._timeout = core, group.start, timeout
        self._completer = Completer()
        self._name = self._description = ""

    def getBackendName(self) -> str:
        return "spinwire"

    def _set_group_name(self, name: str) -> None:
        self._name = name

    def _set_group_desc(self, description: str) -> None:
        self._description = description

    @property
    def group_name(self) -> str:
        return self._name

    @property
    def group_desc(self) -> str:
        return self._description

    def shutdown(self) -> None:
        self.is_open = False
        if self._core is not None:
            self._core.timeout = self._timeout
            self._core.close()

    def abort(self) -> None:
        self.group.revoke()

    def _work(self, it: Operation, outputs: Tensors, opts: Any = None, is_message: bool = False) -> Work:
        """The options may have a time-out of their own."""
        own = opts.timeout.total_seconds() if hasattr(opts, "timeout") else 0
        work = Work(
            it.requests,
            it.finish,
            outputs,
            own if own > 0 else self._timeout,
            None if is_message else self._completer,
        )
        # The results must arrive even if nobody ever waits.
        if it.finish and getattr(opts, "asyncOp", True):
            work.get_future()
        return work

    def _one_each(self, tensors: Tensors) -> Tensors:
        if len(tensors) != self.group.size:
            raise InvalidArgumentError(
                f"the list has {len(tensors)} tensors, but the group {self.group.size} ranks"
            )
        return tensors

    def _fitting(self, tensor: Tensor, count: int) -> Tensor:
        if tensor.numel() != count:
            raise InvalidArgumentError(f"a tensor has {tensor.numel()} elements, where {count} are needed")
        return tensor

    def barrier(self, opts: Any = None) -> Work:
        it = Operation()
        it.requests.append(self._start.barrier())
        return self._work(it, [], opts)

    def broadcast(self, tensors: Tensors | Tensor, opts: Any = None) -> Work:
        it, tensors = Operation(), [tensors] if torch.is_tensor(tensors) else tensors
        for tensor in tensors:
            it.requests.append(self._start.broadcast(it.written(tensor), _root_of(opts)))
        return self._work(it, tensors, opts)

    def allreduce(self, tensors: Tensors | Tensor, opts: Any = None) -> Work:
        it, tensors = Operation(), [tensors] if torch.is_tensor(tensors) else tensors
        for tensor in tensors:
            if tensor.is_sparse:
                self._add_sparse(it, tensor, _op_of(opts))
                continue
            data = it.written(tensor)
            it.requests.append(
                self._start.allreduce(data, None, it.reduction(_op_of(opts), tensor, self.group.size))
            )
        return self._work(it, tensors, opts)

    allreduce_coalesced = allreduce

    def _add_sparse(self, it: Operation, tensor: Tensor, op: Any) -> None:
        """Blocks until all have said how many entries they have."""
        if op != dist.ReduceOp.SUM:
            raise InvalidArgumentError("sparse tensors can only be summed")
        own, counts = (
            tensor.detach().coalesce(),
            torch.empty(self.group.size, dtype=torch.int64, device="cpu"),
        )
        self._allgather_base(counts, counts.new_tensor([check(own.values()).shape[0]])).wait()
        parts = own.indices().t(), own.values()
        indices, values = wholes = [part.new_empty((int(counts.sum()), *part.shape[1:])) for part in parts]
        for part, whole in zip(parts, wholes, strict=True):
            lengths = (counts * part.shape[1:].numel()).tolist()
            it.requests.append(self._start.allgather(it.read(part), it.written(whole), lengths))
        it.finish.append(
            lambda: tensor.copy_(torch.sparse_coo_tensor(indices.t(), values, tensor.shape).coalesce())
        )

    def reduce(self, tensors: Tensors, opts: Any = None) -> Work:
        it, root = Operation(), _root_of(opts)
        for tensor in tensors:
            is_root = root == self.group.index
            data = it.written(tensor) if is_root else it.read(tensor)
            op = it.reduction(_op_of(opts), tensor if is_root else None, self.group.size)
            it.requests.append(self._start.reduce(data, None, op, root))
        return self._work(it, tensors, opts)

    def allgather(self, lists: Sequence[Tensors], inputs: Tensors, opts: Any = None) -> Work:
        it = Operation()
        for outputs, tensor in zip(lists, inputs, strict=True):
            counts = counts_of(self._one_each(outputs))
            data = it.read(self._fitting(tensor, counts[self.group.index]))
            it.requests.append(self._start.allgather(data, it.written_blocks(outputs), counts))
        return self._work(it, [tensor for outputs in lists for tensor in outputs], opts)

    def allgather_coalesced(self, lists: Sequence[Tensors], inputs: Tensors, opts: Any = None) -> Work:
        return self.allgather(list(zip(*lists, strict=True)), inputs, opts)

    def allgather_into_tensor_coalesced(self, outputs: Tensors, inputs: Tensors, opts: Any = None) -> Work:
        it = Operation()
        for output, tensor in zip(outputs, inputs, strict=True):
            out = it.written(self._fitting(output, tensor.numel() * self.group.size))
            it.requests.append(self._start.allgather(it.read(tensor), out))
        return self._work(it, outputs, opts)

    def _allgather_base(self, output: Tensor, tensor: Tensor, opts: Any = None) -> Work:
        return self.allgather_into_tensor_coalesced([output], [tensor], opts)

    def gather(self, lists: Sequence[Tensors], inputs: Tensors, opts: Any = None) -> Work:
        it, root = Operation(), _root_of(opts)
        outputs = self._one_each(lists[0]) if root == self.group.index else []
        out = (
            it.written_blocks([self._fitting(one, inputs[0].numel()) for one in outputs]) if outputs else None
        )
        it.requests.append(self._start.gather(it.read(inputs[0]), out, root))
        return self._work(it, outputs, opts)

    def scatter(self, outputs: Tensors, lists: Sequence[Tensors], opts: Any = None) -> Work:
        it, root = Operation(), _root_of(opts)
        inputs = self._one_each(lists[0]) if root == self.group.index else []
        data = it.read_blocks([self._fitting(one, outputs[0].numel()) for one in inputs]) if inputs else None
        it.requests.append(self._start.scatter(data, it.written(outputs[0]), root))
        return self._work(it, outputs, opts)

    def reduce_scatter(self, outputs: Tensors, lists: Sequence[Tensors], opts: Any = None) -> Work:
        it = Operation()
        for output, inputs in zip(outputs, lists, strict=True):
            counts = counts_of(self._one_each(inputs))
            out = it.written(self._fitting(output, counts[self.group.index]))
            op = it.reduction(_op_of(opts), output, self.group.size)
            it.requests.append(self._start.reduce_scatter(it.read_blocks(inputs), out, op, counts))
        return self._work(it, outputs, opts)

    def reduce_scatter_tensor_coalesced(self, outputs: Tensors, inputs: Tensors, opts: Any = None) -> Work:
        it = Operation()
        for output, tensor in zip(outputs, inputs, strict=True):
            data, out = it.read(self._fitting(tensor, output.numel() * self.group.size)), it.written(output)
            op = it.reduction(_op_of(opts), output, self.group.size)
            it.requests.append(self._start.reduce_scatter(data, out, op))
        return self._work(it, outputs, opts)

    def _reduce_scatter_base(self, output: Tensor, tensor: Tensor, opts: Any = None) -> Work:
        return self.reduce_scatter_tensor_coalesced([output], [tensor], opts)

    def alltoall(self, outputs: Tensors, inputs: Tensors, opts: Any = None) -> Work:
        it, counts = Operation(), (counts_of(self._one_each(inputs)), counts_of(self._one_each(outputs)))
        it.requests.append(self._start.alltoall(it.read_blocks(inputs), it.written_blocks(outputs), *counts))
        return self._work(it, outputs, opts)

    def alltoall_base(
        self, output: Tensor, tensor: Tensor, received: Sequence[int], sent: Sequence[int], opts: Any = None
    ) -> Work:
        def counts(whole: Tensor, rows: Sequence[int]) -> list[int]:
            rows = rows or [len(whole) // self.group.size] * self.group.size
            if len(rows) != self.group.size or sum(rows) != len(whole):
                raise InvalidArgumentError(
                    f"{len(whole)} rows cannot be split as {rows} among {self.group.size} ranks"
                )
            return [count * whole.shape[1:].numel() for count in rows]

        it, lists = Operation(), (counts(tensor, sent), counts(output, received))
        it.requests.append(self._start.alltoall(it.read(tensor), it.written(output), *lists))
        return self._work(it, [output], opts)

    def send(self, tensors: Tensors, to: int, tag: int = 0) -> Work:
        it = Operation()
        it.requests.extend(self._start.send(it.read(tensor), to, tag) for tensor in tensors)
        return self._work(it, tensors, is_message=True)

    def recv(self, tensors: Tensors, source: int | None, tag: int = 0) -> Work:
        it = Operation()
        it.requests.extend(self._start.recv(it.written(tensor), source, tag) for tensor in tensors)
        return self._work(it, tensors, is_message=True)

    def recv_anysource(self, tensors: Tensors, tag: int = 0) -> Work:
        return self.recv(tensors, None, tag)
