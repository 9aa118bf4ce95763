"""A model's gradients in one buffer, in which they are averaged."""

import functools
import itertools
import math
import re
import zlib
from typing import NamedTuple

import torch
from torch import Tensor

from ferrule.torch._tensors import local, reals

_MARKED_VALUES = 4096


def _type_of(parameter: Tensor) -> torch.dtype:
    return getattr(parameter, "grad_dtype", None) or parameter.dtype


def _by_numbers(name: str) -> tuple[list[str], str]:
    """Puts layer 9 before layer 10, so that neighbours in the buffer are finished together."""
    return [part.zfill(20) if part.isdigit() else part for part in re.split(r"(\d+)", name)], name


class Mark(NamedTuple):
    """Enough of the gradients to tell that a loop has changed them."""

    versions: list[tuple[int, int] | None]
    sample: Tensor  # A change through `.data` leaves the versions as they are.


class FlatGradients:
    """After the values come two flags for each parameter, for a dense and for a sparse gradient.

    A value that a peer has no gradient for is -0. A sum is -0 only if all its terms are, so the
    mean of sparse gradients shows which rows any peer has touched, also if their values are 0.

    While it `is_home`, a gradient that has the type and the layout of its part is that part, and
    not a copy of it.
    """

    def __init__(self, named: dict[str, Tensor]) -> None:
        parameters = (named[name] for name in sorted(named, key=_by_numbers))
        self.parameters = [each for each in parameters if reals(each).is_floating_point()]
        shards = [reals(parameter) for parameter in self.parameters]
        sizes = [shard.numel() for shard in shards]
        types = (_type_of(parameter).to_real() for parameter in self.parameters)
        # An 8-bit type cannot be promoted, and 16 bits hold its values.
        wide = (torch.bfloat16 if each.itemsize == 1 else each for each in types)
        dtype = functools.reduce(torch.promote_types, wide)
        self.buffer = shards[0].new_empty(sum(sizes) + 2 * len(sizes), dtype=dtype)
        self._starts = [0, *itertools.accumulate(sizes)]
        self.values, self._flags = self.buffer[: sum(sizes)], self.buffer[sum(sizes) :].view(-1, 2)
        self._parts = [
            self.buffer[start:stop].view(shard.shape)
            for (start, stop), shard in zip(itertools.pairwise(self._starts), shards, strict=True)
        ]
        self._own_flags = [(False, False)] * len(sizes)
        self.is_home = False
        self.is_on_one_device = all(each.device == self.buffer.device for each in shards)

    def parameters_within(self, start: int, stop: int) -> list[int]:
        """One without values goes with its neighbours."""
        bounds = enumerate(itertools.pairwise(self._starts))
        return [
            number
            for number, (first, end) in bounds
            if (first < stop and start < end) or start <= first == end <= stop
        ]

    def pattern(self) -> int:
        """Equal on peers that have dense gradients for the same parameters. -1 if one is sparse."""
        gradients = [parameter.grad for parameter in self.parameters]
        if any(each is not None and each.is_sparse for each in gradients):
            return -1
        return zlib.crc32(bytes(each is None for each in gradients))

    def _lives_here(self, number: int) -> bool:
        parameter, part = self.parameters[number], self._parts[number]
        is_plain = not hasattr(parameter, "device_mesh") and parameter.is_contiguous()
        return self.is_home and is_plain and _type_of(parameter) == part.dtype

    def adopt(self, number: int) -> None:
        """Moves a fresh gradient in, which frees autograd's."""
        parameter, part = self.parameters[number], self._parts[number]
        own = parameter.grad
        is_movable = own is not None and not own.is_sparse and not own.requires_grad
        if is_movable and own is not part and self._lives_here(number):
            self.read_one(number)
            parameter.grad = part

    def move_out(self) -> None:
        """Afterwards the buffer can be overwritten without a loss."""
        self.is_home = False
        for parameter, part in zip(self.parameters, self._parts, strict=True):
            if parameter.grad is part:
                parameter.grad = part.clone()

    def mark(self) -> Mark:
        gradients = (parameter.grad for parameter in self.parameters)
        versions = [None if each is None else (id(each), each._version) for each in gradients]
        return Mark(versions, self.values[:: len(self.values) // _MARKED_VALUES | 1].clone())

    def still_has(self, mark: Mark) -> bool:
        now = self.mark()
        bits = (each.sample.view(torch.uint8) for each in (now, mark))
        return now.versions == mark.versions and torch.equal(*bits)

    def read_one(self, number: int) -> None:
        gradient, part = self.parameters[number].grad, self._parts[number]
        is_sparse = gradient is not None and gradient.is_sparse
        self._own_flags[number] = gradient is not None and not is_sparse, is_sparse
        if gradient is None:
            part.fill_(-0.0)
        elif is_sparse:
            gradient = gradient.coalesce().to(part.device)
            values = reals(gradient.values()).to(part) + 0.0
            part.fill_(-0.0)[tuple(gradient.indices())] = values
        elif gradient is not part:
            part.copy_(reals(gradient.resolve_conj()))

    def read_flags(self) -> Tensor:
        """Of the gradients as they were read."""
        return self._flags.copy_(torch.tensor(self._own_flags))

    def read(self) -> None:
        for number in range(len(self.parameters)):
            self.read_one(number)
        self.read_flags()

    def read_nothing(self) -> None:
        self.buffer.fill_(-0.0)

    def write(self) -> None:
        """A parameter that no peer has used keeps no gradient, as it would alone."""
        for number, (is_dense, is_sparse) in enumerate(self._flags.tolist()):
            parameter, part = self.parameters[number], self._parts[number]
            own = parameter.grad
            if not is_dense:
                parameter.grad = _sparse(parameter, part) if is_sparse else None
            elif self._lives_here(number):
                parameter.grad = part
            else:
                if own is None or own.is_sparse or own.is_conj():
                    own = parameter.grad = torch.empty_like(parameter, dtype=_type_of(parameter))
                reals(own).copy_(part)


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
