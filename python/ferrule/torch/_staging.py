"""Gives Ferrule flat, contiguous stand-ins for any tensors, and copies results back."""

import itertools
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

import ferrule

_NUMERIC = {
    torch.int8,
    torch.uint8,
    torch.int16,
    torch.uint16,
    torch.int32,
    torch.uint32,
    torch.int64,
    torch.uint64,
    torch.float16,
    torch.bfloat16,
    torch.float32,
    torch.float64,
}


def is_plain(tensor: Tensor) -> bool:
    return tensor.is_contiguous() and not tensor.is_conj() and not tensor.is_neg()


def as_numbers(tensor: Tensor, reduces: bool = False) -> Tensor:
    """A view of a contiguous tensor, in a type that Ferrule has."""
    if tensor.dtype in _NUMERIC:
        return tensor
    if tensor.is_complex():
        return torch.view_as_real(tensor)
    if reduces and tensor.dtype != torch.bool:
        raise ferrule.InvalidArgument(f"{tensor.dtype} cannot be reduced")
    return tensor.detach().reshape(-1).view(torch.uint8)


def counts_of(tensors: Sequence[Tensor]) -> list[int]:
    """In the elements of `as_numbers`."""
    first = tensors[0]
    width = 1 if first.dtype in _NUMERIC else 2 if first.is_complex() else first.element_size()
    return [tensor.numel() * width for tensor in tensors]


def _check(tensors: Sequence[Tensor]) -> None:
    for tensor in tensors:
        if tensor.layout != torch.strided:
            raise ferrule.InvalidArgument("sparse tensors are not supported")
        if (tensor.dtype, tensor.device) != (tensors[0].dtype, tensors[0].device):
            raise ferrule.InvalidArgument("the tensors of a list differ in type or device")


class Staging:
    """For one call. A single contiguous tensor is used where it lies."""

    __slots__ = ("_copies", "_reduces", "_stream")

    def __init__(self, reduces: bool = False) -> None:
        self._reduces = reduces
        self._copies: list[tuple[Tensor, Sequence[Tensor]]] = []
        self._stream: torch.cuda.Stream | None = None

    def read(self, *tensors: Tensor) -> Tensor:
        _check(tensors)
        if len(tensors) == 1 and is_plain(tensors[0]):
            return as_numbers(tensors[0], self._reduces)
        parts = [tensor.detach().resolve_conj().resolve_neg().reshape(-1) for tensor in tensors]
        return as_numbers(torch.cat(parts), self._reduces)

    def write(self, *tensors: Tensor, keep: bool = False) -> Tensor:
        """With `keep`, the stand-in starts with the tensors' values."""
        _check(tensors)
        first = tensors[0]
        if len(tensors) == 1 and is_plain(first):
            return as_numbers(first, self._reduces)
        flat = first.new_empty(sum(tensor.numel() for tensor in tensors))
        if keep:
            for part, tensor in _parts(flat, tensors):
                part.copy_(tensor.detach())
        self._copies.append((flat, tensors))
        if first.is_cuda:
            self._stream = torch.cuda.current_stream(first.device)
        return as_numbers(flat, self._reduces)

    def copy_back(self) -> None:
        if not self._copies:
            return
        # Inference mode also allows writes to tensors that were made in it.
        with torch.inference_mode(), torch.cuda.StreamContext(self._stream):
            for flat, tensors in self._copies:
                for part, tensor in _parts(flat, tensors):
                    tensor.data.copy_(part)
        if self._stream is not None:
            self._stream.synchronize()
        self._copies.clear()


def _parts(flat: Tensor, tensors: Sequence[Tensor]) -> Iterator[tuple[Tensor, Tensor]]:
    ends = itertools.accumulate(tensor.numel() for tensor in tensors)
    for end, tensor in zip(ends, tensors, strict=True):
        yield flat[end - tensor.numel() : end].view(tensor.shape), tensor
