"""A model's gradients in one buffer, which a single all-reduce averages."""

import functools
import math
import zlib

import torch
from torch import Tensor

from ferrule.torch._tensors import local, reals


def _type_of(parameter: Tensor) -> torch.dtype:
    return getattr(parameter, "grad_dtype", None) or parameter.dtype


class FlatGradients:
    """After the values come two flags for each parameter, for a dense and for a sparse gradient.

    A value that a peer has no gradient for is -0. A sum is -0 only if all its terms are, so the
    mean of sparse gradients shows which rows any peer has touched, also if their values are 0.
    """

    def __init__(self, parameters: list[Tensor]) -> None:
        self._parameters = [each for each in parameters if reals(each).is_floating_point()]
        shards = [reals(parameter) for parameter in self._parameters]
        sizes = [shard.numel() for shard in shards]
        types = (_type_of(parameter).to_real() for parameter in self._parameters)
        # An 8-bit type cannot be promoted, and 16 bits hold its values.
        wide = (torch.bfloat16 if each.itemsize == 1 else each for each in types)
        dtype = functools.reduce(torch.promote_types, wide)
        self.buffer = shards[0].new_empty(sum(sizes) + 2 * len(sizes), dtype=dtype)
        *parts, flags = self.buffer.split([*sizes, 2 * len(sizes)])
        self.values = self.buffer[: sum(sizes)]
        self._flags = flags.view(-1, 2)
        self._parts = [part.view(shard.shape) for part, shard in zip(parts, shards, strict=True)]

    def pattern(self) -> int:
        """Equal on peers that have dense gradients for the same parameters. -1 if one is sparse."""
        gradients = [parameter.grad for parameter in self._parameters]
        if any(each is not None and each.is_sparse for each in gradients):
            return -1
        return zlib.crc32(bytes(each is None for each in gradients))

    def read(self) -> None:
        flags = []
        for parameter, part in zip(self._parameters, self._parts, strict=True):
            gradient = parameter.grad
            is_sparse = gradient is not None and gradient.is_sparse
            flags.append((gradient is not None and not is_sparse, is_sparse))
            if gradient is None:
                part.fill_(-0.0)
            elif is_sparse:
                gradient = gradient.coalesce().to(part.device)
                values = reals(gradient.values()).to(part) + 0.0
                part.fill_(-0.0)[tuple(gradient.indices())] = values
            else:
                part.copy_(reals(gradient.resolve_conj()))
        self._flags.copy_(torch.tensor(flags))

    def read_nothing(self) -> None:
        self.buffer.fill_(-0.0)

    def write(self) -> None:
        """A parameter that no peer has used keeps no gradient, as it would alone."""
        for parameter, part, (is_dense, is_sparse) in zip(
            self._parameters, self._parts, self._flags.tolist(), strict=True
        ):
            own = parameter.grad
            if is_dense:
                if own is None or own.is_sparse or own.is_conj():
                    own = parameter.grad = torch.empty_like(parameter, dtype=_type_of(parameter))
                reals(own).copy_(part)
            else:
                parameter.grad = _sparse(parameter, part) if is_sparse else None


def _sparse(parameter: Tensor, part: Tensor) -> Tensor:
    shape = local(parameter).shape
    touched = (part.ne(0) | ~part.signbit()).view(*shape, -1).any(-1)
    rows = touched.view(shape[0], math.prod(shape[1:]))
    is_by_rows = torch.equal(rows.any(1), rows.all(1))
    indices = (rows.any(1) if is_by_rows else touched).nonzero().T
    values = part[tuple(indices)].to(_type_of(parameter).to_real())
    values = torch.view_as_complex(values) if parameter.is_complex() else values
    gradient = torch.sparse_coo_tensor(
        indices, values, shape, is_coalesced=True, check_invariants=False
    )
    return gradient.to(parameter.device)
