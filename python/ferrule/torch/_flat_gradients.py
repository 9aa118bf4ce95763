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
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def _type_of(parameter: Tensor) -> torch.dtype:
    return getattr(parameter, "grad_dtype", None) or parameter.dtype


def _by_numbers(name: str) -> tuple[list[str], str]:
    """Puts layer 9 before layer 10, so that neighbours in the buffer are finished together."""
    return [part.zfill(20) if part.isdigit() else part for part in re.split(r"(\d+)", name)], name


class Mark(NamedTuple):
    """Enough of the gradients to tell that a loop has changed them."""

    identities: list[tuple[int, int, int]]
    bits: Tensor  # A change through `.data` leaves the versions as they are.
    is_thorough: bool


def _sum_of_bits(gradient: Tensor) -> Tensor:
    values = reals(gradient.resolve_conj())
    return values.view(_INTEGERS[values.element_size()]).sum()


class FlatGradients:
    """After the values come two flags for each parameter, for a dense and for a sparse gradient.

    A value that a peer has no gradient for is -0. A sum is -0 only if all its terms are, so the
    mean of sparse gradients shows which rows any peer has touched, also if their values are 0.

    While it `is_home`, a fresh gradient that has the type and the layout of its part moves there.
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
        self._starts = [0, *itertools.accumulate(sizes)]
        self._allocate(shards[0].new_empty(sum(sizes) + 2 * len(sizes), dtype=dtype))
        self._own_flags = [(False, False)] * len(sizes)
        self.is_home = False
        self.can_be_home = all(each.device == self.buffer.device for each in shards)

    def _allocate(self, buffer: Tensor) -> None:
        self.buffer, size = buffer, self._starts[-1]
        self.values, self._flags = buffer[:size], buffer[size:].view(-1, 2)
        bounds = zip(itertools.pairwise(self._starts), self.parameters, strict=True)
        self._parts = [buffer[a:b].view(reals(each).shape) for (a, b), each in bounds]
        self._own_views = self._views()

    def _views(self) -> int:
        """How many tensors share the buffer's memory."""
        storage = self.buffer.untyped_storage()
        return int(torch._C._storage_Use_Count(storage._cdata))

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
        own, part = self.parameters[number].grad, self._parts[number]
        if own is None or own.is_sparse or hasattr(own, "device_mesh"):
            return False
        return own.data_ptr() == part.data_ptr() and own.stride() == part.stride()

    def _may_move_in(self, number: int) -> bool:
        parameter, part = self.parameters[number], self._parts[number]
        is_plain = not hasattr(parameter, "device_mesh") and parameter.is_contiguous()
        is_alike = (_type_of(parameter), parameter.device) == (part.dtype, part.device)
        return self.is_home and is_plain and is_alike and part.numel() > 0

    def adopt(self, number: int) -> None:
        """For a gradient that autograd has just made, to which nobody else can have a reference."""
        own = self.parameters[number].grad
        if own is not None and not own.is_sparse and self._may_move_in(number):
            self.read_one(number)
            self.parameters[number].grad = self._parts[number].detach()

    def is_held(self) -> bool:
        """Whether the program has kept an earlier gradient, which the next would overwrite."""
        residents = (each for each, part in enumerate(self._parts) if part.numel())
        return self._views() > self._own_views + sum(map(self._lives_here, residents))

    def leave_for_good(self) -> None:
        """The gradients that the program has keep the old buffer to themselves."""
        self.is_home = self.can_be_home = False
        self._allocate(self.buffer.clone())

    def move_out(self) -> None:
        """Afterwards the buffer can be overwritten without a loss."""
        for number, parameter in enumerate(self.parameters if self.is_home else ()):
            if parameter.grad is not None and self._lives_here(number):
                parameter.grad.data = parameter.grad.clone()
        self.is_home = False

    def mark(self, is_thorough: bool) -> Mark:
        """A thorough one reads all values, and another only a sample of the buffer."""
        gradients = (parameter.grad for parameter in self.parameters)
        dense = [each for each in gradients if each is not None and not each.is_sparse]
        identities = [(id(each), each._version, local(each).data_ptr()) for each in dense]
        if is_thorough and dense:
            return Mark(identities, torch.stack([*map(_sum_of_bits, dense)]), is_thorough)
        sample = self.values[:: len(self.values) // _MARKED_VALUES | 1]
        return Mark(identities, sample.clone().view(torch.uint8), is_thorough)

    def still_has(self, mark: Mark) -> bool:
        now = self.mark(mark.is_thorough)
        return now.identities == mark.identities and torch.equal(now.bits, mark.bits)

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
        elif not self._lives_here(number):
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
            elif own is None and self._may_move_in(number):
                parameter.grad = part.detach()
            elif not self._lives_here(number):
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
