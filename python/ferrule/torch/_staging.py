"""Gives Ferrule flat, contiguous stand-ins for any tensors, and copies results back."""

import itertools
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

import ferrule
from ferrule.torch import _cuda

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


def unwrapped(tensor: Tensor) -> Tensor:
    """The result of a functional collective is a wrapper, until something waits for it."""
    if type(tensor) is Tensor or not hasattr(tensor, "trigger_wait"):
        return tensor
    inner: Tensor = tensor.trigger_wait()
    return inner


def _checked(tensors: Sequence[Tensor]) -> list[Tensor]:
    for tensor in tensors:
        if tensor.layout != torch.strided:
            raise ferrule.InvalidArgument(
                "the only sparse call is all_reduce, of one tensor in the COO layout"
            )
        if (tensor.dtype, tensor.device) != (tensors[0].dtype, tensors[0].device):
            raise ferrule.InvalidArgument("the tensors of a list differ in type or device")
    return list(map(unwrapped, tensors))


class Staging:
    """For one call. A single contiguous tensor is used where it lies."""

    __slots__ = ("_lent", "_reduces", "_staged", "_steps", "_stream", "is_ordered")

    def __init__(self, reduces: bool = False) -> None:
        self._reduces = reduces
        self._lent: set[int] = set()  # The addresses of the tensors that are written in place.
        self._steps: list[Callable[[], None]] = []
        self._stream: _cuda.Stream | None = None  # The one that was current at the call.
        self._staged: _cuda.Event | None = None  # Where that stream was then.
        self.is_ordered = False  # Whether all of the call is queued on the current stream.

    def _type_for(self, tensor: Tensor) -> torch.dtype:
        """Floats of 8 bits are reduced as float32, and so rounded only once."""
        is_widened = self._reduces and str(tensor.dtype).startswith("torch.float8")
        return torch.float32 if is_widened else tensor.dtype

    def _serves_as_it_is(self, tensor: Tensor) -> bool:
        # The weights of a checkpoint that is mapped from its file need not be aligned.
        return (
            is_plain(tensor)
            and not tensor.data_ptr() % tensor.element_size()
            and (tensor.dtype in _NUMERIC or self._type_for(tensor) == tensor.dtype)
        )

    def read(self, *given: Tensor) -> Tensor:
        tensors = _checked(given)
        if len(tensors) == 1 and self._serves_as_it_is(tensors[0]):
            return as_numbers(tensors[0], self._reduces)
        return as_numbers(self._stand_in(tensors, keep=True), self._reduces)

    def write(self, *given: Tensor, keep: bool = False) -> Tensor:
        """With `keep`, the stand-in starts with the tensors' values."""
        tensors = _checked(given)
        first = tensors[0]
        if len(tensors) == 1 and self._serves_as_it_is(first):
            if (address := first.data_ptr()) not in self._lent:
                self._lent.add(address)
                return as_numbers(first, self._reduces)
        flat = self._stand_in(tensors, keep)

        def copy_back() -> None:
            # Inference mode also allows writes to tensors that were made in it.
            with torch.inference_mode():
                for part, tensor in _parts(flat, tensors):
                    tensor.data.copy_(part)

        self.afterwards(copy_back, first)
        if self._stream is not None and not self.is_ordered:
            self._staged = _cuda.mark(self._stream)
        return as_numbers(flat, self._reduces)

    def _stand_in(self, tensors: Sequence[Tensor], keep: bool) -> Tensor:
        count = sum(tensor.numel() for tensor in tensors)
        flat = tensors[0].new_empty(count, dtype=self._type_for(tensors[0]))
        if keep:
            for part, tensor in _parts(flat, tensors):
                part.copy_(tensor.detach())
        return flat

    def afterwards(self, step: Callable[[], None], *written: Tensor) -> None:
        """Has `copy_back` run the step, on the stream that is now current for those tensors."""
        self._steps.append(step)
        self._stream = self._stream or _cuda.current_stream(_cuda.first_device(written))

    def run_steps(self) -> None:
        steps, self._steps = self._steps, []
        for step in steps:
            step()

    def copy_back(self) -> None:
        """Blocks until the results are in place."""
        if self._stream is None:
            return self.run_steps()
        # Plain copies take a stream of their own, and so pass what the program has queued since
        # the call. A step that allocates its result must stay on the stream that will use it.
        stream = self._stream if self._staged is None else _cuda.take_stream(self._stream.device)
        with _cuda.on_stream(stream):
            if self._staged is not None:
                stream.wait_event(self._staged)
            steps = self._steps  # They keep the stand-ins until the device has read those.
            self.run_steps()
            _cuda.mark(stream).synchronize()
            steps.clear()
        if self._staged is not None:
            _cuda.give_back(stream)


def _parts(flat: Tensor, tensors: Sequence[Tensor]) -> Iterator[tuple[Tensor, Tensor]]:
    ends = itertools.accumulate(tensor.numel() for tensor in tensors)
    for end, tensor in zip(ends, tensors, strict=True):
        yield flat[end - tensor.numel() : end].view(tensor.shape), tensor
