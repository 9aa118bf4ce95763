"""Each of PyTorch's collectives and messages as one of Ferrule's."""

import math
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import AllgatherOptions

import ferrule
from ferrule.torch import _cuda, _sparse
from ferrule.torch._fixed_group import FixedGroup
from ferrule.torch._messages import Batches, Message
from ferrule.torch._staging import Staging, counts_of
from ferrule.torch._work import Done, is_only_being_sent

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
        return {"op": op, "scale": reduce_op.__getstate__()[1]}
    return {"op": op}


def _device_factors(opts: Any) -> list[Tensor]:
    """The factor of a pre-multiplied sum, if that is on a device."""
    reduce_op: Any = getattr(opts, "reduceOp", None)
    if reduce_op is None or reduce_op.op != _Op.PREMUL_SUM:
        return []
    factor = reduce_op.__getstate__()[1]
    return [factor] if isinstance(factor, Tensor) and _cuda.device_of(factor) else []


def _scaled(given: dict[str, Any], staging: Staging) -> dict[str, Any]:
    """An ordered call reads a factor on its device in stream order, so the host need not wait."""
    if (scale := given.pop("scale", None)) is None:
        return given
    is_alike = isinstance(scale, Tensor) and scale.dtype == given["array"].dtype
    if staging.is_ordered and is_alike and _cuda.device_of(scale):
        return given | {"factor": scale}
    return given | {"scale": float(scale)}


def _only(tensors: Any) -> Tensor:
    """PyTorch's own groups also take a bare tensor for a list of one."""
    if isinstance(tensors, Tensor):
        return tensors
    if len(tensors) != 1:
        raise ferrule.InvalidArgument(f"a call takes one tensor of each rank, not {len(tensors)}")
    tensor: Tensor = tensors[0]
    return tensor


def _only_list(lists: Any) -> list[Tensor]:
    """Likewise for a list of tensors. Ranks other than the root may give none."""
    return [each for inner in lists for each in ([inner] if isinstance(inner, Tensor) else inner)]


def _options(kind: type, opts: Any, op: Any = None, root: Any = None, timeout: Any = None) -> Any:
    """The short forms of a group's methods take the root or the operation in place of options."""
    if hasattr(opts, "timeout"):
        return opts
    made = kind()
    if hasattr(made, "rootRank"):
        made.rootRank = opts or root or 0
    elif opts is not None:
        op = opts
    if op is not None:
        made.reduceOp = op
    if timeout is not None:
        made.timeout = timeout
    return made


def _uneven(tensors: Sequence[Tensor]) -> list[int] | None:
    counts = counts_of(tensors)
    return counts if len(set(counts)) > 1 else None


class Calls:
    """The methods that PyTorch's backends and process groups have in common."""

    _group: FixedGroup
    _batches: Batches

    def _timeout_of(self, opts: Any) -> timedelta:
        timeout: timedelta = getattr(opts, "timeout", _UNSET)
        return timeout if timeout > _UNSET else self._group.timeout

    def _collective(
        self,
        call: str,
        opts: Any,
        reads: Sequence[Tensor],
        writes: Sequence[Tensor],
        *each: Arguments,
    ) -> dist.Work:
        if writes and writes[0].is_meta:
            return Done(writes)
        group, timeout = self._group, self._timeout_of(opts)

        def start_all(staging: Staging) -> list[ferrule.Pending]:
            start = getattr(group.communicator.start, call)
            pendings, places = [], 0
            try:
                for given in [self._apart(call, _scaled(of(staging), staging)) for of in each]:
                    places += 1  # Also if it is refused.
                    codec = group.codec_for(call, given.get("array"), given.get("op"))
                    options = group.recovery_for(call) | codec
                    if staging.is_ordered:
                        options |= {"stream_ordered": True, "leave_on_failure": True}
                    pendings.append(start(timeout=timeout, **options, **given))
            except Exception as error:
                for _ in range(places, len(each)):
                    group.communicator.refuse(f"{call}: {error}")
                raise
            return pendings

        def begin(staging: Staging) -> list[ferrule.Pending]:
            return group.launch(lambda: start_all(staging))

        if group.orders(writes):
            reads = [*reads, *_device_factors(opts)]
        return group.start(call, begin, reads, writes, is_async=getattr(opts, "asyncOp", True))

    def _apart(self, call: str, given: dict[str, Any]) -> dict[str, Any]:
        """Copies an input that overlaps the output, unless Ferrule has that as a call in place."""
        array, out = given.get("array"), given.get("out")
        if array is not None and out is not None:
            part, whole = (array, out) if array.nbytes <= out.nbytes else (out, array)
            offset = part.data_ptr() - whole.data_ptr()
            is_in_place = call != "all_to_all" and offset == self._group.rank * part.nbytes
            if -part.nbytes < offset < whole.nbytes and not is_in_place:
                given["array"] = array.detach().clone()
        return given

    def _parts(self, tensors: Sequence[Tensor], like: Tensor | None = None) -> Sequence[Tensor]:
        if len(tensors) != self._group.size:
            raise ferrule.InvalidArgument(f"{len(tensors)} tensors for {self._group.size} ranks")
        if like is not None and any(tensor.numel() != like.numel() for tensor in tensors):
            raise ferrule.InvalidArgument(f"each tensor must have {like.numel()} elements")
        return tensors

    def allreduce(self, tensors: Any, opts: Any = None, **short: Any) -> dist.Work:
        tensor = _only(tensors)
        if type(opts) is not dist.AllreduceOptions:
            opts = _options(dist.AllreduceOptions, opts, **short)
        if tensor.is_sparse:
            return _sparse.all_reduce(
                self._group, tensor, _OPS[opts.reduceOp.op], self._timeout_of(opts)
            )
        if not opts.asyncOp and opts.timeout <= _UNSET:
            op = _OPS[opts.reduceOp.op]
            if op != "premul_sum" and self._group.all_reduce_now(tensor, op):
                return Done([tensor])
        return self.allreduce_coalesced([tensor], opts)

    def allreduce_coalesced(self, tensors: list[Tensor], opts: Any = None) -> dist.Work:
        def of(tensor: Tensor) -> Arguments:
            return lambda s: {"array": s.write(tensor, keep=True), **_reduction(opts, tensor)}

        return self._collective("all_reduce", opts, (), tensors, *map(of, tensors))

    def broadcast(self, tensors: Any, opts: Any = None, **short: Any) -> dist.Work:
        tensor, opts = _only(tensors), _options(dist.BroadcastOptions, opts, **short)
        root = opts.rootRank
        if root == self._group.rank and is_only_being_sent(tensor):
            tensor = tensor.clone()  # A call in place would wait for the receivers of those sends.
        return self._collective(
            "broadcast",
            opts,
            (),
            [tensor],
            lambda s: {"array": s.write(tensor, keep=root == self._group.rank), "root": root},
        )

    def reduce(self, tensors: Any, opts: Any = None, op: Any = None, **short: Any) -> dist.Work:
        tensor, opts = _only(tensors), _options(dist.ReduceOptions, opts, op, **short)
        return self._collective(
            "reduce",
            opts,
            (),
            [tensor],
            lambda s: {
                "array": s.write(tensor, keep=True),
                "root": opts.rootRank,
                **_reduction(opts, tensor),
            },
        )

    def allgather(
        self, output_lists: Any, inputs: Any, opts: Any = None, **short: Any
    ) -> dist.Work:
        tensor, outputs = _only(inputs), _only_list(output_lists)
        opts = _options(AllgatherOptions, opts, **short)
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
    ) -> dist.Work:
        outputs = [tensor for of_rank in output_lists for tensor in of_rank]
        return self._collective(
            "all_gather",
            opts,
            inputs,
            outputs,
            lambda s: {"array": s.read(*inputs), "out": s.write(*outputs)},
        )

    def all_gather_single(self, output: Tensor, tensor: Tensor, opts: Any = None) -> dist.Work:
        return self.all_gather_single_coalesced([output], [tensor], opts)

    def all_gather_single_coalesced(
        self, outputs: list[Tensor], inputs: list[Tensor], opts: Any = None
    ) -> dist.Work:
        def of(output: Tensor, tensor: Tensor) -> Arguments:
            return lambda s: {"array": s.read(tensor), "out": s.write(output)}

        return self._collective("all_gather", opts, inputs, outputs, *map(of, outputs, inputs))

    def reduce_scatter(
        self, outputs: Any, input_lists: Any, opts: Any = None, **short: Any
    ) -> dist.Work:
        output, inputs = _only(outputs), _only_list(input_lists)
        opts = _options(dist.ReduceScatterOptions, opts, **short)
        return self._collective(
            "reduce_scatter",
            opts,
            inputs,
            [output],
            lambda s: {
                "array": s.read(*self._parts(inputs)),
                "out": s.write(output),
                "counts": _uneven(inputs),
                **_reduction(opts, output),
            },
        )

    def reduce_scatter_single(self, output: Tensor, tensor: Tensor, opts: Any = None) -> dist.Work:
        return self.reduce_scatter_single_coalesced([output], [tensor], opts)

    def reduce_scatter_single_coalesced(
        self, outputs: list[Tensor], inputs: list[Tensor], opts: Any = None
    ) -> dist.Work:
        def of(output: Tensor, tensor: Tensor) -> Arguments:
            return lambda s: {
                "array": s.read(tensor),
                "out": s.write(output),
                **_reduction(opts, output),
            }

        return self._collective("reduce_scatter", opts, inputs, outputs, *map(of, outputs, inputs))

    def gather(self, output_lists: Any, inputs: Any, opts: Any = None, **short: Any) -> dist.Work:
        tensor, outputs = _only(inputs), _only_list(output_lists)
        opts = _options(dist.GatherOptions, opts, **short)
        is_root = opts.rootRank == self._group.rank
        return self._collective(
            "gather",
            opts,
            [tensor],
            outputs,
            lambda s: {
                "array": s.read(tensor),
                "out": s.write(*self._parts(outputs, tensor)) if is_root else None,
                "root": opts.rootRank,
            },
        )

    def gather_single(self, output: Tensor, tensor: Tensor, opts: Any) -> dist.Work:
        return self._collective(
            "gather",
            opts,
            [tensor],
            [output],
            lambda s: {"array": s.read(tensor), "out": s.write(output), "root": opts.rootRank},
        )

    def scatter(self, outputs: Any, input_lists: Any, opts: Any = None, **short: Any) -> dist.Work:
        output, inputs = _only(outputs), _only_list(input_lists)
        opts = _options(dist.ScatterOptions, opts, **short)
        is_root = opts.rootRank == self._group.rank
        return self._collective(
            "scatter",
            opts,
            inputs,
            [output],
            lambda s: {
                "array": s.read(*self._parts(inputs, output)) if is_root else None,
                "out": s.write(output),
                "root": opts.rootRank,
            },
        )

    def alltoall(self, outputs: list[Tensor], inputs: list[Tensor], opts: Any = None) -> dist.Work:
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
        if not rows and len(tensor) % self._group.size:
            raise ferrule.InvalidArgument(
                f"{len(tensor)} rows do not divide among {self._group.size} ranks"
            )
        per_row = (
            counts_of([tensor])[0] // len(tensor) if len(tensor) else math.prod(tensor.shape[1:])
        )
        return [
            count * per_row
            for count in rows or [len(tensor) // self._group.size] * self._group.size
        ]

    def all_to_all_single(
        self,
        output: Tensor,
        tensor: Tensor,
        output_rows: Sequence[int],
        input_rows: Sequence[int],
        opts: Any = None,
    ) -> dist.Work:
        # Always with counts, since some ranks may give them and others not.
        return self._collective(
            "all_to_all",
            opts,
            [tensor],
            [output],
            lambda s: {
                "array": s.read(tensor),
                "out": s.write(output),
                "send_counts": self._counts_by_rows(tensor, input_rows),
                "receive_counts": self._counts_by_rows(output, output_rows),
            },
        )

    def barrier(self, opts: Any = None, timeout: timedelta | None = None) -> dist.Work:
        """Once it has passed, all earlier collectives have put their results in place."""
        if isinstance(opts, timedelta):
            opts, timeout = None, opts

        def arguments(staging: Staging) -> dict[str, Any]:
            for work in self._group.calls_in_flight():
                staging.afterwards(work.finish)
            return {}

        opts = _options(dist.BarrierOptions, opts, timeout=timeout)
        return self._collective("barrier", opts, (), (), arguments)

    def send(self, tensors: list[Tensor], rank: int, tag: int = 0) -> dist.Work:
        return self._batches.add(Message(True, rank, tag, _only(tensors)))

    def recv(self, tensors: list[Tensor], rank: int, tag: int = 0) -> dist.Work:
        return self._batches.add(Message(False, rank, tag, _only(tensors)))

    def recv_anysource(self, tensors: list[Tensor], tag: int = 0) -> dist.Work:
        return self.recv(tensors, ferrule.ANY_RANK, tag)

    # The names by which other versions of PyTorch, or its C++ side, ask for the same.
    allreduce_sparse = allreduce
    _allgather_base = all_gather_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    _reduce_scatter_base = reduce_scatter_single
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
    alltoall_base = all_to_all_single
    gather_into_tensor = gather_single
    recvAnysource = recv_anysource
