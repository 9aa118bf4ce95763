"""The all-reduce of a sparse tensor: every rank gathers all entries, and adds them up itself.

A first all-gather tells the ranks how many entries each has. The cost grows with the sum of those.
"""

import zlib
from datetime import timedelta

import torch
from torch import Tensor

import ferrule
from ferrule.torch._fixed_group import FixedGroup
from ferrule.torch._staging import Staging, as_numbers
from ferrule.torch._work import Work


def all_reduce(group: FixedGroup, tensor: Tensor, op: str, timeout: timedelta) -> Work:
    def gather(own: Tensor, rows: list[int]) -> tuple[Tensor, list[ferrule.Pending]]:
        whole = own.new_empty((sum(rows), *own.shape[1:]))
        out = as_numbers(whole)
        per_row = out.numel() // max(len(whole), 1)
        return whole, group.launch(
            lambda: [
                group.communicator.start.all_gather(
                    as_numbers(own.contiguous()),
                    out,
                    counts=[count * per_row for count in rows],
                    timeout=timeout,
                )
            ]
        )

    def begin(staging: Staging) -> list[ferrule.Pending]:
        own = tensor.detach().coalesce()
        kind = f"{op} of {own.dtype} {tuple(own.shape)} in {own.sparse_dim()} sparse dimensions"
        header = torch.tensor([[own._nnz(), zlib.crc32(kind.encode())]], device="cpu")
        headers, [pending] = gather(header, [1] * group.size)
        group.conclude(pending)
        counts, kinds = headers.T.tolist()
        if others := [rank for rank, each in enumerate(kinds) if each != kinds[group.rank]]:
            raise ferrule.Mismatch(
                f"sparse all_reduce: this rank asked for the {kind}, "
                f"and {group.names[others[0]]} for another"
            )
        if op != "sum" and (op != "avg" or not (own.is_floating_point() or own.is_complex())):
            raise ferrule.InvalidArgument(f"{op} is not defined on sparse tensors of {own.dtype}")
        indices, first = gather(own.indices().T, counts)
        values, second = gather(own.values(), counts)

        def add_up() -> None:
            with torch.inference_mode(tensor.is_inference()), torch.no_grad():
                total = torch.sparse_coo_tensor(
                    indices.T, values, own.shape, device=own.device, check_invariants=False
                ).coalesce()
                tensor.copy_(total if op == "sum" else total / group.size)

        staging.afterwards(add_up, tensor)
        return first + second

    return group.start("sparse_all_reduce", begin, (), [tensor], is_slow=True)
