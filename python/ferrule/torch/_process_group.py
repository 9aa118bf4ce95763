"""The `torch.distributed` backend: each of PyTorch's calls as one of Ferrule's.

It is a Python subclass, so that one build serves every version of PyTorch.
"""
# mypy: disable-error-code="override, assignment"

import math
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

import ferrule
from ferrule._options import for_native
from ferrule.torch._fixed_group import FixedGroup
from ferrule.torch._staging import Staging, counts_of
from ferrule.torch._work import Done, Work

_Op: Any = dist.ReduceOp.RedOpType
_OPS = {
    _Op.SUM: "sum",
    _Op.AVG: "avg",
    _Op.PRODUCT: "prod",
    _Op.MIN: "min",
    _Op.MAX: "max",
    _Op.BAND: "bit_and",
    _Op.BOR: "bit_or",
    _Op.BXOR: "bit_xor",
    _Op.PREMUL_SUM: "premul_sum",
}
_BOOL_OPS = {"sum": "max", "prod": "min"}

_UNSET = timedelta(0)

# Stages the tensors of one call, and returns the arguments for Ferrule.
Arguments = Callable[[Staging], dict[str, Any]]


def _reduction(opts: Any, tensor: Tensor) -> dict[str, Any]:
    reduce_op: Any = dist.ReduceOp(_Op.SUM) if opts is None else opts.reduceOp
    op = _OPS[reduce_op.op]
    if tensor.dtype == torch.bool:
        if op == "avg":
            raise ferrule.InvalidArgument("booleans have no average")
        return {"op": _BOOL_OPS.get(op, op)}
    if tensor.is_complex() and op not in ("sum", "avg", "premul_sum"):
        raise ferrule.InvalidArgument(f"{op} is not defined on {tensor.dtype}")
    if op == "premul_sum":
        return {"op": op, "scale": float(reduce_op.__getstate__()[1])}
    return {"op": op}


def _listed(tensors: Any) -> list[Any]:
    """PyTorch's own groups also take a bare tensor for a list of one."""
    return [tensors] if isinstance(tensors, Tensor) else list(tensors)


def _uneven(tensors: Sequence[Tensor]) -> list[int] | None:
    counts = counts_of(tensors)
    return counts if len(set(counts)) > 1 else None


class ProcessGroup(dist.ProcessGroup):
    supports_coalescing = False
    supports_splitting = False

    def __init__(self, group: Any, options: dict[str, Any]) -> None:
        """`options` are the `pg_options`: `ferrule.JoinOptions`, and `restore`."""
        super().__init__(group.group_rank, group.group_size)
        options = dict(options)
        self._restore = options.pop("restore", False)
        self.set_timeout(group.timeout)
        self._name, self._description = group.group_id, "undefined"
        self._store = group.store
        self._ranks: int = group.group_size
        self._group = FixedGroup(group, options)

    def _collective(
        self,
        call: str,
        opts: Any,
        reads: Sequence[Tensor],
        writes: Sequence[Tensor],
        *each: Arguments,
    ) -> Work:
        communicator = self._group.communicator
        timeout = getattr(opts, "timeout", None)
        if timeout is None or timeout <= _UNSET:
            timeout = self._timeout

        def begin(staging: Staging) -> list[ferrule.Pending]:
            start = getattr(communicator.start, call)
            pendings, places = [], 0
            try:
                for given in [arguments(staging) for arguments in each]:
                    places += 1  # Also if it is refused.
                    pendings.append(start(timeout=timeout, restore=self._restore, **given))
            except Exception as error:
                for _ in range(places, len(each)):
                    communicator.refuse(f"{call}: {error}")
                raise
            return pendings

        return self._group.start(begin, reads, writes, reduces="reduce" in call)

    def _parts(self, tensors: Sequence[Tensor], like: Tensor | None = None) -> Sequence[Tensor]:
        if len(tensors) != self._ranks:
            raise ferrule.InvalidArgument(f"{len(tensors)} tensors for {self._ranks} ranks")
        if like is not None and any(tensor.numel() != like.numel() for tensor in tensors):
            raise ferrule.InvalidArgument(f"each tensor must have {like.numel()} elements")
        return tensors

    def allreduce(self, tensors: Any, opts: Any = None) -> dist.Work:
        [tensor] = _listed(tensors)
        if type(opts) is not dist.AllreduceOptions:
            opts, op = dist.AllreduceOptions(), opts
            opts.reduceOp = _Op.SUM if op is None else op
        elif not opts.asyncOp and opts.timeout <= _UNSET:
            op = _OPS[opts.reduceOp.op]  # type: ignore[union-attr]
            if op != "premul_sum" and self._group.all_reduce_now(tensor, op, self._usual_options):
                return Done(tensor)
        return self.allreduce_coalesced([tensor], opts)

    def allreduce_coalesced(self, tensors: list[Tensor], opts: Any = None) -> Work:
        def of(tensor: Tensor) -> Arguments:
            return lambda s: {"array": s.write(tensor, keep=True), **_reduction(opts, tensor)}

        return self._collective("all_reduce", opts, (), tensors, *map(of, tensors))

    def broadcast(self, tensors: Any, opts: Any = 0) -> Work:
        [tensor] = _listed(tensors)
        root = opts if isinstance(opts, int) else opts.rootRank
        return self._collective(
            "broadcast",
            opts,
            (),
            [tensor],
            lambda s: {"array": s.write(tensor, keep=root == self.rank()), "root": root},
        )

    def reduce(self, tensors: list[Tensor], opts: Any) -> Work:
        [tensor] = tensors
        return self._collective(
            "reduce",
            opts,
            (),
            tensors,
            lambda s: {
                "array": s.write(tensor, keep=True),
                "root": opts.rootRank,
                **_reduction(opts, tensor),
            },
        )

    def allgather(self, output_lists: list[Any], inputs: Any, opts: Any = None) -> Work:
        [outputs] = [output_lists] if isinstance(inputs, Tensor) else output_lists
        [tensor] = _listed(inputs)
        return self._collective(
            "all_gather",
            opts,
            [tensor],
            outputs,
            lambda s: {
                "array": s.read(tensor),
                "out": s.write(*self._parts(outputs)),
                "counts": _uneven(outputs),
            },
        )

    def allgather_coalesced(
        self, output_lists: list[list[Tensor]], inputs: list[Tensor], opts: Any = None
    ) -> Work:
        outputs = [tensor for of_rank in output_lists for tensor in of_rank]
        return self._collective(
            "all_gather",
            opts,
            inputs,
            outputs,
            lambda s: {"array": s.read(*inputs), "out": s.write(*outputs)},
        )

    def all_gather_single(self, output: Tensor, tensor: Tensor, opts: Any = None) -> Work:
        return self.all_gather_single_coalesced([output], [tensor], opts)

    def all_gather_single_coalesced(
        self, outputs: list[Tensor], inputs: list[Tensor], opts: Any = None
    ) -> Work:
        def of(output: Tensor, tensor: Tensor) -> Arguments:
            return lambda s: {"array": s.read(tensor), "out": s.write(output)}

        return self._collective("all_gather", opts, inputs, outputs, *map(of, outputs, inputs))

    def reduce_scatter(
        self, outputs: list[Tensor], input_lists: list[list[Tensor]], opts: Any = None
    ) -> Work:
        [output], [inputs] = outputs, input_lists
        return self._collective(
            "reduce_scatter",
            opts,
            inputs,
            outputs,
            lambda s: {
                "array": s.read(*self._parts(inputs)),
                "out": s.write(output),
                "counts": _uneven(inputs),
                **_reduction(opts, output),
            },
        )

    def reduce_scatter_single(self, output: Tensor, tensor: Tensor, opts: Any = None) -> Work:
        return self.reduce_scatter_single_coalesced([output], [tensor], opts)

    def reduce_scatter_single_coalesced(
        self, outputs: list[Tensor], inputs: list[Tensor], opts: Any = None
    ) -> Work:
        def of(output: Tensor, tensor: Tensor) -> Arguments:
            return lambda s: {
                "array": s.read(tensor),
                "out": s.write(output),
                **_reduction(opts, output),
            }

        return self._collective("reduce_scatter", opts, inputs, outputs, *map(of, outputs, inputs))

    def gather(self, output_lists: list[list[Tensor]], inputs: list[Tensor], opts: Any) -> Work:
        [tensor], outputs = inputs, output_lists[0] if output_lists else []
        is_root = opts.rootRank == self.rank()
        return self._collective(
            "gather",
            opts,
            inputs,
            outputs,
            lambda s: {
                "array": s.read(tensor),
                "out": s.write(*self._parts(outputs, tensor)) if is_root else None,
                "root": opts.rootRank,
            },
        )

    def gather_single(self, output: Tensor, tensor: Tensor, opts: Any) -> Work:
        return self._collective(
            "gather",
            opts,
            [tensor],
            [output],
            lambda s: {"array": s.read(tensor), "out": s.write(output), "root": opts.rootRank},
        )

    def scatter(self, outputs: list[Tensor], input_lists: list[list[Tensor]], opts: Any) -> Work:
        [output], inputs = outputs, input_lists[0] if input_lists else []
        is_root = opts.rootRank == self.rank()
        return self._collective(
            "scatter",
            opts,
            inputs,
            outputs,
            lambda s: {
                "array": s.read(*self._parts(inputs, output)) if is_root else None,
                "out": s.write(output),
                "root": opts.rootRank,
            },
        )

    def alltoall(self, outputs: list[Tensor], inputs: list[Tensor], opts: Any = None) -> Work:
        return self._collective(
            "all_to_all",
            opts,
            inputs,
            outputs,
            lambda s: {
                "array": s.read(*self._parts(inputs)),
                "out": s.write(*self._parts(outputs)),
                "send_counts": counts_of(inputs),
                "receive_counts": counts_of(outputs),
            },
        )

    def _counts_by_rows(self, tensor: Tensor, rows: Sequence[int]) -> list[int]:
        if not rows and len(tensor) % self._ranks:
            raise ferrule.InvalidArgument(
                f"{len(tensor)} rows do not divide among {self._ranks} ranks"
            )
        per_row = (
            counts_of([tensor])[0] // len(tensor) if len(tensor) else math.prod(tensor.shape[1:])
        )
        return [count * per_row for count in rows or [len(tensor) // self._ranks] * self._ranks]

    def all_to_all_single(
        self,
        output: Tensor,
        tensor: Tensor,
        output_rows: Sequence[int],
        input_rows: Sequence[int],
        opts: Any = None,
    ) -> Work:
        # Always with counts, since some ranks may give them and others not. Counts rule out a call
        # in place.
        in_place = output.data_ptr() == tensor.data_ptr()
        return self._collective(
            "all_to_all",
            opts,
            [tensor],
            [output],
            lambda s: {
                "array": s.read(tensor.clone() if in_place else tensor),
                "out": s.write(output),
                "send_counts": self._counts_by_rows(tensor, input_rows),
                "receive_counts": self._counts_by_rows(output, output_rows),
            },
        )

    def barrier(self, opts: Any = None) -> Work:
        """Once it has passed, all earlier collectives have put their results in place."""
        self._group.finish_collectives()
        return self._collective("barrier", opts, (), (), lambda _: {})

    def monitored_barrier(self, timeout: timedelta, wait_all_ranks: bool = False) -> None:
        """Any barrier that times out names the ranks that did not come."""
        opts = dist.BarrierOptions()
        opts.timeout = timeout
        self.barrier(opts).wait()

    def send(self, tensors: list[Tensor], rank: int, tag: int = 0) -> Work:
        [tensor], start = tensors, self._group.communicator.start
        return self._group.start(
            lambda s: [start.send(s.read(tensor), rank, tag, timeout=self._timeout)],
            tensors,
            (),
            is_message=True,
        )

    def recv(self, tensors: list[Tensor], rank: int, tag: int = 0) -> Work:
        [tensor], start = tensors, self._group.communicator.start
        return self._group.start(
            lambda s: [start.receive(s.write(tensor), rank, tag, timeout=self._timeout)],
            (),
            tensors,
            is_message=True,
        )

    def recv_anysource(self, tensors: list[Tensor], tag: int = 0) -> Work:
        return self.recv(tensors, ferrule.ANY_RANK, tag)

    # The names by which other versions of PyTorch, or its C++ side, ask for the same.
    _allgather_base = all_gather_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    _reduce_scatter_base = reduce_scatter_single
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
    alltoall_base = all_to_all_single
    gather_into_tensor = gather_single
    recvAnysource = recv_anysource

    def shutdown(self) -> None:
        self._group.close()

    def abort(self) -> None:
        self._group.close(abort=True)

    def set_timeout(self, timeout: timedelta) -> None:
        self._timeout = timeout
        self._usual_options = for_native({"timeout": timeout, "restore": self._restore})

    # The base class looks all that follows up in C++ backends, of which this group has none.

    def getBackendName(self) -> str:
        return "ferrule"

    def getGroupName(self) -> Any:
        return self._name

    def getGroupDesc(self) -> str:
        return self._description

    def _set_group_name(self, name: str) -> None:
        self._name = name

    def _set_group_desc(self, description: str) -> None:
        self._description = description

    def _get_backend(self, device: torch.device) -> "ProcessGroup":
        return self

    def get_group_store(self) -> Any:
        return self._store

    name = _get_backend_name = getBackendName
    get_backend = _get_backend
    group_name = property(getGroupName)
    group_desc = property(getGroupDesc)
